"""Plain float32 torch: the exact reference that `:f32` runs on and the tuned kernels are tested against."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from inference.backends.base import Stored, in_turn, positions_of
from inference.rope import Rope
from inference.step import PAGE_TOKENS, Segment


@dataclass(frozen=True)
class _Linear:
    weight: torch.Tensor
    bias: torch.Tensor | None


@dataclass(frozen=True)
class _Span:
    rows: slice
    start: int
    slots: torch.Tensor  # the place in the pool of each position up to the segment's end


@dataclass(frozen=True)
class _Batch:
    spans: list[_Span]
    cos: torch.Tensor
    sin: torch.Tensor


class TorchBackend:
    through = staticmethod(in_turn)

    def __init__(self, threads: int) -> None:
        torch.set_num_threads(threads)

    def load_linear(self, weights: Sequence[Stored], biases: Sequence[Stored]) -> _Linear:
        matrix = np.empty((sum(weight.shape[0] for weight in weights), weights[0].shape[1]), np.float32)
        row = 0
        for weight in weights:
            for chunk in weight.chunks():
                matrix[row : row + len(chunk)] = chunk
                row += len(chunk)
        bias = self.array(np.concatenate([bias.read() for bias in biases])) if biases else None
        return _Linear(self.array(matrix), bias)

    def load_vocabulary(self, weight: Stored) -> _Linear:
        return self.load_linear([weight], [])

    def kv_cache(self, pages: int, kv_heads: int, head_dim: int) -> torch.Tensor:
        return torch.empty(2, pages * PAGE_TOKENS, kv_heads, head_dim)

    def batch(self, segments: Sequence[Segment], rope: Rope) -> _Batch:
        spans, row = [], 0
        for segment in segments:
            slots = (torch.tensor(segment.pages)[:, None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS)).flatten()
            spans.append(_Span(slice(row, row + len(segment.tokens)), segment.start, slots[: segment.end]))
            row += len(segment.tokens)
        cos, sin = rope.angles(positions_of(segments))
        return _Batch(spans, self.array(cos)[:, None], self.array(sin)[:, None])

    def array(self, values: NDArray[np.float32]) -> torch.Tensor:
        return torch.from_numpy(values)

    def numpy(self, x: torch.Tensor) -> NDArray[np.float32]:
        return x.numpy()

    def embed(self, tokens: Sequence[int], table: _Linear) -> torch.Tensor:
        return table.weight[torch.tensor(tokens)]

    def linear(self, x: torch.Tensor, weight: _Linear) -> torch.Tensor:
        return functional.linear(x, weight.weight, weight.bias)

    def add(self, x: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        return x + other

    def norm(self, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        return functional.rms_norm(x, weight.shape, weight, eps)

    def rope(self, x: torch.Tensor, batch: _Batch) -> torch.Tensor:
        low, high = x.reshape(len(x), -1, 2, batch.cos.shape[-1]).unbind(2)
        return torch.stack([low * batch.cos - high * batch.sin, high * batch.cos + low * batch.sin], 2).flatten(1)

    def attention(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cache: torch.Tensor, batch: _Batch
    ) -> torch.Tensor:
        q, k, v = (x.reshape(len(x), -1, cache.shape[-1]) for x in (q, k, v))
        results = []
        for span in batch.spans:
            cache[:, span.slots[span.start :]] = torch.stack([k[span.rows], v[span.rows]])
            keys, values = cache.index_select(1, span.slots).transpose(1, 2)[:, None]
            positions = torch.arange(len(span.slots))
            visible = positions <= positions[span.start :, None]
            queries = q[span.rows].transpose(0, 1)[None]
            attended = functional.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
            results.append(attended[0].transpose(0, 1).flatten(1))
        return torch.cat(results)

    def gate(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = x.chunk(2, dim=1)
        return functional.silu(gate) * up
