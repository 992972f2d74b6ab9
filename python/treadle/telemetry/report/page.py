"""Puts the page together. The template escapes every value, so a sample's text stays text."""

import json
from collections import deque
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from treadle.base.errors import InputError, naming
from treadle.base.files import writing_file
from treadle.base.run_files import is_run
from treadle.recipe.loading import load_recipe
from treadle.telemetry.report import figures, logs
from treadle.telemetry.report.bottleneck import RECENT_STEPS, find_bottleneck
from treadle.telemetry.report.curves import Curve

_CURVES = {
    "reward": "Reward",
    "loss": "Loss",
    "rewards/accuracies": "Preference accuracy",
    "rewards/margins": "Reward margin",
    "logps/chosen": "Log-prob of the chosen answers",
    "kl": "KL",
    "entropy": "Entropy",
    "completions/mean_length": "Completion length",
    "tokens_per_second": "Tokens a second",
    "grad_norm": "Gradient norm",
    "learning_rate": "Learning rate",
}
_SAMPLES_SHOWN = 3


class Report:
    """Keeps the curves, so that each `write` reads only what was logged since the last."""

    def __init__(self, run: Path) -> None:
        self._run, self._tail = run, logs.MetricsTail(run)
        self._curves = {title: Curve(key) for key, title in _CURVES.items()}
        self._recent: deque[logs.Record] = deque(maxlen=RECENT_STEPS + 1)

    def write(self, step: int | None = None) -> Path:
        """The timeline and the samples are those of `step`, by default the last."""
        run = self._run
        with naming(run):
            if not is_run(run):
                raise InputError("it is not a run's folder")
            self._catch_up()
            if not self._recent:
                raise InputError("the run has not finished a step yet")
        last = self._recent[-1]["step"]
        if step is not None and not 1 <= step <= last:
            raise InputError(f"--step {step}: {run} has steps 1 to {last}")
        recipe, step = load_recipe(run / "recipe.yaml"), step or last
        reach = recipe.sampling.max_staleness + 1
        text = _template().render(
            name=run.resolve().name,
            recipe=recipe,
            step=step,
            last=last,
            bottleneck=find_bottleneck(recipe, list(self._recent)),
            charts=[chart for pair in self._curves.items() if (chart := figures.chart(*pair))],
            lanes=figures.lanes(logs.read_events(run, range(step - reach, step + reach + 1)), step),
            samples=_extremes(logs.read_samples(run, step)),
        )
        with writing_file(path := run / "report.html") as file:
            file.write(text.encode(errors="replace").decode())
        return path

    def _catch_up(self) -> None:
        for line in self._tail.read():
            if seconds := logs.number(line, "step_time"):
                line["tokens_per_second"] = (logs.number(line, "step_tokens") or 0) / seconds
            self._recent.append(line)
            for curve in self._curves.values():
                curve.add(line)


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
