"""A run's memory: settings under which it fits, what to change if none do, and any spare's use."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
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
from treadle.recipe.sections import LoraSettings, built_in_gpus

FITTED = (_TOKENS := "train.micro_batch_tokens", _RECOMPUTE := "train.recompute")
"""The settings that are chosen to fit, unless the user has set them."""
_EFFICIENT_TOKENS = 512  # Smaller micro-batches cost more time than recomputing does.
Changes = dict[str, Any]


def size_text(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.0f} MiB"


def advice(recipe: Recipe, stages: Sequence[Mapping[str, Any]], longest: int) -> str:
    """For the kind of memory that the fullest of the `stages` has most of."""
    memory = max(stages, key=lambda stage: stage["peak_memory_bytes"])["memory"]
    state = memory["weights"] + memory["gradients"] + memory["optimizer"]
    if state >= max(memory["activations"], memory["kv_cache"]):
        what, size = "weights and their optimizer state", state
        has_lora = recipe.model.lora or recipe.model.adapter
        changes = (
            []
            if recipe.model.quantize
            else ["set model.quantize" if has_lora else "set model.lora"]
        )
        changes += ["spread them over more devices with parallel.fsdp, pp, tp or ep"]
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


class _Planner:
    def __init__(
        self, recipe: Recipe, source: Source, data: Lengths, teacher: Source | None
    ) -> None:
        self._recipe, self._source, self._data = recipe, source, data
        self._teacher = teacher.config if teacher else None

    def plan(self, changes: Changes, hardware: Hardware | None = None) -> dict[str, Any] | None:
        """None if it cannot be planned. Such a run may still work, or is refused there."""
        recipe, tuning = self._recipe.model_copy(deep=True), self._source.tuning.model_copy()
        _apply(changes, recipe)
        tuning.lora, tuning.quantize = recipe.model.lora, recipe.model.quantize
        hardware = hardware or _this_machine(recipe, self._source)
        try:
            config = self._source.config
            plan = _plan.plan(
                make_request(recipe, config, self._data, hardware, tuning, self._teacher)
            )
        except InputError:
            return None
        return plan | {"hardware": hardware}

    def first_fit(self, tries: Iterator[Changes]) -> tuple[Changes, dict[str, Any]] | None:
        plans = ((changes, self.plan(changes)) for changes in tries)
        return next(((changes, plan) for changes, plan in plans if plan and plan["fits"]), None)

    def thriftier(self, keys: Sequence[str]) -> Iterator[Changes]:
        """Values of `keys` that take less memory and change no result, the fastest first."""
        train, sizes = self._recipe.train, [self._recipe.train.micro_batch_tokens]
        while _TOKENS in keys and sizes[-1] > max(self._data.lengths) and sizes[-1] > 64:
            sizes.append(sizes[-1] // 2)
        may_recompute = _RECOMPUTE in keys and not self._recipe.sampling.keep_gib
        if not may_recompute or train.recompute == "full":
            yield from ({_TOKENS: size} for size in sizes[1:])
            return
        yield from ({_TOKENS: size} for size in sizes[1:] if size >= _EFFICIENT_TOKENS)
        yield {_RECOMPUTE: "full"}
        yield from ({_RECOMPUTE: "full", _TOKENS: size} for size in sizes[1:])

    def nearest(self) -> Changes | None:
        """The mildest changes that would fit."""
        recipe, so_far = self._recipe, Changes()
        steps: list[Changes] = [{}]
        if recipe.parallel.dp * recipe.parallel.cp > 1 and not recipe.parallel.fsdp:
            steps.append({"parallel.fsdp": True})
        if not self._source.has_adapters:
            steps.append({"model.lora": LoraSettings(rank=16)})
        if _this_machine(recipe, self._source).dtype == "float32":
            steps.append({"model.dtype": "bfloat16"})
        if self._source.quantize != "nf4":
            steps.append({"model.quantize": "nf4"})
        others = [{}, *self.thriftier(FITTED)]
        for step in steps:
            so_far |= step
            if self.first_fit(iter([so_far | others[-1]])):
                return (self.first_fit(so_far | other for other in others) or (None,))[0]
        return None

    def shortfall(self, plan: dict[str, Any]) -> str:
        hardware = plan["hardware"]
        return (
            f"a rank is predicted to need {size_text(plan['peak_memory_bytes'])}, and "
            f"{hardware.name} has {size_text(hardware.memory_bytes)} for each"
        )

    def advice(self, plan: dict[str, Any]) -> str:
        stages = [stage for role in plan["roles"].values() for stage in role["stages"]]
        text = advice(self._recipe, stages, max(self._data.lengths))
        return f"{text}. `treadle plan --search` tries layouts"


def _apply(changes: Changes, recipe: Recipe) -> None:
    for key, value in changes.items():
        section, name = key.split(".")
        setattr(getattr(recipe, section), name, value)


def _spelt(changes: Changes) -> str:
    return " ".join(
        f"{key}.rank={value.rank}" if key == "model.lora" else f"{key}={str(value).lower()}"
        for key, value in changes.items()
    )


def fit_memory(
    recipe: Recipe, source: Source, data: Lengths, teacher: Source | None, open_keys: Sequence[str]
) -> int:
    """Changes the recipe's `open_keys` if the run then fits this machine, and else refuses it.

    Returns the bytes that are left free. It only warns of the GPUs that the recipe is meant for.
    """
    planner = _Planner(recipe, source, data, teacher)
    plan = planner.plan({})
    if plan and not plan["fits"] and recipe.train.check_memory:
        if not (found := planner.first_fit(planner.thriftier(open_keys))):
            nearest = planner.nearest()
            way_out = f"It would fit with {_spelt(nearest)}" if nearest else planner.advice(plan)
            raise InputError(
                f"{planner.shortfall(plan)}. {way_out}. train.check_memory=false starts it anyway"
            )
        changes, plan = found
        _apply(changes, recipe)
        note(f"taking {_spelt(changes)}, to fit in {size_text(plan['hardware'].memory_bytes)}")
    if recipe.cluster.gpu:
        try:
            there = planner.plan({}, read_gpu(recipe.cluster.gpu, recipe.model.dtype))
        except InputError as error:  # The run itself does not depend on that file.
            note(f"warning: memory is planned for this machine alone: {error}")
        else:
            if there and not there["fits"]:
                note(f"warning: {planner.shortfall(there)}. {planner.advice(there)}")
    return max(0, int(plan["hardware"].memory_bytes - plan["peak_memory_bytes"])) if plan else 0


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
