"""Adapters, judged by peft."""

import json

import peft
import pytest
import torch
from glm_objective import with_prediction_layer
from safetensors.torch import load_file
from tiny_models import (
    FAMILIES,
    assert_identical,
    assert_same_gradients,
    assert_scores_match,
    edit,
    gradients,
    load,
    make_peer,
    peer_logprobs,
    random_ids,
    reload_in_transformers,
    tensors_in,
)
from treadle import _engine

pytestmark = pytest.mark.quick

SHARED = [f"shared_experts.{name}_proj" for name in ("gate", "up", "down")]


def with_lora(folder, dtype="float32", **lora):
    tuning = _engine.Tuning(lora=_engine.Lora(**({"rank": 3, "alpha": 5} | lora)))
    return load(folder, tuning=tuning, dtype=dtype)


def train(trainer, steps=range(2)):
    for step in steps:
        trainer.forward_backward([_engine.Example(ids) for ids in random_ids([30, 17], step)])
        trainer.optim_step(1e-2)
    return trainer


def in_peft(base, adapter):
    model = peft.PeftModel.from_pretrained(reload_in_transformers(base), adapter, is_trainable=True)
    return model.eval()


def adapted_modules(model, folder):
    model.save_adapters(folder)
    config = json.loads((folder / "adapter_config.json").read_text())
    return {*config["target_modules"], *config.get("target_parameters", [])}


@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_peft_gives_the_same_logprobs_and_gradients(family, recompute, tmp_path):
    peer = make_peer(family)
    peer.save_pretrained(tmp_path)
    model = with_lora(tmp_path)
    assert_scores_match(peer, model)
    trainer = train(_engine.Trainer(model, recompute=recompute))
    model.save_adapters(tmp_path / "adapter")
    adapted = in_peft(tmp_path, tmp_path / "adapter")
    assert_scores_match(adapted, model)
    assert model.info.num_trainable == adapted.get_nb_trainable_parameters()[0]

    ids = random_ids([40], 9)[0]
    (-peer_logprobs(adapted, ids).mean()).backward()
    trainer.forward_backward([_engine.Example(ids)])
    expected = {
        name.replace(".default", ""): p.grad.flatten()
        for name, p in adapted.named_parameters()
        if p.grad is not None
    }
    assert_same_gradients(gradients(trainer), expected)

    model.save(tmp_path / "merged")
    assert tensors_in(tmp_path / "merged").keys() == tensors_in(tmp_path).keys()
    assert_scores_match(reload_in_transformers(tmp_path / "merged"), model)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "glm", "qwen3-moe"])
def test_grpo_has_no_gap_and_the_base_is_its_reference(family, dtype, tmp_path):
    make_peer(family).save_pretrained(tmp_path)
    model = with_lora(tmp_path, dtype)
    trainer = train(_engine.Trainer(model))
    groups = list(model.sample(random_ids([4, 25]), n=3, max_tokens=20))
    reference = model.score_completions(groups, with_adapters=False)
    assert reference == load(tmp_path, dtype=dtype).score_completions(groups)
    for group, logprobs in zip(groups, reference, strict=True):
        for completion, own in zip(group.completions, logprobs, strict=True):
            completion.ref_logprobs = own
    trainer.forward_backward_grpo(groups, _engine.GrpoLoss(beta=0.1))
    stats = trainer.optim_step(0)
    assert stats.logprob_gap_max == 0
    assert stats.kl > 0


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": ["q_proj", "down_proj"], "use_rslora": True}),
        (
            "qwen3",
            {
                "target_modules": "all-linear",
                "rank_pattern": {"k_proj": 2},
                "alpha_pattern": {"v_proj": 3},
            },
        ),
        (
            "qwen2",
            {
                "target_modules": "all-linear",
                "alpha_pattern": {"v_proj": 30, "0.self_attn.v_proj": 1, r".*\.1\..*": 12},
            },
        ),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
        ("qwen3-moe", {"target_modules": "all-linear"}),
        ("glm", {"target_modules": ["kv_b_proj", "wk", "gate_proj", "up_proj", "down_proj"]}),
        ("deepseek", {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj"]}),
    ],
)
def test_an_adapter_made_by_peft_loads_and_goes_back(family, settings, tmp_path):
    make_peer(family).save_pretrained(tmp_path)
    config = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **settings)
    theirs = peft.get_peft_model(reload_in_transformers(tmp_path), config).eval()
    theirs.save_pretrained(tmp_path / "theirs")
    # peft sorts the patterns as it saves, and reads them in the order of the file.
    file = tmp_path / "theirs/adapter_config.json"
    kept = {"alpha_pattern": config.alpha_pattern, "init_lora_weights": "nora"}
    file.write_text(json.dumps(json.loads(file.read_text()) | kept))
    model = load(tmp_path, tuning=_engine.Tuning(adapter=tmp_path / "theirs"))
    assert_scores_match(theirs, model)

    train(_engine.Trainer(model))
    model.save_adapters(tmp_path / "ours")
    assert_scores_match(in_peft(tmp_path, tmp_path / "ours"), model)
    assert "_pattern" not in (tmp_path / "ours/adapter_config.json").read_text()


@pytest.mark.parametrize("targets", [[], ["o_proj", "mlp.up_proj", "mlp.gate_proj", *SHARED]])
@pytest.mark.parametrize("family", ["deepseek", "glm"])
def test_peft_loads_an_adapter_with_many_targets_beside_experts(family, targets, tmp_path):
    deeper = {"num_hidden_layers": 6} | ({"indexer_types": ["full"] * 6} if family == "glm" else {})
    make_peer(family, **deeper).save_pretrained(tmp_path)
    model = with_lora(tmp_path, targets=targets)
    train(_engine.Trainer(model))
    model.save_adapters(tmp_path / "adapter")
    assert_scores_match(in_peft(tmp_path, tmp_path / "adapter"), model)


def test_only_adapters_change_or_have_state(tmp_path):
    make_peer("glm").save_pretrained(tmp_path)
    edit(tmp_path, lambda t: {k: v.bfloat16() for k, v in with_prediction_layer(t, 4).items()})
    losses = {"mtp_loss_weight": 0.1, "indexer_loss_weight": 0.1, "router_bias_rate": 0.1}
    tuning = _engine.Tuning(lora=_engine.Lora(rank=2), **losses)
    model = load(tmp_path, tuning=tuning)
    assert "router bias stays frozen" in model.info.training_notes[0]
    trainer = train(_engine.Trainer(model, weight_decay=0.1))
    state = tmp_path / "state"
    trainer.save_state(state)
    for name, tensor in tensors_in(tmp_path).items():
        assert torch.equal(tensors_in(state)[name], tensor), name
    assert all(".lora_" in name for name in load_file(state / "optimizer.safetensors"))
    predicting = "model.layers.4.self_attn.indexer.wk"
    assert predicting not in adapted_modules(model, tmp_path / "adapter")
    stored = load_file(tmp_path / "adapter/adapter_model.safetensors")
    assert f"base_model.model.{predicting}.lora_A.weight" in stored

    model.save(tmp_path / "direct")
    load(state).save(tmp_path / "exported")
    assert_identical(tensors_in(tmp_path / "exported"), tensors_in(tmp_path / "direct"))
    resumed_model = load(state, tuning=tuning)
    resumed = _engine.Trainer(resumed_model, weight_decay=0.1)
    resumed.load_state(state)
    train(trainer, [2])
    train(resumed, [2])
    assert resumed_model.score(random_ids([30])) == model.score(random_ids([30]))


def test_targets_choose_modules(tmp_path):
    make_peer("deepseek").save_pretrained(tmp_path)
    layer = "model.layers.1.mlp."
    assert adapted_modules(with_lora(tmp_path, targets=["experts", "gate"]), tmp_path / "a") == {
        layer + name for name in ("experts.gate_up_proj", "experts.down_proj", "gate.weight")
    }
    assert adapted_modules(
        with_lora(tmp_path, targets=["1.mlp.experts.up_proj"]), tmp_path / "a"
    ) == {layer + "experts.gate_up_proj"}
    with pytest.raises(_engine.InputError, match=r"has qproj.*q_a_proj"):
        with_lora(tmp_path, targets=["o_proj", "qproj"])


def test_adapters_that_cannot_be_honoured_are_refused(tmp_path):
    make_peer("llama").save_pretrained(tmp_path)
    make_peer("llama", hidden_size=24).save_pretrained(tmp_path / "narrow")
    adapter = tmp_path / "adapter"
    with_lora(tmp_path).save_adapters(adapter)
    with pytest.raises(_engine.InputError, match=r"lora_A\.weight of shape"):
        load(tmp_path / "narrow", tuning=_engine.Tuning(adapter=adapter))
    with pytest.raises(_engine.InputError, match="has rank 3"):
        load(tmp_path, tuning=_engine.Tuning(adapter=adapter, lora=_engine.Lora(rank=4)))

    config = json.loads((adapter / "adapter_config.json").read_text())
    for key, value in (("use_dora", True), ("modules_to_save", ["norm"]), ("peft_type", "IA3")):
        (adapter / "adapter_config.json").write_text(json.dumps(config | {key: value}))
        with pytest.raises(_engine.InputError, match=key):
            load(tmp_path, tuning=_engine.Tuning(adapter=adapter))
