"""Resuming when what a run began with has changed or gone."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from samples import LLAMA, contents, grpo_recipe, model_folder, outcome, read_jsonl, sft_recipe
from treadle import Source
from treadle.data import sets
from treadle.data.forms import Tokens
from treadle.model.adapter import read_base

TEXT = [{"text": f"row number {i}"} for i in range(10)]


def halfway(cli, model):
    """Leaves `run` at step 2, and `unbroken` at step 4."""
    sft_recipe(TEXT, model=model, train={"save_every": 1, "save_total_limit": 1})
    cli.ok("train", "recipe.yaml", "train.steps=4", "output=unbroken")
    cli.ok("train", "recipe.yaml")


@pytest.mark.parametrize(
    "model",
    [
        {"path": "base", "config": {"rms_norm_eps": 0.1}},
        {"path": "base", "lora": {}},
        {"path": "adapter"},
        {"path": "base", "adapter": "adapter"},
    ],
)
def test_a_run_goes_on_without_a_source_that_has_gone(cli, model):
    base = Source(model_folder("base", LLAMA), lora={})
    base.export_adapter(base.load(), "adapter")
    halfway(cli, model)
    Path("base").rename("away"), shutil.rmtree("adapter")
    assert "no such" in cli.refused("train", "recipe.yaml", "train.steps=4", "model.path=./typo")
    stored = ("train", "run/recipe.yaml", "train.steps=4")
    assert "no such" in cli.refused(*stored, "model.config.rms_norm_eps=0.2")
    if "config" not in model:
        assert "LoRA checkpoint needs the base" in cli.refused(*stored)
        Path("away").rename("base")
    said = cli.ok(*stored).err
    assert ("going on from step-000002 alone" in said) == (
        model["path"] == "adapter" or "config" in model
    )
    assert outcome("run") == outcome("unbroken")
    assert contents("run/adapter") == contents("unbroken/adapter")


def test_a_source_that_has_changed_is_refused_with_a_way_to_go_on(cli):
    halfway(cli, {"path": model_folder("base", LLAMA)})
    shutil.rmtree("base")
    model_folder("base", LLAMA, seed=1)
    way = f"model.path={Path.cwd()}/run/checkpoints/step-000002"
    assert way in cli.refused("train", "recipe.yaml", "train.steps=4")
    cli.ok("train", "recipe.yaml", "train.steps=3", way)
    cli.ok("train", "run/recipe.yaml", "train.steps=4")  # That checkpoint has been pruned by now.
    assert outcome("run") == outcome("unbroken")


def test_a_run_with_a_reference_needs_its_source(cli):
    cli.ok("train", grpo_recipe(model={"path": model_folder("base")}, grpo={"beta": 0.1}))
    shutil.rmtree("base")
    assert "grpo.beta needs the model" in cli.refused("train", "run/recipe.yaml", "train.steps=3")


def test_a_resumed_run_keeps_to_the_hubs_commit_that_it_began_with(cli, monkeypatch):
    commits = [model_folder(digit * 40, LLAMA, seed=int(digit)) for digit in "12"]
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda _, revision, **__: revision or commits[0]
    )
    halfway(cli, {"path": "owner/name"})
    commits.pop(0)
    assert "alone" not in cli.ok("train", "recipe.yaml", "train.steps=4").err
    assert outcome("run") == outcome("unbroken")


def test_other_tokens_of_the_same_inputs_are_noted_and_of_another_template_refused(
    cli, monkeypatch
):
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    cli.ok("train", sft_recipe([{"messages": chat}]))
    Path("other.jinja").write_text("{% for m in messages %}{{ m.content }};{% endfor %}")
    longer = ("train", "recipe.yaml", "train.steps=3")
    assert "different data" in cli.refused(*longer, "data.chat_template=other.jinja")
    assert "different data" in cli.refused(*longer, "data.assistant_only_loss=false")
    monkeypatch.setattr(sets, "encode_example", lambda *_: [Tokens([1, 2, 3], [1, 2, 3])])
    assert "makes other tokens" in cli.ok(*longer).err


def test_a_random_base_moves_with_its_run(cli):
    cli.ok("train", sft_recipe(model={"config": LLAMA, "lora": {}}))
    cli.ok("score", "run/adapter", "train.jsonl", "--out", "before.jsonl")
    Path("run").rename("moved")
    assert not Path(read_base(Path("moved/adapter")).name).exists()
    cli.ok("score", "moved/adapter", "train.jsonl", "--out", "after.jsonl")
    assert read_jsonl("after.jsonl") == read_jsonl("before.jsonl")


def test_a_model_that_its_run_has_left_behind_is_not_taken_for_it(cli):
    cli.ok("train", sft_recipe(), "train.steps=4", "output=longer")
    cli.ok("train", "recipe.yaml")
    score = ("score", "run", "train.jsonl", "--out", "out.jsonl")
    cli.ok(*score)
    shutil.copytree("longer/checkpoints", "run/checkpoints", dirs_exist_ok=True)
    assert "that of step 2, but the run has since trained to step 4" in cli.refused(*score)
    cli.ok("score", "run/model", *score[2:])
    cli.ok("train", "recipe.yaml", "train.steps=4")
    assert json.loads(Path("run/exported.json").read_text()) == {"step": 4}


@pytest.mark.parametrize(
    "name", ["checkpoints/step-000002/run_state.json", "model/config.json", "metrics.jsonl"]
)
def test_no_output_goes_over_a_runs_own_file(cli, name):
    cli.ok("train", sft_recipe())
    before = contents("run")
    other = model_folder("other")
    assert "own file" in cli.refused("score", other, "train.jsonl", "--out", f"run/{name}")
    assert contents("run") == before


def test_an_older_checkpoint_is_not_taken_for_the_newest(cli):
    cli.ok("train", sft_recipe(model={"path": model_folder("base")}, train={"save_every": 1}))
    Path("link").symlink_to("run")
    before, longer = contents("run"), ("train", "recipe.yaml", "train.steps=3")
    for step in (1, 9):
        message = cli.refused(*longer, f"model.path=link/checkpoints/step-{step:06}")
        assert "resumes from step-000002" in message
    assert "own files" in cli.refused("export", "run", "--out", "run/checkpoints/step-000009")
    assert contents("run") == before
    cli.ok(*longer, "model.path=link/checkpoints/step-000002")


def test_a_source_that_has_gone_is_not_taken_for_a_hub_id(cli):
    model_folder("base", LLAMA)
    cli.ok("train", recipe := sft_recipe(model={"path": "base"}))
    shutil.rmtree("base")
    assert "going on from step-000002 alone" in cli.ok("train", recipe, "train.steps=3").err
