"""From a YAML file or built-in name, and key=value overrides, to checked settings."""

import copy
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from treadle.base import hub
from treadle.base.errors import InputError, brief, suggest
from treadle.base.files import read_text
from treadle.recipe import yaml_text
from treadle.recipe.given import is_given
from treadle.recipe.schema import Origin, Recipe
from treadle.recipe.sections import (
    KEYS,
    SECTIONS,
    TASK_PREFIX,
    YAML_SUFFIXES,
    LoraSettings,
    Section,
    Settings,
    TuningSettings,
)

S = TypeVar("S", bound=Settings)
T = TypeVar("T", bound=Section)
_Given = str | os.PathLike[str] | Mapping[str, Any]
# Those of TRL's arguments that have another name here.
TRL_NAMES = {
    "activation_checkpointing": "train.recompute",
    "adam_beta1": "optimizer.betas",
    "adam_beta2": "optimizer.betas",
    "adam_epsilon": "optimizer.eps",
    "bf16": "model.dtype",
    "chat_template_path": "data.chat_template",
    "dataset_name": "data.path",
    "dataset_text_field": "data.columns",
    "eval_dataset": "data.eval_path",
    "eval_steps": "train.eval_every",
    "gradient_accumulation_steps": "train.batch_size",
    "gradient_checkpointing": "train.recompute",
    "learning_rate": "optimizer.lr",
    "lr_scheduler_type": "optimizer.schedule",
    "load_best_model_at_end": "train.keep_best",
    "modules_to_save": "model.lora",
    "load_in_4bit": "model.quantize",
    "max_prompt_length": "data.max_length",
    "max_seq_length": "data.max_length",
    "max_steps": "train.steps",
    "model_name_or_path": "model.path",
    "num_train_epochs": "train.epochs",
    "output_dir": "output",
    "packing": "data.pack_length",
    "peft_config": "model.lora",
    "per_device_train_batch_size": "train.batch_size",
    "quantization_config": "model.quantize",
    "environment_factory": "grpo.environment",
    "reward_funcs": "grpo.reward",
    "save_steps": "train.save_every",
    "shuffle_dataset": "data.shuffle",
    "teacher_model_name_or_path": "distill.teacher",
    "train_dataset": "data.path",
}
_CODE = ("grpo.reward", "grpo.tools", "grpo.environment", "grpo.agent")


def built_in_recipes(folder: str = "recipes") -> dict[str, Path]:
    return {path.stem: path for path in sorted((Path(__file__).parents[1] / folder).glob("*.yaml"))}


def built_in_text(name: str) -> str:
    """A built-in recipe as one file, with the settings of its bases written in."""
    text = read_text(path := built_in_recipes()[name])
    if "extends" not in yaml_text.parse(text, name):
        return text
    tree = dict.fromkeys(("task", "output")) | _read(path, None, name, [], {})
    return "".join(re.findall(r"(?m)^#.*\n", text)) + yaml_text.dump(tree)


def _read(
    path: Path, base: Path | None, name: object, children: list[Path], places: dict[str, str]
) -> dict[str, Any]:
    """A file's settings over those that it `extends`. Without a `base`, paths stay as written.

    `places` gains the file and line of each key.
    """
    if path.is_file() and path.stat().st_size > 4 * yaml_text.MAX_CHARACTERS:
        raise InputError(f"{name} is too large to be a recipe; data is named in one, as data.path")
    content = yaml_text.parse(text := read_text(path), name)
    if not isinstance(content, dict):
        raise InputError(f"{name}: a recipe is a mapping with keys such as task, model and data")
    for key, line in yaml_text.key_lines(text).items():
        places.setdefault(key, f"{name}, line {line}")
    return _extended(content, path, base, name, children, places)


def _extended(
    content: dict[str, Any],
    path: Path,
    base: Path | None,
    name: object,
    children: list[Path],
    places: dict[str, str],
) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    parent = content.pop("extends", None)
    for key, value in content.items():
        assign(tree, str(key), value, base)
    if parent is None:
        return tree

    built_in, children = built_in_recipes() | built_in_recipes("recipes/bases"), [*children, path]
    if not isinstance(parent, str) or "\0" in parent:
        raise InputError(f"{name}: extends={brief(parent)}: should be a file or a built-in recipe")
    if parent in built_in:
        file, base = built_in[parent], base and Path()
    elif (file := _absolute(parent, path.parent)).is_file():
        base = file.parent
    else:
        hint = suggest(parent, built_in)
        raise InputError(f"{name}: extends {parent}, which is not a file or a built-in{hint}")
    if any(child.is_file() and file.samefile(child) for child in children):
        raise InputError(f"{name}: extends {parent}, which leads back to it")
    inherited = _read(file, base, parent, children, places)
    if any(tree.get("train", {}).get(key) for key in ("steps", "epochs")):
        for key in ("steps", "epochs"):
            inherited.get("train", {}).pop(key, None)
    return inherited | {key: _merged(inherited.get(key), value) for key, value in tree.items()}


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict) and new):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def plain(value: Any) -> Any:
    """A program's value as a file would give it."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, os.PathLike):  # Path drops the ./ that tells it from a hub id.
        return str(_absolute(os.fspath(value), Path()))
    return value.item() if getattr(value, "shape", None) == () else value


def load_recipe(recipe: _Given, overrides: Sequence[str] = ()) -> Recipe:
    """Reads a file, a built-in recipe or a dict, applies `key=value` overrides and checks it."""
    overrides = [overrides] if isinstance(overrides, str) else overrides
    if not (isinstance(overrides, Sequence) and all(isinstance(o, str) for o in overrides)):
        raise InputError(f'overrides={brief(overrides)} should be a list of "key=value" texts')
    if not isinstance(recipe, str | os.PathLike | Mapping):
        raise InputError(f"recipe={brief(recipe)} should be a dict, a file or a built-in name")
    return load_with(recipe, parse_overrides(overrides))


def _find(recipe: str | os.PathLike[str]) -> tuple[Path, Path]:
    """Its file, and the folder that its paths start from."""
    path, built_in = _absolute(os.fspath(recipe), Path()), built_in_recipes()
    if path.exists() and not path.is_dir():
        return path, path.parent
    if str(recipe) not in built_in:
        raise InputError(
            f"{recipe} is not a file or a built-in recipe{suggest(str(recipe), built_in)}"
        )
    return built_in[str(recipe)], Path()


def load_with(recipe: _Given, parsed: Mapping[str, Any]) -> Recipe:
    """`parsed` are overrides, by dotted key."""
    places: dict[str, str] = {}
    with _placing(places):
        if isinstance(recipe, Mapping):
            path, tree = None, _extended(plain(recipe), Path(), Path(), "the recipe", [], places)
        else:
            path, base = _find(recipe)
            tree = _read(path, base, recipe, [], places)
    written = _by_key(copy.deepcopy(tree))
    for key, value in parsed.items():
        other = {"train.steps": "train.epochs", "train.epochs": "train.steps"}.get(key)
        if other and value is not None and other not in parsed:
            assign(tree, other, None, Path())
        assign(tree, key, value, Path())
        for known in [known for known in places if _within(known, key) or _within(key, known)]:
            del places[known]
    with _placing(places):
        loaded = validate(Recipe, tree)
    overridden = frozenset(check_key(key) for key in parsed if key not in SECTIONS)
    loaded._origin = Origin(path, written, overridden, loaded.by_key())
    return loaded


def _by_key(tree: dict[str, Any]) -> dict[str, Any]:
    sections = ((name, tree.get(name) or {}) for name in SECTIONS)
    return {f"{name}.{key}": value for name, section in sections for key, value in section.items()}


def _within(key: str, outer: str) -> bool:
    return f"{key}.".startswith(f"{outer}.")


@contextmanager
def _placing(places: dict[str, str]) -> Iterator[None]:
    """Puts its file and line before a message that opens with a key."""
    try:
        yield
    except InputError as error:
        key = re.split("[ =;]", str(error).removeprefix("unknown setting "))[0]
        if key not in places:
            raise
        raise InputError(f"{places[key]}: {error}") from None


def recipe_text(recipe: Recipe) -> str:
    """Every setting as YAML, with absolute paths, so that it runs from anywhere."""
    model = dict.fromkeys(("path", "init", "config")) | recipe.model.model_dump()
    return yaml_text.dump({"task": None, "output": None} | recipe.model_dump() | {"model": model})


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    parsed: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise InputError(
                f"{override!r} is not an override; write key=value, as in train.steps=10"
            )
        # To YAML, *.jsonl is an alias and `try #2` has a comment. One value has no use for either.
        is_text = re.match(r"[*#]|[^'\"[{].*\s#", text)
        value = text if is_text else yaml_text.parse(text, override)
        if key in SECTIONS and isinstance(value, dict):
            parsed |= {f"{key}.{inner}": item for inner, item in value.items()}
        else:
            parsed[key] = value
    return parsed


def check_key(key: str) -> str:
    """The setting that a dotted key names or, like model.config.vocab_size, reaches into."""
    setting = ".".join(key.split(".")[:2])
    if setting in KEYS:
        return setting
    section, _, leaf = setting.rpartition(".")
    misplaced = [known for known in KEYS if known.endswith(f".{leaf}")]
    if leaf in TRL_NAMES:
        hint = f"; did you mean {TRL_NAMES[leaf]}?"
    elif misplaced:
        hint = f"; did you mean {' or '.join(misplaced)}?"
    elif section in SECTIONS:
        # Without the section, which would make any two of its keys look alike.
        own = [known.partition(".")[2] for known in KEYS if known.startswith(f"{section}.")]
        hint = suggest(leaf, own).replace("did you mean ", f"did you mean {section}.")
    else:
        hint = suggest(section or leaf, ["task", "output", *SECTIONS])
    raise InputError(f"unknown setting {key}{hint}")


def assign(tree: dict[str, Any], key: str, value: Any, base: Path | None) -> None:
    """Sets a dotted key, or each key of a section, with paths taken as relative to `base`."""
    if key in SECTIONS:
        if not isinstance(value, dict | None):
            raise InputError(f"{key} is a section and takes a mapping, not {brief(value)}")
        for inner, item in (value or {}).items():
            assign(tree, f"{key}.{inner}", item, base)
        return
    check_key(key)
    *parents, leaf = key.split(".")
    for parent in parents:
        if not isinstance(tree.get(parent), dict):
            tree[parent] = {}
        tree = tree[parent]
    tree[leaf] = _locate(key, value, base) if base else value


def _absolute(path: str, base: Path) -> Path:
    # Path.expanduser raises on an unknown user, and Path.resolve would follow a link to a file.
    return Path(os.path.abspath(base / os.path.expanduser(path)))  # noqa: PTH100, PTH111


def _locate(key: str, value: Any, base: Path) -> Any:
    if key in _CODE and isinstance(value, list):
        return [_locate(key, item, base) for item in value]
    if key == "data.path" and isinstance(value, list):
        return [
            each | {"path": _locate(key, each.get("path"), base)}
            if isinstance(each, dict) and "path" in each
            else _locate(key, each, base)
            for each in value
        ]
    if not isinstance(value, str) or value in ("", "None", "none") or is_given(value):
        return value
    if key in _CODE:
        file, _, function = value.rpartition(":")
        is_file = file.endswith(".py") or "/" in file
        return f"{_absolute(file, base)}:{function}" if is_file else value
    if key in ("model.path", "model.adapter", "distill.teacher", "data.path", "data.eval_path"):
        if value.startswith(TASK_PREFIX) or hub.is_hub_id(value, base):
            return value
    elif key == "cluster.gpu":
        if not value.endswith(YAML_SUFFIXES):
            return value
    elif key not in ("output", "data.chat_template"):
        return value
    return str(_absolute(value, base))


def validate(schema: type[S], tree: dict[str, Any]) -> S:
    try:
        return schema.model_validate({"data": {}} | tree)
    except ValidationError as errors:
        raise InputError(_explain(errors)) from None


def validate_section(schema: type[T], name: str, values: dict[str, Any]) -> T:
    """Checks a Python call's arguments as the recipe's keys that they stand for."""
    try:
        return schema.model_validate(values)
    except ValidationError as errors:
        raise InputError(_explain(errors, name)) from None


def _explain(errors: ValidationError, *section: str) -> str:
    error = errors.errors()[0]
    place = [*section, *map(str, error["loc"])]
    in_lora = place[:2] == ["model", "lora"]
    key = ".".join(place[: 3 if in_lora else 2])
    if place[:2] == ["data", "path"] and len(place) > 2:
        return "data.path should be a path, or a list of such as {path: a.jsonl, weight: 3}"
    if place[:2] == ["data", "columns"] and len(place) > 2:
        return f'data.columns.{place[2]} should be a column, a "pattern", {{text: ...}} or null'
    if error["type"] == "missing":
        return f"the recipe does not set {key}"
    if error["type"] == "extra_forbidden":
        known = (LoraSettings if in_lora else TuningSettings).model_fields
        return f"unknown setting {key}{suggest(place[-1].removeprefix('lora_'), known)}"
    if error["type"] == "value_error":
        return error["msg"].removeprefix("Value error, ")
    problem = error["msg"].replace("Input should", "should").replace("a valid", "a")
    if error["type"] == "string_type" and isinstance(error["input"], int | float):
        problem += "; put it in quotes"
    if key == "model.lora":
        problem = "should be a mapping such as {rank: 8}, or {} for the defaults"
    return f"{key}={brief(error['input'])}: {problem.replace('a integer', 'an integer')}"
