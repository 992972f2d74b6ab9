"""The error that stands for a user's mistake, and the wording that messages share."""

import difflib
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A mistake in a setting, file, row, checkpoint or reward function; the message names it."""

    __slots__ = ()  # Keeps ValueError's layout, so that the engine's error can derive from it.


class RankError(RuntimeError):
    """Another process of the run died, stopped answering or failed; the message names it."""


class WorkerError(RankError):
    """A rollout or reference worker is lost for good. The actor's weights are unharmed."""


@contextmanager
def naming(subject: object) -> Iterator[None]:
    """Puts `subject` (a key, or a file and line) before the message of an error in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error.__cause__
    except OSError as error:
        raise InputError(f"{subject}: {error.strerror or error}") from error


def nearest(name: str, known: Iterable[str], likeness: float = 0.75) -> str | None:
    """The known name that `name` looks like a slip for."""
    by_case = {other.lower(): other for other in known}
    found = difflib.get_close_matches(name.lower(), by_case, n=1, cutoff=likeness)
    return by_case[found[0]] if found else None


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else all of them."""
    names = list(known)
    if meant := nearest(name, names):
        return f"; did you mean {meant}?"
    return f"; the choices are {', '.join(names)}" if names else ""


def brief(value: object) -> str:
    """A value's repr, short enough for a message however large the value is."""
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 80
    return shortener.repr(value)


def printable(text: str, keep: str = "") -> str:
    """With escapes for what a terminal would obey or hide, except the characters to `keep`."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)
