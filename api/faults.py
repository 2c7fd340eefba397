"""Logging a bug without what users wrote."""

import logging
import traceback

from api.errors import Failure, Kind

log = logging.getLogger("hearth")


def log_fault(where: str, error: BaseException) -> None:
    """The type and the stack. An exception's message can quote a prompt."""
    stack = "".join(traceback.format_tb(error.__traceback__))
    log.error("%s\nTraceback (most recent call last):\n%s%s", where, stack, type(error).__name__)


def own_fault(where: str, error: BaseException) -> Failure:
    log_fault(where, error)
    return Failure(Kind.INTERNAL, "The node hit a fault of its own. Its terminal has the details.")
