"""The HTTP routes."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException

from fastdeploy_mtp.client.engine import EngineClient, Generation
from fastdeploy_mtp.client.outputs import Collector, RequestOutput
from fastdeploy_mtp.client.requests import Prompt
from fastdeploy_mtp.entrypoints.openai.metrics import EngineMetrics
from fastdeploy_mtp.entrypoints.openai.protocol import ChatRequest, CompletionRequest
from fastdeploy_mtp.entrypoints.openai.replies import (
    ChatReply,
    CompletionReply,
    Json,
    Reply,
    error_body,
)
from fastdeploy_mtp.errors import EngineError, InputError

_CLIENT_LEFT = 499


def create_app(engine: EngineClient, model_name: str) -> FastAPI:
    # The interactive pages would load scripts from a CDN.
    app = FastAPI(title="fastdeploy-mtp", docs_url=None, redoc_url=None)
    for kind in (InputError, EngineError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _error_response)
    started = int(time.time())
    registry = CollectorRegistry()
    registry.register(EngineMetrics(engine))

    async def respond(
        http: Request,
        body: ChatRequest | CompletionRequest,
        encode: Callable[[], list[Prompt]],
        reply_type: type[Reply],
    ) -> Response:
        if body.model and body.model != model_name:
            raise HTTPException(404, f"model {body.model!r} is not served here; {model_name!r} is")
        engine.connection.check_alive()

        def prepare() -> Generation:
            params, prompts = body.sampling_params(), encode()
            return engine.prepare(prompts, [params] * len(prompts))

        # A long prompt takes a while to tokenize, and must not hold up other streams.
        generation = await run_in_threadpool(prepare)
        reply = reply_type(model_name, body.n, engine.builder.tokenizer)
        if body.stream:
            events = _events(generation, reply, body.stream_options.include_usage)
            return StreamingResponse(events, media_type="text/event-stream")
        results = await _collect_unless_client_leaves(generation, http)
        return _json(reply.whole(results)) if results else Response(status_code=_CLIENT_LEFT)

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatRequest, http: Request) -> Response:
        def encode() -> list[Prompt]:
            return [engine.builder.chat_prompt(body.messages, body.cache_salt)]

        return await respond(http, body, encode, ChatReply)

    @app.post("/v1/completions")
    async def completions(body: CompletionRequest, http: Request) -> Response:
        def encode() -> list[Prompt]:
            return [engine.builder.prompt(each) for each in body.prompts()]

        return await respond(http, body, encode, CompletionReply)

    @app.get("/v1/models")
    async def models() -> Response:
        model = {
            "id": model_name,
            "object": "model",
            "created": started,
            "owned_by": "fastdeploy-mtp",
            "max_model_len": engine.connection.ready.max_model_len,
        }
        return _json({"object": "list", "data": [model]})

    @app.get("/health")
    async def health() -> Response:
        engine.connection.check_alive()
        return _json({"status": "ok"})

    # Not async: the engine answers only between steps.
    @app.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return app


def _json(body: Json, status: int = 200) -> Response:
    # Escaping to ASCII also carries any lone surrogate that an error quotes.
    return Response(json.dumps(body), status, media_type="application/json")


async def _events(generation: Generation, reply: Reply, include_usage: bool) -> AsyncIterator[str]:
    def event(body: Json) -> str:
        return f"data: {json.dumps(body)}\n\n"

    finished = []
    try:
        async with contextlib.aclosing(generation.stream_async()) as pieces:
            async for piece in pieces:
                if piece.finished:
                    finished.append(piece)
                yield event(reply.chunk(piece))
        if include_usage:
            yield event(reply.usage_chunk(finished))
    except EngineError as error:
        yield event(error_body(str(error), 503))
    yield "data: [DONE]\n\n"


async def _collect_unless_client_leaves(
    generation: Generation, http: Request
) -> list[RequestOutput] | None:
    async def collect() -> list[RequestOutput]:
        collector = Collector()
        async for piece in generation.stream_async():
            collector.add(piece)
        return collector.results()

    # The body has been read, so the only message still to come is the disconnection.
    collecting, leaving = asyncio.ensure_future(collect()), asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait([collecting, leaving], return_when=asyncio.FIRST_COMPLETED)
        return collecting.result() if collecting.done() else None
    finally:
        collecting.cancel()
        leaving.cancel()


async def _error_response(http: Request, error: Exception) -> Response:
    status, message, param = 503 if isinstance(error, EngineError) else 400, str(error), None
    if isinstance(error, HTTPException):
        status, message = error.status_code, f"{http.method} {http.url.path}: {error.detail}"
    elif isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        path = [str(part) for part in problem["loc"][1:]]
        if problem["type"] == "json_invalid" or not path:
            message = "the body must be a JSON object, sent as application/json"
        elif problem["type"] == "extra_forbidden":
            param, message = path[0], f"{'.'.join(path)} is not supported"
        else:
            param, message = path[0], f"{path[0]}: {problem['msg']}"
    return _json(error_body(message, status, param), status)
