"""The model that a run began with, which a resumed run can mostly do without."""

from contextlib import suppress
from pathlib import Path

from treadle.errors import InputError
from treadle.model.adapter import is_adapter, read_base
from treadle.model.source import Source
from treadle.progress import note
from treadle.recipe import Recipe
from treadle.recipe_file import stored_settings
from treadle.run import checkpoints
from treadle.run.contents import kept_checkpoints
from treadle.run.folder import STATE


def open_source(recipe: Recipe) -> Source:
    """The newest checkpoint stands in if the model has gone, or model.path names a checkpoint."""
    run, model = Path(recipe.output), recipe.model
    if not kept_checkpoints(run):
        return Source.from_settings(recipe)
    stored = stored_settings(run)
    same_config = stored.get("model.config") == model.config
    if (
        same_config
        and model.path
        and Path(model.path).parent.resolve() == run.resolve() / "checkpoints"
    ):
        wanted = None if stored["model.path"] == model.path else Path(model.path).name
        return _stand_in(recipe, "model.path is this run's own checkpoint", wanted)
    try:
        return Source.from_settings(recipe, _hub_commits(run))
    except InputError as error:
        if not (same_config and model.path and stored["model.path"] == model.path):
            raise
        return _stand_in(recipe, str(error))


def _hub_commits(run: Path) -> dict[str, str]:
    """Unchecked: a damaged entry cannot be fetched, or gives a model that is then refused."""
    for checkpoint in reversed(kept_checkpoints(run).values()):
        with suppress(OSError, ValueError):
            state = checkpoints.State.model_validate_json((checkpoint / STATE).read_bytes())
            return state.hub_commits
    return {}


def _stand_in(recipe: Recipe, reason: str, wanted: str | None = None) -> Source:
    if recipe.grpo.beta > 0:
        raise InputError(
            f"{reason}, and grpo.beta needs the model that the run began with; "
            "name that in model.path, or set grpo.beta=0"
        )
    latest = checkpoints.latest_checkpoint(Path(recipe.output))
    assert latest
    folder = latest[0].absolute()
    if wanted not in (None, folder.name):
        raise InputError(
            f"model.path names {wanted}, but this run resumes from {folder.name}; to go back, "
            "move the later checkpoints away, or choose another output"
        )
    # As a source of random weights, it gives the config and the tokenizer alone.
    model = recipe.model.model_copy(update={"path": str(folder), "config": {}, "init": "random"})
    source = Source.from_settings(recipe.model_copy(update={"model": model}))
    source.random, source.stands_in = False, True
    if is_adapter(adapter := folder / "adapter"):
        source.base_name = read_base(adapter)
        if not source.has_adapters:  # model.path was a peft folder.
            source.tuning.adapter = str(adapter)
    note(f"{reason}; going on from {folder.name} alone")
    return source
