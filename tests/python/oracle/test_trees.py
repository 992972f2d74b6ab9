"""Rows that share prefixes at any depth, judged by torch on the rows one by one."""

import math
import random

import pytest
import torch
from samples import GLM
from tiny_models import (
    VOCAB,
    assert_same_gradients,
    gradients,
    load,
    make_pair,
    peer_gradients,
    peer_logprobs,
)
from treadle import Example, InputError, Source, Trainer, _engine

pytestmark = pytest.mark.quick


def random_tree(rng, depth, prefix=()):
    """Its leaves' paths, and some that end on the way. Some siblings are equal."""
    path = [*prefix, *rng.choices(range(3, VOCAB), k=rng.randint(1, 5))]
    rows = [path] * (rng.randint(1, 2) if depth == 1 else rng.random() < 0.3)
    for child in range(rng.randint(1, 3) if depth > 1 else 0):
        rows += random_tree(rng, rng.randint(1, depth - 1) if child else depth - 1, path)
    return rows


def random_examples(seed, depth=6):
    rng = random.Random(seed)
    rows = random_tree(rng, depth) + random_tree(rng, 2)
    rng.shuffle(rows)
    return [
        Example(
            ids,
            labels=[token if rng.random() < 0.7 else -100 for token in ids],
            weights=[rng.gauss(0, 1) for _ in ids],
        )
        for ids in rows
    ]


def target_logprobs(peer, example):
    return peer_logprobs(peer, list(example.ids))[torch.tensor(example.labels[1:]) != -100]


def distinct_tokens(examples):
    """Those that some target depends on, each known by its prefix."""
    return {
        tuple(example.ids[: length + 1])
        for example in examples
        for place, label in enumerate(example.labels)
        for length in range(place * (label != -100))
    }


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", ["llama", "qwen3.5", "gemma4", "gpt-oss", "lfm2", "glm"])
def test_a_tree_has_the_gradient_of_its_rows_and_computes_each_token_once(family, seed, tmp_path):
    peer, model = make_pair(family, tmp_path)
    examples = random_examples(seed, depth=6 - seed % 3)
    terms = [
        -target_logprobs(peer, e) * torch.tensor(e.weights[1:])[torch.tensor(e.labels[1:]) != -100]
        for e in examples
        if len(e.ids) > 1
    ]
    (loss := torch.cat(terms).mean()).backward()
    distinct = len(distinct_tokens(examples))
    for budget in (distinct, 25):
        trainer = Trainer(model, micro_batch_tokens=budget)
        trainer.forward_backward(examples)
        assert_same_gradients(gradients(trainer), peer_gradients(peer))
        stats = trainer.optim_step(0)
        assert stats.loss == pytest.approx(loss.item(), abs=1e-4)
        assert stats.computed_tokens == distinct or budget < distinct


@pytest.mark.parametrize("seed", range(3))
def test_auxiliary_losses_count_a_shared_token_by_its_multiplicity(seed):
    losses = {f"{name}_loss_weight": 0.3 for name in ("mtp", "indexer", "balance")}
    config = GLM | {"vocab_size": VOCAB, "num_nextn_predict_layers": 1}
    source, found = Source(config=config, **losses), []
    for budget in (1, 4096):  # At 1, each row is alone in its micro-batch.
        trainer = Trainer(source.load(), micro_batch_tokens=budget)
        trainer.forward_backward(random_examples(seed))
        found.append((gradients(trainer), trainer.optim_step(0)))
    (expected, apart), (actual, merged) = found
    assert_same_gradients(actual, expected)
    assert merged.auxiliary_losses == pytest.approx(apart.auxiliary_losses, rel=1e-5)
    assert merged.computed_tokens < apart.computed_tokens


def contrast(logprobs):
    """Of all the rows at once, so that no weight for a target is known before the forward pass."""
    sums = torch.stack([own.sum() / 10 for own in logprobs[1:]])
    return sums.logsumexp(0) - sums[0] + sum(own.exp().sum() for own in logprobs[2:])


@pytest.mark.parametrize("budget", [20, 4096])
def test_a_custom_loss_has_autograds_gradient_undivided(budget, tmp_path):
    peer, model = make_pair("qwen3", tmp_path)
    calls = [
        [Example(e.ids, e.labels) for e in random_examples(s) if len(e.ids) > 1] for s in (0, 1)
    ]
    (loss := sum(contrast([target_logprobs(peer, e) for e in own]) for own in calls)).backward()
    trainer = Trainer(model, micro_batch_tokens=budget)
    with torch.no_grad():
        for own in calls:
            trainer.forward_backward_custom(own, contrast)
    assert_same_gradients(gradients(trainer), peer_gradients(peer))
    assert trainer.optim_step(0).loss == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda logprobs: logprobs[0], r"a scalar, not the shape \(3,\)"),
        (lambda logprobs: 1.0, "a torch scalar, not 1.0"),
        (lambda logprobs: logprobs[0].sum() * math.nan, "returned nan"),
        (lambda logprobs: logprobs[0].sum().detach(), "does not depend"),
        (
            lambda logprobs: (0 * logprobs[0]).sqrt().sum(),
            "gradients of the loss that are not finite",
        ),
    ],
)
def test_a_bad_custom_loss_is_refused_and_leaves_the_step_as_it_was(loss, message, tmp_path):
    make_pair("llama", tmp_path)
    trainer, rows = Trainer(load(tmp_path)), [Example([1, 2, 3, 4])]
    trainer.forward_backward_custom(rows, lambda logprobs: -logprobs[0].sum())
    before = trainer._gradients()
    with pytest.raises(InputError, match=message):
        trainer.forward_backward_custom(rows, loss)
    assert trainer._gradients() == before
    assert trainer.optim_step(1e-3).target_tokens == 3


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (Example([1, 2, 3], weights=[1, 1]), "3 tokens and 2 weights"),
        (Example([1, 2], weights=[1, math.inf]), "weights that are not finite"),
    ],
)
def test_weights_that_do_not_fit_are_refused(row, message, tmp_path):
    with pytest.raises(InputError, match=message):
        _engine.evaluate(make_pair("llama", tmp_path)[1], [row])
