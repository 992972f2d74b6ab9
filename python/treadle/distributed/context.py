"""What one rank holds: its store, its threads and its process groups."""

import os
import socket
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from treadle.distributed import cores, gpus
from treadle.distributed.launcher import LOOPBACK, dial_store, distributed
from treadle.distributed.rpc import method


class RankContext:
    """As a method's argument, `RankGroup.context` stands for each rank's own one of these."""

    def __init__(self, rank: int, store: Any = None, address: str | None = None) -> None:
        """Without an `address`, all the ranks are on this host and use loopback alone."""
        self.rank, self.store, self.address = rank, store, address
        self.finished = False
        self._groups: dict[tuple[int, ...], Any] = {}
        self._threads_before: int | None = None
        self.gpu: str | None = None
        self._nccl: dict[tuple[int, ...], Any] = {}

    @property
    def group_names(self) -> dict[tuple[int, ...], str]:
        """Those under which c10d knows the groups that hold this rank."""
        return {ranks: group.group_name for ranks, group in self._groups.items()}

    def make_groups(self, needed: Sequence[Sequence[int]], timeout: float) -> None:
        """Joins, in order, those that are new and hold this rank."""
        for ranks in map(tuple, needed):
            if self.rank not in ranks:
                continue
            self.store = self.store or distributed().HashStore()
            name = f"group-{'-'.join(map(str, ranks))}"
            store = distributed().PrefixStore(name, self.store)
            if ranks not in self._groups:
                rank = ranks.index(self.rank)
                self._groups[ranks] = make_group(store, rank, len(ranks), self.address, timeout)
            if self.gpu and ranks not in self._nccl:
                group, one_host = self._groups[ranks], not self.address
                self._nccl[ranks] = gpus.add_nccl(
                    group, name, store, self.gpu, timeout, one_host=one_host
                )

    def use_threads(self, count: int) -> None:
        import torch

        self._threads_before = self._threads_before or torch.get_num_threads()
        torch.set_num_threads(count)

    def close(self) -> None:
        while self._nccl:
            self._nccl.popitem()[1].abort()  # An orderly end would wait for ranks that may be gone.
        while self._groups:
            drop_group(self._groups.popitem()[1])
        if self._threads_before:
            self.use_threads(self._threads_before)
        self.store = None


@contextmanager
def _starting_patient_threads() -> Iterator[None]:
    """Threads started in the block do not push a running one off its core when they wake.

    Gloo's socket thread spins on a connection's lock. Where ranks have one core each, it would
    displace the very thread that holds the lock.
    """
    changed = False
    with suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


@_starting_patient_threads()
def make_group(store: Any, rank: int, size: int, address: str | None, timeout: float) -> Any:
    """A Gloo process group that C++ finds by its `group_name`, until `drop_group`.

    It is put together here because `new_group` needs the process's one default group, which may be
    the caller's, and because Gloo would listen on whatever the host's name stands for.
    """
    import torch

    c10d, limit = torch._C._distributed_c10d, timedelta(seconds=timeout)
    gloo, kind = c10d.ProcessGroupGloo, c10d.ProcessGroup.BackendType.GLOO
    options = gloo._Options()
    if address and (interfaces := os.environ.get("GLOO_SOCKET_IFNAME")):
        options._devices = [gloo.create_device(interface=name) for name in interfaces.split(",")]
    else:
        options._devices = [gloo.create_device(hostname=address or LOOPBACK)]
    options._timeout = limit
    group = c10d.ProcessGroup(store, rank, size)
    group._set_default_backend(kind)
    group._register_backend(torch.device("cpu"), kind, gloo(store, rank, size, options))
    group._set_group_name(name := f"treadle-{uuid.uuid4().hex}")
    c10d._register_process_group(name, group)
    return group


def drop_group(group: Any) -> None:
    import torch

    torch._C._distributed_c10d._unregister_process_group(group.group_name)


@method
def processors(context: RankContext) -> tuple[str, list[int]]:
    return socket.gethostname(), sorted(os.sched_getaffinity(0))


@method
def initialize(
    context: RankContext, port: int | None, shared_cores: int | None, sharers: list[int]
) -> None:
    """Takes a share of the cores, and reaches a store that the leader has on loopback."""
    available = shared_cores or cores.available_cores()
    context.use_threads(cores.threads_of(available, sharers[context.rank]))
    if port and context.rank:
        context.store = dial_store(LOOPBACK, port)


@method
def take_gpu(context: RankContext, first_rank: int) -> str:
    context.gpu, identity = gpus.take_gpu(first_rank + context.rank)
    return identity


@method
def finish(context: RankContext) -> None:
    context.finished = True
