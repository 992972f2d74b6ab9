"""What an agent's key opens: one episode, whose sampled ids its later calls go on from."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from treadle.agents.chat_format import ChatFormat
from treadle.agents.endpoint import Samples
from treadle.agents.episode import Episode
from treadle.agents.generator import Generator, Sample
from treadle.agents.requests import ChatRequest, RequestError, TextRequest
from treadle.agents.responses import answer_of
from treadle.agents.served import prompt_of, too_long
from treadle.data.forms import Conversation, Form, Message
from treadle.model.digest import digest_of
from treadle.model.source import Source


@dataclass
class _Call:
    task: asyncio.Task[Sample]
    waiting: int = 0
    was_delivered: bool = False


def _digests(chat: Conversation, messages: list[Message]) -> list[str]:
    """Of each start of the chat, in what stays the same when a client sends an answer back."""
    digests = [digest_of(chat.variables)]
    for message in messages:
        calls = [
            [c["function"]["name"], c["function"].get("arguments") or {}] for c in message.calls
        ]
        digests.append(digest_of([digests[-1], message.role, message.content.strip(), calls]))
    return digests[1:]


class AgentSession:
    def __init__(
        self, episode: Episode, generator: Generator, source: Source, form: ChatFormat, limit: int
    ) -> None:
        self._episode, self._generator, self._source, self._form = episode, generator, source, form
        self._limit = limit
        self.has_refused = False
        """Whether a call has found no tokens left."""
        self._answers: dict[str, Sample] = {}  # By the digest of the chat that ends in each.
        self._calls: dict[str, list[_Call]] = defaultdict(list)  # By the digest of the request.

    def sample(
        self, form: Form, asked: ChatRequest | TextRequest, headers: Mapping[str, str]
    ) -> list[Samples]:
        return [self._choice(form, asked, member, headers) for member in range(asked.n)]

    def _choice(
        self, form: Form, asked: ChatRequest | TextRequest, member: int, headers: Mapping[str, str]
    ) -> Samples:
        if getattr(asked, "top_logprobs", 0) or (isinstance(asked, TextRequest) and asked.logprobs):
            raise RequestError("an episode has only the log-probs of its own tokens")
        once = headers.get("Idempotency-Key")
        same = self._calls[digest_of([repr(form), asked.max_tokens, asked.stops, member, once])]
        # A client that retries has not seen the first answer, so a second would be trained unseen.
        is_retry = once or headers.get("X-Stainless-Retry-Count", "0") != "0"
        lost = [call for call in same if not (call.waiting or call.was_delivered)]
        if call := next(iter(lost or (same[::-1] if is_retry else [])), None):
            call.waiting += 1
            return self._deliver(call)
        prompt, reply = self._prompt(form)
        if len(reply) >= self._episode.left or len(prompt) >= self._limit:
            self._episode.finish, self.has_refused = "length", True
            raise too_long("the episode has used up its tokens (grpo.max_completion_length)")
        same.append(_Call(asyncio.create_task(self._answer(form, asked, prompt, reply)), 1))
        return self._deliver(same[-1])

    def close(self) -> None:
        for calls in self._calls.values():
            for call in calls:
                call.task.cancel()

    def _prompt(self, form: Form) -> tuple[list[int], list[int]]:
        """And its end, if that is a reply to an answer of this episode."""
        if isinstance(form, Conversation):
            for place, digest in reversed(list(enumerate(_digests(form, form.messages[:-1])))):
                if earlier := self._answers.get(digest):
                    reply = self._form.after(form, place, earlier.ids, self._limit)
                    return earlier.prompt + earlier.ids + reply, reply
        try:
            return prompt_of(form, self._source, self._form, self._limit), []
        except RequestError:
            self._episode.finish, self.has_refused = "length", True
            raise

    async def _answer(
        self, form: Form, asked: ChatRequest | TextRequest, prompt: list[int], reply: list[int]
    ) -> Sample:
        episode, most = (
            self._episode,
            min(asked.max_tokens or self._limit, self._limit - len(prompt)),
        )
        sample = await episode.sample(self._generator, prompt, reply, most, asked.stops)
        if isinstance(form, Conversation) and isinstance(asked, ChatRequest):
            messages = [*form.messages, answer_of(sample, form, asked, self._source, self._form)]
            # What follows a stop string is unseen, so such an answer is read as it comes back.
            if sample.finish != "stop" or sample.ids[-1] in self._source.stop_tokens:
                self._answers[_digests(form, messages)[-1]] = sample
            episode.tell(messages)
        else:
            episode.messages.append({"role": "assistant", "content": sample.text})
        return sample

    async def _deliver(self, call: _Call) -> Samples:
        try:
            yield await asyncio.shield(call.task)
            call.was_delivered = True
        finally:
            call.waiting -= 1
