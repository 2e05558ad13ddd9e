"""The shapes of record that hold a conversation. A new one is a function and a line in `SHAPES`."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Record = dict[str, Any]


class BadRecord(Exception):
    """Why one record is rejected, and the remedy."""


@dataclass(frozen=True)
class RecordShape:
    keys: tuple[str, ...]  # a record has this shape if it has them all, in lower case
    turns: Callable[[Record], list[Any]]  # its messages, each with a role and content. Raises `BadRecord`
    optional_keys: tuple[str, ...] = ()  # a table's other columns are not read
    # What the keys must hold for a file to count as conversations: a count of messages is none.
    value_types: tuple[type, ...] = (object,)


def kind_of(value: Any) -> str:
    kinds = {bool: "true or false", int: "a number", float: "a number", list: "a list", dict: "an object"}
    kinds |= {str: "a string", type(None): "null"}
    return kinds.get(type(value), f"of type {type(value).__name__}")


def parse_json(value: Any, what: str) -> Any:
    """Parse JSON text, as tables often hold nested values. Return anything else as it is."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError as error:
        raise BadRecord(f"{what} is text but not JSON ({error}). Correct it") from None


def as_list(value: Any, what: str) -> list[Any]:
    value = parse_json(value, what)
    if not isinstance(value, list):
        raise BadRecord(f"{what} is {kind_of(value)}. Make it a list")
    return value


def as_text(value: Any, what: str) -> str:
    if not isinstance(value, str) and type(value) not in (int, float):
        raise BadRecord(f"{what} is {kind_of(value)}. Make it text")
    return str(value)


def _turn_list(key: str, record: Record) -> list[Any]:
    return as_list(record[key], key)


def _exchanges(*pairs: Any) -> list[Any]:
    return [
        {"role": role, "content": content}
        for pair in pairs
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _prompt_and_completion(record: Record) -> list[Any]:
    prompt, completion = record["prompt"], record["completion"]
    if isinstance(prompt, list) and isinstance(completion, list):
        return prompt + completion
    return _exchanges((as_text(prompt, "prompt"), as_text(completion, "completion")))


def _question_and_answer(record: Record) -> list[Any]:
    return _exchanges((as_text(record["question"], "question"), as_text(record["answer"], "answer")))


def _alpaca(record: Record) -> list[Any]:
    question = as_text(record["instruction"], "instruction")
    history = as_list(record.get("history") or [], "history")
    if record.get("input") not in (None, ""):
        question += "\n\n" + as_text(record["input"], "input")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRecord("its history is malformed. Make it a list of [question, answer] pairs")
    return _exchanges(*history, (question, as_text(record["output"], "output")))


# The first that fits a record is its shape.
SHAPES = (
    RecordShape(("messages",), functools.partial(_turn_list, "messages"), value_types=(list, str)),
    RecordShape(("conversations",), functools.partial(_turn_list, "conversations"), value_types=(list, str)),
    RecordShape(("conversation",), functools.partial(_turn_list, "conversation"), value_types=(list,)),
    RecordShape(("prompt", "completion"), _prompt_and_completion),
    RecordShape(("question", "answer"), _question_and_answer),
    RecordShape(("instruction", "output"), _alpaca, optional_keys=("input", "history")),
)
# All that is read of a table of conversations.
CHAT_KEYS = frozenset({"text", "system", "tools"}).union(*(s.keys + s.optional_keys for s in SHAPES))


def has_chat_keys(record: Record) -> bool:
    return any(
        all(key in record and isinstance(record[key], shape.value_types) for key in shape.keys)
        for shape in SHAPES
    )


def find_turns(record: Record) -> list[Any] | None:
    """Return the record's messages, or None if it has no known shape."""
    for shape in SHAPES:
        for key in shape.keys:
            if record.get(key) is None:
                break
        else:
            return shape.turns(record)
    return None


def known_shapes() -> str:
    return ", ".join(" and ".join(shape.keys) for shape in SHAPES)
