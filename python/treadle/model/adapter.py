"""Folders in peft's format: finding one, and the base model that it names."""

import json
from pathlib import Path

from treadle import hub
from treadle.errors import InputError
from treadle.files import parse_object
from treadle.run.contents import note_stale_export
from treadle.run.folder import is_run

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_BASE = "base_model_name_or_path"


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def find_adapter(name: str) -> Path:
    """The peft folder of a hub id, a path or a run."""
    folder = Path(name).expanduser()
    if hub.is_hub_id(name):
        folder = hub.download_model(name, [ADAPTER_CONFIG, ADAPTER_WEIGHTS])
    elif is_run(folder):
        note_stale_export(folder)
        folder /= "adapter"
        if not folder.is_dir():
            raise InputError(
                f"the run {name} did not use LoRA, or has not finished; "
                "`treadle export --adapter` gives the adapter of a checkpoint"
            )
    if not folder.is_dir():
        raise InputError(f"{name}: no such adapter folder")
    if not is_adapter(folder):
        raise InputError(f"{name} is not an adapter: it has no {ADAPTER_CONFIG}")
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise InputError(f"{name} has no {ADAPTER_WEIGHTS}; pickled ones (.bin) are never loaded")
    return folder


def read_base(folder: Path) -> str:
    file = folder / ADAPTER_CONFIG
    base = parse_object(file.read_bytes(), file).get(_BASE)
    if not isinstance(base, str) or not base or "\0" in base:
        raise InputError(f"{file} has no {_BASE}")
    return base


def find_base(folder: Path) -> str:
    """A run's random base moves with the run."""
    base, run = read_base(folder), folder.resolve().parent
    is_lost = Path(base).name == "base" and not Path(base).exists()
    return str(run / "base") if is_lost and is_run(run) and (run / "base").is_dir() else base


def write_base(folder: Path, base: str) -> None:
    file = folder / ADAPTER_CONFIG
    config = parse_object(file.read_bytes(), file) | {_BASE: base}
    file.write_text(json.dumps(config, indent=2) + "\n")
