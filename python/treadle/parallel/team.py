"""The leader's side of several ranks: it relays each verb, then makes the same call itself."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from treadle.errors import InputError
from treadle.parallel import gpus, place, wire
from treadle.parallel.cores import available_cores, threads_of
from treadle.parallel.crew import Broken, Crew
from treadle.parallel.follower import is_symptom
from treadle.parallel.seat import LOOPBACK, MEETING_SECONDS, Seat, serve_store
from treadle.recipe import ParallelSettings

if TYPE_CHECKING:
    from treadle.model.weights import Weights
    from treadle.parallel.models import Model

T = TypeVar("T")
_BARE_RANK_BYTES = 200 << 20  # Python and torch, before any weight.


class Shared(Generic[T]):
    """An object of which every rank has its own. As a verb's argument it stands for that one."""

    def __init__(self, team: "Team", local: T, number: int) -> None:
        self.team, self.local, self.handle = team, local, wire.Handle(number)

    def call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        """Calls a method on every rank, and returns the leader's result."""
        return self.team.call(call_method, self, method, *arguments, **keywords)


@dataclass
class LeaderOnly:
    """As a verb's argument: `value` for the leader, and None for the other ranks."""

    value: Any


@wire.verb
def call_method(target: object, method: str, /, *arguments: Any, **keywords: Any) -> Any:
    return getattr(target, method)(*arguments, **keywords)


class Team:
    """The ranks of one layout, led by this process for the length of a `with` block.

    Without a `seat` it starts its followers on this host, and they share `cores` (all there are)
    with it. With one, the other seats' processes call `follower.follow`. A team of one starts
    nothing and relays nothing. `first_rank` is its place among the run's ranks, which take the
    GPUs in turn.

    A verb is a function marked `@wire.verb`. Its arguments may be `Shared` objects, lists of
    examples or groups, a `GrpoLoss`, buffers (a follower gets a memoryview), paths, and whatever
    JSON holds. Any thread may call one; they run one at a time. An error in a verb ends the team.

    When a follower fails, the block is interrupted and raises that follower's InputError, or a
    RankError. A leader that cannot be interrupted prints the error and ends its process.
    """

    def __init__(
        self,
        settings: ParallelSettings,
        *,
        role: str = "actor",
        seat: Seat | None = None,
        cores: int | None = None,
        first_rank: int = 0,
    ) -> None:
        check_seats(settings, seat)
        self.settings, self.role, self.size = settings, role, settings.ranks
        self.place = Shared(self, place.Place(0), 0)
        self._seat, self._cores, self._hints = seat, cores, dict[str, float]()
        self._first_rank = first_rank
        self._crew: Crew | None = None
        self._lookout: Crew | None = None
        self._started, self._settled = bool(seat), self.size == 1 and not cores
        self._lock, self._numbers = threading.RLock(), itertools.count(1)
        self._released: list[int] = []

    def __enter__(self) -> Self:
        if self.size == 1:
            if self._seat:
                self._lookout = Crew(self.role, 1, None)  # It notices the launcher's end.
            return self
        own = self.place.local
        if self._seat:
            own.store, own.address = self._seat.meet()
        self._crew = Crew(self.role, self.size, own.address)
        try:
            if self._seat:
                own.store.set("invitation", self._crew.invite())
                self._crew.await_all()
            elif self.size <= available_cores():
                self._start_followers()  # With cores to spare they load torch while we do.
        except BaseException as error:
            self.__exit__(type(error), error)
            raise
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        crew = self._crew or self._lookout
        try:
            if crew and error is None and (self._settled or self._seat):
                try:
                    self._gather(
                        max(self.settings.timeout, MEETING_SECONDS), place.finish, self.place
                    )
                except Broken as broken:
                    error = broken
            if crew and error and (isinstance(error, Broken) or is_symptom(error)):
                crew.suspect(0, str(error))
                raise crew.diagnosis() from None
        finally:
            if crew:
                crew.close()
            self.place.local.close()

    def check(self, weights: "Weights") -> None:
        """Refuses a layout that does not fit the model. It reads no weight."""
        weights.process_groups(self._layout())

    def expect(self, typical_length: int, target_share: float) -> None:
        """Describes the data, so that models loaded later have their stages balanced for it."""
        self._hints = {"typical_length": typical_length, "target_share": target_share}

    def load(self, weights: "Weights") -> "Model":
        from treadle.parallel import models

        layout = self._layout()
        if weights.device == "cuda" and not self.place.local.gpu:
            gpus.require_apart(self.role, self.gather(place.take_gpu, self.place, self._first_rank))
        if needed := weights.process_groups(layout):
            # Apart from loading, which may fail: a rank's end does not free those that connect.
            self.gather(models.connect, self.place, needed, self.settings.timeout)
        return models.Model(self.create(models.load_model, self.place, vars(weights), layout))

    def call(self, verb: Callable[..., T], /, *arguments: Any, **keywords: Any) -> T:
        """Runs a verb on every rank and returns the leader's result. It waits for no follower."""
        with self._lock:
            self._settle()
            return self._run(verb, arguments, keywords)

    def create(self, verb: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Shared[T]:
        """As `call`, but every rank keeps its result for as long as the leader keeps this one."""
        with self._lock:
            self._settle()
            number = next(self._numbers)
            shared = Shared(self, self._run(verb, arguments, keywords, keep_as=number), number)
        if self._crew:
            weakref.finalize(shared, self._released.append, number)
        return shared

    def gather(self, verb: Callable[..., Any], /, *arguments: Any) -> list[Any]:
        """As `call`, but waits for every rank's result, which JSON must be able to hold."""
        with self._lock:
            self._settle()
            return self._gather(self.settings.timeout, verb, *arguments)

    def _gather(self, timeout: float, verb: Callable[..., Any], *arguments: Any) -> list[Any]:
        own = self._run(verb, arguments, {}, answer=True)
        return [own, *(self._crew.answers(timeout) if self._crew else [])]

    def _run(
        self,
        verb: Callable[..., T],
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
        keep_as: int | None = None,
        answer: bool = False,
    ) -> T:
        values: list[wire.Value] = []
        if self._crew:
            values = [wire.encode(_remote(value)) for value in (*arguments, *keywords.values())]
            released = [self._released.pop() for _ in range(len(self._released))]
            name = wire.verb_name(verb)
            self._crew.post(wire.Call(name, values, list(keywords), keep_as, answer, released))
        result = verb(*map(_local, arguments), **{k: _local(v) for k, v in keywords.items()})
        if self._crew and any(isinstance(value, memoryview) for value in values):
            self._crew.flush()
        return result

    def _layout(self) -> dict[str, Any] | None:
        layout = self.settings.for_engine()
        return layout | self._hints if layout else None

    def _start_followers(self) -> None:
        if self._started or not self._crew:
            return
        require_room(self.size, _sizes(self.settings))
        self._started, cores = True, self._cores or available_cores()
        threads = threads_of(cores, self.size)
        if threads > 1 and threads * self.size > cores:
            os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # Read when torch is imported.
        self._crew.start_processes(os.environ | {"OMP_NUM_THREADS": str(threads)})

    def _settle(self) -> None:
        """Put off until the first verb, since it waits for every rank to have imported torch."""
        if self._settled:
            return
        self._start_followers()
        self._settled, own, port = True, self.place.local, None
        answers = self._gather(MEETING_SECONDS, place.processors, self.place)
        found = [(host, set(cpus)) for host, cpus in answers]
        sharers = [sum(h == host and bool(c & cpus) for h, c in found) for host, cpus in found]
        if self._crew and not self._seat:
            own.store = serve_store(LOOPBACK, 0)
            port = own.store.port
        self._gather(MEETING_SECONDS, place.settle, self.place, port, self._cores, sharers)


def check_seats(settings: ParallelSettings, seat: Seat | None) -> None:
    if seat and seat.size != settings.ranks:
        raise InputError(
            f"{seat.launcher} started a world of {seat.size}, but {_sizes(settings)}; "
            "start that many processes, or change the sizes"
        )


def require_room(ranks: int, described: str) -> None:
    if ranks * _BARE_RANK_BYTES > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise InputError(
            f"{described} ranks, more than this host's memory holds; "
            "lower the sizes, or start the ranks on several hosts with torchrun or srun"
        )


def _sizes(settings: ParallelSettings) -> str:
    sizes = " x ".join(f"{key}={getattr(settings, key)}" for key in ("dp", "tp", "pp", "cp"))
    return f"parallel.{sizes} makes {settings.ranks}"


def _local(value: Any) -> Any:
    if isinstance(value, Shared):
        return value.local
    return value.value if isinstance(value, LeaderOnly) else value


def _remote(value: Any) -> Any:
    if isinstance(value, Shared):
        return value.handle
    return None if isinstance(value, LeaderOnly) else value
