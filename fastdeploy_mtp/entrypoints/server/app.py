"""The HTTP routes."""

import functools
import time
from pathlib import Path
from typing import Any

import anyio
from fastapi import FastAPI, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from fastdeploy_mtp.client.engine import EngineClient, Generation
from fastdeploy_mtp.entrypoints.server.completions.delivery import GenerationResponse
from fastdeploy_mtp.entrypoints.server.completions.protocol import (
    MAX_QUEUED_CHOICES,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
)
from fastdeploy_mtp.entrypoints.server.completions.replies import ChatReply, CompletionReply, Reply
from fastdeploy_mtp.entrypoints.server.errors import Refusal, error_response, json_response
from fastdeploy_mtp.entrypoints.server.metrics import ServerMetrics
from fastdeploy_mtp.errors import EngineError, InputError

_GRAMMARS_AT_ONCE = 4
_ANY_MODEL = (None, "", "default", "null")  # FastDeploy's clients send the last two.
_PAGE = Path(__file__).with_name("page.html")
_PAGE_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; script-src 'unsafe-inline'; "
    "style-src 'unsafe-inline'; frame-ancestors 'none'"
)
_ERRORS: dict[int | str, dict[str, Any]] = {"4XX": {"description": "An error in OpenAI's shape"}}


def create_app(engine: EngineClient, model_name: str) -> FastAPI:
    # The interactive pages would load scripts from a CDN.
    app = FastAPI(title="fastdeploy-mtp", docs_url=None, redoc_url=None, responses=_ERRORS)
    for kind in (InputError, EngineError, Refusal, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, error_response)
    connection, builder, metrics = engine.connection, engine.prompts, ServerMetrics(engine)
    max_model_len, page = connection.ready.max_model_len, _PAGE.read_text("utf-8")
    model = {
        "id": model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "fastdeploy-mtp",
        "max_model_len": max_model_len,
    }

    # Made on first use, as it needs the event loop.
    grammar_threads = functools.cache(lambda: anyio.CapacityLimiter(_GRAMMARS_AT_ONCE))

    def check_model(name: str | None) -> None:
        if name not in (model_name, *_ANY_MODEL):
            message = f"model {name!r:.200} is not served here; {model_name!r} is"
            raise Refusal(404, message, "model", "model_not_found")

    async def respond(body: ChatRequest | CompletionRequest, reply: Reply) -> Response:
        def prepare() -> Generation:
            params, prompts = body.sampling_params(), body.prompts(builder)
            body.check_size(prompts, params)
            return engine.prepare(prompts, [params] * len(prompts))

        check_model(body.model)
        connection.check_accepting()
        # A long prompt or a large grammar takes a while, and must not hold up other streams.
        threads = grammar_threads() if body.may_have_grammar else None
        generation = await anyio.to_thread.run_sync(prepare, limiter=threads)
        if connection.num_open + generation.num_choices > MAX_QUEUED_CHOICES:
            raise Refusal(429, f"the queue is full: it holds {MAX_QUEUED_CHOICES} choices")
        return GenerationResponse(metrics.watch(generation.stream_async()), reply, body)

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatRequest) -> Response:
        return await respond(body, ChatReply(model_name, body, builder.tokenizer))

    @app.post("/v1/completions")
    async def completions(body: CompletionRequest) -> Response:
        return await respond(body, CompletionReply(model_name, body, builder.tokenizer))

    @app.post("/tokenize")
    def tokenize(body: TokenizeRequest) -> Response:
        check_model(body.model)
        tokens = body.token_ids(builder)
        return json_response(
            {"tokens": tokens, "count": len(tokens), "max_model_len": max_model_len}
        )

    @app.post("/detokenize")
    def detokenize(body: DetokenizeRequest) -> Response:
        check_model(body.model)
        token_ids = builder.token_ids("tokens", body.tokens)
        text = builder.tokenizer.decode(token_ids, skip_special_tokens=False)
        return json_response({"prompt": text, "content": text})  # vLLM's name, and llama.cpp's

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [model]})

    @app.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> Response:
        check_model(name)
        return json_response(model)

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
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    return app
