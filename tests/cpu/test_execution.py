"""What a compiled program promises besides its values: failures, memory, views and accuracy."""

import ctypes
import math
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from arrkernel import ir
from arrkernel.cpu import compile_program, memory
from arrkernel.cpu.tuning import Tuning
from arrkernel.ir import BOOL, FLOAT32, FLOAT64, INT64, Const, primitive
from tests.cpu.kernels import KERNELS, UINT8, Kernel

THREADED = Tuning(threads=3, thread_cycles=4, task_cycles=40, tile_points=32, stack_bytes=0)


def compiled(build, *params, tuning=None):
    b = ir.Builder()
    results = build(b, *params)
    program = ir.Program("test", params, b.finish(results))
    ir.check_program(program)
    return compile_program(program, tuning)


def assert_leaks_nothing(action):
    """Every block that `action` takes comes back, so repeating it needs no new ones."""
    memory.release()
    action()
    made = memory._pool.blocks_made
    for _ in range(50):
        action()
    assert memory._pool.blocks_made - made < 10  # Threads may overlap in a new way.


@pytest.mark.parametrize("tuning", [Tuning(), THREADED], ids=["default", "threads"])
@pytest.mark.parametrize("position", [0, 777, 999])
def test_a_failed_check_is_raised_and_leaks_nothing(tuning, position):
    def lookup(b, keys, table):
        y = b.alloc(FLOAT64, [1000])
        with b.sweep([1000]) as s:
            scratch = b.alloc(FLOAT64, [100], Const(0, FLOAT64))
            key = b.load(keys, s.indices)
            b.check(b.op("le", 0, key), "negative")
            b.check(b.op("lt", key, 4), "too large")
            (total,) = b.scan(primitive("add", FLOAT64), [b.load(table, [key])])
            b.store(y, s.indices, b.op("add", total, b.load(scratch, [key])))
        return [y]

    params = ir.Array("keys", INT64, [1000]), ir.Array("table", FLOAT64, [4])
    run, keys = compiled(lookup, *params, tuning=tuning).run, np.ones(1000, int)
    np.testing.assert_array_equal(run(keys, np.arange(4.0))[0], np.arange(1, 1001))
    keys[position] = 2**40

    def fail():
        with pytest.raises(ir.CheckFailed, match="too large"):
            run(keys, np.arange(4.0))

    assert_leaks_nothing(fail)


@pytest.mark.parametrize("name", KERNELS)
def test_memory_comes_back(name):
    kernel = Kernel(KERNELS[name])
    run, arguments = compile_program(kernel.program, THREADED).run, kernel.arguments(40, 30)
    references = [sys.getrefcount(argument) for argument in arguments[2:]]
    assert_leaks_nothing(lambda: run(*arguments))
    assert [sys.getrefcount(argument) for argument in arguments[2:]] == references


def test_memory_does_not_grow_with_trips():
    kernel = Kernel(KERNELS["time_steps"])
    run = compile_program(kernel.program).run
    memory.release()
    run(*kernel.arguments(4000, 4000))
    assert memory.idle_bytes() <= 4 * 16384


def test_a_temporary_is_freed_at_its_last_use():
    def chain(b, x):
        for _ in range(10):
            y = b.alloc(FLOAT64, x.shape)
            with b.sweep(x.shape) as s:
                b.store(y, s.indices, b.op("add", b.load(x, s.indices), 1))
            x = y
        return [x]

    run = compiled(chain, ir.Array("x", FLOAT64, [2**16])).run
    memory.release()
    assert run(np.zeros(2**16))[0].min() == 10
    assert memory.idle_bytes() == 2 * 8 * 2**16


@pytest.mark.parametrize("size", [2**45, 2**62])
def test_an_impossible_allocation_raises(size):
    run = compiled(lambda b, n: [b.alloc(FLOAT64, [n, 4])], ir.Var("n", INT64, (0, 2**62))).run
    with pytest.raises(MemoryError, match="Unable to allocate"):
        run(size)


def test_results_share_memory_as_in_the_program():
    def views(b, x):
        y = b.alloc(FLOAT64, [6], Const(2, FLOAT64))
        every_other = [Const(3)], [Const(2)]
        return b.view(y, ir.ONE, *every_other), y, y, x, b.view(x, ir.ONE, *every_other)

    x = np.arange(6.0)
    x.flags.writeable = False
    part, whole, again, same, borrowed = compiled(views, ir.Array("x", FLOAT64, [6])).run(x)
    assert whole.flags.owndata and part.base is whole and again is whole
    assert same is x and borrowed.base is x and not borrowed.flags.writeable
    part[:] = 5
    assert whole.tolist() == [2, 5] * 3 and borrowed.tolist() == [1, 3, 5]


def test_a_short_result_does_not_hold_a_long_block():
    def prefix(b):
        return [b.view(b.alloc(FLOAT64, [2**20], Const(7, FLOAT64)), ir.ZERO, [Const(3)], [ir.ONE])]

    run = compiled(prefix).run
    memory.release()
    (result,) = run()
    assert result.tolist() == [7, 7, 7] and memory.idle_bytes() >= 8 * 2**20


def test_scalars_pass_through():
    dtypes = sorted(ir.DTYPES, key=str)
    run = compiled(lambda b, *params: params, *(ir.Var("x", dtype) for dtype in dtypes)).run
    largest = [np.iinfo(t).max if t.kind in "iu" else 1 for t in dtypes]
    for given in (largest, [t.type(value) for t, value in zip(dtypes, largest)]):
        assert [(r.dtype, r.item()) for r in run(*given)] == list(zip(dtypes, largest))
    with pytest.raises(TypeError, match="11 arguments"):
        run(1)
    with pytest.raises(TypeError):
        run(*["text"] * 11)


@pytest.mark.parametrize("lanes", ["best", "none"])
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64])
def test_long_sums_are_as_accurate_as_numpys(dtype, lanes):
    def total(b, x):
        with b.sweep(x.shape) as s:
            results = s.fold(primitive("add", dtype), [b.load(x, s.indices)])
        return results

    size = 2**21 + 5
    run = compiled(total, ir.Array("x", dtype, [size]), tuning=Tuning(lanes=lanes)).run
    x = np.full(size, 0.1, dtype)
    assert abs(run(x)[0] / (float(x[0]) * size) - 1) < 4 * np.finfo(dtype).eps
    for special, wanted in [(np.inf, np.inf), (np.nan, np.nan)]:
        x[1000] = special
        np.testing.assert_equal(run(x)[0], wanted)
    assert math.copysign(1, run(np.full(size, -0.0, dtype))[0]) == -1


@pytest.mark.parametrize("op", ["min", "max"])
def test_a_nan_wins_wherever_it_is(op):
    def extremes(b, x, y):
        z = b.alloc(FLOAT32, x.shape)
        with b.sweep(x.shape) as s:
            value = b.op(op, b.load(x, s.indices), b.load(y, s.indices))
            b.store(z, s.indices, value)
            (result,) = s.fold(primitive(op, FLOAT32), [value])
        return z, result

    run = compiled(extremes, *(ir.Array(name, FLOAT32, [70]) for name in "xy")).run
    for position in range(140):
        both = np.arange(140, dtype=np.float32) % 11
        both[position] = np.nan
        z, result = run(both[:70], both[70:])
        np.testing.assert_array_equal(z, getattr(np, op + "imum")(both[:70], both[70:]))
        assert np.isnan(result)


def test_only_matrix_products_are_fused():
    def product_and_sum(b, x):
        y = b.alloc(FLOAT32, x.shape)
        with b.sweep(x.shape) as s:
            value = ir.Term(b, b.load(x, s.indices))
            b.store(y, s.indices, (value * value + value).atom)
        return [y]

    x = np.random.default_rng(0).random(1000, np.float32)
    (y,) = compiled(product_and_sum, ir.Array("x", FLOAT32, x.shape)).run(x)
    np.testing.assert_array_equal(y, x * x + x)


def test_indices_pass_32_bits():
    def find(b, x):
        with b.sweep(x.shape) as s:
            is_set = b.op("ne", b.load(x, s.indices), 0)
            (count,) = s.fold(primitive("add", INT64), [b.cast(is_set, INT64)])
            (last,) = s.fold(primitive("max", INT64), [b.select(is_set, s.indices[0], 0)])
        return count, last

    x = np.zeros(2**32 + 100, np.uint8)  # Pages that are only read take no memory.
    x[[5, 2**31 + 1, 2**32 + 99]] = 1
    assert compiled(find, ir.Array("x", UINT8, x.shape)).run(x) == (3, 2**32 + 99)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("lanes", ["inner", "outer"])
@pytest.mark.parametrize("name", KERNELS)
def test_nothing_is_touched_past_an_array(name, lanes):
    import mmap

    def before_a_hole(array):
        size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
        end = ctypes.c_void_p(pages.ctypes.data + size)
        assert ctypes.CDLL(None).mprotect(end, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        placed = pages[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
        placed[...] = array
        return placed

    kernel = Kernel(KERNELS[name], least=1)
    run = compile_program(kernel.program, Tuning(lanes=lanes, hot_cycles=0)).run
    for sizes in [(19, 5), (64, 16)]:
        n, m, *arrays = kernel.arguments(*sizes)
        guarded = run(n, m, *map(before_a_hole, arrays))
        for got, want in zip(guarded, run(n, m, *arrays)):
            np.testing.assert_array_equal(got, want)


def endless_loop(b):
    return b.loop(None, [ir.TRUE], lambda trip, going: [going], while_first=True)


def endless_lanes(b):
    y = b.alloc(BOOL, [10**6])
    with b.sweep(y.shape) as s:
        b.store(y, s.indices, *b.loop(None, [b.op("ne", *s.indices, 7)], lambda _, g: [g], True))
    return [y]


def endless_sum(b):
    with b.sweep([2**56]) as s:
        results = s.fold(primitive("add", FLOAT64), [b.cast(*s.indices, FLOAT64)])
    return results


@pytest.mark.parametrize("build", [endless_loop, endless_lanes, endless_sum])
def test_an_interrupt_stops_endless_work(build):
    run = compiled(build).run
    main = threading.main_thread().ident
    threading.Timer(0.1, signal.pthread_kill, [main, signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        run()


def test_threads_may_call_at_once():
    kernel = Kernel(KERNELS["chained_scans"])
    run, arguments = compile_program(kernel.program, THREADED).run, kernel.arguments(4000, 1)
    wanted = run(*arguments)
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(lambda _: run(*arguments), range(100)):
            np.testing.assert_equal(results, wanted)


def test_the_launch_says_how_the_work_was_shared():
    kernel = Kernel(KERNELS["moments"], sizes=(1000, 1000))
    executable = compile_program(kernel.program, Tuning(threads=2))
    executable.run(*kernel.arguments(1000, 1000))
    (launch,) = executable.events()
    assert launch.target == "cpu" and launch.seconds > 0 and "define" in launch.source
    assert "lanes along 1000, threads along 1000" in launch.version


def test_small_work_has_no_threads():
    kernel = Kernel(KERNELS["moments"], sizes=(30, 30))
    (launch,) = compile_program(kernel.program, Tuning(threads=8)).events()
    assert "threads" not in launch.version and "ark_parallel_for" not in launch.source
