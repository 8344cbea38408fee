"""Errors in OpenAI's shape."""

import json
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from fastdeploy_mtp.errors import EngineError, PromptTooLongError

Json = dict[str, Any]
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_INSTEAD = {
    "add_special": "add_special_tokens",
    "functions": "tools",
    "grammar": "guided_grammar",
    "json_schema": "guided_json",
    "n_predict": "max_tokens",
    "prompt_logprobs": "echo with logprobs, on /v1/completions",
    "repeat_penalty": "repetition_penalty",
    "schema": "the type json_schema",
    "structured_outputs": "response_format or the guided_ fields",
}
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
        if error.status_code == 404 and not http.url.path.startswith("/v1/"):
            message += ". OpenAI's routes begin with /v1"
        response = Refusal(error.status_code, message).response()
        response.headers.update(error.headers or {})
        return response
    code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
    return Refusal(
        503 if isinstance(error, EngineError) else 400, str(error), None, code
    ).response()


def _explain(error: RequestValidationError) -> Refusal:
    problem = error.errors()[0]
    path = [str(part) for part in problem["loc"][1:]]
    if problem["type"] == "json_invalid":
        return Refusal(400, f"the body is not JSON: {problem['ctx']['error']} at {path[0]}")
    if not path:
        return Refusal(400, "the body must be a JSON object, sent as application/json")
    if problem["type"] == "extra_forbidden":
        advice = f"; use {_INSTEAD[path[-1]]}" if path[-1] in _INSTEAD else ""
        return Refusal(400, f"{'.'.join(path)} is not supported{advice}", path[0])
    # Within a union of types, pydantic puts the type that it tried into the path.
    place = ".".join(part for part in path if part.isidentifier() and part not in ("str", "int"))
    return Refusal(400, f"{place}: {problem['msg']}", path[0])
