"""Channels beside torchmonarch's actors, each through its Python interface, between two processes.

    python benchmarks/channels/monarch_peer.py unix|tcp [BYTES...]

`call` sends a payload and awaits a short reply. `stream` sends a burst and awaits one reply.
Monarch is timed with blocking and with asyncio calls, and streams both to an endpoint and through
a port; its best time counts. Its endpoints receive `bytes`, so treadle is timed with `bytes` fields
as well as with the `memoryview` fields that it recommends for large buffers. Two more columns give
treadle's `shm`, which is what it offers between processes of one host, and the bare socket: no
library on that transport can be much further ahead of Monarch than it is.

`block` is `call` with Monarch's payload on its private `chain_broadcast` route, which goes straight
onto its channels, without pickling.
"""

import asyncio
import ctypes
import hashlib
import multiprocessing
import random
import socket
import statistics
import struct
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import metadata

from monarch._rust_bindings.monarch_extension import chain_broadcast as chain
from monarch.actor import (
    Actor,
    Channel,
    ChannelTransport,
    enable_transport,
    endpoint,
    shutdown_context,
    this_host,
)
from treadle import channel

TURNS, SECONDS_A_TURN = 7, 0.08
FIELDS = {"memoryview": memoryview, "bytes": bytes}
HEADER = struct.Struct("q?")  # On the bare socket: a length, and whether a reply is wanted.

# Sends the payload `burst` times and waits until the last has been handled.
Burst = Callable[[bytes, int], object]


def digest(payload: bytes | memoryview) -> str:
    return hashlib.sha256(payload).hexdigest()


class Sink(Actor):
    @endpoint
    async def take(self, payload: bytes) -> str:
        self.last = payload
        return "ok"

    @endpoint
    async def open_port(self):
        port, self.receiver = Channel.open()
        return port

    @endpoint
    async def drain_port(self, count: int) -> str:
        for _ in range(count):
            self.last = await self.receiver.recv()
        return "ok"

    @endpoint
    async def open_chain(self, transport: str, size: int) -> str:
        self.last, self.chain = bytearray(size), chain.new_ctx(size)
        server = chain.serve("tcp!127.0.0.1:0" if transport == "tcp" else None)
        address = server.addr
        chain.forward(server, None, self.chain)
        return address

    @endpoint
    async def take_block(self) -> str:
        into, size = ctypes.addressof(ctypes.c_char.from_buffer(self.last)), len(self.last)
        chain.ctx_wait_into(self.chain, into, size, size, 60_000)
        return "ok"

    @endpoint
    async def pop_digest(self) -> str:
        return digest(vars(self).pop("last"))


def sink(transport: str, field: str, pipe) -> None:
    """treadle's counterpart of Sink: None asks for the digest."""
    with channel.serve(transport, FIELDS[field] | None, str) as receiver:
        pipe.send(receiver.address)
        last = b""
        while True:
            request = receiver.recv()
            request.reply(digest(last) if request.message is None else "ok")
            last = request.message or b""


def tuned(connection: socket.socket) -> socket.socket:
    if connection.family == socket.AF_UNIX:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)  # As treadle does.
    else:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def bare_sink(transport: str, pipe) -> None:
    """It reads into one buffer again and again. The length 0 asks for the digest."""
    listener = socket.socket(socket.AF_UNIX if transport == "unix" else socket.AF_INET)
    listener.bind("" if transport == "unix" else ("127.0.0.1", 0))
    listener.listen()
    pipe.send((listener.family, listener.getsockname()))
    connection, last = tuned(listener.accept()[0]), bytearray()
    while header := connection.recv(HEADER.size, socket.MSG_WAITALL):
        size, replies = HEADER.unpack(header)
        if size:
            last = last if len(last) == size else bytearray(size)
            connection.recv_into(last, size, socket.MSG_WAITALL)
        if replies:
            connection.sendall(b"ok" if size else digest(last).encode())


@contextmanager
def serving(target: Callable[..., None], *arguments: str) -> Iterator:
    """Gives the address of a sink in another process."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=target, args=(*arguments, theirs))
    process.start()
    try:
        yield ours.recv()
    finally:
        process.kill()
        process.join()


@contextmanager
def on_channel(transport: str, field: str) -> Iterator[tuple[Burst, Callable[[], str]]]:
    def run(payload: bytes, burst: int) -> None:
        for _ in range(burst - 1):
            sender.post(payload)
        sender.request(payload).get()

    with (
        serving(sink, transport, field) as address,
        channel.dial(address, FIELDS[field] | None, str) as sender,
    ):
        yield run, lambda: sender.request(None).get()


@contextmanager
def on_bare_socket(transport: str) -> Iterator[tuple[Burst, Callable[[], str]]]:
    def run(payload: bytes, burst: int) -> str:
        for left in reversed(range(burst)):
            connection.sendmsg([HEADER.pack(len(payload), not left), payload])
        return connection.recv(2 if payload else 64, socket.MSG_WAITALL).decode()

    with serving(bare_sink, transport) as (family, address), socket.socket(family) as connection:
        tuned(connection).connect(address)
        yield run, lambda: run(b"", 1)


def monarch_bursts(actor, streaming: bool) -> list[Burst]:
    port = actor.open_port.call_one().get() if streaming else None
    loop = asyncio.new_event_loop()

    def start(payload: bytes, burst: int):
        for _ in range(burst - 1):
            actor.take.broadcast(payload)
        return actor.take.call_one(payload)

    async def awaited(payload: bytes, burst: int) -> None:
        await start(payload, burst)

    def through_port(payload: bytes, burst: int) -> None:
        drained = actor.drain_port.call_one(burst)
        for _ in range(burst):
            port.send(payload)
        drained.get()

    return [
        lambda payload, burst: start(payload, burst).get(),
        through_port if streaming else lambda *args: loop.run_until_complete(awaited(*args)),
    ]


def monarch_blocks(actor, transport: str, size: int) -> Iterator[Burst]:
    """One stream, with the block whole and in chunks of a megabyte."""
    for chunk in {size, min(size, 1 << 20)}:
        session = chain.connect(actor.open_chain.call_one(transport, size).get(), 1)

        def run(payload: bytes, _: int, session=session, chunk=chunk) -> None:
            taken = actor.take_block.call_one()
            chain.send_block(session, payload, chunk, 0)
            taken.get()

        yield run


def sample(run: Burst, pop_digest: Callable[[], str], payload: bytes, burst: int) -> list[float]:
    """One turn, in seconds a message. The first two bursts touch the receiver's buffers."""
    for _ in range(2):
        run(payload, burst)
    times: list[float] = []
    stop = time.perf_counter() + SECONDS_A_TURN
    while not times or time.perf_counter() < stop:
        start = time.perf_counter()
        run(payload, burst)
        times.append((time.perf_counter() - start) / burst)
    if pop_digest() != digest(payload):
        raise RuntimeError("a payload arrived changed")
    return times


def measure(actor, ends, transport: str, mode: str, payload: bytes) -> list[tuple[float, float]]:
    """The median and the 99th percentile of Monarch's better way, and then of each of `ends`."""
    burst = max(2, min(200, 20_000_000 // len(payload))) if mode == "stream" else 1
    theirs, ours = defaultdict(list), defaultdict(list)
    for _ in range(TURNS):  # So that a change in the machine's speed meets all alike.
        if mode == "block":
            ways = monarch_blocks(actor, transport, len(payload))
        else:
            ways = monarch_bursts(actor, mode == "stream")
        for way, run in enumerate(ways):
            theirs[way] += sample(run, lambda: actor.pop_digest.call_one().get(), payload, burst)
        for index, end in enumerate(ends):
            ours[index] += sample(*end, payload, burst)
    return [
        (statistics.median(times), sorted(times)[(99 * len(times) + 99) // 100 - 1])
        for times in (min(theirs.values(), key=statistics.median), *ours.values())
    ]


def main(transport: str, sizes: list[int]) -> None:
    transports = {"unix": ChannelTransport.Unix, "tcp": ChannelTransport.TcpWithLocalhost}
    enable_transport(transports[transport])
    actor = this_host().spawn_procs().spawn("sink", Sink)
    print(f"torchmonarch {metadata.version('torchmonarch')} on {transport}; microseconds a message")
    print(f"{'mode':7}{'bytes':>10}{'monarch':>11}{'p99':>11}", end="")
    contenders = {field: on_channel(transport, field) for field in FIELDS}
    contenders |= {"shm": on_channel("shm", "memoryview"), "socket": on_bare_socket(transport)}
    print("".join(f"{name:>12}{'p99':>11}{'speed-up':>9}" for name in contenders))

    with ExitStack() as stack:
        ends = [stack.enter_context(each) for each in contenders.values()]
        for size in sizes:
            payload = random.Random(size).randbytes(size)
            for mode in ("call", "stream", "block") if size >= 10**6 else ("call", "stream"):
                theirs, *ours = measure(actor, ends, transport, mode, payload)
                line = f"{mode:7}{size:10}{1e6 * theirs[0]:11.1f}{1e6 * theirs[1]:11.1f}"
                for median, p99 in ours:
                    line += f"{1e6 * median:12.1f}{1e6 * p99:11.1f}{theirs[0] / median:9.1f}"
                print(line, flush=True)
    shutdown_context().get()


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in ("unix", "tcp"):
        sys.exit(__doc__)
    main(sys.argv[1], [int(word) for word in sys.argv[2:]] or [100, 10**4, 10**6, 10**7, 10**8])
