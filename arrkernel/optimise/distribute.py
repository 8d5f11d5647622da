"""Undoing row fusion where rows are the wrong unit of parallel work.

A body of several inner sweeps, its *phases*, runs in one block of threads or on one core. That is
right for many moderate rows, but not for a few huge ones, nor for long columns, nor for matrix
products. There, each phase becomes a sweep of its own, and what passes between phases goes through
memory.
"""

from dataclasses import replace
from itertools import pairwise

from arrkernel.ir import (
    Accumulate,
    Alloc,
    Array,
    Binder,
    Block,
    Load,
    Program,
    Rewriter,
    Stmt,
    Store,
    Sweep,
    Var,
)
from arrkernel.optimise.cost import Machine, deepest_points, inner_sweeps, points
from arrkernel.optimise.decisions import Decision
from arrkernel.optimise.nests import distance_moved
from arrkernel.optimise.structure import Restructurer, alias, substitute_statements

_LEAST_WORK = 2**16
_LONG_ROW = 2**14
_LONG_COLUMN = 64
_COLUMN_IN_REGISTERS = 2048  # Of a GPU's block, which takes several columns side by side.
_MANY_COLUMNS = 1024
_WIDE = 24  # An axis that is worth tiling.


def distribute(program: Program, machine: Machine, decisions: list[Decision]) -> Program:
    return _Distributor(program, machine, decisions).run()


class _Distributor(Restructurer):
    def __init__(self, program: Program, machine: Machine, decisions: list[Decision]) -> None:
        super().__init__(program)
        self.machine = machine
        self.decisions = decisions

    def statement(self, s: Stmt) -> None:
        if not (isinstance(s, Sweep) and self.sweep_depth == 0 and self.split(s)):
            self.b.adopt(s)

    def objection(self, s: Sweep, long: list[Sweep]) -> str | None:
        if deepest_points(s) < _LEAST_WORK or s.scans:
            return None
        if _is_by_columns(s, long):
            is_short = max(map(deepest_points, long)) <= _COLUMN_IN_REGISTERS
            if self.machine.is_gpu and is_short and points(s) >= _MANY_COLUMNS:
                return None
            return "one column at a time would walk memory out of order"
        if points(s) < self.machine.rows_to_fill and max(map(deepest_points, long)) > _LONG_ROW:
            return "there are too few rows to keep the machine busy"
        if any(points(inner) >= _WIDE for phase in long for inner in inner_sweeps(phase)):
            is_tiled = points(s) >= _WIDE and deepest_points(s) >= _WIDE * _LEAST_WORK
            return "all-pairs work is faster in tiles than row by row" if is_tiled else None
        return None

    def split(self, s: Sweep) -> bool:
        long = [inner for inner in inner_sweeps(s) if deepest_points(inner) >= _LONG_COLUMN]
        if not long or any(inner.segment for inner in long):
            return False
        phases = _phases(s, long)
        reason = len(phases) > 1 and self.objection(s, long)
        if not reason:
            return False
        uses = [Block(tuple(phase)).free for phase in phases]
        folded = {var for fold in s.folds for var in fold.free}
        uses[-1] |= folded.difference(Block(tuple(phases[-1])).bound_in_body())
        crossing = [v for v in s.body.bound_in_body() if any(v in used for used in uses)]
        allocs = {x.array: x for x in s.body.body if isinstance(x, Alloc) and x.array in crossing}
        if not all(isinstance(v, Var) or self.can_expand(allocs.get(v), s) for v in crossing):
            return False
        cells = self.expand(s, crossing, allocs, _is_by_columns(s, long))

        def widen(access: Stmt) -> Stmt:
            if isinstance(access, Load | Store) and access.array in cells:
                return replace(
                    access, array=cells[access.array], indices=s.indices + access.indices
                )
            if isinstance(access, Accumulate) and access.arrays[0] in cells:
                arrays = tuple(cells[array] for array in access.arrays)
                return replace(access, arrays=arrays, indices=s.indices + access.indices)
            return access

        scalars = [var for var in crossing if isinstance(var, Var)]
        for phase, used in zip(phases, uses):
            body: list[Stmt] = [Load(v, cells[v], s.indices) for v in scalars if v in used]
            for part in phase:
                if part not in allocs.values():
                    body.append(substitute_statements(part, widen))
                    body += [Store(cells[v], s.indices, v) for v in scalars if v in part.binds]
            folds = s.folds if phase is phases[-1] else ()
            rewriter = Rewriter(self.b)
            self.b.span = next((part.span for part in phase if part in long), s.span)
            rewriter.sweep(replace(s, body=Block(tuple(body)), folds=folds))
        # What follows still knows the folds' results by their old variables.
        for fold in s.folds:
            for result in fold.results:
                self.b.adopt(alias(result, rewriter.value(result)))
        for first, second in pairwise(long):
            self.decisions.append(Decision(first.span, second.span, "", False, reason))
        return True

    def can_expand(self, alloc: Alloc | None, s: Sweep) -> bool:
        return bool(alloc and s.free >= alloc.free and self.aliases.is_alone(alloc.array))

    def expand(
        self, s: Sweep, crossing: list[Binder], allocs: dict[Array, Alloc], by_columns: bool
    ) -> dict[Binder, Array]:
        """An array for each variable that crosses phases, with a slice for each row."""
        cells, rank = {}, len(s.extents)
        for var in crossing:
            shape, fill, inner = s.extents, None, []
            if isinstance(var, Array):
                shape, fill = shape + var.shape, allocs[var].fill
                inner = [rank + axis for axis in var.order]
            order = [*inner, *range(rank)] if by_columns else [*range(rank), *inner]
            cells[var] = self.b.alloc(var.dtype, shape, fill, order, var.name)
        return cells


def _phases(s: Sweep, long: list[Sweep]) -> list[list[Stmt]]:
    """Scalar code stays with a fold that precedes it, and else joins the sweep that follows."""
    phases: list[list[Stmt]] = [[]]
    for part in s.body.body:
        latest = next((other for other in phases[-1] if other in long), None)
        if isinstance(latest, Sweep) and (part in long or not latest.folds):
            phases.append([])
        phases[-1].append(part)
    return phases


def _is_by_columns(s: Sweep, long: list[Sweep]) -> bool:
    across = min(sum(distance_moved(phase, axis) for phase in long) for axis in s.indices)
    along = sum(min(distance_moved(phase, axis) for axis in phase.indices) for phase in long)
    return across < along
