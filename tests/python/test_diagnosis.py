"""Runs that are built to go wrong, and what the terminal and the report say of them."""

import re
from pathlib import Path

import pytest
from samples import LLAMA, grpo_recipe, read_jsonl, sft_recipe
from treadle import load_recipe
from treadle.telemetry.report.diagnosis import Diagnosis

REWARDS = """
def zero(completions, **_):
    return [0.0] * len(completions)

def evens(completion_ids, log_metric, **_):
    log_metric("mine <b>", 1)
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]

def noise(completion_ids, **_):
    return [float(hash(tuple(ids)) % 100) for ids in completion_ids]
"""
SMALL = {"config": LLAMA | {"vocab_size": 8, "eos_token_id": 0}}
ROWS = [{"input_ids": [1 + n % 7, 1 + n // 7]} for n in range(20)]


def findings(run="run"):
    return re.findall(r'data-finding="(\w+)"', Path(run, "report.html").read_text())


def train(cli, reward, *overrides, model=SMALL):
    recipe = grpo_recipe(ROWS, REWARDS, {"reward": f"rewards.py:{reward}"}, model=model)
    return cli.ok("train", recipe, *overrides).err


@pytest.mark.parametrize("steps", [2, 8])
def test_a_reward_that_never_varies_is_no_signal(cli, steps):
    said = train(cli, "zero", f"train.steps={steps}", "grpo.max_completion_length=40")
    assert said.count("There is no signal") == 1
    assert (said.index("There is no signal") < said.index(f"step {steps}/{steps}")) == (steps == 8)
    assert findings() == ["no_signal"]


def test_too_high_a_rate_collapses_the_entropy(cli):
    said = train(
        cli,
        "noise",
        "train.steps=30",
        "optimizer.lr=1",
        "train.seed=1",
    )
    assert read_jsonl("run/metrics.jsonl")[-1]["entropy"] < 0.01
    assert "Entropy has collapsed" in said
    assert "collapse" in findings()


def test_answers_that_reach_the_limit_are_cut_off(cli):
    large = {"config": LLAMA}
    said = train(cli, "evens", "train.steps=12", "optimizer.lr=1e-4", model=large)
    assert said.count("Most answers are cut off") == 1
    assert findings() == ["cut_off"]
    page = Path("run/report.html").read_text()
    assert (
        page.index("Learning")
        < page.index("Reward: evens")
        < page.index("mine &lt;b&gt;")
        < page.index("Speed")
    )


def test_held_out_loss_that_rises_is_named_with_its_best_step(cli):
    rows = [{"input_ids": [3, 4 + n, 9 - n % 3, 4 + n % 5]} for n in range(8)]
    settings = {"steps": 30, "eval_every": 3}
    said = cli.ok("train", sft_recipe(rows, data={"eval_split": 4}, train=settings)).err
    evaluated = [line for line in read_jsonl("run/metrics.jsonl") if "eval_loss" in line]
    assert f"at step {min(evaluated, key=lambda line: line['eval_loss'])['step']} to" in said
    assert findings() == ["rising_loss"]


def test_runs_are_laid_side_by_side_with_the_settings_that_differ(cli):
    train(cli, "evens", "output=a")
    train(cli, "zero", "output=b", "optimizer.lr=0.125")
    assert cli.ok("report", "a", "b").out == "a/comparison.html\n"
    page = Path("a/comparison.html").read_text()
    assert re.findall(r"<tr><th>([\w.]+)<", page) == ["optimizer.lr", "grpo.reward"]
    assert page.split("<figcaption>")[1].count("<polyline") == 2
    assert "not a run's folder" in cli.refused("report", "a", ".")


def test_a_task_is_not_solved_while_one_of_its_rewards_has_never_paid():
    diagnosis, recipe = Diagnosis(), load_recipe("quickstart-grpo")
    for step in range(1, 31):
        reward = min(1, step / 10)
        line = {"reward": reward, "rewards/format/mean": reward, "rewards/correct/mean": 0}
        diagnosis.add(line | {"step": step, "frac_reward_zero_std": reward})
    (finding,) = diagnosis.findings(recipe, has_ended=True)
    assert "no signal from correct:" in finding.text
