"""Tells a spreadsheet's row of totals from a row of data that only reads like one."""

import re
from collections.abc import Iterable
from decimal import Decimal

_LABEL = re.compile(
    r"(((grand|sub)[ -]?)?totals?|sum|(gesamt)?summe|gesamt(ergebnis)?"
    r"|totaal|totale|合计|合計|итого)[: ]*",
    re.IGNORECASE,
)
_LONGEST_LABEL = 20
_FIGURE = re.compile(r"[-+(]?[$€£]?-?\d[\d\s.,']{0,40}[$€£%)]?")
_NOT_DIGITS = re.compile(r"\D")


def any_label(cells: Iterable[str]) -> bool:
    return any(_LABEL.fullmatch(cell) for cell in cells if len(cell) <= _LONGEST_LABEL)


def resembles(cells: list[str]) -> bool:
    """A word such as Total, and after it only figures."""
    label, *others = filter(None, cells)
    return any_label([label]) and all(map(_FIGURE.fullmatch, others))


def adds_up(total: list[str], rows: Iterable[list[str]]) -> bool:
    """Whether each figure of `total` is the sum of two or more others. `rows` include `total`."""
    figures = {at: cell for at, cell in enumerate(total) if _FIGURE.fullmatch(cell.strip())}
    sums = {(at, point): Decimal(0) for at in figures for point in ".,"}
    counts = dict.fromkeys(figures, 0)
    for cells in rows:
        for at in figures:
            if at < len(cells) and _FIGURE.fullmatch(cells[at].strip()):
                counts[at] += bool(_number(cells[at], "."))
                for point in ".,":
                    sums[at, point] += _number(cells[at], point)
    return bool(figures) and all(
        counts[at] > 2 and any(sums[at, point] == 2 * _number(cell, point) for point in ".,")
        for at, cell in figures.items()
    )


def _number(figure: str, point: str) -> Decimal:
    whole, _, part = figure.partition(point)
    sign = "-" if "-" in figure or "(" in figure else ""
    return Decimal(f"{sign}{_NOT_DIGITS.sub('', whole)}.{_NOT_DIGITS.sub('', part)}")
