"""The routes that only the node's owner reaches, through the control socket, beside the ordinary API."""

from aiohttp import web

from api.app import make_app
from api.body import Body, read_body
from api.guard import Guard
from api.service import Service
from download.library import Library
from networking.addresses import Address, Scope
from networking.errors import NetworkError
from networking.pairing import INVITE_S
from node.failures import as_failure
from node.presence import Presence


class _Join(Body):
    code: str
    peer: str | None = None


def make_control_app(
    service: Service, presence: Presence, scope: Scope, urls: list[str], library: Library
) -> web.Application:
    async def peer_addresses() -> list[str]:
        port = (await presence.network()).port
        return [str(Address(host, port)) for host in scope.public_hosts]

    async def about(_: web.Request) -> web.Response:
        folders = [str(folder) for folder in [*library.named.values(), *library.models_dirs]]
        return web.json_response({"urls": urls, "peers": await peer_addresses(), "model_folders": folders})

    async def invite(_: web.Request) -> web.Response:
        code = await presence.invite()
        return web.json_response({"code": str(code), "expires_in_s": INVITE_S, "peers": await peer_addresses()})

    async def join(request: web.Request) -> web.Response:
        body = await read_body(request, _Join)
        try:
            await presence.join(body.code, body.peer)
        except NetworkError as error:
            raise as_failure(error) from error
        return web.json_response(await service.cluster())

    app = make_app(service, Guard(api_key=None))  # the socket's folder is private to the user
    app.add_routes(
        [web.get("/control/about", about), web.post("/control/invite", invite), web.post("/control/join", join)]
    )
    return app
