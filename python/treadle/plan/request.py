"""A recipe as the planner takes it."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from treadle.base.errors import naming
from treadle.base.files import parse_object
from treadle.model.adapter import ADAPTER_CONFIG, find_adapter, read_base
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
    tuning: TuningSettings, config: Mapping[str, Any], hardware: Hardware, *, frozen: bool = False
) -> dict[str, Any]:
    model = tuning.model_dump() | {"config": json.dumps(config)}
    model |= {"dtype": hardware.dtype, "activation_dtype": hardware.activation_dtype}
    model["products_read_packed"] = not hardware.gpus_per_node
    model["trained_tokens"] = list(range(len(tuning.new_tokens)))  # Only their number counts.
    trained_on = None
    if tuning.adapter:
        with naming("model.adapter"):
            file = find_adapter(tuning.adapter, {}, weights=False) / ADAPTER_CONFIG
            peft, trained_on = (
                parse_object(file.read_bytes(), file),
                read_base(file.parent).quantize,
            )
        # Where peft gives a pattern, every linear layer is priced.
        lists = [peft.get(key) for key in ("target_modules", "target_parameters")]
        targets = [str(name) for names in lists if isinstance(names, list) for name in names]
        rank = peft.get("r")
        saved = peft.get("modules_to_save")
        model["lora"] = {
            "rank": rank if type(rank) is int else None,
            "targets": targets,
            "modules_to_save": list(map(str, saved)) if isinstance(saved, list) else [],
        }
    as_stored = "as_stored" if frozen or model["lora"] else None
    model["quantize"] = (
        None if tuning.quantize is False else tuning.quantize or trained_on or as_stored
    )
    return model


def make_request(
    recipe: Recipe,
    config: Mapping[str, Any],
    data: Lengths,
    hardware: Hardware,
    tuning: TuningSettings | None = None,
    teacher: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """`tuning` is that of the model's source, which may have brought an adapter.

    `teacher` is the config of any teacher.
    """
    sampler = recipe.needs.sampler
    taught = {
        "teacher": teacher and model_request(TuningSettings(), teacher, hardware, frozen=True)
    }
    return {
        "model": model_request(tuning or recipe.model, config, hardware),
        "workload": _workload(recipe, data),
        "recompute": recipe.train.recompute,
        "parallel": recipe.parallel.model_dump(),
        "loss": recipe.needs.loss,
        "sampling": _sampling(recipe, sampler, hardware) | taught if sampler else None,
        "hardware": asdict(hardware),
    }


def _workload(recipe: Recipe, data: Lengths) -> dict[str, Any]:
    needs, trees = recipe.needs, recipe.train.batch_size
    lengths: Sequence[float] = data.lengths
    completions = completion_length = 0
    if sampler := needs.sampler:
        completions, completion_length = sampler.num_generations, sampler.max_completion_length
    elif needs.rows == "pairs":  # A prompt with two completions.
        completions, completion_length = 2, math.ceil(fmean(lengths) * data.target_share / 2)
        lengths = [max(1, length * (1 - data.target_share) / 2) for length in lengths]
    mean = fmean(lengths)
    if pack := recipe.data.pack_length:
        trees = round(trees * max(1, pack // mean if mean == max(lengths) else pack / mean))
    return {
        "trees": trees,
        "mean_length": mean,
        "weighted_length": sum(length * length for length in lengths) / sum(lengths),
        "longest": math.ceil(max(lengths)),
        "target_share": data.target_share,
        "completions": completions,
        "completion_length": completion_length,
        "micro_batch_tokens": recipe.train.micro_batch_tokens,
        "stays_together": needs.rows == "pairs",
    }


def _sampling(recipe: Recipe, sampler: SamplingSettings, hardware: Hardware) -> dict[str, Any]:
    needs, prompts, specs = recipe.needs, recipe.train.batch_size, role_specs(recipe)
    pieces, size = sampler.streamed_pieces, sampler.rollout_micro_batch

    def layout(role: str) -> dict[str, Any] | None:
        """A role's replicas are alike, and are priced as those of one mesh."""
        own = [spec.layout for spec in specs if spec.role == role]
        return own[0].model_dump() | {"dp": own[0].dp * len(own)} if own else None

    return {
        "has_reference": needs.reference,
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
