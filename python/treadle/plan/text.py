"""Plans as people read them."""

import itertools
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.plan.fit import advice, size_text
from treadle.plan.hardware import GIB
from treadle.plan.inputs import PlanInputs
from treadle.plan.pricing import Plan
from treadle.recipe.roles import role_specs


def plan_text(plan: Plan, inputs: PlanInputs) -> str:
    batches = f"{plan['micro_batches']:,} micro-batch{'es' * (plan['micro_batches'] > 1)}"
    layout = _layout(plan["parallel"]) + " with FSDP" * inputs.recipe.parallel.fsdp
    apart = {spec.role for spec in role_specs(inputs.recipe)[1:]}
    if apart:
        layout += " for the actor"
    lines = [
        f"model     {plan['model_type']}: {plan['parameters']:,} parameters, "
        f"{plan['flops_per_token'] / 1e9:,.4g} GFLOP a token",
        f"ranks     {plan['world_size']:,} on {plan['hardware']}: {layout}",
        f"data      {plan['tokens_per_step']:,} tokens a step, {batches} an update",
        f"          {inputs.basis}",
        *_tables(plan["stages"]),
    ]
    stages = list(plan["stages"])
    for name, role in plan["roles"].items():
        if name in apart:
            lines += ["", f"{name}: {_layout(role['parallel'])}", *_tables(role["stages"])]
            stages += role["stages"]
    lines += ["", f"step      {_speed(plan)}"]
    if plan["roles"]:
        times = {name: role["time"] for name, role in plan["roles"].items()}
        times |= {"training": plan["train_time"], "weight sync": plan["sync_time"]}
        lines.append(f"work      {', '.join(f'{k} {_time(v)}' for k, v in times.items() if v)}")
    verdict = "it fits"
    if not plan["fits"]:
        verdict = f"it does not fit. {advice(inputs.recipe, stages, max(inputs.data.lengths))}"
    peak, limit = size_text(plan["peak_memory_bytes"]), size_text(plan["memory_bytes"])
    return "\n".join([*lines, f"memory    {peak} of {limit}: {verdict}"])


def search_text(plan: Plan, found: Sequence[Plan], ranks: int) -> str:
    own = f"{_speed(plan)}, {size_text(plan['peak_memory_bytes'])}"
    lines = [f"as written, on {plan['world_size']:,} ranks: {own}"]
    lines[0] += "" if plan["fits"] else ", which does not fit"
    if not found:
        lines += ["", f"no layout of {ranks:,} ranks was found to fit; try more with --gpus"]
    for number, layout in enumerate(found, 1):
        lines += ["", f"{number}. {_speed(layout)}, {size_text(layout['peak_memory_bytes'])}"]
        if len(layout["ranks"]) > 1:
            lines[-1] += f"; {', '.join(f'{role} {n:,}' for role, n in layout['ranks'].items())}"
        lines.append(f"   {shlex.join(layout['overrides']) or '(as written)'}")
    return "\n".join(lines)


def graph_text(graph: str, before: Mapping[str, int], after: Mapping[str, int]) -> str:
    rows = [[name, before.get(name, 0), after.get(name, 0)] for name in sorted({*before, *after})]
    rows.append(["all", sum(before.values()), sum(after.values())])
    table = _table(["collectives", "before simplification", "after"], rows)
    return "\n".join([graph, *(f"// {line}" for line in table)])


def _layout(parallel: Mapping[str, Any]) -> str:
    keys = [key for key in ("dp", "tp", "pp", "vpp", "cp", "ep") if parallel[key] > 1]
    keys += ["schedule", "layout"] if parallel["pp"] > 1 else []
    return " ".join(f"{key}={parallel[key]}" for key in keys) or "one process"


def _time(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 100 else f"{seconds:.3g} s"


def _speed(plan: Plan) -> str:
    return (
        f"{_time(plan['step_time'])}, {plan['tokens_per_second']:,.0f} tokens/s, "
        f"{plan['tflops_per_gpu']:.4g} model TFLOP/s a device"
    )


def _runs(numbers: Sequence[int]) -> str:
    runs = [
        [number for _, number in run]
        for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ]
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs) or "none"


def _tables(stages: Sequence[Mapping[str, Any]]) -> list[str]:
    is_large = max(stage["peak_memory_bytes"] for stage in stages) >= 4 * GIB
    unit, name = (GIB, "GiB") if is_large else (2**20, "MiB")
    kinds = [kind for kind in stages[0]["memory"] if any(s["memory"][kind] for s in stages)]
    axes = sorted({a for s in stages for a, own in s["traffic"].items() if own["bytes"]})
    memory, time = [], []
    for number, stage in enumerate(stages):
        sizes = [*(stage["memory"][kind] for kind in kinds), stage["peak_memory_bytes"]]
        memory.append([number, _runs(stage["layers"]), f"{stage['parameters']:,}"])
        memory[-1] += [f"{size / unit:,.1f}" for size in sizes]
        traffic = [stage["traffic"].get(axis, {"bytes": 0, "time": 0}) for axis in axes]
        time.append([number, _time(stage["compute_time"])])
        time[-1] += [
            f"{own['bytes'] / unit:,.1f} {name}"
            + (f", {_time(own['time'])}" if own["time"] else "")
            for own in traffic
        ]
        time[-1].append(_time(stage["idle_time"]))
    return [
        "",
        *_table(["stage", "layers", "parameters", *kinds, f"peak, {name}"], memory),
        "",
        *_table(["stage", "compute", *(f"{axis} traffic" for axis in axes), "idle"], time),
    ]


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in cells]
