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
BF16_SETS = [name for name in _engine.kernel_sets("bfloat16") if name not in _engine.kernel_sets()]
STEPS = [rows_of([4, 45, 17, 9, 2, 25]), rows_of([31], 1)]


@pytest.fixture
def pretend(cases):
    """A process's first training call waits once more, so no test that counts waits may take it."""
    pretend_device()
    model = cases("dense").load(device=PRETEND, dtype="bfloat16")
    _engine.Trainer(model).forward_backward(STEPS[1])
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


def request_for(prompt, seed=0):
    counts = dict.fromkeys(
        ["top_k", "min_p", "step", "index", "member", "first_token", "affinity"], 0
    )
    own = {"prompt": prompt, "max_tokens": 8, "seed": seed, "stop_tokens": []}
    return counts | own | {"temperature": 1, "top_p": 1}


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
    assert_near_fp32(*make_pair(family, tmp_path, options={"device": device, "dtype": "bfloat16"}))


@pytest.mark.parametrize("kernels", BF16_SETS)
@pytest.mark.parametrize("family", FAMILIES)
def test_so_are_the_processors_bf16_units(family, kernels, tmp_path):
    options = {"kernels": kernels, "dtype": "bfloat16"}
    assert assert_near_fp32(*make_pair(family, tmp_path, options=options)).logprob_gap_max == 0
    with pytest.raises(_engine.InputError, match=r"model\.dtype=bfloat16"):
        load(tmp_path, kernels=kernels)


def assert_near_fp32(peer, model):
    narrow = copy.deepcopy(peer).bfloat16()
    narrow.set_experts_implementation("eager")  # Its grouped products refuse these widths.
    groups = sample(model, record_routing=True)
    (logprobs, expected), (their_logprobs, theirs) = (peer_step(p, groups) for p in (peer, narrow))
    ours, stats = grpo_gradients(model, groups)

    their_error = float((their_logprobs - logprobs).abs().mean())
    assert 0 < float((sampled_logprobs(groups) - logprobs).abs().mean()) < 2 * their_error
    assert stats.logprob_gap_mean < their_error
    assert distance(ours, expected) < 2 * distance(theirs, expected)
    return stats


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


@pytest.mark.parametrize("name", ["glm", "glm-lora", "dense-lora", "dense-nf4"])
def test_bf16_training_stays_near_the_cpus(device, cases, name, tmp_path):
    """With the auxiliary losses, adapters, and layers computed again."""
    in_fp32 = _engine.kernel_sets()[0]
    expected = train(cases(name).load(dtype="bfloat16", kernels=in_fp32), STEPS, tmp_path)
    model = cases(name).load(device=device, dtype="bfloat16")
    for ours, theirs in zip(train(model, STEPS, tmp_path, recompute="full"), expected, strict=True):
        assert ours.stats.loss == pytest.approx(theirs.stats.loss, rel=0.01)
        assert ours.stats.grad_norm == pytest.approx(theirs.stats.grad_norm, rel=0.1)


def test_packed_experts_train_as_on_the_cpu(device, cases, tmp_path):
    expected = train(cases("glm-nf4").load(), STEPS, tmp_path)
    model = cases("glm-nf4").load(device=device, dtype="float32")
    for ours, theirs in zip(train(model, STEPS, tmp_path), expected, strict=True):
        assert ours.stats.loss == pytest.approx(theirs.stats.loss, rel=1e-4)
        assert ours.stats.grad_norm == pytest.approx(theirs.stats.grad_norm, rel=1e-4)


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


@pytest.mark.parametrize("layout", ["dp=3 fsdp=1", "tp=2 pp=2", "dp=2 tp=2 ep=2"])
def test_weights_pass_between_any_layouts_without_the_host(pretend, cases, layout):
    case, options, size = cases("glm"), {"device": pretend, "dtype": "bfloat16"}, 4096
    stalls, rows = pretend_device().pretend_take_stalls, random_ids([20])

    def gather(model, rank):
        trainer = _engine.Trainer(model)
        trainer.forward_backward(STEPS[1])
        trainer.optim_step(1e-2)
        for index, length in enumerate(sizes := model.weight_buckets(size)):
            if rank == 0:
                by_host.append(bytearray(length))
            model.read_weights(size, index, None if rank else by_host[-1])
        stalls()
        buckets = [model.gather_weights(size, index) for index in range(len(sizes))]
        assert stalls() == 0
        return buckets

    def score_with(buckets):
        def work(model, _):
            stalls()
            for index, bucket in enumerate(buckets):
                model.write_weights(size, index, bucket)
            model.commit_weights(1)
            return stalls(), model.score(rows)

        return case.run(layout_of("tp=3"), work, **options)[0]

    by_host = []
    waits, scores = score_with(case.run(layout_of(layout), gather, **options)[0])
    assert waits == 0
    assert_identical(scores, score_with(by_host)[1])
    assert scores != case.run(layout_of("tp=3"), lambda m, _: m.score(rows), **options)[0]


def dpo(model, trainer, _):
    rows = rows_of([14, 9, 20, 6])
    pairs = [_engine.Pair(*rows[i : i + 2], -30.0, -15.0) for i in (0, 2)]
    return lambda: trainer.forward_backward(pairs, _engine.DpoLoss(beta=0.01))


def distill(model, trainer, cases):
    teacher, groups = cases("qwen2"), sample(cases("dense").load())
    config = (teacher.folder / "config.json").read_text()
    model.load_teacher_head(teacher.folder, config)
    scorer = teacher.load(device=model.device, dtype="bfloat16")
    groups, loss = scorer.with_teacher_states(groups), _engine.DistillLoss(scorer.info, beta=0.5)
    return lambda: trainer.forward_backward(groups, loss)


def own_loss(model, trainer, _):
    return lambda: trainer.forward_backward_custom(STEPS[0], lambda rows: torch.cat(rows).std())


@pytest.mark.parametrize("objective", [dpo, distill, own_loss])
def test_each_objective_stays_near_the_cpus_and_waits_after_its_last_micro_batch(
    device, cases, objective
):
    def step(place):
        model = cases("dense").load(device=place, dtype="bfloat16")
        trainer = _engine.Trainer(model, micro_batch_tokens=24)
        feed = objective(model, trainer, cases)
        if place == PRETEND:
            pretend_device().pretend_take_stalls()
        feed()
        if place == PRETEND:  # A loss of the user's own needs the log-probs first.
            assert pretend_device().pretend_take_stalls() == (2 if objective is own_loss else 1)
        return gradients(trainer), trainer.optim_step(0).loss

    (ours, loss), (expected, wanted) = step(device), step("cpu")
    assert loss == pytest.approx(wanted, rel=0.02)
    assert distance(ours, expected) < 0.1


def test_requests_that_join_a_running_sampler_draw_what_they_would_on_the_cpu(device, cases):
    def drawn(model):
        sampler, prompts, draws = model.sampler(micro_batch_tokens=16), random_ids([9, 30, 4]), []
        for step in range(14):
            number, turn = divmod(step, 3)
            joins = turn == 0 and number < len(prompts)
            request = request_for(prompts[number], seed=number) if joins else {}
            draws += sampler.advance([(number, request)] if joins else [], [0] * (step == 5))
        return [draw[:2] for draw in draws], [draw[2] for draw in draws]

    for name in ("gpt-oss", "qwen3.5"):
        options = {"device": device, "dtype": "float32"}
        ours, theirs = drawn(cases(name).load(**options)), drawn(cases(name).load())
        assert ours[0] == theirs[0]
        assert ours[1] == pytest.approx(theirs[1], abs=1e-4)


@pytest.mark.parametrize(
    "name", ["dense", "glm", "deepseek", "qwen3.5", "gemma4", "gpt-oss", "lfm2", "glm-nf4"]
)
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
    sampler, requests = model.sampler(), list(enumerate(map(request_for, random_ids([5, 9]))))
    for step in range(6):
        sampler.advance([] if step else requests, [])
    assert stalls() == 6


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *[("dense", layout) for layout in ("dp=3", "tp=3", "dp=2 tp=2 fsdp=1")],
        ("glm", "cp=2 pp=2 ep=2 schedule=zbv"),
        ("dense-nf4", "dp=2 fsdp=1"),
    ],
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


def test_gathering_shared_out_weights_makes_the_host_wait_no_more(pretend, cases):
    def waits(model, _):
        trainer = _engine.Trainer(model, micro_batch_tokens=24, recompute="full")
        trainer.forward_backward(STEPS[1])  # The first call also sets up.
        pretend_device().pretend_take_stalls()
        trainer.forward_backward(STEPS[0])
        return pretend_device().pretend_take_stalls()

    options = {"device": pretend, "dtype": "bfloat16"}
    assert cases("dense").run(layout_of("dp=2 fsdp=1"), waits, **options) == [1, 1]


@pytest.mark.parametrize(
    ("name", "layout"), [("glm", "dp=2 tp=2 pp=2 ep=2"), ("deepseek", "tp=2 cp=2 fsdp=1")]
)
def test_ranks_in_bf16_stay_near_one_device(pretend, cases, tmp_path, name, layout):
    options, case = {"device": pretend, "dtype": "bfloat16"}, cases(name)
    expected = train(case.load(**options), STEPS[:1], tmp_path)[0].stats
    layout = layout_of(layout)
    stats = case.run(layout, lambda m, _: train(m, STEPS[:1], tmp_path), **options)[0][0].stats
    assert stats.loss == pytest.approx(expected.loss, rel=0.01)
    assert stats.grad_norm == pytest.approx(expected.grad_norm, rel=0.1)
