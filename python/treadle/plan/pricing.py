"""A recipe's plan, and the layouts that would beat it, as `treadle plan --json` prints them."""

import math
from dataclasses import replace
from typing import Any

from treadle import _plan
from treadle.plan.hardware import Hardware
from treadle.plan.subject import Subject

Plan = dict[str, Any]
_LAYOUTS_SHOWN, _DIVISIONS_SHOWN = 5, 2


def price(subject: Subject, hardware: Hardware) -> Plan:
    request = subject.request(hardware)
    plan = _plan.plan(request)
    before, after = _plan.rank_graph(request, 0)[1:]
    roles, tokens, flops = plan["roles"], plan["tokens"], plan["model_flops"]
    actor = roles.pop("actor")
    return {
        "model_type": subject.source.described["model_type"],
        "parameters": subject.source.described["parameters"],
        "trainable_parameters": plan["trainable_parameters"],
        "hardware": hardware.name,
        "data": subject.basis,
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


def search(subject: Subject, hardware: Hardware, plan: Plan, ranks: int) -> list[Plan]:
    """`plan` is the recipe's own. Roles that share their ranks are also tried apart."""
    found, recipe = _search(subject, hardware, plan, ranks), subject.recipe
    if recipe.task == "grpo" and recipe.grpo.placement == "colocated":
        grpo = recipe.grpo.model_copy(update={"placement": "rollout_apart"})
        apart = replace(subject, recipe=recipe.model_copy(update={"grpo": grpo}))
        divided = _search(apart, hardware, plan, ranks)[:_DIVISIONS_SHOWN]
        for layout in divided:
            layout["overrides"].insert(0, f"grpo.placement={grpo.placement}")
        found = found[: _LAYOUTS_SHOWN - len(divided)] + divided
    return sorted(found, key=lambda layout: layout["step_time"])


def _search(subject: Subject, hardware: Hardware, plan: Plan, ranks: int) -> list[Plan]:
    request, tokens = subject.request(hardware), plan["tokens_per_step"]
    apart = [role for role in plan["roles"] if request["grpo"][role]]
    return [
        {
            "overrides": _overrides(subject, found, apart),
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


def _overrides(subject: Subject, found: Plan, apart: list[str]) -> list[str]:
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
    values["train.recompute"] = found["recompute"]
    own = subject.recipe.model_dump()
    return [
        f"{key}={'null' if value is None else value}"
        for key, value in values.items()
        if value != own[key.split(".")[0]][key.split(".")[1]]
    ]
