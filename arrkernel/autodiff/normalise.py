"""The form that reverse mode needs. In it, of everything active:

- a loop knows its number of trips before it starts, unless it needs no tape;
- a sweep does not read what it writes outside itself, and writes each such array in one `Manner`.

A sweep that cannot be brought into that form becomes a loop, which can do anything.
"""

import enum
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from arrkernel.autodiff.activity import Activity
from arrkernel.autodiff.emit import Replay, copy_of, visible
from arrkernel.autodiff.nests import (
    Write,
    consulted,
    is_known_outside,
    is_sum,
    loads,
    never_meet,
    writes,
)
from arrkernel.ir import (
    INT64,
    TRUE,
    ZERO,
    Accumulate,
    Array,
    Atom,
    Block,
    Builder,
    Load,
    Loop,
    Rewriter,
    Scan,
    Stmt,
    Store,
    Sweep,
    Var,
    apply,
)

_FEW_INPUTS = 3


class Manner(enum.Enum):
    """How a sweep writes an array."""

    ONCE = enum.auto()  # No element is stored twice.
    REPEATEDLY = enum.auto()  # A point may store an element of its own again.
    SCATTER = enum.auto()  # Several points may store an element, and the last one wins.
    SUM = enum.auto()
    EXTREME = enum.auto()


def manner_of(s: Sweep, array: Array) -> Manner | None:
    found = writes(s)[array]
    kinds = {_kind(write) for write in found}
    if kinds == {"store"}:
        in_loop = any(isinstance(outer, Loop) for write in found for outer in write.around)
        return Manner.ONCE if never_meet(found) and not in_loop else Manner.REPEATEDLY
    if kinds == {"scatter"}:
        extents = [extent for write in found for extent in write.extents.values()]
        return Manner.SCATTER if never_meet(found) and is_known_outside(s, *extents) else None
    if kinds in ({"min"}, {"max"}):
        return Manner.EXTREME
    return Manner.SUM if kinds == {"add"} else None


def _kind(write: Write) -> str | None:
    if isinstance(write.statement, Store):
        return "scatter" if write.statement.contested else "store"
    return write.statement.operator.primitive


def is_scalar_iteration(s: Loop, activity: Activity, is_in_sweep: bool = False) -> bool:
    """Whether a loop has so few inputs that forward mode, once for each, beats a tape. A tape is
    dear if the trips must be counted first, or if every point of a sweep needs its own."""
    inputs = [binder for binder in s.free if binder in activity]
    return (
        (is_in_sweep or s.condition is not None)
        and activity.involves(s)
        and not writes(s)
        and len(inputs) <= _FEW_INPUTS
        and not any(isinstance(binder, Array) for binder in inputs)
    )


def normalise(b: Builder, block: Block, activity: Activity) -> Block:
    return _Normaliser(b, activity).block(block)


class _Normaliser(Rewriter):
    def __init__(self, b: Builder, activity: Activity) -> None:
        super().__init__(b)
        self.activity = activity
        self.shared: frozenset[Any] = frozenset()  # What is free in an enclosing sweep.
        self.repeats: dict[Stmt, Load] = {}

    def store(self, s: Store) -> None:
        super().store(replace(s, contested=s.contested and s.array in self.shared))

    def accumulate(self, s: Accumulate) -> None:
        if s.arrays[0] in self.shared or is_sum(s):
            super().accumulate(s)
            return
        arrays, at = self.each(s.arrays), self.each(s.indices)
        old = [self.b.load(array, at) for array in arrays]
        new = apply(self.b, self.operator(s.operator), old, self.each(s.values))
        for array, value in zip(arrays, new):
            self.b.store(array, at, value)

    def splice(self, block: Block) -> tuple[Any, ...]:
        """An element that is loaded twice running, as for `x * x`, needs only one adjoint."""
        for first, second in itertools.pairwise(block.body):
            if isinstance(first, Load) and _is_same_element(first, second):
                self.repeats[second] = first
        return super().splice(block)

    def load(self, s: Load) -> None:
        if s in self.repeats:
            self.values[s.result] = self.value(self.repeats[s].result)
        else:
            super().load(s)

    def sweep(self, s: Sweep) -> None:
        match s.body.body:  # `a[1:] += x` ends by assigning `a[1:]` to itself.
            case [Load() as load, Store() as store] if not s.folds:
                if store.value is load.result and _is_same_element(load, store):
                    return
        written = [array for array in writes(s) if array not in self.shared]
        updated = [array for array in written if array in loads(s)]
        if not self.activity.involves(s):
            self.in_parallel(s)
        elif not all(manner_of(s, a) for a in written if a in self.activity) or not all(
            _is_updated_in_step(s, array) for array in updated
        ):
            self.in_sequence(s)
        elif updated:
            self.through_temporaries(s, updated)
        else:
            self.in_parallel(s)

    def in_parallel(self, s: Sweep) -> None:
        outer, self.shared = self.shared, self.shared | s.free
        super().sweep(s)
        self.shared = outer

    def through_temporaries(self, s: Sweep, arrays: Sequence[Array]) -> None:
        stores = [x for x in s.body.body if isinstance(x, Store) and x.array in arrays]
        parked = {x: Array("", x.array.dtype, s.extents) for x in stores}
        for array in parked.values():
            self.values[array] = self.b.alloc(array.dtype, self.each(s.extents))
        body = [
            Store(parked[x], s.indices, x.value, span=x.span) if x in parked else x  # type: ignore[index, attr-defined]
            for x in s.body.body
        ]
        self.in_parallel(replace(s, body=Block(tuple(body))))
        with self.b.sweep(self.each(s.extents)) as sweep:
            self.bind(s.indices, sweep.indices)
            for store, array in parked.items():
                value = self.b.load(self.value(array), sweep.indices)
                self.b.store(self.value(store.array), self.each(store.indices), value)

    def in_sequence(self, s: Sweep) -> None:
        combiners: list[Any] = [*s.scans, *s.folds]

        def point(*running: Atom) -> list[Atom]:
            rest = iter(running)
            totals = {c: tuple(next(rest) for _ in c.results) for c in combiners}

            def combine(c: Any) -> None:
                totals[c] = apply(self.b, self.operator(c.operator), totals[c], self.each(c.values))
                self.bind(c.results, totals[c])

            for statement in s.body.body:
                if isinstance(statement, Scan):
                    combine(statement)
                else:
                    self.splice(Block((statement,)))
            for fold in s.folds:
                combine(fold)
            return [part for total in totals.values() for part in total]

        def nest(axis: int, running: Sequence[Atom]) -> Sequence[Atom]:
            def trip(index: Var, *carried: Atom) -> Sequence[Atom]:
                self.values[s.indices[axis]] = index
                return nest(axis + 1, carried)

            if axis == len(s.indices):
                return point(*running)
            return self.b.loop(self.value(s.extents[axis]), running, trip)

        neutral = self.each([part for c in combiners for part in c.operator.neutral])
        self.bind([result for c in combiners for result in c.results], nest(0, neutral))

    def loop(self, s: Loop) -> None:
        if (
            s.condition is None
            or not self.activity.involves(s)
            or is_scalar_iteration(s, self.activity)
        ):
            super().loop(s)
            return
        trips = Var("trips")
        self.values[trips] = self.count_trips(s)
        self.values[s.condition] = TRUE
        position = s.carried.index(s.condition)
        stand_in = s.condition.fresh()
        carried = (*s.carried[:position], stand_in, *s.carried[position + 1 :])
        super().loop(replace(s, trips=trips, carried=carried, condition=None))

    def count_trips(self, s: Loop) -> Atom:
        """By running the loop on copies. Pruning leaves only what its condition depends on."""
        values = visible(self.values, s)
        values |= {a: copy_of(self.b, self.value(a)) for a in writes(s) if a in consulted(s)}
        count, result = Var("trips", INT64), Var("trips", INT64, s.index.interval)
        counting = replace(
            s,
            carried=(*s.carried, count),
            initial=(*s.initial, ZERO),
            body=Block(s.body.body, (*s.body.results, s.index + 1)),
            results=(*s.results, result),
        )
        replay = Replay(self.b, values, {a: None for a in writes(s) if a not in consulted(s)}, True)
        replay.statement(counting)
        found = replay.value(result)
        return found if s.trips is None else self.b.op("min", found, self.value(s.trips))


def _is_same_element(load: Load, s: Stmt) -> bool:
    return isinstance(s, Load | Store) and (s.array, s.indices) == (load.array, load.indices)


def _is_updated_in_step(s: Sweep, array: Array) -> bool:
    """Whether each point reads all that it needs of an array, and only then stores to it."""
    found = writes(s)[array]
    is_plain = all(
        _kind(write) == "store"
        and len(write.around) == 1
        and s.free.union(s.indices).issuperset(
            v for at in write.statement.indices for v in at.variables
        )
        for write in found
    )
    if not is_plain:
        return False
    first = s.body.body.index(found[0].statement)
    return all(array not in loads(later) for later in s.body.body[first:])
