"""What packed and sharded weights save and cost. Run nothing else meanwhile."""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

GIB, TOKENS = 2**30, 512
TREADLE = [sys.executable, "-m", "treadle"]
LLAMA_1B = {
    **{"model_type": "llama", "vocab_size": 128256, "tie_word_embeddings": True},
    **{"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    **{"num_attention_heads": 32, "num_key_value_heads": 8},
}
# As many parameters, of which fewer lie in the embedding.
DEEP_1B = LLAMA_1B | {"vocab_size": 32000, "num_hidden_layers": 19}
QWEN3_8B = {
    **{"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 4096, "head_dim": 128},
    **{"intermediate_size": 12288, "num_hidden_layers": 36},
    **{"num_attention_heads": 32, "num_key_value_heads": 8},
}
SMALL = LLAMA_1B | {"vocab_size": 8192, "hidden_size": 1024, "intermediate_size": 2816}
SMALL |= {"num_hidden_layers": 8, "num_attention_heads": 16}
LORA = ["model.dtype=bfloat16", "model.lora.rank=16", "train.recompute=full"]


def write_model(config: dict[str, Any], folder: Path) -> None:
    """Random bf16 weights, a file for each tensor, so that the model is never held."""
    import torch
    import transformers
    from safetensors.torch import save_file

    settings = transformers.AutoConfig.for_model(**config, dtype="bfloat16")
    settings.save_pretrained(folder)
    with torch.device("meta"):
        shapes = dict(transformers.AutoModelForCausalLM.from_config(settings).named_parameters())
    pool, places = (0.02 * torch.randn(2**24 + 1)).bfloat16(), {}
    for name, meta in shapes.items():
        values = pool.repeat(meta.numel() // len(pool) + 1)[: meta.numel()].view(meta.shape)
        places[name] = f"{name}.safetensors"
        save_file({name: values if meta.dim() > 1 else values * 0 + 1}, folder / places[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def row(seed: int, config: dict[str, Any]) -> list[int]:
    return random.Random(seed).choices(range(config["vocab_size"]), k=TOKENS)


def apart(function: Callable[..., None], *arguments: object) -> float:
    """Calls it in a process of its own, and gives that one's peak in GiB."""
    code = f"from run import *; PosixPath = Path; {function.__name__}{arguments!r}"
    return peak_of([sys.executable, "-c", code])


def peak_of(command: list[str]) -> float:
    """The largest among the process and its ranks."""
    process = subprocess.Popen(command, cwd=Path(__file__).parent, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return usage.ru_maxrss / 2**20


def recipe_for(config: dict[str, Any], folder: Path, rows: int) -> str:
    apart(write_model, config, folder / "model")
    lines = (json.dumps({"input_ids": row(seed, config)}) + "\n" for seed in range(rows))
    (folder / "rows.jsonl").write_text("".join(lines))
    recipe = {"task": "sft", "output": "run", "model": {"path": "./model"}}
    recipe |= {"data": {"path": "rows.jsonl"}, "train": {"steps": 1, "batch_size": rows}}
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return str(folder / "recipe.yaml")


def plan(*arguments: str) -> dict[str, Any]:
    return dict(json.loads(subprocess.check_output([*TREADLE, "plan", "--json", *arguments])))


def beside_plan(peak: float, planned: dict[str, Any]) -> str:
    predicted = planned["peak_memory_bytes"] / GIB
    return f"{peak:.2f} GiB (the plan: {predicted:.2f}, {predicted / peak - 1:+.0%})"


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def qlora(config: dict[str, Any], folder: Path) -> None:
    """A whole run of one step, with its checkpoint and its export."""
    arguments = [recipe_for(config, folder, 1), *LORA, "model.quantize=nf4"]
    peak = peak_of([*TREADLE, "train", *arguments])
    saved = sum(file.stat().st_size for file in folder.glob("run/checkpoints/**/*.*")) / GIB
    print(f"qlora: peaks at {beside_plan(peak, plan(*arguments))}, and saves {saved:.2f} GiB")


def lora_step(folder: Path, quantize: str | None) -> tuple[Any, Callable[[], float]]:
    """The model, and a function that takes a step and gives its seconds."""
    import treadle

    source = treadle.Source(folder, lora={"rank": 16}, quantize=quantize)
    trainer = treadle.Trainer(model := source.load(dtype="bfloat16"), recompute="full")

    def step() -> float:
        began = time.perf_counter()
        trainer.forward_backward([treadle.Example(row(0, source.config))])
        trainer.optim_step(1e-4)
        return time.perf_counter() - began

    return model, step


def one_step(folder: Path) -> None:
    print(f"a step takes {lora_step(folder, 'nf4')[1]():.0f} s")


def qlora_8b(config: dict[str, Any], folder: Path) -> None:
    planned = plan(recipe_for(config, folder, 1), *LORA, "model.quantize=nf4")
    print(f"qlora_8b: peaks at {beside_plan(apart(one_step, folder / 'model'), planned)}")


def train_speed(config: dict[str, Any], folder: Path) -> None:
    apart(write_model, config, folder)
    plain, packed = (lora_step(folder, quantize)[1] for quantize in (None, "nf4"))
    turns = [(plain(), packed()) for _ in range(6)][1:]
    seconds = statistics.median(own for _, own in turns)
    print(f"train_speed: {seconds:.1f} s a step, {spread([a / b for a, b in turns])} of bf16's")


def decode_speed(config: dict[str, Any], folder: Path) -> None:
    import treadle

    def speed(model: Any) -> float:
        began = time.perf_counter()
        list(model.sample([[1]], n=1, max_tokens=24, temperature=0))
        return 24 / (time.perf_counter() - began)

    apart(write_model, config, folder)
    sources = [treadle.Source(folder, lora={"rank": 16}, quantize=q) for q in (None, "nf4")]
    models = [source.load(dtype="bfloat16") for source in sources]
    turns = [list(map(speed, models)) for _ in range(16)][1:]
    own = statistics.median(b for _, b in turns)
    print(f"decode_speed: {own:.1f} tokens/s, {spread([b / a for a, b in turns])} times bf16's")


def fsdp(config: dict[str, Any], folder: Path) -> None:
    recipe = recipe_for(config, folder, 8)

    def run(*layout: str) -> tuple[float, float, dict[str, Any]]:
        arguments = [recipe, "train.steps=3", *layout]
        peak = peak_of([*TREADLE, "train", "--overwrite", *arguments])
        lines = (folder / "run/metrics.jsonl").read_text().splitlines()[1:]
        step = statistics.median(json.loads(line)["step_time"] for line in lines)
        return peak, step, plan(*arguments)

    def state(planned: dict[str, Any]) -> int:
        memory = planned["stages"][0]["memory"]
        return int(memory["weights"] + memory["gradients"] + memory["optimizer"])

    steps = {}
    for dp, is_sharded in [(2, False), (2, True), (4, True)]:
        peak, steps[dp, is_sharded], planned = run(
            f"parallel.dp={dp}", f"parallel.fsdp={is_sharded}"
        )
        print(
            f"fsdp={is_sharded}, dp={dp}: a rank peaks at {beside_plan(peak, planned)}, and holds "
            f"{state(planned) / state(plan(recipe)):.0%} of the weights, gradients and moments"
        )
    print(f"fsdp: at dp=2 a step takes {steps[2, True] / steps[2, False]:.2f} times as long")


MODELS = {case: [LLAMA_1B, DEEP_1B] for case in (qlora, train_speed, decode_speed)}
MODELS |= {fsdp: [SMALL], qlora_8b: [QWEN3_8B]}
CASES = {case.__name__: case for case in MODELS}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="|".join(CASES), default=CASES)
    for case in [CASES[name] for name in parser.parse_args().cases]:
        for config in MODELS[case]:
            layers, vocabulary = config["num_hidden_layers"], config["vocab_size"]
            print(f"{layers} layers, a vocabulary of {vocabulary:,}", flush=True)
            # A process inherits its parent's peak, so no case runs in the parent of another.
            with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1) as pool:
                pool.submit(case, config, Path(scratch)).result()
