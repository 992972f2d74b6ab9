"""Model folders: which files make one, and finding that of a path, a run or a hub id."""

import re
from fnmatch import fnmatchcase
from pathlib import Path

from treadle import hub
from treadle.errors import InputError
from treadle.files import parse_object
from treadle.model.adapter import ADAPTER_CONFIG, is_adapter
from treadle.run.contents import note_stale_export
from treadle.run.folder import is_run

GENERATION, _INDEX = "generation_config.json", "model.safetensors.index.json"
# What travels with the weights, besides config.json.
SIDE_FILES = [
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "tokenizer.model", GENERATION),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
]


def is_model_file(name: str) -> bool:
    """Whether an export may have written what has this name, and not the user."""
    weights = ("model.safetensors", "model-?????-of-?????.safetensors", _INDEX)
    patterns = (*weights, *(pattern.partition("/")[0] for pattern in SIDE_FILES))
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def is_adapter_alone(folder: Path) -> bool:
    return is_adapter(folder) and not any(folder.glob("model*.safetensors*"))


def own_adapter(folder: Path) -> Path | None:
    """Where a peft folder, or a checkpoint of a run with LoRA, has its adapter."""
    if (folder / "optimizer.safetensors").is_file() and is_adapter(folder / "adapter"):
        return folder / "adapter"
    return folder if is_adapter(folder) else None


def _shards(index: Path, model: str) -> list[str]:
    """The engine checks that they are safetensors and lie within the folder."""
    places = parse_object(index.read_bytes(), f"{model}/{_INDEX}").get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(p, str) for p in places.values()):
        raise InputError(f"{model}/{_INDEX} has no weight_map from tensor names to file names")
    return sorted({place for place in places.values() if place.endswith(".safetensors")})


def _download(name: str, commits: dict[str, str], *, weights: bool) -> Path:
    patterns = ["config.json", ADAPTER_CONFIG, _INDEX, *SIDE_FILES]
    folder = hub.download_model(name, patterns, commits.get(name))
    if re.fullmatch("[0-9a-f]{40}", folder.name):
        commits[name] = folder.name
    if not weights:
        return folder
    has_shards = (folder / _INDEX).exists()
    files = _shards(folder / _INDEX, name) if has_shards else ["model.safetensors"]
    return hub.download_model(name, files, commits.get(name))


def find_model(name: str, commits: dict[str, str], *, weights: bool) -> Path:
    """A hub id is taken at its entry in `commits`, or else gains one."""
    folder = Path(name).expanduser()
    if hub.is_hub_id(name):
        folder = _download(name, commits, weights=weights)
    elif is_run(folder):
        note_stale_export(folder)
        folder /= "model"
        if not folder.is_dir():
            raise InputError(f"the run {name} has not finished; `treadle export` gives its model")
    if not folder.is_dir():
        raise InputError(f"{name}: no such model folder")
    if is_adapter_alone(folder):
        return folder
    if not (folder / "config.json").is_file():
        raise InputError(f"{name} is not a model: it has no config.json")
    if weights and not any(folder.glob("*.safetensors")):
        raise InputError(f"{name} has no safetensors weights; pickled ones (.bin) are never loaded")
    return folder
