"""Runs tools, environments and agents beside the reward functions, many episodes at a time."""

import asyncio
import inspect
import math
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from treadle.base.errors import InputError, brief, naming, suggest
from treadle.rewards.lookup import describe_failure, find_function
from treadle.rewards.runners import ENVIRONMENTS
from treadle.rewards.tool_schema import tool_schema

_Function = Callable[..., Any]
_FAILURES = (Exception, SystemExit, asyncio.CancelledError)
_MOST_CHARACTERS = 1 << 20  # Of a reply. No episode has room for more.


class Named(NamedTuple):
    """As in the recipe."""

    tools: list[str]
    environment: str | None
    agent: str | None

    @property
    def all(self) -> list[str]:
        return list(filter(None, [*self.tools, self.environment, self.agent]))


class Programs(NamedTuple):
    """What a run needs to know of them."""

    tools: list[dict[str, Any]]
    """The schemas of all that any episode has."""
    reward: str | None
    """The name of the reward that an environment or the agent gives, if one does."""


@dataclass
class _Seat:
    """An episode's. Its plain functions all run on one thread, as some objects require."""

    kind: str | None
    thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    environment: Any = None
    tools: dict[str, _Function] = field(default_factory=dict)
    schemas: list[dict[str, Any]] = field(default_factory=list)

    async def run(self, function: _Function, arguments: Mapping[str, Any]) -> Any:
        call = partial(function, **arguments)
        result = await asyncio.wrap_future(self.thread.submit(_without_stop_iteration, call))
        return await result if inspect.isawaitable(result) else result

    async def require(self, function: _Function, offered: Mapping[str, Any]) -> Any:
        """With those of the arguments that it takes. An error of its own is the run's."""
        try:
            taken = inspect.signature(function).parameters if offered else {}
            takes_all = any(p.kind == p.VAR_KEYWORD for p in taken.values())
            return await self.run(
                function, {k: v for k, v in offered.items() if takes_all or k in taken}
            )
        except _FAILURES as error:
            code = getattr(function, "__code__", None)
            name = getattr(function, "__name__", "it")
            raise InputError(
                f"{name} raised {describe_failure(error, code and code.co_filename)}"
            ) from None


def _without_stop_iteration(call: Callable[[], Any]) -> Any:
    """A future of asyncio cannot hold that error."""
    try:
        return call()
    except StopIteration as error:
        raise RuntimeError("StopIteration") from error


class Host:
    """Its public coroutines are what `RewardProcess.ask_host` calls."""

    def __init__(self, named: Named, modules: dict[str, ModuleType]) -> None:
        with naming("grpo.tools"):
            self._tools = [find_function(name, modules) for name in named.tools]
        self._factories: Mapping[str | None, _Function | None] = {None: None}
        if named.environment:
            with naming("grpo.environment"):
                found: Any = find_function(named.environment, modules, dict)
            self._factories = found if isinstance(found, dict) else {None: found}
        self._agent = None
        if named.agent:
            for name in ("no_proxy", "NO_PROXY"):
                others = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
                os.environ[name] = f"{others},127.0.0.1" if others else "127.0.0.1"
            with naming("grpo.agent"):
                self._agent = find_function(named.agent, modules)
        self._seats: dict[int, _Seat] = {}
        self._free: dict[str | None, list[_Seat]] = defaultdict(list)

    async def describe(self) -> Programs:
        tools, reward = [], getattr(self._agent, "__name__", "agent") if self._agent else None
        for kind in self._factories:
            self._free[kind].append(seat := await self._new_seat(kind))
            tools += seat.schemas
            if hasattr(seat.environment, "get_reward"):
                reward = type(seat.environment).__name__ if kind is None else "environment"
        return Programs(tools, reward)

    async def _new_seat(self, kind: str | None) -> _Seat:
        seat, functions = _Seat(kind), self._tools.copy()
        if factory := self._factories[kind]:
            seat.environment = own = await seat.require(factory, {})
            if not callable(getattr(own, "reset", None)):
                raise InputError(f"the environment {type(own).__name__} has no method reset")
            public = (
                name for name in dir(own) if name[0] != "_" and name not in ("reset", "get_reward")
            )
            # A property may not work before the first reset.
            plain = (
                name
                for name in public
                if not isinstance(inspect.getattr_static(own, name, None), property)
            )
            functions += (f for name in plain if inspect.ismethod(f := getattr(own, name, None)))
        seat.schemas = list(map(tool_schema, functions))
        for schema, function in zip(seat.schemas, functions, strict=True):
            if seat.tools.setdefault(name := schema["function"]["name"], function) is not function:
                raise InputError(f"two tools have the name {name}")
        return seat

    async def _take_seat(self, key: int, row: Mapping[str, Any]) -> _Seat:
        kind = None if None in self._factories else str(row.get("environment"))
        if kind not in self._factories:
            known = suggest(str(kind), map(str, self._factories))
            raise InputError(f"the row's column environment is {brief(kind)}{known}")
        seat = self._free[kind].pop() if self._free[kind] else await self._new_seat(kind)
        self._seats[key], ENVIRONMENTS[key] = seat, seat.environment
        return seat

    async def begin(self, key: int, row: dict[str, Any]) -> tuple[list[dict[str, Any]], str]:
        """The episode's tools, and what its environment adds to the prompt."""
        seat = await self._take_seat(key, row)
        text = None if seat.environment is None else await seat.require(seat.environment.reset, row)
        if not isinstance(text, str | None):
            raise InputError(f"reset returned {brief(text)}; it should return a text or None")
        return seat.schemas, text or ""

    async def call(self, key: int, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """The reply, and whether it is an error."""
        seat = self._seats[key]
        try:
            if name not in seat.tools:
                raise ValueError(f"Tool {name} not found.")
            text, failed = str(await seat.run(seat.tools[name], arguments)), False
        except _FAILURES as error:
            text, failed = str({"error": str(error)}), True
        return text[:_MOST_CHARACTERS].encode(errors="replace").decode(), failed

    async def reward(self, key: int) -> float | None:
        seat = self._seats[key]
        function = getattr(seat.environment, "get_reward", None)
        return _reward(await seat.require(function, {})) if function else None

    async def run_agent(
        self, key: int, base_url: str, api_key: str, row: dict[str, Any]
    ) -> tuple[float | None, str | None]:
        """Its reward, or what it raised."""
        assert self._agent
        seat = await self._take_seat(key, row)
        try:
            result = await seat.require(
                self._agent, row | {"base_url": base_url, "api_key": api_key}
            )
        except InputError as error:
            return None, str(error)
        return _reward(result), None

    async def release(self, keys: list[int]) -> None:
        for seat in filter(None, map(self._seats.get, keys)):
            self._free[seat.kind].append(seat)
        await self.discard(keys)

    async def discard(self, keys: list[int]) -> None:
        """Their environments may be in the middle of a call, and so are not used again."""
        for key in keys:
            self._seats.pop(key, None)
            ENVIRONMENTS.pop(key, None)


def _reward(value: Any) -> float | None:
    if value is None:
        return None
    if not hasattr(value, "__float__") or not math.fabs(value) < 1e100:
        raise InputError(f"returned {brief(value)}; return a finite number as the reward, or None")
    return float(value)
