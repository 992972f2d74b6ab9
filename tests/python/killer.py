"""Runs commands and kills each at a chosen moment. It forks, so that torch is imported once."""

import json
import os
import signal
import sys
import threading
from dataclasses import dataclass

FILE_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link")


@dataclass
class Attempt:
    folder: str
    arguments: list[str]
    count: int = 0
    """It is killed before its `count`th action on a file of run/, or `delay` seconds after that."""
    delay: float = 0.0
    events: tuple[str, ...] = FILE_EVENTS
    whole_group: bool = True


def _run(attempt):
    from treadle.cli import main

    def kill():
        (os.killpg if attempt.whole_group else os.kill)(os.getpid(), signal.SIGKILL)

    def count(event, arguments):
        # What removes a folder names its files by themselves.
        if event in attempt.events and (run in str(arguments[0]) or event == "os.remove"):
            attempt.count -= 1
            if attempt.count == 0:
                threading.Timer(attempt.delay, kill).start() if attempt.delay else kill()

    os.setpgid(0, 0)
    os.chdir(attempt.folder)
    log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    run = f"{attempt.folder}/run"
    sys.addaudithook(count)
    return main(attempt.arguments)


if __name__ == "__main__":
    from treadle.commands import train  # noqa: F401
    from treadle.training import run  # noqa: F401

    for line in sys.stdin:
        if not (child := os.fork()):
            os._exit(_run(Attempt(**json.loads(line))))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
