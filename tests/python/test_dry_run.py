"""`treadle train --dry-run`."""

import json
from pathlib import Path

import pytest
from samples import LLAMA, chat, contents, grpo_recipe, sft_recipe

pytestmark = pytest.mark.quick


def test_it_marks_the_targets_and_counts_rows_without_weights_or_a_run_folder(cli):
    Path("base").mkdir()
    Path("base/config.json").write_text(json.dumps(LLAMA | {"vocab_size": 40}))
    Path("base/model.safetensors").write_text("never read")
    rows = [{"input_ids": [1, 2, 3], "labels": [1, -100, 3]}]
    recipe = sft_recipe(rows, model={"path": "base"})
    before = contents(".")
    assert "        | 1 2\n  learn | 3\n" in cli.ok("train", recipe, "--dry-run").out
    assert contents(".") == before
    assert not Path("run").exists()

    rows = [{"messages": chat("q\n\\n", "a", "r", "b")}, {"prompt": "p" * 30, "completion": "c"}]
    recipe = sft_recipe([*rows, {"text": "t" * 30}], data={"max_length": 20})
    out = cli.ok("train", recipe, "--dry-run", "train.epochs=6").out
    assert (
        "line 1: 15 tokens, 4 of them learned\n"
        "        | <|user|>q\\n\n"
        "        | \\\\n<|end|><|assistant|>\n"
        "  learn | a<|end|>\n"
        "        | <|user|>r<|end|><|assistant|>\n"
        "  learn | b<|end|>\n"
    ) in out
    assert "3 rows, 2 kept, 1 dropped" in out
    assert "least 15, median 15, mean 17.5, 95th percentile 20, most 20" in out
    assert "learned: 23 of 35 tokens" in out
    assert "1 of 3 rows were cut" in out
    assert "3 steps of 4 rows" in out


def test_it_calls_each_reward_once_on_whole_groups(cli):
    rewards = """
def evens(completions, right_answer, **_):
    print("called with", len(completions))
    return [c[0]["content"] == right for c, right in zip(completions, right_answer)]
"""
    Path("a.csv").write_text("User;Right Answer\nq;42\nr;7\n")
    out = cli.ok("train", grpo_recipe(rewards=rewards), "--dry-run", "data.path=a.csv").out
    assert out.count("called with") == out.count("called with 8") == 1
    assert "| <|user|>q<|end|><|assistant|>\n" in out
    assert "'42': evens 1\n    'I do not know.': evens 0\n" in out
    assert not Path("run").exists()


def test_it_names_a_reward_that_fails(cli):
    recipe = grpo_recipe([{"prompt": "q"}], rewards="def evens(**_):\n    return 1 / 0")
    result = cli.run("train", recipe, "--dry-run")
    assert result.status == 2
    assert "evens: raised ZeroDivisionError" in result.err


def test_a_users_text_cannot_command_the_terminal(cli):
    text = "\x1b[2J\x9b1m\r\u202e\x07[/red][bold]"
    result = cli.ok("train", sft_recipe([{"text": text, text: 1}]), "--dry-run")
    refusal = cli.refused("train", sft_recipe([{text: 1}]), "--dry-run")
    for shown in (result.out, refusal):
        assert shown.replace("\n", "").isprintable()
        assert r"[2J\x9b1m\r\u202e\x07[/red][bold]" in shown


@pytest.mark.parametrize("override", ["parallel.tp=3", "model.lora.targets=nope"])
def test_it_refuses_the_layouts_and_adapters_that_a_run_would(cli, override):
    sft_recipe()
    refusals = {cli.refused("train", "recipe.yaml", override, *dry) for dry in ([], ["--dry-run"])}
    assert len(refusals) == 1


@pytest.mark.parametrize("dry", [[], ["--dry-run"]])
def test_a_setting_that_has_no_effect_is_named(cli, dry):
    sft_recipe([{"messages": chat("a", "b")}])
    idle = ["train.eval_every", "optimizer.decay_vectors", "data.chat_template_kwargs.thinkin"]
    said = cli.ok(
        "train", "recipe.yaml", *map("=".join, zip(idle, ["3", "no", "no"], strict=True)), *dry
    ).err
    assert [key for key in idle if key in said] == idle


def test_it_lists_the_columns_that_are_not_read(cli):
    row = {"system": "s", "Question": "a", "response": "b", "id": 1, "topic": "c"}
    shown = cli.ok("train", sft_recipe([row]), "--dry-run", "data.columns={user: question}")
    assert ("columns that are not read: id, topic\n" in shown.out, shown.err) == (True, "")


def test_a_completion_of_text_is_refused_with_a_mapping_that_works(cli):
    sft_recipe([{"text": "a", "completion": "b"}])
    mapping = "data.columns={prompt: text}"
    assert mapping in cli.refused("train", "recipe.yaml", "--dry-run")
    shown = cli.ok("train", "recipe.yaml", "--dry-run", mapping)
    assert ("learn | b" in shown.out, shown.err) == (True, "")
