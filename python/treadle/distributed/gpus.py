"""Which GPU a rank takes, and NCCL among the ranks' GPUs."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import cache
from typing import Any

from treadle.base.errors import InputError

_ENVIRONMENT = threading.Lock()


def local_rank(rank_in_run: int) -> int:
    """A launcher numbers each host's processes. Without one, the whole run is on this host."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        told = env.get("LOCAL_RANK", "")
    else:  # A batch script is one process, which starts the others itself.
        told = env.get("SLURM_LOCALID", "") if env.get("SLURM_STEP_NUM_TASKS", "1") != "1" else ""
    return int(told) if told.isdecimal() else rank_in_run


def take_gpu(rank_in_run: int) -> tuple[str, str]:
    """Makes one the process's own. Returns its name here, and one that is the same everywhere."""
    import torch

    if not (count := torch.cuda.device_count()):
        raise InputError("the run is on GPUs, but torch finds none on this rank's machine")
    index = local_rank(rank_in_run) % count
    torch.cuda.set_device(index)
    return f"cuda:{index}", str(torch.cuda.get_device_properties(index).uuid)


@cache
def describe_gpu() -> tuple[str, int]:
    """The name and the memory of this process's GPU."""
    import torch

    own = torch.cuda.get_device_properties(torch.cuda.current_device())
    return own.name, own.total_memory


def require_apart(role: str, identities: list[str]) -> None:
    """Roles may share a GPU, but NCCL cannot join two ranks on one."""
    if (gpus := len(set(identities))) < len(identities):
        raise InputError(
            f"the {role} has {len(identities)} ranks, which need a GPU each, and found {gpus}; "
            "lower its sizes, or set train.device=cpu"
        )


@contextmanager
def _only_cleaning_up() -> Iterator[None]:
    """A backend reads from this variable, as it is made, what to do when a transfer fails."""
    name = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    with _ENVIRONMENT:
        before, os.environ[name] = os.environ.get(name), "2"
        try:
            yield
        finally:
            os.environ.pop(name) if before is None else os.environ.update({name: before})


def add_nccl(
    group: Any,
    name: str,
    store: Any,
    gpu: str,
    timeout: float,
    *,
    one_host: bool,
    fatal: bool = True,
) -> Any:
    """Gives a process group a backend for tensors on a GPU.

    torch may publish NCCL's id under `name`, so all the group's members must give the same.

    A pipeline needs a communicator and a stream for each pair of ranks, or a transfer to one
    neighbour would wait behind one from the other. Newer versions of torch have a class apart
    for that.

    Unless it is `fatal`, a failure ends only this backend, and not the process.
    """
    import torch

    from treadle import engine

    c10d = torch._C._distributed_c10d
    engine.exit_on_nccl_errors()
    # After a timeout, torch's watchdog waits four times this long for a dump that nobody writes.
    os.environ.setdefault("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "1000")
    if one_host:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    options = c10d.ProcessGroupNCCL.Options()
    options._timeout, options.group_name = timedelta(seconds=timeout), name
    arguments = (c10d.PrefixStore("nccl", store), group.rank(), group.size(), options)
    with nullcontext() if fatal else _only_cleaning_up():
        if hasattr(c10d, "ProcessGroupNCCLLazy"):
            nccl = c10d.ProcessGroupNCCLLazy(*arguments, torch.device(gpu))
        else:
            nccl = c10d.ProcessGroupNCCL(*arguments)
    group._register_backend(torch.device("cuda"), c10d.ProcessGroup.BackendType.NCCL, nccl)
    return nccl
