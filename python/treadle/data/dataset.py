"""A data set: rows as tokens, made when they are asked for.

Small data is tokenised once at the start, to check and count it. Of large data only a sample and
the probes are, and each other row is checked and counted when it is first used.
"""

import bisect
import hashlib
import json
import random
from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar, overload

from treadle.base.errors import InputError, brief, naming
from treadle.base.progress import note, progress
from treadle.data.columns import IGNORE
from treadle.data.forms import Conversation, Form, Preference, Tokens
from treadle.data.order import Order
from treadle.data.rows import Row, Rows
from treadle.model.source import Source
from treadle.model.tokenizer import MAX_TOKENS
from treadle.recipe.schema import Recipe

T = TypeVar("T")

SMALL_ROWS, SMALL_BYTES = 10_000, 16 << 20
_SAMPLE_ROWS, _SAMPLE_BYTES, _LEAST_SAMPLE = 1000, 2 << 20, 16
_FINGERPRINTED_ROWS = 4
_UNSEEN = -1


class Read(NamedTuple):
    row: Row
    form: Any
    sequences: list[Tokens]
    """A dropped row has none, and a pack has several."""


class _ModelError(InputError):
    """A row needs what the model lacks. That is no fault of the row's."""


class Dataset(ABC, Generic[T]):
    """A sequence of what the rows hold. `length` and `at` go by the rows, dropped ones too."""

    _sequences_each = 1
    """That make one item."""

    def __init__(
        self,
        rows: Rows,
        source: Source,
        max_length: int | None,
        *,
        check_all: bool,
        any_length: bool,
    ) -> None:
        """With `any_length`, a row may be longer than the model is made for, if it can run."""
        if not isinstance(source, Source):
            raise InputError(f"source={brief(source)} should be a treadle.Source")
        self.rows, self.columns = rows, rows.columns
        self._source, self._max_length = source, max_length
        _ = source.stop_tokens  # A fault in the config or the tokenizer is not the first row's.
        made_for = None if any_length or max_length else source.context_length
        self._limit = min(source.info.position_limit or made_for or MAX_TOKENS, MAX_TOKENS)
        self._most = min(self._limit, max_length or self._limit)
        self._lengths = array("i", [_UNSEEN]) * len(rows)
        self._packs: dict[int, int] = {}  # By row, its sequences if it has several.
        self._ready: dict[int, Read] = {}  # Rows that `length` tokenised, until `at` takes them.
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}
        self._seen = self.targets = 0
        self.special_targets: set[int] = set()
        """The stop tokens and added tokens that the checked rows teach the model to write."""
        added = source.tokenizer.added if source.has_tokenizer else ()
        self._special = {*source.stop_tokens, *added}
        self.sample: list[int] | None = None
        """The lengths of the sampled rows, with 0 for a dropped one, unless all were checked."""
        size = sum(rows.sizes)
        if check_all or (len(rows) <= SMALL_ROWS and size <= SMALL_BYTES):
            self.targets = self._check_all()
            self._say(self._counts, len(rows), f"{len(rows):,} rows")
        else:
            self._check_some(size)
        self.lengths = array("i", filter(None, self.sample or self._lengths))
        """Of the rows that `targets` is counted over: all that are kept, or those of the sample."""
        self._reported = self._seen

    def _check_all(self) -> int:
        count, targets, tokens = len(self.rows), 0, 0
        unseen = (index for index in range(count) if self._lengths[index] == _UNSEEN)
        if count - self._seen <= SMALL_ROWS:
            return sum(map(self._check, unseen))
        with progress("checking row", count, self._seen) as display:
            for index in unseen:
                targets += self._check(index)
                tokens += self._lengths[index]
                if self._seen % 1000 == 0 or self._seen == count:
                    display.update(self._seen, tokens)
                    tokens = 0
        return targets

    def _check_some(self, size: int) -> None:
        rows = self.rows
        count = max(_LEAST_SAMPLE, min(_SAMPLE_ROWS, _SAMPLE_BYTES * len(rows) // size))
        sample = sorted(random.Random(0).sample(range(len(rows)), min(count, len(rows))))
        probes, budget = set(rows.probes.kinds), _SAMPLE_BYTES
        for index in rows.probes.largest:
            if budget > 0:
                probes.add(index)
                budget -= rows.sizes[index]
        sampled, in_sample = set(sample), Counter[str]()
        for index in sorted(probes | sampled):
            before = self._counts.copy()
            targets = self._check(index)
            if index in sampled:
                self.targets += targets
                in_sample += self._counts - before
        self.sample = [self._lengths[index] for index in sample]
        self._say(in_sample, len(sample), f"a sample of {len(sample):,} rows")

    def _say(self, counts: Counter[str], total: int, among: str) -> None:
        self.remarks = [
            f"{counts[remark]:,} of {among} {remark} (the first: {where})"
            if counts[remark]
            else f"at least {self._counts[remark]} of {len(self.rows):,} rows {remark} ({where})"
            for remark, where in self._first.items()
        ]
        if not any(self.sample or self._lengths):
            raise InputError(f"no row is left: {'; '.join(self.remarks)}")
        for remark in self.remarks:
            note(remark)

    def _check(self, index: int) -> int:
        """Returns the number of a row's targets."""
        read, count = self._count(index), 0
        for sequence in read.sequences if read else ():
            count += len(labels := sequence.labels[1:]) - labels.count(IGNORE)
            self.special_targets |= self._special.intersection(labels)
        return count

    def _count(self, index: int) -> Read | None:
        """Refuses a bad row, or skips it."""
        data, read, where = self.rows.read(index), None, self.rows.where(index)
        try:
            if self.rows.holds_out(row := self.rows.parse(index, data)):
                remark: str | None = "were left out: data.eval_path holds them out"
            else:
                read, remark = self._read(row)
        except _ModelError as error:
            raise InputError(f"{where}: {error}") from None
        except InputError as error:
            self.rows.reject(index, error)
            remark, where = "were skipped as bad rows", f"{where}: {error}"
        if remark:
            self._counts[remark] += 1
            self._first.setdefault(remark, where)
        sequences = read.sequences if read else []
        self._lengths[index] = sum(len(sequence.ids) for sequence in sequences)
        if len(sequences) > self._sequences_each:
            self._packs[index] = len(sequences)
        self._seen += 1
        return read

    def _read(self, row: Row) -> tuple[Read, str | None]:
        form = self._form(row)
        try:
            if not isinstance(first := form[0] if isinstance(form, Preference) else form, list):
                is_chat = isinstance(first, Conversation)
                _ = self._source.template if is_chat else self._source.tokenizer
        except InputError as error:
            raise _ModelError(str(error)) from None
        sequences, remark = self._limited(form, self._encode(form, self._most))
        return Read(row, form, sequences), remark

    def _require_room(self, length: int, advice: str) -> None:
        if length <= self._limit:
            return
        whose = "the limit" if self._limit == MAX_TOKENS else "the model's limit"
        raise InputError(f"it is longer than {whose} of {self._limit} positions; {advice}")

    def length(self, index: int) -> int:
        """A row's tokens, or 0 if it is dropped."""
        if self._lengths[index] == _UNSEEN and (read := self._count(index)) and read.sequences:
            self._ready[index] = read
        return self._lengths[index]

    def at(self, index: int) -> list[T]:
        """What a row holds: one item, or several if it is a pack."""
        if not (read := self._ready.pop(index, None)):
            row = self.rows[index]
            with naming(row.where):
                read = self._read(row)[0]
        return self._items(read)

    def order(self, recipe: Recipe) -> Order:
        return Order(
            self.rows.mixture,
            self.length,
            recipe.train.batch_size,
            seed=recipe.train.seed if recipe.data.shuffle else None,
            pack_length=recipe.data.pack_length,
            epochs=recipe.train.epochs,
            sample=self.sample,
        )

    def report(self) -> None:
        """Gives the counts again, if rows were tokenised since the start."""
        if self._seen > self._reported:
            self._reported = self._seen
            for remark, where in self._first.items():
                among = f"the {self._seen:,} rows read"
                note(f"{self._counts[remark]:,} of {among} {remark} (the first: {where})")

    @property
    def fingerprint(self) -> str:
        """Of the rows, and of the first ones' tokens, which stand for tokenizer and template."""
        digest = hashlib.sha256(self.rows.digest())
        for index in range(min(len(self.rows), _FINGERPRINTED_ROWS)):
            with suppress(InputError):
                form = _on_a_fixed_day(self._form(self.rows[index]))
                for sequence in self._encode(form, MAX_TOKENS):
                    digest.update(json.dumps([sequence.ids, sequence.labels]).encode())
        return digest.hexdigest()

    @abstractmethod
    def _form(self, row: Row) -> Form | Preference: ...

    @abstractmethod
    def _encode(self, form: Any, most: int) -> list[Tokens]:
        """Before any limit applies, but for that of `most` on the tokenizer's work."""

    @abstractmethod
    def _limited(self, form: Any, sequences: list[Tokens]) -> tuple[list[Tokens], str | None]:
        """What is kept of them, and what the user should hear about the row."""

    @abstractmethod
    def _items(self, read: Read) -> list[T]: ...

    @property
    def typical_length(self) -> int:
        """The mean, over tokens, of their row's length."""
        return sum(length * length for length in self.lengths) // sum(self.lengths)

    def typical_group(self, n: int, max_tokens: int) -> tuple[int, float]:
        """A sequence's length, and the share of a group that is sampled, at `n` of `max_tokens`."""
        prompt = self.typical_length
        return prompt + max_tokens, n * max_tokens / (prompt + n * max_tokens)

    @property
    def target_share(self) -> float:
        return max(self.targets, 1) / sum(self.lengths)

    @cached_property
    def kept(self) -> Sequence[int]:
        """For each item, its row."""
        self._check_all()
        self.report()
        rows = (index for index, length in enumerate(self._lengths) if length)
        return array("I", (index for index in rows for _ in range(self._packs.get(index, 1))))

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self.kept)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [self[place] for place in range(len(self))[index]]
        row = self.kept[index]
        return self.at(row)[index % len(self) - bisect.bisect_left(self.kept, row)]

    def __iter__(self) -> Iterator[T]:
        return (item for row in range(len(self.rows)) if self.length(row) for item in self.at(row))


def _on_a_fixed_day(form: Any) -> Any:
    """Some templates give the date."""
    if isinstance(form, Preference):
        return Preference(*map(_on_a_fixed_day, form))
    if not isinstance(form, Conversation):
        return form
    return replace(form, variables=form.variables | {"strftime_now": datetime(2000, 1, 1).strftime})
