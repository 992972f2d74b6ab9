"""Micro-batches on their way from the sampler, past the rewards and the reference, to the actor."""

import bisect
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any

from treadle.base.errors import InputError
from treadle.data.dataset import Dataset
from treadle.data.sets import Prompt
from treadle.engine import Group
from treadle.model.distributed import Advance
from treadle.model.source import Source
from treadle.recipe.schema import Recipe
from treadle.rewards.calls import Rewards, Scores
from treadle.rewards.runners import TrainerState
from treadle.roles.actor import Actor
from treadle.roles.launch import Pools
from treadle.roles.placed import JobId, PlacedRoles
from treadle.roles.sampling import sampler_options, sampling_options
from treadle.telemetry.timeline import REWARD
from treadle.training.schedule import Batch

if TYPE_CHECKING:
    from treadle.agents.episode import Episode
    from treadle.agents.player import Player

_TOOL_TOKENS = 256  # A guess at what a prompt gains in an episode. It sizes what is kept.


@dataclass(eq=False)
class MicroBatch:
    job: JobId
    draws: tuple[int, int]
    """Its random numbers are those of this step, and of the prompts from this index on."""
    prompts: Sequence[Prompt]
    state: TrainerState
    settled: Future[None] = field(default_factory=Future)
    """Done once `job` and `state` are those of the step that trains on it. Rewards wait for it."""
    scores: Future[Scores] = field(default_factory=Future)
    groups: list[Group] = field(default_factory=list)
    """There once `scores` is. With episodes, a completion stands for each."""
    episodes: list["Episode"] = field(default_factory=list)
    paths: list[Group] = field(default_factory=list)
    """Those of the episodes, each with its episode's place as its index."""
    reference: Callable[[], list[Group]] | None = None
    staleness: int | None = None
    """In steps. It is set when the micro-batch is accepted for training."""
    dropped: int = 0
    """Groups that came too stale, whose prompts were sampled again."""

    def trained(self, places: Collection[int]) -> list[Group]:
        """What is trained on for these of its groups."""
        if not self.episodes:
            return [self.groups[place] for place in places]
        return [p for p in self.paths if p.index * len(self.groups) // len(self.episodes) in places]

    def pass_on_advantages(self) -> None:
        """From each episode to its paths."""
        completions = [each for group in self.groups for each in group.completions]
        for path in self.paths:
            path.completions[0].advantage = completions[path.index].advantage


class RolloutStream:
    def __init__(
        self,
        recipe: Recipe,
        source: Source,
        rewards: Rewards | None,
        roles: PlacedRoles,
        actor: Actor,
        player: "Player | None",
    ) -> None:
        self._player = player
        self._recipe, self._sampler, self._source = recipe, recipe.sampling, source
        self.rewards, self.roles, self._actor = rewards, roles, actor
        self._versions: list[int] = []  # Of the weights at the start of each step.
        self._issued: dict[int, list[MicroBatch]] = {}  # By their position in the data.

    def take(self, batch: Batch, later: Iterator[Batch], data: Dataset[Prompt]) -> list[MicroBatch]:
        """A step's batch, on its way. So are the next ones, as far as sampling may run ahead."""
        self._versions.append(self._actor.model.version)
        with self._actor.stop.saving_on(InputError, batch.step):
            for each in (batch, *itertools.islice(later, self._sampler.max_staleness)):
                self._start(each, data)
        return self.take_more(batch, data, 0)

    def take_more(self, batch: Batch, data: Dataset[Prompt], first: int) -> list[MicroBatch]:
        """More rows for the same step, whose micro-batches are numbered from `first`."""
        with self._actor.stop.saving_on(InputError, batch.step):
            self._start(batch, data)
        taken = self._issued.pop(batch.start)
        for index, micro in enumerate(taken, first):
            if not micro.settled.done():
                micro.job, micro.state = JobId(batch.step, index), batch.state
                micro.settled.set_result(None)
        return taken

    def _start(self, batch: Batch, data: Dataset[Prompt]) -> None:
        if batch.start not in self._issued:
            prompts = [prompt for row in batch.rows for prompt in data.at(row)]
            # With dynamic sampling, rows that are sampled ahead may go to another step than this.
            is_open = self._recipe.grpo.dynamic_sampling
            draws = (1, batch.start) if is_open else (batch.step, 0)
            issued = self._issue(prompts, batch.step, batch.state, draws, settled=not is_open)
            self._issued[batch.start] = issued

    def evaluation(self, data: Dataset[Prompt], state: TrainerState) -> Iterator[list[MicroBatch]]:
        """Batches of held-out prompts, sampled and rewarded. The random numbers never change."""
        remaining, done = iter(data), 0
        while prompts := list(itertools.islice(remaining, self._recipe.train.batch_size)):
            self._actor.stop.give_up_if_requested(0)
            for micro in (batch := self._issue(prompts, 0, state, (0, done))):
                self.roles.main_thread.until(micro.scores)
            yield batch
            done += len(prompts)

    def _issue(
        self,
        prompts: Sequence[Prompt],
        step: int,
        state: TrainerState,
        draws: tuple[int, int],
        *,
        settled: bool = True,
    ) -> list[MicroBatch]:
        """Has the prompts sampled, then rewarded and scored. Step 0 is an evaluation."""
        pieces = self._recipe.rollout.replicas * (self._sampler.streamed_pieces if step else 1)
        size = self._sampler.rollout_micro_batch or math.ceil(len(prompts) / pieces)
        batch = [
            MicroBatch(
                JobId(step, index),
                (draws[0], draws[1] + start),
                prompts[start : start + size],
                state,
            )
            for index, start in enumerate(range(0, len(prompts), size))
        ]
        for micro in batch:
            if settled:
                micro.settled.set_result(None)
            self._sample(micro)
        return batch

    def accept(self, micro: MicroBatch) -> None:
        """Waits for the micro-batch's rewards, and has it sampled again if it is too stale."""
        while micro.staleness is None:
            self.roles.main_thread.until(micro.scores)
            oldest = min(group.weight_version or 0 for group in micro.groups)
            behind = len(self._versions) - bisect.bisect_right(self._versions, oldest)
            if behind <= self._sampler.max_staleness:
                micro.staleness = behind
            else:
                micro.dropped += len(micro.groups)
                micro.scores = Future()
                self._sample(micro)

    def add_reference(self, micro: MicroBatch) -> None:
        """Waits for the reference's scores, unless the groups have them or need none."""
        if micro.reference:
            with self._actor.stop.saving_on(InputError, micro.job.step):
                scored, micro.reference = micro.reference(), None
            (micro.paths if micro.episodes else micro.groups)[:] = scored

    def metrics(self, batch: Sequence[MicroBatch]) -> dict[str, float]:
        """Of a step that has ended."""
        if not self._sampler.is_apart:
            return {}
        staleness = [micro.staleness or 0 for micro in batch for _ in micro.groups]
        return {
            "staleness/mean": fmean(staleness),
            "staleness/max": max(staleness),
            "staleness/dropped_groups": sum(micro.dropped for micro in batch),
            "restarts": self.roles.take_restarts(),
        }

    def _sample(self, micro: MicroBatch) -> None:
        sampler, step = self._sampler, micro.job.step
        n = (not step and sampler.num_generations_eval) or sampler.num_generations
        options = sampling_options(self._source, self._recipe, n, *micro.draws)
        if self._player:
            read = sum(len(prompt.ids) + _TOOL_TOKENS for prompt in micro.prompts)
            count = n * len(micro.prompts)
            own = sampler_options(self._source, self._recipe, n)
            own["keep"] = [count, read, count * sampler.max_completion_length]
            sampled = self.roles.with_sampler(partial(self._play, micro, options), own, micro.job)
        else:
            sampled = self.roles.sample([p.ids for p in micro.prompts], options, micro.job)
        sampled.add_done_callback(
            lambda _: micro.settled.add_done_callback(lambda _: self._pass_on(micro, sampled))
        )

    def _play(
        self, micro: MicroBatch, options: dict[str, Any], advance: Advance, version: int
    ) -> list[Group]:
        """Returns the paths."""
        assert self._player
        stop, n = self._actor.stop, options["n"]
        played = self._player.play(
            micro.prompts, options, advance, lambda: stop.give_up_if_requested(micro.job.step)
        )
        with stop.saving_on(InputError, micro.job.step):
            micro.episodes = episodes = played.result()
        micro.groups = [
            Group(
                prompt.ids,
                [e.completion() for e in episodes[at * n : at * n + n]],
                weight_version=version,
            )
            for at, prompt in enumerate(micro.prompts)
        ]
        return [path for at, episode in enumerate(episodes) for path in episode.groups(at, version)]

    def _pass_on(self, micro: MicroBatch, sampled: Future[list[Group]]) -> None:
        needs = self._recipe.needs
        is_scored = needs.teacher or (needs.reference and micro.job.step)
        if is_scored and not sampled.exception():
            micro.reference = self.roles.score(sampled.result(), micro.job)
        self.roles.main_thread.submit(partial(self._reward, micro, sampled), micro.scores)

    def _reward(self, micro: MicroBatch, sampled: Future[list[Group]]) -> Scores:
        job = micro.job
        (micro.paths if micro.episodes else micro.groups)[:] = sampled.result()
        if not self.rewards:
            return Scores()
        span = self._actor.timeline.span("reward", job.step, REWARD, micro_batch=job.micro_batch)
        give_up = partial(self._actor.stop.give_up_if_requested, job.step)
        give_up()
        with (
            self._actor.stop.saving_on(InputError, job.step),
            span if job.step else nullcontext(),
        ):
            scores = self.rewards.score(micro.prompts, micro.groups, micro.state, micro.episodes)
        if self._player:
            self._player.release(micro.episodes)
        # A signal also reaches any process that a function has started, and so spoils its result.
        give_up()
        return scores


def open_player(
    recipe: Recipe, source: Source, rewards: Rewards | None, stack: ExitStack
) -> "Player | None":
    if not (rewards and rewards.process and recipe.grpo.has_episodes):
        return None
    from treadle.agents.player import Player  # Only such a run needs to load a server.

    return stack.enter_context(closing(Player(recipe.grpo, source, rewards.process)))


def open_stream(
    recipe: Recipe,
    source: Source,
    teacher: Source | None,
    rewards: Rewards | None,
    actor: Actor,
    pools: Pools,
    stack: ExitStack,
) -> RolloutStream | None:
    if not recipe.needs.sampler:
        return None
    if rewards:
        stack.enter_context(closing(rewards))
    roles = stack.enter_context(PlacedRoles(recipe, source, teacher, actor, pools))
    player = open_player(recipe, source, rewards, stack)
    return RolloutStream(recipe, source, rewards, roles, actor, player)
