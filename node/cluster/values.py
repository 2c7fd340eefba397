"""What nodes tell each other."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from api.errors import Failure
from inference.spec import Precision
from inference.step import Step
from partitioning.plan import Plan


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    backend: str
    memory_bytes: int


@dataclass(frozen=True)
class Model:
    name: str  # as it was asked for
    commit: str  # empty where it is not from the Hub
    fingerprint: str
    precision: Precision

    @property
    def key(self) -> tuple[str, Precision]:
        """Equal for two names of the same thing."""
        return self.fingerprint, self.precision


@dataclass(frozen=True)
class Holding:
    held: bool
    obstacle: str = ""  # why the node cannot run the model; empty if it holds it or may fetch it


@dataclass(frozen=True)
class Wishes:
    """--context and --spread."""

    context: int | None = None
    spread: bool = False


@dataclass(frozen=True)
class Blueprint:
    model: Model
    plan: Plan
    wishes: Wishes  # kept, so that whichever node plans it again honours them

    @property
    def driver_id(self) -> str:
        return self.plan.stages[0].node_id


class State(StrEnum):
    LOADING = "loading"
    READY = "ready"  # a token has crossed every stage
    FAILED = "failed"


@dataclass(frozen=True)
class Deployment:
    blueprint: Blueprint
    state: State
    failure: Failure | None
    requests: int
    idle_s: float

    @property
    def idle(self) -> bool:
        return self.state is State.READY and not self.requests


@dataclass(frozen=True)
class Status:
    leased_bytes: Mapping[str, int]  # by plan id
    deployments: tuple[Deployment, ...]  # those that this node drives


@dataclass(frozen=True)
class Hop:
    plan_id: str
    stage: int  # the stage that is to run it; one past the last is the driver, taking it back
    step: Step
    error: str = ""
