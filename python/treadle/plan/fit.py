"""A run's memory: the warning when it does not fit, what to change, and the use of any spare."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from treadle import _plan
from treadle.base.errors import InputError
from treadle.base.progress import note
from treadle.distributed.gpus import describe_gpu
from treadle.distributed.launcher import find_launch
from treadle.model.source import Source
from treadle.plan import local
from treadle.plan.hardware import GIB, Hardware, read_gpu
from treadle.plan.request import Lengths, make_request
from treadle.recipe.roles import world_size
from treadle.recipe.schema import Recipe
from treadle.recipe.sections import built_in_gpus


def size_text(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.0f} MiB"


def advice(recipe: Recipe, stages: Sequence[Mapping[str, Any]], longest: int) -> str:
    """For the kind of memory that the fullest of the `stages` has most of."""
    memory = max(stages, key=lambda stage: stage["peak_memory_bytes"])["memory"]
    state = memory["weights"] + memory["gradients"] + memory["optimizer"]
    if state >= max(memory["activations"], memory["kv_cache"]):
        what, size = "weights and their optimizer state", state
        changes = [] if recipe.model.lora or recipe.model.adapter else ["set model.lora"]
        changes += ["spread them over more devices with parallel.pp, parallel.tp or parallel.ep"]
    elif memory["kv_cache"] > memory["activations"]:
        what, size = "the KV cache", memory["kv_cache"]
        changes = [
            f"lower {recipe.sampling.section}.{key}"
            for key in ("rollout_micro_batch", "max_completion_length")
        ]
    else:
        what, size = "activations", memory["activations"]
        changes = ["set train.recompute=full"] if recipe.train.recompute == "none" else []
        if recipe.train.micro_batch_tokens > longest:
            changes += ["lower train.micro_batch_tokens"]
        changes += ["cut rows with data.max_length", "raise parallel.cp"]
    return f"{size_text(size)} go to {what}: {', or '.join(changes)}"


def check_memory(recipe: Recipe, source: Source, data: Lengths, teacher: Source | None) -> int:
    """Warns unless the run fits this machine, and the GPUs that the recipe is meant for.

    Returns the bytes that are left free here.
    """
    check = partial(_warn_unless_it_fits, recipe, source, data, teacher)
    free = check(_this_machine(recipe, source))
    if recipe.cluster.gpu:
        try:
            gpu = read_gpu(recipe.cluster.gpu, recipe.model.dtype)
        except InputError as error:  # The run itself does not depend on that file.
            note(f"warning: memory is planned for this machine alone: {error}")
        else:
            check(gpu)
    return free


def keep_bytes(recipe: Recipe, source: Source, free: int) -> int:
    """For the sampler's activations: by default a quarter of the `free` memory."""
    if not (sampler := recipe.needs.sampler):
        return 0
    asked, key = sampler.keep_gib, f"{sampler.section}.keep_gib"
    if asked and source.device != "cpu":
        raise InputError(f"{key} is for the CPU; remove it, or set train.device=cpu")
    if asked and os.environ.get("TREADLE_KERNELS") == "reference":
        raise InputError(f"{key} needs the tuned kernels; remove it, or TREADLE_KERNELS")
    if asked is not None:
        return int(asked * GIB)
    return free // 4 if source.device == "cpu" else 0


def _warn_unless_it_fits(
    recipe: Recipe, source: Source, data: Lengths, teacher: Source | None, hardware: Hardware
) -> int:
    try:
        other = teacher.config if teacher else None
        plan = _plan.plan(make_request(recipe, source.config, data, hardware, source.tuning, other))
    except InputError:  # What cannot be planned may still run, or is refused there.
        return 0
    if not plan["fits"]:
        stages = [stage for role in plan["roles"].values() for stage in role["stages"]]
        note(
            f"warning: a rank is predicted to need {size_text(plan['peak_memory_bytes'])}, and "
            f"{hardware.name} has {size_text(hardware.memory_bytes)} for each. "
            f"{advice(recipe, stages, max(data.lengths))}. `treadle plan --search` tries layouts"
        )
    return max(0, int(hardware.memory_bytes - plan["peak_memory_bytes"]))


def _this_machine(recipe: Recipe, source: Source) -> Hardware:
    if not source.device.startswith("cuda"):
        here = local.unmeasured(_ranks_here(recipe), recipe.model.dtype)
        return replace(here, reserved_bytes=local.resident_bytes())
    name, memory = describe_gpu()
    known = (read_gpu(gpu, "bfloat16") for gpu in built_in_gpus())
    like = min(known, key=lambda gpu: abs(gpu.memory_bytes - memory))
    if recipe.model.dtype == "float32":
        like = replace(like, dtype="float32", activation_dtype="float32")
    return replace(like, name=name, memory_bytes=memory)


def _ranks_here(recipe: Recipe) -> int:
    if not find_launch():
        return world_size(recipe)
    ranks, nodes = os.environ.get("LOCAL_WORLD_SIZE", ""), os.environ.get("SLURM_NNODES", "")
    if ranks.isdecimal():
        return max(1, int(ranks))
    return -(-world_size(recipe) // max(1, int(nodes))) if nodes.isdecimal() else 1
