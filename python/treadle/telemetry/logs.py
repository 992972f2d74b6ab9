"""Everything that a run logs: metrics, samples, the trace, its loggers and the report."""

import html
import json
import re
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from treadle.base.errors import InputError, naming
from treadle.base.files import json_line, sync, writing_file
from treadle.base.notebook import Panel, in_notebook
from treadle.base.progress import note
from treadle.base.run_files import EVAL_SAMPLES, LOGS, METRICS, SAMPLES
from treadle.recipe.schema import Recipe
from treadle.telemetry.loggers import Loggers
from treadle.telemetry.report.logs import MetricsTail, Record
from treadle.telemetry.report.page import Report
from treadle.telemetry.timeline import Timeline

_FRAME = '<iframe sandbox="" style="width:100%;height:42rem;border:0" srcdoc="{}"></iframe>'
_SECONDS_BETWEEN_PAGES = 10.0  # In a notebook.
_WHOLE_LINE = re.compile(rb'\{"step": (\d+),.*\}\n')


class RunLogs:
    def __init__(self, recipe: Recipe, step: int) -> None:
        """Goes on after `step`."""
        self._run = run = Path(recipe.output)
        undone = {line["step"]: line for line in MetricsTail(run).read() if line["step"] > step}
        for name in LOGS:
            _rewind(run / name, step or -1)  # An evaluation before the first step has step 0.
        self._recipe, self._report, self._said = recipe, Report(run), set[str]()
        self.timeline = Timeline(run / "trace.json", step)
        self._loggers = Loggers(recipe, step, undone)
        self._panel, self._written = Panel() if in_notebook() else None, time.monotonic()
        self._evaluated: list[tuple[int, list[Record]]] = []

    def add_evaluation(self, step: int, samples: list[Record]) -> None:
        """They are written with the next metrics."""
        self._evaluated.append((step, samples))

    def add_step(self, step: int, metrics: Record, samples: Iterable[Record]) -> None:
        self.timeline.write(step)
        _append(self._run / SAMPLES, step, samples)
        self._write_evaluations()
        _append(self._run / METRICS, step, [metrics])
        self._loggers.add(step, metrics, metrics)
        self._say_symptoms(has_ended=False)
        if self._panel and time.monotonic() - self._written > _SECONDS_BETWEEN_PAGES:
            self.write_report()

    def amend_step(self, step: int, logged: Record, more: Record) -> None:
        """The log comes last, and is written anew, so that a crash leaves it as it was."""
        self._loggers.add(step, logged | more, more)
        self.timeline.write(step)
        _rewind(self._run / EVAL_SAMPLES, step - 1)
        self._write_evaluations()
        path, line = self._run / METRICS, json_line({"step": step} | logged | more)
        with path.open(encoding="utf-8", errors="replace") as old, writing_file(path) as new:
            new.writelines(line if each.startswith(f'{{"step": {step},') else each for each in old)
        self._report = Report(self._run)
        self.write_report()

    def _write_evaluations(self) -> None:
        while self._evaluated:
            _append(self._run / EVAL_SAMPLES, *self._evaluated.pop(0))

    def _say_symptoms(self, *, has_ended: bool) -> None:
        """Each once."""
        for finding in self._report.findings(self._recipe, has_ended=has_ended):
            if finding.kind not in self._said and (finding.remedy or has_ended):
                self._said.add(finding.kind)
                note(f"{finding.text} {finding.remedy}".strip())

    def conclude(self) -> None:
        """After the last step."""
        self._say_symptoms(has_ended=True)

    def sync(self) -> None:
        for path in filter(Path.exists, map(self._run.joinpath, LOGS)):
            sync(path)
        self._loggers.sync()

    def close(self) -> None:
        self._loggers.close(failed=sys.exception() is not None)

    def write_report(self) -> None:
        try:
            page, self._written = self._report.write(), time.monotonic()
            if self._panel:
                self._panel.show(_FRAME.format(html.escape(page.read_text("utf-8"))), str(page))
        except (InputError, OSError) as error:
            note(f"going on without report.html: {error}")


def logged_metrics(run: Path, step: int) -> Record | None:
    with suppress(OSError, ValueError), (run / METRICS).open("rb") as log:
        for line in log:
            if line.startswith(b'{"step": %d,' % step):
                return {key: value for key, value in json.loads(line).items() if key != "step"}
    return None


def _append(path: Path, step: int, records: Iterable[Record]) -> None:
    if text := "".join(json_line({"step": step} | record | {"step": step}) for record in records):
        with naming(f"cannot write {path}"), path.open("a", encoding="utf-8") as log:
            log.write(text)


def _rewind(path: Path, step: int) -> None:
    """Drops what was logged after `step`, since those steps will run again, and any torn line."""
    with suppress(FileNotFoundError), path.open("r+b") as log:
        kept = 0
        for line in log:
            whole = _WHOLE_LINE.match(line)
            # After a power cut, what had not reached the disk reads as zeros.
            if (whole and int(whole[1]) > step) or not line.endswith(b"\n") or 0 in line:
                break
            kept += len(line)
        log.truncate(kept)
