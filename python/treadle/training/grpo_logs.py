"""What a GRPO step adds to metrics.jsonl and samples.jsonl."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from treadle.engine import RewardStats, StepStats
from treadle.model.source import Source
from treadle.recipe.sections import GrpoSettings
from treadle.telemetry.names import METRICS, apart
from treadle.training import on_policy
from treadle.training.estimates import pass_at, sum_of
from treadle.training.stream import MicroBatch, RolloutStream
from treadle.training.task import mean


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
            logged[apart(name, METRICS)] += values
    result: dict[str, Any] = {name: mean(values) for name, values in logged.items()}
    rewards = [reward for group in stats.rewards for reward in group if reward is not None]
    result |= {
        "reward": stats.mean,
        "treadle/reward_min": min(rewards, default=None),
        "treadle/reward_max": max(rewards, default=None),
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
    source: Source, names: Sequence[str], batch: Sequence[MicroBatch], stats: RewardStats
) -> list[dict[str, Any]]:
    lines, rewards = [], itertools.chain(*stats.rewards)
    for micro in batch:
        own = on_policy.samples(source, [micro])
        completions = (completion for group in micro.groups for completion in group.completions)
        for line, completion in zip(own, completions, strict=True):
            line |= {"reward": next(rewards), "advantage": completion.advantage}
        for name, scores in zip(names, micro.scores.result().values, strict=True):
            for line, score in zip(own, scores, strict=True):
                line[f"rewards/{name}"] = score
        for line, episode in zip(own, micro.episodes, strict=False):
            line |= {
                "prompt": episode.prompt,
                "prompt_ids": episode.samples[0].prompt,
                "logprobs": episode.logprobs,
                "treadle/messages": episode.messages,
                "treadle/paths": [{"ids": p.ids, "logprobs": p.logprobs} for p in episode.paths()],
            }
        for column, values in micro.scores.result().extras.items():
            name = apart(column, {"step", *own[0]})
            for line, value in zip(own, values, strict=True):
                line[name] = value
        lines += own
    return lines


def reward_sums(
    names: Sequence[str], group: Sequence[dict[str, Any]], *, with_pass_at_k: bool
) -> dict[str, tuple[float, float]]:
    """Of one group's samples. k takes the powers of two, and the group's size."""
    sums, size = {"reward": sum_of([line["reward"] for line in group])}, len(group)
    for name in names:
        scores = [line[f"rewards/{name}"] for line in group]
        sums[f"rewards/{name}/mean"] = sum_of(scores)
        for k in (
            sorted({size, *(2**i for i in range(size.bit_length()))}) if with_pass_at_k else ()
        ):
            sums[f"rewards/{name}/pass@{k}"] = pass_at(k, scores)
    return sums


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
