"""The real hosts, drivers and placement in one process, over fake workers."""

import asyncio
import itertools
import random
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from api.errors import Failure, Kind
from inference.pools import Pool
from inference.request import Sampling, Token, TokenRequest
from inference.spec import Precision
from inference.step import Segment, StateAction, StateOp, Step, Tensor
from node.cluster import shortages, stage
from node.cluster.decision import Demand, decide
from node.cluster.host import Host
from node.cluster.placement import Placement
from node.cluster.replay import tokens_of
from node.cluster.shortages import OutOfMemory
from node.cluster.survey import Survey
from node.cluster.values import Holding, Hop, Model, Node, Speed, Wishes
from node.transport import codec
from partitioning.plan import LayerCost, ModelCosts

DIGESTS = ("d",) * 5


def demand(name):
    """It needs 400 bytes for its weights, and 4 for each token of context."""
    return Demand(
        Model(name, "", name, Precision.F32, DIGESTS), ModelCosts((LayerCost(100, 1),) * 4, 0, 0, 0, 1024, 32), {}
    )


class Home:
    """The directory, workshop and worker of every node."""

    def __init__(self):
        self.hosts, self.loads, self.seeds, self.broken_steps = {}, [], itertools.count(), 0
        self.rates, self.really_free, self.tells_free = {}, {}, True  # by pool

    def add(self, name, memory_bytes, **gpus):
        pools = [Pool(pool, "cuda", size, True) for pool, size in gpus.items()]
        node = Node(name, name, (*pools, Pool(memory_bytes=memory_bytes)))
        self.hosts[node] = Host(node, self, self)

    def gateway(self, **wishes):
        return Placement(self, Wishes(**wishes), random.Random(next(self.seeds)))

    async def layouts(self):
        running = (await Survey.take(self)).running()
        return sorted((d.blueprint.model.name, d.blueprint.plan.context, len(d.blueprint.plan.stages)) for d in running)

    def nodes(self):
        return list(self.hosts)

    def speed(self):
        return Speed(self.rates)

    def peer(self, node_id, name):
        if host := next((host for node, host in self.hosts.items() if node.id == node_id), None):
            return host
        raise Failure(Kind.PLAN_LOST, f"{name} is gone")

    def transfers(self):
        return ()

    async def inspect(self, model):
        await asyncio.sleep(0.01)
        return Holding(DIGESTS)

    @asynccontextmanager
    async def worker(self, blueprint, share, on_layer):
        self.loads.append(blueprint.model.name)
        if share.memory_bytes > (free_bytes := self.really_free.get(share.pool, share.memory_bytes)):
            raise OutOfMemory("It ran out of memory.", free_bytes if self.tells_free else None)
        yield self

    async def forward(self, step):
        await asyncio.sleep(0.001)
        if self.broken_steps:
            self.broken_steps -= 1
            raise Failure(Kind.INTERNAL, "a bad step")
        return step

    async def sample(self, step, draws):
        return [[Token(len(draw.tokens))] for draw in draws]

    async def watch(self):
        await asyncio.Future()


@pytest.fixture
async def home():
    home = Home()
    yield home
    for host in home.hosts.values():
        await host.vacate()
    assert not any(status.leases for status in (await Survey.take(home)).statuses.values())


def stream(gateway, name, length=4):
    return tokens_of(gateway, demand(name), TokenRequest((0,), 1, length, frozenset(), Sampling()))


async def ask(gateway, name):
    return [token.id async for token in stream(gateway, name) if token]


async def test_gateways_that_ask_at_once_share_one_plan(home):
    home.add("a", 3000)
    home.add("b", 3000)
    assert await asyncio.gather(*(ask(home.gateway(), "m") for _ in range(4))) == [[1, 2, 3]] * 4
    assert await home.layouts() == [("m", 1024, 2)] and len(home.loads) == 2


async def test_the_least_recently_used_model_makes_room(home):
    home.add("a", 1400)
    gateway = home.gateway(context=32)
    for name in ("first", "second", "first", "third"):
        await ask(gateway, name)
    assert await home.layouts() == [("first", 32, 1), ("third", 32, 1)]
    assert await ask(gateway, "second") == [1, 2, 3]


async def test_a_model_in_use_is_waited_for(home):
    home.add("a", 4500)
    gateway = home.gateway()
    running = stream(gateway, "first", length=200)
    await anext(running)
    waiting = asyncio.create_task(ask(gateway, "second"))
    assert [token.id async for token in running] == list(range(1, 200))
    assert await waiting == [1, 2, 3] and home.loads == ["first", "second"]


async def test_a_node_that_joins_restores_a_shortened_context_but_not_a_chosen_one(home):
    home.add("a", 2500)
    await ask(gateway := home.gateway(), "m")
    assert await home.layouts() == [("m", 512, 1)]
    home.add("b", 2500)
    await ask(gateway, "m")
    assert await home.layouts() == [("m", 1024, 2)]
    await ask(home.gateway(context=64), "short")
    await ask(gateway, "short")
    assert ("short", 64, 1) in await home.layouts()
    await ask(home.gateway(context=128), "short")
    assert ("short", 128, 1) in await home.layouts()
    longer = TokenRequest((0,) * 100, 100, 101, frozenset(), Sampling())  # for a gateway that knew the shorter plan
    assert [token.id async for token in tokens_of(gateway, demand("short"), longer) if token] == [100]


async def test_the_latest_switch_decides_whether_a_model_is_spread_on_every_node(home):
    home.add("a", 9000)
    home.add("b", 9000)
    gateways = home.gateway(spread=True), home.gateway()
    for gateway, spread in [(0, False), (1, True), (1, False), (0, True)]:
        await gateways[gateway].switch(demand("m").model, spread)
        for asker in (gateways[gateway], *gateways, home.gateway(spread=not spread)):
            assert await ask(asker, "m") == [1, 2, 3]
            assert await home.layouts() == [("m", 1024, 1 + spread)]


async def test_a_node_that_missed_the_survey_gets_its_share_later(home, monkeypatch):
    async def silent():
        raise Failure(Kind.PLAN_LOST, "no answer in time")

    home.add("a", 5000)
    home.add("b", 5000)
    with monkeypatch.context() as patch:
        patch.setattr(home.peer("b", "b"), "status", silent)
        await ask(gateway := home.gateway(spread=True), "m")
    assert await home.layouts() == [("m", 1024, 1)]
    await ask(gateway, "m")
    assert await home.layouts() == [("m", 1024, 2)]


async def test_an_answer_that_outgrows_the_survivors_context_ends_with_the_lost_nodes_name(home):
    home.add("a", 2500)
    home.add("b", 2400)
    count = 0
    with pytest.raises(Failure, match=r"^b left the cluster.*only 512 tokens"):
        async for token in stream(home.gateway(), "m", length=1000):
            count += bool(token)
            assert not (token and token.finish)
            if count == 3:
                await home.hosts.pop(home.nodes()[1]).vacate()
    assert count == 511


async def test_a_lost_node_is_still_named_when_the_plan_without_it_fails_too(home):
    home.add("a", 9000)
    home.add("b", 8000)
    await ask(gateway := home.gateway(spread=True), "m")
    home.really_free["cpu"] = 10
    await home.hosts.pop(next(node for node in home.hosts if node.name == "b")).vacate()
    with pytest.raises(Failure, match=r"b left the cluster.*ran out of memory"):
        await ask(gateway, "m")


async def test_a_much_faster_node_takes_an_idle_model_over(home, monkeypatch):
    def add(name, bytes_per_s):
        home.add(name, 9000)
        monkeypatch.setattr(home.peer(name, name), "_directory", Measured(bytes_per_s))

    class Measured:
        def __init__(self, bytes_per_s):
            self.nodes, self.peer, self.speed = home.nodes, home.peer, lambda: Speed({"cpu": bytes_per_s})

    async def driver():
        await ask(gateway, "m")
        return (await Survey.take(home)).running()[0].blueprint.driver_id

    gateway = home.gateway()
    for name, bytes_per_s, expected in [("a", 1000, "a"), ("b", 1200, "a"), ("c", 3000, "c")]:
        add(name, bytes_per_s)
        assert await driver() == expected


async def test_a_failed_step_fails_only_its_requests(home):
    home.add("a", 3000)
    home.add("b", 3000)
    await ask(gateway := home.gateway(), "m")
    home.broken_steps = 1
    with pytest.raises(Failure, match="On a: a bad step"):
        await ask(gateway, "m")
    assert await ask(gateway, "m") == [1, 2, 3] and len(home.loads) == 2


async def test_a_lease_that_no_driver_takes_up_expires(home, monkeypatch):
    monkeypatch.setattr(stage, "LEASE_S", 0.05)
    home.add("a", 4500)
    decision = decide(
        "orphan", demand("m"), Wishes(), await Survey.take(home), dict.fromkeys(home.nodes(), Holding(DIGESTS))
    )
    await home.peer("a", "a").reserve(decision.blueprint)
    monkeypatch.undo()
    assert await ask(home.gateway(), "other") == [1, 2, 3]


async def test_a_lease_ends_when_its_driver_leaves(home, monkeypatch):
    monkeypatch.setattr(stage, "LEASE_S", 3600)
    home.add("a", 3000)
    home.add("b", 2900)
    decision = decide(
        "orphan", demand("m"), Wishes(), await Survey.take(home), dict.fromkeys(home.nodes(), Holding(DIGESTS))
    )
    await home.peer("b", "b").reserve(decision.blueprint)
    await asyncio.sleep(0)
    del home.hosts[home.nodes()[0]]
    assert await ask(home.gateway(), "m") == [1, 2, 3]


@pytest.mark.parametrize(("memory_bytes", "draft"), [(9000, None), (20_000, "small")])
async def test_a_draft_model_takes_only_spare_memory_and_is_counted(home, memory_bytes, draft):
    home.add("a", memory_bytes)
    blueprint = await home.gateway().place(replace(demand("m"), draft=demand("small")))
    assert (blueprint.draft and blueprint.draft.name, blueprint.plan.context) == (draft, 1024)
    assert blueprint.plan.stages[0].memory_bytes == 400 + 4 * blueprint.plan.kv_tokens + (4496 if draft else 0)
    assert ("lacks the memory for the draft" in blueprint.plan.reason) == (draft is None)
    assert codec.read_blueprint(codec.write_blueprint(blueprint)) == blueprint


async def test_stages_work_at_the_same_time(home, monkeypatch):
    async def forward(step):
        busy.append(step)
        overlaps.append((len(busy), step.rows))
        await asyncio.sleep(0.005)
        busy.remove(step)
        return step

    busy, overlaps = [], []
    home.add("a", 9000)
    home.add("b", 9000)
    await ask(gateway := home.gateway(spread=True), "m")
    monkeypatch.setattr(home, "forward", forward)
    long = TokenRequest(tuple(range(640)), 640, 641, frozenset(), Sampling())
    assert [token.id async for token in tokens_of(gateway, demand("m"), long) if token] == [640]
    assert (2, 64) in overlaps

    async def stream_to_its_end():
        return [token async for token in stream(gateway, "m", length=20)]

    await asyncio.gather(*(stream_to_its_end() for _ in range(6)))
    assert (2, 3) in overlaps


async def pools_of(home, name):
    (plan,) = (d.blueprint.plan for d in (await Survey.take(home)).running() if d.blueprint.model.name == name)
    return [(stage.pool, len(stage.layers)) for stage in plan.stages]


@pytest.mark.parametrize("tells_free", [True, False])
async def test_a_gpu_that_runs_out_of_memory_gets_less_for_a_while(home, monkeypatch, tells_free):
    home.add("a", 20_000, gpu=5000)
    home.rates, home.really_free, home.tells_free = {"gpu": 1e5, "cpu": 1e3}, {"gpu": 2600}, tells_free
    gateway = home.gateway()
    assert await ask(gateway, "m") == [1, 2, 3]
    assert await pools_of(home, "m") == [("gpu", 2), ("cpu", 2)] and len(home.loads) == 3
    (status,) = (await Survey.take(home)).statuses.values()
    assert codec.read_status(codec.write_status(status)) == status and status.ceilings["gpu"] < 2600

    home.really_free, loop = {}, asyncio.get_running_loop()
    monkeypatch.setattr(
        shortages, "asyncio", SimpleNamespace(get_running_loop=lambda: SimpleNamespace(time=lambda: loop.time() + 601))
    )
    await gateway.tend(demand("m"))
    assert await pools_of(home, "m") == [("gpu", 4)]


async def test_memory_that_runs_out_in_the_head_though_it_seems_free_is_given_up_in_time(home, monkeypatch):
    async def sample(step, draws):
        if (await pools_of(home, "m"))[0] > ("gpu", 1):
            raise OutOfMemory("It ran out of memory.", 5000)
        return [[Token(len(draw.tokens))] for draw in draws]

    home.add("a", 20_000, gpu=5000)
    home.rates = {"gpu": 1e5, "cpu": 1e3}
    monkeypatch.setattr(home, "sample", sample)
    assert await ask(home.gateway(), "m") == [1, 2, 3] and await pools_of(home, "m") == [("gpu", 1), ("cpu", 3)]


async def test_a_context_that_pushes_layers_off_the_gpu_is_pointed_out(home):
    home.add("a", 200_000, gpu=40_000)
    home.rates, long = {"gpu": 1e5, "cpu": 1e3}, replace(demand("m").costs, max_context=32_768)
    assert "--context 8192 would be" in (await home.gateway().place(replace(demand("m"), costs=long))).plan.reason


async def test_a_model_that_fits_no_more_is_refused_with_the_pool_that_ran_out(home):
    home.add("a", 10, gpu=5000)
    home.really_free = {"gpu": 500}
    with pytest.raises(Failure, match=r"does not fit.*a \(gpu\) ran out of memory"):
        await ask(home.gateway(), "m")


@pytest.mark.parametrize(("gpu_rate", "running"), [(1e5, ["second"]), (2e3, ["first", "second"])])
async def test_an_idle_model_gives_up_a_much_faster_gpu(home, gpu_rate, running):
    home.add("a", 20_000, gpu=5000)
    home.rates = {"gpu": gpu_rate, "cpu": 1e3}
    for name in ("first", "second"):
        await ask(home.gateway(), name)
    assert [name for name, *_ in await home.layouts()] == running
    assert await pools_of(home, running[0]) == [("gpu", 4)]


def test_a_step_crosses_the_wire_whole():
    segments, ops = (Segment(3, 5, (1, 2), (7,), 1, "adapter"),), (StateOp(StateAction.RESTORE, 3, 9),)
    hop = Hop(
        "plan",
        2,
        Step(8, segments, {"a": Tensor("bf16", (2, 1), b"abcd"), "b": Tensor("f32", (0,), b"")}, ops),
        "e",
        (0.5,),
    )
    message = codec.write_hop(hop)
    assert codec.read_hop(type(message).FromString(message.SerializeToString())) == hop
