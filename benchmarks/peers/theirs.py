"""TRL's and transformers' side of each workload, with their fastest settings on a CPU.

In bf16 that is without autocast or master weights.
"""

import itertools
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import transformers
import workloads as w
from turns import Turns

LONG_MICRO_BATCH, WIDE_MICRO_BATCH = 2, 4


def load(folder: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=w.DTYPE)


def trl_settings(**more: Any) -> dict[str, Any]:
    return more | {
        "output_dir": tempfile.mkdtemp(),
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "learning_rate": w.LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "max_steps": 1000,
        "logging_strategy": "no",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def train_in_turns(turns: Turns, trainer: Any, take_work: Callable[[], int]) -> None:
    ids = torch.tensor(w.random_ids(16, 0))
    with torch.no_grad():
        logprobs = trainer.model(ids[None]).logits[0, :-1].float().log_softmax(-1)
    turns.check = logprobs.gather(1, ids[1:, None])[:, 0].tolist()

    class InTurns(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            turns.begin()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            turns.end(take_work())

    trainer.add_callback(InTurns())
    trainer.train()


def grpo(turns: Turns, folder: str, steps: int, long: bool = False) -> None:
    """It samples in one batch. With the long prompt or Qwen3.5 it trains in parts, to fit."""
    import datasets
    import trl

    tokens = []

    def reward(completion_ids: list[list[int]], **_: object) -> list[float]:
        tokens.append(sum(map(len, completion_ids)))
        return w.varying_reward(completion_ids)

    model, batch = load(folder), w.GRPO_GENERATIONS * len(w.grpo_prompts(0, long))
    is_wide = model.config.model_type == w.QWEN3_5["model_type"]
    at_once = LONG_MICRO_BATCH if long else WIDE_MICRO_BATCH if is_wide else batch
    settings = trl_settings(
        per_device_train_batch_size=at_once,
        gradient_accumulation_steps=batch // at_once,
        num_generations=w.GRPO_GENERATIONS,
        max_completion_length=w.GRPO_TOKENS,
        beta=0.0,
        shuffle_dataset=False,
    )
    prompts = [w.as_text(ids) for step in range(steps) for ids in w.grpo_prompts(step, long)]
    trainer = trl.GRPOTrainer(
        model=model,
        reward_funcs=reward,
        args=trl.GRPOConfig(**settings),
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
    )
    train_in_turns(turns, trainer, tokens.pop)


def grpo_long(turns: Turns, folder: str, steps: int) -> None:
    grpo(turns, folder, steps, long=True)


def tools(turns: Turns, folder: str, steps: int) -> None:
    """It samples in one batch, and trains in parts, to fit. Its parser is scripted."""
    import datasets
    import trl

    tokenizer, count = transformers.AutoTokenizer.from_pretrained(folder), 2 * w.GRPO_GENERATIONS
    tokenizer.response_template, tokenizer.padding_side = {}, "left"
    call = {"role": "assistant", "content": "", "tool_calls": [w.TOOL_CALL]}
    mock.patch("trl.trainer.grpo_trainer.parse_response", lambda *_, **__: dict(call)).start()
    settings = trl_settings(
        per_device_train_batch_size=WIDE_MICRO_BATCH,
        gradient_accumulation_steps=count // WIDE_MICRO_BATCH,
        num_generations=w.GRPO_GENERATIONS,
        max_completion_length=256,
        generation_kwargs={"max_new_tokens": w.TOOL_TOKENS},
        max_tool_calling_iterations=w.TOOL_TURNS - 1,
        beta=0.0,
    )
    counts = []

    class Counting(trl.GRPOTrainer):
        def compute_loss(self, model: Any, inputs: Any, *more: Any, **named: Any) -> Any:
            counts.append(int((inputs["completion_mask"] * inputs["tool_mask"]).sum()))
            return super().compute_loss(model, inputs, *more, **named)

    trainer = Counting(
        model=load(folder),
        processing_class=tokenizer,
        reward_funcs=w.varying_reward,
        tools=[w.look_up],
        args=trl.GRPOConfig(**settings),
        train_dataset=datasets.Dataset.from_list(w.tool_rows(steps)),
    )
    train_in_turns(turns, trainer, lambda: sum(counts[-count // WIDE_MICRO_BATCH :]))


def sft(turns: Turns, folder: str, steps: int) -> None:
    """Steps of three packs of 512, a little more than treadle's eight rows.

    On a CPU, transformers refuses to pack rows for Qwen3.5, which so takes the eight rows. One
    at a time is fastest, since padding costs more than a batch gains.
    """
    import datasets
    import trl

    counts = []

    class Counting(trl.SFTTrainer):
        def training_step(self, model: Any, inputs: Any, *more: Any, **named: Any) -> Any:
            counts.append(int((inputs["labels"][:, 1:] != -100).sum()))
            return super().training_step(model, inputs, *more, **named)

    rows = [
        {"input_ids": ids, "labels": [-100] * n + ids[n:]}
        for ids, n in w.sft_rows(2 * steps * w.SFT_ROWS)
    ]
    settings = trl_settings(
        per_device_train_batch_size=1,
        gradient_accumulation_steps=3,
        packing=True,
        max_length=512,
        loss_type="nll",
    )
    if (model := load(folder)).config.model_type == w.QWEN3_5["model_type"]:
        settings = trl_settings(
            per_device_train_batch_size=1,
            gradient_accumulation_steps=w.SFT_ROWS,
            train_sampling_strategy="sequential",
        )
    parts = settings["gradient_accumulation_steps"]
    trainer = Counting(
        model=model,
        args=trl.SFTConfig(**settings),
        train_dataset=datasets.Dataset.from_list(rows),
    )
    train_in_turns(turns, trainer, lambda: sum(counts[-parts:]))


def sft_wide(turns: Turns, folder: str, _: int, has_adapter: bool = False) -> None:
    """A bare loop."""
    model = load(folder).train()
    if has_adapter:
        import peft

        settings = peft.LoraConfig(r=w.LORA_RANK, target_modules="all-linear")
        model = peft.get_peft_model(model, settings, autocast_adapter_dtype=False)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, w.LEARNING_RATE, fused=True)
    for step in itertools.count():
        ids = torch.tensor(w.wide_rows(step))
        turns.begin()
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        turns.check = turns.check or [loss.item()]
        turns.end(ids[:, 1:].numel())


def lora(turns: Turns, folder: str, steps: int) -> None:
    sft_wide(turns, folder, steps, has_adapter=True)


def dpo(turns: Turns, folder: str, steps: int) -> None:
    """Its reference is a second model. One pair at a time is as fast as more, in less memory."""
    import datasets
    import trl

    rows = [
        {"prompt": w.as_text(prompt), "chosen": f" {w.as_text(a)}", "rejected": f" {w.as_text(b)}"}
        for step in range(steps)
        for prompt, a, b in w.dpo_pairs(step)
    ]
    settings = trl_settings(
        per_device_train_batch_size=1,
        gradient_accumulation_steps=w.DPO_PAIRS,
        train_sampling_strategy="sequential",
    )
    trainer = trl.DPOTrainer(
        model=load(folder),
        ref_model=load(folder),
        args=trl.DPOConfig(**settings),
        train_dataset=datasets.Dataset.from_list(rows),
    )
    train_in_turns(turns, trainer, lambda: 2 * w.DPO_PAIRS * w.DPO_ANSWER)


@torch.inference_mode()
def decode(turns: Turns, folder: str, batch: int) -> None:
    """A bare loop over the model, without the overhead of generate()."""
    model = load(folder)
    while True:
        turns.begin()
        cache, drawn = transformers.DynamicCache(), [torch.tensor(w.decode_prompts(batch))]
        first = None
        for step in range(w.DECODE_TOKENS + 1):
            if step == 1:
                began = time.perf_counter()
            logits = model(drawn[-1], past_key_values=cache, logits_to_keep=1).logits
            drawn.append(logits.argmax(-1))
            first = first if step else logits
        seconds = time.perf_counter() - began
        peaks = torch.cat([first, logits], 1).float().log_softmax(-1).amax(-1)
        turns.check = w.decode_check(torch.cat(drawn[1:], 1).tolist(), *peaks.T.tolist())
        turns.end(batch * w.DECODE_TOKENS, seconds)


def topk_with_ties_to_the_lower(x: torch.Tensor, k: int, dim: int = -1, **_: object) -> Any:
    ranked = x.sort(dim=dim, descending=True, stable=True)
    return torch.return_types.topk([each.narrow(dim, 0, k) for each in ranked])


def glm(turns: Turns, folder: str, tokens: int) -> None:
    model = load(folder).train()
    ids = torch.tensor([w.random_ids(tokens, 0, w.SMALL_GLM["vocab_size"])])
    # Many of the indexer's scores are exactly 0, and torch picks any of equal ones. So the loss
    # that is compared comes from an untimed pass that breaks ties as treadle does.
    with torch.no_grad(), mock.patch.object(torch.Tensor, "topk", topk_with_ties_to_the_lower):
        turns.check = [model(ids, labels=ids, use_cache=False).loss.item()]
    while True:
        turns.begin()
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        model.zero_grad()
        turns.end(tokens)


if __name__ == "__main__":
    workload, folder, size = sys.argv[1:]
    globals()[w.function_of(workload)](Turns(), folder, int(size))
