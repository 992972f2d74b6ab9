"""This machine as hardware to plan for. It is measured once, and the result is kept."""

import hashlib
import importlib.util
import json
import os
import platform
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from treadle.base.errors import InputError
from treadle.base.files import writing_file
from treadle.base.progress import note
from treadle.distributed.cores import available_cores, memory_bytes, threads_of
from treadle.plan.hardware import Hardware

_MOST_PROBES = 4
MEASURED = (
    *("matrix_rate", "attention_rate", "sparse_rate", "memory_rate", "op_seconds"),
    *("near_rate", "near_latency", "reserved_bytes"),
)


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def unmeasured(ranks: int, dtype: str) -> Hardware:
    """For `ranks` that share the machine. Without rates, it tells only what fits."""
    dtype = "float32" if dtype == "auto" else dtype
    return Hardware(
        "this machine", dtype, memory_bytes() / ranks, domain=ranks, stages_messages=True
    )


def measured(ranks: int, dtype: str, *, anew: bool = False) -> Hardware:
    cores = available_cores()
    threads = threads_of(cores, ranks)
    concurrent_ranks = max(1, cores // threads)
    probes = min(ranks, concurrent_ranks, _MOST_PROBES)
    file = _cache_file(threads, probes)
    rates = None if anew else _read(file)
    if rates is None:
        rates = _measure(threads, probes)
        with suppress(OSError, InputError):  # Without a cache it is measured each time.
            file.parent.mkdir(parents=True, exist_ok=True)
            with writing_file(file) as stream:
                json.dump(rates, stream)
    return replace(unmeasured(ranks, dtype), concurrent_ranks=concurrent_ranks, **rates)  # type: ignore[arg-type]


def _cache_file(threads: int, probes: int) -> Path:
    spec = importlib.util.find_spec("treadle._engine")
    built = Path(spec.origin).stat().st_mtime_ns if spec and spec.origin else 0
    key = [platform.node(), threads, probes, built, os.environ.get("TREADLE_KERNELS")]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "treadle"
    return folder / f"machine-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]}.json"


def _read(file: Path) -> dict[str, float] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(file.read_text())
        if all(0 < stored[name] < 1e30 for name in MEASURED):
            return {name: stored[name] for name in MEASURED}
    return None


def _measure(threads: int, probes: int) -> dict[str, float]:
    """Several probes run at once, since ranks share caches and the memory's bandwidth."""
    note(f"measuring this machine with {threads} thread{'s' * (threads > 1)}, for a few seconds")
    with ThreadPoolExecutor(probes) as pool:
        found = list(pool.map(_probe, [threads] * probes))
    return {name: statistics.harmonic_mean([rates[name] for rates in found]) for name in MEASURED}


def _probe(threads: int) -> dict[str, float]:
    done = subprocess.run(
        [sys.executable, "-P", "-m", "treadle.plan.probe"],
        env=os.environ | {"OMP_NUM_THREADS": str(threads)},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise InputError(
            f"cannot measure this machine ({reason}); set cluster.gpu to plan for GPUs"
        )
    rates: dict[str, float] = json.loads(done.stdout)
    return rates
