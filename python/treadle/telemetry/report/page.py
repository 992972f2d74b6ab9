"""Puts the page together. The template escapes every value, so a sample's text stays text."""

import json
from collections import deque
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from treadle.base.errors import InputError, naming
from treadle.base.files import writing_file
from treadle.base.run_files import EXPORTED, RECIPE, SAMPLES, is_run
from treadle.recipe.loading import load_recipe
from treadle.recipe.schema import Recipe
from treadle.telemetry.names import is_own
from treadle.telemetry.report import figures, logs
from treadle.telemetry.report.bottleneck import RECENT_STEPS, find_bottleneck
from treadle.telemetry.report.curves import Curve
from treadle.telemetry.report.diagnosis import REWARD_MEAN, Diagnosis, Finding

# By metric, its title. Each reward function's curve follows the first, and the user's own the last.
_LEARNING = {
    "reward": "Reward",
    "frac_reward_zero_std": "Groups without signal",
    "loss": "Loss",
    "mean_token_accuracy": "Token accuracy",
    "rewards/accuracies": "Preference accuracy",
    "rewards/margins": "Reward margin",
    "logps/chosen": "Log-prob of the chosen answers",
    "entropy": "Entropy",
    "kl": "KL",
    "completions/mean_length": "Completion length",
    "completions/clipped_ratio": "Completions cut off",
    "tools/call_frequency": "Tool calls in an episode",
    "grad_norm": "Gradient norm",
    "learning_rate": "Learning rate",
}
_SPEED = {"treadle/tokens_per_second": "Tokens a second", "step_time": "Seconds a step"}
_SAMPLES_SHOWN, _MOST_CURVES, _MOST_RUNS = 3, 64, 6


class Report:
    """Keeps the curves, so that each `write` reads only what was logged since the last."""

    def __init__(self, run: Path) -> None:
        self.run, self._tail, self._diagnosis = run, logs.MetricsTail(run), Diagnosis()
        self.curves = {key: Curve(key) for key in _LEARNING | _SPEED}
        self._recent: deque[logs.Record] = deque(maxlen=RECENT_STEPS + 1)

    def findings(self, recipe: Recipe, *, has_ended: bool) -> list[Finding]:
        self._catch_up()
        return self._diagnosis.findings(recipe, has_ended=has_ended) if self._recent else []

    def summary(self) -> dict[str, Any]:
        """What both kinds of page say of a run."""
        with naming(run := self.run):
            if not is_run(run):
                raise InputError("it is not a run's folder")
            self._catch_up()
            if not self._recent:
                raise InputError("the run has not finished a step yet")
        recipe, last = load_recipe(run / RECIPE), self._recent[-1]["step"]
        has_ended = last == recipe.train.steps or (run / EXPORTED).exists()
        return {
            "name": run.resolve().name,
            "recipe": recipe,
            "last": last,
            "findings": self.findings(recipe, has_ended=has_ended),
            "bottleneck": find_bottleneck(recipe, list(self._recent)),
        }

    def write(self, step: int | None = None) -> Path:
        """The timeline and the samples are those of `step`, by default the last."""
        run, summary = self.run, self.summary()
        if step is not None and not 1 <= step <= summary["last"]:
            raise InputError(f"--step {step}: {run} has steps 1 to {summary['last']}")
        step, reach = step or summary["last"], summary["recipe"].sampling.max_staleness + 1
        return _write(
            run / "report.html",
            [self],
            runs=[summary],
            step=step,
            lanes=figures.lanes(logs.read_events(run, range(step - reach, step + reach + 1)), step),
            samples=_extremes(logs.read_samples(run / SAMPLES, step)),
        )

    def _catch_up(self) -> None:
        for line in self._tail.read():
            if seconds := logs.number(line, "step_time"):
                line["treadle/tokens_per_second"] = (
                    logs.number(line, "step_tokens") or 0
                ) / seconds
            self._recent.append(line)
            self._diagnosis.add(line)
            for key in line if "reward" in line else ():
                is_wanted = REWARD_MEAN.fullmatch(key) or not is_own(key)
                if is_wanted and key not in self.curves and len(self.curves) < _MOST_CURVES:
                    self.curves[key] = Curve(key)
            for curve in self.curves.values():
                curve.add(line)


def write_comparison(runs: Sequence[Path]) -> Path:
    """Into the first run's folder."""
    if len(runs) > _MOST_RUNS:
        raise InputError(f"a page compares at most {_MOST_RUNS} runs")
    reports = list(map(Report, runs))
    summaries = [report.summary() for report in reports]
    if len({summary["name"] for summary in summaries}) < len(runs):
        summaries = [own | {"name": str(run)} for own, run in zip(summaries, runs, strict=True)]
    settings = [{"task": own["recipe"].task} | own["recipe"].by_key() for own in summaries]
    values = {key: [own[key] for own in settings] for key in settings[0]}
    differing = {key: own for key, own in values.items() if own.count(own[0]) < len(own)}
    return _write(
        runs[0] / "comparison.html", reports, runs=summaries, settings=differing, samples={}
    )


def _write(path: Path, reports: Sequence[Report], **values: Any) -> Path:
    def charts(titles: dict[str, str]) -> list[figures.Chart]:
        drawn = (
            figures.chart(t, [r.curves.get(key) for r in reports]) for key, t in titles.items()
        )
        return list(filter(None, drawn))

    added = [key for report in reports for key in report.curves if key not in _LEARNING | _SPEED]
    functions = {
        key: f"Reward: {found[1]}" for key in added if (found := REWARD_MEAN.fullmatch(key))
    }
    learning = {"reward": ""} | functions | _LEARNING | {k: k for k in added if k not in functions}
    text = _template().render(learning=charts(learning), speed=charts(_SPEED), **values)
    with writing_file(path) as file:
        file.write(text.encode(errors="replace").decode())
    return path


def _extremes(logged: list[logs.Record]) -> dict[str, list[logs.Record]]:
    distinct = {
        repr((sample.get("prompt_ids"), sample.get("completion_ids"), reward)): sample
        for sample in logged
        if (reward := logs.number(sample, "reward")) is not None
    }
    samples = sorted(distinct.values(), key=lambda sample: sample["reward"], reverse=True)
    count = min(_SAMPLES_SHOWN, (len(samples) + 1) // 2)
    return {"Best": samples[:count], "Worst": samples[::-1][:count]} if samples else {}


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"readable": _readable, "short": _short}
    return environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))


def _short(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.3g}"


def _turn(message: dict[str, Any]) -> str:
    calls = message.get("tool_calls")
    functions = (
        (c.get("function") for c in calls if isinstance(c, dict)) if isinstance(calls, list) else ()
    )
    made = (
        f"\n  calls {f.get('name')} with {_readable(f.get('arguments'))}"
        for f in functions
        if isinstance(f, dict)
    )
    return f"{message.get('role')}: {_readable(message.get('content'))}{''.join(made)}"


def _readable(prompt: Any) -> str:
    if isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt):
        return "\n".join(map(_turn, prompt))
    return prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False)
