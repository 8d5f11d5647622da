"""Walking a large matrix in memory order when its columns are reduced.

Lanes across columns read a sliver of each row, all the way down, which wastes most of what memory
can deliver. So the rows are cut into *bands*. Each band is folded across all the columns and added
to a row of totals, as to a histogram, which also lets threads share out the bands.

A product of tall matrices, such as `x.T @ x`, reads every row many times. It gets taller bands,
each of which is a small product that stays in the cache.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from arrkernel import ir
from arrkernel.cpu.costs import likely, likely_extents
from arrkernel.cpu.readahead import next_band
from arrkernel.cpu.sharing import Sharing
from arrkernel.cpu.staging import LONGEST_SHUFFLED_STEP
from arrkernel.cpu.tiling import open_strip
from arrkernel.cpu.tuning import Tuning
from arrkernel.optimise.structure import substitute_statements

_PRODUCT_BAND = 256
_MOST_PRODUCTS = 1 << 20


class Banded(NamedTuple):
    setup: list[ir.Stmt]  # It ends with the sweep over the bands.
    rest: ir.Sweep
    is_product: bool


def cut_into_bands(sharing: Sharing, tuning: Tuning, is_wide: bool) -> Banded | None:
    """What runs the first inner sweep by bands, and the rest of the sweep, whose last axis runs
    across the columns. None if that sweep does not walk down a large matrix, or cannot move.
    `is_wide` is whether the columns have the lanes, and are more than those."""
    sweep = sharing.sweep
    position, down = next(((n, s) for n, s in enumerate(sweep.body.body) if s.blocks), (0, None))
    if not isinstance(down, ir.Sweep) or len(down.indices) > 1:
        return None
    is_product = _is_long_product(sweep, down)
    if not (is_product or (is_wide and _walks_down(sweep, down, tuning))):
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
    band, outside = (_PRODUCT_BAND, 0) if is_product else (tuning.band_rows, len(sweep.extents) - 1)
    count, copier = b.op("quot", down.extents[0] + (band - 1), band), ir.Rewriter(b)
    with b.sweep([*sweep.extents[:outside], count]) as bands:
        first, height = open_strip(b, down.extents[0], bands.indices[-1], band)
        with b.sweep(sweep.extents[outside:]) as across:
            at = (*bands.indices[:-1], *across.indices)
            copier.bind(sweep.indices, at)
            copier.splice(ir.Block(tuple(before)))
            with b.sweep([height]) as rows:
                copier.values[down.indices[0]] = first + rows.indices[0]
                copier.splice(down.body)
                (row,), column = rows.indices, across.indices[-1]
                for s in [s for s in b.statements if isinstance(s, ir.Load) and row in s.free]:
                    if not is_product and s.array.offset(s.indices).coefficient(column) == 1:
                        b.emit(next_band(s, row, band))
                rows.folds += [copier.fold(fold) for fold in down.folds]
            for fold, arrays in zip(rows.folds, tables):
                b.accumulate(arrays, at, fold.operator, fold.results)
    totals = [
        ir.Load(result, array, sweep.indices)
        for fold, arrays in zip(down.folds, tables)
        for result, array in zip(fold.results, arrays)
    ]
    rest = ir.Block((*before, *totals, *body[position + 1 :]))
    return Banded(b.statements, replace(sweep, body=rest), is_product)


def _is_long_product(sweep: ir.Sweep, down: ir.Sweep) -> bool:
    """Whether many points of the sweep share each element that they read along a long axis."""
    if len(sweep.indices) < 2 or likely_extents(down)[0] < 4 * _PRODUCT_BAND:
        return False
    loads = [s for s in ir.walk(down) if isinstance(s, ir.Load) and down.indices[0] in s.free]
    is_shared = bool(loads) and not any(s.free.issuperset(sweep.indices) for s in loads)
    is_small = math.prod(likely_extents(sweep)) <= _MOST_PRODUCTS
    return is_shared and is_small and not ir.effects(down).writes


def _walks_down(sweep: ir.Sweep, down: ir.Sweep, tuning: Tuning) -> bool:
    if likely_extents(down)[0] <= 2 * tuning.band_rows:
        return False
    for s in down.body.body:
        if isinstance(s, ir.Load | ir.Store) and s.free.issuperset(sweep.indices + down.indices):
            is_large = likely(s.array.size) * s.array.dtype.itemsize >= tuning.stream_bytes // 16
            offset = s.array.offset(s.indices)
            step, pitch = (offset.coefficient(each.indices[-1]) for each in (sweep, down))
            is_across = isinstance(step, ir.Const) and abs(step.value) <= LONGEST_SHUFFLED_STEP
            if is_large and is_across and abs(pitch.estimate()) > LONGEST_SHUFFLED_STEP:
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
