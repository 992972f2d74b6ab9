"""A process's rank among those that torchrun or Slurm started, and how they find each other."""

import functools
import ipaddress
import os
import re
import socket
import time
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from treadle.base.errors import InputError, RankError, naming

LOOPBACK = "127.0.0.1"
MEETING_SECONDS = 300.0
ORPHANED = "its launcher, torchrun, has died"

_meetings: Counter[str] = Counter()
_parent = os.getppid()


@dataclass(frozen=True)
class LaunchInfo:
    """Which of a launcher's processes form a group of ranks, and where they meet.

    Several groups share the launcher's store, as `replace(launch, name=..., rank=..., size=...)`.
    """

    launcher: str
    rank: int
    size: int
    host: str
    port: int
    hosts_store: bool
    name: str = "actor"

    def store(self) -> Any:
        """The launcher's key-value store, a `torch.distributed.Store`."""
        return _shared_store(self.host, self.port, self.hosts_store)

    def meet(self) -> tuple[Any, str]:
        """Waits for the whole group. Returns a fresh store for it, and this rank's address."""
        _meetings[self.name] += 1
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        prefix = f"treadle/{attempt}/{self.name}/{_meetings[self.name]}"
        store = distributed().PrefixStore(prefix, self.store())
        keys = [f"address/{rank}" for rank in range(self.size)]
        store.set(keys[self.rank], address := _address_towards(self.host))
        try:
            if not await_keys(store, keys):
                absent = [str(rank) for rank, key in enumerate(keys) if not store.check([key])]
                raise RankError(
                    f"{self.name} rank {', '.join(absent)} did not join "
                    f"within {MEETING_SECONDS:g} s"
                )
            others = [value.decode() for value in store.multi_get(keys)]
        except distributed().DistError:
            raise RankError(f"the store at {self.host}:{self.port} has gone") from None
        # A host's own name often stands for loopback there, which no other host can reach.
        if _is_loopback(address) and (remote := [a for a in others if not _is_loopback(a)]):
            address = _address_towards(remote[0])
        return store, address


def find_launch() -> LaunchInfo | None:
    """None unless torchrun or srun started this process."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        launcher, rank, size = "torchrun", _number("RANK"), _number("WORLD_SIZE")
        host, port = _variable("MASTER_ADDR"), _number("MASTER_PORT")
    elif (size := _slurm_tasks()) > 1:
        launcher, rank = "srun", _number("SLURM_PROCID")
        host = LOOPBACK if _on_one_node() else env.get("MASTER_ADDR") or first_host(_slurm_nodes())
        if "MASTER_PORT" in env:
            port = _number("MASTER_PORT")
        else:  # Below the ports that Linux hands out by itself.
            port = 20000 + (_number("SLURM_JOB_ID") * 16 + _number("SLURM_STEP_ID", "0")) % 12000
    else:
        return None
    if rank >= size or not 0 < port < 2**16:
        raise InputError(f"{launcher}'s variables give rank {rank} of {size}, at port {port}")
    agent = env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return LaunchInfo(launcher, rank, size, host, port, hosts_store=rank == 0 and not agent)


def is_orphan() -> bool:
    """A torchrun that is killed leaves its workers running."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != _parent


def first_host(nodes: str) -> str:
    """Of a Slurm node list: gpu[07-09,12],cpu1 gives gpu07."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def distributed() -> Any:
    from treadle.engine import torch  # type: ignore[attr-defined]

    return torch.distributed


def serve_store(host: str, port: int) -> Any:
    """Left to itself a store listens on every interface, even when it is told of loopback."""
    private = host == "localhost" or _is_loopback(host)
    with naming(f"cannot listen on port {port} (MASTER_PORT)"):
        if private:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family)
        elif socket.has_dualstack_ipv6():
            listener = socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        else:
            listener = socket.create_server(("", port))
    return distributed().TCPStore(
        host,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def dial_store(host: str, port: int) -> Any:
    return distributed().TCPStore(host, port, timeout=timedelta(seconds=MEETING_SECONDS))


def await_keys(store: Any, keys: list[str]) -> bool:
    """Polls, since the store's own wait is deaf to Ctrl-C."""
    deadline = time.monotonic() + MEETING_SECONDS
    while not (present := store.check(keys)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return bool(present)


@functools.cache
def _shared_store(host: str, port: int, hosts_store: bool) -> Any:
    _address_towards(host)
    if hosts_store:
        return serve_store(host, port)
    distributed()
    deadline = time.monotonic() + MEETING_SECONDS
    while True:
        try:
            socket.create_connection((host, port), timeout=5).close()
            return dial_store(host, port)
        except OSError as error:
            if time.monotonic() > deadline:
                raise RankError(f"rank 0 does not answer at {host}:{port}: {error}") from None
            time.sleep(0.1)


def _address_towards(host: str) -> str:
    with naming(f"cannot reach the host {host} (MASTER_ADDR)"):
        found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
        family, kind, _, _, target = min(found, key=lambda entry: entry[0])
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # Only looks up the route.
            return str(probe.getsockname()[0])


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def _slurm_nodes() -> str:
    return os.environ.get("SLURM_STEP_NODELIST") or _variable("SLURM_JOB_NODELIST")


def _on_one_node() -> bool:
    """Of a Slurm step. A list of several nodes has a comma, or a range in brackets."""
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST")
    return bool(nodes) and not re.search(r",|\[[^\]]*-", _slurm_nodes())


def _slurm_tasks() -> int:
    if "SLURM_PROCID" not in os.environ:
        return 1
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        return _number("SLURM_STEP_NUM_TASKS")
    # A batch script is one process, whatever the number of tasks that its job may start.
    return 1 if os.environ.get("ENVIRONMENT") == "BATCH" else _number("SLURM_NTASKS", "1")


def _variable(name: str, default: str = "") -> str:
    if not (value := os.environ.get(name, default)):
        raise InputError(f"the environment names a rank, but does not set {name}")
    return value


def _number(name: str, default: str = "") -> int:
    if not (value := _variable(name, default)).isdecimal():
        raise InputError(f"the environment's {name}={value} is not a whole number")
    return int(value)
