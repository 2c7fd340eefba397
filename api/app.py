"""The HTTP application: its routes, and what every request passes through."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler

from api import limits, page
from api.errors import Failure, Kind
from api.faults import log_fault
from api.guard import Guard
from api.openai import routes as openai
from api.service import SERVICE, Service

_CONNECTIONS = web.AppKey("connections", limits.Connections)
_GUARD = web.AppKey("guard", Guard)
_NEEDS_NO_KEY = {*page.FILES, "/health"}


def make_app(service: Service, guard: Guard) -> web.Application:
    connections = limits.Connections()
    app = web.Application(middlewares=[connections.track, _report_failures, _check_caller])
    app[SERVICE], app[_GUARD], app[_CONNECTIONS] = service, guard, connections
    app.on_response_prepare.append(_allow_listed_origin)
    app.add_routes([web.get(path, page.serve_file) for path in page.FILES])
    app.add_routes(
        [web.get("/health", _health), web.get("/cluster", _cluster), web.get("/metrics", _metrics), *openai.ROUTES]
    )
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


async def _health(request: web.Request) -> web.Response:
    trouble = await request.app[SERVICE].trouble()
    if trouble is None:
        return web.json_response({"status": "ok"})
    reason = {"reason": trouble} if request.app[_GUARD].admits(request) else {}
    return web.json_response({"status": "unavailable", **reason}, status=503)


async def _cluster(request: web.Request) -> web.Response:
    return web.json_response(await request.app[SERVICE].cluster())


async def _metrics(request: web.Request) -> web.Response:
    kind = "text/plain; version=0.0.4; charset=utf-8"
    return web.Response(body=await request.app[SERVICE].metrics(), headers={"Content-Type": kind})


@web.middleware
async def _report_failures(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Failure as failure:
        headers = {"Retry-After": str(limits.RETRY_AFTER_S)} if failure.kind is Kind.OVERLOADED else {}
        return web.json_response(openai.error_body(failure), status=failure.kind.status, headers=headers)
    except web.HTTPClientError as error:
        hints = {404: " Clients' base URL should end in /v1.", 413: f" The limit is {limits.BODY_BYTES // 2**20} MB."}
        message = f"{request.method} {request.path}: {error.reason}.{hints.get(error.status, '')}"
        return web.json_response(openai.error_body(Failure(Kind.INVALID, message)), status=error.status)
    except Exception as error:  # noqa: BLE001
        log_fault(f"{request.method} {request.path} failed", error)
        unexpected = Failure(Kind.INTERNAL, "The node hit a fault of its own. Its terminal has the details.")
        return web.json_response(openai.error_body(unexpected), status=500)


@web.middleware
async def _check_caller(request: web.Request, handler: Handler) -> web.StreamResponse:
    guard = request.app[_GUARD]
    guard.check_browser(request)
    if request.method == "OPTIONS":  # a browser's preflight, which never carries the key
        asked = request.headers.get("Access-Control-Request-Headers", "")
        return web.Response(
            status=204, headers={"Access-Control-Allow-Methods": "GET, POST", "Access-Control-Allow-Headers": asked}
        )
    if request.path not in _NEEDS_NO_KEY and not guard.admits(request):
        raise Failure(
            Kind.NO_KEY,
            "The API key is missing or wrong. `node start` prints it; send it as `Authorization: Bearer KEY`.",
        )
    return await handler(request)


async def _allow_listed_origin(request: web.Request, response: web.StreamResponse) -> None:
    if (origin := request.headers.get("Origin")) and request.app[_GUARD].lists(origin):
        response.headers.update({"Access-Control-Allow-Origin": origin, "Vary": "Origin"})
