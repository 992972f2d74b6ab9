"""Which source each position in a run's data draws from. Checkpoints hold such a position."""

import bisect
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction


class Mixture:
    """Sources of `sizes` rows take turns as evenly as their weights allow.

    Without weights they count as one source, laid end to end.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[float] | None = None) -> None:
        self.sizes = list(sizes) if weights else [sum(sizes)]
        self.starts = list(itertools.accumulate(self.sizes, initial=0))
        exact = [Fraction(weight) for weight in weights or [1]]
        # Each source's share of the positions that those before it leave.
        self._shares = [weight / sum(exact[place:]) for place, weight in enumerate(exact)]
        most = max(
            math.ceil((n + len(exact)) * sum(exact) / w)
            for n, w in zip(self.sizes, exact, strict=True)
        )
        self.length = bisect.bisect(range(min(most, 2**62)), False, key=self._has_drawn_all)
        """Of an epoch, which lasts until every row has been drawn."""

    def _draws(self, position: int) -> list[int]:
        """From each source, before this position."""
        draws = []
        for share in self._shares:
            draws.append(
                (2 * position * share.numerator + share.denominator) // (2 * share.denominator)
            )
            position -= draws[-1]
        return draws

    def _has_drawn_all(self, position: int) -> bool:
        return all(
            drawn >= size for drawn, size in zip(self._draws(position), self.sizes, strict=True)
        )

    def locate(self, position: int) -> tuple[int, int]:
        """The source, and how many draws it has had before."""
        if len(self.sizes) == 1:
            return 0, position
        before, after = self._draws(position), self._draws(position + 1)
        return next((source, n) for source, n in enumerate(before) if after[source] > n)
