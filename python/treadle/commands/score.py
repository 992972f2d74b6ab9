import argparse
import itertools

from treadle.base.files import json_line, writing_file
from treadle.base.progress import progress
from treadle.commands import inference
from treadle.data.sets import Examples
from treadle.model.distributed import DistributedModel

_KEYS = ("data.assistant_only_loss", "grpo.temperature", "train.seed")
_ROWS_AT_ONCE = 64

add_arguments = inference.add_arguments


def run(args: argparse.Namespace) -> None:
    inference.run(args, _KEYS, _score)


def _score(args: argparse.Namespace, job: inference.Job) -> None:
    settings, source, rows = job.settings, job.source, job.rows
    max_length = settings.data.max_length
    with writing_file(args.out) as out:
        only = settings.data.assistant_only_loss
        data = Examples(
            rows, source, max_length=max_length, assistant_only_loss=only, keep_all=True
        )
        job.rank_group.expect(data.typical_length, 1.0)
        weights = source.weights(dtype=settings.model.dtype, seed=settings.train.seed)
        model = DistributedModel(job.rank_group, weights)
        done, remaining = 0, iter(data)
        with progress("row", len(data)) as display:
            while examples := list(itertools.islice(remaining, _ROWS_AT_ONCE)):
                scored = model.score(
                    [example.ids for example in examples],
                    temperature=settings.sampling.temperature,
                    micro_batch_tokens=settings.train.micro_batch_tokens,
                )
                for example, logprobs in zip(examples, scored, strict=True):
                    row = {"input_ids": example.ids, "labels": example.labels, "logprobs": logprobs}
                    out.write(json_line(row))
                done += len(examples)
                display.update(done, sum(len(example.ids) for example in examples))
