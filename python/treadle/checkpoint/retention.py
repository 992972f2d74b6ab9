"""Which of a run's checkpoints is the newest, and which may be removed."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from treadle.base.files import remove_folder
from treadle.base.run_files import kept_checkpoints


class CheckpointRetention:
    def __init__(self, run: Path, newest: Path | None, step: int) -> None:
        """`newest` is the sound checkpoint of `step`, so any later one is damaged."""
        self.newest, self.step, self._run = newest, step, run
        self._damaged = {path for at, path in kept_checkpoints(run).items() if at > step}
        self._lent: list[Path | None] = []
        self._lock = threading.Lock()

    @contextmanager
    def lending(self) -> Iterator[Path | None]:
        """The newest, which stays for the length of the block. Any thread may ask."""
        with self._lock:
            self._lent.append(lent := self.newest)
        try:
            yield lent
        finally:
            with self._lock:
                self._lent.remove(lent)

    def add(self, saved: Path, step: int, limit: int | None, spared: int | None) -> None:
        """Once it is whole on disk. A damaged one must not count towards the limit.

        That of the step `spared` stays beyond the limit.
        """
        with self._lock:
            self.newest, self.step, lent = saved, step, list(self._lent)
        for path in self._damaged - {saved}:
            remove_folder(path)
        self._damaged.clear()
        kept = [(at, path) for at, path in kept_checkpoints(self._run).items() if at <= step]
        for at, old in kept[:-limit] if limit else ():
            if at != spared and old not in lent:
                remove_folder(old)
