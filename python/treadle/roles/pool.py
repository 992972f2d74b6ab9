"""The workers of one role: a queue of jobs, and for each worker a thread that keeps it alive."""

import heapq
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from treadle.errors import InputError, RankError, WorkerError
from treadle.progress import note
from treadle.roles.errands import start_thread
from treadle.roles.link import Link, LostError, Post

T = TypeVar("T")
_MOST_STARTS = 3  # In a row, without finishing a job.
_CLOSING_SECONDS = 5.0


@dataclass(order=True)
class _Job:
    turn: tuple[int, ...]
    work: Callable[[Link], Any] = field(compare=False)
    future: Future[Any] = field(compare=False)


class Pool:
    """A job whose worker is lost goes back in the queue, so each is answered exactly once."""

    def __init__(self, posts: list[Post]) -> None:
        self.posts = posts
        self._changed = threading.Condition()
        self._jobs: list[_Job] = []
        self._ready: set[Link] = set()
        self._busy: set[Link] = set()
        self._paused = False
        self._failure: BaseException | None = None
        self._threads: list[threading.Thread] = []

    def open(
        self,
        load: Callable[[Link], object],
        catch_up: Callable[[Sequence[Link]], object],
        restarted: Callable[[Link, float], object],
    ) -> None:
        """Each start of a worker gets `load`, then `catch_up`, which no pause overlaps.

        `restarted` is told of each start after the first, and when the one before it was lost.
        """
        self._load, self._catch_up, self._restarted = load, catch_up, restarted
        self._threads = [start_thread(self._attend, post) for post in self.posts]

    def await_ready(self) -> None:
        with self._changed:
            self._await(lambda: len(self._ready) == len(self.posts))

    def submit(self, turn: tuple[int, ...], work: Callable[[Link], T]) -> Future[T]:
        """The job with the lowest `turn` goes to the next free worker."""
        job = _Job(turn, work, Future())
        self._enqueue(job)
        return job.future

    @contextmanager
    def paused(self) -> Iterator[list[Link]]:
        """The workers that are ready, once each has finished its job."""
        try:
            with self._changed:
                self._paused = True
                self._await(lambda: not self._busy)
                links = list(self._ready)
            yield links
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
            posts, self.posts = [post for post in self.posts if post.attempts], []
            idle = self._ready - self._busy
        for post in posts:
            if post.host and post.link in idle and not failed:
                post.link.leave()
            post.starter.dismiss(failed=failed)
            post.link.close()
        for thread in self._threads:
            thread.join(_CLOSING_SECONDS)
        for post in posts:
            post.link.held.close()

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

    def _attend(self, post: Post) -> None:
        starts, lost_at = 1, 0.0
        try:
            while True:
                try:
                    self._prepare(post.link, lost_at)
                    while True:
                        self._work(post.link)
                        starts = 0
                except LostError as lost:
                    if starts == _MOST_STARTS:
                        raise WorkerError(f"{lost}; that was its third start in a row") from None
                    starts, lost_at = starts + 1, time.monotonic()
                    self._restart(post, lost)
        except BaseException as error:
            self._fail(error)

    def _restart(self, post: Post, lost: LostError) -> None:
        with self._changed:
            self._await(lambda: True)  # A worker that is being dismissed is not lost.
            note(f"{lost}; starting {post.part.name} again")
            self._ready.discard(old := post.link)
            post.start()
        old.close()
        old.held.close()

    def _prepare(self, link: Link, lost_at: float) -> None:
        link.connect()
        try:
            self._load(link)
        except InputError as error:
            if link.attempt == 1:
                raise
            raise link.lose(str(error)) from None
        with self._changed:
            self._await(lambda: not self._paused)
            self._busy.add(link)
        try:
            self._catch_up([link])
            if link.lost:
                raise link.lost
            if link.attempt > 1:
                self._restarted(link, lost_at)
            with self._changed:
                self._ready.add(link)
        finally:
            self._release(link)

    def _work(self, link: Link) -> None:
        with self._changed:
            self._await(lambda: not self._paused and (self._jobs or link.lost))
            if link.lost:
                raise link.lost
            job = heapq.heappop(self._jobs)
            self._busy.add(link)
        try:
            job.future.set_result(job.work(link))
        except BaseException as error:
            if not isinstance(error, LostError):
                self._fail(error)
            self._enqueue(job)
            raise
        finally:
            self._release(link)

    def _release(self, link: Link) -> None:
        with self._changed:
            self._busy.discard(link)
            if link.lost:
                self._ready.discard(link)
            self._changed.notify_all()
