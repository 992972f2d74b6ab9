"""A training run's settings as a whole, and the checks that span their sections."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import model_validator

from treadle.recipe.sections import Name, SamplingSettings, Settings
from treadle.recipe.tasks import TASKS, Needs

MAX_STEP_ROWS, MAX_STEP_TOKENS = 2**20, 2**28
_HELD_OUT = "data.eval_path or data.eval_split"
if TYPE_CHECKING:
    TaskName = str
else:
    TaskName = Literal[*TASKS]


@dataclass(frozen=True)
class Origin:
    """Where a recipe's settings came from. It plays no part in comparing recipes."""

    file: Path | None = field(default=None, compare=False)
    written: dict[str, Any] = field(default_factory=dict, compare=False)
    """By dotted key, those that the file sets."""
    overridden: frozenset[str] = field(default=frozenset(), compare=False)
    loaded: dict[str, Any] = field(default_factory=dict, compare=False)
    """All of them as they were loaded, from which a program's edits show."""


class Recipe(Settings):
    """A training run."""

    task: TaskName
    output: Name
    _origin: Origin = Origin()

    @property
    def needs(self) -> Needs:
        return TASKS[self.task].needs(self)

    @property
    def sampling(self) -> SamplingSettings:
        return self.needs.sampler or self.grpo

    def is_given(self, key: str) -> bool:
        """Whether the user has set it, if only to its default."""
        return key in {*self._origin.written, *self._origin.overridden, *self.changed()}

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        model, train, optimizer = self.model, self.train, self.optimizer
        if model.path is None:
            if not model.config:
                raise ValueError("set model.path, or describe a new model in model.config")
            if model.init == "pretrained" and "init" in model.model_fields_set:
                raise ValueError("model.init=pretrained needs model.path")
            model.init = "random"
        if train.steps and train.epochs:
            raise ValueError("set train.steps or train.epochs, not both")
        if not train.epochs:
            train.steps = train.steps or 100
        if self.data.eval_path and self.data.eval_split:
            raise ValueError("set data.eval_path or data.eval_split, not both")
        for name in ("eval_on_start", "keep_best", "early_stopping_patience"):
            if getattr(train, name) and not self.data.holds_out:
                raise ValueError(f"train.{name} needs {_HELD_OUT}")
        if (train.keep_best or train.early_stopping_patience) and not train.eval_every:
            raise ValueError("train.keep_best and early stopping need train.eval_every above 0")
        if optimizer.min_lr and optimizer.schedule == "constant":
            raise ValueError("optimizer.min_lr needs optimizer.schedule linear or cosine")
        if optimizer.min_lr > optimizer.lr:
            raise ValueError(f"optimizer.min_lr={optimizer.min_lr} is above optimizer.lr")
        self._check_step_size()
        particular = tuple(key for task in TASKS.values() for key in task.keys)
        for key in self.changed():
            if key.startswith(particular) and not key.startswith(TASKS[self.task].keys):
                raise ValueError(f"{key} does not apply to task {self.task}; remove it")
        TASKS[self.task].check(self)
        return self

    def _check_step_size(self) -> None:
        """A step's rows are all held at once."""
        size, sampler = self.train.batch_size, self.needs.sampler
        if size > MAX_STEP_ROWS:
            raise ValueError(f"train.batch_size={size} is past the limit of {MAX_STEP_ROWS:,}")
        if sampler and size * sampler.num_generations > MAX_STEP_ROWS:
            raise ValueError(
                f"train.batch_size={size} times {sampler.section}.num_generations="
                f"{sampler.num_generations} is past the limit of {MAX_STEP_ROWS:,} "
                "completions in a step"
            )
        if size * (self.data.pack_length or 0) > MAX_STEP_TOKENS:
            raise ValueError(
                f"train.batch_size={size} times data.pack_length={self.data.pack_length} "
                f"is past the limit of {MAX_STEP_TOKENS:,} tokens in a step"
            )

    def idle(self) -> list[str]:
        """Remarks on settings that wait for another. Shared recipes have such, so they may stay."""
        changed, needs = self.changed(), []
        if not self.data.holds_out:
            if self.train.eval_every:
                needs.append(("train.eval_every", _HELD_OUT))
            needs.append((f"{self.sampling.section}.num_generations_eval", _HELD_OUT))
        if not self.optimizer.weight_decay:
            needs.append(("optimizer.decay_vectors", "optimizer.weight_decay"))
        if not {*self.train.report_to} - {"tensorboard"}:
            needs.append(("train.run_name", "wandb or mlflow in train.report_to"))
        if self.parallel.dp * self.parallel.cp == 1:
            needs.append(("parallel.fsdp", "parallel.dp or parallel.cp above 1"))
        return [f"{key} has no effect without {other}" for key, other in needs if key in changed]
