"""The GPU's path: its lowerings on the CPU, all of it on a pretend device, and on a GPU if any."""

import copy
import random

import pytest
import torch
from gpus import PRETEND, needs_gpus, pretend_device
from ranks import assert_same_training, layout_of, rows_of, train
from test_sft import examples_of, peer_loss
from tiny_models import (
    assert_identical,
    assert_same_gradients,
    gradients,
    load,
    make_pair,
    peer_gradients,
    peer_logprobs,
    random_ids,
    tensors_in,
)
from treadle import _engine

FAMILIES = ["qwen3", "llama-biased", "gpt2", "qwen3-moe", "deepseek", "glm"]
FAMILIES += ["qwen3.5-moe", "gemma4", "gpt-oss", "lfm2", "ministral3"]
STEPS = [rows_of([4, 45, 17, 9, 2, 25]), rows_of([31], 1)]


@pytest.fixture
def pretend():
    pretend_device()
    return PRETEND


@pytest.fixture(params=["pretend", pytest.param("cuda", marks=needs_gpus())])
def device(request):
    return request.getfixturevalue("pretend") if request.param == "pretend" else request.param


def sample(model, **options):
    settings = {"n": 3, "max_tokens": 7, "stop_tokens": range(9), "micro_batch_tokens": 16}
    groups = sorted(
        model.sample(random_ids([21, 1, 14]), **settings | options), key=lambda g: g.index
    )
    rng = random.Random(0)
    for completion in (c for group in groups for c in group.completions):
        completion.advantage = rng.gauss(0, 1)
    return groups


def sampled_logprobs(groups):
    return torch.tensor([x for g in groups for c in g.completions for x in c.logprobs])


def peer_step(peer, groups):
    """The completions' log-probs, and the gradient of GRPO's loss where the policy is the old."""
    scored = [
        (c.advantage, peer_logprobs(peer, g.prompt + c.ids)[len(g.prompt) - 1 :].float())
        for g in groups
        for c in g.completions
    ]
    logprobs = torch.cat([own for _, own in scored])
    (-sum(advantage * own.sum() for advantage, own in scored) / len(logprobs)).backward()
    return logprobs.detach(), peer_gradients(peer)


def grpo_gradients(model, groups):
    trainer = _engine.Trainer(model, micro_batch_tokens=48)
    trainer.forward_backward_grpo(groups, _engine.GrpoLoss())
    return gradients(trainer), trainer.optim_step(0)


def distance(actual, expected):
    squares = sum((actual[name].float() - want).square().sum() for name, want in expected.items())
    return float((squares / sum(want.square().sum() for want in expected.values())).sqrt())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_lowerings_in_fp32_match_transformers(family, tmp_path):
    """Sampling takes fixed steps, and training takes forests through the flash calls."""
    peer, model = make_pair(family, tmp_path, options={"kernels": "aten"})
    groups = sample(model)
    drawn = [[c.ids for c in g.completions] for g in groups]
    assert drawn == [[c.ids for c in g.completions] for g in sample(load(tmp_path))]
    logprobs, expected = peer_step(peer, groups)
    torch.testing.assert_close(sampled_logprobs(groups), logprobs, rtol=0, atol=1e-4)
    assert_same_gradients(grpo_gradients(model, groups)[0], expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_is_as_near_to_fp32_as_in_transformers(device, family, tmp_path):
    peer, model = make_pair(family, tmp_path, options={"device": device, "dtype": "bfloat16"})
    narrow = copy.deepcopy(peer).bfloat16()
    narrow.set_experts_implementation("eager")  # Its grouped products refuse these widths.
    groups = sample(model, record_routing=True)
    (logprobs, expected), (their_logprobs, theirs) = (peer_step(p, groups) for p in (peer, narrow))
    ours, stats = grpo_gradients(model, groups)

    their_error = float((their_logprobs - logprobs).abs().mean())
    assert 0 < float((sampled_logprobs(groups) - logprobs).abs().mean()) < 2 * their_error
    assert stats.logprob_gap_mean < their_error
    assert distance(ours, expected) < 2 * distance(theirs, expected)


def test_fp32_on_a_device_follows_a_torch_loop(device, tmp_path):
    peer, model = make_pair("qwen3-moe", tmp_path, options={"device": device})
    optimizer = torch.optim.AdamW(peer.parameters(), lr=1e-2, eps=1e-5, weight_decay=0)
    trainer = _engine.Trainer(model, eps=1e-5, max_grad_norm=0, micro_batch_tokens=40)
    for step in range(3):
        examples = examples_of([3, 40, 21], step)
        (loss := peer_loss(peer, examples)).backward()
        optimizer.step()
        optimizer.zero_grad()
        trainer.forward_backward(examples)
        assert trainer.optim_step(1e-2).loss == pytest.approx(loss.item(), abs=1e-4)


@pytest.mark.parametrize("name", ["glm", "glm-lora", "dense-lora"])
def test_bf16_training_stays_near_the_cpus(device, cases, name, tmp_path):
    """With the auxiliary losses, adapters, and layers computed again."""
    expected = train(cases(name).load(dtype="bfloat16"), STEPS, tmp_path)
    model = cases(name).load(device=device, dtype="bfloat16")
    for ours, theirs in zip(train(model, STEPS, tmp_path, recompute="full"), expected, strict=True):
        assert ours.stats.loss == pytest.approx(theirs.stats.loss, rel=0.01)
        assert ours.stats.grad_norm == pytest.approx(theirs.stats.grad_norm, rel=0.1)


def test_updates_below_bf16s_resolution_add_up(device, cases, tmp_path):
    model = cases("qwen2").load(device=device, dtype="bfloat16")
    trainer, name = _engine.Trainer(model), "model.layers.0.mlp.up_proj.weight"
    model.save(tmp_path, dtype="float32")
    before = tensors_in(tmp_path)[name]
    for _ in range(3):
        trainer.forward_backward(STEPS[1])
        trainer.optim_step(1e-6)
    model.save(tmp_path, dtype="float32")
    assert float((tensors_in(tmp_path)[name] - before).abs().median()) == pytest.approx(
        3e-6, rel=0.1
    )


def test_state_and_weights_leave_and_reach_a_device_exactly(device, cases, tmp_path):
    def saved(trainer, name):
        (folder := tmp_path / name).mkdir()
        trainer.save_state(folder)
        return {file.name: file.read_bytes() for file in folder.iterdir()}

    case, options = cases("glm"), {"dtype": "bfloat16"}
    model = case.load(device=device, **options)
    trainer = _engine.Trainer(model)
    trainer.forward_backward(STEPS[0])
    trainer.optim_step(1e-2)
    state = saved(trainer, "first")
    for name, place in {"resumed": device, "moved": "cpu"}.items():
        other = _engine.Trainer(case.load(device=place, **options))
        other.load_state(tmp_path / "first")
        assert saved(other, name) == state

    sampler, rows = case.load(device=device, **options), random_ids([20])
    assert sampler.score(rows) != model.score(rows)
    for index, size in enumerate(model.weight_buckets(1 << 16)):
        model.read_weights(1 << 16, index, bucket := bytearray(size))
        sampler.write_weights(1 << 16, index, bucket)
    sampler.commit_weights(1)
    assert_identical(sampler.score(rows), model.score(rows))


@pytest.mark.parametrize("name", ["dense", "glm"])
def test_the_host_waits_only_after_the_last_micro_batch(pretend, cases, name):
    stalls = pretend_device().pretend_take_stalls
    model = cases(name).load(device=pretend, dtype="bfloat16")
    trainer, groups = _engine.Trainer(model, micro_batch_tokens=24), sample(model)
    for feed in (
        lambda: trainer.forward_backward(STEPS[0]),
        lambda: trainer.forward_backward_grpo(groups, _engine.GrpoLoss()),
    ):
        stalls()
        feed()
        trainer.optim_step(0)
        assert stalls() == 3  # For the losses, the gradient's norm and the end of the update.

    model.score(random_ids([20] * 4), micro_batch_tokens=20)
    assert stalls() == 1
    list(model.sample(random_ids([5, 9]), n=2, max_tokens=6))
    assert stalls() == 6


@pytest.mark.parametrize(
    ("name", "layout"),
    [("dense", "dp=3"), ("dense", "tp=3"), ("glm", "cp=2 pp=2 ep=2 schedule=zbv")],
)
def test_ranks_on_devices_equal_one_process_on_the_cpu(pretend, cases, tmp_path, name, layout):
    def work(model, _):
        drawn = sampled_logprobs(sample(model, max_tokens=3))
        return drawn, train(model, STEPS, tmp_path / "ranks")

    case = cases(name)
    drawn, by_rank = zip(*case.run(layout_of(layout), work, device=pretend), strict=True)
    expected = sampled_logprobs(sample(case.load(), max_tokens=3))
    torch.testing.assert_close(drawn[-1], expected, rtol=0, atol=1e-4)
    one = train(case.load(), STEPS, tmp_path / "one")
    assert_same_training(by_rank, tmp_path / "ranks", one, tmp_path / "one")


def test_ranks_in_bf16_stay_near_one_device(pretend, cases, tmp_path):
    options, case = {"device": pretend, "dtype": "bfloat16"}, cases("glm")
    expected = train(case.load(**options), STEPS[:1], tmp_path)[0].stats
    layout = layout_of("dp=2 tp=2 pp=2 ep=2")
    stats = case.run(layout, lambda m, _: train(m, STEPS[:1], tmp_path), **options)[0][0].stats
    assert stats.loss == pytest.approx(expected.loss, rel=0.01)
    assert stats.grad_norm == pytest.approx(expected.grad_norm, rel=0.1)
