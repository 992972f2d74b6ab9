"""A run's settings from one start to the next: which hold on a resume, and the record of changes.

A setting changes only if the user has changed it: by an override, in the recipe's file, or in the
run's own recipe.yaml. Telling an edit of the file from an earlier override takes what the file
said last time, so history.jsonl keeps that.
"""

import json
import shutil
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from treadle.base.errors import InputError, brief, naming
from treadle.base.files import json_line, parse_json, read_text, writing_file
from treadle.base.progress import note
from treadle.base.run_files import HISTORY, RECIPE, kept_checkpoints
from treadle.checkpoint.exports import EDITED
from treadle.recipe.loading import assign, load_recipe, recipe_text, validate
from treadle.recipe.schema import Recipe

Change = tuple[Any, Any]
REWARD_CODE = "the code of grpo.reward"

_LENGTH = ("train.steps", "train.epochs")
_SAMPLERS = ("grpo", "distill")
_LAYOUT = (
    "parallel.", "rollout.", "reference.",
    *(f"{name}.{key}" for name in _SAMPLERS for key in ("placement", "max_staleness")),
)  # fmt: skip
_OF_SAMPLERS = ("cache_gib", "keep_gib", "rollout_micro_batch", "num_generations_eval")
# Those that change no weight, or whose meaning the run's identity holds fixed.
_HARMLESS = (
    *_LENGTH, *_LAYOUT, "cluster.", "model.path", "model.init", "model.config", "model.adapter",
    "model.export_dtype", "data.path", "data.eval_path", "data.skip_bad_rows",
    "train.save_", "train.eval_", "train.micro_batch_tokens", "train.recompute", "train.device",
    "train.check_memory", "train.keep_best", "train.early_stopping_patience",
    "train.report_to", "train.run_name",
    "grpo.reward_timeout", "grpo.logprob_gap_every", "distill.teacher",
    *(f"{name}.{key}" for name in _SAMPLERS for key in _OF_SAMPLERS),
)  # fmt: skip
_ABSENT = object()


def shapes_weights(key: str) -> bool:
    return not key.startswith(_HARMLESS)


def settings_until(run: Path, step: int) -> list[dict[str, Any]]:
    """Those of each start that took some of the steps up to this one."""
    lines = read_text(run / HISTORY).splitlines() if (run / HISTORY).exists() else []
    starts = [parse_json(line, run / HISTORY, number) for number, line in enumerate(lines, 1)]
    by_step = {start["step"]: start["settings"] for start in starts}
    return [settings for first, settings in sorted(by_step.items()) if first < step]


class History:
    """Of the run that `recipe` is to resume. It is empty for one that starts afresh."""

    def __init__(self, recipe: Recipe, *, afresh: bool = False) -> None:
        self._run, self._origin = Path(recipe.output), recipe._origin
        self.resumes = not afresh and bool(kept_checkpoints(self._run))
        self._texts = {name: self._read(name) for name in (RECIPE, HISTORY)}
        lines = (self._texts[HISTORY] or "").splitlines()
        self._last = parse_json(lines[-1], self._run / HISTORY, len(lines)) if lines else {}
        self.settings: dict[str, Any] = self._last.get("settings", {})
        """By dotted key, those that the run last trained with."""
        self._standing = self.settings
        if self._texts[RECIPE] is not None:
            own = load_recipe(self._run / RECIPE)
            self._standing = own.by_key() if own.task == recipe.task else {}
        self.settings = self.settings or self._standing
        self.kept: dict[str, Any] = {}
        """Those that `resumed` took from earlier starts."""

    def _read(self, name: str) -> str | None:
        return read_text(self._run / name) if self.resumes and (self._run / name).exists() else None

    @property
    def _is_own_file(self) -> bool:
        file, own = self._origin.file, self._run / RECIPE
        return file is not None and own.exists() and file.exists() and file.samefile(own)

    def resumed(self, recipe: Recipe) -> Recipe:
        """The recipe, with the run's own value of each setting that the user has not changed."""
        asked = recipe.by_key()
        if self._standing and self._origin.file and not self._is_own_file:
            changed = self._changed_by_user(asked)
            if self._asks_for_more(asked):
                changed.update(_LENGTH)
            for group in (_LENGTH, _LAYOUT):
                if any(key.startswith(group) for key in changed):
                    changed.update(key for key in asked if key.startswith(group))
            standing = self._standing.items()
            self.kept = {k: v for k, v in standing if k not in changed and asked[k] != v}
        tree = recipe.model_dump(warnings=False)
        # Once its folder has gone, a relative path looks like a hub id.
        base = self._origin.file.parent if self._origin.file else Path()
        path, stored = asked["model.path"], self._standing.get("model.path")
        if path and stored in (str((each / path).absolute()) for each in (base, Path())):
            assign(tree, "model.path", stored, None)
        for key, value in self.kept.items():
            assign(tree, key, value, None)
        if not self.kept:
            return validate(Recipe, tree)
        with naming(f"with {_listed(self.kept)} from the run's earlier starts"):
            return validate(Recipe, tree)

    def _changed_by_user(self, asked: Mapping[str, Any]) -> set[str]:
        origin, before = self._origin, self._last.get("recipe_file")
        if before is None:
            # Nothing is on record, but a file that is older than the last start has no new edit.
            assert origin.file
            is_old = origin.file.stat().st_mtime < (self._run / RECIPE).stat().st_mtime
            before = origin.written if is_old else {}
        now = json.loads(json.dumps(origin.written))
        edited = (key for key in asked if now.get(key, _ABSENT) != before.get(key, _ABSENT))
        set_by_program = (key for key in asked if asked[key] != origin.loaded[key])
        return {*origin.overridden, *edited, *set_by_program}

    def _asks_for_more(self, asked: Mapping[str, Any]) -> bool:
        """Whether a run that was cut short by an override has got there, and the recipe goes on."""
        steps, epochs = (self._standing[key] for key in _LENGTH)
        if steps:
            is_done = max(kept_checkpoints(self._run)) >= steps
            return bool(is_done and (asked["train.steps"] or steps + 1) > steps)
        return (self._run / "model").exists() and bool((asked["train.epochs"] or 0) > epochs)

    def changes(self, recipe: Recipe, reward_code: str | None) -> dict[str, Change]:
        """From the settings that the run last trained with."""
        now = recipe.by_key()
        found = {k: (old, now[k]) for k, old in self.settings.items() if now.get(k, old) != old}
        found.pop("model.lora", None)  # The run's identity holds its meaning fixed.
        if (code := self._last.get("reward_code")) and reward_code:
            if code == reward_code:
                for key in ("reward", "tools", "environment", "agent"):
                    found.pop(f"grpo.{key}", None)  # Its files have only moved.
            elif "grpo.reward" not in found:
                found[REWARD_CODE] = (code[:8], reward_code[:8])
        return found

    def refuse_late_changes(self, changes: Mapping[str, Change]) -> None:
        """For a run that has no step left in which they could count."""
        if late := {key: pair for key, pair in changes.items() if shapes_weights(key)}:
            raise InputError(
                f"the run in {self._run} is finished, and was trained before this change: "
                f"{_described(late)}. Raise train.steps to go on with it, or add --overwrite to "
                "start afresh"
            )

    def record(
        self, recipe: Recipe, step: int, changes: Mapping[str, Change], reward_code: str | None
    ) -> Callable[[], None]:
        """Shows and stores the settings that hold after `step`. The result takes that back."""
        if self.kept:
            note(f"keeping {_listed(self.kept)} from the run's earlier starts")
        if changes:
            note(f"changed from step {step + 1} on: {_described(changes)}")
        is_known = self._origin.file and not self._is_own_file
        entry = {
            "step": step,
            "time": datetime.now().astimezone().isoformat(timespec="seconds"),
            "changes": changes,
            "settings": recipe.by_key(),
            "recipe_file": self._origin.written if is_known else self._last.get("recipe_file"),
            "reward_code": reward_code,
        }
        texts = {HISTORY: (self._texts[HISTORY] or "") + json_line(entry)}
        if entry["settings"] != self._standing or self._texts[RECIPE] is None:
            texts[RECIPE] = recipe_text(recipe.model_copy(update={"output": "."}))
            self._keep_comments()
        self._write(texts.items())
        return lambda: self._write((n, text) for n, text in self._texts.items() if text is not None)

    def _keep_comments(self) -> None:
        own = self._run / RECIPE
        if own.exists() and any(
            line.lstrip().startswith("#") or " # " in line for line in read_text(own).splitlines()
        ):
            shutil.copy(own, own.with_name(RECIPE + EDITED))
            note(f"{own} is written anew; the one with your comments is {RECIPE}{EDITED}")

    def _write(self, texts: Iterable[tuple[str, str]]) -> None:
        for name, text in sorted(texts, reverse=True):
            with writing_file(self._run / name) as file:
                file.write(text)


def _listed(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={_spelt(value)}" for key, value in settings.items())


def _described(changes: Mapping[str, Change]) -> str:
    return ", ".join(f"{key} from {_spelt(a)} to {_spelt(b)}" for key, (a, b) in changes.items())


def _spelt(value: Any) -> str:
    return json.dumps(value) if value is None or isinstance(value, bool) else brief(value)
