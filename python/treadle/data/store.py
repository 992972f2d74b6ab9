"""Rows by number, at 20 bytes of memory each.

A row of a plain JSONL file is read again from that file. Any other is read from a temporary file,
which has no name and so goes with the process.
"""

import bisect
import hashlib
import itertools
import operator
import os
import sys
import tempfile
import weakref
import zlib
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from treadle.base.errors import InputError, naming
from treadle.data.records import Block


@dataclass
class _Part:
    name: str
    first: int
    file: Path | None = None
    """Set if the rows are read from it."""
    shares_lines: bool = False


class Store:
    def __init__(self) -> None:
        self.sizes = array("I")
        self._offsets, self._lines, self._checksums = array("q"), array("I"), array("I")
        self._parts: list[_Part] = []
        self._copy: IO[bytes] | None = None
        self._copied = 0

    def __len__(self) -> int:
        return len(self.sizes)

    def begin(self, name: str) -> None:
        """The blocks that follow are this file's."""
        self._parts.append(_Part(name, len(self)))

    def add(self, block: Block) -> None:
        rows, lines, offsets, _ = block
        part, sizes = self._parts[-1], list(map(len, rows))
        if offsets is None:
            offsets = list(itertools.accumulate(sizes[:-1], initial=self._keep(b"".join(rows))))
            previous = self._lines[-1] if len(self) > part.first else None
            part.shares_lines |= any(map(operator.eq, [previous, *lines], lines))
        elif not part.file:
            part.file = Path(part.name).absolute()
        self._offsets.fromlist(list(offsets))
        self._lines.fromlist(list(lines))
        self._checksums.fromlist(list(map(zlib.crc32, rows)))
        self.sizes.fromlist(sizes)

    def _keep(self, data: bytes) -> int:
        try:
            if not self._copy:
                self._copy = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, _discard, self._copy)
            self._copy.write(data)
        except OSError as error:
            raise _no_room(error) from None
        self._copied += len(data)
        return self._copied - len(data)

    def finish(self) -> None:
        try:
            if self._copy:
                self._copy.flush()
        except OSError as error:
            raise _no_room(error) from None

    def _part(self, index: int) -> _Part:
        return self._parts[bisect.bisect_right(self._parts, index, key=lambda p: p.first) - 1]

    def where(self, index: int) -> str:
        part, line = self._part(index), self._lines[index]
        row = f", row {index - part.first + 1}" if part.shares_lines or not line else ""
        return f"{part.name}{f', line {line}' if line else ''}{row}"

    def read(self, index: int) -> bytes:
        size, offset = self.sizes[index], self._offsets[index]
        if path := self._part(index).file:
            with naming(path), path.open("rb", buffering=0) as file:
                data = os.pread(file.fileno(), size, offset)
        else:
            assert self._copy
            data = os.pread(self._copy.fileno(), size, offset)
        if zlib.crc32(data) != self._checksums[index]:
            raise InputError(
                f"{self.where(index)}: the file has changed since it was opened; "
                "restore it to go on, or start a new run"
            )
        return data

    def digest(self) -> bytes:
        """Of the rows' text and order, whatever their files' names, encoding or line ends."""
        assert sys.byteorder == "little"
        return hashlib.sha256(self._checksums).digest()


class Selection:
    """Some rows of a store, under new numbers."""

    def __init__(self, store: "Store | Selection", indices: Sequence[int]) -> None:
        self._store, self._indices = store, indices
        self.sizes: array[int] = array("I", map(store.sizes.__getitem__, indices))

    def __len__(self) -> int:
        return len(self._indices)

    def where(self, index: int) -> str:
        return self._store.where(self._indices[index])

    def read(self, index: int) -> bytes:
        return self._store.read(self._indices[index])

    def digest(self) -> bytes:
        return hashlib.sha256(self._store.digest() + array("I", self._indices).tobytes()).digest()


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # Closing tries once more to write what a full disk refused.
        file.close()


def _no_room(error: OSError) -> InputError:
    return InputError(
        f"cannot unpack the rows into {tempfile.tempdir or 'a temporary folder'}: "
        f"{error.strerror}; set TMPDIR to a folder with room for them"
    )
