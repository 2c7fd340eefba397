"""`node chat`."""

import sys
from contextlib import suppress
from itertools import chain, islice
from typing import Annotated

import typer

from api.errors import Failure, Kind
from node.cli.children import some_node
from node.cli.client import Client, Json
from node.cli.options import DEFAULT_STATE_DIR, OfflineOption, StateDirOption, option
from node.cli.progress import showing_downloads
from node.settings import STARTER_MODEL
from node.terminal import plain, say

_TEMPERATURE = 0.6  # the API's own default, 1, makes small models ramble


def chat(
    model: Annotated[str | None, typer.Argument(help="Default: the loaded model, else one on disk.")] = None,
    prompt: Annotated[str | None, option("--prompt", "Answer this and exit.", "-p")] = None,
    offline: OfflineOption = False,
    state_dir: StateDirOption = DEFAULT_STATE_DIR,
) -> None:
    """Chat in the terminal. If no node is running, a temporary one is started on loopback.

    Example: node chat HuggingFaceTB/SmolLM2-360M-Instruct:q8 -p "Why is the sky blue?"
    """
    with some_node(state_dir, model, offline) as (client, name):
        if name is None and all(entry.get("embedding") for entry in client.call("/v1/models")["data"]):
            name = STARTER_MODEL
            _note(f"No model is on this machine yet; asking for {name}.")
        if prompt is None and sys.stdin.isatty():
            _converse(client, name)
        else:
            _answer(client, name, [{"role": "user", "content": sys.stdin.read() if prompt is None else prompt}])


def _converse(client: Client, model: str | None) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and history)
    _note("Ctrl-C stops an answer, /new starts afresh, and Ctrl-D leaves.")
    messages: list[Json] = []
    while True:
        try:
            line = input("\nYou: ").strip()
        except (EOFError, KeyboardInterrupt):
            say()
            return
        if line == "/new":
            messages = []
        elif line:
            question = {"role": "user", "content": line}
            try:
                model, text = _answer(client, model, [*messages, question])
                messages += [question, {"role": "assistant", "content": text}]
            except KeyboardInterrupt:
                _note("\nStopped; that exchange is left out of the conversation.")
            except Failure as failure:
                _note(failure.message + (" Type /new to start afresh." if failure.kind is Kind.TOO_LONG else ""))


def _answer(client: Client, model: str | None, messages: list[Json]) -> tuple[str | None, str]:
    """Print the answer as it comes. Returns the model that gave it, and its text."""
    text = ""
    chunks = client.stream("/v1/chat/completions", {"model": model, "messages": messages, "temperature": _TEMPERATURE})
    with showing_downloads(client):
        first = list(islice(chunks, 1))
    for chunk in chain(first, chunks):
        model, piece = chunk["model"], chunk["choices"][0]["delta"].get("content", "")
        if "warning" in chunk and len(messages) == 1:
            _note(chunk["warning"])
        say(piece, end="")
        text += piece
    say()
    return model, text


def _note(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)
