"""Sampling as the settings describe it, for a task and for `treadle generate`."""

from typing import Any

from treadle.distributed.gpus import describe_gpu
from treadle.model.source import Source
from treadle.recipe.sections import Settings


def sampling_options(
    source: Source, settings: Settings, n: int, step: int, first_index: int
) -> dict[str, Any]:
    """The keywords of `Model.sample`."""
    sampler = settings.sampling
    return {
        "n": n,
        "max_tokens": sampler.max_completion_length,
        "temperature": sampler.temperature,
        "top_k": sampler.top_k,
        "top_p": sampler.top_p,
        "min_p": sampler.min_p,
        "stop_tokens": source.stop_tokens,
        "seed": settings.train.seed,
        "step": step,
        "first_index": first_index,
    } | sampler_options(source, settings, n)


def sampler_options(source: Source, settings: Settings, n: int) -> dict[str, Any]:
    """The keywords of `Model.sampler`."""
    sampler = settings.sampling
    return {
        "micro_batch_tokens": settings.train.micro_batch_tokens,
        "max_sequences": sampler.max_sequences(n),
        "cache_bytes": sampler.cache_bytes(
            describe_gpu()[1] if source.device.startswith("cuda") else None
        ),
    }
