"""Says what limits a run's speed, and which setting to change."""

from dataclasses import dataclass
from statistics import median

from treadle.recipe.schema import Recipe
from treadle.telemetry.report.logs import Record, number

RECENT_STEPS = 20
_BUSY = 0.75  # A role that works for less of the step than this is mostly kept waiting.
_IDLE_PIPELINE = 0.2


@dataclass(frozen=True)
class Bottleneck:
    finding: str
    remedy: str
    seconds: dict[str, float]
    """Each part's work in a typical step, after the whole step's."""


def find_bottleneck(recipe: Recipe, metrics: list[Record]) -> Bottleneck:
    recent = (metrics[1:] or metrics)[-RECENT_STEPS:]  # The first step compiles and warms up.

    def typical(key: str) -> float:
        return median([number(line, key) or 0.0 for line in recent])

    step, idle = typical("step_time") or 1e-9, typical("perf/pipeline_idle_share")
    if not (sampler := recipe.needs.sampler):
        finding = f"Training takes the whole step of {step:.3g} s"
        return Bottleneck(finding + _pipeline(idle), _train_faster(recipe, idle), {"step": step})

    work = {
        "Sampling": typical("perf/sum/rollout_time") / min(recipe.rollout.replicas, _jobs(recipe)),
        "Rewarding": typical("perf/sum/reward_time"),
        "The reference": typical("perf/sum/refer_inference_time"),
        "Training": typical("perf/sum/actor_train_time"),
        "Weight sync": typical("perf/weight_sync_time"),
    }
    # Under rollout_apart these two take turns on the actor's ranks, so their sum sets the pace.
    sharers = ["Training", "The reference"] if sampler.placement == "rollout_apart" else []
    shared = sum(work[name] for name in sharers)
    busiest = max(shared, *work.values())
    slowest = max(sharers if sharers and shared == busiest else work, key=work.__getitem__)
    finding = f"{slowest} takes {work[slowest] / step:.0%} of a step of {step:.3g} s"
    if busiest > work[slowest]:
        finding += f" ({busiest / step:.0%} for training and the reference, which take turns)"
    finding += _pipeline(idle if slowest == "Training" else 0)
    seconds = {"step": step} | {name.lower(): value for name, value in work.items() if value}
    if sampler.is_apart and not sampler.max_staleness and busiest < _BUSY * step:
        return Bottleneck(
            f"The roles wait for each other: the busiest works for {busiest / step:.0%} of a step "
            f"of {step:.3g} s.",
            f"Set {sampler.section}.max_staleness=1, so that sampling runs a step ahead.",
            seconds,
        )
    remedy = _train_faster(recipe, idle) if slowest == "Training" else _remedy(recipe, slowest)
    return Bottleneck(finding, remedy, seconds)


def _jobs(recipe: Recipe) -> int:
    """The most micro-batches that can be sampled at once."""
    size, ahead = recipe.sampling.rollout_micro_batch or 1, recipe.sampling.max_staleness
    return recipe.train.batch_size // size * (1 + ahead)


def _pipeline(idle: float) -> str:
    return f", and its pipeline stands idle for {idle:.0%} of that." if idle else "."


def _train_faster(recipe: Recipe, idle: float) -> str:
    if idle > _IDLE_PIPELINE:
        return "Lower train.micro_batch_tokens, so that more micro-batches fill the pipeline."
    if recipe.train.recompute == "full":
        return "Set train.recompute=none, if memory allows."
    if recipe.needs.passes > 1:
        return "Lower grpo.num_iterations, or give the actor more devices with parallel.dp."
    return "Give the actor more devices with parallel.dp."


def _remedy(recipe: Recipe, slowest: str) -> str:
    sampler, apart, own = recipe.sampling, recipe.sampling.is_apart, recipe.sampling.section
    if slowest == "Weight sync":
        return "Raise train.batch_size to sync less often, or set model.lora to sync only adapters."
    if slowest == "Rewarding":
        if apart:
            return "Speed up the functions of grpo.reward; an async one can await all its calls."
        return "Set grpo.placement=rollout_apart, so that rewards run beside sampling."
    if slowest == "The reference":
        if sampler.placement == "disaggregated":
            return "Give it more devices with reference.dp or reference.cores."
        return f"Set {own}.placement=disaggregated to give it devices of its own."
    if apart and recipe.rollout.replicas >= _jobs(recipe):
        if (sampler.rollout_micro_batch or 1) > 1:
            return f"Lower {own}.rollout_micro_batch, so that more replicas can sample at once."
        return f"Raise rollout.cores, or lower {own}.max_completion_length."
    if apart:
        return f"Raise rollout.replicas or rollout.cores, or lower {own}.max_completion_length."
    if (sampler.rollout_micro_batch or recipe.train.batch_size) < recipe.train.batch_size:
        return f"Raise {own}.rollout_micro_batch, so that more prompts are sampled at once."
    return f"Lower {own}.max_completion_length, or add devices with {own}.placement=rollout_apart."
