"""The command line. A command is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

from treadle.base.errors import InputError, RankError, printable, suggest

# By name: the module, which is imported only when the command runs, and a line of help.
COMMANDS = {
    "train": ("treadle.commands.train", "run a recipe, or resume its run"),
    "eval": ("treadle.commands.evaluate", "compare models on a recipe's held-out data"),
    "generate": ("treadle.commands.generate", "sample completions of prompts"),
    "serve": ("treadle.commands.serve", "answer requests as OpenAI's API does"),
    "chat": ("treadle.commands.chat", "talk to a model in the terminal"),
    "score": ("treadle.commands.score", "write the log-probability of every token"),
    "plan": ("treadle.commands.plan", "predict a recipe's memory and speed, and find layouts"),
    "export": ("treadle.commands.export", "write a checkpoint as a Hugging Face folder"),
    "opt": ("treadle.commands.opt", "simplify the collectives of an HLO module"),
    "report": ("treadle.commands.report", "write a page on how a run learns, or compare runs"),
    "bench": ("treadle.commands.bench", "time channels beside the bare socket or memcpy"),
    "recipes": ("treadle.commands.recipes", "list the built-in recipes, or print one"),
    "doctor": ("treadle.commands.doctor", "show versions and kernels, and check the kernels"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    return guarded(lambda: _dispatch(list(sys.argv[1:] if argv is None else argv), argv is None))


def guarded(action: Callable[[], int | None]) -> int:
    """Turns what is not a fault in treadle into one message and an exit status."""
    try:
        status = action() or 0
        sys.stdout.flush()
        return status
    except SystemExit as stop:  # argparse, or a run that a signal stopped, has said why.
        return int(stop.code or 0)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        status, message = 130, "interrupted"
    except MemoryError:
        status, message = 1, "out of memory; lower train.micro_batch_tokens or use a smaller model"
    except RankError as error:
        status, message = 1, f"error: {error}"
    except (InputError, OSError) as error:
        status, message = 2, f"error: {error}"
    except ImportError as error:
        if not (error.name or "").startswith("treadle"):
            raise
        status, message = 2, f"error: cannot load the engine: {error}"
    with suppress(OSError):
        # In one piece, since the processes of a run share their log.
        sys.stderr.write(printable(f"treadle: {message}\n", keep="\n"))
    return status


def _dispatch(argv: list[str], is_program: bool) -> int | None:
    listing = "".join(f"\n  {name:10}{summary}" for name, (_, summary) in COMMANDS.items())
    usage = f"usage: treadle COMMAND ...\n\nPost-trains language models.\n\ncommands:{listing}"
    if not argv or argv[0] in ("-h", "--help", "help"):
        print(usage, file=sys.stdout if argv else sys.stderr)
        return 0 if argv else 2
    if argv[0] == "--version":
        from treadle.commands.doctor import version

        print(f"treadle {version('treadle')}")
        return 0
    if argv[0] not in COMMANDS:
        raise InputError(f"unknown command {argv[0]}{suggest(argv[0], COMMANDS)}")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from treadle.base import stopping

    stopping.is_program = is_program
    module, summary = COMMANDS[argv[0]]
    command = importlib.import_module(module)
    parser = argparse.ArgumentParser(f"treadle {argv[0]}", description=summary, allow_abbrev=False)
    command.add_arguments(parser)
    # key=value may stand on either side of an option, which argparse allows only on request.
    takes_overrides = parser.get_default("overrides") is not None
    parse = parser.parse_intermixed_args if takes_overrides else parser.parse_args
    status: int | None = command.run(parse(argv[1:]))
    return status
