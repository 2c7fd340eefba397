"""How blocks get their weights and their state.

A block's constructor is the only place that lists its tensors. Run with an `Inventory`, it loads nothing and so tells
what a checkpoint must hold and how much memory that takes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, cast

import numpy as np

from inference.backends.base import Array, Backend, Bank, Linear, State, Stored
from inference.rope import Floats
from inference.spec import Attention, Delta, ModelSpec
from inference.step import ring_pages


@dataclass
class Room:
    """A stage's memory for sequences, and the states of its layers so far."""

    pages: int
    slots: int  # with none, a layer that sees a window keeps its keys and values in pages like any other
    caches: dict[int, State] = field(default_factory=dict)  # by layer
    in_slots: list[State] = field(default_factory=list)


class Loader:
    """For one layer, or with `index` past the last, for the driver's tensors."""

    def __init__(
        self, backend: Backend, spec: ModelSpec, index: int, tensors: Mapping[str, Stored], room: Room
    ) -> None:
        self.backend, self.spec, self.index, self._tensors, self._room = backend, spec, index, tensors, room

    def values(self, name: str, *shape: int) -> Floats:
        """A small tensor, to be worked on before it becomes an `array`."""
        return self._tensors[name].read()

    def array(self, values: Any) -> Array:
        return self.backend.array(np.ascontiguousarray(values, np.float32))

    def norm(self, name: str, size: int = 0, offset: float | None = None) -> Callable[[Array], Array]:
        weight = self.values(f"{name}.weight", size or self.spec.hidden)
        return self.norm_with(weight + (self.spec.norm_offset if offset is None else offset))

    def norm_with(self, weight: Any) -> Callable[[Array], Array]:
        backend, held, eps = self.backend, self.array(weight), self.spec.norm_eps
        return lambda x: backend.norm(x, held, eps)

    def linear(self, inputs: int, outputs: Mapping[str, int], bias: bool = False, exact: bool = False) -> Linear:
        """`outputs` is by matrix; they are stacked."""
        return self.backend.load_linear(
            self._each(outputs, "weight"), self._each(outputs if bias else {}, "bias"), exact
        )

    def bank(self, experts: int, inputs: int, outputs: Mapping[str, int], bias: bool) -> Bank:
        names = [dict.fromkeys((f"mlp.experts.{expert}.{name}" for name in outputs), 0) for expert in range(experts)]
        biases = [self._each(own if bias else {}, "bias") for own in names]
        return self.backend.load_bank([self._each(own, "weight") for own in names], biases)

    def table(self, name: str, width: int) -> Linear:
        return self.backend.load_vocabulary(self._tensors[f"{name}.weight"])

    def cache(self, attention: Attention) -> State:
        room = self._room
        if attention.source is not None:
            return room.caches[attention.source]
        if attention.window and room.slots:
            room.in_slots.append(cache := self.backend.kv_cache(attention, ring_pages(attention.window), room.slots))
        else:
            cache = self.backend.kv_cache(attention, room.pages)
        return room.caches.setdefault(self.index, cache)

    def delta_state(self, delta: Delta) -> State:
        self._room.in_slots.append(state := self.backend.delta_state(delta, self._room.slots))
        return state

    def _each(self, names: Mapping[str, int], suffix: str) -> list[Stored]:
        return [self._tensors[f"{name}.{suffix}"] for name in names]


@dataclass(frozen=True)
class Need:
    shape: tuple[int, ...]
    role: Literal["values", "matrix", "exact", "expert", "table"]


class Inventory(Loader):
    def __init__(self, spec: ModelSpec, index: int) -> None:
        super().__init__(cast(Backend, None), spec, index, {}, Room(0, 0))
        self.needs: dict[str, Need] = {}

    def values(self, name: str, *shape: int) -> Floats:
        self.needs[name] = Need(shape, "values")
        return np.zeros((1,) * len(shape), np.float32)

    def array(self, values: Any) -> None:
        pass

    def linear(self, inputs: int, outputs: Mapping[str, int], bias: bool = False, exact: bool = False) -> None:
        self._note("", inputs, outputs, bias, "exact" if exact else "matrix")

    def bank(self, experts: int, inputs: int, outputs: Mapping[str, int], bias: bool) -> None:
        for expert in range(experts):
            self._note(f"mlp.experts.{expert}.", inputs, outputs, bias, "expert")

    def table(self, name: str, width: int) -> None:
        self.needs[f"{name}.weight"] = Need((self.spec.vocabulary, width), "table")

    def cache(self, attention: Attention) -> None:
        pass

    def delta_state(self, delta: Delta) -> None:
        pass

    def _note(self, prefix: str, inputs: int, outputs: Mapping[str, int], bias: bool, role: Any) -> None:
        for name, count in outputs.items():
            self.needs[f"{prefix}{name}.weight"] = Need((count, inputs), role)
            if bias:
                self.needs[f"{prefix}{name}.bias"] = Need((count,), "values")
