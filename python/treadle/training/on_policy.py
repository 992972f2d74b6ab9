"""What the tasks that train on their own samples share: an update, and a step's logs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from treadle.data.columns import IGNORE
from treadle.engine import Example, Group, StepStats
from treadle.model.source import Source
from treadle.recipe.roles import ACTOR
from treadle.roles.actor import Actor
from treadle.telemetry.names import ROW
from treadle.telemetry.report.logs import Record
from treadle.training.estimates import sum_of
from treadle.training.stream import MicroBatch, RolloutStream
from treadle.training.task import StepResult, mean


class Piece(NamedTuple):
    """Some groups of a micro-batch, by their places in it."""

    micro: MicroBatch
    places: Sequence[int]

    @property
    def groups(self) -> list[Group]:
        return self.micro.trained(self.places)

    def groups_for(self, version: int) -> list[Group]:
        """A replay makes up for a sampler's rounding. Newer weights choose their experts anew."""
        for group in (groups := self.groups):
            if group.weight_version != version:
                group.routing = b""
        return groups


def update(
    actor: Actor,
    step: int,
    pieces: Sequence[Piece],
    wait: Callable[[MicroBatch], None],
    train: Callable[[Piece, bool], None],
    lr: float,
) -> StepStats:
    """Trains on each piece as it comes, in their order, so that a rerun is the same.

    `train` is told whether its piece is the last.
    """
    span, (*earlier, last) = actor.timeline.span, pieces

    @contextmanager
    def training(piece: Piece) -> Iterator[None]:
        outer = span("actor_training", step, ACTOR, micro_batch=piece.micro.job.micro_batch)
        with outer, span("peft_train_step", step, ACTOR):
            yield

    with span("mini_batch_step", step), span("micro_batch_steps", step):
        for piece in earlier:
            wait(piece.micro)
            actor.stop.give_up_if_requested(step)
            with training(piece):
                train(piece, False)
        wait(last.micro)
        actor.stop.commit_to(step)
        with training(last):
            train(last, True)
            return actor.optim_step(lr)


def metrics(
    stream: RolloutStream, batch: Sequence[MicroBatch], updates: Sequence[StepStats]
) -> Record:
    sums = completion_sums([group for micro in batch for group in micro.groups])
    means = {name: own / count for name, (own, count) in sums.items()}
    return {"entropy": mean([each.entropy for each in updates])} | means | stream.metrics(batch)


def completion_sums(groups: Sequence[Group]) -> dict[str, tuple[float, float]]:
    completions = [completion for group in groups for completion in group.completions]
    return {
        "completions/mean_length": sum_of([len(c.ids) - c.mask.count(0) for c in completions]),
        "completions/clipped_ratio": sum_of([c.finish_reason == "length" for c in completions]),
    }


def samples(source: Source, batch: Sequence[MicroBatch]) -> list[Record]:
    return [
        {
            "prompt": prompt.content,
            "prompt_ids": prompt.ids,
            "completion": prompt.opened + source.completion_text(completion.ids),
            "completion_ids": completion.ids,
            "logprobs": completion.logprobs,
            "finish_reason": completion.finish_reason,
            "weight_version": group.weight_version,
            ROW: prompt.row.columns,
        }
        for micro in batch
        for prompt, group in zip(micro.prompts, micro.groups, strict=True)
        for completion in group.completions
    ]


def result(
    updates: list[StepStats], figures: Record, lines: list[Record], idle: str | None
) -> StepResult:
    rows = [(line["prompt_ids"], line["completion_ids"]) for line in lines]
    prompt, answer = min(rows, key=lambda row: len(row[0]) + len(row[1]))
    probe = Example(prompt + answer, [IGNORE] * len(prompt) + answer)
    tokens = sum(len(prompt) + len(answer) for prompt, answer in rows)
    return StepResult(updates, tokens, figures, probe, idle, lines)
