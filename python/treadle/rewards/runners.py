"""Where a reward function runs, and how its time limit is kept there."""

import asyncio
import faulthandler
import inspect
import json
import math
import signal
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from treadle.base.errors import brief
from treadle.base.files import json_line
from treadle.rewards.lookup import describe_failure

GRACE_SECONDS = 30.0
HELD = "treadle/environments"
"""The argument that holds keys, in the place of `environments`."""
ENVIRONMENTS: dict[int, Any] = {}
"""Those that live in this process, by their episodes' keys."""


@dataclass(frozen=True)
class TrainerState:
    global_step: int = 0
    """The number of steps finished."""
    max_steps: int = 0
    epoch: float = 0.0


@dataclass
class Outcome:
    """Of one call."""

    result: Any = None
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    extras: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    seconds: float = 0.0
    failure: str | None = None
    """What went wrong, in the words that follow the function's name."""
    timed_out: bool = False


Runner = Callable[[dict[str, Any], list[str], float], Outcome]
"""Takes a function's arguments, which of log_metric and log_extra it takes, and its seconds."""


class _Timeout(BaseException):
    """Not an Exception, so that the function's own handlers let it through."""


@dataclass
class Unmet:
    """Stands for a returned value that is no number, and might not pass between processes."""

    shown: str

    def __repr__(self) -> str:
        return self.shown


class Caller:
    """Calls functions in this thread."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_apart = False  # Whether that runs on a thread of its own.

    def call(
        self, function: Callable[..., Any], arguments: dict[str, Any], logs: list[str]
    ) -> Outcome:
        outcome, began = Outcome(), time.monotonic()
        loggers = {
            "log_metric": lambda name, value: outcome.metrics[str(name)].append(float(value)),
            "log_extra": lambda name, values: outcome.extras[str(name)].extend(
                map(_loggable, values)
            ),
        }
        if keys := arguments.get(HELD):
            if not all(key in ENVIRONMENTS for key in keys):
                return Outcome(failure="takes environments, and so must be named as FILE:FUNCTION")
            arguments["environments"] = [ENVIRONMENTS[key] for key in arguments.pop(HELD)]
        try:
            result = function(**arguments, **{name: loggers[name] for name in logs})
            result = self._wait(result) if inspect.isawaitable(result) else result
            result = result.tolist() if hasattr(result, "tolist") else result
            is_listed = isinstance(result, Iterator | tuple | list)
            outcome.result = list(map(_as_number, result)) if is_listed else Unmet(brief(result))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            code = getattr(function, "__code__", None)
            outcome.failure = f"raised {describe_failure(error, code and code.co_filename)}"
        outcome.seconds = time.monotonic() - began
        return outcome

    def _wait(self, result: Awaitable[Any]) -> Any:
        # One loop for the whole run, since a function may keep a client that is bound to it.
        self._loop = self._loop or asyncio.new_event_loop()
        if not self._is_apart and _is_in_a_loop():  # As in a notebook. Loops do not nest.
            self._is_apart = True
            threading.Thread(target=self._loop.run_forever, daemon=True).start()
            weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop)
        if self._is_apart:
            future = asyncio.run_coroutine_threadsafe(_awaited(result), self._loop)
            try:
                return future.result()
            finally:
                future.cancel()
        task = asyncio.ensure_future(result, loop=self._loop)
        try:
            return self._loop.run_until_complete(task)
        finally:
            if task.cancel():
                self._loop.run_until_complete(asyncio.wait([task], timeout=0.1))


def _is_in_a_loop() -> bool:
    with suppress(RuntimeError):
        return bool(asyncio.get_running_loop())
    return False


async def _awaited(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except SystemExit as error:  # It would end the loop.
        raise RuntimeError(f"SystemExit: {error}") from error


class InThisProcess:
    """For a function whose state is the calling program's.

    A signal stops a loop, a sleep and a runaway regular expression alike. Nothing can unwind C
    code that ignores it, so the process then ends after a grace, and prints where it was stuck.
    """

    def __init__(self, function: Callable[..., Any], caller: Caller) -> None:
        self._function, self._caller = function, caller

    def call(self, arguments: dict[str, Any], logs: list[str], seconds: float) -> Outcome:
        deadline = time.monotonic() + seconds
        faulthandler.dump_traceback_later(seconds + GRACE_SECONDS, file=2, exit=True)
        try:
            with _alarm(seconds):
                outcome = self._caller.call(self._function, arguments, logs)
        except _Timeout:
            return Outcome(timed_out=True)
        finally:
            faulthandler.cancel_dump_traceback_later()
        # The function may have caught the alarm, and made up a result.
        return outcome if time.monotonic() < deadline else Outcome(timed_out=True)


@contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    is_calling = True

    def expire(*_: object) -> None:
        if is_calling:
            raise _Timeout

    handler = signal.signal(signal.SIGALRM, expire)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, 0.2)
    try:
        yield
    finally:
        is_calling = False
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)


def _as_number(value: Any) -> float | Unmet | None:
    try:
        return None if value is None else math.copysign(math.fabs(value), value)
    except (TypeError, ValueError, OverflowError):
        return Unmet(brief(value))


def _loggable(value: Any) -> Any:
    """As the log will have it. It fails now, inside the function, rather than after the update."""
    return json.loads(json_line({"": value}))[""]
