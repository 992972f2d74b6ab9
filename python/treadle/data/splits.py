"""A recipe's rows to train on, and those that it holds out."""

import itertools
import json
from array import array
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import xxhash

from treadle.base.errors import InputError, naming
from treadle.base.progress import note
from treadle.data.columns import IGNORE
from treadle.data.dialects import read_example, read_prompt
from treadle.data.fields import Fields
from treadle.data.forms import Conversation, Form, Text
from treadle.data.mixed_rows import MixedRows
from treadle.data.preferences import read_preference
from treadle.data.rows import Rows
from treadle.model.pins import Pins
from treadle.recipe.schema import Recipe
from treadle.recipe.sections import DataSettings

_READERS: dict[str, Callable[[Fields], Form]] = {
    "examples": read_example,
    "pairs": lambda fields: read_preference(fields).chosen,
    "prompts": read_prompt,
}


def open_rows(data: DataSettings, path: str, split: str, pins: Pins, **more: Any) -> Rows:
    columns, skip = data.model_dump()["columns"], data.skip_bad_rows
    return Rows(path, split, columns, skip_bad_rows=skip, pins=pins, **more)


def open_sources(data: DataSettings, pins: Pins, held_out: Rows | None = None) -> Rows:
    """Those of data.path."""
    parts = []
    with naming("data.path"):
        for source in data.sources:
            own = (
                data
                if source.columns is None
                else data.model_copy(update={"columns": source.columns})
            )
            parts.append(open_rows(own, source.path, "train", pins, held_out=held_out))
    if len(parts) == 1:
        return parts[0]
    weights = [source.weight or 1.0 for source in data.sources]
    return MixedRows(parts, weights if any(source.weight for source in data.sources) else None)


def open_splits(recipe: Recipe, pins: Pins) -> tuple[Rows, Rows | None]:
    data = recipe.data
    with naming("data.eval_path"):
        held_out = open_rows(data, data.eval_path, "test", pins) if data.eval_path else None
    rows = open_sources(data, pins, held_out)
    if rows.is_all_held_out:
        note("data.eval_path has every row of data.path, so it measures the training data")
    if data.eval_split:
        return _split(rows, data.eval_split, _READERS[recipe.needs.rows])
    return rows, held_out


def _split(rows: Rows, size: float, read: Callable[[Fields], Form]) -> tuple[Rows, Rows]:
    """Holds out whole prompts in the order of their digests, which no seed or order changes."""
    wanted = size if size >= 1 else max(1, round(size * len(rows)))
    if wanted >= len(rows):
        raise InputError(
            f"data.eval_split={size} leaves none of the {len(rows):,} rows to train on"
        )
    keys = array("Q", (_prompt_digest(rows, index, read) for index in range(len(rows))))
    counts, chosen, count = Counter(keys), set(), 0
    # A source with a weight keeps a prompt to train on.
    spans = list(itertools.pairwise(rows.mixture.starts))
    kept = {max(keys[begin:end]) for begin, end in spans if len(spans) > 1}
    for key in sorted(counts.keys() - kept):
        if count + counts[key] / 2 <= wanted and count + counts[key] < len(rows) and count < wanted:
            chosen.add(key)
            count += counts[key]
    if not chosen:
        raise InputError(
            f"data.eval_split={size} keeps equal prompts together, and each prompt has at least "
            f"{min(counts.values()):,} of the {len(rows):,} rows; raise it, or set data.eval_path"
        )
    note(f"holding out {count:,} of {len(rows):,} rows (data.eval_split)")
    trained = array("I", (index for index, key in enumerate(keys) if key not in chosen))
    held_out = array("I", (index for index, key in enumerate(keys) if key in chosen))
    return rows.select(trained), rows.select(held_out)


def _prompt_digest(rows: Rows, index: int, read: Callable[[Fields], Form]) -> int:
    """A row without a prompt counts as a whole. A bad one is met when it is to be used."""
    data = rows.read(index)
    with suppress(InputError):
        data = json.dumps(_prompt_of(read(rows.parse(index, data).fields))).encode()
    return xxhash.xxh3_64_intdigest(data)


def _prompt_of(form: Form) -> object:
    """What comes before the last answer."""
    if isinstance(form, Text):
        return (form.prompt or form.completion).split()
    if isinstance(form, Conversation):
        turns = [(message.role, message.content.split()) for message in form.messages]
        return turns[:-1] if len(turns) > 1 and turns[-1][0] == "assistant" else turns
    ids, labels = form[0].ids, form[0].labels
    masked = sum(1 for _ in itertools.takewhile(IGNORE.__eq__, labels))
    return ids[:masked] if masked > 1 else ids
