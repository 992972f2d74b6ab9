import argparse

from treadle.base.errors import InputError, suggest
from treadle.recipe.loading import built_in_recipes, built_in_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?", help="the recipe to print")


def run(args: argparse.Namespace) -> None:
    texts = {name: built_in_text(name) for name in built_in_recipes()}
    if args.name is None:
        for name, text in texts.items():
            print(f"{name:{max(map(len, texts))}}  {text.splitlines()[0].removeprefix('# ')}")
    elif args.name in texts:
        print(texts[args.name], end="")
    else:
        raise InputError(f"no built-in recipe is named {args.name}{suggest(args.name, texts)}")
