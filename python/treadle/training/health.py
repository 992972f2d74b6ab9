"""Whether a run has weights that are worth saving."""

import math
from typing import Any

from treadle.base.errors import InputError
from treadle.data.columns import IGNORE
from treadle.engine import Example
from treadle.model.distributed import DistributedModel
from treadle.training.task import StepResult

_MOST_NOT_FINITE, _MOST_IDLE = 10, 20
# In nats for each token. fp32 cannot tell a probability of exp(-100) from 0.
_RUINED_LOSS = 100
_RUINED_GROWTH = 2


class DivergedError(InputError):
    def __init__(self, symptom: str) -> None:
        super().__init__(f"training has diverged: {symptom}; lower optimizer.lr")


class IdleError(InputError):
    pass


class Health:
    def __init__(self, *, has_learned: bool) -> None:
        self.has_learned = has_learned
        """Whether any step has had something to learn from. The loop keeps it up to date."""
        self._not_finite = self._idle = 0
        self._probe: Example | None = None
        self._first_loss: float | None = None
        self._last_loss = 0.0

    @property
    def is_suspect(self) -> bool:
        return self._not_finite > 0

    def observe(
        self, result: StepResult, metrics: dict[str, Any], step: int, *, is_last: bool
    ) -> None:
        """Raises DivergedError, or IdleError if steps go by with nothing to learn from."""
        is_finite = metrics.get("skipped") != "non_finite"
        self._not_finite = 0 if is_finite else self._not_finite + 1
        if self._not_finite >= (min(2, step) if is_last else _MOST_NOT_FINITE):
            count = f"{self._not_finite} step{'s' * (self._not_finite > 1)} in a row"
            raise DivergedError(
                f"the loss or gradient was not finite in {count}, up to step {step}"
            )
        if is_finite and not result.idle:
            self._last_loss = metrics["loss"]
            self._first_loss = self._first_loss or self._last_loss
        self._idle = self._idle + 1 if result.idle else 0
        self._probe = result.probe or self._probe
        if self._idle >= _MOST_IDLE or (is_last and not self.has_learned):
            raise IdleError(
                f"nothing could be learned in the last {self._idle} steps: {result.idle}"
            )

    def require_sound(self, model: DistributedModel, step: int) -> None:
        """No step has yet seen the newest weights, so they are tried on a row that they learned."""
        if not (example := self._probe):
            return
        (logprobs,) = model.score([example.ids])
        pairs = zip(logprobs, example.labels[1:], strict=True)
        loss = -sum(own := [logprob for logprob, label in pairs if label != IGNORE]) / len(own)
        usual = max(math.log(model.info.vocab_size), self._first_loss or 0)
        if not loss < _RUINED_LOSS or min(loss, self._last_loss) > _RUINED_GROWTH * usual:
            raise DivergedError(f"after step {step} the model's loss is {loss:.3g}")
