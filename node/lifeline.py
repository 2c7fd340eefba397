"""Child processes that cannot outlive their parent, even a killed one: they hold the reading end of its pipe."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress


def python_module(name: str) -> list[str]:
    """The command that runs one of our modules. -P keeps a folder in the user's directory from posing as ours."""
    return [sys.executable, "-P", "-m", name]


async def output_of(module: str, *arguments: str) -> bytes:
    """Of a short-lived child. Nothing, if it failed."""
    import asyncio  # which the quick commands that come through here should not pay for

    command = [*python_module(module), *arguments]
    child = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE, process_group=0)
    try:
        output, _ = await child.communicate()
    finally:
        with suppress(ProcessLookupError):
            child.kill()
        await child.wait()
    return b"" if child.returncode else output


def when_parent_ends(action: Callable[[], object]) -> None:
    """For a child whose standard input is a pipe from its parent."""

    def watch() -> None:
        while os.read(0, 1):
            pass
        action()

    threading.Thread(target=watch, daemon=True).start()
