"""What a model is, whatever format it was stored in."""

from dataclasses import dataclass
from enum import StrEnum

from inference.rope import Rope


class Precision(StrEnum):
    """How weights are held in memory. Activations are float32 at every precision."""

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
class ModelSpec:
    family: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    max_context: int
    norm_eps: float
    rope: Rope
    tied_head: bool
    attention_bias: bool
    mlp_bias: bool

    def describe(self) -> str:
        """The same text on every machine: computed frequencies, whose last bits differ by platform, are rounded."""
        rope = " ".join(f"{value:.5g}" for value in (*self.rope.frequencies, self.rope.magnitude))
        return repr({**vars(self), "rope": rope})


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
