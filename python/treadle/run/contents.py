"""What a run's folder holds: its checkpoints, its exports, and the files that are its own."""

import json
import re
from contextlib import suppress
from pathlib import Path

from treadle.files import writing_file
from treadle.progress import note
from treadle.run.folder import LOCK, LOGS, is_run

_EXPORTED = "exported.json"
_FILES = ("recipe.yaml", "trace.json", *LOGS, LOCK, _EXPORTED)


def kept_checkpoints(run: Path) -> dict[int, Path]:
    """By step, oldest first."""
    names = ((re.fullmatch(r"step-(\d+)", path.name), path) for path in run.glob("checkpoints/*"))
    return dict(sorted((int(match[1]), path) for match, path in names if match))


def mark_exported(run: Path, checkpoint: Path) -> None:
    with writing_file(run / _EXPORTED) as file:
        json.dump({"step": int(checkpoint.name.removeprefix("step-"))}, file)


def note_stale_export(run: Path) -> None:
    """A finished run that was extended, and then stopped, still has its earlier model."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        exported = json.loads((run / _EXPORTED).read_bytes())["step"]
        if (newest := max(kept_checkpoints(run))) > exported:
            note(
                f"warning: the model of {run} is that of step {exported}, but the run has gone on "
                f"to step {newest}; finish it, or use `treadle export`"
            )


def belongs_to_run(file: Path) -> bool:
    file = file.resolve()
    if file.name in _FILES and is_run(file.parent):
        return True
    is_stored = file.suffix != ".jsonl" and file.exists()
    own = ("checkpoints", "model", "adapter", "base") if is_stored else ("checkpoints",)
    return any(folder.name in own and is_run(folder.parent) for folder in file.parents)
