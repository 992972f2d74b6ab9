"""W&B in offline mode and MLflow on a local store, read back from what they wrote."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from samples import contents, read_jsonl, sft_recipe
from treadle.telemetry import trackers

KEY = "0123456789abcdef" * 2 + "01234567"


@pytest.fixture(autouse=True)
def local(tmp_path, monkeypatch):
    settings = {"WANDB_MODE": "offline", "WANDB_API_KEY": KEY, "WANDB_ERROR_REPORTING": "false"}
    settings |= {f"WANDB_{name}DIR": str(tmp_path) for name in ("", "CACHE_", "CONFIG_", "DATA_")}
    settings |= {
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_TRACKING_TOKEN": KEY,
    }
    for name, value in (settings | {"MLFLOW_DISABLE_TELEMETRY": "true"}).items():
        monkeypatch.setenv(name, value)


def in_mlflow():
    import mlflow

    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("treadle").experiment_id])
    assert (run.info.status, run.info.run_name, run.data.params["task"]) == (
        "FINISHED",
        "run",
        "sft",
    )
    found = (m for key in run.data.metrics for m in client.get_metric_history(run.info.run_id, key))
    return [(m.step, m.key, m.value) for m in sorted(found, key=lambda m: m.timestamp)]


def in_wandb():
    """Its files are LevelDB logs: records in fragments, within blocks of 32 KiB."""
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    wandb.teardown()
    files = sorted(
        Path("wandb").glob("offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime
    )
    assert len({file.name for file in files}) == 1
    for file in files:
        data, at, payload = file.read_bytes(), 7, b""
        while (at := at + (left if (left := -at % 32768) < 7 else 0)) < len(data):
            size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
            payload, at = payload + data[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):
                items, payload = Record.FromString(payload).history.item, b""
                line = {i.key or i.nested_key[0]: json.loads(i.value_json) for i in items}
                yield from (
                    (line["step"], k, v) for k, v in line.items() if k[0] != "_" and k != "step"
                )


@pytest.mark.parametrize(("name", "read"), [("wandb", in_wandb), ("mlflow", in_mlflow)])
def test_one_record_holds_the_metrics_also_after_a_resume(cli, name, read):
    recipe = sft_recipe(
        train={"steps": 3, "save_every": 2, "report_to": name}, data={"eval_split": 2}
    )
    cli.ok("train", recipe, "train.eval_every=0")
    for later in ("run/model", "run/checkpoints/step-000003"):
        shutil.rmtree(later)
    cli.ok("train", recipe, "train.steps=5")
    found = list(read())
    logged = {
        (m["step"], k): v
        for m in read_jsonl("run/metrics.jsonl")
        for k, v in m.items()
        if k != "step"
    }
    latest = {(step, key): value for step, key, value in found}
    assert {place: latest[place] for place in logged} == logged
    assert sorted(step for step, key, _ in found if key == "loss") == [1, 2, 3, 4, 5]
    assert not any(KEY.encode() in data for data in contents("run").values())
    assert not Path("run/tensorboard").exists()
    if name == "mlflow":
        import mlflow

        (record,) = mlflow.search_runs(search_all_experiments=True, output_format="list")
        assert (record.data.params["train.steps"], record.data.tags["train.steps"]) == ("3", "5")


def test_a_logger_that_fails_ends_no_run_and_is_caught_up_later(cli, monkeypatch):
    def add(self, step, values):
        if step > 1:
            raise ConnectionError("the server has gone")
        real(self, step, values)

    real, recipe = trackers.Mlflow.add, sft_recipe(train={"steps": 3, "report_to": ["mlflow"]})
    with monkeypatch.context() as patch:
        patch.setattr(trackers.Mlflow, "add", add)
        assert "going on without mlflow: ConnectionError" in cli.ok("train", recipe).err
    cli.ok("train", recipe)
    assert [step for step, key, _ in in_mlflow() if key == "loss"] == [1, 2, 3]


def test_a_missing_client_is_one_message(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "treadle[wandb]" in cli.refused("train", sft_recipe(), "train.report_to=wandb")
