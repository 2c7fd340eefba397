"""A running node: its parts, started in order and stopped in reverse. It never computes; its workers do."""

import asyncio
import logging
import random
import signal
import socket
from contextlib import AsyncExitStack, suppress

from aiohttp import web

from api.app import make_app
from api.guard import Guard
from networking.addresses import LOOPBACK, Address, Scope, is_loopback, listen
from node import report
from node.bandwidth import bandwidth
from node.cluster.placement import Placement
from node.cluster.values import Node, Wishes
from node.control import make_control_app
from node.gateway import Gateway
from node.lifeline import when_parent_ends
from node.models.catalog import Catalog
from node.models.drafts import Drafts
from node.models.files import Files
from node.models.holdings import Holdings
from node.models.options import ModelOptions
from node.preload import Preloader
from node.presence import Presence
from node.resources import default_threads, disk_cache_bytes, offered_bytes, probe_memory
from node.settings import DEFAULT_API_PORT, Settings
from node.state import StateDir
from node.transport.directory import NetworkDirectory
from node.worker.process import ProcessWorkshop
from partitioning.units import format_bytes

log = logging.getLogger("hearth")

_FINDING_PEERS_S = 2


async def run_until_stopped(settings: Settings) -> None:
    loop, node = asyncio.get_running_loop(), asyncio.create_task(_run(settings))

    def stop() -> None:
        if not node.cancelling():  # a second Ctrl-C must not cut the clean-up short
            node.cancel()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup is obeyed
            loop.add_signal_handler(number, stop)
    if settings.supervised:
        when_parent_ends(lambda: loop.call_soon_threadsafe(stop))
    with suppress(asyncio.CancelledError):
        await node


async def _run(settings: Settings) -> None:
    scope, state = Scope.of(settings.interfaces), StateDir(settings.state_dir)
    models = ModelOptions.of(settings.models)
    api_key = None if settings.no_api_key else settings.api_key or state.keys().api_key

    async with AsyncExitStack() as stack:
        slot = stack.enter_context(state.slot())
        name = settings.name or socket.gethostname().removesuffix(".local")
        own = Node(slot.node_id, name, "cpu", _memory_bytes(settings))
        files = Files(models)
        catalog, holdings = Catalog(models, files), Holdings(models, files, fetch_for_peers=not settings.open)
        threads, drafts = settings.threads or default_threads(), Drafts(catalog, models.draft)
        directory = NetworkDirectory(own, ProcessWorkshop(holdings, threads, disk_cache_bytes(settings.disk_cache)))
        wishes = Wishes(settings.context, settings.spread, speculate=settings.models.draft != "off")
        placement = Placement(directory, wishes, random.Random())
        preloader = Preloader(models, directory, catalog, drafts, placement)
        gateway = Gateway(directory, catalog, drafts, placement, preloader)
        presence = Presence(settings, scope, state, directory)
        # A port that the user chose is bound before a default could move onto it.
        api = _api_sockets(settings, scope) if settings.api_port else None

        group = await stack.enter_async_context(asyncio.TaskGroup())
        group.create_task(presence.run())
        group.create_task(_measure_memory(directory, threads))
        network = await presence.network()
        sockets, urls = api or _api_sockets(settings, scope)

        origins = frozenset(origin.lower().rstrip("/") for origin in settings.allowed_origins)
        public = await _runner(stack, make_app(gateway, Guard(api_key, origins)))
        for listener in sockets:
            await web.SockSite(public, listener).start()
        control = await _runner(stack, make_control_app(gateway, presence, scope, urls, models.library))
        await web.UnixSite(control, slot.socket).start()

        alone = settings.no_mdns and not settings.peers
        group.create_task(preloader.run(0 if alone else _FINDING_PEERS_S))
        if not settings.supervised:
            peers = [str(Address(host, network.port)) for host in scope.public_hosts]
            report.print_welcome(name, urls, api_key, peers, settings.open)
            group.create_task(report.print_changes(gateway))
        await asyncio.Future()


async def _measure_memory(directory: NetworkDirectory, threads: int) -> None:
    directory.bytes_per_s = await bandwidth(threads)


def _memory_bytes(settings: Settings) -> int:
    memory = probe_memory()
    offered = offered_bytes(settings.memory, memory)
    if offered > memory.total_bytes:
        log.warning(
            "--memory is more than the %s here. A large model will swap or fail.", format_bytes(memory.total_bytes)
        )
    return offered


def _api_sockets(settings: Settings, scope: Scope) -> tuple[list[socket.socket], list[str]]:
    """This machine can always use its own node, whichever interfaces the node is confined to."""
    if settings.no_api:
        return [], []
    hosts = list(dict.fromkeys([*scope.listen_hosts, *([LOOPBACK] if scope.confined and _has_loopback() else [])]))
    sockets = listen(hosts, settings.api_port, DEFAULT_API_PORT, "--api-port")
    port = sockets[0].getsockname()[1]
    return sockets, [f"http://{host}:{port}" for host in [LOOPBACK, *(h for h in scope.hosts if not is_loopback(h))]]


def _has_loopback() -> bool:
    return LOOPBACK in Scope.of(()).hosts


async def _runner(stack: AsyncExitStack, app: web.Application) -> web.AppRunner:
    # Cancelling the handler of a client that has gone is what stops its work.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.2)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    return runner
