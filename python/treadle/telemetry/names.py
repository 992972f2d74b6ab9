"""The names that a run's logs use, as against those that reward functions add."""

from collections.abc import Container

ROW = "treadle/row"
# docs/metrics.md lists them. A later release adds names only under these prefixes.
_PREFIXES = (
    *("treadle/", "perf/", "rewards/", "completions/", "clip_ratio/", "logprob_gap/"),
    *("staleness/", "eval_", "initial_eval_", "step_"),
)
METRICS = {
    *("step", "epoch", "loss", "grad_norm", "learning_rate", "num_tokens", "skipped", "restarts"),
    *("mtp_loss", "indexer_loss", "balance_loss", "reward", "reward_std", "entropy", "kl"),
    *("frac_reward_zero_std", "tools/call_frequency", "tools/failure_frequency"),
}


def is_own(name: str, taken: Container[str] = METRICS) -> bool:
    return name in taken or name.startswith(_PREFIXES)


def apart(name: str, taken: Container[str]) -> str:
    """A reward function's name for something, where it neither hides nor poses as the run's."""
    return f"logged/{name}" if is_own(name, taken) else name
