"""What the commands that take a model share: their arguments, and the checks before they start."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.base.errors import InputError
from treadle.base.run_files import RECIPE, belongs_to_run, is_run
from treadle.commands import add_overrides
from treadle.data.rows import Rows
from treadle.data.splits import open_rows
from treadle.distributed.group import RankGroup, run_on_ranks
from treadle.model.pins import Pins
from treadle.model.source import Source
from treadle.recipe.loading import assign, check_key, load_recipe, parse_overrides, validate
from treadle.recipe.schema import Recipe
from treadle.recipe.sections import Settings

_SHARED_KEYS = (
    *("model.config", "model.dtype", "model.init", "model.adapter", "model.quantize"),
    *("data.max_length", "data.chat_template", "data.chat_template_kwargs"),
    *("train.micro_batch_tokens", "train.device", "parallel."),
)
_DATA_KEYS = ("data.columns", "data.skip_bad_rows")


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id, or a model, peft or run folder")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("data", metavar="DATA", help="a file, a glob, a hub data set or a task")
    add_overrides(parser, "model.dtype=bfloat16")
    parser.add_argument("--out", metavar="FILE", type=Path, required=True, help="JSONL to write")


@dataclass
class Job:
    settings: Settings
    source: Source
    rows: Rows
    rank_group: RankGroup


def read_settings(args: argparse.Namespace, data: str, more_keys: Sequence[str]) -> Settings:
    tree: dict[str, Any] = {"model": {"path": args.model}, "data": {"path": data}}
    allowed, overrides = (*_SHARED_KEYS, *more_keys), parse_overrides(args.overrides)
    for key, value in overrides.items():
        if not check_key(key).startswith(allowed):
            listed = ", ".join(name + "*" * name.endswith(".") for name in sorted(allowed))
            raise InputError(f"{key} does not apply to this command; these do: {listed}")
        assign(tree, key, value, Path())
    return validate(Settings, tree)


def run(
    args: argparse.Namespace,
    more_keys: Sequence[str],
    work: Callable[[argparse.Namespace, Job], None],
) -> None:
    settings = read_settings(args, args.data, (*_DATA_KEYS, *more_keys))

    def lead(rank_group: RankGroup) -> None:
        source, rows = _open_inputs(args, settings)
        _ = source.info  # A fault in the config is not the layout's.
        source.weights().process_groups(rank_group.layout)  # Refuses one that does not fit.
        work(args, Job(settings, source, rows, rank_group))

    run_on_ranks(settings.parallel, lead)


def _open_inputs(args: argparse.Namespace, settings: Settings) -> tuple[Source, Rows]:
    columns = None if "columns" in settings.data.model_fields_set else _run_columns(args.model)
    settings.data.columns = columns or settings.data.columns
    rows = open_rows(settings.data, args.data, "train", Pins(), optional_columns=bool(columns))
    source = Source.from_settings(settings)
    args.out = args.out.expanduser()
    require_apart(args.out, rows.files, settings, source)
    source.check_adapters()
    return source, rows


def _run_columns(model: str) -> Any:
    recipe = recipe_behind(Path(model).expanduser())
    return recipe.data.columns if recipe else None


def recipe_behind(model: Path) -> Recipe | None:
    """That of the run that the model is, or lies in."""
    folder = model.absolute()
    for run in [folder, *folder.parents[: 2 if folder.parent.name == "checkpoints" else 1]]:
        if folder.is_dir() and is_run(run) and (run / RECIPE).is_file():
            return load_recipe(run / RECIPE)
    return None


def require_apart(out: Path, files: Sequence[Path], settings: Settings, source: Source) -> None:
    """Refuses an --out that would replace one of `files`, another input, or a run's file."""
    if out.is_file():
        inputs = [*files, Path(settings.data.chat_template or "")]
        grpo = settings.grpo
        code = [*grpo.reward, *grpo.tools, grpo.environment, grpo.agent]
        inputs += (Path(name.rpartition(":")[0]) for name in code if isinstance(name, str))
        for folder in filter(None, (source.folder, source.adapter)):
            inputs += [file for file in folder.iterdir() if file.suffix != ".jsonl"]
        if any(file.exists() and out.samefile(file) for file in inputs):
            raise InputError(f"--out {out} is an input of this command; choose another file")
    if belongs_to_run(out):
        raise InputError(f"--out {out} is a run's own file; choose another")
