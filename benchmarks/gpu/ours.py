"""treadle's side. Each job gives a function that takes a step, and returns a mean of -log p."""

import itertools
import statistics
from collections.abc import Callable
from pathlib import Path

import treadle
from jobs import LEARNING_RATE, Job, reward


def load(folder: Path, device: str, job: Job) -> treadle.Model:
    lora = {"rank": job.lora_rank} if job.lora_rank else None
    return treadle.Source(folder, device=device, lora=lora).load(dtype="bfloat16")


def _surprise(groups: list[treadle.Group]) -> float:
    return -statistics.fmean(x for g in groups for c in g.completions for x in c.logprobs)


def sft(model: treadle.Model, job: Job) -> Callable[[], float]:
    trainer = treadle.Trainer(model, micro_batch_tokens=job.micro_batch_tokens)
    rows = list(map(treadle.Example, job.ids()))

    def step() -> float:
        trainer.forward_backward(rows)
        return trainer.optim_step(LEARNING_RATE).loss

    return step


def decode(model: treadle.Model, job: Job) -> Callable[[], float]:
    prompts = job.ids()
    return lambda: _surprise(list(model.sample(prompts, max_tokens=job.new_tokens)))


def grpo(model: treadle.Model, job: Job) -> Callable[[], float]:
    trainer = treadle.Trainer(model, micro_batch_tokens=job.micro_batch_tokens)
    prompts, steps = job.ids(), itertools.count()

    def step() -> float:
        options = {"n": job.samples, "max_tokens": job.new_tokens, "step": next(steps)}
        groups = list(model.sample(prompts, **options))
        treadle.assign_advantages(groups, [[reward(c.ids) for g in groups for c in g.completions]])
        trainer.forward_backward_grpo(groups, treadle.GrpoLoss())
        trainer.optim_step(LEARNING_RATE)
        return _surprise(groups)

    return step


lora = glm = sft
