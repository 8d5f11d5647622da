"""Giving each lane its own copy of its row, so that lanes across rows need no gathers.

Arrays that are allocated under lanes have their elements interleaved, so any access to such a copy
is one aligned vector. Making the copy is a transposition. The same step packs the panel of a matrix
product, whose elements are contiguous across the lanes but far apart along the row.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from arrkernel import ir
from arrkernel.cpu.sharing import Sharing, arrays_of
from arrkernel.optimise.structure import counters, substitute_statements

LONGEST_SHUFFLED_STEP = 8
"""Elements up to this far apart are picked out of whole vectors, and need no copy."""
LONGEST_SHUFFLED_ROW = 24
"""Rows up to this long, if they lie end to end, are transposed in registers."""
_LONGEST_RECORD = 64
_REUSES_TO_PACK = 32


@dataclass(frozen=True, eq=False)
class RowCopy(ir.Stmt):
    """Copy between a lane's `row` and the elements of `array` at `offset + k * stride`."""

    row: ir.Array
    array: ir.Array
    offset: ir.Atom
    stride: ir.Atom
    is_back: bool = False


class _Use(NamedTuple):
    access: ir.Load | ir.Store
    loops: tuple[tuple[ir.Var, ir.Atom], ...]  # The indices around it, with their extents.
    is_certain: bool  # Whether it runs, at every point of those loops.


class _Row(NamedTuple):
    array: ir.Array
    offset: ir.Atom
    stride: ir.Atom
    length: ir.Atom


def stage_rows(sharing: Sharing, axis: int, is_outermost: bool) -> ir.Sweep | None:
    """The sweep with copies of the rows that lanes along `axis` would gather, if there are any."""
    sweep, lane = sharing.sweep, sharing.sweep.indices[axis]
    if ir.effects(sweep).checks:  # One may be all that keeps a row in bounds.
        return None
    known, setup = sweep.free.union(sweep.indices), []
    for s in sweep.body.body:
        if isinstance(s, ir.Op) and lane not in s.free and s.free <= known:
            known |= {s.result}
            setup.append(s)

    groups: defaultdict[_Row, list[_Use]] = defaultdict(list)
    for use in _uses(sweep.body, (), True, known - {lane}):
        if use.access.array in sweep.free and (row := _row_of(use, lane, known)):
            groups[row].append(use)
    written = sharing.aliases.closure(ir.effects(sweep).writes)
    before: list[ir.Stmt] = []
    after: list[ir.Stmt] = []
    changes: dict[ir.Stmt, ir.Stmt] = {}
    for row, uses in groups.items():
        if not any(use.is_certain for use in uses) or not _is_worthwhile(row, uses, lane):
            continue
        is_overwritten = isinstance(uses[0].access, ir.Store) and _covers(uses[0], row)
        if row.array in written:
            is_ours = is_overwritten or (is_outermost and len(sweep.indices) == 1)
            if not (is_ours and _is_only_way(sharing, row, uses, axis)):
                continue
        copy = ir.Array(row.array.name, row.array.dtype, [row.length])
        before.append(ir.Alloc(copy))
        if not is_overwritten:
            before.append(RowCopy(copy, *row[:3]))
        if row.array in written:
            after.append(RowCopy(copy, *row[:3], is_back=True))
        for use in uses:
            changes[use.access] = replace(use.access, array=copy, indices=(_position(use, row),))
    if not changes:
        return None
    rest = [s for s in sweep.body.body if s not in setup]
    body = [substitute_statements(s, lambda old: changes.get(old, old)) for s in rest]
    return replace(sweep, body=ir.Block((*setup, *before, *body, *after)))


def _uses(
    block: ir.Block,
    loops: tuple[tuple[ir.Var, ir.Atom], ...],
    is_certain: bool,
    uniform: frozenset[ir.Binder],
) -> Iterator[_Use]:
    for s in block.body:
        if isinstance(s, ir.Load | ir.Store):
            others = (extent for var, extent in loops if var not in s.free)
            yield _Use(s, loops, is_certain and all(extent.interval[0] > 0 for extent in others))
        elif isinstance(s, ir.If):
            yield from _uses(s.then, loops, False, uniform)
            yield from _uses(s.otherwise, loops, False, uniform)
        elif isinstance(s, ir.Sweep | ir.Loop):
            inner = counters(s)
            is_plain = all(uniform.issuperset(extent.variables) for _, extent in inner)
            is_plain &= isinstance(s, ir.Sweep) or s.condition is None
            yield from _uses(s.body, (*loops, *inner), is_certain and is_plain, uniform)


def _row_of(use: _Use, lane: ir.Var, known: frozenset[ir.Binder]) -> _Row | None:
    """The row that an access stays in: a range or the whole of an axis, or a dense block."""
    array, indices = use.access.array, use.access.indices
    moving = [axis for axis, at in enumerate(indices) if not known.issuperset(at.variables)]
    if not moving:  # A field of a record.
        moving = [axis for axis, stride in enumerate(array.strides) if stride == 1][:1]
        if not moving:
            return None
    if any(lane in indices[axis].variables for axis in moving):
        return _chunk_of(use, lane, known)
    fixed = [ir.ZERO if axis in moving else at for axis, at in enumerate(indices)]
    offset = array.offset(fixed)
    step = offset.coefficient(lane)
    if step == 0 or lane in step.variables:
        return None
    if len(moving) > 1:
        block = [axis for axis in array.order if axis in moving]
        shape = [array.shape[axis] for axis in block]
        is_dense = ir.dense_strides(shape) == tuple(array.strides[axis] for axis in block)
        is_filled = all(extent.interval[0] > 0 for _, extent in use.loops)
        return _Row(array, offset, ir.ONE, ir.product(shape)) if is_dense and is_filled else None
    at, stride = indices[moving[0]], array.strides[moving[0]]
    for var, extent in use.loops if use.is_certain else ():
        is_range = at.coefficient(var) == 1 and known.issuperset((at - var).variables)
        if is_range and not isinstance(at - var, ir.Const):
            return _Row(array, offset + (at - var) * stride, stride, extent)
    if any(extent.interval[0] < 1 and extent != array.shape[moving[0]] for _, extent in use.loops):
        return None
    return _Row(array, offset, stride, array.shape[moving[0]])


def _chunk_of(use: _Use, lane: ir.Var, known: frozenset[ir.Binder]) -> _Row | None:
    """The row, if the lanes run through chunks that lie end to end along one axis."""
    if not use.is_certain or not use.loops:
        return None
    array, (var, extent) = use.access.array, use.loops[-1]
    start = array.offset(use.access.indices) - var
    is_chunk = known.issuperset(start.variables) and start.coefficient(lane) == extent
    return _Row(array, start, ir.ONE, extent) if is_chunk else None


def _position(use: _Use, row: _Row) -> ir.Atom:
    """Where in the row an access falls."""
    distance = row.array.offset(use.access.indices) - row.offset
    if row.stride == 1:
        return distance
    candidates = [*use.access.indices, *(var for var, _ in use.loops)]
    return next(at for at in candidates if at * row.stride == distance)


def _covers(use: _Use, row: _Row) -> bool:
    return use.is_certain and (_position(use, row), row.length) in use.loops


def _is_worthwhile(row: _Row, uses: list[_Use], lane: ir.Var) -> bool:
    step = row.offset.coefficient(lane)
    is_near = isinstance(step, ir.Const) and abs(step.value) <= LONGEST_SHUFFLED_STEP
    if all(isinstance(_position(use, row), ir.Const) for use in uses):
        return not is_near and row.length.interval[1] <= min(_LONGEST_RECORD, 4 * len(uses))
    if row.stride == 1 and row.array.dtype.itemsize >= 4 and (step == row.length or not is_near):
        return True
    reads = sum(ir.product(extent for _, extent in use.loops).estimate() for use in uses)
    is_compact = step == 1 and abs(row.stride.estimate()) <= _LONGEST_RECORD
    return reads >= (_REUSES_TO_PACK if step == 1 else 2) * row.length.estimate() and not is_compact


def _is_only_way(sharing: Sharing, row: _Row, uses: list[_Use], axis: int) -> bool:
    """Whether these accesses are all that reach a row that is written, and no other lane's do."""
    overlapping, staged = sharing.aliases.closure([row.array]), {use.access for use in uses}
    if any(isinstance(access, ir.Store) and access.contested for access in staged):
        return False
    others = (s for s in sharing.accesses if not overlapping.isdisjoint(arrays_of(s)))
    return staged.issuperset(others) and sharing.keeps_apart(row.array, axis)
