"""checksums.json, by which a checkpoint proves its files. Every format version has it."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash

from treadle.base.errors import InputError, naming
from treadle.base.files import parse_object
from treadle.base.run_files import CHECKSUMS

_HASH = "xxh3_64"
_THREADS = 8


def _checksum(path: Path) -> str:
    digest, block = xxhash.xxh3_64(), memoryview(bytearray(1 << 18))
    with path.open("rb", buffering=0) as stream:
        while size := stream.readinto(block):
            digest.update(block[:size])
    return digest.hexdigest()


def write_checksums(folder: Path) -> None:
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    with ThreadPoolExecutor(_THREADS) as pool:
        names = (str(file.relative_to(folder)) for file in files)
        listed = dict(zip(names, pool.map(_checksum, files), strict=True))
    (folder / CHECKSUMS).write_text(json.dumps({_HASH: listed}, indent=2) + "\n")


def find_damage(folder: Path, required: str, *, only_required: bool = False) -> str | None:
    """What is wrong with the first bad file, if any. One named `required` must be listed.

    A file that is there and cannot be read may be sound, so that is an error and no damage.
    """

    def check(name: str) -> str | None:
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            return f"{CHECKSUMS} points outside its folder, to {name}"
        with naming(f"cannot read {folder / name}"):
            if not (folder / name).is_file():
                return f"{name} is missing"
            same = _checksum(folder / name) == listed[name]
        return None if same else f"{name} is not as it was written"

    with naming(f"cannot read {folder / CHECKSUMS}"):
        if not (folder / CHECKSUMS).is_file():
            return f"{CHECKSUMS} is missing"
        data = (folder / CHECKSUMS).read_bytes()
    try:
        listed: Any = parse_object(data, CHECKSUMS).get(_HASH)
    except InputError as error:
        return str(error)
    if not isinstance(listed, dict) or required not in listed:
        return f"{CHECKSUMS} is not as it was written"
    with ThreadPoolExecutor(_THREADS) as pool:
        return next(filter(None, pool.map(check, [required] if only_required else listed)), None)
