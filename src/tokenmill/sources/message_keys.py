"""The keys of a message: how they may be spelled, and which of them are read."""

import functools
from typing import Any

from tokenmill.sources.keys import fold
from tokenmill.sources.shapes import FLAGS, Record, first_filled, is_read_flag

CONTENT_KEYS = ("content", "value", "parts", "text")  # the first that a message has is read
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # the first that is filled
_PAIRS = (("human", "assistant"), ("user", "assistant"), ("input", "output"))
_ALWAYS_READ = frozenset({"role", "from", "name", "tool_calls", "tool_call_id", "function_call"})
_KNOWN = _ALWAYS_READ.union(FLAGS, CONTENT_KEYS, REASONING_KEYS, ["system"], *_PAIRS)
_SPELLINGS = {key.replace("_", ""): key for key in _KNOWN}


@functools.lru_cache(maxsize=1024)
def _usual_spelling(key: Any) -> Any:
    return _SPELLINGS.get(fold(key).replace("_", ""), key)


def respelled(raw: Record) -> Record:
    """Return a copy without nulls, in which `Role` is `role` and `toolCalls` is `tool_calls`."""
    message: Record = {}
    for key, value in raw.items():
        if value is not None:
            usual = _usual_spelling(key)
            message[usual if raw.get(usual) is None and usual not in message else key] = value
    return message


def pair_keys(message: Record) -> tuple[str, str] | None:
    """Return the keys of a question and its answer, if the item holds both in place of a role."""
    if "role" in message or "from" in message:
        return None
    return next((pair for pair in _PAIRS if pair[0] in message and pair[1] in message), None)


def content_key(message: Record) -> str | None:
    return next((key for key in CONTENT_KEYS if key in message), None)


def reasoning_key(message: Record) -> str | None:
    present = tuple(key for key in REASONING_KEYS if key in message)
    return (first_filled(message, present) or present[0]) if present else None


def unread_fields(raw: Record) -> Record:
    """Return what tokenmill does not read of a message. A copy of what it does read is no loss."""
    message = respelled(raw)
    pair = pair_keys(message)
    read = (*pair, "system") if pair else (content_key(message), reasoning_key(message))
    copies = ["", *(message[key] for key in read if key in message)]

    def is_read(key: str, value: Any) -> bool:
        if key in FLAGS:
            return is_read_flag(key, value)
        return (key in _ALWAYS_READ and not pair) or (key in _KNOWN and value in copies)

    return {key: value for key, value in message.items() if not is_read(key, value)}
