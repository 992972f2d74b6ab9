"""Rows from Parquet. Arrow writes their JSON, a column at a time, exactly as `serialize` would."""

import itertools
from array import array
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import pyarrow
import pyarrow.parquet
from pyarrow import compute, types

from treadle.base.errors import InputError
from treadle.data.records import Block, serialize

_BATCH_BYTES, _BATCH_ROWS = 1 << 17, 1024
_TEXT = pyarrow.large_binary()
_ESCAPED = b'\\"' + bytes(range(32))  # The backslash first, since the other escapes bring one.
# Texts in pieces, which are joined as late as can be: arrays, and bytes that all the texts share.
_Parts = list[Any]


def read_parquet(stream: IO[bytes], path: Path, *, json_as_text: bool) -> Iterator[Block]:
    try:
        # With a buffer, a column is read page by page however large its row group is.
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)
        if json_as_text:
            as_text = pyarrow.schema(map(_without_json, file.schema_arrow))
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            fitting = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
            size = min(max(fitting, 1), _BATCH_ROWS)
            for batch in file.iter_batches(size, row_groups=[index], use_threads=False):
                if batch.num_rows and batch.num_columns:
                    columns = (batch.cast(as_text) if json_as_text else batch).columns
                    parts = _objects(batch.schema.names, columns)
                    rows = _content(_joined(*parts, b"\n")).split(b"\n")[:-1]
                    yield Block(rows, [0] * len(rows), header=batch.schema.names)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{path}: not a readable Parquet file: {error}") from None


def _as_json(values: Any) -> _Parts:
    """They join to null for a value that is null."""
    kind = values.type
    if types.is_string(kind) or types.is_large_string(kind):
        return [b'"', _escaped(values.cast(_TEXT)), b'"']
    if _is_json(kind):  # Outside its strings, a line break is only spacing.
        return [compute.replace_substring(values.storage.cast(_TEXT), b"\n", b" ")]
    if types.is_integer(kind) or types.is_boolean(kind):
        return [values.cast(pyarrow.large_string()).cast(_TEXT)]
    if types.is_struct(kind) and kind.num_fields:
        parts = _objects([field.name for field in kind], values.flatten())
    elif types.is_list(kind) or types.is_large_list(kind):
        parts = _lists(values)
    else:
        parts = [_array([serialize(_without_nulls(value)) for value in values.to_pylist()])]
    if values.null_count:
        return [compute.if_else(values.is_valid(), _joined(*parts), _scalar(None))]
    return parts


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _without_json(field: Any) -> Any:
    """The field, with strings where it has values of the JSON type."""
    kind = field.type
    if types.is_struct(kind):
        return field.with_type(pyarrow.struct(map(_without_json, kind)))
    if types.is_list(kind) or types.is_large_list(kind):
        return field.with_type(pyarrow.large_list(_without_json(kind.value_field)))
    return field.with_type(kind.storage_type) if _is_json(kind) else field


def _escaped(texts: Any) -> Any:
    content = _content(texts)
    for byte in _ESCAPED:
        if byte in content:
            texts = compute.replace_substring(texts, bytes([byte]), serialize(chr(byte))[1:-1])
    return texts


def _objects(names: list[str], columns: list[Any]) -> _Parts:
    """Parquet gives every struct the fields of all the others, as nulls, so those are left out."""
    parts: _Parts = []
    for name, column in dict(zip(names, columns, strict=True)).items():
        field = [b", " + serialize(name) + b": ", *_as_json(column)]
        parts += [compute.coalesce(_joined(*field), _scalar(b""))] if column.null_count else field
    if isinstance(parts[0], bytes):
        return [b"{" + parts[0][2:], *parts[1:], b"}"]
    return [compute.binary_replace_slice(_joined(*parts), 0, 2, b"{"), b"}"]


def _lists(values: Any) -> _Parts:
    offsets = values.offsets
    first, end = offsets[0], offsets[-1].as_py()
    items = _joined(*_as_json(values.values[first.as_py() : end]))
    if items.null_count:
        items = compute.coalesce(items, _scalar(b"null"))
    lists = type(values).from_arrays(compute.subtract(offsets, first), items)
    return [b"[", compute.binary_join(lists, _scalar(b", ")), b"]"]


def _joined(*parts: Any) -> Any:
    """Null where a part is."""
    arguments: list[Any] = []
    for shared, run in itertools.groupby(parts, lambda part: isinstance(part, bytes)):
        pieces = list(run)
        arguments += [_scalar(b"".join(pieces))] if shared else pieces
    if len(arguments) == 1:
        return arguments[0]
    return compute.binary_join_element_wise(*arguments, _scalar(b""))


def _array(texts: list[bytes]) -> Any:
    """`pyarrow.array` and `pyarrow.scalar` would import pandas, if it is installed."""
    bounds = array("q", itertools.accumulate(map(len, texts), initial=0))
    buffers = [None, pyarrow.py_buffer(bounds), pyarrow.py_buffer(b"".join(texts))]
    return pyarrow.Array.from_buffers(_TEXT, len(texts), buffers)


@lru_cache(1024)
def _scalar(text: bytes | None) -> Any:
    return (pyarrow.nulls(1, _TEXT) if text is None else _array([text]))[0]


def _content(texts: Any) -> bytes:
    """The bytes of all the texts, end to end."""
    _, offsets, data = texts.buffers()
    if not len(texts) or data is None:
        return b""
    bounds = memoryview(offsets).cast("B")[8 * texts.offset :][: 8 * len(texts) + 8].cast("q")
    return bytes(memoryview(data)[bounds[0] : bounds[-1]])


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
