"""Sampling as the settings describe it, for GRPO and for `treadle generate`."""

from collections.abc import Sequence
from typing import Any

from treadle.data.sets import Prompt
from treadle.engine import Group
from treadle.model.source import Source
from treadle.parallel.gpus import describe_gpu
from treadle.parallel.models import Model
from treadle.recipe import Settings
from treadle.roles.parts import SEQUENCES_AT_ONCE


def sampling_options(
    source: Source, settings: Settings, n: int, step: int, first_index: int
) -> dict[str, Any]:
    """The keywords of `Model.sample`."""
    grpo = settings.grpo
    return {
        "n": n,
        "max_tokens": grpo.max_completion_length,
        "temperature": grpo.temperature,
        "top_k": grpo.top_k,
        "top_p": grpo.top_p,
        "stop_tokens": source.stop_tokens,
        "seed": settings.train.seed,
        "step": step,
        "first_index": first_index,
        "micro_batch_tokens": settings.train.micro_batch_tokens,
        "max_sequences": n * (grpo.rollout_micro_batch or 0) or max(n, SEQUENCES_AT_ONCE),
        "cache_bytes": grpo.cache_bytes(
            describe_gpu()[1] if source.device.startswith("cuda") else None
        ),
    }


def sample_in_order(
    model: Model,
    source: Source,
    settings: Settings,
    prompts: Sequence[Prompt],
    n: int,
    step: int,
    first_index: int,
) -> list[Group]:
    options = sampling_options(source, settings, n, step, first_index)
    rollout = model.sample([prompt.ids for prompt in prompts], **options)
    return sorted(rollout, key=lambda group: group.index)
