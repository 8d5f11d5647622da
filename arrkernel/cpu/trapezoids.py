"""Taking several time steps of a stencil on each stripe of rows while it is in the cache.

A step at one row reads rows at most `reach` away. So a stripe can take steps on its own if it
gives up that many rows at each end each time. The wedges left between the stripes then catch up,
growing by as much. Either phase is a sweep over independent stripes, and reads memory once for all
its steps. The values are those of the plain loop, bit for bit.

    step 2      ww....wwww....ww
    step 1      w......ww......w        . a stripe, w a wedge
    step 0      ................
"""

import math
from dataclasses import replace
from typing import NamedTuple

from arrkernel import ir
from arrkernel.cpu.costs import likely, likely_extents
from arrkernel.cpu.sharing import Access, arrays_of

_FEWEST_STEPS, _MOST_STEPS = 4, 32


class _Stencil(NamedTuple):
    anchors: dict[ir.Sweep, int]  # The row that each sweep's first point writes.
    reach: int
    period: int  # After this many trips, swapped arrays are back in their places.
    rows: ir.Atom
    row_bytes: int  # Of all the arrays together.


def tile_time(loop: ir.Loop, aliases: ir.Aliases, caches: list[int]) -> list[ir.Stmt] | None:
    """Statements that do what the loop does, for the first of these caches that it overflows and
    that holds a useful stripe."""
    stencil = _stencil_of(loop, aliases)
    if stencil is None or likely_extents(loop)[0] < _FEWEST_STEPS:
        return None
    for room in caches:
        height = min(room // stencil.row_bytes, likely(stencil.rows) // 4)
        steps = min(height // (2 * stencil.reach * len(stencil.anchors)), _MOST_STEPS)
        steps -= steps % stencil.period
        if likely(stencil.rows) * stencil.row_bytes > 2 * room and steps >= _FEWEST_STEPS:
            return _tiled(loop, stencil, height, steps)
    return None


def _stencil_of(loop: ir.Loop, aliases: ir.Aliases) -> _Stencil | None:
    period, effects = _period(loop), ir.effects(loop)
    if not period or loop.trips is None or loop.condition or effects.checks:
        return None
    written = aliases.closure(aliases.closure(effects.writes))  # On this trip, or on another.
    outer = [array for array in loop.free if isinstance(array, ir.Array)]
    if any(aliases.overlap(a, b) for a in outer for b in outer if a is not b and a in written):
        return None
    anchors, reach, sizes = {}, 1, set()
    for s in loop.body.body:
        if isinstance(s, ir.Op) or (isinstance(s, ir.Load) and s.array not in written):
            continue
        if not isinstance(s, ir.Sweep) or s.folds or s.scans:
            return None
        read: set[int] = set()
        wrote: set[int] = set()
        for access in ir.walk(s):
            if isinstance(access, ir.Alloc | ir.View | ir.Accumulate) or (
                isinstance(access, ir.Store) and access.contested
            ):
                return None
            if isinstance(access, Access) and (array := arrays_of(access)[0]) in written:
                shift = access.indices[0] - s.indices[0] if access.indices else None
                if not isinstance(shift, ir.Const) or array not in {*outer, *loop.carried}:
                    return None
                (wrote if isinstance(access, ir.Store) else read).add(shift.value)
                sizes.add(array.shape[0])
        if len(wrote) != 1:
            return None
        anchors[s] = wrote.pop()
        reach = max([reach, *(abs(shift - anchors[s]) for shift in read)])
    if not anchors or not all(loop.free.issuperset(size.variables) for size in sizes):
        return None
    rows = max(sizes, key=likely)
    if any(not isinstance(rows - size, ir.Const) for size in sizes):
        return None
    total = sum(likely(array.size) * array.dtype.itemsize for array in outer)
    return _Stencil(anchors, reach, period, rows, max(total // likely(rows), 1))


def _period(loop: ir.Loop) -> int | None:
    """None unless the loop carries nothing but distinct arrays of one layout, which it permutes."""
    if {*loop.carried} != {*loop.body.results} or len({*loop.initial}) != len(loop.initial):
        return None
    for group in zip(loop.carried, loop.initial, loop.body.results):
        layouts = {(a.shape, a.strides) if isinstance(a, ir.Array) else None for a in group}
        if None in layouts or len(layouts) > 1:
            return None
    following, lengths = dict(zip(loop.carried, loop.body.results)), []
    for start in loop.carried:
        length, current = 1, following[start]
        while current is not start:
            length, current = length + 1, following[current]  # type: ignore[index]
        lengths.append(length)
    return math.lcm(*lengths)


def _tiled(loop: ir.Loop, stencil: _Stencil, height: int, steps: int) -> list[ir.Stmt]:
    b, trips = ir.Builder(), loop.trips
    assert trips is not None

    def bounded(op: str, *args: ir.Atom, most: int, typical: int) -> ir.Var:
        result = ir.Var("", ir.INT64, (0, most), typical)
        b.emit(ir.Op(result, op, args))
        return result

    def trip(step: ir.Var, time: ir.Atom, edge: ir.Atom, is_wedge: ir.Atom) -> None:
        copier, stage = ir.Rewriter(b, {loop.index: time}), step * len(stencil.anchors)
        for s in loop.body.body:
            if not isinstance(s, ir.Sweep):
                copier.statement(s)
                continue
            margin, start = stage * stencil.reach, edge - stencil.anchors[s]
            first = b.op("max", start + b.select(is_wedge, -margin, margin), 0)
            last = start + b.select(is_wedge, margin, height - margin)
            last = b.op("min", last, copier.value(s.extents[0]))
            count = bounded("max", last - first, ir.ZERO, most=height, typical=height * 3 // 4)
            b.span = s.span
            with b.sweep([count, *copier.each(s.extents[1:])]) as part:
                copier.bind(s.indices[1:], part.indices[1:])
                copier.values[s.indices[0]] = first + part.indices[0]
                copier.splice(s.body)
            stage += 1

    def phase(block: ir.Var, number: ir.Var) -> None:
        is_wedge = b.op("eq", number, 1)
        count = bounded("min", trips - block * steps, ir.Const(steps), most=steps, typical=steps)
        with b.sweep([b.op("quot", stencil.rows, height) + 2]) as stripes:
            with b.scope() as statements:
                step = b.counter(count)
                trip(step, block * steps + step, stripes.indices[0] * height, is_wedge)
            body = ir.Block(tuple(statements), loop.body.results)
            b.emit(replace(loop, index=step, trips=count, body=body))

    blocks = b.op("quot", trips + (steps - 1), steps)
    b.loop(blocks, [], lambda block: b.loop(2, [], lambda number: phase(block, number)))
    swaps = b.op("rem", b.op("max", trips, 0), stencil.period)
    b.emit(replace(loop, trips=swaps, body=ir.Block((), loop.body.results)))
    return b.statements
