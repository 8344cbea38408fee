"""The server's own options, defined once."""

import json
import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from fastdeploy_mtp.config import option, refuse_unknown
from fastdeploy_mtp.errors import InputError

KEY_VARIABLE = "FD_API_KEY"
_LOG_LEVELS = ("debug", "info", "warning", "error", "critical", "trace")


@dataclass(frozen=True)
class ServerOptions:
    host: str = option("127.0.0.1", "the address to listen on")
    port: int = option(8000, "the port to listen on; 0 picks a free one")
    metrics_port: int | None = option(None, "another port for /metrics and /health")
    served_model_name: tuple[str, ...] = option(
        (), "the names that clients may use (default: --model)", takes_several=True
    )
    root_path: str = option("", "the path under which a proxy offers the server, such as /llm")
    api_key: tuple[str, ...] = option(
        (), f"a key that clients must send; may be repeated (default: ${KEY_VARIABLE}, or none)"
    )
    allowed_origins: tuple[str, ...] = option(
        (),
        "an origin whose web pages may call the server, or *; may be repeated. Loopback always may",
    )
    strict_requests: bool = option(False, "refuse a request field that has no effect")
    max_concurrency: int = option(512, "the most requests open at once; more get a 429")
    max_connections: int = option(4096, "the most connections; beyond it, idle ones are closed")
    header_timeout: float = option(10, "seconds for a client to send a request's headers")
    timeout_keep_alive: float = option(75, "seconds that a connection stays open between requests")
    client_timeout: float = option(
        60, "seconds for a client to send its body, or to resume reading"
    )
    step_timeout: float = option(300, "seconds after which a step counts as hung")
    max_restarts: int = option(10, "how often in an hour a dead or hung engine is restarted")
    restart_timeout: float = option(300, "seconds that requests wait for a restart")
    timeout_graceful_shutdown: float = option(5, "seconds that requests get after SIGTERM")
    log_level: str = option("info", "debug, info, warning or error")
    log_format: str = option("text", "text or json")
    enable_log_requests: bool = option(True, "log a line for each request, without its text")

    def __post_init__(self) -> None:
        refuse_unknown("log_level", [self.log_level.lower()], list(_LOG_LEVELS))
        refuse_unknown("log_format", [self.log_format], ["text", "json"])
        if not re.fullmatch(r"(/[\w.~-]+)*/?", self.root_path) or self.root_path.split("/")[
            1:2
        ] == ["v1"]:
            raise InputError(f"root_path must be a path such as /llm, not {self.root_path!r}")
        limits = "max_concurrency", "max_connections", "timeout_keep_alive"
        for name in (
            *limits,
            "header_timeout",
            "client_timeout",
            "step_timeout",
            "restart_timeout",
        ):
            if not getattr(self, name) > 0:
                raise InputError(f"{name} must be above 0, not {getattr(self, name)}")
        for name in ("max_restarts", "timeout_graceful_shutdown"):
            if not 0 <= getattr(self, name) < math.inf:
                raise InputError(f"{name} must be 0 or more, not {getattr(self, name)}")
        if not all(key and key == key.strip() and key.isprintable() for key in self.api_key):
            raise InputError("an API key must be printable text, with no space at its ends")
        if not self.host:
            raise InputError("host is empty; 0.0.0.0 listens on every address")


def keys_from_environment() -> tuple[str, ...]:
    """Other servers' variables count too, so that switching to this one leaves no door open."""
    if listed := os.environ.get(KEY_VARIABLE):
        return tuple(key.strip() for key in listed.split(","))
    if listed is not None:
        raise InputError(f"{KEY_VARIABLE} is empty; unset it to serve without a key")
    return tuple(filter(None, map(os.environ.get, ("VLLM_API_KEY", "LLAMA_API_KEY"))))


def read_origins(given: Iterable[str]) -> tuple[str, ...]:
    """Each is an origin, several with commas between them, or a JSON list as vLLM takes."""
    origins: list[str] = []
    for value in given:
        try:
            origins += map(str, json.loads(value)) if value[:1] == "[" else value.split(",")
        except ValueError:
            raise InputError(f"allowed_origins {value!r} is not a JSON list") from None
    # Browsers send them in lower case, with neither a slash nor a default port.
    origins = [each.strip().removesuffix("/").lower() for each in origins]
    for origin in origins:
        if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
            raise InputError(
                f"allowed_origins takes * or origins such as https://example.com, not {origin!r}"
            )
    return tuple(re.sub(r"^(http:.*):80$|^(https:.*):443$", r"\1\2", each) for each in origins)
