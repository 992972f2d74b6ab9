"""Keeps a tracker's record level with metrics.jsonl, from a thread that the run never waits for."""

import queue
import sys
import threading
from collections.abc import Iterable, Mapping
from typing import Any

from treadle.base.progress import note
from treadle.telemetry.report.logs import Record, number
from treadle.telemetry.trackers import TRACKERS

_CLOSING_SECONDS = 60.0


class TrackerFeed:
    def __init__(
        self,
        kind: str,
        known: Mapping[str, Any],
        name: str,
        settings: Mapping[str, Any],
        logged: Iterable[Record],
        undone: Mapping[int, Record],
        step: int,
    ) -> None:
        """The run goes on after `step`, and `known` is what an earlier start's `state` was.

        `logged` are the lines up to that step. `undone` are later ones, which will be logged anew.
        """
        self.state = {"id": known.get("id"), "step": known.get("step", 0)}
        """The record's id, and the step up to which it is whole."""
        self._kind, self._step = kind, step
        self._has = dict(undone) if self.state["step"] >= step else {}
        self._lines: queue.SimpleQueue[Record | bool] = queue.SimpleQueue()
        self._opened = threading.Event()
        self._thread = threading.Thread(
            target=self._feed, args=(name, settings, logged), daemon=True
        )
        self._thread.start()
        if TRACKERS[kind].asks_questions and sys.stdin and sys.stdin.isatty():
            self._opened.wait()

    def add(self, line: Record) -> None:
        if self._thread.is_alive():
            self._lines.put(line)

    def close(self, *, failed: bool) -> None:
        self._lines.put(failed)
        self._thread.join(_CLOSING_SECONDS)
        if self._thread.is_alive():
            self._give_up("it does not answer")

    def _give_up(self, reason: object) -> None:
        note(f"going on without {self._kind}: {reason}. The same command later sends what it lacks")

    def _feed(self, name: str, settings: Mapping[str, Any], logged: Iterable[Record]) -> None:
        try:
            tracker = TRACKERS[self._kind](self.state["id"], name, settings)
            if tracker.id != self.state["id"]:
                self.state, self._has = {"id": tracker.id, "step": 0}, {}
            self._opened.set()
            sent = self.state["step"]
            missing = (line for line in logged if sent < line["step"] <= self._step)
            while isinstance(line := next(missing, None) or self._lines.get(), dict):
                step = line["step"]
                has = self._has.pop(step, {}) | {"step": step}
                new = ((key, number(line, key)) for key in line if has.get(key) != line[key])
                tracker.add(step, {key: value for key, value in new if value is not None})
                self.state = self.state | {"step": step}
            tracker.close(failed=line)
        except Exception as error:  # Whatever a client raises, the run is worth more.
            self._give_up(f"{type(error).__name__}: {error}")
        finally:
            self._opened.set()
