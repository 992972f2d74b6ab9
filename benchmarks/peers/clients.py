"""The clients of `serve`, which are the same for every server."""

import asyncio
import ctypes
import itertools
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress

import aiohttp
import workloads as w
from turns import Turns

_PR_SET_PDEATHSIG = 1


def _start(command: list[str]) -> tuple[str, int]:
    """The server's address and process, once it answers. It ends with this process."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = subprocess.Popen(
        [*command, "--port", str(port)],
        stdin=subprocess.DEVNULL,
        preexec_fn=lambda: ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
    )
    address = f"http://127.0.0.1:{port}/v1"
    while server.poll() is None:
        with suppress(OSError), urllib.request.urlopen(f"{address}/models"):
            return address, server.pid
        time.sleep(0.2)
    raise RuntimeError("the server did not start")


async def _ask(address: str, prompts: list[list[int]]) -> list[dict]:
    async def one(prompt: list[int]) -> dict:
        body = {"prompt": prompt, "max_tokens": w.SERVE_TOKENS, "temperature": 0}
        async with session.post(f"{address}/completions", json=body) as response:
            response.raise_for_status()
            return await response.json()

    async with aiohttp.ClientSession() as session:
        return await asyncio.gather(*map(one, prompts))


def take_turns(turns: Turns, command: list[str], clients: int) -> None:
    address, turns.process = _start(command)
    for step in itertools.count():
        prompts = [w.random_ids(w.SERVE_PROMPT, step * clients + i) for i in range(clients)]
        turns.begin()
        replies = asyncio.run(_ask(address, prompts))
        words = (word for reply in replies for word in reply["choices"][0]["text"].split())
        turns.check = [int(word.removeprefix("t")) for word in words]
        turns.end(sum(reply["usage"]["completion_tokens"] for reply in replies))
