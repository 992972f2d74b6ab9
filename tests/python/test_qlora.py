"""Runs on a quantised base, and checkpoints that only name their base."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from samples import LLAMA, contents, grpo_recipe, model_folder, outcome, read_jsonl, sft_recipe

WIDE = LLAMA | {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 40}
LORA = {"path": "base", "lora": {"rank": 2}}
QLORA = LORA | {"quantize": "nf4"}


def scores(cli, model, *more):
    cli.ok("score", model, "train.jsonl", "--out", "scores.jsonl", *more)
    return [x for line in read_jsonl("scores.jsonl") for x in line["logprobs"]]


def test_every_form_of_a_qlora_run_is_the_model_that_was_trained(cli):
    model_folder("base", WIDE)
    cli.ok("train", sft_recipe(model=QLORA))
    trained = scores(cli, "base", "model.quantize=nf4", "model.adapter=run")
    assert scores(cli, "run/adapter") == scores(cli, "run/checkpoints/step-000002") == trained
    assert scores(cli, "run") == pytest.approx(trained, abs=1e-5)

    on_original = scores(cli, "run/adapter", "model.quantize=false")
    assert on_original != pytest.approx(trained, abs=1e-4)
    cli.ok("export", "run", "--out", "original", "--unquantized")
    assert scores(cli, "original") == pytest.approx(on_original, abs=1e-5)
    assert "model.quantize" in cli.refused("train", "recipe.yaml", "model.quantize=false")


def test_quantising_needs_adapters(cli):
    recipe = sft_recipe(model={"config": WIDE, "quantize": "nf4"})
    assert "needs model.lora" in cli.refused("train", recipe)
    assert not Path("run").exists()


@pytest.mark.parametrize("placement", ["colocated", "disaggregated"])
def test_grpo_on_a_quantised_base_has_no_gap_and_starts_at_its_reference(cli, placement):
    model_folder("base", WIDE)
    cli.ok("train", grpo_recipe(model=QLORA, grpo={"beta": 0.1, "placement": placement}))
    first = read_jsonl("run/metrics.jsonl")[0]
    assert (first["kl"], first["logprob_gap/max"]) == (0, 0)


@pytest.mark.parametrize("model", [LORA, QLORA, {"config": WIDE, "lora": {}, "quantize": "nf4"}])
def test_a_checkpoint_holds_no_base_and_resumes_where_both_have_moved(cli, model):
    model_folder("base", WIDE)
    cli.ok("train", recipe := sft_recipe(model=model), "output=whole", "train.steps=4")
    cli.ok("train", recipe)
    stored = {Path(name).name for name in contents("run/checkpoints") if "safetensors" in name}
    assert stored == {"adapter_model.safetensors", "optimizer.safetensors"}
    Path("run").rename("moved"), Path("base").rename("elsewhere")
    moved = ["model.path=elsewhere"] * ("path" in model)
    cli.ok("train", recipe, "output=moved", "train.steps=4", *moved)
    assert outcome("moved") == outcome("whole")


def test_a_base_that_has_gone_or_changed_is_named(cli):
    model_folder("base", WIDE)
    cli.ok("train", recipe := sft_recipe(model=LORA | {"path": "./base"}))
    Path("base").rename("elsewhere")
    assert "needs the base that it was trained on" in cli.refused("train", recipe, "train.steps=3")
    assert "--base" in cli.refused("export", "run", "--out", "out")
    cli.ok("export", "run", "--out", "adapter", "--adapter")
    assert contents("adapter") == contents("run/adapter")
    cli.ok("export", "run", "--out", "out", "--base", "elsewhere")
    assert contents("out") == contents("run/model")

    model_folder("base", WIDE, seed=1)
    assert "the base that the run trained on" in cli.refused("export", "run", "--out", "wrong")
    assert "different model" in cli.refused("train", recipe, "train.steps=3")
    assert not Path("wrong").exists()


def test_a_base_that_is_a_checkpoint_is_copied_since_its_run_may_remove_it(cli):
    cli.ok("train", recipe := sft_recipe(model={"config": WIDE}), "output=first")
    recipe = sft_recipe(model=QLORA | {"path": "first/checkpoints/step-000002"})
    cli.ok("train", recipe, "output=whole", "train.steps=4")
    cli.ok("train", recipe)
    shutil.rmtree("first")
    cli.ok("train", recipe, "train.steps=4")
    assert outcome("run")[0] == outcome("whole")[0]
    torch.testing.assert_close(
        *(load_file(f"{r}/model/model.safetensors") for r in ("run", "whole"))
    )


def test_a_random_base_is_exported_in_its_configs_dtype(cli):
    cli.ok("train", sft_recipe(model={"config": WIDE | {"dtype": "bfloat16"}, "lora": {}}))
    assert {t.dtype for t in load_file("run/model/model.safetensors").values()} == {torch.bfloat16}


def test_a_sharded_run_resumes_in_one_process(cli):
    cli.ok("train", recipe := grpo_recipe(), "output=whole", "train.steps=3")
    cli.ok("train", recipe, "parallel.dp=2", "parallel.fsdp=true")
    cli.ok("train", recipe, "parallel.dp=1", "train.steps=3")
    for ours, theirs in zip(outcome("run")[0], outcome("whole")[0], strict=True):
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4)
