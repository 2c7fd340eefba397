"""A home network that touches nothing real: hosts in network namespaces, and their bridge in one more."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


def firewall(namespace, rules):
    """Replaces the rules for what comes in."""
    if not shutil.which("nft"):
        pytest.skip("needs nftables")
    script = f"flush ruleset\ntable inet test {{\nchain in {{\ntype filter hook input priority 0; {rules}\n}}\n}}\n"
    subprocess.run(["ip", "netns", "exec", namespace, "nft", "-f", "-"], input=script, text=True, check=True)


@contextmanager
def home_network(hosts):
    """Yields each host's namespace and address."""
    switch, names = f"hearth{os.getpid()}-switch", [f"hearth{os.getpid()}-{index}" for index in range(hosts)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", switch], capture_output=True).returncode:
        pytest.skip("network namespaces need Linux, iproute2 and root")
    try:
        ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge", "mcast_snooping", "0")
        for index, name in enumerate(names):
            ip("netns", "add", name)
            ip("-n", switch, "link", "add", f"port{index}", "type", "veth", "peer", "name", "eth0", "netns", name)
            ip("-n", switch, "link", "set", f"port{index}", "master", "bridge0", "up")
            ip("-n", name, "address", "add", f"10.77.0.{index + 1}/24", "dev", "eth0")
            for interface in ("lo", "eth0"):
                ip("-n", name, "link", "set", interface, "up")
        yield [(name, f"10.77.0.{index + 1}") for index, name in enumerate(names)]
    finally:
        for name in [*names, switch]:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)
