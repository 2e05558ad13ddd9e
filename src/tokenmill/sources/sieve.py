"""Judging records by their fields: whether `--where` keeps each, and its value for `--split-by`."""

import contextlib
import datetime
import decimal
import json
import math
import numbers
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.errors import UsageError
from tokenmill.options import ReadOptions
from tokenmill.sources.keys import Field, fold, listed
from tokenmill.sources.mapping import look_up
from tokenmill.sources.shapes import BadRecord, kind_of
from tokenmill.sources.types import FieldSurvey
from tokenmill.sources.where import ARROW_TYPES, Operand, Reading, moment, parse_where, spelled

MOST_VALUE_CHARACTERS = 200  # for --split-by
_NULLS = frozenset({"", "na", "nat", "n/a", "#n/a", "null", "none", "\\n"})
_FLAGS = {"true": True, "false": False, "1": True, "0": False, "": None}
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
_WRITTEN_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED.pattern})[\s,]*)*\]")
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")


@dataclass(frozen=True, slots=True)
class Verdicts:
    is_filtered: NDArray[np.bool_]
    values: list[str | None]  # for --split-by
    problems: dict[int, str]  # why some records are bad lines
    found: tuple[str, ...]  # the consulted fields that any record has


def consulted_fields(options: ReadOptions) -> dict[str, str]:
    """Return each field that decides what becomes of a record, and the flag that names it."""
    operands = parse_where(options.where).operands if options.where else ()
    fields = {operand.field: "--where" for operand in operands}
    return fields | {options.split_by: "--split-by"} if options.split_by else fields


def refuse_absent_fields(survey: FieldSurvey, options: ReadOptions) -> None:
    """Refuse a field that no record has. It is likelier to be mistyped than meant to be null."""
    for name, flag in consulted_fields(options).items():
        if name not in survey.consulted and survey.read:
            raise UsageError(
                f"{flag} names the field {name!r}, which no record has. "
                f"The fields are {listed([*survey.read, *survey.unread])}."
                + " Text to compare with goes in quotes."
                * (flag == "--where")
            )


def judge(records: Sequence[Any], text_field: Field, options: ReadOptions) -> Verdicts:
    columns, found = {}, []
    for name in consulted_fields(options):
        hits = [_find(record, name, text_field) for record in records]
        columns[name] = [_plain(hit[1]) if hit else None for hit in hits]
        found += [name] * any(hits)
    problems: dict[int, str] = {}
    is_filtered = np.zeros(len(records), bool)
    if options.where and records:
        is_filtered = _filter(options.where, columns, ".".join(text_field), len(records), problems)
    values: list[str | None] = [None] * len(records)
    for at, value in enumerate(columns[options.split_by] if options.split_by else ()):
        try:
            values[at] = _split_value(value, options.split_by or "")
        except BadRecord as error:
            if not is_filtered[at]:
                problems.setdefault(at, str(error))
    return Verdicts(is_filtered, values, problems, tuple(found))


def _find(record: Any, name: str, text_field: Field) -> tuple[Field, Any] | None:
    if not isinstance(record, dict):
        record = {"messages" if isinstance(record, list) else "text": record}
    if hit := look_up(record, name):
        return hit
    if name == "text" and text_field:
        return look_up(record, ".".join(text_field))
    # Tables and CSV often hold nested values as JSON text.
    head, _, rest = name.partition(".")
    if rest and (outer := look_up(record, head)) and isinstance(outer[1], str | bytes):
        with contextlib.suppress(ValueError, RecursionError):
            return look_up(json.loads(outer[1]), rest)
    return None


def _plain(value: Any) -> Any:
    """Turn a table's own types into those of JSON."""
    if type(value) is str:
        return value if value.isascii() else value.encode(errors="replace").decode()
    if isinstance(value, np.generic):
        value = float(str(value)) if isinstance(value, np.floating) else value.item()
    if isinstance(value, float | decimal.Decimal):
        return None if math.isnan(value) else float(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _filter(
    where: str, columns: dict[str, list[Any]], text_field: str, count: int, problems: dict[int, str]
) -> NDArray[np.bool_]:
    condition, table = parse_where(where), {"index": pa.array(np.arange(count))}
    for number, operand in enumerate(condition.operands):
        cells = []
        wants_list = operand.reading in (Reading.CONTAINS, Reading.LENGTH)
        may_be_written = wants_list and fold(operand.field) not in ("text", fold(text_field))
        for at, value in enumerate(columns[operand.field]):
            try:
                held = _written_list(value) if may_be_written else value
                cells.append(None if held is None else _read(held, operand))
            except (ValueError, KeyError, OverflowError):
                cells.append(None)
                problems.setdefault(at, _mismatch(value, operand))
        table[str(number)] = pa.array(cells, ARROW_TYPES[operand.reading])
    is_filtered = np.ones(count, bool)
    is_filtered[pa.table(table).filter(condition.expression)["index"].to_numpy()] = False
    is_filtered[list(problems)] = False
    return is_filtered


def _written_list(value: Any) -> Any:
    """Read a list of texts as a CSV cell holds it, in JSON or as pandas writes it. All else stays."""
    if isinstance(value, str) and _WRITTEN_LIST.fullmatch(value):
        with contextlib.suppress(ValueError):
            return [json.loads(item) if item[0] == '"' else item[1:-1] for item in _QUOTED.findall(value)]
    return value


def _read(value: Any, operand: Operand) -> Any:
    reading, is_text, is_nested = operand.reading, isinstance(value, str), isinstance(value, list | dict)
    if reading in (Reading.MOMENT, Reading.QUANTITY) and is_text:
        seconds = moment(value)
        if seconds is not None or value.strip().lower() in _NULLS:
            return seconds
    if reading in (Reading.NUMBER, Reading.QUANTITY) and (is_text or isinstance(value, numbers.Real)):
        number = math.nan if is_text and value.strip().lower() in _NULLS else float(value)
        return None if math.isnan(number) else number
    if reading is Reading.TEXT and is_text:
        return value
    if reading is Reading.LENGTH and (is_text or is_nested):
        return float(len(value))
    if reading is Reading.FLAG and not is_nested:
        return _FLAGS[spelled(value).strip().lower()]
    if reading is Reading.SPELLING and not is_nested:
        return whole[1] if is_text and (whole := _WHOLE_NUMBER.fullmatch(value)) else spelled(value)
    if reading is Reading.CONTAINS and (is_text or is_nested):
        return operand.sought in (value if is_text else map(spelled, value))
    if reading is Reading.PRESENCE:
        return True
    raise ValueError


def _mismatch(value: Any, operand: Operand) -> str:
    shown = kind_of(value) if isinstance(value, list | dict) else repr(value)[:60]
    return (
        f"the field {operand.field!r} is {shown}, and --where takes it for {operand.reading.value}. "
        "Mend the record or the condition."
    )


def _split_value(value: Any, field: str) -> str:
    if isinstance(value, list | dict):
        raise BadRecord(f"the field {field!r} is {kind_of(value)}, and --split-by needs a single value.")
    text = "" if value is None else spelled(value).strip()
    if not text:
        raise BadRecord(
            f"the field {field!r} is missing, null or blank, so --split-by has no split for it. "
            f"Fill it in, or leave such records out with --where '{field} is not None'."
        )
    if len(text) > MOST_VALUE_CHARACTERS:
        raise BadRecord(
            f"the field {field!r} has more than {MOST_VALUE_CHARACTERS} characters, too many for a name. "
            "Choose another for --split-by."
        )
    return text
