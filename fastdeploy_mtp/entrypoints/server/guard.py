"""What every HTTP request must pass before it reaches a route."""

import contextlib
import hmac
import itertools
from collections.abc import Iterator, Sequence

import anyio
import numpy as np
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fastdeploy_mtp.entrypoints.server.errors import Refusal
from fastdeploy_mtp.entrypoints.server.options import ServerOptions

MAX_BODY_BYTES = 8 << 20
MAX_BODY_BYTES_WITH_IMAGES = 64 << 20
MAX_LARGE_BODIES = 16  # above MAX_BODY_BYTES. Each is held until its answer ends.
MAX_JSON_DEPTH = 64
MAX_JSON_VALUES = 500_000
_PART_BYTES = 64 << 10
_OPEN_PATHS = ("/health", "/")
_CONVERSATION_PATHS = (
    *("/v1/chat/completions", "/v1/responses", "/tokenize"),
    *("/v1/messages", "/v1/messages/count_tokens"),
)


class _ClientGone(Exception):
    pass


class Guard:
    def __init__(self, app: ASGIApp, options: ServerOptions, takes_images: bool = False) -> None:
        self._app = app
        self._options = options
        self._keys = [key.encode() for key in options.api_key]
        self._takes_images = takes_images
        self._open_posts = self._large_bodies = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_in_time(message: Message) -> None:
            for part in _in_parts(message):
                with anyio.move_on_after(self._options.client_timeout) as wait:
                    await send(part)
                if wait.cancelled_caught:
                    raise _ClientGone

        with contextlib.suppress(_ClientGone):
            try:
                await self._handle(scope, receive, send_in_time)
            except Refusal as refusal:
                await refusal.response(scope["path"])(scope, receive, send_in_time)

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, options = Headers(scope=scope), self._options
        is_open = scope["path"] in _OPEN_PATHS and scope["method"] in ("GET", "HEAD")
        if self._keys and not is_open and not _has_key(headers, self._keys):
            message = "send the server's API key as `Authorization: Bearer KEY` or `x-api-key: KEY`"
            raise Refusal(401, message, code="invalid_api_key")
        is_metrics_port = options.port != options.metrics_port == scope["server"][1]
        if is_metrics_port and scope["path"] not in ("/metrics", "/health"):
            raise Refusal(404, "this port serves only /metrics and /health")
        if scope["method"] != "POST":
            return await self._app(scope, receive, send)
        if self._open_posts >= options.max_concurrency:
            raise Refusal(429, f"{self._open_posts} requests are open, which is --max-concurrency")
        self._open_posts += 1
        may_have_images = self._takes_images and scope["path"] in _CONVERSATION_PATHS
        most = MAX_BODY_BYTES_WITH_IMAGES if may_have_images else MAX_BODY_BYTES
        held = contextlib.ExitStack()
        try:
            unread = [await self._read_body(headers, receive, most, held)]

            async def receive_again() -> Message:
                return {"type": "http.request", "body": unread.pop()} if unread else await receive()

            await self._app(scope, receive_again, send)
        finally:
            self._open_posts -= 1
            held.close()

    @contextlib.contextmanager
    def _large_body(self) -> Iterator[None]:
        if self._large_bodies >= MAX_LARGE_BODIES:
            size = f"{MAX_BODY_BYTES >> 20} MiB"
            raise Refusal(429, f"{MAX_LARGE_BODIES} requests of more than {size} are open")
        self._large_bodies += 1
        try:
            yield
        finally:
            self._large_bodies -= 1

    async def _read_body(
        self, headers: Headers, receive: Receive, most: int, held: contextlib.ExitStack
    ) -> bytes:
        body, seconds = bytearray(), self._options.client_timeout
        declared = int(headers.get("content-length", 0))
        is_large = False
        with anyio.move_on_after(seconds) as wait:
            while max(declared, len(body)) <= most:
                if len(body) > MAX_BODY_BYTES and not is_large:
                    held.enter_context(self._large_body())
                    is_large = True
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise _ClientGone
                body += message["body"]
                if not message.get("more_body"):
                    break
        if wait.cancelled_caught:
            raise Refusal(408, f"the body did not arrive within {seconds:g} s")
        if max(declared, len(body)) > most:
            raise Refusal(413, f"the body is larger than {most >> 20} MiB")
        if b"\0" in body:
            raise Refusal(400, "the body must be JSON in UTF-8")
        if len(body) > MAX_JSON_VALUES or body.count(b"[") + body.count(b"{") > MAX_JSON_DEPTH:
            await run_in_threadpool(_check_shape, body)
        return bytes(body)


def _in_parts(message: Message) -> Iterator[Message]:
    """uvicorn takes a body of any size at once, and would hold it for a client that never reads."""
    body = message.get("body", b"")
    last = max(0, len(body) - 1) // _PART_BYTES * _PART_BYTES
    for start in range(0, last, _PART_BYTES):
        yield {**message, "body": body[start : start + _PART_BYTES], "more_body": True}
    yield {**message, "body": body[last:]} if last else message


def _has_key(headers: Headers, keys: Sequence[bytes]) -> bool:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    offered = [given if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    pairs = itertools.product((each.strip().encode("latin-1") for each in offered), keys)
    return sum(hmac.compare_digest(*pair) for pair in pairs) > 0


def _check_shape(body: bytearray) -> None:
    """Measures JSON without building it, which would hold up every other request."""
    text = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    text = text[~np.logical_xor.accumulate(text == ord('"'))]
    opens, closes = (np.isin(text, list(brackets)) for brackets in (b"[{", b"]}"))
    if np.count_nonzero(opens | (text == ord(","))) > MAX_JSON_VALUES:
        raise Refusal(413, f"the body holds more than {MAX_JSON_VALUES:,} JSON values")
    if np.cumsum(np.where(opens[opens | closes], 1, -1)).max(initial=0) > MAX_JSON_DEPTH:
        raise Refusal(400, f"the body's JSON is nested more than {MAX_JSON_DEPTH} deep")
