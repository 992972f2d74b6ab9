"""What the training loop needs of SFT and of GRPO."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Protocol

from treadle.data.sets import Dataset
from treadle.engine import Example, StepStats
from treadle.rewards.runners import TrainerState
from treadle.roles.actor import Actor


@dataclass
class Batch:
    rows: Sequence[int]
    end: int
    """The position in the data that follows it."""
    state: TrainerState
    """As it is when the batch's step begins."""

    @property
    def step(self) -> int:
        return self.state.global_step + 1


@dataclass
class StepResult:
    updates: Sequence[StepStats]
    tokens: int
    metrics: dict[str, Any]
    probe: Example | None
    """A short row of the step's that has a target."""
    idle: str | None
    """Why the step had nothing to learn from, if so."""
    samples: list[dict[str, Any]] = field(default_factory=list)


class Task(Protocol):
    eval_metric: str
    reward_code: str | None
    """A digest of it."""

    @property
    def data(self) -> Dataset[Any]: ...
    def running(self, actor: Actor) -> AbstractContextManager[None]: ...
    def step(self, batches: Iterator[Batch], lr: float) -> StepResult:
        """Trains on the first of the run's remaining `batches`, and may begin on the next."""

    def evaluate(self, state: TrainerState) -> float | None:
        """On data.eval_path. It gives up at a stop, within about the time of a step."""


def mean(values: Sequence[float | None]) -> float | None:
    """Of the values that exist."""
    present = [value for value in values if value is not None]
    return fmean(present) if present else None
