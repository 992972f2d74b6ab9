"""The HTTP server. What a request is given is up to the session that its key opens."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import Protocol

from aiohttp import web
from aiohttp.typedefs import Handler

from treadle.agents.chat_format import ChatFormat
from treadle.agents.generator import Sample
from treadle.agents.requests import ChatRequest, RequestError, TextRequest
from treadle.agents.responses import ChatChoice, Json, TextChoice
from treadle.base.errors import InputError
from treadle.data.forms import Conversation, Form, Text, Tokens
from treadle.model.source import Source

MOST_BODY_BYTES = 4 << 20
MOST_SEQUENCES = 4096
Samples = AsyncGenerator[Sample, None]


class Session(Protocol):
    def sample(
        self, form: Form, asked: ChatRequest | TextRequest, headers: Mapping[str, str]
    ) -> list[Samples]:
        """One for each choice. It raises InputError at once if it refuses."""


class Endpoint:
    def __init__(
        self, source: Source, form: ChatFormat, find: Callable[[str, str], Session | None]
    ) -> None:
        """`find` takes a request's key, and the host that it was addressed to."""
        self._source, self._form, self._find, self._open = source, form, find, 0
        self._card = {
            "id": source.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "treadle",
        }

    async def listen(self, host: str, port: int) -> int:
        """Returns the port."""
        app = web.Application(client_max_size=MOST_BODY_BYTES, middlewares=[_errors])
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._models)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/v1/chat/completions", self._chat)
        self._runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, host, port, backlog=MOST_SEQUENCES).start()
        return int(self._runner.addresses[0][1])

    async def close(self) -> None:
        await self._runner.cleanup()

    def _session(self, request: web.Request) -> Session:
        key = request.headers.get("Authorization", "").partition(" ")[2].strip()
        if not (session := self._find(key, request.url.host or "")):
            raise RequestError("the API key is missing or wrong", 401, "invalid_api_key")
        # A web page can post other types to a server on its reader's machine, unasked.
        if request.method == "POST" and request.content_type != "application/json":
            raise RequestError("the Content-Type should be application/json", 415)
        return session

    async def _models(self, request: web.Request) -> web.Response:
        self._session(request)
        listed = {"object": "list", "data": [self._card]}
        return web.json_response(self._card if request.match_info else listed)

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        session, asked = self._session(request), TextRequest.parse(await request.read())
        forms: list[Form] = [
            Text(p) if isinstance(p, str) else [Tokens(p, [])] for p in asked.prompts
        ]
        return await self._respond(
            request, session, asked, forms, lambda: TextChoice(asked, self._source)
        )

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        session, asked = self._session(request), ChatRequest.parse(await request.read())
        chat: Conversation = asked.conversation()
        if asked.top_logprobs and not asked.logprobs:
            raise RequestError("top_logprobs needs logprobs", param="top_logprobs")
        if chat.variables.get("tools"):
            self._form.require_tools()
        return await self._respond(
            request,
            session,
            asked,
            [chat],
            lambda: ChatChoice(asked, chat, self._source, self._form),
        )

    async def _respond(
        self,
        request: web.Request,
        session: Session,
        asked: ChatRequest | TextRequest,
        forms: Sequence[Form],
        choice: Callable[[], ChatChoice | TextChoice],
    ) -> web.StreamResponse:
        if self._open + (count := len(forms) * asked.n) > MOST_SEQUENCES:
            problem = f"more than {MOST_SEQUENCES} completions would be waiting"
            raise RequestError(problem, 429, "rate_limit_exceeded")
        streams = [each for form in forms for each in session.sample(form, asked, request.headers)]
        head = {"id": f"cmpl-{secrets.token_hex(12)}", "object": choice().kinds[asked.stream]}
        common: Json = head | {"created": int(time.time()), "model": self._source.name}
        events = web.StreamResponse(headers={"Content-Type": "text/event-stream"})

        async def follow(index: int, stream: Samples) -> tuple[Sample, Json]:
            own = choice()
            async with aclosing(stream):
                async for sample in stream:
                    if sample.finish or asked.stream:
                        piece = {"index": index} | own.piece(sample)
                    if asked.stream:
                        await _send(events, common | {"choices": [piece]})
            return sample, piece

        self._open += count
        tasks: list[asyncio.Task[tuple[Sample, Json]]] = []
        try:
            if asked.stream:
                await events.prepare(request)
            tasks += map(asyncio.create_task, map(follow, range(count), streams))
            samples, pieces = zip(*await asyncio.gather(*tasks), strict=True)
        except ConnectionError:
            return events
        finally:
            self._open -= count
            for task in tasks:
                task.cancel()
        read = sum(len(sample.prompt) for sample in samples[:: asked.n])
        written = sum(len(sample.ids) for sample in samples)
        common["usage"] = {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
        }
        if not asked.stream:
            ids = {"prompt_token_ids": samples[0].prompt} if asked.return_token_ids else {}
            return web.json_response(common | ids | {"choices": pieces})
        with suppress(ConnectionError):
            if asked.stream_options.get("include_usage"):
                await _send(events, common | {"choices": []})
            await events.write_eof(b"data: [DONE]\n\n")
        return events


async def _send(events: web.StreamResponse, event: Json) -> None:
    await events.write(f"data: {json.dumps(event)}\n\n".encode())


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException as refusal:
        error = RequestError(refusal.text or refusal.reason, refusal.status)
    except InputError as fault:
        error = fault if isinstance(fault, RequestError) else RequestError(str(fault))
    body = {
        "message": str(error),
        "type": "invalid_request_error",
        "param": error.param,
        "code": error.code,
    }
    return web.json_response({"error": body}, status=error.status)
