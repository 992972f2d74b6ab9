"""The model that a run began with, which a resumed run can mostly do without."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.base.errors import InputError
from treadle.base.progress import note
from treadle.checkpoint import storage
from treadle.model.pins import Pins
from treadle.model.source import Source
from treadle.recipe.schema import Recipe


def open_source(recipe: Recipe, stored: Mapping[str, Any], pins: Pins) -> Source:
    """The newest checkpoint stands in if the model has gone, or model.path names a checkpoint.

    `stored` has the settings of the run that is resumed, if any.
    """
    run, model = Path(recipe.output), recipe.model
    same_config = stored.get("model.config") == model.config
    if (
        same_config
        and model.path
        and Path(model.path).parent.resolve() == run.resolve() / "checkpoints"
    ):
        wanted = None if stored["model.path"] == model.path else Path(model.path).name
        return _stand_in(recipe, pins, "model.path is this run's own checkpoint", wanted)
    try:
        return Source.from_settings(recipe, pins)
    except InputError as error:
        if not (same_config and model.path and stored["model.path"] == model.path):
            raise
        return _stand_in(recipe, pins, str(error))


def _stand_in(recipe: Recipe, pins: Pins, reason: str, wanted: str | None = None) -> Source:
    if recipe.needs.first_weights:
        raise InputError(
            f"{reason}, and grpo.beta needs the model that the run began with; "
            "name that in model.path, or set grpo.beta=0"
        )
    latest = storage.latest_checkpoint(Path(recipe.output))
    assert latest
    folder = latest[0].absolute()
    if wanted not in (None, folder.name):
        raise InputError(
            f"model.path names {wanted}, but this run resumes from {folder.name}; to go back, "
            "move the later checkpoints away, or choose another output"
        )
    # As a source of random weights, it gives the config and the tokenizer alone.
    model = recipe.model.model_copy(update={"path": str(folder), "config": {}, "init": "random"})
    source = Source.from_settings(recipe.model_copy(update={"model": model}), pins.model_copy())
    try:
        source.stand_in()
    except InputError:
        raise InputError(
            f"{reason}, and a LoRA checkpoint needs the base that it was trained on; "
            "name that in model.path"
        ) from None
    source.pins = pins
    note(f"{reason}; going on from {folder.name} alone")
    return source
