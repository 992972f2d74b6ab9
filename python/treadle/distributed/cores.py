"""The cores and the memory that a process may use, and a rank's share of the cores."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def available_cores() -> int:
    """The physical cores that this process's affinity allows, within its cgroup's quota."""
    cores = {_core_of(cpu) for cpu in os.sched_getaffinity(0)}
    quota = cpu_quota(_MEMBERSHIP, _MOUNT)
    return max(1, int(min(len(cores), quota)))


def threads_of(cores: int, ranks: int) -> int:
    """For each of `ranks` that share `cores`, unless OMP_NUM_THREADS says how many."""
    given = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(given) if given.isdecimal() and int(given) else max(1, cores // ranks)


def _cgroups(controller: str, membership: Path, mount: Path) -> Iterator[tuple[Path, bool]]:
    """A process's cgroups and those above them, and whether each is of version 1."""
    with suppress(OSError):
        for _, kinds, name in (line.split(":", 2) for line in membership.read_text().splitlines()):
            if not kinds or controller in kinds.split(","):
                group = Path(name.lstrip("/"))
                yield from ((mount / kinds / up, bool(kinds)) for up in (group, *group.parents))


def cpu_quota(membership: Path, mount: Path) -> float:
    """The tightest limit, in cores."""
    quota = math.inf
    for folder, is_old in _cgroups("cpu", membership, mount):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_old else ("cpu.max",)
        with suppress(OSError, ValueError):  # No limit reads "max", or -1.
            share, period = map(int, " ".join((folder / f).read_text() for f in files).split())
            quota = min(quota, share / period) if share > 0 else quota
    return quota


def memory_bytes() -> int:
    """The machine's, within any limit of this process's cgroups."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder, is_old in _cgroups("memory", _MEMBERSHIP, _MOUNT):
        file = folder / ("memory.limit_in_bytes" if is_old else "memory.max")
        with suppress(OSError, ValueError):  # No limit reads "max".
            limits.append(int(file.read_text()))
    return min(limits)


def _core_of(cpu: int) -> str:
    try:
        return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)
