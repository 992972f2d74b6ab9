"""Spares most rows the check of their columns, which would take longer than parsing them.

Two rows fare alike in `Naming.columns`, and have one shape for `Probes`, if they agree in their
keys, their values' types and emptiness, and their kinds of message. That is found for a block at
once, column by column.
"""

import itertools
from collections.abc import Iterable
from contextlib import suppress
from operator import itemgetter
from typing import Any

from treadle.data.columns import IDS, Naming, any_embedded
from treadle.data.probes import message_kinds


def unlike_earlier(rows: list[Any], naming: Naming) -> Iterable[int]:
    """The places of the rows for which no earlier one can stand, in order."""
    every = range(len(rows))
    if set(map(type, rows)) != {dict}:
        return every
    layouts = list(map(tuple, rows))
    distinct = layouts[:1] if _all_equal(layouts) else dict.fromkeys(layouts)
    traits: list[Iterable[object]] = [layouts] if len(distinct) > 1 else []
    for name, key in {pair for layout in distinct for pair in naming.read_from(layout)}:
        if (found := _traits(name, [row.get(key) for row in rows])) is None:
            return every
        traits += found
    kinds = list(zip(*traits, strict=True))
    if not kinds or _all_equal(kinds):
        return [0]
    try:
        return sorted(dict(zip(reversed(kinds), reversed(every), strict=True)).values())
    except TypeError:  # A role is a list or an object.
        return every


def _all_equal(values: list[Any]) -> bool:
    return values.count(values[0]) == len(values)


def _traits(name: str, column: list[Any]) -> list[Iterable[object]] | None:
    """Each has an entry for every row. None if it takes more than these to judge the rows."""
    types = set(map(type, column))
    traits: list[Iterable[object]] = [map(type, column)] if len(types) > 1 else []
    if not all(column):
        traits.append(map(bool, column))
    if float in types:
        traits.append([value == value for value in column])
    if str in types and any_embedded(name, (value for value in column if type(value) is str)):
        return None
    if list in types:
        if name in (*IDS, "history"):
            return None
        chats = column if len(types) == 1 else [v if type(v) is list else [] for v in column]
        try:
            kinds = _kinds(list(itertools.chain.from_iterable(chats)))
        except (AttributeError, TypeError):  # A message is no object.
            return None
        lengths = list(map(len, chats))
        if not (_all_equal(lengths) and kinds == kinds[: lengths[0]] * len(chats)):
            traits.append(map(tuple, map(itertools.islice, itertools.repeat(iter(kinds)), lengths)))
    return traits


def _kinds(messages: list[Any]) -> list[object]:
    """As a rule, messages differ in nothing but their roles."""
    with suppress(KeyError):
        roles = list(map(itemgetter("role"), messages))
        contents = set(map(type, map(itemgetter("content"), messages)))
        if all(roles) and len(contents) == len(set(map(len, messages))) == 1:
            return roles
    return message_kinds(messages)
