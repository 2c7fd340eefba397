"""Nodes that `demo`, `chat` and `bench` run for themselves, on loopback, for as long as they last."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from api.errors import Failure, Kind
from node.cli import config
from node.cli.client import Client
from node.cli.options import as_failures, variable_of
from node.lifeline import python_module
from node.settings import LAYERS, ModelSettings

_STOP_S = 15
# The user's other options describe their own node, and would pull these into its cluster or onto its ports.
_INHERITED = (
    "backend",
    "disk-cache",
    "draft",
    "memory",
    "threads",
    "context",
    "models-dir",
    "layers-dir",
    "sources",
    "offline",
    "lora",
    "alias",
    "chat-template",
    "trust-remote-code",
)
_VARIABLES = {*map(variable_of, _INHERITED), "HEARTH_CACHE_DIR", "HEARTH_ISA"}


def locate(models: Sequence[str]) -> tuple[list[str], list[Path]]:
    """The names by which a node knows these, and the files and folders that any of them are."""
    from node.models.options import ModelOptions

    with as_failures():
        options = ModelOptions.of(ModelSettings(models))
    return list(map(str, options.preload)), list(options.library.named.values())


@contextmanager
def child_node(state_dir: Path, arguments: Sequence[str], cluster_key: str | None = None) -> Iterator[Client]:
    environment = {k: v for k, v in os.environ.items() if not k.startswith("HEARTH_") or k in _VARIABLES}
    environment["HEARTH_CONFIG"] = os.devnull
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
        *config.start_arguments(_INHERITED),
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
    state_dir: Path, model: str | None, offline: bool, layers_dir: Path | None = None, places: Sequence[Path] = ()
) -> Iterator[tuple[Client, str | None]]:
    """The running node or else a temporary one, and the name by which it knows the model."""
    if client := Client.find(state_dir):
        yield client, model
        return
    names, own_place = locate([model] if model else [])
    configured = config.of_start("model")
    places = [*places, *(locate(configured)[1] if isinstance(configured, list) else ())]
    if not (layers_dir or config.of_start("layers-dir")):
        layers_dir = state_dir / LAYERS  # not the temporary folder, so that a download resumes
    arguments = [
        "--no-api",
        *([f"--layers-dir={layers_dir}"] if layers_dir else []),
        *(f"--models-dir={place}" for place in places if place.exists()),
        *(["--offline"] * offline),
        *(["--model", model] if model and own_place else []),
    ]
    with tempfile.TemporaryDirectory(prefix="hearth-node-") as folder, child_node(Path(folder), arguments) as client:
        yield client, names[0] if model else None
