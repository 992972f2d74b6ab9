"""Packed weights, judged by bitsandbytes, transformers and peft."""

import json

import peft
import pytest
import torch
import transformers
from bitsandbytes import functional as bnb
from ranks import check_training, layout_of, rows_of
from tiny_models import (
    assert_identical,
    assert_scores_match,
    edit,
    export,
    load,
    make_peer,
    peer_logprobs,
    random_ids,
    reload_in_transformers,
    tensors_in,
)
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from treadle import _engine

pytestmark = pytest.mark.quick

WIDE = {"hidden_size": 192, "intermediate_size": 128}
MODELS = {
    "llama": ("llama", WIDE),
    "narrow": ("llama", {}),  # Its blocks run on from one row into the next.
    "gpt2": ("gpt2", {"n_embd": 64}),
    "phi3": ("phi3", {"hidden_size": 192, "partial_rotary_factor": 3 / 16}),
    "qwen3-moe": ("qwen3-moe", WIDE | {"moe_intermediate_size": 64}),
    "glm": ("glm", WIDE | {"moe_intermediate_size": 64, "kv_lora_rank": 64}),
}
NF4, STORED = _engine.Tuning(quantize="nf4"), _engine.Tuning(quantize="as_stored")
QLORA = _engine.Tuning(quantize="nf4", lora=_engine.Lora(rank=3, alpha=5))


def saved(name, folder):
    family, changes = MODELS[name]
    (peer := make_peer(family, **changes)).save_pretrained(folder)
    return peer


def through_bitsandbytes(matrix):
    return bnb.dequantize_4bit(*bnb.quantize_4bit(matrix.contiguous(), quant_type="nf4"))


def quantized(peer):
    """In place: every linear layer and expert, but no embedding, head or router."""
    spared = ("embed_tokens.weight", "wte.weight", "wpe.weight", "lm_head.weight", "gate.weight")
    for name, weight in peer.named_parameters():
        if weight.dim() > 1 and not name.endswith(spared):
            view = weight.data.T if ".c_" in name else weight.data
            view.copy_(through_bitsandbytes(view))
    return peer


@pytest.mark.parametrize("name", MODELS)
def test_the_weights_are_those_of_bitsandbytes_bit_for_bit(name, tmp_path):
    peer = quantized(saved(name, source := tmp_path / "source"))
    peer.save_pretrained(tmp_path / "meant")
    (model := load(source, tuning=NF4)).save(tmp_path / "saved")
    export(source, tmp_path / "exported", NF4)
    for out in ("saved", "exported"):
        assert_identical(tensors_in(tmp_path / out), tensors_in(tmp_path / "meant"))
    for kernels in ("reference", "aten"):
        assert_scores_match(peer, load(source, tuning=NF4, kernels=kernels))
    rows = random_ids([1, 2, 3, 5, 40])
    assert model.score(rows) == load(tmp_path / "meant").score(rows)


@pytest.mark.parametrize("seed", range(4))
def test_odd_values_are_quantised_as_bitsandbytes_does(seed, tmp_path):
    """Zeros, outliers, tiny blocks, and values on the border of two codes."""
    peer, name = saved("llama", tmp_path), "model.layers.0.mlp.up_proj.weight"
    torch.manual_seed(seed)
    blocks = peer.get_parameter(name).data.view(-1, 64)
    blocks *= 10.0 ** torch.randint(-30, 30, (len(blocks), 1))
    codes = bnb.get_4bit_type("nf4", device="cpu")
    blocks[0], blocks[1], blocks[2, 7] = 0, 1, -1e35
    blocks[1, :15] = (codes[1:] + codes[:-1]) / 2
    peer.save_pretrained(tmp_path)
    export(tmp_path, tmp_path / "out", NF4)
    expected = through_bitsandbytes(peer.get_parameter(name).data)
    assert_identical(tensors_in(tmp_path / "out")[name], expected)


@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize("name", ["llama", "narrow", "qwen3-moe", "glm"])
def test_three_steps_match_peft_on_the_unpacked_weights(name, recompute, tmp_path):
    base = quantized(saved(name, tmp_path))
    model = load(tmp_path, tuning=QLORA)
    model.save_adapters(tmp_path / "first")
    peer = peft.PeftModel.from_pretrained(base, tmp_path / "first", is_trainable=True).eval()
    trained = [p for p in peer.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-3, eps=1e-4, weight_decay=0)
    trainer = _engine.Trainer(model, eps=1e-4, max_grad_norm=0, recompute=recompute)
    for step in range(3):
        rows = random_ids([30, 17, 3], step)
        loss = -torch.cat([peer_logprobs(peer, ids) for ids in rows]).mean()
        loss.backward()
        norm = torch.nn.utils.get_total_norm([p.grad for p in trained if p.grad is not None])
        optimizer.step(), optimizer.zero_grad()
        trainer.forward_backward([_engine.Example(ids) for ids in rows])
        stats = trainer.optim_step(1e-3)
        assert stats.loss == pytest.approx(loss.item(), abs=1e-4)
        assert stats.grad_norm == pytest.approx(norm.item(), rel=1e-4)
    assert_scores_match(peer, model)
    model.save(tmp_path / "merged")
    assert_scores_match(reload_in_transformers(tmp_path / "merged"), model)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["llama", "qwen3-moe", "glm"])
def test_sampler_trainer_and_reference_read_the_same_weights(name, dtype, tmp_path):
    saved(name, tmp_path)
    model = load(tmp_path, tuning=QLORA, dtype=dtype)
    trainer = _engine.Trainer(model)
    for n in (2, 3, 7):
        groups = list(model.sample(random_ids([9], n), n=n, max_tokens=6))
        reference = load(tmp_path, tuning=NF4, dtype=dtype).score_completions(groups)
        assert model.score_completions(groups, with_adapters=False) == reference
        groups[0].completions[0].advantage = 1
        trainer.forward_backward_grpo(groups, _engine.GrpoLoss(), measure_gap=True)
        assert trainer.optim_step(1e-2).logprob_gap_max == 0


@pytest.mark.parametrize(
    ("name", "layout"), [("dense-nf4", "tp=2 pp=2"), ("glm-nf4", "dp=2 tp=2 ep=2")]
)
def test_any_layout_trains_on_the_same_weights(cases, tmp_path, name, layout):
    check_training(cases(name), layout_of(layout), [rows_of([9, 30])] * 2, tmp_path, "nf4")


def published(name, folder, **settings):
    """As transformers saves a 4-bit model, and the weights that bitsandbytes reads from that."""
    saved(name, folder / "plain")
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"} | settings
    packed = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "plain",
        quantization_config=transformers.BitsAndBytesConfig(**settings),
        dtype=torch.float32,
        device_map="cpu",
    )
    packed.save_pretrained(folder)
    peer = reload_in_transformers(folder / "plain")
    for key, weight in packed.named_parameters():
        if state := getattr(weight, "quant_state", None):
            values = bnb.dequantize_4bit(weight.data, state)
            peer.get_parameter(key).data.copy_(values.T if ".c_" in key else values)
    return peer


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {}),
        (
            "llama",
            {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["q_proj", "lm_head"]},
        ),
        ("llama", {"bnb_4bit_quant_storage": "bfloat16"}),
        ("llama", {"bnb_4bit_quant_type": "fp4"}),
        ("narrow", {"bnb_4bit_use_double_quant": True}),
        ("gpt2", {}),
        ("phi3", {}),
    ],
)
def test_a_published_checkpoint_loads_as_it_is(name, settings, tmp_path):
    peer = published(name, tmp_path, **settings)
    peer.save_pretrained(tmp_path / "meant")
    is_nf4 = settings.get("bnb_4bit_quant_type") != "fp4"
    for tuning in (None, STORED, *[NF4] * is_nf4):
        assert_scores_match(peer, model := load(tmp_path, tuning=tuning))
        is_packed = model.info.num_trainable < model.info.num_parameters
        assert is_packed == (is_nf4 and tuning is not None)
        model.save(out := tmp_path / "out")
        assert_identical(tensors_in(out), tensors_in(tmp_path / "meant"))
        assert "quantization_config" not in json.loads((out / "config.json").read_text())


@pytest.mark.parametrize("part", ["", ".absmax", ".quant_map", ".nested_absmax"])
def test_a_damaged_checkpoint_is_refused_by_name(part, tmp_path):
    published("llama", tmp_path, bnb_4bit_use_double_quant=True)
    name = f"model.layers.1.mlp.up_proj.weight{part}"
    edit(tmp_path, lambda tensors: tensors | {name: tensors[name][:-1]})
    with pytest.raises(_engine.InputError, match=name):
        load(tmp_path, tuning=STORED)


@pytest.mark.parametrize("width", [64, 96])
def test_mxfp4_stays_packed_under_lora_and_changes_no_bit(width, tmp_path):
    peer = make_peer("gpt-oss", hidden_size=96, intermediate_size=width)
    packed, meant = {}, dict(peer.state_dict())
    for name in [name for name in meant if name.endswith("_proj")]:
        experts, inputs, outputs = meant[name].shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 123, blocks.shape[:3], dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        meant[name] = convert_moe_packed_tensors(blocks, scales)
    peer.load_state_dict(meant)
    peer.save_pretrained(tmp_path)
    edit(tmp_path, lambda t: {k: v for k, v in t.items() if not k.endswith("_proj")} | packed)
    assert_scores_match(peer, model := load(tmp_path, tuning=STORED))
    assert model.info.num_trainable < model.info.num_parameters / 2

    for quantize in ("none", "as_stored"):
        model = load(tmp_path, tuning=_engine.Tuning(lora=_engine.Lora(), quantize=quantize))
        trainer = _engine.Trainer(model)
        trainer.forward_backward(rows_of([30, 4]))
        trainer.optim_step(1e-2)
        model.save(tmp_path / quantize)
    assert_identical(tensors_in(tmp_path / "as_stored"), tensors_in(tmp_path / "none"))


def test_packed_weights_cannot_train_without_adapters(tmp_path):
    saved("llama", tmp_path)
    with pytest.raises(_engine.InputError, match=r"model\.lora"):
        _engine.Trainer(load(tmp_path, tuning=NF4))
