"""Scoring and sampling, judged by transformers."""

import json
import math
from collections import Counter

import pytest
import torch
import transformers
from tiny_models import FAMILIES, assert_scores_match, load, make_pair, make_peer, random_ids
from treadle import _engine

pytestmark = pytest.mark.quick


def sample(model, prompts, **options):
    return sorted(model.sample(prompts, **options), key=lambda group: group.index)


def drawn(groups):
    return [[(c.ids, c.logprobs) for c in group.completions] for group in groups]


@pytest.mark.parametrize("kernels", [*_engine.kernel_sets(), "reference"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_match_transformers(family, kernels, tmp_path):
    peer, model = make_pair(family, tmp_path, options={"kernels": kernels})
    assert_scores_match(peer, model, [2, 150, 1, 17, 33])
    assert_scores_match(peer, model, [20], temperature=0.6)
    assert model.info.num_parameters == sum(p.numel() for p in peer.parameters())


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_decoding_matches_transformers(family, tmp_path):
    peer, model = make_pair(family, tmp_path)
    prompts = random_ids([1, 9, 40])
    for ids, group in zip(
        prompts, sample(model, prompts, temperature=0, max_tokens=20), strict=True
    ):
        tokens = torch.tensor([ids])
        expected = peer.generate(
            tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=20, eos_token_id=None
        )
        assert ids + group.completions[0].ids == expected[0].tolist()


LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_theta": 1e6},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"rope_theta": 5e5, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 256}},
        {"rope_parameters": YARN | {"rope_theta": 1e6}},
        {"rope_scaling": {"type": "yarn", "factor": 8.0, "beta_fast": 8, "truncate": False}},
        {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}},
        {"rope_scaling": YARN | {"attention_factor": 0.9}},
        {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    ],
)
def test_rope_settings_hold_at_long_positions(settings, tmp_path):
    make_peer("llama", head_dim=32, max_position_embeddings=2048).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    (tmp_path / "config.json").write_text(json.dumps(config | settings))
    peer = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_scores_match(peer, load(tmp_path), [1500])


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "mamba"}, 'model_type="mamba"'),
        ({"rope_scaling": {"rope_type": "dynamic"}}, 'rope_scaling.rope_type="dynamic"'),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_scaling.short_factor"),
        ({"rope_parameters": {"rope_type": "default", "mrope_section": [1]}}, "mrope_section"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "rope_scaling.factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "gemma3_text", "sliding_window": None}, "sliding_window"),
        ({"model_type": "gemma3_text", "rope_parameters": {"rope_theta": 9}}, "rope_theta"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "bidirectional"),
        ({"model_type": "gemma4_text", "per_layer_config": {"1": {"skip": []}}}, "1.skip"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ({"model_type": "gemma4_text", "enable_moe_block": True}, "num_experts"),
        ({"model_type": "gemma4"}, "text_config"),
        ({"model_type": "lfm2", "layer_types": ["conv", "mamba"]}, "layer_types"),
        ({"model_type": "phi3", "resid_pdrop": 0.1}, "resid_pdrop"),
        ({"model_type": "qwen3_5_text", "linear_num_key_heads": 5}, "linear_num_key_heads"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
    ],
)
def test_unsupported_config_is_refused_by_name(settings, named):
    config = {"model_type": "llama"} | FAMILIES["llama"][1] | settings
    with pytest.raises(_engine.InputError, match=named):
        _engine.describe(json.dumps(config))


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_rows_do_not_see_each_other(family, tmp_path):
    _, model = make_pair(family, tmp_path)
    a, other_a, b, prompt = random_ids([30, 11, 25, 7])
    alone = model.score([b])[0]
    assert model.score([a, b])[1] == model.score([other_a, b, a])[1] == alone

    siblings = _engine.Group(prompt, [_engine.Completion(ids) for ids in (a, b, other_a)])
    assert model.score_completions([siblings])[0][1] == model.score([prompt + b])[0][-len(b) :]


@pytest.mark.parametrize(
    ("dtype", "kernels"),
    [(dtype, name) for dtype in ("float32", "bfloat16") for name in _engine.kernel_sets(dtype)],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_sampler_and_scorer_agree_bit_for_bit(family, kernels, dtype, tmp_path):
    _, model = make_pair(family, tmp_path, options={"kernels": kernels, "dtype": dtype})
    groups = sample(
        model, random_ids([1, 37, 70]), n=3, max_tokens=40, temperature=0.6, top_p=0.9, top_k=30
    )
    for budget in (50, 4096):
        scored = model.score_completions(groups, temperature=0.6, micro_batch_tokens=budget)
        assert scored == [[c.logprobs for c in group.completions] for group in groups]


@pytest.mark.parametrize("family", FAMILIES)
def test_samples_do_not_depend_on_batching(family, tmp_path):
    _, model = make_pair(family, tmp_path)
    prompts = random_ids([5, 50, 18, 1])
    options = {"n": 4, "max_tokens": 35, "stop_tokens": [3, 4, 5], "seed": 7, "step": 2}
    together = drawn(sample(model, prompts, **options))
    for limits in ({"max_sequences": 3}, {"micro_batch_tokens": 7}, {"cache_bytes": 1}):
        assert drawn(sample(model, prompts, **options, **limits)) == together
    assert drawn(sample(model, prompts[2:3], first_index=2, **options)) == together[2:3]
    for change in ({"seed": 8}, {"step": 3}, {"first_index": 4}):
        assert drawn(sample(model, prompts, **(options | change))) != together


def test_any_stop_token_ends_a_sample_and_is_kept(tmp_path):
    _, model = make_pair("llama", tmp_path)
    stops = {10, 11, 12}
    completions = sample(model, [[5]], n=64, max_tokens=30, stop_tokens=[*stops])[0].completions
    for completion in completions:
        assert not stops & set(completion.ids[:-1])
        assert (completion.finish_reason == "stop") == (completion.ids[-1] in stops)
        assert completion.finish_reason == "stop" or len(completion.ids) == 30
    assert {c.ids[-1] for c in completions} > stops


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (5, 1.0), (0, 0.6), (20, 0.8)])
def test_draws_follow_the_distribution_of_transformers(top_k, top_p, tmp_path):
    peer, model = make_pair("qwen2", tmp_path)
    tokens, n = torch.tensor([[3, 1, 4]]), 20000
    with torch.no_grad():
        unfiltered = logits = peer(tokens).logits[:, -1] / 0.7
    if top_k:
        logits = transformers.TopKLogitsWarper(top_k)(tokens, logits)
    expected = transformers.TopPLogitsWarper(top_p)(tokens, logits).softmax(-1)[0].tolist()

    options = {"temperature": 0.7, "top_k": top_k, "top_p": top_p}
    completions = sample(model, tokens.tolist(), n=n, max_tokens=1, **options)[0].completions
    counts = Counter(c.ids[0] for c in completions)
    for token, p in enumerate(expected):
        assert abs(counts[token] - n * p) <= 5 * math.sqrt(n * p), token
    entropy = torch.distributions.Categorical(logits=unfiltered).entropy().item()
    assert completions[0].entropy[0] == pytest.approx(entropy, abs=1e-4)


def test_learned_positions_bound_a_sample(tmp_path):
    _, model = make_pair("gpt2", tmp_path)
    completion = sample(model, random_ids([150]), max_tokens=50)[0].completions[0]
    assert (len(completion.ids), completion.finish_reason) == (10, "length")
    with pytest.raises(_engine.InputError, match="161 positions"):
        model.score(random_ids([161]))
    with pytest.raises(_engine.InputError, match="token id 97"):
        model.score([[1, 97]])
