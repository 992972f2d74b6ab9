"""DPO: make each chosen answer likelier than its rejected one, as against the first weights."""

import itertools
from collections.abc import Iterator

from treadle.base.errors import InputError
from treadle.engine import DpoLoss
from treadle.rewards.runners import TrainerState
from treadle.training.estimates import Part
from treadle.training.schedule import Batch
from treadle.training.task import Resources, StepResult, shortest


class Dpo:
    metric, higher_is_better = "loss", False

    def __init__(self, given: Resources) -> None:
        assert given.reference_scores
        self._data, self._held_out, self._actor = given.data, given.held_out, given.actor
        self._reference, self._train = given.reference_scores, given.recipe.train
        self._loss = DpoLoss(**given.recipe.dpo.model_dump(exclude_none=True))

    def step(self, batches: Iterator[Batch], lr: float) -> StepResult:
        with self._actor.stop.saving_on(InputError, (batch := next(batches)).step):
            pairs = [pair for row in batch.rows for pair in self._data.at(row)]
            scored = list(map(self._reference.scored, pairs))
        self._actor.forward_backward(scored, self._loss, last=True)
        update = self._actor.optim_step(lr)
        metrics = update.metrics | {"step_target_tokens": update.target_tokens}
        probe = shortest(chosen for chosen, _ in pairs)
        return StepResult([update], update.tokens, metrics, probe, None)

    def evaluate(self, state: TrainerState, *, by_row: bool) -> Iterator[Part]:
        held_out = self._held_out
        assert held_out
        size = 1 if by_row else self._train.batch_size
        remaining = filter(held_out.length, range(len(held_out.rows)))
        while rows := list(itertools.islice(remaining, size)):
            pairs = [self._reference.scored(pair) for row in rows for pair in held_out.at(row)]
            stats = self._actor.evaluate(pairs, self._loss, self._train.micro_batch_tokens)
            part = Part.of({"loss": stats.loss} | stats.metrics, len(pairs))
            yield part.with_row(held_out.rows[rows[0]].columns) if by_row else part
