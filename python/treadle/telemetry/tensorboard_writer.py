"""A run's tensorboard/ folder, which holds the numbers of metrics.jsonl."""

import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from treadle.base.errors import naming


class TensorBoardWriter:
    """Each start of a run adds a file, which tells TensorBoard to forget the steps run again."""

    def __init__(self, folder: Path, last_step: int) -> None:
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.treadle"
        restart = SessionLog(status=SessionLog.START)
        self._write(Event(file_version="brain.Event:2"))
        self._write(Event(step=last_step + 1, session_log=restart))

    def add(self, step: int, metrics: dict[str, Any]) -> None:
        event = Event(step=step)
        for name, value in metrics.items():
            if isinstance(value, int | float):
                tag = name.encode(errors="replace").decode()
                event.summary.value.add(tag=tag, simple_value=value)
        self._write(event)

    def _write(self, event: Any) -> None:
        event.wall_time = time.time()
        with naming(f"cannot write {self._path}"):
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                RecordWriter(file).write(event.SerializeToString())
