"""Accounting for fields: which were read, which were not, and which of those look like content."""

import re
import shlex
from typing import Any, NamedTuple

from tokenmill.options import ReadOptions
from tokenmill.sources import shapes
from tokenmill.sources.content import Content, content_kind, weight
from tokenmill.sources.fields import conversation
from tokenmill.sources.keys import Field, fold, key_like, leaves
from tokenmill.sources.mapping import keeps, look_up
from tokenmill.sources.types import MOST_FIELDS, FieldSurvey, FileLayout

_MESSAGE_KEYS = shapes.FLAGS | {
    "role", "from", "content", "value", "text", "parts", "name", "tool_calls", "tool_call_id",
    "function_call", "reasoning_content", "reasoning", "thinking", "human", "user", "assistant", "system",
    "input", "output",
}  # fmt: skip
_PART_OF_AN_ANSWER = re.compile("(.*_)?(reasoning|rationale|explanation|solution|cot|thoughts?|thinking)")
_MOST_PLANS = 1000


class _Plan(NamedTuple):
    """How records with a certain set of keys are read."""

    shape: tuple[str, ...]  # the keys of a conversation's shape, if it is read as one
    read: frozenset[Field]  # in lower case
    others: tuple[Any, ...]  # the keys that are not read whole
    turns: Any  # the key of its messages, if they are a list


class Surveyor:
    """Looks at every record, and closely only at a value that is its field's largest so far."""

    def __init__(self, layout: FileLayout, options: ReadOptions) -> None:
        self._layout, self._map = layout, options.map
        self._plans: dict[tuple[Any, ...], _Plan] = {}
        self._largest: dict[Any, int] = {}
        self.survey = layout.survey

    def add(self, record: Any) -> None:
        if isinstance(record, list):
            record = {"messages": record}
        elif not isinstance(record, dict):
            return
        keys = tuple([key for key, value in record.items() if value is not None])
        plan = self._plans.get(keys) or self._learn(record, keys)
        for key in plan.others:
            if self._is_largest(key, record[key]):
                self._look((), key, record[key], plan)
        if plan.turns is not None and type(turns := record[plan.turns]) is list:
            for message in turns:
                if type(message) is dict and len(message) > 2:
                    for key in sorted(message.keys() - _MESSAGE_KEYS, key=str):
                        if self._is_largest((plan.turns, key), message[key]):
                            self._look((f"{plan.turns}[]",), key, message[key], plan)

    def _is_largest(self, key: Any, value: Any) -> bool:
        # Among flags and numbers, false and 0 are the telling ones.
        size = len(value) if type(value) is str else weight(value) or not value
        if size <= self._largest.get(key, -1):
            return False
        self._largest[key] = size
        return True

    def _learn(self, record: dict[Any, Any], keys: tuple[Any, ...]) -> _Plan:
        layout, shape, folded = self._layout, None, conversation(record)
        read = [found[0] for name in layout.mapped or () if (found := look_up(record, name))]
        if layout.is_chat:
            kept = {key: folded[key] for key in folded if not self._map or keeps(key, self._map)}
            shape = shapes.find_shape(kept)
            own_keys = _read_keys(kept, shape, is_mapped=bool(self._map))
            read += [(key_like(record, key),) for key in own_keys]
        elif not self._map:
            read.append(layout.field or ("text",))
        read += [found[0] for name in layout.consulted if (found := look_up(record, name))]
        name = shape.name if shape else "--map" if self._map else "text"
        self.survey += FieldSurvey((name,), tuple(_shown(field) for field in read))
        lower = {tuple(map(fold, field)) for field in read}
        others = tuple(key for key in keys if (fold(key),) not in lower)
        if (
            not (layout.is_chat or self._map)
            and shapes.has_chat_keys(folded)
            and (own := shapes.find_shape(folded))
        ):
            others = self._note_conversation(own, others)
        turns = next((key for key in keys if shape and (fold(key),) == shape.keys), None)
        plan = _Plan(shape.keys if shape else (), frozenset(lower), others, turns)
        if len(self._plans) < _MOST_PLANS:
            self._plans[keys] = plan
        return plan

    def _note_conversation(self, shape: shapes.RecordShape, others: tuple[Any, ...]) -> tuple[Any, ...]:
        """Warn once of a conversation beside the text, and return the other keys."""
        own = [key for key in others if fold(key) in shape.keys + shape.optional_keys]
        warning = (
            f"Records are read as text, from {_shown(self._layout.field)!r}, so their prompts are trained "
            f"too. They also hold {shape.name}. To read those and mask the prompts, pass --chat-template."
        )
        self.survey += FieldSurvey(
            unread=tuple(_shown((key,)) for key in own), warnings=((shape.name, warning),)
        )
        return tuple(key for key in others if key not in own)

    def _look(self, above: Field, key: Any, value: Any, plan: _Plan) -> None:
        if len(self.survey.warnings) >= MOST_FIELDS:
            return
        for field, item in leaves({key: value}, above):
            lower, name = tuple(map(fold, field)), _shown(field)
            if item is None or any(lower[: len(read)] == read[: len(lower)] for read in plan.read):
                continue
            warnings: tuple[tuple[str, str], ...] = ()
            if kind := content_kind(field, item):
                advice = self._advice(name, kind, plan)
                warnings = (
                    (name, f"The field {name!r} looks like {kind.value}, and was not read. {advice}"),
                )
            if warnings or name not in self.survey.unread:
                self.survey += FieldSurvey(unread=(name,), warnings=warnings)

    def _advice(self, name: str, kind: Content, plan: _Plan) -> str:
        field = f"{{{name}}}"
        if kind is Content.MEDIA:
            return "Only text can be tokenized."
        if kind is Content.FLAG and "[]" not in name:
            return f"To leave out such records, pass --where {shlex.quote(_keeping(name))}."
        if "[]" in name:
            return "Move it into the message's content or reasoning_content, unless the template reads it."
        if self._map:
            return f"To use it, put {field} in --map."
        if kind is Content.MESSAGES:
            templates = {"messages": field}
        elif len(plan.shape) == 2:
            prompt, completion = (f"{{{key}}}" for key in plan.shape)
            if _PART_OF_AN_ANSWER.fullmatch(fold(name)):
                templates = {"prompt": prompt, "completion": rf"{field}\n\n{completion}"}
            else:
                templates = {"prompt": rf"{prompt}\n\n{field}", "completion": completion}
        elif plan.shape:
            templates = {"tools" if re.search("tool|function", name) else "system": field}
        else:
            templates = {"text": rf"{{{_shown(self._layout.field or ('text',))}}}\n\n{field}"}
        return "To use it, pass " + " ".join(
            f"--map {key}={shlex.quote(text)}" for key, text in templates.items()
        )


def _keeping(flag: str) -> str:
    is_skip = fold(flag.rpartition(".")[2]) in shapes.SKIP_FLAGS
    return f"{flag} is None or {'not ' * is_skip}{flag}"


def _read_keys(record: shapes.Record, shape: shapes.RecordShape | None, *, is_mapped: bool) -> list[str]:
    if shape is None and not is_mapped:
        return ["text"] * ("text" in record)
    keys = [*(shape.keys + shape.optional_keys if shape else ()), *shapes.SETTING_KEYS]
    keys += [
        shapes.first_filled(record, choices) or choices[0]
        for choices in (shapes.SYSTEM_KEYS, shapes.TOOL_KEYS)
    ]
    keys += [
        key
        for key in record
        if key in shapes.FLAGS and (key not in shapes.LABELS or type(record[key]) is bool)
    ]
    return [key for key in keys if record.get(key) is not None]


def _shown(field: Field) -> str:
    return ".".join(map(str, field))[:80].encode(errors="replace").decode()
