"""The HTTP routes."""

import functools
import time
from collections.abc import Callable
from importlib import metadata
from typing import Any, TypeVar
from urllib.parse import quote

import anyio
from fastapi import FastAPI, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from fastdeploy_mtp.chat.ignored_fields import IgnoredFields
from fastdeploy_mtp.client.engine import EngineClient, Generation
from fastdeploy_mtp.client.prompts import Prompt
from fastdeploy_mtp.entrypoints.server.access import current_access
from fastdeploy_mtp.entrypoints.server.completions.protocol import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
)
from fastdeploy_mtp.entrypoints.server.completions.replies import ChatReply, CompletionReply
from fastdeploy_mtp.entrypoints.server.cors import IGNORED_FIELDS_HEADER
from fastdeploy_mtp.entrypoints.server.delivery import EVENT_HEADERS, GenerationResponse
from fastdeploy_mtp.entrypoints.server.errors import (
    Json,
    Overflow,
    Refusal,
    error_response,
    json_response,
)
from fastdeploy_mtp.entrypoints.server.generation_request import (
    MAX_QUEUED_CHOICES,
    GenerationRequest,
)
from fastdeploy_mtp.entrypoints.server.messages.protocol import MessagesRequest
from fastdeploy_mtp.entrypoints.server.messages.replies import MessagesReply
from fastdeploy_mtp.entrypoints.server.metrics import ServerMetrics
from fastdeploy_mtp.entrypoints.server.options import ServerOptions
from fastdeploy_mtp.entrypoints.server.page import page_response
from fastdeploy_mtp.entrypoints.server.reply import Reply
from fastdeploy_mtp.entrypoints.server.responses.protocol import ResponsesRequest
from fastdeploy_mtp.entrypoints.server.responses.replies import ResponsesReply
from fastdeploy_mtp.errors import EngineError, InputError, PromptTooLongError
from fastdeploy_mtp.media.limits import MAX_BYTES_HELD

_NAMES_IN_HEADER = 32  # Proxies refuse large headers.
_GRAMMARS_AT_ONCE = 4
_WITH_IMAGES_AT_ONCE = 8
ANY_MODEL = (None, "", "default", "null")  # FastDeploy's clients send the last two.
_ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "An error in the shape of the route's API"}
}
_Result = TypeVar("_Result")


def create_app(engine: EngineClient, metrics: ServerMetrics, options: ServerOptions) -> FastAPI:
    names, version = options.served_model_name, metadata.version("fastdeploy-mtp")
    model_name = names[0]  # for replies
    # The interactive pages would load scripts from a CDN.
    app = FastAPI(title="fastdeploy-mtp", docs_url=None, redoc_url=None, responses=_ERRORS)
    app.router.redirect_slashes = not options.root_path  # A redirect would lose the prefix.
    app.servers = [{"url": options.root_path}] if options.root_path else []
    for kind in (InputError, EngineError, Refusal, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, error_response)
    connection, builder = engine.connection, engine.prompts
    max_model_len = connection.ready.max_model_len
    model = {
        "id": model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "fastdeploy-mtp",
        "max_model_len": max_model_len,
        "max_images": builder.max_images,
    }

    # Made on first use, as they need the event loop.
    grammar_threads = functools.cache(lambda: anyio.CapacityLimiter(_GRAMMARS_AT_ONCE))
    image_threads = functools.cache(lambda: anyio.CapacityLimiter(_WITH_IMAGES_AT_ONCE))

    def check_model(name: str | None) -> None:
        if name not in (*names, *ANY_MODEL):
            message = f"model {name!r:.200} is not served here; {model_name!r} is"
            raise Refusal(404, message, "model", "model_not_found")

    def check(body: GenerationRequest | DetokenizeRequest) -> IgnoredFields:
        check_model(body.model)
        body.check_fields(ignored := IgnoredFields(options.strict_requests))
        return ignored

    async def read(
        body: GenerationRequest,
        work: Callable[[IgnoredFields], _Result],
        threads: anyio.CapacityLimiter | None = None,
    ) -> tuple[_Result, IgnoredFields]:
        """Requests with images have threads of their own, which slow downloads may fill."""
        if builder.max_images and await anyio.to_thread.run_sync(body.has_images):
            threads = image_threads()
        return await anyio.to_thread.run_sync(
            lambda: (work(ignored := check(body)), ignored), limiter=threads
        )

    async def respond(body: GenerationRequest, new_reply: Callable[[Prompt], Reply]) -> Response:
        def prepare() -> tuple[Generation, Reply]:
            body.check_size(prompts, params)
            if params.prediction and not (engine.uses_predictions and params.speculative):
                ignored.add("prediction")
            return engine.prepare(prompts, [params] * len(prompts)), new_reply(prompts[0])

        connection.check_accepting()
        # A long prompt or a large grammar takes a while, and must not hold up other streams.
        threads = grammar_threads() if body.may_have_grammar else None
        (params, prompts), ignored = await read(
            body, lambda ignored: (body.sampling_params(), body.prompts(builder, ignored)), threads
        )
        generation, reply = await anyio.to_thread.run_sync(prepare, limiter=threads)
        if connection.num_open + generation.num_choices > MAX_QUEUED_CHOICES:
            raise Refusal(429, f"the queue is full: it holds {MAX_QUEUED_CHOICES} choices")
        if prompts[0].images and connection.image_bytes >= MAX_BYTES_HELD:
            raise Refusal(429, f"the queue is full: it holds {MAX_BYTES_HELD >> 20} MiB of images")
        pieces = current_access.get().watch(metrics.watch(generation.stream_async()))
        return GenerationResponse(pieces, reply, body.stream, _headers(ignored))

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatRequest) -> Response:
        return await respond(body, lambda _: ChatReply(model_name, body, builder.tokenizer))

    @app.post("/v1/completions")
    async def completions(body: CompletionRequest) -> Response:
        return await respond(body, lambda _: CompletionReply(model_name, body, builder.tokenizer))

    @app.post("/v1/responses")
    async def responses(body: ResponsesRequest) -> Response:
        try:
            return await respond(body, lambda _: ResponsesReply(model_name, body))
        except PromptTooLongError as error:
            if not body.stream:
                raise
            # Codex shortens its history only if it learns of this from an event.
            reply, overflow = ResponsesReply(model_name, body), Overflow(error)
            overflow.log()
            events = "".join([*reply.begin(), *reply.fail(overflow)])
            return Response(events, headers=EVENT_HEADERS)

    @app.post("/v1/messages")
    async def messages(body: MessagesRequest) -> Response:
        return await respond(body, lambda p: MessagesReply(model_name, body, len(p.token_ids)))

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(body: MessagesRequest) -> Response:
        [prompt], ignored = await read(body, functools.partial(body.prompts, builder))
        return _answer({"input_tokens": len(prompt.token_ids)}, ignored)

    @app.post("/tokenize")
    async def tokenize(body: TokenizeRequest) -> Response:
        tokens, ignored = await read(body, functools.partial(body.token_ids, builder))
        counted = {"tokens": tokens, "count": len(tokens), "max_model_len": max_model_len}
        return await anyio.to_thread.run_sync(_answer, counted, ignored)

    @app.post("/detokenize")
    def detokenize(body: DetokenizeRequest) -> Response:
        ignored, token_ids = check(body), builder.token_ids("tokens", body.tokens)
        text = builder.tokenizer.decode(token_ids, skip_special_tokens=False)
        return _answer({"prompt": text, "content": text}, ignored)  # vLLM's name, and llama.cpp's

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [model | {"id": each} for each in names]})

    @app.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> Response:
        check_model(name)
        return json_response(model | {"id": name if name in names else model_name})

    @app.get("/version")
    async def show_version() -> Response:
        return json_response({"version": version})

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    @app.get("/ping")
    @app.post("/ping", include_in_schema=False)
    async def health() -> Response:
        connection.check_healthy()
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def prometheus_metrics() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def chat_page() -> Response:
        return page_response()

    return app


def _headers(ignored: IgnoredFields) -> dict[str, str]:
    names = (quote(name, errors="replace")[:80] for name in ignored.names[:_NAMES_IN_HEADER])
    return {IGNORED_FIELDS_HEADER: ", ".join(names)} if ignored.names else {}


def _answer(body: Json, ignored: IgnoredFields) -> Response:
    response = json_response(body)
    response.headers.update(_headers(ignored))
    return response
