"""What a plan needs to know of a recipe's model and data. It loads no torch and no weight."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self, cast

from treadle import _plan
from treadle.base import hub
from treadle.base.errors import InputError, naming
from treadle.data.rows import matching_files
from treadle.data.sets import open_dataset
from treadle.data.splits import open_sources
from treadle.model.adapter import is_adapter
from treadle.model.pins import Pins
from treadle.model.source import Source
from treadle.model.teacher import open_teacher
from treadle.plan.hardware import Hardware
from treadle.plan.request import Lengths, make_request, model_request
from treadle.recipe.roles import REFERENCE, role_specs
from treadle.recipe.schema import Recipe
from treadle.recipe.sections import TASK_PREFIX, TuningSettings

if TYPE_CHECKING:
    from treadle.engine import ModelInfo

_ASSUMED_LENGTH = 2048


class _Outline(Source):
    """A source that the planner describes, in the engine's place."""

    @cached_property
    def described(self) -> dict[str, Any]:
        tuning = self.tuning.model_copy(update={"adapter": None})
        with naming(self.name):
            return _plan.describe(model_request(tuning, self.config, Hardware("", "float32", 0)))

    def _describe(self, *, adapters: bool) -> "ModelInfo":
        return cast("ModelInfo", SimpleNamespace(**self.described))


@dataclass(frozen=True)
class PlanInputs:
    recipe: Recipe
    source: _Outline
    teacher: Source | None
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
            stop_tokens=recipe.sampling.stop_tokens,
            **model.model_dump(include=set(TuningSettings.model_fields)),
        )
        if model.init == "pretrained" and model.path and is_adapter(Path(model.path)):
            source.tuning.adapter = model.path
        _ = source.info
        teacher = open_teacher(recipe, source, weights=False)
        if is_written_out or not all(_is_here(each.path) for each in data.sources):
            limit = data.cut_length or data.pack_length or _ASSUMED_LENGTH
            noun = "prompt" if recipe.needs.sampler else "row"
            basis = f"every {noun} taken to have {limit:,} tokens, as data.path was not read"
            if recipe.needs.rows == "pairs":
                basis += ", half of them the prompt"
                return cls(recipe, source, teacher, Lengths([2 * limit], 0.5), basis)
            return cls(recipe, source, teacher, Lengths([limit]), basis)
        read = open_dataset(recipe, open_sources(data, Pins()), source, teacher)
        basis = f"lengths from {len(read.lengths):,} rows of data.path"
        return cls(recipe, source, teacher, Lengths(read.lengths, read.target_share), basis)

    def request(self, hardware: Hardware) -> dict[str, Any]:
        source, teacher = self.source, self.teacher.config if self.teacher else None
        return make_request(self.recipe, source.config, self.data, hardware, source.tuning, teacher)

    def check_roles(self, hardware: Hardware) -> None:
        """Refuses a worker's layout that the model does, in the words of its own section."""
        layouts = {spec.role: spec.layout for spec in role_specs(self.recipe)[1:]}
        for role, layout in layouts.items():
            request = self.request(hardware)
            alone = request | {"parallel": layout.model_dump(), "sampling": None}
            if self.teacher and role == REFERENCE:
                alone["model"] = request["sampling"]["teacher"]
            try:
                _plan.rank_graph(alone, 0)
            except InputError as error:
                raise InputError(str(error).replace("parallel.", f"{role}.")) from None


def _is_here(path: str) -> bool:
    if path.startswith(TASK_PREFIX):
        return True
    with naming("data.path"):
        return not hub.is_hub_id(path) and bool(matching_files(Path(path)))
