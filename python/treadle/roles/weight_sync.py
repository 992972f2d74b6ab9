"""Moves the actor's changing weights to samplers of any layout, a bucket at a time.

The controller gathers each bucket into a small ring of shared memory. A sampler on its host reads
the bucket there, and another gets it by broadcast, while the controller gathers the next.
"""

import mmap
import os
import secrets
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.base.progress import note
from treadle.distributed import child
from treadle.distributed.context import RankContext, drop_group, make_group
from treadle.distributed.group import RankGroup, call_method
from treadle.distributed.launcher import LaunchInfo, distributed, find_launch
from treadle.distributed.rpc import method
from treadle.model.distributed import DistributedModel
from treadle.roles import messages
from treadle.roles.connection import LostError, WorkerConnection

if TYPE_CHECKING:
    from treadle import engine

BUCKET_BYTES = 32 << 20
_SLOTS = 3


def numerics(rank_group: RankGroup) -> str:
    """Groups of ranks that agree in this choose the same experts from the same weights."""
    from treadle import engine

    return f"{engine.kernels_in_use()} tp={rank_group.settings.tp}"


class _Ring:
    """It has no name in any folder, so it vanishes with its processes."""

    def __init__(self, size: int) -> None:
        self.name = f"treadle-weights-{secrets.token_hex(16)}"
        descriptor = os.memfd_create(self.name)
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, size)
        self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
        self._memory = memoryview(mmap.mmap(descriptor, size))

    def slot(self, bucket: messages.Bucket) -> memoryview:
        return self._memory[bucket.offset :][: bucket.size]


class _Broadcast:
    """The controller, as rank 0, and every rank of one replica: no other replica's end harms it."""

    def __init__(
        self, launch: LaunchInfo, name: str, rank: int, size: int, host: str | None
    ) -> None:
        store = distributed().PrefixStore(name, launch.store())
        self._group = make_group(store, rank, size, host, 3 * child.SILENCE_SECONDS)
        self._under_way: deque[Any] = deque()

    def begin(self, bucket: memoryview) -> None:
        import torch

        tensor = torch.frombuffer(bucket, dtype=torch.uint8)
        self._under_way.append(self._group.broadcast(tensor, 0))

    def finish(self) -> None:
        self._under_way.popleft().wait()

    def close(self) -> None:
        drop_group(self._group)
        del self._group


class WeightSender:
    """The actor's side. The weights must not change during `send`."""

    def __init__(self, model: DistributedModel) -> None:
        self._model, self._bucket_bytes = model, BUCKET_BYTES
        self._sizes = model.weight_buckets(self._bucket_bytes)
        self._stride = -(-max(self._sizes) // mmap.PAGESIZE) * mmap.PAGESIZE
        self._ring = _Ring(_SLOTS * self._stride)
        self._broadcasts: dict[WorkerConnection, _Broadcast] = {}

    def connect(self, worker: WorkerConnection) -> None:
        ring, launch = self._ring, find_launch()
        if worker.is_local and worker.ask(messages.MapRing(ring.path, ring.name)).mapped:
            return
        if not launch:
            raise worker.lose(
                f"{worker.spec.name} cannot map the controller's memory at {ring.path}"
            )
        name, size = f"treadle/weights/{secrets.token_hex(16)}", 1 + len(worker.spec.ranks)
        worker.post(messages.JoinBroadcast(name, size))
        try:
            self._broadcasts[worker] = _Broadcast(launch, name, 0, size, worker.host)
        except RuntimeError as error:  # Gloo's errors have no type of their own.
            raise worker.lose(f"{worker.spec.name} did not join the weight sync: {error}") from None
        worker.held.callback(lambda: self._broadcasts.pop(worker).close())
        worker.reply()
        note(f"{worker.spec.name} shares no memory with the controller; weights go by broadcast")

    def send(self, workers: Sequence[WorkerConnection]) -> None:
        """A worker that fails on the way is left with `lost` set, and the others go on."""

        def each(action: Callable[..., object], *arguments: object) -> None:
            for worker in workers:
                try:
                    if not worker.lost:
                        action(worker, *arguments)
                except LostError:
                    pass
                except RuntimeError as error:
                    worker.lose(f"{worker.spec.name} broke off the weight sync: {error}")

        model = self._model
        for index, size in enumerate(self._sizes):
            if index >= _SLOTS:
                each(self._await_bucket)
            bucket = messages.Bucket(self._bucket_bytes, index, index % _SLOTS * self._stride, size)
            model.read_weights(self._bucket_bytes, index, self._ring.slot(bucket))
            each(self._offer_bucket, bucket)
        for _ in self._sizes[:_SLOTS]:
            each(self._await_bucket)
        each(WorkerConnection.ask, messages.Commit(model.version))

    def _offer_bucket(self, worker: WorkerConnection, bucket: messages.Bucket) -> None:
        worker.post(bucket)
        if broadcast := self._broadcasts.get(worker):
            broadcast.begin(self._ring.slot(bucket))

    def _await_bucket(self, worker: WorkerConnection) -> None:
        worker.reply()
        if broadcast := self._broadcasts.get(worker):
            broadcast.finish()


class WeightReceiver:
    """A sampler's side. Each call returns once all its ranks have done their part."""

    def __init__(self, model: DistributedModel) -> None:
        self._model, self._rank_group = model.shared, model.rank_group
        receivers = model.rank_group.create(_make_receiver)
        self._on_each_rank = partial(model.rank_group.gather, call_method, receivers)

    def map_ring(self, request: messages.MapRing) -> bool:
        return all(self._on_each_rank("map", request.path, request.name))

    def join_broadcast(
        self, request: messages.JoinBroadcast, launch: LaunchInfo, host: str | None
    ) -> None:
        arguments = (self._rank_group.context, vars(launch), request.name, request.size, host)
        self._on_each_rank("join", *arguments)

    def take(self, bucket: messages.Bucket) -> None:
        self._on_each_rank("take", self._model, *vars(bucket).values())

    def commit(self, version: int) -> None:
        self._rank_group.gather(call_method, self._model, "commit_weights", version)


class _RankReceiver:
    """Where one rank of a sampler finds its buckets."""

    def __init__(self) -> None:
        self._memory = memoryview(b"")
        self._broadcast: _Broadcast | None = None

    def map(self, path: str, name: str) -> bool:
        with suppress(OSError):
            if name in str(Path(path).readlink()):  # On another host the path means something else.
                with Path(path).open("rb") as file:
                    self._memory = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
                return True
        return False

    def join(
        self, context: RankContext, launch: dict[str, Any], name: str, size: int, host: str
    ) -> None:
        self._memory = memoryview(b"")
        address = context.address or host
        self._broadcast = _Broadcast(LaunchInfo(**launch), name, 1 + context.rank, size, address)

    def take(
        self, model: "engine.Model", bucket_bytes: int, index: int, offset: int, size: int
    ) -> None:
        if self._broadcast:
            if len(self._memory) < size:
                self._memory = memoryview(mmap.mmap(-1, size))
            self._broadcast.begin(bucket := self._memory[:size])
            self._broadcast.finish()
        else:
            bucket = self._memory[offset:][:size]
        model.write_weights(bucket_bytes, index, bucket)


@method
def _make_receiver() -> _RankReceiver:
    return _RankReceiver()
