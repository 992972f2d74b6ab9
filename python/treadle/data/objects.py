"""Rows from a program: a list of dicts, a `datasets.Dataset` or a DataFrame."""

import datetime
import decimal
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

from treadle.data.records import TOO_DEEP, faulty, serialize

_PLAIN = (
    str,
    bytes,
    int,
    float,
    datetime.date,
    datetime.time,
    datetime.timedelta,
    decimal.Decimal,
    uuid.UUID,
    PurePath,
)


def read_objects(data: Any) -> Iterator[tuple[int, bytes]]:
    rows: Iterable[Any] = data
    if hasattr(data, "itertuples") and hasattr(data, "notna"):
        names, cells = list(map(str, data.columns)), data.astype(object).where(data.notna(), None)
        rows = (dict(zip(names, row, strict=True)) for row in cells.itertuples(index=False))
    # Arrow gives every struct the fields of all the others, as nulls.
    is_arrow = hasattr(data, "features")
    for row in rows:
        try:
            yield 0, serialize(_plain(row, is_arrow))
        except RecursionError:
            yield 0, faulty(TOO_DEEP)
        except (TypeError, UnicodeError) as error:
            yield 0, faulty(str(error))


def _plain(value: Any, drops_nulls: bool) -> Any:
    if value is None or isinstance(value, _PLAIN):
        return value
    if isinstance(value, Mapping):
        kept = ((key, item) for key, item in value.items() if item is not None or not drops_nulls)
        return {key: _plain(item, drops_nulls) for key, item in kept}
    if isinstance(value, list | tuple):
        return [_plain(item, drops_nulls) for item in value]
    if hasattr(value, "tolist"):
        return _plain(value.tolist(), drops_nulls)
    raise TypeError(
        f"it holds a {type(value).__name__}, and a row takes only texts, numbers, lists and dicts"
    )
