"""A run's folder: the lock that keeps a second writer out, and the logs."""

import fcntl
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from treadle.errors import InputError, naming
from treadle.files import json_line, remove_leftovers, sync, writing_file
from treadle.progress import note

STATE = "run_state.json"
LOCK = "treadle.lock"  # It stays when the run ends, and so also marks the folder as a run's.
LOGS = ("metrics.jsonl", "samples.jsonl")
_WHOLE_LINE = re.compile(rb'\{"step": (\d+),.*\}\n')

_locks: list[int] = []


def _close_locks() -> None:
    """A reward function's forked process could outlive the run, and would keep the folder shut."""
    while _locks:
        os.close(_locks.pop())


os.register_at_fork(after_in_child=_close_locks)


def is_run(folder: Path) -> bool:
    """People delete a lock file after a crash, so a checkpoint is proof too."""
    return (folder / LOCK).is_file() or any(folder.glob(f"checkpoints/step-*/{STATE}"))


def check_output(folder: Path) -> None:
    with naming(f"output {folder}"):
        if folder.exists() and not is_run(folder) and any(folder.iterdir()):
            raise InputError("it holds files and is not a run's folder; choose another output")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder if need be. The system drops the locks however the process ends.

    The file's lock reaches other hosts, and the folder's own still holds if the file is deleted.
    """
    with ExitStack() as stack:
        with naming(f"cannot write output {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
            places = ((folder, os.O_RDONLY), (folder / LOCK, os.O_WRONLY | os.O_CREAT))
            failures = [_lock(os.open(path, flags, 0o666), stack) for path, flags in places]
        if any(isinstance(failure, BlockingIOError) for failure in failures):
            raise InputError(f"output {folder} is in use by another run")
        if all(failures):
            note(f"warning: nothing keeps a second run out of {folder}: {failures[-1]}")
        remove_leftovers(folder)
        remove_leftovers(folder / "checkpoints")
        yield


def _lock(descriptor: int, stack: ExitStack) -> OSError | None:
    def release() -> None:
        if descriptor in _locks:
            _locks.remove(descriptor)
            os.close(descriptor)

    _locks.append(descriptor)
    stack.callback(release)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error
    return None


def append_log(path: Path, step: int, records: Iterable[dict[str, Any]]) -> None:
    if text := "".join(json_line({"step": step} | record | {"step": step}) for record in records):
        with naming(f"cannot write {path}"), path.open("a", encoding="utf-8") as log:
            log.write(text)


def logged_metrics(folder: Path, step: int) -> dict[str, Any] | None:
    beginning = b'{"step": %d,' % step
    with suppress(OSError, ValueError), (folder / "metrics.jsonl").open("rb") as log:
        for line in log:
            if line.startswith(beginning):
                return dict(json.loads(line))
    return None


def replace_metrics(folder: Path, metrics: dict[str, Any]) -> None:
    """Of the step that they name. The log is written anew, so that a crash cannot tear a line."""
    path, beginning = folder / "metrics.jsonl", f'{{"step": {metrics["step"]},'
    with path.open(encoding="utf-8", errors="replace") as old, writing_file(path) as new:
        new.writelines(json_line(metrics) if line.startswith(beginning) else line for line in old)


def sync_logs(folder: Path) -> None:
    for path in filter(Path.exists, map(folder.joinpath, LOGS)):
        sync(path)


def rewind_logs(folder: Path, step: int) -> None:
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
