"""Nodes that `demo`, `chat` and `bench` run for themselves, on loopback, for as long as they last."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from api.errors import Failure, Kind
from node.cli.client import Client
from node.cli.options import as_failures
from node.lifeline import python_module
from node.settings import LAYERS, ModelSettings

_STOP_S = 15
# The user's other HEARTH_ variables describe their own node, and would pull these into its cluster or onto its ports.
_INHERITED = (
    "HEARTH_BACKEND",
    "HEARTH_CACHE_DIR",
    "HEARTH_DISK_CACHE",
    "HEARTH_DRAFT",
    "HEARTH_ISA",
    "HEARTH_MEMORY",
    "HEARTH_THREADS",
    "HEARTH_CONTEXT",
    "HEARTH_MODELS_DIR",
    "HEARTH_LAYERS_DIR",
    "HEARTH_SOURCES",
    "HEARTH_LORA",
    "HEARTH_ALIAS",
    "HEARTH_CHAT_TEMPLATE",
    "HEARTH_TRUST_REMOTE_CODE",
)


@contextmanager
def child_node(state_dir: Path, arguments: Sequence[str], cluster_key: str | None = None) -> Iterator[Client]:
    environment = {k: v for k, v in os.environ.items() if not k.startswith("HEARTH_") or k in _INHERITED}
    if cluster_key:
        environment["HEARTH_CLUSTER_KEY"] = cluster_key  # arguments are visible to every user
    command = [
        *python_module("node.cli"),
        "start",
        "--supervised",
        "--interface",
        "lo",
        "--no-mdns",
        "--peer-port",
        "0",
    ]
    before = Client.find(state_dir)
    process = subprocess.Popen(
        [*command, "--state-dir", str(state_dir), *arguments], stdin=subprocess.PIPE, env=environment, process_group=0
    )
    try:
        while not (client := Client.find(state_dir)) or (before and client.path == before.path):
            if process.poll() is not None:
                raise Failure(Kind.UNAVAILABLE, "A node could not start; its reason is above.")
            time.sleep(0.05)
        yield client
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_S)
        process.kill()
        process.wait()


@contextmanager
def some_node(
    state_dir: Path, model: str | None, offline: bool, layers_dir: Path | None = None
) -> Iterator[tuple[Client, str | None]]:
    """The running node or else a temporary one, and the name by which it knows the model."""
    if client := Client.find(state_dir):
        yield client, model
        return
    from node.models.options import ModelOptions

    with as_failures():
        options = ModelOptions.of(ModelSettings([model] if model else []))
    arguments = [
        "--no-api",
        f"--layers-dir={layers_dir or os.environ.get('HEARTH_LAYERS_DIR') or state_dir / LAYERS}",  # so that it resumes
        *(["--offline"] * offline),
        *(["--model", model] if model and options.library.named else []),
    ]
    with tempfile.TemporaryDirectory(prefix="hearth-node-") as folder, child_node(Path(folder), arguments) as client:
        yield client, str(options.preload[0]) if model else None
