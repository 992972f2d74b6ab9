"""What of a run's folder and settings stays from one start to the next."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest
import treadle
from samples import (
    LLAMA,
    REWARDS,
    contents,
    grpo_recipe,
    model_folder,
    outcome,
    read_jsonl,
    sft_recipe,
)
from treadle.base.run_files import kept_checkpoints


def rates():
    return [line["learning_rate"] for line in read_jsonl("run/metrics.jsonl")]


def test_an_override_holds_until_the_user_changes_it(cli):
    kept = ("train.save_every=1", "train.save_total_limit=null", "optimizer.lr=0.003")
    cli.ok("train", sft_recipe(), *kept)
    said = cli.ok("train", "recipe.yaml", "train.steps=3").err
    assert "optimizer.lr=0.003 from the run's earlier starts" in said
    assert list(kept_checkpoints(Path("run"))) == [1, 2, 3]

    said = cli.ok("train", sft_recipe(optimizer={"lr": 0.002}), "train.steps=4").err
    assert "optimizer.lr from 0.003 to 0.002" in said
    own = Path("run/recipe.yaml")
    own.write_text(own.read_text().replace("lr: 0.002", "lr: 0.001  # Calmer."))
    cli.ok("train", "recipe.yaml", "train.steps=5")
    assert "# Calmer." in Path("run/recipe.yaml.edited").read_text()
    cli.ok("train", own, "train.steps=6", "optimizer.lr=0.004")
    recipe = treadle.load_recipe("recipe.yaml", "train.steps=7")
    treadle.train(recipe)
    recipe.train.steps, recipe.optimizer.lr = 8, 0.005
    treadle.train(recipe)

    assert rates() == [0.003, 0.003, 0.003, 0.002, 0.001, 0.004, 0.004, 0.005]
    assert len(kept_checkpoints(Path("run"))) == 8
    changes = {
        line["step"]: line["changes"].get("optimizer.lr")
        for line in read_jsonl("run/history.jsonl")
    }
    assert {step: change[1] for step, change in changes.items() if change} == {
        3: 0.002,
        4: 0.001,
        5: 0.004,
        7: 0.005,
    }


def test_a_longer_run_keeps_its_length_and_a_trial_gives_way_to_the_recipes(cli):
    cli.ok("train", sft_recipe(train={"steps": 3, "save_every": 1}), "train.steps=2")
    cli.ok("train", "recipe.yaml")
    assert len(rates()) == 3
    cli.ok("train", "recipe.yaml", "train.steps=6")
    shutil.rmtree("run/checkpoints/step-000006")
    assert "resuming" in cli.ok("train", "recipe.yaml").err
    assert max(kept_checkpoints(Path("run"))) == 6


@pytest.mark.parametrize("edited", [False, True])
def test_a_run_without_a_history_keeps_its_overrides_unless_the_file_is_newer(cli, edited):
    cli.ok("train", sft_recipe(), "optimizer.lr=0.003", "train.save_total_limit=null")
    Path("run/history.jsonl").unlink()
    os.utime("run/recipe.yaml" if edited else "recipe.yaml", (1, 1))
    cli.ok("train", "recipe.yaml", "train.steps=3")
    assert rates()[-1] == (0.01 if edited else 0.003)
    assert treadle.load_recipe("run/recipe.yaml").train.save_total_limit is None


def test_a_finished_run_refuses_a_change_that_it_was_not_trained_with(cli):
    Path("helper.py").write_text("SCALE = 1")
    cli.ok("train", grpo_recipe(rewards=f"import helper\n{REWARDS}"))
    before = contents("run")
    cli.ok("train", "recipe.yaml", "train.save_every=7", "train.micro_batch_tokens=9")
    message = cli.refused("train", "recipe.yaml", "optimizer.lr=1")
    assert "optimizer.lr from 0.01 to 1.0" in message
    assert "--overwrite" in message
    for name in ("rewards.py", "helper.py"):
        text = Path(name).read_text()
        Path(name).write_text(f"{text}\nOTHER = 2")
        assert "the code of grpo.reward" in cli.refused("train", "recipe.yaml")
        Path(name).write_text(text)
    shutil.copy("rewards.py", "moved.py")
    cli.ok("train", "recipe.yaml", "grpo.reward=moved.py:evens")
    assert contents("run") == before


def test_overwrite_starts_afresh_and_leaves_the_users_files(cli):
    cli.ok(
        "train",
        grpo_recipe(model={"config": LLAMA, "lora": {}}),
        "train.steps=3",
        "optimizer.eps=1",
    )
    for name in ("run/notes.txt", "run/model/README.md"):
        Path(name).write_text("mine")
    before, other = contents("run"), sft_recipe(train={"seed": 1})
    assert "no such file" in cli.refused("train", other, "--overwrite", "data.path=missing.jsonl")
    for path in ("run", "run/checkpoints/step-000003"):
        assert "would remove" in cli.refused("train", other, "--overwrite", f"model.path={path}")
    shutil.copytree("run/model", "cut")
    os.truncate("cut/model.safetensors", Path("cut/model.safetensors").stat().st_size - 8)
    assert "safetensors" in cli.refused("train", other, "--overwrite", "model.path=cut")
    assert contents("run") == before

    for name in ("run/base/mine.txt", "run/tensorboard/mine.txt"):
        Path(name).touch()
    cli.ok("train", other, "--overwrite")
    for name in ("run/base/mine.txt", "run/tensorboard/mine.txt"):
        Path(name).unlink()
    Path("run/base").rmdir()
    cli.ok("train", other, "output=fresh")
    assert Path("run/notes.txt").exists()
    assert Path("run/model/README.md").read_text() == "mine"
    shutil.copy("fresh/model/README.md", "run/model")
    assert outcome("run") == outcome("fresh")
    assert {*os.listdir("run")} == {*os.listdir("fresh"), "notes.txt"}  # noqa: PTH208
    Path("theirs").mkdir()
    Path("theirs/metrics.jsonl").touch()
    assert "not a run's folder" in cli.refused("train", other, "--overwrite", "output=theirs")


def test_an_edit_of_the_export_stays_or_is_set_aside(cli):
    cli.ok("train", sft_recipe())
    edits = {"generation_config.json": {"temperature": 0.3}, "config.json": {"use_cache": False}}
    for name, edit in edits.items():
        file = Path("run/model", name)
        file.write_text(json.dumps(json.loads(file.read_text()) | edit))
    edited = contents("run/model")
    for overrides in ([], ["train.steps=3"], ["train.steps=4"]):
        cli.ok("train", "recipe.yaml", *overrides)
        assert all(contents("run/model")[name] == edited[name] for name in edits)
    assert "config.json.edited" in cli.ok("train", "recipe.yaml", "model.export_dtype=float16").err
    assert Path("run/model/config.json.edited").read_bytes() == edited["config.json"]
    assert json.loads(Path("run/model/config.json").read_text())["dtype"] == "float16"


def test_modes_are_kept(cli):
    def mode(path):
        return stat.S_IMODE(Path(path).stat().st_mode)

    cli.ok("train", sft_recipe(model={"path": model_folder("base"), "lora": {}}))
    score = ("score", "run", "train.jsonl", "--out", "out.jsonl")
    cli.ok(*score)
    files = ["report.html", "recipe.yaml", "trace.json", "metrics.jsonl", "model/model.safetensors"]
    files += ["adapter/adapter_model.safetensors", "checkpoints/step-00000N/optimizer.safetensors"]
    modes = {"out.jsonl": 0o640, "run/model": 0o750} | {f"run/{name}": 0o600 for name in files}
    modes["run/checkpoints/step-00000N"] = 0o700
    for name, wanted in modes.items():
        Path(name.replace("N", "2")).chmod(wanted)
    usual = mode("run/adapter"), mode("run/model/config.json")
    cli.ok("train", "recipe.yaml", "train.steps=3")
    cli.ok(*score)
    assert {name: mode(name.replace("N", "3")) for name in modes} == modes
    assert (mode("run/adapter"), mode("run/model/config.json")) == usual


def test_an_export_dtype_given_to_a_finished_run_holds(cli):
    cli.ok("train", recipe := sft_recipe())
    cli.ok("train", recipe, "model.export_dtype=bfloat16")
    before = contents("run/model")
    cli.ok("train", recipe)
    assert contents("run/model") == before


def test_a_constant_that_a_reward_imports_counts_as_its_code(cli):
    Path("signs.py").write_text("SIGN = 1\n")
    code = "lambda completion_ids: [SIGN * ids[0] for ids in completion_ids]"
    Path("signed.py").write_text(f"from signs import SIGN\nfirst = {code}\n")
    cli.ok("train", recipe := grpo_recipe(), "grpo.reward=signed.py:first")
    Path("signs.py").write_text("SIGN = -1\n")
    assert "the code of grpo.reward" in cli.refused("train", recipe)
