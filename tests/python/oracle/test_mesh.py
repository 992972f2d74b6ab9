"""Every axis of the mesh, held to one process, which the other tests hold to transformers."""

import json
import math
import random

import pytest
import torch
from ranks import Case, check_training, layout_of, rows_of, train
from tiny_models import assert_identical, edit, export, gradients, random_ids, tensors_in
from treadle import _engine

# The second step leaves some replicas without a row.
STEPS = [rows_of([4, 60, 17, 33, 9, 2, 25]), rows_of([31], 1), rows_of([14, 15, 16, 45], 2)]
AXES = ["dp=2", "dp=3", "tp=2", "tp=3", "cp=2", "cp=3", "dp=2 tp=2 cp=2", "dp=2 tp=3"]
EXPERTS = ["dp=2 ep=2", "dp=3 ep=3", "cp=3 ep=3 tp=2", "dp=4 cp=2 ep=4", "dp=2 cp=2 tp=2 ep=2"]
OTHERS = [
    *(
        (name, "dp=2 tp=2 cp=2")
        for name in ("llama", "llama-biased", "qwen2", "gpt2", "dense-lora")
    ),
    *((name, "cp=2 tp=2 pp=2 ep=2") for name in ("qwen3-moe", "deepseek", "glm-lora")),
    *((name, "dp=2 tp=2 pp=2") for name in ("qwen3.5", "qwen3.5-lora")),
    ("qwen3.5-moe", "dp=2 tp=2 pp=2 ep=2"),
    *(
        (name, "cp=2 tp=2 pp=2 ep=2")
        for name in ("gemma4-moe", "gpt-oss", "gpt-oss-lora", "glm4-moe")
    ),
    *((name, "cp=2 tp=2 pp=2") for name in ("gemma3", "lfm2", "olmo3", "phi3-lora")),
    *((name, "cp=2 tp=2") for name in ("mistral", "ministral3", "phi3", "smollm3")),
    ("gemma4", "cp=2 tp=2 pp=2 layout=Ett|tttL"),
    ("gemma4", "dp=2 pp=2 schedule=zbv"),
]


@pytest.mark.parametrize(
    ("name", "layout"), [("dense", a) for a in AXES] + [("glm", a) for a in AXES + EXPERTS] + OTHERS
)
def test_three_steps_equal_one_process(cases, tmp_path, name, layout):
    check_training(cases(name), layout_of(layout), STEPS, tmp_path, "sft")


def test_recomputing_repeats_the_collectives(cases, tmp_path):
    layout = layout_of("cp=2 tp=2 ep=2")
    check_training(cases("glm"), layout, STEPS, tmp_path, "sft", recompute="full")


def test_the_reference_kernels_shard_too(cases, tmp_path):
    case = cases("glm")
    expected = train(case.load(), STEPS[:1], tmp_path)[0].stats
    layout = layout_of("cp=2 tp=2 ep=2")
    by_rank = case.run(
        layout, lambda model, _: train(model, STEPS[:1], tmp_path), kernels="reference"
    )
    assert by_rank[0][0].stats.grad_norm == pytest.approx(expected.grad_norm, rel=2e-5)


@pytest.mark.parametrize("layout", ["", "dp=2", "tp=2 cp=2 ep=2"])
def test_the_simplifier_changes_no_bit(cases, tmp_path, layout):
    for simplify in (True, False):
        out = tmp_path / str(simplify)
        settings = layout_of(layout) | {"simplify": simplify}
        cases("glm").run(settings, lambda model, _, out=out: train(model, STEPS, out))
    assert_identical(tensors_in(tmp_path / "False"), tensors_in(tmp_path / "True"))


def test_a_step_may_come_in_several_calls(cases, tmp_path):
    def in_two_calls(trainer, rows, last):
        trainer.forward_backward(rows[:1])
        trainer.forward_backward(rows[1:])

    layout = layout_of("dp=2 pp=2")
    check_training(cases("dense"), layout, STEPS, tmp_path, "two calls", in_two_calls)


def test_no_rows_may_follow_the_last(cases):
    trainer = _engine.Trainer(cases("dense").load())
    trainer.forward_backward(STEPS[0], last=True)
    with pytest.raises(_engine.InputError, match="optim_step must follow"):
        trainer.forward_backward(STEPS[1])
    assert trainer.optim_step(0).tokens == sum(len(row.ids) for row in STEPS[0])


def test_buckets_that_leave_during_the_backward_pass_hold_whole_gradients(cases, tmp_path):
    """Its gradients fill several buckets."""
    config = {"model_type": "llama", "vocab_size": 97, "hidden_size": 512, "num_hidden_layers": 6}
    config |= {"intermediate_size": 2049, "num_attention_heads": 4, "tie_word_embeddings": True}
    (folder := tmp_path / "wide").mkdir()
    _engine.Model.random(json.dumps(config)).save(folder)
    check_training(Case(folder, None), {"dp": 2}, [rows_of([9, 8, 35, 36])], tmp_path, "wide")


def sample(model, **options):
    prompts = random_ids([5, 21, 1, 14, 30])
    settings = {"n": 3, "max_tokens": 9, "stop_tokens": range(12), "micro_batch_tokens": 16}
    return sorted(model.sample(prompts, first_index=7, **settings | options), key=lambda g: g.index)


def contents(groups):
    return [(g.index, g.prompt, [c.ids for c in g.completions]) for g in groups]


def logprobs(groups):
    return [[c.logprobs for c in g.completions] for g in groups]


def flat(nested):
    return [x for group in nested for completion in group for x in completion]


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("dense", "dp=2 pp=2"),
        ("dense", "tp=3 cp=2"),
        ("gpt2", "tp=4 dp=2"),
        ("qwen3.5", "tp=2 pp=2"),
        ("qwen3.5-moe", "dp=2 ep=2 pp=3"),
        ("gemma4", "tp=2 pp=2 layout=Ettt|ttL"),
        ("gpt-oss", "tp=2 dp=2 ep=2"),
        ("lfm2", "tp=2 cp=2"),
        ("olmo3", "tp=2"),
        ("glm", "dp=2 cp=2 ep=4 pp=2 schedule=zbv"),
        ("glm", "tp=3 dp=2 ep=2"),
        ("glm", "dp=6 ep=3"),
    ],
)
def test_sampling_equals_one_process_and_agrees_with_scoring(cases, name, layout):
    def work(model, _):
        groups = sample(model, temperature=0.8)
        return groups, model.score_completions(groups, temperature=0.8, micro_batch_tokens=40)

    expected = sample(cases(name).load(), temperature=0.8)
    for groups, scored in cases(name).run(layout_of(layout), work):
        assert contents(groups) == contents(expected)
        assert scored == logprobs(groups)
        bound = 1e-4 if "tp" in layout else 0
        assert flat(scored) == pytest.approx(flat(logprobs(expected)), rel=0, abs=bound)


def test_a_large_sum_over_tp_rounds_as_a_small_one_does(cases):
    def work(model, _):
        rows = random_ids([67] * 11)
        return model.score(rows), model.score(rows, micro_batch_tokens=1)

    for together, apart in cases("dense").run({"tp": 3}, work):
        assert together == apart


@pytest.mark.parametrize("layout", ["cp=4 pp=2 ep=2", "dp=3 pp=2 schedule=dualpipe_v"])
def test_there_may_be_more_ranks_than_tokens(cases, tmp_path, layout):
    def work(model, _):
        return model.score([[], [1], [1, 2]] * 9), model.score([]), list(model.sample([]))

    case = cases("glm")
    assert case.run(layout_of(layout), work)[-1] == work(case.load(), 0)
    check_training(case, layout_of(layout), [rows_of([0, 2, 1]), []], tmp_path, "tiny")


def groups_to_train(model, seed):
    rng, groups = random.Random(seed), sample(model, seed=seed)
    for completion in (c for group in groups for c in group.completions):
        completion.advantage = rng.gauss(0, 1)
        completion.ref_logprobs = [x + rng.gauss(0, 0.3) for x in completion.logprobs]
        completion.logprobs = [x + rng.gauss(0, 0.2) for x in completion.logprobs]
    return groups[: 1 if seed == 1 else None]


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize(
    ("name", "layout"),
    [("dense", "dp=2 cp=3"), ("dense", "tp=2 pp=2"), ("glm", "dp=2 cp=2 pp=2 ep=2")],
)
def test_grpo_equals_one_process(cases, tmp_path, name, layout, level):
    case = cases(name)
    steps = [groups_to_train(case.load(), seed) for seed in range(3)]
    loss = _engine.GrpoLoss(beta=0.1, importance_sampling_level=level, loss_type="grpo")

    def feed(trainer, groups, last):
        trainer.forward_backward_grpo(groups, loss, last=last)

    ours = check_training(case, layout_of(layout), steps, tmp_path, level, feed)[-1][0].stats
    theirs = case.expected[level][0][0].stats
    for metric in ("kl", "clip_ratio", "entropy", "logprob_gap_max", "logprob_gap_mean"):
        assert getattr(ours, metric) == pytest.approx(getattr(theirs, metric), rel=1e-4), metric


@pytest.mark.parametrize("advantage", [0, 1])
def test_the_gap_is_measured_and_zero_across_ranks(cases, advantage):
    def work(model, _):
        groups, trainer = sample(model), _engine.Trainer(model)
        groups[1].completions[0].advantage = advantage
        trainer.forward_backward_grpo(groups, _engine.GrpoLoss(), measure_gap=True, last=True)
        return trainer.optim_step(0).logprob_gap_max

    assert cases("qwen3-moe").run(layout_of("dp=2 cp=2 tp=2 ep=2"), work) == [0] * 8


def test_a_step_without_targets_changes_nothing_on_any_rank(cases):
    def work(model, _):
        trainer = _engine.Trainer(model)
        trainer.forward_backward([_engine.Example([1, 2, 3], [-100] * 3)], last=True)
        return trainer.optim_step(1).skipped, model.version

    assert set(cases("glm").run(layout_of("dp=2 pp=2"), work)) == {("no_targets", 0)}


@pytest.mark.parametrize("name", ["dense", "glm"])
def test_a_cp_rank_with_only_prompt_tokens_adds_nothing(cases, tmp_path, name):
    (ids,) = random_ids([90])
    one_target, none = (_engine.Example(ids, [-100] * 89 + [last]) for last in (ids[-1], -100))
    by_rank = check_training(cases(name), {"cp": 3}, [[one_target], [none]], tmp_path, "prompt")
    assert {steps[1].stats.skipped for steps in by_rank} == {"no_targets"}


@pytest.mark.parametrize(
    ("name", "layout"), [("dense", "dp=2 tp=2 pp=2"), ("glm", "dp=2 cp=2 tp=2 ep=2")]
)
def test_copies_of_a_weight_stay_identical_under_clipping(cases, tmp_path, name, layout):
    """A save takes one copy of each, so a model that loads it has no others."""
    rows = random_ids([40] * 8)

    def work(model, _):
        assert min(step.stats.grad_norm for step in train(model, STEPS, tmp_path)) > 0.05
        return model.score(rows, micro_batch_tokens=40)

    trained = cases(name).run(layout_of(layout), work)
    saved = Case(tmp_path, cases(name).tuning)
    assert trained == saved.run(
        layout_of(layout), lambda m, _: m.score(rows, micro_batch_tokens=40)
    )


def edited(case, folder, change):
    folder.mkdir()
    case.load().save(folder)
    edit(folder, change)
    return Case(folder, case.tuning)


def test_nan_on_one_rank_withholds_every_ranks_update(cases, tmp_path):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][5] = math.nan
        return tensors

    def work(model, _):
        trainer, skipped = _engine.Trainer(model), []
        for first in (5, 6):
            trainer.forward_backward([_engine.Example([first, 7, 8]), _engine.Example([9, 8, 7])])
            skipped.append(trainer.optim_step(1e-3).skipped)
        return (*skipped, model.version)

    case = edited(cases("qwen2"), tmp_path / "nan", poison)
    assert set(case.run(layout_of("dp=2 pp=2"), work)) == {("non_finite", None, 1)}


def test_experts_without_tokens_get_exactly_no_gradient(cases, tmp_path):
    def favour_two(tensors):
        for name in (name for name in tensors if name.endswith("correction_bias")):
            tensors[name][:2] = 10
        return tensors

    case = edited(cases("glm"), tmp_path / "lopsided", favour_two)
    layout = layout_of("dp=3 ep=3")
    step = case.run(layout, lambda model, _: train(model, STEPS, tmp_path, watched=2))[0][2]
    routed = {k: g for k, g in step.gradients.items() if ".experts." in k}
    assert {k.split(".")[5] for k, g in routed.items() if g.any()} == {"0", "1"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["glm", "gpt2", "glm-lora"])
def test_a_checkpoint_is_the_same_under_any_layout(cases, tmp_path, name, dtype):
    first, second = tmp_path / "first", tmp_path / "second"

    def save(model, _):
        trainer = _engine.Trainer(model)
        trainer.forward_backward(STEPS[0])
        trainer.optim_step(1e-2)
        trainer.save_state(first)
        trainer.forward_backward(STEPS[2])
        return trainer.optim_step(1e-2).loss

    def resume(model, _):
        trainer = _engine.Trainer(model)
        trainer.load_state(first)
        trainer.save_state(second)
        trainer.forward_backward(STEPS[2])
        return trainer.optim_step(1e-2).loss

    experts = " ep=2" * ("glm" in name)
    loss = cases(name).run(layout_of("dp=2 tp=2" + experts), save, dtype=dtype)[0]
    resumed = Case(first, cases(name).tuning).run(layout_of("cp=3 pp=2"), resume, dtype=dtype)
    assert resumed[0] == pytest.approx(loss, abs=1e-5)
    for file in first.rglob("*.safetensors"):
        assert (second / file.relative_to(first)).read_bytes() == file.read_bytes()

    Case(first, cases(name).tuning).load().save(tmp_path / "loaded")
    export(first, tmp_path / "exported")
    assert_identical(tensors_in(tmp_path / "exported"), tensors_in(tmp_path / "loaded"))


def test_random_weights_do_not_depend_on_the_layout(cases, tmp_path, monkeypatch):
    case = Case(cases("glm").folder, cases("glm").tuning)
    config = (case.folder / "config.json").read_text()
    monkeypatch.setattr(
        case, "load", lambda **k: _engine.Model.random(config, tuning=case.tuning, **k)
    )
    case.load().save(tmp_path / "one")
    case.run(layout_of("tp=2 dp=2 ep=2 pp=2"), lambda model, _: model.save(tmp_path / "many"))
    assert_identical(tensors_in(tmp_path / "many"), tensors_in(tmp_path / "one"))


def test_replicas_divide_the_optimizers_state(cases):
    def work(model, _):
        return _engine.Trainer(model).optimizer_bytes

    case = cases("dense")
    (whole,) = case.run({}, work, dtype="bfloat16")
    assert case.run({"dp": 2}, work, dtype="bfloat16") == [whole / 2] * 2


@pytest.mark.parametrize(
    ("name", "layout", "message"),
    [
        ("dense", "tp=4", r"tp=4 does not divide the 6 heads .*use one of 1, 2, 3, 6$"),
        ("dense", "dp=2 ep=2", "has no experts"),
        ("glm", "dp=8 ep=8", r"12 experts .*use one of 1, 2, 4$"),
        ("glm", "dp=3 ep=2", r"dp x cp = 3; use one of 1, 3$"),
        ("dense", "dp=0", "parallel.dp=0 must be above 0"),
        ("dense", "dp=60000 cp=60000", "above the limit"),
        ("dense", "pp=2 layout=Et*2|t*2L", "parallel.layout"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_those_that_would(cases, name, layout, message):
    with pytest.raises(_engine.InputError, match=message):
        cases(name).run(layout_of(layout), None)


def test_a_layout_needs_its_groups(cases):
    with pytest.raises(_engine.InputError, match="lacks the process group"):
        cases("dense").load(parallel=_engine.Parallel(dp=2))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["glm", "glm-lora"])
def test_weights_cross_between_layouts_bit_for_bit(cases, tmp_path, name, dtype):
    size, rows = 5_000, random_ids([20])

    def save(model, folder):
        model.save_adapters(folder) if "lora" in name else model.save(folder, dtype=dtype)

    def read(model, rank):
        train(model, STEPS[:1], tmp_path)
        buckets = [bytearray(length) for length in model.weight_buckets(size)]
        for index, bucket in enumerate(buckets):
            model.read_weights(size, index, None if rank else bucket)
        save(model, tmp_path / "actor")
        return buckets, model.score(rows)

    def write(model, _):
        before, unfinished = model.score(rows), model.sample(rows)
        for index, bucket in list(enumerate(buckets))[:0:-1]:
            model.write_weights(size, index, bytes(bucket))
        with pytest.raises(_engine.InputError, match="being replaced"):
            model.score(rows)
        with pytest.raises(_engine.InputError, match=r"bucket 0 .* not been written"):
            model.commit_weights(5)
        with pytest.raises(_engine.InputError, match="its buffer 8"):
            model.write_weights(size, 0, bytes(8))
        model.write_weights(size, 0, buckets[0])
        model.commit_weights(5)
        with pytest.raises(_engine.InputError, match="weights changed"):
            next(unfinished)
        save(model, tmp_path / "sampler")
        return model.version, before == scores, model.score(rows)

    buckets, scores = cases(name).run(layout_of("tp=2 pp=2 dp=2 ep=2"), read, dtype=dtype)[0]
    written = cases(name).run(layout_of("tp=2 cp=4 ep=4"), write, dtype=dtype)
    assert written == [(5, False, scores)] * 8
    for file in (tmp_path / "actor").glob("*.safetensors"):  # A router's bias is there in fp32.
        assert (tmp_path / "sampler" / file.name).read_bytes() == file.read_bytes()


def test_training_replays_the_samplers_experts(cases, tmp_path):
    def scramble_biases(tensors):
        return {
            k: v.flip(0) * 5 if k.endswith("correction_bias") else v for k, v in tensors.items()
        }

    def work(model, _):
        trainer = _engine.Trainer(model, micro_batch_tokens=40, recompute="full")
        trainer.forward_backward_grpo(groups, _engine.GrpoLoss())
        return gradients(trainer), trainer.optim_step(0).logprob_gap_max

    case = Case(cases("glm").folder, None)
    groups = case.run(layout_of("dp=2 pp=2"), lambda m, _: sample(m, record_routing=True))[-1]
    for completion in (c for group in groups for c in group.completions):
        completion.advantage = 1
    # A bias acts on the choice alone.
    other = edited(case, tmp_path / "other", scramble_biases)
    replayed, gap = other.run(layout_of("cp=2 pp=2 ep=2"), work)[0]
    assert gap == 0

    groups[0].routing = groups[0].routing[:-2]
    with pytest.raises(_engine.InputError, match="group 0 has a routing of"):
        work(other.load(), 0)
    groups[0].routing += b"\xff\x7f"
    with pytest.raises(_engine.InputError, match="no choice among 12 experts"):
        work(other.load(), 0)
    for group in groups:
        group.routing = b""
    assert work(other.load(), 0)[1] > 0.01
    torch.testing.assert_close(replayed, work(case.load(), 0)[0], rtol=1e-4, atol=1e-6)
