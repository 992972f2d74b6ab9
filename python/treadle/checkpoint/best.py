"""A run's best evaluation so far."""

from pathlib import Path

from pydantic import BaseModel

from treadle.base.errors import InputError
from treadle.base.run_files import kept_checkpoints


class Best(BaseModel):
    step: int
    value: float
    measure: str
    """A digest of what was measured. Values of another cannot be compared with this one."""
    is_kept: bool
    """Whether its checkpoint is spared, and makes the run's model."""
    evaluations_since: int = 0

    def checkpoint(self, run: Path) -> Path:
        if self.step not in (kept := kept_checkpoints(run)):
            raise InputError(
                f"the checkpoint of the best evaluation, step {self.step}, has gone from {run}; "
                "restore it, or set train.keep_best=false for the last step's model"
            )
        return kept[self.step]


def updated(best: Best | None, new: Best, *, higher_is_better: bool) -> Best:
    """After the evaluation `new`. Of equal ones the first counts."""
    if not best or best.measure != new.measure or (new.is_kept and not best.is_kept):
        return new
    if new.value > best.value if higher_is_better else new.value < best.value:
        return new
    changes = {"evaluations_since": best.evaluations_since + 1, "is_kept": new.is_kept}
    return best.model_copy(update=changes)
