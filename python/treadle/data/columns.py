"""A row's columns under treadle's names: other spellings, and what data.columns makes of them."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from treadle.base.errors import InputError, nearest, suggest
from treadle.data.cells import unpacked
from treadle.recipe.columns import ANSWERS, CHATS, QUESTIONS, READ, STARTS, SYSTEMS

Columns = dict[str, Any]
Mapped = Mapping[str, str | Mapping[str, str] | None]
"""data.columns."""
IGNORE = -100  # The label of a token that is no target.

_FIXED = (*SYSTEMS, "instruction")
_LISTS = ("messages", "tools", "input_ids", "labels", "attention_mask", "chat_template_kwargs")
# A doubled brace is a brace. So is one of JSON or of LaTeX, as in \boxed{x}.
_FIELD = re.compile(r"\{\{|\}\}|\\[a-zA-Z]+\{[^{}]*\}|\{([^{}\n]+)\}")
_JSON = re.compile(r"""["':]""")
_ESCAPED = re.compile(r"\\[nt]\{([^{}]+)\}")
_SENTENCE = re.compile(r"\S+\s+\S+\s+\S|[.!:\u3002\uff01]\s*$")


@lru_cache(4096)
def fold(name: str) -> str:
    """The same for every way to type a column's name."""
    return "_".join(name.lower().split())


def _respelt(name: str) -> str:
    """The columns of the main forms are known to reward functions in one spelling."""
    return fold(name) if fold(name) in ("text", "prompt", "completion", *_LISTS) else name


def header_names(mapping: Mapped) -> set[str]:
    """The folded names by which a table's header is known."""
    names = {*STARTS, "completion", "chosen"}
    for given in mapping.values():
        for path in (given, *_fields(given)) if isinstance(given, str) else ():
            names |= {fold(path), fold(path.partition(".")[0])}
    return names


def _fields(pattern: str) -> Iterator[str]:
    return (found[1].strip() for found in _FIELD.finditer(pattern) if found[1])


@dataclass(frozen=True)
class _Source:
    """Where a mapped column's value comes from."""

    get: Callable[[Columns], Any]
    paths: list[list[str]]

    @property
    def columns(self) -> list[str]:
        """The file's, folded."""
        return [fold(path[0]) for path in self.paths]


class Naming:
    """`known` are the columns of all the rows, and `mapping` is data.columns."""

    def __init__(self, known: Collection[str], mapping: Mapped) -> None:
        self._known = {fold(name): name for name in reversed(list(known))}
        self._sources = {
            name: self._source(name, given) for name, given in mapping.items() if given is not None
        }
        self.mapped = frozenset(self._sources)
        self.ignored = frozenset(fold(name) for name in mapping.keys() - self.mapped)
        """Those that data.columns sets to null."""
        self._unread = self.ignored | self._used_up() | self._outranked()
        self.names = list(dict.fromkeys([*map(_respelt, known), *self._sources]))
        """Those that reward functions get."""

    def _source(self, name: str, given: str | Mapping[str, str]) -> _Source:
        if not isinstance(given, str):
            return _Source(lambda _: given["text"], [])
        if path := self._path(given):
            return _Source(partial(_follow, path=path), [path])
        if any(map(self._path, _ESCAPED.findall(given))):
            raise InputError(
                f"data.columns.{name} has a backslash and a letter before a column; for a line "
                "break or a tab, put the pattern in double quotes"
            )
        found = ((field, self._path(field)) for field in _fields(given))
        paths = {field: path for field, path in found if path or not _JSON.search(field)}
        for field, path in paths.items():
            if not path:
                raise self._no_column(name, field)
        if not paths and not (name in _FIXED and self._is_sentence(given)):
            raise self._no_column(name, given)
        return _Source(partial(_fill, given, paths), list(paths.values()))

    def require_paths(self, rows: Iterable[Columns]) -> None:
        """Refuses a dotted name that leads nowhere in any row."""
        unmet = [(n, p) for n, source in self._sources.items() for p in source.paths if len(p) > 1]
        for row in rows:
            if not (unmet := [(name, path) for name, path in unmet if _follow(row, path) is None]):
                return
        for name, path in unmet:
            raise InputError(f"data.columns.{name}: no row has a column {'.'.join(path)}")

    def _path(self, given: str) -> list[str]:
        """A column, and the keys or places within it."""
        for path in ([given], given.split(".")):
            if fold(path[0]) in self._known and all(path):
                return path
        return []

    def _is_sentence(self, text: str) -> bool:
        return bool(_SENTENCE.search(text)) and not nearest(text, self._known.values())

    def _no_column(self, name: str, wanted: str) -> InputError:
        hint = suggest(wanted, list(self._known.values())[::-1][:40])
        if not hint.startswith("; did"):
            hint += ". A fixed text is written {text: ...}, and a brace in a pattern is doubled"
        return InputError(f"data.columns.{name}: no row has a column {wanted}{hint}")

    def _used_up(self) -> set[str]:
        """A column that has got a new name is not also read under its own."""
        return {
            column
            for name, source in self._sources.items()
            for column in source.columns
            if name in READ or column not in (*STARTS, *SYSTEMS)
        }

    def _outranked(self) -> set[str]:
        """A form that data.columns names is the one that is meant."""
        mapped, outranked = self.mapped, set[str]()
        if mapped.intersection(STARTS):
            outranked.update(STARTS)
        if mapped.intersection(SYSTEMS):
            outranked.update(SYSTEMS)
        if mapped.intersection(ANSWERS):
            outranked.update(ANSWERS)
            if self._known.keys() & {"prompt", *QUESTIONS}:
                outranked.update({*STARTS} - {"prompt", *QUESTIONS})
        if mapped.intersection(CHATS):
            outranked.update({*ANSWERS} - {"chosen"})
        if "text" in mapped:
            outranked.update(READ)
        return outranked

    def columns(self, value: Columns) -> tuple[Columns, Columns]:
        """All of a row's columns, and those of READ. Null, or NaN from pandas, counts as absent."""
        row = {key: item for key, item in value.items() if item is not None and item == item}
        row = {key if _respelt(key) in row else _respelt(key): item for key, item in row.items()}
        read = {
            name: item
            for key, item in row.items()
            if (name := fold(key)) in READ
            and name not in self._unread
            and (name == key or name not in row)
        }
        for name, item in [(name, source.get(row)) for name, source in self._sources.items()]:
            row.pop(name, None)
            if item is not None:
                row[name] = item
                read |= {name: item} if name in READ else {}
        for name in _LISTS:
            if isinstance(read.get(name), str):
                row[name] = read[name] = unpacked(read[name], name)
        return row, {name: item for name, item in read.items() if item is not None}

    def is_read(self, column: str) -> bool:
        """Whether it may say what a row means, and is not only for reward functions."""
        sources = (self._sources[name].columns for name in self.mapped.intersection(READ))
        is_own = fold(column) in READ and (
            fold(column) not in self._unread or column in self.mapped
        )
        return is_own or any(fold(column) in columns for columns in sources)

    def cell(self, names: Collection[str]) -> str | None:
        """What the file calls the first of these columns that it has."""
        for name in names:
            if name in self._sources:
                return " and ".join(map(self._known.__getitem__, self._sources[name].columns))
            if name in self._known and name not in self._unread:
                return self._known[name]
        return None


def usable(known: Collection[str], mapping: Mapped) -> Mapped:
    """The entries that ask only for `known` columns."""
    found = {}
    for name, given in mapping.items():
        with suppress(InputError):
            Naming(known, {name: given})
            found[name] = given
    return found


def _follow(row: Columns, path: list[str]) -> Any:
    value: Any = row
    for key in path:
        value = unpacked(value)
        if isinstance(value, dict):
            found = (item for name, item in value.items() if fold(name) == fold(key))
            value = value[key] if key in value else next(found, None)
        elif isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", key):
            value = value[int(key)] if -len(value) <= int(key) < len(value) else None
        else:
            return None
    return value


def _fill(pattern: str, paths: Mapping[str, list[str]], row: Columns) -> str | None:
    """An empty cell gives no text. None if all are empty."""
    values = {field: _follow(row, path) for field, path in paths.items()}
    if values and all(value is None for value in values.values()):
        return None

    def text(found: re.Match[str]) -> str:
        if not found[1] or found[1].strip() not in values:
            return found[0][0] if found[0] in ("{{", "}}") and values else found[0]
        value = values[found[1].strip()]
        if value is None:
            return ""
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    return _FIELD.sub(text, pattern)
