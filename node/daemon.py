"""A running node: its parts, started in order and stopped in reverse. It never computes; its workers do."""

import asyncio
import logging
import random
import signal
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing, suppress

from aiohttp import web

from api.app import make_app, serving
from api.guard import Guard
from download.places import Copy
from networking.addresses import Scope
from node import report
from node.bandwidth import bandwidth
from node.cluster.keeper import Keeper
from node.cluster.leaving import hand_over
from node.cluster.placement import Placement
from node.cluster.values import Node, Wishes
from node.control import make_control_app
from node.gateway.admission import Admission
from node.gateway.encoders import Encoders
from node.gateway.gateway import Gateway
from node.gateway.models import Models
from node.gateway.preload import Preloader
from node.gateway.shelf import Shelf
from node.hardware import Offer, make_offer
from node.lifeline import when_parent_ends
from node.listening import Listener
from node.models.catalog import Catalog
from node.models.drafts import Drafts
from node.models.fetcher import Fetcher
from node.models.files import Files
from node.models.holdings import Holdings
from node.models.inventory import Entry, inventory
from node.models.options import ModelOptions
from node.models.sharing import Sharing
from node.page.household import Household
from node.presence import Presence
from node.resources import allow_many_open_files, default_threads, disk_cache_bytes, probe_memory
from node.settings import Settings
from node.state import StateDir
from node.transport.directory import NetworkDirectory
from node.transport.files import FilesService, PeerFiles
from node.worker.process import ProcessWorkshop
from partitioning.units import format_bytes

log = logging.getLogger("hearth")

_FINDING_PEERS_S = 2
_HANDING_OVER_S = 8


async def run_until_stopped(settings: Settings) -> None:
    loop, asked = asyncio.get_running_loop(), asyncio.Event()

    def stop() -> None:
        """The first Ctrl-C hands work over. A second skips that, but none cuts the clean-up short."""
        if asked.is_set() and not node.cancelling():
            node.cancel()
        asked.set()

    allow_many_open_files()
    node = asyncio.create_task(_run(settings, asked, stop))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup is obeyed
            loop.add_signal_handler(number, stop)
    if settings.supervised:
        when_parent_ends(lambda: loop.call_soon_threadsafe(stop))
    with suppress(asyncio.CancelledError):
        await node


async def _run(settings: Settings, asked_to_stop: asyncio.Event, stop: Callable[[], None]) -> None:
    scope, state = Scope.of(settings.interfaces), StateDir(settings.state_dir)
    models = ModelOptions.of(settings.models)
    api_key = None if settings.no_api_key else settings.api_key or state.keys().api_key

    offer = await _offer(settings)

    async with AsyncExitStack() as stack:
        slot = stack.enter_context(state.slot())
        name = settings.name or socket.gethostname().removesuffix(".local")
        own = Node(slot.node_id, name, offer.pools)
        files = Files(models)
        # In an open cluster anyone is a member, so its nodes neither give files nor take them.
        peers, sharing = PeerFiles(lambda: directory.network), Sharing(models.library, files, serves=not settings.open)
        fetcher = Fetcher(models, files, None if settings.open else peers)
        catalog, holdings = (
            Catalog(models, files, fetcher),
            Holdings(models, files, fetcher, sharing, not settings.open),
        )
        threads, drafts = settings.threads or default_threads(), Drafts(catalog, models.draft)
        workshop = ProcessWorkshop(holdings, own.pools, threads, disk_cache_bytes(settings.disk_cache))
        directory: NetworkDirectory = NetworkDirectory(own, workshop)
        directory.bytes_per_s |= offer.bytes_per_s
        wishes = Wishes(settings.context, settings.spread, speculate=settings.models.draft != "off")
        placement = Placement(directory, wishes, random.Random())
        encoders = await stack.enter_async_context(aclosing(Encoders(threads)))
        by_name = Models(directory, catalog, holdings, drafts, placement, encoders)
        preloader = Preloader(models, directory, drafts, by_name)
        keeper = Keeper(directory, placement, pinned=set(map(str, models.preload)))
        shelf = Shelf(by_name, preloader, models.aliases, settings.context, peers if fetcher.uses_peers else None)
        gateway = Gateway(directory, by_name, shelf, preloader, keeper)

        def entries() -> dict[Copy, Entry]:
            devices = [device for node in directory.nodes() for device in node.devices()]
            return inventory(models.library, files, devices, settings.context)

        presence = Presence(settings, scope, state, slot.peers_file, directory, FilesService(sharing, entries))
        # A port that the user chose is bound before a default could move onto it.
        listener = Listener(scope, settings.api_port) if settings.api_port and not settings.no_api else None

        def urls() -> list[str]:
            return listener.urls if listener else []

        group = await stack.enter_async_context(asyncio.TaskGroup())
        group.create_task(presence.run())
        measuring = group.create_task(_measure_memory(directory, threads))
        network = await presence.network()
        if not settings.no_api:
            listener = listener or Listener(scope, settings.api_port)
            origins = frozenset(origin.lower().rstrip("/") for origin in settings.allowed_origins)
            home = Household(gateway, by_name, presence, peers, entries, urls, models, settings)
            await stack.enter_async_context(aclosing(home))
            public = await stack.enter_async_context(serving(make_app(gateway, Guard(api_key, origins), home)))
            await listener.start(public)
            group.create_task(listener.follow(public, lambda: presence.scope))

        control = make_control_app(gateway, presence, peers, settings, urls, models.library, api_key, offer)
        await web.UnixSite(await stack.enter_async_context(serving(control)), slot.socket).start()

        alone = settings.no_mdns and not network.membership.named and not network.membership.known
        settled = asyncio.gather(measuring, asyncio.sleep(0 if alone else _FINDING_PEERS_S))
        loading = [group.create_task(preloader.run(settled)), group.create_task(keeper.run())]
        if not settings.supervised:
            report.print_welcome(name, offer, urls(), api_key, network.membership.own.addresses, settings)
            group.create_task(report.show_changes(gateway))

        await asked_to_stop.wait()
        for task in loading:
            task.cancel()
        await _hand_over(directory, gateway.admission)
        stop()
        await asyncio.Future()


async def _hand_over(directory: NetworkDirectory, admission: Admission) -> None:
    admission.refuse_new_requests()
    work = asyncio.gather(hand_over(directory.host, directory), admission.idle.wait())
    try:
        if not (await asyncio.wait([work], timeout=1))[0]:
            log.info("Letting running answers finish, for up to %d s. Ctrl-C again stops at once.", _HANDING_OVER_S)
            await asyncio.wait([work], timeout=_HANDING_OVER_S - 1)
            admission.end_running_requests()
            with suppress(TimeoutError):
                await asyncio.wait_for(admission.idle.wait(), 1)
    finally:
        work.cancel()
        await asyncio.gather(work, return_exceptions=True)


async def _measure_memory(directory: NetworkDirectory, threads: int) -> None:
    if directory.own.pool("cpu") and (rate := await bandwidth(threads)):
        directory.bytes_per_s["cpu"] = rate


async def _offer(settings: Settings) -> Offer:
    ram = probe_memory()
    offer = await make_offer(settings.backend, settings.memory, ram)
    if any(pool.id == "cpu" and pool.memory_bytes > ram.total_bytes for pool in offer.pools):
        log.warning(
            "--memory is more than the %s here. A large model will swap or fail.", format_bytes(ram.total_bytes)
        )
    return offer
