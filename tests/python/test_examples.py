"""The quickstart and the examples, as a user runs them."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import datasets
import nbclient
import nbformat
import pytest
import transformers
import yaml
from samples import LLAMA, ROOT, assert_scores_equal, model_folder, read_jsonl
from treadle import quickstart

# Blocks the packages that only tests and benchmarks may need.
QUICKSTART = """
import runpy, sys
sys.modules.update(dict.fromkeys("transformers trl safetensors huggingface_hub".split()))
runpy.run_module("treadle.quickstart", run_name="__main__")
"""


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quickstart")
    command = [sys.executable, "-c", QUICKSTART]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return folder, result.stdout


def test_the_quickstart_learns_and_is_safe_to_run_twice(finished, monkeypatch, capsys):
    folder, printed = finished
    rewards = [line["reward"] for line in read_jsonl(folder / "runs/quickstart-grpo/metrics.jsonl")]
    tenth = len(rewards) // 10
    assert fmean(rewards[-tenth:]) - fmean(rewards[:tenth]) >= 0.2
    before, after = map(float, re.findall(r"([\d.]+)%", printed))
    assert after - before >= 20
    for task, finding in (("sft", "progress"), ("grpo", "solved")):
        page = (folder / f"runs/quickstart-{task}/report.html").read_text()
        assert re.findall(r'data-finding="(\w+)"', page) == [finding]
    monkeypatch.chdir(folder)
    assert quickstart.main([]) == 0
    assert capsys.readouterr().out == printed


def test_the_quickstarts_model_is_a_sparse_glm_that_transformers_agrees_with(finished, cli):
    run = finished[0] / "runs/quickstart-grpo"
    cli.ok("score", run, "task:reverse/test", "--out", "scores.jsonl")
    lines = read_jsonl("scores.jsonl")
    model = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    assert "shared" in model.config.indexer_types
    assert model.config.index_topk < len(lines[0]["input_ids"]) - 1
    assert_scores_equal(model, lines)
    gaps = {line.get("logprob_gap/max") for line in read_jsonl(run / "metrics.jsonl")}
    assert gaps - {None} == {0}


def test_the_quickstart_task_is_learned_from_samples_a_step_stale(finished, cli):
    model = f"model.path={finished[0]}/runs/quickstart-sft"
    ahead = ("grpo.placement=rollout_apart", "grpo.max_staleness=1")
    cli.ok("train", "quickstart-grpo", model, "output=run", *ahead)
    metrics = read_jsonl("run/metrics.jsonl")
    assert metrics[-1]["eval_reward"] - metrics[0]["initial_eval_reward"] >= 0.2
    assert max(line["staleness/max"] for line in metrics) == 1


def test_the_example_of_an_own_loop_learns(finished, monkeypatch, capsys):
    monkeypatch.chdir(finished[0])
    monkeypatch.setattr(sys, "argv", ["own_loop.py"])
    runpy.run_path(str(ROOT / "examples/own_loop.py"), run_name="__main__")
    rewards = [float(found) for found in re.findall(r"reward ([\d.]+)", capsys.readouterr().out)]
    assert fmean(rewards[-5:]) - fmean(rewards[:5]) >= 0.2
    assert (finished[0] / "runs/own-loop/model.safetensors").is_file()


def test_the_example_of_an_own_loss_learns(finished, monkeypatch, capsys):
    monkeypatch.chdir(finished[0])
    runpy.run_path(str(ROOT / "examples/own_loss.py"), run_name="__main__")
    losses = [float(found) for found in re.findall(r"loss ([\d.]+)", capsys.readouterr().out)]
    assert fmean(losses[-5:]) < losses[0] / 2


def test_the_examples_of_dpo_and_distillation_learn(finished, cli):
    model, folder = f"{finished[0]}/runs/quickstart-sft", ROOT / "examples/opposites"
    cli.ok("train", folder / "dpo.yaml", f"model.path={model}", "output=dpo")
    assert read_jsonl("dpo/metrics.jsonl")[-1]["eval_rewards/accuracies"] > 0.5
    student = (f"model.path={model}", "model.init=random", "optimizer.lr=1e-3")
    cli.ok("train", folder / "distill.yaml", *student, f"distill.teacher={model}", "output=run")
    metrics = read_jsonl("run/metrics.jsonl")
    assert metrics[-1]["eval_loss"] < metrics[0]["initial_eval_loss"]


def test_the_example_recipe_runs_on_its_own_data_and_reward(finished, cli):
    model = f"model.path={finished[0]}/runs/quickstart-sft"
    cli.ok("train", ROOT / "examples/capitals/recipe.yaml", model, "output=run", "train.steps=1")
    metrics = read_jsonl("run/metrics.jsonl")[0]
    assert {"rewards/correct/mean", "rewards/short/mean"} < metrics.keys()


def test_the_sft_example_learns_from_its_spreadsheet(finished, cli):
    model = f"model.path={finished[0]}/runs/quickstart-sft"
    cli.ok("train", ROOT / "examples/opposites/recipe.yaml", model, "output=run")
    metrics = read_jsonl("run/metrics.jsonl")
    assert metrics[-1]["eval_loss"] < metrics[0]["initial_eval_loss"]


@pytest.mark.parametrize(
    ("page", "example"),
    [
        ("sft", "opposites/recipe"),
        ("grpo", "capitals/recipe"),
        ("dpo", "opposites/dpo"),
        ("distill", "opposites/distill"),
        ("agents", "calculator/grpo"),
    ],
)
def test_a_tutorial_shows_its_examples_recipe(page, example):
    shown = (ROOT / f"docs/{page}.md").read_text().split("```yaml")[1].split("```")[0]
    kept = (ROOT / f"examples/{example}.yaml").read_text()
    assert yaml.safe_load(shown) == yaml.safe_load(kept)


def test_the_calculator_example_runs(cli, caller):
    folder = Path(shutil.copytree(ROOT / "examples/calculator", "examples/calculator"))
    subprocess.run([sys.executable, folder / "make_data.py"], check=True)
    cli.ok("train", folder / "sft.yaml", f"model.path={caller}", "train.steps=1")
    cli.ok("train", folder / "grpo.yaml", "train.steps=1", "grpo.max_completion_length=8")
    assert "tools/call_frequency" in read_jsonl("runs/calculator-grpo/metrics.jsonl")[0]


def test_the_notebook_learns_in_a_kernel_and_shows_its_progress_and_reports(tmp_path):
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", 4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    sft, grpo, tried = [cell.outputs for cell in notebook.cells if cell.cell_type == "code"][1:]
    for outputs, steps in ((sft, 300), (grpo, 80)):
        bar, page = (each.data["text/html"] for each in outputs if "data" in each)
        assert f'<progress value="{steps}" max="{steps}">' in bar
        assert page.startswith('<iframe sandbox=""')
        assert f"step {steps} of {steps}" in page
    metrics = read_jsonl(tmp_path / "runs/notebook-grpo/metrics.jsonl")
    assert metrics[-1]["eval_reward"] > metrics[0]["initial_eval_reward"] + 0.3
    answers = re.findall(r"(\d+)=(\d*)", tried[0].data["text/plain"])
    assert [asked[::-1] == answer for asked, answer in answers] == [True] * 5


@pytest.mark.parametrize(("place", "task"), enumerate(["sft", "grpo", "dpo"]))
def test_the_ports_of_trls_scripts_run_and_are_no_longer(cli, place, task):
    scripts = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/trl.md").read_text())
    theirs, ours = scripts[2 * place : 2 * place + 2]
    assert ours.count("\n") <= theirs.count("\n")
    row = {"sft": {"completion": "b"}, "grpo": {}, "dpo": {"chosen": "b", "rejected": "c"}}[task]
    given = {
        "model": model_folder("base", LLAMA),
        "rows": datasets.Dataset.from_list([{"prompt": "a"} | row] * 8),
    }
    exec(ours, given | {"correct": lambda completions, **_: list(map(len, completions))})
    assert Path(f"runs/{task}/model/model.safetensors").is_file()
