"""Walking a large matrix in memory order when its columns are reduced.

Lanes across columns read a sliver of each row, all the way down, which wastes most of what memory
can deliver. So the rows are cut into *bands*. Each band is folded across all the columns and added
to a row of totals, as to a histogram, which also lets threads share out the bands.
"""

from dataclasses import replace

from arrkernel import ir
from arrkernel.cpu.costs import likely, likely_extents
from arrkernel.cpu.readahead import next_band
from arrkernel.cpu.sharing import Sharing
from arrkernel.cpu.tiling import open_strip
from arrkernel.optimise.structure import substitute_statements

_BAND = 16


def cut_into_bands(sharing: Sharing, large_bytes: int) -> tuple[list[ir.Stmt], ir.Sweep] | None:
    """What runs the first inner sweep by bands, and the rest of the sweep, whose last axis runs
    across the columns. None if that sweep does not walk down a large matrix, or cannot move."""
    sweep = sharing.sweep
    position, down = next(((n, s) for n, s in enumerate(sweep.body.body) if s.blocks), (0, None))
    if not isinstance(down, ir.Sweep) or not _walks_down(sweep, down, large_bytes):
        return None
    written = sharing.aliases.closure(ir.effects(sweep).writes)
    is_movable = (
        not (down.scans or sharing.scatters)
        and all(f.operator.commutes and f.operator.free <= sweep.free for f in down.folds)
        and not any(isinstance(s, ir.Accumulate) for s in sharing.accesses)
        and sweep.free.issuperset(down.extents[0].variables)
        and all(_can_repeat(s, written, sweep) for s in sweep.body.body[:position])
    )
    if not is_movable:
        return None
    b = ir.Builder()
    body = _without_temporaries(b, sweep)
    position = next(n for n, s in enumerate(body) if s.blocks)
    before, down = body[:position], body[position]
    assert isinstance(down, ir.Sweep)
    tables = [
        [b.alloc(value.dtype, sweep.extents, value) for value in fold.operator.neutral]
        for fold in down.folds
    ]
    *leading, columns = sweep.extents
    copier = ir.Rewriter(b)
    with b.sweep([*leading, b.op("quot", down.extents[0] + (_BAND - 1), _BAND)]) as bands:
        first, height = open_strip(b, down.extents[0], bands.indices[-1], _BAND)
        with b.sweep([columns]) as across:
            at = (*bands.indices[:-1], *across.indices)
            copier.bind(sweep.indices, at)
            copier.splice(ir.Block(tuple(before)))
            with b.sweep([height]) as rows:
                copier.values[down.indices[0]] = first + rows.indices[0]
                copier.splice(down.body)
                (row,), (column,) = rows.indices, across.indices
                for s in [s for s in b.statements if isinstance(s, ir.Load) and row in s.free]:
                    if s.array.offset(s.indices).coefficient(column) == 1:
                        b.emit(next_band(s, row, _BAND))
                rows.folds += [copier.fold(fold) for fold in down.folds]
            for fold, arrays in zip(rows.folds, tables):
                b.accumulate(arrays, at, fold.operator, fold.results)
    totals = [
        ir.Load(result, array, sweep.indices)
        for fold, arrays in zip(down.folds, tables)
        for result, array in zip(fold.results, arrays)
    ]
    rest = ir.Block((*before, *totals, *body[position + 1 :]))
    return b.statements, replace(sweep, body=rest)


def _walks_down(sweep: ir.Sweep, down: ir.Sweep, large_bytes: int) -> bool:
    if len(down.indices) > 1 or likely_extents(down)[0] <= 2 * _BAND:
        return False
    for s in down.body.body:
        if isinstance(s, ir.Load | ir.Store) and s.free.issuperset(sweep.indices + down.indices):
            is_large = likely(s.array.size) * s.array.dtype.itemsize >= large_bytes
            if is_large and s.array.offset(s.indices).coefficient(sweep.indices[-1]) == 1:
                return True
    return False


def _can_repeat(s: ir.Stmt, written: set[ir.Array], sweep: ir.Sweep) -> bool:
    if isinstance(s, ir.Alloc):
        return s.fill is None and s.free <= sweep.free
    return isinstance(s, ir.Op | ir.Check) or (isinstance(s, ir.Load) and s.array not in written)


def _without_temporaries(b: ir.Builder, sweep: ir.Sweep) -> list[ir.Stmt]:
    """The body, with each column that it allocates before its first loop as part of a matrix."""
    body, matrices = list(sweep.body.body), {}
    for s in sweep.body.body[: next(n for n, s in enumerate(body) if s.blocks)]:
        if isinstance(s, ir.Alloc):
            matrices[s.array] = b.alloc(s.array.dtype, [*s.array.shape, *sweep.extents])
            body.remove(s)

    def moved(s: ir.Stmt) -> ir.Stmt:
        if isinstance(s, ir.Load | ir.Store) and s.array in matrices:
            return replace(s, array=matrices[s.array], indices=s.indices + sweep.indices)
        return s

    return [substitute_statements(s, moved) for s in body]
