"""Who may call: the Host, Origin and API key checks."""

import hmac
import ipaddress
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

from aiohttp import web

from api.errors import Failure, Kind

# Nobody on the internet can make a name under these point at this machine.
_HOME_SUFFIXES = (".local", ".localhost", ".localdomain", ".lan", ".home", ".home.arpa", ".internal")
_PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Real-IP")


@dataclass(frozen=True)
class Guard:
    api_key: str | None
    origins: frozenset[str] = frozenset()  # beside the node's own; "*" is any
    private: bool = False  # only the node's owner can reach it

    def check_browser(self, request: web.Request) -> None:
        """Keep out other sites' pages in the owner's browser, whether they come openly or by DNS rebinding."""
        host, origin = request.headers.get("Host", ""), request.headers.get("Origin")
        if not self._is_our_name(_hostname(f"//{host}")):
            raise Failure(
                Kind.FORBIDDEN,
                f"This node does not answer to the name {host!r}. "
                "Use its IP address, or start it with --allow-origin http://THAT-NAME.",
            )
        if origin is not None and origin.lower().partition("://")[2] != host.lower() and not self.lists(origin):
            raise Failure(
                Kind.FORBIDDEN,
                f"Pages from {origin!r} may not use this node. To let them, start it with --allow-origin.",
            )

    def lists(self, origin: str) -> bool:
        return "*" in self.origins or origin.lower() in self.origins

    def admits(self, request: web.Request) -> bool:
        return self.api_key is None or self.knows(request)

    def knows(self, request: web.Request) -> bool:
        """Whether it is from the owner or has the key, and is not just let in for want of one."""
        if self.private or _is_local(request):
            return True
        if self.api_key is None:
            return False
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        offered = (bearer.strip() if scheme.lower() == "bearer" else "", request.headers.get("X-Api-Key", ""))
        return any(hmac.compare_digest(key.encode(errors="replace"), self.api_key.encode()) for key in offered)

    def _is_our_name(self, name: str) -> bool:
        named = {socket.gethostname().lower(), *map(_hostname, self.origins)}
        return bool(name) and (
            "." not in name or name.endswith(_HOME_SUFFIXES) or name in named or _ip(name) is not None
        )


GUARD = web.AppKey("guard", Guard)


def _is_local(request: web.Request) -> bool:
    """A reverse proxy on this machine connects from loopback on behalf of others."""
    caller = _ip(request.remote or "")
    return caller is not None and caller.is_loopback and not any(name in request.headers for name in _PROXY_HEADERS)


def _hostname(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "").rstrip(".")
    except ValueError:
        return ""


def _ip(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None
