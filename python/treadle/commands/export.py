import argparse
from pathlib import Path
from typing import get_args

from treadle.base.errors import InputError
from treadle.base.files import writing_folder
from treadle.base.run_files import belongs_to_run, kept_checkpoints
from treadle.checkpoint import exports, storage
from treadle.model.source import require_vacant
from treadle.recipe.sections import StoredDType


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="a run folder")
    parser.add_argument("--out", metavar="FOLDER", type=Path, required=True, help="a new folder")
    parser.add_argument("--step", metavar="N", type=int, help="a kept checkpoint (the newest)")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--dtype", choices=get_args(StoredDType), help="(as the run exports)")
    form.add_argument("--adapter", action="store_true", help="the LoRA adapter alone, for peft")


def run(args: argparse.Namespace) -> None:
    kept = kept_checkpoints(args.run.expanduser())
    if not kept:
        raise InputError(f"{args.run} is not a run folder with a checkpoint")
    if args.step is not None and args.step not in kept:
        steps = ", ".join(map(str, kept))
        raise InputError(
            f"--step {args.step}: {args.run} has no such checkpoint; it keeps steps {steps}"
        )
    require_vacant(out := args.out.expanduser())
    if belongs_to_run(out):
        raise InputError(f"--out {out} is among a run's own files; choose another")
    if args.step is None:
        latest = storage.latest_checkpoint(args.run.expanduser())
        assert latest
        checkpoint, state = latest
    else:
        checkpoint, state = kept[args.step], storage.read_checkpoint(kept[args.step])
    if args.adapter:
        exports.require_adapter(checkpoint)
    with writing_folder(out) as partial:
        if args.adapter:
            exports.write_adapter(checkpoint, partial)
        else:
            exports.write_model(checkpoint, partial, args.dtype or state.export_dtype)
    print(out)
