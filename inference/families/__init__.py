"""One file for each architecture, written once over the `Backend` protocol."""

from collections.abc import Mapping
from typing import Protocol

from inference.backends.base import Array, Backend, Batch, Stored
from inference.families.llama import LlamaLayer
from inference.spec import ModelSpec


class Layer(Protocol):
    def __init__(self, backend: Backend, spec: ModelSpec, tensors: Mapping[str, Stored], pages: int) -> None: ...

    def __call__(self, x: Array, batch: Batch) -> Array: ...

    def remember(self, x: Array, batch: Batch) -> Array:
        """Only fill its cache, and return `x`: for the model's last layer, when no row's result is wanted."""

    @staticmethod
    def shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
        """Every tensor of one layer. Checkpoints are checked against it, and memory is counted from it."""


FAMILIES: dict[str, type[Layer]] = {"llama": LlamaLayer}
