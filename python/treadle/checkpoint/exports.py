"""Checkpoints as folders for transformers and peft, and a run's own model/ and adapter/."""

import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path

from treadle.base.errors import InputError
from treadle.base.files import writing_file, writing_folder
from treadle.base.progress import note
from treadle.base.run_files import (
    EXPORTED,
    EXPORTED_FILES,
    checkpoint_digest,
    kept_checkpoints,
    read_record,
)
from treadle.model.adapter import is_adapter, read_base, write_base
from treadle.model.folders import is_model_file
from treadle.model.source import Source
from treadle.recipe.sections import StoredDType

EDITED = ".edited"
_Digests = dict[str, str | None]
"""By the name of each file that was written. Weights have none."""


def write_model(source: Source, folder: Path, dtype: StoredDType | None) -> None:
    """Into an empty folder: a checkpoint's model, merged, as transformers loads it."""
    from treadle import engine

    weights = source.weights(device="cpu")
    assert weights.folder
    dtype = dtype or (source.base.export_dtype if source.has_adapters else None)
    engine.export_model(
        weights.folder, weights.config, weights.engine_tuning(), folder, dtype=dtype
    )
    source.finish_export(folder)


def write_adapter(checkpoint: Path, folder: Path) -> None:
    """Into an empty folder: the adapter, as peft loads it. It needs no base."""
    from treadle import engine

    source = Source(checkpoint.absolute(), init="random")
    engine.export_adapters(json.dumps(source.config), checkpoint / "adapter", folder)
    write_base(folder, read_base(checkpoint / "adapter"))
    source.write_files(folder)


def require_adapter(checkpoint: Path) -> None:
    if not is_adapter(checkpoint / "adapter"):
        raise InputError(f"the checkpoint {checkpoint} has no adapter: its run did not use LoRA")


def export_run(run: Path, checkpoint: Path, dtype: StoredDType | None, base: str | None) -> None:
    """Writes model/, and adapter/ under LoRA, unless they are this checkpoint's already."""
    step = {"step": int(checkpoint.name.removeprefix("step-"))}
    last_step, last = max(kept_checkpoints(run).items())
    origin: dict[str, object] = {"checkpoint": checkpoint_digest(checkpoint), "dtype": dtype}
    record = read_record(run / EXPORTED_FILES)
    earlier: dict[str, _Digests] = record.get("files", {})
    is_whole = all((run / name / file).exists() for name in earlier for file in earlier[name])
    is_current = (
        is_whole and origin.items() <= record.items() and read_record(run / EXPORTED) == step
    )
    if last != checkpoint:
        origin |= {"last_step": last_step, "last": checkpoint_digest(last)}
    if is_current and origin.items() <= record.items():
        return
    writers: dict[str, Callable[[Path], None]] = {}
    if is_adapter(checkpoint / "adapter"):
        writers["adapter"] = lambda folder: write_adapter(checkpoint, folder)
    writers["model"] = lambda folder: write_model(
        Source(checkpoint.absolute(), base=base), folder, dtype
    )
    written = {
        name: _replace(run / name, write, earlier.get(name, {})) for name, write in writers.items()
    }
    for name, content in ((EXPORTED_FILES, origin | {"files": written}), (EXPORTED, step)):
        with writing_file(run / name) as file:
            json.dump(content, file)


def _replace(folder: Path, write: Callable[[Path], None], earlier: _Digests) -> _Digests:
    """A file that the user has edited stays, or is set aside if the export changes it too."""
    with writing_folder(folder, replacing=is_model_file) as partial:
        write(partial)
        written, found = _digests(partial), _digests(folder, is_model_file)
        for name, digest in found.items():
            if digest in (earlier.get(name), written.get(name)):
                continue
            (partial / name).parent.mkdir(exist_ok=True)
            stays = earlier and written.get(name) == earlier.get(name)
            shutil.copyfile(folder / name, partial / (name if stays else name + EDITED))
            if not stays:
                note(f"{folder / name} is written anew; the one that was there is {name}{EDITED}")
    return written


def _digests(folder: Path, wanted: Callable[[str], bool] = bool) -> _Digests:
    entries = (entry for entry in folder.glob("*") if wanted(entry.name))
    files = (file for entry in entries for file in (entry, *entry.glob("*")) if file.is_file())
    return {
        str(file.relative_to(folder)): None
        if ".safetensors" in file.name
        else hashlib.sha256(file.read_bytes()).hexdigest()
        for file in files
    }
