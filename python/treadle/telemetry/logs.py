"""Everything that a run logs: metrics, samples, the trace, TensorBoard's curves and the report."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from treadle.base.errors import InputError, naming
from treadle.base.files import json_line, sync, writing_file
from treadle.base.progress import note
from treadle.base.run_files import LOGS
from treadle.telemetry.report.logs import Record
from treadle.telemetry.report.page import Report
from treadle.telemetry.tensorboard_writer import TensorBoardWriter
from treadle.telemetry.timeline import Timeline

_WHOLE_LINE = re.compile(rb'\{"step": (\d+),.*\}\n')


class RunLogs:
    def __init__(self, run: Path, step: int) -> None:
        """Goes on after `step`."""
        _rewind(run, step)
        self._run, self._report = run, Report(run)
        self.timeline = Timeline(run / "trace.json", step)
        self._curves: TensorBoardWriter | None = None

    def add_step(self, step: int, metrics: Record, samples: Iterable[Record]) -> None:
        self.timeline.write(step)
        _append(self._run / "samples.jsonl", step, samples)
        _append(self._run / "metrics.jsonl", step, [metrics])
        self._send_to_loggers(step, metrics)

    def amend_step(self, step: int, metrics: Record) -> None:
        """The log comes last, and is written anew, so that a crash leaves it as it was."""
        self._send_to_loggers(step, metrics)
        self.timeline.write(step)
        path, line = self._run / "metrics.jsonl", json_line({"step": step} | metrics)
        with path.open(encoding="utf-8", errors="replace") as old, writing_file(path) as new:
            new.writelines(line if each.startswith(f'{{"step": {step},') else each for each in old)
        self.write_report()

    def _send_to_loggers(self, step: int, metrics: Record) -> None:
        self._curves = self._curves or TensorBoardWriter(self._run / "tensorboard", step - 1)
        self._curves.add(step, metrics)

    def sync(self) -> None:
        for path in filter(Path.exists, map(self._run.joinpath, LOGS)):
            sync(path)

    def write_report(self) -> None:
        try:
            self._report.write()
        except (InputError, OSError) as error:
            note(f"going on without report.html: {error}")


def logged_metrics(run: Path, step: int) -> Record | None:
    with suppress(OSError, ValueError), (run / "metrics.jsonl").open("rb") as log:
        for line in log:
            if line.startswith(b'{"step": %d,' % step):
                return {key: value for key, value in json.loads(line).items() if key != "step"}
    return None


def _append(path: Path, step: int, records: Iterable[Record]) -> None:
    if text := "".join(json_line({"step": step} | record | {"step": step}) for record in records):
        with naming(f"cannot write {path}"), path.open("a", encoding="utf-8") as log:
            log.write(text)


def _rewind(folder: Path, step: int) -> None:
    """Drops what was logged after `step`, since those steps will run again, and any torn line."""
    for path in filter(Path.exists, map(folder.joinpath, LOGS)):
        with path.open("r+b") as log:
            kept = 0
            for line in log:
                whole = _WHOLE_LINE.match(line)
                # After a power cut, what had not reached the disk reads as zeros.
                if (whole and int(whole[1]) > step) or not line.endswith(b"\n") or 0 in line:
                    break
                kept += len(line)
            log.truncate(kept)
