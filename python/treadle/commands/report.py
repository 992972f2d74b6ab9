import argparse
from pathlib import Path

from treadle.telemetry.report.page import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="a run folder, finished or not")
    parser.add_argument("--step", metavar="N", type=int, help="for timeline and samples (the last)")


def run(args: argparse.Namespace) -> None:
    print(Report(args.run.expanduser()).write(args.step))
