"""Supervised fine-tuning."""

from collections.abc import Iterable, Iterator

from treadle.base.errors import InputError
from treadle.data.columns import IGNORE
from treadle.engine import Example
from treadle.rewards.runners import TrainerState
from treadle.training.schedule import Batch
from treadle.training.task import Resources, StepResult


class Sft:
    metric = "loss"

    def __init__(self, given: Resources) -> None:
        self._data, self._held_out, self._actor = given.data, given.held_out, given.actor
        recipe, lengths = given.recipe, given.data.lengths
        self._budget = recipe.train.micro_batch_tokens
        row_tokens = recipe.data.pack_length or sum(lengths) // len(lengths)
        self._step_tokens = recipe.train.batch_size * row_tokens

    def step(self, batches: Iterator[Batch], lr: float) -> StepResult:
        with self._actor.stop.saving_on(InputError, (batch := next(batches)).step):
            examples = [example for row in batch.rows for example in self._data.at(row)]
        self._actor.forward_backward(examples)
        update = self._actor.optim_step(lr)
        by_length = sorted(examples, key=lambda example: len(example.ids))
        probe = next((each for each in by_length if {*each.labels[1:]} - {IGNORE}), None)
        idle = None if probe else "the labels of their rows mask every token"
        metrics = {"step_target_tokens": update.target_tokens}
        return StepResult([update], update.tokens, metrics, probe, idle)

    def evaluate(self, state: TrainerState) -> float | None:
        assert self._held_out
        total, count = 0.0, 0
        for examples in _runs(self._held_out, max(self._step_tokens, self._budget)):
            self._actor.stop.give_up_if_requested(0)
            loss, targets = self._actor.model.evaluate(examples, micro_batch_tokens=self._budget)
            total, count = total + loss, count + targets
        self._held_out.report()
        return total / count if count else None


def _runs(examples: Iterable[Example], tokens: int) -> Iterator[list[Example]]:
    """Each has at most so many tokens, or else one row."""
    run: list[Example] = []
    room = tokens
    for example in examples:
        if (length := len(example.ids)) > room and run:
            yield run
            run, room = [], tokens
        run.append(example)
        room -= length
    if run:
        yield run
