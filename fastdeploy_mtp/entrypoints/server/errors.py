"""Errors, in Anthropic's shape on its routes and in OpenAI's on all others."""

import json
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from fastdeploy_mtp.entrypoints.server.access import current_access
from fastdeploy_mtp.errors import EngineError, PromptTooLongError, UnsupportedFieldError

Json = dict[str, Any]
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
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
        self.status, self.message, self.param, self.code = status, message, param, code

    def openai_body(self) -> Json:
        general = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _OPENAI_TYPES.get(self.status, general)
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def anthropic_body(self) -> Json:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        error: Json = {"type": kind, "message": self.message}
        if self.param == "thread":  # On this code, the SDK's tool runner sends whole histories.
            error["details"] = {"error_code": "thread_unsupported_request", "unsupported": []}
        return {"type": "error", "error": error}

    def log(self) -> None:
        current_access.get().note_error(self.status, self.code, self.param)

    def response(self, path: str) -> Response:
        self.log()
        is_anthropics = path.startswith("/v1/messages")
        return json_response(
            self.anthropic_body() if is_anthropics else self.openai_body(), self.status
        )


class Overflow(Refusal):
    """Clients know it by each API's own words."""

    def __init__(self, error: PromptTooLongError) -> None:
        super().__init__(400, str(error), None, "context_length_exceeded")
        self._error = error

    def anthropic_body(self) -> Json:
        tokens, most = self._error.num_tokens, self._error.max_model_len - 1
        if tokens <= most:  # It is min_tokens that does not fit.
            return super().anthropic_body()
        return Refusal(
            400, f"prompt is too long: {tokens} tokens > {most} maximum"
        ).anthropic_body()


async def error_response(http: Request, error: Exception) -> Response:
    response = _refusal(http, error).response(http.url.path)
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


def _refusal(http: Request, error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, RequestValidationError):
        return _explain(error)
    if isinstance(error, HTTPException):
        message, path = f"{http.method} {http.url.path}: {error.detail}", http.url.path
        if error.status_code == 404 and path.startswith("/v1/v1/"):
            message += ". This client adds /v1 itself, so leave it out of the base URL"
        elif error.status_code == 404 and not path.startswith("/v1/"):
            message += ". OpenAI's routes begin with /v1"
        return Refusal(error.status_code, message)
    if isinstance(error, PromptTooLongError):
        return Overflow(error)
    param = error.path.partition(".")[0] if isinstance(error, UnsupportedFieldError) else None
    return Refusal(503 if isinstance(error, EngineError) else 400, str(error), param)


def _explain(error: RequestValidationError) -> Refusal:
    # Of a union's types, the one that got furthest is the one that was meant.
    problems = error.errors()
    same_field = (each for each in problems if each["loc"][:2] == problems[0]["loc"][:2])
    problem = max(same_field, key=lambda each: len(each["loc"]))
    path = [str(part) for part in problem["loc"][1:]]
    if problem["type"] == "json_invalid":
        return Refusal(400, f"the body is not JSON: {problem['ctx']['error']} at {path[0]}")
    if not path:
        return Refusal(400, "the body must be a JSON object, sent as application/json")
    # Within a union of types, pydantic puts the type that it tried into the path.
    place = ".".join(part for part in path if part.isidentifier() and part not in ("str", "int"))
    return Refusal(400, f"{place}: {problem['msg']}", path[0])
