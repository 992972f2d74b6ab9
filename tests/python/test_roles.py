"""GRPO with its roles apart, against the same run in one process."""

import os
import re
import signal
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch
import traces
from processes import (
    PATIENCE,
    children,
    command_line,
    descendants,
    free_port,
    is_running,
    job,
    torchrun,
    two_hosts,
    wait_until,
)
from safetensors.torch import load_file
from samples import GLM, LLAMA, REWARDS, grpo_recipe, read_jsonl
from treadle import Source
from treadle.recipe.loading import load_recipe
from treadle.recipe.roles import role_specs
from treadle.roles import messages, weight_sync
from treadle.roles.actor import Actor
from treadle.roles.connection import WorkerConnection
from treadle.roles.cores import Machine, cores_of
from treadle.roles.placed import PlacedRoles

DENSE = LLAMA | {"vocab_size": 41, "num_hidden_layers": 2, "num_key_value_heads": 2}
MODELS = {
    "dense": {"config": DENSE},
    "glm": {"config": GLM | {"vocab_size": 41}, "router_bias_rate": 0.01},
}
APART, DISAGGREGATED = "grpo.placement=rollout_apart", "grpo.placement=disaggregated"
TRAIN = (sys.executable, "-m", "treadle", "train", "recipe.yaml")


@pytest.fixture(autouse=True)
def small_buckets_and_no_orphans(monkeypatch):
    monkeypatch.setattr(weight_sync, "BUCKET_BYTES", 4096)
    before = children(os.getpid())
    yield
    assert children(os.getpid()) == before


def recipe(model="dense", rewards=REWARDS, rows=None, **grpo):
    """Three steps of four micro-batches. So large an eps keeps Adam from magnifying rounding."""
    return grpo_recipe(
        rows,
        rewards,
        {"rollout_micro_batch": 1} | grpo,
        model=MODELS[model] if isinstance(model, str) else model,
        data={"eval_path": "train.jsonl"},
        train={"steps": 3, "save_every": 1, "save_total_limit": None},
        optimizer={"lr": 1e-2, "eps": 1e-5, "weight_decay": 0.1},
    )


def train(cli, *overrides):
    return cli.ok("train", "recipe.yaml", *overrides).err


def assert_same_run(run="run", expected="alone"):
    for log, keys in (
        ("samples", "step prompt_ids completion_ids logprobs reward advantage weight_version"),
        ("metrics", "step loss grad_norm reward entropy kl num_tokens eval_reward"),
    ):
        lines, wanted = (read_jsonl(f"{folder}/{log}.jsonl") for folder in (run, expected))
        for line, other in zip(lines, wanted, strict=True):
            for key in keys.split():
                assert line.get(key) == pytest.approx(other.get(key), abs=1e-4), key
    weights = [load_file(f"{folder}/model/model.safetensors") for folder in (run, expected)]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


def assert_metrics_follow_from_the_trace(run, placement):
    for line in read_jsonl(f"{run}/metrics.jsonl"):
        assert len(traces.read_spans(run, "rollout", line["step"])) == 4
        logged = {key: line[key] for key in line if re.match("perf/(?!pipeline)", key)}
        assert logged == pytest.approx(traces.step_metrics(run, line["step"], placement), abs=2e-5)


def assert_sampled_by_the_actors_very_weights(run="run"):
    """Those of the checkpoint that each sample names, loaded afresh."""
    for sample in read_jsonl(f"{run}/samples.jsonl")[::4]:
        if version := sample["weight_version"]:
            model = Source(f"{run}/checkpoints/step-{version:06}").load()
            (logprobs,) = model.score([sample["prompt_ids"] + sample["completion_ids"]])
            assert logprobs[len(sample["prompt_ids"]) - 1 :] == sample["logprobs"]


def column(log, key, run="run"):
    return [line.get(key) for line in read_jsonl(f"{run}/{log}.jsonl")]


def worker(name, parent=None):
    (pid,) = (
        pid
        for pid in children(parent or os.getpid())
        if command_line(pid).endswith(f"roles.worker\0{name}\0")
    )
    return pid


def spy(monkeypatch, owner, name, before):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: (before(*a), real(*a, **k))[1])


def kill_on(monkeypatch, **victims):
    """Kills the worker that gets the Nth request of a kind: Sample=[N]."""
    seen = Counter()

    def before(connection, request):
        seen[kind := type(request).__name__] += 1
        if seen[kind] in victims.get(kind, ()):
            os.kill(worker(connection.spec.name), signal.SIGKILL)

    spy(monkeypatch, WorkerConnection, "post", before)


@pytest.mark.parametrize("model", MODELS)
def test_every_placement_gives_the_same_run_and_metrics_that_follow_from_its_trace(cli, model):
    recipe(model, beta=0.1, logprob_gap_every=1)
    train(cli, "output=alone")
    train(cli, "output=apart", APART)
    train(cli, DISAGGREGATED, "parallel.pp=2", "rollout.dp=2")
    runs = {"alone": "colocated", "apart": "rollout_apart", "run": "disaggregated"}
    for run, placement in runs.items():
        assert_same_run(run)
        assert_metrics_follow_from_the_trace(run, placement)
        assert column("metrics", "logprob_gap/max", run) == [0, 0, 0]
    assert_sampled_by_the_actors_very_weights()
    first = {(role, 0) for role in ("controller", "actor", "rollout", "reference", "reward")}
    assert traces.tracks("alone") == traces.tracks("apart") == first
    assert traces.tracks("run") == first | {("actor", 1), ("rollout", 1)}


def test_replicas_draw_samples_of_their_own_for_updates_that_straddle_micro_batches(cli):
    settings = {"rollout_micro_batch": 3, "mini_batch_size": 2, "num_iterations": 2}
    recipe(rows=[{"input_ids": [5]}] * 6, scale_rewards="batch", **settings)
    train(cli, "output=alone", "train.batch_size=6", "grpo.rollout_micro_batch=null")
    train(cli, DISAGGREGATED, "rollout.replicas=2", "train.batch_size=6")
    assert_same_run()
    assert len(set(map(tuple, column("samples", "completion_ids")))) == 72
    assert {"rollout 0", "rollout 1"} == {span.role for span in traces.read_spans("run", "rollout")}
    for line in read_jsonl("run/metrics.jsonl"):  # With beta 0 there is no reference to time.
        assert line["perf/first_micro_batch_rollout_time"] > 0
        assert None not in line.values()
        assert not [key for key in line if "refer" in key]


def test_rewards_reference_and_actor_begin_while_sampling_goes_on(cli, monkeypatch):
    trained, waits = threading.Event(), []

    def hold_back_the_last(connection, request):
        if isinstance(request, messages.Sample) and '"first_index": 3' in request.options:
            waits.append(trained.wait(PATIENCE))

    spy(monkeypatch, WorkerConnection, "post", hold_back_the_last)
    spy(monkeypatch, Actor, "forward_backward", lambda *_: trained.set())
    recipe({"config": DENSE, "lora": {"rank": 2}}, beta=0.1, rollout_micro_batch=None)
    sizes = []
    spy(
        monkeypatch,
        WorkerConnection,
        "post",
        lambda _, request: sizes.append(getattr(request, "size", 0)),
    )
    log = train(cli, APART, "data.eval_path=null")
    assert waits == [True] * 3
    assert_sampled_by_the_actors_very_weights()
    # Only the adapters travel: at the start and after each step, with some padding.
    adapters = 4 * int(re.search(r"([\d,]+) trainable", log)[1].replace(",", ""))
    assert 4 * adapters <= sum(sizes) < 8 * adapters


def test_a_sampler_with_another_tp_has_its_expert_choices_replayed(cli, monkeypatch):
    recipe("glm")
    replayed = []
    spy(monkeypatch, Actor, "forward_backward", lambda _, g, loss: replayed.extend(g))
    train(cli, "output=alone")
    assert {bool(group.routing) for group in replayed} == {False}
    replayed.clear()
    train(cli, APART, "parallel.tp=2")
    assert {bool(group.routing) for group in replayed} == {True}
    assert_same_run()
    assert_sampled_by_the_actors_very_weights()


def test_a_samplers_expert_choices_are_not_replayed_once_the_weights_have_moved(cli):
    recipe("glm", mini_batch_size=1, num_iterations=2)
    train(cli, "output=alone", "train.steps=1")
    train(cli, APART, "rollout.tp=2", "train.steps=1")
    assert_same_run()


def test_a_sync_that_lacks_a_bucket_is_an_error(cli, monkeypatch):
    spy(monkeypatch, weight_sync.WeightSender, "send", lambda sender, _: sender._sizes.pop())
    assert "rollout: " in cli.refused("train", recipe(), APART)
    assert not Path("run/samples.jsonl").exists()


def test_sampling_runs_ahead_within_its_bound_and_groups_past_it_are_dropped(cli, monkeypatch):
    recipe(rows=[{"input_ids": [5, 6, 7]}], max_staleness=1, placement="rollout_apart")

    def sync(placement, step, real=PlacedRoles.sync):
        wait_until(lambda: not placement._rollout._jobs)  # As if the actor were the slower role.
        if step != 3:  # As if it had missed one: step 5 is then sampled by the weights of step 2.
            real(placement, step)

    monkeypatch.setattr(PlacedRoles, "sync", sync)
    train(cli, "train.steps=6")
    assert column("samples", "weight_version") == [v for v in (0, 0, 1, 2, 4, 4) for _ in range(16)]
    assert column("metrics", "staleness/max") == [0, 1, 1, 1, 0, 1]
    assert column("metrics", "staleness/dropped_groups") == [0, 0, 0, 0, 4, 0]
    assert_sampled_by_the_actors_very_weights()
    # Stale samples are weighed by their importance, and so can be clipped in a first update.
    clipped = column("metrics", "clip_ratio/region_mean")
    assert clipped[0] == clipped[4] == 0 < clipped[1]


def test_workers_killed_mid_step_are_restarted_and_the_run_is_unchanged(cli, monkeypatch):
    recipe(beta=0.1)
    train(cli, "output=alone")
    kill_on(monkeypatch, Sample=[6], Score=[10], Commit=[2])
    log = train(cli, DISAGGREGATED)
    assert log.count("rollout rank 0 was killed by SIGKILL") == 2
    assert log.count("starting reference again") == 1
    assert_same_run()
    assert sum(column("metrics", "restarts")) == len(traces.read_spans("run", "restart")) == 3
    assert_metrics_follow_from_the_trace("run", "disaggregated")


def test_a_worker_that_keeps_dying_ends_the_run(cli, monkeypatch):
    kill_on(monkeypatch, Load=[1, 2, 3])
    result = cli.run("train", recipe(), APART)
    assert result.status == 1
    assert re.search("error: rollout rank 0 was killed .* third start in a row", result.err)


def test_a_worker_that_is_lost_for_good_loses_no_finished_step(cli, monkeypatch):
    recipe()
    train(cli, "output=alone")
    with monkeypatch.context() as patch:
        kill_on(patch, Sample=[5], Load=[2, 3, 4])
        result = cli.run("train", "recipe.yaml", APART, "train.save_every=0")
    assert result.status == 1
    assert "third start in a row. The run is saved at step 1" in result.err
    assert "resuming" in train(cli, APART)
    assert_same_run()


def test_a_stuck_reward_is_named_and_leaves_no_role_waiting(cli):
    stuck = "def evens(completions, trainer_state):\n  while trainer_state.global_step: pass\n"
    recipe(rewards=stuck + "  return [1] * len(completions)", reward_timeout=0.2)
    threads = set(threading.enumerate())
    message = cli.refused("train", "recipe.yaml", APART)
    assert "step 2: reward function evens: timed out" in message
    assert "slow overall" in message
    wait_until(lambda: set(threading.enumerate()) <= threads)


PAUSING = """
import os, pathlib, time
def evens(completion_ids, trainer_state, **kwargs):
    if "PAUSE" in os.environ and trainer_state.global_step == 2 and pathlib.Path(SAVED).exists():
        pathlib.Path("paused").touch()
        time.sleep(600)
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
SAVED = "run/checkpoints/step-000001"
"""


@pytest.mark.parametrize("rank", [0, 1])
def test_a_dead_actor_ends_every_role_and_the_run_resumes_with_each_prompt_once(cli, rank):
    recipe(rewards=PAUSING)
    train(cli, "output=alone")
    ahead = (APART, "grpo.max_staleness=1")
    with job(*TRAIN, *ahead, f"parallel.dp={1 + rank}", PAUSE=1) as process:
        wait_until(lambda: Path("paused").exists() or process.poll() is not None)
        others = children(process.pid)
        actors = [process.pid, *(p for p in others if "follower" in command_line(p))]
        os.kill(actors[rank], signal.SIGKILL)
        _, log = process.communicate(timeout=60)
    assert process.returncode == (-signal.SIGKILL, 1)[rank]
    assert f"error: actor rank {rank}" in log
    assert "Traceback" not in log
    wait_until(lambda: not any(map(is_running, others)))
    assert "resuming" in train(cli, *ahead[: 2 * (1 - rank)])
    for key in ("step", "prompt_ids"):
        assert column("samples", key) == column("samples", key, "alone")
    assert [span.args["step"] for span in traces.read_spans("run", "global_step")] == [1, 2, 3]


def test_no_role_outlives_a_launcher_that_is_killed_mid_step(cli):
    recipe(rewards=PAUSING, beta=0.1, reward_timeout=600)
    with job(sys.executable, *torchrun(3), *TRAIN[1:], DISAGGREGATED, PAUSE=1) as launcher:
        wait_until(lambda: Path("paused").exists() or launcher.poll() is not None)
        others = descendants(launcher.pid)
        launcher.kill()
        try:
            assert len(others) == 6  # The controller, its rewards, and two for each other role.
            wait_until(lambda: not any(map(is_running, others)))
        finally:
            for pid in filter(is_running, others):
                os.kill(pid, signal.SIGKILL)
        log = launcher.stderr.read()
    for role in ("actor", "rollout", "reference"):
        assert f"error: {role} rank 0: its launcher, torchrun, has died" in log
    assert "Traceback" not in log


KILLING = """
import os, pathlib, signal, processes
def kill(trainer_state, completions):
    if trainer_state.global_step == 1 and (parent := pathlib.Path("parent")).exists():
        os.kill(*processes.children(int(parent.read_text())), signal.SIGKILL)
        parent.unlink()
    return [None] * len(completions)
"""


def test_a_replica_on_a_launchers_processes_is_restarted_when_one_rank_dies(cli, monkeypatch):
    recipe(rewards=REWARDS + KILLING, reward=["rewards.py:evens", "rewards.py:kill"])
    train(cli, "output=alone")
    world = {"WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    settings = (APART, "rollout.pp=2")
    # The first start gets its weights as if it were on another host.
    spy(
        monkeypatch,
        weight_sync.WeightSender,
        "connect",
        lambda _, x, *__: setattr(x, "is_local", x.attempt > 1),
    )
    with (
        job(*TRAIN, *settings, RANK=1, **world) as leader,
        job(*TRAIN, *settings, RANK=2, **world) as follower,
    ):
        Path("parent").write_text(str(follower.pid))
        for name, value in (world | {"RANK": 0}).items():
            monkeypatch.setenv(name, str(value))
        log = train(cli, *settings)
        assert (log.count("rollout rank 1 was killed"), log.count("by broadcast")) == (1, 1)
        assert [process.wait(PATIENCE) for process in (leader, follower)] == [0, 0]
    assert_same_run()


CUTTING = """
import pathlib, subprocess
def cut(trainer_state, completions):
    if trainer_state.global_step == 1 and not pathlib.Path("cut").exists():
        pathlib.Path("cut").touch()
        subprocess.run("ip link set cable0 down".split(), check=True)
        subprocess.Popen("sleep 5; ip link set cable0 up", shell=True)
    return [None] * len(completions)
"""
# Where the kernel allows it, each host's clock is set some hours off the other's.
HOST = """#!/bin/sh
clock="unshare --time --fork --monotonic $(ip link show cable0 >/dev/null 2>&1; echo $?)0000"
$clock true 2>/dev/null || clock=
exec $clock "%s" "$@"
"""


def test_a_run_on_two_hosts_survives_a_cut_and_is_traced_on_one_clock(cli):
    hosts = two_hosts()
    recipe(rewards=REWARDS + CUTTING, reward=["rewards.py:evens", "rewards.py:cut"])
    train(cli, "output=alone", "grpo.reward=rewards.py:evens")
    Path("host").write_text(HOST % sys.executable)
    Path("host").chmod(0o700)
    with job(*hosts, "./host", *TRAIN[1:], DISAGGREGATED) as process:
        _, log = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, log
    assert "weights go by broadcast" in log
    assert_same_run()
    assert column("metrics", "step_time")[1] > 4.5
    assert column("metrics", "restarts") == [0, 0, 0]
    assert_metrics_follow_from_the_trace("run", "disaggregated")
    for step in (1, 2, 3):
        (whole,) = traces.read_spans("run", "global_step", step)
        sampled, rewarded = (traces.read_spans("run", name, step) for name in ("rollout", "reward"))
        for sampling, reward in zip(sampled, rewarded, strict=True):
            assert whole.begin <= sampling.begin < sampling.end <= reward.begin


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["grpo.max_staleness=1"], "grpo.max_staleness needs grpo.placement"),
        (["rollout.replicas=2"], "rollout.replicas needs grpo.placement"),
        ([APART, "grpo.beta=1", "reference.dp=2"], "reference.dp needs grpo.placement=disagg"),
        ([DISAGGREGATED, "reference.cores=1"], "grpo.beta above 0"),
        ([APART, "rollout.tp=3"], "rollout.tp=3"),
        ([APART, "rollout.replicas=4096", "rollout.dp=4096"], "more than this host's memory"),
    ],
)
def test_roles_that_cannot_be_are_refused_before_anything_is_written(cli, overrides, message):
    assert message in cli.refused("train", recipe(), *overrides)
    assert not Path("run").exists()


def test_a_launchers_world_must_hold_every_role(cli, monkeypatch):
    world = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    for name, value in world.items():
        monkeypatch.setenv(name, value)
    message = cli.refused("train", recipe(beta=0.1), DISAGGREGATED, "rollout.tp=2")
    assert "1 for actor, 2 for rollout, 1 for reference" in message


def test_cores_go_to_roles_as_asked_and_else_by_their_ranks_on_each_host(cli):
    def shares(hosts, *overrides):
        specs = role_specs(
            load_recipe(recipe(beta=1), [DISAGGREGATED, "parallel.dp=2", *overrides])
        )
        machines = [Machine(host, list(range(16)), 16) for host in hosts]
        return [cores_of(spec, specs, machines) for spec in specs]

    assert shares("aaaa") == [8, 4, 4]
    assert shares("aabb") == [16, 8, 8]
    assert shares("aaaaa", "rollout.replicas=2", "rollout.cores=5") == [4, 5, 5, 2]
    assert shares("aaaa", "rollout.cores=16") == [1, 16, 1]
