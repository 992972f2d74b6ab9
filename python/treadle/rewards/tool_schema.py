"""A function's description for a chat template, from its type hints and Google-style docstring."""

import inspect
import json
import re
import types
import typing
from collections.abc import Callable
from typing import Any

from treadle.base.errors import InputError

_TYPES = {int: "integer", float: "number", str: "string", bool: "boolean", type(None): "null"}
_HEADING = re.compile(r"(?m)^\s*(Args|Returns|Raises):")
_ARGUMENT = re.compile(r"(?m)^\s*(\w+)(?:\s*\([^)\n]*\))?:")
_CHOICES = re.compile(r"(?i)\(choices:\s*(.*?)\)\s*$")


def tool_schema(function: Callable[..., Any]) -> dict[str, Any]:
    """That of transformers, for a function which it takes. Others lack what they do not say."""
    name = getattr(function, "__name__", type(function).__name__)
    summary, *rest = _HEADING.split(inspect.getdoc(function) or "")
    sections = {heading: text.strip() for heading, text in zip(rest[::2], rest[1::2], strict=True)}
    listed = _ARGUMENT.split(sections.get("Args", ""))
    notes = {
        key: " ".join(text.split()) for key, text in zip(listed[1::2], listed[2::2], strict=True)
    }
    try:
        hints, given = typing.get_type_hints(function), inspect.signature(function).parameters
        named = [p for p in given.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        properties = {p.name: _described(hints.get(p.name, Any), notes.get(p.name)) for p in named}
    except (NameError, TypeError, ValueError) as error:
        raise InputError(f"cannot describe the tool {name}: {error}") from None
    parameters: dict[str, Any] = {"type": "object", "properties": properties}
    if required := [p.name for p in named if p.default is p.empty]:
        parameters["required"] = required
    schema = {"name": name, "description": summary.strip(), "parameters": parameters}
    if "return" in hints:
        note = {"description": sections["Returns"]} if "Returns" in sections else {}
        schema["return"] = _type(hints["return"]) | note
    return {"type": "function", "function": schema}


def _described(hint: Any, note: str | None) -> dict[str, Any]:
    schema = _type(hint)
    if note and (choices := _CHOICES.search(note)):
        schema["enum"], note = json.loads(choices[1]), note[: choices.start()].strip()
    return schema if note is None else schema | {"description": note}


def _type(hint: Any) -> dict[str, Any]:
    origin, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        kinds = [_type(each) for each in inner if each is not type(None)]
        schema = kinds[0] if len(kinds) == 1 else {"anyOf": kinds}
        if len(kinds) > 1 and all(isinstance(kind.get("type"), str) for kind in kinds):
            schema = {"type": sorted(kind["type"] for kind in kinds)}
        return schema | ({"nullable": True} if type(None) in inner else {})
    if origin is typing.Literal:
        names = list(dict.fromkeys(_TYPES.get(type(value), "object") for value in inner))
        return {"type": names if len(names) > 1 else names[0], "enum": list(inner)}
    if origin is tuple and inner and ... not in inner:
        return {"type": "array", "prefixItems": list(map(_type, inner))}
    if origin in (list, tuple):
        return {"type": "array"} | ({"items": _type(inner[0])} if inner else {})
    if origin is dict and inner:
        return {"type": "object", "additionalProperties": _type(inner[1])}
    return {} if hint is Any else {"type": _TYPES.get(hint, "object")}
