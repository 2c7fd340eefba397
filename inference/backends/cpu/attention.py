"""Causal attention that reads a float16 paged cache in place.

For each page and KV head the cache holds the keys as [dimension, token] and then the values as [token, dimension].
Both are dense strips, so scores and weighted sums are the same block product that multiplies weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inference.backends.cpu.blocks import BLOCK_ROWS, DENSE_WIDTH, f16_block
from inference.backends.cpu.packing import aligned_zeros
from inference.backends.cpu.pool import Pool, run
from inference.backends.cpu.scalars import address, exp, f32, floats_at, greater, int64s_at, to_f16, uint16s_at
from inference.backends.cpu.target import helper, kernel, task
from inference.spec import GROUP, round_up
from inference.step import PAGE_TOKENS, STEP_TOKENS, Segment

_TASK_QUERIES = 16  # they share each page while it is in the L1 cache


@dataclass(frozen=True)
class Cache:
    pages: NDArray[np.uint8]  # [page, KV head, bytes]
    head_dim: int

    @classmethod
    def empty(cls, pages: int, kv_heads: int, head_dim: int) -> "Cache":
        return cls(aligned_zeros((pages, kv_heads, 2 * PAGE_TOKENS * (head_dim + round_up(head_dim, GROUP)))), head_dim)


@dataclass(frozen=True)
class Layout:
    """A step's segments, as arrays for the kernels."""

    segments: NDArray[np.int64]  # for each: its first row, first position, rows, and first entry in `pages`
    pages: NDArray[np.int64]
    longest: int  # in whole pages' worth of tokens

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> "Layout":
        table, pages, row = [], list[int](), 0
        for segment in segments:
            table.append((row, segment.start, len(segment.tokens), len(pages)))
            row += len(segment.tokens)
            pages += segment.pages
        longest = round_up(max(segment.end for segment in segments), PAGE_TOKENS)
        return cls(np.array(table, np.int64), np.array(pages, np.int64), longest)


def attend(
    pool: Pool, q: NDArray[np.float32], k: NDArray[np.float32], v: NDArray[np.float32], cache: Cache, layout: Layout
) -> NDArray[np.float32]:
    queries = max(1, min(_TASK_QUERIES, 2 * STEP_TOKENS // pool.threads))  # the footprint allows that many score rows
    scratch = np.empty((pool.threads, queries, 2 * round_up(cache.head_dim, GROUP) + layout.longest), np.float32)
    y = np.empty(q.shape, np.float32)
    _attend(
        pool.board(), _WRITE, _ATTEND, q, k, v, cache.pages, cache.head_dim, layout.segments, layout.pages, scratch, y
    )
    return y


@helper
def _cache_shape(arguments: Any) -> tuple[int, int, int]:
    """KV heads, a head's dimensions, and those padded as the values are. Both tasks' arguments begin alike."""
    return arguments[2], arguments[3], -(-arguments[3] // GROUP) * GROUP


@helper
def _page_at(arguments: Any, entry: int, head: int) -> Any:
    kv_heads, dim, padded = _cache_shape(arguments)
    return arguments[0] + (int64s_at(arguments[1])[entry] * kv_heads + head) * 2 * PAGE_TOKENS * (dim + padded)


@task
def _write_task(arguments: Any, head: int, thread: int) -> None:
    _, dim, padded = _cache_shape(arguments)
    k, k_stride, v, v_stride = arguments[6], arguments[7], arguments[8], arguments[9]
    for number in range(arguments[5]):
        segment = int64s_at(arguments[4] + 32 * number)
        for offset in range(segment[2]):
            row, (page, slot) = segment[0] + offset, divmod(segment[1] + offset, PAGE_TOKENS)
            key, value = floats_at(k + row * k_stride + 4 * head * dim), floats_at(v + row * v_stride + 4 * head * dim)
            target = _page_at(arguments, segment[3] + page, head)
            keys, values = uint16s_at(target + 2 * slot), uint16s_at(target + 2 * (dim * PAGE_TOKENS + slot * padded))
            for index in range(dim):
                keys[index * PAGE_TOKENS] = to_f16(key[index])
            for index in range(dim):
                values[index] = to_f16(value[index])


@helper
def _softmax(scores: Any, visible: int, length: int) -> None:
    peak, total = scores[0], f32(0)
    for index in range(visible):
        peak = greater(peak, scores[index])
    for index in range(visible):
        scores[index] = exp(scores[index] - peak)
        total += scores[index]
    inverse = f32(1) / total
    for index in range(visible):
        scores[index] *= inverse
    for index in range(visible, length):
        scores[index] = 0


@task
def _attend_task(arguments: Any, index: int, thread: int) -> None:
    """A few queries of one segment on one KV head. Query n is token n // group, head n % group within the group."""
    kv_heads, dim, padded = _cache_shape(arguments)
    q, q_stride, y, group, stride = arguments[5], arguments[6], arguments[7], arguments[8], arguments[11]
    work, head = int64s_at(arguments[4] + 40 * (index // kv_heads)), index % kv_heads
    first_row, start, first_page, first, count = work[0], work[1], work[2], work[3], work[4]
    length = start + (first + count - 1) // group + 1
    # A scratch row holds one query, its result and its scores.
    queries = arguments[9] + thread * arguments[10]
    results, scores = queries + 4 * padded, queries + 8 * padded

    scale = f32(1) / np.sqrt(f32(dim))
    for n in range(count):
        token, member = divmod(first + n, group)
        source = floats_at(q + (first_row + token) * q_stride + 4 * (head * group + member) * dim)
        for d in range(dim):
            floats_at(queries + n * stride)[d] = source[d] * scale

    for position in range(0, length, DENSE_WIDTH):
        keys = _page_at(arguments, first_page + position // PAGE_TOKENS, head) + 2 * (position % PAGE_TOKENS)
        for n in range(0, count, BLOCK_ROWS):
            rows, out = min(BLOCK_ROWS, count - n), scores + n * stride + 4 * position
            f16_block(keys, 2 * PAGE_TOKENS, dim, queries + n * stride, stride, out, stride, rows, False)

    for n in range(count):
        _softmax(floats_at(scores + n * stride), start + (first + n) // group + 1, length)

    for position in range(0, length, PAGE_TOKENS):
        values = _page_at(arguments, first_page + position // PAGE_TOKENS, head) + 2 * dim * PAGE_TOKENS
        tokens = min(PAGE_TOKENS, length - position)
        for n in range(0, count, BLOCK_ROWS):
            rows, weights = min(BLOCK_ROWS, count - n), scores + n * stride + 4 * position
            for d in range(0, padded, DENSE_WIDTH):
                out = results + n * stride + 4 * d
                f16_block(values + 2 * d, 2 * padded, tokens, weights, stride, out, stride, rows, position > 0)

    for n in range(count):
        token, member = divmod(first + n, group)
        target = floats_at(y + 4 * (((first_row + token) * kv_heads + head) * group + member) * dim)
        for d in range(dim):
            target[d] = floats_at(results + n * stride)[d]


@kernel(
    "int64[:, ::1](int64[::1], int64, int64, float32[:, :], float32[:, :], float32[:, :], uint8[:, :, ::1], int64, "
    "int64[:, ::1], int64[::1], float32[:, :, ::1], float32[:, ::1])"
)
def _attend(
    board: Any,
    write: int,
    attend: int,
    q: Any,
    k: Any,
    v: Any,
    cache: Any,
    dim: int,
    segments: Any,
    pages: Any,
    scratch: Any,
    y: Any,
) -> Any:
    kv_heads, group, most = cache.shape[1], q.shape[1] // k.shape[1], scratch.shape[1]
    shared = (address(cache), address(pages), kv_heads, dim)
    new = (address(segments), len(segments), address(k), k.strides[0], address(v), v.strides[0])
    run(board, write, kv_heads, shared + new)

    work, items = np.empty((len(q) * group // most + len(segments), 5), np.int64), 0
    for n in range(len(segments)):
        for first in range(0, segments[n, 2] * group, most):
            work[items, 0], work[items, 1], work[items, 2] = segments[n, 0], segments[n, 1], segments[n, 3]
            work[items, 3], work[items, 4] = first, min(most, segments[n, 2] * group - first)
            items += 1
    operands = (address(work), address(q), q.strides[0], address(y), group)
    run(board, attend, items * kv_heads, shared + operands + (address(scratch), scratch.strides[0], scratch.strides[1]))
    return work  # Numba frees an array after its last mention, and the tasks know this one only by its address


_WRITE, _ATTEND = _write_task.address, _attend_task.address
