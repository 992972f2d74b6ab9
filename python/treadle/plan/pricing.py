"""A recipe's plan, and the layouts that would beat it, as `treadle plan --json` prints them."""

import json
import math
from dataclasses import replace
from typing import Any

from treadle import _plan
from treadle.plan.hardware import Hardware
from treadle.plan.inputs import PlanInputs

Plan = dict[str, Any]
_LAYOUTS_SHOWN, _DIVISIONS_SHOWN = 5, 2


def price(inputs: PlanInputs, hardware: Hardware) -> Plan:
    request = inputs.request(hardware)
    plan = _plan.plan(request)
    before, after = _plan.rank_graph(request, 0)[1:]
    roles, tokens, flops = plan["roles"], plan["tokens"], plan["model_flops"]
    actor = roles.pop("actor")
    return {
        "model_type": inputs.source.described["model_type"],
        "parameters": inputs.source.described["parameters"],
        "trainable_parameters": plan["trainable_parameters"],
        "hardware": hardware.name,
        "data": inputs.basis,
        "world_size": plan["world_size"],
        "parallel": actor["parallel"],
        "micro_batches": actor["micro_batches"],
        "tokens_per_step": round(tokens),
        "flops_per_token": flops / tokens,
        **_speed(plan["step_time"], tokens, flops, plan["world_size"]),
        "train_time": actor["time"],
        "sync_time": plan["sync_time"],
        "peak_memory_bytes": plan["peak_memory_bytes"],
        "memory_bytes": int(hardware.memory_bytes),
        "fits": plan["fits"],
        "collectives": {"before": sum(before.values()), "after": sum(after.values())},
        "stages": actor["stages"],
        "roles": roles,
    }


def search(inputs: PlanInputs, hardware: Hardware, plan: Plan, ranks: int) -> list[Plan]:
    """`plan` is the recipe's own. Roles that share their ranks are also tried apart."""
    found, recipe = _search(inputs, hardware, plan, ranks), inputs.recipe
    if (sampler := recipe.needs.sampler) and not sampler.is_apart:
        apart = replace(inputs, recipe=recipe.model_copy(deep=True))
        apart.recipe.sampling.placement = "rollout_apart"
        divided = _search(apart, hardware, plan, ranks)[:_DIVISIONS_SHOWN]
        for layout in divided:
            layout["overrides"].insert(0, f"{sampler.section}.placement=rollout_apart")
        found = found[: _LAYOUTS_SHOWN - len(divided)] + divided
    return sorted(found, key=lambda layout: layout["step_time"])


def _search(inputs: PlanInputs, hardware: Hardware, plan: Plan, ranks: int) -> list[Plan]:
    request, tokens = inputs.request(hardware), plan["tokens_per_step"]
    apart = [role for role in plan["roles"] if request["sampling"][role]]
    return [
        {
            "overrides": _overrides(inputs, found, apart),
            "ranks": {role: found["roles"][role]["ranks"] for role in ("actor", *apart)},
            **_speed(found["step_time"], tokens, plan["flops_per_token"] * tokens, ranks),
            "peak_memory_bytes": found["peak_memory_bytes"],
        }
        for found in _plan.search(request, ranks, _LAYOUTS_SHOWN)
    ]


def _speed(seconds: float, tokens: float, flops: float, ranks: int) -> dict[str, float]:
    return {
        "step_time": seconds,
        "tokens_per_second": tokens / seconds,
        "tflops_per_gpu": flops / seconds / ranks / 1e12,
    }


def _overrides(inputs: PlanInputs, found: Plan, apart: list[str]) -> list[str]:
    """Those that turn the recipe into the layout that was found."""
    layout = found["roles"]["actor"]["parallel"]
    values = {f"parallel.{key}": value for key, value in layout.items()}
    if layout["pp"] == 1:
        values["parallel.layout"] = None
    for role in apart:
        mesh = found["roles"][role]["parallel"]
        values |= {f"{role}.{axis}": mesh[axis] for axis in ("dp", "tp", "pp", "cp", "ep")}
        if role == "rollout":  # Replicas that share no expert need not wait for each other.
            shared = math.lcm(mesh["ep"], mesh["cp"]) // mesh["cp"]
            values |= {"rollout.dp": shared, "rollout.replicas": mesh["dp"] // shared}
    values |= {"train.recompute": found["recompute"], "parallel.fsdp": found["fsdp"]}
    own = inputs.recipe.model_dump()
    return [
        f"{key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in values.items()
        if value != own[key.split(".")[0]][key.split(".")[1]]
    ]
