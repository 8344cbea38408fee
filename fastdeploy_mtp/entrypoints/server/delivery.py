"""Delivers a generation over HTTP, whole or as events, and stops it if the client leaves."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Iterable, Mapping

from fastapi import Response
from fastapi.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from fastdeploy_mtp.client.outputs import Collector, RequestOutput
from fastdeploy_mtp.entrypoints.server.errors import Refusal, json_response
from fastdeploy_mtp.entrypoints.server.generation_request import check_logprobs_held
from fastdeploy_mtp.entrypoints.server.reply import Reply
from fastdeploy_mtp.errors import EngineError, InputError

KEEP_ALIVE_SECONDS = 5
EVENT_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # for nginx
}
Pieces = AsyncGenerator[RequestOutput, None]


class GenerationResponse(Response):
    def __init__(
        self, pieces: Pieces, reply: Reply, stream: bool, headers: Mapping[str, str]
    ) -> None:
        super().__init__()
        self._pieces, self._reply = pieces, reply
        self._is_streamed, self._extra_headers = stream, headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream = _EventStream(send)

        async def respond() -> None:
            async with contextlib.aclosing(self._checked_pieces()) as pieces:
                if self._is_streamed:
                    return await self._stream(pieces, stream)
                response = await self._whole(pieces, scope["path"])
                response.headers.update(self._extra_headers)
                return await response(scope, receive, send)

        # The body has been read, so the only message still to come is the disconnection.
        tasks = [asyncio.ensure_future(respond()), asyncio.ensure_future(receive())]
        if self._is_streamed:
            tasks.append(asyncio.ensure_future(stream.keep_alive(self._reply)))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()

    async def _checked_pieces(self) -> Pieces:
        try:
            async with contextlib.aclosing(self._pieces):
                async for piece in self._pieces:
                    if piece.error_msg:
                        raise Refusal(piece.error_code, piece.error_msg)
                    yield piece
        except EngineError as error:
            raise Refusal(503, str(error)) from None

    async def _whole(self, pieces: Pieces, path: str) -> Response:
        collector, held = Collector(), 0
        try:
            async for piece in pieces:
                held += sum(1 + len(each.top) for each in piece.outputs.logprobs or ())
                check_logprobs_held(held)
                collector.add(piece)
        except InputError as error:
            return Refusal(400, f"{error}; stream it instead").response(path)
        except Refusal as refusal:
            response = refusal.response(path)
            if refusal.status == 500:  # Trying it again would cost the engine two more restarts.
                response.headers["x-should-retry"] = "false"
            return response
        return await run_in_threadpool(
            lambda: json_response(self._reply.whole(collector.results()))
        )

    async def _stream(self, pieces: Pieces, stream: "_EventStream") -> None:
        reply = self._reply
        await stream.open({**EVENT_HEADERS, **self._extra_headers})
        await stream.write(reply.begin())
        try:
            async for piece in pieces:
                events = reply.advance(piece)
                is_large = piece.prompt_logprobs is not None
                await stream.write(await run_in_threadpool(list, events) if is_large else events)
            await stream.write(reply.end(), is_last=True)
        except Refusal as refusal:
            refusal.log()
            await stream.write(reply.fail(refusal), is_last=True)


class _EventStream:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._lock = asyncio.Lock()  # A keep-alive must not come in the middle of an event.
        self._written_at = time.monotonic()

    async def open(self, headers: Mapping[str, str]) -> None:
        raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})

    async def write(self, events: Iterable[str], is_last: bool = False) -> None:
        async with self._lock:
            if (body := "".join(events).encode()) or is_last:
                await self._send(
                    {"type": "http.response.body", "body": body, "more_body": not is_last}
                )
                self._written_at = time.monotonic()

    async def keep_alive(self, reply: Reply) -> None:
        """Clients and proxies give up on a silent stream, as in a queue or a long prefill."""
        while True:
            await asyncio.sleep(self._written_at + KEEP_ALIVE_SECONDS - time.monotonic())
            if self._lock.locked():
                self._written_at = time.monotonic()
            elif time.monotonic() >= self._written_at + KEEP_ALIVE_SECONDS:
                await self.write(reply.keep_alive())
