"""The model that trains, with its verbs on the run's timeline."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from treadle.engine import Example, Group, GrpoLoss, StepStats
from treadle.model.weights import Weights
from treadle.parallel.models import Model, Trainer
from treadle.run.stopwatch import Stopwatch
from treadle.run.timeline import ACTOR, Timeline
from treadle.stopping import Stop


class Actor:
    def __init__(
        self,
        model: Model,
        trainer: Trainer,
        timeline: Timeline,
        stored: Callable[[], AbstractContextManager[Weights]],
        stop: Stop,
    ) -> None:
        """`stored` gives a model like this one that can be loaded in its block, and then synced."""
        self.model, self.trainer, self.timeline, self.stored = model, trainer, timeline, stored
        self.stopwatch, self.stop = Stopwatch(model.team), stop
        self.steady = threading.Lock()
        """The weights do not change while another thread holds this."""

    def forward_backward(self, examples: Sequence[Example]) -> None:
        """Of a whole update."""
        with self.stopwatch.lap("forward_backward", ACTOR):
            self.trainer.forward_backward(examples, last=True)

    def forward_backward_grpo(self, groups: Sequence[Group], loss: GrpoLoss, **flags: bool) -> None:
        with self.stopwatch.lap("forward_backward", ACTOR):
            self.trainer.forward_backward_grpo(groups, loss, **flags)

    def optim_step(self, lr: float) -> StepStats:
        with self.steady, self.stopwatch.lap("optim_step", ACTOR):
            return self.trainer.optim_step(lr)
