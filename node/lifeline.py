"""Child processes that cannot outlive their parent, even a killed one: they hold the reading end of its pipe."""

import os
import sys
import threading
from collections.abc import Callable


def python_module(name: str) -> list[str]:
    """The command that runs one of our modules. -P keeps a folder in the user's directory from posing as ours."""
    return [sys.executable, "-P", "-m", name]


def when_parent_ends(action: Callable[[], object]) -> None:
    """For a child whose standard input is a pipe from its parent."""

    def watch() -> None:
        while os.read(0, 1):
            pass
        action()

    threading.Thread(target=watch, daemon=True).start()
