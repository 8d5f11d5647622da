"""Every way of running a sweep gives what the interpreter gives."""

import functools

import numpy as np
import pytest

from arrkernel import ir
from arrkernel.cpu import compile_program, engine
from arrkernel.cpu.executable import Source
from arrkernel.cpu.machine import EXAMPLES, host
from arrkernel.cpu.tuning import Tuning
from tests.cpu.kernels import KERNELS, Kernel

AVX2 = EXAMPLES["avx2"]
EAGER = dict(threads=3, hot_cycles=0, thread_cycles=4, task_cycles=40, tile_points=32)
TUNINGS = {
    "default": Tuning(),
    "scalar threads": Tuning(lanes="none", **EAGER, stack_bytes=0),
    "inner lanes": Tuning(lanes="inner", threads=1, hot_cycles=0, stream_bytes=0),
    "outer lanes": Tuning(lanes="outer", threads=1),
    "inner lanes, threads": Tuning(lanes="inner", **EAGER, stream_bytes=0),
    "outer lanes, threads": Tuning(lanes="outer", **EAGER),
    "avx2": Tuning(AVX2, **EAGER, stream_bytes=0),
    "sse4": Tuning(EXAMPLES["sse4"], **EAGER, stream_bytes=0),  # As narrow as NEON, and it runs.
}
SIZES = [(0, 0), (0, 3), (3, 0), (1, 1), (2, 65), (15, 17), (16, 16), (33, 8), (129, 3), (4, 130)]


@functools.cache
def reference(name, n, m):
    kernel = Kernel(KERNELS[name])
    arguments = kernel.arguments(n, m)
    return [*ir.interpret(kernel.program, *arguments), *arguments]


def check(name, kernel, tuning, sizes):
    if not host().can_run(tuning.machine):
        pytest.skip("this machine lacks those instructions")
    run = compile_program(kernel.program, tuning).run
    for n, m in sizes:
        arguments = kernel.arguments(n, m)
        for got, want in zip([*run(*arguments), *arguments], reference(name, n, m), strict=True):
            assert type(got) is type(want)
            np.testing.assert_array_equal(got, want, f"at {n} by {m}", strict=True)


@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize("name", KERNELS)
def test_sizes_that_vary(name, tuning):
    check(name, Kernel(KERNELS[name]), TUNINGS[tuning], SIZES)


@pytest.mark.parametrize("machine", [host(), AVX2][: 1 + host().has_avx512], ids=lambda m: m.cpu)
@pytest.mark.parametrize("name", KERNELS)
def test_rows_that_are_staged_and_jammed(name, machine):
    tuning = Tuning(machine, lanes="outer", **EAGER, stream_bytes=0)
    check(
        name,
        Kernel(KERNELS[name], typical=(100, 100), least=1),
        tuning,
        [*SIZES[3:], (200, 5), (7, 200)],
    )


@pytest.mark.parametrize("options", [{}, EAGER | {"stream_bytes": 0}], ids=["cold", "hot"])
@pytest.mark.parametrize("name", KERNELS)
def test_partial_steps_that_step_back(name, options):
    kernel = Kernel(KERNELS[name], typical=(300, 300), least=32)
    check(name, kernel, Tuning(AVX2, **options), [(32, 47), (65, 33)])


@pytest.mark.parametrize("sizes", [(16, 16), (129, 3), (4, 130)], ids=str)
@pytest.mark.parametrize("name", KERNELS)
def test_constant_sizes(name, sizes):
    check(name, Kernel(KERNELS[name], sizes=sizes), Tuning(**EAGER), [sizes])


@pytest.mark.parametrize(("kind", "elf_machine"), [("neon", 0xB7), ("avx512", 0x3E)])
@pytest.mark.parametrize("name", KERNELS)
def test_code_is_generated_for_other_machines(name, kind, elf_machine):
    source = Source(Kernel(KERNELS[name]).program, Tuning(EXAMPLES[kind], **EAGER))
    text = engine.join(source.text, *(support.text for support in source.support()))
    assert engine.object_code(text, source.effort, EXAMPLES[kind])[18] == elf_machine
