import struct
import subprocess
import sys

import pytest

from arrkernel import cache
from arrkernel.cuda import nvrtc
from arrkernel.cuda.parameters import ParameterLayout
from arrkernel.errors import CompileError
from tests.conftest import require

SOURCE = """extern "C" __global__ void axpy(float* x, signed char c, double a, float2 f, int n) {
    __shared__ float staged[32];
    staged[n] = x[0] * x[1] + x[2];
    __syncthreads();
    x[3] = staged[c] / sqrtf(x[4]) + a + f.x;
}"""


@pytest.fixture(autouse=True)
def needs_nvrtc():
    require("sim")


def test_arithmetic_is_exact_and_lines_are_kept():
    ptx = nvrtc.compile_ptx(SOURCE)
    assert all(text in ptx for text in ("mul.rn.f32", "div.rn.f32", "sqrt.rn.f32", ".loc\t1 3 "))
    assert "fma." not in ptx and ".ftz" not in ptx


def test_a_second_compilation_comes_from_disk():
    first = nvrtc.compile_cubin(SOURCE, 80)
    before = cache.misses()
    assert nvrtc.compile_cubin(SOURCE, 80) == first and cache.misses() == before
    assert first.cubin.startswith(b"\x7fELF")


def test_resources_show_shared_memory_and_spills():
    report = nvrtc.resources(SOURCE, 75)["axpy"]
    assert (report.shared, report.spill_stores) == (128, 0) and report.registers > 0
    hungry = """extern "C" __global__ void __launch_bounds__(1024, 2) k(volatile float* x) {
        float held[64];
        for (int i = 0; i < 64; ++i) held[i] = x[i];
        for (int i = 0; i < 64; ++i) x[i] = held[63 - i];
    }"""
    assert nvrtc.resources(hungry)["k"].spill_stores > 0


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_error_quotes_its_line(newline):
    with pytest.raises(CompileError, match='"nowhere" is undefined') as caught:
        nvrtc.compile_ptx(SOURCE.replace("x[4]", "nowhere").replace("\n", newline))
    assert caught.value.span.line == 5 and "sqrtf(nowhere)" in str(caught.value)


def test_a_null_character_does_not_cut_the_source_short():
    with pytest.raises(CompileError, match="null"):
        nvrtc.compile_ptx(SOURCE + "\0 more")


def test_parameters_are_aligned_and_wrap():
    layout = ParameterLayout(nvrtc.compile_ptx(SOURCE), "axpy")
    packed = layout.pack([2**63, 255, 0.5, b"12345678", -2])
    assert packed == struct.pack("<Qb7xd8si", 2**63, -1, 0.5, b"12345678", -2)


def test_without_nvrtc_the_cpu_works_and_sim_says_what_to_install(tmp_path):
    program = """
import sys
sys.modules["cuda.bindings"] = None
import numpy as np, arrkernel as ark
print(ark.jit(lambda x: (x * 2).sum(), strict=True)(np.arange(4)))
try:
    ark.to_device([1], "sim")
except ark.TargetError as error:
    print(error)
"""
    script = tmp_path / "without.py"
    script.write_text(program)
    output = subprocess.check_output([sys.executable, script], text=True)
    assert output.startswith("12\n") and "pip install" in output and "nvidia-cuda-nvrtc" in output
