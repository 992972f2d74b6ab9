"""Times GRPO with one core for rollout and one for the actor. Run nothing else meanwhile.

overlap: a step beside the slower role's own work in the same steps.
sync: sending the 135M model's weights beside one memcpy of as many bytes, in turns.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import workloads as w
import yaml
from treadle import Source, load_recipe, train
from treadle.distributed.group import RankGroup
from treadle.model.distributed import DistributedModel
from treadle.recipe.roles import role_specs
from treadle.recipe.schema import Recipe
from treadle.roles import messages
from treadle.roles.connection import WorkerSlot
from treadle.roles.weight_sync import BUCKET_BYTES, WeightSender
from treadle.roles.worker_process import WorkerProcess

# Model, prompts in a step, their length, the completions' length, and how many each prompt has.
OVERLAPS = {
    "135m": (w.SMOLLM2_135M, 2, 16, 12, 8),
    "135m_narrow": (w.SMOLLM2_135M, 1, 16, 32, 2),
    "glm": (w.SMALL_GLM, 4, 32, 24, 8),
}
REWARD = """
def evens(completion_ids):
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]
"""
WARM_UP = 2


def make_recipe(folder: Path, workload: str, steps: int, staleness: int) -> Recipe:
    config, prompts, length, tokens, n = OVERLAPS[workload]
    rng = random.Random(0)
    rows = [{"input_ids": rng.choices(range(3, 4096), k=length)} for _ in range(64)]
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text(REWARD)
    recipe = {
        "task": "grpo",
        "output": f"{workload}-{staleness}",
        "model": {"config": config},
        "data": {"path": "prompts.jsonl"},
        "train": {"steps": steps, "batch_size": prompts},
        "optimizer": {"lr": w.LEARNING_RATE},
        "grpo": {
            "reward": "reward.py:evens",
            "num_generations": n,
            "max_completion_length": tokens,
            "placement": "rollout_apart",
            "max_staleness": staleness,
        },
        "rollout": {"cores": 1},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return load_recipe(folder / "recipe.yaml")


def overlap(folder: Path, workload: str, steps: int, staleness: int) -> None:
    """The last step is left out as well, since nothing is sampled beside it."""
    run = train(make_recipe(folder, workload, WARM_UP + steps + 1, staleness)).parent
    lines = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))[WARM_UP:-1]
    events = json.loads((run / "trace.json").read_text())["traceEvents"]
    starts = [event["ts"] / 1e6 for event in events if event["name"] == "global_step"]
    step = (starts[-1] - starts[WARM_UP]) / steps  # With the logging between steps.
    rollout, actor, sync = (
        statistics.fmean(line[f"perf/{name}_time"] for line in lines)
        for name in ("sum/rollout", "sum/actor_train", "weight_sync")
    )
    print(
        f"{workload}, staleness {staleness}: rollout {rollout:.3f} s, actor {actor:.3f} s, "
        f"sync {sync:.3f} s, step {step:.3f} s: {step / max(rollout, actor):.3f} x the slower role",
        flush=True,
    )


def sync(folder: Path, turns: int) -> None:
    recipe = make_recipe(folder, "135m", 1, 0)
    weights, slot = (
        Source.from_settings(recipe).weights(),
        WorkerSlot(role_specs(recipe)[1], WorkerProcess(), 1),
    )
    slot.start()
    with RankGroup(recipe.parallel, cores=1) as rank_group:
        connection, sender = (
            slot.connection,
            WeightSender(model := DistributedModel(rank_group, weights)),
        )
        connection.connect()
        loaded = connection.ask(messages.Load(json.dumps(vars(weights)), ""))
        sender.connect(connection, loaded.devices)
        size = sum(model.weight_buckets(BUCKET_BYTES))
        source, target = (memoryview(bytearray(b"\1") * size) for _ in range(2))
        syncs, copies = [], []
        for _ in range(WARM_UP + turns):
            began = time.perf_counter()
            sender.send([connection])
            between = time.perf_counter()
            target[:] = source
            syncs.append(between - began)
            copies.append(time.perf_counter() - between)
        assert not connection.lost
    slot.process.dismiss(failed=False)
    syncs, copies = syncs[WARM_UP:], copies[WARM_UP:]
    ratios = sorted(ours / bare for ours, bare in zip(syncs, copies, strict=True))
    print(
        f"sync of {size / 1e6:.0f} MB: {1e3 * statistics.median(syncs):.1f} ms, "
        f"memcpy {1e3 * statistics.median(copies):.1f} ms: {statistics.median(ratios):.2f} x "
        f"({ratios[0]:.2f} to {ratios[-1]:.2f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["sync", *OVERLAPS])
    parser.add_argument("--steps", type=int, default=8, help="timed steps, or turns")
    parser.add_argument("--staleness", type=int, default=1)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        if options.workload == "sync":
            sync(Path(scratch), options.steps)
        else:
            overlap(Path(scratch), options.workload, options.steps, options.staleness)


if __name__ == "__main__":
    main()
