"""One data file, of whatever format, as a stream of rows."""

import gzip
import io
import itertools
import re
import shutil
import tempfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, cast

from treadle.base.errors import InputError
from treadle.base.files import as_text
from treadle.base.progress import note
from treadle.data import json_files
from treadle.data.records import BOM, Block, LineError, bounded_lines, in_blocks, serialize
from treadle.data.tables import has_header, read_table

_UNREAD = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a spreadsheet or an archive; save it as CSV or JSONL",
    (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9"): "compressed, but not by gzip; unpack it",
    (b"ARROW1", b"\xff\xff\xff\xff"): "an Arrow file; save it as Parquet or JSONL",
}
_FREE_JSON = re.compile(r"\[\s*[{\]]|\{[ \t]*[\r\n]")
_JSON_ROW = re.compile(r'(\[\s*)?\{\s*"')
_PROSE = (".txt", ".text", ".md")
_DOUBTS_NAMED = 3


def read_file(path: Path, names: Collection[str], *, json_as_text: bool = False) -> Iterator[Block]:
    """`names` are the columns by which a table's header is known.

    With `json_as_text`, values of Parquet's JSON type stay strings.
    """
    try:
        with ExitStack() as stack:
            yield from _read(path, names, json_as_text, stack)
    except LineError as error:
        raise InputError(f"{path}, {error}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: damaged gzip file: {error}") from None
    except UnicodeError as error:
        reason = getattr(error, "reason", error)
        raise InputError(f"{path}: damaged text ({reason}); save the file as UTF-8") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None


def _head(stream: IO[bytes]) -> bytes:
    head = stream.read(8)
    stream.seek(0)
    return head


def _read(
    path: Path, names: Collection[str], json_as_text: bool, stack: ExitStack
) -> Iterator[Block]:
    stream: IO[bytes]
    stream = file = stack.enter_context(path.open("rb"))
    if not file.seekable():
        stream = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(file, stream)
        stream.seek(0)
    if _head(stream).startswith(b"\x1f\x8b"):
        stream = cast("IO[bytes]", stack.enter_context(gzip.GzipFile(fileobj=stream, mode="rb")))
    head, suffix = _head(stream), Path(path.name.lower().removesuffix(".gz")).suffix
    if head.startswith(b"PAR1") or suffix == ".parquet":
        from treadle.data.parquet import read_parquet  # pyarrow is slow to load.

        return read_parquet(stream, path, json_as_text=json_as_text)
    for marks, what in _UNREAD.items():
        if head.startswith(marks):
            raise InputError(f"{path} is {what}")
    text = stack.enter_context(as_text(stream, "surrogateescape"))
    start = text.read(4096).lstrip(f"{BOM} \t\r\n")
    text.seek(0)
    is_json = suffix in (".json", ".jsonl", ".ndjson") or start.startswith(("{", "["))
    if suffix in _PROSE and not _JSON_ROW.match(start) and not has_header(text, names):
        return in_blocks(_documents(text))
    if suffix in (".csv", ".tsv") or (start and not is_json):
        return _read_table(text, names, path, tabs=suffix in (".tsv", ".txt", ".tab"))
    if _FREE_JSON.match(start):
        return json_files.read_values(text)
    return json_files.read_lines(text, in_place=stream is file and text.encoding == "utf-8")


def _documents(text: io.TextIOWrapper) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, as a row of text."""
    text.seek(0)
    runs = bounded_lines(text, lambda run: io.StringIO(run, newline="").readlines())
    for number, line in enumerate(itertools.chain.from_iterable(runs), 1):
        if (document := line.lstrip(BOM).rstrip("\r\n")).strip():
            yield number, serialize({"text": document})


def _read_table(
    text: io.TextIOWrapper, names: Collection[str], path: Path, *, tabs: bool
) -> Iterator[Block]:
    count = 0

    def doubt(line: int, remark: str) -> None:
        nonlocal count
        if (count := count + 1) <= _DOUBTS_NAMED:
            note(f"{path}, line {line} {remark}")

    yield from read_table(text, names, tabs=tabs, doubt=doubt)
    if count > _DOUBTS_NAMED:
        note(f"{path}: {count:,} lines in all may not be data")
