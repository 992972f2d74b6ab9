"""What every format's reader yields, and the limits on a row."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, AnyStr, NamedTuple, TextIO

from pydantic_core import from_json

from treadle.base.errors import InputError, brief
from treadle.base.files import NOT_UTF8

MAX_ROW_BYTES = 16 << 20
MAX_DEPTH = 200  # pydantic's parser enforces it.
TOO_LARGE = f"a row is larger than the limit of {MAX_ROW_BYTES >> 20} MiB"
TOO_DEEP = f"a value is too deep: the limit is {MAX_DEPTH} levels of nesting"
BOM = "\ufeff"
BLOCK_BYTES = 1 << 15
_FAULTY = b"\n"  # No row begins with it.


class Block(NamedTuple):
    """Neighbouring rows. They travel together, since a call for each would cost most of a start."""

    rows: Sequence[bytes]
    """As JSON, or `faulty`."""
    lines: Sequence[int]
    """0 if the format has none."""
    offsets: Sequence[int] | None = None
    """Of the rows' text, if the file holds it."""
    header: Sequence[str] = ()
    """The file's columns, if it lists them."""


class LineError(InputError):
    """A fault that a reader found; its caller knows the file."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def in_blocks(records: Iterable[tuple[int, bytes]]) -> Iterator[Block]:
    """Of rows that come one by one, each after its line."""
    rows, lines, size = [], [], 0
    for line, row in records:
        rows.append(row)
        lines.append(line)
        if (size := size + len(row)) >= BLOCK_BYTES:
            yield Block(rows, lines)
            rows, lines, size = [], [], 0
    yield Block(rows, lines)


def bounded_lines(text: TextIO, split: Callable[[str], list[AnyStr]]) -> Iterator[list[AnyStr]]:
    """Runs of whole lines. An endless one is refused before it fills memory."""
    count = 0
    while start := text.read(BLOCK_BYTES):
        lines = split(start + text.readline(MAX_ROW_BYTES + 3))
        count += len(lines)
        if len(lines[-1]) > MAX_ROW_BYTES + 2:
            raise LineError(count, TOO_LARGE)
        yield lines


def as_bytes(text: str) -> bytes:
    """Bytes that were not UTF-8 come back as they were, for `parse` to refuse in their row."""
    return text.encode("utf-8", "surrogateescape")


def _plain(value: Any) -> str | None:
    if not isinstance(value, bytes):
        return str(value)
    try:
        return value.decode()
    except UnicodeDecodeError:
        return None


_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=_plain)


def serialize(row: Any) -> bytes:
    """Checkpoints hold a digest of these bytes, so they must stay as they are."""
    return as_bytes(_ENCODER.encode(row))


def parse(data: bytes) -> Any:
    if len(data) > MAX_ROW_BYTES:
        raise InputError(TOO_LARGE)
    try:
        return from_json(data, cache_strings="keys")
    except ValueError as error:
        raise InputError(_diagnose(data, error)) from None


def faulty(problem: str) -> bytes:
    """Stands for a row that its file's reader could not make out."""
    return _FAULTY + as_bytes(problem)


def parse_row(data: bytes) -> dict[str, Any]:
    if data.startswith(_FAULTY):
        raise InputError(data.removeprefix(_FAULTY).decode(errors="replace"))
    if not isinstance(row := parse(data), dict):
        raise InputError(f"a row is a JSON object, not {brief(row)}")
    return row


def _diagnose(data: bytes, error: ValueError) -> str:
    if "recursion" in str(error):
        return TOO_DEEP
    try:
        serialize(json.loads(data.decode())).decode()
    except json.JSONDecodeError as found:
        return syntax_fault(found, found.colno)
    except UnicodeError:
        if data.decode(errors="ignore").encode() != data:
            return NOT_UTF8
        return "a \\u escape is half a surrogate pair, which stands for no character"
    except (ValueError, RecursionError):
        pass
    return f"not valid JSON: {str(error).partition(' at line')[0]}"


def syntax_fault(error: json.JSONDecodeError, column: int) -> str:
    return f"not valid JSON: {error.msg.removesuffix(' at')} (column {column})"
