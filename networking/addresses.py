"""This machine's interfaces and ports, and other machines' addresses."""

import errno
import ipaddress
import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

import psutil

from networking.errors import NetworkError

DEFAULT_PEER_PORT = 8416
LOOPBACK = "127.0.0.1"
_PORTS_TRIED = 100


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        try:
            parts = urlsplit(f"//{text.strip()}")
            if parts.hostname and not parts.path and parts.port != 0:
                return cls(parts.hostname, parts.port or DEFAULT_PEER_PORT)
        except ValueError:
            pass
        raise NetworkError(f"{text!r} is not an address. Write HOST:PORT, such as 192.168.1.20:{DEFAULT_PEER_PORT}.")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class Scope:
    """The part of the network that a node may use."""

    hosts: tuple[str, ...]  # this machine's addresses in it, IPv4 first
    confined: bool

    @classmethod
    def of(cls, interfaces: Sequence[str]) -> "Scope":
        known = _interfaces()
        if not interfaces:
            return cls(_in_order(host for hosts in known.values() for host in hosts), confined=False)
        hosts = []
        for name in ("lo" if name == "lo0" else name for name in interfaces):
            if not known.get(name):
                usable = ", ".join(name for name, hosts in known.items() if hosts)
                raise NetworkError(f"No interface called {name!r} is up with an address. Use one of: {usable}.")
            # A confined node binds each address, and anew when one changes. IPv6 addresses do so daily, for privacy.
            hosts += [host for host in known[name] if ":" not in host or is_loopback(host)] or known[name]
        return cls(_in_order(hosts), confined=True)

    @property
    def listen_hosts(self) -> tuple[str, ...]:
        return self.hosts if self.confined else ("0.0.0.0", *filter(_can_bind, ["::"]))

    @property
    def public_hosts(self) -> tuple[str, ...]:
        """The addresses to tell others. Loopback would lead another machine to itself."""
        others = tuple(host for host in self.hosts if not is_loopback(host))
        return others or tuple(host for host in self.hosts if ":" not in host) or self.hosts

    def may_dial(self, host: str) -> bool:
        """A node confined to loopback sends nothing off this machine, whatever it is told."""
        return is_loopback(host) or not (self.confined and all(map(is_loopback, self.hosts)))


def _interfaces() -> dict[str, list[str]]:
    """Link-local IPv6 addresses are left out: they mean nothing without the other machine's name for the link."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    return {
        "lo" if name == "lo0" else name: [
            entry.address
            for entry in entries
            if entry.family == socket.AF_INET
            or (entry.family == socket.AF_INET6 and not entry.address.startswith("fe80") and _can_bind(entry.address))
        ]
        for name, entries in psutil.net_if_addrs().items()
        if name in up
    }


def _in_order(hosts: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(dict.fromkeys(hosts), key=lambda host: ":" in host))


def _can_bind(host: str) -> bool:
    """Not where IPv6 is off, nor while an address is still checked for duplicates."""
    with suppress(OSError), socket.socket(socket.AF_INET6) as probe:
        probe.bind((host, 0))
        return True
    return False


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def listen(hosts: Sequence[str], chosen: int | None, default: int, option: str) -> list[socket.socket]:
    """Listening sockets on one port. A taken default moves on to a free port; a taken choice is an error."""
    for port in [chosen] if chosen is not None else [*range(default, min(default + _PORTS_TRIED, 2**16)), 0]:
        sockets: list[socket.socket] = []
        try:
            for host in hosts:
                _refuse_overlap(host, port)
                sockets.append(socket.create_server((host, port), family=_family(host)))
                port = sockets[0].getsockname()[1]
        except OSError as error:
            for opened in sockets:
                opened.close()
            cause = "it is in use" if error.errno == errno.EADDRINUSE else error.strerror
            problem = f"Cannot listen on port {port}: {cause}. Choose another with {option}, or leave the option out."
        else:
            return sockets
    raise NetworkError(problem)


def _refuse_overlap(host: str, port: int) -> None:
    """macOS lets one program listen on a port at 127.0.0.1 and another at 0.0.0.0; connecting shows the clash."""
    if port and not psutil.LINUX and ":" not in host:
        with socket.socket() as probe:
            if probe.connect_ex((LOOPBACK if host == "0.0.0.0" else host, port)) == 0:
                raise OSError(errno.EADDRINUSE, "in use")
