"""What this machine can do at best, from the library that `make bench` builds."""

import ctypes
import functools
import math
import time
from collections.abc import Callable
from pathlib import Path

LIBRARY = Path(__file__).parents[2] / "build/bench/benchmarks/kernels/liblimits.so"


@functools.cache
def library() -> ctypes.CDLL:
    import torch  # noqa: F401  Both must use one OpenMP runtime, so torch's comes first.

    loaded, address, count = ctypes.CDLL(LIBRARY), ctypes.c_void_p, ctypes.c_int64
    loaded.multiply_add.restype = count
    loaded.read_lines.argtypes = [address, count]
    loaded.linear.argtypes = [address, count, address, count, count, address]
    return loaded


def seconds_of(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


class Machine:
    """The best rates seen so far, each kept up for some tens of milliseconds."""

    def __init__(self, dtype: str = "float32") -> None:
        self._in_bf16 = dtype == "bfloat16"
        self.flops = self.bytes = 0.0

    def measure(self) -> None:
        import torch

        spin, data = functools.partial(library().multiply_add, self._in_bf16), torch.ones(1 << 27)
        for _ in range(4):
            seconds = seconds_of(lambda: [spin() for _ in range(100)])
            self.flops = max(self.flops, 100 * spin() / seconds)
            seconds = seconds_of(lambda: library().read_lines(data.data_ptr(), data.numel()))
            self.bytes = max(self.bytes, data.nbytes / seconds)

    def least_seconds(self, needs: list[tuple[float, float]]) -> float:
        """NaN where the rate of multiply-adds is not known."""
        return sum(
            max(flops / (self.flops or math.nan), size / self.bytes) for flops, size in needs
        )

    def __str__(self) -> str:
        return f"limits: {self.flops / 1e9:.0f} GFLOP/s, reads at {self.bytes / 1e9:.1f} GB/s"
