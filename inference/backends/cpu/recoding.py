"""Matrices that were stored quantised, moved into the strips of blocks.py with every value unchanged."""

import numpy as np
from numpy.typing import NDArray

from inference.backends.cpu.blocks import FP8_SHRINK, strip_width
from inference.backends.cpu.target import ISA, LANES
from inference.forms import Codes, Form, Kind, Quantised, arrange
from inference.spec import GROUP

DENSE_WIDTH = strip_width(ISA, Kind.F16)


def write_codes(strips: NDArray[np.uint8], first_row: int, matrix: Quantised) -> None:
    form = matrix.form
    columns, owners = arrange(matrix.groups(), form.tile_inputs)
    for codes in matrix.codes():
        rows = np.arange(first_row, first_row + len(codes.values))
        # Any weight will do at a padded place, since the input there is zero.
        values = codes.values.take(columns, 1) if form.order or len(columns) > codes.values.shape[1] else codes.values
        zeros = None if codes.zeros is None else codes.zeros[:, owners]
        tiled = Codes(values.reshape(len(rows), form.tiles, -1), codes.scales[:, owners], zeros)
        (_write_fp8 if form.kind is Kind.FP8 else _write_integers)(strips, form, rows, tiled)
        first_row += len(rows)


def _write_integers(strips: NDArray[np.uint8], form: Form, rows: NDArray[np.intp], tiled: Codes) -> None:
    assert tiled.zeros is not None
    (strip, lane), scales_at, values = np.divmod(rows, LANES), 4 * form.bits * LANES, tiled.values
    if form.bits == 4:
        values = values[:, :, : GROUP // 2] | (values[:, :, GROUP // 2 :] << np.uint8(4))
    words = strips[:, :, :scales_at].view(np.uint32).reshape(*strips.shape[:2], form.bits, LANES)
    words[strip, :, :, lane] = values.view(np.uint32)
    scale_type = np.float16 if form.kind in (Kind.INT4, Kind.INT8) else np.float32
    strips[:, :, scales_at:-LANES].view(scale_type)[strip, :, lane] = tiled.scales
    strips[:, :, -LANES:][strip, :, lane] = tiled.zeros


def _write_fp8(strips: NDArray[np.uint8], form: Form, rows: NDArray[np.intp], tiled: Codes) -> None:
    (strip, lane), scales_at = np.divmod(rows, DENSE_WIDTH), form.tile_inputs * DENSE_WIDTH
    strips[:, :, :scales_at].reshape(*strips.shape[:2], -1, DENSE_WIDTH)[strip, :, :, lane] = tiled.values
    # The kernel would read e4m3's NaN as a number, and a broken model must be noticed.
    broken = (tiled.values & 0x7F).max(2) == 0x7F
    strips[:, :, scales_at:].view(np.float32)[strip, :, lane] = np.where(broken, np.nan, tiled.scales * FP8_SHRINK)
