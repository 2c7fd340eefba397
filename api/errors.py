"""The few kinds of failure that the API and the command line show."""

from enum import StrEnum


class Kind(StrEnum):
    """The values are the error codes that clients see."""

    INVALID = "invalid_request"
    TOO_LONG = "context_length_exceeded"
    UNRUNNABLE = "model_not_supported"
    DOES_NOT_FIT = "model_does_not_fit"
    NO_KEY = "invalid_api_key"
    FORBIDDEN = "forbidden"
    NOT_FOUND = "model_not_found"
    NOT_KEPT = "previous_response_not_found"
    STALLED = "request_timeout"
    OVERLOADED = "rate_limit_exceeded"
    INTERNAL = "internal_error"
    BUSY = "cluster_busy"
    PLAN_LOST = "node_lost"
    WORKER_LOST = "worker_lost"
    OUT_OF_MEMORY = "out_of_memory"
    UNAVAILABLE = "unavailable"

    @property
    def needs_new_plan(self) -> bool:
        return self in (Kind.PLAN_LOST, Kind.WORKER_LOST, Kind.OUT_OF_MEMORY)

    @property
    def status(self) -> int:
        """Clients retry a 5xx, so a fault that will not pass by itself is a 4xx."""
        if self.needs_new_plan or self in (Kind.BUSY, Kind.UNAVAILABLE):
            return 503
        refusals = {Kind.NO_KEY: 401, Kind.FORBIDDEN: 403, Kind.NOT_FOUND: 404, Kind.STALLED: 408, Kind.OVERLOADED: 429}
        return {**refusals, Kind.NOT_KEPT: 404, Kind.INTERNAL: 500}.get(self, 400)


class Failure(Exception):
    """The message gives the cause and the remedy."""

    def __init__(self, kind: Kind, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.kind, self.message, self.param = kind, message, param
