"""Running several rows of a table at once, each a few columns behind the one above.

In dynamic programming, or Gauss-Seidel, a cell needs its left neighbour, so a row is one chain of
dependent operations and the core mostly waits. Rows that lag by more than any access reaches
sideways are independent chains, which the core overlaps. Every cell gets the same value.
"""

from collections.abc import Sequence
from typing import Any

from arrkernel import ir
from arrkernel.cpu.costs import likely_extents

_ROWS = 3
_MOST_STATEMENTS = 40
_FEWEST_COLUMNS = 32
_MOST_LAG = 4


def skew_rows(outer: ir.Loop, aliases: ir.Aliases) -> list[ir.Stmt] | None:
    """Statements that do what the loop does, if it is a loop over rows around one over columns."""
    if outer.carried or outer.trips is None or not outer.body.body:
        return None
    *before, inner = outer.body.body
    if not isinstance(inner, ir.Loop) or inner.trips is None or inner.condition:
        return None
    if (
        not outer.free.issuperset(inner.trips.variables)
        or likely_extents(inner)[0] < _FEWEST_COLUMNS
    ):
        return None
    lag = _lag(outer, before, inner, aliases)
    if lag is None or inner.trips.interval[0] < lag * (_ROWS - 1):
        return None
    b, columns = ir.Builder(), inner.trips

    def advance(rows: Sequence[ir.Rewriter], starts: Sequence[Any], trips: Any, state: Any) -> Any:
        """Run the rows from their columns on. `state` is their carried values, end to end."""

        def trip(step: ir.Var, *carried: ir.Var) -> list[Any]:
            results: list[Any] = []
            for number, (row, start) in enumerate(zip(rows, starts)):
                row.values[inner.index] = start + step
                row.bind(
                    inner.carried, carried[number * len(inner.carried) :][: len(inner.carried)]
                )
                results += row.splice(inner.body)
            return results

        return b.loop(trips, state, trip) if trips != 0 else state

    def group(first: ir.Atom, count: int) -> None:
        rows = [ir.Rewriter(b, {outer.index: first + number}) for number in range(count)]
        leads, state = [lag * (count - 1 - number) for number in range(count)], []
        for row, lead in zip(rows, leads):
            row.splice(ir.Block(tuple(before)))
            state += advance([row], [0], lead, row.each(inner.initial))
        together = columns - leads[0]
        state = advance(rows, leads, together, state)
        for number, (row, lead) in enumerate(zip(rows, leads)):
            own = state[number * len(inner.carried) :][: len(inner.carried)]
            advance([row], [together + lead], leads[0] - lead, own)

    trips = b.op("max", outer.trips, 0)
    groups = b.op("quot", trips, _ROWS)
    b.loop(groups, [], lambda number: group(number * _ROWS, _ROWS))
    if (rest := b.op("rem", trips, _ROWS)) != 0:
        b.loop(rest, [], lambda number: group(groups * _ROWS + number, 1))
    return b.statements


def _lag(outer: ir.Loop, before: list[ir.Stmt], inner: ir.Loop, aliases: ir.Aliases) -> int | None:
    """One more than the columns between any two accesses to a table, if all of those are a fixed
    distance from the cell. What precedes the inner loop counts as being at its first column."""
    statements = [*before, *inner.body.body]
    is_straight = all(isinstance(s, ir.Op | ir.Load | ir.Store | ir.Check) for s in statements)
    passes_arrays = any(isinstance(carried, ir.Array) for carried in inner.carried)
    if not is_straight or passes_arrays or len(statements) > _MOST_STATEMENTS:
        return None
    tables, inside, shifts = ir.effects(outer).writes, {*inner.body.body}, []
    if any(not aliases.closure([table]).isdisjoint(outer.free - {table}) for table in tables):
        return None
    for s in statements:
        if isinstance(s, ir.Load | ir.Store) and s.array in tables:
            column = s.indices[-1] - (inner.index if s in inside else 0) if s.indices else None
            if not isinstance(column, ir.Const):
                return None
            shifts.append(column.value)
    lag = max(shifts) - min(shifts) + 1 if shifts else None
    return lag if lag and lag <= _MOST_LAG else None
