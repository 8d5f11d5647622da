"""Recognising all-pairs work, and the shapes of tile that suit it. `tiles` emits them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from arrkernel.cuda.kernels.groups import VECTOR_BYTES
from arrkernel.cuda.kernels.kernel import Job
from arrkernel.cuda.kernels.sizes import ceiling, power_of_two_above
from arrkernel.cuda.kernels.stages import Stage, around
from arrkernel.cuda.kernels.surveys import (
    accesses,
    bound_inside,
    code_size,
    contains,
    has_loops,
    is_unrolled,
    needed,
)
from arrkernel.ir import (
    Alloc,
    Atom,
    Block,
    Builder,
    Const,
    Load,
    Loop,
    Rewriter,
    Sweep,
    Var,
    apply,
    effects,
)

TILE_THREADS = 256
MOST_SLICE_BYTES = 32 * 1024  # The next slice waits in registers, 32 a thread.
_MOST_TOTAL_WORDS = 64
_MOST_STEP_CODE = 640


@dataclass(frozen=True)
class Side:
    """An axis of the outer sweep, with the loads that the points of the other axis share."""

    name: str
    index: Var
    extent: Atom
    loads: tuple[Load, ...]


@dataclass(frozen=True)
class AllPairs:
    """`common` are the loads that all points share. Each point of `batch` is a problem apart."""

    row: Stage
    rows: Side
    columns: Side | None
    common: tuple[Load, ...]
    batch: dict[Var, Atom]

    @property
    def sides(self) -> list[Side]:
        return [self.rows, self.columns] if self.columns else [self.rows]


@dataclass(frozen=True)
class Tiling:
    """A thread has `rows` by `columns` points, and a block's threads are `across` to a row. A slice
    is `depth` steps of the folded axis."""

    rows: int
    columns: int
    across: int
    depth: int
    unrolling: int


def all_pairs(job: Job, sweep: Sweep) -> AllPairs | None:
    long = [s for s in sweep.body.body if isinstance(s, Sweep) and has_loops(Block((s,)))]
    long = long or [s for s in sweep.body.body if isinstance(s, Sweep) and is_unrolled(s)][:1]
    if len(long) != 1 or sweep.scans or not all(fold.operator.commutes for fold in sweep.folds):
        return None
    row = around(sweep, inner := long[0])
    early = Block((*row.prologue, inner))
    written = job.written_by(sweep)
    if (
        len(inner.indices) > 1
        or inner.scans
        or not inner.folds
        or not job.sizes.is_host(inner.extents[0])
        or effects(early).writes
        or effects(early).checks
        or effects(early).reads & written
        or contains(early, Loop, Alloc)
        or has_loops(inner.body)
        or any(not sweep.free >= fold.operator.free for fold in inner.folds)
    ):
        return None
    varying = bound_inside(sweep) - {*sweep.indices, *inner.indices}
    moving = [s for s in accesses(inner) if inner.indices[0] in s.free]
    regular = [
        s
        for s in moving
        if isinstance(s, Load) and s in inner.body.body and varying.isdisjoint(s.free)
    ]

    def only(index: Var | None, among: tuple[Var, ...]) -> tuple[Load, ...]:
        return tuple(s for s in regular if s.free.intersection(among) == {index} - {None})

    axes = dict(zip(sweep.indices, sweep.extents))
    last = sweep.indices[-1]
    for first in reversed(sweep.indices[:-1]):
        both = first, last
        if only(first, both) and only(last, both):
            rows = Side("row", first, axes.pop(first), only(first, both))
            columns = Side("column", last, axes.pop(last), only(last, both))
            return AllPairs(row, rows, columns, only(None, both), axes)
    if moving and len(common := only(None, (last,))) == len(moving):
        return AllPairs(row, Side("row", last, axes.pop(last), ()), None, common, axes)
    return None


def tilings(job: Job, pairs: AllPairs) -> Iterator[Tiling]:
    inner = pairs.row.sweep
    kept = [binder for s in pairs.row.prologue for binder in s.binds if binder in inner.free]
    words = sum(ceiling(value.dtype.itemsize, 4) for value in (*inner.binds, *kept))
    code = max(step_cost(pairs), 1)
    length = job.sizes.estimate(inner.extents[0])
    if pairs.columns:
        shapes = [(each, each, 16, depth) for each, depth in ((8, 8), (4, 16), (2, 32), (1, 32))]
        shapes += [(4, 2, 16, 16), (8, 4, 4, 8), (4, 2, 4, 8), (2, 4, 64, 8)]
    else:
        commutes = all(fold.operator.commutes for fold in inner.folds)
        depth = min(max(power_of_two_above(length), 32), TILE_THREADS)
        shapes = [
            (each, 1, across, depth)
            for each in (4, 2, 1)
            for across in (1, 8, 32)
            if across == 1 or commutes
        ]
    for rows, columns, across, depth in shapes:
        sizes = TILE_THREADS // across * rows, across * columns
        nbytes = sum(s.array.dtype.itemsize * depth for s in pairs.common) + sum(
            (size * s.array.dtype.itemsize + VECTOR_BYTES) * depth
            for side, size in zip(pairs.sides, sizes)
            for s in side.loads
        )
        is_light = (
            rows * columns * words <= _MOST_TOTAL_WORDS and rows * columns * code <= _MOST_STEP_CODE
        )
        if is_light and nbytes <= MOST_SLICE_BYTES:
            unrolling = min(power_of_two_above(_MOST_STEP_CODE // (rows * columns * code) // 2), 8)
            yield Tiling(rows, columns, across, depth, unrolling)


def step_cost(pairs: AllPairs) -> int:
    """The instructions for one point and one step, but for the loads that tiles share."""
    inner = pairs.row.sweep
    shared = {*pairs.common, *(load for side in pairs.sides for load in side.loads)}
    own = [s for s in inner.body.body if s not in shared]
    return sum(map(code_size, (*own, *(fold.operator for fold in inner.folds))))


def in_pieces(job: Job, sweep: Sweep, pairs: AllPairs, pieces: int) -> list[Sweep]:
    """For too few points to fill the device: a sweep that folds equal pieces of the axis, each a
    batch of its own, and a sweep that joins those and the few steps that are left over."""
    row, inner, b = pairs.row, pairs.row.sweep, Builder()
    b.span = inner.span
    (index,), (extent,) = inner.indices, inner.extents
    length = job.sizes.compute("quot", extent, pieces)
    shape = (Const(pieces), *sweep.extents)
    partials = {v: job.sizes.host.alloc(v.dtype, shape, name="partials") for v in inner.binds}

    def fold_from(rewriter: Rewriter, first: Atom, count: Atom) -> None:
        with b.sweep([count]) as steps:
            rewriter.values[index] = first + steps.indices[0]
            rewriter.splice(inner.body)
            steps.folds += map(rewriter.fold, inner.folds)

    with b.sweep(shape) as points:
        rewriter = Rewriter(b, dict(zip(sweep.indices, points.indices[1:])))
        rewriter.splice(Block(needed(row.prologue, inner.free)))
        fold_from(rewriter, points.indices[0] * length, length)
        for var, array in partials.items():
            b.store(array, points.indices, rewriter.value(var))

    with b.sweep(sweep.extents) as points:
        rewriter = Rewriter(b, dict(zip(sweep.indices, points.indices)))
        rewriter.splice(Block(row.prologue))
        with b.sweep([pieces]) as each:
            parts = {v: b.load(a, [*each.indices, *points.indices]) for v, a in partials.items()}
            joined = [each.fold(f.operator, [parts[v] for v in f.results]) for f in inner.folds]
        fold_from(rewriter, pieces * length, job.sizes.compute("rem", extent, pieces))
        for fold, totals in zip(inner.folds, joined):
            rewriter.bind(
                fold.results, apply(b, fold.operator, totals, rewriter.each(fold.results))
            )
        rewriter.splice(Block(row.epilogue))
        points.folds += (replace(fold, values=rewriter.each(fold.values)) for fold in sweep.folds)
    return [s for s in b.statements if isinstance(s, Sweep)]
