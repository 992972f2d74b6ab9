"""An export's model card. It is meant to be published, so it takes no text that a user typed."""

import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from treadle.base.errors import InputError
from treadle.base.files import remove_leftovers, writing_file
from treadle.base.progress import note
from treadle.base.run_files import EXPORTS, METRICS, RECIPE, STATE, exported_checkpoint, read_record
from treadle.checkpoint.history import settings_until, shapes_weights
from treadle.model.adapter import read_base
from treadle.model.digest import digest_of
from treadle.recipe.loading import load_recipe
from treadle.recipe.schema import Recipe

CARD = "README.md"
_SEAL = "\n<!-- treadle {} -->\n"
_ALWAYS = ("train.batch_size", "train.seed", "optimizer.lr")
_TYPED = ("data.columns", "data.chat_template_kwargs")
# The keys whose texts are choices, or names within the model.
_CHOICES = (
    *("dtype", "quantize", "lora", "new_tokens", "indexer_loss", "schedule", "loss_type"),
    *("scale_rewards", "aggregation", "importance_sampling_level"),
)
_RESULT = re.compile(r"(initial_eval_|eval_)?(loss|reward|mean_token_accuracy|rewards/accuracies)")


def is_unedited(card: Path) -> bool:
    """Whether it is a card of ours, as it was written."""
    with suppress(OSError, UnicodeError):
        text = card.read_text("utf-8")
        return text == _sealed(text.rpartition(_SEAL.partition("{")[0])[0])
    return False


def _sealed(text: str) -> str:
    return text + _SEAL.format(digest_of(text)[:16])


def write_cards(run: Path, checkpoint: Path) -> None:
    """For the run's own exports. A card that the user has written or edited stays."""
    for folder in filter(Path.is_dir, map(run.joinpath, EXPORTS)):
        remove_leftovers(folder)
        if not (folder / CARD).exists() or is_unedited(folder / CARD):
            write_card(folder, run, checkpoint, is_adapter=folder.name == "adapter")


def hand_over_card(folder: Path, run: Path, checkpoint: Path, *, is_adapter: bool) -> None:
    """For an export elsewhere. It takes a card that the user has edited for those weights."""
    own = run / ("adapter" if is_adapter else "model") / CARD
    if own.is_file() and not is_unedited(own):
        if exported_checkpoint(run) == checkpoint:
            shutil.copyfile(own, folder / CARD)
            return
        note(f"{own} is about other weights than {checkpoint.name}, so a new card is written")
    write_card(folder, run, checkpoint, is_adapter=is_adapter)


def write_card(folder: Path, run: Path, checkpoint: Path, *, is_adapter: bool) -> None:
    try:
        recipe = load_recipe(run / RECIPE)
    except InputError:  # A checkpoint can be exported without the rest of its run.
        return
    text = _sealed("\n".join(_lines(recipe, run, checkpoint, is_adapter)))
    if not is_unedited(folder / CARD) or (folder / CARD).read_text("utf-8") != text:
        with writing_file(folder / CARD) as file:
            file.write(text)


def _public(name: str | None, state: Mapping[str, Any]) -> str | None:
    """Its id, if the run fetched it from the hub."""
    fetched = {
        re.split("[@:]", key)[0].removeprefix("datasets/") for key in state.get("hub_commits", {})
    }
    own = re.split("[@:]", name or "")[0]
    return own if own in fetched else None


def _lines(recipe: Recipe, run: Path, checkpoint: Path, is_adapter: bool) -> Iterator[str]:
    state, adapted = read_record(checkpoint / STATE), read_base(checkpoint / "adapter")
    base = (
        _public(adapted.name or recipe.model.path, state)
        if recipe.model.init == "pretrained"
        else None
    )
    sets = list(
        dict.fromkeys(filter(None, (_public(each.path, state) for each in recipe.data.sources)))
    )
    library = "peft" if is_adapter else "transformers"
    head = {"library_name": library, "pipeline_tag": "text-generation", "base_model": base}
    head_lists = {"datasets": sets, "tags": ["treadle", recipe.task]}
    yield f"---\n{yaml.safe_dump({k: v for k, v in (head | head_lists).items() if v})}---\n"
    origin = base or ("a local model" if recipe.model.init == "pretrained" else "random weights")
    yield f"# {'A LoRA adapter' if is_adapter else 'A model'} trained from {origin}\n"
    yield (
        f"It was trained with treadle, by `task: {recipe.task}`, for {state['step']:,} steps and "
        f"{state['num_tokens']:,} tokens{' of ' + ', '.join(sets) if sets else ''}. "
        f"The {library} library loads it."
    )
    if base and (commit := adapted.revision or state["hub_commits"].get(recipe.model.path)):
        yield f"The base was taken at commit `{commit}`. Its licence applies."
    if results := _results(run, state["step"]):
        yield "\n## Results\n\n| figure | value |\n| --- | --- |"
        yield from (f"| {name} | {value:.4g} |" for name, value in results.items())
    *earlier, last = settings_until(run, state["step"]) or [recipe.by_key()]
    shown = _settings(recipe, last, state)
    settings = yaml.safe_dump(shown, sort_keys=False, default_flow_style=None)
    yield f"\n## Settings\n\n```yaml\n{settings}```"
    varied = {key for each in earlier for key in each if last.get(key) != each[key]}
    if names := ", ".join(f"`{key}`" for key in sorted(varied) if shapes_weights(key)):
        yield f"\nEarlier steps had another {names}."


def _settings(
    recipe: Recipe, values: Mapping[str, Any], state: Mapping[str, Any]
) -> dict[str, Any]:
    changed = {*recipe.changed(), *(k for k, v in recipe.by_key().items() if values.get(k) != v)}
    shown: dict[str, Any] = {"task": recipe.task}
    for key, value in values.items():
        if value is None or not (key in changed or key in _ALWAYS):
            continue
        is_safe = key.endswith(_CHOICES) or '"' not in json.dumps(value)
        if key in ("grpo.reward", "grpo.tools"):
            value, is_safe = [name.rpartition(":")[2] for name in value], True
        elif key == "distill.teacher":
            is_safe = bool(_public(value, state))
        if (
            is_safe
            and not key.startswith(_TYPED)
            and (shapes_weights(key) or key == "distill.teacher")
        ):
            section, name = key.split(".")
            shown.setdefault(section, {})[name] = value
    return shown


def _results(run: Path, step: int) -> dict[str, float]:
    titles = {
        "initial_eval_": "Held-out {}, before training",
        "eval_": "Held-out {}",
        None: "Training {}, in the last step",
    }
    results = {}
    with suppress(OSError, ValueError), (run / METRICS).open("rb") as log:
        for line in log:
            if not line.startswith((b'{"step": 1,', b'{"step": %d,' % step)):
                continue
            metrics = json.loads(line)
            for key, value in metrics.items():
                found = _RESULT.fullmatch(key)
                if (
                    found
                    and value is not None
                    and (metrics["step"] == step or found[1] == "initial_eval_")
                ):
                    results[titles[found[1]].format(f"`{found[2]}`")] = value
    return results
