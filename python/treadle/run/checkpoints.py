"""Checkpoints: folders that hold all that resuming or exporting needs, and check themselves."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel, ValidationError

from treadle.errors import InputError
from treadle.files import parse_object, sync, writing_folder
from treadle.model.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, is_adapter, write_base
from treadle.model.folders import is_model_file
from treadle.model.source import Source
from treadle.progress import note
from treadle.recipe import StoredDType
from treadle.run.checksums import find_damage, write_checksums
from treadle.run.contents import kept_checkpoints
from treadle.run.folder import STATE
from treadle.run.identity import Identity

if TYPE_CHECKING:
    from treadle.parallel.models import Trainer

# docs/compatibility.md describes the format, and how it may change.
FORMAT_VERSION = 2


class DamagedError(InputError):
    pass


class State(BaseModel):
    format_version: int = FORMAT_VERSION
    step: int = 0
    position: int = 0
    """The number of rows taken, over all epochs."""
    num_tokens: int = 0
    export_dtype: StoredDType | None = None
    hub_commits: dict[str, str] = {}
    identity: Identity


def save_checkpoint(run: Path, state: State, trainer: "Trainer", source: Source) -> Path:
    path = run / "checkpoints" / f"step-{state.step:06}"
    with writing_folder(path, replacing=lambda _: True) as partial:
        trainer.save_state(partial)
        if source.has_adapters:
            write_base(partial / "adapter", source.base_name)
        source.write_files(partial)
        (partial / STATE).write_text(state.model_dump_json(indent=2) + "\n", "utf-8")
        write_checksums(partial)
    sync(run)
    return path


def read_checkpoint(path: Path) -> State:
    content = {}
    with suppress(OSError, InputError):
        content = parse_object((path / STATE).read_bytes(), STATE)
    version = content.get("format_version", FORMAT_VERSION)
    other = f"has format version {version}, and this treadle reads version {FORMAT_VERSION}"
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


def export_checkpoint(
    checkpoint: Path, folder: Path, dtype: StoredDType | None, *, again: bool = False
) -> None:
    """Writes the model, merged, as transformers loads it. `again` replaces an earlier export."""
    from treadle import engine

    with writing_folder(folder, replacing=is_model_file if again else None) as partial:
        engine.export_checkpoint(checkpoint, partial, dtype=dtype)
        Source(checkpoint.absolute()).write_files(partial)


def export_adapter(checkpoint: Path, folder: Path, *, again: bool = False) -> None:
    """Writes the adapter, as peft loads it."""
    if not is_adapter(checkpoint / "adapter"):
        raise InputError(f"the checkpoint {checkpoint} has no adapter: its run did not use LoRA")
    with writing_folder(folder, replacing=is_model_file if again else None) as partial:
        for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
            shutil.copyfile(checkpoint / "adapter" / name, partial / name)
        Source(checkpoint.absolute()).write_files(partial)
