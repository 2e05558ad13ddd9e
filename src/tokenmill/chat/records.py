"""Records of every known kind, as the messages and tools that a template takes."""

from typing import Any, NamedTuple

from tokenmill.sources.shapes import (
    BadRecord,
    as_list,
    as_text,
    find_turns,
    kind_of,
    known_shapes,
    parse_json,
)

Message = dict[str, Any]

TOOL_ROLES = frozenset({"tool", "function", "ipython", "environment"})
ROLES = TOOL_ROLES | {"system", "developer", "user", "assistant"}
_ROLE_ALIASES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function_response": "tool",
}
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")


class Conversation(NamedTuple):
    """A message's content is text, a list of text parts, a `ToolResult`, or absent beside tool calls."""

    messages: list[Message]
    tools: list[Any] | None


class ToolResult(NamedTuple):
    """What a tool returned, where that is JSON other than text."""

    value: Any


def parse_record(record: Any) -> Conversation | str:
    """Return a conversation, or the text of a plain document. The record is left as it was."""
    if isinstance(record, str):
        return record
    if isinstance(record, list):
        record = {"messages": record}
    if not isinstance(record, dict):
        raise BadRecord(f"it is {kind_of(record)}, not a record. Write one JSON object a line")
    turns = find_turns(record)
    if turns is None:
        if isinstance(record.get("text"), str):
            return str(record["text"])
        fields = ", ".join(repr(key)[:40] for key, value in list(record.items())[:12] if value is not None)
        raise BadRecord(
            f"its fields ({fields or 'none'}) are not a conversation. Give it {known_shapes()}, or text"
        )
    if not turns:
        raise BadRecord("it has no messages. Remove it")
    messages = [_parse_message(turn, number) for number, turn in enumerate(turns, 1)]
    if (system := record.get("system")) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": as_text(system, "system")})
    return Conversation(messages, _parse_tools(record.get("tools")))


def _parse_message(raw: Any, number: int) -> Message:
    if not isinstance(raw, dict):
        raise BadRecord(f"message {number} is {kind_of(raw)}. Make it an object with role and content")
    role = raw.get("role")
    if len(raw) == 2 and type(raw.get("content")) is str and type(role) is str and role in ROLES:
        return raw
    message = {key: value for key, value in raw.items() if value is not None}
    if role is None and "from" in message:
        _convert_sharegpt(message, number)
    role = message["role"] = _parse_role(message.get("role"), number)
    if "function_call" in message:
        raise BadRecord(f"message {number} has the old function_call field. Rewrite it as tool_calls")
    if "tool_calls" in message:
        calls = as_list(message.pop("tool_calls") or [], f"tool_calls of message {number}")
        if calls and role != "assistant":
            raise BadRecord(f"message {number} has tool_calls. Only the assistant's may")
        if calls:
            message["tool_calls"] = [_parse_call(call, number) for call in calls]
    for field in _REASONING_FIELDS:
        if field in message:  # templates read it under either name, and transformers fills in both
            reasoning = as_text(message[field], f"{field} of message {number}")
            message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
            break
    if "content" in message:
        message["content"] = _parse_content(message["content"], role, number)
    elif "tool_calls" not in message:
        if "reasoning_content" not in message:
            raise BadRecord(f'message {number} has no content. Give it some, or ""')
        message["content"] = ""
    return message


def _convert_sharegpt(message: Message, number: int) -> None:
    message["role"] = message.pop("from")
    if "value" in message:
        message["content"] = message.pop("value")
    if message["role"] == "function_call":
        calls = parse_json(message.pop("content", None), f"the call in message {number}")
        message.update(role="assistant", tool_calls=calls if isinstance(calls, list) else [calls])


def _parse_role(role: Any, number: int) -> str:
    name = _ROLE_ALIASES.get(role.lower(), role.lower()) if isinstance(role, str) else None
    if name not in ROLES:
        found = "no role" if role is None else f"the unknown role {repr(role)[:40]}"
        raise BadRecord(f"message {number} has {found}. Use system, user, assistant or tool")
    return str(name)


def _parse_content(content: Any, role: str, number: int) -> Any:
    if isinstance(content, str):
        return content
    if role in TOOL_ROLES and not (content and isinstance(content, list) and all(map(_is_part, content))):
        return ToolResult(content)
    if not isinstance(content, list):
        return as_text(content, f"the content of message {number}")
    return [_parse_part(part, number) for part in content] or ""


def _is_part(item: Any) -> bool:
    """Tell whether the item is a part of a message's content.

    A part is typed and has a field named after its type, which tells it from a tool's own JSON.
    """
    kind = item.get("type") if isinstance(item, dict) else None
    return isinstance(kind, str) and (kind in item or kind in (*_TEXT_PARTS, "image", "audio", "video"))


def _parse_part(part: Any, number: int) -> dict[str, str]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = (part.get("type") or "text") if isinstance(part, dict) else kind_of(part)
    if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
        raise BadRecord(
            f"message {number} has a content part without text ({repr(kind)[:40]}). "
            "Only text can be tokenized: remove the part or the record"
        )
    return {"type": "text", "text": part["text"]}


def _parse_call(raw: Any, number: int) -> dict[str, Any]:
    call = _without_nulls(raw)
    function = _without_nulls(call.get("function", call))
    if not isinstance(function.get("name"), str):
        raise BadRecord(f"message {number} has a tool call without a name. Give it function.name")
    if not isinstance(function.setdefault("arguments", {}), dict | str):
        raise BadRecord(
            f"message {number} has a tool call whose arguments are {kind_of(function['arguments'])}. "
            "Make them an object or JSON text"
        )
    if "function" in call:
        return call | {"function": function}
    return call | {"type": "function", "function": {key: function[key] for key in ("name", "arguments")}}


def _parse_tools(raw: Any) -> list[Any] | None:
    if raw is None or raw == "":
        return None
    tools = [parse_json(tool, "a tool") for tool in as_list(raw, "tools")]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRecord("one of its tools is not an object. Give each tool's JSON schema")
    return tools


def _without_nulls(value: Any) -> dict[str, Any]:
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else {}
