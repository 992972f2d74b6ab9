"""Sets `treadle plan` beside real runs on this machine's CPU, under several layouts.

    python benchmarks/plan/accuracy.py [CASE ...]

A shared machine's speed drifts, so the cases take turns, the planner measures the machine anew
before each run, and each figure is the median of the rounds.

Exits with 1 if a step is off by more than 30%, or a peak of memory by more than 15%.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

LLAMA = {
    **{"model_type": "llama", "hidden_size": 512, "intermediate_size": 1536},
    **{"num_hidden_layers": 6, "num_attention_heads": 8, "num_key_value_heads": 4},
    "vocab_size": 8192,
}
GLM = LLAMA | {
    **{"model_type": "glm_moe_dsa", "num_hidden_layers": 4, "num_key_value_heads": 8},
    **{"q_lora_rank": 256, "kv_lora_rank": 128, "qk_nope_head_dim": 48, "qk_rope_head_dim": 16},
    **{"v_head_dim": 64, "index_n_heads": 8, "index_head_dim": 32, "index_topk": 128},
    **{"first_k_dense_replace": 1, "n_routed_experts": 8, "num_experts_per_tok": 2},
    "moe_intermediate_size": 384,
}
CASES = {
    "one": (LLAMA, ""),
    "dp": (LLAMA, "parallel.dp=2"),
    "tp": (LLAMA, "parallel.tp=2"),
    "pp": (LLAMA, "parallel.pp=2"),
    "cp-ep": (GLM, "parallel.cp=2 parallel.ep=2"),
    "zbv": (GLM, "parallel.pp=2 parallel.schedule=zbv train.recompute=full"),
    "four": (LLAMA, "parallel.dp=2 parallel.pp=2"),
}
ROWS, LENGTH, STEPS, ROUNDS = 4, 384, 4, 3
TREADLE = [sys.executable, "-m", "treadle"]


def compare(folder: Path, config: dict[str, object], overrides: list[str]) -> list[float]:
    """The predicted and the measured step, and then the same for the fullest rank's memory."""
    rng = random.Random(0)
    rows = [{"input_ids": rng.choices(range(8192), k=LENGTH)} for _ in range(ROWS * STEPS)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = {"task": "sft", "output": "run", "model": {"config": config}}
    recipe |= {"data": {"path": "rows.jsonl"}, "train": {"steps": STEPS, "batch_size": ROWS}}
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    arguments = [str(folder / "recipe.yaml"), *overrides]

    plan = json.loads(
        subprocess.check_output([*TREADLE, "plan", "--json", "--measure", *arguments])
    )
    with (folder / "log").open("w") as log:
        run = subprocess.Popen([*TREADLE, "train", *arguments], stdout=log, stderr=log)
    _, status, usage = os.wait4(run.pid, 0)  # Its peak is the largest among it and its ranks.
    if status:
        sys.exit((folder / "log").read_text())
    lines = (folder / "run/metrics.jsonl").read_text().splitlines()
    step = statistics.median(json.loads(line)["step_time"] for line in lines[1:])
    return [plan["step_time"], step, plan["peak_memory_bytes"] / 2**20, usage.ru_maxrss / 2**10]


def main(names: list[str]) -> int:
    rounds: dict[str, list[list[float]]] = {name: [] for name in names or CASES}
    for name in list(rounds) * ROUNDS:
        config, overrides = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            rounds[name].append(compare(Path(folder), config, overrides.split()))
        print(name, *(f"{figure:.2f}" for figure in rounds[name][-1]), file=sys.stderr)

    print("| model | layout | step, predicted | measured | MiB, predicted | measured |")
    print("| --- " * 6 + "|")
    missed = False
    for name, figures in rounds.items():
        config, overrides = CASES[name]
        step, real_step, peak, real_peak = map(statistics.median, zip(*figures, strict=True))
        errors = step / real_step - 1, peak / real_peak - 1
        missed |= abs(errors[0]) > 0.3 or abs(errors[1]) > 0.15
        print(
            f"| {config['model_type']} | {overrides.replace('parallel.', '') or 'one process'} "
            f"| {step:.2f} s ({errors[0]:+.0%}) | {real_step:.2f} s "
            f"| {peak:,.0f} ({errors[1]:+.0%}) | {real_peak:,.0f} |"
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
