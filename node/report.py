"""What a running node prints: what a person needs next, and then each change."""

import asyncio
import sys
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import quote

import segno

from api.service import Service
from networking.membership import NOT_PAIRED
from node.hardware import Offer
from node.terminal import PAIRING_HINT, Milestones, may_show_keys, members_line, model_lines, nearby_lines, say

_LOOK_EVERY_S = 1
_ALONE_NOTICE_S = 15


def print_welcome(
    name: str, offer: Offer, urls: Sequence[str], api_key: str | None, peers: Sequence[str], is_open: bool
) -> None:
    """The first of `urls` is for this machine, and any others are for the rest of the home."""
    say(f"Hearth node {name} is running. Ctrl-C stops it.")
    say(f"Backend: {offer.describe()} {offer.remedy}".rstrip())
    if urls:
        say(f"Chat:    {'  '.join(urls)}")
        say(f"API:     {urls[-1]}/v1")
        if api_key and not may_show_keys():
            say("API key: left out of this log; `node status` shows it")
        elif api_key:
            say(f"API key: {api_key}  (for other devices; this one needs none)")
        else:
            say("API key: none, so anyone who can reach this machine can use it")
    say(f"Peers:   {'  '.join(peers)}")
    if len(urls) > 1 and sys.stdout.isatty():
        say("Scan to chat from a phone:")
        segno.make_qr(f"{urls[1]}/#key={quote(api_key or '', safe='')}").terminal(compact=True, border=2)
    say(
        "This cluster is open: anyone on this network can join it, use it and read its prompts."
        if is_open
        else PAIRING_HINT
    )


async def print_changes(service: Service) -> None:
    with suppress(OSError):  # nobody reads the output any more, which is no reason to stop serving
        await _print_changes(service)


async def _print_changes(service: Service) -> None:
    shown, milestones = list[str](), Milestones()
    alone_until: float | None = asyncio.get_running_loop().time() + _ALONE_NOTICE_S
    while True:
        cluster = await service.cluster()
        lines = [members_line(cluster), *nearby_lines(cluster), *model_lines(cluster)]
        news = [line for line in lines if line not in shown]
        for line in [*news, *milestones.lines(cluster["downloads"])]:
            say(line)
        if any(line.endswith(NOT_PAIRED) for line in news):
            say("To pair: run `node invite` on a device in the cluster, then `node join CODE` on the new one.")
        if len(cluster["nodes"]) > 1 or cluster["nearby"]:
            alone_until = None
        elif alone_until and asyncio.get_running_loop().time() > alone_until:
            say("Nearby:  nobody. If another node runs, multicast may be blocked: name it with --peer HOST:PORT.")
            say("`node doctor` says more.")
            alone_until = None
        shown = lines
        await asyncio.sleep(_LOOK_EVERY_S)
