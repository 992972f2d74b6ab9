"""The commands on several ranks, against the same commands in one process."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from processes import (
    PATIENCE,
    children,
    free_port,
    is_running,
    job,
    listening_hosts,
    torchrun,
    two_hosts,
    wait_until,
)
from safetensors.torch import load_file
from samples import (
    GLM,
    LLAMA,
    REWARDS,
    grpo_recipe,
    model_folder,
    read_jsonl,
    sft_recipe,
    token_rows,
    write_jsonl,
)
from treadle.base.run_files import kept_checkpoints

DENSE = LLAMA | {
    "vocab_size": 41,
    "num_hidden_layers": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
# An eps this large keeps Adam from magnifying rounding in gradients that are nearly zero.
OPTIMIZER = {"lr": 1e-2, "eps": 1e-5}
TREADLE = (sys.executable, "-m", "treadle")


def dense_recipe(**sections):
    return sft_recipe(model={"config": DENSE}, optimizer=OPTIMIZER, **sections)


def assert_lines_agree(path, expected_path):
    lines, expected = read_jsonl(path), read_jsonl(expected_path)
    assert len(lines) == len(expected) > 0
    for line, wanted in zip(lines, expected, strict=True):
        for key, value in wanted.items():
            if isinstance(value, dict):
                assert line[key] == value, key
            elif not key.startswith(("step_time", "perf/")):
                assert line[key] == pytest.approx(value, abs=1e-4), key


def assert_runs_agree(run="run", expected="alone"):
    assert_lines_agree(f"{run}/metrics.jsonl", f"{expected}/metrics.jsonl")
    weights = [load_file(f"{folder}/model/model.safetensors") for folder in (run, expected)]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


def test_a_run_resumes_under_any_layout_and_ends_as_one_process_does(cli):
    recipe = dense_recipe(data={"eval_path": "train.jsonl"}, train={"eval_every": 2})
    cli.ok("train", recipe, "output=alone", "train.steps=8")
    layouts = ["dp=2", "pp=2 schedule=zbv", "tp=2", "simplify=false"]
    for index, layout in enumerate(layouts, 1):
        keys = [f"parallel.{key}" for key in layout.split()]
        assert cli.ok("train", recipe, f"train.steps={2 * index}", *keys).out.endswith("model\n")
    assert_runs_agree()


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ({"config": DENSE, "lora": {"rank": 2}}, ["parallel.pp=2"]),
        ({"config": GLM, "indexer_loss_weight": 0.1}, ["parallel.dp=2", "parallel.ep=2"]),
    ],
)
def test_grpo_draws_the_same_samples_and_learns_the_same(cli, model, layout):
    recipe = grpo_recipe(model=model, optimizer=OPTIMIZER, grpo={"beta": 0.1})
    cli.ok("train", recipe, "output=alone")
    cli.ok("train", recipe, *layout)
    assert_lines_agree("run/samples.jsonl", "alone/samples.jsonl")
    assert_runs_agree()


@pytest.mark.parametrize(
    ("command", "layout"), [("generate --n 3 --max-tokens 5", "tp=2"), ("score", "cp=2")]
)
def test_generate_and_score_write_the_same_lines(cli, command, layout):
    verb, *options = command.split()
    arguments = [verb, model_folder("model", DENSE), write_jsonl("rows.jsonl", token_rows())]
    cli.ok(*arguments, *options, "--out", "alone.jsonl")
    cli.ok(*arguments, *options, "--out", "ranks.jsonl", f"parallel.{layout}")
    assert_lines_agree("ranks.jsonl", "alone.jsonl")


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ("tp=3", "parallel.tp=3"),
        ("pp=2 vpp=2 schedule=zb_h1", "parallel.vpp=2"),
        ("ep=2", "parallel.ep=2"),
        ("pp=2 layout=Et|tL", "parallel.layout"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_before_weights_are_read(cli, keys, complaint):
    recipe = sft_recipe(model={"path": model_folder("model", DENSE)})
    Path("model/model.safetensors").write_bytes(b"unreadable")
    assert complaint in cli.refused("train", recipe, *(f"parallel.{key}" for key in keys.split()))
    assert not Path("run").exists()


def test_a_mistake_that_every_rank_meets_is_told_once(cli):
    recipe = sft_recipe(model={"path": model_folder("model", DENSE)})
    Path("model/model.safetensors").write_bytes(b"unreadable")
    assert "model.safetensors" in cli.refused("train", recipe, "parallel.pp=2")


def test_a_launcher_that_starts_too_many_ranks_is_refused(cli, monkeypatch):
    variables = {"RANK": "1", "WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    monkeypatch.setattr(os, "environ", os.environ | variables)
    message = cli.refused("train", dense_recipe(), "parallel.dp=2")
    assert "torchrun started a world of 3, but parallel.dp=2 x tp=1" in message


def endless_run(*launcher):
    """Two ranks, which give each other up after two seconds of silence."""
    Path("impatient.py").write_text(
        "from treadle import cli\nfrom treadle.distributed import child\n"
        "child.SILENCE_SECONDS = 2.0\nraise SystemExit(cli.main())\n"
    )
    recipe = dense_recipe(train={"steps": 1_000_000, "save_every": 0}, parallel={"dp": 2})
    return job(sys.executable, *launcher, "impatient.py", "train", recipe)


def ranks_once_training(process):
    wait_until(lambda: Path("run/metrics.jsonl").exists() or process.poll() is not None)
    assert process.poll() is None, process.stderr.read()
    return children(process.pid)


@pytest.mark.parametrize(
    ("victim", "number", "complaint"),
    [
        (1, signal.SIGKILL, "actor rank 1 was killed by SIGKILL"),
        (1, signal.SIGSTOP, "actor rank 1 stopped answering"),
        (0, signal.SIGKILL, "actor rank 0, the leader, died or stopped answering"),
        (0, signal.SIGSTOP, "actor rank 0, the leader, died or stopped answering"),
    ],
)
def test_a_dead_or_frozen_rank_is_named_and_ends_the_other(cli, victim, number, complaint):
    with endless_run() as leader:
        ranks = [leader.pid, *ranks_once_training(leader)]
        assert [listening_hosts(pid) for pid in ranks] == [{"127.0.0.1"}] * 2
        os.kill(ranks[victim], number)
        wait_until(lambda: not any(map(is_running, ranks[1:])))
        if victim == 0:
            leader.kill()
        out, err = leader.communicate(timeout=PATIENCE)
    assert (leader.returncode, out) == (1 if victim else -signal.SIGKILL, "")
    assert (err.count("error:"), "Traceback" in err, complaint in err) == (1, False, True), err


def test_ctrl_c_saves_and_ends_every_rank_quietly(cli):
    with endless_run() as leader:
        (follower,) = ranks_once_training(leader)
        os.killpg(leader.pid, signal.SIGINT)
        assert leader.wait(PATIENCE) == 130
        assert not is_running(follower)
        err = leader.stderr.read()
    assert err.endswith("treadle: interrupted\n")
    assert "error" not in err.lower()
    assert list(kept_checkpoints(Path("run"))) == [len(read_jsonl("run/metrics.jsonl"))]


def test_ranks_do_not_outlive_torchrun(cli):
    with endless_run(*torchrun(2)) as launcher:
        ranks = ranks_once_training(launcher)
        launcher.kill()
        try:
            wait_until(lambda: not any(map(is_running, ranks)))
        finally:
            for pid in filter(is_running, ranks):
                os.kill(pid, signal.SIGKILL)
        assert "its launcher, torchrun, has died" in launcher.stderr.read()


def test_two_hosts_under_torchrun_match_one_process(cli):
    start = two_hosts()
    cli.ok("train", recipe := dense_recipe(train={"steps": 3}), "output=alone")
    with job(*start, *TREADLE, "train", recipe, "parallel.dp=2") as hosts:
        out, err = hosts.communicate(timeout=PATIENCE)
    assert (hosts.returncode, out) == (0, f"{Path.cwd()}/run/model\n"), err
    assert_runs_agree()


def test_the_tasks_of_srun_match_one_process(cli):
    cli.ok("train", recipe := dense_recipe(train={"steps": 3}), "output=alone")
    command = [*TREADLE, "train", recipe, "parallel.pp=2"]
    step = {
        "SLURM_STEP_NUM_TASKS": 2,
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "MASTER_PORT": free_port(),
    }
    with (
        job(*command, SLURM_PROCID=1, **step) as second,
        job(*command, SLURM_PROCID=0, **step) as first,
    ):
        out, err = first.communicate(timeout=PATIENCE)
        assert (first.returncode, out) == (0, f"{Path.cwd()}/run/model\n"), err
        assert (*second.communicate(timeout=PATIENCE), second.returncode) == ("", "", 0)
    assert_runs_agree()


PEAKS = """
import json, os, processes

def peaks(completion_ids, trainer_state, **kwargs):
    if trainer_state.global_step + 1 in (20, trainer_state.max_steps):
        ranks = [os.getppid(), *processes.children(os.getppid())]
        with open("peaks.jsonl", "a") as log:
            print(json.dumps([int(processes.status(pid, "VmHWM")) for pid in ranks]), file=log)
    return evens(completion_ids)
"""


@pytest.mark.parametrize(
    ("steps", "layout"), [(200, "parallel.dp=2"), (500, "grpo.placement=rollout_apart")]
)
def test_no_process_has_its_memory_creep_over_steps_syncs_and_saves(cli, steps, layout):
    recipe = grpo_recipe(
        rewards=REWARDS + PEAKS,
        model={"config": DENSE | {"num_hidden_layers": 2, "intermediate_size": 512}},
        grpo={"reward": ["rewards.py:peaks"], "max_completion_length": 3},
        train={"steps": steps, "save_every": steps // 20},
        optimizer={"lr": 1e-5},
    )
    with job(*TREADLE, "train", recipe, layout) as leader:
        err = leader.communicate(timeout=5 * PATIENCE)[1]
    assert leader.returncode == 0, err
    early, *_, late = map(json.loads, Path("peaks.jsonl").read_text().splitlines())
    assert len(early) == 3  # With the rewards' own.
    assert late == pytest.approx(early, rel=0.05)


def test_the_leader_never_holds_the_whole_model_in_loading_saving_or_exporting(cli):
    wide = DENSE | {"hidden_size": 256, "intermediate_size": 4096, "num_hidden_layers": 16}
    recipe = sft_recipe(model={"path": model_folder("wide", wide), "lora": {"rank": 1}})
    code = """if True:
        import sys, processes
        from treadle import cli
        from treadle import load_recipe
        from treadle import train
        train(load_recipe(sys.argv[1], ["output=warm", f"model.path={sys.argv[2]}"]))
        before = int(processes.status("self", "VmHWM"))
        assert cli.main(["train", sys.argv[1], "parallel.tp=2"]) == 0
        print(1024 * (int(processes.status("self", "VmHWM")) - before))
    """
    with job(sys.executable, "-c", code, recipe, model_folder("narrow", DENSE)) as leader:
        out, err = leader.communicate(timeout=PATIENCE)
    assert leader.returncode == 0, err
    whole = Path("run/model/model.safetensors").stat().st_size
    assert 0.4 * whole < int(out.split()[-1]) < whole  # Its half, and about 75 MB at any depth.
