"""Bare loops over transformers' models. They are wholly in bf16, so they keep no master weights."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from jobs import LEARNING_RATE, Job, reward


def load(folder: Path, device: str, job: Job) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    if rank := job.lora_rank:
        config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        model = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    return model.to(device)


def _updater(model: Any) -> Callable[[], None]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0, fused=True)

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        optimizer.zero_grad()

    return update


@torch.no_grad()
def _sample(model: Any, prompts: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    cache, drawn, logprobs = transformers.DynamicCache(), [prompts], []
    for _ in range(count):
        logits = model(drawn[-1], past_key_values=cache, logits_to_keep=1).logits[:, -1]
        row = logits.float().log_softmax(-1)
        drawn.append(row.exp().multinomial(1))
        logprobs.append(row.gather(1, drawn[-1]))
    return torch.cat(drawn, 1), torch.cat(logprobs, 1)


def sft(model: Any, job: Job) -> Callable[[], float]:
    update, rows = _updater(model.train()), torch.tensor(job.ids(), device=model.device)
    batches = rows.split(max(1, job.micro_batch_tokens // job.length))

    def step() -> float:
        total = 0
        for ids in batches:
            (loss := model(ids, labels=ids, use_cache=False).loss / len(batches)).backward()
            total += loss.detach()
        update()
        return float(total)

    return step


def decode(model: Any, job: Job) -> Callable[[], float]:
    prompts = torch.tensor(job.ids(), device=model.device)
    return lambda: -float(_sample(model, prompts, job.new_tokens)[1].mean())


def grpo(model: Any, job: Job) -> Callable[[], float]:
    update, count = _updater(model), job.new_tokens
    prompts = torch.tensor(job.ids(), device=model.device).repeat_interleave(job.samples, 0)
    size = job.micro_batch_tokens // (job.length + count)

    def step() -> float:
        sequences, sampled = _sample(model, prompts, count)
        rewards = torch.tensor(list(map(reward, sequences[:, -count:].tolist())))
        rewards = rewards.view(-1, job.samples).to(model.device)
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
        parts = (x.split(size) for x in (sequences, sampled, advantages.view(-1, 1)))
        for ids, old, advantage in zip(*parts, strict=True):
            logits = model(ids[:, :-1], use_cache=False, logits_to_keep=count).logits
            logprobs = logits.float().log_softmax(-1).gather(2, ids[:, -count:, None])[..., 0]
            ratio = (logprobs - old).exp()
            gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            (-gain.sum() / job.tokens).backward()
        update()
        return -float(sampled.mean())

    return step


lora = glm = sft
