"""Tool schemas and tool calls of any vendor, in the form that chat templates take."""

import json
from typing import Any

from tokenmill.sources.shapes import BadRecord, as_list, kind_of, parse_json

_SCHEMA_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema")
_ARGUMENT_KEYS = ("arguments", "args", "input", "parameters")


def without_nulls(value: Any) -> dict[str, Any]:
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else {}


def parse_tools(raw: Any) -> list[Any] | None:
    if isinstance(raw, str) and raw.strip() in ("", "None"):
        return None
    raw = parse_json(raw, "tools")
    if raw is None or raw in ("", {}):
        return None
    tools: list[Any] = []
    for tool in (
        parse_json(item, "a tool") for item in ([raw] if isinstance(raw, dict) else as_list(raw, "tools"))
    ):
        if not isinstance(tool, dict):
            raise BadRecord("one of its tools is not an object. Give each tool's JSON schema")
        declared = tool.get("functionDeclarations") or tool.get("function_declarations")
        tools += (parse_tools(declared) or []) if declared else [_wrapped(tool)]
    return tools


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool or "name" not in tool or tool.get("type", "function") != "function":
        return tool
    function = {
        "parameters" if key in _SCHEMA_KEYS else key: value for key, value in tool.items() if key != "type"
    }
    return {"type": "function", "function": function}


def parse_call(raw: Any, number: int) -> dict[str, Any]:
    call = without_nulls(parse_json(raw, f"a tool call in message {number}"))
    function = without_nulls(call.get("function", call))
    if not isinstance(function.get("name"), str):
        raise BadRecord(f"message {number} has a tool call without a name. Give it function.name")
    key = next((key for key in _ARGUMENT_KEYS if key in function), "arguments")
    arguments = function.get(key, {})
    if key != "arguments":
        function.pop(key)
    while isinstance(arguments, str) and arguments.lstrip().startswith('"'):  # encoded more than once
        try:
            arguments = json.loads(arguments)
        except ValueError:
            break
    if not isinstance(arguments, dict | str):
        raise BadRecord(
            f"message {number} has a tool call whose arguments are {kind_of(arguments)}. "
            "Make them an object or JSON text"
        )
    function["arguments"] = arguments
    if "function" in call:
        return call | {"function": function}
    if key != "arguments":
        call.pop(key)
    return call | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
