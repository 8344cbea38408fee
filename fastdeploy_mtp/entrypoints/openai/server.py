"""Runs the OpenAI-compatible server."""

import logging
import signal
import socket
import sys

import uvicorn

from fastdeploy_mtp.client.engine import EngineClient
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.entrypoints.openai.app import create_app
from fastdeploy_mtp.errors import InputError

_DRAIN_SECONDS = 5
logger = logging.getLogger("fastdeploy_mtp")


def serve(config: EngineConfig, host: str, port: int, model_name: str | None) -> None:
    # uvicorn raises the signal again once it has drained; the engine must still be closed then.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    # Bound first, so that a port in use is reported before the model loads.
    with _bind(host, port) as listener:
        engine = EngineClient(config)
        try:
            app = create_app(engine, model_name or config.model)
            options = uvicorn.Config(
                app, log_level="warning", timeout_graceful_shutdown=_DRAIN_SECONDS
            )
            listener.listen()
            shown_host = f"[{host}]" if ":" in host else host
            logger.info("Serving on http://%s:%d", shown_host, listener.getsockname()[1])
            uvicorn.Server(options).run([listener])
        finally:
            engine.close()


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio turns off Nagle's delay only on sockets that name their protocol.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise InputError(f"cannot listen on {host} port {port}: {error}") from None
    return listener
