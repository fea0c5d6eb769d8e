"""Assembles the ASGI application: `ROUTES` behind the gateway, and FastAPI for all other paths."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from tokenport import TokenportError, __version__
from tokenport_service.errors import MethodNotAllowedError, NotFoundError, to_failure
from tokenport_service.flags import read_settings
from tokenport_service.http.gateway import Gateway
from tokenport_service.http.route import build_error_response, build_native_error
from tokenport_service.models import Models, read_models
from tokenport_service.routes import page, status
from tokenport_service.routes.compat import anthropic, llama_cpp, render, shared_paths, tei, vllm
from tokenport_service.routes.compat.oip import infer, metadata
from tokenport_service.routes.native import chunk, decode, encode
from tokenport_service.routes.openapi import describe_routes
from tokenport_service.scheduling.sizing import resolve_settings
from tokenport_service.scheduling.worker_group import WorkerGroup
from tokenport_service.settings import Settings

_POST_MODULES = encode, decode, chunk, shared_paths, render, anthropic, llama_cpp, tei, infer
ROUTES = [each for module in _POST_MODULES for each in module.ROUTES]
ROUTERS = [module.router for module in (status, vllm, tei, metadata, page)]
_EXPOSED = ["x-request-id", "x-tokenport-device", "retry-after", "inference-header-content-length"]


def create_app(settings: Settings | None = None) -> ASGIApp:
    """Returns one worker for any ASGI server. By default, `TOKENPORT_*` gives the settings."""
    settings = resolve_settings((settings or read_settings()).model_copy(update={"workers": 1}))
    return build_app(settings, Models(read_models(settings), settings), WorkerGroup())[1]


def build_app(settings: Settings, models: Models, group: WorkerGroup) -> tuple[Gateway, ASGIApp]:
    """The application warms up at the server's start, unless the gateway is already warm."""

    async def run_periodic_tasks() -> None:
        while True:
            with suppress(OSError):  # Connections may have taken every file descriptor.
                gateway.metrics.record_gauges()
            gateway.admission.trim_if_idle()
            await asyncio.sleep(1)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        gateway.recorder.configure_tracing()
        if list(models) and not gateway.is_warm:
            gateway.warm_up()
        task = asyncio.create_task(run_periodic_tasks())
        yield
        task.cancel()

    app = FastAPI(
        title="Tokenport",
        summary="Exact, fast tokenization",
        version=__version__,
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        exception_handlers={TokenportError: _handle_error, HTTPException: _handle_error},
        # It configures tracing from `OTEL_*`. Its logs would contain exceptions' messages.
        telemetry={"auto_configure": True, "logs": False, "metrics": False},
    )
    for router in ROUTERS:
        app.include_router(router)
    app.state.gateway = gateway = Gateway(settings, models, ROUTES, group)
    gateway.fallback_app = app
    describe_routes(app, ROUTES, gateway)
    if not settings.cors_origin:
        return gateway, gateway
    return gateway, CORSMiddleware(
        gateway, settings.cors_origin, ["GET", "POST"], allow_headers=["*"], expose_headers=_EXPOSED
    )


async def _handle_error(request: Request, error: Exception) -> Response:
    """For the routes that FastAPI serves. A router may set `state.build_error`."""
    headers = getattr(error, "headers", None) or {}
    if isinstance(error, HTTPException):
        error_type = MethodNotAllowedError if error.status_code == 405 else NotFoundError
        error = error_type(f"{error.detail}; /docs lists the routes")
    build_error = getattr(request.state, "build_error", build_native_error)
    built = build_error_response(to_failure(error), build_error)
    response = Response(b"".join(built.buffers), built.status)
    response.raw_headers = built.list_headers()
    response.headers.update(headers)
    return response
