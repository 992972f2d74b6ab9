"""Data sets: rows as tokens, made when they are asked for.

Small data is tokenised once at the start, to check and count it. Of large data only a sample and
the probes are, and each other row is checked and counted when it is first used.
"""

import hashlib
import json
import os
import random
from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar, overload

from treadle.data.columns import IGNORE, Columns
from treadle.data.encode import encode_example, encode_prompt, read_prompt
from treadle.data.left_out import left_out
from treadle.data.order import Order
from treadle.data.rows import Row, Rows
from treadle.errors import InputError, naming
from treadle.model.source import Source
from treadle.progress import note, progress
from treadle.recipe import DataSettings, Recipe
from treadle.recipe_file import validate_section

if TYPE_CHECKING:
    from treadle.engine import Example

T = TypeVar("T")
_Data = str | os.PathLike[str] | Rows
_Tokens = tuple[list[int], list[int]]  # Ids, of which a dropped row has none, and labels.

SMALL_ROWS, SMALL_BYTES = 10_000, 16 << 20
_SAMPLE_ROWS, _SAMPLE_BYTES, _LEAST_SAMPLE = 1000, 2 << 20, 16
_FINGERPRINTED_ROWS = 4
_UNSEEN = -1


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    content: Any
    """The row's text or messages. For a row of input_ids, their text, or else the ids."""
    row: Row


class Dataset(ABC, Generic[T]):
    """A sequence of the rows that are not dropped. `length` and `at` number all the rows."""

    def __init__(
        self,
        path: _Data,
        source: Source,
        columns: Mapping[str, str] | None,
        max_length: int | None,
        room: int,
        check_all: bool,
    ) -> None:
        if max_length is not None:
            settings = {"path": "-", "max_length": max_length}
            max_length = validate_section(DataSettings, "data", settings).max_length
        self.rows = rows = path if isinstance(path, Rows) else Rows(path, columns=columns)
        self.columns = rows.columns
        self._source, self._max_length, self._room = source, max_length, room
        _ = source.stop_tokens  # A fault in the config or the tokenizer is not the first row's.
        self._lengths = array("i", [_UNSEEN]) * len(rows)
        self._ready: dict[int, _Tokens] = {}  # Rows that `length` tokenised, until `at` takes them.
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}
        self._seen = self.targets = 0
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
        """Refuses a bad row, and returns the number of a good one's targets."""
        row = self.rows[index]
        with naming(row.where):
            labels = self._count(index, row)[1][1:]
        return len(labels) - labels.count(IGNORE)

    def _count(self, index: int, row: Row) -> _Tokens:
        ids, labels, remark = self._inspect(row.columns)
        limit = self._source.info.position_limit
        if ids and limit is not None and len(ids) + self._room > limit:
            raise InputError(self._too_long(len(ids), limit))
        for loss in left_out(row.columns, self._source, learns=bool(labels)) if ids else ():
            self._remark(loss, row)
        self._remark(remark, row)
        self._lengths[index] = len(ids)
        self._seen += 1
        return ids, labels

    def _remark(self, remark: str | None, row: Row) -> None:
        if remark:
            self._counts[remark] += 1
            self._first.setdefault(remark, row.where)

    def length(self, index: int) -> int:
        """A row's tokens, or 0 if it is dropped."""
        if self._lengths[index] == _UNSEEN:
            row = self.rows[index]
            try:
                if (tokens := self._count(index, row))[0]:
                    self._ready[index] = tokens
            except InputError as error:
                # Mending the row would change the data, and the run could not be resumed.
                note(f"{row.where} is dropped: {error}")
                self._remark("were dropped as faulty", row)
                self._lengths[index] = 0
                self._seen += 1
        return self._lengths[index]

    def at(self, index: int) -> T:
        row = self.rows[index]
        with naming(row.where):
            ready = self._ready.pop(index, None)
            return self._item(row, ready or self._inspect(row.columns)[:2])

    def order(self, recipe: Recipe) -> Order:
        return Order(
            len(self.rows),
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
        fixed_day = {"strftime_now": datetime(2000, 1, 1).strftime}  # Some templates give the date.
        for index in range(min(len(self.rows), _FINGERPRINTED_ROWS)):
            row = self.rows[index].columns
            with suppress(InputError, TypeError):
                row["chat_template_kwargs"] = row.get("chat_template_kwargs", {}) | fixed_day
                digest.update(json.dumps(self._encode(row)).encode())
        return digest.hexdigest()

    @abstractmethod
    def _encode(self, row: Columns) -> _Tokens:
        """Before any limit applies."""

    @abstractmethod
    def _inspect(self, row: Columns) -> tuple[list[int], list[int], str | None]:
        """The tokens, and what the user should hear about the row."""

    @abstractmethod
    def _too_long(self, length: int, limit: int) -> str: ...

    @abstractmethod
    def _item(self, row: Row, tokens: _Tokens) -> T: ...

    @property
    def typical_length(self) -> int:
        """The mean, over tokens, of their row's length."""
        return sum(length * length for length in self.lengths) // sum(self.lengths)

    @cached_property
    def _kept(self) -> Sequence[int]:
        self._check_all()
        self.report()
        return array("I", (index for index, length in enumerate(self._lengths) if length))

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._kept)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            return list(map(self.at, self._kept[index]))
        return self.at(self._kept[index])

    def __iter__(self) -> Iterator[T]:
        return (self.at(index) for index in range(len(self.rows)) if self.length(index))


class Examples(Dataset["Example"]):
    """Rows for SFT, cut to `max_length`. Those with no target are dropped unless `keep_all`."""

    def __init__(
        self,
        path: _Data,
        source: Source,
        *,
        columns: Mapping[str, str] | None = None,
        max_length: int | None = None,
        assistant_only_loss: bool = True,
        keep_all: bool = False,
        check_all: bool = False,
    ) -> None:
        self._assistant_only, self._keep_all = assistant_only_loss, keep_all
        super().__init__(path, source, columns, max_length, 0, check_all or keep_all)

    @classmethod
    def for_run(cls, recipe: Recipe, rows: Rows, source: Source, check_all: bool = False) -> Self:
        data = recipe.data
        limit = min(data.max_length, data.pack_length or data.max_length)
        only = data.assistant_only_loss
        return cls(rows, source, max_length=limit, assistant_only_loss=only, check_all=check_all)

    def _encode(self, row: Columns) -> _Tokens:
        return encode_example(row, self._source, self._assistant_only)

    def _inspect(self, row: Columns) -> tuple[list[int], list[int], str | None]:
        ids, labels = self._encode(row)
        limit, remark = self._max_length, None
        if limit and len(ids) > limit:
            remark = f"were cut to the limit of {limit} tokens (data.max_length)"
        if not self._keep_all and all(label == IGNORE for label in labels[1:limit]):
            if any(label != IGNORE for label in labels[1:]):
                return (
                    [],
                    [],
                    f"were dropped: no target lies within {limit} tokens (data.max_length)",
                )
            if "labels" not in row:
                return [], [], "were dropped: they have no completion or assistant message to learn"
            remark = "have labels that mask every token"
        return ids[:limit], labels[:limit], remark

    def _too_long(self, length: int, limit: int) -> str:
        return (
            f"{length} tokens exceed the model's limit of {limit} positions; "
            f"data.max_length={limit} cuts such rows"
        )

    def _item(self, row: Row, tokens: _Tokens) -> "Example":
        from treadle.engine import Example

        return Example(*tokens)


class Prompts(Dataset[Prompt]):
    """Rows for sampling. Each must leave the model positions for `max_tokens` more."""

    def __init__(
        self,
        path: _Data,
        source: Source,
        *,
        columns: Mapping[str, str] | None = None,
        max_length: int | None = None,
        max_tokens: int = 1,
        overlong: Literal["drop", "refuse"] = "drop",
        check_all: bool = False,
    ) -> None:
        self._refuse = overlong == "refuse"
        super().__init__(path, source, columns, max_length, max_tokens, check_all or self._refuse)

    @classmethod
    def for_run(cls, recipe: Recipe, rows: Rows, source: Source, check_all: bool = False) -> Self:
        limit, more = recipe.data.max_length, recipe.grpo.max_completion_length
        return cls(rows, source, max_length=limit, max_tokens=more, check_all=check_all)

    def _encode(self, row: Columns) -> _Tokens:
        return encode_prompt(row, self._source), []

    def _inspect(self, row: Columns) -> tuple[list[int], list[int], str | None]:
        ids = self._encode(row)[0]
        if not self._max_length or len(ids) <= self._max_length:
            return ids, [], None
        if self._refuse:
            raise InputError(f"{len(ids)} tokens exceed data.max_length={self._max_length}")
        return [], [], f"were dropped: the prompt is longer than data.max_length={self._max_length}"

    def _too_long(self, length: int, limit: int) -> str:
        return (
            f"a prompt of {length} tokens and {self._room} more (grpo.max_completion_length "
            f"or --max-tokens) exceed the model's limit of {limit} positions"
        )

    def typical_group(self, n: int, max_tokens: int) -> tuple[int, float]:
        """A sequence's length, and the share of a group that is sampled, at `n` of `max_tokens`."""
        prompt = self.typical_length
        return prompt + max_tokens, n * max_tokens / (prompt + n * max_tokens)

    def _item(self, row: Row, tokens: _Tokens) -> Prompt:
        ids, source = tokens[0], self._source
        if "input_ids" not in row.columns:
            return Prompt(ids, read_prompt(row.columns), row)
        if "prompt" in row.columns:
            return Prompt(ids, row.columns["prompt"], row)
        return Prompt(ids, source.decode(ids) if source.has_tokenizer else ids, row)
