import argparse

from treadle.commands.dry_run import dry_run
from treadle.errors import InputError
from treadle.parallel.launch import is_leader
from treadle.recipe_file import load_recipe
from treadle.run.launch import train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML file or a built-in name")
    parser.add_argument(
        "overrides", metavar="key=value", nargs="*", default=[], help="such as train.steps=200"
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="show rows, lengths and rewards; train nothing"
    )
    parser.add_argument(
        "--all-rows", action="store_true", help="with --dry-run: tokenise all of large data"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="remove the run in the output, and start afresh"
    )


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
