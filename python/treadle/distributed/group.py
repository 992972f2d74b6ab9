"""The leader's side of several ranks: it relays each method, then makes the same call itself."""

import itertools
import json
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from treadle.base.errors import InputError
from treadle.distributed import context, launcher, rpc
from treadle.distributed.child import is_symptom
from treadle.distributed.cores import available_cores, memory_bytes, threads_of
from treadle.distributed.follower import follow
from treadle.distributed.launcher import MEETING_SECONDS, LaunchInfo, find_launch
from treadle.distributed.supervisor import RankFailed, Supervisor
from treadle.recipe.sections import ParallelSettings

T = TypeVar("T")
_BARE_RANK_BYTES = 200 << 20  # Python and torch, before any weight.


class Shared(Generic[T]):
    """An object of which every rank has its own. As an argument it stands for that one."""

    def __init__(self, rank_group: "RankGroup", local: T, number: int) -> None:
        self.rank_group, self.local, self.handle = rank_group, local, rpc.Handle(number)

    def call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        """Calls a method on every rank, and returns the leader's result."""
        return self.rank_group.call(call_method, self, method, *arguments, **keywords)


@dataclass
class LeaderOnly:
    """As a method's argument: `value` for the leader, and None for the other ranks."""

    value: Any


@rpc.method
def call_method(target: object, method: str, /, *arguments: Any, **keywords: Any) -> Any:
    return getattr(target, method)(*arguments, **keywords)


class RankGroup:
    """The ranks of one layout, led by this process for the length of a `with` block.

    Without a `launch` it starts its followers on this host, and they share `cores` (all there are)
    with it. With one, the launcher's other processes call `follower.follow`. A group of one starts
    nothing and relays nothing. `first_rank` is its place among the run's ranks, which take the
    GPUs in turn.

    A method is a function marked `@rpc.method`. Its arguments may be `Shared` objects, lists of
    examples or groups, a `GrpoLoss`, buffers (a follower gets a memoryview), paths, and whatever
    JSON holds. Any thread may call one; they run one at a time. An error in one ends all the ranks.

    When a follower fails, the block is interrupted and raises that follower's InputError, or a
    RankError. A leader that cannot be interrupted prints the error and ends its process.
    """

    def __init__(
        self,
        settings: ParallelSettings,
        *,
        role: str = "actor",
        launch: LaunchInfo | None = None,
        cores: int | None = None,
        first_rank: int = 0,
    ) -> None:
        check_world_size(settings, launch)
        self.settings, self.role, self.size = settings, role, settings.ranks
        self.context = Shared(self, context.RankContext(0), 0)
        self._launch, self._cores, self._hints = launch, cores, dict[str, float]()
        self.first_rank, self.gpus = first_rank, list[str]()
        self._supervisor: Supervisor | None = None
        self._launcher_watch: Supervisor | None = None
        self._started, self._initialized = bool(launch), self.size == 1 and not cores
        self._lock, self._numbers = threading.RLock(), itertools.count(1)
        self._released: list[int] = []

    def __enter__(self) -> Self:
        if self.size == 1:
            if self._launch:  # It has no follower, but notices the launcher's end.
                self._launcher_watch = Supervisor(self.role, 1, None)
            return self
        own = self.context.local
        if self._launch:
            own.store, own.address = self._launch.meet()
        self._supervisor = Supervisor(self.role, self.size, own.address)
        try:
            if self._launch:
                own.store.set("invitation", json.dumps(vars(self._supervisor.invite())))
                self._supervisor.await_all()
            elif self.size <= available_cores():
                self._start_followers()  # With cores to spare they load torch while we do.
        except BaseException as error:
            self.__exit__(type(error), error)
            raise
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        supervisor = self._supervisor or self._launcher_watch
        try:
            if supervisor and error is None and (self._initialized or self._launch):
                timeout = max(self.settings.timeout, MEETING_SECONDS)
                try:
                    self._gather(timeout, context.finish, self.context)
                except RankFailed as failed:
                    error = failed
            if supervisor and error and (isinstance(error, RankFailed) or is_symptom(error)):
                supervisor.suspect(0, str(error))
                raise supervisor.diagnosis() from None
        finally:
            if supervisor:
                supervisor.close()
            self.context.local.close()

    @property
    def layout(self) -> dict[str, Any] | None:
        """The arguments of `engine.Parallel`, or None where a plain model will do."""
        layout = self.settings.for_engine()
        return layout | self._hints if layout else None

    def expect(self, typical_length: int, target_share: float) -> None:
        """Describes the data, so that models loaded later have their stages balanced for it."""
        self._hints = {"typical_length": typical_length, "target_share": target_share}

    def call(self, method: Callable[..., T], /, *arguments: Any, **keywords: Any) -> T:
        """Runs a method on every rank and returns the leader's result. It waits for no follower."""
        with self._lock:
            self._initialize()
            return self._run(method, arguments, keywords)

    def create(self, method: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Shared[T]:
        """As `call`, but every rank keeps its result for as long as the leader keeps this one."""
        with self._lock:
            self._initialize()
            number = next(self._numbers)
            shared = Shared(self, self._run(method, arguments, keywords, keep_as=number), number)
        if self._supervisor:
            weakref.finalize(shared, self._released.append, number)
        return shared

    def gather(self, method: Callable[..., Any], /, *arguments: Any) -> list[Any]:
        """As `call`, but waits for every rank's result, which JSON must be able to hold."""
        with self._lock:
            self._initialize()
            return self._gather(self.settings.timeout, method, *arguments)

    def _gather(self, timeout: float, method: Callable[..., Any], *arguments: Any) -> list[Any]:
        own = self._run(method, arguments, {}, answer=True)
        return [own, *(self._supervisor.answers(timeout) if self._supervisor else [])]

    def _run(
        self,
        method: Callable[..., T],
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
        keep_as: int | None = None,
        answer: bool = False,
    ) -> T:
        values: list[rpc.Value] = []
        if self._supervisor:
            values = [rpc.encode(_remote(value)) for value in (*arguments, *keywords.values())]
            released = [self._released.pop() for _ in range(len(self._released))]
            name = rpc.method_name(method)
            self._supervisor.post(rpc.Call(name, values, list(keywords), keep_as, answer, released))
        result = method(*map(_local, arguments), **{k: _local(v) for k, v in keywords.items()})
        if self._supervisor and any(isinstance(value, memoryview) for value in values):
            self._supervisor.flush()
        return result

    def _start_followers(self) -> None:
        if self._started or not self._supervisor:
            return
        require_room(self.size, _sizes(self.settings))
        self._started, cores = True, self._cores or available_cores()
        threads = threads_of(cores, self.size)
        if threads > 1 and threads * self.size > cores:
            os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # Read when torch is imported.
        self._supervisor.start_processes({"OMP_NUM_THREADS": str(threads)})

    def _initialize(self) -> None:
        """Put off until the first method, since it waits for every rank to have imported torch."""
        if self._initialized:
            return
        self._start_followers()
        self._initialized, own, port = True, self.context.local, None
        answers = self._gather(MEETING_SECONDS, context.processors, self.context)
        found = [(host, set(cpus)) for host, cpus in answers]
        sharers = [sum(h == host and bool(c & cpus) for h, c in found) for host, cpus in found]
        if self._supervisor and not self._launch:
            own.store = launcher.serve_store(launcher.LOOPBACK, 0)
            port = own.store.port
        self._gather(MEETING_SECONDS, context.initialize, self.context, port, self._cores, sharers)


def check_world_size(settings: ParallelSettings, launch: LaunchInfo | None) -> None:
    if launch and launch.size != settings.ranks:
        raise InputError(
            f"{launch.launcher} started a world of {launch.size}, but {_sizes(settings)}; "
            "start that many processes, or change the sizes"
        )


def require_room(ranks: int, described: str) -> None:
    if ranks * _BARE_RANK_BYTES > memory_bytes():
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


def run_on_ranks(settings: ParallelSettings, lead: Callable[[RankGroup], None]) -> None:
    """Calls `lead` in the leader's process. In another of a launcher's, serves until it is done."""
    launch = find_launch()
    if launch and launch.rank:
        check_world_size(settings, launch)
        follow(launch)
    else:
        with RankGroup(settings, launch=launch) as rank_group:
            lead(rank_group)


def is_leader() -> bool:
    launch = find_launch()
    return not launch or launch.rank == 0
