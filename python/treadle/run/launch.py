"""A run from its recipe to its model. Nothing is written until every input has been checked."""

from functools import partial
from pathlib import Path

from treadle.data.splits import open_splits
from treadle.errors import InputError, brief
from treadle.parallel.team import Team
from treadle.pins import Pins
from treadle.plan.fit import check_memory, keep_bytes
from treadle.plan.request import Lengths
from treadle.progress import note
from treadle.recipe import Recipe
from treadle.recipe_file import validate
from treadle.roles.launch import Pools, check_layouts, run_on_roles
from treadle.run import afresh, folder
from treadle.run.checkpoints import stored_pins
from treadle.run.exports import export_run
from treadle.run.history import History
from treadle.run.origin import open_source
from treadle.stopping import Stop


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
    recipe: Recipe, history: History, overwrite: bool, stop: Stop, team: Team, pools: Pools
) -> None:
    output = Path(recipe.output)
    for remark in recipe.idle():
        note(remark)
    pins = stored_pins(output) if history.resumes else Pins()
    rows, eval_rows = open_splits(recipe.data, pins)
    source = open_source(recipe, history.settings, pins)
    if fresh := not history.resumes:
        source.check_adapters()
    if overwrite:
        files = [*rows.files, *(eval_rows.files if eval_rows else [])]
        afresh.require_inputs_elsewhere(output, [source.folder, source.adapter, *files])
    from treadle.run import grpo, loop, sft  # After the quick checks: torch takes seconds to load.

    _ = source.info  # A fault in the config is not the layout's.
    check_layouts(recipe, source.weights(adapters=fresh))
    task: sft.Sft | grpo.Grpo
    if recipe.task == "grpo":
        task = grpo.Grpo(recipe, source, rows, eval_rows, pools)
        n, max_tokens = recipe.grpo.num_generations, recipe.grpo.max_completion_length
        team.expect(*task.data.typical_group(n, max_tokens))
    else:
        task = sft.Sft(recipe, source, rows, eval_rows)
        team.expect(task.data.typical_length, max(task.data.targets, 1) / sum(task.data.lengths))
    share = max(task.data.targets, 1) / sum(task.data.lengths)
    free = check_memory(recipe, source, Lengths(task.data.lengths, share))
    spare = keep_bytes(recipe, source, free)
    if fresh:
        source.check_learnable(task.data.special_targets)
    with folder.locked(output):
        if overwrite:
            afresh.clear(output)
        if checkpoint := loop.Loop(recipe, history, source, task, team, spare, stop).finish():
            export_run(output, checkpoint, recipe.model.export_dtype)
