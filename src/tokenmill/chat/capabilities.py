"""The forms of data that a template can take, found by trying them, and records adapted to fit.

A form that the template handles is passed as it is, so the text equals transformers'. One that it would
refuse, drop or print as Python's repr is converted.
"""

import json
from dataclasses import dataclass
from typing import Any

from tokenmill.chat.messages import TOOL_ROLES, Message, ToolResult
from tokenmill.chat.records import Conversation
from tokenmill.chat.sandbox import RefusedError, Template
from tokenmill.chat.skeleton import ConversationShape, MessageShape, SlotKind, find_slots, skeleton, slot
from tokenmill.sources.shapes import BadRecord, parse_json

USER, ASSISTANT, SYSTEM, TOOL = map(MessageShape, ("user", "assistant", "system", "tool"))


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    arguments: tuple[type, ...]  # dict, str or both; neither where it does not show tool calls
    needs_content: bool  # beside tool calls
    takes_parts: frozenset[str]  # in these roles
    takes_result_objects: bool

    @property
    def call(self) -> MessageShape:
        """An assistant's message with one call, in a form that the template shows."""
        return MessageShape("assistant", "" if self.needs_content else None, calls=self.arguments[:1])


def attempt(template: Template, *messages: MessageShape, prompt: bool = False) -> str:
    """Return the rendered skeleton, or "" where the template refuses it."""
    tools = 1 if template.needs_tools or any(message.calls for message in messages) else None
    try:
        return template.render(skeleton(ConversationShape(messages, tools)), prompt=prompt)
    except RefusedError:
        return ""


def fit_template(template: Template) -> Template:
    """Find what the template needs in order to show a question, an answer and a call at all."""
    for candidate in (template, template.needing("parts"), template.needing("tools")):
        text = attempt(candidate, USER, ASSISTANT)
        if slot(0, SlotKind.CONTENT) in text and slot(1, SlotKind.CONTENT) in text:
            template = candidate
            break
    with_null = template.needing("null")
    if not learn_capabilities(template).arguments and learn_capabilities(with_null).arguments:
        return with_null
    with_key = template.needing("content_key")
    null, absent, empty = (
        attempt(form, USER, MessageShape("assistant", content, calls=(dict,)), TOOL, ASSISTANT)
        for form, content in ((with_key, None), (template, None), (template, ""))
    )
    other = absent or empty
    # A longer text would spell None.
    is_tidier = 0 < len(null) < len(other) and len(find_slots(null)) == len(find_slots(other))
    return with_key if is_tidier else template


def learn_capabilities(template: Template) -> Capabilities:
    def show_call(content: str | None, arguments: type, *rest: MessageShape) -> str:
        text = attempt(template, USER, MessageShape("assistant", content, calls=(arguments,)), *rest)
        return text if slot(1, SlotKind.CALL) in text else ""

    as_object, as_text = (show_call("", kind) or show_call(None, kind) for kind in (dict, str))
    if repr({"key": slot(1, SlotKind.CALL)}) in as_object and as_text:
        as_object = ""
    arguments: tuple[type, ...] = (dict,) if as_object else ()
    is_verbatim = json.dumps({"key": slot(1, SlotKind.CALL)}) in as_text and '"key":' in as_object
    if as_text and (is_verbatim or as_object in ("", as_text)):
        arguments += (str,)
    kind = arguments[0] if arguments else dict
    needs_content = bool(arguments) and any(
        show_call("", kind, *rest) and not show_call(None, kind, *rest) for rest in ((), (TOOL, ASSISTANT))
    )
    if not arguments:
        needs_content = not attempt(template, USER, MessageShape("assistant", None, calls=(dict,)))
    call = MessageShape("assistant", "" if needs_content or not arguments else None, calls=arguments[:1])
    lead_ins = {SYSTEM: (), USER: (), ASSISTANT: (USER,), TOOL: (USER, call)}

    def shows(message: MessageShape, content: Any) -> bool:
        before, after = lead_ins[message], (USER,) if message is SYSTEM else ()
        text = attempt(template, *before, message._replace(content=content), *after)
        shown = slot(len(before), SlotKind.CONTENT)
        return shown in text and f"'{shown}'" not in text and f'"text": "{shown}"' not in text

    return Capabilities(
        arguments=arguments,
        needs_content=needs_content,
        takes_parts=frozenset(message.role for message in lead_ins if shows(message, ("text",))),
        takes_result_objects=shows(TOOL, "object"),
    )


def adapt(conversation: Conversation, capabilities: Capabilities) -> Conversation:
    """Return the conversation in a form that the template takes: itself, if that needs no change."""
    messages = conversation.messages
    for at, message in enumerate(conversation.messages):
        content = message.get("content")
        if type(content) is str and "tool_calls" not in message:
            continue
        messages = list(messages) if messages is conversation.messages else messages
        message = messages[at] = message.copy()
        _adapt_content(message, content, capabilities)
        if "tool_calls" in message and capabilities.arguments:
            message["tool_calls"] = [
                call | {"function": call["function"].copy()} for call in message["tool_calls"]
            ]
            for call in message["tool_calls"]:
                _adapt_arguments(call["function"], capabilities, at + 1)
    return conversation if messages is conversation.messages else conversation._replace(messages=messages)


def _adapt_content(message: Message, content: Any, capabilities: Capabilities) -> None:
    if content is None and capabilities.needs_content:
        message["content"] = ""
    elif isinstance(content, ToolResult):
        keep = capabilities.takes_result_objects and isinstance(content.value, dict)
        message["content"] = content.value if keep else _as_json(content.value)
    elif isinstance(content, list):
        role = "tool" if message["role"] in TOOL_ROLES else message["role"]
        if role not in capabilities.takes_parts:
            message["content"] = "".join(part["text"] for part in content)


def _adapt_arguments(function: dict[str, Any], capabilities: Capabilities, number: int) -> None:
    arguments = function["arguments"]
    if isinstance(arguments, capabilities.arguments):
        return
    if isinstance(arguments, dict):
        function["arguments"] = _as_json(arguments)
        return
    what = f"the arguments field of a tool call in message {number}"
    function["arguments"] = parse_json(arguments.strip() or "{}", what)
    if not isinstance(function["arguments"], dict):
        raise BadRecord(f"{what} is not a JSON object. Make it one")


def _as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise BadRecord(f"it holds a value that JSON lacks ({error}). Store that as text") from None
