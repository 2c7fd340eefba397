"""How far results are from the right ones."""

import numpy as np


def row_errors(got, expected):
    """Each as a share of its row's length."""
    assert got.shape == expected.shape
    return np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)


def typical_error(got, expected):
    """The median over positions: rounding may tip a near tie between two experts at a few."""
    return np.median(row_errors(got, expected))


def assert_close(backend, got, expected, precision=""):
    """Within what 8 bits of mantissa explain, or at `:f32` what 24 do."""
    assert row_errors(backend.numpy(got), expected).max() < (1e-5 if precision == "f32" else 0.02)
