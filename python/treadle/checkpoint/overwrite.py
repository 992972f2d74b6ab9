"""`--overwrite`: what of an earlier run goes. Files that are not the run's own stay."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from treadle.base.errors import InputError
from treadle.base.files import remove_folder
from treadle.base.run_files import EXPORTS, RECIPE, RECORDS, kept_checkpoints
from treadle.checkpoint.card import CARD, is_unedited
from treadle.model.folders import is_model_file


def _own_entries(run: Path) -> list[Path]:
    """The checkpoints come after the exports, so that a crash midway leaves a run that resumes."""
    exported = (entry for name in (*EXPORTS, "base") for entry in (run / name).glob("*"))
    others = (*(name for name in RECORDS if name != RECIPE), "report.html", "comparison.html")
    return [
        *(
            entry
            for entry in exported
            if is_model_file(entry.name) or (entry.name == CARD and is_unedited(entry))
        ),
        *kept_checkpoints(run).values(),
        *run.glob("tensorboard/events.out.tfevents.*.treadle"),
        *(run / name for name in others if (run / name).exists()),
    ]


def require_inputs_elsewhere(run: Path, inputs: Iterable[Path | None]) -> None:
    doomed = [entry.resolve() for entry in _own_entries(run)]
    for path in filter(None, inputs):
        own = path.resolve()
        if any(
            own.is_relative_to(entry) or entry.parent == own != run.resolve() for entry in doomed
        ):
            raise InputError(
                f"--overwrite would remove {path}, which this run reads; choose another output"
            )


def clear_run(run: Path) -> None:
    for entry in _own_entries(run):
        remove_folder(entry) if entry.is_dir() else entry.unlink()
    for name in (*EXPORTS, "base", "tensorboard"):
        with suppress(OSError):  # It holds files of the user's, or is not there.
            (run / name).rmdir()
