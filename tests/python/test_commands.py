"""generate, score, doctor, and what every command shares."""

import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
import treadle
from samples import (
    GPT2,
    ROOT,
    assert_scores_equal,
    contents,
    model_folder,
    read_jsonl,
    token_rows,
    write_jsonl,
)
from treadle.base.progress import note, progress
from treadle.commands import generate

pytestmark = pytest.mark.quick


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


@pytest.fixture
def inputs(cli):
    return model_folder("model"), write_jsonl("rows.jsonl", token_rows(5))


def test_score_writes_transformers_log_probs_for_every_row_in_order(cli):
    rows = [*token_rows(70), {"input_ids": [7]}, {"input_ids": [1, 2] * 1100}]
    cli.ok("score", model_folder("model"), write_jsonl("rows.jsonl", rows), "--out", "a/out.jsonl")
    lines = read_jsonl("a/out.jsonl")
    assert [line["input_ids"] for line in lines] == [row["input_ids"] for row in rows]
    assert_scores_equal(transformers.AutoModelForCausalLM.from_pretrained("model"), lines[-4:])


def test_samples_come_in_order_and_depend_on_the_seed_but_not_on_batching(cli, inputs, monkeypatch):
    def sample(*args):
        cli.ok("generate", *inputs, "--out", "out.jsonl", "--n", 3, "--max-tokens", 5, *args)
        return read_jsonl("out.jsonl")

    lines = sample()
    assert [line["row"] for line in lines] == sorted(list(range(5)) * 3)
    assert {(len(x["completion_ids"]), len(x["logprobs"])) for x in lines} == {(5, 5)}
    assert sample("--seed", 1) != lines
    assert sample("grpo.top_k=1", "--seed", 2) == sample("--temperature", 0)
    monkeypatch.setattr(generate, "_SAMPLES_AT_ONCE", 6)
    assert sample("train.micro_batch_tokens=4") == lines


def test_the_default_length_fits_the_position_limit_and_a_given_one_must(cli):
    args = model_folder("model", GPT2 | {"vocab_size": 40}), write_jsonl("r.jsonl", token_rows(1))
    cli.ok("generate", *args, "--out", "out.jsonl")
    (line,) = read_jsonl("out.jsonl")
    assert len(line["prompt_ids"] + line["completion_ids"]) == 16
    assert "limit of 16" in cli.refused("generate", *args, "--out", "x", "--max-tokens", 16)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("generate model rows.jsonl --out rows.jsonl", "is an input"),
        ("score model rows.jsonl --out model/config.json", "is an input"),
        ("score model rows.jsonl --out model", "it is a folder"),
        ("score model rows.jsonl --out rows.jsonl/x", "cannot write"),
        ("score model text.jsonl --out old.jsonl", "text.jsonl, line 1: text needs a tokenizer"),
        ("score model rows.jsonl --out old.jsonl optimizer.lr=1", "optimizer.lr does not apply"),
        ("score model rows.jsonl --out old.jsonl grpo.top_k=1", "grpo.top_k does not apply"),
        ("score model rows.jsonl --out old.jsonl parallel.tp=2", "parallel.tp=2"),
        ("score model rows.jsonl --out old.jsonl model.config.hidden_size=64", "weight"),
        ("generate model rows.jsonl --out old.jsonl data.max_length=2", "rows.jsonl, line 1"),
        ("generate model rows.jsonl --out old.jsonl grpo.stop_tokens=40", "grpo.stop_tokens"),
        ("generate model rows.jsonl --out old.jsonl --n 0", "--n"),
        ("generate model rows.jsonl --out old.jsonl --temperature nan", "--temperature"),
        ("generate model rows.jsonl", "--out"),
        ("trian recipe.yaml", "did you mean train?"),
    ],
)
def test_a_mistake_is_named_and_harms_no_file(cli, inputs, args, message):
    write_jsonl("text.jsonl", [{"text": "a"}])
    Path("old.jsonl").write_text("kept")
    before = contents(".")
    assert message in cli.refused(*args.split())
    assert contents(".") == before


def test_doctor_checks_the_kernels(cli):
    out = cli.ok("doctor").out
    assert torch.__version__.split("+")[0] in out
    assert "ok" in out
    assert "FAILED" not in out


def test_on_a_terminal_the_users_text_is_not_read_as_markup(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with progress("step", 2) as display:
        note("[/bold] :smile:")
        display.update(1, 10, "[red]loss")
    assert "[/bold] :smile:" in terminal.getvalue()
    assert "step 1/2  [red]loss" in terminal.getvalue()


def test_help_and_recipes_do_not_import_torch():
    result = python(
        "import sys, treadle.cli as cli\n"
        "for args in ['--help', 'recipes', 'train -h', 'generate -h', 'score -h', 'export -h']:\n"
        "    assert cli.main(args.split()) == 0\n"
        "assert 'torch' not in sys.modules"
    )
    assert result.returncode == 0, result.stderr


def test_another_torch_is_refused_naming_both_versions():
    result = python(
        "import sys, types, treadle.cli\n"
        "sys.modules['torch'] = types.SimpleNamespace(__version__='1.2.3')\n"
        "sys.exit(treadle.cli.main(['doctor']))"
    )
    assert result.returncode == 2
    assert "torch 1.2.3 is installed" in result.stderr
    assert f"built against torch {torch.__version__.split('+')[0]}" in result.stderr


def test_the_public_names_are_documented_and_one_error_covers_both_sides():
    page = (ROOT / "docs/python.md").read_text()
    assert [name for name in treadle.__all__ if f"`{name}" not in page] == []
    assert all(getattr(treadle, name).__name__ == name for name in treadle.__all__)
    with pytest.raises(treadle.InputError):
        treadle.Model.random("{}")


def test_standard_output_goes_on_from_where_the_result_ends(inputs):
    score = f"{sys.executable} -m treadle score model rows.jsonl --out /dev/stdout"
    subprocess.run(f"{{ echo 1; {score}; echo 2; }} > log.txt", shell=True, check=True)
    first, *rows, last = read_jsonl("log.txt")
    assert (first, len(rows), last) == (1, 5, 2)
