import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from llvmlite import binding

from tests.inference.kernel_checks import InMemory, normal
from tests.support.shards import backend_for

X86 = platform.machine() == "x86_64"
FEATURES = binding.get_host_cpu_features() if X86 else {}
CHECKS = Path(__file__).with_name("kernel_checks.py")


def python(*arguments, **env):
    return subprocess.run([sys.executable, *arguments], env=os.environ | env, capture_output=True, text=True)


@pytest.mark.parametrize("isa", ["avx512vnni", "avx2", "portable", "portable16"])
def test_kernels_match_numpy(isa):
    if isa.startswith("avx") and not FEATURES.get(isa):
        pytest.skip(f"this CPU lacks {isa}")
    # The portable kernel must need nothing beyond the architecture's baseline.
    baseline = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""} if isa == "portable" else {}
    result = python(CHECKS, HEARTH_ISA=isa, **baseline)
    assert result.stdout == f"checked {isa}\n", result.stderr


@pytest.mark.skipif(not X86, reason="needs an x86-64 compiler target")
def test_the_vnni_kernel_compiles_to_its_instruction_on_any_x86():
    script = """
import numba
from inference.backends.cpu.blocks import fp8_block, int4_block, int8_wide_block, q4_block, q8_block
@numba.njit("void(int64)")
def each(a):
    q4_block(a, a, a, a, a, a, a, a, False)
    q8_block(a, a, a, a, a, a, a, a, False)
    int4_block(a, a, a, a, a, a, a, a, False)
    int8_wide_block(a, a, a, a, a, a, a, a, False)
    fp8_block(a, a, a, a, a, a, a, a, False)
print(each.inspect_asm(each.signatures[0]))
"""
    features = "+avx,+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vnni"
    result = python("-c", script, NUMBA_CPU_NAME="icelake-server", NUMBA_CPU_FEATURES=features)
    products = [line for line in result.stdout.splitlines() if "vpdpbusd" in line and "zmm" in line]
    assert len(products) >= 4 * 8 * (1 + 2 + 3 + 4), result.stderr


def test_an_instruction_set_that_the_cpu_lacks_is_refused():
    result = python(CHECKS, HEARTH_ISA="avx2", NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
    assert "this CPU runs only portable" in result.stderr


def test_a_second_process_compiles_nothing_and_needs_no_torch():
    backend_for("q4")
    script = "import sys, inference.backends.cpu.backend; assert 'torch' not in sys.modules"
    result = python("-c", script, NUMBA_DEBUG_CACHE="1")
    assert result.returncode == 0 and "data loaded" in result.stdout and "data saved" not in result.stdout


def test_more_threads_than_cores_never_lose_or_repeat_a_task():
    weights, x = [InMemory(normal(512, 64))], normal(3, 64)
    one, many = backend_for("q4", 1), backend_for("q4", 8)
    expected, matrix = one.linear(x, one.load_linear(weights, [])), many.load_linear(weights, [])
    for turn in range(5000):
        assert np.array_equal(many.linear(x * 2 ** (turn % 3), matrix), expected * 2 ** (turn % 3))
