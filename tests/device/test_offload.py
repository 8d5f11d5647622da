"""The host's half of a run: what is launched, what is copied, and what a failure leaves."""

import gc

import numpy as np
import pytest

from arrkernel import ir
from arrkernel.ir import FLOAT64, INT64, Array, Builder, Const, Var
from arrkernel.library.device_array import DeviceArray
from arrkernel.lower.executable import Copy, Launch
from arrkernel.runtime.offload import compile_for_device, preview, scalars
from arrkernel.runtime.offload.text import Text
from arrkernel.runtime.targets import device_for, to_device
from tests.conftest import require

LARGE, SMALL = 20_000, 50
ADD = ir.primitive("add", FLOAT64)


def real(value):
    return Const(value, FLOAT64)


def mapped(b, x, function, out=None):
    out = out or b.alloc(FLOAT64, x.shape, name="y")
    with b.sweep(x.shape) as sweep:
        value = function(ir.Term(b, b.load(x, sweep.indices)))
        b.store(out, sweep.indices, value.atom)
    return out


def summed(b, x):
    with b.sweep(x.shape) as sweep:
        (total,) = sweep.fold(ADD, [b.load(x, sweep.indices)])
    return total


def program_of(build, arguments):
    b, params = Builder(), []
    for each in arguments:
        if np.ndim(each):
            strides = [stride // each.itemsize for stride in each.strides]
            params.append(Array("x", each.dtype, each.shape, strides))
        else:
            params.append(Var("s", np.asarray(each).dtype))
    overlaps = frozenset(
        frozenset([p, q])
        for p, x in zip(params, arguments)
        for q, y in zip(params, arguments)
        if p is not q and np.shares_memory(x, y)
    )
    results = build(b, *params)
    program = ir.Program("test", tuple(params), b.finish(results or ()), overlaps)
    ir.check_program(program)
    return program


class Run:
    """Runs a program twice, and compares its results and its arguments with the interpreter's."""

    def __init__(self, build, make, target, **options):
        program = program_of(build, make())
        executable = compile_for_device(program, target, **options)
        expected_arguments = make()
        expected = ir.interpret(program, *expected_arguments)
        for _ in range(2):
            self.arguments = make()
            self.results = executable.run(*self.arguments)
            pairs = zip([*self.results, *self.arguments], [*expected, *expected_arguments])
            for got, wanted in pairs:
                np.testing.assert_allclose(np.asarray(got), wanted, rtol=1e-12, strict=True)
        events = executable.events()
        self.targets = [event.target for event in events if isinstance(event, Launch)]
        self.launches = self.targets.count(target)
        copies = [event for event in events if isinstance(event, Copy)]
        self.up = sum(copy.nbytes for copy in copies if copy.to_device)
        self.down = sum(copy.nbytes for copy in copies if not copy.to_device)


def ramp(count):
    return lambda: [np.arange(1.0, count + 1)]


def test_a_reduction_feeds_the_next_kernel_without_the_host(device_target):
    def normalise(b, x):
        scale = b.op("div", 1.0, b.op("sqrt", summed(b, x)))
        return [mapped(b, x, lambda value: value * scale), scale]

    run = Run(normalise, ramp(LARGE), device_target)
    assert (run.launches, run.up, run.down) == (2, 8 * LARGE, 8 * LARGE)
    assert run.results[0].base is None


@pytest.mark.parametrize(("merge", "launches"), [(True, 1), (False, 3)])
def test_tiny_sweeps_share_a_launch(merge, launches, device_target):
    def centre(b, x):
        total = summed(b, x)
        return [summed(b, mapped(b, x, lambda value: value - total))]

    assert Run(centre, ramp(SMALL), device_target, merge=merge).launches == launches


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_an_element_is_read_before_the_sweep_that_overwrites_it(size, device_target):
    def shift(b, x):
        first = b.load(x, [0])
        mapped(b, x, lambda value: value - first, out=x)

    assert Run(shift, ramp(size), device_target).launches == 1


@pytest.mark.parametrize(("size", "launches"), [(SMALL, 1), (LARGE, 3)])
def test_a_loop_of_small_steps_is_one_launch(size, launches, device_target):
    def iterate(b, x, trips):
        def step(_, u, total):
            return [mapped(b, u, lambda value: value * 0.5 + total), b.op("add", total, 1.0)]

        return b.loop(trips, [x, real(0)], step)

    assert Run(iterate, lambda: [*ramp(size)(), 3], device_target).launches == launches
    unrun = Run(iterate, lambda: [*ramp(size)(), 0], device_target)
    assert unrun.launches == 0 and np.shares_memory(unrun.results[0], unrun.arguments[0])


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_swapped_buffers_and_a_carried_sum(size, device_target):
    def iterate(b, x):
        def step(_, u, spare, total):
            mapped(b, u, lambda value: value + total, out=spare)
            return [spare, u, b.op("div", summed(b, spare), 1e9)]

        start = mapped(b, x, lambda value: value)
        u, _, total = b.loop(3, [start, b.alloc(FLOAT64, x.shape), real(1)], step)
        return [u, total]

    run = Run(iterate, ramp(size), device_target)
    assert run.launches == (1 if size == SMALL else 7) and run.down == 8 * size


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_while_loop_and_a_branch_on_device_values(size, device_target):
    def halve(b, x):
        def step(_, go):
            mapped(b, x, lambda value: value * 0.5, out=x)
            return [b.op("lt", size * size / 10, summed(b, x))]

        b.loop(None, [ir.TRUE], step, while_first=True)
        is_small = b.op("lt", summed(b, x), 1e30)
        return b.branch(is_small, lambda: [mapped(b, x, lambda value: -value)], lambda: [x])

    Run(halve, ramp(size), device_target)


def test_serial_work_goes_to_the_cpu_between_kernels(device_target):
    def recur(b, x):
        y = mapped(b, x, lambda value: value * 2)

        def step(i):
            b.store(y, [i + 1], b.op("sqrt", b.op("add", b.load(y, [i]), b.load(y, [i + 1]))))

        b.loop(LARGE - 1, [], step)
        return [summed(b, y), b.view(y, Const(5), [Const(3)], [Const(-2)])]

    assert Run(recur, ramp(LARGE), device_target).targets == [device_target, "cpu", device_target]


def test_a_sweep_that_no_kernel_can_run_goes_to_the_cpu_alone(device_target):
    def rows(b, x):
        y = mapped(b, x, lambda value: value * 2)
        with b.sweep(x.shape) as sweep:
            length = b.cast(b.load(y, sweep.indices), INT64)  # Nothing bounds this memory.
            row = b.alloc(FLOAT64, [length])
            with b.sweep([length]) as inner:
                b.store(row, inner.indices, b.cast(inner.indices[0], FLOAT64))
            b.store(y, sweep.indices, b.load(row, [length - 1]))
        return [summed(b, y)]

    assert Run(rows, ramp(SMALL), device_target).targets == [device_target, "cpu", device_target]


def test_a_preview_shows_the_launches_that_a_run_makes():
    b, size = Builder(), Var("n", INT64, (2**14, 2**30), LARGE)
    x = Array("x", FLOAT64, [size])
    total = summed(b, x)
    program = ir.Program("test", (size, x), b.finish([mapped(b, x, lambda value: value / total)]))
    executable = compile_for_device(program, require("sim"))
    executable.run(LARGE + 4, np.ones(LARGE + 4))
    made = [event for event in executable.events() if isinstance(event, Launch)]
    shown = preview(program, True, [LARGE + 4, None])
    assert [(each.source, each.grid) for each in shown] == [(k.source, k.grid) for k in made]
    assert LARGE + 4 in shown[0].arguments and shown[0].arguments[0].shape == (LARGE + 4,)


def test_a_filters_result_comes_down_at_its_own_length(device_target):
    def select(b, x):
        out, add = b.alloc(FLOAT64, x.shape), ir.primitive("add", INT64)
        with b.sweep(x.shape) as sweep:
            value = b.load(x, sweep.indices)
            is_kept = b.op("le", value, 10.0)
            (position,) = b.scan(add, [b.cast(is_kept, INT64)])
            b.branch(is_kept, lambda: b.store(out, [position - 1], value))
            (count,) = sweep.fold(add, [b.cast(is_kept, INT64)])
        return [b.view(out, ir.ZERO, [count], [ir.ONE])]

    run = Run(select, ramp(LARGE), device_target)
    assert (run.launches, run.down) == (1, 80)


def test_fills_share_a_launch_with_each_other(device_target):
    def count(b, x):
        bins = [b.alloc(FLOAT64, [4], real(start)) for start in (0, 1)]
        with b.sweep(x.shape) as sweep:
            for each in bins:
                key = b.op("rem", sweep.indices[0], 4)
                b.accumulate([each], [key], ADD, [b.load(x, sweep.indices)])
        return [
            mapped(b, bins[0], lambda value: value / 2),
            bins[1],
            b.alloc(FLOAT64, [2], real(7)),
        ]

    assert Run(count, ramp(LARGE), device_target).launches == 2


def test_an_output_that_is_overwritten_is_not_copied_up(device_target):
    def copy(b, x, out):
        mapped(b, x, lambda value: value, out)

    run = Run(copy, lambda: [np.arange(500.0), np.zeros(500)], device_target)
    assert (run.up, run.down) == (4000, 4000)


def test_a_column_travels_without_its_matrix(device_target):
    def double(b, column):
        mapped(b, column, lambda value: value * 2, out=column)

    run = Run(double, lambda: [np.arange(3000.0).reshape(100, 30)[::-1, 3]], device_target)
    assert (run.up, run.down) == (800, 800)
    assert run.arguments[0].base.sum() == np.arange(3000).sum() + np.arange(3, 3000, 30).sum()


@pytest.mark.parametrize("parts", [np.s_[1:, :-1], np.s_[::2, 1::2], np.s_[::-1, :]])
def test_arguments_that_overlap_or_interleave(parts, device_target):
    def update(b, first, second):
        mapped(b, first, lambda value: value + 1, out=first)
        return [mapped(b, second, lambda value: value * 3, out=second)]

    def make():
        whole = np.arange(200.0)
        return [whole[part] for part in parts]

    Run(update, make, device_target)


def test_device_arguments_at_any_alignment_stay_there(device_target):
    def update(b, x):
        return [mapped(b, x, lambda value: value * 2), mapped(b, x, lambda value: -value, out=x)]

    host = np.arange(1.0, LARGE + 2)
    executable = compile_for_device(program_of(update, [host[1:]]), device_target)
    for part in (np.s_[:-1], np.s_[1:]):
        there = to_device(host, device_target)
        doubled, same = executable.run(there[part])
        assert type(doubled) is DeviceArray and np.array_equal(doubled, host[part] * 2)
        assert same.address == there[part].address and np.array_equal(same, -host[part])
        assert not any(isinstance(event, Copy) for event in executable.events())


def test_keep_leaves_new_arrays_on_the_device(device_target):
    def both(b, x):
        return [mapped(b, x, lambda value: value + 1), x, summed(b, x)]

    run = Run(both, ramp(SMALL), device_target, keep=True)
    assert [type(each) for each in run.results] == [DeviceArray, np.ndarray, np.float64]


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_failed_check_writes_nothing_and_the_next_run_works(size, device_target):
    def checked(b, x, out):
        with b.sweep(x.shape) as sweep:
            value = b.load(x, sweep.indices)
            b.check(b.op("lt", 0.0, value), "not positive")
            (total,) = sweep.fold(ADD, [value])
        b.check(b.op("lt", total, 1e20), "too large")
        mapped(b, x, lambda value: value + total, out)

    x, out = np.ones(size), to_device(np.zeros(size), device_target)
    executable = compile_for_device(program_of(checked, [x, x.copy()]), device_target)
    for bad, reason in [(-1, "not positive"), (1e30, "too large")]:
        with pytest.raises(ir.CheckFailed, match=reason):
            executable.run(np.append(x[1:], bad), out)
        assert not out.any()
    executable.run(x, out)
    assert (out == size + 1).all()


def test_memory_does_not_grow_with_trips(device_target, monkeypatch):
    def iterate(b, x):
        def step(_, u):
            return [mapped(b, mapped(b, u, lambda value: value + 1), lambda value: value * 0.5)]

        return b.loop(10, [x], step)

    x = np.ones(LARGE)
    executable = compile_for_device(program_of(iterate, [x]), device_target)
    device, addresses = device_for(device_target), set()
    allocate = device.allocate
    alive = []

    class Watched:
        def __init__(self, nbytes):
            self.memory = allocate(nbytes)
            self.address, self.nbytes = self.memory.address, nbytes
            addresses.add(id(self))
            alive.append(len(addresses))

        def __del__(self):
            addresses.remove(id(self))

    executable.run(x)
    gc.collect()
    monkeypatch.setattr(device, "allocate", Watched)
    executable.run(x)
    assert len(alive) == 21 and max(alive) <= 3 and not addresses


@pytest.mark.parametrize("dtype", sorted(ir.DTYPES, key=str), ids=str)
def test_host_arithmetic_is_numpys(dtype):
    low, high = (-np.inf, np.nan) if dtype.kind == "f" else ir.values.full_range(dtype)
    values = np.array([low, high, 0, 1, 0.1 if dtype.kind == "f" else high // 3], dtype)
    binary = ["add", "sub", "mul", "div", "quot", "rem", "min", "max", "and", "xor", "lt", "ne"]
    cases = [(op, 2, dtype) for op in binary if dtype.kind in "".join(ir.OPS[op].cuda)]
    cases += [("cast", 1, other) for other in ir.DTYPES if dtype.kind != "f" or other.kind in "bf"]
    for op, arity, result in cases:
        result = ir.BOOL if ir.OPS[op].compares else result
        text, operands = Text(), tuple(Var("a", dtype) for _ in range(arity))
        names = [text.name(var) for var in operands]
        spelled = scalars.spell(ir.Op(Var("", result), op, operands), names, text.constant)
        text.line(f"return {spelled}")
        function = text.function(names)
        for pair in zip(np.repeat(values, 5), np.tile(values, 5)):
            if op not in ("quot", "rem") or pair[1] != 0:
                with np.errstate(all="ignore"):
                    wanted = ir.ops.evaluate(op, result, list(pair[:arity])).item()
                got = function(*(value.item() for value in pair[:arity]))
                assert repr(got) == repr(wanted), (op, pair, result)
