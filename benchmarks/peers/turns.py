"""Contenders live in a process each, and take one timed step at a time when told to."""

import ctypes.util
import json
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self


def peer_allocator() -> dict[str, str]:
    """tcmalloc keeps freed tensors. glibc hands them back, and a peer pays in page faults."""
    if (library := ctypes.util.find_library("tcmalloc_minimal")) is None:
        sys.exit("The peers need tcmalloc: install libtcmalloc-minimal4 (Debian's name).")
    return {"LD_PRELOAD": library, "TCMALLOC_RELEASE_RATE": "0"}


@dataclass
class Turn:
    seconds: float
    work: float
    peak_bytes: int
    check: list[float]
    """Numbers on which contenders that compute the same thing agree."""
    needs: list[tuple[float, float]]
    """For each phase of the step, the least FLOPs that it does and bytes that it reads."""


def peak_bytes(process: int | str = "self") -> int:
    found = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(found[0]) * 1024


class Turns:
    """The contender's side. Its libraries' prints go to standard error."""

    def __init__(self) -> None:
        self._replies = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)
        self.check: list[float] = []
        self.needs: list[tuple[float, float]] = []
        self._began = 0.0
        self.process: int | str = "self"
        """The one whose memory counts."""

    def begin(self) -> None:
        """Waits for its turn, and exits when there is none left."""
        print("ready", file=self._replies)
        if not sys.stdin.readline():
            os._exit(0)
        self._began = time.perf_counter()

    def end(self, work: float, seconds: float | None = None) -> None:
        seconds = time.perf_counter() - self._began if seconds is None else seconds
        print(
            json.dumps([seconds, work, peak_bytes(self.process), self.check, self.needs]),
            file=self._replies,
        )


class Contender:
    """The driver's side."""

    def __init__(self, script: str, arguments: list[str], log: Path) -> None:
        tuning = {} if script.startswith("ours") else peer_allocator()
        self._script, self._log = script, log
        with log.open("w") as errors:
            self._process = subprocess.Popen(
                [sys.executable, str(Path(__file__).with_name(script)), *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                env=os.environ | tuning,
            )
        self._reply()

    def _reply(self) -> str:
        assert self._process.stdout
        if line := self._process.stdout.readline():
            return str(line)
        raise RuntimeError(f"a contender failed:\n{self._log.read_text()[-3000:]}")

    def take_turn(self) -> Turn:
        print(file=self._process.stdin, flush=True)
        turn = Turn(*json.loads(self._reply()))
        self._reply()  # It is idle again.
        figures = f"{turn.work:g} in {turn.seconds:.2f} s, {turn.peak_bytes / 2**30:.2f} GiB"
        print(f"{self._script}: {figures}", file=sys.stderr)
        return turn

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()
