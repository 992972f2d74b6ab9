"""The rows of several sources, each read in its own way, as one sequence."""

import bisect
import hashlib
import itertools
from array import array
from collections.abc import Sequence

from treadle.base.errors import InputError
from treadle.data.mixture import Mixture
from treadle.data.probes import Probes
from treadle.data.rows import Row, Rows


class MixedRows(Rows):
    def __init__(self, parts: Sequence[Rows], weights: Sequence[float] | None) -> None:
        self._parts, self._weights = parts, weights
        self._starts = list(itertools.accumulate(map(len, parts), initial=0))
        self._mixture = Mixture(list(map(len, parts)), weights)
        self.name = " and ".join(part.name for part in parts)
        self.files = [file for part in parts for file in part.files]
        self.columns = list(dict.fromkeys(name for part in parts for name in part.columns))
        self.sizes = array("I", itertools.chain.from_iterable(part.sizes for part in parts))
        self.skips_bad_rows = parts[0].skips_bad_rows
        self.is_all_held_out = False
        self._held_out = {meaning for part in parts for meaning in part._held_out}
        self.probes = Probes()
        for start, part in zip(self._starts, parts, strict=False):
            if part.is_all_held_out:
                raise InputError(f"data.eval_path has every row of {part.name}; remove that source")
            self.probes.extend(start, part.probes)

    def _place(self, index: int) -> tuple[Rows, int]:
        source = bisect.bisect(self._starts, index) - 1
        return self._parts[source], index - self._starts[source]

    @property
    def mixture(self) -> Mixture:
        return self._mixture

    def select(self, indices: Sequence[int]) -> Rows:
        """`indices` must be in order. A source of which they have no row is left out."""
        cuts = [bisect.bisect_left(indices, start) for start in self._starts]
        taken = [place for place in range(len(self._parts)) if cuts[place] < cuts[place + 1]]
        parts = [
            self._parts[place].select(
                array(
                    "I", (i - self._starts[place] for i in indices[cuts[place] : cuts[place + 1]])
                )
            )
            for place in taken
        ]
        return MixedRows(parts, self._weights and [self._weights[place] for place in taken])

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, index: int) -> bytes:
        part, own = self._place(index)
        return part.read(own)

    def parse(self, index: int, data: bytes) -> Row:
        part, own = self._place(index)
        return part.parse(own, data)

    def where(self, index: int) -> str:
        part, own = self._place(index)
        return part.where(own)

    def is_read(self, column: str) -> bool:
        return any(column in part.columns and part.is_read(column) for part in self._parts)

    def digest(self) -> bytes:
        """The weights count too, since they decide what a position means."""
        own = b"".join(part.digest() for part in self._parts)
        return hashlib.sha256(own + repr(self._weights).encode()).digest()
