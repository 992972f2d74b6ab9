import argparse
import math
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from treadle.base.errors import InputError, naming, printable
from treadle.base.files import json_line, writing_file
from treadle.base.progress import note
from treadle.base.run_files import exported_checkpoint, is_run, require_current_export
from treadle.checkpoint.history import History
from treadle.checkpoint.storage import stored_pins
from treadle.commands.inference import recipe_behind, require_apart
from treadle.data.splits import open_splits
from treadle.distributed.group import RankGroup, run_on_ranks
from treadle.model.folders import CONFIG
from treadle.model.pins import Pins
from treadle.recipe.loading import load_recipe
from treadle.recipe.schema import Recipe
from treadle.training.estimates import Estimate, Estimates

_BASE, _TUNED = "base", "tuned"
_Table = dict[str, dict[str, Estimate]]
"""By model, then by figure."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("recipe", metavar="RECIPE", help="a YAML file or a built-in name")
    text = f"{_BASE}, {_TUNED}, a hub id or a folder (the first two); or such as data.eval_split=32"
    add("overrides", metavar="MODEL | key=value", nargs="*", default=[], help=text)
    add("--out", metavar="FILE", type=Path, help="JSONL, with a line for every sample")
    add("--json", action="store_true", help="print the figures as JSON")


def run(args: argparse.Namespace) -> None:
    names = [word for word in args.overrides if "=" not in word or Path(word).is_dir()]
    recipe = load_recipe(args.recipe, [word for word in args.overrides if word not in names])
    history, output = History(recipe), Path(recipe.output)
    recipe = history.resumed(recipe)
    if not recipe.data.holds_out:
        keys = "data.eval_path" if history.resumes else "data.eval_split=32, or data.eval_path"
        raise InputError(f"the recipe holds no rows out; add {keys}")
    pins = stored_pins(output) if history.resumes else Pins()
    names = names or [_BASE, *[_TUNED] * (output / "model" / CONFIG).exists()]
    paths = {name: _path_of(name, output) for name in names}
    for name, path in paths.items():
        if path and recipe.data.eval_split:
            _require_same_split(name, Path(path).expanduser(), recipe)
    run_on_ranks(recipe.parallel, partial(_lead, args, recipe, pins, paths))


def _path_of(name: str, output: Path) -> str | None:
    """A run stands for the exact weights behind its model/, which may be rounded."""
    folder = Path(name).expanduser()
    if name in (_BASE, _TUNED):
        if name == _BASE:
            return None
        if not is_run(folder := output):
            raise InputError(f"{_TUNED}: {output} has not been trained")
    if not is_run(folder):
        return name
    require_current_export(folder)
    return str((exported_checkpoint(folder) or folder).absolute())


def _require_same_split(name: str, model: Path, recipe: Recipe) -> None:
    """Another split of the rows that a run trained on would hold some of those out."""
    if not (trained := recipe_behind(model)):
        return
    shared = {each.path for each in trained.data.sources} & {s.path for s in recipe.data.sources}
    if shared and trained.data.eval_split != recipe.data.eval_split:
        own = trained.data.eval_split
        raise InputError(
            f"{name} has trained on rows that data.eval_split={recipe.data.eval_split} holds out; "
            + (f"set data.eval_split={own} as its run did, or " if own else "")
            + "name other rows in data.eval_path"
        )


def _lead(
    args: argparse.Namespace,
    recipe: Recipe,
    pins: Pins,
    paths: dict[str, str | None],
    rank_group: RankGroup,
) -> None:
    from treadle.training.evaluation import Evaluation  # It loads torch.

    trained, rows = open_splits(recipe, pins)
    assert rows
    evaluations, table = {}, _Table()
    for name, path in paths.items():
        with naming(name):
            evaluations[name] = Evaluation(recipe, pins, rows, path, trained.mixture.length)
    out = args.out and args.out.expanduser()
    for evaluation in evaluations.values() if out else ():
        require_apart(
            out, [Path(args.recipe), *trained.files, *rows.files], recipe, evaluation.source
        )
    with writing_file(out) if out else nullcontext() as file:
        for name, evaluation in evaluations.items():
            note(f"evaluating {name}: {evaluation.source.name}")
            estimates = Estimates()
            for part in evaluation.parts(rank_group):
                estimates.add(part)
                if file:
                    file.writelines(
                        json_line(line | {"treadle/model": name}) for line in part.samples
                    )
            table[name] = estimates.result()
    if args.json:
        as_json = {m: {name: e._asdict() for name, e in own.items()} for m, own in table.items()}
        print(json_line(as_json), end="")
    else:
        print(_text(table))


def _text(table: _Table) -> str:
    figures = dict.fromkeys(name for own in table.values() for name in own)
    rows = [["", *table]]
    rows += ([name, *(_cell(own.get(name)) for own in table.values())] for name in figures)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(map(printable, lines))


def _cell(estimate: Estimate | None) -> str:
    if not estimate or estimate.value is None:
        return "none"
    has_error = estimate.error is not None and math.isfinite(estimate.error)
    return f"{estimate.value:.4f}" + (f" ± {estimate.error:.4f}" if has_error else "")
