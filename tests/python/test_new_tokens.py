"""model.new_tokens, from the recipe to transformers and peft."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
import treadle
from samples import (
    LLAMA,
    assert_scores_equal,
    chat,
    grpo_recipe,
    model_folder,
    outcome,
    read_jsonl,
    sft_recipe,
)

NEW = ["<tool>", "</tool>", "größe"]
ROWS = [{"messages": chat(f"{n}?", "<tool>größe</tool>")} for n in range(4)]


def scores(cli, model, *more):
    cli.ok("score", model, "train.jsonl", "--out", "scores.jsonl", *more)
    return read_jsonl("scores.jsonl")


@pytest.mark.parametrize("lora", [None, {}])
@pytest.mark.parametrize("config", [{}, {"tie_word_embeddings": True}, {"vocab_size": 280}])
def test_new_tokens_are_learned_resumed_and_loaded_elsewhere(cli, lora, config):
    model = {"path": model_folder("base", LLAMA | config), "new_tokens": NEW, "lora": lora}
    recipe = sft_recipe(ROWS, model=model, train={"steps": 80}, optimizer={"lr": 1.5e-2})
    cli.ok("train", recipe, "output=whole")
    cli.ok("train", recipe, "train.steps=10")
    assert "model.new_tokens" in cli.refused(
        "train", recipe, "model.new_tokens=[<tool>, </tool>, größe, zz]"
    )
    cli.ok("train", recipe)
    assert outcome("run") == outcome("whole")

    lines = scores(cli, "run")
    assert lines[0]["input_ids"][-4:-1] == [261, 263, 262]
    assert min(lines[0]["logprobs"][-4:-1]) > -0.5
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/model")
    assert tokenizer.apply_chat_template(ROWS[0]["messages"])["input_ids"] == lines[0]["input_ids"]
    peer = transformers.AutoModelForCausalLM.from_pretrained("run/model")
    assert peer.config.vocab_size == config.get("vocab_size", 264)
    assert_scores_equal(peer, lines)
    if lora is not None:
        assert Path("run/adapter/adapter_model.safetensors").stat().st_size < 30_000
        assert_scores_equal(peft.AutoPeftModelForCausalLM.from_pretrained("run/adapter"), lines)
        for model in (
            ["run/adapter"],
            ["run/checkpoints/step-000080"],
            ["base", "model.adapter=run"],
        ):
            assert_scores_equal(peer, scores(cli, *model))


def test_a_new_row_starts_as_the_mean_of_its_spelling_and_a_known_token_keeps_its_own(cli):
    source = treadle.Source(model_folder("base", LLAMA), new_tokens=["ab", "<|tool|>", "c"])
    source.export(source.load(), "grown")
    old, new = map(transformers.AutoModelForCausalLM.from_pretrained, ("base", "grown"))
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        before = old.get_parameter(name)
        torch.testing.assert_close(
            new.get_parameter(name), torch.cat([before, before[97:99].mean(0, keepdim=True)])
        )


def test_grpo_samples_new_tokens_as_it_trains_them_also_apart(cli):
    model = {"path": model_folder("base", LLAMA), "new_tokens": NEW, "lora": {}}
    recipe = grpo_recipe(
        [{"prompt": "<tool>"}], model=model, grpo={"beta": 0.1, "logprob_gap_every": 1}
    )
    cli.ok("train", recipe, "train.steps=3", "grpo.placement=disaggregated")
    metrics = read_jsonl("run/metrics.jsonl")
    assert [line["logprob_gap/max"] for line in metrics] == [0, 0, 0]
    assert metrics[0]["kl"] == 0 < metrics[-1]["kl"]


def test_an_adapter_that_peft_made_on_a_resized_model_is_taken_with_its_tokens(cli):
    base = Path(model_folder("base", LLAMA | {"vocab_size": 280})).absolute()
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(NEW)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(len(tokenizer))
    config = peft.LoraConfig(
        target_modules=["q_proj"],
        modules_to_save=["embed_tokens", "lm_head"],
        init_lora_weights=False,
    )
    (peer := peft.get_peft_model(model, config)).save_pretrained("theirs")
    tokenizer.save_pretrained("theirs")
    recipe = sft_recipe(ROWS, model={"path": "./theirs"})
    assert_scores_equal(peer, scores(cli, "theirs"))
    cli.ok("train", recipe)
    shutil.rmtree("theirs")
    cli.ok("train", recipe, "train.steps=3")
    assert_scores_equal(
        transformers.AutoModelForCausalLM.from_pretrained("run/model"), scores(cli, "run/adapter")
    )


def test_a_teachers_trained_head_teaches_as_its_merged_model_does(cli):
    lora = {"modules_to_save": "lm_head"}
    cli.ok("train", sft_recipe(ROWS, model={"path": model_folder("base", LLAMA), "lora": lora}))
    recipe = sft_recipe(
        [{"prompt": "a"}],
        task="distill",
        model={"path": "base"},
        distill={"max_completion_length": 4},
    )
    for name in ("adapter", "model"):
        cli.ok("train", recipe, f"distill.teacher=run/{name}", f"output=by-{name}", "train.steps=1")
    losses = [read_jsonl(f"by-{name}/metrics.jsonl")[0]["loss"] for name in ("adapter", "model")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
