"""The routes that only the node's owner reaches, through the control socket, beside the ordinary API."""

from collections.abc import Callable

from aiohttp import web

from api.app import make_app
from api.body import Body, read_body
from api.guard import Guard
from api.service import Service
from download.library import Library
from networking.errors import NetworkError
from networking.pairing import INVITE_S
from node.diagnosis import Finding, diagnose
from node.failures import as_failure
from node.hardware import Offer
from node.presence import Presence
from node.settings import Settings


class _Join(Body):
    code: str
    peer: str | None = None


def make_control_app(
    service: Service,
    presence: Presence,
    settings: Settings,
    urls: Callable[[], list[str]],
    library: Library,
    api_key: str | None,
    offer: Offer,
) -> web.Application:
    async def peer_addresses() -> list[str]:
        return list((await presence.network()).membership.own.addresses)

    async def about(_: web.Request) -> web.Response:
        folders = [str(folder) for folder in [*library.named.values(), *library.models_dirs]]
        return web.json_response(
            {"urls": urls(), "peers": await peer_addresses(), "model_folders": folders, "api_key": api_key}
        )

    async def doctor(_: web.Request) -> web.Response:
        hardware = Finding(False, f"This node computes on {offer.describe()}", offer.remedy)
        return web.json_response(
            {"findings": list(map(vars, [*diagnose(await presence.network(), settings), hardware]))}
        )

    async def leave(_: web.Request) -> web.Response:
        await presence.leave()
        return web.json_response({})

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
    app.add_routes(web.get(f"/control/{handler.__name__}", handler) for handler in (about, doctor))
    app.add_routes(web.post(f"/control/{handler.__name__}", handler) for handler in (invite, join, leave))
    return app
