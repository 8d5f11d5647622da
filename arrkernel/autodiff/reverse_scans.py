"""The reverse of a scan is a scan, from the last point to the first.

For a sum, it is a sum. For any other operator, with `y[p] = op(y[p - 1], x[p])`, the whole adjoint
`r[p]` of `y[p]` is its direct one plus `M[p] @ r[p + 1]`, where `M[p]` is the transposed derivative
of the next step by its left operand. Such affine maps compose associatively, so they can be
scanned. A fold is a scan of which only the last prefix is used. No rule divides, so zeros in a
product and operators that cannot be undone are no special case.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from arrkernel.autodiff.emit import Derivative, or_zero, plus, zero
from arrkernel.autodiff.forward import differentiate_operator
from arrkernel.autodiff.slopes import times
from arrkernel.ir import (
    ZERO,
    Array,
    Atom,
    Builder,
    Const,
    Fold,
    Scan,
    Sweep,
    Var,
    dense_strides,
    product,
    total,
)

if TYPE_CHECKING:
    from arrkernel.autodiff.reverse import Reversal

Matrix = dict[tuple[int, int], Atom]  # Without its zeros.


class Prefixes:
    """The operands and the prefixes of a sweep's scans, at every point. Each array has one more
    element, so that the first point has a prefix before it and the last an operand after it."""

    def __init__(self, run: Reversal, s: Sweep, folds: Sequence[Fold]) -> None:
        self.b, self.s = run.b, s
        self.extents = run.each(s.extents)
        self.count = product(self.extents)
        combiners: list[Scan | Fold] = [*s.scans, *folds]
        self.operands = {c: self._allocate(run, c, "operand", self.count) for c in combiners}
        self.prefixes = {c: self._allocate(run, c, "prefix", ZERO) for c in combiners}
        replay = run.replay(s)
        with self.b.sweep(self.extents) as sweep:
            replay.bind(s.indices, sweep.indices)
            replay.splice(s.body)
            at = self._position(replay)
            for c in combiners:
                operands = replay.each(c.values)
                if isinstance(c, Scan):
                    prefixes = replay.each(c.results)
                else:
                    prefixes = self.b.scan(replay.operator(c.operator), operands)
                for array, value in zip(self.operands[c], operands):
                    self.b.store(array, [at], value)
                for array, value in zip(self.prefixes[c], prefixes):
                    self.b.store(array, [at + 1], value)

    @staticmethod
    def of(run: Reversal, s: Sweep, folds: Sequence[Fold]) -> Prefixes | None:
        """None if the points can be reversed in any order."""
        return (
            Prefixes(run, s, folds) if folds or any(map(run.activity.involves, s.scans)) else None
        )

    def _allocate(self, run: Reversal, c: Scan | Fold, name: str, spare: Atom) -> list[Array]:
        arrays = [self.b.alloc(value.dtype, [self.count + 1], name=name) for value in c.values]
        for array, neutral in zip(arrays, run.each(c.operator.neutral)):
            self.b.store(array, [spare], neutral)
        return arrays

    def _position(self, point: Any) -> Atom:
        strides = dense_strides(self.extents)
        return total(at * by for at, by in zip(point.each(self.s.indices), strides))

    def _load(self, arrays: Sequence[Array], at: Atom) -> list[Atom]:
        return [self.b.load(array, [at]) for array in arrays]

    def attach(self, point: Reversal) -> None:
        def recall(scan: Scan) -> None:
            point.bind(scan.results, self._load(self.prefixes[scan], self._position(point) + 1))

        def reverse(scan: Scan) -> None:
            self._reverse(point, scan, [point.take(result) for result in scan.results])

        for scan in self.s.scans:
            point.stand_ins[scan], point.rules[scan] = partial(recall, scan), partial(reverse, scan)

    def reverse_fold(self, point: Reversal, fold: Fold, seeds: Sequence[Derivative]) -> None:
        b, at = self.b, self._position(point)
        if fold.operator.primitive == "mul":  # The product of all before it and all after it.
            (after,) = b.scan(fold.operator, self._load(self.operands[fold], at + 1))
            others = b.op("mul", *self._load(self.prefixes[fold], at), after)
            point.give(fold.values[0], times(b, seeds[0], others))
            return
        is_last = b.op("eq", at, self.count - 1)
        direct = [seed and b.select(is_last, seed, zero(seed)) for seed in seeds]
        self._reverse(point, fold, direct)

    def _reverse(self, point: Reversal, c: Scan | Fold, direct: Sequence[Derivative]) -> None:
        b, operator, at = self.b, c.operator, self._position(point)
        if not any(direct):
            return
        if operator.primitive == "add":
            point.give(c.values[0], *b.scan(operator, direct))  # type: ignore[arg-type]
            return
        own = c.results if operator.primitive else operator.left
        parts = [k for k, var in enumerate(own) if var in point.activity]
        following = *self._load(self.prefixes[c], at + 1), *self._load(self.operands[c], at + 1)
        operands = dict(zip(operator.left + operator.right, following))
        step: Matrix = {}
        for row in parts:
            unit = {operator.left[row]: Const(1, operator.left[row].dtype)}
            _, slopes = differentiate_operator(point, operator, operands, unit)
            step |= {(row, k): slope for k in parts if (slope := slopes[k]) is not None}
        whole = _solve(b, step, {k: or_zero(direct[k], own[k]) for k in parts})

        # The first prefix is the first operand itself, whatever `op` makes of a neutral element.
        is_first = b.op("eq", at, 0)
        these = *self._load(self.prefixes[c], at), *point.each(c.values)
        seeds = {k: b.select(is_first, zero(r), r) for k, r in whole.items()}
        shares = point.reverse_operator(operator, these, seeds)
        for k, adjoint in whole.items():
            point.give(c.values[k], b.select(is_first, adjoint, or_zero(shares[k], adjoint)))


def _solve(b: Builder, step: Matrix, direct: dict[int, Atom]) -> dict[int, Atom]:
    """`r = direct + step @ (the last point's r)`, at each point of the open sweep."""
    dtype = max((part.dtype for part in direct.values()), key=lambda each: each.itemsize)
    pattern = {(k, k) for k in direct}.union(step)
    for via, row, column in itertools.product(direct, repeat=3):
        if (row, via) in pattern and (via, column) in pattern:
            pattern.add((row, column))
    cells = [*sorted(pattern), *((k, None) for k in direct)]  # The vector is one more column.
    nothing = Const(0, dtype)

    def compose(earlier: Sequence[Var], later: Sequence[Var]) -> list[Atom]:
        first, second = dict(zip(cells, earlier)), dict(zip(cells, later))
        results = []
        for row, column in cells:
            found: Derivative = second[row, None] if column is None else None
            for via in direct:
                found = plus(b, found, times(b, first.get((via, column)), second.get((row, via))))
            results.append(or_zero(found, nothing))
        return results

    neutral = [Const(row == column, dtype) for row, column in cells]
    operator = b.operator([dtype] * len(cells), compose, neutral)
    values = [direct[row] if k is None else step.get((row, k), nothing) for row, k in cells]
    results = b.scan(operator, [b.cast(value, dtype) for value in values])
    return {k: b.cast(r, direct[k].dtype) for k, r in zip(direct, results[len(pattern) :])}
