"""The few rows that are worth tokenising when there are too many to tokenise them all.

Whether a row can be used follows almost wholly from its shape: its columns, their types, and which
kind of message follows which. So the first row of each shape stands for the rest, and the rows
with the extreme ids and sizes stand for those limits.
"""

import heapq
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from treadle.data.columns import COLUMNS, IDS, IGNORE, Columns

_MAX_SHAPES = 4096
_LARGEST = 16
_KNOWN = frozenset(COLUMNS)


class Probes:
    def __init__(self) -> None:
        self._shapes: dict[object, int] = {}
        self._largest = [(0, 0)] * _LARGEST  # A heap of sizes and rows.
        self._highest = (0, 0)  # An id and its row.

    def add(self, index: int, row: Columns) -> None:
        shape: list[object] = []
        for name, value in row.items():
            if name not in _KNOWN:
                continue
            if type(value) is not list or not value:
                shape += name, type(value), not value
            elif name in IDS:
                shape += name, self._shape_of_ids(index, row, name)
            else:
                shape += name, _shape_of_chat(value)
        if len(self._shapes) < _MAX_SHAPES:
            self._shapes.setdefault(tuple(shape), index)

    def add_sizes(self, first: int, sizes: Sequence[int]) -> None:
        if max(sizes) > self._largest[0][0]:
            for index, size in enumerate(sizes, first):
                if size > self._largest[0][0]:
                    heapq.heapreplace(self._largest, (size, index))

    def _shape_of_ids(self, index: int, row: Columns, name: str) -> object:
        values, ids = row[name], row.get("input_ids")
        if (types := frozenset(map(type, values))) != {int}:
            return types
        distinct = set(values)
        if name == "labels":
            distinct.discard(IGNORE)
        if (highest := max(distinct, default=0)) > self._highest[0]:
            self._highest = highest, index
        fits = isinstance(ids, list) and len(ids) == len(values)
        return fits, min(distinct, default=0) < 0, not highest

    @property
    def kinds(self) -> list[int]:
        return [*self._shapes.values(), self._highest[1]]

    @property
    def largest(self) -> list[int]:
        """Largest first."""
        return [index for size, index in sorted(self._largest, reverse=True) if size]


def message_kinds(messages: Iterable[Any]) -> list[object]:
    return [
        (m.get("role") or m.get("from"), type(m.get("content", m.get("value"))), len(m))
        for m in messages
    ]


def _shape_of_chat(messages: list[Any]) -> object:
    try:
        kinds = message_kinds(messages)
        if len(kinds) > 3:
            return kinds[0], frozenset(itertools.pairwise(kinds)), kinds[-1]
        hash(shape := tuple(kinds))
        return shape
    except (AttributeError, TypeError):  # A message is no object, or its role is no string.
        return None
