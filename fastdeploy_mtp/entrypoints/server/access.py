"""Gives each HTTP request an id, and when it ends, a line in the log and a count."""

import contextlib
import logging
import re
import time
import uuid
from collections.abc import AsyncGenerator, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

from starlette.datastructures import Headers, MutableHeaders
from starlette.routing import Match, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fastdeploy_mtp.client.outputs import RequestOutput

REQUEST_ID_HEADER = "X-Request-Id"
CLIENT_LEFT = 499  # as nginx logs it
_PLAIN_ID = re.compile(r"[\w.:+/=-]{1,128}", re.ASCII)  # Any other could forge a line.
_POLLED_ROUTES = ("/health", "/ping", "/metrics")

logger = logging.getLogger("fastdeploy_mtp")


@dataclass
class Access:
    request_id: str
    status: int | None = None  # of the outcome, which a stream's header comes too early to give
    cause: dict[str, str | None] = field(default_factory=dict)  # of an error, without its message
    latest: dict[str, RequestOutput] = field(default_factory=dict)  # of each choice

    async def watch(
        self, pieces: AsyncGenerator[RequestOutput, None]
    ) -> AsyncGenerator[RequestOutput, None]:
        async with contextlib.aclosing(pieces):
            async for piece in pieces:
                self.latest[piece.request_id] = piece
                yield piece

    def note_error(self, status: int, code: str | None, param: str | None) -> None:
        named = {"code": code, "param": param}
        self.status = status
        self.cause = {
            key: value for key, value in named.items() if _PLAIN_ID.fullmatch(value or "")
        }

    def figures(self) -> dict[str, float]:
        if not self.latest:
            return {}
        prompts = {each.prompt_index: each for each in reversed(self.latest.values())}.values()
        metrics = [each.metrics for each in self.latest.values()]
        first = min(each.first_token_time or 0.0 for each in metrics)
        seconds = max(each.last_token_time or 0.0 for each in metrics) - first
        tokens = sum(each.num_output_tokens for each in metrics)
        drafts = sum(each.num_draft_tokens for each in metrics)
        accepted = sum(each.num_accepted_tokens for each in metrics)
        figures = {
            "prompt_tokens": sum(len(each.prompt_token_ids) for each in prompts),
            "cached_tokens": sum(each.num_cached_tokens for each in prompts),
            "output_tokens": tokens,
            "first_token_seconds": round(first, 3),
        }
        if seconds:
            figures["tokens_per_second"] = round((tokens - len(metrics)) / seconds, 1)
        return figures | ({"acceptance": round(accepted / drafts, 2)} if drafts else {})


current_access: ContextVar[Access] = ContextVar("current_access")


class AccessLog:
    def __init__(
        self, app: ASGIApp, router: Router, count: Callable[[str, int], None], logs: bool
    ) -> None:
        """`count` takes each request's route and status."""
        self._app, self._router, self._count, self._logs = app, router, count, logs

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given, started = Headers(scope=scope).get(REQUEST_ID_HEADER, ""), time.monotonic()
        current_access.set(
            access := Access(given if _PLAIN_ID.fullmatch(given) else uuid.uuid4().hex)
        )
        route, sent_status, is_whole = self._route_of(scope), 0, False

        async def send_and_note(message: Message) -> None:
            nonlocal sent_status, is_whole
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)[REQUEST_ID_HEADER] = access.request_id
                sent_status = message["status"]
            else:
                is_whole = not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            status = access.status or (sent_status if is_whole else CLIENT_LEFT)
            self._count(route, status)
            if self._logs:
                fields = {"id": access.request_id, "method": scope["method"][:16], "route": route}
                fields |= {"status": status, "seconds": round(time.monotonic() - started, 3)}
                logger.log(
                    _level(route, status),
                    "request",
                    extra={"fields": fields | access.cause | access.figures()},
                )

    def _route_of(self, scope: Scope) -> str:
        """Never the path itself, which is the client's text and has no end of values."""
        routes = (each for each in self._router.routes if each.matches(scope)[0] != Match.NONE)
        return getattr(next(routes, None), "path_format", "unknown")


def _level(route: str, status: int) -> int:
    if status >= 500:
        return logging.ERROR
    if status >= 400:
        return logging.WARNING
    return logging.DEBUG if route in _POLLED_ROUTES else logging.INFO
