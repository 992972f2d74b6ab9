import argparse
import sys
from pathlib import Path

from treadle._hlo import MAX_BYTES, simplify
from treadle.base.errors import InputError, naming
from treadle.base.files import decode


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE.hlo", type=Path, help="a module in XLA's HLO text")
    parser.add_argument(
        "--spmd",
        action=argparse.BooleanOptionalAction,
        help="whether all partitions run this same program (default: if there are several)",
    )


def run(args: argparse.Namespace) -> None:
    with naming(args.file), args.file.open("rb") as stream:
        data = stream.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError(f"the file exceeds the limit of {MAX_BYTES >> 20} MiB")
    text = decode(data, args.file)
    try:
        simplified = simplify(text, args.spmd)
    except InputError as error:
        raise InputError(f"{args.file}, {error}") from None
    sys.stdout.buffer.write(simplified.encode())  # UTF-8, whatever the locale.
