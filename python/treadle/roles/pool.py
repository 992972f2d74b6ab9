"""The workers of one role: a queue of jobs, and for each worker a thread that keeps it alive."""

import heapq
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from treadle.base.errors import InputError, RankError, WorkerError
from treadle.base.progress import note
from treadle.roles.connection import LostError, WorkerConnection, WorkerSlot
from treadle.roles.executors import start_thread

T = TypeVar("T")
_MOST_STARTS = 3  # In a row, without finishing a job.
_CLOSING_SECONDS = 5.0


@dataclass(order=True)
class _Job:
    priority: tuple[int, ...]
    work: Callable[[WorkerConnection], Any] = field(compare=False)
    future: Future[Any] = field(compare=False)


class Pool:
    """A job whose worker is lost goes back in the queue, so each is answered exactly once."""

    def __init__(self, slots: list[WorkerSlot]) -> None:
        self.slots = slots
        self._changed = threading.Condition()
        self._jobs: list[_Job] = []
        self._ready: set[WorkerConnection] = set()
        self._busy: set[WorkerConnection] = set()
        self._paused = False
        self._failure: BaseException | None = None
        self._threads: list[threading.Thread] = []

    def open(
        self,
        load: Callable[[WorkerConnection], object],
        catch_up: Callable[[Sequence[WorkerConnection]], object],
        restarted: Callable[[WorkerConnection, float], object],
    ) -> None:
        """Each start of a worker gets `load`, then `catch_up`, which no pause overlaps.

        `restarted` is told of each start after the first, and when the one before it was lost.
        """
        self._load, self._catch_up, self._restarted = load, catch_up, restarted
        self._threads = [start_thread(self._attend, slot) for slot in self.slots]

    def await_ready(self) -> None:
        with self._changed:
            self._await(lambda: len(self._ready) == len(self.slots))

    def submit(self, priority: tuple[int, ...], work: Callable[[WorkerConnection], T]) -> Future[T]:
        """The job with the lowest `priority` goes to the next free worker."""
        job = _Job(priority, work, Future())
        self._enqueue(job)
        return job.future

    @contextmanager
    def paused(self) -> Iterator[list[WorkerConnection]]:
        """The workers that are ready, once each has finished its job."""
        try:
            with self._changed:
                self._paused = True
                self._await(lambda: not self._busy)
                workers = list(self._ready)
            yield workers
        finally:
            with self._changed:
                self._paused = False
                self._changed.notify_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        """Ends the workers, and every wait for them. Only the first call does anything."""
        failed = error is not None
        self._fail(RankError("the run has ended"))
        with self._changed:
            slots, self.slots = [slot for slot in self.slots if slot.attempts], []
            idle = self._ready - self._busy
        for slot in slots:
            if slot.host and slot.connection in idle and not failed:
                slot.connection.leave()
            slot.process.dismiss(failed=failed)
            slot.connection.close()
        for thread in self._threads:
            thread.join(_CLOSING_SECONDS)
        for slot in slots:
            slot.connection.held.close()

    def _await(self, condition: Callable[[], object]) -> None:
        self._changed.wait_for(lambda: self._failure or condition())
        if self._failure:
            raise self._failure

    def _enqueue(self, job: _Job) -> None:
        with self._changed:
            if not (failure := self._failure):
                heapq.heappush(self._jobs, job)
                self._changed.notify_all()
        if failure:
            job.future.set_exception(failure)

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._failure = self._failure or error
            jobs, self._jobs = self._jobs, []
            self._changed.notify_all()
        for job in jobs:
            job.future.set_exception(self._failure)

    def _attend(self, slot: WorkerSlot) -> None:
        starts, lost_at = 1, 0.0
        try:
            while True:
                try:
                    self._prepare(slot.connection, lost_at)
                    while True:
                        self._work(slot.connection)
                        starts = 0
                except LostError as lost:
                    if starts == _MOST_STARTS:
                        raise WorkerError(f"{lost}; that was its third start in a row") from None
                    starts, lost_at = starts + 1, time.monotonic()
                    self._restart(slot, lost)
        except BaseException as error:
            self._fail(error)

    def _restart(self, slot: WorkerSlot, lost: LostError) -> None:
        with self._changed:
            self._await(lambda: True)  # A worker that is being dismissed is not lost.
            note(f"{lost}; starting {slot.spec.name} again")
            self._ready.discard(old := slot.connection)
            slot.start()
        old.close()
        old.held.close()

    def _prepare(self, worker: WorkerConnection, lost_at: float) -> None:
        worker.connect()
        try:
            self._load(worker)
        except InputError as error:
            if worker.attempt == 1:
                raise
            raise worker.lose(str(error)) from None
        with self._changed:
            self._await(lambda: not self._paused)
            self._busy.add(worker)
        try:
            self._catch_up([worker])
            if worker.lost:
                raise worker.lost
            if worker.attempt > 1:
                self._restarted(worker, lost_at)
            with self._changed:
                self._ready.add(worker)
        finally:
            self._release(worker)

    def _work(self, worker: WorkerConnection) -> None:
        with self._changed:
            self._await(lambda: not self._paused and (self._jobs or worker.lost))
            if worker.lost:
                raise worker.lost
            job = heapq.heappop(self._jobs)
            self._busy.add(worker)
        try:
            job.future.set_result(job.work(worker))
        except BaseException as error:
            if not isinstance(error, LostError):
                self._fail(error)
            self._enqueue(job)
            raise
        finally:
            self._release(worker)

    def _release(self, worker: WorkerConnection) -> None:
        with self._changed:
            self._busy.discard(worker)
            if worker.lost:
                self._ready.discard(worker)
            self._changed.notify_all()
