import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import get_args

from treadle.base.errors import InputError
from treadle.base.files import writing_folder
from treadle.base.run_files import belongs_to_run, kept_checkpoints
from treadle.checkpoint import exports, storage
from treadle.checkpoint.card import hand_over_card
from treadle.model.source import Source, require_vacant
from treadle.recipe.sections import StoredDType


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="a run folder")
    parser.add_argument("--out", metavar="FOLDER", type=Path, help="a new folder")
    parser.add_argument("--push-to-hub", metavar="OWNER/NAME", help="upload it, as a private model")
    parser.add_argument("--public", action="store_true", help="with --push-to-hub: as a public one")
    parser.add_argument(
        "--step", metavar="N", type=int, help="a kept checkpoint (the newest, or the best)"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--dtype", choices=get_args(StoredDType), help="(as the run exports)")
    form.add_argument("--adapter", action="store_true", help="the LoRA adapter alone, for peft")
    parser.add_argument("--base", metavar="MODEL", help="where a LoRA run's base has moved to")
    parser.add_argument(
        "--unquantized",
        action="store_true",
        help="merge a QLoRA run into its base as that is stored",
    )


def run(args: argparse.Namespace) -> None:
    out = args.out and args.out.expanduser()
    if not (out or args.push_to_hub):
        raise InputError("give --out FOLDER, --push-to-hub OWNER/NAME, or both")
    if args.public and not args.push_to_hub:
        raise InputError("--public goes with --push-to-hub")
    if args.adapter and (args.base or args.unquantized):
        raise InputError("--adapter merges nothing, so it takes neither --base nor --unquantized")
    checkpoint, state = _choose(folder := args.run.expanduser(), args.step)
    if out:
        require_vacant(out)
        if belongs_to_run(out):
            raise InputError(f"--out {out} is among a run's own files; choose another")
    if args.adapter or args.base or args.unquantized:
        exports.require_adapter(checkpoint)
    quantize = False if args.unquantized else None
    source = (
        None if args.adapter else Source(checkpoint.absolute(), base=args.base, quantize=quantize)
    )
    with ExitStack() as stack:
        if args.push_to_hub:
            from treadle.checkpoint.publish import Repository  # The hub's client is slow to load.

            repository = Repository(args.push_to_hub, public=args.public)
        target = out or Path(stack.enter_context(tempfile.TemporaryDirectory()), "export")
        with writing_folder(target) as partial:
            if source:
                exports.write_model(source, partial, args.dtype or state.export_dtype)
            else:
                exports.write_adapter(checkpoint, partial)
            hand_over_card(partial, folder, checkpoint, is_adapter=args.adapter)
        if out:
            print(out)
        if args.push_to_hub:
            print(repository.upload(target))


def _choose(run: Path, step: int | None) -> tuple[Path, storage.State]:
    if not (kept := kept_checkpoints(run)):
        raise InputError(f"{run} is not a run folder with a checkpoint")
    if step is not None:
        if step not in kept:
            steps = ", ".join(map(str, kept))
            raise InputError(f"--step {step}: {run} has no such checkpoint; it keeps steps {steps}")
        return kept[step], storage.read_checkpoint(kept[step])
    latest = storage.latest_checkpoint(run)
    assert latest
    checkpoint, state = latest
    if state.best and state.best.is_kept and state.best.step != state.step:
        storage.read_checkpoint(checkpoint := state.best.checkpoint(run))
    return checkpoint, state
