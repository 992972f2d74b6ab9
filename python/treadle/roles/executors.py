"""Executors for work that one certain thread must do."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from queue import SimpleQueue
from typing import Any, TypeVar

from treadle.base.errors import RankError
from treadle.base.stopping import StepGivenUpError

T = TypeVar("T")


class MainThreadExecutor:
    """Any thread submits work. The thread that made this does it, in order, while it waits.

    That is the main thread, since only there can a signal end a reward function.
    """

    def __init__(self) -> None:
        self._owner, self._closed = threading.get_ident(), False
        self._queue: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()

    def submit(self, work: Callable[[], T], future: Future[T] | None = None) -> Future[T]:
        future = future or Future()
        self._queue.put((work, future))
        return future

    def until(self, future: Future[T]) -> T:
        """The future's result. An error of the work done meanwhile is raised here, in the owner."""
        if threading.get_ident() == self._owner:
            future.add_done_callback(lambda _: self._queue.put(None))
            while not future.done():
                if submitted := self._queue.get():
                    work, result = submitted
                    try:
                        result.set_result(work())
                    except StepGivenUpError as error:  # For whoever needs that step, if anyone.
                        result.set_exception(error)
        while not wait([future], 0.1).done:
            if self._closed:
                raise RankError("the run has ended")
        return future.result()

    def close(self) -> None:
        self._closed = True


class EngineThread(ThreadPoolExecutor):
    """One thread for the engine's methods, so that its own threads are made only once."""

    def __init__(self) -> None:
        import torch

        super().__init__(1, initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),))

    def close(self, cancel: Callable[[], None]) -> None:
        """Calls `cancel` until the work in hand has ended."""
        idle = self.submit(lambda: None)
        while not wait([idle], 0.1).done:
            cancel()
        self.shutdown()


def start_thread(target: Callable[..., None], *arguments: Any) -> threading.Thread:
    """With the caller's share of the cores, which OpenMP keeps for each thread by itself."""
    import torch

    def run(cores: int) -> None:
        torch.set_num_threads(cores)
        target(*arguments)

    thread = threading.Thread(target=run, args=(torch.get_num_threads(),), daemon=True)
    thread.start()
    return thread
