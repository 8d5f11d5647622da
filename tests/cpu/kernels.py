"""Small programs that between them reach every strategy of the back end.

Each is built for sizes `n` and `m` that vary at run time, so one compilation serves many sizes.
Floats hold small whole numbers: their sums are exact in any order, so results must be equal.
"""

import numpy as np

from arrkernel import ir
from arrkernel.ir import BOOL, FLOAT32, FLOAT64, INT32, INT64, Const, primitive

KERNELS = {}
UINT8, UINT32 = np.dtype(np.uint8), np.dtype(np.uint32)


class Kernel(ir.Builder):
    def __init__(self, build, typical=(64, 64), sizes=None, least=0):
        """With `sizes`, they are constants."""
        super().__init__()
        variables = [ir.Var(name, INT64, (least, 4096), t) for name, t in zip("nm", typical)]
        self.variables, self.inputs = variables, []
        self.n, self.m = variables if sizes is None else map(Const, sizes)
        results = build(self, self.n, self.m)
        params = (*variables, *(array for array, _ in self.inputs))
        self.program = ir.Program(build.__name__, params, self.finish(results))
        ir.check_program(self.program)

    def input(self, dtype, *shape, limit=9, make=None):
        array = ir.Array("x", dtype, shape)
        self.inputs.append((array, make or (lambda rng, size: rng.integers(0, limit, size))))
        return array

    def arguments(self, n, m):
        rng, sizes = np.random.default_rng(n + m), dict(zip(self.variables, map(Const, (n, m))))
        arrays = [
            make(rng, [size.substitute(sizes).value for size in array.shape]).astype(array.dtype)
            for array, make in self.inputs
        ]
        return [n, m, *arrays]

    def get(self, array, *indices):
        return ir.Term(self, self.load(array, indices))

    def put(self, array, indices, term, **options):
        self.store(array, indices, getattr(term, "atom", term), **options)

    def term(self, atom):
        return ir.Term(self, atom)

    def add(self, sweep, term):
        return sweep.fold(primitive("add", term.dtype), [term.atom])[0]

    def composition(self):
        """Of maps `x -> a * x + b`, which wrap: associative, but far from commutative."""

        def combine(left, right):
            (a, b), (c, d) = map(self.term, left), map(self.term, right)
            return [(a * c).atom, (b * c + d).atom]

        return self.operator([UINT32] * 2, combine, [Const(1, UINT32), Const(0, UINT32)])

    def affine_map(self, term):
        return [(term * 2 + 3).atom, (term + 1).atom]


def kernel(build):
    KERNELS[build.__name__] = build
    return build


@kernel
def mixed_map(b, n, m):
    x, flags, small = b.input(FLOAT32, n), b.input(BOOL, n, limit=2), b.input(UINT8, n)
    y, z = b.alloc(FLOAT64, [n]), b.alloc(BOOL, [n])
    with b.sweep([n]) as s:
        (i,) = s.indices
        value = b.get(flags, i).select(b.get(x, n - 1 - i), b.get(small, i).cast(FLOAT32))
        b.put(y, [n - 1 - i], value.cast(FLOAT64).op("sqrt") + b.term(i).cast(FLOAT64))
        b.put(z, [i], value > 3)
    return y, z


@kernel
def moments(b, n, m):
    x = b.input(FLOAT32, n, m)
    with b.sweep([n, m]) as s:
        value = b.get(x, *s.indices)
        results = [s.fold(primitive(op, FLOAT32), [value.atom])[0] for op in ("min", "max", "add")]
        results.append(b.add(s, (value > 4).cast(INT64)))
        results += s.fold(primitive("or", BOOL), [(value > 7).atom])
    return results


@kernel
def ordered_fold(b, n, m):
    x = b.input(UINT32, n, m)
    with b.sweep([n, m]) as s:
        results = s.fold(b.composition(), b.affine_map(b.get(x, *s.indices)))
    return results


@kernel
def fold_without_neutral(b, n, m):
    x = b.input(INT32, n)
    ends = b.operator([INT32] * 2, lambda left, right: [left[0], right[1]], None)
    with b.sweep([n]) as s:
        value = b.load(x, s.indices)
        results = s.fold(ends, [value, value, ir.TRUE])
    return results


@kernel
def chained_scans(b, n, m):
    x, y, z = b.input(UINT32, n), b.alloc(UINT32, [n]), b.alloc(UINT32, [n])
    with b.sweep([n]) as s:
        _, first = b.scan(b.composition(), b.affine_map(b.get(x, *s.indices)))
        (second,) = b.scan(primitive("max", UINT32), [first])
        b.put(y, s.indices, first)
        b.put(z, s.indices, second)
        results = s.fold(b.composition(), b.affine_map(b.term(second)))
    return y, z, *results


@kernel
def scan_in_place(b, n, m):
    x = b.input(FLOAT64, n, m)
    with b.sweep([n, m]) as s:
        b.store(x, s.indices, *b.scan(primitive("add", FLOAT64), [b.load(x, s.indices)]))
    return (x,)


@kernel
def row_scans(b, n, m):
    x, y, last = b.input(UINT32, n, m), b.alloc(UINT32, [n, m]), b.alloc(UINT32, [n])
    with b.sweep([n]) as rows:
        (i,) = rows.indices
        with b.sweep([m]) as s:
            _, prefix = b.scan(b.composition(), b.affine_map(b.get(x, i, *s.indices)))
            b.put(y, [i, *s.indices], prefix)
            _, total = s.fold(b.composition(), b.affine_map(b.term(prefix)))
        b.put(last, [i], total)
    return y, last


@kernel
def columns(b, n, m):
    x, sums, hashes = b.input(UINT32, n, m), b.alloc(FLOAT32, [m]), b.alloc(UINT32, [m])
    with b.sweep([m]) as across:
        (j,) = across.indices
        weight = b.term(j).cast(UINT32)
        with b.sweep([n]) as s:
            value = b.get(x, *s.indices, j)
            total = b.add(s, value.cast(FLOAT32))
            _, hashed = s.fold(b.composition(), b.affine_map(value + weight))
        b.put(sums, [j], total)
        b.put(hashes, [j], b.term(hashed) + weight)
    return sums, hashes


@kernel
def column_scans(b, n, m):
    x, y = b.input(UINT32, n, m), b.alloc(UINT32, [n, m])
    with b.sweep([m]) as across, b.sweep([n]) as s:
        at = [*s.indices, *across.indices]
        b.put(y, at, b.scan(b.composition(), b.affine_map(b.get(x, *at)))[1])
    return (y,)


@kernel
def rows_with_a_temporary(b, n, m):
    x, y = b.input(FLOAT32, n, m), b.alloc(FLOAT32, [n, m])
    with b.sweep([n]) as rows:
        (i,), row = rows.indices, b.alloc(FLOAT32, [m])
        with b.sweep([m]) as s:
            value = b.get(x, i, *s.indices) + 1
            b.put(row, s.indices, value)
            total = b.add(s, value)
        with b.sweep([m]) as s:
            b.put(y, [i, *s.indices], b.get(row, m - 1 - s.indices[0]) / total)
    return (y,)


@kernel
def filtered(b, n, m):
    x, kept, ranks = b.input(FLOAT32, n, m), b.alloc(FLOAT32, [n * m]), b.alloc(INT64, [n * m])
    narrow = b.alloc(UINT8, [n * m])
    with b.sweep([n, m]) as s:
        value = b.get(x, *s.indices)
        one = (value > 4).cast(INT64)
        (rank,) = b.scan(primitive("add", INT64), [one.atom])

        def keep():
            b.put(kept, [rank - 1], value * 2)
            b.put(narrow, [rank - 1], value.cast(UINT8))
            b.put(ranks, [rank - 1], rank + s.indices[1])

        b.branch((value > 4).atom, keep)
        count = b.add(s, one)
    return [b.view(array, ir.ZERO, [count], [ir.ONE]) for array in (kept, ranks, narrow)]


@kernel
def histograms(b, n, m):
    keys, sums = b.input(INT32, n, m), b.alloc(FLOAT64, [9], Const(1, FLOAT64))
    counts, tops = b.input(INT64, 9), b.alloc(INT32, [2], Const(0, INT32))
    by_column = b.alloc(INT32, [m], Const(0, INT32))
    with b.sweep([n, m]) as s:
        key = b.get(keys, *s.indices)
        at = [key.cast(INT64).atom]
        b.accumulate([sums], at, primitive("add", FLOAT64), [key.cast(FLOAT64).atom])
        b.branch(
            (key > 2).atom, lambda: b.accumulate([counts], at, primitive("add", INT64), [ir.ONE])
        )
        b.accumulate([tops], [1], primitive("add", INT32), [key.atom])
        b.accumulate([by_column], s.indices[1:], primitive("max", INT32), [key.atom])
    return sums, tops, by_column


@kernel
def row_histograms(b, n, m):
    keys, y = b.input(INT64, n, m), b.alloc(INT64, [n])
    with b.sweep([n]) as rows:
        counts = b.alloc(INT64, [9], ir.ZERO)
        with b.sweep([m]) as s:
            key = b.load(keys, [*rows.indices, *s.indices])
            b.accumulate([counts], [key], primitive("add", INT64), [ir.ONE])
        with b.sweep([9]) as s:
            total = b.add(s, b.get(counts, *s.indices) * b.get(counts, 8 - s.indices[0]))
        b.put(y, rows.indices, total)
    return (y,)


@kernel
def scatters(b, n, m):
    keys = b.input(INT64, n, m)
    once, twice = b.alloc(INT64, [9], Const(-1)), b.alloc(INT64, [10], Const(-1))
    with b.sweep([n, m]) as s:
        b.put(once, [b.load(keys, s.indices)], keys.offset(s.indices), contested=True)
    with b.sweep([n, m]) as s:
        for shift in (0, 1):
            b.put(twice, [b.load(keys, s.indices) + shift], keys.offset(s.indices), contested=True)
    return once, twice


@kernel
def ragged_rows(b, n, m):
    def cuts(rng, size):
        inside = np.sort((rng.random(size) ** 4 * 20 * (size[0] - 1)).astype(int))
        return np.concatenate([[0], inside[1:-1], [20 * (size[0] - 1)]])[: size[0]]

    offsets = b.input(INT64, n + 1, make=cuts)
    x, table, y = b.input(INT32, 20 * n), b.input(UINT32, 9), b.alloc(UINT32, [n])
    with b.sweep([n]) as rows:
        (i,) = rows.indices
        start, end = b.load(offsets, [i]), b.load(offsets, [i + 1])
        with b.sweep([end - start], ir.Segment(start, 20 * n)) as s:
            value = b.get(table, b.get(x, start + s.indices[0]).cast(INT64).atom)
            _, hashed = s.fold(b.composition(), b.affine_map(value))
            total = b.add(s, value.cast(FLOAT32))
        b.put(y, [i], b.term(hashed) + b.term(total).cast(UINT32))
    return (y,)


@kernel
def collatz(b, n, m):
    x, y = b.input(INT32, n, limit=40), b.alloc(INT32, [n])
    with b.sweep([n]) as s:

        def step(_, going, value, steps):
            value = b.term(value)
            (following,) = b.branch(
                value.op("rem", 2).eq(0).atom,
                lambda: [value.op("quot", 2).atom],
                lambda: [(value * 3 + 1).atom],
            )
            return (b.term(following) > 1).atom, following, (b.term(steps) + 1).atom

        first = b.get(x, *s.indices)
        *_, steps = b.loop(20, [(first > 1).atom, first.atom, Const(0, INT32)], step, True)
        b.put(y, s.indices, steps)
    return (y,)


@kernel
def recurrence(b, n, m):
    x, y = b.input(UINT32, n, m), b.alloc(UINT32, [n, m])
    with b.sweep([n]) as s:
        (i,) = s.indices

        def step(t, state):
            state = b.term(state) * 3 + b.get(x, i, t)
            b.put(y, [i, t], state)
            return [state.atom]

        b.loop(m, [Const(1, UINT32)], step)
    return (y,)


@kernel
def guarded_division(b, n, m):
    x, y = b.input(INT64, n), b.alloc(INT64, [n])
    with b.sweep([n]) as s:
        value = b.get(x, *s.indices)
        large = value.like(Const(-(2**61) - 7)) >> (b.term(s.indices[0]) & 32)
        (result,) = b.branch(
            value.ne(0).atom,
            lambda: [(large.op("quot", value) + large.op("rem", value)).atom],
            lambda: [b.load(x, [0])],
        )
        b.put(y, s.indices, result)
    return (y,)


@kernel
def records(b, n, m):
    x, pairs = b.input(FLOAT32, n, 3), b.input(FLOAT64, n, 2)
    y, sparse = b.alloc(FLOAT32, [n, 3]), b.input(INT32, n, 4)
    with b.sweep([n]) as s:
        (i,) = s.indices
        real, imaginary = b.get(pairs, i, 0), b.get(pairs, i, 1)
        b.put(pairs, [i, 1], real * imaginary)
        b.put(pairs, [i, 0], real - imaginary)
        for k in range(3):
            b.put(y, [i, k], b.get(x, i, (k + 1) % 3) + real.cast(FLOAT32))
        b.put(sparse, [i, 3], real.cast(INT32))
    return (y,)


@kernel
def roll_and_transpose(b, n, m):
    x, t, y = b.input(FLOAT32, n, m), b.input(FLOAT32, m, n), b.alloc(FLOAT32, [n, m])
    flipped = b.alloc(FLOAT32, [m, n])
    with b.sweep([n, m]) as s:
        i, j = s.indices
        value = b.get(x, i, b.op("rem", j + 5, m)) - b.get(t, j, i)
        b.put(y, [i, j], value)
        b.put(flipped, [j, i], value)
    return y, flipped


@kernel
def all_pairs(b, n, m):
    x, z, y = b.input(FLOAT32, n, 7), b.input(FLOAT32, m, 7), b.alloc(FLOAT32, [n, m])
    with b.sweep([n, m]) as pairs:
        i, j = pairs.indices
        with b.sweep([7]) as s:
            left, right = b.get(x, i, *s.indices), b.get(z, j, *s.indices)
            product = b.add(s, left.op("dot_mul", right))
            (nearest,) = s.fold(primitive("min", FLOAT32), [(left + right).atom])
        b.put(y, [i, j], b.term(product) - nearest)
    return (y,)


@kernel
def time_steps(b, n, m):
    x = b.input(INT32, n)

    def step(t, old, older):
        def fresh():
            new = b.alloc(INT32, [n])
            with b.sweep([n]) as s:
                b.put(new, s.indices, b.get(old, n - 1 - s.indices[0]) + b.get(older, *s.indices))
            return [new]

        (new,) = b.branch(b.op("eq", b.op("rem", t, 3), 2), lambda: [older], fresh)
        return new, old

    newest, previous = b.loop(m, [x, b.alloc(INT32, [n], Const(1, INT32))], step)
    return newest, previous, b.view(newest, n - 1, [n], [Const(-1)])


@kernel
def last_copy(b, n, m):
    """The array that a trip hands on has nothing to do with the one that it was handed."""

    def trip(t, _):
        return b.loop(2, [b.alloc(INT64, [3], t)], lambda k, _: [b.alloc(INT64, [3], t + k)])

    return b.loop(m, [b.alloc(INT64, [3], n)], trip)


@kernel
def short_rows(b, n, m):
    results = []
    for dtype, length in [(FLOAT32, 10), (FLOAT64, 13)]:
        x, y = b.input(dtype, n, length), b.alloc(dtype, [n, length])
        with b.sweep([n]) as rows, b.sweep([length]) as s:
            at = [*rows.indices, *s.indices]
            b.put(y, at, *b.scan(primitive("add", dtype), [b.load(x, at)]))
        results.append(y)
    return results


@kernel
def positions_of_minima(b, n, m):
    def leftmost(left, right):
        (x, i), (y, j) = map(b.term, left), map(b.term, right)
        takes = (y < x) | x.eq(y) & (j < i)
        return [takes.select(y, x).atom, takes.select(j, i).atom]

    x, by_row, by_column = b.input(INT32, n, m, limit=3), b.alloc(INT32, [n]), b.alloc(INT32, [m])
    operator = b.operator([INT32] * 2, leftmost, [Const(2, INT32), Const(9999, INT32)], True)
    for y, length, order in [(by_row, m, 1), (by_column, n, -1)]:
        with b.sweep(y.shape) as outer:
            with b.sweep([length]) as s:
                value = b.load(x, [*outer.indices, *s.indices][::order])
                _, position = s.fold(operator, [value, b.cast(s.indices[0], INT32)])
            b.put(y, outer.indices, position)
    return by_row, by_column


@kernel
def normalised_columns(b, n, m):
    x, y = b.input(FLOAT32, n, m), b.alloc(FLOAT32, [n, m])
    with b.sweep([m]) as across:
        (j,) = across.indices
        with b.sweep([n]) as s:
            (top,) = s.fold(primitive("max", FLOAT32), [b.load(x, [*s.indices, j])])
        column = b.alloc(FLOAT32, [n])
        with b.sweep([n]) as s:
            value = b.get(x, *s.indices, j) - top - 1
            b.put(column, s.indices, value)
            total = b.add(s, value)
        with b.sweep([n]) as s:
            b.put(y, [*s.indices, j], b.get(column, *s.indices) / total)
        grand = b.add(across, b.term(total))
    return y, grand


@kernel
def passes_over_short_rows(b, n, m):
    x, y = b.input(FLOAT32, n, 100), b.alloc(FLOAT32, [n])
    with b.sweep([n]) as rows:
        centred = b.alloc(FLOAT32, [100])
        with b.sweep([100]) as s:
            (top,) = s.fold(primitive("max", FLOAT32), [b.load(x, rows.indices + s.indices)])
        with b.sweep([100]) as s:
            b.put(centred, s.indices, b.get(x, *rows.indices, *s.indices) - top)
        with b.sweep([100]) as s:
            total = b.add(s, b.get(centred, 99 - s.indices[0]))
        b.put(y, rows.indices, total)
        results = rows.fold(b.composition(), b.affine_map((-b.term(total)).cast(UINT32)))
    return y, *results
