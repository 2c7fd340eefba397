"""Single schedules, on virtual time."""

import asyncio
from unittest import mock

import pytest

from api.errors import Failure, Kind
from inference.pools import Pool
from networking import membership
from node.cluster.crashes import Crashes
from node.cluster.values import Node, State
from tests.simulation import clock, engine
from tests.simulation.world import MODELS, Machine, World


def with_one_node(script):
    async def main():
        world.everyone.append(machine := Machine(world, Node("1", "attic", (Pool(memory_bytes=12_000),)), {}))
        await script(world, machine)
        await world.shut_down([])

    world = World(0)
    with mock.patch.object(membership, "open_channel", world.wire.open_channel):
        clock.run(main())


def test_a_model_that_vanished_with_nothing_in_its_place_comes_back():
    async def script(world, machine):
        await world.ask(machine, MODELS[0], (1,), 2)
        await machine.directory.host.vacate()
        await asyncio.sleep(30)
        assert [d.state for d in (await machine.directory.host.status()).deployments] == [State.READY]

    with_one_node(script)


def test_a_model_that_crashes_every_load_is_given_up(monkeypatch):
    async def crash(worker, seconds):
        loads.append(asyncio.get_running_loop().time())
        raise Failure(Kind.WORKER_LOST, "The worker process ran out of memory.")

    async def script(world, machine):
        assert await world.ask(machine, MODELS[0], (1,), 2) == "refused: worker_lost"
        await asyncio.sleep(3600)
        assert len(loads) == 4 and not machine.placement.wanted

    loads = []
    monkeypatch.setattr(engine.Worker, "work", crash)
    with_one_node(script)


def test_pauses_grow_with_each_crash_and_are_forgotten():
    async def main():
        crashes, pauses = Crashes(), []
        for gap_s in [70] * 8 + [700]:
            await asyncio.sleep(gap_s)
            crashes.record(Failure(Kind.WORKER_LOST, "It crashed."), while_loading=False)
            pauses.append(crashes.wait_s)
        assert pauses == pytest.approx([0, 2, 4, 8, 16, 32, 60, 60, 0])

    clock.run(main())


def test_a_model_that_a_user_unloads_stays_unloaded_until_it_is_asked_for():
    async def script(world, machine):
        await world.ask(machine, MODELS[0], (1,), 2)
        (demand,) = machine.placement.wanted.values()
        await machine.placement.unload(demand.model)
        await asyncio.sleep(60)
        assert not (await machine.directory.host.status()).leases
        await world.ask(machine, MODELS[0], (1,), 2)
        assert (await machine.directory.host.status()).leases

    with_one_node(script)
