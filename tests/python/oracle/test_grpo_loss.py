"""GRPO's loss and gradients, judged by torch on the sequences laid out one by one."""

import random

import pytest
import torch
from tiny_models import (
    FAMILIES,
    assert_same_gradients,
    gradients,
    load,
    make_pair,
    peer_gradients,
    peer_logprobs,
    random_ids,
)
from treadle import _engine

pytestmark = pytest.mark.quick

MAX_TOKENS = 14


def sampled_groups(model, temperature=1.0):
    """Groups with unequal lengths, finished and cut samples, and random advantages."""
    options = {"n": 4, "max_tokens": MAX_TOKENS, "stop_tokens": list(range(8))}
    groups = list(model.sample(random_ids([1, 25, 9]), temperature=temperature, **options))
    rng = random.Random(0)
    _engine.assign_advantages(groups, [[rng.random() for _ in range(12)]])
    assert {c.finish_reason for g in groups for c in g.completions} == {"stop", "length"}
    return groups


def disturb(groups):
    """Makes the groups look as if other weights had sampled them, far enough off to be clipped."""
    rng = random.Random(1)
    for group in groups:
        group.weight_version = None
        for completion in group.completions:
            shift = rng.gauss(0, 0.25)
            completion.ref_logprobs = [x + rng.gauss(0, 0.5) for x in completion.logprobs]
            completion.logprobs = [x + shift + rng.gauss(0, 0.2) for x in completion.logprobs]


def direct_loss(peer, groups, settings):
    """Returns the loss, the mean KL and the share of clipped tokens."""
    low = settings.get("epsilon", 0.2)
    high, beta = settings.get("epsilon_high", low), settings.get("beta", 0)
    losses, kls, clipped, sequences = [], [], [], 0
    for group in groups:
        for c in group.completions:
            sequences += 1
            if settings.get("mask_truncated_completions") and c.finish_reason == "length":
                continue
            logp = peer_logprobs(peer, group.prompt + c.ids, settings.get("temperature", 1))
            logp = logp[-len(c.ids) :]
            log_ratio = logp - (torch.tensor(c.logprobs) if c.logprobs else logp.detach())
            if settings.get("importance_sampling_level") == "sequence":
                log_ratio = log_ratio.mean().expand_as(logp)
            free = log_ratio.exp() * c.advantage
            bounded = log_ratio.exp().clamp(1 - low, 1 + high) * c.advantage
            d = torch.tensor(c.ref_logprobs) - logp if beta else torch.zeros_like(logp)
            kls.append(d.exp() - d - 1)
            clipped.append(bounded < free)
            losses.append(beta * kls[-1] - torch.minimum(free, bounded))
    loss = {
        "dapo": torch.cat(losses).mean(),
        "grpo": sum(tokens.mean() for tokens in losses) / sequences,
        "dr_grpo": torch.cat(losses).sum() / (sequences * MAX_TOKENS),
    }[settings.get("loss_type", "dapo")]
    return loss, torch.cat(kls).mean().item(), torch.cat(clipped).float().mean().item()


def check_step(peer, model, groups, settings, **trainer_options):
    loss, kl, clip_ratio = direct_loss(peer, groups, settings)
    loss.backward()
    trainer = _engine.Trainer(model, **trainer_options)
    objective = _engine.GrpoLoss(max_completion_length=MAX_TOKENS, **settings)
    trainer.forward_backward_grpo(groups[:1], objective)
    trainer.forward_backward_grpo(groups[1:], objective)
    assert_same_gradients(gradients(trainer), peer_gradients(peer))
    stats = trainer.optim_step(0)
    assert stats.loss == pytest.approx(loss.item(), abs=1e-5)
    assert stats.kl == (pytest.approx(kl, abs=1e-5) if settings.get("beta") else None)
    assert stats.clip_ratio == pytest.approx(clip_ratio)
    return stats


@pytest.mark.parametrize("budget", [30, 4096])
@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo"])
@pytest.mark.parametrize(
    "extra", [{}, {"beta": 0.2, "epsilon_high": 0.28, "mask_truncated_completions": True}]
)
def test_off_policy_loss_and_gradients(loss_type, level, budget, extra, tmp_path):
    peer, model = make_pair("llama", tmp_path)
    groups = sampled_groups(model, 0.8)
    disturb(groups)
    settings = {"loss_type": loss_type, "importance_sampling_level": level, "temperature": 0.8}
    stats = check_step(peer, model, groups, settings | extra, micro_batch_tokens=budget)
    assert 0 < stats.clip_ratio < 1
    assert stats.logprob_gap_max is None


@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_on_policy_gradients_and_no_gap(family, recompute, tmp_path):
    peer, model = make_pair(family, tmp_path)
    groups = sampled_groups(model, 0.6)
    stats = check_step(peer, model, groups, {"temperature": 0.6}, recompute=recompute)
    assert (stats.logprob_gap_max, stats.logprob_gap_mean) == (0, 0)
    # Each prompt is computed once, and no sequence's last token at all.
    lengths = [len(c.ids) - 1 for group in groups for c in group.completions]
    assert stats.computed_tokens == sum(len(group.prompt) for group in groups) + sum(lengths)


def test_completions_without_logprobs_count_as_on_policy(tmp_path):
    peer, model = make_pair("qwen3", tmp_path)
    groups = sampled_groups(model)
    for group in groups:
        group.completions[0].logprobs = []
    check_step(peer, model, groups, {"importance_sampling_level": "sequence"})


@pytest.mark.parametrize("advantage", [0.0, 1.0])
def test_the_gap_is_measured_and_not_assumed(advantage, tmp_path):
    _, model = make_pair("llama", tmp_path)
    group = next(model.sample([[1, 2]], n=2, max_tokens=4))
    for completion in group.completions:
        completion.advantage = advantage
    first, *rest = group.completions[1].logprobs
    group.completions[1].logprobs = [first - 0.25, *rest]
    trainer = _engine.Trainer(model)
    trainer.forward_backward_grpo([group], _engine.GrpoLoss(), measure_gap=True)
    stats = trainer.optim_step(0)
    assert (stats.logprob_gap_max, stats.logprob_gap_mean) == pytest.approx((0.25, 0.25 / 8), 1e-5)


def test_groups_without_advantage_cost_nothing_but_still_count(tmp_path):
    peer, model = make_pair("llama", tmp_path)
    groups = sampled_groups(model)
    for group in groups[1:]:
        for completion in group.completions:
            completion.advantage = 0
    stats = check_step(peer, model, groups, {})
    active = groups[0]
    assert stats.computed_tokens == len(active.prompt) + sum(
        len(c.ids) - 1 for c in active.completions
    )


def test_a_huge_gap_at_a_masked_token_changes_nothing(tmp_path):
    peer, model = make_pair("llama", tmp_path)
    groups = sampled_groups(model)
    disturb(groups)
    for completion in (c for g in groups for c in g.completions if c.finish_reason == "length"):
        completion.logprobs = [x - 200 for x in completion.logprobs]
        completion.ref_logprobs = [x + 200 for x in completion.ref_logprobs]
    stats = check_step(peer, model, groups, {"beta": 0.1, "mask_truncated_completions": True})
    assert stats.skipped is None


def test_sampling_follows_the_weights(tmp_path):
    _, model = make_pair("llama", tmp_path)
    prompts, options = random_ids([20, 20]), {"n": 2, "max_tokens": 8, "max_sequences": 1}
    unfinished = model.sample(prompts, **options)
    before = next(unfinished)
    trainer = _engine.Trainer(model)
    trainer.forward_backward([_engine.Example(prompts[0])])
    trainer.optim_step(1e-2)

    with pytest.raises(_engine.InputError, match="weights changed"):
        next(unfinished)
    model.save(tmp_path / "new")
    after = next(model.sample(prompts, **options))
    fresh = next(load(tmp_path / "new").sample(prompts, **options))
    assert (before.weight_version, after.weight_version) == (0, 1)
    assert after.completions[0].logprobs == fresh.completions[0].logprobs
    assert after.completions[0].logprobs != before.completions[0].logprobs
