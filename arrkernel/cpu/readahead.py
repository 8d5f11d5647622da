"""Fetching the next rows while the present ones are worked on.

A nest that makes several passes over a row leaves memory idle during all but the first, and the
hardware's prefetcher does not run far enough ahead to make up for it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from arrkernel import ir
from arrkernel.cpu.staging import RowCopy
from arrkernel.optimise.structure import counters

_NEAREST_BYTES = 2048  # Anything nearer would not arrive in time.
_LONGEST_ROW_BYTES = 1 << 17


@dataclass(frozen=True, eq=False)
class Prefetch(ir.Stmt):
    """Ask for the elements from `offset` on, as many as there are lanes. They need not exist."""

    array: ir.Array
    offset: ir.Atom


def read_ahead(
    sweep: ir.Sweep, width: int, cost: Callable[[ir.Stmt], float], large_bytes: int
) -> ir.Sweep:
    """The sweep, with prefetches in its costliest inner loop. `width` is its own lanes, if any."""
    passes = [s for s in sweep.body.body if isinstance(s, ir.Sweep | ir.Loop)]
    passes = [s for s in passes if len(counters(s)) == 1]
    if not passes or (width == 1 and len(passes) == 1):
        return sweep
    host = max(passes, key=cost)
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
    return replace(
        sweep, body=ir.Block(tuple(changed if s is host else s for s in sweep.body.body))
    )


def _rows_ahead(array: ir.Array, length: ir.Atom) -> int:
    return -(-_NEAREST_BYTES // max(length.estimate() * array.dtype.itemsize, 1))
