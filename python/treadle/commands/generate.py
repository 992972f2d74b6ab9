import argparse
import itertools
import math
from collections.abc import Callable

from treadle.base.files import json_line, writing_file
from treadle.base.progress import progress
from treadle.commands import inference
from treadle.data.sets import Prompts
from treadle.model.distributed import DistributedModel
from treadle.roles.sampling import sampling_options

_KEYS = ("top_k", "top_p", "min_p", "stop_tokens", "rollout_micro_batch", "cache_gib")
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
    inference.run(args, [f"grpo.{key}" for key in _KEYS], _generate)


def _generate(args: argparse.Namespace, job: inference.Job) -> None:
    settings, source, rows = job.settings, job.source, job.rows
    max_length = settings.data.max_length
    with writing_file(args.out) as out:
        wanted = args.max_tokens or 1
        data = Prompts(rows, source, max_length=max_length, max_tokens=wanted, overlong="refuse")
        room = (source.info.position_limit or math.inf) - max(data.lengths)
        settings.sampling.max_completion_length = args.max_tokens or int(min(256, room))
        settings.sampling.temperature, settings.train.seed = args.temperature, args.seed
        job.rank_group.expect(*data.typical_group(args.n, settings.sampling.max_completion_length))
        weights = source.weights(dtype=settings.model.dtype, seed=args.seed)
        model = DistributedModel(job.rank_group, weights)
        done, remaining = 0, iter(data)
        with progress("prompt", len(data)) as display:
            while prompts := list(itertools.islice(remaining, max(1, _SAMPLES_AT_ONCE // args.n))):
                options = sampling_options(source, settings, args.n, 0, done)
                sampled = model.sample([prompt.ids for prompt in prompts], **options)
                groups = sorted(sampled, key=lambda group: group.index)
                for group in groups:
                    for completion in group.completions:
                        sample = {
                            "row": data.kept[group.index],
                            "columns": prompts[group.index - done].row.columns,
                            "prompt_ids": group.prompt,
                            "completion": source.completion_text(completion.ids),
                            "completion_ids": completion.ids,
                            "logprobs": completion.logprobs,
                            "finish_reason": completion.finish_reason,
                        }
                        out.write(json_line(sample))
                done += len(prompts)
                display.update(done, sum(len(c.ids) for g in groups for c in g.completions))
