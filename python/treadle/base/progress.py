"""Progress and notes, on standard error: a bar on a terminal or in a notebook, or plain lines."""

import errno
import html
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TextIO, cast

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from treadle.base.errors import printable
from treadle.base.notebook import Panel, in_notebook

_SECONDS_BETWEEN_LINES = 2.0


def note(message: str) -> None:
    """A log that is full, or has gone as `tee` or a terminal may, is no reason to lose a run."""
    try:
        print(printable(message, keep="\n"), file=sys.stderr)
    except OSError as error:
        if error.errno in (errno.EPIPE, errno.EIO):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


class _Terminal:
    """A stream that drops what is written to it once its terminal has closed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        with suppress(OSError):
            self._stream.write(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class Progress:
    def __init__(self, unit: str, total: int, done: int, live: Live | None) -> None:
        self._unit, self._total, self._live = unit, total, live
        self._panel = Panel() if in_notebook() else None
        self._first, self._tokens = done, 0
        self._began, self._last_line = time.monotonic(), float("-inf")

    def update(self, done: int, tokens: int, status: str = "", total: int = 0) -> None:
        """`done` units are finished, and took `tokens` more tokens since the last update."""
        now = time.monotonic()
        self._tokens += tokens
        self._total = total or self._total
        elapsed = max(now - self._began, 1e-9)
        left = timedelta(seconds=round(elapsed * (self._total - done) / (done - self._first)))
        parts = [f"{self._unit} {done}/{self._total}", status]
        parts += [f"{self._tokens / elapsed:,.0f} tokens/s" * bool(self._tokens), f"{left} left"]
        line = "  ".join(filter(None, parts))
        if self._live:
            row = Table.grid(padding=(0, 2))
            row.add_row(ProgressBar(self._total, done, width=16), Text(line))
            self._live.update(row)
        elif self._panel:
            if done == self._total or now - self._last_line >= _SECONDS_BETWEEN_LINES / 10:
                bar = f'<progress value="{done}" max="{self._total}"></progress>'
                self._panel.show(f"{bar} <samp>{html.escape(line)}</samp>", line)
                self._last_line = now
        elif done == self._total or now - self._last_line >= _SECONDS_BETWEEN_LINES:
            note(line)
            self._last_line = now


@contextmanager
def progress(unit: str, total: int, done: int = 0) -> Iterator[Progress]:
    if in_notebook() or not sys.stderr.isatty():
        yield Progress(unit, total, done, None)
        return
    terminal = cast("TextIO", _Terminal(sys.stderr))
    console = Console(file=terminal, markup=False, highlight=False)
    with Live(f"{unit} {done}/{total}", console=console, redirect_stdout=False) as live:
        yield Progress(unit, total, done, live)
