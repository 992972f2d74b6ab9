"""A run from its recipe to its model. Nothing is written until every input has been checked."""

from functools import partial
from pathlib import Path

from treadle.base.errors import InputError, brief
from treadle.base.progress import note
from treadle.base.stopping import Stop
from treadle.checkpoint import folder
from treadle.checkpoint.exports import export_run
from treadle.checkpoint.history import History
from treadle.checkpoint.origin import open_source
from treadle.checkpoint.overwrite import clear_run, require_inputs_elsewhere
from treadle.checkpoint.storage import stored_pins
from treadle.data.splits import open_splits
from treadle.distributed.group import RankGroup
from treadle.model.pins import Pins
from treadle.model.teacher import open_teacher, teacher_weights
from treadle.recipe.loading import validate
from treadle.recipe.schema import Recipe
from treadle.roles.launch import Pools, check_layouts, run_on_roles


def train(recipe: Recipe, *, overwrite: bool = False) -> Path:
    """Runs a recipe, or what is left of it, and returns the folder of the trained model.

    With `overwrite`, an earlier run in its output is removed and not resumed.
    """
    if not isinstance(recipe, Recipe):
        raise InputError(f"train takes what load_recipe returns, not {brief(recipe)}")
    validate(Recipe, recipe.model_dump(warnings=False))  # It may have been edited.
    folder.check_output(Path(recipe.output))
    history = History(recipe, afresh=overwrite)
    recipe = history.resumed(recipe)
    with Stop() as stop:  # Outermost, so that a stopped run's other processes leave in good order.
        run_on_roles(recipe, partial(_lead, recipe, history, overwrite, stop))
    return Path(recipe.output) / "model"


def _lead(
    recipe: Recipe,
    history: History,
    overwrite: bool,
    stop: Stop,
    rank_group: RankGroup,
    pools: Pools,
) -> None:
    output = Path(recipe.output)
    for remark in recipe.idle():
        note(remark)
    pins = stored_pins(output) if history.resumes else Pins()
    rows, eval_rows = open_splits(recipe.data, pins)
    source = open_source(recipe, history.settings, pins)
    if fresh := not history.resumes:
        source.check_adapters()
    teacher = open_teacher(recipe, source)
    if overwrite:
        files = [*rows.files, *(eval_rows.files if eval_rows else [])]
        folders = [each for own in (source, teacher) if own for each in (own.folder, own.adapter)]
        require_inputs_elsewhere(output, [*folders, *files])
    from treadle.training.run import Run  # After the quick checks: torch takes seconds to load.

    _ = source.info  # A fault in the config is not the layout's.
    taught_by = teacher_weights(recipe, teacher) if teacher else None
    check_layouts(recipe, source.weights(adapters=fresh), taught_by)
    run = Run(recipe, source, teacher, rows, eval_rows, rank_group)
    if fresh:
        source.weights().check()
        source.check_learnable(run.data.special_targets)
    with folder.locked(output):
        if overwrite:
            clear_run(output)
        if checkpoint := run.finish(history, pools, stop):
            export_run(output, checkpoint, recipe.model.export_dtype)
