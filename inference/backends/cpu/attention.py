"""Causal attention that reads a float16 paged cache in place.

For each page and KV head the cache holds the keys as [dimension, token] and then the values as [token, dimension].
Both are dense strips, so scores and weighted sums are the same block product that multiplies weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inference.backends.cpu.blocks import strip_width
from inference.backends.cpu.jobs import Jobs, aligned_bytes
from inference.backends.cpu.native import block_for, call_block
from inference.backends.cpu.scalars import exp, f32, floats_at, greater, int64s_at, to_f16, uint16s_at
from inference.backends.cpu.target import ISA, helper, task
from inference.forms import Kind
from inference.rope import Floats
from inference.spec import GROUP, round_up
from inference.step import PAGE_TOKENS, STEP_TOKENS, Segment

_WIDTH, _ROWS = strip_width(ISA, Kind.F16), ISA.dense_rows
_TASK_QUERIES = 16  # they share each page while it is in the L1 cache
_SEGMENTS, _PAGES, _SCORES, _SCORE_STRIDE = range(4)  # the fields of a layout's header


@dataclass(frozen=True)
class Cache:
    pages: NDArray[np.uint8]  # [page, KV head, bytes]
    head_dim: int

    @classmethod
    def empty(cls, pages: int, kv_heads: int, head_dim: int) -> "Cache":
        size = 2 * PAGE_TOKENS * (head_dim + round_up(head_dim, GROUP))
        return cls(aligned_bytes(pages * kv_heads * size, zeros=True).reshape(pages, kv_heads, size), head_dim)


class Layout:
    """The current step's segments. Tasks reach them through a header that stays in place, so a tape serves any step."""

    def __init__(self, threads: int) -> None:
        self.header, self.lengths = np.zeros(4, np.int64), tuple[int, ...]()
        self.queries = max(1, min(_TASK_QUERIES, 2 * STEP_TOKENS // threads))  # the footprint allows that many scores
        self._threads = threads

    def set(self, segments: Sequence[Segment]) -> None:
        table, pages, row = [], list[int](), 0
        for segment in segments:  # its first row, first position, rows, and first entry in `pages`
            table.append((row, segment.start, len(segment.tokens), len(pages)))
            row += len(segment.tokens)
            pages += segment.pages
        # An odd number of cache lines, so that the rows of a block do not compete for one set of the cache.
        stride = 4 * round_up(max(segment.end for segment in segments), PAGE_TOKENS) + 64
        scores = aligned_bytes(self._threads * self.queries * stride)
        self._arrays = (np.array(table, np.int64), np.array(pages, np.int64), scores)
        self.header[:] = *(array.ctypes.data for array in self._arrays), stride
        self.lengths = tuple(len(segment.tokens) for segment in segments)


def attend(jobs: Jobs, q: Floats, k: Floats, v: Floats, cache: Cache, layout: Layout) -> Floats:
    kv_heads, group, padded = cache.pages.shape[1], q.shape[1] // k.shape[1], round_up(cache.head_dim, GROUP)
    shared = (cache.pages, layout.header, kv_heads, cache.head_dim, padded)
    jobs.run(_write, kv_heads, *shared, len(layout.lengths), k, k.strides[0], v, v.strides[0])
    work, y = _work(layout.lengths, group, layout.queries), jobs.empty(np.float32, *q.shape)
    scratch = jobs.empty(np.float32, jobs.threads, layout.queries, 2 * padded)
    operands = (work, q, q.strides[0], y, group, scratch, layout.queries, block_for(Kind.F16))
    jobs.run(_attend, len(work) * kv_heads, *shared, *operands)
    return y


@lru_cache(maxsize=4)
def _work(lengths: tuple[int, ...], group: int, most: int) -> NDArray[np.int64]:
    """A segment, its first query and their number. Query n is token n // group, head n % group within the group."""
    spans = ((n, first, length * group) for n, length in enumerate(lengths) for first in range(0, length * group, most))
    return np.array([(n, first, min(most, end - first)) for n, first, end in spans], np.int64)


@helper
def _page_at(arguments: Any, entry: int, head: int) -> Any:
    page = int64s_at(int64s_at(arguments[1])[_PAGES])[entry]
    return arguments[0] + (page * arguments[2] + head) * 2 * PAGE_TOKENS * (arguments[3] + arguments[4])


@helper
def _segment(arguments: Any, number: int) -> Any:
    return int64s_at(int64s_at(arguments[1])[_SEGMENTS] + 32 * number)


@task
def _write(arguments: Any, head: int, thread: int) -> None:
    dim, padded = arguments[3], arguments[4]
    k, k_stride, v, v_stride = arguments[6], arguments[7], arguments[8], arguments[9]
    for number in range(arguments[5]):
        segment = _segment(arguments, number)
        for offset in range(segment[2]):
            row, (page, slot) = segment[0] + offset, divmod(segment[1] + offset, PAGE_TOKENS)
            key, value = floats_at(k + row * k_stride + 4 * head * dim), floats_at(v + row * v_stride + 4 * head * dim)
            target = _page_at(arguments, segment[3] + page, head)
            keys, values = uint16s_at(target + 2 * slot), uint16s_at(target + 2 * (dim * PAGE_TOKENS + slot * padded))
            for index in range(dim):  # the keys pass through the values' place, where their conversion vectorises
                values[index] = to_f16(key[index])
            for index in range(dim):
                keys[index * PAGE_TOKENS] = values[index]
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
def _attend(arguments: Any, index: int, thread: int) -> None:
    """A few queries of one segment on one KV head."""
    header, kv_heads, dim, padded = int64s_at(arguments[1]), arguments[2], arguments[3], arguments[4]
    q, q_stride, y, group, block = arguments[6], arguments[7], arguments[8], arguments[9], arguments[12]
    work, head = int64s_at(arguments[5] + 24 * (index // kv_heads)), index % kv_heads
    segment, first, count = _segment(arguments, work[0]), work[1], work[2]
    first_row, start, first_page = segment[0], segment[1], segment[3]
    length = start + (first + count - 1) // group + 1
    last_page = first_page + (length - 1) // PAGE_TOKENS
    pair, wide = 8 * padded, header[_SCORE_STRIDE]  # a row of scratch holds a query and its result
    queries, scores = arguments[10] + thread * arguments[11] * pair, header[_SCORES] + thread * arguments[11] * wide
    results = queries + 4 * padded

    scale = f32(1) / np.sqrt(f32(dim))
    for n in range(count):
        token, member = divmod(first + n, group)
        source = floats_at(q + (first_row + token) * q_stride + 4 * (head * group + member) * dim)
        for d in range(dim):
            floats_at(queries + n * pair)[d] = source[d] * scale

    # Pages lie anywhere, so each block is told how far off the next one is, to fetch it meanwhile.
    for position in range(0, length, _WIDTH):
        entry = first_page + position // PAGE_TOKENS
        page = _page_at(arguments, entry, head)
        keys, ahead = page + 2 * (position % PAGE_TOKENS), _page_at(arguments, min(entry + 1, last_page), head) - page
        for n in range(0, count, _ROWS):
            rows, out = min(_ROWS, count - n), scores + n * wide + 4 * position
            call_block(block, keys, 2 * PAGE_TOKENS, dim, queries + n * pair, pair, out, wide, rows, 0, ahead)

    for n in range(count):
        _softmax(floats_at(scores + n * wide), start + (first + n) // group + 1, length)

    for position in range(0, length, PAGE_TOKENS):
        entry, tokens = first_page + position // PAGE_TOKENS, min(PAGE_TOKENS, length - position)
        page = _page_at(arguments, entry, head)
        values, ahead = page + 2 * dim * PAGE_TOKENS, _page_at(arguments, min(entry + 1, last_page), head) - page
        for n in range(0, count, _ROWS):
            rows, weights = min(_ROWS, count - n), scores + n * wide + 4 * position
            for d in range(0, padded, _WIDTH):
                out = results + n * pair + 4 * d
                call_block(block, values + 2 * d, 2 * padded, tokens, weights, wide, out, pair, rows, position, ahead)

    for n in range(count):
        token, member = divmod(first + n, group)
        target = floats_at(y + 4 * (((first_row + token) * kv_heads + head) * group + member) * dim)
        for d in range(dim):
            target[d] = floats_at(results + n * pair)[d]
