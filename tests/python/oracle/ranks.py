"""Runs the ranks of a layout as threads, on real Gloo groups: processes take seconds to start."""

import os
import random
import threading
from dataclasses import dataclass, field

import pytest
import torch
from glm_objective import with_prediction_layer
from tiny_models import (
    VOCAB,
    assert_same_gradients,
    edit,
    gradients,
    load,
    make_peer,
    tensors_in,
)
from treadle import _engine
from treadle.distributed.context import RankContext

LOSSES = {"mtp_loss_weight": 0.3, "indexer_loss_weight": 0.7, "balance_loss_weight": 0.2}
LOSSES |= {"router_bias_rate": 1e-3}
SIX_HEADS = {"num_attention_heads": 6, "num_key_value_heads": 6}
# Under tp=2, the rows of some matrices are still whole blocks, and those of others are not.
WIDE = SIX_HEADS | {"hidden_size": 192, "intermediate_size": 128}
QLORA = {"lora": _engine.Lora(rank=3), "quantize": "nf4"}
# By name: the family, changes to its config, and how it is tuned.
MODELS = {
    "dense": ("qwen3", SIX_HEADS | {"num_attention_heads": 12, "num_hidden_layers": 5}, {}),
    "glm": ("glm", SIX_HEADS | {"n_routed_experts": 12}, LOSSES),
    "glm-lora": ("glm", SIX_HEADS, {"lora": _engine.Lora(rank=3)}),
    "dense-lora": ("llama-biased", {}, {"lora": _engine.Lora(rank=3)}),
    **{name: (name, {}, {}) for name in ("llama", "llama-biased", "qwen2", "gpt2", "qwen3-moe")},
    "dense-nf4": ("qwen3", WIDE, QLORA),
    "glm-nf4": ("glm", WIDE | {"moe_intermediate_size": 64, "kv_lora_rank": 64}, QLORA),
    "deepseek": ("deepseek-lite", SIX_HEADS, {}),
    **{
        name: (name, {}, {})
        for name in ("qwen3.5", "qwen3.5-moe", "gemma3", "gemma4-moe", "gpt-oss")
    },
    **{
        name: (name, {}, {})
        for name in ("mistral", "ministral3", "lfm2", "phi3", "smollm3", "olmo3", "glm4-moe")
    },
    "gemma4": ("gemma4", {}, {"train_per_layer_embeddings": True}),
    **{
        f"{name}-lora": (name, {}, {"lora": _engine.Lora(rank=3)})
        for name in ("qwen3.5", "gpt-oss", "phi3")
    },
}


@dataclass
class Case:
    """A model's folder, with what one process has given for it so far."""

    folder: object
    tuning: object
    expected: dict = field(default_factory=dict)

    def load(self, **options):
        return load(self.folder, **{"tuning": self.tuning} | options)

    def run(self, layout, work, timeout=60, **options):
        """By rank, work(model, rank). Raises the error that came first."""
        parallel = _engine.Parallel(**layout)
        config = (self.folder / "config.json").read_text()
        needed = _engine.process_groups(config, self.tuning, parallel)
        size = max((max(ranks) + 1 for ranks in needed), default=1)
        store, results, errors = torch.distributed.HashStore(), [None] * size, []
        contexts = [RankContext(rank, store) for rank in range(size)]

        def run_rank(rank):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # Many share a core.
            try:
                contexts[rank].make_groups(needed, timeout)
                world = _engine.World(rank, contexts[rank].group_names)
                results[rank] = work(self.load(parallel=parallel, world=world, **options), rank)
            except Exception as error:
                errors.append(error.with_traceback(None))
                world = None
                contexts[rank].close()  # Its peers then fail at once.

        threads = [threading.Thread(target=run_rank, args=(rank,)) for rank in range(size)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        for context in contexts:
            context.close()
        if errors:
            raise errors[0]
        return results


def make_case(name, folder):
    family, changes, tuning = MODELS[name]
    make_peer(family, **changes).save_pretrained(folder)
    if "mtp_loss_weight" in tuning:
        edit(folder, lambda tensors: with_prediction_layer(tensors, 4))
    return Case(folder, _engine.Tuning(**tuning))


def layout_of(text):
    """From "dp=2 schedule=zbv"."""
    pairs = (item.split("=") for item in text.split())
    return {key: int(value) if value.isdigit() else value for key, value in pairs}


def rows_of(lengths, seed=0):
    """The first half of each is a prompt, so that some cp ranks get no target."""
    rng, rows = random.Random(seed), []
    for length in lengths:
        ids = [rng.randrange(VOCAB) for _ in range(length)]
        rows.append(_engine.Example(ids, [-100] * (length // 2) + ids[length // 2 :]))
    return rows


@dataclass
class Step:
    gradients: dict
    stats: object


def train(model, steps, folder, feed=_engine.Trainer.forward_backward, watched=0, **options):
    """Takes the steps, with clipping, and saves. Keeps the gradients of the `watched` one."""
    settings = {"eps": 1e-4, "weight_decay": 0.1, "max_grad_norm": 0.05, "micro_batch_tokens": 40}
    trainer, record = _engine.Trainer(model, **settings | options), []
    for rows in steps:
        feed(trainer, rows, last=True)
        record.append(
            Step(gradients(trainer) if len(record) == watched else {}, trainer.optim_step(3e-3))
        )
    folder.mkdir(exist_ok=True)
    model.save(folder)
    return record


def assert_same_training(by_rank, folder, expected, expected_folder):
    assert_same_gradients(by_rank[0][0].gradients, expected[0].gradients)
    for record in by_rank:
        for step, first, want in zip(record, by_rank[0], expected, strict=True):
            ours, theirs = step.stats, want.stats
            assert (ours.loss, ours.grad_norm) == (first.stats.loss, first.stats.grad_norm)
            assert ours.loss == pytest.approx(theirs.loss, abs=1e-5)
            assert ours.grad_norm == pytest.approx(theirs.grad_norm, rel=2e-5)
            assert ours.auxiliary_losses == pytest.approx(theirs.auxiliary_losses, rel=1e-5)
            assert (ours.tokens, ours.target_tokens) == (theirs.tokens, theirs.target_tokens)
    torch.testing.assert_close(tensors_in(folder), tensors_in(expected_folder), rtol=0, atol=1e-4)


def check_training(
    case, layout, steps, tmp_path, key, feed=_engine.Trainer.forward_backward, **options
):
    """Holds a layout to one process. `key` names the steps and the feed."""
    if key not in case.expected:
        folder = case.folder.with_name(f"{case.folder.name}-{len(case.expected)}")
        case.expected[key] = train(case.load(), steps, folder, feed), folder
    out = tmp_path / "trained"
    by_rank = case.run(layout, lambda model, _: train(model, steps, out, feed, **options))
    assert_same_training(by_rank, out, *case.expected[key])
    return by_rank
