"""A back end that adds each row's own adapter to every product. Families never see the difference."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from inference.adapters.lora import Lora
from inference.backends.base import Array, Backend, Batch, Layers, Linear, Stored, in_turn
from inference.checkpoints.checkpoint import EMBEDDING, HEAD, Checkpoint
from inference.rope import Floats


@dataclass(frozen=True)
class _Change:
    columns: slice  # of the stacked product
    down: Floats
    up: Floats


_Changes = dict[str, list[_Change]]  # by adapter


@dataclass(frozen=True)
class _Adapted:
    weight: Linear
    changes: _Changes
    lookup_changes: _Changes  # a tied matrix is adapted separately as embedding and as head


class AdaptedBackend:
    """The changes are small, so NumPy computes them, in float32, whatever the base's precision."""

    def __init__(self, backend: Backend, checkpoint: Checkpoint, adapters: Sequence[Lora]) -> None:
        self._backend, self.adapters = backend, {adapter.fingerprint: adapter for adapter in adapters}
        self._names = {id(tensor): name for name, tensor in checkpoint.tensors.items()}
        self._tied = checkpoint.spec.tied_head
        self._rows: list[tuple[str, slice]] = []
        self.kv_cache, self.batch, self.add = backend.kv_cache, backend.batch, backend.add
        self.array, self.numpy = backend.array, backend.numpy
        self.norm, self.rope, self.attention, self.gate = backend.norm, backend.rope, backend.attention, backend.gate

    def assign_rows(self, runs: Iterable[tuple[str, int]]) -> None:
        """Say which adapter, if any, each run of rows has in the products that follow."""
        self._rows, first = [], 0
        for adapter, count in runs:
            if adapter:
                self._rows.append((adapter, slice(first, first + count)))
            first += count

    def load_linear(self, weights: Sequence[Stored], biases: Sequence[Stored]) -> _Adapted:
        changes = self._changes([self._names[id(weight)] for weight in weights], [w.shape[0] for w in weights])
        return _Adapted(self._backend.load_linear(weights, biases), changes, {})

    def load_vocabulary(self, weight: Stored) -> _Adapted:
        is_embedding, (tokens, hidden) = self._names[id(weight)] == EMBEDDING, weight.shape
        as_head = self._changes([HEAD], [tokens]) if self._tied or not is_embedding else {}
        as_embedding = self._changes([EMBEDDING], [hidden]) if is_embedding else {}
        return _Adapted(self._backend.load_vocabulary(weight), as_head, as_embedding)

    def through(self, layers: Layers, x: Array, batch: Batch) -> Array:
        """The back end could not repeat what NumPy does here."""
        return (in_turn if self._rows else self._backend.through)(layers, x, batch)

    def embed(self, tokens: Sequence[int], table: _Adapted) -> Array:
        y = self.numpy(self._backend.embed(tokens, table.weight))
        for adapter, rows in self._rows:
            for change in table.lookup_changes.get(adapter, ()):
                y[rows] += change.down[list(tokens[rows])] @ change.up
        return self.array(y)

    def linear(self, x: Array, weight: _Adapted) -> Array:
        product = self._backend.linear(x, weight.weight)
        if not (self._rows and weight.changes):
            return product
        inputs, y = self.numpy(x), self.numpy(product)
        for adapter, rows in self._rows:
            for change in weight.changes.get(adapter, ()):
                y[rows, change.columns] += inputs[rows] @ change.down @ change.up
        return self.array(y)

    def _changes(self, names: Sequence[str], widths: Sequence[int]) -> _Changes:
        changes: _Changes = {}
        first = 0
        for name, width in zip(names, widths, strict=True):
            for fingerprint, adapter in self.adapters.items():
                if pair := adapter.pairs.get(name):
                    changes.setdefault(fingerprint, []).append(_Change(slice(first, first + width), *pair.read()))
            first += width
        return changes
