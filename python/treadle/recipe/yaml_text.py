"""YAML as people type it: 1e-5 is a number, 010 is ten, and a repeated key is a mistake."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import yaml

from treadle.base.errors import InputError

MAX_CHARACTERS, MAX_VALUES, MAX_DEPTH = 1_000_000, 100_000, 50
_TAG = "tag:yaml.org,2002:"
_INTEGER = re.compile(r"[-+]?\d[\d_]*$")
_FLOAT = re.compile(r"([-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]?\.inf|\.nan)$")


class _Resolver(yaml.resolver.Resolver):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0]:
            return tag
        if _FLOAT.match(value):
            return _TAG + ("int" if _INTEGER.match(value) else "float")
        return tag if tag.removeprefix(_TAG) in ("null", "bool", "merge") else _TAG + "str"


class _Loader(_Resolver, yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        _check_size(node, 0, MAX_VALUES)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes a string that either this reader or a stock one would take for something else."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar(_TAG + "str", data, "'" if _FLOAT.match(data) else None)


_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value.replace("_", "")))
_Dumper.add_representer(str, _Dumper.represent_str)


def _check_size(node: yaml.Node, depth: int, budget: int) -> int:
    """Counts values as aliases repeat them, and returns what is left of `budget`."""
    if depth > MAX_DEPTH or not budget:
        limit = f"{MAX_DEPTH} levels of nesting" if budget else f"{MAX_VALUES:,} values"
        raise yaml.MarkedYAMLError(None, None, f"it is past the limit of {limit}", node.start_mark)
    budget -= 1
    if isinstance(node, yaml.CollectionNode):
        for entry in node.value:
            for child in entry if isinstance(entry, tuple) else [entry]:
                budget = _check_size(child, depth + 1, budget)
    return budget


def key_lines(text: str) -> dict[str, int]:
    """The line of each key of a text that parses, by its dotted path."""

    def walk(node: yaml.Node | None, prefix: str) -> Iterator[tuple[str, int]]:
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            yield f"{prefix}{key.value}", key.start_mark.line + 1
            yield from walk(value, f"{prefix}{key.value}.")

    return dict(walk(yaml.compose(text, _Loader), ""))


def parse(text: str, name: object) -> Any:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{name} is past the limit of {MAX_CHARACTERS:,} characters for YAML")
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        problem = f"{error.problem}{_hint(text, line)}"
        raise InputError(f"{name}, line {line + 1}: not valid YAML: {problem}") from None
    except RecursionError:
        raise InputError(f"{name} is past the limit of {MAX_DEPTH} levels of nesting") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{name}: not valid YAML: {str(error).splitlines()[0]}") from None


def scalar(text: str) -> bool | int | float | None:
    """The number or truth value that quoted text spells, if any."""
    with suppress(ValueError):
        if _FLOAT.match(text):
            return (int if _INTEGER.match(text) else float)(text)
    return {"true": True, "false": False}.get(text.lower())


def _hint(text: str, line: int) -> str:
    """For what an editor does not show, on the line of a fault or the one before."""
    near = "\n".join(text.split("\n")[max(0, line - 1) : line + 1])
    if re.search(r"(?m)^ *\t|:\t", near):
        return "; YAML takes spaces here, not tabs"
    if re.search("(?m)(^ *|:)\xa0", near):
        return "; there is a no-break space where YAML needs a plain one"
    return "; a key needs a space after its colon" if re.search(r"(?m)^ *\w+:\S", near) else ""


def dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
