"""The two ends of the pipe to a `Host`. Answers come in any order."""

import asyncio
import itertools
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from treadle.base.errors import InputError
from treadle.rewards.host import Host
from treadle.rewards.lookup import describe_failure


class HostLink:
    """The run's end. No call blocks, whatever the other process does."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._numbers, self._ending = pipe, itertools.count(), ""
        self._waiting: dict[int, Future[Any]] = {}
        self._outbox: SimpleQueue[tuple[int, str, tuple[Any, ...]] | None] = SimpleQueue()
        for work in (self._write, self._read):
            threading.Thread(target=work, daemon=True).start()

    def ask(self, method: str, *arguments: Any) -> Future[Any]:
        answer = self._waiting[number := next(self._numbers)] = Future()
        self._outbox.put((number, method, arguments))
        if self._ending:
            self.end(self._ending)
        return answer

    def end(self, reason: str) -> None:
        self._ending = self._ending or reason
        self._outbox.put(None)
        for number in list(self._waiting):
            self._settle(number, "failed", self._ending)

    def _settle(self, number: int, kind: str, content: Any) -> None:
        with suppress(KeyError, InvalidStateError):
            answer = self._waiting.pop(number)
            answer.set_result(content) if kind == "done" else answer.set_exception(
                InputError(content)
            )

    def _write(self) -> None:
        with suppress(OSError):
            while request := self._outbox.get():
                self._pipe.send(request)

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                kind, content, number = self._pipe.recv()
                if number is not None:
                    self._settle(number, kind, content)
                    continue
                with suppress(OSError, ValueError):
                    getattr(sys, kind).write(content)
        self.end("the process of the tools, environments and agents has ended")


def serve_host(host: Host, pipe: Connection) -> Callable[[str, object], None]:
    """Answers on threads of its own. Returns the way to send what is printed there."""
    loop, lock = asyncio.new_event_loop(), threading.RLock()

    def send(kind: str, content: object, number: int | None = None) -> None:
        with lock:
            pipe.send((kind, content, number))

    async def answer(number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            send("done", await getattr(host, method)(*arguments), number)
        except Exception as error:
            send(
                "failed",
                str(error) if isinstance(error, InputError) else describe_failure(error),
                number,
            )

    def read() -> None:
        with suppress(EOFError, OSError):
            while True:
                asyncio.run_coroutine_threadsafe(answer(*pipe.recv()), loop)

    for work in (loop.run_forever, read):
        threading.Thread(target=work, daemon=True).start()
    return send
