"""DPO: make each chosen answer likelier than its rejected one, as against the first weights."""

import itertools
from collections.abc import Iterator

from treadle.base.errors import InputError
from treadle.engine import DpoLoss
from treadle.rewards.runners import TrainerState
from treadle.training.schedule import Batch
from treadle.training.task import Resources, StepResult, shortest, weighted_means


class Dpo:
    metric = "loss"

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

    def evaluate(self, state: TrainerState) -> dict[str, float | None]:
        assert self._held_out
        remaining, parts = map(self._reference.scored, self._held_out), []
        while pairs := list(itertools.islice(remaining, self._train.batch_size)):
            stats = self._actor.evaluate(pairs, self._loss, self._train.micro_batch_tokens)
            parts.append((len(pairs), {"loss": stats.loss} | stats.metrics))
        return weighted_means(parts)
