"""SFT steps, judged by a plain torch loop over transformers' models."""

import json
import math
import subprocess
import sys
import threading

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import (
    FAMILIES,
    assert_same_gradients,
    gradients,
    load,
    make_pair,
    peer_gradients,
    random_ids,
    reload_in_transformers,
)
from treadle import _engine


def examples_of(lengths, seed=0):
    """The first third of each row and one token in its middle are masked."""
    examples = []
    for ids in random_ids(lengths, seed):
        masked = {*range(len(ids) // 3), len(ids) // 2 + 1}
        examples.append(
            _engine.Example(ids, [-100 if i in masked else t for i, t in enumerate(ids)])
        )
    return examples


def peer_loss(peer, examples):
    total, count = 0, 0
    for example in examples:
        labels = torch.tensor(example.labels[1:], dtype=torch.long)
        logits = peer(torch.tensor([example.ids])).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        count += int((labels != -100).sum())
    return total / count


def weights_of(model, folder):
    model.save(folder, dtype="float32")
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_three_steps_match_a_torch_loop(family, recompute, tmp_path):
    peer, model = make_pair(family, tmp_path)
    # With Adam's default eps, rounding noise in a gradient that is truly zero, such as a key
    # bias's, would become a full-sized update.
    adam = {"betas": (0.9, 0.95), "eps": 1e-5, "weight_decay": 0.1}
    optimizer = torch.optim.AdamW(peer.parameters(), lr=1e-3, **adam)
    trainer = _engine.Trainer(
        model, max_grad_norm=0.5, micro_batch_tokens=64, recompute=recompute, **adam
    )
    for step in range(3):
        examples = examples_of([3, 90, 21, 40, 8], 9 + step)
        loss = peer_loss(peer, examples)
        loss.backward()
        trainer.forward_backward(examples)
        assert_same_gradients(gradients(trainer), peer_gradients(peer))

        norm = torch.nn.utils.clip_grad_norm_(peer.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        stats = trainer.optim_step(1e-3)
        assert norm > 0.5
        assert stats.loss == pytest.approx(loss.item(), abs=1e-5)
        assert stats.grad_norm == pytest.approx(norm.item(), rel=1e-5)

    model.save(tmp_path / "out")
    trained = reload_in_transformers(tmp_path / "out")
    torch.testing.assert_close(trained.state_dict(), peer.state_dict(), rtol=0, atol=1e-5)


def test_loss_is_not_a_mean_of_means(tmp_path):
    peer, model = make_pair("llama", tmp_path)
    examples = [_engine.Example(ids) for ids in random_ids([3, 61])]
    loss = peer_loss(peer, examples)
    loss.backward()
    for budget, calls in (
        (4096, [examples]),
        (1, [examples]),
        (4096, [examples[:1], examples[1:]]),
    ):
        trainer = _engine.Trainer(model, micro_batch_tokens=budget)
        for call in calls:
            trainer.forward_backward(call)
        assert_same_gradients(gradients(trainer), peer_gradients(peer))
        stats = trainer.optim_step(0)
        assert (stats.loss, stats.target_tokens) == (pytest.approx(loss.item(), abs=1e-5), 62)
    total, targets = _engine.evaluate(model, examples, micro_batch_tokens=5)
    assert total / targets == pytest.approx(loss.item(), abs=1e-5)


def test_a_step_without_targets_changes_no_weight(tmp_path):
    _, model = make_pair("llama", tmp_path)
    trainer = _engine.Trainer(model, weight_decay=0.1)
    trainer.forward_backward(examples_of([20]))
    trainer.optim_step(1e-2)  # Now there is momentum that could move them.
    before = weights_of(model, tmp_path / "before")

    trainer.forward_backward([_engine.Example([1, 2, 3], [-100] * 3), _engine.Example([4])])
    stats = trainer.optim_step(1e-2)
    assert (stats.skipped, stats.loss, stats.grad_norm, model.version) == ("no_targets", 0, 0, 1)
    torch.testing.assert_close(weights_of(model, tmp_path / "after"), before, rtol=0, atol=0)


def test_a_non_finite_gradient_withholds_the_update(tmp_path):
    make_pair("qwen2", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["model.embed_tokens.weight"][9] = math.nan
    save_file(tensors, tmp_path / "model.safetensors")
    model = load(tmp_path)
    trainer = _engine.Trainer(model)

    trainer.forward_backward([_engine.Example([1, 9, 3]), _engine.Example([1, 2, 3])])
    assert trainer.optim_step(1e-2).skipped == "non_finite"
    after = weights_of(model, tmp_path / "after")
    torch.testing.assert_close(after, tensors, rtol=0, atol=0, equal_nan=True)

    trainer.forward_backward([_engine.Example([1, 2, 3])])
    assert trainer.optim_step(1e-2).skipped is None


def test_small_updates_to_bf16_weights_add_up(tmp_path):
    make_pair("qwen2", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"].fill_(1.0)
    save_file({k: v.bfloat16() for k, v in tensors.items()}, tmp_path / "model.safetensors")
    model = load(tmp_path, dtype="bfloat16")
    trainer = _engine.Trainer(model)
    losses = []
    for _ in range(1000):
        trainer.forward_backward([_engine.Example([5, 7])])
        losses.append(trainer.optim_step(1e-5).loss)

    moved = (weights_of(model, tmp_path / "out")["lm_head.weight"][7] - 1).abs()
    assert float(moved.median()) == pytest.approx(0.01, rel=0.15)
    assert losses[-1] < losses[0] - 0.1  # The rounded weights followed their masters.


def test_vectors_can_be_spared_weight_decay(tmp_path):
    _, model = make_pair("qwen2", tmp_path)
    before = weights_of(model, tmp_path / "before")
    trainer = _engine.Trainer(model, weight_decay=0.5, decay_vectors=False, eps=1e9)
    trainer.forward_backward(examples_of([20]))
    trainer.optim_step(0.1)
    expected = {name: w * 0.95 if w.dim() > 1 else w for name, w in before.items()}
    torch.testing.assert_close(weights_of(model, tmp_path / "after"), expected)


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_learning_rates_match_transformers(schedule):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.3)
    name = "constant_with_warmup" if schedule == "constant" else schedule
    scheduler = transformers.get_scheduler(name, optimizer, 3, 10)
    for step in range(1, 11):
        rate = _engine.learning_rate(
            step, peak=0.3, total_steps=10, warmup_steps=3, schedule=schedule
        )
        assert rate == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


def test_a_cancelled_step_leaves_nothing_behind(tmp_path):
    _, model = make_pair("llama", tmp_path)
    trainer = _engine.Trainer(model)
    done = threading.Event()

    def keep_cancelling():
        while not done.wait(0.02):
            model.cancel()

    examples = examples_of([400] * 5000)
    thread = threading.Thread(target=keep_cancelling)
    thread.start()
    try:
        with pytest.raises(_engine.Cancelled):
            trainer.forward_backward(examples)
    finally:
        done.set()
        thread.join()
    assert not any(gradient.any() for gradient in gradients(trainer).values())
    assert trainer.optim_step(1).skipped == "no_targets"


WHOLE_LOGITS = """
import random, re, sys
import torch
from treadle import _engine

def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024

model = _engine.Model.random(sys.argv[1])
trainer = _engine.Trainer(model, micro_batch_tokens=32768)
rows = [_engine.Example([i, *random.choices(range(151936), k=64)]) for i in range(512)]
before = peak()
trainer.forward_backward(rows)
stats = trainer.optim_step(1e-3)
print(stats.computed_tokens, stats.loss, peak() - before)
"""


def test_whole_logits_are_never_held():
    config = {"model_type": "llama", "vocab_size": 151936, "hidden_size": 4}
    config |= {"intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    command = [sys.executable, "-c", WHOLE_LOGITS, json.dumps(config)]
    tokens, loss, grown = subprocess.check_output(command, text=True).split()
    assert int(tokens) == 32768
    assert float(loss) == pytest.approx(math.log(151936), abs=0.01)
    assert int(grown) < 32768 * 151936 * 4 / 10
