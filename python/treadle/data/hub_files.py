"""The files of a hub data set. `datasets` chooses them, and the choice is kept for offline use."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle.base import hub
from treadle.base.errors import InputError, suggest
from treadle.base.files import writing_file

# Options of a card that change how its files are read, with the values that change nothing.
_READING = {"field": None, "names": None, "skiprows": None, "sample_by": "line"}
_FORMATS = ("json", "csv", "parquet", "text")


def download_data(name: str, default_split: str, commits: dict[str, str]) -> list[Path]:
    """Of OWNER/NAME[@REVISION][:[CONFIG/]SPLIT], at the repository's entry in `commits`.

    It gains one if there is none.
    """
    import huggingface_hub

    named, _, choice = name.partition(":")
    repo, _, revision = named.partition("@")
    config, _, split = (choice or default_split).rpartition("/")
    key = f"datasets/{named}"
    with hub.explaining(named):
        commit = commits[key] = commits.get(key) or _commit(repo, revision or "main")
        record = _record("files", repo, commit, config, split)
        files = _recall(record) or _remember(record, _choose(repo, commit, config, split))
        download = huggingface_hub.hf_hub_download
        return [Path(download(repo, file, repo_type="dataset", revision=commit)) for file in files]


def _commit(repo: str, revision: str) -> str:
    """The last that was seen serves while the hub is out of reach."""
    import huggingface_hub
    from huggingface_hub import errors

    if hub.COMMIT.fullmatch(revision):
        return revision
    record = _record("commit", repo, revision)
    try:
        found = huggingface_hub.dataset_info(repo, revision=revision).sha
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise
    except Exception:  # The hub client lets its HTTP library's own errors through.
        if not (found := _recall(record)):
            raise
        return str(found)
    return str(_remember(record, found))


def _choose(repo: str, commit: str, config: str, split: str) -> list[str]:
    import datasets

    # Otherwise it tells another server than the hub of the data set's name.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        names = datasets.get_dataset_config_names(repo, revision=commit)
        if config and config not in names and names != ["default"]:
            raise InputError(f"{repo} has no config {config}{suggest(config, names)}")
        # Where the card names no configs, a folder serves as one.
        part = {"name": config or None} if not config or config in names else {"data_dir": config}
        builder = datasets.load_dataset_builder(repo, revision=commit, **part)
    except InputError:
        raise
    except (ValueError, RuntimeError, FileNotFoundError) as error:
        if "Config name is missing" in str(error):
            problem = f"has the configs {', '.join(names[:40])}; write {repo}:CONFIG/{split}"
            raise InputError(f"{repo} {problem}") from None
        raise InputError(f"{repo}: {str(error).splitlines()[0]}") from None

    options = [
        key for key, usual in _READING.items() if getattr(builder.config, key, usual) != usual
    ]
    if options or builder.name not in _FORMATS:
        how = f"with the option {options[0]}" if options else f"as {builder.name}"
        raise InputError(
            f"{repo} is read {how}, which treadle does not do; "
            "load it with `datasets`, and save it with to_parquet"
        )
    splits = {str(name): urls for name, urls in builder.config.data_files.items()}
    if split not in splits:
        raise InputError(f"{repo} has no split {split}{suggest(split, splits)}")
    return [url.partition(f"@{commit}/")[2] for url in splits[split]]


def _record(*key: str) -> Path:
    from huggingface_hub import constants

    name = hashlib.sha256(json.dumps(key).encode()).hexdigest()
    return Path(constants.HF_ASSETS_CACHE, "treadle", f"{name}.json")


def _recall(record: Path) -> Any:
    with suppress(OSError, ValueError):
        return json.loads(record.read_bytes())
    return None


def _remember(record: Path, value: Any) -> Any:
    with suppress(InputError), writing_file(record) as file:  # A shared cache may be read-only.
        json.dump(value, file)
    return value
