"""Runs the OpenAI-compatible server."""

import asyncio
import logging
import signal
import socket
import sys

import uvicorn
from fastapi import FastAPI

from fastdeploy_mtp.client.engine import EngineClient
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.entrypoints.openai.app import create_app
from fastdeploy_mtp.errors import InputError

_DRAIN_SECONDS = 5
logger = logging.getLogger("fastdeploy_mtp")


class _DrainingServer(uvicorn.Server):
    """Closes the engine after the drain, so that requests still open end with a proper error."""

    def __init__(self, app: FastAPI, engine: EngineClient) -> None:
        last_resort = _DRAIN_SECONDS + 2  # for clients that have stopped reading
        super().__init__(
            uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=last_resort)
        )
        self._engine = engine

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(_DRAIN_SECONDS, self._engine.close)
        await super().shutdown(sockets)


def serve(config: EngineConfig, host: str, port: int, model_name: str | None) -> None:
    # uvicorn raises the signal again once it has drained; the engine must still be closed then.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    # Bound first, so that a port in use is reported before the model loads.
    with _bind(host, port) as listener:
        engine = EngineClient(config)
        try:
            app = create_app(engine, model_name or config.model)
            listener.listen()
            shown_host = f"[{host}]" if ":" in host else host
            logger.info("Serving on http://%s:%d", shown_host, listener.getsockname()[1])
            _DrainingServer(app, engine).run([listener])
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
