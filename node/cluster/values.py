"""What nodes tell each other."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum

from api.errors import Failure
from download.progress import Transfer
from inference.pools import Pool
from inference.spec import Precision, Traits
from inference.step import Step
from partitioning.plan import Device, Link, Plan


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    pools: tuple[Pool, ...]  # the best first

    @property
    def memory_bytes(self) -> int:
        return sum(pool.memory_bytes for pool in self.pools)

    def pool(self, pool_id: str) -> Pool | None:
        return next((pool for pool in self.pools if pool.id == pool_id), None)

    def devices(self) -> list[Device]:
        return [Device(self.id, self.name, p.memory_bytes, pool=p.id, backend=p.backend) for p in self.pools]


@dataclass(frozen=True)
class Adapter:
    name: str  # of its repo or folder
    source: str
    fingerprint: str
    layer_bytes: int  # in the layer where it is largest
    driver_bytes: int


@dataclass(frozen=True)
class Model:
    name: str  # as it was asked for
    source: str  # repo@commit; empty where it is not known to be from the Hub
    fingerprint: str
    precision: Precision
    digests: tuple[str, ...]  # one for each layer, then one for the driver's tensors; empty where unknown
    adapters: tuple[Adapter, ...] = ()
    traits: Traits = field(default_factory=Traits)

    @property
    def key(self) -> str:
        """Equal for two names of the same weights, whichever adapters go with them."""
        return f"{self.fingerprint}:{self.precision}"

    def lacks(self, other: "Model") -> tuple[Adapter, ...]:
        """The adapters of `other` that this one does not have."""
        own = {adapter.fingerprint for adapter in self.adapters}
        return tuple(adapter for adapter in other.adapters if adapter.fingerprint not in own)


@dataclass(frozen=True)
class Holding:
    digests: tuple[str, ...] = ()  # as in `Model`; empty where the node lacks the files
    from_hub: bool = False  # it may fetch any part from there
    from_peers: bool = False  # and any that a peer serves
    edition: str = ""  # under which it serves its own, if it does
    failed: bool = False  # a transfer has, so for now it fetches nothing
    note: str = ""  # what it lacks, in words
    resting: bool = False  # after its workers for this model have crashed

    @property
    def parts(self) -> frozenset[int]:
        return frozenset(index for index, digest in enumerate(self.digests) if digest)


@dataclass(frozen=True)
class Wishes:
    """--context, --spread, and whether --draft is on."""

    context: int | None = None
    spread: bool = False
    speculate: bool = True
    switches: int = 0  # how often a user has set `spread` for this model, which counts for more than any --spread

    def spread_as(self, other: "Wishes") -> "Wishes":
        """The later switch wins. With none, any node's --spread does."""
        switches, spread = max((self.switches, self.spread), (other.switches, other.spread))
        return replace(self, switches=switches, spread=spread)


@dataclass(frozen=True)
class Blueprint:
    model: Model
    plan: Plan
    wishes: Wishes  # kept, so that whichever node plans it again honours them
    draft: Model | None = None  # on the driver
    dtype: str = "f32"  # of the activations

    @property
    def driver_id(self) -> str:
        return self.plan.stages[0].node_id


class State(StrEnum):
    LOADING = "loading"
    READY = "ready"  # a token has crossed every stage
    FAILED = "failed"


@dataclass(frozen=True)
class Tally:
    """Sums over a plan's decode steps: those that held no prompt."""

    stage_s: tuple[float, ...]
    steps: int = 0
    tokens: int = 0
    guessed: int = 0
    accepted: int = 0
    head_s: float = 0  # the output head and sampling
    draft_s: float = 0
    hops_s: float = 0  # the rest of each trip: the network, and waiting for a stage's turn


@dataclass(frozen=True)
class Deployment:
    blueprint: Blueprint
    state: State
    failure: Failure | None
    requests: int
    idle_s: float
    tally: Tally

    @property
    def idle(self) -> bool:
        return self.state is State.READY and not self.requests


@dataclass(frozen=True)
class Speed:
    """What a node has measured."""

    bytes_per_s: Mapping[str, float] = field(default_factory=dict)  # of each pool, once it is known
    links: Mapping[str, Link] = field(default_factory=dict)  # by node id


@dataclass(frozen=True)
class Lease:
    plan_id: str
    pool: str
    memory_bytes: int
    loaded_layers: int = 0


@dataclass(frozen=True)
class Status:
    leases: tuple[Lease, ...]
    deployments: tuple[Deployment, ...]  # those that this node drives
    speed: Speed
    members: frozenset[str]  # the ids of those that it reaches
    leaving: bool
    unwanted: frozenset[str] = frozenset()  # the keys of models that it has just unloaded at a user's word
    ceilings: Mapping[str, int] = field(default_factory=dict)  # what a pool offers since it ran out of memory
    transfers: tuple[Transfer, ...] = ()


@dataclass(frozen=True)
class Hop:
    plan_id: str
    stage: int  # the stage that is to run it; one past the last is the driver, taking it back
    step: Step
    error: str = ""
    stage_s: tuple[float, ...] = ()  # what each stage so far took
