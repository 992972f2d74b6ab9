"""Rows that are tokenised already, with their masks and the seams of a pack."""

import itertools

from treadle.base.errors import InputError, brief
from treadle.data.cells import unpacked
from treadle.data.columns import IGNORE, Columns
from treadle.data.forms import Tokens
from treadle.recipe.columns import MASKS


def read_tokens(row: Columns) -> list[Tokens]:
    """The sequences that the row packs, without their padding."""
    ids = _integers(row, "input_ids")
    labels = _integers(row, "labels", len(ids)) if "labels" in row else ids
    for name in filter(row.__contains__, MASKS):
        marks = _mask(row, name, len(ids))
        labels = [label if mark else IGNORE for label, mark in zip(labels, marks, strict=True)]
    shown = _integers(row, "attention_mask", len(ids)) if "attention_mask" in row else None
    sequences = []
    for start, end in itertools.pairwise(_seams(row, len(ids), shown)):
        own = (values[start:end] for values in (ids, labels))
        kept = Tokens(*(list(itertools.compress(v, shown[start:end])) if shown else v for v in own))
        sequences += [kept] if kept.ids else []
    if not sequences:
        raise InputError("input_ids is empty")
    return sequences


def _seams(row: Columns, count: int, shown: list[int] | None) -> list[int]:
    """Where each sequence starts, and then where the last ends."""
    if "seq_lengths" in row:
        lengths = _integers(row, "seq_lengths")
        padding = count - sum(lengths)
        if (
            min(lengths, default=0) < 1
            or padding < 0
            or (padding and (not shown or any(shown[-padding:])))
        ):
            raise InputError(f"seq_lengths {brief(lengths)} does not add up to {count} input_ids")
        return list(itertools.accumulate(lengths, initial=0))
    starts = {0, count}
    if "position_ids" in row:
        positions = _integers(row, "position_ids", count)
        starts.update(at for at, position in enumerate(positions) if not position)
    if shown and max(shown) > 1:  # axolotl and LLaMA-Factory number a pack's sequences there.
        starts.update(at for at in range(1, count) if shown[at] != shown[at - 1])
    return sorted(starts)


def _mask(row: Columns, name: str, count: int) -> list[int]:
    marks = unpacked(row[name], name)
    if not isinstance(marks, list) or len(marks) != count or any(m not in (0, 1) for m in marks):
        raise InputError(f"{name} should be a 0 or 1 for each of {count} input_ids: {brief(marks)}")
    return marks


def _integers(row: Columns, name: str, count: int | None = None) -> list[int]:
    values = unpacked(row[name], name)
    kinds = {int, bool} if name == "attention_mask" else {int}
    if not isinstance(values, list) or not kinds.issuperset(map(type, values)):
        raise InputError(f"{name} should be a list of integers, not {brief(values)}")
    if count not in (None, len(values)):
        raise InputError(f"{len(values)} {name} for {count} input_ids")
    return values
