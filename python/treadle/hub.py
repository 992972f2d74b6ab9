"""Models and data sets from the Hugging Face hub: only the files that are needed, never pickles."""

import errno
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from treadle.errors import InputError

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(:[\w./-]+)?")
DATA_FILE = re.compile(r".*\.(jsonl|ndjson|json|csv|tsv|parquet)(\.gz)?", re.IGNORECASE)
_CACHE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)


def is_hub_id(name: str, base: Path = Path()) -> bool:
    """Whether `name` has the form of an id and nothing under `base` suggests a path."""
    if not _HUB_ID.fullmatch(name) or DATA_FILE.fullmatch(name):
        return False
    return not (base / name.split("/")[0]).exists()


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        yield
    except InputError:
        raise
    except errors.GatedRepoError as error:
        raise InputError(
            f"{name} is gated: accept its terms on the hub, then log in with `hf auth login`"
        ) from error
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


def download_model(name: str, patterns: Sequence[str], commit: str | None = None) -> Path:
    """The cached folder of a model, holding those of its files that match."""
    import huggingface_hub

    with _explaining(name):
        fetch = huggingface_hub.snapshot_download
        return Path(fetch(name, allow_patterns=list(patterns), revision=commit))


def download_data(name: str, default_split: str) -> list[Path]:
    """The files of OWNER/NAME, OWNER/NAME:SPLIT or OWNER/NAME:SUBSET/SPLIT."""
    import huggingface_hub

    repo, _, choice = name.partition(":")
    subset, _, split = (choice or default_split).rpartition("/")
    with _explaining(repo):
        listing = huggingface_hub.list_repo_files(repo, repo_type="dataset")
        files = sorted(f for f in listing if DATA_FILE.fullmatch(f) and "dataset_info" not in f)
        in_split = re.compile(rf"(^|[/_.-]){re.escape(split)}([/.-]|_\d)")
        chosen = [f for f in files if in_split.search(f) and f.startswith(subset and f"{subset}/")]
        if not chosen and not choice and split == "train" and len(files) == 1:
            chosen = files
        if len({PurePosixPath(file).parent for file in chosen}) != 1:
            raise InputError(
                f"{repo} has {'several subsets with' if chosen else 'no'} split {split}; write "
                f"{repo}:SUBSET/SPLIT. Its data files are: {', '.join((chosen or files)[:12])}"
            )
        return [
            Path(huggingface_hub.hf_hub_download(repo, file, repo_type="dataset"))
            for file in chosen
        ]
