"""Reads a run's logs while the run may be writing them."""

import bisect
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Record = dict[str, Any]
_LOGGED_STEP = re.compile(rb'\{"step": (\d{1,18}),').match
_TRACED_STEP = re.compile(rb'"step":(\d{1,18})\}').search


@dataclass(frozen=True)
class Event:
    name: str
    role: str
    rank: int
    begin: float
    end: float
    step: int


def number(record: Record, key: str) -> float | None:
    value = record.get(key)
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


class MetricsTail:
    """Gives each line of metrics.jsonl once, as the file grows."""

    def __init__(self, run: Path) -> None:
        self._path, self._offset = run / "metrics.jsonl", 0

    def read(self) -> Iterator[Record]:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._offset += len(line)
                if _LOGGED_STEP(line):
                    with suppress(ValueError):
                        yield json.loads(line)


def read_samples(log: Path, step: int) -> list[Record]:
    samples = []
    for _, line in _lines_of(range(step, step + 1), log, _LOGGED_STEP):
        with suppress(ValueError):  # A line that is half written.
            samples.append(json.loads(line))
    return samples


def read_events(run: Path, steps: range) -> list[Event]:
    """trace.json has a line for each event."""
    events = []
    for step, line in _lines_of(steps, run / "trace.json", _TRACED_STEP):
        with suppress(ValueError, KeyError, TypeError):
            event = json.loads(line.removeprefix(b","))
            begin, end = event["ts"] / 1e6, (event["ts"] + event["dur"]) / 1e6
            events.append(Event(event["name"], event["cat"], event["tid"], begin, end, step))
    return events


def _lines_of(
    steps: range, path: Path, find_step: Callable[[bytes], re.Match[bytes] | None]
) -> Iterator[tuple[int, bytes]]:
    """A log is in the order of its steps, so they are found by bisection."""

    def after(offset: int) -> Iterator[tuple[int, bytes]]:
        file.seek(max(offset - 1, 0))
        if offset:
            file.readline()
        return ((int(found[1]), line) for line in file if (found := find_step(line)))

    def reached(offset: int) -> bool:
        return next(after(offset), (steps.start,))[0] >= steps.start

    with suppress(FileNotFoundError), path.open("rb", buffering=4096) as file:
        for step, line in after(bisect.bisect(range(path.stat().st_size), False, key=reached)):
            if step >= steps.stop:
                return
            yield step, line
