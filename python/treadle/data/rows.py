"""What a data path names (a file, glob, folder, hub data set or task) as one sequence of rows."""

import copy
import gc
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from treadle.base import hub
from treadle.base.errors import InputError, naming
from treadle.data.cells import unpacked
from treadle.data.columns import Columns, Mapped, Naming, header_names, usable
from treadle.data.fields import Fields
from treadle.data.formats import read_file
from treadle.data.hub_files import download_data
from treadle.data.mixture import Mixture
from treadle.data.objects import read_objects
from treadle.data.probes import Probes
from treadle.data.records import Block, in_blocks, parse_row, serialize
from treadle.data.store import Selection, Store
from treadle.data.tasks import generate_rows
from treadle.model.pins import Pins
from treadle.recipe.given import PREFIX, find_given, is_given
from treadle.recipe.sections import TASK_PREFIX

T = TypeVar("T")


@dataclass(frozen=True)
class Row:
    columns: Columns
    """Without the null ones."""
    where: str
    """The file and line, for messages."""
    fields: Fields

    def meaning(self) -> int:
        """A digest of the columns that are read, whatever the format of its file."""
        return xxhash.xxh3_128_intdigest(json.dumps(_plain(self.fields), sort_keys=True).encode())


def _plain(value: Any) -> Any:
    """Without what tables change: they pad with nulls, and spell numbers and lists as text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(InputError):
            value = unpacked(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    return list(map(_plain, value)) if isinstance(value, list) else str(value).strip()


class Rows:
    """Reads every row once, to index it and to refuse a broken one, and again when asked.

    It does without the files and rows that are `held_out`, unless it has no others. With
    `optional_columns`, those of `columns` that the rows lack are left out. With `objects`,
    those are the rows, and `path` is what messages call them.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        default_split: str = "train",
        columns: Mapped | None = None,
        *,
        skip_bad_rows: bool = False,
        held_out: "Rows | None" = None,
        pins: Pins | None = None,
        optional_columns: bool = False,
        objects: Any = None,
    ) -> None:
        self.name = name = os.fspath(path)
        self.files: list[Path] = []
        pins, mapping = pins or Pins(), columns or {}
        self._lenient = pins.began_in_format_2
        self.skips_bad_rows = skip_bad_rows or self._lenient
        self.probes, store = Probes(), Store()
        self._store: Store | Selection = store
        if objects is not None or is_given(name):
            self.name = name = name.removeprefix(PREFIX)
            found = find_given(os.fspath(path)) if objects is None else objects
            self._index(store, name, in_blocks(read_objects(found)))
        elif name.startswith(TASK_PREFIX):
            self._index(store, name, in_blocks((0, serialize(row)) for row in generate_rows(name)))
        elif hub.is_hub_id(name):
            self.files = download_data(name, default_split, pins.hub_commits)
        else:
            self.files = _find(Path(name).expanduser())
        held_out = None if self._lenient else held_out
        if held_out:
            others = [file for file in self.files if not any(map(file.samefile, held_out.files))]
            self.files = others or self.files
        for file in self.files:
            with _without_collection():
                blocks = read_file(file, header_names(mapping), json_as_text=self._lenient)
                self._index(store, str(file), blocks)
        store.finish()
        if not len(self):
            raise InputError(f"{name} has no rows")
        mapping = usable(self.probes.columns, mapping) if optional_columns else mapping
        self._naming = Naming(self.probes.columns, mapping)
        self.columns, self.sizes = self._naming.names, self._store.sizes
        self._naming.require_paths(self._each(lambda _, data: parse_row(data)))
        self._held_out = (
            {row.meaning() for row in held_out._each(held_out.parse)} if held_out else ()
        )
        self.is_all_held_out = bool(held_out) and all(map(self.holds_out, self._each(self.parse)))
        if self.is_all_held_out:
            self._held_out = ()

    def _each(self, parse: Callable[[int, bytes], T]) -> Iterator[T]:
        """A bad row is passed over here, and met when it is to be used."""
        for index in range(len(self)):
            data = self.read(index)
            with suppress(InputError):
                yield parse(index, data)

    def select(self, indices: Sequence[int]) -> "Rows":
        """These of its rows, each of which still knows its file and line."""
        part = copy.copy(self)
        part._store, part.probes = Selection(self._store, indices), Probes()
        part.sizes, part.probes.columns = part._store.sizes, self.probes.columns
        part.probes.add_sizes(0, part.sizes)
        for index, row in part._each(lambda index, data: (index, parse_row(data))):
            part.probes.add(index, row)
        return part

    @property
    def mixture(self) -> Mixture:
        return Mixture([len(self)])

    def holds_out(self, row: Row) -> bool:
        """Whether the row is not to be trained on."""
        return bool(self._held_out) and row.meaning() in self._held_out

    def _index(self, store: Store, name: str, blocks: Iterable[Block]) -> None:
        store.begin(name)
        for block in filter(lambda block: block.rows, blocks):
            first = len(self)
            store.add(block)
            self.probes.columns |= dict.fromkeys(block.header)
            self.probes.add_sizes(first, store.sizes[first:])
            for index, data in enumerate(block.rows, first):
                try:
                    self.probes.add(index, parse_row(data))
                except InputError as error:
                    self.reject(index, error)

    def reject(self, index: int, error: InputError) -> None:
        """Refuses a bad row, unless those are to be skipped."""
        if not self.skips_bad_rows:
            raise InputError(
                f"{self.where(index)}: {str(error).removesuffix('.')}. "
                "data.skip_bad_rows=true skips such rows"
            ) from None

    def __len__(self) -> int:
        return len(self._store)

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Row:
        data = self.read(index)
        with naming(self.where(index)):
            return self.parse(index, data)

    def read(self, index: int) -> bytes:
        """An error here is the file's, and one in `parse` is the row's."""
        return self._store.read(index)

    def parse(self, index: int, data: bytes) -> Row:
        columns, read = self._naming.columns(parse_row(data))
        fields = Fields(read, list(columns), self._naming, lenient=self._lenient)
        return Row(columns, self.where(index), fields)

    def where(self, index: int) -> str:
        return self._store.where(index)

    def is_read(self, column: str) -> bool:
        return self._naming.is_read(column)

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
