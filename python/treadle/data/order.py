"""Which rows make each batch.

A run's place in its data is one number: the rows passed so far, dropped ones included. Checkpoints
hold it, so the order that follows from a seed must stay as it is.
"""

import math
import random
from array import array
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import lru_cache

from treadle.data.mixture import Mixture


class Order:
    """A source's rows repeat in epochs. Given a seed, each is shuffled by that and its number.

    `length` gives a row's tokens, or 0 if it is dropped. Where asking it of every row would be
    slow, `sample` has the lengths of some.
    """

    def __init__(
        self,
        mixture: Mixture,
        length: Callable[[int], int],
        batch_size: int,
        *,
        seed: int | None = None,
        pack_length: int | None = None,
        epochs: float | None = None,
        sample: Sequence[int] | None = None,
    ) -> None:
        self._mixture, self._count = mixture, (count := mixture.length)
        self._length, self._batch_size = length, batch_size
        self._seed, self._pack_length = seed, pack_length
        self._end = max(1, round(epochs * count)) if epochs else None
        self._shuffled = lru_cache(2 * len(mixture.sizes))(
            self._shuffle
        )  # A batch may span epochs.
        self._rows_per_batch = self._estimate(sample) if sample and epochs else None
        self._counted: tuple[int, int] | None = None  # A position, and the batches after it.

    def _shuffle(self, source: int, epoch: int) -> Sequence[int]:
        """Written out, since Python does not promise that `random.shuffle` will stay as it is."""
        rows = array("I", range(count := self._mixture.sizes[source]))
        draw = random.Random(f"{self._seed}/{epoch}" + f"/{source}" * bool(source)).getrandbits
        for last in range(count - 1, 0, -1):
            bits = (last + 1).bit_length()
            while (other := draw(bits)) > last:
                pass
            rows[last], rows[other] = rows[other], rows[last]
        return rows

    def _row(self, position: int) -> int:
        source, draws = self._mixture.locate(position)
        epoch, place = divmod(draws, self._mixture.sizes[source])
        own = place if self._seed is None else self._shuffled(source, epoch)[place]
        return self._mixture.starts[source] + own

    def _past_dropped(self, position: int) -> int:
        while position < (self._end or math.inf) and not self._length(self._row(position)):
            position += 1
        return position

    def batch(self, position: int) -> tuple[list[int], int]:
        """The rows of the batch at `position`, and the position of the next."""
        rows: list[int] = []
        room: list[int] = []
        epoch = position // self._count
        while (position := self._past_dropped(position)) < (self._end or math.inf):
            row = self._row(position)
            if self._pack_length:
                if position // self._count != epoch:  # A pack never holds rows of two epochs.
                    epoch, room = position // self._count, [0] * len(room)
                length = self._length(row)
                pack = next((i for i, left in enumerate(room) if left >= length), len(room))
                if pack == self._batch_size:
                    break
                if pack == len(room):
                    room.append(self._pack_length)
                room[pack] -= length
            elif len(rows) == self._batch_size:
                break
            rows.append(row)
            position += 1
        return rows, position

    def _estimate(self, sample: Sequence[int]) -> Fraction:
        def length(row: int) -> int:
            return sample[row % len(sample)]

        endless = Order(Mixture([2**61]), length, self._batch_size, pack_length=self._pack_length)
        position = batches = 0
        while position < 4 * len(sample):
            position, batches = endless.batch(position)[1], batches + 1
        return Fraction(position, batches)

    def batches_left(self, position: int) -> int:
        """Before the last epoch ends. From a sample it is an estimate, but 0 only at the end."""
        if not self._end:
            return 0
        if self._rows_per_batch:
            rows = max(0, self._end - self._past_dropped(position))
            return math.ceil(rows / self._rows_per_batch)
        if self._counted and self._counted[0] <= position:
            left = self._counted[1] - self._batches_between(self._counted[0], position)
        else:
            left = self._batches_between(position, self._end)
        self._counted = position, left
        return left

    def _batches_between(self, position: int, end: int) -> int:
        count = 0
        while self._past_dropped(position) < min(end, self._end or end):
            position, count = self.batch(position)[1], count + 1
        return count
