"""Coroutines on one thread ask for tokens, and another thread runs the sampler for all of them."""

import asyncio
import itertools
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from treadle.agents.chat_format import before_partial
from treadle.model.distributed import Advance, Draw
from treadle.model.source import Source

T = TypeVar("T")
_CHECK_SECONDS = 0.1
_LINGER_SECONDS = 0.003  # Requests come in bursts, and a pass costs little more for all of them.
_MOST_AT_ONCE = 256


class EventLoop:
    """On a thread of its own, since the caller's runs the engine, and may have a loop already."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def close(self) -> None:
        async def cancel() -> None:
            if others := [
                task for task in asyncio.all_tasks() if task is not asyncio.current_task()
            ]:
                for task in others:
                    task.cancel()
                await asyncio.wait(others, timeout=1)

        self.start(cancel()).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()


@dataclass(eq=False)
class Sample:
    prompt: list[int]
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropy: list[float] = field(default_factory=list)
    top: list[list[tuple[int, float]]] = field(default_factory=list)
    text: str = ""
    """With special tokens, but without what has stopped it or may yet. It only grows."""
    finish: str = ""
    routing: list[int] = field(default_factory=list)


class Generator:
    def __init__(self, source: Source, events: EventLoop) -> None:
        self._source, self._events, self._numbers = source, events, itertools.count()
        self._inbox: SimpleQueue[tuple[int, dict[str, Any] | None]] = SimpleQueue()
        self._draws: dict[int, asyncio.Queue[Draw]] = {}

    async def sample(
        self, request: dict[str, Any], stops: Sequence[str] = (), context: Sequence[int] = ()
    ) -> AsyncGenerator[Sample, None]:
        """Yields the sample after each token. Closing it frees the pages.

        `request` is as for `Sampler.advance`. The text follows that of the ids in `context`.
        """
        number, sample = next(self._numbers), Sample(request["prompt"])
        draws = self._draws[number] = asyncio.Queue()
        decoder, text = self._source.tokenizer.stream(context), ""
        reach = max(map(len, stops), default=0)
        self._inbox.put((number, request))
        try:
            while not sample.finish:
                _, token, logprob, entropy, sample.finish, top, sample.routing = await draws.get()
                sample.ids.append(token)
                sample.logprobs.append(logprob)
                sample.entropy.append(entropy)
                sample.top.append(top)
                start = max(0, len(text) - reach)
                text += "" if sample.finish == "stop" else decoder.step(token)
                text += decoder.rest() if sample.finish else ""
                if found := [at for stop in stops if (at := text.find(stop, start)) >= 0]:
                    text, sample.finish = text[: min(found)], "stop"
                sample.text = text if sample.finish else before_partial(text, stops)
                yield sample
        finally:
            del self._draws[number]
            self._inbox.put((number, None))

    def run(
        self,
        work: Coroutine[Any, Any, T],
        advance: Advance,
        check: Callable[[], None] = lambda: None,
    ) -> Future[T]:
        """Samples in this thread until `work` has ended, or `check` raises."""
        done, running = self._events.start(work), set[int]()
        done.add_done_callback(lambda _: self._inbox.put((-1, None)))
        try:
            while not done.done():
                check()
                news = self._take(wait=not running)
                submitted = [(number, request) for number, request in news.items() if request]
                aborted = [number for number in news if number in running]
                running.symmetric_difference_update([*aborted, *dict(submitted)])
                if running or aborted:
                    draws = advance(submitted, aborted)
                    running.difference_update(draw[0] for draw in draws if draw[4])
                    self._events.loop.call_soon_threadsafe(self._deliver, draws)
        finally:
            done.cancel()
        if running:
            advance([], list(running))
        return done

    def _take(self, *, wait: bool) -> dict[int, dict[str, Any] | None]:
        news: dict[int, dict[str, Any] | None] = {}
        with suppress(Empty):
            while len(news) < _MOST_AT_ONCE:
                number, request = self._inbox.get(wait, _LINGER_SECONDS if news else _CHECK_SECONDS)
                news[number] = request
        return news

    def _deliver(self, draws: list[Draw]) -> None:
        for draw in draws:
            if draw[0] in self._draws:
                self._draws[draw[0]].put_nowait(draw)
