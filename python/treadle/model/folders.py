"""Model folders: which files make one, and finding that of a path, a run or a hub id."""

import glob
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from treadle.base import hub
from treadle.base.errors import InputError
from treadle.base.files import parse_object
from treadle.base.run_files import is_run, require_current_export
from treadle.model.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_RECORD, is_adapter

CONFIG, GENERATION = "config.json", "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
# What travels with the weights, besides config.json.
SIDE_FILES = [
    *("tokenizer.json", TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "tokenizer.model", GENERATION),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    "chat_template.json",  # Where older multimodal models keep their template.
]
# In the order in which transformers looks. The last two are a LoRA checkpoint's copy of its base.
_ENTRY_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("model.base.safetensors", "model.safetensors.index.base.json"),
)


def is_model_file(name: str) -> bool:
    """Whether an export may have written what has this name, and not the user."""
    weights = (*_ENTRY_FILES[:2], "model-?????-of-?????.safetensors", ADAPTER_WEIGHTS)
    configs = (CONFIG, ADAPTER_CONFIG, BASE_RECORD)
    patterns = (*weights, *configs, *(pattern.partition("/")[0] for pattern in SIDE_FILES))
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def is_adapter_alone(folder: Path, name: str) -> bool:
    """As in transformers, a local folder may hold its base too, and a hub repository may not."""
    return is_adapter(folder) and (hub.is_hub_id(name) or not _entry_file(folder))


def is_checkpoint(folder: Path) -> bool:
    return (folder / "optimizer.safetensors").is_file()


def lacks_base(folder: Path) -> bool:
    """Whether it is a LoRA checkpoint that only names its base."""
    return own_adapter(folder) == folder / "adapter" and not _entry_file(folder)


def own_adapter(folder: Path) -> Path | None:
    """Where a peft folder, or a checkpoint of a run with LoRA, has its adapter."""
    if is_checkpoint(folder) and is_adapter(folder / "adapter"):
        return folder / "adapter"
    return folder if is_adapter(folder) else None


def side_files(folder: Path) -> dict[str, bytes]:
    found = (file for pattern in SIDE_FILES for file in folder.glob(pattern))
    return {str(file.relative_to(folder)): file.read_bytes() for file in found}


def weight_files(folder: Path) -> list[Path]:
    """Those that transformers would load, as the engine does."""
    entry = _entry_file(folder)
    names = _shards(folder, entry) if entry and entry.endswith(".json") else filter(None, [entry])
    return [folder / name for name in names]


def _entry_names(folder: Path) -> tuple[str, ...]:
    file = folder / CONFIG
    named = file.is_file() and parse_object(file.read_bytes(), file).get("transformers_weights")
    return (_within(named, file),) if isinstance(named, str) else _ENTRY_FILES


def _entry_file(folder: Path) -> str | None:
    return next((name for name in _entry_names(folder) if (folder / name).is_file()), None)


def _within(name: str, named_by: Path) -> str:
    if name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise InputError(f"{named_by} points outside its folder, to {name}")
    return name


def _shards(folder: Path, name: str) -> list[str]:
    index = folder / name
    places = parse_object(index.read_bytes(), index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(p, str) for p in places.values()):
        raise InputError(f"{index} has no weight_map from tensor names to file names")
    return sorted({_within(place, index) for place in places.values()})


def _download(name: str, commits: dict[str, str], *, weights: bool) -> Path:
    folder = hub.download_model(name, [CONFIG, ADAPTER_CONFIG, BASE_RECORD, *SIDE_FILES], commits)
    if not weights or is_adapter(folder):
        return folder
    for entry in _entry_names(folder)[:2]:
        if entry.endswith((".safetensors", ".json")):
            hub.download_model(name, [glob.escape(entry)], commits)
        if (folder / entry).is_file():
            break
    files = [str(file.relative_to(folder)) for file in weight_files(folder)]
    wanted = [glob.escape(file) for file in files if file.endswith(".safetensors")]
    return hub.download_model(name, wanted, commits) if wanted else folder


def find_model(name: str, commits: dict[str, str], *, weights: bool) -> Path:
    """A hub id is taken at its entry in `commits`, or else gains one."""
    folder = Path(name).expanduser()
    if hub.is_hub_id(name):
        folder = _download(name, commits, weights=weights)
    elif is_run(folder):
        require_current_export(folder)
        folder /= "model"
        if not (folder / CONFIG).is_file():
            raise InputError(f"the run {name} has not finished; `treadle export` gives its model")
    if not folder.is_dir():
        raise InputError(f"{name}: no such model folder")
    if is_adapter_alone(folder, name):
        return folder
    if not (folder / CONFIG).is_file():
        raise InputError(f"{name} is not a model: it has no config.json")
    if weights and not any(folder.rglob("*.safetensors")):
        raise InputError(f"{name} has no safetensors weights; pickled ones (.bin) are never loaded")
    return folder
