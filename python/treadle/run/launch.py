"""A run from its recipe to its model. Nothing is written until every input has been checked."""

from pathlib import Path

from treadle.data.rows import Rows
from treadle.errors import InputError, brief, naming
from treadle.parallel.team import Team
from treadle.plan.fit import check_memory, keep_bytes
from treadle.plan.request import Lengths
from treadle.progress import note
from treadle.recipe import Recipe
from treadle.recipe_file import validate
from treadle.roles.launch import Pools, check_layouts, run_on_roles
from treadle.run import checkpoints, folder
from treadle.run.contents import kept_checkpoints, mark_exported
from treadle.run.origin import open_source
from treadle.stopping import Stop


def train(recipe: Recipe) -> Path:
    """Runs a recipe, or what is left of it, and returns the folder of the trained model."""
    if not isinstance(recipe, Recipe):
        raise InputError(f"train takes what load_recipe returns, not {brief(recipe)}")
    recipe = validate(Recipe, recipe.model_dump(warnings=False))  # It may have been edited.
    with Stop() as stop:  # Outermost, so that a stopped run's other processes leave in good order.
        run_on_roles(recipe, lambda team, pools: _lead(recipe, team, pools, stop))
    return Path(recipe.output) / "model"


def _lead(recipe: Recipe, team: Team, pools: Pools, stop: Stop) -> None:
    output, data = Path(recipe.output), recipe.data
    folder.check_output(output)
    for remark in recipe.idle():
        note(remark)
    with naming("data.path"):
        rows = Rows(data.path, "train", data.columns)
    with naming("data.eval_path"):
        eval_rows = Rows(data.eval_path, "test", data.columns) if data.eval_path else None
    source = open_source(recipe)
    if fresh := not kept_checkpoints(output):
        source.check_adapters()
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
    with folder.locked(output):
        if not (checkpoint := loop.Loop(recipe, source, task, team, spare, stop).finish()):
            return
        if source.has_adapters:
            checkpoints.export_adapter(checkpoint, output / "adapter", again=True)
        dtype = recipe.model.export_dtype
        checkpoints.export_checkpoint(checkpoint, output / "model", dtype, again=True)
        mark_exported(output, checkpoint)
