"""What a model is, whatever format it was stored in."""

import re
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Literal

from inference.rope import Rope


class Precision(StrEnum):
    """How weights are held in memory. Activations have the type that a plan's stages agree on: see pools.py."""

    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"
    Q8 = "q8"  # a signed byte a weight, and a float16 scale for each GROUP inputs
    Q4 = "q4"  # the same with four bits
    STORED = "stored"  # each matrix in the form that it was quantised to; never a tag

    @property
    def for_vocabulary(self) -> "Precision":
        """The embedding and the output head lose too much at four bits, and are a small share of a large model."""
        return Precision.Q8 if self is Precision.Q4 else self


GROUP = 32
TAGS = tuple(precision for precision in Precision if precision is not Precision.STORED)


@dataclass(frozen=True)
class Activation:
    """How a gate g acts on a value u: u × silu(g), u × gelu(g), u × sigmoid(g), or gpt-oss's clamped form."""

    kind: Literal["silu", "gelu", "sigmoid", "clamped"] = "silu"
    alpha: float = 1.0  # clamped: (u + 1) × g × sigmoid(alpha × g), with g at most `limit` and u within it
    limit: float = 0.0


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    scale: float  # of the scores
    window: int = 0  # unless 0, a token sees only this many, itself included
    qkv_bias: bool = False
    out_bias: bool = False
    fused: bool = False  # one matrix is stored for queries, keys and values
    qk_norm: bool = False
    value_norm: bool = False
    values_from_keys: bool = False  # they have no matrix of their own
    sinks: bool = False  # each head has a score that takes its share of the softmax and brings no value
    gated: bool = False  # each head's queries come with a gate for its result
    source: int | None = None  # the earlier layer whose keys and values it reads, having none of its own


@dataclass(frozen=True)
class Delta:
    """A gated delta net: a short convolution, then a matrix for each head that every token rewrites."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel: int
    tiled: bool = False  # value heads take the key heads in turn, as GGUF orders them, rather than in runs

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def state_values(self) -> int:
        return (self.kernel - 1) * self.channels + self.value_heads * self.key_dim * self.value_dim


@dataclass(frozen=True)
class Mlp:
    width: int
    activation: Activation = Activation()
    bias: bool = False
    fused: bool = False  # one matrix is stored for the gate and the value


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int  # for each token
    mlp: Mlp
    renormalise: bool = True  # the chosen ones' weights add up to 1


@dataclass(frozen=True)
class LayerSpec:
    mixer: Attention | Delta
    mlp: Mlp | None
    experts: Experts | None = None


@dataclass(frozen=True)
class Traits:
    """What the scheduler must know of a model."""

    recurrent: bool = False
    rope_switch: int = 0  # unless 0, a sequence of more tokens than this has other angles at every position


@dataclass(frozen=True)
class ModelSpec:
    family: str
    blocks: tuple[LayerSpec, ...]
    hidden: int
    vocabulary: int
    max_context: int
    norm_eps: float
    tied_head: bool
    norm_offset: float = 0.0  # which is added to the stored weights of its norms
    embedding_scale: float = 1.0
    logit_cap: float = 0.0  # unless 0, logits pass through cap × tanh(x / cap)
    layer_inputs: int = 0  # the width of a further input that the driver makes for each layer

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @cached_property
    def attentions(self) -> tuple[Attention, ...]:
        return tuple(dict.fromkeys(block.mixer for block in self.blocks if isinstance(block.mixer, Attention)))

    @cached_property
    def traits(self) -> Traits:
        switch = max((attention.rope.stretch_after for attention in self.attentions), default=0)
        return Traits(any(isinstance(block.mixer, Delta) for block in self.blocks), switch)

    def may_start_at(self, layer: int) -> bool:
        """Whether a stage may: a layer cannot be parted from the keys and values that it reads."""
        mixers = (block.mixer for block in self.blocks[layer:])
        return all(m.source >= layer for m in mixers if isinstance(m, Attention) and m.source is not None)

    def describe(self) -> str:
        """The same text on every machine: computed numbers, whose last bits differ by platform, are rounded."""
        return re.sub(r"\d+\.\d+(e[+-]\d+)?", lambda number: f"{float(number[0]):.5g}", repr(self))


@dataclass(frozen=True)
class Dense:
    file: str
    tanh: bool


@dataclass(frozen=True)
class EncoderSpec:
    family: str
    max_tokens: int
    prefix: str  # which goes before every text
    lower_case: bool
    poolings: tuple[str, ...]
    dense: tuple[Dense, ...]
    normalise: bool
    dimensions: int
    weight_bytes: int


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
