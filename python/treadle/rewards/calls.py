"""Calls reward functions as TRL does, and names the function and the sample when one fails."""

import bisect
import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self

from treadle.base.errors import InputError, brief, naming, suggest
from treadle.data.columns import fold
from treadle.data.dataset import Dataset
from treadle.data.sets import Prompt
from treadle.model.digest import digest_of
from treadle.model.source import Source
from treadle.recipe.given import is_given, name_of
from treadle.recipe.loading import validate_section
from treadle.recipe.sections import OVERLONG, GrpoSettings
from treadle.rewards.built_in import BUILT_IN, soft_overlong_punishment
from treadle.rewards.host import Named
from treadle.rewards.local_host import LocalHost
from treadle.rewards.lookup import (
    Description,
    describe,
    describe_named,
    find_function,
    loaded_module,
)
from treadle.rewards.process import RewardProcess
from treadle.rewards.runners import HELD, Caller, InThisProcess, Outcome, Runner, TrainerState

if TYPE_CHECKING:
    from treadle.engine import Group

_LOGS = ("log_extra", "log_metric")
_ALWAYS = ("prompts", "completions", "completion_ids", "trainer_state", *_LOGS)
_RETRY_SECONDS = 3.0
_LARGEST = 1e100  # A group's variance must stay finite.
_Given = str | Callable[..., Any]
_Retry = Callable[[range, float], Outcome]


@dataclass
class Scores:
    values: list[list[float | None]] = field(default_factory=list)
    """By function, then by completion."""
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """What the functions passed to log_metric."""
    extras: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    """What they passed to log_extra."""


@dataclass(eq=False)
class Played:
    """An episode, as the rewards see it."""

    key: int
    prompt: list[dict[str, Any]] = field(default_factory=list)
    messages: list[dict[str, Any]] = field(default_factory=list)
    """Those that follow the prompt."""
    reward: float | None = None
    """Its environment's or its agent's."""


@dataclass(frozen=True)
class _Function:
    run: Runner
    description: Description
    keywords: list[str]
    is_apart: bool


class Rewards:
    """`functions` are callables, or named as in grpo.reward. Each gets the data's `columns`."""

    def __init__(
        self,
        functions: _Given | Sequence[_Given],
        source: Source,
        *,
        columns: Sequence[str] = (),
        timeout: float = 60.0,
        max_completion_length: int = 256,
        soft_punish_cache: int | None = None,
        hosted: Named | None = None,
    ) -> None:
        if not 0 < timeout <= 1e6:
            raise InputError(f"timeout={timeout} should be above 0, and at most 1e6 seconds")
        self._source, self._timeout, self._hosted = source, timeout, hosted
        self._columns = self._offered([columns] if isinstance(columns, str) else columns)
        lengths = {
            "max_completion_length": max_completion_length,
            "soft_punish_cache": soft_punish_cache,
        }
        validate_section(GrpoSettings, "grpo", lengths)
        overlong = soft_overlong_punishment(max_completion_length, soft_punish_cache)
        self._built_in = BUILT_IN | {OVERLONG: overlong}
        self._functions: list[_Function] = []
        self.names: list[str] = []
        if isinstance(functions, str) or callable(functions):
            functions = [functions]
        for each in functions if isinstance(functions, Sequence) else [functions]:
            if not (callable(each) or isinstance(each, str)):
                raise InputError(
                    f"functions has {brief(each)}, which should be a function or its name"
                )
        self._modules: dict[str, ModuleType] = {}
        self.process: RewardProcess | LocalHost | None = None
        # A function gets a process apart, unless it shares state with this program.
        apart = [
            f
            for f in functions
            if isinstance(f, str) and ":" in f and not (loaded_module(f) or is_given(f))
        ]
        if hosted and any(map(is_given, [*functions, *hosted.all])):
            apart, self.process = [], LocalHost(hosted, self._modules, timeout)
        elif apart or hosted:
            self.process = RewardProcess(apart, hosted, timeout)
        process = self.process
        with naming("grpo.reward"):
            found = self._find(functions, apart)
        for given, (run, description) in zip(functions, found, strict=True):
            name = (
                given.rpartition(":")[2].rstrip("'") if isinstance(given, str) else name_of(given)
            )
            keywords = _keywords(description.signature, name, self._columns)
            self._functions.append(_Function(run, description, keywords, given in apart))
            self.names.append(f"{name}_{len(self.names) + 1}" if name in self.names else name)
        code = [each.description.code for each in self._functions]
        if process and hosted:
            programs = [name.rpartition(":")[2] for name in hosted.all]
            code += [programs, *(each.code for each in process.descriptions[len(apart) :])]
        if process and (own := process.programs.reward or ""):
            self.names.append(f"{own}_{len(self.names) + 1}" if own in self.names else own)
        if hosted and not self.names:
            raise InputError("task grpo needs grpo.reward, as the environment has no get_reward")
        self.digest = digest_of([self.names, code])
        """Of the functions' names and files."""

    def _offered(self, columns: Sequence[str]) -> list[str]:
        names = _with_folded_names(dict.fromkeys(columns))
        names |= {"environments": None} if self._hosted and self._hosted.environment else {}
        return [name for name in names if name not in ("prompt", *_ALWAYS)]

    def _find(
        self, functions: Sequence[_Given], apart: list[str]
    ) -> list[tuple[Runner, Description]]:
        process, caller = self.process, Caller()

        def find(given: _Given) -> tuple[Runner, Description]:
            if not isinstance(given, str):
                return InThisProcess(given, caller).call, describe(given)
            if isinstance(process, RewardProcess) and given in apart:
                index = apart.index(given)
                return partial(process.call, index), process.descriptions[index]
            if ":" not in given and given not in self._built_in:
                raise InputError(
                    f"{given} is not FILE:FUNCTION, MODULE:FUNCTION or a built-in reward"
                    f"{suggest(given, self._built_in)}"
                )
            if function := self._built_in.get(given):
                return InThisProcess(function, caller).call, describe(function)
            function = find_function(given, self._modules)
            return InThisProcess(function, caller).call, describe_named(given, self._modules)

        return list(map(find, functions))

    @classmethod
    def for_run(
        cls, settings: GrpoSettings, source: Source, data: Dataset[Any], more: Dataset[Any] | None
    ) -> Self:
        """Refuses either data set if it lacks a column which some function cannot do without."""
        columns = data.columns + (more.columns if more else [])
        rewards = cls(
            settings.reward,
            source,
            columns=columns,
            timeout=settings.reward_timeout,
            max_completion_length=settings.max_completion_length,
            soft_punish_cache=settings.soft_punish_cache,
            hosted=Named(settings.tools, settings.environment, settings.agent)
            if settings.has_episodes
            else None,
        )
        for prompts in (data, more) if more else ():
            for name, function in zip(rewards.names, rewards._functions, strict=False):
                with naming(prompts.rows.name):
                    _keywords(
                        function.description.signature, name, rewards._offered(prompts.columns)
                    )
        return rewards

    def close(self) -> None:
        if self.process:
            self.process.close()

    def score(
        self,
        prompts: Sequence[Prompt],
        groups: Sequence["Group"],
        state: TrainerState | None = None,
        episodes: Sequence[Played] = (),
    ) -> Scores:
        """Scores every completion of `groups`, where group i continues `prompts[i]`."""
        if [prompt.ids for prompt in prompts] != [group.prompt for group in groups]:
            raise InputError(
                "group i must continue prompt i. `sample` yields groups as they finish, "
                "so sort them by their index"
            )
        samples = [
            (prompt, list(each.ids), prompt.opened + self._source.completion_text(each.ids))
            for prompt, group in zip(prompts, groups, strict=True)
            for each in group.completions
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

        if episodes:
            lists["completions"] = [episode.messages for episode in episodes]
            lists["prompts"] = [
                e.prompt or p for e, p in zip(episodes, lists["prompts"], strict=True)
            ]

        def call(function: _Function, part: range, seconds: float) -> Outcome:
            wanted = function.keywords
            given = {name: lists[name][part.start : part.stop] for name in wanted if name in lists}
            # A copy, so that a function that edits its arguments misleads no other.
            arguments: dict[str, Any] = copy.deepcopy(given)
            if self._hosted and self._hosted.environment and "environments" in wanted:
                del arguments["environments"]
                if function.is_apart or "environments" in function.description.signature.parameters:
                    arguments[HELD] = [episode.key for episode in episodes[part.start : part.stop]]
            if "trainer_state" in wanted:
                arguments["trainer_state"] = state or TrainerState()
            return function.run(arguments, [name for name in _LOGS if name in wanted], seconds)

        def sample(place: int) -> str:
            prompt, ids, text = samples[place]
            shown = brief(text or ids)
            return f"sample {place + 1} of {len(samples)} ({prompt.row.where}), {shown}"

        scores, count = Scores(), len(samples)
        for name, function in zip(self.names, self._functions, strict=False):
            with naming(f"reward function {name}"):
                retry = partial(call, function)
                outcome = retry(range(count), self._timeout)
                if outcome.timed_out and episodes:  # Their environments have ended with it.
                    raise InputError(f"timed out after {self._timeout:g} s (grpo.reward_timeout)")
                if outcome.timed_out:
                    raise InputError(self._explain_timeout(retry, count, sample))
                if outcome.failure:
                    raise InputError(self._explain_failure(outcome.failure, retry, count, sample))
                scores.values.append(_numbers(outcome.result, count, sample))
                _add_logs(scores, outcome, count)
        if len(self.names) > len(self._functions):
            given = [episode.reward for episode in episodes]
            for values in scores.values if self._hosted and self._hosted.agent else ():
                values[:] = [
                    x if own is None else None for x, own in zip(values, given, strict=True)
                ]
            scores.values.append(given)
        return scores

    def _explain_failure(
        self, failure: str, retry: _Retry, count: int, sample: Callable[[int], str]
    ) -> str:
        """Finds the sample by bisection: it ends the shortest list that fails in the same way."""
        place = bisect.bisect(
            range(1, count), False, key=lambda n: retry(range(n), self._timeout).failure == failure
        )
        return f"{failure} on {sample(place)}"

    def _explain_timeout(self, retry: _Retry, count: int, sample: Callable[[int], str]) -> str:
        """A sample is to blame only if it is stuck by itself, while another one is quick."""
        seconds = min(self._timeout, _RETRY_SECONDS)
        message = f"timed out after {self._timeout:g} s (grpo.reward_timeout)"
        place = bisect.bisect(
            range(1, count), False, key=lambda n: retry(range(n), seconds).timed_out
        )
        alone = retry(range(place, place + 1), seconds)
        if alone.timed_out and count > 1:
            other = retry(range(1) if place else range(count - 1, count), seconds)
            if not other.timed_out and other.seconds < seconds / 4:
                return f"{message}; in {seconds:g} s more, it does not get past {sample(place)}"
        each = f"more than {seconds:g}" if alone.timed_out else f"{alone.seconds:.2g}"
        return (
            f"{message}; it is slow overall, and takes {each} s for one of {count} completions. "
            "Raise that setting, or lower grpo.rollout_micro_batch"
        )


def _add_logs(scores: Scores, outcome: Outcome, count: int) -> None:
    for name, values in outcome.metrics.items():
        scores.metrics[name] += values
    for column, values in outcome.extras.items():
        scores.extras[column] += values
        if (found := len(scores.extras[column])) != count:
            raise InputError(f"log_extra got {found} values of {column} for {count} completions")


def _with_folded_names(row: dict[str, Any]) -> dict[str, Any]:
    """A column headed "Right Answer" can also be asked for as right_answer."""
    return {fold(name): value for name, value in row.items()} | row


def _keywords(signature: inspect.Signature, name: str, columns: Sequence[str]) -> list[str]:
    offered = [*_ALWAYS, *columns]
    if all(p.kind != p.VAR_KEYWORD for p in signature.parameters.values()):
        offered = [keyword for keyword in offered if keyword in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(offered))
    except TypeError as error:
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
        if not (value is None or (isinstance(value, float) and abs(value) < _LARGEST)):
            raise InputError(
                f"returned {brief(value)} for {sample(place)}; "
                f"return a finite number of a size under {_LARGEST:g}, or None to skip it"
            )
    return result
