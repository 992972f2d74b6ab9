"""Runs treadle beside its peers, and prints a table. Run nothing else meanwhile."""

import argparse
import contextlib
import importlib.metadata
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import gemm
import limits
import scaling
import workloads as w
from turns import Contender, Turn

GIB = 2**30
TRL, TRANSFORMERS = {"TRL": "theirs.py"}, {"transformers": "theirs.py"}
# Workload: the peers, the model, and the sizes to run. Training is sized by its number of steps.
WORKLOADS = {
    "grpo": (TRL, w.SMOLLM2_135M, []),
    "sft": (TRL, w.SMOLLM2_135M, []),
    "sft-wide": (TRANSFORMERS, w.WIDE, []),
    "lora": ({"peft": "theirs.py"}, w.WIDE, []),
    "decode": (TRANSFORMERS | {"llama.cpp": "theirs_llama_cpp.py"}, w.SMOLLM2_135M, [1, 16, 32]),
    "grpo-long": (TRL, w.SMOLLM2_135M, []),
    "tools": (TRL, w.SMOLLM2_135M, []),
    "dpo": (TRL, w.SMOLLM2_135M, []),
    "grpo/qwen3.5": (TRL, w.QWEN3_5, []),
    "sft/qwen3.5": (TRL, w.QWEN3_5, []),
    "serve": ({"llama.cpp's server": "theirs_llama_server.py"}, w.SMOLLM2_135M, [16]),
    "glm": (TRANSFORMERS, w.SMALL_GLM, [1024, 2048, 4096]),
}
IN_BF16_TOO = ["grpo", "sft", "sft-wide", "lora", "decode"]
# How far two contenders' log-probabilities may lie apart. The peers round logits to their dtype.
TOLERANCES = {"float32": 1e-3, "bfloat16": 5e-2}
TABLES = {"gemm": gemm.print_table, "scaling": scaling.print_table}


def race(
    workload: str, folder: Path, size: int, steps: int, dtype: str, machine: limits.Machine
) -> list[list[Turn]]:
    """Each contender's turns, treadle's first. They alternate, and the first round is dropped."""
    os.environ["BENCHMARK_DTYPE"] = dtype
    with contextlib.ExitStack() as stack:
        arguments = [workload, str(folder), str(size)]
        contenders = [
            stack.enter_context(Contender(script, arguments, folder / f"{script}.log"))
            for script in ("ours.py", *WORKLOADS[workload][0].values())
        ]
        rounds = []
        for _ in range(steps + 1):
            machine.measure()
            rounds.append([each.take_turn() for each in contenders])
    for mine, *others in rounds:
        for other in others:
            worst = max(abs(a - b) for a, b in zip(mine.check, other.check, strict=True))
            if worst > TOLERANCES[dtype]:
                raise RuntimeError(f"{workload}: the contenders' results differ by {worst}")
    return list(map(list, zip(*rounds[1:], strict=True)))


def speed(turns: list[Turn]) -> float:
    return statistics.median(turn.work / turn.seconds for turn in turns)


def print_rows(workload: str, folder: Path, size: int | None, steps: int, dtype: str) -> None:
    machine = limits.Machine(dtype)
    ours, *peers = race(workload, folder, size or steps + 2, steps, dtype, machine)
    share = statistics.median(machine.least_seconds(turn.needs) / turn.seconds for turn in ours)
    print(machine, file=sys.stderr)
    for name, theirs in zip(WORKLOADS[workload][0], peers, strict=True):
        ratios = [speed([mine]) / speed([other]) for mine, other in zip(ours, theirs, strict=True)]
        cells = [
            f"`{workload}`" + (f", {size:,}" if size else ""),
            dtype,
            name,
            *(f"{speed(turns):,.1f}" for turns in (ours, theirs)),
            f"{speed(ours) / speed(theirs):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
            f"{share:.0%}",
            *(f"{turns[-1].peak_bytes / GIB:.1f}" for turns in (ours, theirs)),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def dtypes_for(workload: str, chosen: str | None) -> list[str]:
    from treadle import engine

    has_units = engine.kernels_in_use(dtype="bfloat16") != engine.kernels_in_use()
    if workload not in IN_BF16_TOO:
        return [] if chosen == "bfloat16" else ["float32"]
    return [chosen] if chosen else list(TOLERANCES) if has_units else ["float32"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", metavar="NAME[:SIZE]", default=[*WORKLOADS, *TABLES]
    )
    parser.add_argument("--steps", type=int, default=3, help="timed steps of each contender")
    parser.add_argument(
        "--dtype", choices=TOLERANCES, help="by default, bfloat16 too where there are bf16 units"
    )
    options = parser.parse_args()
    if options.workloads == parser.get_default("workloads") and not shutil.which("llama-server"):
        print("Leaving out `serve`: llama-server is not on the path.", file=sys.stderr)
        options.workloads.remove("serve")
    chosen = [text.partition(":") for text in options.workloads]
    if unknown := {name for name, _, _ in chosen} - {*WORKLOADS, *TABLES}:
        parser.error(f"unknown {unknown.pop()}; choose from {', '.join([*WORKLOADS, *TABLES])}")

    threads = os.environ.setdefault("OMP_NUM_THREADS", str(len(os.sched_getaffinity(0))))
    versions = (f"{p} {importlib.metadata.version(p)}" for p in ("torch", "transformers", "trl"))
    print(f"{threads} threads, {', '.join(versions)}", file=sys.stderr)
    if raced := [(name, size) for name, _, size in chosen if name in WORKLOADS]:
        print("| workload | dtype | peer | treadle, tokens/s | peer | ratio (range) ", end="")
        print("| share of the limit | treadle, GiB | peer |\n" + "| --- " * 9 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name, one_size in raced:
            _, config, sizes = WORKLOADS[name]
            folder = Path(scratch) / "{model_type}-{hidden_size}".format(**config)
            if not folder.exists():
                w.write_model(config, folder)
            for size in [int(one_size)] if one_size and sizes else sizes or [None]:
                for dtype in dtypes_for(name, options.dtype):
                    print_rows(name, folder, size, options.steps, dtype)
    for name in (name for name, _, _ in chosen if name in TABLES):
        print()
        TABLES[name]()


if __name__ == "__main__":
    main()
