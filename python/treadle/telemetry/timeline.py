"""Collects the spans of a run, from any thread, and writes them to trace.json step by step."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from treadle._trace import Span, TraceFile, step_metrics
from treadle.recipe.roles import ACTOR

if TYPE_CHECKING:
    from treadle.engine import StepStats
    from treadle.telemetry.rank_timer import RankSpan

CONTROLLER, REWARD = "controller", "reward"
"""The trace has tracks for these, beside those of the roles."""


class Timeline:
    """Times are those of this process's time.monotonic()."""

    def __init__(self, path: Path, last_step: int) -> None:
        self._file = TraceFile(path, last_step, time.monotonic())
        self._lock = threading.Lock()
        self._waiting: dict[int, list[Span]] = defaultdict(list)

    def add(
        self, name: str, begin: float, end: float, step: int, role: str, rank: int, **details: int
    ) -> None:
        with self._lock:
            self._waiting[step].append(Span(name, begin, end, step, role, rank, details))

    @contextmanager
    def span(self, name: str, step: int, role: str = CONTROLLER, **details: int) -> Iterator[None]:
        begin = time.monotonic()
        yield
        self.add(name, begin, time.monotonic(), step, role, 0, **details)

    def add_rank_spans(self, rank_spans: Iterable["RankSpan"], step: int) -> None:
        for span in rank_spans:
            self.add(span.name, span.begin, span.end, step, span.role, span.rank)

    def add_pipeline(self, update: "StepStats", step: int) -> None:
        for name, rank, stage, micro_batch, begin, end in update.spans:
            self.add(name, begin, end, step, ACTOR, rank, stage=stage, micro_batch=micro_batch)

    def metrics(self, step: int, placement: str) -> dict[str, float]:
        """Of a step that has ended and is not yet written."""
        with self._lock:
            return step_metrics(self._waiting[step], placement)

    def write(self, last_step: int) -> None:
        """Spans of later steps, which sampling may have begun, wait for their turn."""
        with self._lock:
            due = [step for step in self._waiting if step <= last_step]
            spans = [span for step in due for span in self._waiting.pop(step)]
        self._file.append(spans)
