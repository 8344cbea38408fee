"""Runs the server."""

import asyncio
import contextlib
import dataclasses
import gc
import ipaddress
import logging
import math
import signal
import socket
import sys

import uvicorn
from starlette.types import ASGIApp

from fastdeploy_mtp.client.connection import Recovery
from fastdeploy_mtp.client.engine import EngineClient
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.entrypoints.server.connections import ACCEPTED_AT_ONCE, bounded_protocol
from fastdeploy_mtp.entrypoints.server.middleware import create_server_app
from fastdeploy_mtp.entrypoints.server.options import ServerOptions
from fastdeploy_mtp.errors import InputError

logger = logging.getLogger("fastdeploy_mtp")


class _DrainingServer(uvicorn.Server):
    """Closes the engine after the drain, so that requests still open end with a proper error."""

    def __init__(self, app: ASGIApp, engine: EngineClient, options: ServerOptions) -> None:
        self._engine, self._drain_seconds = engine, options.timeout_graceful_shutdown
        config = uvicorn.Config(
            app,
            http=bounded_protocol(options),
            ws="none",
            log_config=None,
            access_log=False,
            backlog=ACCEPTED_AT_ONCE,
            timeout_keep_alive=math.ceil(min(options.timeout_keep_alive, 2**31)),
            # For clients that have stopped reading
            timeout_graceful_shutdown=round(self._drain_seconds) + 2,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(socket.SOMAXCONN)  # `backlog` has also shortened the kernel's queue.

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        connection, seconds = self._engine.connection, self._drain_seconds
        logger.info("Shutting down. %d open requests get %g s.", connection.num_open, seconds)
        asyncio.get_running_loop().call_later(
            seconds, connection.close, "the server is shutting down"
        )
        await super().shutdown(sockets)


def serve(config: EngineConfig, options: ServerOptions) -> None:
    # uvicorn raises the signal again once it has drained; the engine must still be closed then.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    config = dataclasses.replace(config, reasoning_parser=config.reasoning_parser or "auto")
    recovery = Recovery(options.max_restarts, options.step_timeout, options.restart_timeout)
    with contextlib.ExitStack() as stack:
        # Bound first, so that a port in use is reported before the model loads.
        listeners = [stack.enter_context(_bind(options.host, options.port))]
        address, port = listeners[0].getsockname()[:2]
        if options.metrics_port not in (None, port):
            listeners.append(stack.enter_context(_bind(options.host, options.metrics_port or 0)))
        metrics_port = listeners[-1].getsockname()[1]
        options = dataclasses.replace(options, port=port, metrics_port=metrics_port)
        logger.info("Loading %s", config.model)
        engine = EngineClient(config, recovery, expects_arrivals=True)
        stack.callback(engine.close)

        app = create_server_app(engine, options)
        gc.freeze()  # Collections then skip everything that start-up made.
        for listener in listeners:
            if hasattr(socket, "TCP_USER_TIMEOUT"):  # It closes connections that nobody reads.
                milliseconds = int(min(2000 * options.client_timeout, 2**31 - 1))
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
            listener.listen()
        if not options.api_key and not ipaddress.ip_address(address).is_loopback:
            logger.warning("There is no --api-key, so anyone who can reach the port can use it.")
        shown_host = f"[{options.host}]" if ":" in options.host else options.host
        metrics = f" with metrics on port {metrics_port}" * (metrics_port != port)
        logger.info("Serving on http://%s:%d%s", shown_host, port, metrics)
        _DrainingServer(app, engine, options).run(listeners)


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
