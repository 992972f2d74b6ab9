"""What `serve` and `chat` share: a model that is loaded, with its sampler running."""

import argparse
from collections.abc import Callable, Coroutine
from contextlib import closing
from typing import Any

from treadle.agents.generator import EventLoop, Generator
from treadle.agents.requests import Request
from treadle.agents.served import Served
from treadle.base.errors import InputError, naming
from treadle.commands import inference
from treadle.distributed.group import RankGroup, run_on_ranks
from treadle.model.distributed import DistributedModel
from treadle.model.source import Source
from treadle.model.tokenizer import MAX_TOKENS
from treadle.roles.sampling import sampler_options

_DEFAULT_CONTEXT = 32768
Runner = Callable[[Coroutine[Any, Any, Any]], Any]
"""Samples for a coroutine until that ends, and gives its result."""


def run(
    args: argparse.Namespace, work: Callable[[Source, Served, Runner], None], top_tokens: int = 0
) -> None:
    settings = inference.read_settings(args, "-", ("grpo.stop_tokens", "grpo.cache_gib"))

    def lead(rank_group: RankGroup) -> None:
        source = Source.from_settings(settings)
        _ = source.info, source.tokenizer
        source.check_adapters()
        limit = settings.data.max_length or min(
            source.context_length or MAX_TOKENS, _DEFAULT_CONTEXT
        )
        if not 1 < limit <= (most := source.info.position_limit or MAX_TOKENS):
            raise InputError(f"data.max_length={limit} should be from 2 to {most}")
        model = DistributedModel(rank_group, source.weights(dtype=settings.model.dtype))
        top = min(top_tokens, source.info.vocab_size)
        advance = model.sampler(**sampler_options(source, settings, 1), top_tokens=top)
        with closing(EventLoop()) as events:
            generator = Generator(source, events)
            served = Served(source, generator, limit)
            # No later request then finds that the longest one has no room.
            with naming(f"with a context of {limit:,} tokens (data.max_length)"):
                advance([(0, served.request([0], Request()))], [])
            advance([], [0])
            work(source, served, lambda job: generator.run(job, advance).result())

    run_on_ranks(settings.parallel, lead)
