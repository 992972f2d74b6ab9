"""A recipe's evaluation, outside a run and for any model."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from pathlib import Path

from treadle.base.errors import InputError, naming
from treadle.base.progress import progress
from treadle.base.run_files import STATE
from treadle.base.stopping import StepGivenUpError, Stop
from treadle.checkpoint.storage import State, read_checkpoint
from treadle.data.rows import Rows
from treadle.data.sets import open_dataset
from treadle.distributed.group import RankGroup
from treadle.model.distributed import DistributedModel
from treadle.model.pins import Pins
from treadle.model.source import Source
from treadle.model.teacher import open_teacher, require_same_vocabulary
from treadle.recipe.schema import Recipe
from treadle.recipe.sections import ModelSettings
from treadle.rewards.calls import Rewards
from treadle.rewards.runners import TrainerState
from treadle.roles.actor import Actor
from treadle.telemetry.timeline import Timeline
from treadle.training.estimates import Part
from treadle.training.reference_scores import ReferenceScores
from treadle.training.run import TASKS
from treadle.training.schedule import Schedule
from treadle.training.stream import open_stream
from treadle.training.task import Resources


class Evaluation:
    """Of one model. Making it checks the model and the rows, and reads no weight."""

    def __init__(
        self, recipe: Recipe, pins: Pins, rows: Rows, path: str | None, epoch_rows: int
    ) -> None:
        """Without a `path`, the model is the one that the recipe begins with."""
        self._recipe = recipe = recipe.model_copy(deep=True)
        recipe.sampling.placement, recipe.sampling.max_staleness = "colocated", 0
        recipe.grpo.beta, recipe.rollout.replicas = 0, 1  # An evaluation takes no KL.
        self._first = Source.from_settings(recipe, pins) if recipe.needs.scores_ahead else None
        if path:
            recipe.model = ModelSettings(path=path, dtype=recipe.model.dtype)
            pins = Pins(hub_commits=pins.hub_commits, began=pins.began)
        self.source = source = Source.from_settings(recipe, pins)
        source.is_frozen = True
        source.weights().check()
        if self._first:
            with naming("DPO measures a model against the recipe's own"):
                require_same_vocabulary(source, self._first)
        self._teacher = open_teacher(recipe, source)
        self._data = open_dataset(recipe, rows, source, self._teacher)
        is_checkpoint = path and Path(path, STATE).is_file()
        state = read_checkpoint(Path(path)) if path and is_checkpoint else None
        step, position = (state.step, state.position) if state else (0, 0)
        self._seen = TrainerState(step, recipe.train.steps or step, position / epoch_rows)

    def parts(self, rank_group: RankGroup) -> Iterator[Part]:
        """One for each row."""
        recipe, source, data, stop = self._recipe, self.source, self._data, Stop()
        needed = recipe.needs.rewards
        rewards = Rewards.for_run(needed, source, data, None) if needed else None
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            scores = self._score_ahead(scratch, rank_group)
            weights = source.weights(dtype=recipe.model.dtype, seed=recipe.train.seed)
            timeline = Timeline(scratch / "trace.json", 0)
            model = DistributedModel(rank_group, weights)
            actor = Actor(model, None, timeline, lambda: nullcontext(weights), stop)
            stream = open_stream(recipe, source, self._teacher, rewards, actor, {}, stack)
            schedule = Schedule(recipe, data, State.model_construct())
            given = Resources(
                recipe, source, data, data, schedule, actor, stream, self._teacher, scores
            )
            display = stack.enter_context(progress("row", rows := len(set(data.kept))))
            try:
                for done, part in enumerate(
                    TASKS[recipe.task](given).evaluate(self._seen, by_row=True), 1
                ):
                    display.update(done, 0, total=rows)
                    yield part
            except StepGivenUpError:
                raise stop.failure or InputError("the evaluation was stopped") from None

    def _score_ahead(self, scratch: Path, rank_group: RankGroup) -> ReferenceScores | None:
        if not self._first:
            return None
        train, scores = self._recipe.train, ReferenceScores(scratch, "")
        weights = self._first.weights(dtype=self._recipe.model.dtype, seed=train.seed)
        scores.fill(
            self._data,
            len(self._data),
            lambda: DistributedModel(rank_group, weights),
            train.micro_batch_tokens,
        )
        return scores
