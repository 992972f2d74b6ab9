"""An export is the model that was trained, and it stops. transformers and peft load it."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from samples import (
    LLAMA,
    assert_scores_equal,
    chat,
    contents,
    grpo_recipe,
    model_folder,
    read_jsonl,
    sft_recipe,
    write_jsonl,
)

pytestmark = pytest.mark.quick

WIDE = LLAMA | {
    "hidden_size": 128,
    "intermediate_size": 256,
    "vocab_size": 40,
    "num_key_value_heads": 2,
}


def stored_as(dtype, config=WIDE):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config)
    )
    model.to(dtype).save_pretrained("base")
    return "base"


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


def loss(model):
    rows = [torch.tensor([row["input_ids"]]) for row in read_jsonl("train.jsonl")]
    return sum(model(ids, labels=ids).loss.item() for ids in rows) / len(rows)


def in_transformers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@pytest.mark.parametrize(
    ("dtype", "lora", "lr"),
    [(torch.bfloat16, None, 3e-6), (torch.float16, None, 3e-7), (torch.bfloat16, {}, 1e-5)],
)
def test_an_export_keeps_changes_that_are_below_its_dtypes_resolution(cli, dtype, lora, lr):
    model, train = {"path": stored_as(dtype), "lora": lora}, {"steps": 4, "batch_size": 10}
    cli.ok("train", sft_recipe(model=model, train=train, optimizer={"lr": lr}))
    cli.ok("export", "run", "--out", "exact", "--dtype", "float32")
    first, trained = loss(in_transformers("base")), in_transformers("exact")
    gain = first - loss(trained)
    assert (first - loss(in_transformers("run/model"))) / gain == pytest.approx(1, abs=0.1)
    assert (first - loss(trained.to(dtype).float())) / gain < 0.7  # To the nearest.
    for name, tensor in weights("run/model").items():
        unchanged = weights("exact")[name] == weights("base")[name].float()
        assert torch.equal(tensor[unchanged], weights("base")[name][unchanged])
        assert tensor.dtype == dtype


def test_weights_that_were_computed_in_bf16_are_exported_as_they_were_computed(cli):
    cli.ok("train", sft_recipe(model={"path": stored_as(torch.bfloat16), "dtype": "bfloat16"}))
    masters = weights("run/checkpoints/step-000002")
    for name, tensor in weights("run/model").items():
        assert tensor.dim() == 1 or torch.equal(tensor, masters[name].bfloat16())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_frozen_weights_keep_every_bit_though_they_are_computed_in_bf16(cli, dtype):
    model = {"path": stored_as(dtype), "dtype": "bfloat16", "lora": {"targets": "q_proj"}}
    cli.ok("train", sft_recipe(model=model))
    cli.ok("train", "recipe.yaml", "train.steps=3")
    changed = [k for k, v in weights("run/model").items() if not torch.equal(v, weights("base")[k])]
    assert changed == ["model.layers.0.self_attn.q_proj.weight"]


def test_a_tied_head_that_is_stored_too_is_rounded_as_the_embedding_is(cli):
    tensors = weights(stored_as(torch.bfloat16, WIDE | {"tie_word_embeddings": True}))
    head = {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}
    save_file(tensors | head, "base/model.safetensors")
    cli.ok("train", sft_recipe(model={"path": "base"}))
    assert torch.equal(
        *map(weights("run/model").get, ("lm_head.weight", "model.embed_tokens.weight"))
    )


def test_transformers_takes_an_exports_config_as_it_is(cli):
    folder = Path(model_folder("base", LLAMA))
    for name, key in (("config.json", "AutoConfig"), ("tokenizer_config.json", "AutoTokenizer")):
        config = json.loads((folder / name).read_text()) | {"auto_map": {key: ["own.A", "own.B"]}}
        (folder / name).write_text(json.dumps(config))
    changes = {"rms_norm_eps": 1, "initializer_range": 1, "max_position_embeddings": 1e3}
    cli.ok("train", sft_recipe(model={"path": "base", "config": changes}))
    assert in_transformers("run/model").config.rms_norm_eps == 1
    assert transformers.AutoTokenizer.from_pretrained("run/model").eos_token_id == 256
    assert not any(b"auto_map" in data for data in contents("run/model").values())


def test_the_weights_that_a_config_names_are_those_that_load(cli):
    model_folder("other", seed=1)
    folder = Path(model_folder("base"))
    shutil.copy("other/model.safetensors", folder / "mine.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"transformers_weights": "mine.safetensors"})
    )
    cli.ok("train", sft_recipe(model={"path": "base"}, optimizer={"lr": 0}))
    cli.ok("score", "run", "train.jsonl", "--out", "out.jsonl")
    for peer in ("base", "run/model"):
        assert_scores_equal(in_transformers(peer), read_jsonl("out.jsonl"))


def test_a_lora_checkpoint_is_not_taken_for_its_base(cli):
    cli.ok("train", sft_recipe(model={"path": model_folder("base"), "lora": {}}))
    with pytest.raises(OSError, match="no file named"):
        in_transformers(checkpoint := "run/checkpoints/step-000002")
    cli.ok("train", "recipe.yaml", f"model.path={checkpoint}", "output=next")
    assert peft.PeftConfig.from_pretrained("next/adapter").base_model_name_or_path == str(
        Path("base").resolve()
    )
    cli.ok("score", "next/adapter", "train.jsonl", "--out", "out.jsonl")


@pytest.mark.parametrize("change", ["weights", "config"])
def test_an_adapter_is_refused_on_a_base_that_has_changed(cli, change):
    cli.ok("train", sft_recipe(model={"path": model_folder("base"), "lora": {}}))
    shutil.copytree("base", "copy")
    other = LLAMA | {"vocab_size": 40} | ({"rope_theta": 5} if change == "config" else {})
    shutil.rmtree("base")
    model_folder("base", other, seed=change == "weights")
    for model in (["run/adapter"], ["base", "model.adapter=run"]):
        score = ("score", model[0], "train.jsonl", "--out", "out.jsonl", *model[1:])
        assert "was trained on other weights, or another config" in cli.refused(*score)
    cli.ok("score", "copy", "train.jsonl", "--out", "out.jsonl", "model.adapter=run")
    Path("run/adapter/base_model.json").unlink()
    cli.ok(*score)


def test_an_adapter_brings_the_changes_to_its_bases_config(cli):
    model = {"path": model_folder("base"), "lora": {}, "config": {"rope_theta": 2}}
    cli.ok("train", sft_recipe(model=model))
    for named in (["run/adapter"], ["base", "model.adapter=run"]):
        cli.ok("score", named[0], "train.jsonl", "--out", "out.jsonl", *named[1:])
        assert_scores_equal(in_transformers("run/model"), read_jsonl("out.jsonl"))
    cli.ok("train", sft_recipe(model={"path": "base", "adapter": "run"}, output="next"))
    shutil.rmtree("run")
    cli.ok("train", "recipe.yaml", "train.steps=3")
    assert json.loads(Path("next/model/config.json").read_text())["rope_theta"] == 2


def template(turn, opener="<|assistant|>"):
    Path("t.jinja").write_text(
        "{% for m in messages %}"
        + turn
        + "{% endfor %}{{ '"
        + opener
        + "' if add_generation_prompt }}"
    )
    return {"chat_template": "t.jinja"}


@pytest.mark.parametrize(
    ("turn", "opener", "stops", "answers"),
    [
        ("<|{{ m.role }}|>{{ m.content }}<|tool|>", "<|assistant|>", [256], [[260], [260]]),
        ("<|{{ m.role }}|>{{ m.content }}", "<|assistant|>", [256, 258], [[258], [258]]),
        ("<|{{ m.role }}|>{{ m.content }}", "<|assistant|>", [256], [[256], [256]]),
        ("{{ m.role[0] }}:{{ m.content }};", "a:", [256], [[59, 256], [59, 256]]),
    ],
)
def test_a_tuned_model_stops_here_and_in_transformers(cli, turn, opener, stops, answers):
    rows = [{"messages": chat("hi", "y", "so", "n")}]
    sections = {"model": {"config": LLAMA | {"eos_token_id": stops}}, "train": {"steps": 80}}
    cli.ok("train", sft_recipe(rows, data=template(turn, opener), **sections))
    write_jsonl("prompts.jsonl", [{"prompt": chat("hi")}, {"prompt": chat("hi", "y", "so")}])
    cli.ok("generate", "run", "prompts.jsonl", "--out", "out.jsonl", "--temperature", 0)
    model = in_transformers("run/model")
    for line, word, ending in zip(read_jsonl("out.jsonl"), "yn", answers, strict=True):
        assert (line["completion_ids"], line["finish_reason"]) == ([ord(word), *ending], "stop")
        theirs = model.generate(torch.tensor([line["prompt_ids"]]), max_new_tokens=9)
        assert theirs[0].tolist() == line["prompt_ids"] + line["completion_ids"]
    assert answers[0][-1] in model.config.eos_token_id


def test_the_token_that_ends_a_turn_stops_grpos_samples(cli):
    data = template("<|{{ m.role }}|>{{ m.content }}<|tool|>")
    grpo = {"max_completion_length": 200}
    cli.ok("train", grpo_recipe([{"prompt": chat("a")}], grpo=grpo, data=data))
    samples = [line["completion_ids"] for line in read_jsonl("run/samples.jsonl")]
    assert {ids[-1] for ids in samples} >= {256, 260}
    assert not any({256, 260} & {*ids[:-1]} for ids in samples)


@pytest.mark.parametrize("write", [sft_recipe, grpo_recipe])
def test_lora_is_refused_where_the_head_cannot_tell_the_stop_token_from_others(cli, write):
    tensors = weights(model_folder("base", LLAMA))
    head = tensors["lm_head.weight"]
    head[256:260] = head[256] + 1e-5 * torch.randn(4, 32)
    save_file(tensors, "base/model.safetensors")
    recipe = write([{"messages": chat("a", "b")}], model={"path": "base", "lora": {}})
    message = cli.refused("train", recipe)
    assert "cannot learn the token <|end|>" in message
    assert "from 3 others. Add it to model.new_tokens" in message
    cli.ok("train", recipe, "model.new_tokens=<|end|>", "output=rows")
    cli.ok("train", recipe, "model.lora.modules_to_save=lm_head", "output=head")
    cli.ok("train", recipe, "model.lora=null")
