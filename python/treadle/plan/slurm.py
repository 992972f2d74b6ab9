"""A batch script that runs a recipe with one Slurm task for each rank."""

import math
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from treadle.parallel.cores import available_cores
from treadle.plan.hardware import Hardware
from treadle.plan.pricing import Plan
from treadle.recipe import Recipe

_MARGIN, _SPARE_MINUTES = 1.5, 30
_SAVE_SECONDS, _LONGEST_NOTICE = 300, 65535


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
    else:
        options["mem"] = f"{math.ceil(_MARGIN * ranks * plan['peak_memory_bytes'] / 2**20)}M"
        options["cpus-per-task"] = max(1, available_cores() // ranks)
    # Near its limit, the job is told to end its step and save.
    notice = min(math.ceil(_MARGIN * plan["step_time"]) + _SAVE_SECONDS, _LONGEST_NOTICE)
    options["signal"] = f"TERM@{notice}"
    if steps := recipe.train.steps:
        seconds = _MARGIN * steps * plan["step_time"] + notice
        options["time"] = math.ceil(seconds / 60) + _SPARE_MINUTES
    command = [sys.executable, "-m", "treadle", "train", *arguments]
    return "\n".join(
        [
            "#!/bin/bash",
            *(f"#SBATCH --{key}={value}" for key, value in options.items()),
            "# Submitting it again resumes the run from its last checkpoint.",
            "set -euo pipefail",
            f"cd {shlex.quote(str(Path.cwd()))}",
            f"exec srun --kill-on-bad-exit=1 {shlex.join(command)}",
        ]
    )
