"""Every setting of a run, with its type, range and default. docs/recipes.md explains them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    field_validator,
    model_validator,
)

from treadle.recipe import yaml_text

StoredDType = Literal["float32", "float16", "bfloat16"]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Whole = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
YAML_SUFFIXES = (".yaml", ".yml")
TASK_PREFIX = "task:"  # Of generated data.
OVERLONG = "soft_overlong_punishment"  # A built-in reward.
OneOrMore = BeforeValidator(lambda v: v if isinstance(v, list) else [] if v is None else [v])


def _readings(value: Any) -> Iterator[Any]:
    if isinstance(value, str):
        if value in ("None", "none"):
            yield None
        yield from (value, value.lower())
        if (value := yaml_text.scalar(value)) is not None:
            yield value
    if isinstance(value, float):
        yield value
        if value.is_integer() and abs(value) < 2**53:
            yield int(value)


class Section(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="wrap")
    @classmethod
    def _as_meant(cls, value: Any, check: Callable[[Any], Any]) -> Any:
        """Takes None for null, SFT for sft, and "100" or 1e2 for 100, where a key needs that."""
        for meant in _readings(value):
            with suppress(ValidationError):
                return check(meant)
        return check(value)


class LoraSettings(Section):
    rank: Count = 8
    alpha: Positive | None = None
    targets: Annotated[list[Name], Field(min_length=1), OneOrMore] | None = None
    modules_to_save: Annotated[list[Name], OneOrMore] = []


class TuningSettings(Section):
    """The `model` keys that say which parts train, and on what losses."""

    lora: LoraSettings | None = None
    adapter: Name | None = None
    quantize: Literal["nf4", False] | None = None
    new_tokens: Annotated[list[Name], OneOrMore] = []
    mtp_loss_weight: NonNegative = 0.0
    indexer_loss_weight: NonNegative = 0.0
    indexer_loss: Literal["sparse", "dense"] = "sparse"
    balance_loss_weight: NonNegative = 0.0
    router_bias_rate: NonNegative = 0.0
    train_per_layer_embeddings: bool = False

    @model_validator(mode="after")
    def _require_weight(self) -> Self:
        if self.indexer_loss == "dense" and not self.indexer_loss_weight:
            raise ValueError("model.indexer_loss=dense needs model.indexer_loss_weight above 0")
        if self.train_per_layer_embeddings and (self.lora or self.adapter):
            raise ValueError("model.train_per_layer_embeddings cannot be used with LoRA")
        return self


class ModelSettings(TuningSettings):
    path: Name | None = None
    init: Literal["pretrained", "random"] = "pretrained"
    config: dict[str, JsonValue] = {}
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    export_dtype: StoredDType | None = None


class FixedText(Section):
    text: str


Columns = dict[Name, Name | FixedText | None]


class SourceSettings(Section):
    path: Name
    weight: Annotated[float, Field(ge=1e-9, le=1e9)] | None = None
    columns: Columns | None = None


_Source = Annotated[
    SourceSettings, BeforeValidator(lambda v: {"path": v} if isinstance(v, str) else v)
]


class DataSettings(Section):
    path: Name | Annotated[list[_Source], Field(min_length=1)]
    eval_path: Name | None = None
    eval_split: Count | Annotated[float, Field(gt=0, lt=1)] | None = None
    columns: Columns = {}
    skip_bad_rows: bool = False
    max_length: Count | None = None
    pack_length: Count | None = None
    assistant_only_loss: bool = True
    chat_template: Name | None = None
    chat_template_kwargs: dict[str, JsonValue] = {}
    shuffle: bool = True

    @property
    def sources(self) -> list[SourceSettings]:
        return [SourceSettings(path=self.path)] if isinstance(self.path, str) else self.path

    @property
    def holds_out(self) -> bool:
        return bool(self.eval_path or self.eval_split)

    @property
    def cut_length(self) -> int | None:
        """That to which the user has asked for rows to be cut."""
        return self.max_length and min(self.max_length, self.pack_length or self.max_length)


class TrainSettings(Section):
    steps: Count | None = None
    epochs: Annotated[float, Field(gt=0, le=1e6)] | None = None
    batch_size: Count = 8
    micro_batch_tokens: Count = 4096
    recompute: Literal["none", "full"] = "none"
    check_memory: bool = True
    device: Literal["auto", "cpu", "cuda"] = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    save_every: Whole = 50
    save_total_limit: Count | None = 2
    eval_every: Whole = 50
    eval_on_start: bool = False
    keep_best: bool = False
    early_stopping_patience: Count | None = None
    report_to: Annotated[list[Literal["tensorboard", "wandb", "mlflow"]], OneOrMore] = [
        "tensorboard"
    ]
    run_name: Name | None = None


class OptimizerSettings(Section):
    lr: NonNegative = 1e-5
    min_lr: NonNegative = 0.0
    betas: Annotated[list[Beta], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    decay_vectors: bool = True
    max_grad_norm: NonNegative = 1.0
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Whole = 0


class SamplingSettings(Section):
    """The keys that say how and where to sample."""

    section: ClassVar[str] = "grpo"
    num_generations: Annotated[int, Field(ge=2, lt=2**31)] = 8
    num_generations_eval: Count | None = None
    max_completion_length: Count = 256
    temperature: Positive = 1.0
    top_k: Whole = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    stop_tokens: Annotated[list[int | str], OneOrMore] = []
    placement: Literal["colocated", "rollout_apart", "disaggregated"] = "colocated"
    max_staleness: Whole = 0
    rollout_micro_batch: Count | None = None
    cache_gib: Annotated[float, Field(gt=0, le=1 << 20)] | None = None
    keep_gib: Annotated[float, Field(ge=0, le=1 << 20)] | None = None

    @property
    def is_apart(self) -> bool:
        return self.placement != "colocated"

    @property
    def streamed_pieces(self) -> int:
        """With no staleness the actor can overlap only its own step's sampling, piece by piece."""
        return 4 if self.is_apart and not self.max_staleness else 1

    def max_sequences(self, n: int) -> int:
        """That are sampled at once, at `n` for each prompt."""
        return n * (self.rollout_micro_batch or 0) or max(n, 256)

    def cache_bytes(self, gpu_bytes: float | None) -> int:
        if self.cache_gib is None and gpu_bytes:
            return int(gpu_bytes / 4)
        return max(1, int((self.cache_gib or 2) * 2**30))


class GrpoSettings(SamplingSettings):
    reward: Annotated[list[Name], OneOrMore] = []
    reward_weights: list[float] | None = None
    reward_timeout: Annotated[float, Field(gt=0, le=1e6)] = 60.0
    soft_punish_cache: Count | None = None
    scale_rewards: Literal["group", "batch", "none"] = "group"
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = (
        "sum_then_normalize"
    )
    beta: NonNegative = 0.0
    loss_type: Literal["dapo", "grpo", "dr_grpo", "cispo"] = "dapo"
    epsilon: NonNegative = 0.2
    epsilon_high: NonNegative | None = None
    importance_sampling_level: Literal["token", "sequence"] = "token"
    mask_truncated_completions: bool = False
    off_policy_mask_threshold: NonNegative | None = None
    top_entropy_quantile: Annotated[float, Field(gt=0, le=1)] = 1.0
    dynamic_sampling: bool = False
    max_num_gen_batches: Annotated[int, Field(ge=1, le=1000)] = 10
    num_iterations: Count = 1
    mini_batch_size: Count | None = None
    logprob_gap_every: Count = 50
    tools: Annotated[list[Name], OneOrMore] = []
    environment: Name | None = None
    max_tool_calling_iterations: Whole | None = None
    agent: Name | None = None

    @property
    def has_episodes(self) -> bool:
        return bool(self.tools or self.environment or self.agent)


DpoLossType = Literal["sigmoid", "sigmoid_norm", "ipo", "hinge", "robust", "apo_zero", "sft"]


class DpoSettings(Section):
    beta: Positive = 0.1
    loss_type: Annotated[list[DpoLossType], Field(min_length=1), OneOrMore] = ["sigmoid"]
    loss_weights: list[NonNegative] | None = None
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0


class DistillSettings(SamplingSettings):
    section: ClassVar[str] = "distill"
    teacher: Name | None = None
    beta: Annotated[float, Field(ge=0, le=1)] = 1.0
    num_generations: Count = 1


class ParallelSettings(Section):
    dp: Count = 1
    tp: Count = 1
    pp: Count = 1
    vpp: Count = 1
    cp: Count = 1
    ep: Count = 1
    schedule: Literal["gpipe", "1f1b", "interleaved", "zb_h1", "zbv", "dualpipe_v"] = "1f1b"
    layout: Name | None = None
    fsdp: bool = False
    simplify: bool = True
    timeout: Annotated[float, Field(ge=1, le=1e6)] = 1800.0

    @property
    def ranks(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    def for_engine(self) -> dict[str, Any] | None:
        """The arguments of `engine.Parallel`, or None where a plain model will do."""
        return self.model_dump(exclude={"timeout"}, exclude_defaults=True) or None


class RoleSettings(Section):
    """The layout of a role that has processes of its own."""

    dp: Count = 1
    tp: Count = 1
    pp: Count = 1
    cp: Count = 1
    ep: Count = 1
    cores: Annotated[int, Field(ge=1, le=4096)] | None = None


class RolloutSettings(RoleSettings):
    replicas: Annotated[int, Field(ge=1, le=4096)] = 1


def built_in_gpus() -> dict[str, Path]:
    folder = Path(__file__).parents[1] / "hardware"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


class ClusterSettings(Section):
    gpu: Name | None = None

    @model_validator(mode="after")
    def _require_known(self) -> Self:
        if self.gpu and self.gpu.lower() in built_in_gpus():
            self.gpu = self.gpu.lower()
        if self.gpu and self.gpu not in built_in_gpus() and not self.gpu.endswith(YAML_SUFFIXES):
            known = ", ".join(built_in_gpus())
            raise ValueError(f"cluster.gpu={self.gpu}: should be {known} or a .yaml file")
        return self


class Settings(Section):
    """What every command that runs a model shares."""

    model: ModelSettings = ModelSettings()
    data: DataSettings
    train: TrainSettings = TrainSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    grpo: GrpoSettings = GrpoSettings()
    dpo: DpoSettings = DpoSettings()
    distill: DistillSettings = DistillSettings()
    parallel: ParallelSettings = ParallelSettings()
    rollout: RolloutSettings = RolloutSettings()
    reference: RoleSettings = RoleSettings()
    cluster: ClusterSettings = ClusterSettings()

    @property
    def sampling(self) -> SamplingSettings:
        """`generate` and `score` take these keys too."""
        return self.grpo

    def by_key(self, *, exclude_defaults: bool = False) -> dict[str, Any]:
        """The sections' settings, by dotted key."""
        tree = self.model_dump(
            include=set(SECTIONS), exclude_defaults=exclude_defaults, warnings=False
        )
        return {f"{name}.{key}": value for name in tree for key, value in tree[name].items()}

    def changed(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        return self.by_key(exclude_defaults=True)

    def against_keeping(self) -> str | None:
        """A setting under which training cannot use the sampler's activations."""
        losses = [f"model.{name}_loss_weight" for name in ("mtp", "indexer", "balance")]
        axes = [f"parallel.{axis}" for axis in ("dp", "tp", "pp", "cp")]
        placement = f"{self.sampling.section}.placement"
        keys = [
            placement,
            "train.recompute",
            "model.router_bias_rate",
            *["model.new_tokens"] * bool(self.model.lora or self.model.adapter),
            *losses,
            *axes,
        ]
        return next(filter(self.changed().__contains__, keys), None)


SECTIONS = list(Settings.model_fields)
KEYS = ["task", "output"] + [
    f"{name}.{key}"
    for name, section in Settings.model_fields.items()
    for key in getattr(section.annotation, "model_fields")  # noqa: B009
]
