"""Forward mode: every active value travels with its *tangent*, and an array with a second array."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from arrkernel.autodiff.activity import Activity
from arrkernel.autodiff.emit import (
    Derivative,
    Replay,
    alloc_like,
    derived_name,
    or_zero,
    plus,
    zero,
)
from arrkernel.autodiff.nests import loads, writes
from arrkernel.autodiff.prune import prune
from arrkernel.autodiff.slopes import chained
from arrkernel.ir import (
    Accumulate,
    Alloc,
    Atom,
    Block,
    Builder,
    Const,
    Fold,
    If,
    Load,
    Loop,
    Op,
    Operator,
    Scan,
    Stmt,
    Store,
    Sweep,
    Var,
    inline,
    walk,
)


class Forward(Replay):
    """`tangents` maps old variables to their tangents. One that it lacks is zero."""

    def __init__(
        self,
        b: Builder,
        activity: Activity,
        values: Mapping[Any, Any],
        tangents: Mapping[Any, Any],
        is_guarded: bool = True,
        is_first_run: bool = True,
    ) -> None:
        super().__init__(b, values, is_first_run=is_first_run)
        self.activity = activity
        self.is_guarded = is_guarded
        self.tangents = dict(tangents)
        self._averages: list[tuple[Var, Atom, Atom]] = []

    def dense(self, values: Sequence[Any]) -> list[Atom]:
        return [or_zero(self.tangents.get(value), value) for value in values]

    def define(self, binders: Sequence[Any], tangents: Sequence[Derivative]) -> None:
        for binder, tangent in zip(binders, tangents, strict=True):
            self.tangents[binder] = tangent
            if isinstance(tangent, Var) and not tangent.name:
                tangent.name = derived_name(binder)

    def among(self, binders: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        """The values that correspond to the active ones of the binders."""
        return [value for binder, value in zip(binders, values) if binder in self.activity]

    def op(self, s: Op) -> None:
        super().op(s)
        total: Derivative = None
        given = [self.tangents.get(arg) for arg in s.args]
        if s.result in self.activity and any(tangent is not None for tangent in given):
            result, args = self.value(s.result), self.each(s.args)
            if s.op == "select":
                total = self.b.select(args[0], *self.dense(s.args[1:]))
            else:
                scale = chained(self.b, s, result, args, self.is_guarded)
                for position, tangent in enumerate(given):
                    total = plus(self.b, total, tangent and scale(position, tangent))
        self.define([s.result], [total])

    def alloc(self, s: Alloc) -> None:
        super().alloc(s)
        if s.array in self.activity:
            fill = s.fill and self.dense([s.fill])[0]
            name = derived_name(s.array)
            self.tangents[s.array] = alloc_like(self.b, self.value(s.array), name, fill)

    def load(self, s: Load) -> None:
        super().load(s)
        tangent = self.tangents.get(s.array)
        self.define([s.result], [tangent and self.b.load(tangent, self.each(s.indices))])

    def store(self, s: Store) -> None:
        super().store(s)
        if tangent := self.tangents.get(s.array):
            self.b.store(tangent, self.each(s.indices), self.dense([s.value])[0], s.contested)

    def paired(self, operator: Operator, results: Sequence[Any]) -> tuple[Operator, list[int]]:
        """The operator on values followed by tangents, and the positions that have a tangent."""
        count = len(operator.left)
        own = results if operator.primitive else operator.left
        positions = [k for k in range(count) if own[k] in self.activity]
        lefts, rights = ([side[k] for k in positions] for side in (operator.left, operator.right))

        def combine(left: Sequence[Var], right: Sequence[Var]) -> list[Atom]:
            operands = zip(operator.left + operator.right, (*left[:count], *right[:count]))
            tangents = dict(zip(lefts + rights, (*left[count:], *right[count:])))
            values, found = differentiate_operator(self, operator, dict(operands), tangents)
            return [*values, *(or_zero(found[k], values[k]) for k in positions)]

        neutral = [*self.each(operator.neutral), *map(zero, lefts)]
        dtypes = [part.dtype for part in neutral]
        return self.b.operator(dtypes, combine, neutral, operator.commutes), positions

    def accumulate(self, s: Accumulate) -> None:
        if not self.activity.involves(s):
            super().accumulate(s)
            return
        arrays, at, values = self.each(s.arrays), self.each(s.indices), self.each(s.values)
        if s.operator.primitive == "add":
            super().accumulate(s)
            self.b.accumulate([self.tangents[s.arrays[0]]], at, s.operator, self.dense(s.values))
            return
        operator, positions = self.paired(s.operator, s.arrays)
        shadows = [self.tangents[s.arrays[k]] for k in positions]
        tangents = self.dense([s.values[k] for k in positions])
        self.b.accumulate([*arrays, *shadows], at, operator, [*values, *tangents])

    def scan(self, s: Scan) -> None:
        if not self.activity.involves(s):
            super().scan(s)
        elif s.operator.primitive == "add":
            super().scan(s)
            self.define(s.results, self.b.scan(s.operator, self.dense(s.values)))
        else:
            operator, positions = self.paired(s.operator, s.results)
            tangents = self.dense([s.values[k] for k in positions])
            results = self.b.scan(operator, [*self.each(s.values), *tangents])
            self.bind(s.results, results[: len(s.results)])
            self.define([s.results[k] for k in positions], results[len(s.results) :])

    def folds(self, fold: Fold) -> list[Fold]:
        if all(result not in self.activity for result in fold.results):
            return [self.fold(fold)]
        kind, values = fold.operator.primitive, self.each(fold.values)
        operator, positions = fold.operator, [0]
        if kind in ("min", "max"):
            operator = self.sharing_ties(fold.operator)
        elif kind != "add":
            operator, positions = self.paired(fold.operator, fold.results)
        given = tuple(self.dense([fold.values[k] for k in positions]))
        found = tuple(Var("", tangent.dtype) for tangent in given)
        self.define([fold.results[k] for k in positions], found)
        if kind == "add":
            return [self.fold(fold), Fold(found, operator, given)]
        if kind in ("min", "max"):
            count = Var("ties", given[0].dtype)
            self._averages.append((fold.results[0], found[0], count))
            found, given = (*found, count), (*given, Const(1, count.dtype))
        return [Fold((*self.fresh(fold.results), *found), operator, (*values, *given))]

    def sharing_ties(self, extremum: Operator) -> Operator:
        """On an extreme, the sum of the tangents of the elements that reach it, and their count."""
        b, (neutral,) = self.b, extremum.neutral

        def combine(left: Sequence[Var], right: Sequence[Var]) -> list[Atom]:
            best = b.op(extremum.primitive or "", left[0], right[0])
            shares = [
                [b.select(falls_short(b, extremum, value, best), 0.0, part) for part in rest]
                for value, *rest in (left, right)
            ]
            return [best, *(b.op("add", *pair) for pair in zip(*shares))]

        return b.operator([neutral.dtype] * 3, combine, [neutral, *[zero(neutral)] * 2], True)

    def sweep(self, s: Sweep) -> None:
        if not self.activity.involves(s):
            super().sweep(s)
            return
        segment = s.segment and replace(
            s.segment, start=self.value(s.segment.start), total=self.value(s.segment.total)
        )
        with self.b.sweep(self.each(s.extents), segment) as sweep:
            self.bind(s.indices, sweep.indices)
            self.splice(s.body)
            sweep.folds += [new for fold in s.folds for new in self.folds(fold)]
        while self._averages:
            result, total, count = self._averages.pop()
            self.define([result], [self.b.op("div", total, self.b.op("max", count, 1))])
        if _is_separable(s):
            joint = Block((self.b.statements.pop(),))
            shadows = [self.tangents[array] for array in writes(s) if array in self.tangents]
            inline(self.b, prune(joint, self.each(list(writes(s)))), {})
            inline(self.b, prune(joint, shadows), {})

    def loop(self, s: Loop) -> None:
        if not self.activity.involves(s):
            super().loop(s)
            return
        active = self.among(s.carried, s.carried)
        trips, span = s.trips and self.value(s.trips), self.b.span
        initial = (*self.each(s.initial), *self.dense(self.among(s.carried, s.initial)))
        with self.b.scope() as statements:
            counter = self.values[s.index] = self.b.counter(trips, s.index.name)
            tangents = [Var("", var.dtype) for var in active]
            self.define(active, tangents)
            carried = (*self.fresh(s.carried), *tangents)
            yielded = (*self.splice(s.body), *self.dense(self.among(s.carried, s.body.results)))
        finals = [tangent.fresh() for tangent in tangents]
        self.define(self.among(s.carried, s.results), finals)
        body, results = Block(tuple(statements), yielded), (*self.fresh(s.results), *finals)
        condition = s.condition and self.value(s.condition)
        self.b.emit(Loop(counter, trips, carried, initial, body, results, condition, span=span))

    def branch(self, s: If) -> None:
        if not self.activity.involves(s):
            super().branch(s)
            return

        def arm(block: Block) -> list[Atom]:
            return [*self.splice(block), *self.dense(self.among(s.results, block.results))]

        found = self.b.branch(
            self.value(s.condition), lambda: arm(s.then), lambda: arm(s.otherwise)
        )
        self.bind(s.results, found[: len(s.results)])
        self.define(self.among(s.results, s.results), found[len(s.results) :])


def falls_short(b: Builder, extremum: Operator, value: Atom, best: Atom) -> Atom:
    """Whether a value is not the minimum or maximum. None falls short of a NaN."""
    return b.op("lt", *((value, best) if extremum.primitive == "max" else (best, value)))


def differentiate_operator(
    outer: Any, operator: Operator, operands: Mapping[Any, Atom], tangents: Mapping[Any, Atom]
) -> tuple[tuple[Atom, ...], list[Derivative]]:
    """An operator's results, and their tangents, inside the pass `outer`."""
    activity = outer.activity
    if operator.primitive:  # Its variables are shared by all its uses, so they have no activity.
        activity = Activity(operator.body, tangents, operator.body.results)
    known = {**getattr(outer, "tangents", {}), **tangents}
    inner = Forward(
        outer.b, activity, {**outer.values, **operands}, known, True, outer.is_first_run
    )
    values = inner.splice(operator.body)
    return values, [inner.tangents.get(result) for result in operator.body.results]


def _is_separable(s: Sweep) -> bool:
    """Whether values and tangents can have a sweep each, which is the form that fuses best."""
    return (
        not s.folds
        and loads(s).keys().isdisjoint(writes(s))
        and all(map(_is_cheap_to_repeat, walk(s.body)))
    )


def _is_cheap_to_repeat(s: Stmt) -> bool:
    if isinstance(s, Sweep):
        return all(fold.operator.primitive == "add" for fold in s.folds)
    return isinstance(s, Op | Load | Store | If) or not (
        s.binds or isinstance(s, Accumulate | Loop)
    )
