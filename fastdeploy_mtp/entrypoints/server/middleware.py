"""The routes, with all that a request passes on its way to them."""

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from fastdeploy_mtp.client.engine import EngineClient
from fastdeploy_mtp.entrypoints.server.access import AccessLog
from fastdeploy_mtp.entrypoints.server.app import create_app
from fastdeploy_mtp.entrypoints.server.cors import with_cors
from fastdeploy_mtp.entrypoints.server.guard import Guard
from fastdeploy_mtp.entrypoints.server.metrics import ServerMetrics
from fastdeploy_mtp.entrypoints.server.options import ServerOptions


def create_server_app(engine: EngineClient, options: ServerOptions) -> ASGIApp:
    routes = create_app(engine, metrics := ServerMetrics(engine), options)
    guard = Guard(routes, options, takes_images=engine.prompts.max_images > 0)
    app = with_cors(guard, options.allowed_origins)
    app = AccessLog(app, routes.router, metrics.count_http, options.enable_log_requests)
    return _under(options.root_path.rstrip("/"), app) if options.root_path.strip("/") else app


def _under(root_path: str, app: ASGIApp) -> ASGIApp:
    """A proxy may take the prefix off, or leave it on."""

    async def stripped(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "")
        if path == root_path:  # The chat page's links are relative.
            return await RedirectResponse(f"{root_path}/")(scope, receive, send)
        if path.startswith(f"{root_path}/"):
            scope = {**scope, "path": path.removeprefix(root_path)}
        return await app(scope, receive, send)

    return stripped
