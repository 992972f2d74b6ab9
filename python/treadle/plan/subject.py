"""What a plan needs to know of a recipe's model and data. It loads no torch and no weight."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self, cast

from treadle import _plan, hub
from treadle.data.columns import IGNORE
from treadle.data.dialects import read_example, read_prompt
from treadle.data.encode import encode_example, encode_prompt
from treadle.data.rows import Rows, matching_files
from treadle.data.splits import open_rows
from treadle.data.tasks import TASK_PREFIX
from treadle.errors import InputError, naming
from treadle.model.adapter import is_adapter
from treadle.model.source import Source
from treadle.model.tokenizer import MAX_TOKENS
from treadle.pins import Pins
from treadle.plan.hardware import Hardware
from treadle.plan.request import Lengths, make_request, model_request
from treadle.recipe import Recipe, TuningSettings
from treadle.roles.parts import parts_of

if TYPE_CHECKING:
    from treadle.engine import ModelInfo

_SAMPLED_ROWS = 256
_ASSUMED_LENGTH = 2048


class _Outline(Source):
    """A source that the planner describes, in the engine's place."""

    @cached_property
    def described(self) -> dict[str, Any]:
        tuning = self.tuning.model_copy(update={"adapter": None})
        with naming(self.name):
            return _plan.describe(model_request(tuning, self.config, "float32", "float32"))

    def _describe(self, *, adapters: bool) -> "ModelInfo":
        return cast("ModelInfo", SimpleNamespace(**self.described))


@dataclass(frozen=True)
class Subject:
    recipe: Recipe
    source: _Outline
    data: Lengths
    basis: str
    """Where `data` came from, for the user to read."""

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        model, data = recipe.model, recipe.data
        is_remote = bool(model.path and hub.is_hub_id(model.path))
        is_written_out = is_remote and "model_type" in model.config
        source = _Outline(
            None if is_written_out else model.path,
            config=model.config,
            init="random",  # Asks for no weights.
            chat_template=data.chat_template,
            chat_template_kwargs=data.chat_template_kwargs,
            stop_tokens=recipe.grpo.stop_tokens,
            **model.model_dump(include=set(TuningSettings.model_fields)),
        )
        if model.init == "pretrained" and model.path and is_adapter(Path(model.path)):
            source.tuning.adapter = model.path
        _ = source.info
        if is_written_out or not _is_here(data.path):
            limit = data.cut_length or data.pack_length or _ASSUMED_LENGTH
            noun = "prompt" if recipe.task == "grpo" else "row"
            basis = f"every {noun} taken to have {limit:,} tokens, as data.path was not read"
            return cls(recipe, source, Lengths([limit]), basis)
        with naming("data.path"):
            rows = open_rows(data, data.path, "train", Pins())
        sample = _sample(recipe, source, rows, data.cut_length or MAX_TOKENS)
        return cls(recipe, source, sample, f"lengths from {len(sample.lengths)} rows of data.path")

    def request(self, hardware: Hardware) -> dict[str, Any]:
        source = self.source
        return make_request(self.recipe, source.config, self.data, hardware, source.tuning)

    def check_roles(self, hardware: Hardware) -> None:
        """Refuses a worker's layout that the model does, in the words of its own section."""
        layouts = {part.role: part.layout for part in parts_of(self.recipe)[1:]}
        for role, layout in layouts.items():
            alone = self.request(hardware) | {"parallel": layout.model_dump(), "grpo": None}
            try:
                _plan.rank_graph(alone, 0)
            except InputError as error:
                raise InputError(str(error).replace("parallel.", f"{role}.")) from None


def _is_here(path: str) -> bool:
    if path.startswith(TASK_PREFIX):
        return True
    with naming("data.path"):
        return not hub.is_hub_id(path) and bool(matching_files(Path(path)))


def _sample(recipe: Recipe, source: Source, rows: Rows, limit: int) -> Lengths:
    lengths, targets = [], 0
    step = max(1, len(rows) // _SAMPLED_ROWS)
    for index in itertools.islice(range(0, len(rows), step), _SAMPLED_ROWS):
        try:
            fields = rows.parse(index, rows.read(index)).fields
            if recipe.task == "grpo":
                length = len(encode_prompt(read_prompt(fields), source, limit))
                lengths += [length] if length <= limit else []
                continue
            only = recipe.data.assistant_only_loss
            sequences = encode_example(read_example(fields), source, only, limit)
        except InputError as error:
            rows.reject(index, error)
            continue
        for labels in (sequence.labels[:limit] for sequence in sequences):
            if count := sum(label != IGNORE for label in labels[1:]):
                lengths.append(len(labels))
                targets += count
    if not lengths:
        raise InputError(f"data.path: no sampled row can be used at a length of {limit} tokens")
    return Lengths(lengths, targets / sum(lengths))
