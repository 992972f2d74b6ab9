"""Rows from CSV and TSV, as spreadsheets save them."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from json.encoder import encode_basestring as quoted
from typing import NamedTuple, TextIO

from treadle.base.errors import brief
from treadle.data import totals
from treadle.data.columns import fold
from treadle.data.records import (
    BLOCK_BYTES,
    BOM,
    MAX_ROW_BYTES,
    TOO_LARGE,
    Block,
    LineError,
    as_bytes,
    bounded_lines,
    faulty,
)

_TITLE_LINES = 20
_HEADER_CHARACTERS = 100_000
_TWO_CELLS = re.compile(r'[^,;\t|\s][ "]*[,;\t|][ "]*\w')
_Doubt = Callable[[int, str], None]  # Hears of a line that may not be data, and what became of it.


class _Run(NamedTuple):
    """Neighbouring rows."""

    lines: list[int]
    """Those that they start on."""
    rows: list[list[str]]

    def add(self, line: int, cells: list[str]) -> None:
        self.lines.append(line)
        self.rows.append(cells)


def read_table(
    text: TextIO, names: Collection[str], *, tabs: bool, doubt: _Doubt
) -> Iterator[Block]:
    """The header is known by one of `names`."""
    head = list(itertools.islice(_lines(text), _TITLE_LINES))
    if not "".join(head).strip():
        return
    titles, delimiter = _find_header(head, names, tabs)
    # A space after a delimiter is part of the cell, unless the header is typed that way too.
    spaced = 0 < head[titles].count(f"{delimiter} ") == head[titles].count(delimiter)

    def split() -> Iterator[_Run]:
        return _split(itertools.islice(_lines(text), titles, None), titles, delimiter, spaced)

    def all_rows() -> Iterator[list[str]]:
        return (cells for run in split() for cells in run.rows)

    (line,), (cells,) = next(runs := split())
    header = [name.strip().strip('"') for name in cells]
    folded = [fold(name) for name in header if name]
    if repeated := [name for name in folded if folded.count(name) > 1]:
        raise LineError(line, f"the column {brief(repeated[0])} appears twice")
    width = max(place for place, name in enumerate(header, 1) if name)
    for number, title in enumerate(head[:titles], 1):
        if sum(bool(cell.strip()) for cell in title.split(delimiter)) >= max(width, 2):
            doubt(number, f"is skipped: it is above the header, line {line}")
    for run in _body(runs, header, all_rows, doubt):
        fits = set(map(len, run.rows)) == {width}
        used = header[:width]
        rows = _as_json(used, run.rows) if fits else _uneven(used, run, delimiter)
        yield Block(rows, run.lines, header=list(filter(None, header)))


def has_header(text: TextIO, names: Collection[str]) -> bool:
    """Whether a text file is a table, and not lines of prose."""
    lines = [line for line in itertools.islice(_lines(text), _TITLE_LINES) if line.strip()]
    readings = (_as_header(line, names) for line in lines)
    for number, found in enumerate(readings):
        is_word = found and found.cells == 1 and number > 0
        if found and not is_word and (found.cells == len(found.known) or not found.like_prose):
            return True
    return len(lines) > 1 and all("\t" in line.strip() for line in lines)


def _lines(text: TextIO) -> Iterator[str]:
    def split(run: str) -> list[str]:
        lines = io.StringIO(run, newline="").readlines()
        return [line.removeprefix(BOM) for line in lines] if BOM in run else lines

    text.seek(0)
    return itertools.chain.from_iterable(bounded_lines(text, split))


def _uneven(header: list[str], run: _Run, delimiter: str) -> list[bytes]:
    width = len(header)
    advice = f"every row needs every cell, and one that holds {delimiter!r} needs quotes"
    return [
        faulty(f"{len(cells)} cells under {width} columns; {advice}")
        if len(cells) < width or "".join(cells[width:]).strip()
        else _as_json(header, [cells])[0]
        for cells in run.rows
    ]


def _as_json(header: list[str], rows: list[list[str]]) -> Sequence[bytes]:
    """What `serialize` makes of the cells that are not empty, in a fraction of its time."""
    fields = [
        [key + quoted(cell) if cell else "" for cell in column]
        for name, column in zip(header, zip(*rows, strict=False), strict=False)
        if (key := name and f", {quoted(name)}: ")
    ]
    objects = [f"{{{row[2:]}}}" for row in map("".join, zip(*fields, strict=True))]
    return as_bytes("\n".join(objects)).split(b"\n")


class _Header(NamedTuple):
    delimiter: str
    cells: int
    """Those that are not empty."""
    known: set[str]
    like_prose: bool


def _as_header(line: str, names: Collection[str]) -> _Header | None:
    for delimiter in sorted(",;\t|", key=line.count, reverse=True):
        split = csv.reader([line[:_HEADER_CHARACTERS]], delimiter=delimiter, skipinitialspace=True)
        cells = [name for cell in next(split) if (name := fold(cell))]
        if known := {name for name in cells if name in names}:
            return _Header(delimiter, len(cells), known, f"{delimiter} " in line)
    return None


def _is_title(line: _Header, below: _Header) -> bool:
    """Such as "Conversations" or "Prompt, completion pairs", which have a column's name in them."""
    if line.cells == 1:
        return below.cells > 1
    return line.like_prose and not below.like_prose and line.known <= below.known


def _is_row(line: _Header, above: str) -> bool:
    """Under a header of unknown names, a cell may hold a known one by chance."""
    cells = next(csv.reader([above[:_HEADER_CHARACTERS]], delimiter=line.delimiter), [])
    return len(line.known) == 1 < line.cells == sum(bool(cell.strip()) for cell in cells)


def _find_header(lines: list[str], names: Collection[str], tabs: bool) -> tuple[int, str]:
    """How many lines come before the header, and its delimiter."""
    filled = [(n, line) for n, line in enumerate(lines) if line.strip(",;\t|\r\n ")]
    readings = [_as_header(line, names) for _, line in filled]
    for (number, line), this, below in zip(filled, readings, [*readings[1:], None], strict=False):
        if this and number and _is_row(this, lines[number - 1]):
            break
        if this and not (below and _is_title(this, below)):
            return number, "\t" if tabs and this.delimiter not in line else this.delimiter
    # The likeliest header is the first line with several cells, since a title has one.
    number, line = max(
        filled, key=lambda pair: bool(_TWO_CELLS.search(pair[1][:1000])), default=(0, "")
    )
    raise LineError(
        number + 1,
        f"expected a header with a column such as prompt, text or messages, or one that "
        f"data.columns names; found {brief(line.strip())}. Plain text is read from a .txt file",
    )


def _split(lines: Iterator[str], before: int, delimiter: str, spaced: bool) -> Iterator[_Run]:
    """The first run is the header alone."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line, room = before + 1, 0
    starts, rows = run = _Run([], [])
    try:
        for cells in reader:
            starts.append(line)
            rows.append(cells)
            line = before + reader.line_num + 1
            if (room := room - len("".join(cells)) - len(cells) - 16) < 0:
                yield run
                starts, rows = run = _Run([], [])
                room = BLOCK_BYTES
    except csv.Error as error:
        problem = TOO_LARGE if "field limit" in str(error) else f"not valid CSV: {error}"
        raise LineError(line, f"{problem}; check the quotes") from None
    if rows:
        yield run


def _body(
    runs: Iterator[_Run],
    header: list[str],
    all_rows: Callable[[], Iterator[list[str]]],
    doubt: _Doubt,
) -> Iterator[_Run]:
    """Without blank rows, repeated headers, and a last row that adds up the others."""
    has_columns, after_blank = sum(map(bool, header)) > 1, False
    total: tuple[int, list[str]] | None = None  # Held back while it may be the last row.
    last_note: tuple[int, str] | None = None

    def keep_total(line: int, cells: list[str]) -> None:
        doubt(line, f"is kept, though {brief(','.join(cells))} may be a spreadsheet's total")

    for run in runs:
        firsts = {cells[0].strip() if cells else "" for cells in run.rows}
        if not (total or after_blank or firsts & {"", header[0]} or totals.any_label(firsts)):
            last_note = None
            yield run
            continue
        kept = _Run([], [])
        for line, cells in zip(*run, strict=True):
            stripped = [cell.strip() for cell in cells]
            if not any(stripped):
                after_blank = True
            elif stripped != header:
                if total:
                    keep_total(*total)
                    kept.add(*total)
                total = (line, cells) if has_columns and totals.resembles(stripped) else None
                if not total:
                    kept.add(line, cells)
                after_blank &= has_columns and not total and not any(stripped[1:])
                last_note = (last_note or (line, cells[0])) if after_blank else None
        if kept.rows:
            yield kept
    if total and totals.adds_up(total[1], all_rows()):
        doubt(total[0], "is skipped: it is the total of the rows above")
    elif total:
        keep_total(*total)
        yield _Run([total[0]], [total[1]])
    elif last_note:
        doubt(last_note[0], f"is kept, though {brief(last_note[1])} may be a note under the table")
