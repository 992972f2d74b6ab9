"""Where a run resumes, and its saves from there on."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from treadle.base.errors import InputError
from treadle.base.progress import note
from treadle.checkpoint import storage
from treadle.checkpoint.history import History
from treadle.checkpoint.identity import identify
from treadle.checkpoint.retention import CheckpointRetention
from treadle.data.dataset import Dataset
from treadle.model.distributed import Trainer
from treadle.model.folders import CONFIG
from treadle.model.source import Source
from treadle.model.weights import Weights
from treadle.recipe.schema import Recipe


class Checkpointer:
    def __init__(
        self,
        recipe: Recipe,
        history: History,
        source: Source,
        data: Dataset[Any],
        teacher: Source | None,
        reward_code: str | None,
    ) -> None:
        """Refuses a run that cannot be resumed with these inputs. `reward_code` is a digest."""
        self._recipe, self._history, self._source = recipe, history, source
        self._run, self.reward_code = Path(recipe.output), reward_code
        checkpoint, stored = storage.latest_checkpoint(self._run) or (None, None)
        if not stored and (self._run / "model" / CONFIG).exists():
            raise InputError(
                f"{self._run} holds a trained model but no checkpoint to resume; "
                "choose another output, or add --overwrite to start afresh"
            )
        identity = identify(recipe, source, data, teacher, stored.identity if stored else None)
        self.changes = history.changes(recipe, reward_code)
        """From the settings that the run last trained with."""
        if stored and source.stands_in:
            identity.inputs = stored.identity.inputs
        elif stored and (old := stored.identity.inputs) and (new := identity.inputs or "") != old:
            self.changes["the tokenizer, template or columns"] = (old[:8], new[:8])
        counts = (
            stored.model_dump(include={"step", "position", "num_tokens", "best"}) if stored else {}
        )
        self.state = storage.State(**counts, **source.pins.model_dump(), identity=identity)
        self.state.export_dtype = recipe.model.export_dtype
        self.retention = CheckpointRetention(self._run, checkpoint, self.state.step)
        self._is_saving = False

    @property
    def is_behind(self) -> bool:
        """Whether steps have been taken since the newest checkpoint."""
        return self.state.step > self.retention.step

    @property
    def best_step(self) -> int | None:
        """That of the checkpoint which is kept as the best."""
        best = self.state.best
        return best.step if best and best.is_kept and self._recipe.train.keep_best else None

    def final(self) -> Path:
        """The checkpoint that makes the run's model."""
        best, newest = self.state.best, self.retention.newest
        assert newest
        if not self._recipe.train.keep_best:
            return newest
        if not (best and best.is_kept):
            raise InputError(
                "train.keep_best was not set at this run's evaluations, or none gave a number; "
                "set it to false, raise train.steps, or add --overwrite to start afresh"
            )
        note(f"model/ is that of step {best.step}, whose evaluation was the best")
        if (checkpoint := best.checkpoint(self._run)) != newest:
            storage.read_checkpoint(checkpoint)  # Refuses a damaged one.
        return checkpoint

    def save(self, trainer: Trainer, *, prune: bool) -> None:
        self._is_saving = True
        saved = storage.save_checkpoint(self._run, self.state, trainer, self._source)
        self._is_saving = False
        limit = self._recipe.train.save_total_limit if prune else None
        self.retention.add(saved, self.state.step, limit, self.best_step)

    @contextmanager
    def stored_weights(self) -> Iterator[Weights]:
        """The newest checkpoint's, or else the source's. They can be loaded within the block."""
        dtype, seed = self._recipe.model.dtype, self._recipe.train.seed
        with self.retention.lending() as checkpoint:
            yield self._source.weights(dtype=dtype, seed=seed, folder=checkpoint)

    @contextmanager
    def recording_settings(self) -> Iterator[None]:
        """Takes the record back if they fail before any weights of theirs are stored.

        A failure to write is the disk's, and the run is to go on with them once it has room.
        """
        first = self.state.step
        take_back = self._history.record(self._recipe, first, self.changes, self.reward_code)
        try:
            yield
        except InputError as error:
            is_disk = self._is_saving or isinstance(error.__cause__, OSError)
            if self.retention.step == first and not is_disk:
                take_back()
            raise
