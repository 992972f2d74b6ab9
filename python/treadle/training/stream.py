"""Micro-batches on their way from the sampler, past the rewards and the reference, to the actor."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean

from treadle.base.errors import InputError
from treadle.data.sets import Dataset, Prompt
from treadle.engine import Group
from treadle.model.source import Source
from treadle.recipe.schema import Recipe
from treadle.rewards.calls import Rewards, Scores
from treadle.rewards.runners import TrainerState
from treadle.roles.actor import Actor
from treadle.roles.placed import JobId, LogProbs, PlacedRoles
from treadle.roles.sampling import sampling_options
from treadle.telemetry.timeline import REWARD
from treadle.training.schedule import Batch


@dataclass
class MicroBatch:
    job: JobId
    first: int
    """The index of its first prompt in the batch."""
    prompts: Sequence[Prompt]
    state: TrainerState
    scores: Future[Scores] = field(default_factory=Future)
    groups: list[Group] = field(default_factory=list)
    """There once `scores` is."""
    reference: Callable[[], LogProbs] | None = None
    staleness: int | None = None
    """In steps. It is set when the micro-batch is accepted for training."""
    dropped: int = 0
    """Groups that came too stale, whose prompts were sampled again."""


class RolloutStream:
    def __init__(
        self,
        recipe: Recipe,
        source: Source,
        rewards: Rewards,
        roles: PlacedRoles,
        actor: Actor,
    ) -> None:
        self._recipe, self._sampler, self._source = recipe, recipe.sampling, source
        self.rewards, self.roles, self._actor = rewards, roles, actor
        self._versions: list[int] = []  # Of the weights at the start of each step.
        self._issued: dict[int, list[MicroBatch]] = {}

    def take(self, batches: Iterator[Batch], data: Dataset[Prompt]) -> list[MicroBatch]:
        """The first batch, on its way. So are the next ones, as far as sampling may run ahead."""
        first = next(batches)
        self._versions.append(self._actor.model.version)
        with self._actor.stop.saving_on(InputError, first.step):
            for batch in (first, *itertools.islice(batches, self._sampler.max_staleness)):
                if batch.step not in self._issued:
                    prompts = [prompt for row in batch.rows for prompt in data.at(row)]
                    self._issued[batch.step] = self.issue(prompts, batch.step, batch.state)
        return self._issued.pop(first.step)

    def issue(
        self, prompts: Sequence[Prompt], step: int, state: TrainerState, first: int = 0
    ) -> list[MicroBatch]:
        """Has the prompts sampled, then rewarded and scored. Step 0 is an evaluation."""
        pieces = self._recipe.rollout.replicas * (self._sampler.streamed_pieces if step else 1)
        size = self._sampler.rollout_micro_batch or math.ceil(len(prompts) / pieces)
        batch = [
            MicroBatch(JobId(step, index), first + start, prompts[start : start + size], state)
            for index, start in enumerate(range(0, len(prompts), size))
        ]
        for micro in batch:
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
        """Waits for the reference's log-probs, unless the groups have them or need none."""
        if micro.reference:
            for group, members in zip(micro.groups, micro.reference(), strict=True):
                for completion, logprobs in zip(group.completions, members, strict=True):
                    completion.ref_logprobs = logprobs
            micro.reference = None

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
        options = sampling_options(self._source, self._recipe, n, step, micro.first)
        sampled = self.roles.sample([p.ids for p in micro.prompts], options, micro.job)
        sampled.add_done_callback(partial(self._pass_on, micro))

    def _pass_on(self, micro: MicroBatch, sampled: Future[list[Group]]) -> None:
        if micro.job.step and self._recipe.needs.reference and not sampled.exception():
            micro.reference = self.roles.score(sampled.result(), micro.job)
        self.roles.main_thread.submit(partial(self._reward, micro, sampled), micro.scores)

    def _reward(self, micro: MicroBatch, sampled: Future[list[Group]]) -> Scores:
        micro.groups, job = sampled.result(), micro.job
        span = self._actor.timeline.span("reward", job.step, REWARD, micro_batch=job.micro_batch)
        give_up = partial(self._actor.stop.give_up_if_requested, job.step)
        give_up()
        with (
            self._actor.stop.saving_on(InputError, job.step),
            span if job.step else nullcontext(),
        ):
            scores = self.rewards.score(micro.prompts, micro.groups, micro.state)
        # A signal also reaches any process that a function has started, and so spoils its result.
        give_up()
        return scores
