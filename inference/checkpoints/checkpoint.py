"""What every reader produces: a spec and canonically named tensors, not yet read."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

from download.errors import MissingFileError
from inference.backends.base import Stored
from inference.families import needs_of
from inference.families.loading import Need
from inference.forms import Formed
from inference.spec import ModelSpec, Precision

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"


class Weight(Stored, Formed, Protocol):
    def sample(self) -> bytes:
        """Its type and a few of its bytes: enough to tell a fine-tune from its base."""


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A model has parts: each layer, and last the driver's tensors. A part is here whole or not at all."""

    spec: ModelSpec
    tensors: Mapping[str, Weight]  # by the names in `needs`
    format: str  # for people
    precision: Precision  # the narrowest that holds every matrix as it is stored
    missing_files: tuple[str, ...] = ()
    note: str = ""  # for its owner

    @cached_property
    def parts(self) -> tuple[dict[str, Weight], ...]:
        """A layer's names have no prefix here. An absent part is empty."""
        parts: list[dict[str, Weight]] = [{} for _ in range(self.spec.layers + 1)]
        for name, tensor in self.tensors.items():
            index = part_of(name, self.spec)
            parts[index][name.removeprefix(f"layers.{index}.")] = tensor
        return tuple(parts)

    def part(self, index: int) -> dict[str, Weight]:
        if not self.parts[index]:
            what, files = (
                f"Layer {index}" if index < self.spec.layers else "The embedding",
                ", ".join(self.missing_files),
            )
            raise MissingFileError(f"{what} is in a file that this machine lacks. Copy {files} to it.")
        return self.parts[index]

    @cached_property
    def digests(self) -> tuple[str, ...]:
        """One for each part, which also covers the config; empty for a part that is absent."""
        config = _describe(self.spec).encode()

        def digest(part: Mapping[str, Weight]) -> str:
            samples = (f"{name} {part[name].shape}".encode() + part[name].sample() for name in sampled(part))
            return hashlib.sha256(config + b"".join(samples)).hexdigest()[:16]

        return tuple(digest(part) if part else "" for part in self.parts)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self.spec, self.digests)


def sampled(part: Mapping[str, Weight]) -> list[str]:
    """The tensors that a digest covers. Of hundreds of experts, the first stands for all."""
    return [name for name in sorted(part) if ".experts." not in name or ".experts.0." in name]


def fingerprint_of(spec: ModelSpec, digests: Sequence[str]) -> str:
    """Equal on two machines when they hold the same model, however it is named and sharded."""
    return hashlib.sha256(f"{_describe(spec)} {','.join(digests)}".encode()).hexdigest()[:32]


def all_needs(spec: ModelSpec) -> dict[str, Need]:
    """By whole name."""
    *layers, ends = needs_of(spec)
    return ends | {f"layers.{index}.{name}": need for index, layer in enumerate(layers) for name, need in layer.items()}


def part_of(name: str, spec: ModelSpec) -> int:
    prefix, _, rest = name.partition(".")
    number = rest.partition(".")[0]
    return min(int(number), spec.layers) if prefix == "layers" and number.isdecimal() else spec.layers


def _describe(spec: ModelSpec) -> str:
    # Only a node with the driver's tensors knows whether the head is really tied, and their digest covers that.
    return replace(spec, tied_head=False).describe()
