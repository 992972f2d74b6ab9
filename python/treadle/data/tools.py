"""Tools and calls of them, from any dialect to OpenAI's form."""

import json
from typing import Any

from treadle.base.errors import InputError, brief
from treadle.data.cells import embedded, unpacked

_Object = dict[str, Any]


def read_tools(given: Any) -> list[_Object]:
    given = unpacked(given, "tools") or []
    if isinstance(given, dict):  # Bedrock's toolConfig, or a single tool.
        given = given.get("tools", [given])
    tools = list(map(unpacked, given)) if isinstance(given, list) else [given]
    if not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"tools should be a list of objects, not {brief(given)}")
    return list(map(_tool, tools))


def _tool(tool: _Object) -> _Object:
    if isinstance(function := unpacked(tool.get("function")), dict):
        return tool | {"function": function}
    bare = dict(tool.get("toolSpec") or tool)
    if bare.pop("type", None) not in (None, "function"):
        return tool  # One that is built into the model, such as a browser.
    if (schema := bare.pop("inputSchema", None) or bare.pop("input_schema", None)) is not None:
        bare["parameters"] = (
            unpacked(schema.get("json", schema)) if isinstance(schema, dict) else schema
        )
    return {"type": "function", "function": bare}


def read_calls(given: Any) -> list[_Object]:
    """Arguments that came as JSON text are `Exact`."""
    calls = unpacked(given, "tool_calls") or []
    calls = list(map(unpacked, calls)) if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) for call in calls):
        raise InputError("has tool calls that are not a list of objects")
    return list(map(_call, calls))


class Exact(dict[str, Any]):
    """An object that no table has padded with nulls."""


def _call(given: _Object) -> _Object:
    call = _present(given)
    if isinstance(function := unpacked(call.get("function")), dict):
        function = _present(function)
    else:
        number = call.get("id") or call.get("toolUseId")
        arguments = next((call[k] for k in ("arguments", "input", "parameters") if k in call), None)
        function = _present({"name": call.get("name"), "arguments": arguments})
        call = _present({"id": number, "type": "function"})
    if not isinstance(function.get("name"), str):
        raise InputError("has a tool call without a name")
    if isinstance(text := function.get("arguments"), str):
        parsed = embedded(text, "arguments") if text.strip() else {}
        function["arguments"] = Exact(parsed) if isinstance(parsed, dict) else text
    return call | {"function": function}


def _present(fields: _Object) -> _Object:
    return {key: value for key, value in fields.items() if value is not None}


def is_padded(messages: list[Any], tools: list[_Object]) -> bool:
    """Whether a table has given each object of the row the fields of all the others, as nulls."""

    def has_null(value: Any, meant: tuple[str, ...]) -> bool:
        if isinstance(value, dict):
            return any(
                key not in meant if item is None else has_null(item, meant)
                for key, item in value.items()
            )
        return isinstance(value, list) and any(has_null(item, meant) for item in value)

    nullable = ("content", "refusal")  # In OpenAI's own replies.
    fields = (v for m in messages if isinstance(m, dict) for k, v in m.items() if k not in nullable)
    return None in fields or has_null(tools, ("default", "const"))


def without_nulls(value: Any) -> Any:
    if isinstance(value, Exact):
        return value
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def with_arguments_as_text(call: _Object) -> _Object:
    """For the templates that take a call's arguments in no other way."""
    function = call["function"]
    if isinstance(arguments := function.get("arguments", {}), str):
        return call
    return call | {"function": function | {"arguments": json.dumps(arguments, ensure_ascii=False)}}


def flattened(call: _Object) -> _Object:
    """For the templates that look for the name and the arguments in the call itself."""
    return call | dict(call["function"])
