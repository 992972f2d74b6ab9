"""GRPO's loss and gradients, judged by torch on the sequences laid out one by one."""

import random
from types import SimpleNamespace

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
from trl import GRPOTrainer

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


def distinct_prefixes(groups):
    rows = (group.prompt + c.ids for group in groups for c in group.completions)
    return len({tuple(ids[:end]) for ids in rows for end in range(1, len(ids))})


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
            sampled = torch.tensor(c.mask or [1] * len(c.ids)).bool()
            old = torch.tensor(c.logprobs) if c.logprobs else logp.detach()
            advantage = torch.tensor(c.advantages or [c.advantage] * len(c.ids))
            logp, old, advantage = logp[sampled], old[sampled], advantage[sampled]
            log_ratio = logp - old
            if settings.get("importance_sampling_level") == "sequence":
                log_ratio = log_ratio.mean().expand_as(logp)
            free = log_ratio.exp() * advantage
            bounded = log_ratio.exp().clamp(1 - low, 1 + high) * advantage
            d = torch.tensor(c.ref_logprobs)[sampled] - logp if beta else torch.zeros_like(logp)
            kls.append(d.exp() - d - 1)
            clipped.append(bounded < free)
            gain = torch.minimum(free, bounded)
            if settings.get("loss_type") == "cispo":
                cap = settings.get("epsilon_high", 5)
                gain = log_ratio.exp().clamp(max=cap).detach() * advantage * logp
                clipped[-1] = (log_ratio.exp() > cap) & (advantage > 0)
            if threshold := settings.get("off_policy_mask_threshold"):
                rows = (advantage[None], logp[None], old[None], torch.ones(1, len(logp)))
                gain = gain * GRPOTrainer.get_off_policy_mask(*rows, threshold)[0]
            losses.append(beta * kls[-1] - gain)
    loss = {
        "dapo": torch.cat(losses).mean(),
        "cispo": torch.cat(losses).mean(),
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


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": "cispo"},
        {"loss_type": "cispo", "epsilon_high": 1.1, "importance_sampling_level": "sequence"},
        {"loss_type": "cispo", "epsilon_high": 1.2, "off_policy_mask_threshold": 0.05},
        {"loss_type": "grpo", "off_policy_mask_threshold": 0.05, "beta": 0.1},
    ],
)
@pytest.mark.parametrize("by_token", [False, True])
def test_cispo_the_off_policy_mask_and_inputs_by_token(settings, by_token, tmp_path):
    peer, model = make_pair("llama", tmp_path)
    groups, rng = sampled_groups(model), random.Random(2)
    disturb(groups)
    for c in (c for group in groups for c in group.completions if by_token):
        c.mask = [True, *(rng.random() < 0.6 for _ in c.ids[1:])]
        c.advantages = [rng.gauss(0, 1) for _ in c.ids]
    check_step(peer, model, groups, settings, micro_batch_tokens=40)


@pytest.mark.parametrize("share", [0.2, 0.5, 0.93])
def test_the_tokens_of_highest_entropy_are_those_that_trl_keeps(share, tmp_path):
    groups = sampled_groups(make_pair("llama", tmp_path)[1])
    _engine.keep_top_entropy(groups, share)
    completions = [c for group in groups for c in group.completions]
    entropies = torch.tensor([[x for c in completions for x in c.entropy]])
    alone = SimpleNamespace(pad_across_processes=lambda x, **_: x, gather=lambda x: x)
    kept = GRPOTrainer.get_high_entropy_mask(
        SimpleNamespace(accelerator=alone), entropies, torch.ones_like(entropies), 1 - share
    )
    expected = kept[0] * torch.tensor([c.advantage for c in completions for _ in c.ids])
    assert [x for c in completions for x in c.advantages] == pytest.approx(expected.tolist())


def test_normalize_then_sum_standardises_each_function_and_then_the_batch():
    scores = torch.randn(2, 5, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    scores[0] *= 100
    scores[:, 3] = 1
    groups = [_engine.Group([1], [_engine.Completion([2])] * 4) for _ in range(5)]
    stats = _engine.assign_advantages(
        groups,
        scores.flatten(1).tolist(),
        weights=[1, 3],
        multi_objective_aggregation="normalize_then_sum",
    )
    own = (scores - scores.mean(2, keepdim=True)) / (scores.std(2, keepdim=True) + 1e-4)
    summed = (own[0] + 3 * own[1]).flatten()
    expected = (summed - summed.mean()) / (summed.std() + 1e-4)
    found = [c.advantage for group in groups for c in group.completions]
    assert found == pytest.approx(expected.tolist(), abs=1e-9)
    assert (stats.zero_std_share, stats.mean) == pytest.approx(
        (0.2, (scores[0] + 3 * scores[1]).mean().item())
    )


@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_on_policy_gradients_and_no_gap(family, recompute, tmp_path):
    peer, model = make_pair(family, tmp_path)
    groups = sampled_groups(model, 0.6)
    stats = check_step(peer, model, groups, {"temperature": 0.6}, recompute=recompute)
    assert (stats.logprob_gap_max, stats.logprob_gap_mean) == (0, 0)
    # In each of the two calls a prefix is computed once, and no sequence's last token at all.
    assert stats.computed_tokens == distinct_prefixes(groups[:1]) + distinct_prefixes(groups[1:])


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
    assert stats.computed_tokens == distinct_prefixes(groups[:1])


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
