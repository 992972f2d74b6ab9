"""An episode: the calls that it makes of the model, and the paths on which they are trained."""

import array
import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from treadle.agents.generator import Generator, Sample
from treadle.data.forms import Message
from treadle.engine import Completion, Group
from treadle.model.digest import digest_of
from treadle.rewards.calls import Played


@dataclass
class Path:
    """From the root of an episode's tree to a leaf."""

    leaf: Sample
    ids: list[int]
    logprobs: list[float | None]
    """None where a token was not sampled, or is counted on an earlier path."""
    entropy: list[float]


@dataclass(eq=False)
class Episode(Played):
    request: dict[str, Any] = field(default_factory=dict)
    """What all its requests to the sampler have in common."""
    left: int = 0
    """Of its tokens."""
    samples: list[Sample] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    """Its samples and the replies between them, one after another."""
    logprobs: list[float | None] = field(default_factory=list)
    finish: Literal["stop", "length"] = "stop"
    overran: bool = False
    """Whether its agent has failed for want of tokens."""
    calls: int = 0
    failures: int = 0
    """Of tools."""
    idle_since: float = field(default_factory=time.monotonic)
    sampling: int = 0
    _repeats: Counter[str] = field(default_factory=Counter)

    async def sample(
        self,
        generator: Generator,
        prompt: list[int],
        reply: Sequence[int],
        most: int,
        stops: Sequence[str] = (),
    ) -> Sample:
        """`prompt` ends in `reply`, which counts towards the episode's tokens."""
        self.left -= len(reply)
        # The order in which parallel calls arrive must not choose their random numbers.
        self._repeats[digest := digest_of(prompt)] += 1
        first = int(digest_of([digest, self._repeats[digest]])[:15], 16)
        own = {"prompt": prompt, "max_tokens": max(1, min(most, self.left)), "first_token": first}
        self.sampling += 1
        try:
            async with aclosing(generator.sample(self.request | own, stops)) as samples:
                async for sample in samples:
                    self.left -= 1
                    if self.left <= 0 and sample.finish != "stop":
                        sample.finish = "length"
        finally:
            self.sampling, self.idle_since = self.sampling - 1, time.monotonic()
        self.finish = "length" if sample.finish == "length" else "stop"
        self.samples.append(sample)
        self.ids += [*reply, *sample.ids]
        self.logprobs += [*[None] * len(reply), *sample.logprobs]
        return sample

    def tell(self, chat: Sequence[Message]) -> None:
        """Keeps it for the rewards and the log. The prompt ends before the first answer."""
        if not self.prompt:
            self.prompt = [m.as_dict() for m in itertools.takewhile(_is_given, chat[:-1])]
        is_whole = [m.as_dict() for m in chat[: len(self.prompt)]] == self.prompt
        later = chat[len(self.prompt) :] if is_whole else itertools.dropwhile(_is_given, chat)
        self.messages = list(map(_with_thought, later))

    async def idle_for(self, seconds: float) -> None:
        """Returns once it has sampled nothing for so long."""
        self.idle_since = time.monotonic()
        while (
            left := seconds if self.sampling else self.idle_since + seconds - time.monotonic()
        ) > 0:
            await asyncio.sleep(left)

    def paths(self) -> list[Path]:
        """Each sampled token lies on exactly one."""
        paths: list[Path] = []
        for sample in sorted(self.samples, key=lambda s: (-len(s.prompt + s.ids), s.prompt, s.ids)):
            ids = sample.prompt + sample.ids
            own = slice(len(sample.prompt), len(ids))
            free = (p for p in paths if p.ids[: len(ids)] == ids and {*p.logprobs[own]} == {None})
            if not (path := next(free, None)):
                paths.append(path := Path(sample, ids, [None] * len(ids), [0.0] * len(ids)))
            path.logprobs[own], path.entropy[own] = sample.logprobs, sample.entropy
        return paths

    def completion(self) -> Completion:
        """It stands for the episode where rewards are compared."""
        return _completion(self.ids, self.logprobs, self.finish)

    def groups(self, index: int, version: int) -> Iterator[Group]:
        """Its paths, to train on."""
        for path in self.paths():
            first = next(at for at, logprob in enumerate(path.logprobs) if logprob is not None)
            completion = _completion(path.ids[first:], path.logprobs[first:], self.finish)
            completion.entropy = path.entropy[first:]
            completion.episode_tokens = sum(len(sample.ids) for sample in self.samples)
            routing = array.array("h", path.leaf.routing).tobytes()
            yield Group(
                path.ids[:first], [completion], index=index, weight_version=version, routing=routing
            )


def _is_given(message: Message) -> bool:
    return message.role != "assistant"


def _with_thought(message: Message) -> dict[str, Any]:
    """Rewards see the reasoning in the text, as they do without tools."""
    thought = "" if message.reasoning is None else f"<think>{message.reasoning}</think>"
    return replace(message, content=thought + message.content, reasoning=None).as_dict()


def _completion(
    ids: list[int], logprobs: list[float | None], finish: Literal["stop", "length"]
) -> Completion:
    mask = [int(logprob is not None) for logprob in logprobs]
    return Completion(ids, logprobs=[x or 0.0 for x in logprobs], mask=mask, finish_reason=finish)
