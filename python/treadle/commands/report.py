import argparse
from pathlib import Path

from treadle.base.errors import InputError
from treadle.telemetry.report.page import Report, write_comparison


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", type=Path, nargs="+", help="finished or not")
    parser.add_argument("--step", metavar="N", type=int, help="for timeline and samples (the last)")


def run(args: argparse.Namespace) -> None:
    runs = [folder.expanduser() for folder in args.runs]
    if len(runs) > 1 and args.step is not None:
        raise InputError("--step is for the report of one run")
    print(write_comparison(runs) if len(runs) > 1 else Report(runs[0]).write(args.step))
