"""What a task is given, and what the loop asks of it. recipe/tasks.py says what each needs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Protocol

from treadle.data.columns import IGNORE
from treadle.data.dataset import Dataset
from treadle.engine import Example, StepStats
from treadle.model.source import Source
from treadle.recipe.schema import Recipe
from treadle.rewards.runners import TrainerState
from treadle.roles.actor import Actor
from treadle.training.estimates import Part
from treadle.training.reference_scores import ReferenceScores
from treadle.training.schedule import Batch, Schedule
from treadle.training.stream import RolloutStream


@dataclass
class Resources:
    recipe: Recipe
    source: Source
    data: Dataset[Any]
    held_out: Dataset[Any] | None
    schedule: Schedule
    actor: Actor
    stream: RolloutStream | None
    """The sampler, with any rewards and reference, if the task needs one."""
    teacher: Source | None
    reference_scores: ReferenceScores | None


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
    end: int | None = None
    """The position in the data that follows it, if it has taken more than its batch."""


class Task(Protocol):
    metric: str
    """The one that progress shows. An evaluation's is this name after eval_."""
    higher_is_better: bool

    def __init__(self, given: Resources) -> None: ...
    def step(self, batches: Iterator[Batch], lr: float) -> StepResult:
        """Trains on the first of the run's remaining `batches`, and may begin on the next."""

    def evaluate(self, state: TrainerState, *, by_row: bool) -> Iterator[Part]:
        """Goes through the held-out rows. `metric` is among the figures.

        With `by_row` each row is a part, with a sample, and there may be more figures. A stop ends
        it within about a step.
        """


def mean(values: Sequence[float | None]) -> float | None:
    """Of the values that exist."""
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def shortest(examples: Iterable[Example]) -> Example | None:
    """Of those that have a target."""
    by_length = sorted(examples, key=lambda example: len(example.ids))
    return next((each for each in by_length if {*each.labels[1:]} - {IGNORE}), None)
