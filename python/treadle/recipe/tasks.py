"""What each task needs of a run, which keys are its own, and its checks of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from treadle.base.errors import suggest
from treadle.recipe.columns import READ
from treadle.recipe.sections import RewardSettings, SamplingSettings, Settings


@dataclass(frozen=True)
class Needs:
    """The run provides these, and the planner prices them. Without a sampler, rows are examples."""

    sampler: SamplingSettings | None = None
    rewards: RewardSettings | None = None
    reference: bool = False
    """Whether the run's first weights score the samples."""
    mini_batches: int = 1
    passes: int = 1
    """Over a batch's mini-batches, with an update for each."""
    loss: dict[str, float] = field(default_factory=dict)
    """Its settings that change the price of a step."""


class TaskSpec(NamedTuple):
    keys: tuple[str, ...]
    """The starts of those that apply only to the tasks which list them."""
    needs: Callable[[Settings], Needs]
    check: Callable[[Settings], None]


def _check_sft(settings: Settings) -> None:
    for name, given in settings.data.columns.items():
        if given and name not in READ:
            raise ValueError(
                f"data.columns.{name} is no column that SFT reads{suggest(name, READ)}"
            )


def _grpo_needs(settings: Settings) -> Needs:
    grpo, prompts = settings.grpo, settings.train.batch_size
    return Needs(
        sampler=grpo,
        rewards=grpo,
        reference=grpo.beta > 0,
        mini_batches=prompts // (grpo.mini_batch_size or prompts),
        passes=grpo.num_iterations,
        loss={"beta": grpo.beta, "sequence_ratios": grpo.importance_sampling_level == "sequence"},
    )


def _check_grpo(settings: Settings) -> None:
    grpo, batch_size = settings.grpo, settings.train.batch_size
    if not grpo.reward:
        raise ValueError("task grpo needs grpo.reward, such as [rewards.py:correct]")
    if grpo.reward_weights is not None and len(grpo.reward_weights) != len(grpo.reward):
        raise ValueError(
            f"grpo.reward_weights has {len(grpo.reward_weights)} values "
            f"for the {len(grpo.reward)} functions of grpo.reward"
        )
    for key in ("mini_batch_size", "rollout_micro_batch"):
        if (size := getattr(grpo, key)) and batch_size % size:
            raise ValueError(f"grpo.{key}={size} does not divide train.batch_size={batch_size}")
    if grpo.keep_gib and (other := settings.against_keeping()):
        raise ValueError(f"grpo.keep_gib cannot be used with {other}; remove one of them")
    for key in settings.changed():
        if key.startswith(("rollout.", "grpo.max_staleness")) and grpo.placement == "colocated":
            raise ValueError(f"{key} needs grpo.placement rollout_apart or disaggregated")
        if key.startswith("reference.") and not (grpo.placement == "disaggregated" and grpo.beta):
            raise ValueError(f"{key} needs grpo.placement=disaggregated and grpo.beta above 0")


TASKS = {
    "sft": TaskSpec(
        ("data.pack_length", "data.assistant_only_loss"), lambda _: Needs(), _check_sft
    ),
    "grpo": TaskSpec(("grpo.", "rollout.", "reference."), _grpo_needs, _check_grpo),
}
