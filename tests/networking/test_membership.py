import asyncio
import socket
from contextlib import AsyncExitStack

import grpc
import pytest

from networking.addresses import Address, Scope, listen
from networking.channels import open_channel
from networking.errors import NetworkError
from networking.membership import NOT_PAIRED
from networking.network import connect
from networking.trust import TLS_NAME, ClusterKey
from networking.version import WIRE_VERSION
from networking.wire.peer_pb2 import Hello
from networking.wire.peer_pb2_grpc import MembershipStub
from tests.support.nodes import free_port

KEY, LO = ClusterKey.generate(), Scope.of(["lo"])


def network(name, *peers, key=KEY, port=0, mdns=False, version=WIRE_VERSION, run=None):
    hello = Hello(wire_version=version, id=name, name=name, run=run or name)
    return connect(hello, key, LO, port, [Address("127.0.0.1", peer) for peer in peers], mdns, lambda server: None)


async def until(condition):
    async with asyncio.timeout(30):
        while not (result := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    return result


async def test_one_address_is_enough_even_if_its_node_starts_last_and_leaves_first():
    port = free_port()
    async with network("b", port) as b, network("c", port) as c:
        assert "does not answer" in (await until(b.membership.outsiders))[0].reason
        async with network("a", port=port) as a:
            await until(lambda: all(len(node.membership.members) == 2 for node in (a, b, c)))
            assert not b.membership.outsiders()
        await until(lambda: (set(b.membership.members), set(c.membership.members)) == ({"c"}, {"b"}))


async def test_mdns_joins_those_with_the_key_and_shows_the_others_as_nearby():
    async with network("a", mdns=True) as a, network("b", mdns=True), AsyncExitStack() as stranger:
        await stranger.enter_async_context(network("stranger", key=ClusterKey.generate(), mdns=True))

        def strangers():
            return [other.reason for other in a.membership.outsiders() if other.name == "stranger"]

        await until(lambda: a.membership.members and strangers())
        assert set(a.membership.members) == {"b"} and strangers() == [NOT_PAIRED]
        await stranger.aclose()
        await until(lambda: not strangers())


@pytest.mark.parametrize(
    ("name", "difference", "words"),
    [
        ("b", {"version": WIRE_VERSION + 1}, f"wire version {WIRE_VERSION + 1} and this node speaks {WIRE_VERSION}"),
        ("b", {"key": ClusterKey.generate()}, NOT_PAIRED),
        ("a", {"run": "another"}, "state folder is a copy"),
    ],
)
async def test_a_node_that_cannot_be_a_member_is_refused_with_the_reason(name, difference, words):
    async with network(name, **difference) as other, network("a", other.port) as a:
        (outsider,) = await until(a.membership.outsiders)
        assert words in outsider.reason and not a.membership.members and not other.membership.members


async def test_the_server_admits_only_callers_that_hold_the_key():
    async with network("a") as a:
        address, ours, theirs = Address("127.0.0.1", a.port), KEY.certificates, ClusterKey.generate().certificates
        async with open_channel(address, ClusterKey(KEY.secret)) as channel:
            assert (await MembershipStub(channel).Heartbeat(Hello())).id == "a"
        # These callers accept the server, so it is the server that refuses them.
        options = [("grpc.ssl_target_name_override", TLS_NAME), ("grpc.enable_http_proxy", 0)]
        channels = [
            grpc.aio.secure_channel(str(address), grpc.ssl_channel_credentials(ours.authority, *identity), options)
            for identity in ((), (theirs.private_key, theirs.certificate))
        ]
        for channel in [*channels, open_channel(address, None)]:
            async with channel:
                with pytest.raises(grpc.aio.AioRpcError):
                    await MembershipStub(channel).Heartbeat(Hello(), timeout=10)


def test_a_taken_default_port_moves_on_and_a_taken_choice_is_an_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        (moved,) = listen(["127.0.0.1"], None, port, "--api-port")
        with moved:
            assert moved.getsockname()[1] != port
        with pytest.raises(NetworkError, match=f"{port}: it is in use.*--api-port"):
            listen(["127.0.0.1"], port, 1, "--api-port")


def test_addresses():
    assert Address.parse("attic.local") == Address("attic.local", 8416)
    assert str(Address.parse("[::1]:9")) == "[::1]:9"
    for text in ("", "a:b", "a:99999", "http://a:1"):
        with pytest.raises(NetworkError):
            Address.parse(text)
    assert LO.may_dial("127.0.0.2") and not LO.may_dial("192.0.2.1")
