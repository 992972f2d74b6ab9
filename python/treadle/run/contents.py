"""What a run's folder holds: its checkpoints, its exports, and the files that are its own."""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle.errors import InputError, naming
from treadle.run.checksums import NAME as CHECKSUMS
from treadle.run.folder import LOCK, LOGS, is_run

RECIPE, HISTORY = "recipe.yaml", "history.jsonl"
EXPORTED, EXPORTED_FILES = "exported.json", "exported_files.json"
EXPORTS = ("model", "adapter")
RECORDS = (EXPORTED, EXPORTED_FILES, RECIPE, HISTORY, "trace.json", *LOGS)


def kept_checkpoints(run: Path) -> dict[int, Path]:
    """By step, oldest first. A folder that cannot be read is not taken for an empty one."""
    with naming(folder := run / "checkpoints"), suppress(FileNotFoundError, NotADirectoryError):
        names = [(re.fullmatch(r"step-(\d+)", path.name), path) for path in folder.iterdir()]
        return dict(sorted((int(match[1]), path) for match, path in names if match))
    return {}


def checkpoint_digest(checkpoint: Path) -> str | None:
    with suppress(FileNotFoundError):
        return hashlib.sha256((checkpoint / CHECKSUMS).read_bytes()).hexdigest()
    return None


def read_record(file: Path) -> dict[str, Any]:
    """Empty if the file is missing or spoilt."""
    with naming(file), suppress(FileNotFoundError, ValueError, TypeError):
        return dict(json.loads(file.read_bytes()))
    return {}


def require_current_export(run: Path) -> None:
    """A finished run that was extended, and then stopped, still has its earlier model."""
    exported, kept = read_record(run / EXPORTED).get("step"), kept_checkpoints(run)
    if not kept or not isinstance(exported, int) or (newest := max(kept)) < exported:
        return
    digest = read_record(run / EXPORTED_FILES).get("checkpoint")
    if newest > exported or digest not in (None, checkpoint_digest(kept[newest])):
        raise InputError(
            f"the model of {run} is that of step {exported}, but the run has since trained to step "
            f"{newest}; finish it, name {kept[newest]} for the newest weights, or name "
            f"{run / 'model'} for the earlier ones"
        )


def belongs_to_run(file: Path) -> bool:
    file = file.resolve()
    if file.name in (*RECORDS, LOCK) and is_run(file.parent):
        return True
    is_stored = file.suffix != ".jsonl" and file.exists()
    own = ("checkpoints", *EXPORTS, "base") if is_stored else ("checkpoints",)
    return any(folder.name in own and is_run(folder.parent) for folder in file.parents)
