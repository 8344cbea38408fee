"""Delivers a generation over HTTP, whole or as events, and stops it if the client leaves."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator

from fastapi import Response
from fastapi.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from fastdeploy_mtp.client.outputs import Collector, RequestOutput
from fastdeploy_mtp.entrypoints.server.completions.protocol import (
    GenerationRequest,
    check_logprobs_held,
)
from fastdeploy_mtp.entrypoints.server.completions.replies import Reply
from fastdeploy_mtp.entrypoints.server.errors import Json, Refusal, json_response
from fastdeploy_mtp.errors import EngineError, InputError

Pieces = AsyncGenerator[RequestOutput, None]
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
]


class GenerationResponse(Response):
    def __init__(self, pieces: Pieces, reply: Reply, request: GenerationRequest) -> None:
        super().__init__()
        self._pieces, self._reply, self._request = pieces, reply, request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond() -> None:
            async with contextlib.aclosing(self._checked_pieces()) as pieces:
                if self._request.stream:
                    return await self._stream(pieces, send)
                return await (await self._whole(pieces))(scope, receive, send)

        # The body has been read, so the only message still to come is the disconnection.
        responding, leaving = asyncio.ensure_future(respond()), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([responding, leaving], return_when=asyncio.FIRST_COMPLETED)
            if responding.done():
                responding.result()
        finally:
            responding.cancel()
            leaving.cancel()

    async def _checked_pieces(self) -> Pieces:
        try:
            async with contextlib.aclosing(self._pieces):
                async for piece in self._pieces:
                    if piece.error_msg:
                        raise Refusal(piece.error_code, piece.error_msg)
                    yield piece
        except EngineError as error:
            raise Refusal(503, str(error)) from None

    async def _whole(self, pieces: Pieces) -> Response:
        collector, held = Collector(), 0
        try:
            async for piece in pieces:
                held += sum(1 + len(each.top) for each in piece.outputs.logprobs or ())
                check_logprobs_held(held)
                collector.add(piece)
        except InputError as error:
            return Refusal(400, f"{error}; stream it instead").response()
        except Refusal as refusal:
            response = refusal.response()
            if refusal.status == 500:  # Trying it again would cost the engine two more restarts.
                response.headers["x-should-retry"] = "false"
            return response
        return await run_in_threadpool(
            lambda: json_response(self._reply.whole(collector.results()))
        )

    async def _stream(self, pieces: Pieces, send: Send) -> None:
        async def event(body: Json) -> None:
            data = f"data: {json.dumps(body)}\n\n".encode()
            await send({"type": "http.response.body", "body": data, "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        chunks = self._reply.chunks
        try:
            async for piece in pieces:
                is_large = piece.prompt_logprobs is not None
                for chunk in await run_in_threadpool(chunks, piece) if is_large else chunks(piece):
                    await event(chunk)
            if self._request.stream_options.include_usage:
                await event(self._reply.usage_chunk())
        except Refusal as refusal:
            await event(refusal.body)
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
