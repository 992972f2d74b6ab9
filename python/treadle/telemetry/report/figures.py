"""Where the lines, bars and labels of the figures go. Positions are percentages of a figure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from treadle.telemetry.report.curves import Curve, Mean
from treadle.telemetry.report.logs import Event

# The spans that a timeline shows, each with the kind of work that gives it its colour.
_KINDS = {
    "sample": "sampling",
    "reward": "rewards",
    "score": "reference",
    "forward_backward": "training",
    "optim_step": "update",
    "weight_sync": "weight sync",
    "restart": "restart",
    "forward": "forward",
    "backward": "backward",
    "weights": "backward",
    "wait": "waiting",
}
_ROLES = ["rollout", "reward", "reference", "actor", "controller"]

Ticks = list[tuple[float, str]]


@dataclass(frozen=True)
class Line:
    run: int
    """Its place among the runs shown."""
    last: float
    points: list[tuple[float, float]]
    held_out: list[tuple[float, float, str]]


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    x_ticks: Ticks
    y_ticks: Ticks


@dataclass(frozen=True)
class Bar:
    left: float
    width: float
    kind: str
    label: str
    own: bool
    """Whether it works for the step shown, and not for a neighbour."""


@dataclass(frozen=True)
class Lanes:
    bars: dict[str, list[Bar]]
    ticks: Ticks
    kinds: list[str]


def chart(title: str, curves: Sequence[Curve | None]) -> Chart | None:
    """With a line for each run that has such a curve."""
    drawn = [
        (run, curve.last, curve.trained.means, curve.initial.means + curve.held_out.means)
        for run, curve in enumerate(curves)
        if curve and curve.last is not None
    ]
    if not (means := [mean for _, _, trained, held_out in drawn for mean in trained + held_out]):
        return None
    xs, ys = [mean.step for mean in means], [mean.value for mean in means]
    x, y = _Axis(min(xs), max(xs), least_tick=1), _Axis(min(ys), max(ys))

    def point(mean: Mean) -> tuple[float, float]:
        return x.place(mean.step), 100 - y.place(mean.value)

    lines = [
        Line(run, last, list(map(point, trained)), [(*point(m), _label(m)) for m in held_out])
        for run, last, trained, held_out in drawn
    ]
    return Chart(title, lines, x.ticks(), [(100 - place, label) for place, label in y.ticks()])


def _label(mean: Mean) -> str:
    steps = f"step {mean.first}" if mean.size == 1 else f"steps {mean.first} to {mean.last}"
    return f"held out, {steps}: {mean.value:.4g}"


def lanes(events: list[Event], step: int) -> Lanes | None:
    """Everything that ran from the step's first work to its end."""
    own = [e for e in events if e.step == step and (e.name in _KINDS or e.name == "global_step")]
    if not own:
        return None
    begin, end = min(event.begin for event in own), max(event.end for event in own)
    axis = _Axis(0, end - begin)
    shown = [e for e in events if e.name in _KINDS and e.end > begin and e.begin < end]
    bars: dict[str, list[Bar]] = {}
    several = {event.role for event in shown if event.rank}
    for event in sorted(shown, key=_drawing_order):
        left, right = axis.place(max(event.begin - begin, 0)), axis.place(event.end - begin)
        label = f"{event.name}, step {event.step}: {event.end - event.begin:.3g} s"
        lane = f"{event.role}, rank {event.rank}" if event.role in several else event.role
        bar = Bar(left, min(right, 100) - left, _KINDS[event.name], label, event.step == step)
        bars.setdefault(lane, []).append(bar)
    used = {_KINDS[event.name] for event in shown}
    return Lanes(bars, axis.ticks(), [k for k in dict.fromkeys(_KINDS.values()) if k in used])


def _drawing_order(event: Event) -> tuple[int, int, str, int, float]:
    role = event.role.partition(" ")[0]
    place = _ROLES.index(role) if role in _ROLES else len(_ROLES)
    return place, len(event.role), event.role, event.rank, event.begin - event.end


class _Axis:
    def __init__(self, low: float, high: float, least_tick: float = 0) -> None:
        if high - low <= max(1e-9 * abs(high), 1e-300):
            margin = least_tick or max(abs(high) / 10, 1e-300 if high else 1)
            low, high = low - margin, high + margin
        self._low, self._high = low, high
        unit = 10.0 ** math.floor(math.log10((high - low) / 5))
        steps = (unit * factor for factor in (1, 2, 5, 10))
        self._tick = max(least_tick, next(step for step in steps if 5.5 * step >= high - low))

    def place(self, value: float) -> float:
        return round(100 * (value - self._low) / (self._high - self._low), 3)

    def ticks(self) -> Ticks:
        first, last = math.ceil(self._low / self._tick), math.floor(self._high / self._tick)
        values = (count * self._tick for count in range(first, last + 1))
        return [(self.place(value), f"{value:,.7g}") for value in values]
