"""Supervised fine-tuning."""

from collections.abc import Iterable, Iterator

from treadle.base.errors import InputError
from treadle.engine import Example, SftLoss
from treadle.rewards.runners import TrainerState
from treadle.training.estimates import Part
from treadle.training.schedule import Batch
from treadle.training.task import Resources, StepResult, shortest


class Sft:
    metric, higher_is_better = "loss", False

    def __init__(self, given: Resources) -> None:
        self._data, self._held_out, self._actor = given.data, given.held_out, given.actor
        recipe, lengths = given.recipe, given.data.lengths
        self._budget = recipe.train.micro_batch_tokens
        row_tokens = recipe.data.pack_length or sum(lengths) // len(lengths)
        self._step_tokens = recipe.train.batch_size * row_tokens

    def step(self, batches: Iterator[Batch], lr: float) -> StepResult:
        with self._actor.stop.saving_on(InputError, (batch := next(batches)).step):
            examples = [example for row in batch.rows for example in self._data.at(row)]
        self._actor.forward_backward(examples, SftLoss(), last=True)
        update, probe = self._actor.optim_step(lr), shortest(examples)
        idle = None if probe else "the labels of their rows mask every token"
        metrics = update.metrics | {"step_target_tokens": update.target_tokens}
        return StepResult([update], update.tokens, metrics, probe, idle)

    def evaluate(self, state: TrainerState, *, by_row: bool) -> Iterator[Part]:
        held_out = self._held_out
        assert held_out
        if not by_row:
            yield from map(self._measure, _runs(held_out, max(self._step_tokens, self._budget)))
            return
        for index in filter(held_out.length, range(len(held_out.rows))):
            yield self._measure(held_out.at(index)).with_row(held_out.rows[index].columns)

    def _measure(self, examples: list[Example]) -> Part:
        stats = self._actor.evaluate(examples, SftLoss(), self._budget)
        return Part.of({"loss": stats.loss} | stats.metrics, stats.target_tokens)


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
