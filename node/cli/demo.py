"""`node demo`."""

import logging
import os
import secrets
import signal
import sys
import time
import webbrowser
from contextlib import ExitStack, suppress
from typing import Annotated

from api.errors import Failure, Kind
from node.cli.children import child_node
from node.cli.client import Client, Json
from node.cli.options import DEFAULT_STATE_DIR, OfflineOption, StateDirOption, as_failures, option
from node.settings import STARTER_MODEL
from node.terminal import log_to_terminal, members_line, model_lines, say


def demo(
    nodes: Annotated[int, option("--nodes", "How many nodes.", min=1, max=16, metavar="N")] = 3,
    model: Annotated[str, option("--model", "A Hub id or a folder.", metavar="M")] = STARTER_MODEL,
    api_port: Annotated[
        int | None, option("--api-port", "Default: 8415, or the next that is free.", min=0, max=65535, metavar="PORT")
    ] = None,
    offline: OfflineOption = False,
    state_dir: StateDirOption = DEFAULT_STATE_DIR,
) -> None:
    """Run a real cluster on this machine alone, with a small model spread over it.

    Example: node demo --nodes 2
    """
    from node.resources import offered_bytes, probe_memory

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        name, folders = _fetch(model, offline)
        say(f"Starting {nodes} nodes on loopback...")
        key = secrets.token_hex(16)  # its own, so that the demo stays out of the user's real cluster
        shared = ["--memory", str(offered_bytes(None, probe_memory()) // nodes), "--spread", "--offline"]
        peers: list[str] = []
        clients = []
        for number in range(nodes, 0, -1):  # the last to start has the page, and meets all the others at once
            page = ["--model", name, *([] if api_port is None else ["--api-port", str(api_port)])]
            arguments = [
                *shared,
                *folders,
                *peers,
                "--name",
                f"demo-{number}",
                *(page if number == 1 else ["--no-api"]),
            ]
            client = stack.enter_context(child_node(state_dir, arguments, key))
            clients.append(client)
            about = client.call("/control/about")
            peers += ["--peer", about["peers"][0]]
        cluster = _when_ready(clients, name)
        say("\n".join([members_line(cluster), *model_lines(cluster)]))
        say(f"Chat:    {about['urls'][0]}\nAPI:     {about['urls'][0]}/v1\nCtrl-C stops the demo.")
        if sys.stdout.isatty() and _has_desktop():
            webbrowser.open(about["urls"][0])
        while True:
            signal.pause()


def _fetch(model: str, offline: bool) -> tuple[str, list[str]]:
    """Download once, here, where the progress bar is seen. Returns the model's name and the options that find it."""
    import asyncio

    from node.catalog import Catalog
    from node.named_models import hub_is_off, named_models

    log_to_terminal(logging.INFO)
    with as_failures():
        (name,), library = named_models([model])
        asyncio.run(Catalog(library, offline or hub_is_off(), fetch_for_peers=False).open(name))
    return str(name), [f"--models-dir={folder.parent}" for folder in library.named.values()]


def _when_ready(clients: list[Client], name: str) -> Json:
    say(f"Loading {name}. The first time, its kernels are compiled for this CPU as well...")
    while True:
        *_, cluster = (client.call("/cluster") for client in clients)  # which fails if any node has died
        model = next((model for model in cluster["models"] if model["id"] == name), None)
        if model and len(cluster["nodes"]) == len(clients):
            if model["state"] == "failed":
                raise Failure(Kind.UNAVAILABLE, model["reason"])
            if model["state"] == "ready":
                return cluster
        time.sleep(0.2)


def _has_desktop() -> bool:
    """Without one, `webbrowser` would take over the terminal with a text browser."""
    return sys.platform == "darwin" or any(name in os.environ for name in ("DISPLAY", "WAYLAND_DISPLAY"))
