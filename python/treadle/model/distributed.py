"""Models and trainers on a group of ranks. Their methods are the engine's, run on every rank."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.distributed import gpus
from treadle.distributed.context import RankContext, take_gpu
from treadle.distributed.group import LeaderOnly, RankGroup, Shared, call_method
from treadle.distributed.rpc import method
from treadle.model.weights import Weights

if TYPE_CHECKING:
    from treadle import engine

Trainer = Shared["engine.Trainer"]
Draw = tuple[int, int, float, float, str, list[tuple[int, float]], list[int]]
Advance = Callable[[list[tuple[int, dict[str, Any]]], list[int]], list[Draw]]
"""`engine.Sampler.advance`."""


class DistributedModel:
    def __init__(self, rank_group: RankGroup, weights: Weights) -> None:
        """Loads it. `shared.call(name, ...)` reaches any other method of `engine.Model`."""
        context, layout = rank_group.context, weights.fitted(rank_group.layout)
        if weights.device == "cuda" and not context.local.gpu:
            rank_group.gpus = rank_group.gather(take_gpu, context, rank_group.first_rank)
            gpus.require_apart(rank_group.role, rank_group.gpus)
        if needed := weights.process_groups(layout):
            # Apart from loading, which may fail: a rank's end does not free those that connect.
            rank_group.gather(_connect, context, needed, rank_group.settings.timeout)
        self.rank_group = rank_group
        self.shared = rank_group.create(_load_model, context, vars(weights), layout)

    @property
    def info(self) -> "engine.ModelInfo":
        return self.shared.local.info

    @property
    def version(self) -> int:
        return self.shared.local.version

    @property
    def device(self) -> str:
        return self.shared.local.device

    @property
    def devices(self) -> list[str]:
        """By rank, names that mean the same device in every process."""
        return self.rank_group.gpus or [self.device] * self.rank_group.size

    def score(self, sequences: Sequence[Sequence[int]], **options: Any) -> list[list[float]]:
        scored: list[list[float]] = self.shared.call("score", sequences, **options)
        return scored

    def score_completions(
        self, groups: Sequence["engine.Group"], **options: Any
    ) -> list[list[list[float]]]:
        scored: list[list[list[float]]] = self.shared.call("score_completions", groups, **options)
        return scored

    def evaluate(
        self, rows: Sequence[Any], loss: "engine.Loss", **options: Any
    ) -> "engine.LossStats":
        return self.rank_group.call(_evaluate, self.shared, rows, loss, **options)

    def sample(self, prompts: Sequence[Sequence[int]], **options: Any) -> Iterator["engine.Group"]:
        rollout = self.rank_group.create(call_method, self.shared, "sample", prompts, **options)
        return iter(lambda: self.rank_group.call(_next_group, rollout), None)

    def sampler(self, **options: Any) -> Advance:
        sampler = self.rank_group.create(call_method, self.shared, "sampler", **options)
        return partial(sampler.call, "advance")

    def save(self, folder: Path, **options: Any) -> None:
        self.shared.call("save", folder, **options)

    def weight_buckets(self, bucket_bytes: int) -> list[int]:
        return self.shared.local.weight_buckets(bucket_bytes)

    def read_weights(self, bucket_bytes: int, index: int, out: bytearray | memoryview) -> None:
        self.shared.call("read_weights", bucket_bytes, index, LeaderOnly(out))

    def gather_weights(self, bucket_bytes: int, index: int) -> "engine.DeviceBytes":
        bucket: engine.DeviceBytes = self.shared.call("gather_weights", bucket_bytes, index)
        return bucket

    def make_trainer(self, **options: Any) -> Trainer:
        return self.rank_group.create(_make_trainer, self.shared, **options)


@method
def _connect(context: RankContext, needed: list[list[int]], timeout: float) -> None:
    from treadle import engine

    try:
        context.make_groups(needed, timeout)
    except RuntimeError as error:  # Gloo's errors have no type of their own.
        raise engine.CommunicationError(f"cannot connect to the other ranks: {error}") from None


@method
def _load_model(
    context: RankContext, described: dict[str, Any], layout: dict[str, Any] | None
) -> "engine.Model":
    from treadle import engine

    weights = Weights(**described)
    device = context.gpu if weights.device == "cuda" else weights.device
    if layout is None:
        return weights.load(device=device)
    world = engine.World(context.rank, context.group_names)
    return weights.load(device=device, parallel=engine.Parallel(**layout), world=world)


@method
def _make_trainer(model: "engine.Model", **options: Any) -> "engine.Trainer":
    from treadle import engine

    return engine.Trainer(model, **options)


@method
def _evaluate(
    model: "engine.Model", rows: Sequence[Any], loss: "engine.Loss", **options: Any
) -> "engine.LossStats":
    from treadle import engine

    return engine.evaluate_loss(model, rows, loss, **options)


@method
def _next_group(rollout: "engine.Rollout") -> "engine.Group | None":
    return next(rollout, None)
