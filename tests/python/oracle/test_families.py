"""What families have of their own: multimodal wrappers, packed weights, windows and states."""

import copy
import json
import random

import peft
import pytest
import torch
import transformers
from ranks import layout_of
from test_sft import examples_of, peer_loss
from tiny_models import (
    FAMILIES,
    GEMMA4,
    LONGROPE,
    assert_identical,
    assert_same_gradients,
    assert_scores_match,
    edit,
    export,
    gradients,
    load,
    make_pair,
    make_peer,
    peer_gradients,
    peer_logprobs,
    random_ids,
    randomize,
    reload_in_transformers,
    tensors_in,
)
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from treadle import Source, _engine

VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "depth": 1}
QWEN_VISION |= {"out_hidden_size": 48, "patch_size": 2, "num_position_embeddings": 4}
GEMMA_VISION = VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}
# By model_type: the text model's family, changes to that, and the vision model.
WRAPPERS = {
    "qwen3_5": ("qwen3.5", {"num_hidden_layers": 4}, QWEN_VISION),
    "qwen3_5_moe": ("qwen3.5-moe", {}, QWEN_VISION),
    "gemma3": (
        "gemma3",
        {"final_logit_softcapping": None},
        VISION | {"image_size": 32, "patch_size": 2},
    ),
    "gemma4": ("gemma4", {}, GEMMA_VISION),
    "mistral3": (
        "ministral3",
        {"num_hidden_layers": 3},
        VISION | {"head_dim": 8, "image_size": 28},
    ),
}


def make_wrapper(model_type, folder):
    family, changes, vision = copy.deepcopy(WRAPPERS[model_type])
    text_type, text = copy.deepcopy(FAMILIES[family])
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text | changes | {"model_type": text_type}, vision_config=vision
    )
    torch.manual_seed(0)
    peer = randomize(transformers.AutoModelForImageTextToText.from_config(config).eval())
    peer.save_pretrained(folder)
    return peer


def reload_wrapper(folder):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, output_loading_info=True
    )
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return model.eval()


def step(model):
    trainer = _engine.Trainer(model)
    for seed in range(2):
        trainer.forward_backward(examples_of([30, 17], seed))
        trainer.optim_step(1e-2)
    return trainer


@pytest.mark.parametrize("model_type", WRAPPERS)
def test_a_wrapper_trains_its_text_model_and_keeps_the_rest(model_type, tmp_path):
    peer = make_wrapper(model_type, source := tmp_path / "source")
    model = load(source)
    assert_scores_match(peer, model)
    model.save(tmp_path / "same")
    assert_identical(tensors_in(tmp_path / "same"), before := tensors_in(source))

    step(model).save_state(tmp_path / "state")
    export(tmp_path / "state", out := tmp_path / "out")
    assert json.loads((out / "config.json").read_text()) == json.loads(
        (source / "config.json").read_text()
    )
    trained = reload_wrapper(out)
    assert type(trained) is type(peer)
    assert_scores_match(trained, model)
    changed = {name for name, tensor in tensors_in(out).items() if not tensor.equal(before[name])}
    assert changed
    assert all("language_model" in name or "lm_head" in name for name in changed)


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize("model_type", WRAPPERS)
def test_an_adapter_loads_on_the_wrapper_in_peft(model_type, tmp_path):
    make_wrapper(model_type, tmp_path)
    model = load(tmp_path, tuning=_engine.Tuning(lora=_engine.Lora(rank=3)))
    step(model)
    model.save_adapters(tmp_path / "adapter")
    adapted = peft.PeftModel.from_pretrained(
        reload_wrapper(tmp_path), tmp_path / "adapter", is_trainable=True
    )
    assert_scores_match(adapted.eval(), model)
    assert adapted.get_nb_trainable_parameters()[0] == model.info.num_trainable


def test_an_adapter_made_on_the_text_model_alone_loads_on_its_wrapper(tmp_path):
    make_wrapper("qwen3_5", tmp_path)
    alone = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules="all-linear")
    (theirs := peft.get_peft_model(alone, config).eval()).save_pretrained(tmp_path / "theirs")
    assert_scores_match(theirs, load(tmp_path, tuning=_engine.Tuning(adapter=tmp_path / "theirs")))


def test_a_change_to_a_wrappers_config_reaches_its_text_model(tmp_path):
    make_wrapper("gemma3", tmp_path / "source")
    (tmp_path / "source/preprocessor_config.json").write_text('{"size": 3}')
    source = Source(tmp_path / "source", config={"sliding_window": 3, "num_hidden_layers": 2})
    assert (source.context_length, source.stop_tokens) == (512 * 8, [2])
    source.export(model := source.load(), out := tmp_path / "out")
    trained = transformers.AutoModelForImageTextToText.from_pretrained(out)
    assert (
        trained.config.text_config.sliding_window,
        len(trained.model.language_model.layers),
    ) == (3, 2)
    assert_scores_match(trained, model)
    assert (out / "preprocessor_config.json").read_text() == '{"size": 3}'


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        (
            "gemma3_text",
            FAMILIES["gemma3"][1]
            | {
                "layer_types": None,
                "sliding_window_pattern": 2,
                "rope_theta": 3e5,
                "rope_local_base_freq": 700.0,
            },
        ),
        ("gemma4_text", FAMILIES["gemma4-moe"][1] | {"layer_types": None, "num_hidden_layers": 7}),
        ("gemma4_unified_text", GEMMA4),
        (
            "mistral",
            FAMILIES["mistral"][1]
            | {"layer_types": ["full_attention", "sliding_attention"], "head_dim": 8},
        ),
        ("olmo3", FAMILIES["olmo3"][1] | {"rope_theta": 3e3}),
        ("phi3", FAMILIES["phi3"][1] | {"rope_parameters": None, "rope_scaling": LONGROPE}),
        ("qwen3_moe", FAMILIES["qwen3-moe"][1] | {"use_sliding_window": True, "sliding_window": 5}),
        (
            "qwen3",
            FAMILIES["qwen3"][1]
            | {"use_sliding_window": True, "sliding_window": 1, "max_window_layers": 0},
        ),
        (
            "lfm2",
            FAMILIES["lfm2"][1]
            | {
                "block_ff_dim": 50,
                "block_ffn_dim_multiplier": 1.5,
                "tie_embedding": False,
                "conv_L_cache": 5,
            },
        ),
    ],
)
def test_a_config_as_it_was_published_means_what_it_does_in_transformers(
    model_type, settings, tmp_path
):
    text = json.dumps({"model_type": model_type} | settings)
    (tmp_path / "config.json").write_text(text)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    (
        peer := randomize(transformers.AutoModelForCausalLM.from_config(config).eval())
    ).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(text)
    assert_scores_match(peer, load(tmp_path))


def test_longrope_refuses_the_lengths_at_which_it_would_turn_every_position_anew(tmp_path):
    _, model = make_pair("phi3", tmp_path)
    with pytest.raises(_engine.InputError, match="257 positions, but the model has 256"):
        model.score(random_ids([257]))
    always_long = LONGROPE | {"short_factor": LONGROPE["long_factor"]}
    assert_scores_match(*make_pair("phi3", tmp_path, rope_parameters=always_long), [20, 300])


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("olmo3", {"rope_scaling": None}),
        ("gemma3", {"rope_theta": 77.0}),
        ("gemma3", {"rope_parameters": {"sliding_attention": {"rope_theta": 77.0}}}),
        ("ministral3", {"rope_scaling": None}),
        ("gemma4-moe", {"num_hidden_layers": 1, "layer_types": ["full_attention"]}),
    ],
)
def test_a_changed_config_exports_as_a_model_that_transformers_runs(family, change, tmp_path):
    make_peer(family).save_pretrained(tmp_path / "base")
    plain, source = (Source(tmp_path / "base", init="random", config=c) for c in ({}, change))
    assert source.config != plain.config
    source.export(model := source.load(), tmp_path / "out")
    assert_scores_match(reload_in_transformers(tmp_path / "out"), model)


def test_per_layer_embeddings_train_when_asked(tmp_path):
    tuning = _engine.Tuning(train_per_layer_embeddings=True)
    peer, model = make_pair("gemma4", tmp_path, options={"tuning": tuning})
    peer_loss(peer.requires_grad_(), examples := examples_of([30, 9])).backward()
    (trainer := _engine.Trainer(model)).forward_backward(examples)
    assert_same_gradients(gradients(trainer), peer_gradients(peer))
    assert "stay frozen" in load(tmp_path).info.training_notes[0]
    with pytest.raises(_engine.InputError, match="train_per_layer_embeddings=true, but"):
        make_pair("gemma3", tmp_path, options={"tuning": tuning})


def rewrite_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_mxfp4_loads_as_transformers_unpacks_it_and_exports_as_bf16(tmp_path):
    peer = make_peer("gpt-oss")
    packed, meant = {}, dict(peer.state_dict())
    for name in [name for name in meant if name.endswith("_proj")]:
        experts, inputs, outputs = meant[name].shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        meant[name] = convert_moe_packed_tensors(blocks, scales)
    peer.load_state_dict(meant)
    peer.save_pretrained(tmp_path)
    edit(tmp_path, lambda t: {k: v for k, v in t.items() if not k.endswith("_proj")} | packed)
    rewrite_config(tmp_path, quantization_config={"quant_method": "mxfp4"})

    assert_scores_match(peer, model := load(tmp_path))
    model.save(tmp_path / "out")
    assert_identical(tensors_in(tmp_path / "out"), meant)
    assert "mxfp4" not in (tmp_path / "out/config.json").read_text()
    edit(tmp_path, lambda t: {k: v for k, v in t.items() if not k.endswith("down_proj_scales")})
    with pytest.raises(_engine.InputError, match="down_proj_scales"):
        load(tmp_path)


def test_fp8_may_have_one_scale_for_a_matrix(tmp_path):
    peer, name = make_peer("ministral3"), "model.layers.0.mlp.up_proj"
    weight = peer.get_parameter(f"{name}.weight")
    narrow, scale = (weight.detach() * 100).to(torch.float8_e4m3fn), torch.tensor(0.01)
    weight.data = narrow.float() * scale
    peer.save_pretrained(tmp_path)
    stored = {"weight": narrow, "weight_scale_inv": scale, "activation_scale": scale}
    edit(tmp_path, lambda t: t | {f"{name}.{key}": value for key, value in stored.items()})
    rewrite_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": None})
    assert_scores_match(peer, load(tmp_path))


@pytest.mark.parametrize("kernels", ["auto", "aten"])
@pytest.mark.parametrize("family", ["qwen3.5", "lfm2", "gemma4", "gpt-oss"])
def test_no_state_leaks_between_rows_or_siblings(family, kernels, tmp_path):
    """Most segments are shorter than the convolution, and a few longer than a chunk."""
    peer, model = make_pair(family, tmp_path, options={"kernels": kernels})
    for seed in range(4):
        rng = random.Random(seed)

        def ids(rng=rng):
            return random_ids([rng.choice([1, 1, 2, 2, 3, 5, 17, 70])], rng.random())[0]

        groups = [
            _engine.Group(
                ids(),
                [
                    _engine.Completion(ids(), advantage=rng.gauss(0, 1))
                    for _ in range(rng.randint(1, 4))
                ],
            )
            for _ in range(3)
        ]
        rows = [(g.prompt, c) for g in groups for c in g.completions]
        expected = [peer_logprobs(peer, prompt + c.ids)[len(prompt) - 1 :] for prompt, c in rows]
        together = [own for group in model.score_completions(groups) for own in group]
        torch.testing.assert_close(
            [torch.tensor(own) for own in together], expected, rtol=0, atol=1e-4
        )
        if kernels == "auto":
            assert together == [model.score([p + c.ids])[0][len(p) - 1 :] for p, c in rows]

        peer.zero_grad()
        terms = (c.advantage * own.sum() for (_, c), own in zip(rows, expected, strict=True))
        (-sum(terms) / sum(map(len, expected))).backward()
        trainer = _engine.Trainer(model, micro_batch_tokens=rng.choice([30, 4096]))
        trainer.forward_backward_grpo(groups, _engine.GrpoLoss())
        assert_same_gradients(gradients(trainer), peer_gradients(peer))


def test_context_parallelism_is_refused_for_recurrent_layers(cases):
    with pytest.raises(_engine.InputError, match=r"parallel\.cp=2, but layer 0 .* is recurrent"):
        cases("qwen3.5").run(layout_of("cp=2"), lambda *_: None)


def test_a_window_bounds_the_cache(tmp_path):
    """All of its keys would take more memory than any machine has."""
    options = {"max_tokens": 2**29, "stop_tokens": range(97)}
    wide = {"head_dim": 4096, "num_attention_heads": 2}
    _, windowed = make_pair("mistral", tmp_path, **wide)
    assert len(next(windowed.sample([[1]], **options)).completions[0].ids) == 1
    _, full = make_pair("mistral", tmp_path, sliding_window=None, **wide)
    with pytest.raises(_engine.InputError, match="KV cache"):
        next(full.sample([[1]], **options))
