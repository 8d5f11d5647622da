"""Reshaping nests so that memory is walked in order, and what one step loads serves many points.

`cut_into_strips` turns a sweep over pairs into strips of rows under the lanes, and `jam` runs
several of those rows through their inner loops together. With `staging`, that is the classic
blocked matrix product, for any operator and any epilogue.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

from arrkernel import ir
from arrkernel.cpu.costs import likely

Totals = Sequence[Sequence[ir.Atom]]  # Those of each fold of a sweep.


def open_strip(b: ir.Builder, rows: ir.Atom, strip: ir.Var, height: int) -> tuple[ir.Atom, ir.Atom]:
    """A strip's first row, and how many it has."""
    if rows.interval[1] <= height:
        return ir.ZERO, rows
    if all(factor % height == 0 for factor in rows.terms.values()):
        return strip * height, ir.Const(height)
    count = ir.Var("rows", ir.INT64, (1, height), min(height, likely(rows)))
    b.emit(ir.Op(count, "min", (rows - strip * height, ir.Const(height))))
    return strip * height, count


def cut_into_strips(
    sweep: ir.Sweep, order: Sequence[int], lane_axis: int, row_axis: int, height: int
) -> tuple[list[ir.Stmt], ir.Sweep]:
    """What counts the strips, and a sweep over them whose last axis is `lane_axis`. Its body runs
    up to `height` rows. The points change their order, so nothing may depend on that."""
    b, rows = ir.Builder(), sweep.extents[row_axis]
    copier = ir.Rewriter(b)
    others = [axis for axis in order if axis not in (lane_axis, row_axis)]
    strips = b.op("quot", rows + (height - 1), height)
    with b.sweep([*(sweep.extents[a] for a in others), strips, sweep.extents[lane_axis]]) as outer:
        *leading, strip, lane = outer.indices
        copier.bind([sweep.indices[axis] for axis in (*others, lane_axis)], [*leading, lane])
        first, count = open_strip(b, rows, strip, height)
        with b.sweep([count]) as inner:
            copier.values[sweep.indices[row_axis]] = first + inner.indices[0]
            copier.splice(sweep.body)
            inner.folds += [copier.fold(fold) for fold in sweep.folds]
        outer.folds += [replace(f, values=own.results) for f, own in zip(sweep.folds, inner.folds)]
    *setup, result = b.statements
    assert isinstance(result, ir.Sweep)
    return setup, replace(result, span=sweep.span)


def jam(sweep: ir.Sweep, copies: int, written: set[ir.Array]) -> list[ir.Stmt]:
    """A sweep over one axis, without scans, as groups of `copies` points and then the rest."""

    def group(b: ir.Builder, first: ir.Atom, count: int) -> Totals:
        copiers = [ir.Rewriter(b, {sweep.indices[0]: first + number}) for number in range(count)]
        _interleave(b, sweep.body, copiers, written)
        return reduce(
            partial(_joined, b, sweep),
            ([copier.each(fold.values) for fold in sweep.folds] for copier in copiers),
        )

    def rest(b: ir.Builder, first: ir.Atom, count: ir.Atom) -> Totals:
        is_known = isinstance(count, ir.Const)
        return group(b, first, count.interval[0]) if is_known else _run(sweep, b, first, count)

    return _in_groups(sweep, copies, group, rest)


def cut_into_chunks(sweep: ir.Sweep, length: int) -> list[ir.Stmt]:
    """A sweep over one axis, without scans, as one over chunks and then the rest. With lanes across
    the chunks, a fold that does not commute seldom has to combine neighbouring lanes."""
    return _in_groups(sweep, length, partial(_run, sweep), partial(_run, sweep))


def _run(sweep: ir.Sweep, b: ir.Builder, first: ir.Atom, count: ir.Atom | int) -> Totals:
    with b.sweep([count]) as part:
        copier = ir.Rewriter(b, {sweep.indices[0]: first + part.indices[0]})
        copier.splice(sweep.body)
        part.folds += [copier.fold(fold) for fold in sweep.folds]
    return [fold.results for fold in part.folds]


def _joined(b: ir.Builder, sweep: ir.Sweep, earlier: Totals, later: Totals) -> Totals:
    return [ir.apply(b, fold.operator, *pair) for fold, *pair in zip(sweep.folds, earlier, later)]


def _in_groups(
    sweep: ir.Sweep,
    size: int,
    group: Callable[[ir.Builder, ir.Atom, int], Totals],
    rest: Callable[[ir.Builder, ir.Atom, ir.Atom], Totals],
) -> list[ir.Stmt]:
    """`group` and `rest` write so many points from a first one on."""
    b, (extent,) = ir.Builder(), sweep.extents
    b.span = sweep.span
    groups = b.op("quot", extent, size)
    with b.sweep([groups]) as grouped:
        found = group(b, grouped.indices[0] * size, size)
        totals: Totals = [grouped.fold(f.operator, each) for f, each in zip(sweep.folds, found)]
    if (count := b.op("rem", extent, size)) != 0:
        totals = _joined(b, sweep, totals, rest(b, groups * size, count))
    for fold, total in zip(sweep.folds, totals):
        for result, value in zip(fold.results, total):
            b.emit(ir.Op(result, "bitcast", (value,)))
    return b.statements


def _interleave(
    b: ir.Builder, block: ir.Block, copiers: list[ir.Rewriter], written: set[ir.Array]
) -> None:
    loaded: dict[tuple[ir.Array, tuple[ir.Atom, ...]], ir.Atom] = {}
    for s in block.body:
        b.span = s.span
        if isinstance(s, ir.Sweep) and len({each.each(s.extents) for each in copiers}) == 1:
            with b.sweep(copiers[0].each(s.extents)) as shared:
                for copier in copiers:
                    copier.bind(s.indices, shared.indices)
                _interleave(b, s.body, copiers, written)
                shared.folds += [copier.fold(fold) for copier in copiers for fold in s.folds]
            continue
        for copier in copiers:
            if isinstance(s, ir.Load) and s.array not in written:
                place = copier.value(s.array), copier.each(s.indices)
                if place not in loaded:
                    loaded[place] = b.load(*place)
                copier.values[s.result] = loaded[place]
            else:
                copier.statement(s)
