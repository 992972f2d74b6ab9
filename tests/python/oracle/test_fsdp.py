"""Sharded weights beside every other axis, held to one process."""

import pytest
from ranks import Case, check_training, layout_of
from test_mesh import STEPS, contents, flat, logprobs, sample
from tiny_models import assert_identical, tensors_in
from treadle import _engine

BESIDE = ["dp=2", "dp=3", "cp=3", "dp=2 tp=2", "dp=3 cp=2", "dp=3 pp=2", "dp=2 pp=2 schedule=zbv"]


def sharded(layout):
    return layout_of(layout) | {"fsdp": True}


@pytest.mark.parametrize(
    ("name", "layout"),
    [(name, layout) for name in ("dense", "glm") for layout in BESIDE]
    + [
        ("glm", "dp=2 ep=2"),
        ("glm", "dp=3 cp=2 ep=3"),
        ("glm", "dp=2 cp=2 tp=2 ep=2"),
        ("glm-lora", "dp=3"),
        ("gpt2", "dp=3 pp=2"),
        ("gpt-oss", "dp=3 tp=2"),
        ("qwen3.5-moe", "dp=2"),
        ("dense-nf4", "dp=3 tp=2"),
        ("glm-nf4", "dp=2 cp=2 ep=2"),
    ],
)
def test_three_steps_equal_one_process(cases, tmp_path, name, layout):
    check_training(cases(name), sharded(layout), STEPS, tmp_path, "sft")


@pytest.mark.parametrize("name", ["dense", "glm", "glm-nf4"])
def test_recomputing_gathers_again(cases, tmp_path, name):
    check_training(cases(name), sharded("dp=3"), STEPS, tmp_path, "sft", recompute="full")


@pytest.mark.parametrize(
    ("name", "layout"), [("dense", "dp=3 pp=2"), ("glm", "dp=2 cp=2 ep=2"), ("dense-nf4", "dp=3")]
)
def test_sampling_follows_the_updates_and_has_no_gap(cases, name, layout):
    def work(model, _):
        trainer, seen = _engine.Trainer(model), []
        for _ in range(2):
            seen.append(groups := sample(model))
            groups[0].completions[0].advantage = 1
            trainer.forward_backward_grpo(groups, _engine.GrpoLoss(), measure_gap=True)
            assert trainer.optim_step(1e-2).logprob_gap_max == 0
        return seen

    expected = work(cases(name).load(), 0)
    first, second = cases(name).run(sharded(layout), work)[-1]
    assert (contents(first), logprobs(first)) == (contents(expected[0]), logprobs(expected[0]))
    assert flat(logprobs(second)) != flat(logprobs(first))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_checkpoint_passes_between_sharded_and_other_layouts(cases, tmp_path, dtype):
    def save(model, _):
        trainer = _engine.Trainer(model)
        trainer.forward_backward(STEPS[0])
        trainer.optim_step(1e-2)
        trainer.save_state(tmp_path / "0")

    cases("glm").run(sharded("dp=3"), save, dtype=dtype)
    for number, layout in enumerate([layout_of("tp=2"), sharded("dp=2 cp=2 ep=2")]):
        before, after = tmp_path / str(number), tmp_path / str(number + 1)

        def copy(model, _, before=before, after=after):
            trainer = _engine.Trainer(model)
            trainer.load_state(before)
            trainer.save_state(after)

        Case(before, cases("glm").tuning).run(layout, copy, dtype=dtype)
        assert_identical(tensors_in(after), tensors_in(before))
        moments = (folder / "optimizer.safetensors" for folder in (before, after))
        assert len({file.read_bytes() for file in moments}) == 1
