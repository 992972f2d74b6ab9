"""Tells apart functions that lie in no file of their own, as a notebook's do."""

import dis
import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType

from treadle.model.digest import digest_of

_CONSTANT = (str, bytes, int, float, type(None))


def code_digest(function: object) -> str:
    """Of its code, and of the constants and its module's functions that it uses.

    What it assigns to, and whatever can change in place, is its state and does not count.
    """
    return digest_of(list(_parts(function, set())))


def _parts(value: object, seen: set[int]) -> Iterator[str]:
    if isinstance(value, _CONSTANT):
        yield repr(value)
    elif isinstance(value, tuple | frozenset):
        parts = [part for item in value for part in _parts(item, seen)]
        yield from parts if isinstance(value, tuple) else sorted(parts)
    elif isinstance(value, partial):
        yield from _parts((value.func, value.args, *sorted(value.keywords.items())), seen)
    elif isinstance(value, CodeType):
        yield value.co_code.hex()
        yield from _parts((value.co_names, value.co_consts), seen)
    elif callable(value) and id(value) not in seen:
        seen.add(id(value))
        own = value.__func__ if inspect.ismethod(value) else value
        if isinstance(own, FunctionType):
            defaults = (own.__defaults__, *sorted((own.__kwdefaults__ or {}).items()))
            yield from _parts((own.__code__, defaults, *_used_by(own)), seen)
        else:
            members = vars(own if isinstance(own, type) else type(own)).values()
            yield from _parts(tuple(m for m in members if isinstance(m, FunctionType)), seen)
        holder = value.__self__ if inspect.ismethod(value) else value
        if not isinstance(holder, type | FunctionType):
            yield from _parts(tuple(_settings_of(holder)), seen)


def _settings_of(instance: object) -> Iterator[tuple[str, object]]:
    """Its constant attributes that only __init__ assigns."""
    assigned = {
        step.argval
        for kind in type(instance).__mro__
        for name, member in vars(kind).items()
        if isinstance(member, FunctionType) and name != "__init__"
        for step in _instructions(member.__code__)
        if step.opname == "STORE_ATTR"
    }
    for name, value in getattr(instance, "__dict__", {}).items():
        if name not in assigned and isinstance(value, (*_CONSTANT, tuple)):
            yield name, value


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _used_by(function: FunctionType) -> Iterator[object]:
    steps = list(_instructions(function.__code__))
    assigned = {step.argval for step in steps if step.opname in ("STORE_DEREF", "STORE_GLOBAL")}
    values = {
        s.argval: function.__globals__.get(s.argval) for s in steps if s.opname == "LOAD_GLOBAL"
    }
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is empty.
            values[name] = cell.cell_contents
    for name, value in values.items():
        is_foreign = callable(value) and getattr(value, "__module__", None) != function.__module__
        if name not in assigned and not is_foreign:
            yield value
