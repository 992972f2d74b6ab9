"""Times a group's methods on every one of its ranks."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from treadle._trace import PeerClock
from treadle.distributed.group import RankGroup
from treadle.distributed.rpc import method


@dataclass
class RankSpan:
    name: str
    role: str
    rank: int
    begin: float
    end: float


class RankTimer:
    def __init__(self, rank_group: RankGroup) -> None:
        self._rank_group, self._marks = rank_group, rank_group.create(_no_marks)
        self._clocks = [PeerClock() for _ in range(rank_group.size)]
        self._labels: list[tuple[str, str]] = []

    @contextmanager
    def span(self, name: str, role: str) -> Iterator[None]:
        """A rank runs methods in order, so its two marks enclose its part of the block."""
        self._rank_group.call(_mark, self._marks)
        yield
        self._rank_group.call(_mark, self._marks)
        self._labels.append((name, role))

    def take(self) -> list[RankSpan]:
        """The spans since the last call, on the leader's clock. It waits for every rank."""
        marks = self._rank_group.gather(_take_marks, self._marks)
        offsets = self._offsets() if self._rank_group.context.local.address else [0.0] * len(marks)
        labels, self._labels = self._labels, []
        return [
            RankSpan(name, role, rank, begin - offsets[rank], end - offsets[rank])
            for rank, own in enumerate(marks)
            for (name, role), begin, end in zip(labels, own[::2], own[1::2], strict=True)
        ]

    def _offsets(self) -> list[float]:
        sent, answers, received = time.monotonic(), self._rank_group.gather(_now), time.monotonic()
        for clock, answer in zip(self._clocks, answers, strict=True):
            clock.observe(sent, answer, received)
        return [0.0, *(clock.offset for clock in self._clocks[1:])]


@method
def _no_marks() -> list[float]:
    return []


@method
def _mark(marks: list[float]) -> None:
    marks.append(time.monotonic())


@method
def _take_marks(marks: list[float]) -> list[float]:
    taken, marks[:] = marks[:], []
    return taken


@method
def _now() -> float:
    return time.monotonic()
