"""A program's objects in a recipe. Its keys hold only text, so each stands there by a name."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from treadle.base.errors import InputError

PREFIX = "<python>:"
_objects: ContextVar[Mapping[str, Any]] = ContextVar("objects")


def is_given(name: object) -> bool:
    return isinstance(name, str) and name.startswith(PREFIX)


def find_given(name: str) -> Any:
    if name not in (objects := _objects.get({})):
        raise InputError(
            f"{name.removeprefix(PREFIX)} was given to treadle.train by a program; give it there "
            "again, or name a file in its place"
        )
    return objects[name]


def name_of(function: object) -> str:
    inner = getattr(function, "func", function)  # That of a partial.
    return getattr(function, "__name__", None) or getattr(inner, "__name__", type(inner).__name__)


class Objects:
    def __init__(self) -> None:
        self._named: dict[str, Any] = {}

    def add(self, value: object, name: str) -> str:
        while PREFIX + name in self._named:
            name += "'"
        self._named[PREFIX + name] = value
        return PREFIX + name

    @contextmanager
    def findable(self) -> Iterator[None]:
        token = _objects.set(self._named)
        try:
            yield
        finally:
            _objects.reset(token)
