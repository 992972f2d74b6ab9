"""GRPO: sample groups, reward them, and move towards the better members of each."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from treadle import engine
from treadle.data.columns import IGNORE
from treadle.data.rows import Rows
from treadle.data.sets import Prompts
from treadle.errors import InputError
from treadle.model.source import Source
from treadle.recipe import Recipe
from treadle.rewards.calls import Rewards
from treadle.rewards.runners import TrainerState
from treadle.roles.actor import Actor
from treadle.roles.launch import Pools
from treadle.roles.placement import Placement
from treadle.run import grpo_logs
from treadle.run.stream import MicroBatch, Stream
from treadle.run.task import Batch, StepResult, mean
from treadle.run.timeline import ACTOR


class Grpo:
    eval_metric = "eval_reward"

    def __init__(
        self, recipe: Recipe, source: Source, rows: Rows, eval_rows: Rows | None, pools: Pools
    ) -> None:
        self._recipe, self._source, self._pools, grpo = recipe, source, pools, recipe.grpo
        self.data = Prompts.for_run(recipe, rows, source)
        self._held_out = Prompts.for_run(recipe, eval_rows, source) if eval_rows else None
        self._rewards = Rewards.for_run(recipe, source, self.data, self._held_out)
        self.reward_code: str | None = self._rewards.digest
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
        may_keep = grpo.keep_gib != 0 and source.device == "cpu"
        self._keeps_activations = may_keep and not recipe.against_keeping()
        self._issued: dict[int, list[MicroBatch]] = {}

    @contextmanager
    def running(self, actor: Actor) -> Iterator[None]:
        placed = Placement(self._recipe, self._source, actor, self._pools)
        with closing(self._rewards), placed as placement:
            self._actor, self._placement = actor, placement
            timeline = actor.timeline
            self._stream = Stream(self._recipe, self._source, self._rewards, placement, timeline)
            yield
        self.data.report()

    def step(self, batches: Iterator[Batch], lr: float) -> StepResult:
        step = (first := next(batches)).step
        self._stream.begin_step(self._actor.model.version)
        with self._actor.stop.saving_on(InputError, step):
            for batch in (first, *itertools.islice(batches, self._recipe.grpo.max_staleness)):
                if batch.step not in self._issued:
                    prompts = [prompt for row in batch.rows for prompt in self.data.at(row)]
                    self._issued[batch.step] = self._stream.issue(prompts, batch.step, batch.state)
        samples = self._issued.pop(step)
        updates = self._placement.beside_rewards(step, lambda: self._learn(step, samples, lr))
        stats = self._advantages(samples)
        metrics = grpo_logs.metrics(self._recipe, self._rewards.names, samples, stats, updates)
        # Else other steps have a gap only by chance, such as after a resume or if memory is short.
        if not self._keeps_activations or self._measures_gap(step):
            metrics |= grpo_logs.gap(updates[0])
        if self._pools:
            metrics["restarts"] = self._placement.take_restarts()
        lines = grpo_logs.samples(self._source, samples, stats)
        tokens = sum(len(line["prompt_ids"]) + len(line["completion_ids"]) for line in lines)
        short = min(lines, key=lambda line: len(line["prompt_ids"]) + len(line["completion_ids"]))
        prompt, answer = short["prompt_ids"], short["completion_ids"]
        probe = engine.Example(prompt + answer, [IGNORE] * len(prompt) + answer)
        return StepResult(updates, tokens, metrics, probe, _idle(lines, updates), lines)

    def _measures_gap(self, step: int) -> bool:
        return step == 1 or step % self._recipe.grpo.logprob_gap_every == 0

    def _learn(self, step: int, batch: list[MicroBatch], lr: float) -> list[engine.StepStats]:
        """Trains on each micro-batch as it comes, in their order, so that a rerun is the same."""
        grpo, actor, span = self._recipe.grpo, self._actor, self._actor.timeline.span
        measure, updates = self._measures_gap(step), []
        for pieces in _mini_batches(batch, grpo.mini_batch_size) * grpo.num_iterations:
            with span("mini_batch_step", step), span("micro_batch_steps", step):
                for micro, part in pieces:
                    together = batch if grpo.scale_rewards == "batch" else [micro]
                    # Colocated, no reward is left to fail once an update has changed the weights.
                    for needed in together if self._pools else batch:
                        self._stream.accept(needed)
                    self._stream.add_reference(micro)
                    last = micro is pieces[-1][0]
                    (actor.stop.commit_to if last else actor.stop.give_up_if_requested)(step)
                    # Only the weights that sampled a group can be compared with their sampler.
                    gap = measure and micro.groups[0].weight_version == actor.model.version
                    with span("actor_training", step, ACTOR, micro_batch=micro.turn.micro_batch):
                        self._advantages(together)
                        with span("peft_train_step", step, ACTOR):
                            groups = _without_stale_routing(micro.groups[part], actor.model.version)
                            actor.forward_backward_grpo(
                                groups, self._loss, measure_gap=gap, last=last
                            )
                            if last:
                                updates.append(actor.optim_step(lr))
        self._placement.sync(step)
        return updates

    def evaluate(self, state: TrainerState) -> float | None:
        assert self._held_out
        remaining, done = iter(self._held_out), 0
        rewards: list[float | None] = []
        while prompts := list(itertools.islice(remaining, self._recipe.train.batch_size)):
            self._actor.stop.give_up_if_requested(0)
            # No training step is number 0, and every evaluation draws the same random numbers.
            batch = self._stream.issue(prompts, 0, state, done)
            for micro in batch:
                self._placement.errands.until(micro.scores)
            rewards += itertools.chain(*self._advantages(batch).rewards)
            done += len(prompts)
        self._held_out.report()
        return mean(rewards)

    def _advantages(self, batch: Sequence[MicroBatch]) -> engine.RewardStats:
        grpo, groups = self._recipe.grpo, [group for micro in batch for group in micro.groups]
        return engine.assign_advantages(
            groups,
            grpo_logs.scores_by_function(batch),
            weights=grpo.reward_weights,
            scale_rewards=grpo.scale_rewards,
        )


def _idle(samples: list[dict[str, Any]], updates: list[engine.StepStats]) -> str | None:
    if all(sample["reward"] is None for sample in samples):
        return "grpo.reward gave None for every completion"
    if all(update.skipped == "no_targets" for update in updates):
        return (
            "every completion was cut off, and grpo.mask_truncated_completions masks those; "
            "raise grpo.max_completion_length"
        )
    return None


def _without_stale_routing(groups: list[engine.Group], version: int) -> list[engine.Group]:
    """A replay makes up for a sampler that rounds differently. Newer weights choose anew."""
    for group in groups:
        if group.weight_version != version:
            group.routing = b""
    return groups


def _mini_batches(
    batch: list[MicroBatch], size: int | None
) -> list[list[tuple[MicroBatch, slice]]]:
    """For each update, the micro-batches that it draws on and which of their groups."""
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
