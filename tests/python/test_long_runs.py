"""GRPO's settings for long runs, through the command."""

import itertools
from pathlib import Path

import pytest
from samples import grpo_recipe, outcome, read_jsonl, token_rows
from treadle import Completion, Group, Prompts, Rewards, Source
from trl.rewards import get_soft_overlong_punishment

# Only the rows that are `mixed` get rewards that differ.
REWARDS = """
def evens(completion_ids, mixed):
    return [m * sum(ids) for ids, m in zip(completion_ids, mixed)]
"""
ROWS = [row | {"mixed": number % 3 == 0} for number, row in enumerate(token_rows(30))]


def dynamic(rows=ROWS, **grpo):
    return grpo_recipe(rows, REWARDS, {"dynamic_sampling": True} | grpo, train={"steps": 4})


def groups_of(step, run="run"):
    lines = [line for line in read_jsonl(f"{run}/samples.jsonl") if line["step"] == step]
    return [lines[start : start + 4] for start in range(0, len(lines), 4)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"mini_batch_size": 2, "rollout_micro_batch": 2, "beta": 0.1, "top_entropy_quantile": 0.5},
        {"placement": "rollout_apart", "max_staleness": 1},
    ],
)
def test_dynamic_sampling_fills_each_step_with_groups_that_have_signal(cli, settings):
    cli.ok("train", dynamic(**settings), "data.shuffle=false")
    prompts, drawn = itertools.cycle(row["input_ids"] for row in ROWS), 0
    for line in read_jsonl("run/metrics.jsonl"):
        groups, drawn = groups_of(line["step"]), drawn + line["treadle/gen_batches"]
        assert [group[0]["prompt_ids"] for group in groups] == [next(prompts) for _ in groups]
        useful = [group for group in groups if any(sample["advantage"] for sample in group)]
        assert [group for group in groups if group[0]["treadle/trained"]] == useful[:4]
        assert line["treadle/trained_groups"] == 4 < len(groups) == 4 * line["treadle/gen_batches"]
        assert line["epoch"] == pytest.approx(4 * drawn / 30)


@pytest.mark.quick
@pytest.mark.parametrize("length", ["train.steps=4", "train.epochs=1.5"])
def test_dynamic_sampling_resumes_exactly(cli, length):
    recipe, unset = dynamic(), ["train.steps=null"] * ("epochs" in length)
    cli.ok("train", recipe, *unset, length, "output=whole")
    cli.ok("train", recipe, "train.steps=2")
    cli.ok("train", recipe, *unset, length)
    assert outcome("run") == outcome("whole")
    assert "steps" in length or outcome("run")[0][-1]["epoch"] == 1.5


def test_dynamic_sampling_is_bounded(cli):
    cli.ok("train", dynamic([row | {"mixed": False} for row in ROWS], max_num_gen_batches=3))
    lines = read_jsonl("run/metrics.jsonl")
    assert {(x["treadle/gen_batches"], x["grad_norm"]) for x in lines} == {(3, 0)}
    assert {x["treadle/trained_groups"] for x in lines} == {0}


def test_rows_sampled_ahead_get_numbers_of_their_own_and_the_step_that_takes_them(cli):
    rows = [ROWS[0] | {"mixed": row["mixed"]} for row in ROWS]
    recipe = dynamic(rows, placement="rollout_apart", max_staleness=1)
    Path("step.py").write_text(
        "def step(prompts, trainer_state): return [trainer_state.global_step] * len(prompts)"
    )
    names = "[rewards.py:evens,step.py:step]"
    cli.ok("train", recipe, f"grpo.reward={names}", "optimizer.lr=1e-9")
    groups = [group for step in range(1, 5) for group in groups_of(step)]
    assert len({str([x["completion_ids"] for x in group]) for group in groups}) == len(groups)
    assert [x["rewards/step/mean"] for x in read_jsonl("run/metrics.jsonl")] == [0, 1, 2, 3]


def test_dynamic_sampling_passes_over_groups_that_are_masked(cli):
    cli.ok("train", dynamic(mask_truncated_completions=True, max_completion_length=64))
    groups = [group for step in range(1, 5) for group in groups_of(step)]
    trained = [group for group in groups if group[0]["treadle/trained"]]
    assert trained
    for group in trained:
        assert any(x["advantage"] and x["finish_reason"] == "stop" for x in group)


def test_each_setting_reaches_the_loss_and_placement_changes_nothing(cli):
    recipe = grpo_recipe(grpo={"num_iterations": 3, "reward": ["rewards.py:evens", "valid_json"]})
    Path("rewards.py").write_text(
        "def evens(completion_ids): return [sum(x) % 7 for x in completion_ids]"
    )

    def norm(name, *overrides):
        cli.ok("train", recipe, "train.steps=1", "optimizer.lr=1e-3", f"output={name}", *overrides)
        return read_jsonl(f"{name}/metrics.jsonl")[0]["grad_norm"]

    settings = [
        "grpo.loss_type=cispo",
        "grpo.off_policy_mask_threshold=0",
        "grpo.top_entropy_quantile=0.3",
        "grpo.multi_objective_aggregation=normalize_then_sum",
    ]
    assert len({norm("plain"), *(norm(f"run{i}", each) for i, each in enumerate(settings))}) == 5
    apart = ("grpo.placement=rollout_apart", "parallel.cp=2")
    assert norm("apart", *settings, *apart) == pytest.approx(norm("all", *settings), rel=1e-4)


def test_overlong_shaping_is_that_of_trl(cli):
    recipe = grpo_recipe(grpo={"reward": "soft_overlong_punishment", "soft_punish_cache": 4})
    cli.ok("train", recipe, "grpo.stop_tokens=" + str(list(range(60))))
    samples, theirs = read_jsonl("run/samples.jsonl"), get_soft_overlong_punishment(6, 4)
    assert [s["reward"] for s in samples] == theirs([s["completion_ids"] for s in samples])
    assert {0, -1} < {s["reward"] for s in samples}
    source = Source("run/model")
    rewards = Rewards("soft_overlong_punishment", source, max_completion_length=10)
    prompt = Prompts("train.jsonl", source)[0]
    group = Group(prompt.ids, [Completion([1] * length) for length in (8, 9, 11)])
    assert rewards.score([prompt], [group]).values == [[0, -0.5, -1]]


@pytest.mark.parametrize(
    "overrides",
    [
        "grpo.max_num_gen_batches=2",
        "grpo.soft_punish_cache=2",
        "grpo.epsilon=0.1 grpo.loss_type=cispo",
        "grpo.epsilon_high=0.28 grpo.loss_type=cispo",
        "grpo.scale_rewards=none grpo.multi_objective_aggregation=normalize_then_sum",
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(cli, overrides):
    assert f"{overrides.split('=')[0]} needs" in cli.refused(
        "train", grpo_recipe(), *overrides.split()
    )
