"""The models and work that both contenders get."""

import random
from dataclasses import dataclass
from typing import Any

# Qwen2.5-1.5B
DENSE: dict[str, Any] = {
    "model_type": "qwen2",
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
# The CPU benchmark's GLM, with GLM-5.2's own widths in attention and the indexer.
GLM: dict[str, Any] = {
    "model_type": "glm_moe_dsa",
    "vocab_size": 32768,
    "hidden_size": 2048,
    "intermediate_size": 4096,
    "num_hidden_layers": 6,
    "first_k_dense_replace": 1,
    "indexer_types": ["full", "full", "shared", "shared", "full", "shared"],
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 1024,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
    "n_routed_experts": 32,
    "moe_intermediate_size": 512,
    "num_experts_per_tok": 4,
    "n_shared_experts": 1,
}
_TINY = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2}
_TINY_GLM = {"indexer_types": ["full", "shared"], "index_topk": 8, "n_routed_experts": 4}
_TINY_GLM |= dict.fromkeys(("q_lora_rank", "kv_lora_rank", "moe_intermediate_size"), 16)

LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class Job:
    """A step takes `rows` of `length` tokens, and draws `samples` of `new_tokens` from each."""

    config: dict[str, Any]
    rows: int
    length: int
    samples: int = 1
    new_tokens: int = 0
    micro_batch_tokens: int = 8192
    lora_rank: int = 0

    def ids(self) -> list[list[int]]:
        vocabulary = range(self.config["vocab_size"])
        return [random.Random(row).choices(vocabulary, k=self.length) for row in range(self.rows)]

    @property
    def tokens(self) -> int:
        """Those that a step draws, or else those that it trains on."""
        return self.rows * (self.samples * self.new_tokens or self.length)

    def training_flops(self) -> float:
        """Of a dense model's products and causal attention, forward and backward, each once."""
        c = self.config
        queries, keys = (c[f"num_{k}_heads"] * c["head_dim"] for k in ("attention", "key_value"))
        layer = c["hidden_size"] * (2 * queries + 2 * keys + 3 * c["intermediate_size"])
        layer += queries * self.length
        head = c["hidden_size"] * c["vocab_size"]
        return 6 * self.tokens * (c["num_hidden_layers"] * layer + head)


FULL = {
    "sft": Job(DENSE, rows=32, length=2048),
    "lora": Job(DENSE, rows=32, length=2048, lora_rank=16),
    "decode": Job(DENSE, rows=64, length=128, new_tokens=128),
    "grpo": Job(DENSE, rows=8, length=128, samples=8, new_tokens=256),
    "glm": Job(GLM, rows=1, length=8192),
}
TINY = {
    "sft": Job(DENSE | _TINY, rows=4, length=16, micro_batch_tokens=32),
    "lora": Job(DENSE | _TINY, rows=4, length=16, micro_batch_tokens=32, lora_rank=2),
    "decode": Job(DENSE | _TINY, rows=2, length=8, new_tokens=3),
    "grpo": Job(DENSE | _TINY, 2, 8, samples=2, new_tokens=3, micro_batch_tokens=32),
    "glm": Job(GLM | _TINY | _TINY_GLM, rows=1, length=24),
}


def reward(ids: list[int]) -> float:
    return sum(ids) % 1009 / 1009
