"""The loop that SFT and GRPO share: resume, then step, log, evaluate and save."""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from treadle import engine
from treadle.errors import InputError, RankError, WorkerError, naming
from treadle.files import remove_folder
from treadle.model.folders import CONFIG
from treadle.model.source import Source
from treadle.model.weights import Weights
from treadle.parallel.models import Model, Trainer
from treadle.parallel.team import Team
from treadle.progress import note, progress
from treadle.recipe import Recipe
from treadle.report.page import Report
from treadle.rewards.runners import TrainerState
from treadle.roles.actor import Actor
from treadle.run import checkpoints, folder
from treadle.run.board import Board
from treadle.run.checkpoints import State
from treadle.run.health import DivergedError, Health, IdleError
from treadle.run.history import Change, History
from treadle.run.identity import identify
from treadle.run.shelf import Shelf
from treadle.run.task import Batch, StepResult, Task, mean
from treadle.run.timeline import CONTROLLER, Timeline
from treadle.stopping import StepGivenUpError, Stop

_SKIP_REASONS = {
    "no_targets": "it has no target tokens",
    "non_finite": "its loss or gradient is not finite",
}


class Loop:
    def __init__(
        self,
        recipe: Recipe,
        history: History,
        source: Source,
        task: Task,
        team: Team,
        keep_bytes: int,
        stop: Stop,
    ) -> None:
        self._keep_bytes, self._history = keep_bytes, history
        self._recipe, self._source, self._task, self._team = recipe, source, task, team
        self._output, self._stop, settings = Path(recipe.output), stop, recipe.train
        checkpoint, self._state, self._changes = self._resume()
        self._health = Health(has_learned=checkpoint is not None)
        self._shelf = Shelf(self._output, checkpoint, self._state.step)
        self._page = Report(self._output)
        self._state.export_dtype = recipe.model.export_dtype
        self._order = task.data.order(recipe)
        if not self._steps:
            raise InputError(f"train.epochs={settings.epochs} takes only rows that are dropped")
        if self._steps < (done := self._state.step):
            raise InputError(
                f"train.steps={self._steps}, but the run in {self._output} is at step {done}; "
                "raise train.steps, choose another output, or add --overwrite to start afresh"
            )

    @property
    def _steps(self) -> int:
        """With train.epochs over large data, an estimate that is exact by the last step."""
        state = self._state
        return self._recipe.train.steps or state.step + self._order.batches_left(state.position)

    def _resume(self) -> tuple[Path | None, State, dict[str, Change]]:
        recipe, source, output = self._recipe, self._source, self._output
        checkpoint, stored = checkpoints.latest_checkpoint(output) or (None, None)
        if not stored and (output / "model" / CONFIG).exists():
            raise InputError(
                f"{output} holds a trained model but no checkpoint to resume; "
                "choose another output, or add --overwrite to start afresh"
            )
        identity = identify(recipe, source, self._task.data, stored.identity if stored else None)
        changes = self._history.changes(recipe, self._task.reward_code)
        if (
            stored
            and not source.stands_in
            and stored.identity.inputs not in (None, identity.inputs)
        ):
            digests = (stored.identity.inputs or "", identity.inputs or "")
            changes["the tokenizer, template or columns"] = (digests[0][:8], digests[1][:8])
        elif stored and source.stands_in:
            identity.inputs = stored.identity.inputs
        counts = stored.model_dump(include={"step", "position", "num_tokens"}) if stored else {}
        return checkpoint, State(**counts, **source.pins.model_dump(), identity=identity), changes

    def finish(self) -> Path | None:
        """Takes the remaining steps and returns the last checkpoint, or None if it was stopped."""
        state, output = self._state, self._output
        unevaluated = self._unevaluated()
        if state.step == self._steps:
            self._history.refuse_late_changes(self._changes)
        if state.step == self._steps and not unevaluated:
            note(f"{output} is already at step {state.step}; nothing is left to train")
            self._rewind()  # The last start may have been killed just after it saved.
            self._report()
            return self._shelf.newest
        model, trainer = self._start()
        first = state.step
        take_back = self._history.record(self._recipe, first, self._changes, self._task.reward_code)
        actor = Actor(model, trainer, self._rewind(), self._stored_weights, self._stop)
        try:
            self._train(actor, unevaluated)
        except InputError as error:
            if self._shelf.step == first:
                take_back()  # No stored weights come of those settings.
            if not isinstance(error, DivergedError):
                raise
            kept = f". The run resumes from step {self._shelf.step}" * bool(self._shelf.step)
            raise InputError(f"{error}{kept}") from None
        self._stop.cancel = None
        if not self._stop.requested:
            return self._shelf.newest
        note(f"stopped after step {state.step} of {self._steps}; the same command resumes the run")
        return None

    def _train(self, actor: Actor, unevaluated: dict[str, Any] | None) -> None:
        with self._task.running(actor):
            self._stop.cancel = actor.model.shared.local.cancel
            self._stop.defer()
            try:
                if unevaluated:
                    self._evaluate_late(actor.timeline, unevaluated)
                self._take_steps(actor)
            except StepGivenUpError:
                pass
            except IdleError as error:
                self._end_with(error, actor)
            if failure := self._stop.failure:
                self._end_with(failure, actor)
            if self._state.step > self._shelf.step:
                self._save(actor)

    def _end_with(self, failure: InputError | WorkerError, actor: Actor) -> NoReturn:
        if self._state.step > self._shelf.step:
            with suppress(InputError, RankError):  # The failure may have ended other ranks.
                self._save(actor)
        step = self._shelf.step
        kept = f". The run is saved at step {step}, and resumes if its data stays the same"
        raise type(failure)(f"{failure}{kept * bool(step)}") from failure.__cause__

    def _unevaluated(self) -> dict[str, Any] | None:
        """The metrics of the checkpoint's step, if a stop came before its evaluation ended."""
        recipe, step = self._recipe, self._state.step
        if not (step and recipe.data.eval_path and self._is_due(recipe.train.eval_every)):
            return None
        metrics = folder.logged_metrics(self._output, step)
        return None if not metrics or self._task.eval_metric in metrics else metrics

    def _evaluate_late(self, timeline: Timeline, metrics: dict[str, Any]) -> None:
        step, metrics = self._state.step, metrics | self._evaluate(timeline)
        # The log comes last: until it has the figure, the next start does all of this again.
        numbers = {key: value for key, value in metrics.items() if key != "step"}
        Board(self._output / "tensorboard", step - 1).add(step, numbers)
        timeline.write(step)
        folder.replace_metrics(self._output, metrics)
        self._report()

    def _take_steps(self, actor: Actor) -> None:
        recipe, state, output = self._recipe, self._state, self._output
        board = Board(output / "tensorboard", state.step)
        with progress("step", self._steps, state.step) as display:
            while state.step < self._steps and not self._stop.requested:
                with naming(f"step {state.step + 1}"):
                    metrics, result = self._step(actor)
                actor.timeline.write(state.step)
                folder.append_log(output / "samples.jsonl", state.step, result.samples)
                folder.append_log(output / "metrics.jsonl", state.step, [metrics])
                board.add(state.step, metrics)
                status = _show(metrics, ["loss" if recipe.task == "sft" else "reward"])
                display.update(state.step, metrics["step_tokens"], status, self._steps)
                self._health.observe(result, metrics, state.step, is_last=state.step == self._steps)
                if self._is_due(recipe.train.save_every):
                    self._save(actor)

    def _rewind(self) -> Timeline:
        """Cuts the logs and the trace back to the checkpoint's step."""
        folder.rewind_logs(self._output, self._state.step)
        return Timeline(self._output / "trace.json", self._state.step)

    def _save(self, actor: Actor) -> None:
        output, state = self._output, self._state
        if not self._health.has_learned:
            return  # The run then starts over, once its cause is mended.
        with actor.timeline.span("save", state.step):
            self._health.require_sound(actor.model, state.step)
            folder.sync_logs(output)
            saved = checkpoints.save_checkpoint(output, state, actor.trainer, self._source)
        # These weights may be ruined, and an older checkpoint the only way back.
        is_suspect = self._health.is_suspect or self._stop.failure
        self._shelf.add(
            saved, state.step, None if is_suspect else self._recipe.train.save_total_limit
        )
        actor.timeline.write(state.step)
        self._report()

    def _report(self) -> None:
        try:
            self._page.write()
        except (InputError, OSError) as error:
            note(f"going on without report.html: {error}")

    @contextmanager
    def _stored_weights(self) -> Iterator[Weights]:
        dtype, seed = self._recipe.model.dtype, self._recipe.train.seed
        with self._shelf.lending() as checkpoint:
            yield self._source.weights(dtype=dtype, seed=seed, folder=checkpoint)

    def _start(self) -> tuple[Model, Trainer]:
        settings, optimizer = self._recipe.train, self._recipe.optimizer
        if self._source.has_adapters:
            self._prepare_base()
        with self._stored_weights() as weights:
            model = self._team.load(weights)
        trainer = Trainer(
            model,
            betas=(optimizer.betas[0], optimizer.betas[1]),
            eps=optimizer.eps,
            weight_decay=optimizer.weight_decay,
            decay_vectors=optimizer.decay_vectors,
            max_grad_norm=optimizer.max_grad_norm,
            micro_batch_tokens=settings.micro_batch_tokens,
            recompute=settings.recompute,
            keep_bytes=self._keep_bytes,
        )
        if self._shelf.newest:
            trainer.load_state(self._shelf.newest)
            note(f"resuming from {self._shelf.newest}")
        info, rows = model.info, len(self._task.data.rows)
        size = f"{info.num_parameters:,} parameters, {info.num_trainable:,} trainable"
        note(f"{self._recipe.task} on {self._source.name}: {size}, {rows:,} rows")
        for remark in info.training_notes:
            note(remark)
        return model, trainer

    def _prepare_base(self) -> None:
        """An adapter is of use only with the very model that it was trained on."""
        recipe, source, base = self._recipe, self._source, self._output / "base"
        if source.random:
            if not self._shelf.newest:
                remove_folder(base)  # An attempt that saved nothing may have had other settings.
            source.keep_random_base(
                base, self._team, dtype=recipe.model.dtype, seed=recipe.train.seed
            )
            note(f"the adapter's base has random weights, which are kept in {base}")
        elif source.base.config:
            note(
                "adapter/ keeps the changes in model.config, which treadle applies and peft does "
                "not; elsewhere, repeat them or load model/"
            )

    def _is_due(self, every: int) -> bool:
        step = self._state.step
        return step == self._steps or (every > 0 and step % every == 0)

    def _public_state(self, step: int, position: int) -> TrainerState:
        return TrainerState(step, self._steps, position / len(self._task.data.rows))

    def _batches(self) -> Iterator[Batch]:
        position = self._state.position
        for step in range(self._state.step, self._steps):
            rows, end = self._order.batch(position)
            if rows:
                yield Batch(rows, end, self._public_state(step, position))
            position = end

    def _evaluate(self, timeline: Timeline, prefix: str = "") -> dict[str, Any]:
        if not self._recipe.data.eval_path:
            return {}
        state = self._state
        with (
            self._stop.saving_on((InputError, WorkerError), 0),
            timeline.span("evaluation", max(state.step, 1)),
        ):
            measured = self._task.evaluate(self._public_state(state.step, state.position))
        metrics = {prefix + self._task.eval_metric: measured}
        note(f"after {state.step} steps: {_show(metrics, list(metrics))}")
        return metrics

    def _step(self, actor: Actor) -> tuple[dict[str, Any], StepResult]:
        state, settings, optimizer = self._state, self._recipe.train, self._recipe.optimizer
        timeline, step, first = actor.timeline, state.step + 1, not state.step
        initial = self._evaluate(timeline, "initial_") if settings.eval_on_start and first else {}
        began = time.monotonic()
        lr = engine.learning_rate(
            step,
            peak=optimizer.lr,
            total_steps=self._steps,
            warmup_steps=optimizer.warmup_steps,
            schedule=optimizer.schedule,
            min_lr=optimizer.min_lr,
        )
        with self._stop.saving_on(InputError, step):
            batch = next(batches := self._batches())
        with self._stop.saving_on(WorkerError, step):
            result = self._task.step(itertools.chain([batch], batches), lr)
        seconds = time.monotonic() - began
        timeline.add("global_step", began, began + seconds, step, CONTROLLER, 0)
        state.step += 1
        state.position = batch.end
        state.num_tokens += result.tokens
        metrics: dict[str, Any] = {
            "loss": mean([update.loss for update in result.updates]),
            "grad_norm": mean([update.grad_norm for update in result.updates]),
            "learning_rate": lr,
            "step_time": seconds,
            "num_tokens": state.num_tokens,
            "epoch": state.position / len(self._task.data.rows),
            "step_tokens": result.tokens,
            "step_computed_tokens": sum(update.computed_tokens for update in result.updates),
        }
        for name in sorted({name for update in result.updates for name in update.auxiliary_losses}):
            metrics[name] = mean([update.auxiliary_losses.get(name) for update in result.updates])
        metrics |= self._account_for_time(actor, result.updates)
        metrics |= result.metrics
        for reason in {update.skipped for update in result.updates if update.skipped}:
            metrics["skipped"] = reason
            note(f"step {state.step}: an update was skipped, because {_SKIP_REASONS[reason]}")
        metrics |= initial
        if self._is_due(settings.eval_every):
            try:
                metrics |= self._evaluate(timeline)
            except StepGivenUpError:
                note(f"after {state.step} steps: the evaluation is left until the run resumes")
        return metrics, result

    def _account_for_time(
        self, actor: Actor, updates: Sequence[engine.StepStats]
    ) -> dict[str, Any]:
        """Completes the timeline of the step that has just ended, and gives its perf/ metrics."""
        recipe, timeline, step = self._recipe, actor.timeline, self._state.step
        timeline.add_laps(actor.stopwatch.take(), step)
        for update in updates:
            timeline.add_pipeline(update, step)
        metrics = timeline.metrics(step, recipe.grpo.placement) if recipe.task == "grpo" else {}
        if (idle := mean([update.idle_share for update in updates])) is not None:
            metrics["perf/pipeline_idle_share"] = idle
        return metrics


def _show(metrics: dict[str, Any], keys: list[str]) -> str:
    return "  ".join(f"{k} {'none' if metrics[k] is None else f'{metrics[k]:.4f}'}" for k in keys)
