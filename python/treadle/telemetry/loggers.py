"""The loggers of train.report_to. None of them can end a run."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from treadle.base.errors import InputError
from treadle.base.files import writing_file
from treadle.base.progress import note
from treadle.base.run_files import LOGGERS, read_record
from treadle.recipe.schema import Recipe
from treadle.telemetry.report.logs import MetricsTail, Record
from treadle.telemetry.tensorboard_writer import TensorBoardWriter
from treadle.telemetry.tracker_feed import TrackerFeed
from treadle.telemetry.trackers import TRACKERS


class Loggers:
    def __init__(self, recipe: Recipe, step: int, undone: Mapping[int, Record]) -> None:
        """The run goes on after `step`. An earlier start has logged the later lines `undone`."""
        self._run, kinds = Path(recipe.output), recipe.train.report_to
        self._draws = "tensorboard" in kinds
        self._curves: TensorBoardWriter | None = None
        stored = read_record(self._run / LOGGERS)
        self._known = {kind: own for kind, own in stored.items() if isinstance(own, dict)}
        name, settings = (
            recipe.train.run_name or self._run.name,
            {"task": recipe.task} | recipe.by_key(),
        )
        self._feeds = {
            kind: TrackerFeed(
                kind,
                self._known.get(kind, {}),
                name,
                settings,
                MetricsTail(self._run).read(),
                undone,
                step,
            )
            for kind in TRACKERS
            if kind in kinds
        }

    def add(self, step: int, metrics: Record, new: Record) -> None:
        """`new` are those of the step's `metrics` that have not been added before."""
        for feed in self._feeds.values():
            feed.add(new | {"step": step})
        if any(
            feed.state["id"] != self._known.get(k, {}).get("id") for k, feed in self._feeds.items()
        ):
            self.sync()
        if not self._draws:
            return
        try:
            self._curves = self._curves or TensorBoardWriter(self._run / "tensorboard", step - 1)
            self._curves.add(step, metrics)
        except InputError as error:
            self._draws = False
            note(f"going on without tensorboard: {error}")

    def sync(self) -> None:
        if self._feeds:
            self._known |= {kind: feed.state for kind, feed in self._feeds.items()}
            with suppress(InputError), writing_file(self._run / LOGGERS) as file:
                json.dump(self._known, file)

    def close(self, *, failed: bool) -> None:
        for feed in self._feeds.values():
            feed.close(failed=failed)
        self.sync()
