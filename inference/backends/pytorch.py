"""Plain float32 torch: the exact reference that `:f32` runs on and the tuned kernels are tested against."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from inference.backends.base import Stored, in_turn
from inference.rope import Rope
from inference.spec import Activation, Attention, Delta, Experts
from inference.step import PAGE_TOKENS, Segment


@dataclass(frozen=True)
class _Linear:
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class _Cache:
    slots: Tensor  # [slot, place, keys and values, head, dimension]; a pool of pages is one slot
    is_ring: bool

    def places(self, segment: Segment, first: int) -> tuple[Tensor, Tensor]:
        """The segment's slot, and where in it each position from `first` to its end lies."""
        positions = torch.arange(first, segment.end)
        if self.is_ring:
            return self.slots[segment.slot], positions % self.slots.shape[1]
        return self.slots[0], torch.tensor(segment.pages)[
            positions // PAGE_TOKENS
        ] * PAGE_TOKENS + positions % PAGE_TOKENS


@dataclass(frozen=True)
class _DeltaState:
    slots: Tensor  # [slot, the convolution's last inputs and then the heads' matrices]
    delta: Delta

    def parts(self, segment: Segment) -> tuple[Tensor, Tensor]:
        delta, slot = self.delta, self.slots[segment.slot]
        recent, matrices = slot.tensor_split([(delta.kernel - 1) * delta.channels])
        return recent.view(-1, delta.channels), matrices.view(-1, delta.key_dim, delta.value_dim)


@dataclass(frozen=True)
class _Batch:
    segments: Sequence[Segment]
    angles: dict[Rope, list[Tensor]]

    def __iter__(self) -> Iterator[tuple[Segment, slice]]:
        row = 0
        for segment in self.segments:
            yield segment, slice(row, row := row + len(segment.tokens))


@dataclass(frozen=True)
class _Routing:
    experts: Tensor  # [row, choice]
    weights: Tensor


class TorchBackend:
    through = staticmethod(in_turn)

    def __init__(self, threads: int) -> None:
        torch.set_num_threads(threads)

    def load_linear(self, weights: Sequence[Stored], biases: Sequence[Stored], exact: bool = False) -> _Linear:
        matrix = np.empty((sum(weight.shape[0] for weight in weights), weights[0].shape[1]), np.float32)
        row = 0
        for weight in weights:
            for chunk in weight.chunks():
                matrix[row : row + len(chunk)] = chunk
                row += len(chunk)
        bias = self.array(np.concatenate([bias.read() for bias in biases])) if biases else None
        return _Linear(self.array(matrix), bias)

    def load_bank(self, weights: Sequence[Sequence[Stored]], biases: Sequence[Sequence[Stored]]) -> list[_Linear]:
        return list(map(self.load_linear, weights, biases))

    def load_vocabulary(self, weight: Stored) -> _Linear:
        return self.load_linear([weight], [])

    def kv_cache(self, spec: Attention, pages: int, slots: int = 0) -> _Cache:
        shape = (slots or 1, pages * PAGE_TOKENS, 2, spec.kv_heads, spec.head_dim)
        return _Cache(torch.empty(shape), bool(slots))

    def delta_state(self, spec: Delta, slots: int) -> _DeltaState:
        return _DeltaState(torch.empty(slots, spec.state_values), spec)

    def copy_slot(self, state: _Cache | _DeltaState, source: int, target: int) -> None:
        state.slots[target] = state.slots[source]

    def batch(self, segments: Sequence[Segment], ropes: Iterable[Rope]) -> _Batch:
        return _Batch(segments, {rope: [self.array(part)[:, None] for part in rope.angles(segments)] for rope in ropes})

    def array(self, values: NDArray[np.float32]) -> Tensor:
        return torch.from_numpy(values)

    def numpy(self, x: Tensor) -> NDArray[np.float32]:
        return x.numpy()

    def embed(self, tokens: Sequence[int], table: _Linear) -> Tensor:
        return table.weight[torch.tensor(tokens)]

    def linear(self, x: Tensor, weight: _Linear) -> Tensor:
        return functional.linear(x, weight.weight, weight.bias)

    def add(self, x: Tensor, other: Tensor) -> Tensor:
        return x + other

    def scale(self, x: Tensor, factors: Tensor) -> Tensor:
        return x * factors

    def columns(self, x: Tensor, indexes: NDArray[np.int32]) -> Tensor:
        return x[:, torch.from_numpy(indexes)]

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(torch.unflatten(x, 1, (-1, len(weight))), weight.shape, weight, eps).flatten(1)

    def gate(self, gates: Tensor, x: Tensor, activation: Activation) -> Tensor:
        if activation.kind == "clamped":
            gates, x = gates.clamp(max=activation.limit), x.clamp(-activation.limit, activation.limit)
            return (x + 1) * gates * torch.sigmoid(activation.alpha * gates)
        if activation.kind == "gelu":
            return functional.gelu(gates, approximate="tanh") * x
        return (functional.silu(gates) if activation.kind == "silu" else torch.sigmoid(gates)) * x

    def rope(self, x: Tensor, spec: Attention, batch: _Batch) -> Tensor:
        (cos, sin), half = batch.angles[spec.rope], len(spec.rope.frequencies)
        low, high, rest = torch.unflatten(x, 1, (-1, spec.head_dim)).tensor_split([half, 2 * half], 2)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], 2).flatten(1)

    def write(self, k: Tensor, v: Tensor, cache: _Cache, batch: _Batch) -> None:
        both = torch.stack([k, v], 1).view(len(k), *cache.slots.shape[2:])
        for segment, rows in batch:
            slot, places = cache.places(segment, segment.start)
            slot[places] = both[rows]

    def attend(self, q: Tensor, cache: _Cache, spec: Attention, sinks: Tensor | None, batch: _Batch) -> Tensor:
        q, results = torch.unflatten(q, 1, (spec.heads, -1)), []
        for segment, rows in batch:
            window = spec.window or segment.end
            slot, places = cache.places(segment, first := max(segment.start - window + 1, 0))
            held = slot.index_select(0, places)
            ages = torch.arange(segment.start, segment.end)[:, None] - torch.arange(first, segment.end)
            mask = (ages >= 0) & (ages < window)
            if sinks is not None:  # as one more key, of zeros, whose score is all in the mask
                held, scores = functional.pad(held, (0,) * 7 + (1,)), torch.where(mask, 0.0, -torch.inf)
                mask = torch.cat([scores.expand(len(sinks), -1, -1), sinks[:, None, None].expand(-1, len(ages), 1)], 2)
            keys, values = held.permute(1, 2, 0, 3)[:, None]
            attended = functional.scaled_dot_product_attention(
                q[rows].transpose(0, 1)[None], keys, values, mask, scale=spec.scale, enable_gqa=True
            )
            results.append(attended[0].transpose(0, 1).flatten(1))
        return torch.cat(results)

    def convolve(self, x: Tensor, taps: Tensor, state: _DeltaState, batch: _Batch) -> Tensor:
        results = []
        for segment, rows in batch:
            recent, _ = state.parts(segment)
            seen = torch.cat([recent if segment.start else torch.zeros_like(recent), x[rows]])
            recent[:] = seen[len(segment.tokens) - segment.passing :][: len(recent)]
            results.append((seen.unfold(0, len(taps), 1) * taps.T).sum(2))
        return functional.silu(torch.cat(results))

    def delta_rule(self, qkv: Tensor, ba: Tensor, rates: Tensor, state: _DeltaState, batch: _Batch) -> Tensor:
        delta, heads = state.delta, torch.arange(state.delta.value_heads)
        owners = heads % delta.key_heads if delta.tiled else heads // (delta.value_heads // delta.key_heads)
        qk, v = qkv.tensor_split([2 * delta.key_heads * delta.key_dim], 1)
        qk, v = (
            torch.unflatten(qk, 1, (2, -1, delta.key_dim))[:, :, owners],
            torch.unflatten(v, 1, (-1, 1, delta.value_dim)),
        )
        q, k = (qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + 1e-6))[:, :, :, None].unbind(1)
        strengths, steps = ba.chunk(2, 1)
        strengths, decays = strengths.sigmoid(), torch.exp(rates[0] * functional.softplus(steps + rates[1]))
        results = []
        for segment, rows in batch:
            kept = state.parts(segment)[1]
            memory = kept if segment.start else kept.zero_()
            for row in range(rows.start, rows.stop):
                memory = memory * decays[row, :, None, None]
                memory += k[row].mT * (v[row] - k[row] @ memory) * strengths[row, :, None, None]
                results.append((q[row] @ memory).flatten())
                if row + 1 == rows.stop - segment.passing:
                    kept.copy_(memory)
        return torch.stack(results) * float(delta.key_dim**-0.5)

    def route(self, scores: Tensor, spec: Experts, factors: Tensor | None) -> _Routing:
        chosen = scores.topk(spec.chosen).indices
        weights = scores.gather(1, chosen).softmax(1) if spec.renormalise else scores.softmax(1).gather(1, chosen)
        return _Routing(chosen, weights if factors is None else weights * factors[chosen])

    def dispatch(self, x: Tensor, routing: _Routing) -> Tensor:
        return x.repeat_interleave(routing.experts.shape[1], 0)

    def pairs(self, routing: _Routing) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
        rows, chosen = routing.experts.shape
        return np.arange(rows).repeat(chosen), routing.experts.flatten().numpy()

    def expert_linear(self, x: Tensor, bank: list[_Linear], routing: _Routing) -> Tensor:
        y, owners = torch.empty(len(x), len(bank[0].weight)), routing.experts.flatten()
        for expert in set(owners.tolist()):
            y[owners == expert] = self.linear(x[owners == expert], bank[expert])
        return y

    def combine(self, x: Tensor, routing: _Routing) -> Tensor:
        return (x.view(*routing.weights.shape, -1) * routing.weights[:, :, None]).sum(1)
