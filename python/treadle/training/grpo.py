"""GRPO: sample groups, reward them, and move towards the better members of each."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from treadle import engine
from treadle.rewards.runners import TrainerState
from treadle.training import grpo_logs, on_policy
from treadle.training.estimates import Part
from treadle.training.on_policy import Piece
from treadle.training.schedule import Batch
from treadle.training.stream import MicroBatch
from treadle.training.task import Resources, StepResult

_Chosen = list[tuple[MicroBatch, int]]
"""The groups that a step trains on, each by its place in its micro-batch."""


class Grpo:
    metric, higher_is_better = "reward", True

    def __init__(self, given: Resources) -> None:
        assert given.stream
        assert given.stream.rewards
        self._names = given.stream.rewards.names
        self._data, self._held_out, self._source = given.data, given.held_out, given.source
        self._actor, self._stream, self._roles = given.actor, given.stream, given.stream.roles
        self._settings = grpo = given.recipe.grpo
        self._batch_size, self._schedule = given.recipe.train.batch_size, given.schedule
        self._loss = engine.GrpoLoss(
            loss_type=grpo.loss_type,
            temperature=grpo.temperature,
            beta=grpo.beta,
            epsilon=grpo.epsilon,
            epsilon_high=grpo.epsilon_high,
            importance_sampling_level=grpo.importance_sampling_level,
            max_completion_length=grpo.max_completion_length,
            mask_truncated_completions=grpo.mask_truncated_completions,
            off_policy_mask_threshold=grpo.off_policy_mask_threshold,
        )
        may_keep = grpo.keep_gib != 0 and given.source.device == "cpu"
        self._keeps_activations = may_keep and not given.recipe.against_keeping()

    def step(self, batches: Iterator[Batch], lr: float) -> StepResult:
        drawn = [next(batches)]
        step, batch = drawn[0].step, self._stream.take(drawn[0], batches, self._data)
        chosen = first = [(micro, place) for micro in batch for place in range(len(micro.prompts))]
        if self._settings.dynamic_sampling:
            chosen = self._sample_until_full(drawn, batch)
        updates = self._roles.beside_rewards(
            step, lambda: self._learn(step, batch, chosen or first, lr)
        )

        stats = self._assign_advantages(batch)
        metrics = grpo_logs.metrics(self._settings, self._stream, batch, stats, updates)
        # Else other steps have a gap only by chance, such as after a resume or if memory is short.
        if not self._keeps_activations or self._measures_gap(step):
            metrics |= grpo_logs.gap(updates[0])
        samples = grpo_logs.samples(self._source, self._names, batch, stats)
        if self._settings.dynamic_sampling:
            metrics |= {"treadle/gen_batches": len(drawn), "treadle/trained_groups": len(chosen)}
            grpo_logs.mark_trained(samples, batch, chosen)
        result = on_policy.result(updates, metrics, samples, _idle(samples, updates))
        result.end = drawn[-1].end
        return result

    def _sample_until_full(self, drawn: list[Batch], batch: list[MicroBatch]) -> _Chosen:
        """The first groups whose rewards differ. It adds to both lists as it samples more."""
        while True:
            for micro in batch:
                self._stream.accept(micro)
            self._assign_advantages(batch)
            chosen = [
                (micro, place)
                for micro in batch
                for place, group in enumerate(micro.groups)
                if any(map(self._teaches, group.completions))
            ][: self._batch_size]
            may_go_on = len(drawn) < self._settings.max_num_gen_batches
            if len(chosen) == self._batch_size or not may_go_on:
                return chosen
            if not (more := self._schedule.more_for(drawn[-1])):
                return chosen
            batch += self._stream.take_more(more, self._data, len(batch))
            drawn.append(more)

    def _teaches(self, completion: engine.Completion) -> bool:
        is_cut = completion.finish_reason == "length"
        return bool(completion.advantage) and not (
            is_cut and self._settings.mask_truncated_completions
        )

    def _learn(
        self, step: int, batch: list[MicroBatch], chosen: _Chosen, lr: float
    ) -> list[engine.StepStats]:
        wait, train = partial(self._await, batch), partial(self._train_on, step, batch, chosen)
        passes = (
            _mini_batches(chosen, self._settings.mini_batch_size) * self._settings.num_iterations
        )
        updates = [on_policy.update(self._actor, step, own, wait, train, lr) for own in passes]
        self._roles.sync(step)
        return updates

    def _await(self, batch: list[MicroBatch], micro: MicroBatch) -> None:
        """Colocated, all rewards come first, so none can fail once the weights have changed."""
        for needed in self._scaled_with(micro, batch) if self._settings.is_apart else batch:
            self._stream.accept(needed)
        self._stream.add_reference(micro)

    def _scaled_with(self, micro: MicroBatch, batch: list[MicroBatch]) -> list[MicroBatch]:
        """Those on which its advantages depend."""
        grpo = self._settings
        by_function = grpo.multi_objective_aggregation == "normalize_then_sum"
        spans_batch = by_function or grpo.scale_rewards == "batch" or grpo.top_entropy_quantile < 1
        return batch if spans_batch else [micro]

    def _train_on(
        self, step: int, batch: list[MicroBatch], chosen: _Chosen, piece: Piece, last: bool
    ) -> None:
        grpo, version = self._settings, self._actor.model.version
        self._assign_advantages(self._scaled_with(piece.micro, batch))
        if grpo.top_entropy_quantile < 1:
            trained = [group for micro, place in chosen for group in micro.trained([place])]
            skips = grpo.mask_truncated_completions
            engine.keep_top_entropy(trained, grpo.top_entropy_quantile, skips_truncated=skips)
        groups = piece.groups_for(version)
        # Only the weights that sampled a group can be compared with their sampler.
        gap = groups[0].weight_version == version and self._measures_gap(step)
        self._actor.forward_backward(groups, self._loss, measure_gap=gap, last=last)

    def _measures_gap(self, step: int) -> bool:
        return step == 1 or step % self._settings.logprob_gap_every == 0

    def evaluate(self, state: TrainerState, *, by_row: bool) -> Iterator[Part]:
        assert self._held_out
        for batch in self._stream.evaluation(self._held_out, state):
            lines = iter(
                grpo_logs.samples(self._source, self._names, batch, self._assign_advantages(batch))
            )
            for group in (group for micro in batch for group in micro.groups):
                own = list(itertools.islice(lines, len(group.completions)))
                sums = grpo_logs.reward_sums(self._names, own, with_pass_at_k=by_row)
                yield Part(sums | on_policy.completion_sums([group]), own)

    def _assign_advantages(self, batch: Sequence[MicroBatch]) -> engine.RewardStats:
        grpo, groups = self._settings, [group for micro in batch for group in micro.groups]
        scores, weights = grpo_logs.scores_by_function(batch), grpo.reward_weights
        stats = engine.assign_advantages(
            groups,
            scores,
            # An environment or an agent may give one more reward.
            weights=[*weights, 1.0][: len(scores)] if weights else None,
            scale_rewards=grpo.scale_rewards,
            multi_objective_aggregation=grpo.multi_objective_aggregation,
        )
        for micro in batch:
            micro.pass_on_advantages()
        return stats


def _idle(samples: list[dict[str, Any]], updates: list[engine.StepStats]) -> str | None:
    if all(sample["reward"] is None for sample in samples):
        return "grpo.reward gave None for every completion"
    if all(update.skipped == "no_targets" for update in updates):
        return (
            "every completion was cut off, and grpo.mask_truncated_completions masks those; "
            "raise grpo.max_completion_length"
        )
    return None


def _mini_batches(chosen: _Chosen, size: int | None) -> list[list[Piece]]:
    size = size or len(chosen)
    return [
        [
            Piece(micro, [place for _, place in own])
            for micro, own in itertools.groupby(chosen[start : start + size], lambda pair: pair[0])
        ]
        for start in range(0, len(chosen), size)
    ]
