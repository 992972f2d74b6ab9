"""The model that trains, with its methods on the run's timeline."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

from treadle.base.stopping import Stop
from treadle.engine import Loss, LossStats, StepStats
from treadle.model.distributed import DistributedModel, Trainer
from treadle.model.weights import Weights
from treadle.recipe.roles import ACTOR
from treadle.telemetry.rank_timer import RankTimer
from treadle.telemetry.timeline import Timeline


class Actor:
    def __init__(
        self,
        model: DistributedModel,
        trainer: Trainer | None,
        timeline: Timeline,
        stored: Callable[[], AbstractContextManager[Weights]],
        stop: Stop,
    ) -> None:
        """`stored` gives a model like this one that can be loaded in its block, and then synced."""
        self.model, self._trainer, self.timeline, self.stored = model, trainer, timeline, stored
        self.timer, self.stop = RankTimer(model.rank_group), stop
        self.steady = threading.Lock()
        """The weights do not change while another thread holds this."""

    @property
    def trainer(self) -> Trainer:
        """An actor that is only evaluated has none."""
        assert self._trainer
        return self._trainer

    def forward_backward(self, rows: Sequence[Any], loss: Loss, **flags: bool) -> None:
        with self.timer.span("forward_backward", ACTOR):
            self.trainer.call("forward_backward", rows, loss, **flags)

    def evaluate(self, rows: Sequence[Any], loss: Loss, micro_batch_tokens: int) -> LossStats:
        """Gives up if a stop has been requested."""
        self.stop.give_up_if_requested(0)
        return self.model.evaluate(rows, loss, micro_batch_tokens=micro_batch_tokens)

    def optim_step(self, lr: float) -> StepStats:
        with self.steady, self.timer.span("optim_step", ACTOR):
            return cast("StepStats", self.trainer.call("optim_step", lr))

    def trace_step(self, updates: Sequence[StepStats], step: int) -> None:
        """Adds what each rank did in the step that has just ended."""
        self.timeline.add_rank_spans(self.timer.take(), step)
        for update in updates:
            self.timeline.add_pipeline(update, step)
