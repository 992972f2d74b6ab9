"""What a data path names (a file, glob, folder, hub data set or task) as one sequence of rows."""

import gc
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from treadle import hub
from treadle.data.alike import unlike_earlier
from treadle.data.columns import Columns, Naming
from treadle.data.formats import read_file
from treadle.data.probes import Probes
from treadle.data.records import Block, in_blocks, parse, parse_all, serialize
from treadle.data.store import Store
from treadle.data.tasks import TASK_PREFIX, generate_rows
from treadle.errors import InputError


@dataclass(frozen=True)
class Row:
    columns: Columns
    """Without the null ones."""
    where: str
    """The file and line, for messages."""


class Rows:
    """Reads every row once, to index it and to refuse a broken one, and again when asked."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        default_split: str = "train",
        columns: Mapping[str, str] | None = None,
    ) -> None:
        self.name = name = os.fspath(path)
        self.files: list[Path] = []
        self.probes, self._store, self._naming = Probes(), Store(), Naming(columns or {})
        if name.startswith(TASK_PREFIX):
            self._index(name, in_blocks((0, serialize(row)) for row in generate_rows(name)))
        elif hub.is_hub_id(name):
            self.files = hub.download_data(name, default_split)
        else:
            self.files = _find(Path(name).expanduser())
        for file in self.files:
            with _without_collection():
                self._index(str(file), read_file(file, self._naming.headers))
        self._store.finish()
        if not len(self):
            raise InputError(f"{name} has no rows")
        self._naming.check_used(parse(self._store.read(0)))
        self.columns, self.sizes = list(self._naming.seen), self._store.sizes

    def _index(self, name: str, blocks: Iterable[Block]) -> None:
        self._store.begin(name)
        for block in blocks:
            if block.rows:
                first = len(self)
                self._store.add(block)
                self.probes.add_sizes(first, self._store.sizes[first:])
                self._check(first, block.rows)

    def _check(self, first: int, rows: Sequence[bytes]) -> None:
        values = parse_all(rows)
        for place in unlike_earlier(values, self._naming) if values else range(len(rows)):
            try:
                value = values[place] if values else parse(rows[place])
                self.probes.add(first + place, self._naming.columns(value))
            except InputError as error:
                raise InputError(f"{self._store.where(first + place)}: {error}") from None

    def __len__(self) -> int:
        return len(self._store)

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Row:
        return Row(self._naming.columns(parse(self._store.read(index))), self._store.where(index))

    def digest(self) -> bytes:
        return self._store.digest()


@contextmanager
def _without_collection() -> Iterator[None]:
    """Rows hold no cycles, yet each block of them would set the collector looking for some."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _find(path: Path) -> list[Path]:
    if not (files := matching_files(path)):
        raise InputError(f"{path}: no such file")
    return files


def matching_files(path: Path) -> list[Path]:
    if path.exists() and not path.is_dir():
        return [path]
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file, or a pattern such as {path}/*.jsonl")
    # The existing part is taken literally, since a folder's name may hold brackets.
    root = next(parent for parent in path.parents if parent.is_dir())
    try:
        matches = [file for file in root.glob(str(path.relative_to(root))) if file.is_file()]
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    return sorted(file for file in matches if not file.name.startswith("."))
