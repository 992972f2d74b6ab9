import argparse
import asyncio
import hmac
import ipaddress
import os
from functools import partial

from treadle.agents.endpoint import Endpoint
from treadle.agents.requests import MOST_TOP_TOKENS, RequestError
from treadle.agents.served import Served
from treadle.base.errors import InputError
from treadle.base.progress import note
from treadle.commands import add_overrides, inference, serving
from treadle.model.source import Source

_KEY = "TREADLE_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inference.add_model(parser)
    add_overrides(parser, "model.dtype=bfloat16")
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="any but loopback needs a key (127.0.0.1)")
    add("--port", type=int, default=8000, help="0 takes a free one (8000)")
    add("--api-key", metavar="KEY", help=f"that every request must have (${_KEY})")


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def run(args: argparse.Namespace) -> None:
    key = (os.environ.get(_KEY) or None) if args.api_key is None else args.api_key
    if key is not None and not (key := key.strip()):
        raise InputError("the API key is empty")
    if not key and not _is_loopback(args.host):
        raise InputError(f"--host {args.host} opens the model to others; set {_KEY} or --api-key")
    if not 0 <= args.port < 65536:
        raise InputError(f"--port {args.port} should be from 0 to 65535")
    serving.run(args, partial(_serve, args.host, args.port, key), MOST_TOP_TOKENS)


def _serve(
    host: str, port: int, key: str | None, source: Source, served: Served, sample: serving.Runner
) -> None:
    def find(given: str, addressed: str) -> Served | None:
        if key:
            return served if hmac.compare_digest(os.fsencode(given), os.fsencode(key)) else None
        # A web page reaches loopback through a name of its own.
        if not _is_loopback(addressed):
            raise RequestError("without a key, the server answers only as localhost", 403)
        return served

    async def listen() -> None:
        endpoint = Endpoint(source, served.format, find)
        try:
            bound = await endpoint.listen(host, port)
            note(
                f"serving {source.name} at http://{f'[{host}]' if ':' in host else host}:{bound}/v1"
            )
            await asyncio.Future()
        finally:
            await endpoint.close()

    sample(listen())
