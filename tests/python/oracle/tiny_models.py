"""Tiny random transformers models, and treadle's view of them."""

import copy
import random

import torch
import transformers
from safetensors.torch import load_file, save_file
from treadle import _engine

VOCAB = 97

DECODER = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GPT2 = {"vocab_size": VOCAB, "n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 160}
GPT2 |= {"bos_token_id": 1, "eos_token_id": 2}

MOE = DECODER | {"moe_intermediate_size": 20, "num_experts_per_tok": 2}
LATENT = MOE | {
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 24,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "n_routed_experts": 8,
    "first_k_dense_replace": 1,
}
# Sixteen index heads, so that no scores tie at zero: transformers breaks ties its own way.
GLM = LATENT | {"index_n_heads": 16, "index_head_dim": 12, "index_topk": 12, "pad_token_id": 2}
GLM |= {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "shared"]}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}

SLIDING, FULL = "sliding_attention", "full_attention"
WINDOWED = DECODER | {"sliding_window": 7}
GEMMA = WINDOWED | {"num_hidden_layers": 3, "layer_types": [SLIDING, FULL, SLIDING], "head_dim": 10}
GEMMA4 = GEMMA | {"global_head_dim": 16, "vocab_size_per_layer_input": VOCAB}
DELTA = {"num_hidden_layers": 3, "full_attention_interval": 2, "head_dim": 16}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"linear_key_head_dim": 10, "linear_value_head_dim": 36}
# A head's first output is near zero where q and k are near right angles. Under a smaller epsilon
# its norm magnifies rounding, and transformers' own gradients are 2e-4 from those in fp64.
DELTA |= {"rms_norm_eps": 1e-4}
BOOSTED = {"rope_theta": 1e4, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.3, 2.0],
    "long_factor": [2.0, 3.0, 9.0],
}

FAMILIES = {
    "qwen3.5": ("qwen3_5_text", DECODER | DELTA | {"tie_word_embeddings": True}),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        MOE | DELTA | {"num_experts": 6, "shared_expert_intermediate_size": 14},
    ),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {"query_pre_attn_scalar": 20, "final_logit_softcapping": 3.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 5, "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL]}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 12, "final_logit_softcapping": 3.0},
    ),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_key_value_heads": 6, "num_global_key_value_heads": 2}
        | {
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 20,
        },
    ),
    "gpt-oss": (
        "gpt_oss",
        WINDOWED
        | {"head_dim": 10, "intermediate_size": 32, "hidden_size": 64, "swiglu_limit": 1.5}
        | {"num_local_experts": 6, "num_experts_per_tok": 2, "max_position_embeddings": 131072},
    ),
    "mistral": ("mistral", WINDOWED),
    "ministral3": (
        "ministral3",
        DECODER | {"head_dim": 10, "rope_parameters": YARN | BOOSTED | {"factor": 32.0}},
    ),
    "lfm2": (
        "lfm2",
        DECODER
        | {
            "num_hidden_layers": 3,
            "full_attn_idxs": [1],
            "conv_bias": True,
            "block_multiple_of": 8,
        },
    ),
    "phi3": (
        "phi3",
        WINDOWED
        | {"pad_token_id": 2, "partial_rotary_factor": 0.75, "rope_parameters": LONGROPE}
        | {"original_max_position_embeddings": 256},
    ),
    "smollm3": (
        "smollm3",
        WINDOWED | {"pad_token_id": 2, "no_rope_layer_interval": 2, "use_sliding_window": True},
    ),
    "olmo3": (
        "olmo3",
        WINDOWED | {"layer_types": [SLIDING, FULL], "rope_scaling": YARN, "attention_bias": True},
    ),
    "glm4-moe": (
        "glm4_moe",
        MOE | {"n_routed_experts": 8, "head_dim": 12, "use_qk_norm": True, "attention_bias": True},
    ),
    "qwen2-windows": ("qwen2", WINDOWED | {"use_sliding_window": True, "max_window_layers": 1}),
    "glm": ("glm_moe_dsa", GLM),
    "deepseek": ("deepseek_v3", LATENT | {"n_group": 4, "topk_group": 2, "n_shared_experts": 2}),
    "deepseek-lite": (
        "deepseek_v3",
        LATENT
        | {
            "q_lora_rank": None,
            "n_group": 1,
            "topk_group": 1,
            "norm_topk_prob": False,
            "rope_interleave": False,
            "attention_bias": True,
            "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "rope_theta": 1e4},
        },
    ),
    "qwen3-moe": (
        "qwen3_moe",
        MOE
        | {
            "num_experts": 6,
            "norm_topk_prob": True,
            "num_hidden_layers": 3,
            "mlp_only_layers": [1],
        },
    ),
    "llama": ("llama", DECODER | {"tie_word_embeddings": True, "pad_token_id": 2}),
    "llama-biased": ("llama", DECODER | {"attention_bias": True, "mlp_bias": True, "head_dim": 10}),
    "qwen2": ("qwen2", DECODER),
    "qwen3": ("qwen3", DECODER | {"head_dim": 16, "tie_word_embeddings": True}),
    "gpt2": ("gpt2", GPT2),
    "gpt2-untied": (
        "gpt2",
        GPT2
        | {
            "tie_word_embeddings": False,
            "scale_attn_by_inverse_layer_idx": True,
            "activation_function": "gelu",
            "n_inner": 40,
        },
    ),
}


def make_peer(family, seed=0, **changes):
    """Norm weights and biases are random too: their initial ones and zeros hide mistakes."""
    model_type, settings = FAMILIES[family]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings | changes))
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for layer in model.model.layers if model_type == "gpt_oss" else ():
        layer.mlp.experts.limit = config.swiglu_limit  # transformers 5.17 does not read it.
    return randomize(model)


def randomize(model):
    with torch.no_grad():
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(0, 0.1)
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.6, 1.2)
        for name, parameter in model.named_parameters():
            # Some norms multiply by 1 + weight, and so start at zero.
            is_scale = name.endswith(("weight", "scale")) and bool(parameter.eq(1).all())
            parameter.normal_(1.0 if is_scale else 0.0, 0.2 if parameter.dim() == 1 else 0.12)
            if "q_norm" in name and model.config.model_type.startswith("gemma4"):
                parameter *= len(parameter) ** -0.5  # Nothing else scales its scores.
            parameter.requires_grad_("embed_tokens_per_layer" not in name)
    return model


def load(folder, **options):
    return _engine.Model.load(folder, (folder / "config.json").read_text(), **options)


def export(folder, out, tuning=None):
    _engine.export_model(folder, (folder / "config.json").read_text(), tuning, out)


def make_pair(family, folder, seed=0, options=None, **changes):
    peer = make_peer(family, seed, **changes)
    peer.save_pretrained(folder)
    return peer, load(folder, **(options or {}))


def reload_in_transformers(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model.eval()


def random_ids(lengths, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(VOCAB) for _ in range(length)] for length in lengths]


def peer_logprobs(peer, ids, temperature=1.0):
    """Of each token after the first."""
    tokens = torch.tensor(ids)
    logits = peer(input_ids=tokens[None], use_cache=False).logits[0, :-1] / temperature
    return logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0]


def gradients(trainer):
    return {
        name: torch.frombuffer(bytearray(data), dtype=torch.float32)
        for name, data in trainer._gradients().items()
    }


def by_expert(tensors):
    """From the fused experts that transformers holds in memory to a checkpoint's names."""
    result = {}
    for name, tensor in tensors.items():
        module, _, ending = name.rpartition(".")
        if not module.endswith(".experts"):
            result[name] = tensor
            continue
        parts = ["gate_proj", "up_proj"] if ending == "gate_up_proj" else [ending]
        for expert, matrix in enumerate(tensor):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                result[f"{module}.{expert}.{part}.weight"] = rows
    return result


def peer_gradients(peer):
    grads = {name: p.grad for name, p in peer.named_parameters() if p.grad is not None}
    stays_fused = peer.config.model_type.startswith(("gemma4", "gpt_oss"))
    return {name: g.flatten() for name, g in (grads if stays_fused else by_expert(grads)).items()}


def tensors_in(folder):
    return {k: v for file in folder.glob("model*.safetensors") for k, v in load_file(file).items()}


def edit(folder, change):
    tensors = change(load_file(folder / "model.safetensors"))
    save_file({k: v.contiguous().clone() for k, v in tensors.items()}, folder / "model.safetensors")


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_scores_match(peer, model, lengths=(30,), temperature=1.0):
    rows = random_ids(lengths)
    for ids, actual in zip(rows, model.score(rows, temperature=temperature), strict=True):
        with torch.no_grad():
            expected = peer_logprobs(peer, ids, temperature)
        torch.testing.assert_close(torch.tensor(actual), expected, rtol=0, atol=1e-4)


def assert_same_gradients(actual, expected):
    """Each tensor is held to its own scale, so that a small one cannot hide behind a large one."""
    assert actual.keys() == expected.keys()
    largest = max(float(g.abs().max()) for g in expected.values())
    assert largest > 0
    for name, want in expected.items():
        bound = 1e-4 * float(want.abs().max()) + 1e-6 * largest
        assert float((actual[name] - want).abs().max()) <= bound, name
