"""Which web pages may call the server."""

from collections.abc import Iterable

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from fastdeploy_mtp.entrypoints.server.access import REQUEST_ID_HEADER

IGNORED_FIELDS_HEADER = "X-Ignored-Fields"
_LOOPBACK = r"https?://(([a-z0-9-]+\.)*localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?"


def with_cors(app: ASGIApp, origins: Iterable[str]) -> ASGIApp:
    """It goes before the guard: a preflight has no key, and a page must be able to read a 401."""
    return CORSMiddleware(
        app,
        allow_origins=list(origins),
        allow_origin_regex=_LOOPBACK,
        allow_methods=["GET", "HEAD", "POST"],
        allow_headers=["*"],
        expose_headers=[IGNORED_FIELDS_HEADER, REQUEST_ID_HEADER, "Retry-After"],
    )
