"""treadle beside transformers on one GPU: SFT, decoding, a GRPO step, and a GLM on one long row."""

import argparse
import gc
import json
import math
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import jobs
import ours
import theirs
import torch
import transformers
from kernel_times import kernel_times

# Dense bf16, by a word in the GPU's name.
PEAK_FLOPS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12}
PEAK_FLOPS |= {"GB200": 2500e12}


class Result(NamedTuple):
    seconds: float
    gibibytes: float
    surprise: float
    """The first step's mean of -log p, in which the two sides must agree."""


def write_model(job: jobs.Job, folder: Path, device: str) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**job.config)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)


def measure(
    side: ModuleType, name: str, job: jobs.Job, folder: Path, device: str, steps: int
) -> Result:
    on_gpu, times, surprises = device == "cuda", [], []
    if on_gpu:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    step = getattr(side, name)(side.load(folder, device, job), job)
    for _ in range(1 + steps):  # The first warms up.
        began = time.perf_counter()
        surprises.append(step())
        if on_gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    peak = torch.cuda.max_memory_allocated() if on_gpu else math.nan
    return Result(statistics.median(times[1:]), peak / 2**30, surprises[0])


def compare(name: str, job: jobs.Job, folder: Path, device: str, steps: int, peak: float) -> str:
    own = measure(ours, name, job, folder, device, steps)
    try:
        peer = measure(theirs, name, job, folder, device, steps)
    except torch.OutOfMemoryError:
        return f"{name:8}{job.tokens / own.seconds:12,.0f}  transformers ran out of memory"
    # Different samples agree only on average.
    if not math.isclose(own.surprise, peer.surprise, rel_tol=0.05 if job.new_tokens else 0.005):
        sys.exit(f"{name}: -log p is {own.surprise} in treadle and {peer.surprise} in transformers")
    line = f"{name:8}{job.tokens / own.seconds:12,.0f}{job.tokens / peer.seconds:14,.0f}"
    line += f"{peer.seconds / own.seconds:8.2f}{own.gibibytes:8.1f}{peer.gibibytes:8.1f}"
    if name == "sft":
        rate = job.training_flops() / own.seconds
        line += f"  {rate / 1e12:.0f} TFLOP/s" + (f", {rate / peak:.0%} of peak" if peak else "")
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(jobs.FULL)}; all by default")
    parser.add_argument("--tiny", action="store_true", help="only to see it run; needs no GPU")
    parser.add_argument("--profile", action="store_true", help="list treadle's kernels by time")
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(jobs.FULL):
        parser.error(f"there is no job {unknown.pop()}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and (args.profile or not args.tiny):
        parser.error("torch finds no GPU; --tiny runs on the CPU")
    if device == "cpu":
        os.environ.setdefault("TREADLE_KERNELS", "aten")

    transformers.logging.disable_progress_bar()
    machine = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    peak = next((flops for word, flops in PEAK_FLOPS.items() if word in machine), 0)
    print(f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}")
    if not args.profile:
        print("tokens/s     treadle  transformers   ratio     GiB  theirs")
    folders: dict[str, Path] = {}
    with tempfile.TemporaryDirectory() as root:
        for name in args.jobs or jobs.FULL:
            job = (jobs.TINY if args.tiny else jobs.FULL)[name]
            folder = folders.setdefault(json.dumps(job.config), Path(root, name))
            if not folder.exists():
                write_model(job, folder, device)
            if args.profile:
                times = kernel_times(getattr(ours, name)(ours.load(folder, device, job), job))
                print(f"\n{name}: {times}", flush=True)
            else:
                print(compare(name, job, folder, device, 1 if args.tiny else 3, peak), flush=True)


if __name__ == "__main__":
    main()
