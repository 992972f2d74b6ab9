"""Digests that tell models apart by every tensor, however the tensors are spread over files."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash

from treadle.base.errors import InputError, naming

_THREADS, _BLOCK, _LARGEST_HEADER = 8, 1 << 20, 100_000_000


def digest_of(value: object) -> str:
    """Of anything that JSON holds."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def tensors_digest(files: Sequence[Path]) -> str:
    """Of the names, types, shapes and bytes of all the tensors in these safetensors files."""
    tensors = [(name, file, entry) for file in files for name, entry in _entries(file).items()]
    with ThreadPoolExecutor(_THREADS) as pool:
        return digest_of(sorted(pool.map(lambda tensor: _describe(*tensor), tensors)))


def tensor_shapes(file: Path) -> dict[str, Any]:
    return {name: entry.get("shape") for name, entry in _entries(file).items()}


def _entries(file: Path) -> dict[str, dict[str, Any]]:
    with naming(file), file.open("rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        try:
            header = json.loads(stream.read(min(size, _LARGEST_HEADER)))
            return {
                name: entry | {"bytes": range(*(8 + size + at for at in entry["data_offsets"]))}
                for name, entry in header.items()
                if name != "__metadata__"
            }
        except (ValueError, RecursionError, AttributeError, KeyError, TypeError):
            is_pointer = size.to_bytes(8, "little") == b"version "
            cause = (
                "a Git LFS pointer: run git lfs pull" if is_pointer else "not a safetensors file"
            )
            raise InputError(f"it is cut short, or is {cause}") from None


def _describe(name: str, file: Path, entry: Mapping[str, Any]) -> tuple[str, str]:
    digest = xxhash.xxh3_128(repr([entry.get("dtype"), entry.get("shape")]).encode())
    with naming(file), file.open("rb", buffering=0) as stream:
        span = entry["bytes"]
        for start in range(span.start, min(span.stop, file.stat().st_size), _BLOCK):
            digest.update(os.pread(stream.fileno(), min(_BLOCK, span.stop - start), start))
    return name, digest.hexdigest()
