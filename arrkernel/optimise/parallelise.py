"""Loops to sweeps: a counted loop runs in parallel if its trips only meet in reductions.

Each carried scalar must be a reduction, keep a record, or merely keep the last value assigned to
it. Each written array must be touched at different elements by different trips, or only be
accumulated into.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from arrkernel.ir import (
    INT64,
    ZERO,
    Accumulate,
    Array,
    Atom,
    Block,
    Const,
    Fold,
    Loop,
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
        assert s.trips is not None
        extent = self.b.op("max", s.trips, 0)
        folds, endings = [record.fold for record in records], []
        entries: Any = zip(s.carried, s.initial, s.body.results, roles)
        for carried, initial, value, role in entries:
            is_reduction = isinstance(role, str)
            start = (
                primitive(role, value.dtype).neutral[0] if is_reduction else Const(0, value.dtype)
            )
            body.insert(0, alias(carried, start))
            with self.b.scope() as extra:
                operator, values, ending = self.as_fold(role, s.index, extent, value, initial)
            body += extra
            totals = tuple(Var(carried.name, value.dtype) for value in values)
            folds.append(Fold(totals, operator, values, span=s.span))
            endings.append(partial(ending, *totals))
        updates = self.fold_fixed_accumulations(s, body, folds)
        self.b.adopt(Sweep((s.index,), (extent,), Block(tuple(body)), tuple(folds), span=s.span))
        finals: Any = list(zip(s.results, [ending() for ending in endings]))
        for record in records:
            finals += zip(record.results, inline(self.b, record.update, {}))
        for result, value in finals:
            self.b.adopt(alias(result, value))
        if updates:
            self.b.branch(self.b.op("lt", ZERO, extent), lambda: self.update(updates))
        return True

    def as_fold(
        self, role: str | Atom, trip: Var, trips: Atom, value: Atom, initial: Atom
    ) -> tuple[Operator, tuple[Atom, ...], Callable[..., Atom]]:
        """For a carried scalar: an operator, what it folds, and how to finish from the totals."""
        b, dtype = self.b, value.dtype
        if isinstance(role, str):
            return primitive(role, dtype), (value,), lambda total: b.op(role, initial, total)
        if role is not trip:
            return (
                self.latest(dtype),
                (role, value),
                lambda stamp, total: b.select(b.op("le", 0, stamp), total, initial),
            )
        # Every trip assigns it, so only the last one's bits count.
        word = np.dtype(f"i{dtype.itemsize}") if dtype.kind == "f" else dtype
        bits = b.select(b.op("eq", trip, trips - 1), b.op("bitcast", value, dtype=word), 0)

        def ending(total: Atom) -> Atom:
            return b.select(b.op("lt", 0, trips), b.op("bitcast", total, dtype=dtype), initial)

        return primitive("or", word), (bits,), ending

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
