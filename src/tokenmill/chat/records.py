"""Records of every known shape, as the messages, tools and documents that a template takes."""

from typing import Any, NamedTuple

from tokenmill.chat.messages import UNTRAINED, Message, parse_messages, parse_system
from tokenmill.chat.tools import parse_tools
from tokenmill.sources import shapes
from tokenmill.sources.shapes import BadRecord, as_list, first_filled, kind_of


class Conversation(NamedTuple):
    """A message's content is text, a list of text parts, a `ToolResult`, or absent beside tool calls."""

    messages: list[Message]
    tools: list[Any] | None
    documents: list[Any] | None = None
    untrained_parts: tuple[tuple[int, int], ...] = ()  # the number of a message, and of its part


def parse_record(record: Any) -> Conversation | str:
    """Return a conversation, or the text of a plain document. The record is left as it was."""
    if isinstance(record, str):
        return record
    if isinstance(record, list):
        record = {"messages": record}
    if not isinstance(record, dict):
        raise BadRecord(f"it is {kind_of(record)}, not a record. Write one JSON object a line")
    if "chosen" in record and "text" not in record and (advice := shapes.preference_advice(record)):
        raise BadRecord(advice)
    shape = shapes.find_shape(record)
    if shape is None:
        if isinstance(record.get("text"), str):
            return str(record["text"])
        raise BadRecord(_why_no_conversation(record))
    turns = shape.turns(record)
    if not turns:
        raise BadRecord("it has no messages. Remove it")
    messages = parse_messages(turns)
    if len(record) > len(shape.keys):
        return _with_settings(messages, record)
    return Conversation(messages, None, None, _take_untrained(messages))


def _with_settings(messages: list[Message], record: dict[str, Any]) -> Conversation:
    if key := first_filled(record, shapes.SYSTEM_KEYS):
        system = parse_system(record[key])
        if system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
    tools = parse_tools(record[key]) if (key := first_filled(record, shapes.TOOL_KEYS)) else None
    documents = [
        item if isinstance(item, dict) else {"text": shapes.as_text(item, "a document")}
        for item in as_list(record.get("documents") or [], "documents")
    ]
    return Conversation(messages, tools, documents or None, _take_untrained(messages))


def _take_untrained(messages: list[Message]) -> tuple[tuple[int, int], ...]:
    """Move the marks of untrained parts out of the messages, where a template might print them."""
    return tuple(
        (number, part)
        for number, message in enumerate(messages)
        if UNTRAINED in message
        for part in message.pop(UNTRAINED)
    )


def _why_no_conversation(record: dict[str, Any]) -> str:
    for shape in shapes.SHAPES:
        if all(key in record for key in shape.keys):
            null = next(key for key in shape.keys if record[key] is None)
            return f"its {null} is null, so it is not a conversation. Fill it in"
    fields = ", ".join(repr(key)[:40] for key, value in list(record.items())[:12] if value is not None)
    return (
        f"its fields ({fields or 'none'}) are not a conversation. "
        f"Give it {shapes.KNOWN_SHAPES}, or text; or pass --map"
    )
