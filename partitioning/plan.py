"""The values that go into and come out of planning."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Link:
    round_trip_s: float
    bytes_per_s: float


@dataclass(frozen=True)
class Device:
    id: str
    name: str
    memory_bytes: int
    layers: frozenset[int] | None = None  # those whose files it has, if not all
    can_drive: bool = True  # it has the embedding and the head
    bytes_per_s: float = 0  # at which it reads its memory; 0 if that is not known
    links: Mapping[str, Link] = field(default_factory=dict, hash=False)  # by the other device's id


@dataclass(frozen=True)
class LayerCost:
    weight_bytes: int
    kv_bytes_per_token: int


@dataclass(frozen=True)
class ModelCosts:
    """What a model takes in memory at one precision."""

    layers: tuple[LayerCost, ...]
    driver_bytes: int  # embedding, output head and logits: the first stage only
    working_bytes: int  # every stage
    working_bytes_per_token: int  # every stage, for each token of context
    max_context: int
    page_tokens: int  # the KV pool comes in whole pages
    head_bytes: int = 0  # the part of `driver_bytes` that is read for every token
    hop_bytes: int = 0  # one token's activations

    def pool_tokens(self, context: int) -> int:
        return -(-context // self.page_tokens) * self.page_tokens

    def fixed_bytes(self, context: int, *, driver: bool) -> int:
        """What a stage needs before its first layer."""
        working = self.working_bytes + self.working_bytes_per_token * self.pool_tokens(context)
        return working + (self.driver_bytes if driver else 0)

    def layer_bytes(self, context: int) -> list[int]:
        """Each layer with the KV cache for one context."""
        return [layer.weight_bytes + layer.kv_bytes_per_token * self.pool_tokens(context) for layer in self.layers]

    def total_bytes(self, context: int) -> int:
        """The whole model on one device."""
        return self.fixed_bytes(context, driver=True) + sum(self.layer_bytes(context))


@dataclass(frozen=True)
class Stage:
    node_id: str
    node_name: str
    layers: range
    memory_bytes: int


@dataclass(frozen=True)
class Plan:
    """Stages in ring order. The first is the driver."""

    id: str
    stages: tuple[Stage, ...]
    context: int
    kv_tokens: int  # the size of the KV pool, the same on every stage
    reason: str
