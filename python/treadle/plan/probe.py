"""Measures this machine with the engine itself, as a process of its own, and prints the rates.

It trains a few small models, each of which stresses one rate, and finds the rates under which the
planner predicts their steps.
"""

import importlib
import json
import math
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from treadle import _plan, engine
from treadle.distributed.context import drop_group, make_group
from treadle.distributed.launcher import distributed
from treadle.plan import local
from treadle.plan.request import Lengths, make_request
from treadle.recipe.schema import Recipe

_RATES = ("matrix_rate", "attention_rate", "sparse_rate", "memory_rate")
_ROUNDS = 15


def _llama(width: int, inner: int, layers: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return {"model_type": "llama", "num_attention_heads": max(1, width // 64), **sizes}


_SPARSE = {
    **_llama(64, 64, 1),
    **{"model_type": "glm_moe_dsa", "num_attention_heads": 8, "q_lora_rank": 32},
    **{"kv_lora_rank": 128, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16},
    **{"index_n_heads": 2, "index_head_dim": 16, "index_topk": 192},
}
# A config, and its rows and their length.
_PROBES = [
    (_llama(16, 16, 8), 1, 4),
    (_llama(512, 1536, 1), 8, 64),
    (_llama(128, 64, 1), 1, 2048),
    (_SPARSE, 1, 512),
    (_llama(512, 2048, 2), 1, 4),
    (_llama(64, 256, 2), 64, 32),
]


def _typical(action: Callable[[], object], times: int) -> float:
    seconds = []
    for _ in range(times):
        began = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def _warm_step(config: dict[str, Any], rows: int, length: int) -> Callable[[], None]:
    trainer = engine.Trainer(engine.Model.random(json.dumps(config)))
    examples = [engine.Example([i % 64 for i in range(length)])] * rows

    def step() -> None:
        trainer.forward_backward(examples)
        trainer.optim_step(1e-5)

    step()
    return step


def _amounts(config: dict[str, Any], rows: int, length: int) -> list[float]:
    """What a step needs of each rate, and then its ops."""
    recipe = Recipe.model_validate(
        {"task": "sft", "output": "-", "model": {"config": config}, "data": {"path": "-"}}
        | {"train": {"batch_size": rows}}
    )
    endless: dict[str, Any] = dict.fromkeys(_RATES, math.inf)
    free = replace(local.unmeasured(1, "auto"), near_rate=math.inf, **endless)
    units: list[dict[str, Any]] = [{name: 1} for name in (*_RATES, "op_seconds")]
    requests = (make_request(recipe, config, Lengths([length]), replace(free, **u)) for u in units)
    return [_plan.plan(request)["step_time"] for request in requests]


def _solve(amounts: list[list[float]], seconds: list[float]) -> list[float]:
    """The positive prices of the amounts that best explain the seconds, relative to each."""
    rows = [[amount / total for amount in row] for row, total in zip(amounts, seconds, strict=True)]
    columns = list(zip(*rows, strict=True))
    ceilings = [1 / max(column) for column in columns]
    prices = ceilings
    for _ in range(2000):
        fitted = [sum(a * p for a, p in zip(row, prices, strict=True)) for row in rows]
        prices = [
            max(
                price * sum(a / f for a, f in zip(column, fitted, strict=True)) / sum(column),
                0.05 * top,
            )
            for price, column, top in zip(prices, columns, ceilings, strict=True)
        ]
    return prices


def _link() -> dict[str, float]:
    """Between two ranks on loopback. An all-reduce takes two trips, with half its bytes each."""
    import torch

    store, size = distributed().HashStore(), 8 << 20

    def rank(index: int) -> tuple[float, float]:
        group = make_group(store, index, 2, None, 60)
        small, large = torch.zeros(2), torch.zeros(size // 4)
        many = _typical(lambda: [group.allreduce([small]).wait() for _ in range(20)], 5)
        whole = _typical(lambda: group.allreduce([large]).wait(), 8)
        group.barrier().wait()
        drop_group(group)
        return many / 20, whole

    with ThreadPoolExecutor(2) as pool:
        small, large = max(pool.map(rank, range(2)))
    return {"near_latency": small / 2, "near_rate": size / large}


def measure() -> dict[str, float]:
    importlib.import_module("treadle.training.run")  # Only to weigh what a run has in memory.
    probes = [(config | {"vocab_size": 64}, rows, length) for config, rows, length in _PROBES]
    steps = [_warm_step(*probes[0])]
    reserved = local.resident_bytes()
    steps += [_warm_step(*probe) for probe in probes[1:]]
    # In turns, so that a burst of other work slows all of them alike, and few rounds of each.
    rounds = [[_typical(step, 1) for step in steps] for _ in range(_ROUNDS)]
    # A real step is long enough to meet its share of those bursts, which a median would hide.
    seconds = [statistics.fmean(sorted(times)[:-1]) for times in zip(*rounds, strict=True)]
    *prices, op_seconds = _solve([_amounts(*probe) for probe in probes], seconds)
    rates = {name: 1 / price for name, price in zip(_RATES, prices, strict=True)}
    return rates | {"op_seconds": op_seconds, "reserved_bytes": reserved} | _link()


if __name__ == "__main__":
    print(json.dumps(measure()))
