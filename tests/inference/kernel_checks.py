"""Each kernel against NumPy on odd shapes. test_kernels.py runs this once for each instruction set."""

from dataclasses import dataclass

import numpy as np

from inference.backends.choice import make_backend
from inference.forms import Codes, Form, Kind
from inference.rope import make_rope
from inference.spec import Precision
from inference.step import Segment

rng = np.random.default_rng(0)


@dataclass
class InMemory:
    values: np.ndarray
    origin = ""
    shape = property(lambda self: self.values.shape)

    def read(self):
        return self.values

    def chunks(self):
        return iter(np.array_split(self.values, min(3, len(self.values))))


class Coded:
    """A random quantised matrix, and in `values` what it stands for."""

    staging_bytes, origin = 0, ""

    def __init__(self, kind, outputs, groups):
        self.form, self.shape, self._groups = Form.grouped(kind, groups), (outputs, len(groups)), groups
        scales = normal(outputs, groups.max() + 1) / 2**self.form.bits
        if kind in (Kind.INT4, Kind.INT8):
            scales = scales.astype(np.float16).astype(np.float32)
        codes = rng.integers(0, 2**self.form.bits, self.shape, np.uint8)
        if kind is Kind.FP8:
            codes[codes & 0x7F == 0x7F] = 0
            exponent, mantissa = (codes >> 3 & 15).astype(int), (codes & 7) / 8
            steps = np.where(codes < 128, 1, -1) * np.ldexp(mantissa + (exponent > 0), np.maximum(exponent, 1) - 7)
            zeros = None
        else:
            zeros = rng.integers(0, 2**self.form.bits, scales.shape, np.uint8)
            steps = codes.astype(np.float64) - zeros[:, groups]
        self._codes, self.values = (codes, scales, zeros), steps * scales[:, groups]

    def groups(self):
        return self._groups

    def codes(self):
        for first in range(0, self.shape[0], 13):
            yield Codes(*(None if part is None else part[first : first + 13] for part in self._codes))


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def by_groups(values, rounding):
    padded = np.pad(values, ((0, 0), (0, -values.shape[1] % 32))).reshape(len(values), -1, 32)
    return rounding(padded).reshape(len(values), -1)[:, : values.shape[1]]


def as_held(weights, precision):
    if precision == "f16":
        return weights.astype(np.float16).astype(np.float32)
    if precision == "bf16":
        mantissa, exponent = np.frexp(weights)
        return np.ldexp(np.rint(mantissa * 256) / 256, exponent)
    # The quantiser is free to choose its scales, so they are read back. test_kernels.py checks how good they are.
    from inference.backends.cpu.target import LANES

    (matrix,) = make_backend(Precision(precision), 2).load_linear([InMemory(weights)], []).matrices
    scales = matrix.strips[:, :, -2 * LANES :].view(np.float16).transpose(0, 2, 1).reshape(-1, matrix.form.tiles, 1)
    scale, half = scales[: len(weights)].astype(np.float32), 8 if precision == "q4" else 128
    steps = by_groups(weights, lambda groups: np.rint(groups * (1 / np.where(scale == 0, 1, scale))))
    return by_groups(steps.clip(-half, half - 1), lambda groups: groups * scale)


def as_multiplied(x, precision):
    def rounding(groups):
        peak = np.maximum(np.abs(groups).max(-1, keepdims=True), 1e-30)
        return np.rint(groups * (127 / peak)) * peak / 127

    return by_groups(x, rounding) if precision.startswith("q") else x


def check_linear(precision):
    backend = make_backend(Precision(precision), 3)
    for outputs, inputs in [(1, 1), (7, 33), (50, 96), (129, 260)]:
        parts, bias = [normal(outputs, inputs), normal(5, inputs) * 1e-4], normal(outputs + 5)
        parts[0][0, :32] = 0
        matrix = backend.load_linear([InMemory(part) for part in parts], [InMemory(bias)])
        held = as_held(np.concatenate(parts), precision).astype(np.float64)
        for rows in (*range(1, 18), 37):
            x = normal(rows, inputs)
            x[-1, :32] = 0
            expected = as_multiplied(x, precision) @ held.T + bias
            np.testing.assert_allclose(backend.linear(x, matrix), expected, atol=1e-4, rtol=1e-5)

    # The largest products, all of one sign, are where 16-bit partial sums would overflow.
    extreme = np.ones((2, 64), np.float32)
    extreme[:, ::32] = -1
    x, held = np.array([[1] * 64, [-1] * 64], np.float32), as_held(extreme, precision)
    np.testing.assert_allclose(backend.linear(x, backend.load_linear([InMemory(extreme)], [])), x @ held.T, rtol=1e-5)

    table, rows = normal(45, 70), [44, 0, 17, 17]
    expected = as_held(table, Precision(precision).for_vocabulary)[rows]
    np.testing.assert_array_equal(backend.embed(rows, backend.load_vocabulary(InMemory(table))), expected)


def check_stored(kind):
    backend = make_backend(Precision.STORED, 3)
    for inputs, size in [(8, 8), (70, 70), (96, 16), (200, 64), (256, 128), (300, 128), (120, 40)]:
        in_order = np.arange(inputs, dtype=np.int32) // size
        shuffled = rng.permutation(in_order)
        parts = [Coded(kind, 7, in_order), Coded(kind, 50, in_order), Coded(kind, 33, shuffled)]
        parts.append(InMemory(normal(5, inputs)))
        bias = normal(95)
        stack = backend.load_linear(parts, [InMemory(bias)])
        for rows in (1, 2, 3, 4, 9, 16, 19):
            # Whole numbers, with 127 in every tile, are quantised without loss however the tiles are cut.
            x = rng.choice(np.float32([127, -127, 127, -127, 127, -127, 127, -127, 50, -3, 0]), (rows, inputs))
            expected = x @ np.concatenate([part.values for part in parts]).T.astype(np.float64) + bias
            np.testing.assert_allclose(backend.linear(x, stack), expected, atol=0.01, rtol=1e-5)
    table = normal(45, 70)
    np.testing.assert_array_equal(backend.embed([44, 0], backend.load_vocabulary(InMemory(table))), table[[44, 0]])


def check_attention(heads, kv_heads, dim):
    backend = make_backend(Precision.F16, 3)
    cache, pages = backend.kv_cache(6, kv_heads, dim), (4, 1, 5)
    q, k, v = 3 * normal(75, heads * dim), normal(75, kv_heads * dim), normal(75, kv_heads * dim)
    v[3, 0], v[4, 0] = 1e6, 1e-6  # beyond float16, and among its denormals
    got = []
    for a, b in [(0, 1), (1, 34), (34, 35), (35, 75)]:
        batch = backend.batch([Segment(0, a, (0,) * (b - a), pages, 0)], make_rope(dim, 1e4, 99, {}))
        got.append(backend.attention(q[a:b], k[a:b], v[a:b], cache, batch))
    k, v = (x.clip(-65504, 65504).astype(np.float16).astype(np.float64).reshape(75, kv_heads, dim) for x in (k, v))
    k, v = (x.repeat(heads // kv_heads, 1) for x in (k, v))
    scores = np.einsum("qhd,khd->hqk", q.reshape(75, heads, dim), k) / np.sqrt(dim)
    weights = np.exp(scores) * np.tri(75)
    expected = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v).reshape(75, -1)
    np.testing.assert_allclose(np.concatenate(got), expected, atol=2e-5, rtol=1e-4)


def check_gate():
    gate = np.linspace(-200, 200, 4001, dtype=np.float32)
    got = make_backend(Precision.F16, 2).gate(np.concatenate([gate, np.full_like(gate, 2)])[None])[0]
    np.testing.assert_allclose(got, 2 * gate / (1 + np.exp(-gate.astype(np.float64))), atol=1e-12, rtol=1e-5)


if __name__ == "__main__":
    for precision in ("q4", "q8", "bf16", "f16"):
        check_linear(precision)
    for kind in (Kind.INT4, Kind.INT8, Kind.INT4_WIDE, Kind.INT8_WIDE, Kind.FP8):
        check_stored(kind)
    for shape in [(4, 4, 64), (6, 2, 20), (5, 1, 96)]:
        check_attention(*shape)
    check_gate()
    from inference.backends.cpu.target import ISA

    print(f"checked {ISA.name}")
