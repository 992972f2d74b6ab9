"""The few rows that are worth tokenising when there are too many to tokenise them all.

Whether a row can be used follows almost wholly from its shape: its columns, their types, and the
kinds of its messages. So the first row of each shape stands for the rest, and the rows with the
highest id and the largest size stand for those limits.
"""

import heapq
from collections.abc import Sequence
from typing import Any

from treadle.data.columns import IGNORE

_MAX_SHAPES = 4096
_LARGEST = 16


class Probes:
    def __init__(self) -> None:
        self.columns: dict[str, None] = {}
        """Those of all the rows, in order."""
        self._shapes: dict[object, int] = {}
        self._largest = [(0, 0)] * _LARGEST  # A heap of sizes and rows.
        self._highest = (0, 0)  # An id and its row.

    def add(self, index: int, row: dict[str, Any]) -> None:
        shape: list[object] = [*row]
        for value in row.values():
            kind = type(value)
            if kind is list and value:
                shape.append(self._shape_of_list(index, row, value))
            else:
                shape.append(kind if value else None)
        if (key := tuple(shape)) not in self._shapes:
            self.columns |= dict.fromkeys(row)
            if len(self._shapes) < _MAX_SHAPES:
                self._shapes[key] = index

    def _shape_of_list(self, index: int, row: dict[str, Any], values: list[Any]) -> Any:
        try:
            if type(values[0]) is not int:
                kinds = [
                    (m.get("role") or m.get("from"), type(m.get("content")), len(m)) for m in values
                ]
                return frozenset(kinds), kinds[-1]
            distinct = set(values) - {IGNORE}
            if (highest := max(distinct, default=0)) > self._highest[0]:
                self._highest = highest, index
            fits = len(values) == len(row.get("input_ids", values))
            return fits, min(distinct, default=0) < 0, not distinct
        except (AttributeError, TypeError):  # They are neither messages nor ids.
            return list

    def add_sizes(self, first: int, sizes: Sequence[int]) -> None:
        if max(sizes) > self._largest[0][0]:
            for index, size in enumerate(sizes, first):
                if size > self._largest[0][0]:
                    heapq.heapreplace(self._largest, (size, index))

    def extend(self, first: int, other: "Probes") -> None:
        """By those of another source, whose rows begin at `first`."""
        self.columns |= other.columns
        self._shapes |= {(first, index): first + index for index in other.kinds}
        for size, index in other._largest:
            heapq.heappushpop(self._largest, (size, first + index))

    @property
    def kinds(self) -> list[int]:
        return [*self._shapes.values(), self._highest[1]]

    @property
    def largest(self) -> list[int]:
        """Largest first."""
        return [index for size, index in sorted(self._largest, reverse=True) if size]
