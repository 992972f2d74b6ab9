"""One module for each command; `treadle.cli` holds the table of them."""

import argparse


def add_overrides(parser: argparse.ArgumentParser, example: str) -> None:
    text = f"such as {example}"
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help=text)
