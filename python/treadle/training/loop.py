"""The loop that every task shares: step, evaluate, log and save."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from treadle.base.errors import InputError, RankError, WorkerError, naming
from treadle.base.progress import note, progress
from treadle.base.stopping import StepGivenUpError
from treadle.checkpoint.best import Best, updated
from treadle.checkpoint.checkpointer import Checkpointer
from treadle.model.digest import digest_of
from treadle.recipe.loading import plain
from treadle.telemetry.logs import RunLogs
from treadle.telemetry.report.logs import Record
from treadle.telemetry.timeline import CONTROLLER
from treadle.training.estimates import Estimates
from treadle.training.health import Health, IdleError
from treadle.training.task import Resources, StepResult, Task, mean

_SKIP_REASONS = {
    "no_targets": "it has no target tokens",
    "non_finite": "its loss or gradient is not finite",
}
# The settings that change what an evaluation measures.
_MEASURING = (
    *("data.max_length", "data.assistant_only_loss", "dpo.", "distill.beta", "grpo.reward_weights"),
    *(
        f"{s}.{key}"
        for s in ("grpo", "distill")
        for key in ("temperature", "top_k", "top_p", "min_p")
    ),
    *("grpo.max_completion_length", "distill.max_completion_length"),
)


class Loop:
    def __init__(
        self,
        given: Resources,
        task: Task,
        checkpointer: Checkpointer,
        logs: RunLogs,
        callbacks: Sequence[Callable[[Record], object]],
    ) -> None:
        self._callbacks = callbacks
        self._recipe, self._actor, self._stop = given.recipe, given.actor, given.actor.stop
        self._task, self._schedule, self._epoch = (
            task,
            given.schedule,
            given.data.rows.mixture.length,
        )
        self._held_out = given.held_out
        self._checkpointer, self._state, self._logs = checkpointer, checkpointer.state, logs
        self._health = Health(has_learned=checkpointer.retention.newest is not None)

    def run(self, unevaluated: Record | None) -> None:
        """Until the last step or a stop, and then saves.

        `unevaluated` are the metrics of the last step taken, if a stop cut its evaluation short.
        """
        try:
            if unevaluated:
                self._make_up_evaluation(unevaluated)
            self._take_steps()
        except StepGivenUpError:
            pass
        except IdleError as error:
            self._save_and_raise(error)
        if failure := self._stop.failure:
            self._save_and_raise(failure)
        self._save()
        if self._schedule.stops_early and (best := self._state.best):
            note(f"stopping early: no evaluation has been better than that of step {best.step}")

    def _take_steps(self) -> None:
        state, schedule = self._state, self._schedule
        with progress("step", schedule.steps, state.step) as display:
            while not schedule.is_done and not self._stop.requested:
                with naming(f"step {state.step + 1}"):
                    initial = self._evaluate_on_start()
                    result, metrics = self._step()
                    self._health.has_learned |= not result.idle
                    metrics |= initial | self._evaluate_if_due()
                self._logs.add_step(state.step, metrics, result.samples)
                status = _shown(self._task.metric, metrics[self._task.metric])
                display.update(state.step, result.tokens, status, schedule.steps)
                self._health.observe(result, metrics, state.step, is_last=schedule.is_done)
                is_best = self._checkpointer.best_step == state.step
                if is_best or schedule.is_due(self._recipe.train.save_every):
                    self._save()
                if self._call_back(metrics) and not schedule.is_done:
                    return self._end_here(metrics)

    def _call_back(self, metrics: Record) -> bool:
        """Whether one asks for the end. What a function such as `write` returns is no request."""
        try:
            answers = [call({"step": self._state.step} | metrics) for call in self._callbacks]
        except Exception:
            self._save()
            raise
        return any(plain(answer) is True for answer in answers)

    def _end_here(self, metrics: Record) -> None:
        note(f"a callback ends the run after step {self._state.step}")
        if self._held_out and f"eval_{self._task.metric}" not in metrics:
            self._make_up_evaluation(metrics)

    def _make_up_evaluation(self, metrics: Record) -> None:
        self._logs.amend_step(self._state.step, metrics, self._evaluate())
        if self._state.best:
            self._save(again=True)

    def _step(self) -> tuple[StepResult, Record]:
        state, step, began = self._state, self._state.step + 1, time.monotonic()
        lr, batches = self._schedule.learning_rate(step), self._schedule.batches()
        with self._stop.saving_on(InputError, step):
            batch = next(batches)
        with self._stop.saving_on(WorkerError, step):
            result = self._task.step(itertools.chain([batch], batches), lr)
        ended = time.monotonic()
        self._logs.timeline.add("global_step", began, ended, step, CONTROLLER, 0)
        state.step, state.position = step, result.end or batch.end
        state.num_tokens += result.tokens
        return result, self._metrics(result, lr, ended - began)

    def _metrics(self, result: StepResult, lr: float, seconds: float) -> Record:
        state, updates = self._state, result.updates
        metrics: Record = {
            "loss": mean([update.loss for update in updates]),
            "grad_norm": mean([update.grad_norm for update in updates]),
            "learning_rate": lr,
            "step_time": seconds,
            "num_tokens": state.num_tokens,
            "epoch": state.position / self._epoch,
            "step_tokens": result.tokens,
            "step_computed_tokens": sum(update.computed_tokens for update in updates),
        }
        for name in sorted({name for update in updates for name in update.auxiliary_losses}):
            metrics[name] = mean([update.auxiliary_losses.get(name) for update in updates])
        self._actor.trace_step(updates, state.step)
        if sampler := self._recipe.needs.sampler:
            metrics |= self._logs.timeline.metrics(state.step, sampler.placement)
        if (idle := mean([update.idle_share for update in updates])) is not None:
            metrics["perf/pipeline_idle_share"] = idle
        metrics |= result.metrics
        for reason in {update.skipped for update in updates if update.skipped}:
            metrics["skipped"] = reason
            note(f"step {state.step}: an update was skipped, because {_SKIP_REASONS[reason]}")
        return metrics

    def _evaluate_on_start(self) -> Record:
        is_due = self._recipe.train.eval_on_start and not self._state.step
        return self._evaluate("initial_") if is_due else {}

    def _evaluate_if_due(self) -> Record:
        if self._held_out and self._schedule.is_due(self._recipe.train.eval_every):
            with suppress(StepGivenUpError):
                return self._evaluate()
            note(f"after {self._state.step} steps: the evaluation is left until the run resumes")
        return {}

    def _evaluate(self, prefix: str = "") -> Record:
        state, metric, estimates, samples = self._state, self._task.metric, Estimates(), []
        with (
            self._stop.saving_on((InputError, WorkerError), 0),
            self._logs.timeline.span("evaluation", max(state.step, 1)),
        ):
            seen = self._schedule.trainer_state(state.step, state.position)
            for part in self._task.evaluate(seen, by_row=False):
                estimates.add(part)
                samples += part.samples
        values = {name: estimate.value for name, estimate in estimates.result().items()}
        self._logs.add_evaluation(state.step, samples)
        if state.step:
            self._compare(values[metric])
        assert self._held_out
        self._held_out.report()
        note(f"after {state.step} steps: {_shown(f'{prefix}eval_{metric}', values[metric])}")
        return {f"{prefix}eval_{name}": value for name, value in values.items()}

    def _compare(self, value: float | None) -> None:
        """With the best evaluation so far. Weights that cannot be saved do not compete."""
        train, state, held_out = self._recipe.train, self._state, self._held_out
        assert held_out
        if not (train.keep_best or train.early_stopping_patience):
            state.best = None
        elif value is not None and math.isfinite(value) and self._health.has_learned:
            settings = {k: v for k, v in self._recipe.by_key().items() if k.startswith(_MEASURING)}
            measure = digest_of(
                [held_out.rows.digest().hex(), self._checkpointer.reward_code, settings]
            )
            if state.best and state.best.measure != measure:
                note(f"the evaluation has changed, so step {state.best.step} is no longer the best")
            new = Best(step=state.step, value=value, measure=measure, is_kept=train.keep_best)
            state.best = updated(state.best, new, higher_is_better=self._task.higher_is_better)

    def _save(self, *, again: bool = False) -> None:
        """A run that has learned nothing is not saved, and so starts over once that is mended."""
        if not ((again or self._checkpointer.is_behind) and self._health.has_learned):
            return
        step = self._state.step
        # These weights may be ruined, and an older checkpoint the only way back.
        is_suspect = self._health.is_suspect or self._stop.failure
        with self._logs.timeline.span("save", step):
            self._health.require_sound(self._actor.model, step)
            self._logs.sync()
            self._checkpointer.save(self._actor.trainer, prune=not is_suspect)
        self._logs.timeline.write(step)
        self._logs.write_report()

    def _save_and_raise(self, failure: InputError | WorkerError) -> NoReturn:
        with suppress(InputError, RankError):  # The failure may have ended other ranks.
            self._save()
        step = self._checkpointer.retention.step
        kept = f". The run is saved at step {step}, and resumes if its data stays the same"
        raise type(failure)(f"{failure}{kept * bool(step)}") from failure.__cause__


def _shown(name: str, value: float | None) -> str:
    return f"{name} {'none' if value is None else f'{value:.4f}'}"
