"""Times channels on this machine, each beside the bare socket or memcpy."""

import argparse
import json
from typing import NamedTuple

from treadle import _channel
from treadle.base.errors import InputError, suggest
from treadle.base.progress import note
from treadle.distributed.cores import memory_bytes

_TRANSPORTS = ("local", "shm", "unix", "tcp", "tls")
_MODES = ("one_in_flight", "round_trip", "stream")
_SECONDS_A_CASE = 0.1
# The pattern, two buffers at each end of the channel, and one at each end of two bare sockets.
_COPIES_IN_MEMORY = 10


class Row(NamedTuple):
    transport: str
    contender: str
    mode: str
    bytes: int
    median_s: float
    p99_s: float
    bytes_per_s: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("subject", choices=["channels"], help="what to time")
    parser.add_argument("--json", action="store_true", help="print JSON rows, not a table")
    parser.add_argument("--transports", metavar="A,B", help=f"of {', '.join(_TRANSPORTS)}")
    parser.add_argument("--sizes", metavar="N,M", help="in bytes; 10 to 1e9 by powers of ten")


def run(args: argparse.Namespace) -> None:
    transports, sizes = _transports(args.transports), _sizes(args.sizes)
    harness = _channel.Harness(max(sizes), _SECONDS_A_CASE)
    if not args.json:
        print(
            f"{'transport':10}{'mode':14}{'bytes':>14}{'median':>11}{'p99':>11}{'MB/s':>10}"
            f"{'raw median':>13}{'raw p99':>11}{'raw MB/s':>10}{'of raw':>8}"
        )
    rows: list[Row] = []
    for transport in transports:
        for mode in _MODES:
            if args.json:
                note(f"{transport} {mode}")
            for size in sizes:
                ours_figures, raw_figures = harness.measure(transport, mode, size)
                ours = Row(transport, "treadle", mode, size, *ours_figures)
                raw = Row(transport, "raw", mode, size, *raw_figures)
                rows += [ours, raw]
                if not args.json:
                    print(_line(ours, raw), flush=True)
    if args.json:
        print(json.dumps([row._asdict() for row in rows], indent=1))


def _transports(text: str | None) -> list[str]:
    if text is None:
        if _channel.has_openssl():
            return list(_TRANSPORTS)
        note("tls is left out: treadle was built without OpenSSL")
        return [name for name in _TRANSPORTS if name != "tls"]
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in _TRANSPORTS:
            raise InputError(f"--transports: unknown transport {name}{suggest(name, _TRANSPORTS)}")
    return list(dict.fromkeys(names))


def _sizes(text: str | None) -> list[int]:
    largest = memory_bytes() // _COPIES_IN_MEMORY
    if text is None:
        if largest < 10**9:
            note(f"sizes above {largest} bytes are left out: they would not fit in memory")
        return [10**power for power in range(1, 10) if 10**power <= largest]
    sizes = []
    for word in text.split(","):
        try:
            size = float(word)
        except ValueError:
            size = 0.0
        if size < 1 or not size.is_integer():
            raise InputError(f"--sizes: {word!r} is not a positive whole number of bytes")
        if size > largest:
            raise InputError(f"--sizes: {word} is more than the {largest} that fit in memory here")
        sizes.append(int(size))
    return list(dict.fromkeys(sizes))


def _line(ours: Row, raw: Row) -> str:
    return (
        f"{ours.transport:10}{ours.mode:14}{ours.bytes:14,}{_figures(ours)}  {_figures(raw)}"
        f"{ours.bytes_per_s / raw.bytes_per_s:8.0%}"
    )


def _figures(row: Row) -> str:
    return f"{_time(row.median_s):>11}{_time(row.p99_s):>11}{row.bytes_per_s / 1e6:10,.0f}"


def _time(seconds: float) -> str:
    for unit, scale in (("s ", 1), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= scale:
            return f"{seconds / scale:.2f} {unit}"
    return f"{seconds / 1e-9:.2f} ns"
