import ctypes
import gc
import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from arrkernel.cpu import cpython, engine, machine
from tests.cpu.native import PYTHON


def sine_plus(number):
    return f"""
declare double @sin(double)
define double @f(double %x) {{
  %sine = call double @sin(double %x)
  %sum = fadd double %sine, {number}.0
  ret double %sum
}}"""


def call(library, x):
    return ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(library["f"])(x)


@pytest.mark.parametrize("effort", engine.Effort)
def test_code_runs_and_finds_libm(effort):
    assert call(engine.load(sine_plus(2), ["f"], effort=effort), 1) == math.sin(1) + 2


def test_cached_code_is_linked_to_the_present_addresses(monkeypatch, tmp_path):
    monkeypatch.setenv("ARRKERNEL_CACHE", str(tmp_path))
    text = "define double @f(double %x) {\n%y = load double, ptr @cell\nret double %y\n}"
    for value in [1.5, 2.5]:
        cell = ctypes.c_double(value)
        support = engine.Support("@cell = external global double", {"cell": ctypes.addressof(cell)})
        assert call(engine.load(text, ["f"], [support]), 0) == value
        monkeypatch.setattr(engine, "object_code", None)


def test_bad_text_and_missing_symbols_are_errors():
    with pytest.raises(RuntimeError, match="parsing error"):
        engine.load("define nonsense", ["f"])
    with pytest.raises(RuntimeError, match="dominate"):
        engine.load("define i8 @f() {\n%a = add i8 %b, 1\n%b = add i8 1, 1\nret i8 %a\n}", ["f"])
    with pytest.raises(RuntimeError, match="materialize"):
        engine.load(sine_plus(0).replace("@sin", "@no_such_function"), ["f"])


def test_parts_may_repeat_declarations():
    other = "declare double @sin(double) nounwind\ndeclare double @sinh(double)"
    text = engine.join(sine_plus(1), other, sine_plus(1))
    assert text.count("declare") == 2
    assert call(engine.load(text, ["f"]), 0) == 1


def test_threads_compile_at_once():
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda n: call(engine.load(sine_plus(n), ["f"]), 0), range(24))
        assert list(found) == list(range(24))


def test_a_builtin_reads_python_objects_and_keeps_its_code_alive():
    text = """
define ptr @scaled_first(ptr %self, ptr %arguments, i64 %count) {
  %array = call ptr @ark_argument(ptr %arguments, i64 0)
  %data = call ptr @ark_array_data(ptr %array)
  %first = load double, ptr %data
  %scalar = call ptr @ark_argument(ptr %arguments, i64 1)
  %factor = call double @PyFloat_AsDouble(ptr %scalar)
  %product = fmul double %first, %factor
  %result = call ptr @PyFloat_FromDouble(double %product)
  ret ptr %result
}"""
    library = engine.load(text, ["scaled_first"], [PYTHON])
    function, alive = cpython.builtin(library, "scaled_first"), weakref.ref(library)
    del library
    gc.collect()
    assert function(np.arange(9.0)[6:], 0.5) == function(np.arange(4.0)[::-1], np.float64(1)) == 3
    del function
    assert alive() is None


@pytest.mark.parametrize(
    ("name", "register"), [("sse4", "xmm"), ("avx2", "ymm"), ("avx512", "zmm"), ("neon", ".4s")]
)
def test_each_machine_uses_its_widest_registers(name, register):
    target = machine.EXAMPLES[name]
    vector = f"<{target.vector_bytes // 4} x float>"
    text = f"define {vector} @f({vector} %x) {{\n%y = fmul {vector} %x, %x\nret {vector} %y\n}}"
    code = engine.assembly(text, machine=target)
    assert register in code and code.count("mul") == 1


def test_caches_grow_with_their_level():
    assert 4096 <= machine.cache_bytes(1) < machine.cache_bytes(2)
