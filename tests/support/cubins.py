"""Compiles the Triton kernel for real cards, which needs no GPU. `all` does every kind on every card."""

import sys
from itertools import cycle, product
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from inference.backends.arrays.layouts import Planes
from inference.backends.arrays.library import Choice, Matrix
from inference.backends.pytorch import fused
from inference.backends.pytorch.library import DTYPES
from inference.forms import BF16, F32, Form
from tests.support.matrices import QUANTISED

CARDS = [(90, "bf16", "bf16"), (86, "bf16", "f32"), (75, "f16", "f32"), (120, "bf16", "bf16")]  # and their two types
TYPES = DTYPES | {"words": torch.int32, "u8": torch.uint8, "e8m0": torch.uint8, "i8": torch.int8}
EXPERTS = torch.zeros(80, dtype=torch.int64)
USES = [(1, None), (8, None), (128, None), (8, Choice(EXPERTS[:8], False, 1)), (80, Choice(EXPERTS, True, 10))]


def compiled(kind, card, use):
    (capability, half, dtype), (rows, choice) = card, use
    half = "f32" if kind == F32 else half
    form = Form.grouped(kind, np.arange(4096) // (256 if kind.sub else 128 if kind.zeros else 32))
    fields = {"weights": (1, half)} if kind.is_dense else Planes().fields(form)
    matrix = Matrix(form, {name: torch.empty(1, dtype=TYPES[own]) for name, (_, own) in fields.items()}, 8, 4096, half)
    x = torch.empty(rows, 4096, dtype=DTYPES[dtype])
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    grid, given = fused.launch(x, x, matrix, choice, torch.empty(16) if kind.table else None)
    return fused.product.warmup(grid=grid, **given)  # all of a launch but its last step


if __name__ == "__main__":
    kinds = [*QUANTISED, BF16, F32]
    cases = list(product(kinds, CARDS, USES) if sys.argv[1:] else zip(kinds, cycle(CARDS), cycle(USES)))
    for kind, card, use in cases:
        kernel = compiled(kind, card, use)
        assert kernel.asm["cubin"] and kernel.metadata.shared <= 65536, (kind, card, kernel.metadata.shared)
        assert "mma" in kernel.asm["ptx"] or kind == F32 or card[0] < 80 or use is USES[0] or use is USES[3], (
            kind,
            card,
        )
    print("compiled", len(cases))
