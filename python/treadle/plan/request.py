"""A recipe as the planner takes it."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from treadle.base.errors import naming
from treadle.base.files import parse_object
from treadle.model.adapter import ADAPTER_CONFIG, find_adapter
from treadle.plan.hardware import Hardware
from treadle.recipe.roles import REFERENCE, ROLLOUT, role_specs
from treadle.recipe.schema import Recipe
from treadle.recipe.sections import SamplingSettings, TuningSettings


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
    total, train, sampler = sum(data.lengths), recipe.train, recipe.needs.sampler
    mean, trees = total / len(data.lengths), train.batch_size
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
            "completions": sampler.num_generations if sampler else 0,
            "completion_length": sampler.max_completion_length if sampler else 0,
            "micro_batch_tokens": train.micro_batch_tokens,
        },
        "recompute": train.recompute,
        "parallel": recipe.parallel.model_dump(),
        "grpo": _sampling(recipe, sampler, hardware) if sampler else None,
        "hardware": asdict(hardware),
    }


def _sampling(recipe: Recipe, sampler: SamplingSettings, hardware: Hardware) -> dict[str, Any]:
    needs, prompts, specs = recipe.needs, recipe.train.batch_size, role_specs(recipe)
    pieces, size = sampler.streamed_pieces, sampler.rollout_micro_batch

    def layout(role: str) -> dict[str, Any] | None:
        """A role's replicas are alike, and are priced as those of one mesh."""
        own = [spec.layout for spec in specs if spec.role == role]
        return own[0].model_dump() | {"dp": own[0].dp * len(own)} if own else None

    return {
        **needs.loss,
        "mini_batches": needs.mini_batches,
        "iterations": needs.passes,
        "cache_bytes": sampler.cache_bytes(
            hardware.memory_bytes if hardware.gpus_per_node else None
        ),
        "max_sequences": sampler.max_sequences(sampler.num_generations),
        "samples_ahead": sampler.max_staleness > 0,
        "least_waves": 1 if size else pieces,
        "streamed_parts": prompts // (size or math.ceil(prompts / pieces)),
        "rollout": layout(ROLLOUT),
        "reference": layout(REFERENCE),
    }
