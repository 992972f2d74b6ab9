"""What each task needs of a run, which keys are its own, and its checks of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from treadle.base.errors import suggest
from treadle.recipe.columns import READ
from treadle.recipe.sections import OVERLONG, GrpoSettings, SamplingSettings, Settings


@dataclass(frozen=True)
class Needs:
    """The run provides these, and the planner prices them."""

    rows: Literal["examples", "pairs", "prompts"] = "examples"
    sampler: SamplingSettings | None = None
    rewards: GrpoSettings | None = None
    reference: bool = False
    """Whether a second model scores the samples: the teacher, or else the run's first weights."""
    teacher: str | None = None
    scores_ahead: bool = False
    """Whether the run's first weights score its pairs before the first step."""
    mini_batches: int = 1
    passes: int = 1
    """Over a batch's mini-batches, with an update for each."""
    loss: dict[str, Any] = field(default_factory=lambda: {"kind": "sft"})
    """Its kind, and those of its settings that change the price of a step."""

    @property
    def first_weights(self) -> bool:
        """Whether every step needs the model that the run began with."""
        return self.reference and not self.teacher


class TaskSpec(NamedTuple):
    keys: tuple[str, ...]
    """The starts of those that apply only to the tasks which list them."""
    needs: Callable[[Settings], Needs]
    check: Callable[[Settings], None]


def _check_columns(settings: Settings) -> None:
    own = (item for source in settings.data.sources for item in (source.columns or {}).items())
    for name, given in [*settings.data.columns.items(), *own]:
        if given and name not in READ:
            raise ValueError(f"data.columns.{name} is no column that is read{suggest(name, READ)}")


def _check_sampling(settings: Settings, sampler: SamplingSettings, *, reference: bool) -> None:
    name, size = sampler.section, settings.train.batch_size
    if (part := sampler.rollout_micro_batch) and size % part:
        raise ValueError(
            f"{name}.rollout_micro_batch={part} does not divide train.batch_size={size}"
        )
    if sampler.keep_gib and (other := settings.against_keeping()):
        raise ValueError(f"{name}.keep_gib cannot be used with {other}; remove one of them")
    for key in settings.changed():
        if key.startswith(("rollout.", f"{name}.max_staleness")) and not sampler.is_apart:
            raise ValueError(f"{key} needs {name}.placement rollout_apart or disaggregated")
        if key.startswith("reference.") and not (
            sampler.placement == "disaggregated" and reference
        ):
            more = " and grpo.beta above 0" * (name == "grpo")
            raise ValueError(f"{key} needs {name}.placement=disaggregated{more}")


def _grpo_needs(settings: Settings) -> Needs:
    grpo, prompts = settings.grpo, settings.train.batch_size
    return Needs(
        rows="prompts",
        sampler=grpo,
        rewards=grpo,
        reference=grpo.beta > 0,
        mini_batches=prompts // (grpo.mini_batch_size or prompts),
        passes=grpo.num_iterations,
        loss={
            "kind": "grpo",
            "beta": grpo.beta,
            "sequence_ratios": grpo.importance_sampling_level == "sequence",
        },
    )


def _check_grpo(settings: Settings) -> None:
    grpo, batch_size = settings.grpo, settings.train.batch_size
    if grpo.agent and (grpo.tools or grpo.environment):
        raise ValueError("grpo.agent calls its own tools; remove grpo.tools and grpo.environment")
    if grpo.agent and settings.data.max_length:
        raise ValueError("data.max_length does not apply to grpo.agent, which writes the prompts")
    if not (grpo.reward or grpo.environment or grpo.agent):
        raise ValueError("task grpo needs grpo.reward, such as [rewards.py:correct]")
    if grpo.reward_weights is not None and len(grpo.reward_weights) != len(grpo.reward):
        raise ValueError(
            f"grpo.reward_weights has {len(grpo.reward_weights)} values "
            f"for the {len(grpo.reward)} functions of grpo.reward"
        )
    if (size := grpo.mini_batch_size) and batch_size % size:
        raise ValueError(
            f"grpo.mini_batch_size={size} does not divide train.batch_size={batch_size}"
        )
    if (grpo.soft_punish_cache or 0) > grpo.max_completion_length:
        raise ValueError("grpo.soft_punish_cache is above grpo.max_completion_length")
    if grpo.loss_type == "cispo" and grpo.epsilon_high is not None and grpo.epsilon_high < 1:
        raise ValueError(
            f"grpo.epsilon_high needs to be 1 or more under cispo, where it caps the ratio itself; "
            f"write {1 + grpo.epsilon_high:g}, or leave it out"
        )
    by_function = grpo.multi_objective_aggregation == "normalize_then_sum"
    for key, applies, needed in (
        ("scale_rewards", not by_function, "grpo.multi_objective_aggregation=sum_then_normalize"),
        (
            "epsilon",
            grpo.loss_type != "cispo",
            "another grpo.loss_type; cispo has only epsilon_high",
        ),
        ("max_num_gen_batches", grpo.dynamic_sampling, "grpo.dynamic_sampling=true"),
        (
            "max_tool_calling_iterations",
            grpo.tools or grpo.environment,
            "grpo.tools or grpo.environment",
        ),
        ("soft_punish_cache", OVERLONG in grpo.reward, f"{OVERLONG} in grpo.reward"),
    ):
        if not applies and f"grpo.{key}" in settings.changed():
            raise ValueError(f"grpo.{key} needs {needed}")
    _check_sampling(settings, grpo, reference=grpo.beta > 0)


def _dpo_needs(settings: Settings) -> Needs:
    loss = {"kind": "dpo", "loss_type": settings.dpo.loss_type}
    return Needs(rows="pairs", scores_ahead=True, loss=loss)


def _check_dpo(settings: Settings) -> None:
    dpo = settings.dpo
    _check_columns(settings)
    if dpo.loss_weights is not None and len(dpo.loss_weights) != len(dpo.loss_type):
        raise ValueError(
            f"dpo.loss_weights has {len(dpo.loss_weights)} values "
            f"for the {len(dpo.loss_type)} types of dpo.loss_type"
        )
    if dpo.label_smoothing and "robust" not in dpo.loss_type:
        raise ValueError("dpo.label_smoothing needs robust in dpo.loss_type")


def _distill_needs(settings: Settings) -> Needs:
    own = settings.distill
    return Needs("prompts", own, reference=True, teacher=own.teacher, loss={"kind": "distill"})


def _check_distill(settings: Settings) -> None:
    if not settings.distill.teacher:
        raise ValueError("task distill needs distill.teacher, a model's folder or hub id")
    _check_columns(settings)
    _check_sampling(settings, settings.distill, reference=True)


_ROLES = ("rollout.", "reference.")
TASKS = {
    "sft": TaskSpec(
        ("data.pack_length", "data.assistant_only_loss"), lambda _: Needs(), _check_columns
    ),
    "grpo": TaskSpec(("grpo.", *_ROLES), _grpo_needs, _check_grpo),
    "dpo": TaskSpec(("dpo.",), _dpo_needs, _check_dpo),
    "distill": TaskSpec(("distill.", *_ROLES), _distill_needs, _check_distill),
}
