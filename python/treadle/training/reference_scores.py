"""The log-probs of a run's pairs under its first weights.

They are computed before the model that trains is loaded, so that no second one is ever held. The
run's folder keeps them, each under a digest of the model and the pair's tokens.
"""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import xxhash

from treadle.base.errors import InputError, naming
from treadle.base.progress import progress
from treadle.base.run_files import REFERENCE_SCORES
from treadle.engine import Example, Pair, serialize
from treadle.model.distributed import DistributedModel

_Answers = tuple[Example, Example]
_PAIRS_AT_ONCE = 64


class ReferenceScores:
    def __init__(self, run: Path, model_digest: str) -> None:
        self._path, self._model = run / REFERENCE_SCORES, model_digest.encode()
        self._scores: dict[str, list[float]] = {}
        with naming(self._path), suppress(FileNotFoundError), self._path.open("rb") as file:
            for line in file:
                with suppress(ValueError, TypeError):  # A crash has cut it short.
                    self._scores.update(json.loads(line))

    def _key(self, pair: _Answers) -> str:
        return xxhash.xxh3_128_hexdigest(self._model + serialize(pair))

    def scored(self, pair: _Answers) -> Pair:
        if (key := self._key(pair)) not in self._scores:
            raise InputError("a row's tokens have changed since the run started; start it again")
        return Pair(*pair, *self._scores[key])

    def fill(
        self,
        pairs: Iterable[_Answers],
        count: int,
        load: Callable[[], DistributedModel],
        micro_batch_tokens: int,
    ) -> None:
        """`count` is about that of `pairs`. The model is loaded only if one of them is new."""
        model = None
        with progress("reference, pair", count, 0) as display:
            for done, new in self._new(pairs):
                model = model or load()
                answers = list(itertools.chain(*new.values()))
                sums = model.shared.call(
                    "sum_logprobs", answers, micro_batch_tokens=micro_batch_tokens
                )
                self._add({key: sums[2 * i : 2 * i + 2] for i, key in enumerate(new)})
                display.update(min(done, count), sum(len(answer.ids) for answer in answers))

    def _new(self, pairs: Iterable[_Answers]) -> Iterator[tuple[int, dict[str, _Answers]]]:
        """Some at a time, each with the number of pairs gone through."""
        new, done = dict[str, _Answers](), 0
        for done, pair in enumerate(pairs, 1):
            if (key := self._key(pair)) not in self._scores:
                new[key] = pair
            if len(new) == _PAIRS_AT_ONCE:
                yield done, new
                new = {}
        if new:
            yield done, new

    def _add(self, scores: dict[str, list[float]]) -> None:
        self._scores |= scores
        with naming(f"cannot write {self._path}"), self._path.open("a", encoding="utf-8") as file:
            file.write(f"\n{json.dumps(scores)}")
