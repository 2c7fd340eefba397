"""The values that go into and come out of planning."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property


@dataclass(frozen=True)
class Link:
    round_trip_s: float
    bytes_per_s: float


@dataclass(frozen=True)
class Device:
    """One of a node's pools of memory."""

    id: str  # the node's
    name: str
    memory_bytes: int
    layers: frozenset[int] | None = None  # those whose files it has, if not all
    can_drive: bool = True  # it has the embedding and the head
    bytes_per_s: float = 0  # at which it reads its memory; 0 if that is not known
    links: Mapping[str, Link] = field(default_factory=dict, hash=False)  # by the other node's id
    pool: str = "cpu"
    backend: str = "cpu"
    held: frozenset[int] = frozenset()  # the layers that it need not fetch

    @property
    def key(self) -> tuple[str, str]:
        return self.id, self.pool

    @property
    def label(self) -> str:
        return label(self.name, self.pool)


def label(node_name: str, pool: str) -> str:
    return node_name if pool == "cpu" else f"{node_name} ({pool})"


@dataclass(frozen=True)
class LayerCost:
    weight_bytes: int
    kv_bytes_per_token: int
    slot_bytes: int = 0  # what it holds for each sequence in place of pages: recurrent state, or a window's ring
    paged_up_to: int = 0  # in a context no longer than this it uses pages all the same
    unread_bytes: int = 0  # of experts that a token does not choose
    may_start: bool = True  # a stage may begin with it

    def state_bytes(self, context: int, tokens: int, slots: int) -> int:
        return self.slot_bytes * slots if self.in_slots(context) else self.kv_bytes_per_token * tokens

    def in_slots(self, context: int) -> bool:
        return bool(self.slot_bytes) and context > self.paged_up_to


@dataclass(frozen=True)
class ModelCosts:
    """What a model takes in memory at one precision, on the CPU unless it came from `on`."""

    layers: tuple[LayerCost, ...]
    driver_bytes: int  # embedding, output head and logits: the first stage only
    working_bytes: int  # every stage
    working_bytes_per_token: int  # every stage, for each token of context
    max_context: int
    page_tokens: int  # the KV pool comes in whole pages
    head_bytes: int = 0  # the part of `driver_bytes` that is read for every token
    hop_bytes: int = 0  # one token's activations
    fewest_slots: int = 1
    drag: float = 1  # how many times as long as reading its weights a token takes
    elsewhere: "Callable[[str], ModelCosts] | None" = field(default=None, compare=False)  # by back end

    def on(self, device: Device) -> "ModelCosts":
        """Each back end holds weights in a way of its own."""
        return self.elsewhere(device.backend) if self.elsewhere and device.backend != "cpu" else self

    def pool_tokens(self, context: int) -> int:
        return -(-context // self.page_tokens) * self.page_tokens

    def fixed_bytes(self, context: int, *, driver: bool) -> int:
        """What a stage needs before its first layer."""
        working = self.working_bytes + self.working_bytes_per_token * self.pool_tokens(context)
        return working + (self.driver_bytes if driver else 0)

    def layer_bytes(self, context: int) -> list[int]:
        """Each layer with the KV cache for one context."""
        tokens = self.pool_tokens(context)
        return [layer.weight_bytes + layer.state_bytes(context, tokens, self.fewest_slots) for layer in self.layers]

    @cached_property
    def read_bytes(self) -> int:
        """Of the layers, for a token."""
        return sum(layer.weight_bytes - layer.unread_bytes for layer in self.layers)

    @cached_property
    def cuts(self) -> frozenset[int]:
        """Where one stage may end and the next begin."""
        return frozenset([*(index for index, layer in enumerate(self.layers) if layer.may_start), len(self.layers)])

    def total_bytes(self, context: int) -> int:
        """The whole model on one device."""
        return self.fixed_bytes(context, driver=True) + sum(self.layer_bytes(context))


@dataclass(frozen=True)
class Stage:
    node_id: str
    node_name: str
    layers: range
    memory_bytes: int
    pool: str = "cpu"

    @property
    def key(self) -> tuple[str, str]:
        return self.node_id, self.pool

    @property
    def label(self) -> str:
        return label(self.node_name, self.pool)


@dataclass(frozen=True)
class Plan:
    """Stages in ring order. The first is the driver."""

    id: str
    stages: tuple[Stage, ...]
    context: int
    kv_tokens: int  # the size of the KV pool, the same on every stage
    reason: str
    slots: int = 0  # likewise; none if every layer uses pages

    @property
    def one_stage_a_node(self) -> list[Stage]:
        """For what is said to a node once, however many of its pools take part."""
        return list({stage.node_id: stage for stage in self.stages}.values())
