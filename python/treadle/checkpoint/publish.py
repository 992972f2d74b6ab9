"""An export's upload to the hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, errors

from treadle.base.errors import InputError
from treadle.checkpoint.card import CARD, is_unedited
from treadle.model.adapter import ADAPTER_CONFIG
from treadle.model.folders import is_model_file


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The hub client lets its HTTP library's own errors through.
        status = getattr(getattr(error, "response", None), "status_code", None)
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        if status in (401, 403) or isinstance(error, errors.LocalTokenNotFoundError):
            reason = "log in with `hf auth login`, with a token that may write there"
        raise InputError(f"--push-to-hub {name}: {reason}") from error


class Repository:
    def __init__(self, name: str, *, public: bool) -> None:
        """Makes it if need be. One that is there already keeps its visibility."""
        self._api = api = huggingface_hub.HfApi()
        with _explaining(name):
            self.name = api.create_repo(name, private=not public, exist_ok=True).repo_id
            self._info = api.model_info(self.name)
        if self._info.private == public:
            is_now, change = ("private", "leave out") if public else ("public", "add")
            raise InputError(
                f"{self.name} exists and is {is_now}; {change} --public, or choose another name"
            )

    def upload(self, folder: Path) -> str:
        """In one commit, which also takes out the files of an earlier model. Returns its page."""
        files = {str(f.relative_to(folder)): f for f in sorted(folder.rglob("*")) if f.is_file()}
        there = [each.rfilename for each in self._info.siblings or ()]
        stale = [
            name for name in there if name not in files and is_model_file(name.partition("/")[0])
        ]
        with _explaining(self.name):
            if CARD in there and not is_unedited(Path(self._api.hf_hub_download(self.name, CARD))):
                files.pop(CARD, None)
            added = [CommitOperationAdd(name, _content(file)) for name, file in files.items()]
            self._api.create_commit(
                self.name,
                [*added, *map(CommitOperationDelete, stale)],
                commit_message="Upload with treadle",
            )
        return f"{self._api.endpoint}/{self.name}"


def _content(file: Path) -> Path | bytes:
    """An adapter names a local base by its path, which is nobody else's business."""
    config = json.loads(file.read_bytes()) if file.name == ADAPTER_CONFIG else {}
    if not config.get("base_model_name_or_path", "").startswith("/"):
        return file
    return json.dumps(config | {"base_model_name_or_path": None}, indent=2).encode()
