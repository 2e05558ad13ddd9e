"""Judging records by their fields: whether `--where` keeps each, and its value for `--split-by`."""

import contextlib
import datetime
import decimal
import json
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.errors import UsageError
from tokenmill.options import ReadOptions
from tokenmill.sources.keys import Field, listed
from tokenmill.sources.mapping import look_up
from tokenmill.sources.shapes import BadRecord, kind_of
from tokenmill.sources.types import FieldSurvey
from tokenmill.sources.where import ARROW_TYPES, Operand, Reading, parse_where, spelled

MOST_VALUE_CHARACTERS = 200  # for --split-by
_NULL_NUMBERS = frozenset({"", "na", "n/a", "#n/a", "null", "none", "\\n"})
_FLAGS = {"true": True, "false": False, "1": True, "0": False, "": None}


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
        is_filtered = _filter(options.where, columns, len(records), problems)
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
        value = value.item()
    if isinstance(value, float | decimal.Decimal):
        return None if math.isnan(value) else float(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _filter(
    where: str, columns: dict[str, list[Any]], count: int, problems: dict[int, str]
) -> NDArray[np.bool_]:
    condition, table = parse_where(where), {"index": pa.array(np.arange(count))}
    for number, operand in enumerate(condition.operands):
        cells = []
        for at, value in enumerate(columns[operand.field]):
            try:
                cells.append(None if value is None else _read(value, operand))
            except (ValueError, KeyError, OverflowError):
                cells.append(None)
                problems.setdefault(at, _mismatch(value, operand))
        table[str(number)] = pa.array(cells, ARROW_TYPES[operand.reading])
    is_filtered = np.ones(count, bool)
    is_filtered[pa.table(table).filter(condition.expression)["index"].to_numpy()] = False
    is_filtered[list(problems)] = False
    return is_filtered


def _read(value: Any, operand: Operand) -> Any:
    reading, is_text, is_nested = operand.reading, isinstance(value, str), isinstance(value, list | dict)
    if reading is Reading.NUMBER and (is_text or isinstance(value, numbers.Real)):
        number = math.nan if is_text and value.strip().lower() in _NULL_NUMBERS else float(value)
        return None if math.isnan(number) else number
    if reading is Reading.TEXT and is_text:
        return value
    if reading is Reading.LENGTH and (is_text or is_nested):
        return float(len(value))
    if reading is Reading.FLAG and not is_nested:
        return _FLAGS[spelled(value).strip().lower()]
    if reading is Reading.SPELLING and not is_nested:
        return spelled(value)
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
