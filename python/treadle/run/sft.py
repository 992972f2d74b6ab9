"""Supervised fine-tuning."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from treadle.data.columns import IGNORE
from treadle.data.rows import Rows
from treadle.data.sets import Examples
from treadle.engine import Example
from treadle.errors import InputError
from treadle.model.source import Source
from treadle.recipe import Recipe
from treadle.rewards.runners import TrainerState
from treadle.roles.actor import Actor
from treadle.run.task import Batch, StepResult


class Sft:
    eval_metric = "eval_loss"
    reward_code: str | None = None

    def __init__(self, recipe: Recipe, source: Source, rows: Rows, eval_rows: Rows | None) -> None:
        self.data = Examples.for_run(recipe, rows, source)
        self._held_out = Examples.for_run(recipe, eval_rows, source) if eval_rows else None
        self._budget = recipe.train.micro_batch_tokens
        row_tokens = recipe.data.pack_length or sum(self.data.lengths) // len(self.data.lengths)
        self._step_tokens = recipe.train.batch_size * row_tokens

    @contextmanager
    def running(self, actor: Actor) -> Iterator[None]:
        self._actor, self._model = actor, actor.model
        yield
        self.data.report()

    def step(self, batches: Iterator[Batch], lr: float) -> StepResult:
        with self._actor.stop.saving_on(InputError, (batch := next(batches)).step):
            examples = [example for row in batch.rows for example in self.data.at(row)]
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
            loss, targets = self._model.evaluate(examples, micro_batch_tokens=self._budget)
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
