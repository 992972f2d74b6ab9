"""LoRA, GLM's extra losses and FP8 sources from the command line; peft and transformers judge."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
import treadle
from safetensors.torch import load_file, save_file
from samples import (
    GLM,
    LLAMA,
    assert_scores_equal,
    contents,
    grpo_recipe,
    model_folder,
    outcome,
    read_jsonl,
    sft_recipe,
)

LORA = {"rank": 2}
LOSSES = {"mtp_loss_weight": 0.3, "indexer_loss_weight": 0.5, "balance_loss_weight": 0.01}
EVERY_PART = LOSSES | {"router_bias_rate": 0.01}
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


def in_transformers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def in_peft(folder):
    """On the base that the folder itself names."""
    base = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
    return peft.PeftModel.from_pretrained(in_transformers(base), folder).eval()


def scores(cli, model, *overrides):
    cli.ok("score", model, "train.jsonl", "--out", "scores.jsonl", *overrides)
    return read_jsonl("scores.jsonl")


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


def adapter_by_peft(folder, base, rank=3):
    config = peft.LoraConfig(
        r=rank, lora_alpha=5, target_modules=["q_proj", "down_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(in_transformers(base), config).eval()
    model.save_pretrained(folder)
    return model


def kl_recipe(**sections):
    return grpo_recipe(grpo={"beta": 0.1, "logprob_gap_every": 1}, **sections)


@pytest.mark.parametrize("write", [sft_recipe, kl_recipe])
@pytest.mark.parametrize("config", [LLAMA, GLM], ids=["llama", "glm"])
def test_a_lora_run_gives_an_adapter_and_a_merged_model_that_agree(cli, config, write):
    started = cli.ok("train", write(model={"path": model_folder("base", config), "lora": LORA})).err
    trained = scores(cli, "run")
    assert trained != scores(cli, "base")
    assert_scores_equal(in_transformers("run/model"), trained)
    assert_scores_equal(in_peft("run/adapter"), trained)
    count = sum(t.numel() for t in load_file("run/adapter/adapter_model.safetensors").values())
    assert f" {count:,} trainable" in started
    stored = peft.PeftConfig.from_pretrained("run/adapter")
    assert (stored.r, stored.lora_alpha) == (2, 4)
    assert stored.base_model_name_or_path == str(Path("base").resolve())

    unmerged = scores(cli, "run/adapter")
    assert_scores_equal(in_peft("run/adapter"), unmerged)
    assert scores(cli, "base", "model.adapter=run") == unmerged
    assert scores(cli, "run/checkpoints/step-000002") == unmerged


def test_the_reference_of_a_lora_run_is_its_base_and_is_not_loaded_again(cli, monkeypatch):
    monkeypatch.delattr(treadle.Source, "reference_weights")
    adapted = adapter_by_peft("theirs", model_folder("base", LLAMA))
    cli.ok("train", kl_recipe(model={"path": "base", "adapter": "theirs"}), "train.steps=1")
    base, terms = in_transformers("base"), []
    for sample in read_jsonl("run/samples.jsonl"):
        ids = torch.tensor([sample["prompt_ids"] + sample["completion_ids"]])
        own, reference = (
            model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None]).flatten()
            for model in (adapted, base)
        )
        gap = (reference - own)[-len(sample["completion_ids"]) :]
        terms += (gap.exp() - gap - 1).tolist()
    (metrics,) = read_jsonl("run/metrics.jsonl")
    assert metrics["kl"] == pytest.approx(sum(terms) / len(terms), rel=1e-2)
    assert metrics["logprob_gap/max"] == 0


@pytest.mark.parametrize("write", [sft_recipe, kl_recipe])
@pytest.mark.parametrize(
    "model",
    [
        {"config": LLAMA, "lora": LORA, "dtype": "bfloat16"},
        {"config": GLM, "lora": LORA} | LOSSES,
        {"config": GLM} | EVERY_PART,
    ],
    ids=["lora", "glm-lora", "glm"],
)
def test_two_steps_and_two_more_are_bitwise_four(cli, model, write):
    cli.ok("train", write(model=model), "train.steps=4")
    whole = outcome("run"), contents("run/adapter")
    shutil.rmtree("run")
    cli.ok("train", "recipe.yaml")
    assert "resuming" in cli.ok("train", "run/recipe.yaml", "train.steps=4").err
    assert (outcome("run"), contents("run/adapter")) == whole


def test_a_run_starts_from_a_peft_adapter_and_later_does_without_it(cli, monkeypatch):
    theirs = adapter_by_peft("theirs", model_folder("base", LLAMA))
    recipe = Path(sft_recipe(model={"path": "base", "adapter": "theirs"})).resolve()
    assert_scores_equal(theirs, scores(cli, "theirs"))
    cli.ok("train", recipe, "output=still", "optimizer.lr=0")
    assert_scores_equal(theirs, scores(cli, "still"))
    cli.ok("train", recipe, "output=whole", "train.steps=4", "model={path: theirs, adapter: null}")
    with monkeypatch.context() as patch:
        patch.chdir("base")
        cli.ok("train", recipe)

    shutil.rmtree("theirs")
    assert "the checkpoint's adapter" in cli.ok("train", "run/recipe.yaml", "train.steps=4").err
    assert outcome("run") == outcome("whole")
    assert_scores_equal(in_peft("run/adapter"), scores(cli, "run"))
    cli.ok("export", "run", "--out", "merged")
    shutil.rmtree("base")
    cli.ok("export", "run", "--out", "alone", "--adapter")
    assert (contents("merged"), contents("alone")) == tuple(
        map(contents, ("run/model", "run/adapter"))
    )
    assert "model.adapter=alone" in cli.refused("score", "alone", "train.jsonl", "--out", "x")


def test_generate_decodes_an_adapter_as_peft_does(cli):
    theirs = adapter_by_peft("theirs", model_folder("base", LLAMA))
    sft_recipe()
    greedy = "train.jsonl", "--out", "out.jsonl", "--temperature", 0, "--max-tokens", 5
    cli.ok("generate", "base", *greedy, "model.adapter=theirs")
    for line in read_jsonl("out.jsonl"):
        ids = torch.tensor([line["prompt_ids"]])
        expected = theirs.generate(ids, max_new_tokens=5, do_sample=False)
        assert line["prompt_ids"] + line["completion_ids"] == expected[0].tolist()


def test_a_random_base_is_kept_for_its_adapter(cli):
    recipe = sft_recipe(model={"config": GLM, "lora": LORA, "mtp_loss_weight": 0.1})
    assert "run/base" in cli.ok("train", recipe, "train.seed=3").err
    assert_scores_equal(in_transformers("run/model"), scores(cli, "run/adapter"))
    assert_scores_equal(in_peft("run/adapter"), scores(cli, "run"))


def test_an_own_loop_is_told_that_its_adapter_names_no_base(cli, capsys):
    sft_recipe()
    source = treadle.Source(config=LLAMA, lora=LORA)
    source.export_adapter(source.load(), "adapter")
    assert "names no base model" in capsys.readouterr().err
    message = cli.refused("score", "adapter", "train.jsonl", "--out", "x")
    assert "has no base_model_name_or_path" in message


def test_the_seed_draws_the_adapters(cli):
    def start(output, seed):
        cli.ok("train", recipe, f"output={output}", f"train.seed={seed}", "optimizer.lr=0")
        return contents(f"{output}/adapter")

    recipe = sft_recipe(model={"path": model_folder("base"), "lora": {"targets": "v_proj"}})
    assert start("a", 1) == start("b", 1) != start("c", 2)
    stored = peft.PeftConfig.from_pretrained("a/adapter")
    assert (stored.r, stored.lora_alpha) == (8, 16)
    assert stored.target_modules == {"model.layers.0.self_attn.v_proj"}


def test_an_own_loop_trains_and_exports_adapters(cli):
    sft_recipe()
    source = treadle.Source(model_folder("base"), lora=LORA)
    model = source.load()
    trainer = treadle.Trainer(model)
    trainer.forward_backward(list(treadle.Examples("train.jsonl", source)))
    trainer.optim_step(0.05)
    source.export(model, "merged")
    source.export_adapter(model, "adapter")
    assert scores(cli, "merged") != scores(cli, "base")
    assert_scores_equal(in_peft("adapter"), scores(cli, "merged"))
    with pytest.raises(treadle.InputError, match="did you mean lora"):
        treadle.Source("base", loras=LORA)


@pytest.mark.parametrize("kind", ["sparse", "dense"])
def test_glm_trains_and_logs_each_part_only_when_it_is_on(cli, kind):
    source = treadle.Source(config=GLM, mtp_loss_weight=1)
    source.export(source.load(), "base")
    recipe = sft_recipe(model={"path": "base"}, train={"steps": 1})
    cli.ok("train", recipe, "output=plain")
    cli.ok("train", recipe, f"model={json.dumps(EVERY_PART)}", f"model.indexer_loss={kind}")
    (plain,), (full,) = read_jsonl("plain/metrics.jsonl"), read_jsonl("run/metrics.jsonl")
    assert full.keys() - plain.keys() == {"mtp_loss", "indexer_loss", "balance_loss"}
    extra = sum(weight * full[key.removesuffix("_weight")] for key, weight in LOSSES.items())
    assert full["loss"] == pytest.approx(plain["loss"] + extra, abs=1e-5)
    for name in ("model.layers.0.self_attn.indexer.wk.weight", "model.layers.2.enorm.weight", BIAS):
        assert torch.equal(weights("plain/model")[name], weights("base")[name])
        assert not torch.equal(weights("run/model")[name], weights("base")[name])
    assert_scores_equal(in_transformers("run/model"), scores(cli, "run"))


def test_the_dense_indexer_loss_and_the_latent_norm_reach_the_engine(cli):
    recipe = sft_recipe(model={"config": GLM, "indexer_loss_weight": 1}, train={"steps": 1})
    changes = ["train.seed=0", "model.indexer_loss=dense", "model.config.latent_norm_eps=0.1"]
    for i, change in enumerate(changes):
        assert "no effect" not in cli.ok("train", recipe, f"output=run{i}", change).err
    assert len({read_jsonl(f"run{i}/metrics.jsonl")[0]["indexer_loss"] for i in range(3)}) == 3


def test_the_reference_of_a_random_glm_is_its_start_whatever_parts_are_on(cli):
    cli.ok("train", kl_recipe(model={"config": GLM} | EVERY_PART))
    first, second = read_jsonl("run/metrics.jsonl")
    assert first["kl"] == 0 < second["kl"]
    assert first["logprob_gap/max"] == second["logprob_gap/max"] == 0


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
def test_an_fp8_source_trains_resumes_and_exports_as_bf16(cli, lora):
    tensors = weights(model_folder("plain", GLM))
    quantized = [name for name in tensors if name.endswith("_proj.weight")]
    stored = {name: (tensors[name] * 64).to(torch.float8_e4m3fn) for name in quantized}
    scales = {f"{name}_scale_inv": torch.full((1, 1), 1 / 64) for name in quantized}
    shutil.copytree("plain", "base")
    save_file(tensors | stored | scales, "base/model.safetensors")
    meant = {name: tensor.float() / 64 for name, tensor in stored.items()}
    save_file(tensors | meant, "plain/model.safetensors", {"format": "pt"})
    file, fp8 = Path("base/config.json"), {"quant_method": "fp8", "weight_block_size": [128, 128]}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": fp8}))

    recipe = sft_recipe(model={"path": "base", "lora": lora})
    assert_scores_equal(in_transformers("plain"), scores(cli, "base"))
    cli.ok("train", recipe, "output=whole", "train.steps=4")
    cli.ok("train", recipe)
    cli.ok("train", recipe, "train.steps=4")
    assert outcome("run") == outcome("whole")
    cli.ok("export", "run", "--out", "out")
    assert contents("out") == contents("run/model")
    assert weights("out").keys() == tensors.keys()
    assert {weights("out")[name].dtype for name in quantized} == {torch.bfloat16}
    assert "quantization_config" not in Path("out/config.json").read_text()
    assert_scores_equal(in_transformers("out"), scores(cli, "out"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.lora=true", "model.lora=True: should be a mapping"),
        ("model.lora.rank=0", "model.lora.rank=0"),
        ("model.lora.alpha=0", "model.lora.alpha=0"),
        ("model.lora.lora_alpha=4", "model.lora.lora_alpha; did you mean alpha?"),
        ("model.lora.targets=[]", "model.lora.targets=[]"),
        ("model.lora.targets=qproj", "model.lora.targets has qproj"),
        ("model.adapter=./absent", "no such adapter folder"),
        ("model.adapter=base", "no adapter_config.json"),
        ("model.adapter=theirs model.lora.rank=4", "has rank 3"),
        ("model.adapter=theirs model.config.hidden_size=16", "lora_A.weight of shape"),
        ("model.adapter=theirs model.path=theirs", "brings its own adapter"),
        ("model.indexer_loss=dense", "needs model.indexer_loss_weight"),
        *[(f"model.{key}=0.1", f"model.{key}=0.1, but this llama") for key in EVERY_PART],
    ],
)
def test_a_mistake_is_named_before_anything_is_written(cli, overrides, message):
    adapter_by_peft("theirs", model_folder("base"))
    assert message in cli.refused("train", sft_recipe(model={"path": "base"}), *overrides.split())
    assert not Path("run").exists()


def test_a_resume_that_trains_other_weights_is_refused_and_harms_nothing(cli):
    recipe = sft_recipe(model={"config": GLM, "lora": LORA, "mtp_loss_weight": 0.1})
    cli.ok("train", recipe, "output=other")
    cli.ok("train", recipe)
    before = contents("run")
    for override in [
        *["model.lora=null", "model.lora.rank=3", "model.lora.alpha=1", "model.adapter=other"],
        *["model.lora.targets=o_proj", "model.mtp_loss_weight=0", "model.indexer_loss_weight=1"],
    ]:
        key = ".".join(override.split("=")[0].split(".")[:2])
        assert f"different {key}" in cli.refused("train", recipe, "train.steps=3", override)
    assert contents("run") == before
    same = "model.lora.alpha=4", "model.mtp_loss_weight=0.2", "model.balance_loss_weight=0.1"
    cli.ok("train", recipe, "train.steps=3", *same)
    assert "balance_loss" in read_jsonl("run/metrics.jsonl")[-1]


def test_a_run_without_lora_has_no_adapter_to_give(cli):
    cli.ok("train", sft_recipe())
    assert "did not use LoRA" in cli.refused("export", "run", "--out", "out", "--adapter")
    score = "score", "run", "train.jsonl", "--out", "out"
    assert "did not use LoRA" in cli.refused(*score, "model.adapter=run")
    assert "model.lora.rank does not apply" in cli.refused(*score, "model.lora.rank=2")
    assert not Path("out").exists()


@pytest.mark.parametrize(("targets", "noted"), [("[q_a_proj]", True), ("all-linear", False)])
def test_an_indexer_loss_that_reaches_no_adapter_is_named(cli, targets, noted):
    sft_recipe(model={"config": GLM, "indexer_loss_weight": 0.1})
    said = cli.ok("train", "recipe.yaml", f"model.lora.targets={targets}").err
    assert ("model.indexer_loss_weight trains nothing" in said) == noted
