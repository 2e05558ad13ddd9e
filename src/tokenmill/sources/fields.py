"""Which part of a record is the document."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tokenmill.options import ReadOptions
from tokenmill.sources.content import LABEL_NAME, QUESTION_NAME, why_not_the_text, with_samples
from tokenmill.sources.keys import Field, fold, key_like, leaves, listed
from tokenmill.sources.mapping import look_up, makes_text, mapped_fields
from tokenmill.sources.shapes import (
    CHAT_KEYS,
    BadRecord,
    has_chat_keys,
    is_message,
    kind_of,
    preference_advice,
)
from tokenmill.sources.sieve import consulted_fields
from tokenmill.sources.types import FileLayout, InputFile

SAMPLE_RECORDS = 200

_TEXT_NAME = re.compile(
    "((raw|full)_)?(text|contents?)|body|document|doc|article|story|markdown|code|sentence|paragraph|passage"
)


def decode(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise BadRecord(not_utf8(data[error.start])) from None


def not_utf8(byte: int) -> str:
    return (
        f"it is not valid UTF-8 (byte 0x{byte:02X}). "
        "If the file has another encoding, name it, as in --encoding cp1252."
    )


def text_of(record: Any, field: Field) -> str:
    value = record
    for depth, name in enumerate(field):
        if value is None and depth:
            break
        if not isinstance(value, dict):
            subject = repr(".".join(field[:depth])) if depth else "it"
            raise BadRecord(f"{subject} is {kind_of(value)}, not an object with {name!r}. Mend or remove it.")
        key = key_like(value, name)
        if key is None:
            raise BadRecord(
                f"the field {'.'.join(field)!r} is missing (it has {listed(list(value))}). "
                "Add it, or choose another with --text-field."
            )
        value = value[key]
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return decode(value)
    if value is None:
        return ""
    subject = f"the field {'.'.join(field)!r}" if field else "it"
    raise BadRecord(
        f"{subject} is {kind_of(value)}, not a string. Mend it, or choose a field with --text-field."
    )


def conversation(record: Any) -> Any:
    """Return the record with the keys of a conversation in lower case."""
    if not isinstance(record, dict) or record.keys() <= CHAT_KEYS:
        return record
    renamed = {key: fold(key) for key in record if fold(key) in CHAT_KEYS and fold(key) not in record}
    return {renamed.get(key, key): value for key, value in record.items()}


def _is_chat(record: dict[Any, Any], options: ReadOptions) -> bool:
    keys = {fold(key): value for key, value in record.items()}
    return ("text" not in keys or options.prefer_chat) and has_chat_keys(keys)


def _named(records: list[dict[Any, Any]], names: str) -> Field | None:
    """Return the commonest spelling of the first of `a,b` that the records have."""
    for name in dict.fromkeys([names, *names.split(",")]):
        if found := Counter(hit[0] for record in records if (hit := look_up(record, name))):
            return found.most_common(1)[0][0]
    return None


def _obvious(records: list[dict[Any, Any]]) -> Field | None:
    counts = Counter(
        field for record in records for field, value in leaves(record) if isinstance(value, str | bytes)
    )
    # What only a stray record has is no candidate.
    common = [field for field, count in counts.items() if count * 4 > max(counts.values())]
    known = [field for field in common if _TEXT_NAME.fullmatch(fold(field[-1]))]
    unlabelled = [field for field in common if not LABEL_NAME.fullmatch(fold(field[-1]))]
    candidates = [field for field in known if len(field) == 1] or known or unlabelled
    return candidates[0] if len(candidates) == 1 else None


def is_named(record: dict[Any, Any], options: ReadOptions) -> bool:
    """Tell whether the record's keys alone say what to read."""
    if options.whole_records and any(QUESTION_NAME.fullmatch(fold(key)) for key in record):
        return True
    if options.map and not set(dict(options.map)) <= {"system", "tools"}:
        return any(look_up(record, name) for name in mapped_fields(options.map))
    if options.text_field:
        return _named([record], options.text_field) is not None
    return _is_chat(record, options) or any(_TEXT_NAME.fullmatch(fold(key)) for key in record)


def has_label(names: Sequence[str]) -> bool:
    """Tell whether one of these is a usual name for a column, such as `id`."""
    return any(LABEL_NAME.fullmatch(fold(name)) for name in names)


def blank_layout(format: str, compression: str | None, options: ReadOptions) -> FileLayout:
    """Return what the options alone say of a source."""
    consulted = tuple(consulted_fields(options))
    return FileLayout(format, compression, consulted=consulted, is_whole=options.whole_records)


def choose(sample: list[Any], layout: FileLayout, source: InputFile, options: ReadOptions) -> FileLayout:
    """Complete `layout` from the first records. Most of them decide, so a bad one does no harm."""
    records = [record for record in sample if isinstance(record, dict)]
    if layout.is_whole:
        return replace(layout, is_chat=True)
    if options.map:
        return replace(layout, is_chat=not makes_text(options.map), mapped=tuple(mapped_fields(options.map)))
    if sum(isinstance(item, list) and any(map(is_message, item[:1])) for item in sample) > len(records):
        return replace(layout, is_chat=True)
    texts = sum(isinstance(record, str | bytes) for record in sample)
    if texts > len(records) and not options.text_field:
        return layout
    if not records:
        return replace(layout, field=tuple((options.text_field or "text").split(".")))
    if options.text_field:
        field = _named(records, options.text_field)
    else:
        advice = [
            text
            for record in records
            if "text" not in record and (text := preference_advice(conversation(record)))
        ]
        if 2 * len(advice) > len(records):
            raise source.fault(f"{advice[0]}.")
        others = [record for record in records if not _is_chat(record, options)]
        # Conversations may have plain `text` records among them.
        if len(others) < len(records) and 2 * sum(
            key_like(record, "text") is None for record in others
        ) <= len(records):
            return replace(layout, is_chat=True)
        field = _named(records, "text")
        if not field and (field := _obvious(records)) and (problem := why_not_the_text(records, field)):
            raise source.fault(f"{problem}. {_choices(records)}")
    if field:
        return replace(layout, field=field)
    problem = f"has no field {options.text_field!r}" if options.text_field else "has no obvious text field"
    raise source.fault(f"it {problem}. {_choices(records)}")


def _choices(records: list[dict[Any, Any]]) -> str:
    names = list(dict.fromkeys(".".join(field) for record in records for field, _ in leaves(record)))
    return (
        f"Its fields are {listed(names)}. Choose one with --text-field, or combine them with --map."
        f"{with_samples(records)}"
    )


def check_agreement(layout: FileLayout, expected: str | None, source: InputFile) -> None:
    """Refuse to guess one field here and another elsewhere in the same build."""
    found = ".".join(layout.field)
    if expected and found and fold(found) != fold(expected):
        raise source.fault(
            f"its text seems to be in {found!r}, but other input has it in {expected!r}. "
            f"Choose one with --text-field, or allow both with --text-field {expected},{found}."
        )
