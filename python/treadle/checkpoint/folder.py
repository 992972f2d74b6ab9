"""Taking a folder for a run: the check of what it holds, and the lock on it."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from treadle.base.errors import InputError, naming
from treadle.base.files import remove_leftovers
from treadle.base.progress import note
from treadle.base.run_files import LOCK, is_run

_locks: list[int] = []


def _close_locks() -> None:
    """A reward function's forked process could outlive the run, and would keep the folder shut."""
    while _locks:
        os.close(_locks.pop())


os.register_at_fork(after_in_child=_close_locks)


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
