"""Micro-batches on their way from the sampler, past the rewards and the reference, to the actor."""

import bisect
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

from treadle.data.sets import Prompt
from treadle.engine import Group
from treadle.errors import InputError
from treadle.model.source import Source
from treadle.recipe import Recipe
from treadle.rewards.calls import Rewards, Scores
from treadle.rewards.runners import TrainerState
from treadle.roles.parts import STREAMED_PIECES
from treadle.roles.placement import LogProbs, Placement, Turn
from treadle.run.sampling import sampling_options
from treadle.run.timeline import REWARD, Timeline


@dataclass
class MicroBatch:
    turn: Turn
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


class Stream:
    def __init__(
        self,
        recipe: Recipe,
        source: Source,
        rewards: Rewards,
        placement: Placement,
        timeline: Timeline,
    ) -> None:
        self._recipe, self._source, self._rewards = recipe, source, rewards
        self._placement, self._timeline = placement, timeline
        self._versions: list[int] = []

    def begin_step(self, weight_version: int) -> None:
        self._versions.append(weight_version)

    def issue(
        self, prompts: Sequence[Prompt], step: int, state: TrainerState, first: int = 0
    ) -> list[MicroBatch]:
        """Has the prompts sampled, then rewarded and scored. Step 0 is an evaluation."""
        size = self._micro_batch_size(len(prompts), streamed=bool(step))
        batch = [
            MicroBatch(Turn(step, index), first + start, prompts[start : start + size], state)
            for index, start in enumerate(range(0, len(prompts), size))
        ]
        for micro in batch:
            self._sample(micro)
        return batch

    def accept(self, micro: MicroBatch) -> None:
        """Waits for the micro-batch's rewards, and has it sampled again if it is too stale."""
        while micro.staleness is None:
            self._placement.errands.until(micro.scores)
            oldest = min(group.weight_version or 0 for group in micro.groups)
            behind = len(self._versions) - bisect.bisect_right(self._versions, oldest)
            if behind <= self._recipe.grpo.max_staleness:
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

    def _micro_batch_size(self, prompts: int, *, streamed: bool) -> int:
        grpo = self._recipe.grpo
        streamed &= grpo.placement != "colocated" and not grpo.max_staleness
        pieces = self._recipe.rollout.replicas * (STREAMED_PIECES if streamed else 1)
        return grpo.rollout_micro_batch or math.ceil(prompts / pieces)

    def _sample(self, micro: MicroBatch) -> None:
        grpo, step = self._recipe.grpo, micro.turn.step
        n = grpo.num_generations if step else grpo.num_generations_eval or grpo.num_generations
        options = sampling_options(self._source, self._recipe, n, step, micro.first)
        sampled = self._placement.sample([p.ids for p in micro.prompts], options, micro.turn)
        sampled.add_done_callback(partial(self._pass_on, micro))

    def _pass_on(self, micro: MicroBatch, sampled: Future[list[Group]]) -> None:
        if micro.turn.step and self._recipe.grpo.beta > 0 and not sampled.exception():
            micro.reference = self._placement.score(sampled.result(), micro.turn)
        self._placement.errands.submit(partial(self._reward, micro, sampled), micro.scores)

    def _reward(self, micro: MicroBatch, sampled: Future[list[Group]]) -> Scores:
        micro.groups, turn = sampled.result(), micro.turn
        span = self._timeline.span("reward", turn.step, REWARD, micro_batch=turn.micro_batch)
        give_up = partial(self._placement.stop.give_up_if_requested, turn.step)
        give_up()
        with (
            self._placement.stop.saving_on(InputError, turn.step),
            span if turn.step else nullcontext(),
        ):
            scores = self._rewards.score(micro.prompts, micro.groups, micro.state)
        # A signal also reaches any process that a function has started, and so spoils its result.
        give_up()
        return scores
