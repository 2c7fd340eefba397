"""The one place where each package's errors become the kinds that users see."""

from collections.abc import Iterator
from contextlib import contextmanager

from api.errors import Failure, Kind
from api.faults import log_fault
from download.errors import BadNameError, DamagedFileError, NotFoundError, TransferError
from inference.errors import InferenceError, ModelError, PromptError, TooLongError, is_out_of_memory
from networking.errors import NetworkError

_KINDS: dict[type[Exception], Kind] = {
    BadNameError: Kind.INVALID,
    NotFoundError: Kind.NOT_FOUND,
    DamagedFileError: Kind.UNRUNNABLE,
    TransferError: Kind.UNAVAILABLE,
    ModelError: Kind.UNRUNNABLE,
    TooLongError: Kind.TOO_LONG,
    PromptError: Kind.INVALID,
    InferenceError: Kind.INTERNAL,
    NetworkError: Kind.INVALID,
}
EXPECTED: tuple[type[Exception], ...] = (Failure, *_KINDS)


def as_failure(error: BaseException) -> Failure:
    """Anything unexpected is a bug, and its traceback is logged."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, Failure):
        return error
    if is_out_of_memory(error):
        return Failure(Kind.OUT_OF_MEMORY, "It ran out of memory. Close other programs there, or lower --memory.")
    for category, kind in _KINDS.items():
        if isinstance(error, category):
            return Failure(kind, str(error))
    log_fault("Unexpected error", error)
    return Failure(Kind.INTERNAL, f"Unexpected {type(error).__name__}. The node's terminal has the details.")


@contextmanager
def as_failures() -> Iterator[None]:
    try:
        yield
    except Failure:
        raise
    except ExceptionGroup as errors:
        raise as_failure(errors) from errors
    except EXPECTED as error:
        raise as_failure(error) from error
