"""Lists and objects that a table holds as text."""

import ast
import re
import warnings
from typing import Any

from treadle.base.errors import InputError
from treadle.data.records import as_bytes, parse, serialize

_MAX_LITERAL = 1 << 20  # Python's parser takes hundreds of bytes for each that it reads.
_STRING = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""")
_NO_COMMA = re.compile(r"[\d}\]]\s+[-\d{\[]|array\(")


def embedded(text: str, name: str = "a cell") -> Any:
    """A list or object in a cell, as JSON or as Python prints it. Other text is left as it is."""
    try:
        return parse(as_bytes(text)) if text.strip() else None
    except InputError:
        if len(text) > _MAX_LITERAL or not text.lstrip().startswith(("[", "{")):
            return text
    if _NO_COMMA.search(_STRING.sub("0", text)):
        raise InputError(
            f"{name} has no commas between its items, as numpy prints a list; "
            "save the data with to_json or to_parquet, and not to_csv"
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            return parse(serialize(ast.literal_eval(text.strip())))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def unpacked(value: Any, name: str = "a cell") -> Any:
    """The value, or what it spells if it is text."""
    return embedded(value, name) if isinstance(value, str) else value


def as_flag(value: Any) -> bool | None:
    """Of true, false, 1 and 0, also as a table spells them. None for anything else."""
    if isinstance(value, str):
        words = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
        return words.get(value.strip().lower())
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None
