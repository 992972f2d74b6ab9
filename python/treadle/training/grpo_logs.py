"""What a GRPO step adds to metrics.jsonl and samples.jsonl."""

import itertools
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any

from treadle.engine import RewardStats, StepStats
from treadle.model.source import Source
from treadle.recipe.sections import GrpoSettings
from treadle.training import on_policy
from treadle.training.stream import MicroBatch, RolloutStream
from treadle.training.task import mean

# docs/metrics.md lists them. A later release adds names only under these prefixes.
_OWN_PREFIXES = (
    *("treadle/", "perf/", "rewards/", "completions/", "clip_ratio/", "logprob_gap/"),
    *("staleness/", "eval_", "initial_eval_", "step_"),
)
_OWN_METRICS = {
    *("step", "epoch", "loss", "grad_norm", "learning_rate", "num_tokens", "skipped", "restarts"),
    *("mtp_loss", "indexer_loss", "balance_loss", "reward", "reward_std", "entropy", "kl"),
    *("frac_reward_zero_std", "tools/call_frequency", "tools/failure_frequency"),
}


def _apart(name: str, taken: Container[str]) -> str:
    """A reward function's name for something, where it neither hides nor poses as the run's."""
    return f"logged/{name}" if name in taken or name.startswith(_OWN_PREFIXES) else name


def scores_by_function(batch: Sequence[MicroBatch]) -> list[list[float | None]]:
    parts = zip(*(micro.scores.result().values for micro in batch), strict=True)
    return [list(itertools.chain(*values)) for values in parts]


def metrics(
    settings: GrpoSettings,
    stream: RolloutStream,
    batch: Sequence[MicroBatch],
    stats: RewardStats,
    updates: Sequence[StepStats],
) -> dict[str, Any]:
    logged: dict[str, list[float]] = defaultdict(list)
    for micro in batch:
        for name, values in micro.scores.result().metrics.items():
            logged[_apart(name, _OWN_METRICS)] += values
    result: dict[str, Any] = {name: mean(values) for name, values in logged.items()}
    result |= {
        "reward": stats.mean,
        "reward_std": stats.std,
        "frac_reward_zero_std": stats.zero_std_share,
        "clip_ratio/region_mean": mean([update.clip_ratio for update in updates]),
    }
    assert stream.rewards
    for i, (name, scores) in enumerate(
        zip(stream.rewards.names, scores_by_function(batch), strict=True)
    ):
        result[f"rewards/{name}/mean"] = stats.function_means[i]
        result[f"rewards/{name}/skipped"] = scores.count(None)
    if settings.beta > 0:
        result["kl"] = mean([update.kl for update in updates])
    if settings.tools or settings.environment:
        episodes = [episode for micro in batch for episode in micro.episodes]
        calls = sum(episode.calls for episode in episodes)
        result["tools/call_frequency"] = calls / len(episodes)
        result["tools/failure_frequency"] = sum(e.failures for e in episodes) / max(calls, 1)
    return result | on_policy.metrics(stream, batch, updates)


def gap(update: StepStats) -> dict[str, Any]:
    if update.logprob_gap_max is None:
        return {}
    return {"logprob_gap/max": update.logprob_gap_max, "logprob_gap/mean": update.logprob_gap_mean}


def samples(
    source: Source, batch: Sequence[MicroBatch], stats: RewardStats
) -> list[dict[str, Any]]:
    lines, rewards = [], itertools.chain(*stats.rewards)
    for micro in batch:
        own = on_policy.samples(source, [micro])
        completions = (completion for group in micro.groups for completion in group.completions)
        for line, completion in zip(own, completions, strict=True):
            line |= {"reward": next(rewards), "advantage": completion.advantage}
        for line, episode in zip(own, micro.episodes, strict=False):
            line |= {
                "prompt": episode.prompt,
                "prompt_ids": episode.samples[0].prompt,
                "logprobs": episode.logprobs,
                "treadle/messages": episode.messages,
                "treadle/paths": [{"ids": p.ids, "logprobs": p.logprobs} for p in episode.paths()],
            }
        for column, values in micro.scores.result().extras.items():
            name = _apart(column, {"step", *own[0]})
            for line, value in zip(own, values, strict=True):
                line[name] = value
        lines += own
    return lines


def mark_trained(
    lines: list[dict[str, Any]],
    batch: Sequence[MicroBatch],
    chosen: Sequence[tuple[MicroBatch, int]],
) -> None:
    trained = set(chosen)
    marks = (
        (micro, place) in trained
        for micro in batch
        for place, group in enumerate(micro.groups)
        for _ in group.completions
    )
    for line, mark in zip(lines, marks, strict=True):
        line["treadle/trained"] = mark
