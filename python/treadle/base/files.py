"""Reading text as people save it, and writing so that a crash leaves the old or the new, whole."""

import errno
import io
import json
import math
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TextIO

from treadle.base.errors import InputError, naming

NOT_UTF8 = 'not UTF-8 text; save the file as UTF-8, which Excel calls "CSV UTF-8"'
_DESCRIPTOR = re.compile(r"/dev/std(out|err)|/(?:dev|proc/self)/fd/(\d+)")


def as_text(stream: IO[bytes], errors: str = "strict") -> io.TextIOWrapper:
    """UTF-8, UTF-16 or UTF-32, with the line ends as they are. Others cannot be told apart."""
    encoding = json.detect_encoding(stream.read(4))
    stream.seek(0)
    return io.TextIOWrapper(stream, encoding, errors, newline="")


def decode(data: bytes, name: object) -> str:
    try:
        return as_text(io.BytesIO(data)).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: {NOT_UTF8}") from None


def read_text(path: Path) -> str:
    with naming(path):
        data = path.read_bytes()
    return decode(data, path)


def parse_json(text: str, name: object, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"{name}, line {first_line + error.lineno - 1}"
        raise InputError(f"{where}: not valid JSON: {error.msg} (column {error.colno})") from None
    except (RecursionError, ValueError):
        raise InputError(f"{name}, line {first_line}: a value is too deep or too long") from None


def parse_object(data: bytes, name: object) -> dict[str, Any]:
    """The content of a JSON file that holds one object."""
    value = parse_json(decode(data, name), name)
    if not isinstance(value, dict):
        raise InputError(f"{name}: expected a JSON object")
    return value


def json_line(record: dict[str, Any]) -> str:
    """One line of strict JSON in ASCII, with null for a number that is not finite."""
    try:
        return json.dumps(record, allow_nan=False, default=str) + "\n"
    except ValueError:
        return json.dumps(_finite(record), default=str) + "\n"


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def _beside(path: Path, suffix: str) -> Path:
    """Not by process id, which in a container is the same at every start."""
    return path.with_name(f".{path.name[:50]}.{os.urandom(4).hex()}.{suffix}")


def copy_access(old: Path, new: Path) -> None:
    """Gives `new` the mode and the group of `old`, if that exists."""
    with suppress(FileNotFoundError, NotADirectoryError):
        status = old.stat()
        with suppress(OSError):  # The user is not in that group, or the file system has none.
            os.chown(new, -1, status.st_gid)
        if stat.S_IMODE(new.stat().st_mode) != stat.S_IMODE(status.st_mode):
            new.chmod(stat.S_IMODE(status.st_mode))


def _copy_access_within(old: Path, new: Path) -> None:
    """Weights that are sharded differently take after any of the earlier ones."""
    for written in new.rglob("*"):
        earlier = old / written.relative_to(new)
        if written.suffix == ".safetensors" and not earlier.exists():
            earlier = next(earlier.parent.glob("*.safetensors"), earlier)
        if written.is_file():
            copy_access(earlier, written)


@contextmanager
def writing_file(path: Path) -> Iterator[TextIO]:
    """A file that takes the place of `path` when the block ends without an error."""
    if inherited := _DESCRIPTOR.fullmatch(str(path)):
        # Opened anew, a file would get a position of its own, and the shell's would not move.
        number = int(inherited[2] or (1 if inherited[1] == "out" else 2))
        with naming(f"cannot write {path}"):
            stream = open(number, "w", encoding="utf-8", closefd=False)  # noqa: SIM115
        with stream:
            yield stream
        return
    if path.is_char_device() or path.is_fifo():
        with path.open("a", encoding="utf-8") as stream:
            yield stream
        return
    path = path.resolve()
    partial = _beside(path, "partial")
    with naming(f"cannot write {path}"):
        if path.is_dir():
            raise InputError("it is a folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        stream = partial.open("w", encoding="utf-8")
    try:
        with stream:
            copy_access(path, partial)
            yield stream
        sync(partial)
        partial.replace(path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def writing_folder(
    path: Path, replacing: Callable[[str], bool] | None = None, like: Path | None = None
) -> Iterator[Path]:
    """An empty folder that takes the place of `path` when the block ends without an error.

    `path` must be absent or empty by then, unless `replacing` tells which of its entries may go.
    The others are carried over, where the block has written nothing of their name. The folder and
    its files get the modes of those that they replace, or of those in `like`.
    """
    path = path.resolve()
    # A mount point cannot be replaced, and the user's shell is standing in the working folder.
    fill = (path.is_mount() or path == Path.cwd()) and not any(path.iterdir())
    partial = _beside(path / "new" if fill else path, "partial")
    try:
        with naming(f"cannot write {path}"):
            partial.mkdir(parents=True)
            usual, like = partial.stat().st_mode, like or path
            if like.exists():
                partial.chmod(usual & ~0o077)  # Until its files have their modes.
            yield partial
            if like.exists():
                _copy_access_within(like, partial)
                copy_access(like, partial)
            for written in [*partial.rglob("*"), partial]:
                sync(written)
            if fill:
                for written in list(partial.iterdir()):
                    written.rename(path / written.name)
            elif replacing and path.exists():
                _replace_folder(path, partial, replacing)
            else:
                partial.rename(path)
            sync(partial.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _replace_folder(old: Path, new: Path, may_go: Callable[[str], bool]) -> None:
    def left_behind(folder: str, names: list[str]) -> list[str]:
        return [n for n in names if Path(folder) == old and (may_go(n) or (new / n).exists())]

    shutil.copytree(old, new, True, left_behind, _link_or_copy, dirs_exist_ok=True)
    aside = old.rename(_beside(old, "replaced"))
    try:
        new.rename(old)
    except OSError:
        aside.rename(old)
        raise
    sync(old.parent)
    remove_folder(aside)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
        sync(Path(target))


def remove_folder(path: Path) -> None:
    """Renames first, so that half a folder is never left under the name."""
    if path.exists():
        _remove(path.rename(_beside(path, "removed")))


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        with suppress(OSError):  # A folder that was made read-only would keep its files.
            path.chmod(0o700)
        shutil.rmtree(path)
    else:
        path.unlink()


def remove_leftovers(folder: Path) -> None:
    """Clears what a killed writer left in a folder that the caller has locked."""
    for aside in list(folder.glob(".*.replaced")):
        original = folder / aside.name[1:].rsplit(".", 2)[0]
        remove_folder(aside) if original.exists() else aside.rename(original)
    for path in [*folder.glob(".*.partial"), *folder.glob(".*.removed")]:
        _remove(path)
