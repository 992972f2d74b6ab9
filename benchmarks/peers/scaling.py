"""How time and memory grow when one size is made ten times larger."""

import contextlib
import io
import json
import statistics
import subprocess
import sys
from collections.abc import Callable

import limits
import workloads as w
from turns import peak_bytes

LLAMA = w.SMOLLM2_135M | {"num_hidden_layers": 3, "vocab_size": 4096}
WINDOWED = LLAMA | {"model_type": "mistral", "num_hidden_layers": 1, "sliding_window": 512}
Step = Callable[[], object]


def training(config: dict, rows: int, length: int) -> tuple[Step, float]:
    """A step, and its work."""
    from treadle import engine

    trainer = engine.Trainer(engine.Model.random(json.dumps(config)))
    batch = [engine.Example(w.random_ids(length, row, 4096)) for row in range(rows)]

    def step() -> None:
        trainer.forward_backward(batch)
        trainer.optim_step(0)

    return step, rows * w.planned_flops(config, length)


def group(n: int) -> tuple[Step, float]:
    from treadle import engine

    model, prompt = engine.Model.random(json.dumps(LLAMA)), w.random_ids(128, 0, 4096)
    trainer = engine.Trainer(model)

    def step() -> None:
        groups = list(model.sample([prompt], n=n, max_tokens=64))
        engine.assign_advantages(groups, [w.varying_reward([c.ids for c in groups[0].completions])])
        trainer.forward_backward_grpo(groups, engine.GrpoLoss())
        trainer.optim_step(0)

    pairs = w.causal_pairs(128) + n * (w.causal_pairs(191) - w.causal_pairs(128))
    return step, w.forward_flops(LLAMA, 128 + 63 * n, pairs, 1 + 63 * n)


def planning(ranks: int) -> tuple[Step, float]:
    from treadle import cli

    def step() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            if cli.main(["plan", "glm5.2-sft-h100", f"parallel.dp={ranks // 416}"]):
                raise RuntimeError("the plan was refused")

    return step, ranks


# What grows, from its usual size.
CASES: dict[str, tuple[int, Callable[[int], tuple[Step, float]]]] = {
    "rows of 128 tokens": (8, lambda rows: training(LLAMA, rows, 128)),
    "tokens in a row, Llama": (512, lambda length: training(LLAMA, 1, length)),
    "tokens in a row, a window of 512": (4096, lambda length: training(WINDOWED, 1, length)),
    "tokens in a row, GLM": (4096, lambda length: training(w.SMALL_GLM, 1, length)),
    "completions in a group": (8, group),
    "experts, top 2": (16, lambda n: training(w.SMALL_GLM | {"n_routed_experts": n}, 1, 2048)),
    "ranks in `treadle plan`": (416, planning),
}


def measure(name: str, size: int) -> list[float]:
    """Work, seconds and peak memory beyond that of the libraries."""
    import treadle.engine  # noqa: F401

    before = peak_bytes()
    step, work = CASES[name][1](size)
    step()  # It touches the memory first.
    seconds = statistics.median(limits.seconds_of(step) for _ in range(3))
    return [work, seconds, peak_bytes() - before]


def print_table() -> None:
    print("| size | from, to | work | time | memory |\n" + "| --- " * 5 + "|")
    for name, (size, _) in CASES.items():
        usual, large = (
            json.loads(subprocess.check_output([sys.executable, __file__, name, str(each)]))
            for each in (size, 10 * size)
        )
        growth = " | ".join(f"× {b / a:.1f}" for a, b in zip(usual, large, strict=True))  # noqa: RUF001
        print(f"| {name} | {size:,}, {10 * size:,} | {growth} |", flush=True)


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
