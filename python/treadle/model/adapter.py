"""Folders in peft's format: finding one, and the base model that it was trained on."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from treadle.base import hub
from treadle.base.errors import InputError
from treadle.base.files import parse_object
from treadle.base.run_files import is_run, require_current_export
from treadle.model.digest import tensor_shapes
from treadle.recipe.sections import StoredDType

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE_RECORD = "base_model.json"
_NAME = "base_model_name_or_path"


class Base(BaseModel):
    """What an adapter says of its base. peft's own file holds the name and the revision."""

    name: str = ""
    """A hub id or an absolute folder."""
    revision: str | None = None
    digest: str | None = None
    """Of the base's tensors and config, as they are stored."""
    config: dict[str, Any] = {}
    """The changes that model.config made."""
    quantize: Literal["nf4"] | None = None
    new_tokens: list[str] = []
    export_dtype: StoredDType | None = None
    """If a merged model does not take that of the base's files."""


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def find_adapter(name: str, commits: dict[str, str], *, weights: bool = True) -> Path:
    """The peft folder of a hub id, a path or a run."""
    folder = Path(name).expanduser()
    if hub.is_hub_id(name):
        files = [ADAPTER_CONFIG, BASE_RECORD, *[ADAPTER_WEIGHTS] * weights]
        folder = hub.download_model(name, files, commits)
    elif is_run(folder):
        require_current_export(folder)
        folder /= "adapter"
        if not is_adapter(folder):
            raise InputError(
                f"the run {name} did not use LoRA, or has not finished; "
                "`treadle export --adapter` gives the adapter of a checkpoint"
            )
    if not folder.is_dir():
        raise InputError(f"{name}: no such adapter folder")
    if not is_adapter(folder):
        raise InputError(f"{name} is not an adapter: it has no {ADAPTER_CONFIG}")
    if weights and not (folder / ADAPTER_WEIGHTS).is_file():
        raise InputError(f"{name} has no {ADAPTER_WEIGHTS}; pickled ones (.bin) are never loaded")
    return folder


def read_base(folder: Path) -> Base:
    config, record = (
        parse_object(file.read_bytes(), file) if file.exists() else {}
        for file in (folder / ADAPTER_CONFIG, folder / BASE_RECORD)
    )
    named = {"name": config.get(_NAME) or "", "revision": config.get("revision")}
    try:
        return Base.model_validate(record | named)
    except ValidationError as error:
        key = error.errors()[0]["loc"][0]
        raise InputError(f"the adapter {folder} gives its base's {key} wrongly") from None


def saved_vocabulary(folder: Path) -> int | None:
    """The rows of any embedding or head that the adapter holds whole."""
    file, tables = folder / ADAPTER_WEIGHTS, ("embed_tokens.weight", "wte.weight", "lm_head.weight")
    shapes = tensor_shapes(file).items() if file.is_file() else ()
    return next(
        (s[0] for name, s in shapes if name.endswith(tables) and isinstance(s, list) and s), None
    )


def find_base(folder: Path) -> str:
    """The base that peft would fetch. A run's random base moves with the run."""
    base, run = read_base(folder), folder.resolve().parent
    if run.parent.name == "checkpoints":
        run = run.parents[1]
    if not base.name or "\0" in base.name:
        raise InputError(f"{folder / ADAPTER_CONFIG} has no {_NAME}")
    is_lost = Path(base.name).name == "base" and not Path(base.name).exists()
    if is_lost and is_run(run) and (run / "base").is_dir():
        return str(run / "base")
    is_pinned = base.revision and hub.is_hub_id(base.name)
    return f"{base.name}@{base.revision}" if is_pinned else base.name


def write_base(folder: Path, base: Base) -> None:
    file = folder / ADAPTER_CONFIG
    config = parse_object(file.read_bytes(), file) | {_NAME: base.name, "revision": base.revision}
    file.write_text(json.dumps(config, indent=2) + "\n")
    if base.digest:
        record = base.model_dump_json(exclude={"name", "revision"}, indent=2)
        (folder / BASE_RECORD).write_text(record + "\n", "utf-8")
