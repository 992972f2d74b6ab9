"""Runs that are killed, or whose disk fills, end as if nothing had happened."""

import itertools
import json
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import killer
import pytest
import traces
from processes import PATIENCE, job
from samples import LLAMA, grpo_recipe, outcome, sft_recipe
from treadle.base.run_files import kept_checkpoints
from treadle.checkpoint.storage import read_checkpoint

MODEL = {"config": LLAMA | {"vocab_size": 41, "num_hidden_layers": 2, "num_key_value_heads": 2}}
KILLED = -signal.SIGKILL


def recipe(task, steps, model=MODEL):
    sections = {
        "model": model,
        "data": {"eval_path": "train.jsonl"},
        "train": {"steps": steps, "save_every": 2, "save_total_limit": 1, "eval_every": 2},
        "optimizer": {"warmup_steps": 4},
    }
    return grpo_recipe(grpo={"beta": 0.1}, **sections) if task == "grpo" else sft_recipe(**sections)


@pytest.fixture(scope="module")
def train():
    """train(overrides, **moment) gives the exit status of a run of the working folder's recipe."""

    def attempt(overrides, **moment):
        order = killer.Attempt(str(Path.cwd()), ["train", "recipe.yaml", *overrides], **moment)
        print(json.dumps(vars(order)), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
        assert status in (0, KILLED), Path("log").read_text()
        return status

    with job(sys.executable, killer.__file__) as server:
        yield attempt


def saved_step():
    """Whatever has a checkpoint's name must be sound."""
    kept = kept_checkpoints(Path("run")).values()
    return max((read_checkpoint(path).step for path in kept), default=0)


def assert_as_unbroken(steps):
    assert outcome("run") == outcome("whole")
    traced = [span.args["step"] for span in traces.read_spans("run", "global_step")]
    assert traced == list(range(1, steps + 1))
    assert saved_step() == steps
    assert not list(Path("run").rglob(".*"))
    assert Path("run/report.html").exists()


@pytest.mark.parametrize(
    ("task", "layout", "seed", "most_kills"),
    [
        ("sft", "", 0, 30),
        ("grpo", "", 0, 30),
        ("grpo", "model.lora.rank=2", 1, 30),
        ("sft", "parallel.dp=2", 2, 3),
        ("grpo", "parallel.pp=2", 3, 3),
    ],
)
def test_a_run_killed_at_random_moments_ends_as_the_unbroken_one(
    cli, train, task, layout, seed, most_kills
):
    recipe(task, 12)
    assert train([*layout.split(), "output=whole"]) == 0
    rng, saved = random.Random(seed), [0]
    while len(saved) <= most_kills and train(
        layout.split(),
        count=rng.randint(1, 130),
        # A run may outrun a delay, so the first kill has none.
        delay=rng.choice([0, rng.uniform(0, 0.004)]) * (len(saved) > 1),
        whole_group=rng.random() < 0.5,
    ):
        saved.append(saved_step())
    assert saved == sorted(saved)
    assert len(saved) > 1
    assert train(layout.split()) == 0
    assert_as_unbroken(12)


def test_a_kill_at_any_rename_leaves_the_only_checkpoint_or_the_next(cli, train):
    recipe("sft", 4)
    assert train(["output=whole"]) == train(["output=half", "train.steps=2"]) == 0
    for run in ("whole", "half"):
        Path(run, "model/README.md").write_text("The user's own.")
    found = set()
    for count in itertools.count(1):
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree("half", "run")
        if not train([], count=count, events=["os.rename"]):
            break
        found.add(saved_step())
        assert train([]) == 0
        assert_as_unbroken(4)
    assert found == {2, 4}


def test_a_disk_that_fills_at_any_point_is_named_and_the_run_resumes(cli):
    private = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.call([*private, "mount", "-t", "tmpfs", "x", "."]):
        pytest.skip("a small disk needs a mount namespace")
    small = {"config": LLAMA | {"vocab_size": 41, "hidden_size": 16}}
    recipe("grpo", 4, small)
    with job(*private, sys.executable, Path(__file__).with_name("full_disk.py")) as process:
        out, err = process.communicate(timeout=5 * PATIENCE)
    assert process.returncode == 0, err
    for name in ("recipe.yaml", "samples.jsonl", "model.safetensors", "optimizer.safetensors"):
        assert name in out


def test_what_a_power_cut_left_of_the_logs_is_dropped(cli):
    cli.ok("train", recipe("grpo", 4), "output=whole")
    cli.ok("train", "recipe.yaml", "train.steps=2")
    for name in ("metrics.jsonl", "samples.jsonl"):
        with Path("run", name).open("ab") as log:
            log.write(bytes(100) + b'"loss": 1}\n')
    cli.ok("train", "recipe.yaml")
    assert outcome("run") == outcome("whole")
