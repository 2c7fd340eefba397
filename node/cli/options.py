"""Options that several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import platformdirs
import typer

DEFAULT_STATE_DIR = Path(platformdirs.user_state_dir("hearth"))


def option(flag: str, text: str, *short: str, **more: Any) -> Any:
    """Every option is also the environment variable HEARTH_<OPTION>."""
    variable = "HEARTH_" + flag.removeprefix("--").replace("-", "_").upper()
    return typer.Option(flag, *short, envvar=variable, help=text, show_envvar=False, **more)


StateDirOption = Annotated[Path, option("--state-dir", "Where identity and keys live.", metavar="DIR")]
JsonOption = Annotated[bool, option("--json", "Print JSON.")]
OfflineOption = Annotated[bool, option("--offline", "Use only the models on this machine; also HF_HUB_OFFLINE=1.")]
InterfaceOption = Annotated[
    list[str] | None,
    option(
        "--interface", "Use only this interface; `lo` keeps everything on this machine. Repeatable.", metavar="NAME"
    ),
]


@contextmanager
def as_failures() -> Iterator[None]:
    """For commands that do the node's work in this process, and so meet every package's errors."""
    from node.failures import EXPECTED, as_failure

    try:
        yield
    except ExceptionGroup as errors:
        raise as_failure(errors) from errors
    except EXPECTED as error:
        raise as_failure(error) from error
