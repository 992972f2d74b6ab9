"""Run folders that earlier releases wrote. They are never made anew."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from samples import assert_scores_equal, read_jsonl, write_jsonl
from treadle.checkpoint.storage import FORMAT_VERSION

pytestmark = pytest.mark.quick

STORED = Path(__file__).with_name("stored_runs")
RUNS = sorted(str(path.parent.relative_to(STORED)) for path in STORED.glob("*/*/recipe.yaml"))


@pytest.fixture(params=RUNS)
def run(cli, request):
    """A copy. The run was stopped halfway, and `unbroken/` has what it would have logged."""
    shutil.copytree(STORED / Path(request.param).parent, ".", dirs_exist_ok=True)
    return Path(Path(request.param).name)


def test_the_format_that_is_written_has_a_stored_run():
    states = STORED.glob("*/*/checkpoints/*/run_state.json")
    assert FORMAT_VERSION in {json.loads(state.read_text())["format_version"] for state in states}


def test_a_stored_run_resumes_and_goes_on_as_it_would_have(cli, run):
    assert "resuming" in cli.ok("train", run / "recipe.yaml").err
    logs = list(Path("unbroken", run).iterdir())
    assert logs
    for log in logs:
        for line, expected in zip(read_jsonl(run / log.name), read_jsonl(log), strict=True):
            for key, value in expected.items():
                assert line[key] == pytest.approx(value, abs=1e-4), key
    cli.ok("report", run)


def test_a_stored_run_exports_its_weights_for_transformers(cli, run):
    (checkpoint,) = run.glob("checkpoints/*")
    cli.ok("export", run, "--out", "out", "--dtype", "float32")
    rows = write_jsonl("scored.jsonl", [{"input_ids": [3, 1, 4, 1, 5, 9, 2, 6]}])
    cli.ok("score", "out", rows, "--out", "out.jsonl")
    peer = transformers.AutoModelForCausalLM.from_pretrained("out")
    if (checkpoint / "adapter").exists():
        cli.ok("export", run, "--out", "adapter", "--adapter")
        base = transformers.AutoModelForCausalLM.from_pretrained("base", dtype=torch.float32)
        peer = peft.PeftModel.from_pretrained(base, "adapter")
    else:
        weights = (load_file(f"{folder}/model.safetensors") for folder in ("out", checkpoint))
        torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert_scores_equal(peer, read_jsonl("out.jsonl"))
