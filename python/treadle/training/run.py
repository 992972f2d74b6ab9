"""Gives a task what it needs, and takes it through the steps that its run has left."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from treadle.base.errors import InputError
from treadle.base.files import remove_folder
from treadle.base.progress import note
from treadle.base.stopping import Stop
from treadle.checkpoint.checkpointer import Checkpointer
from treadle.checkpoint.history import History
from treadle.data.rows import Rows
from treadle.data.sets import open_dataset
from treadle.distributed.group import RankGroup
from treadle.model.digest import digest_of
from treadle.model.distributed import DistributedModel, Trainer
from treadle.model.source import Source
from treadle.plan.fit import fit_memory, keep_bytes
from treadle.plan.request import Lengths
from treadle.recipe.schema import Recipe
from treadle.rewards.calls import Rewards
from treadle.roles.actor import Actor
from treadle.roles.launch import Pools
from treadle.telemetry.logs import RunLogs, logged_metrics
from treadle.telemetry.report.logs import Record
from treadle.training.distill import Distill
from treadle.training.dpo import Dpo
from treadle.training.grpo import Grpo
from treadle.training.health import DivergedError
from treadle.training.loop import Loop
from treadle.training.reference_scores import ReferenceScores
from treadle.training.schedule import Schedule
from treadle.training.sft import Sft
from treadle.training.stream import open_player, open_stream
from treadle.training.task import Resources, Task

TASKS: dict[str, type[Task]] = {"sft": Sft, "grpo": Grpo, "dpo": Dpo, "distill": Distill}


class Run:
    def __init__(
        self,
        recipe: Recipe,
        source: Source,
        teacher: Source | None,
        rows: Rows,
        held_out: Rows | None,
        rank_group: RankGroup,
        open_keys: list[str],
    ) -> None:
        """Checks the rows, the rewards and the memory. It reads no weight, and writes nothing.

        It may change the recipe's `open_keys`, so that the run fits.
        """
        self._recipe, self._source, self._rank_group = recipe, source, rank_group
        self._output, self._task, needs = Path(recipe.output), TASKS[recipe.task], recipe.needs
        self.data = data = open_dataset(recipe, rows, source, teacher)
        self._held_out = open_dataset(recipe, held_out, source, teacher) if held_out else None
        self._teacher, self._rewards = teacher, None
        if needs.rewards:
            self._rewards = Rewards.for_run(needs.rewards, source, data, self._held_out)
            with ExitStack() as stack:  # It checks the template.
                open_player(recipe, source, self._rewards, stack)
        if needs.sampler:
            n, max_tokens = needs.sampler.num_generations, needs.sampler.max_completion_length
            rank_group.expect(*data.typical_group(n, max_tokens))
        else:
            rank_group.expect(data.typical_length, data.target_share)
        lengths = Lengths(data.lengths, data.target_share)
        free = fit_memory(recipe, source, lengths, teacher, open_keys)
        self._keep_bytes = keep_bytes(recipe, source, free)

    def finish(
        self,
        history: History,
        pools: Pools,
        callbacks: Sequence[Callable[[Record], object]],
        stop: Stop,
    ) -> Path | None:
        """Returns the checkpoint that makes the model, or None if the run was stopped."""
        recipe, code = self._recipe, self._rewards.digest if self._rewards else None
        checkpointer = Checkpointer(recipe, history, self._source, self.data, self._teacher, code)
        state, retention = checkpointer.state, checkpointer.retention
        schedule = Schedule(recipe, self.data, state)
        unevaluated = self._unevaluated(schedule, state.step)
        if schedule.is_done:
            history.refuse_late_changes(checkpointer.changes)
        if schedule.is_done and not unevaluated:
            if "model.export_dtype" in checkpointer.changes:
                history.record(recipe, state.step, checkpointer.changes, code)
            note(f"{self._output} is already at step {state.step}; nothing is left to train")
            with closing(RunLogs(recipe, state.step)) as logs:  # A kill may have followed the save.
                logs.write_report()
            return checkpointer.final()

        if self._source.has_adapters:
            self._prepare_base(resumes=retention.newest is not None)
        scores = self._score_ahead(checkpointer, schedule) if recipe.needs.scores_ahead else None
        model, trainer = self._load(checkpointer)
        with checkpointer.recording_settings(), ExitStack() as stack:
            logs = stack.enter_context(closing(RunLogs(recipe, state.step)))
            actor = Actor(model, trainer, logs.timeline, checkpointer.stored_weights, stop)
            stream = open_stream(
                recipe, self._source, self._teacher, self._rewards, actor, pools, stack
            )
            given = Resources(
                recipe,
                self._source,
                self.data,
                self._held_out,
                schedule,
                actor,
                stream,
                self._teacher,
                scores,
            )
            stop.defer(model.shared.local.cancel)
            try:
                Loop(given, self._task(given), checkpointer, logs, callbacks).run(unevaluated)
            except DivergedError as error:
                kept = f". The run resumes from step {retention.step}" * bool(retention.step)
                raise InputError(f"{error}{kept}") from None
        stop.cancel = None
        self.data.report()
        if not stop.requested:
            logs.conclude()
            return checkpointer.final()
        steps = schedule.steps
        note(f"stopped after step {state.step} of {steps}; the same command resumes the run")
        return None

    def _unevaluated(self, schedule: Schedule, step: int) -> Record | None:
        """The metrics of the checkpoint's step, if a stop came before its evaluation ended."""
        if not (step and self._held_out and schedule.is_due(self._recipe.train.eval_every)):
            return None
        metrics = logged_metrics(self._output, step)
        return None if not metrics or f"eval_{self._task.metric}" in metrics else metrics

    def _score_ahead(self, checkpointer: Checkpointer, schedule: Schedule) -> ReferenceScores:
        """Of the pairs that the remaining steps and the evaluations take."""
        recipe, source, first = self._recipe, self._source, checkpointer.state.identity
        dtype, seed = (
            source.weights(dtype=recipe.model.dtype, adapters=False).dtype,
            recipe.train.seed,
        )

        def load() -> DistributedModel:
            if source.stands_in:
                raise InputError(
                    "more pairs need scoring by the model that the run began with; "
                    "name that in model.path"
                )
            return DistributedModel(self._rank_group, source.weights(dtype=dtype, seed=seed))

        scores = ReferenceScores(self._output, digest_of([first.model, first.adapter, dtype, seed]))
        held_out = self._held_out
        trained = (pair for row in schedule.rows_left() for pair in self.data.at(row))
        steps = schedule.steps - checkpointer.state.step
        count = min(steps * recipe.train.batch_size, len(self.data.rows))
        count += len(held_out.rows) if held_out else 0
        pairs = itertools.chain(trained, held_out or ())
        scores.fill(pairs, count, load, recipe.train.micro_batch_tokens)
        return scores

    def _load(self, checkpointer: Checkpointer) -> tuple[DistributedModel, Trainer]:
        settings, optimizer = self._recipe.train, self._recipe.optimizer
        newest = checkpointer.retention.newest
        with checkpointer.stored_weights() as weights:
            model = DistributedModel(self._rank_group, weights)
        trainer = model.make_trainer(
            betas=(optimizer.betas[0], optimizer.betas[1]),
            eps=optimizer.eps,
            weight_decay=optimizer.weight_decay,
            decay_vectors=optimizer.decay_vectors,
            max_grad_norm=optimizer.max_grad_norm,
            micro_batch_tokens=settings.micro_batch_tokens,
            recompute=settings.recompute,
            keep_bytes=self._keep_bytes,
        )
        if newest:
            trainer.call("load_state", newest)
            note(f"resuming from {newest}")
        size = f"{model.info.num_parameters:,} parameters, {model.info.num_trainable:,} trainable"
        note(f"{self._recipe.task} on {self._source.name}: {size}, {len(self.data.rows):,} rows")
        for remark in model.info.training_notes:
            note(remark)
        return model, trainer

    def _prepare_base(self, *, resumes: bool) -> None:
        """An adapter is of use only with the very model that it was trained on."""
        recipe, source, base = self._recipe, self._source, self._output / "base"
        if source.random:
            if not resumes:
                remove_folder(base)  # An attempt that saved nothing may have had other settings.
            dtype, seed = recipe.model.dtype, recipe.train.seed
            source.keep_random_base(base, self._rank_group, dtype=dtype, seed=seed)
            note(f"the adapter's base has random weights, which are kept in {base}")
        elif source.base.config:
            note(
                "adapter/ keeps the changes in model.config, which treadle applies and peft does "
                "not; elsewhere, repeat them or load model/"
            )
