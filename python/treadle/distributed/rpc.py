"""Remote calls: what travels between a leader and its followers. Nothing is pickled."""

import importlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from treadle.distributed.child import Failure, Hello, Signalled

F = TypeVar("F", bound=Callable[..., Any])
_METHODS: dict[str, Callable[..., Any]] = {}


def method(function: F) -> F:
    """Lets a RankGroup run a top-level function of an importable module on all its ranks."""
    _METHODS[method_name(function)] = function
    return function


def method_name(function: Callable[..., Any]) -> str:
    return f"{function.__module__}:{function.__name__}"


def find_method(name: str) -> Callable[..., Any]:
    if name not in _METHODS:
        importlib.import_module(name.partition(":")[0])
    return _METHODS[name]


@dataclass
class Handle:
    """Stands for an object of which every rank keeps its own."""

    number: int


# A str holds JSON, and bytes hold what `engine.serialize` gives.
Value = str | bytes | memoryview | Handle


def encode(value: Any) -> Value:
    from treadle import engine

    if isinstance(value, Handle):
        return value
    if isinstance(value, bytes | bytearray | memoryview):
        return memoryview(value)
    if engine.can_serialize(value):
        return engine.serialize(value)
    return json.dumps(value, default=lambda path: str(Path(path).absolute()))


def decode(value: Value, kept: Mapping[int, Any]) -> Any:
    from treadle import engine

    if isinstance(value, Handle):
        return kept[value.number]
    if isinstance(value, bytes):
        return engine.deserialize(value)
    return value if isinstance(value, memoryview) else json.loads(value)


@dataclass
class Call:
    method: str
    arguments: list[Value]
    keywords: list[str]
    """The names of the last arguments."""
    keep_as: int | None
    """The handle of the result."""
    answer: bool
    released: list[int]
    """Handles that the leader has dropped since its last call."""


@dataclass
class Answer:
    rank: int
    json: str


Report = Hello | Answer | Failure | Signalled


@method
def pulse() -> None:
    pass


PULSE = Call(method_name(pulse), [], [], None, False, [])
