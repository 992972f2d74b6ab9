"""Rows from JSON: one a line, or laid out freely in an array or one after another."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import TextIO

from treadle.data.records import (
    BOM,
    MAX_ROW_BYTES,
    TOO_DEEP,
    TOO_LARGE,
    Block,
    LineError,
    as_bytes,
    bounded_lines,
    in_blocks,
    syntax_fault,
)

_BLANK = f"{BOM} \t\r\n\x1a"  # Joined files have marks inside, and DOS ends a file with Ctrl-Z.
_ASCII_BLANK = _BLANK.encode("ascii", "ignore")
_CONTENT = re.compile(f"[^{_BLANK}]")
_CHUNK = 1 << 16


def read_lines(text: TextIO, *, in_place: bool) -> Iterator[Block]:
    """`in_place` says that the file's bytes are this text in UTF-8."""
    first, offset = 1, 0
    for lines in bounded_lines(text, lambda run: as_bytes(run).splitlines(keepends=True)):
        *starts, offset = itertools.accumulate(map(len, lines), initial=offset)
        numbers = range(first, first + len(lines))
        if min(lines)[:1] == max(lines)[:1] == b"{" and not _has_mark(lines):
            rows = [line.rstrip(_ASCII_BLANK) for line in lines]
            yield Block(rows, numbers, starts if in_place else None)
        else:
            rows = [as_bytes(x.decode(errors="surrogateescape").strip(_BLANK)) for x in lines]
            places = zip(starts, lines, rows, strict=True)
            yield Block(
                list(filter(None, rows)),
                list(itertools.compress(numbers, rows)),
                [at + line.index(row[0]) for at, line, row in places if row] if in_place else None,
            )
        first += len(lines)


def _has_mark(lines: list[bytes]) -> bool:
    text, mark = b"".join(lines), BOM.encode()
    return mark[0] in text and mark in text  # One byte is far quicker to look for.


def read_values(text: TextIO) -> Iterator[Block]:
    return in_blocks(_values(text))


def _values(text: TextIO) -> Iterator[tuple[int, bytes]]:
    window = _Window(text)
    while first := window.peek():
        if first != "[":
            yield window.value()
            continue
        window.skip()
        while window.peek() != "]":
            yield window.value()
            if window.peek() == ",":
                window.skip()
            elif window.peek() != "]":
                raise LineError(window.line, "not valid JSON: expected , or ] after a row")
        window.skip()


class _Window:
    """The part of a text that holds the next value."""

    def __init__(self, text: TextIO) -> None:
        self._text, self._held, self._at = text, "", 0
        self._decode = json.JSONDecoder().raw_decode
        self._line_start = 0  # Of the window's first line, so 0 or less.
        self.line = 1

    def _extend(self) -> bool:
        if not (more := self._text.read(max(_CHUNK, len(self._held) - self._at))):
            return False
        self._line_start = self._start_of_line(self._at) - self._at
        self._held, self._at = self._held[self._at :] + more, 0
        return True

    def _start_of_line(self, place: int) -> int:
        return self._held.rfind("\n", 0, place) + 1 or self._line_start

    def _move(self, place: int) -> None:
        self.line += self._held.count("\n", self._at, place)
        self._at = place

    def skip(self) -> None:
        self._at += 1

    def peek(self) -> str:
        """The next character that is not blank, or none at the end."""
        while not (found := _CONTENT.search(self._held, self._at)):
            self._move(len(self._held))
            if not self._extend():
                return ""
        self._move(found.start())
        return found[0]

    def value(self) -> tuple[int, bytes]:
        while True:
            try:
                end = self._decode(self._held, self._at)[1]
                break
            except RecursionError:
                raise LineError(self.line, TOO_DEEP) from None
            except json.JSONDecodeError as error:
                # Only a fault at the window's edge can be mended by what follows.
                cut = len(self._held) - error.pos < 16 or error.msg.startswith("Unterminated")
                if cut and len(self._held) - self._at > MAX_ROW_BYTES:
                    raise LineError(self.line, TOO_LARGE) from None
                if not (cut and self._extend()):
                    self._move(error.pos)
                    column = error.pos - self._start_of_line(error.pos) + 1
                    raise LineError(self.line, syntax_fault(error, column)) from None
            except ValueError:
                raise LineError(self.line, "not valid JSON: a number is too long") from None
        record = self.line, as_bytes(self._held[self._at : end])
        self._move(end)
        return record
