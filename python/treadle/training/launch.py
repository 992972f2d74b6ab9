"""A run from its recipe to its model. Nothing is written until every input has been checked."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from treadle.base.errors import InputError, brief
from treadle.base.progress import note
from treadle.base.stopping import Stop
from treadle.checkpoint import folder
from treadle.checkpoint.card import write_cards
from treadle.checkpoint.exports import export_run
from treadle.checkpoint.history import History
from treadle.checkpoint.origin import open_source
from treadle.checkpoint.overwrite import clear_run, require_inputs_elsewhere
from treadle.checkpoint.storage import stored_pins
from treadle.data.splits import open_splits
from treadle.distributed.group import RankGroup
from treadle.model.pins import Pins
from treadle.model.teacher import open_teacher, teacher_weights
from treadle.plan.fit import FITTED
from treadle.recipe.arguments import recipe_with
from treadle.recipe.given import Objects
from treadle.recipe.schema import Recipe
from treadle.roles.launch import Pools, check_layouts, run_on_roles
from treadle.telemetry.trackers import require_clients

Callback = Callable[[dict[str, Any]], object]
_Function = str | Callable[..., Any]


def train(
    recipe: Recipe | Mapping[str, Any] | str | os.PathLike[str],
    *,
    data: Any = None,
    eval_data: Any = None,
    rewards: _Function | Sequence[_Function] | None = None,
    tools: _Function | Sequence[_Function] | None = None,
    environment: _Function | Mapping[str, Callable[..., Any]] | None = None,
    agent: _Function | None = None,
    callbacks: Callback | Sequence[Callback] | None = None,
    overwrite: bool = False,
) -> Path:
    """Runs a recipe, or what is left of it, and returns the folder of the trained model.

    Data is a path, a Dataset, a DataFrame or a list of dicts. A callback gets each step's metrics,
    and may return True to end the run there. With `overwrite`, an earlier run in the output is
    removed and not resumed.
    """
    listed = (
        list(callbacks)
        if isinstance(callbacks, list | tuple)
        else [callbacks] * (callbacks is not None)
    )
    for callback in listed:
        if not _takes_metrics(callback):
            raise InputError(
                f"callbacks has {brief(callback)}, which should be a function of a step's metrics, "
                "and not async"
            )
    if not isinstance(overwrite, bool):
        raise InputError(f"overwrite={brief(overwrite)} should be True or False")
    arguments = {"data": data, "eval_data": eval_data, "rewards": rewards}
    arguments |= {"tools": tools, "environment": environment, "agent": agent}
    objects = Objects()
    with objects.findable():
        return _train(recipe_with(recipe, arguments, objects), listed, overwrite)


def _takes_metrics(callback: object) -> bool:
    if not callable(callback) or isinstance(callback, type):
        return False
    try:
        with suppress(ValueError):  # Some built-in functions have no signature.
            inspect.signature(callback).bind({})
    except TypeError:
        return False
    return not any(map(inspect.iscoroutinefunction, (callback, type(callback).__call__)))


def _train(recipe: Recipe, callbacks: list[Any], overwrite: bool) -> Path:
    folder.check_output(Path(recipe.output))
    history = History(recipe, afresh=overwrite)
    open_keys = [key for key in FITTED if not recipe.is_given(key)]
    recipe = history.resumed(recipe)
    require_clients(recipe.train.report_to)
    with Stop() as stop:  # Outermost, so that a stopped run's other processes leave in good order.
        run_on_roles(recipe, partial(_lead, recipe, open_keys, history, overwrite, callbacks, stop))
    return Path(recipe.output) / "model"


def _lead(
    recipe: Recipe,
    open_keys: list[str],
    history: History,
    overwrite: bool,
    callbacks: Sequence[Callback],
    stop: Stop,
    rank_group: RankGroup,
    pools: Pools,
) -> None:
    output = Path(recipe.output)
    for remark in recipe.idle():
        note(remark)
    pins = stored_pins(output) if history.resumes else Pins()
    rows, eval_rows = open_splits(recipe, pins)
    source = open_source(recipe, history.settings, pins)
    if recipe.model.quantize and not source.has_adapters:
        raise InputError("model.quantize freezes the weights, so training needs model.lora")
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
    run = Run(recipe, source, teacher, rows, eval_rows, rank_group, open_keys)
    if fresh:
        source.weights().check()
        source.check_learnable(run.data.special_targets)
    with folder.locked(output):
        if overwrite:
            clear_run(output)
        if checkpoint := run.finish(history, pools, callbacks, stop):
            base = None if source.random or source.stands_in else str(source.folder)
            export_run(output, checkpoint, recipe.model.export_dtype, base)
            write_cards(output, checkpoint)
