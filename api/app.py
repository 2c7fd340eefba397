"""The HTTP application: its routes, and what every request passes through."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler

from api import limits, status
from api.anthropic import routes as anthropic
from api.anthropic.replies import error_body as anthropic_error
from api.errors import Failure, Kind
from api.faults import own_fault
from api.guard import GUARD, Guard
from api.ollama import routes as ollama
from api.ollama.replies import error_body as ollama_error
from api.openai import routes as openai
from api.openai.errors import error_body as openai_error
from api.page import routes as page
from api.page.files import FILES, serve_file
from api.page.home import HOME, Home
from api.responses import routes as responses
from api.responses.memory import Memory
from api.routing import openapi
from api.service import MAY_DOWNLOAD, SERVICE, Service

ROUTES = [*openai.route, *responses.route, *anthropic.route, *ollama.route, *status.route]
_BASE_URLS = " The base URL ends in /v1 for OpenAI's clients, and in the port for Anthropic's and Ollama's."
_CONNECTIONS = web.AppKey("connections", limits.Connections)
_NEEDS_NO_KEY = {*FILES, "/health"}


def make_app(service: Service, guard: Guard, home: Home | None = None) -> web.Application:
    """Without `home`, it has the API and no page."""
    connections = limits.Connections()
    app = web.Application(middlewares=[connections.track, _report_failures, _check_caller])
    app[SERVICE], app[GUARD], app[_CONNECTIONS] = service, guard, connections
    app[responses.MEMORY] = Memory()
    app.on_response_prepare.append(_allow_listed_origin)
    app.add_routes([web.get("/openapi.json", _openapi), *(route.for_aiohttp() for route in ROUTES)])
    if home:
        app[HOME] = home
        app.add_routes([*(web.get(path, serve_file) for path in FILES), *(route.for_aiohttp() for route in page.route)])
    return app


@asynccontextmanager
async def serving(app: web.Application) -> AsyncIterator[web.AppRunner]:
    """A runner to add sites to. Cancelling the handler of a client that has gone is what stops its work."""
    mute = logging.Logger("unheard", logging.CRITICAL + 1)  # aiohttp would log malformed requests, keys and all
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, logger=mute, shutdown_timeout=0.2)
    await runner.setup()
    assert runner.server
    sweeper = asyncio.create_task(app[_CONNECTIONS].sweep(runner.server))
    try:
        yield runner
    finally:
        sweeper.cancel()
        await runner.cleanup()


async def _openapi(request: web.Request) -> web.Response:
    return web.json_response(await asyncio.to_thread(openapi, ROUTES))


@web.middleware
async def _report_failures(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Failure as failure:
        return _refusal(request, failure, failure.kind.status)
    except web.HTTPClientError as error:
        hints = {404: _BASE_URLS, 413: f" The limit is {limits.BODY_BYTES // 2**20} MB."}
        message = f"{request.method} {request.path}: {error.reason}.{hints.get(error.status, '')}"
        return _refusal(request, Failure(Kind.INVALID, message), error.status)
    except Exception as error:  # noqa: BLE001
        return _refusal(request, own_fault(f"{request.method} {request.path} failed", error), 500)


def _refusal(request: web.Request, failure: Failure, status: int) -> web.Response:
    if anthropic.is_client(request):
        body = anthropic_error(failure, status)
    else:
        body = ollama_error(failure) if request.path.startswith("/api/") else openai_error(failure)
    headers = {"Retry-After": str(limits.RETRY_AFTER_S)} if failure.kind is Kind.OVERLOADED else {}
    return web.json_response(body, status=status, headers=headers)


@web.middleware
async def _check_caller(request: web.Request, handler: Handler) -> web.StreamResponse:
    guard = request.app[GUARD]
    guard.check_browser(request)
    if request.method == "OPTIONS":  # a browser's preflight, which never carries the key
        asked = request.headers.get("Access-Control-Request-Headers", "")
        return web.Response(
            status=204,
            headers={"Access-Control-Allow-Methods": "GET, POST, DELETE", "Access-Control-Allow-Headers": asked},
        )
    if request.path not in _NEEDS_NO_KEY and not guard.admits(request):
        raise Failure(
            Kind.NO_KEY,
            "The API key is missing or wrong. `node start` prints it; send it as `Authorization: Bearer KEY`.",
        )
    if request.path.startswith(page.PREFIX):
        page.check_caller(request)
    MAY_DOWNLOAD.set(guard.knows(request))
    return await handler(request)


async def _allow_listed_origin(request: web.Request, response: web.StreamResponse) -> None:
    origin = request.headers.get("Origin")
    if origin and request.app[GUARD].lists(origin) and not request.path.startswith(page.PREFIX):
        response.headers.update({"Access-Control-Allow-Origin": origin, "Vary": "Origin"})
