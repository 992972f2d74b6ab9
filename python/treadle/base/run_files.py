"""The names in a run's folder, and how to tell a run, its checkpoints and its own files."""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle.base.errors import InputError, naming

STATE = "run_state.json"
LOCK = "treadle.lock"  # It stays when the run ends, and so also marks the folder as a run's.
LOGS = (
    METRICS := "metrics.jsonl",
    SAMPLES := "samples.jsonl",
    EVAL_SAMPLES := "eval_samples.jsonl",
)
LOGGERS = "loggers.json"
CHECKSUMS = "checksums.json"
RECIPE, HISTORY = "recipe.yaml", "history.jsonl"
EXPORTED, EXPORTED_FILES = "exported.json", "exported_files.json"
EXPORTS = ("model", "adapter")
REFERENCE_SCORES = "reference.jsonl"
RECORDS = (
    EXPORTED,
    EXPORTED_FILES,
    RECIPE,
    HISTORY,
    REFERENCE_SCORES,
    LOGGERS,
    "trace.json",
    *LOGS,
)


def is_run(folder: Path) -> bool:
    """People delete a lock file after a crash, so a checkpoint is proof too."""
    return (folder / LOCK).is_file() or any(folder.glob(f"checkpoints/step-*/{STATE}"))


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
    record = read_record(run / EXPORTED_FILES)
    last, digest = record.get("last_step", exported), record.get("last", record.get("checkpoint"))
    if not kept or not isinstance(last, int) or (newest := max(kept)) < last:
        return
    if newest > last or digest not in (None, checkpoint_digest(kept[newest])):
        raise InputError(
            f"the model of {run} is that of step {exported}, but the run has since trained to step "
            f"{newest}; finish it, name {kept[newest]} for the newest weights, or name "
            f"{run / 'model'} for the earlier ones"
        )


def exported_checkpoint(run: Path) -> Path | None:
    """The one that model/ was made from, if that is still kept."""
    checkpoint = kept_checkpoints(run).get(read_record(run / EXPORTED).get("step", 0))
    digest = checkpoint and checkpoint_digest(checkpoint)
    is_same = read_record(run / EXPORTED_FILES).get("checkpoint", digest) == digest
    return checkpoint if is_same else None


def belongs_to_run(file: Path) -> bool:
    file = file.resolve()
    if file.name in (*RECORDS, LOCK) and is_run(file.parent):
        return True
    is_stored = file.suffix != ".jsonl" and file.exists()
    own = ("checkpoints", *EXPORTS, "base") if is_stored else ("checkpoints",)
    return any(folder.name in own and is_run(folder.parent) for folder in file.parents)
