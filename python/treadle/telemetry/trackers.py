"""W&B and MLflow, through their own clients, which find their addresses and keys as usual."""

import importlib.util
import os
import re
import sys
import time
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Protocol

from treadle.base.errors import InputError


class Tracker(Protocol):
    id: str
    """That of its record. It is another than was asked for if that one is not there."""
    asks_questions: ClassVar[bool]

    def __init__(self, known_id: str | None, name: str, settings: Mapping[str, Any]) -> None: ...
    def add(self, step: int, values: Mapping[str, float]) -> None: ...
    def close(self, *, failed: bool) -> None: ...


class Wandb:
    asks_questions: ClassVar[bool] = True  # It offers to log in.

    def __init__(self, known_id: str | None, name: str, settings: Mapping[str, Any]) -> None:
        import wandb

        self._run = wandb.init(
            id=known_id,
            resume="allow" if known_id else None,
            name=name,
            project=os.environ.get("WANDB_PROJECT", "treadle"),
            reinit="create_new",
            settings=wandb.Settings(console="off"),
        )
        self._run.config.update(dict(settings), allow_val_change=True)
        self._run.define_metric("*", step_metric="step")  # Its own steps cannot go back.
        self.id: str = self._run.id

    def add(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({**values, "step": step})

    def close(self, *, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class Mlflow:
    asks_questions: ClassVar[bool] = False

    def __init__(self, known_id: str | None, name: str, settings: Mapping[str, Any]) -> None:
        import mlflow
        from mlflow.entities import Param, RunTag

        self._client = client = mlflow.MlflowClient()
        texts = {key: str(value)[:500] for key, value in settings.items()}
        try:
            if known_id and (run := client.get_run(known_id)).info.lifecycle_stage == "active":
                client.update_run(known_id, status="RUNNING", name=name)
                # A parameter cannot change, so a later value is a tag.
                known = run.data.params | run.data.tags
                tags = [RunTag(key, text) for key, text in texts.items() if known.get(key) != text]
                client.log_batch(known_id, tags=tags)
                self.id: str = known_id
                return
        except mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        title = os.environ.get("MLFLOW_EXPERIMENT_NAME", "treadle")
        found = client.get_experiment_by_name(title)
        experiment = found.experiment_id if found else client.create_experiment(title)
        self.id = client.create_run(experiment, run_name=name).info.run_id
        client.log_batch(self.id, params=[Param(key, text) for key, text in texts.items()])

    def add(self, step: int, values: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = time.time_ns() // 10**6
        metrics = [Metric(_mlflow_name(name), value, now, step) for name, value in values.items()]
        self._client.log_batch(self.id, metrics=metrics)

    def close(self, *, failed: bool) -> None:
        self._client.set_terminated(self.id, "FAILED" if failed else "FINISHED")


def _mlflow_name(name: str) -> str:
    """It takes few signs, and nothing that would be an odd path."""
    parts = re.sub(r"[^\w\-. /]", "_", name[:250]).split("/")
    return "/".join(part if part.strip(".") and part[:2] != ".." else "_" for part in parts)


TRACKERS: dict[str, type[Tracker]] = {"wandb": Wandb, "mlflow": Mlflow}


def require_clients(names: Iterable[str]) -> None:
    for name in names:
        if name in TRACKERS and not (sys.modules.get(name) or importlib.util.find_spec(name)):
            raise InputError(f"train.report_to has {name}; run pip install 'treadle[{name}]'")
