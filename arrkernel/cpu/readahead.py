"""Fetching the next rows while the present ones are worked on.

A nest that makes several passes over a row leaves memory idle during all but the first, and the
hardware's prefetcher does not run far enough ahead to make up for it. Nor can it guess the rows
that an array of indices picks.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from arrkernel import ir
from arrkernel.cpu.costs import likely
from arrkernel.cpu.sharing import Access, arrays_of
from arrkernel.cpu.staging import RowCopy
from arrkernel.optimise.structure import counters

_NEAREST_BYTES = 2048  # Anything nearer would not arrive in time.
_LONGEST_ROW_BYTES = 1 << 17
_PICKS_AHEAD = 8
_LINE, _MOST_LINES = 64, 5  # Of a picked row. The hardware then follows it.

_HARMLESS = {"cast", "add", "sub", "mul", "lt", "le", "select", "min", "max"}


@dataclass(frozen=True, eq=False)
class Prefetch(ir.Stmt):
    """Ask for the elements from `offset` on, as many as there are lanes. They need not exist."""

    array: ir.Array
    offset: ir.Atom


def read_ahead(
    sweep: ir.Sweep, width: int, cost: Callable[[ir.Stmt], float], large_bytes: int
) -> ir.Sweep:
    """The sweep, with prefetches in its costliest inner loop. `width` is its own lanes, if any."""
    passes = _loops(sweep)
    if not passes or (width == 1 and len(passes) == 1):
        return sweep
    host = max(passes, key=cost)
    while width > 1 and _loops(host):
        host = max(_loops(host), key=cost)
    ((position, length),) = counters(host)
    row = sweep.indices[-1]
    wanted: dict[tuple[ir.Array, ir.Atom], None] = {}
    for s in sweep.body.body if width > 1 else ():
        if isinstance(s, RowCopy) and s.stride == 1 and s.offset.coefficient(row) == s.row.size:
            rows = 0 if s.is_back else width * _rows_ahead(s.array, s.row.size * width)
            wanted[s.array, s.offset + s.row.size * rows + position * width] = None
    for inner in passes if width == 1 else ():
        ((var, extent),) = counters(inner)
        for s in inner.body.body:
            if isinstance(s, ir.Load) and s.array in sweep.free and extent == length:
                offset = s.array.offset(s.indices)
                is_plain = sweep.free.union(sweep.indices, [var]).issuperset(offset.variables)
                is_short = length.estimate() * s.array.dtype.itemsize <= _LONGEST_ROW_BYTES
                if is_plain and is_short and offset.coefficient(var) == 1 and row in s.free:
                    ahead = {row: row + _rows_ahead(s.array, length), var: position}
                    wanted[s.array, offset.substitute(ahead)] = None
    fetches = [
        Prefetch(array, offset)
        for array, offset in wanted
        if array.size.estimate() * array.dtype.itemsize >= large_bytes
    ]
    if not fetches:
        return sweep
    changed = replace(host, body=replace(host.body, body=(*fetches, *host.body.body)))
    return _replaced(sweep, host, changed)


def read_picked_rows_ahead(sweep: ir.Sweep, aliases: ir.Aliases, large_bytes: int) -> ir.Sweep:
    """The sweep, with prefetches of the rows that a later point will pick: `table[index[i], :]`."""
    row, extent, b = sweep.indices[-1], sweep.extents[-1], ir.Builder()
    written = aliases.closure(ir.effects(sweep).writes)
    later = ir.Rewriter(b, {row: b.op("min", row + _PICKS_AHEAD, extent - 1)})
    known = {*sweep.free, *sweep.indices}
    picks: set[ir.Binder] = set()
    for s in sweep.body.body:
        is_pick = (
            isinstance(s, ir.Load)
            and (s.indices, s.array.shape) == ((row,), (extent,))
            and s.array.dtype.kind in "iu"
            and s.array not in written
        )
        if (is_pick or (isinstance(s, ir.Op) and s.op in _HARMLESS)) and s.free <= known:
            later.statement(s)
            known.update(s.binds)
            picks.update(s.binds if is_pick or not picks.isdisjoint(s.free) else ())
    wanted: dict[tuple[ir.Array, ir.Atom], None] = {}
    for inner in _loops(sweep):
        ((var, length),) = counters(inner)
        for s in (s for s in inner.body.body if isinstance(s, Access)):
            for array in filter(sweep.free.__contains__, arrays_of(s)):
                start, size = array.offset(s.indices) - var, array.dtype.itemsize
                moving = set(start.variables)
                if moving <= known and moving & picks and likely(array.size) * size >= large_bytes:
                    last = min(likely(length) * size, _MOST_LINES * _LINE) - size
                    for at in (*range(0, last, _LINE), last):
                        wanted[array, later.value(start) + at // size] = None
    if not wanted:
        return sweep
    body = (*b.statements, *(Prefetch(*each) for each in wanted), *sweep.body.body)
    return replace(sweep, body=ir.Block(body))


def next_band(load: ir.Load, row: ir.Var, height: int) -> Prefetch:
    """For a load in a band of rows: the same place in the next band, or if that is too much to
    hold, further along."""
    offset = load.array.offset(load.indices)
    step, size = offset.coefficient(row) * height, load.array.dtype.itemsize
    is_small = abs(step.estimate()) * size <= 2 * _LONGEST_ROW_BYTES and row not in step.variables
    return Prefetch(load.array, offset + (step if is_small else _NEAREST_BYTES // size))


def _loops(s: ir.Sweep | ir.Loop) -> list[ir.Sweep | ir.Loop]:
    return [x for x in s.body.body if isinstance(x, ir.Sweep | ir.Loop) and len(counters(x)) == 1]


def _replaced(s: Any, old: ir.Stmt, new: ir.Stmt) -> Any:
    if s is old or not isinstance(s, ir.Sweep | ir.Loop):
        return new if s is old else s
    body = tuple(_replaced(inner, old, new) for inner in s.body.body)
    return s if body == s.body.body else replace(s, body=replace(s.body, body=body))


def _rows_ahead(array: ir.Array, length: ir.Atom) -> int:
    return -(-_NEAREST_BYTES // max(length.estimate() * array.dtype.itemsize, 1))
