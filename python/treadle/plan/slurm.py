"""A batch script that runs a recipe with one Slurm task for each rank."""

import math
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from treadle.distributed.cores import available_cores
from treadle.plan.hardware import Hardware
from treadle.plan.pricing import Plan
from treadle.recipe.schema import Recipe

_MARGIN, _SPARE_MINUTES = 1.5, 30
_LEAST_SAVE_SECONDS, _LONGEST_NOTICE = 300, 65535
# Rank 0 writes a checkpoint alone, and reads it back for its checksums.
_SAVED_BYTES_A_SECOND = 500e6
# The host's share of a GPU's work: launches, NCCL's threads, tokenising, and tensors on their way.
_CPUS_A_GPU, _GIB_A_GPU, _GIB_A_NODE = 8, 16, 32


def _save_seconds(plan: Plan) -> int:
    """A weight that trains is stored with its two moments, all in fp32."""
    trained = plan["trainable_parameters"]
    size: int = 12 * trained + 2 * max(0, plan["parameters"] - trained)
    return _LEAST_SAVE_SECONDS + math.ceil(size / _SAVED_BYTES_A_SECOND)


def batch_script(recipe: Recipe, arguments: Sequence[str], plan: Plan, hardware: Hardware) -> str:
    """`arguments` are those of `treadle train`, as they hold in the working folder."""
    ranks = plan["world_size"]
    each = min(hardware.gpus_per_node or ranks, ranks)
    # sbatch reads its own lines by rules other than the shell's, so no user's text enters them.
    name = re.sub(r"[^A-Za-z0-9_.]+", "-", Path(recipe.output).name).strip("-")[:64]
    options = {"job-name": name or "treadle", "nodes": -(-ranks // each), "ntasks": ranks}
    options["ntasks-per-node"] = each
    if hardware.gpus_per_node:
        options["gpus-per-node"] = each
        options["mem"] = f"{_GIB_A_NODE + each * _GIB_A_GPU}G"
        options["cpus-per-task"] = _CPUS_A_GPU
    else:
        options["mem"] = f"{math.ceil(_MARGIN * ranks * plan['peak_memory_bytes'] / 2**20)}M"
        options["cpus-per-task"] = max(1, available_cores() // ranks)
    # Near its limit, the job is told to end its step and save.
    saving = _save_seconds(plan)
    notice = min(math.ceil(_MARGIN * plan["step_time"]) + saving, _LONGEST_NOTICE)
    options["signal"] = f"TERM@{notice}"
    if steps := recipe.train.steps:
        # Loading and exporting each take about as long as a save.
        saves = 3 + (steps - 1) // (recipe.train.save_every or steps)
        seconds = _MARGIN * steps * plan["step_time"] + saves * saving + notice
        options["time"] = math.ceil(seconds / 60) + _SPARE_MINUTES
    command = [sys.executable, "-m", "treadle", "train", *arguments]
    return "\n".join(
        [
            "#!/bin/bash",
            *(f"#SBATCH --{key}={value}" for key, value in options.items()),
            "# Submitting it again resumes the run from its last checkpoint.",
            "set -euo pipefail",
            f"cd {shlex.quote(str(Path.cwd()))}",
            # Some versions of srun do not take this option from the job.
            f"exec srun --kill-on-bad-exit=1 --cpus-per-task={options['cpus-per-task']} "
            + shlex.join(command),
        ]
    )
