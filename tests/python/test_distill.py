"""task: distill, judged by TRL's trainer on the same samples."""

import json
from pathlib import Path

import pytest
import transformers
import trl
from samples import GPT2, LLAMA, model_folder, outcome, read_jsonl, sft_recipe, write_jsonl
from trl_runs import LR, SETTINGS, assert_same_steps, logs_of

STUDENT = LLAMA | {"num_hidden_layers": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
TEACHER = STUDENT | {
    "model_type": "qwen3",
    "hidden_size": 48,
    "num_hidden_layers": 3,
    "head_dim": 8,
}
CAPPED = TEACHER | {"model_type": "gemma3_text", "final_logit_softcapping": 2.0}
PROMPTS = [{"prompt": f"{'ab' * (number % 5)}{number}"} for number in range(12)]


def distill_recipe(student=STUDENT, teacher=TEACHER, distill=None, **sections):
    model_folder("base", student)
    model_folder("teacher", teacher, seed=1)
    settings = {"teacher": "teacher", "max_completion_length": 7} | (distill or {})
    given = {"model": {"path": "base"}, "data": {"shuffle": False}, "train": {"steps": 3}}
    return sft_recipe(
        PROMPTS, task="distill", distill=settings, optimizer={"lr": LR}, **given | sections
    )


class OnOurSamples(trl.DistillationTrainer):
    def _generate_single_turn(self, prompt_ids, *_, **__):
        drawn = {
            tuple(s["prompt_ids"]): s["completion_ids"] for s in read_jsonl("run/samples.jsonl")
        }
        return [drawn[tuple(ids)] for ids in prompt_ids]


@pytest.mark.parametrize(
    ("student", "teacher", "settings"),
    [
        (STUDENT, TEACHER, {}),
        (STUDENT, CAPPED, {"beta": 0.0, "temperature": 0.7}),
        (
            CAPPED,
            STUDENT | {"model_type": "olmo3", "hidden_size": 24},
            {"beta": 0.3, "temperature": 1.5},
        ),
    ],
)
def test_three_steps_are_those_of_trl(cli, student, teacher, settings):
    cli.ok("train", distill_recipe(student, teacher, settings), "train.micro_batch_tokens=30")
    config = trl.DistillationConfig(**SETTINGS, **settings, shuffle_dataset=False)
    peer = transformers.AutoModelForCausalLM.from_pretrained("teacher")
    expected = logs_of(OnOurSamples, config, PROMPTS, teacher_model=peer)
    assert_same_steps("run", expected, ("loss", "grad_norm", "entropy", "completions/mean_length"))


def test_a_teacher_may_have_learned_positions(cli):
    rows = [{"prompt": f"{number:03}"} for number in range(12)]  # TRL's padding would shift them.
    recipe = distill_recipe(teacher=GPT2 | {"initializer_range": 0.2})
    cli.ok("train", recipe, f"data.path={write_jsonl('even.jsonl', rows)}")
    config = trl.DistillationConfig(**SETTINGS, shuffle_dataset=False)
    peer = transformers.AutoModelForCausalLM.from_pretrained("teacher")
    assert_same_steps("run", logs_of(OnOurSamples, config, rows, teacher_model=peer))


@pytest.mark.parametrize(
    "layout",
    [
        "parallel.dp=2",
        "parallel.tp=2",
        "parallel.pp=2 parallel.schedule=zb_h1",
        "parallel.cp=2",
        "distill.placement=rollout_apart",
        "distill.placement=disaggregated reference.pp=3",
        "distill.keep_gib=0 train.recompute=full",
    ],
)
def test_every_layout_and_placement_takes_the_same_steps(cli, layout):
    data = {"shuffle": False, "eval_path": str(write_jsonl("test.jsonl", [{"prompt": "x"}]))}
    cli.ok(
        "train", recipe := distill_recipe(distill={"beta": 0.5, "num_generations": 2}, data=data)
    )
    cli.ok("train", recipe, *layout.split(), "output=other")
    expected = read_jsonl("run/metrics.jsonl")
    assert_same_steps("other", expected, tolerance=1e-4)
    last = read_jsonl("other/metrics.jsonl")[-1]
    assert last["eval_loss"] == pytest.approx(expected[-1]["eval_loss"], rel=1e-4)


@pytest.mark.quick
def test_a_student_under_lora_comes_closer_and_resumes_exactly(cli):
    write_jsonl("test.jsonl", [{"prompt": f"{number}x"} for number in range(8)])
    train = {"steps": 12, "eval_on_start": True, "eval_every": 4}
    recipe = distill_recipe(
        model={"path": "base", "lora": {}}, data={"eval_path": "test.jsonl"}, train=train
    )
    cli.ok("train", recipe, "output=whole")
    lines = read_jsonl("whole/metrics.jsonl")
    assert lines[-1]["eval_loss"] < lines[0]["initial_eval_loss"]
    for steps in (4, 12):
        cli.ok("train", recipe, f"train.steps={steps}")
    assert outcome("run") == outcome("whole")
    assert "DISTILL, colocated" in Path("run/report.html").read_text()
    model_folder("other", TEACHER, seed=2)
    assert "a different distill.teacher" in cli.refused("train", recipe, "distill.teacher=other")


def test_a_model_has_nothing_to_learn_from_itself(cli):
    cli.ok("train", distill_recipe(), "distill.teacher=base", "train.steps=1")
    (line,) = read_jsonl("run/metrics.jsonl")
    assert (line["loss"], line["grad_norm"]) == (0, 0)


@pytest.mark.quick
def test_the_dry_run_and_the_plan_take_the_teacher_in(cli):
    recipe = distill_recipe(teacher=TEACHER | {"num_hidden_layers": 12})
    assert "of 4 prompts" in cli.ok("train", recipe, "--dry-run").out
    plan = json.loads(cli.ok("plan", recipe, "cluster.gpu=h100", "--json").out)
    assert plan["roles"]["reference"]["stages"][0]["layers"] == list(range(12))
    found = cli.ok("plan", recipe, "cluster.gpu=h100", "--search", "--gpus=4").out
    assert "distill.placement=rollout_apart" in found


@pytest.mark.parametrize("command", ["train", "plan", "train --dry-run"])
def test_a_teacher_with_another_vocabulary_is_refused(cli, command):
    name, *flags = command.split()
    recipe = distill_recipe(teacher=TEACHER | {"vocab_size": 300})
    assert "another vocabulary" in cli.refused(name, recipe, *flags)
    tokenizer = Path(model_folder("other", TEACHER), "tokenizer.json")
    tokenizer.write_text(tokenizer.read_text().replace("<|tool|>", "<|other|>"))
    assert "id 260 is '<|other|>'" in cli.refused(name, recipe, "distill.teacher=other", *flags)
    assert "needs distill.teacher" in cli.refused(name, recipe, "distill.teacher=null", *flags)
    assert not Path("run").exists()


def test_a_prompt_must_fit_the_teachers_positions(cli):
    recipe = distill_recipe(teacher=GPT2 | {"n_positions": 8})
    for flags in ([], ["--dry-run"]):
        assert "exceed the teacher's limit of 8" in cli.refused("train", recipe, *flags)
