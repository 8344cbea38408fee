"""Streams one request from an OpenAI-compatible server, and times its chunks.

It is built on http.client, since heavier clients take enough CPU to slow a server beside them.
"""

import contextlib
import http.client
import json
import time
import urllib.parse
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from fastdeploy_mtp.errors import InputError

_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")


@dataclass
class Timing:
    """Seconds count from when the request was sent."""

    chunk_times: list[float] = field(default_factory=list)
    seconds: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


class Endpoint:
    def __init__(self, base_url: str, api_key: str | None, timeout: float) -> None:
        try:
            self._url = url = urllib.parse.urlsplit(base_url)
            is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise InputError(f"{base_url!r} is not a URL such as http://127.0.0.1:8000")
        self._prefix = url.path.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._timeout = timeout

    def first_model(self) -> str:
        try:
            with self._request("GET", "/v1/models", None) as response:
                return json.load(response)["data"][0]["id"]
        except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError) as error:
            raise InputError(f"cannot list the models at {self._url.geturl()}: {error}") from None

    def stream(self, path: str, body: Mapping[str, Any]) -> Timing:
        timing, started = Timing(), time.perf_counter()
        try:
            with self._request("POST", path, json.dumps(body).encode()) as response:
                for line in response:
                    data = line.removeprefix(b"data:").strip()
                    if line.startswith(b"data:") and data != b"[DONE]":
                        _note(timing, json.loads(data), time.perf_counter() - started)
            if not timing.output_tokens or not timing.chunk_times:
                raise ValueError("the stream had no tokens, or no usage to count them by")
        except (OSError, http.client.HTTPException, ValueError, LookupError) as error:
            timing.error = str(error) or type(error).__name__
        timing.seconds = time.perf_counter() - started
        return timing

    @contextlib.contextmanager
    def _request(
        self, method: str, path: str, body: bytes | None
    ) -> Iterator[http.client.HTTPResponse]:
        url = self._url
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        with contextlib.closing(kind(url.hostname or "", url.port, timeout=self._timeout)) as line:
            line.request(method, self._prefix + path, body, self._headers)
            response = line.getresponse()
            if response.status != 200:
                said = response.read(300).decode(errors="replace")
                raise ValueError(f"HTTP {response.status}: {said}")
            yield response


def _note(timing: Timing, chunk: Mapping[str, Any], seconds: float) -> None:
    if error := chunk.get("error"):
        raise ValueError(f"the stream failed: {error}")
    for choice in chunk.get("choices") or ():
        delta = choice.get("delta") or {}
        has_text = choice.get("text") or any(map(delta.get, _TEXT_FIELDS))
        if has_text or (choice.get("finish_reason") and not timing.chunk_times):
            timing.chunk_times.append(seconds)
    if usage := chunk.get("usage"):
        timing.input_tokens = usage["prompt_tokens"]
        timing.output_tokens = usage["completion_tokens"]
