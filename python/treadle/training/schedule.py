"""A run's steps: how many there are, and each one's rows and learning rate."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from treadle import engine
from treadle.base.errors import InputError
from treadle.checkpoint.storage import State
from treadle.data.dataset import Dataset
from treadle.recipe.schema import Recipe
from treadle.rewards.runners import TrainerState


@dataclass
class Batch:
    rows: Sequence[int]
    start: int
    end: int
    """Its position in the data, and the one that follows it."""
    state: TrainerState
    """As it is when the batch's step begins."""

    @property
    def step(self) -> int:
        return self.state.global_step + 1


class Schedule:
    def __init__(self, recipe: Recipe, data: Dataset[Any], state: State) -> None:
        """It follows `state` as the run goes on."""
        self._recipe, self._state = recipe, state
        self._order, self._rows = data.order(recipe), len(data.rows)
        self._epoch = data.rows.mixture.length
        if not self.steps:
            raise InputError(f"train.epochs={recipe.train.epochs} takes only rows that are dropped")
        if self.steps < state.step:
            raise InputError(
                f"train.steps={self.steps}, but the run in {recipe.output} is at step "
                f"{state.step}; raise train.steps, choose another output, or add --overwrite "
                "to start afresh"
            )

    @property
    def steps(self) -> int:
        """With train.epochs over large data, an estimate that is exact by the last step."""
        state = self._state
        return self._recipe.train.steps or state.step + self._order.batches_left(state.position)

    @property
    def is_done(self) -> bool:
        return self._state.step >= self.steps or self.stops_early

    @property
    def stops_early(self) -> bool:
        best, patience = self._state.best, self._recipe.train.early_stopping_patience
        return bool(best and patience and best.evaluations_since >= patience)

    def is_due(self, every: int) -> bool:
        return self.is_done or (every > 0 and self._state.step % every == 0)

    def trainer_state(self, step: int, position: int) -> TrainerState:
        return TrainerState(step, self.steps, position / self._epoch)

    def batches(self) -> Iterator[Batch]:
        """Those that are left."""
        position = self._state.position
        for step in range(self._state.step, self.steps):
            rows, end = self._order.batch(position)
            if rows:
                yield Batch(rows, position, end, self.trainer_state(step, position))
            position = end

    def rows_left(self) -> Iterator[int]:
        """Each of those that the remaining steps take, once."""
        seen, position = bytearray(self._rows), self._state.position
        end = position + 3 * self._epoch  # A whole epoch lies before that.
        for _ in range(self._state.step, self._recipe.train.steps or end):
            rows, position = self._order.batch(position)
            for row in rows:
                if not seen[row]:
                    seen[row] = True
                    yield row
            if position >= end or not rows:
                return

    def more_for(self, batch: Batch) -> Batch | None:
        """The next rows, for the same step. None once train.epochs have ended."""
        rows, end = self._order.batch(batch.end)
        return Batch(rows, batch.end, end, batch.state) if rows else None

    def learning_rate(self, step: int) -> float:
        optimizer = self._recipe.optimizer
        return engine.learning_rate(
            step,
            peak=optimizer.lr,
            total_steps=self.steps,
            warmup_steps=optimizer.warmup_steps,
            schedule=optimizer.schedule,
            min_lr=optimizer.min_lr,
        )
