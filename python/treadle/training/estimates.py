"""Means over held-out data, with their standard errors."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from treadle.telemetry.names import ROW
from treadle.telemetry.report.logs import Record


@dataclass
class Part:
    """What some held-out rows add to an evaluation."""

    sums: dict[str, tuple[float, float]]
    """For each figure, a sum and its count."""
    samples: list[Record] = field(default_factory=list)

    @classmethod
    def of(cls, means: Mapping[str, float], count: float) -> "Part":
        return cls({name: (value * count, count) for name, value in means.items()})

    def with_row(self, columns: Record) -> "Part":
        """With the sample of a row that is only scored."""
        means = {name: own / count if count else None for name, (own, count) in self.sums.items()}
        return Part(self.sums, [means | {ROW: columns}])


class Estimate(NamedTuple):
    value: float | None
    error: float | None
    """The standard error, if each part is one independent row."""


class Estimates:
    def __init__(self) -> None:
        self._sums: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def add(self, part: Part) -> None:
        for name, own in part.sums.items():
            self._sums[name].append(own)

    def result(self) -> dict[str, Estimate]:
        return {name: _estimate([s for s in sums if s[1]]) for name, sums in self._sums.items()}


def _estimate(sums: Sequence[tuple[float, float]]) -> Estimate:
    """A row's tokens or samples vary together, so the error is that of a ratio over rows."""
    if not sums:
        return Estimate(None, None)
    total, rows = sum(count for _, count in sums), len(sums)
    value = sum(own for own, _ in sums) / total
    spread = math.hypot(*(own - value * count for own, count in sums))
    return Estimate(value, spread * math.sqrt(rows / (rows - 1)) / total if rows > 1 else None)


def sum_of(values: Sequence[float | None]) -> tuple[float, float]:
    """Of those that exist, with their count."""
    present = [value for value in values if value is not None]
    return math.fsum(present), len(present)


def pass_at(k: int, scores: Sequence[float | None]) -> tuple[float, float]:
    """The chance that one of k samples scores 1 or more, estimated without bias."""
    present = [score for score in scores if score is not None]
    if len(present) < k:
        return 0, 0
    failed = sum(score < 1 for score in present)
    return 1 - math.comb(failed, k) / math.comb(len(present), k), 1
