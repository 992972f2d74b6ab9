"""Calls reward functions as TRL does, and names the function and the sample when one fails."""

import asyncio
import bisect
import copy
import inspect
import math
import signal
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self

from treadle.data.columns import fold
from treadle.data.sets import Prompt, Prompts
from treadle.errors import InputError, brief, naming
from treadle.files import json_line
from treadle.model.source import Source
from treadle.recipe import Recipe
from treadle.rewards.lookup import describe_failure, find_function

if TYPE_CHECKING:
    from treadle.engine import Group

_ALWAYS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_RETRY_SECONDS = 3.0
_LARGEST = 1e100  # A group's variance must stay finite.
_Function = str | Callable[..., Any]


@dataclass(frozen=True)
class TrainerState:
    global_step: int = 0
    """The number of steps finished."""
    max_steps: int = 0
    epoch: float = 0.0


@dataclass
class Scores:
    values: list[list[float | None]] = field(default_factory=list)
    """By function, then by completion."""
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """What the functions passed to log_metric."""
    extras: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    """What they passed to log_extra."""


class _Timeout(BaseException):
    """Not an Exception, so that the function's own handlers let it through."""


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """A signal stops a loop, a sleep and a runaway regular expression alike; a thread could not."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def expire(*_: object) -> None:
        raise _Timeout

    handler = signal.signal(signal.SIGALRM, expire)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, 0.5)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)


class Rewards:
    """`functions` are callables, or named as in grpo.reward. Each gets the data's `columns`."""

    def __init__(
        self,
        functions: _Function | Sequence[_Function],
        source: Source,
        *,
        columns: Sequence[str] = (),
        timeout: float = 60.0,
    ) -> None:
        if not 0 < timeout <= 1e6:
            raise InputError(f"timeout={timeout} should be above 0, and at most 1e6 seconds")
        self._source, self._timeout = source, timeout
        self._columns = _offered([columns] if isinstance(columns, str) else columns)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._functions: list[tuple[Callable[..., Any], list[str]]] = []
        self.names: list[str] = []
        modules: dict[str, ModuleType] = {}
        if isinstance(functions, str) or callable(functions):
            functions = [functions]
        for given in functions:
            if isinstance(given, str):
                with naming("grpo.reward"):
                    function, name = find_function(given, modules), given.rpartition(":")[2]
            else:
                function, name = given, getattr(given, "__name__", type(given).__name__)
            self._functions.append((function, _keywords(function, name, self._columns)))
            self.names.append(f"{name}_{len(self.names) + 1}" if name in self.names else name)

    @classmethod
    def for_run(cls, recipe: Recipe, source: Source, data: Prompts, more: Prompts | None) -> Self:
        """Refuses either data set if it lacks a column which some function cannot do without."""
        columns, grpo = data.columns + (more.columns if more else []), recipe.grpo
        rewards = cls(grpo.reward, source, columns=columns, timeout=grpo.reward_timeout)
        for prompts in (data, more) if more else ():
            for name, (function, _) in zip(rewards.names, rewards._functions, strict=True):
                with naming(prompts.rows.name):
                    _keywords(function, name, _offered(prompts.columns))
        return rewards

    def score(
        self,
        prompts: Sequence[Prompt],
        groups: Sequence["Group"],
        state: TrainerState | None = None,
    ) -> Scores:
        """Scores every completion of `groups`, where group i continues `prompts[i]`."""
        if [prompt.ids for prompt in prompts] != [group.prompt for group in groups]:
            raise InputError(
                "group i must continue prompt i. `sample` yields groups as they finish, "
                "so sort them by their index"
            )
        samples = [
            (prompt, completion.ids, self._source.decode(completion.ids))
            for prompt, group in zip(prompts, groups, strict=True)
            for completion in group.completions
        ]
        rows = [_with_folded_names(prompt.row.columns) for prompt, _, _ in samples]
        lists: dict[str, list[Any]] = {
            **{name: [row.get(name) for row in rows] for name in self._columns},
            "prompts": [prompt.content for prompt, _, _ in samples],
            "completion_ids": [ids for _, ids, _ in samples],
            "completions": [
                [{"role": "assistant", "content": text}] if _is_chat(prompt) else text
                for prompt, _, text in samples
            ],
        }

        def call(index: int, count: int, seconds: float, log: Scores) -> Any:
            function, keywords = self._functions[index]
            # Copies, so that a function that edits its arguments misleads no other.
            given: dict[str, Any] = {
                name: copy.deepcopy(lists[name][:count]) for name in keywords if name in lists
            }
            given["trainer_state"] = state or TrainerState()
            given["log_metric"] = lambda name, value: log.metrics[str(name)].append(float(value))
            given["log_extra"] = lambda column, values: log.extras[str(column)].extend(
                map(_loggable, values)
            )
            try:
                with _time_limit(seconds):
                    result = function(**{keyword: given[keyword] for keyword in keywords})
                    result = self._wait(result) if inspect.isawaitable(result) else result
                    result = result.tolist() if hasattr(result, "tolist") else result
                    return list(result) if isinstance(result, Iterator | tuple) else result
            except (Exception, SystemExit, asyncio.CancelledError, _Timeout) as error:
                return error

        def sample(place: int) -> str:
            prompt, ids, text = samples[place]
            return (
                f"sample {place + 1} of {len(samples)} ({prompt.row.where}), {brief(text or ids)}"
            )

        scores = Scores()
        for index, name in enumerate(self.names):
            result = call(index, len(samples), self._timeout, scores)
            with naming(f"reward function {name}"):
                if isinstance(result, BaseException):
                    retry = lambda n, seconds, i=index: call(i, n, seconds, Scores())  # noqa: E731
                    raise self._blame(index, result, retry, len(samples), sample) from result
                scores.values.append(_numbers(result, len(samples), sample))
                for column, values in scores.extras.items():
                    if len(values) != len(samples):
                        raise InputError(
                            f"log_extra got {len(values)} values of {column} "
                            f"for {len(samples)} completions"
                        )
        return scores

    def _wait(self, result: Awaitable[Any]) -> Any:
        # One loop for the whole run, since a function may keep a client that is bound to it.
        self._loop = self._loop or asyncio.new_event_loop()
        task = asyncio.ensure_future(result, loop=self._loop)
        try:
            return self._loop.run_until_complete(task)
        finally:
            if task.cancel():
                self._loop.run_until_complete(asyncio.wait([task], timeout=0.1))

    def _blame(
        self,
        index: int,
        error: BaseException,
        retry: Callable[[int, float], Any],
        count: int,
        sample: Callable[[int], str],
    ) -> InputError:
        """Finds the sample by bisection: it ends the shortest list that fails in the same way."""
        stuck = isinstance(error, _Timeout)
        seconds = min(self._timeout, _RETRY_SECONDS) if stuck else self._timeout
        place = bisect.bisect(
            range(1, count), False, key=lambda n: repr(retry(n, seconds)) == repr(error)
        )
        if stuck:
            return InputError(
                f"timed out after {self._timeout:g} s (grpo.reward_timeout); "
                f"tried again for {seconds:g} s, it does not get past {sample(place)}"
            )
        code = getattr(self._functions[index][0], "__code__", None)
        failure = describe_failure(error, code and code.co_filename)
        return InputError(f"raised {failure} on {sample(place)}")


def _loggable(value: Any) -> Any:
    json_line({"": value})  # It fails now, inside the function, rather than after the update.
    return value


def _with_folded_names(row: dict[str, Any]) -> dict[str, Any]:
    """A column headed "Right Answer" can also be asked for as right_answer."""
    return {fold(name): value for name, value in row.items()} | row


def _offered(columns: Sequence[str]) -> list[str]:
    names = _with_folded_names(dict.fromkeys(columns))
    return [name for name in names if name not in ("prompt", *_ALWAYS)]


def _keywords(function: Callable[..., Any], name: str, columns: Sequence[str]) -> list[str]:
    offered = [*_ALWAYS, *columns]
    try:
        signature = inspect.signature(function)
        if all(p.kind != p.VAR_KEYWORD for p in signature.parameters.values()):
            offered = [keyword for keyword in offered if keyword in signature.parameters]
        signature.bind(**dict.fromkeys(offered))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"reward function {name}: {error}; it is called by keyword with "
            f"{', '.join(_ALWAYS)} and the data's columns ({', '.join(columns) or 'none'})"
        ) from None
    return offered


def _is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt.content, list) and any(isinstance(m, dict) for m in prompt.content[:1])


def _numbers(result: Any, count: int, sample: Callable[[int], str]) -> list[float | None]:
    if not isinstance(result, list) or len(result) != count:
        found = f"{len(result)} values" if isinstance(result, list) else brief(result)
        raise InputError(f"returned {found}; expected a list of {count}, one for each completion")
    for place, value in enumerate(result):
        try:
            usable = value is None or math.fabs(value) < _LARGEST
        except (TypeError, ValueError, OverflowError):
            usable = False
        if not usable:
            raise InputError(
                f"returned {brief(value)} for {sample(place)}; "
                f"return a finite number of a size under {_LARGEST:g}, or None to skip it"
            )
    return [None if value is None else float(value) for value in result]
