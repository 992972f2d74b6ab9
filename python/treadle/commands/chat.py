import argparse
import sys
from contextlib import aclosing, suppress
from functools import partial

from treadle.agents.requests import ChatRequest, RequestError
from treadle.agents.responses import ChatChoice, answer_of
from treadle.agents.served import Served
from treadle.base.errors import printable
from treadle.base.progress import note
from treadle.commands import add_overrides, inference, serving
from treadle.data.forms import Conversation, Message
from treadle.model.source import Source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inference.add_model(parser)
    add_overrides(parser, "model.dtype=bfloat16")
    add = parser.add_argument
    add("--system", metavar="TEXT", help="a system message")
    add("--max-tokens", metavar="N", type=int, help="of an answer (what the context leaves)")
    add("--temperature", metavar="T", type=float, default=0.7, help="0 is greedy (0.7)")
    add("--seed", metavar="S", type=int, help="(a random one)")


def run(args: argparse.Namespace) -> None:
    given = {key: getattr(args, key) for key in ("max_tokens", "temperature", "seed")}
    asked = ChatRequest.checked(given | {"messages": [], "stream": True})
    serving.run(
        args, partial(_chat, asked, [Message("system", args.system)] if args.system else [])
    )


def _chat(
    asked: ChatRequest,
    opening: list[Message],
    source: Source,
    served: Served,
    sample: serving.Runner,
) -> None:
    async def answer(chat: Conversation) -> Message:
        choice = ChatChoice(asked, chat, source, served.format)
        async with aclosing(served.sample(chat, asked, {})[0]) as samples:
            async for so_far in samples:
                new = choice.piece(so_far)["delta"]
                for key, stream in (("reasoning_content", sys.stderr), ("content", sys.stdout)):
                    print(printable(new.get(key, ""), keep="\n\t"), end="", file=stream, flush=True)
        print()
        return answer_of(so_far, chat, asked, source, served.format)

    _ = source.template
    messages, is_typed = opening, sys.stdin.isatty()
    if is_typed:
        import readline  # noqa: F401  It lets `input` edit a line.

        note("/reset starts a new chat, and Ctrl-D leaves")
    with suppress(EOFError):
        while True:
            if (line := input("> " * is_typed).strip()) == "/reset":
                messages = opening
            elif line:
                chat = [*messages, Message("user", line)]
                try:
                    messages = [*chat, sample(answer(Conversation(chat)))]
                except RequestError as error:
                    if not is_typed:
                        raise
                    note(f"{error}; /reset starts a new chat")
