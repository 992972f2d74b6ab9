import argparse
from functools import partial

from treadle.base.errors import InputError
from treadle.commands import add_overrides
from treadle.commands.dry_run import dry_run
from treadle.distributed.group import is_leader
from treadle.recipe.loading import load_recipe
from treadle.training.launch import train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML file or a built-in name")
    add_overrides(parser, "train.steps=200")
    flag = partial(parser.add_argument, action="store_true")
    flag("--dry-run", help="show rows, lengths and rewards; train nothing")
    flag("--all-rows", help="with --dry-run: tokenise all of large data")
    flag("--overwrite", help="remove the run in the output, and start afresh")


def run(args: argparse.Namespace) -> None:
    if args.all_rows and not args.dry_run:
        raise InputError("--all-rows goes with --dry-run")
    recipe = load_recipe(args.recipe, args.overrides)
    if args.dry_run:
        if is_leader():
            dry_run(recipe, all_rows=args.all_rows, afresh=args.overwrite)
        return
    model = train(recipe, overwrite=args.overwrite)
    if is_leader():
        print(model)
