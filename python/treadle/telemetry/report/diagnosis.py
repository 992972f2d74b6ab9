"""Says whether a run learns, and if it does not, what to change."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from treadle.recipe.schema import Recipe
from treadle.telemetry.report.logs import Record, number

REWARD_MEAN = re.compile(r"rewards/(.+)/mean", re.DOTALL)
_PENALTY = "soft_overlong_punishment"
_WINDOW, _CLEAR = 10, 5  # In steps: what is judged, and the least that shows a total failure.
_NEARLY_ALL = 0.95
_SOLVED = 0.9  # Of the way from the lowest reward that any sample got to the highest.
_LOW_ENTROPY, _ENTROPY_FALL = 0.1, 5
_RISE = 0.02  # Of the best held-out loss.


@dataclass(frozen=True)
class Finding:
    kind: str
    text: str
    remedy: str = ""
    """A symptom has one."""


def _mean(lines: Sequence[Record], key: str) -> float | None:
    values = [value for line in lines if (value := number(line, key)) is not None]
    return fmean(values) if values else None


class Diagnosis:
    """It keeps little of a run, however long that is."""

    def __init__(self) -> None:
        self._first: list[Record] = []
        self._recent: deque[Record] = deque(maxlen=2 * _WINDOW)
        self._rewards: list[float] = []  # The lowest and the highest.
        self._held_out: dict[str, tuple[float, float]] = {}  # The first and the last.
        self._best_loss: tuple[float, int] | None = None  # And its step.
        self._losses_since = 0
        self._has_scored: dict[str, bool] = {}  # Whether each reward function has ever left 0.

    def add(self, line: Record) -> None:
        self._recent.append(line)
        if len(self._first) < _WINDOW:
            self._first.append(line)
        extremes = (number(line, k) for k in ("reward", "treadle/reward_min", "treadle/reward_max"))
        if seen := [*self._rewards, *(value for value in extremes if value is not None)]:
            self._rewards = [min(seen), max(seen)]
        for key in line:
            if found := REWARD_MEAN.fullmatch(key):
                self._has_scored[found[1]] = self._has_scored.get(found[1]) or bool(line[key])
        for prefix, step in (("initial_eval_", line["step"] - 1), ("eval_", line["step"])):
            for name in ("loss", "reward"):
                if (value := number(line, prefix + name)) is not None:
                    self._held_out[name] = (self._held_out.get(name, [value])[0], value)
            if (loss := number(line, f"{prefix}loss")) is not None:
                self._best_loss = min(self._best_loss or (loss, step), (loss, step))
                self._losses_since = 0 if self._best_loss[1] == step else self._losses_since + 1

    def findings(self, recipe: Recipe, *, has_ended: bool) -> list[Finding]:
        """The symptoms, or else a remark on its progress. A run that has ended gets no patience."""
        found = [*self._rising_loss(recipe, has_ended)]
        if self._rewards:
            found += [*self._signal(has_ended), *self._cut_off(has_ended)]
        return found or [self._progress()]

    @property
    def _window(self) -> list[Record]:
        return list(self._recent)[-_WINDOW:]

    def _level(self, lines: Sequence[Record]) -> float:
        low, high = self._rewards
        reward = _mean(lines, "reward")
        return (reward - low) / (high - low) if reward is not None and high > low else 0

    def _signal(self, has_ended: bool) -> Iterator[Finding]:
        window, last = self._window, self._window[-_CLEAR:]
        if len(last) < _CLEAR and not has_ended:
            return
        reward, flat = _mean(last, "reward") or 0, _mean(last, "frac_reward_zero_std") or 0
        if max(self._level(window), self._level(last)) >= _SOLVED:
            idle = [name for name, has in self._has_scored.items() if not has and name != _PENALTY]
            if flat >= 0.5 and idle:
                yield Finding(
                    "no_signal",
                    f"There is no signal from {', '.join(idle)}: every completion has got 0 there, "
                    "and the other rewards have been learned.",
                    "Unless that is a penalty, check it against samples.jsonl, give partial "
                    "credit, or start with SFT.",
                )
            elif flat >= 0.5:
                text = (
                    f"The task is solved: the reward is {reward:.3g}, and no sample got more than"
                )
                yield Finding("solved", f"{text} {self._rewards[1]:.3g}.")
            return
        entropy, first = _mean(last, "entropy"), _mean(self._first[:1], "entropy")
        earlier = list(self._recent)[: -len(last)][-_WINDOW:]
        is_flat = (_mean(window, "frac_reward_zero_std") or 0) >= _NEARLY_ALL and (
            has_ended or len(window) == _WINDOW
        )
        is_stuck = len(earlier) >= _CLEAR and self._level(last) <= self._level(earlier) + 0.01
        if entropy is not None and entropy < min(_LOW_ENTROPY, (first or 0) / _ENTROPY_FALL):
            # Luck can leave a few groups without signal while the last of a task is learned.
            if is_flat or (is_stuck and (flat >= _NEARLY_ALL or self._level(window) < 0.75)):
                yield Finding(
                    "collapse",
                    f"Entropy has collapsed, from {first:.3g} to {entropy:.3g}, and the reward "
                    f"stays at {reward:.3g}: the model no longer tries other answers.",
                    "Start again with a lower optimizer.lr, and perhaps a higher grpo.temperature, "
                    "grpo.epsilon_high=0.28 or grpo.beta=0.01.",
                )
        elif self._rewards[0] == self._rewards[1] and flat == 1:
            yield Finding(
                "no_signal",
                f"There is no signal: every completion has got the reward {reward:g}.",
                "Read samples.jsonl, and check grpo.reward against it. If the reward is right, "
                "give partial credit, start with SFT, or choose prompts that the model gets right "
                "only some of the time.",
            )
        elif is_flat:
            yield Finding(
                "no_signal",
                "There is no signal: in nearly every group, all completions get the same reward.",
                "Make the reward depend more finely on the answer, or raise grpo.num_generations "
                "or grpo.temperature.",
            )

    def _cut_off(self, has_ended: bool) -> Iterator[Finding]:
        """A share that is falling is being learned away."""
        key, lines = "completions/clipped_ratio", list(self._recent)
        last = _mean(lines[-_CLEAR:], key) or 0
        is_total = len(lines) >= _WINDOW and (_mean(self._window, key) or 0) >= _NEARLY_ALL
        is_steady = len(lines) == 2 * _WINDOW and last > (_mean(lines[:_WINDOW], key) or 0) - 0.1
        if last > 0.5 and (is_total or is_steady or has_ended):
            yield Finding(
                "cut_off",
                f"Most answers are cut off: {last:.0%} reach the length limit.",
                "Raise grpo.max_completion_length, or add soft_overlong_punishment to grpo.reward.",
            )

    def _rising_loss(self, recipe: Recipe, has_ended: bool) -> Iterator[Finding]:
        if not self._best_loss or self._losses_since < (1 if has_ended else 2):
            return
        (best, step), last = self._best_loss, self._held_out["loss"][1]
        if last - best <= _RISE * abs(best) + 1e-3:
            return
        remedy = "Train for fewer steps or on more data, or lower optimizer.lr"
        if step and not recipe.train.keep_best:
            remedy += "; train.keep_best=true keeps the best model"
        where = f"at step {step}" if step else "before training"
        text = f"Held-out loss is rising, from {best:.4g} {where} to {last:.4g}."
        yield Finding("rising_loss", text, f"{remedy}.")

    def _progress(self) -> Finding:
        name = "reward" if self._rewards else "loss"
        count = max(1, min(_WINDOW, self._recent[-1]["step"] // 4))
        first, last = _mean(self._first[:count], name), _mean(list(self._recent)[-count:], name)
        parts = [] if first is None or last is None else [_change(f"Training {name}", first, last)]
        if name in self._held_out:
            parts.append(_change(f"Held-out {name}", *self._held_out[name]))
        return Finding("progress", " ".join(parts))


def _change(name: str, first: float, last: float) -> str:
    if first == last:
        return f"{name} is {last:.3g}."
    return f"{name} {'rose' if last > first else 'fell'} from {first:.3g} to {last:.3g}."
