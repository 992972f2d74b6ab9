"""The models and data that every contender gets."""

import math
import os
import random
from pathlib import Path
from typing import Any

SMOLLM2_135M: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000.0,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}
WIDE: dict[str, Any] = SMOLLM2_135M | {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
# The 0.8B model with a third of its layers, so that both contenders fit in 24 GiB.
QWEN3_5: dict[str, Any] = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}
SMALL_GLM: dict[str, Any] = {
    "model_type": "glm_moe_dsa",
    "vocab_size": 4096,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 6,
    "first_k_dense_replace": 1,
    "indexer_types": ["full", "full", "shared", "shared", "full", "shared"],
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "q_lora_rank": 128,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 48,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
    "index_n_heads": 4,
    "index_head_dim": 32,
    "index_topk": 128,
    "n_routed_experts": 16,
    "moe_intermediate_size": 128,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
}

DTYPE = os.environ.get("BENCHMARK_DTYPE", "float32")
"""That of a contender's weights and products."""
LEARNING_RATE = 1e-6
GRPO_GENERATIONS, GRPO_TOKENS, GRPO_LONG_PROMPT = 8, 64, 1024
SFT_ROWS = 8
WIDE_ROWS, WIDE_TOKENS, LORA_RANK = 3, 512, 16
DPO_PAIRS, DPO_PROMPT, DPO_ANSWER = 4, 384, 64
DECODE_PROMPT, DECODE_TOKENS = 128, 32
SERVE_PROMPT, SERVE_TOKENS = 32, 128
TOOL_PROMPT, TOOL_TURNS, TOOL_TOKENS, TOOL_REPLY = 256, 4, 24, 32
TOOL_CALL = {"type": "function", "function": {"name": "look_up", "arguments": {}}}
_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}{{ m.content }} {% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call> {% endfor %}</s> {% endfor %}"
)


def function_of(workload: str) -> str:
    """The function by which a contender runs it. What follows a slash names only the model."""
    return workload.partition("/")[0].replace("-", "_")


def write_model(config: dict[str, Any], folder: Path) -> None:
    """Random weights, and a tokenizer in which the word "t7" is token 7."""
    import tokenizers
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(**config)
    transformers.AutoModelForCausalLM.from_config(settings).save_pretrained(folder)
    words = tokenizers.models.WordLevel(
        {as_text([i]): i for i in range(config["vocab_size"])}, "t0"
    )
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", pad_token="<pad>", chat_template=_TEMPLATE
    ).save_pretrained(folder)
    ids = random_ids(1000, 0, config["vocab_size"])
    if transformers.AutoTokenizer.from_pretrained(folder).encode(as_text(ids)) != ids:
        raise RuntimeError("a peer that takes text would get other ids")


def random_ids(length: int, seed: int, vocab_size: int = SMOLLM2_135M["vocab_size"]) -> list[int]:
    return random.Random(seed).choices(range(300, vocab_size), k=length)


def as_text(ids: list[int]) -> str:
    """A special token is found within a word too, so none may be the start of another."""
    return " ".join({1: "<pad>", 2: "</s>"}.get(i, f"t{i}") for i in ids)


def grpo_prompts(step: int, long: bool) -> list[list[int]]:
    if long:
        return [random_ids(GRPO_LONG_PROMPT, step)]
    return [random_ids(random.Random(i).randint(120, 136), i) for i in (2 * step, 2 * step + 1)]


def varying_reward(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]


def look_up() -> str:
    """The tool of `tools`. The template adds two tokens to its reply."""
    return as_text(random.choices(range(300, 40000), k=TOOL_REPLY - 2))


def tool_rows(steps: int) -> list[dict[str, Any]]:
    texts = (as_text(random_ids(TOOL_PROMPT - 2, seed)) for seed in range(2 * steps))
    return [{"prompt": [{"role": "user", "content": text}]} for text in texts]


def sft_rows(count: int) -> list[tuple[list[int], int]]:
    """Each row's ids and the length of its prompt."""
    rng = random.Random(0)
    lengths = [
        min(512, max(32, round(rng.lognormvariate(math.log(128), 0.7)))) for _ in range(count)
    ]
    return [(random_ids(length, i), length // 2) for i, length in enumerate(lengths)]


def wide_rows(step: int) -> list[list[int]]:
    seeds = range(step * WIDE_ROWS, (step + 1) * WIDE_ROWS)
    return [random_ids(WIDE_TOKENS, seed, WIDE["vocab_size"]) for seed in seeds]


def dpo_pairs(step: int) -> list[tuple[list[int], list[int], list[int]]]:
    """Each one's prompt and its two answers, which end in the stop token."""
    firsts = range(3 * DPO_PAIRS * step, 3 * DPO_PAIRS * (step + 1), 3)
    return [
        (
            random_ids(DPO_PROMPT, seed),
            [*random_ids(DPO_ANSWER - 1, seed + 1), 2],
            [*random_ids(DPO_ANSWER - 1, seed + 2), 2],
        )
        for seed in firsts
    ]


def decode_prompts(batch: int) -> list[list[int]]:
    return [random_ids(DECODE_PROMPT, i) for i in range(batch)]


def decode_check(tokens: list[list[int]], first: list[float], last: list[float]) -> list[float]:
    """`first` and `last` are log-probabilities. In bf16, a near tie soon parts the texts."""
    return [*(token for row in tokens for token in row), *last] if DTYPE == "float32" else first


def layer_sizes(config: dict[str, Any]) -> tuple[float, float, float, float]:
    """Over all layers: a token's multiply-adds, queries and keys, and a sequence's states."""
    width, layers = config["hidden_size"], config["num_hidden_layers"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    mlps = layers * 3 * width * config["intermediate_size"]
    if config["model_type"] == "llama":
        queries, keys = layers * width, layers * width * kv_heads // heads
        return mlps + 2 * width * (queries + keys), queries, keys, 0
    queries, keys = (layers // 4 * 256 * count for count in (heads, kv_heads))
    values = (layers - layers // 4) * 128 * config["linear_num_value_heads"]
    products = mlps + width * (3 * queries + 2 * keys + 5 * values)
    return products + 3 * 128 * values, queries, keys, 128 * values


def forward_flops(config: dict[str, Any], tokens: float, pairs: float, targets: float) -> float:
    """Of one forward pass's products. A pair is a query and a key that it sees."""
    products, queries, _, _ = layer_sizes(config)
    width = config["hidden_size"]
    # After the last attention, only targets need any work.
    last = width * (width + 3 * config["intermediate_size"])
    head = width * config["vocab_size"] + last
    return 2 * (tokens * (products - last) + 2 * pairs * queries + targets * head)


def causal_pairs(length: int) -> float:
    return length * (length + 1) / 2


def planned_flops(config: dict[str, Any], length: int) -> float:
    """Of the forward and backward passes over one row, by the ops' own rules."""
    from treadle import _plan
    from treadle.plan.hardware import read_gpu
    from treadle.plan.request import Lengths, make_request
    from treadle.recipe.schema import Recipe

    recipe = Recipe.model_validate(
        {"task": "sft", "output": "-", "model": {"config": config}, "data": {"path": "-"}}
        | {"train": {"batch_size": 1}}
    )
    plan = _plan.plan(make_request(recipe, config, Lengths([length]), read_gpu("h100", "auto")))
    return plan["roles"]["actor"]["stages"][0]["flops"]
