"""Internal routes, for the page alone. They change with it, and are not part of the API."""

from aiohttp import web
from pydantic import Field

from api.body import Body
from api.errors import Failure, Kind
from api.guard import GUARD
from api.page.home import HOME
from api.page.qr import modules_of, with_key
from api.routing import Routes

PREFIX = "/page/"
_MARK = "X-Hearth-Page"

route = Routes("Page")


class Model(Body):
    model: str
    spread: bool | None = None


class Join(Body):
    code: str
    peer: str = ""


class Markdown(Body):
    text: str = Field(max_length=1_000_000)


def check_caller(request: web.Request) -> None:
    """Another site can send this header only after a preflight, and none is granted here, even by --allow-origin."""
    if _MARK not in request.headers:
        raise Failure(Kind.FORBIDDEN, f"{request.path} is for the node's own page. /openapi.json lists the API.")


@route("GET", "/page/cluster")
async def cluster(request: web.Request) -> web.Response:
    return web.json_response(await request.app[HOME].cluster())


@route("GET", "/page/models")
async def models(request: web.Request) -> web.Response:
    return web.json_response(await request.app[HOME].models())


@route("POST", "/page/examine")
async def examine(request: web.Request, body: Model) -> web.Response:
    return web.json_response(await request.app[HOME].examine(body.model))


@route("POST", "/page/load")
async def load(request: web.Request, body: Model) -> web.Response:
    await request.app[HOME].load(body.model, body.spread)
    return web.json_response({})


@route("POST", "/page/unload")
async def unload(request: web.Request, body: Model) -> web.Response:
    await request.app[HOME].unload(body.model)
    return web.json_response({})


@route("POST", "/page/invite")
async def invite(request: web.Request) -> web.Response:
    return web.json_response(await request.app[HOME].invite(_known_caller(request)))


@route("POST", "/page/join")
async def join(request: web.Request, body: Join) -> web.Response:
    await request.app[HOME].join(body.code, body.peer.strip() or None, _known_caller(request))
    return web.json_response({})


@route("GET", "/page/connect")
async def connect(request: web.Request) -> web.Response:
    key = request.app[GUARD].api_key  # which this caller has shown, unless it is on the node's machine
    addresses = [{"url": url, "qr": modules_of(with_key(url, key))} for url in request.app[HOME].urls]
    return web.json_response({"addresses": addresses, "key": key}, headers={"Cache-Control": "no-store"})


@route("POST", "/page/markdown")
async def markdown(request: web.Request, body: Markdown) -> web.Response:
    return web.json_response(await request.app[HOME].markdown(body.text))


def _known_caller(request: web.Request) -> str:
    if not request.app[GUARD].knows(request):
        raise Failure(
            Kind.FORBIDDEN, "This node has no API key, so it pairs only from its own machine. Open the page there."
        )
    return request.remote or "this machine"
