"""A conversation's shape, and the skeleton that stands for every conversation of that shape.

In a skeleton each piece of data is a numbered slot, so its rendering shows what the template puts where.
"""

import json
import re
from enum import IntEnum
from typing import Any, NamedTuple

from tokenmill.chat.records import TOOL_ROLES, Conversation, Message

# Digits, for the same reason as the salt in injection.py.
_SLOT = re.compile(r"7391(\d{7})(\d)1937")


class SlotKind(IntEnum):
    CONTENT = 0
    REASONING = 1
    CALL = 2
    TOOL = 3  # a tool's schema, which belongs to no message


class Slot(NamedTuple):
    message: int
    kind: SlotKind
    start: int
    end: int


class MessageShape(NamedTuple):
    role: str
    content: str | tuple[str, ...] | None = "text"  # a form (see `_form`), or one for each part
    reasoning: str | None = None  # a form too
    calls: tuple[type, ...] = ()  # the type of each call's arguments
    wanted: bool = True  # False for OpenAI's `"weight": 0`


class ConversationShape(NamedTuple):
    messages: tuple[tuple[Any, ...], ...]  # the leading fields of MessageShape: bare tuples are quicker
    tools: int | None = None


def shape_of(conversation: Conversation) -> ConversationShape:
    shapes: list[tuple[Any, ...]] = []
    for message in conversation.messages:
        content = message.get("content")
        if len(message) == 2 and type(content) is str:
            shapes.append((message["role"], _form(content)))
            continue
        if isinstance(content, list) and content and all(map(_is_text_part, content)):
            content = tuple(_form(part["text"]) for part in content)
        elif content is not None:
            content = _form(content) if isinstance(content, str) else "object"
        calls = tuple(type(call["function"]["arguments"]) for call in message.get("tool_calls", ()))
        reasoning = _form(message["reasoning_content"]) if "reasoning_content" in message else None
        shapes.append((message["role"], content, reasoning, calls, message.get("weight") != 0))
    return ConversationShape(tuple(shapes), None if conversation.tools is None else len(conversation.tools))


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text"


def _form(text: str) -> str:
    """Classify text as templates do: none, only white space, inline reasoning, or other text."""
    if not text or text.isspace():
        return text and " "
    if "</think>" in text and text.partition("</think>")[0].replace("<think>", "").strip():
        return "think"
    return "text"


def slot(message: int, kind: SlotKind) -> str:
    return f"7391{message:07}{kind:d}1937"


def find_slots(text: str) -> list[Slot]:
    return [Slot(int(match[1]), SlotKind(int(match[2]) % 4), *match.span()) for match in _SLOT.finditer(text)]


def skeleton(shape: ConversationShape) -> Conversation:
    messages: list[Message] = []
    unanswered: list[str] = []
    for index, fields in enumerate(shape.messages):
        role, content, reasoning, calls, _ = MessageShape(*fields)
        message: Message = {"role": role}
        if isinstance(content, tuple):
            message["content"] = [{"type": "text", "text": _fill(form, index, role)} for form in content]
        elif content is not None:
            message["content"] = _fill(content, index, role)
        if reasoning is not None:
            thought = slot(index, SlotKind.REASONING) if reasoning.strip() else reasoning
            message["thinking"] = message["reasoning_content"] = thought
        if calls:
            unanswered = [f"c{index % 10_000:04}{number:04}" for number in range(len(calls))]
            message["tool_calls"] = [_call(*call, index) for call in zip(unanswered, calls, strict=True)]
        if role in TOOL_ROLES:
            message |= {"name": "probe", "tool_call_id": unanswered.pop(0) if unanswered else "c" * 9}
        messages.append(message)
    return Conversation(messages, None if shape.tools is None else [_tool()] * shape.tools)


def _fill(form: str, index: int, role: str) -> Any:
    content = slot(index, SlotKind.CONTENT)
    if form == "object":
        return {"key": content}
    if form == "think" and role == "assistant":
        return f"<think>\n{slot(index, SlotKind.REASONING)}\n</think>\n\n{content}"
    return content if form.strip() else form


def _call(identifier: str, arguments_type: type, index: int) -> dict[str, Any]:
    # The name is no slot: some templates repeat it in the tool's turn.
    arguments = {"key": slot(index, SlotKind.CALL)}
    function = {"name": "probe", "arguments": json.dumps(arguments) if arguments_type is str else arguments}
    return {"id": identifier, "type": "function", "function": function}


def _tool() -> dict[str, Any]:
    properties = {"key": {"type": "string", "description": "Any text."}}
    parameters = {"type": "object", "properties": properties, "required": ["key"]}
    function = {"name": "probe", "description": slot(0, SlotKind.TOOL), "parameters": parameters}
    return {"type": "function", "function": function}
