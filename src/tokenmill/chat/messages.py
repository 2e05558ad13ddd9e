"""Messages as OpenAI, ShareGPT, Anthropic, Gemini and ms-swift write them, in one form."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenmill.chat.tools import parse_call, without_nulls
from tokenmill.sources.keys import fold
from tokenmill.sources.message_keys import REASONING_KEYS, content_key, pair_keys, reasoning_key, respelled
from tokenmill.sources.shapes import FLAGS, BadRecord, as_list, as_text, is_flagged, kind_of, parse_json

Message = dict[str, Any]

TOOL_ROLES = frozenset({"tool", "function", "ipython", "environment"})
ROLES = TOOL_ROLES | {"system", "developer", "user", "assistant"}
UNTRAINED = "untrained parts"  # a message's key for the numbers of those
_ROLE_ALIASES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response", "tool_result"), "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("thinking", "reasoning")
_THOUGHT_THEN_CALL = re.compile(
    r"\s*(?:<think>(.*?)</think>)?\s*(?:<tool_call>(.*)</tool_call>\s*|(.*))", re.DOTALL
)


class ToolResult(NamedTuple):
    """What a tool returned, where that is JSON other than text."""

    value: Any


def parse_messages(turns: list[Any]) -> list[Message]:
    messages: list[Message] = []
    has_old_calls = False
    for number, raw in enumerate(turns, 1):
        if not isinstance(raw, dict):
            raise BadRecord(f"message {number} is {kind_of(raw)}. Make it an object with role and content")
        role = raw.get("role")
        if len(raw) == 2 and type(raw.get("content")) is str and type(role) is str and role in ROLES:
            messages.append(raw)
            continue
        for message in _spelled_out(respelled(raw)):
            has_old_calls |= bool(message.get("function_call"))
            is_call = message.get("role") == "tool_call"
            *results, message = _parse_message(message, number)
            # ms-swift writes each call as a message, after the text that goes with it.
            if is_call and messages and _can_join(messages[-1], message):
                before = messages.pop()
                message = before | {"tool_calls": [*before.get("tool_calls", ()), *message["tool_calls"]]}
            messages += [*results, message]
    return _with_tool_role(messages) if has_old_calls else messages


def _can_join(before: Message, call: Message) -> bool:
    return (
        before["role"] == "assistant"
        and before.get("weight") == call.get("weight")
        and "thinking" not in call
    )


def _with_tool_role(messages: list[Message]) -> list[Message]:
    """Make the results of old-style function calls those of tools, as the calls have become."""
    return [message | {"role": "tool"} if message["role"] == "function" else message for message in messages]


def _spelled_out(message: Message) -> Iterator[Message]:
    """Yield the messages that an item of the list stands for, each with `role` and `content`."""
    if pair := pair_keys(message):
        if message.get("system"):
            yield {"role": "system", "content": message["system"]}
        yield {"role": "user", "content": message[pair[0]]}
        flags = {key: message[key] for key in FLAGS & message.keys()}
        yield flags | {"role": "assistant", "content": message[pair[1]]}
        return
    if "role" not in message:
        message["role"] = message.pop("from", "user" if "parts" in message else None)
    if "content" not in message and (key := content_key(message)):
        message["content"] = message.pop(key)
    yield message


def _parse_message(message: Message, number: int) -> list[Message]:
    """Return the message, after any tool results that its parts held."""
    if message["role"] in _CALL_ROLES:
        _read_call_turn(message, number)
    role = message["role"] = _parse_role(message["role"], number)
    if "function_call" in message:
        call = parse_json(message.pop("function_call"), f"function_call of message {number}")
        message["tool_calls"] = [*(message.get("tool_calls") or ()), call]
    if field := reasoning_key(message):
        message["reasoning_content"] = as_text(message[field], f"{field} of message {number}")
    results = _read_content(message, role, number) if "content" in message else []
    if results and not message["content"]:
        return results
    if "tool_calls" in message:
        calls = as_list(message.pop("tool_calls") or [], f"tool_calls of message {number}")
        if calls and role != "assistant":
            raise BadRecord(f"message {number} has tool_calls. Only the assistant's may")
        if calls:
            message["tool_calls"] = [parse_call(call, number) for call in calls]
    if "reasoning_content" in message:  # templates read it under either name, and transformers fills in both
        thinking = message.pop("thinking", None) or message["reasoning_content"]
        message = {"thinking": thinking, **message}
    if "content" not in message and "tool_calls" not in message:
        if "reasoning_content" not in message:
            raise BadRecord(f'message {number} has no content. Give it some, or ""')
        message["content"] = ""
    if role == "assistant":
        _read_flags(message, number)
    return [*results, message]


def _read_flags(message: Message, number: int) -> None:
    if unclear := message.keys() & {"mask", "train_detail"}:
        raise BadRecord(
            f"message {number} has {min(unclear)}, which is not read. "
            'Put "train": false on the messages or parts that must not be trained'
        )
    if is_flagged(message):
        message["weight"] = 0


def _read_call_turn(message: Message, number: int) -> None:
    content = message.pop("content", None)
    if isinstance(content, str) and (found := _THOUGHT_THEN_CALL.fullmatch(content)):
        content = found[3] if found[2] is None else found[2]
        if found[1] and found[1].strip():
            message["reasoning_content"] = found[1].strip("\n")
    calls = parse_json(content, f"the call in message {number}")
    message.update(role="assistant", tool_calls=calls if isinstance(calls, list) else [calls])


def _parse_role(role: Any, number: int) -> str:
    name = _ROLE_ALIASES.get(fold(role), fold(role)) if isinstance(role, str) else None
    if name == "pretrain":
        raise BadRecord(
            f"message {number} is plain text. Read it with --map text='{{messages.{number - 1}.content}}'"
        )
    if name not in ROLES:
        found = "no role" if role is None else f"the unknown role {repr(role)[:40]}"
        raise BadRecord(f"message {number} has {found}. Use system, user, assistant or tool")
    return str(name)


def _read_content(message: Message, role: str, number: int) -> list[Message]:
    """Sort the parts of a message into its text, reasoning and calls. Return the tool results among them."""
    content = message["content"]
    if isinstance(content, str):
        return []
    if role in TOOL_ROLES and not (content and isinstance(content, list) and all(map(_is_part, content))):
        message["content"] = ToolResult(content)
        return []
    if not isinstance(content, list):
        message["content"] = as_text(content, f"the content of message {number}")
        return []
    texts: list[dict[str, str]] = []
    thoughts: list[str] = []
    results: list[Message] = []
    for part in ({"text": item} if isinstance(item, str) else without_nulls(item) for item in content):
        kind = part.get("type") or "text"
        call = _call_in(part)
        is_thought = kind in _REASONING_PARTS or part.get("thought") is True
        if (call or is_thought) and is_flagged(part):
            raise BadRecord(
                f"message {number} marks a call or reasoning as untrained. Mark the whole message"
            )
        if call:
            message["tool_calls"] = [*(message.get("tool_calls") or ()), call]
        elif result := _tool_result(part, number):
            results.append(result)
        elif is_thought:
            thoughts.append(_text_of(part, number, kind))
        else:
            if role == "assistant" and is_flagged(part):
                message.setdefault(UNTRAINED, []).append(len(texts))
            texts.append({"type": "text", "text": _text_of(part, number)})
    message["content"] = texts or ""
    if thoughts and message.get("reasoning_content") != "".join(thoughts):
        message["reasoning_content"] = message.get("reasoning_content", "") + "".join(thoughts)
        message.pop("thinking", None)
    if (
        texts
        and len(message.get(UNTRAINED, ())) == len(texts)
        and not message.keys() & {"tool_calls", *REASONING_KEYS}
    ):
        del message[UNTRAINED]
        message["weight"] = 0
    return results


def _inner(part: dict[str, Any], *keys: str) -> Any:
    return next((part[key] for key in keys if isinstance(part.get(key), dict)), None)


def _call_in(part: dict[str, Any]) -> Any:
    if inner := _inner(part, "functionCall", "function_call", "tool_call"):
        return inner
    return part.get("value", part) if part.get("type") in ("tool_use", *_CALL_ROLES) else None


def _tool_result(part: dict[str, Any], number: int) -> Message | None:
    if part.get("type") == "tool_result":
        result = {"tool_call_id": part.get("tool_use_id"), "content": part.get("content", "")}
    elif inner := _inner(part, "functionResponse", "function_response"):
        result = {
            "tool_call_id": inner.get("id"),
            "name": inner.get("name"),
            "content": inner.get("response", ""),
        }
    else:
        return None
    message = {"role": "tool", **without_nulls(result)}
    if _read_content(message, "tool", number):
        raise BadRecord(f"message {number} has a tool result inside another. Flatten it")
    return message


def _is_part(item: Any) -> bool:
    """Tell a part from a tool's own JSON: it is typed, and has a field named after its type."""
    if not isinstance(item, dict):
        return False
    kind = item.get("type")
    if kind is None:
        return _inner(item, "functionResponse", "function_response") is not None
    return isinstance(kind, str) and (
        kind in item or kind in (*_TEXT_PARTS, "tool_result", "image", "audio", "video")
    )


def _text_of(part: dict[str, Any], number: int | None, other_kind: str = "text") -> str:
    kind = part.get("type") or "text"
    text = next((part[key] for key in ("text", "value", "content", other_kind) if key in part), None)
    if kind not in (*_TEXT_PARTS, other_kind) or not isinstance(text, str):
        raise BadRecord(
            f"{f'message {number}' if number else 'the system prompt'} has a content part without text "
            f"({repr(part.get('type') or list(part))[:40]}). Only text can be tokenized: remove the part or "
            "the record"
        )
    return text


def parse_system(value: Any) -> str:
    """Return the text of a record's system prompt, which may be a message or a list of parts."""
    if isinstance(value, dict):
        value = value.get("parts", value.get("content", [value]))
    if not isinstance(value, list):
        return as_text(value, "system") if value else ""
    return "".join(item if isinstance(item, str) else _text_of(without_nulls(item), None) for item in value)
