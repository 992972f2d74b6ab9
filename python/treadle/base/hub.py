"""The Hugging Face hub: its ids, its errors, and those of a model's files that are needed."""

import errno
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from treadle.base.errors import InputError

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w./-]+)?(:[\w./+-]+)?")
DATA_FILE = re.compile(r".*\.(jsonl|ndjson|json|csv|tsv|txt|parquet)(\.gz)?", re.IGNORECASE)
COMMIT = re.compile("[0-9a-f]{40}")
_CACHE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)


def is_hub_id(name: str, base: Path = Path()) -> bool:
    """Whether `name` has the form of an id and nothing under `base` suggests a path."""
    if not _HUB_ID.fullmatch(name) or DATA_FILE.fullmatch(name):
        return False
    return not (base / name.split("/")[0]).exists()


@contextmanager
def explaining(name: str) -> Iterator[None]:
    """Turns the hub client's errors into advice."""
    from huggingface_hub import constants, errors

    try:
        yield
    except InputError:
        raise
    except errors.GatedRepoError as error:
        raise InputError(
            f"{name} is gated: accept its terms on the hub, then log in with `hf auth login`"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{name}: the hub has no such branch, tag or commit") from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(
            f"{name} is neither on this disk nor on the hub; check the name, "
            "and if it is private log in with `hf auth login`"
        ) from error
    except Exception as error:  # The hub client lets its HTTP library's own errors through.
        if isinstance(error, OSError) and error.errno in _CACHE_ERRORS:
            raise InputError(
                f"cannot store {name} in {constants.HF_HUB_CACHE}: {error.strerror}; "
                "make room there, or set HF_HOME to another folder"
            ) from error
        if constants.HF_HUB_OFFLINE:
            raise InputError(
                f"{name} is not on this disk, and HF_HUB_OFFLINE forbids the hub; unset it, "
                "or fetch the files with `hf download` where it can be reached and give their path"
            ) from error
        reason = " ".join(str(error).split()).split(". ")[0][:200] or type(error).__name__
        raise InputError(
            f"{name} is not on this disk and could not be fetched from the hub ({reason}); "
            "check the name and the connection, or give a local path"
        ) from error


def without_revision(name: str) -> str:
    return name.partition("@")[0]


def download_model(name: str, patterns: Sequence[str], commits: dict[str, str]) -> Path:
    """The cached folder of OWNER/NAME or OWNER/NAME@REVISION, holding its files that match.

    It is taken at its entry in `commits`, or else gains one.
    """
    import huggingface_hub

    repo, _, revision = name.partition("@")
    with explaining(name):
        folder = Path(
            huggingface_hub.snapshot_download(
                repo, allow_patterns=list(patterns), revision=commits.get(name) or revision or None
            )
        )
    if COMMIT.fullmatch(folder.name):
        commits[name] = folder.name
    return folder
