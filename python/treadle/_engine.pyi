"""The C++ engine. Every method releases the GIL, and Ctrl-C or `Model.cancel` stops it."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict, final

from typing_extensions import Buffer

_Path = str | PathLike[str]
_StoredDType = Literal["float32", "float16", "bfloat16"]

class InputError(ValueError):
    """A mistake in a setting, file, row or checkpoint; the message names it."""

class Cancelled(RuntimeError):  # noqa: N818
    """A method was stopped by `Model.cancel`."""

class CommunicationError(RuntimeError):
    """Another rank has gone, has not answered in time, or disagrees about what is sent."""

@final
class ModelInfo:
    model_type: str
    vocab_size: int
    num_parameters: int
    """Without adapters and router biases; with the prediction layer only if it is trained."""
    num_trainable: int
    num_tensors: int
    """In a checkpoint with a tensor for each expert."""
    has_adapters: bool
    position_limit: int | None
    trained_head_rows: list[int] | None
    """Beside adapters. None stands for all."""
    """The longest sequence that a model with learned positions can take."""
    training_notes: list[str]
    """What training does differently from what the config says."""
    config_keys: set[str]
    """The top-level config keys that the architecture reads."""

@final
class Lora:
    def __init__(
        self,
        *,
        rank: int = 8,
        alpha: float | None = None,
        targets: Sequence[str] = (),
        modules_to_save: Sequence[str] = (),
    ) -> None: ...

@final
class Tuning:
    """Which parts of a model train, and how. The arguments are the recipe's `model` keys."""

    def __init__(
        self,
        *,
        lora: Lora | None = None,
        adapter: _Path | None = None,
        mtp_loss_weight: float = 0.0,
        indexer_loss_weight: float = 0.0,
        indexer_loss: Literal["sparse", "dense"] = "sparse",
        balance_loss_weight: float = 0.0,
        router_bias_rate: float = 0.0,
        train_per_layer_embeddings: bool = False,
        quantize: Literal["none", "as_stored", "nf4"] = "none",
        new_rows: Sequence[tuple[int, Sequence[int]]] = (),
        trained_tokens: Sequence[int] = (),
    ) -> None: ...

def describe(config: str, tuning: Tuning | None = None) -> ModelInfo:
    """Checks the text of a config.json without allocating; refuses what is not supported."""

@final
class Parallel:
    """The recipe's `parallel` keys, and the data that stages are balanced for."""

    def __init__(
        self,
        *,
        dp: int = 1,
        tp: int = 1,
        pp: int = 1,
        vpp: int = 1,
        cp: int = 1,
        ep: int = 1,
        schedule: str = "1f1b",
        layout: str | None = None,
        simplify: bool = True,
        fsdp: bool = False,
        typical_length: int = 1024,
        target_share: float = 1.0,
    ) -> None: ...

def process_groups(config: str, tuning: Tuning | None, parallel: Parallel) -> list[list[int]]:
    """The sets of ranks that need a group, in the order to make them. Refuses a wrong layout."""

@final
class World:
    def __init__(self, rank: int, groups: Mapping[tuple[int, ...], str]) -> None:
        """`groups` gives the c10d name of each of `process_groups` that holds this rank."""

@final
class DeviceBytes:
    def __init__(self, size: int, device: str) -> None: ...

@final
class Broadcast:
    """From rank 0 of the process group with this c10d name to its other ranks."""

    def __init__(self, group: str, rank: int, size: int) -> None: ...
    def begin(self, data: Buffer | DeviceBytes) -> None:
        """A buffer must outlive the call of `finish` for it."""
    def finish(self) -> None:
        """Waits for the oldest that was begun."""

@final
class Model:
    """Weights and the graph that uses them.

    `dtype` is the precision of the weight matrices. On a GPU it is that of the activations too,
    and on a processor with bf16 units that of the products' operands.
    `device` is a name for `find_device`. `kernels` is "auto" (the variable TREADLE_KERNELS, else
    the fastest), "reference", a name from `kernel_sets`, or a GPU's "aten", "cudnn" or "cuda".

    With a `world`, each rank calls every method with the same arguments and gets the whole result.
    Files are written by rank 0, and are the same under every layout.
    """

    @staticmethod
    def load(
        folder: _Path,
        config: str,
        *,
        seed: int = 0,
        dtype: str = "float32",
        device: str = "cpu",
        kernels: str = "auto",
        tuning: Tuning | None = None,
        parallel: Parallel | None = None,
        world: World | None = None,
    ) -> Model:
        """Reads a folder's safetensors files. `config` is the text of its config.json."""
    @staticmethod
    def random(
        config: str,
        *,
        seed: int = 0,
        dtype: str = "float32",
        device: str = "cpu",
        kernels: str = "auto",
        tuning: Tuning | None = None,
        parallel: Parallel | None = None,
        world: World | None = None,
    ) -> Model: ...
    @property
    def info(self) -> ModelInfo: ...
    @property
    def device(self) -> str: ...
    @property
    def version(self) -> int:
        """The number of optimizer updates behind these weights."""
    def score(
        self,
        sequences: Sequence[Sequence[int]],
        *,
        temperature: float = 1.0,
        micro_batch_tokens: int = 4096,
    ) -> list[list[float]]:
        """The log-probability of each token after the first."""
    def score_completions(
        self,
        groups: Sequence[Group],
        *,
        temperature: float = 1.0,
        micro_batch_tokens: int = 4096,
        with_adapters: bool = True,
    ) -> list[list[list[float]]]:
        """Log-probabilities by group, completion and token. Each prompt is computed once."""
    def with_ref_logprobs(
        self,
        groups: Sequence[Group],
        *,
        temperature: float = 1.0,
        micro_batch_tokens: int = 4096,
        with_adapters: bool = True,
    ) -> list[Group]:
        """Copies whose completions have those as their `ref_logprobs`."""
    def with_teacher_states(
        self, groups: Sequence[Group], *, micro_batch_tokens: int = 4096
    ) -> list[Group]:
        """Copies that carry this model's last hidden states, for a `DistillLoss`."""
    def sum_logprobs(
        self, examples: Sequence[Example], *, micro_batch_tokens: int = 4096
    ) -> list[float]:
        """Over each example's targets."""
    def load_teacher_head(
        self,
        folder: _Path,
        config: str,
        adapter: _Path | None = None,
        new_rows: Sequence[tuple[int, Sequence[int]]] = (),
    ) -> None:
        """Reads the matrix that turns a teacher's states into logits."""
    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        *,
        n: int = 1,
        max_tokens: int = 256,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        stop_tokens: Sequence[int] = (),
        seed: int = 0,
        step: int = 0,
        first_index: int = 0,
        micro_batch_tokens: int = 4096,
        max_sequences: int = 256,
        cache_bytes: int | None = None,
        record_routing: bool = False,
    ) -> Rollout:
        """Samples `n` completions of each prompt; the groups come in the order that they finish.

        Prompt i gets `Group.index` first_index + i. A sample's randomness depends on seed, step,
        that index and its place in the group. Temperature 0 is greedy.
        """
    def sampler(
        self,
        *,
        micro_batch_tokens: int = 4096,
        max_sequences: int = 256,
        cache_bytes: int | None = None,
        record_routing: bool = False,
        top_tokens: int = 0,
        keep: Sequence[int] | None = None,
    ) -> Sampler:
        """`keep` counts the prompts, their tokens and the later ones, for a trainer to reuse."""
    def save(
        self, folder: _Path, *, dtype: _StoredDType | None = None, shard_bytes: int = 5_000_000_000
    ) -> None:
        """Writes config.json and safetensors with the source's names and, by default, dtypes."""
    def save_adapters(self, folder: _Path, *, base_model: str = "") -> None:
        """Writes a peft folder. `save` merges the adapters in."""
    def weight_buckets(self, bucket_bytes: int) -> list[int]:
        """The sizes of the buckets that hold what training changes, the same under any layout."""
    def read_weights(self, bucket_bytes: int, index: int, out: Buffer | None) -> None:
        """Rank 0 passes a buffer of that bucket's size, and the others None."""
    def gather_weights(self, bucket_bytes: int, index: int) -> DeviceBytes:
        """The same bytes on each rank's device, without passing through the host."""
    def write_weights(self, bucket_bytes: int, index: int, data: Buffer | DeviceBytes) -> None:
        """Each rank takes its part of the bucket. Other methods refuse until `commit_weights`."""
    def commit_weights(self, version: int) -> None:
        """Refuses unless every bucket has been written."""
    def cancel(self) -> None:
        """Makes the method that another thread is running on this model raise `Cancelled`."""

@final
class Rollout:
    def __iter__(self) -> Rollout: ...
    def __next__(self) -> Group: ...

@final
class Sampler:
    def advance(
        self, submitted: Sequence[tuple[int, dict[str, Any]]], aborted: Sequence[int]
    ) -> list[tuple[int, int, float, float, str, list[tuple[int, float]], list[int]]]:
        """Takes requests by their ids, and runs one pass.

        A draw is its request's id, the token, its log-prob, the entropy, any finish reason, the top
        tokens and, with the last one, the routing.
        """

@final
class Completion:
    ids: list[int]
    logprobs: list[float]
    """The sampler's, of softmax(logits / temperature). If empty, the sample counts as on-policy."""
    entropy: list[float]
    finish_reason: Literal["stop", "length"]
    advantage: float
    ref_logprobs: list[float]
    """The reference model's; needed when beta > 0."""
    mask: list[int]
    """0 for a token that was not sampled, and so gets no loss. If empty, all were."""
    advantages: list[float]
    """One for each token, in place of `advantage`."""
    episode_tokens: int
    """If it is one of an episode's paths: the sampled tokens of all of them."""

    def __init__(
        self,
        ids: Sequence[int],
        *,
        logprobs: Sequence[float] = (),
        advantage: float = 0.0,
        ref_logprobs: Sequence[float] = (),
        finish_reason: Literal["stop", "length"] = "stop",
        mask: Sequence[int] | None = None,
        advantages: Sequence[float] | None = None,
    ) -> None: ...

@final
class Group:
    prompt: list[int]
    index: int
    weight_version: int | None
    """`Model.version` when it was sampled."""
    routing: bytes
    """The sampler's choices of experts under `record_routing`, which training then replays."""

    def __init__(
        self,
        prompt: Sequence[int],
        completions: Sequence[Completion],
        *,
        index: int = 0,
        weight_version: int | None = None,
        routing: bytes = b"",
    ) -> None: ...
    @property
    def completions(self) -> tuple[Completion, ...]:
        """The group's own completions: setting a field of one changes the group."""

@final
class Example:
    """A row for SFT. `labels` are as in transformers: unshifted, -100 masks, None means all."""

    ids: list[int]
    labels: list[int]
    weights: list[float]
    """If there are any, one for each id scales its target's loss."""

    def __init__(
        self,
        ids: Sequence[int],
        labels: Sequence[int] | None = None,
        weights: Sequence[float] | None = None,
    ) -> None: ...

@final
class Pair:
    def __init__(
        self, chosen: Example, rejected: Example, ref_chosen: float, ref_rejected: float
    ) -> None:
        """The last two are the reference's `sum_logprobs`."""

@final
class RewardStats:
    rewards: list[list[float | None]]
    """The weighted sum by group and completion; None where every function skipped it."""
    mean: float | None
    std: float | None
    """The mean of the groups' standard deviations."""
    zero_std_share: float
    """The share of groups whose advantages are all zero."""
    function_means: list[float | None]

def assign_advantages(
    groups: Sequence[Group],
    scores: Sequence[Sequence[float | None]],
    *,
    weights: Sequence[float] | None = None,
    scale_rewards: Literal["group", "batch", "none"] = "group",
    multi_objective_aggregation: str = "sum_then_normalize",
) -> RewardStats:
    """Sets each completion's advantage. scores[f] is function f's value for every completion."""

def keep_top_entropy(
    groups: Sequence[Group], share: float, *, skips_truncated: bool = False
) -> None:
    """Sets `advantages`, with 0 for each token whose entropy is not among the top `share`."""

@final
class SftLoss: ...

@final
class DpoLoss:
    def __init__(
        self,
        *,
        beta: float = 0.1,
        loss_type: Sequence[str] = ("sigmoid",),
        loss_weights: Sequence[float] = (),
        label_smoothing: float = 0.0,
    ) -> None: ...

@final
class DistillLoss:
    def __init__(
        self, teacher: ModelInfo, *, beta: float = 1.0, temperature: float = 1.0
    ) -> None: ...

@final
class GrpoLoss:
    def __init__(
        self,
        *,
        loss_type: Literal["dapo", "grpo", "dr_grpo", "cispo"] = "dapo",
        temperature: float = 1.0,
        beta: float = 0.0,
        epsilon: float = 0.2,
        epsilon_high: float | None = None,
        importance_sampling_level: Literal["token", "sequence"] = "token",
        max_completion_length: int = 256,
        mask_truncated_completions: bool = False,
        off_policy_mask_threshold: float | None = None,
    ) -> None: ...

_Loss = SftLoss | GrpoLoss | DpoLoss | DistillLoss
_Rows = Sequence[Example] | Sequence[Group] | Sequence[Pair]

def can_serialize(value: object, /) -> bool: ...
def serialize(value: _Rows | _Loss, /) -> bytes:
    """The form in which it travels to another process of the run."""

def deserialize(data: bytes, /) -> Any: ...

class LossStats:
    loss: float
    auxiliary_losses: dict[str, float]
    """The further terms that are in `loss`, such as mtp_loss, without their weights."""
    metrics: dict[str, float]
    """The loss's own means."""
    tokens: int
    """In the rows, or in every completion with its prompt."""
    target_tokens: int
    computed_tokens: int
    """Those that went through the model: a shared prefix once, an idle group not at all."""

@final
class StepStats(LossStats):
    """One optimizer update, over every `forward_backward` since the last one."""

    grad_norm: float
    """Before clipping."""
    skipped: Literal["no_targets", "non_finite"] | None
    """Why the weights were left as they were."""
    entropy: float | None
    """GRPO: the mean over unmasked completion tokens."""
    kl: float | None
    clip_ratio: float | None
    logprob_gap_max: float | None
    """Trainer against sampler, over the computed completions that the current weights sampled."""
    logprob_gap_mean: float | None
    spans: list[
        tuple[Literal["forward", "backward", "weights", "wait"], int, int, int, float, float]
    ]
    """With pp above 1: rank, stage, micro-batch, begin and end, on rank 0's `time.monotonic`."""
    idle_share: float | None
    """The share of the pipeline's time in which its ranks ran no pass."""

@final
class Trainer:
    """Gradients and AdamW state for a model."""

    def __init__(
        self,
        model: Model,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decay_vectors: bool = True,
        max_grad_norm: float = 1.0,
        micro_batch_tokens: int = 4096,
        recompute: Literal["none", "full"] = "none",
        keep_bytes: int = 2 << 30,
    ) -> None:
        """max_grad_norm 0 turns clipping off; decay_vectors=False spares norms and biases."""
    def forward_backward(
        self, examples: _Rows, loss: _Loss = ..., *, measure_gap: bool = False, last: bool = False
    ) -> None:
        """Adds to the gradient. `optim_step` divides by the count over all calls.

        `last` promises that it comes next, so that the sum over ranks can begin early.
        """
    def forward_backward_grpo(
        self,
        groups: Sequence[Group],
        loss: GrpoLoss,
        *,
        measure_gap: bool = False,
        last: bool = False,
    ) -> None:
        """As above. `measure_gap` scores the groups even if none needs a backward pass."""
    def forward_backward_custom(
        self, examples: Sequence[Example], loss: Callable[[list[Any]], Any], *, last: bool = False
    ) -> None:
        """`loss` turns a torch tensor of target log-probs for each example into a scalar."""
    def optim_step(self, lr: float) -> StepStats: ...
    def save_state(self, folder: _Path, *, with_base: bool = True) -> None:
        """Writes a folder that `Model.load` opens with the exact weights and source dtypes.

        It holds the optimizer's state too. Files are flushed to disk; the caller renames the
        folder into place.
        """
    def load_state(self, folder: _Path) -> None:
        """Restores the optimizer's state; the model must have been loaded from this folder."""
    @property
    def optimizer_bytes(self) -> int:
        """Of this rank's moments and fp32 masters."""
    def _gradients(self) -> Mapping[str, bytes]:
        """For tests: the pending, normalised fp32 gradient of each checkpoint tensor."""

def export_model(
    folder: _Path,
    config: str,
    tuning: Tuning | None,
    out: _Path,
    *,
    dtype: _StoredDType | None = None,
    shard_bytes: int = 5_000_000_000,
) -> None:
    """Writes what a model loaded from `folder` would, holding one tensor at a time."""

def export_adapters(config: str, adapters: _Path, out: _Path) -> None:
    """The same for a checkpoint's adapters alone, as a peft folder."""

def check_files(folder: _Path, config: str, tuning: Tuning | None) -> None:
    """Raises what `Model.load` would of the files' headers."""

def count_twin_rows(folder: _Path, config: str, tokens: Sequence[int]) -> list[int]:
    """For each token, how many other rows of the head are all but the same as its own."""

def evaluate(
    model: Model, examples: Sequence[Example], *, micro_batch_tokens: int = 4096
) -> tuple[float, int]:
    """The summed cross-entropy and the number of targets."""

def evaluate_loss(
    model: Model, rows: _Rows, loss: _Loss, *, micro_batch_tokens: int = 4096
) -> LossStats: ...
def learning_rate(
    step: int,
    *,
    peak: float,
    total_steps: int,
    warmup_steps: int = 0,
    schedule: Literal["constant", "linear", "cosine"] = "constant",
    min_lr: float = 0.0,
) -> float:
    """The rate of step `step`, counted from 1, as transformers' schedules give it."""

class _KernelCheck(TypedDict):
    kernels: str
    op: str
    error: float
    passed: bool
    failure: str

def kernel_sets(dtype: str = "float32") -> list[str]:
    """The tuned kernel sets that this machine can run with such matrices, fastest first."""

def find_device(name: str) -> str:
    """From "auto", "cpu", "cuda" or "cuda:1" to a device that this machine has."""

def exit_on_nccl_errors() -> None:
    """Makes an error in torch's NCCL watchdog end the process with status 1, and not abort it."""

def cuda_kernels_built() -> bool: ...
def cuda_graphs_built() -> bool: ...
def kernels_in_use(device: str = "cpu", dtype: str = "float32") -> str: ...
def check_kernels(
    *, device: str = "cpu", dtype: str = "float32", kernels: str = "auto", seed: int = 0
) -> list[_KernelCheck]:
    """Runs every kernel of every set for that device beside its ATen reference."""

def num_threads() -> int: ...
