"""Errors in OpenAI's shape."""

import json
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from fastdeploy_mtp.errors import EngineError

Json = dict[str, Any]
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_response(body: Json, status: int = 200) -> Response:
    # Escaping to ASCII also carries any lone surrogate that an error quotes.
    # Unlike dumps(), iterencode() lets other threads run while it writes a large reply.
    text = "".join(json.JSONEncoder().iterencode(body))
    return Response(text, status, _HEADERS.get(status), "application/json")


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status)


async def error_response(http: Request, error: Exception) -> Response:
    if isinstance(error, Refusal):
        return error.response()
    if isinstance(error, RequestValidationError):
        return _explain(error).response()
    if isinstance(error, HTTPException):
        message = f"{http.method} {http.url.path}: {error.detail}"
        response = Refusal(error.status_code, message).response()
        response.headers.update(error.headers or {})
        return response
    return Refusal(503 if isinstance(error, EngineError) else 400, str(error)).response()


def _explain(error: RequestValidationError) -> Refusal:
    problem = error.errors()[0]
    path = [str(part) for part in problem["loc"][1:]]
    if problem["type"] == "json_invalid" or not path:
        return Refusal(400, "the body must be a JSON object, sent as application/json")
    if problem["type"] == "extra_forbidden":
        return Refusal(400, f"{'.'.join(path)} is not supported", path[0])
    # Within a union of types, pydantic puts the type that it tried into the path.
    place = ".".join(part for part in path if part.isidentifier() and part not in ("str", "int"))
    return Refusal(400, f"{place}: {problem['msg']}", path[0])
