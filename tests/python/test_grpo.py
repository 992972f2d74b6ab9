"""GRPO through the command line."""

import json
from pathlib import Path
from statistics import fmean

import pytest
from samples import GPT2, LLAMA, grpo_recipe, model_folder, read_jsonl, write_jsonl
from treadle import Source
from treadle.model.distributed import DistributedModel

pytestmark = pytest.mark.quick


def run(cli, *overrides):
    cli.ok("train", "recipe.yaml", *overrides)
    output = dict(item.split("=") for item in overrides).get("output", "run")
    return read_jsonl(f"{output}/metrics.jsonl"), read_jsonl(f"{output}/samples.jsonl")


def rescore(cli, model, samples, *overrides):
    rows = [{"input_ids": s["prompt_ids"] + s["completion_ids"]} for s in samples]
    cli.ok("score", model, write_jsonl("s.jsonl", rows), "--out", "scored.jsonl", *overrides)
    pairs = zip(read_jsonl("scored.jsonl"), samples, strict=True)
    return [line["logprobs"][len(s["prompt_ids"]) - 1 :] for line, s in pairs]


def test_reward_rises_and_the_logs_agree_with_each_other(cli):
    grpo_recipe(data={"eval_path": "train.jsonl"}, train={"steps": 40, "eval_on_start": True})
    metrics, samples = run(cli)
    assert metrics[-1]["eval_reward"] > metrics[0]["initial_eval_reward"] + 0.2
    tokens = 0
    for line in metrics:
        own = [sample for sample in samples if sample["step"] == line["step"]]
        tokens += sum(len(s["prompt_ids"]) + len(s["completion_ids"]) for s in own)
        assert (len(own), line["num_tokens"]) == (16, tokens)
        assert line["reward"] == pytest.approx(fmean(sample["reward"] for sample in own))
        assert line["entropy"] > 0
        assert "kl" not in line


def test_training_uses_the_sampled_ids_not_their_text(cli):
    grpo_recipe([{"prompt": "a"}], model={"path": model_folder("base", LLAMA)}, train={"steps": 1})
    metrics, samples = run(cli)
    tokenizer = Source("base").tokenizer
    assert any(tokenizer.encode(s["completion"]) != s["completion_ids"] for s in samples)
    # At a ratio of 1, the loss is minus the mean advantage over the tokens that were trained on.
    advantages = [s["advantage"] for s in samples for _ in s["completion_ids"]]
    assert metrics[0]["loss"] == pytest.approx(-fmean(advantages), abs=1e-6)
    assert metrics[0]["logprob_gap/max"] == 0
    assert rescore(cli, "base", samples) == [s["logprobs"] for s in samples]


def test_sampler_and_trainer_report_one_distribution_under_temperature_and_top_p(cli):
    settings = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "rollout_micro_batch": 1}
    settings["logprob_gap_every"] = 1
    grpo_recipe(
        model={"path": model_folder("base")}, grpo=settings, train={"micro_batch_tokens": 16}
    )
    metrics, samples = run(cli)
    assert [(m["logprob_gap/max"], m["clip_ratio/region_mean"]) for m in metrics] == [(0, 0)] * 2
    first = samples[:16]
    assert rescore(cli, "base", first, "grpo.temperature=0.6") == [s["logprobs"] for s in first]


def test_a_repeated_prompt_is_sampled_from_the_updated_weights(cli):
    grpo_recipe([{"input_ids": [5, 6, 7]}], train={"save_every": 1})
    _, samples = run(cli)
    assert [s["weight_version"] for s in samples] == [0] * 16 + [1] * 16
    cli.ok("export", "run", "--step", 1, "--out", "first")
    assert rescore(cli, "first", samples[16:]) == [s["logprobs"] for s in samples[16:]]


def test_samples_differ_within_groups_and_between_steps_and_a_rerun_repeats_them(cli):
    grpo_recipe([{"input_ids": [5]}], model={"path": model_folder("base")}, optimizer={"lr": 0})
    _, samples = run(cli)
    assert len({tuple(s["completion_ids"]) for s in samples}) == 32
    assert run(cli, "output=again", "grpo.rollout_micro_batch=2")[1] == samples
    assert run(cli, "output=other", "train.seed=1")[1] != samples


def test_every_declared_stop_token_ends_a_sample_that_then_counts_as_finished(cli):
    model_folder("base", LLAMA | {"vocab_size": 8, "eos_token_id": 1})
    Path("base/generation_config.json").write_text('{"eos_token_id": [1, 2]}')
    settings = {"stop_tokens": [3], "max_completion_length": 3, "mask_truncated_completions": True}
    grpo_recipe([{"input_ids": [5]}], model={"path": "base"}, grpo=settings)
    metrics, samples = run(cli)
    # At a ratio of 1, the loss is minus the mean advantage over the tokens that were trained on.
    finished = [s for s in samples if s["step"] == 1 and s["finish_reason"] == "stop"]
    advantages = [s["advantage"] for s in finished for _ in s["completion_ids"]]
    assert metrics[0]["loss"] == pytest.approx(-fmean(advantages), abs=1e-6)
    for sample in samples:
        *body, last = sample["completion_ids"]
        assert not {1, 2, 3} & set(body)
        assert sample["finish_reason"] == ("stop" if last in (1, 2, 3) else "length")
    assert {1, 2, 3} < {sample["completion_ids"][-1] for sample in samples}
    exported = json.loads(Path("run/model/generation_config.json").read_text())
    assert exported["eos_token_id"] == [1, 2, 3]


def test_kept_activations_change_no_weight_and_the_gap_is_logged_only_where_measured(cli):
    grpo_recipe(grpo={"logprob_gap_every": 3}, train={"steps": 4})
    metrics, _ = run(cli)
    assert [line.get("logprob_gap/max") for line in metrics] == [0, None, 0, None]
    metrics, _ = run(cli, "output=plain", "grpo.keep_gib=0")
    assert [line["logprob_gap/max"] for line in metrics] == [0] * 4
    kept, plain = (Path(name, "model/model.safetensors").read_bytes() for name in ("run", "plain"))
    assert kept == plain


@pytest.mark.parametrize(
    "setting",
    [
        "parallel.dp=2",
        "train.recompute=full",
        "model.router_bias_rate=1",
        "model.mtp_loss_weight=1",
    ],
)
def test_memory_for_kept_activations_is_refused_where_none_are_kept(cli, setting):
    grpo_recipe()
    assert "grpo.keep_gib" in cli.refused("train", "recipe.yaml", "grpo.keep_gib=1", setting)


def test_memory_for_kept_activations_is_refused_on_the_reference_kernels(cli, monkeypatch):
    grpo_recipe()
    monkeypatch.setenv("TREADLE_KERNELS", "reference")
    assert "needs the tuned kernels" in cli.refused("train", "recipe.yaml", "grpo.keep_gib=1")


def test_the_caches_size_reaches_the_sampler_and_the_plan_and_changes_no_sample(cli, monkeypatch):
    grpo_recipe()
    sizes, sample = [], DistributedModel.sample

    def spy(self, prompts, **options):
        sizes.append(options["cache_bytes"])
        return sample(self, prompts, **options)

    monkeypatch.setattr(DistributedModel, "sample", spy)
    small = f"grpo.cache_gib={2**-20:.20f}"
    assert run(cli)[1] == run(cli, "output=small", small)[1]
    assert sizes == [2 << 30] * 2 + [1 << 10] * 2
    plans = [cli.ok("plan", "--json", "recipe.yaml", "cluster.gpu=h100", *o) for o in ([], [small])]
    whole, less = (json.loads(plan.out)["stages"][0]["memory"] for plan in plans)
    assert whole["kv_cache"] > less["kv_cache"]


def test_a_step_holds_several_updates_and_kl_is_to_the_initial_weights(cli):
    grpo_recipe(grpo={"beta": 0.1, "logprob_gap_every": 1})
    assert [line["kl"] > 0 for line in run(cli)[0]] == [False, True]
    metrics, samples = run(cli, "output=more", "grpo.mini_batch_size=2", "grpo.num_iterations=3")
    assert [s["weight_version"] for s in samples] == [0] * 16 + [6] * 16
    assert [(m["logprob_gap/max"], m["clip_ratio/region_mean"] > 0) for m in metrics] == [
        (0, True)
    ] * 2


@pytest.mark.parametrize(
    "override",
    [
        *["loss_type=grpo", "loss_type=dr_grpo", "scale_rewards=none", "epsilon=0.01", "top_k=3"],
        *["epsilon_high=0.01", "importance_sampling_level=sequence", "top_p=0.5", "beta=1"],
        *["mask_truncated_completions=true", "reward_weights=[-1]", "temperature=2"],
    ],
)
def test_each_setting_changes_the_result(cli, override):
    grpo_recipe(grpo={"num_iterations": 2, "stop_tokens": list(range(40))}, train={"steps": 1})
    changed = run(cli, "output=changed", f"grpo.{override}")[0][0]
    assert changed["grad_norm"] != run(cli)[0][0]["grad_norm"]


def test_a_completion_that_could_pass_the_position_limit_is_refused(cli):
    message = cli.refused(
        "train", grpo_recipe(model={"config": GPT2}), "grpo.max_completion_length=15"
    )
    assert "train.jsonl, line 1" in message
    assert "grpo.max_completion_length" in message
