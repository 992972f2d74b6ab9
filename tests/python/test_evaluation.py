"""`treadle eval`, held-out splits, the best checkpoint, and what samples say of themselves."""

import itertools
import json
import math
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from statistics import fmean, stdev

import pytest
import torch
import transformers
import treadle
from samples import (
    LLAMA,
    REWARDS,
    chat,
    contents,
    grpo_recipe,
    model_folder,
    read_jsonl,
    sft_recipe,
    token_rows,
    write_jsonl,
)
from treadle import load_recipe
from treadle.data.splits import open_splits
from treadle.model.pins import Pins
from treadle.training.estimates import pass_at

BINARY = (
    REWARDS
    + """
def first_even(completion_ids, **_):
    return [float(ids[0] % 2 == 0) for ids in completion_ids]
"""
)
QUESTIONS = [{"prompt": f"Number {n}?", "answer": str(n)} for n in range(12)]


def table(cli, *arguments):
    return json.loads(cli.ok("eval", *arguments, "--json").out)


def recipe_of(task):
    both = {"data": {"eval_split": 4}, "train": {"eval_on_start": True}}
    if task == "grpo":
        rewards = {"reward": ["rewards.py:evens", "rewards.py:first_even"]}
        return grpo_recipe(QUESTIONS, BINARY, rewards, **both)
    if task == "dpo":
        rows = [row | {"chosen": " yes", "rejected": " no"} for row in QUESTIONS]
        return sft_recipe(
            [{k: v for k, v in r.items() if k != "answer"} for r in rows], task="dpo", **both
        )
    if task == "distill":
        own = {"teacher": model_folder("teacher", LLAMA, seed=3), "max_completion_length": 5}
        return sft_recipe(QUESTIONS, task="distill", distill=own, **both)
    model = {"config": LLAMA, "export_dtype": "bfloat16"} | ({"lora": {}} if task == "lora" else {})
    return sft_recipe(token_rows(12), model=model, **both)


@pytest.mark.parametrize("task", ["sft", "lora", "grpo", "dpo", "distill"])
def test_eval_gives_what_the_run_logged_before_and_after(cli, task):
    recipe = recipe_of(task)
    before = table(cli, recipe)
    assert (list(before), Path("run").exists()) == (["base"], False)
    cli.ok("train", recipe)
    stored, (first, last) = contents("run"), read_jsonl("run/metrics.jsonl")
    figures = table(cli, recipe)
    assert figures["base"] == before["base"]
    for model, line, prefix in (("base", first, "initial_eval_"), ("tuned", last, "eval_")):
        logged = {k.removeprefix(prefix): v for k, v in line.items() if k.startswith(prefix)}
        assert logged
        assert {k: figures[model][k]["value"] for k in logged} == pytest.approx(logged, abs=2e-6)
    assert contents("run") == stored


def test_a_rewards_mean_error_and_pass_at_k_follow_from_the_samples_that_are_kept(cli):
    recipe = recipe_of("grpo")
    figures = table(cli, recipe, "--out", "samples.jsonl")["base"]
    lines = read_jsonl("samples.jsonl")
    groups = [[line["rewards/first_even"] for line in lines[at : at + 4]] for at in range(0, 16, 4)]
    means = list(map(fmean, groups))
    assert figures["rewards/first_even/mean"] == pytest.approx(
        {"value": fmean(means), "error": stdev(means) / 2}
    )
    for k in (1, 2, 4):
        passed = fmean(max(some) for group in groups for some in itertools.combinations(group, k))
        assert figures[f"rewards/first_even/pass@{k}"]["value"] == pytest.approx(passed)
    for line in lines:
        assert line["treadle/row"] in QUESTIONS
        assert line["reward"] == pytest.approx(line["rewards/evens"] + line["rewards/first_even"])
    assert "±" in cli.ok("eval", recipe).out
    assert "is an input" in cli.refused("eval", recipe, "--out", "train.jsonl")
    assert "has not been trained" in cli.refused("eval", recipe, "tuned")
    assert "holds no rows out" in cli.refused("eval", sft_recipe())


def test_pass_at_k_leaves_out_skipped_samples():
    assert pass_at(2, [None, 0.0, 1.0, 0.5]) == pytest.approx((2 / 3, 1))
    assert pass_at(4, [None, 0.0, 1.0, 0.5]) == (0, 0)


def test_a_runs_samples_have_their_scores_and_rows_and_evaluations_are_kept_once(cli):
    cli.ok("train", recipe := recipe_of("grpo"), "train.save_every=1", "train.eval_every=1")
    kept = Path("run/eval_samples.jsonl").read_bytes()
    lines = read_jsonl("run/eval_samples.jsonl")
    assert [line["step"] for line in lines] == [0] * 16 + [1] * 16 + [2] * 16
    assert fmean(line["reward"] for line in lines[-16:]) == pytest.approx(
        read_jsonl("run/metrics.jsonl")[-1]["eval_reward"]
    )
    for line in lines + read_jsonl("run/samples.jsonl"):
        assert line["treadle/row"]["prompt"] == line["prompt"]
        assert line["rewards/first_even"] == float(line["completion_ids"][0] % 2 == 0)
    for later in ("run/model", "run/checkpoints/step-000002"):
        shutil.rmtree(later)
    cli.ok("train", recipe)
    assert Path("run/eval_samples.jsonl").read_bytes() == kept


def test_generate_takes_the_runs_columns_and_writes_the_row(cli):
    rows = [{"Q": f"{n}?", "A": str(n)} for n in range(4)]
    cli.ok("train", sft_recipe(rows, data={"columns": {"user": "Q", "assistant": "A"}}))
    for model, given in (("run", rows), ("run/model", [{"Q": "1?"}])):
        cli.ok(
            "generate",
            model,
            write_jsonl("ask.jsonl", given),
            "--out",
            "out.jsonl",
            "--max-tokens",
            2,
        )
        lines = read_jsonl("out.jsonl")
        assert [line["columns"]["Q"] for line in lines] == [row["Q"] for row in given]
        assert lines[-1]["prompt_ids"][-1] == 259  # It opens the assistant's turn.


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(5))
def test_a_split_keeps_equal_prompts_on_one_side_whatever_the_order(cli, seed):
    rng = random.Random(seed)
    rows = [{"messages": chat(f"q{rng.randrange(40)}", f"a{n}")} for n in range(120)]

    def prompts():
        recipe = treadle.load_recipe(sft_recipe(rows, data={"eval_split": 0.2}))
        return [
            [r.columns["messages"][0]["content"] for r in part]
            for part in open_splits(recipe, Pins())
        ]

    trained, held_out = prompts()
    assert not {*trained} & {*held_out}
    assert len(trained) + len(held_out) == 120
    assert abs(len(held_out) - 24) <= 4
    rng.shuffle(rows)
    assert sorted(prompts()[1]) == sorted(held_out)


def test_a_split_that_cannot_be_made_or_that_changes_is_refused(cli):
    same = [{"messages": chat("q", f"a{n}")} for n in range(9)]
    assert "keeps equal prompts together" in cli.refused(
        "train", sft_recipe(same), "data.eval_split=2"
    )
    assert "leaves none" in cli.refused("train", sft_recipe(), "data.eval_split=10")
    cli.ok("train", "recipe.yaml", "data.eval_split=2")
    assert "data.eval_split" in cli.refused(
        "train", "recipe.yaml", "data.eval_split=4", "train.steps=3"
    )
    for model in ("tuned", "run/model"):
        assert "has trained on" in cli.refused("eval", "recipe.yaml", model, "data.eval_split=4")


@pytest.mark.parametrize("seed", range(8))
def test_a_split_leaves_each_weighted_source_a_row(cli, seed):
    for name, count in (("many", 20), ("few", 1)):
        rows = (json.dumps({"text": f"{name} {seed} {n}"}) + "\n" for n in range(count))
        Path(f"{name}.jsonl").write_text("".join(rows))
    sources = "data.path=[many.jsonl, {path: few.jsonl, weight: 5}]"
    trained, _ = open_splits(load_recipe(sft_recipe(), [sources, "data.eval_split=0.8"]), Pins())
    assert trained.mixture.sizes[1:] == [1]


@pytest.mark.parametrize("layout", [[], ["parallel.tp=2", "parallel.dp=2"]])
def test_token_accuracy_is_that_of_transformers_argmax(cli, layout):
    rows = [{"input_ids": [3, 4, 5, 6, 20 + n, 38]} for n in range(8)]
    config = LLAMA | {"vocab_size": 41, "num_key_value_heads": 2}
    recipe = sft_recipe(rows, model={"config": config}, data={"eval_path": "train.jsonl"})
    cli.ok("train", recipe, "train.steps=6", "train.batch_size=8", "train.eval_every=1", *layout)
    ids = torch.tensor([row["input_ids"] for row in rows])
    likeliest = transformers.AutoModelForCausalLM.from_pretrained("run/model")(ids).logits.argmax(
        -1
    )
    *_, before, last = read_jsonl("run/metrics.jsonl")
    expected = (likeliest[:, :-1] == ids[:, 1:]).float().mean().item()
    assert 0 < last["eval_mean_token_accuracy"] == pytest.approx(expected)
    assert last["mean_token_accuracy"] == pytest.approx(before["eval_mean_token_accuracy"])


def overfitting(**train):
    """Both sides have the same few tokens, in orders that can only be learned by heart."""
    rng = random.Random(0)
    rows = [{"input_ids": rng.choices(range(3, 11), k=12)} for _ in range(16)]
    settings = {"steps": 40, "eval_every": 2, "save_every": 5, "save_total_limit": 1} | train
    return sft_recipe(rows, data={"eval_split": 8}, train=settings, optimizer={"lr": 2e-2})


def best_of(run):
    evaluated = [line for line in read_jsonl(f"{run}/metrics.jsonl") if "eval_loss" in line]
    return min(evaluated, key=lambda line: line["eval_loss"])


KILLED = """
import os, signal, sys, treadle
kill = lambda metrics: metrics["step"] == int(sys.argv[1]) and os.kill(os.getpid(), signal.SIGKILL)
treadle.train(treadle.load_recipe("recipe.yaml", "output=killed"), callbacks=kill)
"""


def test_the_best_evaluations_model_is_kept_also_after_a_kill(cli):
    said = cli.ok("train", recipe := overfitting(keep_best=True)).err
    best = best_of("run")
    assert 2 < best["step"] < 30
    assert "Held-out loss is rising" in said
    assert table(cli, recipe, "run/model")["run/model"]["loss"]["value"] == pytest.approx(
        best["eval_loss"]
    )
    assert sorted(int(path.name[5:]) for path in Path("run/checkpoints").iterdir()) == [
        best["step"],
        40,
    ]
    for step in (best["step"], 33):
        assert (
            subprocess.run([sys.executable, "-c", KILLED, str(step)]).returncode == -signal.SIGKILL
        )
    cli.ok("train", recipe, "output=killed")
    cli.ok("export", "run", "--out", "exported")
    assert contents("killed/model") == contents("run/model") == contents("exported")
    cli.ok("score", "run", "train.jsonl", "--out", "scores.jsonl")
    cli.ok("train", recipe, "train.steps=44")
    assert json.loads(Path("run/exported.json").read_text()) == {"step": best["step"]}
    cli.ok("train", recipe, "train.keep_best=false")
    assert json.loads(Path("run/exported.json").read_text()) == {"step": 44}


def test_early_stopping_ends_a_run_and_more_patience_takes_it_on(cli):
    recipe = overfitting(early_stopping_patience=3)
    assert "stopping early" in cli.ok("train", recipe).err
    assert len(read_jsonl("run/metrics.jsonl")) == best_of("run")["step"] + 6
    assert "nothing is left to train" in cli.ok("train", recipe).err
    cli.ok("train", recipe, "train.early_stopping_patience=5")
    assert len(read_jsonl("run/metrics.jsonl")) == best_of("run")["step"] + 10


def test_for_rewards_the_best_is_the_highest(cli):
    cli.ok(
        "train", recipe_of("grpo"), "train.steps=5", "train.eval_every=1", "train.keep_best=true"
    )
    best = max(read_jsonl("run/metrics.jsonl"), key=lambda line: line.get("eval_reward", -math.inf))
    assert json.loads(Path("run/exported.json").read_text()) == {"step": best["step"]}
