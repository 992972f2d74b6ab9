"""treadle's side of each workload, through its public verbs and with its default settings."""

import itertools
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import clients
import packs
import treadle
import workloads as w
import yaml
from treadle import engine
from turns import Turns


def decoding_needs(source: treadle.Source, prompts: list[int], n: int, tokens: int) -> list:
    """A phase for each pass that draws a token for all `n` completions of prompts so long."""
    config, batch = source.config, n * len(prompts)
    _, _, keys, states = w.layer_sizes(config)
    fixed = source.info.num_parameters / (1 if w.DTYPE == "float32" else 2) + batch * states
    return [
        (
            w.forward_flops(config, batch, n * sum(prompts) + batch * drawn, batch),
            4 * (fixed + 2 * keys * (sum(prompts) + batch * drawn)),
        )
        for drawn in range(1, tokens + 1)
    ]


def update_needs(source: treadle.Source) -> tuple[float, float]:
    """AdamW reads a weight, its gradient and two moments."""
    return 0, 16 * source.info.num_parameters


def grpo(turns: Turns, source: treadle.Source, _: int, long: bool = False) -> None:
    """As in a run, the first step measures the log-prob gap."""
    model = source.load(dtype=w.DTYPE)
    trainer, loss = treadle.Trainer(model), treadle.GrpoLoss()
    turns.check = model.score([w.random_ids(16, 0)])[0]
    for step in itertools.count():
        batch = w.grpo_prompts(step, long)
        lengths = list(map(len, batch))
        pairs = sum(map(w.causal_pairs, lengths))
        turns.needs = [(w.forward_flops(source.config, sum(lengths), pairs, len(batch)), 0)]
        turns.needs += decoding_needs(source, lengths, w.GRPO_GENERATIONS, w.GRPO_TOKENS - 1)
        turns.needs += [(2 * sum(flops for flops, _ in turns.needs), 0), update_needs(source)]
        turns.begin()
        groups = list(
            model.sample(
                batch, n=w.GRPO_GENERATIONS, max_tokens=w.GRPO_TOKENS, stop_tokens=[2], step=step
            )
        )
        ids = [completion.ids for group in groups for completion in group.completions]
        rewards = w.varying_reward(ids, completions=[source.decode(each) for each in ids])
        treadle.assign_advantages(groups, [rewards])
        trainer.forward_backward_grpo(groups, loss, measure_gap=step == 0)
        stats = trainer.optim_step(w.LEARNING_RATE)
        if step == 0 and stats.logprob_gap_max != 0:
            raise RuntimeError(f"the log-prob gap is {stats.logprob_gap_max}")
        turns.end(stats.target_tokens)


def grpo_long(turns: Turns, source: treadle.Source, steps: int) -> None:
    grpo(turns, source, steps, long=True)


def tools(turns: Turns, source: treadle.Source, steps: int) -> None:
    """A whole run. Only the length of a turn and the call that is read from it are scripted."""
    from treadle.agents import episode, player
    from treadle.data.forms import Message
    from treadle.training.grpo import Grpo

    turns.check = source.load(dtype=w.DTYPE).score([w.random_ids(16, 0)])[0]
    count, own = (
        2 * w.GRPO_GENERATIONS,
        w.TOOL_TURNS * (w.TOOL_TOKENS + w.TOOL_REPLY) - w.TOOL_REPLY,
    )
    pairs = count * w.causal_pairs(w.TOOL_PROMPT + own) - (count - 2) * w.causal_pairs(
        w.TOOL_PROMPT
    )
    sampled = count * w.TOOL_TURNS * w.TOOL_TOKENS
    forward = w.forward_flops(source.config, 2 * w.TOOL_PROMPT + count * own, pairs, sampled)
    turns.needs = [(3 * forward, 0), update_needs(source)]
    sample, step = episode.Episode.sample, Grpo.step

    def timed(task: Grpo, *arguments: Any) -> Any:
        turns.begin()
        result = step(task, *arguments)
        turns.end(result.updates[0].target_tokens)
        return result

    episode.Episode.sample = lambda *given: sample(*given[:-1], w.TOOL_TOKENS)
    player.answer_of = lambda *_: Message("assistant", calls=[w.TOOL_CALL | {"id": "a"}])
    Grpo.step = timed
    folder, code = Path(tempfile.mkdtemp(dir=source.folder.parent)), w.__file__
    (folder / "rows.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in w.tool_rows(steps)))
    grpo = {"tools": f"{code}:look_up", "reward": f"{code}:varying_reward"}
    recipe = {
        "task": "grpo",
        "output": "run",
        "model": {"path": str(source.folder), "dtype": w.DTYPE},
        "data": {"path": "rows.jsonl"},
        "train": {"steps": steps, "batch_size": 2},
        "optimizer": {"lr": w.LEARNING_RATE},
        "grpo": grpo | {"max_tool_calling_iterations": w.TOOL_TURNS - 1},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    treadle.train(treadle.load_recipe(folder / "recipe.yaml"))


def serve(turns: Turns, source: treadle.Source, count: int) -> None:
    pairs = count * w.causal_pairs(w.SERVE_PROMPT)
    turns.needs = [(w.forward_flops(source.config, count * w.SERVE_PROMPT, pairs, count), 0)]
    turns.needs += decoding_needs(source, [w.SERVE_PROMPT] * count, 1, w.SERVE_TOKENS - 1)
    clients.take_turns(turns, [sys.executable, "-m", "treadle", "serve", str(source.folder)], count)


def sft(turns: Turns, source: treadle.Source, steps: int) -> None:
    model = source.load(dtype=w.DTYPE)
    trainer, all_rows = treadle.Trainer(model), w.sft_rows(steps * w.SFT_ROWS)
    turns.check = model.score([w.random_ids(16, 0)])[0]
    for step in itertools.count():
        rows = all_rows[step * w.SFT_ROWS :][: w.SFT_ROWS]
        examples = [treadle.Example(ids, [-100] * n + ids[n:]) for ids, n in rows]
        turns.needs = [(packs.flops(rows, source.config), 0), update_needs(source)]
        turns.begin()
        trainer.forward_backward(examples)
        turns.end(trainer.optim_step(w.LEARNING_RATE).target_tokens)


def sft_wide(turns: Turns, source: treadle.Source, _: int, has_adapter: bool = False) -> None:
    trainer = treadle.Trainer(source.load(dtype=w.DTYPE))
    flops = packs.flops([(ids, 1) for ids in w.wide_rows(0)], source.config)
    turns.needs = [(2 / 3 * flops, 0)] if has_adapter else [(flops, 0), update_needs(source)]
    for step in itertools.count():
        rows = list(map(treadle.Example, w.wide_rows(step)))
        turns.begin()
        trainer.forward_backward(rows)
        stats = trainer.optim_step(w.LEARNING_RATE)
        turns.check = turns.check or [stats.loss]
        turns.end(stats.target_tokens)


def lora(turns: Turns, source: treadle.Source, steps: int) -> None:
    sft_wide(turns, treadle.Source(source.folder, lora={"rank": w.LORA_RANK}), steps, True)


def dpo(turns: Turns, source: treadle.Source, steps: int) -> None:
    """As in a run, the reference goes first. Each step's time includes that of its pairs there."""
    batches = [
        [
            treadle.Example(prompt + ids, [-100] * len(prompt) + ids)
            for prompt, *answers in w.dpo_pairs(step)
            for ids in answers
        ]
        for step in range(steps - 1)
    ]
    model, scored = source.load(dtype=w.DTYPE), []
    trainer, loss = treadle.Trainer(model), engine.DpoLoss()
    turns.check = model.score([w.random_ids(16, 0)])[0]
    length = w.DPO_PROMPT + w.DPO_ANSWER - 1
    pairs = 2 * w.causal_pairs(length) - w.causal_pairs(w.DPO_PROMPT)
    forward = w.forward_flops(source.config, 2 * length - w.DPO_PROMPT, pairs, 2 * w.DPO_ANSWER - 1)
    turns.needs = [(4 * w.DPO_PAIRS * forward, 0), update_needs(source)]
    for step, rows in enumerate(batches):
        turns.begin()
        for each in batches if step == 0 else ():  # The first turn is not counted.
            began = time.perf_counter()
            scored.append((model.sum_logprobs(each), time.perf_counter() - began))
        began, (sums, seconds) = time.perf_counter(), scored[step]
        own = [engine.Pair(*rows[i : i + 2], *sums[i : i + 2]) for i in range(0, len(rows), 2)]
        trainer.forward_backward(own, loss)
        targets = trainer.optim_step(w.LEARNING_RATE).target_tokens
        turns.end(targets, seconds + time.perf_counter() - began)
    turns.begin()


def decode(turns: Turns, source: treadle.Source, batch: int) -> None:
    model = source.load(dtype=w.DTYPE)
    turns.needs = decoding_needs(source, [w.DECODE_PROMPT] * batch, 1, w.DECODE_TOKENS)
    while True:
        turns.begin()
        # The first token comes from the prefill.
        rollout = model.sample(
            w.decode_prompts(batch), max_tokens=w.DECODE_TOKENS + 1, temperature=0
        )
        drawn = [group.completions[0] for group in sorted(rollout, key=lambda group: group.index)]
        turns.check = w.decode_check(
            [c.ids for c in drawn], *([c.logprobs[i] for c in drawn] for i in (0, -1))
        )
        turns.end(batch * w.DECODE_TOKENS, rollout._decode_seconds)


def glm(turns: Turns, source: treadle.Source, tokens: int) -> None:
    trainer = treadle.Trainer(source.load(dtype=w.DTYPE))
    row = treadle.Example(w.random_ids(tokens, 0, w.SMALL_GLM["vocab_size"]))
    turns.needs = [(w.planned_flops(source.config, tokens), 0)]
    while True:
        turns.begin()
        trainer.forward_backward([row])
        turns.check = [trainer.optim_step(0).loss]
        turns.end(tokens)


if __name__ == "__main__":
    workload, folder, size = sys.argv[1:]
    globals()[w.function_of(workload)](Turns(), treadle.Source(Path(folder)), int(size))
