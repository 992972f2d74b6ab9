"""What a task is given, and what the loop asks of it. recipe/tasks.py says what each needs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Protocol

from treadle.data.sets import Dataset
from treadle.engine import Example, StepStats
from treadle.model.source import Source
from treadle.recipe.schema import Recipe
from treadle.rewards.runners import TrainerState
from treadle.roles.actor import Actor
from treadle.training.schedule import Batch
from treadle.training.stream import RolloutStream


@dataclass
class Resources:
    recipe: Recipe
    source: Source
    data: Dataset[Any]
    held_out: Dataset[Any] | None
    actor: Actor
    stream: RolloutStream | None
    """The sampler, with any rewards and reference, if the task needs one."""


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
    metric: str
    """The one that progress shows. An evaluation's is this name after eval_."""

    def __init__(self, given: Resources) -> None: ...
    def step(self, batches: Iterator[Batch], lr: float) -> StepResult:
        """Trains on the first of the run's remaining `batches`, and may begin on the next."""

    def evaluate(self, state: TrainerState) -> float | None:
        """On data.eval_path. It gives up at a stop, within about the time of a step."""


def mean(values: Sequence[float | None]) -> float | None:
    """Of the values that exist."""
    present = [value for value in values if value is not None]
    return fmean(present) if present else None
