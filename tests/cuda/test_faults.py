"""Failed checks, awkward names, changing sizes, and indices past 32 bits."""

import numpy as np
import pytest

import arrkernel as ark
from arrkernel import ir
from arrkernel.cuda import nvrtc
from arrkernel.cuda.generate import generate
from arrkernel.cuda.kernels.groups import THREAD, Group
from arrkernel.cuda.kernels.text import identifier
from arrkernel.cuda.kernels.versions import Version
from arrkernel.cuda.plan import Task
from arrkernel.runtime.offload import compile_for_device
from arrkernel.runtime.testing import run_cell
from tests.cuda.harness import H100, assert_same, code, compiled, floats, launches, whole


def fails_and_recovers(function, table, keys, at):
    """The simulator would report a bad address, a lone barrier or a look-back that never ends."""
    jitted, wrong = compiled(function), keys.copy()
    wrong.flat[at] = 10**9
    assert_same(jitted(table, keys), function(table, keys))
    with pytest.raises(IndexError):
        jitted(table, wrong)
    assert_same(jitted(table, keys), function(table, keys))


@pytest.mark.parametrize("at", [0, 12345, -1])
def test_a_failed_check_in_a_scan_or_before_a_last_block(at):
    def gathered(table, keys):
        found = table[keys]
        return np.cumsum(found), found[found > 50], table[found.argmax() % 100]

    fails_and_recovers(gathered, whole(99, 100), whole(100, 30000), at)


VERSIONS = [Version(group) for group in (THREAD, Group(4), Group(128), Group(16, 8))]
VERSIONS += [Version(Group(256), is_split=True), Version(Group(16, 32), is_split=True)]


@pytest.mark.parametrize("version", VERSIONS, ids=str)
def test_a_failed_check_in_one_row_strands_no_barrier(force, version):
    def gathered(table, keys):
        return np.cumsum(table[keys] + table[keys[:, :1]], axis=1).max(axis=1)

    force(version)
    for at in (7 * 5000, 7 * 5000 + 4500):
        fails_and_recovers(gathered, whole(99, 100), whole(100, 19, 5000), at)


def test_unsorted_offsets_touch_no_bad_memory():
    offsets = np.array([0, 5000, 10**9, -7, 9000])
    with pytest.raises(ValueError, match="offsets"):
        compiled(lambda o, x: ark.segmented_reduce(np.add, 0, o, x))(offsets, floats(9000))


def test_names_and_comments_stay_text():
    names = {"np": np, "float": floats(9000), "threadIdx": floats(9000), "Δt": 0.5}
    cell = (
        "int = float * Δt  # */ ends no comment, nor does this \\\n"
        "NULL = expf = np.exp(int) + threadIdx\n"
        "__global__ = scan = np.cumsum(NULL * NULL)\n"
    )
    expected = dict(names)
    exec(cell, expected)
    run_cell(cell, names, target="sim", strict=True)
    assert_same(names["scan"], expected["scan"])
    (launch,) = launches()
    assert "// line 3: __global__ = scan" in code(launch)
    lines = launch.source.splitlines()
    assert [span.line for n, span in launch.source_spans.items() if "expf(" in lines[n - 1]] == [2]


@pytest.mark.parametrize(
    ("name", "safe"), [("Δt", "delta_t"), ("naïve", "naive"), ("__x__y", "x_y"), ("_1", "v1")]
)
def test_identifiers(name, safe):
    assert identifier(name) == safe


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64])
def test_integers_wrap(dtype):
    def wrapped(x):
        return x + 1 > x, x * x, -x < x, x << 3, x.prod(dtype=x.dtype)

    limits = np.iinfo(dtype)
    x = np.resize(np.array([limits.max, limits.min + 1, limits.max - 2, 3], dtype), 9001)
    assert_same(compiled(wrapped)(x), wrapped(x))


def test_many_sizes_need_few_kernels():
    def normalised(x):
        return x / np.abs(x).max(axis=1, keepdims=True)

    function, sources = compiled(normalised), set()
    for length in range(40, 1000, 23):
        assert_same(function(floats(20, length)), normalised(floats(20, length)))
        sources.update(launch.source for launch in launches())
    assert len(sources) <= 12


def large_sum(extents, is_nested):
    b, out = ir.Builder(), ir.Array("out", ir.INT64, [])
    x = ir.Array("x", ir.FLOAT32, extents)
    add = ir.primitive("add", ir.INT64)
    with b.sweep(extents[: 1 if is_nested else None]) as rows:
        with b.sweep(extents[1:] if is_nested else []) as row:
            value = b.cast(b.load(x, rows.indices + row.indices), ir.INT64)
            (value,) = row.fold(add, [value]) if is_nested else (value,)
        (total,) = rows.fold(add, [value])
    b.store(out, [], total)
    program = ir.Program("large", (x, out), b.finish())
    return Task(program, program.body.body[0], frozenset([x]))


@pytest.mark.parametrize(
    ("extents", "is_nested", "is_wide"),
    [
        ([2**30], False, False),
        ([2**31 + 5], False, True),
        ([2**16, 2**16], False, True),
        ([2**24, 1000], True, True),
        ([2**10, 1000], True, False),
        ([9, 2**32], True, True),
    ],
)
def test_indices_are_as_wide_as_they_must_be(extents, is_nested, is_wide):
    launch = generate(large_sum(extents, is_nested), H100).launches[0]
    lines = [line for line in code(launch).splitlines() if "x[" in line or " first" in line]
    assert any("long long" in line or "ll *" in line for line in lines) == is_wide
    assert "error" not in nvrtc.compile_cubin(launch.source, 75).log


def test_elements_past_32_bits_are_reached():
    """Three rows of an array whose last row starts past byte 2**31."""
    b, x = ir.Builder(), ir.Array("x", np.dtype(np.uint8), [3, 9000])
    whole_memory = b.alloc(x.dtype, [2**31 + 10000])
    large = b.view(whole_memory, ir.ZERO, x.shape, [ir.Const(2**30 + 16), ir.ONE])
    with b.sweep(x.shape) as sweep:
        b.store(large, sweep.indices, b.load(x, sweep.indices))
    with b.sweep([9000]) as sweep:
        value = b.cast(b.load(large, [2, 8999 - sweep.indices[0]]), ir.INT64)
        (total,) = sweep.fold(ir.primitive("add", ir.INT64), [value])
    data = whole(256, 3, 9000).astype(np.uint8)
    executable = compile_for_device(ir.Program("far", (x,), b.finish([total])), "sim")
    assert executable.run(data) == (data[2].sum(),)
