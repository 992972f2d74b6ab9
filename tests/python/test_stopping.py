"""Ctrl-C and SIGTERM save the run, wherever and however often they arrive."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import traces
import treadle
from processes import (
    PATIENCE,
    descendants,
    free_port,
    is_running,
    job,
    open_files,
    torchrun,
    wait_until,
)
from samples import (
    LLAMA,
    REWARDS,
    contents,
    grpo_recipe,
    outcome,
    read_jsonl,
    sft_recipe,
    token_rows,
    write_jsonl,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from treadle.base.run_files import kept_checkpoints
from treadle.model.distributed import DistributedModel
from treadle.roles.actor import Actor

MODEL = {"config": LLAMA | {"vocab_size": 41, "num_key_value_heads": 2}}
SECTIONS = {"model": MODEL, "train": {"steps": 6, "save_every": 0}}
TRAIN = ("-m", "treadle", "train", "recipe.yaml")
APART = "grpo.placement=rollout_apart"
SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1]


def assert_stopped_after(step, log):
    assert f"stopped after step {step} of" in log, log
    assert ("error" in log.lower(), "Traceback" in log) == (False, False), log
    assert list(kept_checkpoints(Path("run"))) == [step]
    assert len(read_jsonl("run/metrics.jsonl")) == step
    assert not Path("run/model").exists()


def assert_resumes_as_unbroken(cli, *overrides):
    cli.ok("train", "recipe.yaml", *overrides)
    cli.ok("train", "recipe.yaml", *overrides, "output=whole")
    assert outcome("run") == outcome("whole")


@contextmanager
def signalled_at_update(monkeypatch, version, number):
    def optim_step(actor, lr, real=Actor.optim_step):
        if actor.model.version == version:
            signal.raise_signal(number)
        return real(actor, lr)

    with monkeypatch.context() as patch:
        patch.setattr(Actor, "optim_step", optim_step)
        yield


@pytest.mark.parametrize("number", SIGNALS)
@pytest.mark.parametrize("task", ["sft", "grpo"])
def test_a_step_that_has_begun_to_update_is_finished_and_saved(cli, monkeypatch, task, number):
    if task == "sft":
        sft_recipe(**SECTIONS)
    else:
        grpo_recipe(grpo={"mini_batch_size": 2, "rollout_micro_batch": 1}, **SECTIONS)
    with signalled_at_update(monkeypatch, 2, number):
        stopped = cli.run("train", "recipe.yaml")
    assert (stopped.status, stopped.out) == (128 + number, "")
    assert_stopped_after(3 if task == "sft" else 2, stopped.err)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert_resumes_as_unbroken(cli)


@pytest.mark.parametrize("harm", ["return [0] * len(completions)", "raise OSError('pool broke')"])
def test_rewards_that_the_signal_may_have_spoilt_are_not_trained_on(cli, harm):
    code = f"""
import pathlib, signal
def spoilt(completions, completion_ids, trainer_state):
    if trainer_state.global_step == 3 and not pathlib.Path("signalled").exists():
        pathlib.Path("signalled").touch()
        signal.raise_signal(signal.SIGINT)
        {harm}
    return evens(completion_ids)
"""
    grpo_recipe(rewards=REWARDS + code, grpo={"reward": "rewards.py:spoilt"}, **SECTIONS)
    assert_stopped_after(3, cli.run("train", "recipe.yaml").err)
    assert_resumes_as_unbroken(cli)


def test_an_evaluation_that_the_signal_breaks_does_not_cost_the_steps_before_it(cli):
    code = """
import signal
def broken(completion_ids, trainer_state):
    if trainer_state.global_step == 2:
        signal.raise_signal(signal.SIGTERM)
        raise OSError("pool broke")
    return evens(completion_ids)
"""
    grpo_recipe(rewards=REWARDS + code, grpo={"reward": "rewards.py:broken"}, **SECTIONS)
    stopped = cli.run("train", "recipe.yaml", "data.eval_path=train.jsonl", "train.eval_every=2")
    assert (stopped.status, "evaluation is left until" in stopped.err) == (143, True)
    assert list(kept_checkpoints(Path("run"))) == [len(read_jsonl("run/metrics.jsonl"))] == [2]


EVALUATED = ("data.eval_path=held.jsonl", "train.eval_every=3", "train.eval_on_start=true")


@pytest.mark.parametrize("step", [0, 3, 6])
@pytest.mark.parametrize("task", ["sft", "grpo"])
def test_a_stop_cuts_an_evaluation_short_and_the_resumed_run_makes_it_up(
    cli, monkeypatch, task, step
):
    method, key = ("evaluate", "eval_loss") if task == "sft" else ("sample", "eval_reward")
    (sft_recipe if task == "sft" else grpo_recipe)(**SECTIONS)
    write_jsonl("held.jsonl", token_rows(24))
    overrides, real = (*EVALUATED, "train.micro_batch_tokens=16"), getattr(DistributedModel, method)

    def signalling(model, *args, **options):
        if model.version == step and not options.get("step"):
            calls.append(signal.raise_signal(signal.SIGTERM))
        return real(model, *args, **options)

    for _ in range(2):  # The second stop comes while the first one's evaluation is made up.
        with monkeypatch.context() as patch:
            patch.setattr(DistributedModel, method, signalling)
            calls = []
            stopped = cli.run("train", "recipe.yaml", *overrides)
        assert (stopped.status, len(calls)) == (143, 1)
        if step:
            assert_stopped_after(step, stopped.err)
    assert_resumes_as_unbroken(cli, *overrides)
    board = EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in board.Scalars(key)] == [3, 6]
    assert [event.step for event in board.Scalars("loss")] == [1, 2, 3, 4, 5, 6]
    assert [span.args["step"] for span in traces.read_spans("run", "evaluation")] == [1, 3, 6]
    assert "held out, step 6" in Path("run/report.html").read_text()
    assert "nothing is left" in cli.ok("train", "recipe.yaml", *overrides).err


def test_a_stop_cuts_short_an_evaluation_whose_sampler_is_apart(cli):
    code = """
import pathlib, signal
def stopping(completion_ids, trainer_state):
    if trainer_state.global_step == 3 and not pathlib.Path("signalled").exists():
        pathlib.Path("signalled").touch()
        signal.raise_signal(signal.SIGINT)
        return [0] * len(completion_ids)
    return evens(completion_ids)
"""
    grpo = {"reward": "rewards.py:stopping", "rollout_micro_batch": 1}
    grpo_recipe(rewards=REWARDS + code, grpo=grpo, **SECTIONS)
    write_jsonl("held.jsonl", token_rows(24))
    assert_stopped_after(3, cli.run("train", "recipe.yaml", APART, *EVALUATED).err)
    cli.ok("train", "recipe.yaml", APART, *EVALUATED)
    cli.ok("train", "recipe.yaml", *EVALUATED, "output=whole")
    resumed, whole = (read_jsonl(f"{run}/metrics.jsonl") for run in ("run", "whole"))
    assert resumed[2]["eval_reward"] == whole[2]["eval_reward"] > 0


def test_a_program_is_interrupted_after_the_save_and_keeps_its_own_handler(cli, monkeypatch):
    recipe, got = treadle.load_recipe(sft_recipe(**SECTIONS)), []
    with signalled_at_update(monkeypatch, 1, signal.SIGINT), pytest.raises(KeyboardInterrupt):
        treadle.train(recipe)
    assert list(kept_checkpoints(Path("run"))) == [2]
    signal.signal(signal.SIGTERM, lambda number, _: got.append(number))
    try:
        with signalled_at_update(monkeypatch, 3, signal.SIGTERM):
            assert treadle.train(recipe).exists()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    assert got == [signal.SIGTERM]


# Holds step 3 back until the file `go` is there.
WAITING = """
import pathlib, time
def evens(completion_ids, trainer_state):
    while trainer_state.global_step == 2 and not pathlib.Path("go").exists():
        pathlib.Path("waiting").touch()
        time.sleep(0.01)
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
"""


@contextmanager
def waiting_run(*command, **variables):
    with job(sys.executable, *command, **variables) as process:
        wait_until(lambda: Path("waiting").exists() or process.poll() is not None)
        assert process.poll() is None, process.stderr.read()
        yield process


def read_until(process, words):
    log = ""
    while words not in log:
        line = process.stderr.readline()
        assert line, log
        log += line
    return log


def release(process):
    """Lets the run go on once it has heard the signal, and gives its log."""
    log = read_until(process, "saving the last whole step")
    Path("go").touch()
    return log + process.stderr.read()


@pytest.mark.parametrize(
    ("number", "whom", "layout"),
    [
        (signal.SIGINT, "the group", [APART]),
        (signal.SIGTERM, "every process", [APART, "rollout.dp=2"]),
        (signal.SIGTERM, "rank 1", ["parallel.dp=2"]),
    ],
)
def test_a_signal_to_several_processes_saves_and_ends_them_all(cli, number, whom, layout):
    grpo_recipe(rewards=WAITING, grpo={"rollout_micro_batch": 1}, **SECTIONS)
    with waiting_run(*TRAIN, *layout) as leader:
        others = descendants(leader.pid)
        targets = {"the group": [-leader.pid], "every process": [*others, leader.pid]}
        for pid in targets.get(whom, others):
            os.kill(pid, number)
        log = release(leader)
        assert leader.wait(PATIENCE) == 128 + number
        wait_until(lambda: not any(map(is_running, others)))
    assert "SIGTERM at actor rank 1" in log or whom != "rank 1"
    assert_stopped_after(2, log)
    if "parallel.dp=2" not in layout:  # Where the sampler runs changes no bit of the weights.
        for output in ("run", "whole"):
            cli.ok("train", "recipe.yaml", f"output={output}")
        assert contents("run/model") == contents("whole/model")


def test_under_a_launcher_each_process_may_get_sigterm_twice(cli):
    """Slurm signals every process, and torchrun passes its own on."""
    grpo_recipe(rewards=WAITING, **SECTIONS)
    with waiting_run(*torchrun(3), *TRAIN, APART, "parallel.dp=2") as launcher:
        others = descendants(launcher.pid)
        for pid in [*others, launcher.pid]:
            os.kill(pid, signal.SIGTERM)
        log = release(launcher)
        wait_until(lambda: not any(map(is_running, others)))
    assert "stopped after step 2 of" in log, log
    assert "treadle: error" not in log, log
    assert list(kept_checkpoints(Path("run"))) == [2]


def test_a_host_that_has_only_a_worker_can_ask_for_the_stop(cli):
    grpo_recipe(**SECTIONS | {"train": {"steps": 10**6, "save_every": 0}})
    world = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with (
        job(sys.executable, *TRAIN, APART, RANK=0, **world) as controller,
        job(sys.executable, *TRAIN, APART, RANK=1, **world) as keeper,
    ):
        read_until(controller, "step 1/")
        keeper.terminate()
        log = controller.stderr.read()
        assert (controller.wait(PATIENCE), keeper.wait(PATIENCE)) == (143, 0), log
    assert "SIGTERM at rollout rank 0" in log
    assert_stopped_after(len(read_jsonl("run/metrics.jsonl")), log)


# Its process cannot be unwound while libc has it, as during a long save.
DEAF = """
import ctypes, pathlib, signal
def evens(completions, trainer_state):
    if trainer_state.global_step == 2:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        pathlib.Path("waiting").touch()
        ctypes.CDLL(None).sleep(600)
    return [0] * len(completions)
"""


@pytest.mark.parametrize("rewards", [WAITING, DEAF], ids=["in Python", "in C"])
def test_a_second_ctrl_c_leaves_at_once(cli, rewards):
    grpo_recipe(rewards=rewards, grpo={"reward_timeout": 600}, **SECTIONS)

    with waiting_run(*TRAIN) as process:
        os.killpg(process.pid, signal.SIGINT)
        read_until(process, "Ctrl-C again leaves at once")
        time.sleep(1)  # One that follows at once is taken for an echo of the first.
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(PATIENCE) == 130
        assert process.stderr.read() == "treadle: interrupted\n"
    assert not kept_checkpoints(Path("run"))


def test_the_run_is_saved_when_ctrl_c_has_ended_the_reader_of_its_log(cli):
    grpo_recipe(rewards=WAITING, **SECTIONS)
    with waiting_run(*TRAIN) as process:
        process.stderr.close()
        os.killpg(process.pid, signal.SIGINT)
        Path("go").touch()
        assert process.wait(PATIENCE) == 130
    assert list(kept_checkpoints(Path("run"))) == [len(read_jsonl("run/metrics.jsonl"))]


FORKING = """
import multiprocessing, os, pathlib, signal, time
def evens(completions, trainer_state):
    helper = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
    helper.start()
    if trainer_state.global_step == 2 and not pathlib.Path("waiting").exists():
        pathlib.Path("waiting").touch()
        time.sleep(600)
    helper.terminate()
    helper.join()
    return [0] * len(completions)
"""


def test_a_rewards_processes_take_their_own_signals_hold_no_lock_and_end_with_the_run(cli):
    grpo_recipe(rewards=FORKING, **SECTIONS)
    with waiting_run(*TRAIN) as process:
        helpers = descendants(process.pid)
        assert len(helpers) == 2
        assert not any(".lock" in name for helper in helpers for name in open_files(helper))
        process.kill()
        wait_until(lambda: not any(map(is_running, helpers)))
    cli.ok("train", grpo_recipe(**SECTIONS))


def test_the_run_is_saved_when_its_terminal_closes(cli):
    grpo_recipe(rewards=WAITING, **SECTIONS)
    terminal, own_end = os.openpty()
    command = ["setsid", "--ctty", sys.executable, *TRAIN]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), own_end)
    with subprocess.Popen(command, env=os.environ | {"TERM": "xterm"}, **streams) as process:
        try:
            os.close(own_end)
            while not Path("waiting").exists():
                os.read(terminal, 4096)
            os.close(terminal)
            time.sleep(0.5)
            Path("go").touch()
            assert process.wait(PATIENCE) == 128 + signal.SIGHUP
        finally:
            process.kill()
    assert list(kept_checkpoints(Path("run"))) == [len(read_jsonl("run/metrics.jsonl"))]
