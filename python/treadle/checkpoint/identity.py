"""What must stay the same when a run resumes. Checkpoints store it, so no meaning may change."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from treadle.base.errors import InputError
from treadle.base.progress import note
from treadle.base.run_files import kept_checkpoints
from treadle.data.dataset import Dataset
from treadle.model import format2
from treadle.model.digest import digest_of
from treadle.model.source import Source
from treadle.recipe.schema import Recipe
from treadle.recipe.sections import TASK_PREFIX, LoraSettings


class Identity(BaseModel):
    """A field's title is how a refusal names it. A new one needs a default that old runs match."""

    task: str = Field(title="task")
    new_tokens: list[str] = Field([], title="model.new_tokens")
    model: str = Field(title="model (model.path, model.init or model.config)")
    data: str = Field(title="data set (the rows of data.path, their tokens, or data.eval_split)")
    seed: int = Field(title="train.seed")
    shuffle: bool = Field(title="data.shuffle")
    lora: dict[str, Any] | None = Field(title="model.lora")
    adapter: str | None = Field(title="model.adapter")
    # These three decide which weights train, and so which have optimizer state.
    trains_prediction_layer: bool = Field(title="model.mtp_loss_weight (0 or above 0)")
    trains_indexer: bool = Field(title="model.indexer_loss_weight (0 or above 0)")
    trains_per_layer_embeddings: bool = Field(False, title="model.train_per_layer_embeddings")
    is_quantized: bool = Field(False, title="model.quantize")
    teacher: str | None = Field(None, title="distill.teacher")
    inputs: str | None = None
    """Of what the tokens are made from. If it is the same, `data` may differ."""


def identify(
    recipe: Recipe,
    source: Source,
    data: Dataset[Any],
    teacher: Source | None,
    stored: Identity | None,
) -> Identity:
    """Refuses a run that is not the one which left `stored`."""
    identity = Identity(
        task=recipe.task,
        model=stored.model if stored and source.stands_in else source.fingerprint(),
        data=data.fingerprint,
        seed=recipe.train.seed,
        shuffle=recipe.data.shuffle,
        lora=_resolved(recipe.model.lora),
        adapter=_adapter(recipe, source, stored),
        trains_prediction_layer=recipe.model.mtp_loss_weight > 0,
        trains_indexer=recipe.model.indexer_loss_weight > 0,
        trains_per_layer_embeddings=recipe.model.train_per_layer_embeddings,
        is_quantized=source.quantize == "nf4",
        new_tokens=recipe.model.new_tokens,
        teacher=_whole_digest(teacher) if teacher else None,
        inputs=_inputs(recipe, source, data),
    )
    if not stored:
        return identity
    stored = _with_full_digests(stored, identity, source)
    for name, field in Identity.model_fields.items():
        if name == "inputs" or getattr(stored, name) == getattr(identity, name):
            continue
        if name == "data" and stored.inputs == identity.inputs:
            note("this release makes other tokens of the same data than the run began with")
            continue
        run, other_way = Path(recipe.output), ""
        if (
            name == "model"
            and recipe.model.path
            and not (recipe.needs.first_weights or source.has_adapters)
        ):
            newest = [*kept_checkpoints(run).values()][-1]
            other_way = f", set model.path={newest} to go on without it"
        raise InputError(
            f"the run in {run} began with a different {field.title}; "
            f"restore it to resume{other_way}, choose another output, "
            "or add --overwrite to start afresh"
        )
    return identity


def _with_full_digests(stored: Identity, now: Identity, source: Source) -> Identity:
    """A digest of format 2 gives way to the new one if the files still match it."""
    stored = stored.model_copy()
    if stored.model != now.model and stored.model.startswith(format2.PREFIX):
        folder = None if source.random else source.folder
        if stored.model == format2.sampled_digest([source.config, source.random], folder):
            stored.model = now.model
    is_other = now.adapter and stored.adapter != now.adapter
    if is_other and stored.adapter == format2.sampled_digest(None, source.adapter):
        stored.adapter = now.adapter
    return stored


def _whole_digest(source: Source) -> str:
    return digest_of([source.fingerprint(), source.adapter_fingerprint()])


def _inputs(recipe: Recipe, source: Source, data: Dataset[Any]) -> str:
    path = recipe.data.path
    rows = path if str(path).startswith(TASK_PREFIX) else data.rows.digest().hex()
    parts = [rows, source.encoding_fingerprint(), recipe.data.assistant_only_loss]
    return digest_of([*parts, recipe.data.model_dump()["columns"]])


def _adapter(recipe: Recipe, source: Source, stored: Identity | None) -> str | None:
    if stored and source.stands_in and not recipe.model.adapter:
        return stored.adapter
    try:
        return source.adapter_fingerprint()
    except InputError as error:
        if not stored or stored.adapter is None:
            raise
        note(f"{error}; going on with the checkpoint's adapter")
        return stored.adapter


def _resolved(lora: LoraSettings | None) -> dict[str, Any] | None:
    """The same for every way to write the same settings."""
    if lora is None:
        return None
    targets = sorted(set(lora.targets or ["all-linear"]))
    saved = {"modules_to_save": sorted(set(lora.modules_to_save))} if lora.modules_to_save else {}
    return {"rank": lora.rank, "alpha": lora.alpha or 2 * lora.rank, "targets": targets} | saved
