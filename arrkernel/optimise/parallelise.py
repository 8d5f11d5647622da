"""Loops to sweeps: a counted loop runs in parallel if its trips only meet in reductions.

Each carried scalar must be a reduction, keep a record, or merely keep the last value assigned to
it. Each written array must be touched at different elements by different trips, or only be
accumulated into.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from arrkernel.ir import (
    BOOL,
    INT64,
    ZERO,
    Accumulate,
    Array,
    Atom,
    Block,
    Const,
    Fold,
    Loop,
    Op,
    Operator,
    Program,
    Stmt,
    Sweep,
    Var,
    effects,
    inline,
    primitive,
)
from arrkernel.optimise.cost import deepest_points, inner_sweeps, points
from arrkernel.optimise.footprints import footprints, stay_apart
from arrkernel.optimise.records import find_record
from arrkernel.optimise.reductions import (
    reduction_op,
    with_accumulations,
    with_stamp,
)
from arrkernel.optimise.structure import Restructurer, alias

_WIDE_BODY = 2**14  # Enough parallel work inside one trip.


def parallelise_loops(program: Program, rows_to_fill: int) -> Program:
    return _Paralleliser(program, rows_to_fill).run()


class _Paralleliser(Restructurer):
    def __init__(self, program: Program, rows_to_fill: int) -> None:
        super().__init__(program)
        self.rows_to_fill = rows_to_fill

    def statement(self, s: Stmt) -> None:
        if not (isinstance(s, Loop) and s.condition is None and self.convert(s)):
            self.b.adopt(s)

    def convert(self, s: Loop) -> bool:
        if s.trips is None or any(isinstance(var, Array) for var in s.carried):
            return False
        is_wide_inside = deepest_points(s) >= _WIDE_BODY * points(s) and self.sweep_depth == 0
        if points(s) < self.rows_to_fill and is_wide_inside and inner_sweeps(s):
            return False
        records = []
        while record := find_record(self.b, s):
            records.append(record)
            s = record.loop
        roles: list[str | Atom] = []  # A reduction's op, or the stamp of a last value.
        for position in range(len(s.carried)):
            if op := reduction_op(s, position):
                roles.append(op)
            elif stamped := with_stamp(s, position):
                s = stamped[0]
                roles.append(stamped[1])
            else:
                return False
        if (independent := self.with_independent_trips(s)) is None:
            return False
        s, body = independent, list(independent.body.body)
        folds, after = [record.fold for record in records], []
        entries: Any = zip(s.carried, s.initial, s.body.results, s.results, roles)
        for carried, initial, value, result, role in entries:
            total = result.fresh()
            if isinstance(role, str):
                operator = primitive(role, carried.dtype)
                folds.append(Fold((total,), operator, (value,), span=s.span))
                after.append(Op(result, role, (initial, total), span=s.span))
            else:
                operator, stamp, is_assigned = self.latest(carried.dtype), Var(""), Var("", BOOL)
                folds.append(Fold((stamp, total), operator, (role, value), span=s.span))
                after.append(Op(is_assigned, "le", (ZERO, stamp), span=s.span))
                after.append(Op(result, "select", (is_assigned, total, initial), span=s.span))
            body.insert(0, alias(carried, operator.neutral[-1]))
        assert s.trips is not None
        extent = self.b.op("max", s.trips, 0)
        updates = self.fold_fixed_accumulations(s, body, folds)
        self.b.adopt(Sweep((s.index,), (extent,), Block(tuple(body)), tuple(folds), span=s.span))
        for statement in after:
            self.b.adopt(statement)
        for record in records:
            for result, value in zip(record.results, inline(self.b, record.update, {})):
                self.b.adopt(alias(result, value))
        if updates:
            self.b.branch(self.b.op("lt", ZERO, extent), lambda: self.update(updates))
        return True

    def latest(self, dtype: np.dtype) -> Operator:
        def combine(left: tuple[Var, ...], right: tuple[Var, ...]) -> list[Atom]:
            is_later = self.b.op("lt", left[0], right[0])
            return [self.b.select(is_later, new, old) for old, new in zip(left, right)]

        return self.b.operator([INT64, dtype], combine, [Const(-1), Const(0, dtype)], True)

    def with_independent_trips(self, s: Loop) -> Loop | None:
        """The loop, with accumulations where it needs them, if its trips cannot conflict."""
        touched = effects(s).reads | effects(s).writes
        for array in effects(s).writes:
            others = self.aliases.closure([array]) - {array}
            if array not in s.free:
                if not s.free.isdisjoint(others):
                    return None
            elif not touched.isdisjoint(others):
                return None
            elif not self.trips_stay_apart(s, array):
                s = replace(s, body=with_accumulations(s.body, array))
                if not self.trips_stay_apart(s, array) or s.index not in s.body.free:
                    return None
        return s

    def trips_stay_apart(self, s: Loop, array: Array) -> bool:
        prints = footprints(s, s.index, array, self.b.facts)
        return stay_apart(prints, prints, self.b.facts)

    def fold_fixed_accumulations(
        self, s: Loop, body: list[Stmt], folds: list[Fold]
    ) -> list[Accumulate]:
        """`c[i, j] += ...` in a loop over `k` is a fold, and then one update."""
        updates = []
        for x in [x for x in body if isinstance(x, Accumulate) and x.operator.primitive]:
            if x.arrays[0] in s.free and all(s.free.issuperset(at.variables) for at in x.indices):
                total = Var("", x.values[0].dtype)
                body.remove(x)
                folds.append(Fold((total,), x.operator, x.values, span=x.span))
                updates.append(replace(x, values=(total,)))
        return updates

    def update(self, updates: list[Accumulate]) -> None:
        for x in updates:
            (array,), op = x.arrays, x.operator.primitive or ""
            self.b.store(array, x.indices, self.b.op(op, self.b.load(array, x.indices), *x.values))
