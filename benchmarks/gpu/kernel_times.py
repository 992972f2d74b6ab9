"""Where a step's time goes on the GPU, by kernel."""

import time
from collections import Counter
from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

SHOWN = 24
_NOISE = ("void ", "at::native::", "(anonymous namespace)::", "treadle::cuda::gpu::")


def kernel_times(step: Callable[[], float]) -> str:
    """The profiler slows the host, so the time of the whole is taken in a step without it."""
    for _ in range(3):
        began = time.perf_counter()
        step()
        torch.cuda.synchronize()
        whole = time.perf_counter() - began
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    nanoseconds: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    for event in profiler.profiler.kineto_results.events():
        if event.device_type() == DeviceType.CUDA:
            nanoseconds[event.name()] += event.duration_ns()
            calls[event.name()] += 1

    busy = nanoseconds.total() / 1e9
    lines = [f"{whole * 1e3:.1f} ms, {busy / whole:.0%} of it in {calls.total():,} kernels"]
    for name, spent in nanoseconds.most_common(SHOWN):
        line = f"{spent / 1e9 / whole:6.1%}{calls[name]:7} x{spent / calls[name] / 1e3:8.1f} us  "
        for word in _NOISE:
            name = name.replace(word, "")
        lines.append(line + name[:120])
    return "\n".join(lines)
