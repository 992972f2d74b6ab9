"""GRPO: sample groups, reward them, and move towards the better members of each."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from treadle import engine
from treadle.data.columns import IGNORE
from treadle.recipe.roles import ACTOR
from treadle.rewards.runners import TrainerState
from treadle.telemetry.report.logs import Record
from treadle.training import grpo_logs
from treadle.training.schedule import Batch
from treadle.training.stream import MicroBatch
from treadle.training.task import Resources, StepResult, mean

_Pieces = list[tuple[MicroBatch, slice]]
"""The micro-batches that one update draws on, and which of their groups."""


class Grpo:
    metric = "reward"

    def __init__(self, given: Resources) -> None:
        assert given.stream
        self._data, self._held_out, self._source = given.data, given.held_out, given.source
        self._actor, self._stream, self._roles = given.actor, given.stream, given.stream.roles
        self._settings = grpo = given.recipe.grpo
        self._batch_size = given.recipe.train.batch_size
        self._loss = engine.GrpoLoss(
            loss_type=grpo.loss_type,
            temperature=grpo.temperature,
            beta=grpo.beta,
            epsilon=grpo.epsilon,
            epsilon_high=grpo.epsilon_high,
            importance_sampling_level=grpo.importance_sampling_level,
            max_completion_length=grpo.max_completion_length,
            mask_truncated_completions=grpo.mask_truncated_completions,
        )
        may_keep = grpo.keep_gib != 0 and given.source.device == "cpu"
        self._keeps_activations = may_keep and not given.recipe.against_keeping()

    def step(self, batches: Iterator[Batch], lr: float) -> StepResult:
        batch = self._stream.take(batches, self._data)
        step = batch[0].job.step
        updates = self._roles.beside_rewards(step, lambda: self._learn(batch, lr))
        stats = self._assign_advantages(batch)
        metrics = grpo_logs.metrics(self._settings, self._stream, batch, stats, updates)
        # Else other steps have a gap only by chance, such as after a resume or if memory is short.
        if not self._keeps_activations or self._measures_gap(step):
            metrics |= grpo_logs.gap(updates[0])
        return _result(updates, metrics, grpo_logs.samples(self._source, batch, stats))

    def _learn(self, batch: list[MicroBatch], lr: float) -> list[engine.StepStats]:
        size, iterations = self._settings.mini_batch_size, self._settings.num_iterations
        passes = _mini_batches(batch, size) * iterations
        updates = [self._update(batch, mini_batch, lr) for mini_batch in passes]
        self._roles.sync(batch[0].job.step)
        return updates

    def _update(self, batch: list[MicroBatch], pieces: _Pieces, lr: float) -> engine.StepStats:
        """Trains on each piece as it comes, in their order, so that a rerun is the same."""
        step, span = batch[0].job.step, self._actor.timeline.span
        *earlier, (last, last_groups) = pieces
        with span("mini_batch_step", step), span("micro_batch_steps", step):
            for micro, groups in earlier:
                self._await(micro, batch)
                self._actor.stop.give_up_if_requested(step)
                with self._training(micro, batch):
                    self._forward_backward(micro, groups, last=False)
            self._await(last, batch)
            self._actor.stop.commit_to(step)
            with self._training(last, batch):
                self._forward_backward(last, last_groups, last=True)
                return self._actor.optim_step(lr)

    def _await(self, micro: MicroBatch, batch: list[MicroBatch]) -> None:
        """Colocated, all rewards come first, so none can fail once the weights have changed."""
        for needed in self._scaled_with(micro, batch) if self._settings.is_apart else batch:
            self._stream.accept(needed)
        self._stream.add_reference(micro)

    def _scaled_with(self, micro: MicroBatch, batch: list[MicroBatch]) -> list[MicroBatch]:
        return batch if self._settings.scale_rewards == "batch" else [micro]

    @contextmanager
    def _training(self, micro: MicroBatch, batch: list[MicroBatch]) -> Iterator[None]:
        """Assigns the micro-batch's advantages, and traces that and the block."""
        job, span = micro.job, self._actor.timeline.span
        with span("actor_training", job.step, ACTOR, micro_batch=job.micro_batch):
            self._assign_advantages(self._scaled_with(micro, batch))
            with span("peft_train_step", job.step, ACTOR):
                yield

    def _forward_backward(self, micro: MicroBatch, part: slice, *, last: bool) -> None:
        groups = micro.groups[part]
        is_fresh = groups[0].weight_version == self._actor.model.version
        if not is_fresh:  # A replay makes up for a sampler's rounding. Newer weights choose anew.
            for group in groups:
                group.routing = b""
        # Only the weights that sampled a group can be compared with their sampler.
        gap = is_fresh and self._measures_gap(micro.job.step)
        self._actor.forward_backward_grpo(groups, self._loss, measure_gap=gap, last=last)

    def _measures_gap(self, step: int) -> bool:
        return step == 1 or step % self._settings.logprob_gap_every == 0

    def evaluate(self, state: TrainerState) -> float | None:
        assert self._held_out
        remaining, done = iter(self._held_out), 0
        rewards: list[float | None] = []
        while prompts := list(itertools.islice(remaining, self._batch_size)):
            self._actor.stop.give_up_if_requested(0)
            # No training step is number 0, and every evaluation draws the same random numbers.
            batch = self._stream.issue(prompts, 0, state, done)
            for micro in batch:
                self._roles.main_thread.until(micro.scores)
            rewards += itertools.chain(*self._assign_advantages(batch).rewards)
            done += len(prompts)
        self._held_out.report()
        return mean(rewards)

    def _assign_advantages(self, batch: Sequence[MicroBatch]) -> engine.RewardStats:
        grpo, groups = self._settings, [group for micro in batch for group in micro.groups]
        return engine.assign_advantages(
            groups,
            grpo_logs.scores_by_function(batch),
            weights=grpo.reward_weights,
            scale_rewards=grpo.scale_rewards,
        )


def _result(updates: list[engine.StepStats], metrics: Record, samples: list[Record]) -> StepResult:
    rows = [(sample["prompt_ids"], sample["completion_ids"]) for sample in samples]
    prompt, answer = min(rows, key=lambda row: len(row[0]) + len(row[1]))
    probe = engine.Example(prompt + answer, [IGNORE] * len(prompt) + answer)
    tokens = sum(len(prompt) + len(answer) for prompt, answer in rows)
    return StepResult(updates, tokens, metrics, probe, _idle(samples, updates), samples)


def _idle(samples: list[dict[str, Any]], updates: list[engine.StepStats]) -> str | None:
    if all(sample["reward"] is None for sample in samples):
        return "grpo.reward gave None for every completion"
    if all(update.skipped == "no_targets" for update in updates):
        return (
            "every completion was cut off, and grpo.mask_truncated_completions masks those; "
            "raise grpo.max_completion_length"
        )
    return None


def _mini_batches(batch: list[MicroBatch], size: int | None) -> list[_Pieces]:
    total = sum(len(micro.prompts) for micro in batch)
    size = size or total
    return [
        [
            (micro, slice(max(start - micro.first, 0), start + size - micro.first))
            for micro in batch
            if start - len(micro.prompts) < micro.first < start + size
        ]
        for start in range(0, total, size)
    ]
