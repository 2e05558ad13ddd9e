"""Choosing the parts of a benchmark's records that are worth looking for."""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tokenmill.decontamination.index import shared_from
from tokenmill.sources.content import METADATA_NAME, QUESTION_NAME
from tokenmill.sources.keys import fold
from tokenmill.sources.shapes import is_message

_OTHER_QUESTION_NAME = re.compile(
    r"stem|turns|sentence\d?|premise|hypothesis|inputs|questions"
    r"|(question|problem)_?(statement|content|description|body)"
)
_ANSWER_NAME = re.compile(r"(.*_)?(answer|solution|response|completion|output|target|explanation)s?(_?text)?")
_DEEPEST = 4


class Part(NamedTuple):
    field: str
    text: str
    role: str  # question, answer or other


def _strings(value: Any, field: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    if isinstance(value, str | bytes):
        yield field or ("text",), value if isinstance(value, str) else value.decode(errors="replace")
    elif len(field) > _DEEPEST:
        return
    elif is_message(value):
        role = fold(value.get("role", value.get("from")))
        if name := {"user": "question", "human": "question", "assistant": "answer", "gpt": "answer"}.get(
            role
        ):
            for inner, text in _strings(value.get("content", value.get("value"))):
                yield from [((*field, name), text)] * (inner[-1] != "type")
    elif isinstance(value, dict):
        for key, inner in value.items():
            if isinstance(inner, str):
                yield (*field, str(key)), inner
            else:
                yield from _strings(inner, (*field, str(key)))
    elif isinstance(value, list):
        for inner in value:
            yield from _strings(inner, field)


@functools.lru_cache(maxsize=1024)
def _role(field: tuple[str, ...]) -> str:
    # In {"question": {"text": ...}} it is the outer key that tells.
    name = fold(field[-2] if field[1:] and fold(field[-1]) == "text" else field[-1]).replace(" ", "_")
    if QUESTION_NAME.fullmatch(name) or _OTHER_QUESTION_NAME.fullmatch(name):
        return "question"
    return "answer" if _ANSWER_NAME.fullmatch(name) else "label" if METADATA_NAME.fullmatch(name) else "other"


def parts_of(record: Any) -> list[Part]:
    """Return a record's texts, without its labels."""
    return [
        Part(".".join(field), text, role)
        for field, text in _strings(record)
        if (role := _role(field)) != "label" and text.strip()
    ]


def _tells_items_apart(part: Part) -> bool:
    # A single word in a field of unknown meaning is likely a key.
    is_prose = " " in part.text or not part.text.isascii()
    return part.role == "question" or (part.role == "other" and is_prose)


def stock_texts(records: Sequence[list[Part]]) -> set[str]:
    """Return the whole fields that many different items have, such as an instruction or a system prompt.

    A question may recur too, with other answers or instructions, but then nothing in its record is rarer.
    """
    distinct = {frozenset(part.text for part in parts): parts for parts in records}
    uses, enough = Counter(text for texts in distinct for text in texts), shared_from(len(distinct))
    beside_rarer = Counter[str]()
    for texts, parts in distinct.items():
        if frequent := [text for text in texts if uses[text] >= enough]:
            rarest = min(
                (uses[part.text] for part in parts if _tells_items_apart(part)), default=len(distinct)
            )
            beside_rarer.update(text for text in frequent if uses[text] > rarest)
    return {text for text, count in beside_rarer.items() if count >= enough}


def sought_parts(parts: list[Part], stock: set[str]) -> list[tuple[Part, bool]]:
    """Return what to look for, and whether each asks. Anyone may quote a passage beside a question."""
    own = [part for part in parts if part.text not in stock]
    asking = "question" if any(part.role == "question" for part in own) else "other"
    return [(part, part.role == asking) for part in own if part.role in (asking, "answer")]
