import argparse
import itertools
import math
from collections.abc import Callable

from treadle.commands import inference
from treadle.data.sets import Prompts
from treadle.files import json_line, writing_file
from treadle.progress import progress

_KEYS = (
    "grpo.top_k",
    "grpo.top_p",
    "grpo.stop_tokens",
    "grpo.rollout_micro_batch",
    "grpo.cache_gib",
)
_SAMPLES_AT_ONCE = 1024


def _at_least(kind: type[float], low: int, high: float = 2**31) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= (value := kind(text)) < high:
            raise argparse.ArgumentTypeError(f"{text} is out of range; the least is {low}")
        return value

    number.__name__ = kind.__name__  # argparse names the type in its message.
    return number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inference.add_arguments(parser)
    add = parser.add_argument
    add("--max-tokens", metavar="N", type=_at_least(int, 1), help="of a completion (256)")
    add("--temperature", metavar="T", type=_at_least(float, 0), default=1.0, help="0 is greedy (1)")
    add("--n", metavar="N", type=_at_least(int, 1), default=1, help="samples of each prompt (1)")
    add("--seed", metavar="S", type=_at_least(int, 0, 2**63), default=0, help="(0)")


def run(args: argparse.Namespace) -> None:
    inference.run(args, _KEYS, _generate)


def _generate(args: argparse.Namespace, job: inference.Job) -> None:
    settings, source, rows, max_length = (
        job.settings,
        job.source,
        job.rows,
        job.settings.data.max_length,
    )
    with writing_file(args.out) as out:
        from treadle.run.sampling import sample_in_order

        wanted = args.max_tokens or 1
        data = Prompts(rows, source, max_length=max_length, max_tokens=wanted, overlong="refuse")
        room = (source.info.position_limit or math.inf) - max(data.lengths)
        settings.grpo.max_completion_length = args.max_tokens or int(min(256, room))
        settings.grpo.temperature, settings.train.seed = args.temperature, args.seed
        job.team.expect(*data.typical_group(args.n, settings.grpo.max_completion_length))
        model = job.team.load(source.weights(dtype=settings.model.dtype, seed=args.seed))
        done, remaining = 0, iter(data)
        with progress("prompt", len(data)) as display:
            while prompts := list(itertools.islice(remaining, max(1, _SAMPLES_AT_ONCE // args.n))):
                groups = sample_in_order(model, source, settings, prompts, args.n, 0, done)
                for group in groups:
                    for completion in group.completions:
                        sample = {
                            "row": data.kept[group.index],
                            "prompt_ids": group.prompt,
                            "completion": source.completion_text(completion.ids),
                            "completion_ids": completion.ids,
                            "logprobs": completion.logprobs,
                            "finish_reason": completion.finish_reason,
                        }
                        out.write(json_line(sample))
                done += len(prompts)
                display.update(done, sum(len(c.ids) for g in groups for c in g.completions))
