"""Short chats in which a template should write one turn as it does in a long chat.

A round is an assistant's message and what follows it up to the next. Leaving whole rounds out keeps
the roles in turn and each tool's result after its call. Templates look at a turn's neighbours, at
the chat's two ends, and for the nearest or the last message of some kind, such as the user's last
question. So an excerpt has those rounds, and one of each kind on either side.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

_Messages = list[dict[str, Any]]
_FEW_ROUNDS = 8


class Excerpt(NamedTuple):
    messages: _Messages
    place: int
    """Of the turn's message."""
    previous: int
    """Of the assistant's message before it."""


def excerpts(
    messages: _Messages, places: list[int], markup: Sequence[str]
) -> Iterator[Excerpt | None]:
    """For each of the assistant's `places`, or None where the whole chat serves as well.

    `markup` is what the template may look for in a message's text, such as </think>.
    """
    if len(places) <= _FEW_ROUNDS:
        yield from [None] * len(places)
        return
    rounds = [messages[a:b] for a, b in zip(places, [*places[1:], None], strict=True)]
    kinds = [tuple(_kind(message, markup) for message in round_) for round_ in rounds]
    last = {kind: number for number, kind in enumerate(kinds)}
    nearest: dict[object, int] = {}
    for number, kind in enumerate(kinds):
        earlier = sorted(nearest.values())
        later = {n for n in (number + 1, *last.values()) if number < n < len(rounds)}
        nearest[kind] = number
        if not earlier or 2 * (len(earlier) + len(later)) > len(rounds):
            yield None
            continue
        before = messages[: places[0]] + [message for n in earlier for message in rounds[n]]
        after = [message for n in (number, *sorted(later)) for message in rounds[n]]
        yield Excerpt(before + after, len(before), len(before) - len(rounds[number - 1]))


def _kind(message: dict[str, Any], markup: Sequence[str]) -> object:
    text = str(message.get("content", ""))
    fields = frozenset(name for name, value in message.items() if value)
    return message["role"], fields, tuple(mark for mark in markup if mark in text)
