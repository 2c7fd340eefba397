"""Home networks as they really are, and what `node doctor` says of them."""

import json
import shutil
import subprocess
import sys
from unittest import mock

from networking.addresses import Address
from tests.support.hub import stand_in_hub
from tests.support.namespaces import firewall, home_network, ip
from tests.support.nodes import Lab, hearth, wait_for, wait_until_formed


def doctor(node, words):
    def says():
        result = hearth("doctor", "--json", "--state-dir", node.state_dir)
        report = json.loads(result.stdout)
        assert result.returncode == (not report["ok"])
        return next((finding for finding in report["findings"] if words in finding["text"]), None)

    return wait_for(says, f"doctor says {words!r}")


def addresses(node):
    """Of its one peer."""
    return next((other["addresses"] for other in node.cluster()["nodes"][1:]), {})


def test_docker_addresses_an_address_change_and_ipv6_alone(tmp_path):
    with home_network(2) as ((first, _), (second, _)), Lab(tmp_path) as lab:
        for namespace in (first, second):
            ip("-n", namespace, "link", "add", "docker0", "up", "type", "bridge")
            ip(
                "-n",
                namespace,
                "link",
                "add",
                "veth1",
                "up",
                "master",
                "docker0",
                "type",
                "veth",
                "peer",
                "name",
                "veth2",
            )
            ip("-n", namespace, "link", "set", "veth2", "up")
            ip("-n", namespace, "address", "add", "172.17.0.1/16", "dev", "docker0")
        attic, desk = lab.start("attic", namespace=first), lab.start("desk", "--interface", "eth0", namespace=second)
        expected = {"10.77.0.1:8416": "in use", "172.17.0.1:8416": mock.ANY}
        wait_for(lambda: addresses(desk) == expected and addresses(attic), "they meet on the LAN")
        assert doctor(attic, "desk is a member") and hearth("doctor", "--state-dir", attic.state_dir).returncode == 0

        for change in (["10.88.0.1/24", "10.88.0.2/24"], ["fd77::1/64", "fd77::2/64"]):
            for namespace, address in zip((first, second), change, strict=True):
                ip("-n", namespace, "address", "flush", "dev", "eth0", "scope", "global")
                ip("-n", namespace, "address", "add", address, "dev", "eth0", *["nodad"] * (":" in address))
            one, two = (str(Address(address.partition("/")[0], 8416)) for address in change)
            wait_for(
                lambda a=one, b=two: addresses(desk).get(a) == addresses(attic).get(b) == "in use", "they meet again"
            )
            assert len(attic.cluster()["nodes"]) == 2
        fetch = "import urllib.request as r; print(r.build_opener(r.ProxyHandler({})).open('http://[fd77::2]:8415/health').status)"
        assert subprocess.check_output(["ip", "netns", "exec", first, sys.executable, "-c", fetch]) == b"200\n"


def test_blocked_multicast_and_one_way_reachability(tmp_path, tiny):
    with home_network(2) as ((first, address), (second, _)), Lab(tmp_path) as lab:
        firewall(first, "udp dport 5353 drop")
        firewall(second, "udp dport 5353 drop; tcp dport 8416 drop")
        options = ["--models-dir", tiny.parent, "--spread"]
        attic = lab.start("attic", *options, "--memory", "1GB", namespace=first)
        assert f"--peer {address}:8416" in doctor(attic, "multicast does not pass")["remedy"]

        desk = lab.start("desk", *options, "--memory", "2GB", "--peer", address, namespace=second)
        assert "port 8416" in doctor(desk, "attic cannot reach this node")["remedy"]
        assert "port 8416" in doctor(attic, "it reaches this node, which cannot reach it")["remedy"]
        assert desk.command("chat", "tiny:q8", "-p", "Hi") and "without attic, which cannot reach" in desk.command(
            "status"
        )

        firewall(second, "udp dport 5353 drop")
        wait_until_formed([attic, desk])
        wait_for(
            lambda: all((node.state_dir / "nodes/0/peers.json").exists() for node in (attic, desk)), "it is stored"
        )
        assert [attic.stop(), desk.stop()] == [0, 0]
        attic = lab.start("attic", namespace=first)
        assert not doctor(attic, "desk was a member")["problem"]
        wait_until_formed([attic, lab.start("desk", namespace=second)])  # from memory alone


def test_proxy_variables_are_ignored(lab, tiny):
    with stand_in_hub() as proxy:
        env = {f"{kind}_proxy": proxy.url for kind in ("http", "https", "grpc", "all")} | {"no_proxy": ""}
        env |= {name.upper(): value for name, value in env.items()}
        options = ["--no-mdns", "--models-dir", tiny.parent, "--spread"]
        attic = lab.start("attic", *options, env=env)
        port = attic.peer_address.rpartition(":")[2]
        wait_until_formed([attic, lab.start("desk", *options, "--peer", f"localhost:{port}", env=env)])
        assert hearth("chat", "tiny:q8", "-p", "Hi", "--state-dir", attic.state_dir, env=env).returncode == 0
        assert len(attic.layers("tiny:q8")) == 2 and not proxy.asked


def test_a_copied_state_folder_and_leaving(lab):
    assert "No node is running" in hearth("doctor", "--state-dir", lab.folder / "attic").stdout
    attic = lab.start("attic", "--no-mdns", keyed=False)
    assert doctor(attic, "--interface lo keeps this node on this machine")["problem"]
    shutil.copytree(attic.state_dir, lab.folder / "desk", ignore=shutil.ignore_patterns("running.json"))
    desk = lab.start("desk", "--no-mdns", "--peer", attic.peer_address, keyed=False)
    assert "`nodes` folder" in doctor(desk, "it has this node's id")["text"] + doctor(desk, "this node's id")["remedy"]
    desk.stop()
    shutil.rmtree(desk.state_dir / "nodes")
    wait_until_formed([attic, desk := lab.start("desk", "--no-mdns", "--peer", attic.peer_address, keyed=False)])

    before = json.loads((desk.state_dir / "state.json").read_text())
    assert "new cluster key" in desk.command("leave")
    after = json.loads((desk.state_dir / "state.json").read_text())
    assert after["cluster_key"] != before["cluster_key"] and after["api_key"] == before["api_key"]
    wait_for(lambda: len(attic.cluster()["nodes"]) == len(desk.cluster()["nodes"]) == 1, "they part")
    assert "node invite" in doctor(desk, "is not paired")["remedy"]
