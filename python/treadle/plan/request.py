"""A recipe as the planner takes it."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from treadle.errors import naming
from treadle.files import parse_object
from treadle.model.adapter import ADAPTER_CONFIG, find_adapter
from treadle.plan.hardware import Hardware
from treadle.recipe import Recipe, TuningSettings
from treadle.roles.parts import SEQUENCES_AT_ONCE, STREAMED_PIECES, parts_of
from treadle.run.timeline import REFERENCE, ROLLOUT


@dataclass(frozen=True)
class Lengths:
    """Of some rows or prompts that stand for the data."""

    lengths: Sequence[int]
    target_share: float = 1.0


def model_request(
    tuning: TuningSettings, config: Mapping[str, Any], dtype: str, activation_dtype: str
) -> dict[str, Any]:
    model = tuning.model_dump() | {"config": json.dumps(config)}
    model |= {"dtype": dtype, "activation_dtype": activation_dtype}
    if tuning.adapter:
        with naming("model.adapter"):
            file = find_adapter(tuning.adapter, {}, weights=False) / ADAPTER_CONFIG
            peft = parse_object(file.read_bytes(), file)
        # Where peft gives a pattern, every linear layer is priced.
        lists = [peft.get(key) for key in ("target_modules", "target_parameters")]
        targets = [str(name) for names in lists if isinstance(names, list) for name in names]
        rank = peft.get("r")
        model["lora"] = {"rank": rank if type(rank) is int else None, "targets": targets}
    return model


def make_request(
    recipe: Recipe,
    config: Mapping[str, Any],
    data: Lengths,
    hardware: Hardware,
    tuning: TuningSettings | None = None,
) -> dict[str, Any]:
    """`tuning` is that of the model's source, which may have brought an adapter."""
    total, train, grpo = sum(data.lengths), recipe.train, recipe.grpo
    mean, trees, is_grpo = total / len(data.lengths), train.batch_size, recipe.task == "grpo"
    if pack := recipe.data.pack_length:
        are_equal = mean == max(data.lengths)
        trees = round(trees * max(1, pack // mean if are_equal else pack / mean))
    return {
        "model": model_request(
            tuning or recipe.model, config, hardware.dtype, hardware.activation_dtype
        ),
        "workload": {
            "trees": trees,
            "mean_length": mean,
            "weighted_length": sum(length * length for length in data.lengths) / total,
            "longest": max(data.lengths),
            "target_share": data.target_share,
            "completions": grpo.num_generations if is_grpo else 0,
            "completion_length": grpo.max_completion_length if is_grpo else 0,
            "micro_batch_tokens": train.micro_batch_tokens,
        },
        "recompute": train.recompute,
        "parallel": recipe.parallel.model_dump(),
        "grpo": _grpo(recipe, hardware) if is_grpo else None,
        "hardware": asdict(hardware),
    }


def world_size(recipe: Recipe) -> int:
    return parts_of(recipe)[-1].ranks.stop


def _grpo(recipe: Recipe, hardware: Hardware) -> dict[str, Any]:
    grpo, prompts = recipe.grpo, recipe.train.batch_size
    n, parts = grpo.num_generations, parts_of(recipe)
    pieces = 1 if grpo.placement == "colocated" or grpo.max_staleness else STREAMED_PIECES

    def layout(role: str) -> dict[str, Any] | None:
        """A role's teams are alike, and are priced as the replicas of one."""
        own = [part.layout for part in parts if part.role == role]
        return own[0].model_dump() | {"dp": own[0].dp * len(own)} if own else None

    return {
        "beta": grpo.beta,
        "sequence_ratios": grpo.importance_sampling_level == "sequence",
        "mini_batches": prompts // (grpo.mini_batch_size or prompts),
        "iterations": grpo.num_iterations,
        "cache_bytes": grpo.cache_bytes(hardware.memory_bytes if hardware.gpus_per_node else None),
        "max_sequences": n * (grpo.rollout_micro_batch or 0) or max(n, SEQUENCES_AT_ONCE),
        "samples_ahead": grpo.max_staleness > 0,
        "least_waves": 1 if grpo.rollout_micro_batch else pieces,
        "streamed_parts": prompts // (grpo.rollout_micro_batch or math.ceil(prompts / pieces)),
        "rollout": layout(ROLLOUT),
        "reference": layout(REFERENCE),
    }
