"""A model as `serve` and `chat` offer it: each request by itself, with its own settings."""

import itertools
import secrets
from collections.abc import Mapping
from typing import Any

from treadle.agents.chat_format import ChatFormat
from treadle.agents.endpoint import Samples
from treadle.agents.generator import Generator
from treadle.agents.requests import Request, RequestError
from treadle.data.encode import encode_prompt
from treadle.data.forms import Conversation, Form
from treadle.model.source import Source

_GREEDY_BELOW = 1e-4  # Dividing by less can overflow.


def too_long(problem: str) -> RequestError:
    return RequestError(problem, code="context_length_exceeded")


def prompt_of(form: Form, source: Source, chats: ChatFormat, limit: int) -> list[int]:
    ids = (
        chats.prompt(form, limit)
        if isinstance(form, Conversation)
        else encode_prompt(form, source, limit)
    )
    if len(ids) >= limit:
        raise too_long(f"the prompt leaves no room in the context of {limit:,} tokens")
    return ids


class Served:
    def __init__(self, source: Source, generator: Generator, limit: int) -> None:
        """A prompt and its completion have `limit` tokens at most."""
        self._source, self._generator, self._limit = source, generator, limit
        self.format, self._turns = ChatFormat(source), itertools.count()

    def sample(self, form: Form, asked: Request, headers: Mapping[str, str]) -> list[Samples]:
        ids = prompt_of(form, self._source, self.format, self._limit)
        context, request = [] if isinstance(form, Conversation) else ids, self.request(ids, asked)
        own = (request | {"member": member} for member in range(asked.n))
        return [self._generator.sample(each, asked.stops, context) for each in own]

    def request(self, ids: list[int], asked: Request) -> dict[str, Any]:
        return {
            "prompt": ids,
            "max_tokens": min(asked.max_tokens or self._limit, self._limit - len(ids)),
            "temperature": asked.temperature * (asked.temperature >= _GREEDY_BELOW),
            "top_k": max(asked.top_k, 0),
            "top_p": asked.top_p,
            "min_p": asked.min_p,
            "stop_tokens": self._source.stop_tokens,
            "seed": secrets.randbits(64) if asked.seed is None else asked.seed % 2**64,
            "affinity": next(self._turns),
            **dict.fromkeys(("step", "index", "member", "first_token"), 0),
        }
