"""Sub-histograms: each block counts into its own copies of the bins, in shared memory, and adds
them to the real ones at its end. Bins that do not fit are taken a range at a time, in passes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from arrkernel.cuda.kernels.kernel import Job
from arrkernel.cuda.kernels.rewrites import counts_fit, fills_as_sweeps, unflattened
from arrkernel.cuda.kernels.sizes import ceiling
from arrkernel.cuda.kernels.surveys import code_size, contains, edited, likely_repeats, placed
from arrkernel.ir import (
    FALSE,
    INT32,
    INT64,
    TRUE,
    ZERO,
    Accumulate,
    Alloc,
    Array,
    Atom,
    Builder,
    Operator,
    Stmt,
    Store,
    Sweep,
    Var,
    dense_strides,
    primitive,
    total,
)

_MOST_COPIES = 32
_BLOCKS = 2  # For each multiprocessor.
_MOST_PASSES = 4  # Reading the keys more often than this is slower than global atomics.
_MOST_REPEATED_COST = 80
_UPDATES_PER_THREAD = 8


@dataclass(frozen=True)
class Private:
    """The caller defines `copy` and `turn`: which copy a thread updates, and the block's pass."""

    before: tuple[Stmt, ...]
    sweep: Sweep
    after: tuple[Stmt, ...]
    threads: int
    blocks: int
    copy: Var
    copies: int
    turn: Var
    passes: int


@dataclass(frozen=True)
class _Histogram:
    updates: tuple[Accumulate, ...]
    operator: Operator  # On the sub-histograms' own dtypes.
    bins: int
    count: int

    @property
    def nbytes(self) -> int:
        return self.bins * sum(var.dtype.itemsize for var in self.operator.left)


def _histograms(job: Job, sweep: Sweep) -> Iterator[_Histogram]:
    found: dict[tuple[Array, ...], list[tuple[Accumulate, tuple[Stmt, ...]]]] = {}
    for s, around in placed(sweep):
        if isinstance(s, Accumulate) and sweep.free >= {*s.arrays, *s.operator.free}:
            found.setdefault(s.arrays, []).append((s, around))
    for arrays, updates in found.items():
        operator, dtype = updates[0][0].operator, arrays[0].dtype
        bins = job.sizes.capacity(arrays[0].size, job.limits.shared_per_block)
        if not bins or any(s.operator is not operator for s, _ in updates):
            continue
        is_small = operator.primitive == "add" and dtype.itemsize < 4
        if is_small or (dtype.itemsize == 8 and counts_fit(job, updates)):
            operator = primitive("add", INT32)
        count = sum(math.prod(likely_repeats(s, job.sizes) for s in at) for _, at in updates)
        yield _Histogram(tuple(s for s, _ in updates), operator, bins, count)


def privatise(job: Job, sweep: Sweep) -> Private | None:
    """None where a block would not update a bin often enough to pay for clearing and adding it."""
    limits = job.limits
    room = limits.shared_per_block * 3 // 4
    histograms = sorted(_histograms(job, sweep), key=lambda h: h.nbytes)
    updates = sum(isinstance(s, Accumulate) for s, _ in placed(sweep))
    can_repeat = updates == sum(len(h.updates) for h in histograms) and not (
        sweep.folds or contains(sweep, Store, Alloc)
    )
    most_passes = min(_MOST_PASSES, _MOST_REPEATED_COST // (code_size(sweep.body) + 1))
    while histograms and not sweep.scans:
        nbytes = sum(h.nbytes for h in histograms)
        passes = ceiling(nbytes, room)
        is_large = 3 * nbytes > limits.shared_per_multiprocessor
        threads, blocks = (1024, 1) if is_large else (512, _BLOCKS)
        blocks = ceiling(blocks * limits.multiprocessors, passes)
        per_block = [
            max(h.count // blocks, min(h.count, threads * _UPDATES_PER_THREAD)) for h in histograms
        ]
        reuse = min(count // h.bins for count, h in zip(per_block, histograms))
        if reuse >= 2 and (passes == 1 or (can_repeat and passes <= most_passes)):
            most = max(
                min(
                    _MOST_COPIES,
                    limits.shared_per_multiprocessor // (_BLOCKS + 1) // nbytes,
                    reuse // 2,
                ),
                1,
            )
            copies = 1 << most.bit_length() - 1
            copy, turn = Var("copy", INT64, (0, copies - 1)), Var("turn", INT64, (0, passes - 1))
            empty = Private((), sweep, (), threads, blocks, copy, copies, turn, passes)
            return _with_sub_histograms(empty, histograms)
        histograms, can_repeat = histograms[:-1], False
    return None


def _with_sub_histograms(private: Private, histograms: list[_Histogram]) -> Private:
    for histogram in histograms:
        private = _SubHistogram(private, histogram).added()
    return private


class _SubHistogram:
    def __init__(self, private: Private, histogram: _Histogram) -> None:
        self.private, self.histogram, self.operator = private, histogram, histogram.operator
        self.first = histogram.updates[0]
        self.bins = ceiling(histogram.bins, private.passes)
        self.lowest = private.turn * self.bins if private.passes > 1 else ZERO
        self.arrays = [
            Array(f"{array.name or 'bins'}_here", var.dtype, [self.bins, private.copies])
            for array, var in zip(self.first.arrays, self.operator.left)
        ]

    def added(self) -> Private:
        private, span = self.private, self.first.span
        allocs = [Alloc(a, fill, span=span) for a, fill in zip(self.arrays, self.operator.neutral)]
        (sweep,) = edited([private.sweep], self.redirect)
        assert isinstance(sweep, Sweep)
        before, after = private.before + fills_as_sweeps(allocs), private.after + self.flush()
        return replace(private, before=before, sweep=sweep, after=after)

    def redirect(self, s: Stmt) -> list[Stmt]:
        if not isinstance(s, Accumulate) or s not in self.histogram.updates:
            return [s]
        b = Builder()
        b.span = s.span
        steps = dense_strides(s.arrays[0].shape)
        at = total(index * step for index, step in zip(s.indices, steps)) - self.lowest
        copy = self.private.copy if self.private.copies > 1 else ZERO
        values = [b.cast(value, array.dtype) for value, array in zip(s.values, self.arrays)]
        is_here: Atom = TRUE
        if self.private.passes > 1:
            is_here = b.op("and", b.op("le", ZERO, at), b.op("lt", at, self.bins))
        b.branch(is_here, lambda: b.accumulate(self.arrays, [at, copy], self.operator, values))
        return b.statements

    def flush(self) -> tuple[Stmt, ...]:
        b, real = Builder(), self.first.arrays
        b.span = self.first.span
        with b.sweep([self.bins]) as bins:
            (at,) = bins.indices
            at.name = "bin"
            if self.private.copies == 1:
                totals = [b.load(array, [at, 0]) for array in self.arrays]
            else:
                with b.sweep([self.private.copies]) as copies:
                    parts = [b.load(array, [at, *copies.indices]) for array in self.arrays]
                    totals = list(copies.fold(self.operator, parts))
            is_used: Atom = FALSE
            for value, neutral in zip(totals, self.operator.neutral):
                is_used = b.op("or", is_used, b.op("ne", value, neutral))

            def add() -> None:
                indices = unflattened(b, at + self.lowest, real[0].shape)
                values = [b.cast(value, array.dtype) for value, array in zip(totals, real)]
                b.accumulate(real, indices, self.first.operator, values)

            is_real = b.op("lt", at + self.lowest, real[0].size)
            b.branch(b.op("and", is_used, is_real), add)
        return tuple(b.statements)
