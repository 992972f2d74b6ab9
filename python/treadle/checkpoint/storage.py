"""Checkpoints: folders that check themselves, and hold all that a run needs but LoRA's base."""

from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from treadle.base.errors import InputError, naming
from treadle.base.files import parse_object, sync, writing_folder
from treadle.base.progress import note
from treadle.base.run_files import LOCK, STATE, kept_checkpoints
from treadle.checkpoint.best import Best
from treadle.checkpoint.checksums import find_damage, write_checksums
from treadle.checkpoint.identity import Identity
from treadle.model import format2
from treadle.model.adapter import write_base
from treadle.model.distributed import Trainer
from treadle.model.pins import Pins
from treadle.model.source import Source
from treadle.recipe.sections import StoredDType

# docs/internals/checkpoints.md describes the format, and how it may change.
FORMAT_VERSION = 3


class DamagedError(InputError):
    pass


class State(Pins):
    format_version: int = FORMAT_VERSION
    step: int = 0
    position: int = 0
    """The number of rows taken, over all epochs."""
    num_tokens: int = 0
    export_dtype: StoredDType | None = None
    best: Best | None = None
    identity: Identity


def save_checkpoint(run: Path, state: State, trainer: Trainer, source: Source) -> Path:
    path = run / "checkpoints" / f"step-{state.step:06}"
    previous = next(reversed(kept_checkpoints(run).values()), None)
    with writing_folder(path, replacing=lambda _: True, like=previous) as partial:
        trainer.call("save_state", partial, with_base=source.base_may_go)
        if source.has_adapters:
            write_base(partial / "adapter", source.base)
        source.write_files(partial)
        (partial / STATE).write_text(state.model_dump_json(indent=2) + "\n", "utf-8")
        write_checksums(partial)
    sync(run)
    return path


def _stored_state(checkpoint: Path) -> dict[str, Any]:
    """Unchecked, and in the current format if it was in an earlier one."""
    content = {}
    with naming(f"cannot read {checkpoint / STATE}"), suppress(FileNotFoundError, InputError):
        content = parse_object((checkpoint / STATE).read_bytes(), STATE)
    if content.get("format_version") == 2 and isinstance(identity := content.get("identity"), dict):
        digests = {
            k: f"{format2.PREFIX}{identity[k]}" for k in ("model", "adapter") if identity.get(k)
        }
        # The lock file is made at a run's first start, and never written to.
        first = min(p.stat().st_mtime for p in (checkpoint, *checkpoint.parents[1].glob(LOCK)))
        content |= {"format_version": 3, "identity": identity | digests}
        content |= {"began": datetime.fromtimestamp(first), "began_in_format_2": True}
    return content


def stored_pins(run: Path) -> Pins:
    """Those of the newest checkpoint whose state is sound, or else new ones."""
    for checkpoint in reversed(kept_checkpoints(run).values()):
        if not find_damage(checkpoint, STATE, only_required=True):
            with suppress(ValidationError):
                return Pins.model_validate(_stored_state(checkpoint))
    return Pins()


def read_checkpoint(path: Path) -> State:
    content = _stored_state(path)
    version = content.get("format_version", FORMAT_VERSION)
    other = f"has format version {version}, and this treadle reads versions 2 to {FORMAT_VERSION}"
    # The checksums come first, since the version is as easily damaged as any other byte.
    if damage := find_damage(path, STATE):
        also = f"; it {other}" * (version != FORMAT_VERSION)
        raise DamagedError(f"the checkpoint {path} is damaged: {damage}{also}")
    if version != FORMAT_VERSION:
        raise InputError(f"the checkpoint {path} {other}; upgrade treadle")
    try:
        return State.model_validate(content)
    except ValidationError:
        raise DamagedError(f"the checkpoint {path} is damaged: {STATE} is incomplete") from None


def latest_checkpoint(run: Path) -> tuple[Path, State] | None:
    """The newest sound checkpoint. Damaged ones are named, and are an error if none is sound."""
    damaged: list[str] = []
    for path in reversed(kept_checkpoints(run).values()):
        try:
            state = read_checkpoint(path)
        except DamagedError as error:
            damaged.append(str(error))
            continue
        for message in damaged:
            note(f"{message}; using {path.name} instead")
        return path, state
    if damaged:
        raise InputError(f"{'; '.join(damaged)}; there is no other to use")
    return None
