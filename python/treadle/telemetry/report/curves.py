"""A metric over a run of any length, in a bounded number of points."""

from typing import NamedTuple

from treadle.telemetry.report.logs import Record, number

_MOST_POINTS, _MOST_HELD_OUT = 300, 60


class Mean(NamedTuple):
    """Of the values of neighbouring steps."""

    first: int
    last: int
    size: int
    value: float

    @property
    def step(self) -> float:
        return (self.first + self.last) / 2

    def joined(self, later: "Mean") -> "Mean":
        size = self.size + later.size
        value = self.value + (later.value - self.value) * (later.size / size)
        return Mean(self.first, later.last, size, value)


class Series:
    """When its points become too many, each two become one."""

    def __init__(self, most: int) -> None:
        self.means: list[Mean] = []
        self._most, self._width = most, 1

    def add(self, step: int, value: float) -> None:
        means, new = self.means, Mean(step, step, 1, value)
        if means and means[-1].size < self._width:
            means[-1] = means[-1].joined(new)
            return
        if len(means) == self._most:
            means[:] = map(Mean.joined, means[::2], means[1::2])
            self._width *= 2
        means.append(new)


class Curve:
    def __init__(self, key: str) -> None:
        self._keys = key, f"eval_{key}", f"initial_eval_{key}"
        self.trained, self.held_out = Series(_MOST_POINTS), Series(_MOST_HELD_OUT)
        self.initial = Series(2)
        self.last: float | None = None

    def add(self, line: Record) -> None:
        trained, held_out, initial = self._keys
        if (value := number(line, trained)) is not None:
            self.trained.add(line["step"], value)
            self.last = value
        if held_out in line and (value := number(line, held_out)) is not None:
            self.held_out.add(line["step"], value)
        if initial in line and (value := number(line, initial)) is not None:
            self.initial.add(line["step"] - 1, value)
