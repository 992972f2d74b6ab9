"""The ways in which chat templates write tool calls. A reader raises ValueError on other text."""

import ast
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

Calls = list[tuple[str, Any]]
"""Each one's name and arguments."""
Schemas = Mapping[str, Any]
"""By tool, the `properties` of its parameters."""
_GEMMA_QUOTE = '<|"|>'


class CallFormat(NamedTuple):
    opener: str
    """If it is empty, a call is the whole of a message."""
    closer: str
    """If it is empty, a block runs to the next one."""
    read: Callable[[str, Schemas], Calls]


def _matched(pattern: str, text: str) -> re.Match[str]:
    if not (found := re.fullmatch(pattern, text.strip(), re.DOTALL)):
        raise ValueError(text)
    return found


def _json(text: str, _: Schemas) -> Calls:
    given = json.loads(text.strip().removeprefix("<|python_tag|>"), strict=False)
    calls = []
    for call in given if isinstance(given, list) else [given]:
        if not isinstance(call, dict) or not call.keys() & {"arguments", "parameters"}:
            raise ValueError(text)
        arguments = call.get("arguments", call.get("parameters"))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        calls.append((call.get("name", ""), arguments))
    return calls


def _literal(node: ast.expr) -> Any:
    """Python's or JSON's."""
    match node:
        case ast.Name(id="true" | "false" | "null"):
            return json.loads(node.id)
        case ast.List() | ast.Tuple():
            return list(map(_literal, node.elts))
        case ast.Dict() if all(node.keys):
            keys = (str(_literal(key)) for key in node.keys if key)
            return dict(zip(keys, map(_literal, node.values), strict=True))
    return ast.literal_eval(node)


def _typed(text: str, schema: Any) -> Any:
    """Where values have no quotes, only the schema tells a text from a number."""
    kinds = schema.get("type") if isinstance(schema, dict) else None
    if kinds == "string" or (isinstance(kinds, list) and "string" in kinds):
        return text
    with suppress(ValueError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError):
        return _literal(ast.parse(text.strip(), mode="eval").body)
    return text


def _named(name: str, pairs: list[tuple[str, str]], schemas: Schemas) -> Calls:
    return [(name, {key: _typed(text, schemas.get(name, {}).get(key)) for key, text in pairs})]


def _xml(text: str, schemas: Schemas) -> Calls:
    name, body = _matched(r"<function=([^>]+)>(.*)</function>", text).groups()
    return _named(
        name, re.findall(r"(?s)<parameter=([^>]+)>\n?(.*?)\n?</parameter>", body), schemas
    )


def _keys_and_values(text: str, schemas: Schemas) -> Calls:
    name, body = _matched(r"([\w.:/-]+)\s*(<arg_key>.*</arg_value>|)", text).groups()
    pairs = re.findall(r"(?s)<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>", body)
    return _named(name, pairs, schemas)


def _python(text: str, _: Schemas) -> Calls:
    calls = []
    for statement in ast.parse(text.strip()).body:
        value = getattr(statement, "value", None)
        for call in value.elts if isinstance(value, ast.List) else [value]:
            if not isinstance(call, ast.Call) or call.args:
                raise ValueError(text)
            arguments = {str(given.arg): _literal(given.value) for given in call.keywords}
            calls.append((ast.unparse(call.func), arguments))
    return calls


def _bare_keys(text: str, _: Schemas) -> Calls:
    name, body = _matched(r"call:([^{]+)(\{.*\})", text).groups()
    parts = body.split(_GEMMA_QUOTE)
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[::2] = (re.sub(r'([{,]\s*)([^{}\[\],:"]+):', r'\1"\2":', part) for part in parts[::2])
    return [(name, _literal(ast.parse("".join(parts), mode="eval").body))]


def _name_then_json(text: str, _: Schemas) -> Calls:
    name, body = _matched(r"([^\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\](.*)", text).groups()
    return [(name, json.loads(body, strict=False))]


def _deepseek(text: str, _: Schemas) -> Calls:
    calls = []
    for call in re.findall(
        "(?s)<\uff5ctool▁call▁begin\uff5c>(.*?)<\uff5ctool▁call▁end\uff5c>", text
    ):
        name, _separator, body = call.partition("<\uff5ctool▁sep\uff5c>")
        if fenced := re.fullmatch(r"(?s)(.*?)\n```json\n(.*)```\s*", body):
            name, body = fenced.groups()
        calls.append((name, json.loads(body, strict=False)))
    return calls


def _addressed(text: str, _: Schemas) -> Calls:
    name, body = _matched(r"([^\s<]+).*?<\|message\|>(.*)", text).groups()
    return [(name, json.loads(body, strict=False))]


TAGGED_JSON = CallFormat("<tool_call>", "</tool_call>", _json)
FORMATS = (
    TAGGED_JSON,
    CallFormat("<tool_call>", "</tool_call>", _xml),
    CallFormat("<tool_call>", "</tool_call>", _keys_and_values),
    CallFormat("<|tool_call|>", "<|/tool_call|>", _json),
    CallFormat("<|tool_call>", "<tool_call|>", _bare_keys),
    CallFormat("<|tool_call_start|>", "<|tool_call_end|>", _python),
    CallFormat("<function_calls>", "</function_calls>", _python),
    CallFormat("[TOOL_CALLS]", "", _name_then_json),
    CallFormat("[TOOL_CALLS]", "", _json),
    CallFormat("<\uff5ctool▁calls▁begin\uff5c>", "<\uff5ctool▁calls▁end\uff5c>", _deepseek),
    CallFormat("to=functions.", "<|call|>", _addressed),
    CallFormat("", "", _json),
)
