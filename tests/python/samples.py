"""Tiny models, tokenizers, data files and recipes for the tests of the Python front."""

import json
import random
from pathlib import Path

import pytest
import yaml
from treadle.base import hub
from treadle.base.errors import InputError

ROOT = Path(__file__).parents[2]
SMOLLM2, DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
LLAMA = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
# Sixteen index heads, so that no scores tie at zero: transformers breaks ties its own way.
GLM = LLAMA | {
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "q_lora_rank": 16,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 8,
    "indexer_types": ["full", "shared"],
    "index_topk": 4,
    "index_n_heads": 16,
    "index_head_dim": 8,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 12,
}
GPT2 = {"model_type": "gpt2", "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 16}
REWARDS = """
def evens(completion_ids, **kwargs):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
"""


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


def read_jsonl(path):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in Path(path).read_text().splitlines()]


def chat(*contents):
    """Alternating user and assistant messages."""
    return [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]


def token_rows(count=10, vocab=40):
    rng = random.Random(0)
    return [{"input_ids": rng.choices(range(3, vocab), k=rng.randint(3, 9))} for _ in range(count)]


def sft_recipe(rows=None, **sections):
    """Writes recipe.yaml and train.jsonl in the working folder."""
    write_jsonl("train.jsonl", token_rows() if rows is None else rows)
    recipe = {
        "task": "sft",
        "output": "run",
        "model": {"config": LLAMA},
        "data": {"path": "train.jsonl"},
        "train": {"steps": 2, "batch_size": 4},
        "optimizer": {"lr": 1e-2},
    }
    for name, value in sections.items():
        merge = isinstance(value, dict) and name != "model"
        recipe[name] = recipe.get(name, {}) | value if merge else value
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe))
    return "recipe.yaml"


def grpo_recipe(rows=None, rewards=REWARDS, grpo=None, **sections):
    Path("rewards.py").write_text(rewards)
    settings = {"reward": ["rewards.py:evens"], "num_generations": 4, "max_completion_length": 6}
    return sft_recipe(rows, task="grpo", grpo=settings | (grpo or {}), **sections)


def model_folder(path, config=None, seed=0):
    """A model with random weights; it has no tokenizer if its vocabulary is under 261."""
    from treadle import Source

    source = Source(config=config or LLAMA | {"vocab_size": 40})
    source.export(source.load(seed=seed), path)
    return str(path)


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file()
    }


def outcome(run):
    metrics = [
        {key: value for key, value in line.items() if not key.startswith(("step_time", "perf/"))}
        for line in read_jsonl(f"{run}/metrics.jsonl")
    ]
    samples = Path(run, "samples.jsonl")
    return metrics, samples.exists() and samples.read_bytes(), contents(f"{run}/model")


def assert_scores_equal(peer, lines):
    """The lines of `treadle score` against a transformers or peft model."""
    import torch

    assert lines
    for line in lines:
        ids = torch.tensor(line["input_ids"])
        expected = peer(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        assert line["logprobs"] == pytest.approx(expected.flatten().tolist(), abs=1e-4)


def require_hub_model(name):
    try:
        hub.download_model(name, ["config.json"], {})
    except InputError as error:
        pytest.skip(str(error))
