"""Moves the actor's changing weights to samplers of any layout, a bucket at a time.

Samplers on other GPUs get each bucket by a broadcast from the controller's GPU. For the rest the
controller gathers it into a small ring of shared memory: a sampler on its host reads it there, and
another gets it by broadcast. Meanwhile the controller gathers the next.
"""

import mmap
import os
import secrets
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.base.progress import note
from treadle.distributed import child, gpus
from treadle.distributed.context import RankContext, drop_group, make_group
from treadle.distributed.group import RankGroup, call_method
from treadle.distributed.launcher import (
    LOOPBACK,
    LaunchInfo,
    dial_store,
    distributed,
    find_launch,
    serve_store,
)
from treadle.distributed.rpc import method
from treadle.model.distributed import DistributedModel
from treadle.roles import messages
from treadle.roles.connection import LostError, WorkerConnection

if TYPE_CHECKING:
    from treadle import engine

BUCKET_BYTES = 32 << 20
_SLOTS = 3


def numerics(rank_group: RankGroup, dtype: str) -> str:
    """Groups of ranks that agree in this choose the same experts from the same weights."""
    from treadle import engine

    return f"{engine.kernels_in_use(dtype=dtype)} tp={rank_group.settings.tp}"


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
        self,
        request: messages.JoinBroadcast,
        store: Any,
        rank: int,
        host: str | None,
        model: "engine.Model",
    ) -> None:
        from treadle import engine

        store, timeout = distributed().PrefixStore(request.name, store), 3 * child.SILENCE_SECONDS
        self._group, self._nccl = make_group(store, rank, request.size, host, timeout), None
        self.device = model.device if request.between_devices else None
        if self.device and self.device.startswith("cuda"):
            where = (self._group, request.name, store, self.device)
            self._nccl = gpus.add_nccl(*where, timeout, one_host=not host, fatal=False)
        self.transfers = engine.Broadcast(self._group.group_name, rank, request.size)
        if self.device:  # NCCL connects at the first, and would wait for ever for a rank that died.
            self.transfers.begin(engine.DeviceBytes(1, self.device))
            self.transfers.finish()

    def abort(self) -> None:
        """Frees the GPU of transfers that will never be met."""
        if nccl := self._nccl:
            self._nccl = None
            nccl.abort()

    def close(self) -> None:
        self.abort()
        drop_group(self._group)
        del self.transfers, self._group


class WeightSender:
    """The actor's side. The weights must not change during `send`."""

    def __init__(self, model: DistributedModel) -> None:
        self._model, self._bucket_bytes = model, BUCKET_BYTES
        self._sizes = model.weight_buckets(self._bucket_bytes)
        self._stride = -(-max(self._sizes) // mmap.PAGESIZE) * mmap.PAGESIZE
        self._ring = _Ring(_SLOTS * self._stride)
        self._broadcasts: dict[WorkerConnection, _Broadcast] = {}

    def connect(self, worker: WorkerConnection, devices: Sequence[str]) -> None:
        """`devices` are those of the worker's model. NCCL cannot join two ranks on one GPU."""
        ring, launch, name = self._ring, find_launch(), worker.spec.name
        direct = "cpu" not in (own := self._model.devices[0], *devices) and own not in devices
        if not direct:
            if worker.is_local and worker.ask(messages.MapRing(ring.path, ring.name)).mapped:
                return
            note(f"{name} shares no memory with the controller; weights go by broadcast")
        store = launch.store() if launch else serve_store(LOOPBACK, 0)
        group, port = f"treadle/weights/{secrets.token_hex(16)}", 0 if launch else store.port
        worker.post(request := messages.JoinBroadcast(group, 1 + len(devices), port, direct))
        try:
            local = self._model.shared.local
            self._broadcasts[worker] = _Broadcast(request, store, 0, worker.host, local)
        except RuntimeError as error:  # Gloo's errors have no type of their own.
            raise worker.lose(f"{name} did not join the weight sync: {error}") from None
        worker.held.callback(lambda: self._broadcasts.pop(worker).close())
        worker.reply()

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
                if worker.lost and (broadcast := self._broadcasts.get(worker)):
                    broadcast.abort()

        model, direct = self._model, set(map(self._is_direct, workers))
        for index, size in enumerate(self._sizes):
            if index >= _SLOTS:
                each(self._await_bucket)
            bucket = messages.Bucket(self._bucket_bytes, index, index % _SLOTS * self._stride, size)
            if False in direct:
                model.read_weights(self._bucket_bytes, index, self._ring.slot(bucket))
            on_device = model.gather_weights(self._bucket_bytes, index) if True in direct else None
            each(self._offer_bucket, bucket, on_device)
        for _ in self._sizes[:_SLOTS]:
            each(self._await_bucket)
        each(WorkerConnection.ask, messages.Commit(model.version))

    def _is_direct(self, worker: WorkerConnection) -> bool:
        return bool((broadcast := self._broadcasts.get(worker)) and broadcast.device)

    def _offer_bucket(
        self, worker: WorkerConnection, bucket: messages.Bucket, on_device: "engine.DeviceBytes"
    ) -> None:
        worker.post(bucket)
        if broadcast := self._broadcasts.get(worker):
            broadcast.transfers.begin(on_device if broadcast.device else self._ring.slot(bucket))

    def _await_bucket(self, worker: WorkerConnection) -> None:
        worker.reply()
        if broadcast := self._broadcasts.get(worker):
            broadcast.transfers.finish()


class WeightReceiver:
    """A sampler's side. Each call returns once all its ranks have done their part."""

    def __init__(self, model: DistributedModel) -> None:
        self._model, self._rank_group = model.shared, model.rank_group
        receivers = model.rank_group.create(_make_receiver)
        self._on_each_rank = partial(model.rank_group.gather, call_method, receivers)

    def map_ring(self, request: messages.MapRing) -> bool:
        return all(self._on_each_rank("map", request.path, request.name))

    def join_broadcast(
        self, request: messages.JoinBroadcast, launch: LaunchInfo | None, host: str | None
    ) -> None:
        own = (self._rank_group.context, self._model)
        self._on_each_rank("join", *own, vars(request), launch and vars(launch), host)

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
        self,
        context: RankContext,
        model: "engine.Model",
        fields: dict[str, Any],
        launch: dict[str, Any] | None,
        host: str | None,
    ) -> None:
        self._memory, request = memoryview(b""), messages.JoinBroadcast(**fields)
        store = LaunchInfo(**launch).store() if launch else dial_store(LOOPBACK, request.port)
        address = context.address or host
        self._broadcast = _Broadcast(request, store, 1 + context.rank, address, model)

    def take(
        self, model: "engine.Model", bucket_bytes: int, index: int, offset: int, size: int
    ) -> None:
        if self._broadcast:
            self._broadcast.transfers.begin(bucket := self._room(size, self._broadcast.device))
            self._broadcast.transfers.finish()
        else:
            bucket = self._memory[offset:][:size]
        model.write_weights(bucket_bytes, index, bucket)

    def _room(self, size: int, device: str | None) -> "engine.DeviceBytes | memoryview":
        from treadle import engine

        if device:
            return engine.DeviceBytes(size, device)
        if len(self._memory) < size:
            self._memory = memoryview(mmap.mmap(-1, size))
        return self._memory[:size]


@method
def _make_receiver() -> _RankReceiver:
    return _RankReceiver()
