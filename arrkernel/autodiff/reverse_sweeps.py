"""The reverse of a sweep is a sweep, whose points run their bodies again and then reverse them.

The adjoints of the scalars that it uses are folds. Some rules need a look at all the points first:
to count the ties of a maximum, to find the winners of a scatter, or to keep a scan's prefixes.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from arrkernel.autodiff.emit import Derivative, Replay, alloc_like, copy_of, or_zero, zero
from arrkernel.autodiff.forward import falls_short
from arrkernel.autodiff.nests import targets, writes
from arrkernel.autodiff.normalise import Manner, manner_of
from arrkernel.autodiff.reverse_scans import Prefixes
from arrkernel.ir import (
    INT64,
    Accumulate,
    Array,
    Atom,
    Const,
    Fold,
    Segment,
    Store,
    Sweep,
    Var,
    dense_strides,
    primitive,
    total,
)
from arrkernel.library.memory import points

if TYPE_CHECKING:
    from arrkernel.autodiff.reverse import Reversal, Step

Taker = Callable[["Reversal", Any], Derivative]


def read_shadow(run: Reversal, s: Store | Accumulate) -> Atom:
    return run.b.load(run.ledger.shadows[targets(s)[0]], run.each(s.indices))


def take_and_clear(run: Reversal, s: Store) -> Atom:
    """What a store overwrote had no part in what followed."""
    adjoint = read_shadow(run, s)
    run.b.store(run.ledger.shadows[s.array], run.each(s.indices), zero(adjoint))
    return adjoint


def record_sweep(run: Reversal, s: Sweep) -> Step:
    written = [array for array in writes(s) if array in run.activity and array not in run.takers]
    manners = {array: manner_of(s, array) for array in written}
    originals = {a: copy_of(run.b, run.value(a)) for a in written if manners[a] is Manner.EXTREME}
    run.run(s)
    return _SweepReversal(run, s, manners, originals).reverse


class _SweepReversal:
    def __init__(
        self,
        run: Reversal,
        s: Sweep,
        manners: dict[Array, Manner | None],
        originals: dict[Array, Array],
    ) -> None:
        self.run, self.b, self.s = run, run.b, s
        self.manners = manners
        self.originals = originals
        self.afterwards: list[Step] = []

    def reverse(self) -> None:
        run, s, b = self.run, self.s, self.b
        takers = {array: self.taker(array, manner) for array, manner in self.manners.items()}
        seeds = {fold: [run.take(result) for result in fold.results] for fold in s.folds}
        seeds = {fold: found for fold, found in seeds.items() if any(found)}
        extremes = [fold for fold in seeds if fold.operator.primitive in ("min", "max")]
        shares = {
            fold: b.op("div", or_zero(seeds[fold][0], fold.results[0]), self.count_ties(fold))
            for fold in extremes
        }
        ordered = [f for f in seeds if f not in shares and f.operator.primitive != "add"]
        prefixes = Prefixes.of(run, s, ordered)
        extents, outer = run.each(s.extents), run.active_scalars(s)
        segment = s.segment and Segment(run.value(s.segment.start), run.value(s.segment.total))
        with b.sweep(extents, segment) as sweep:
            point = run.nested(s)
            point.takers = {**dict.fromkeys(writes(s), read_shadow), **run.takers, **takers}
            mirrored = [size - 1 - at for size, at in zip(extents, sweep.indices)]
            point.values.update(zip(s.indices, mirrored if prefixes else sweep.indices))
            self.reuse_stored_values(point)
            if prefixes:
                prefixes.attach(point)
            point.record(s.body)
            point.open_shadows()
            for fold, found in seeds.items():
                if fold in shares:
                    misses = self.misses(point, fold)
                    point.give(fold.values[0], b.select(misses, zero(shares[fold]), shares[fold]))
                elif prefixes and fold in ordered:
                    prefixes.reverse_fold(point, fold, found)
                else:
                    point.give(fold.values[0], found[0])
            point.retrace()
            parts = {var: part for var in outer if (part := point.take(var)) is not None}
            sums = [sweep.fold(primitive("add", var.dtype), [part]) for var, part in parts.items()]
        for var, (adjoint,) in zip(parts, sums):
            run.give(var, adjoint)
        for step in self.afterwards:
            step()

    def reuse_stored_values(self, point: Reversal) -> None:
        """Whether to compute such a value again after all is for the optimiser to decide."""
        s = self.s
        early = s.free.union(s.indices)
        for store in s.body.body:
            if (
                isinstance(store, Store)
                and store.array in self.run.settled
                and self.manners.get(store.array) is Manner.ONCE
                and isinstance(store.value, Var)
                and store.value not in early
                and all(early.issuperset(at.variables) for at in store.indices)
            ):
                at = point.each(store.indices)
                point.known[store.value] = self.b.load(point.value(store.array), at)

    # Folds of a minimum or a maximum

    def misses(self, point: Replay, fold: Fold) -> Atom:
        best = self.run.value(fold.results[0])
        return falls_short(self.b, fold.operator, point.value(fold.values[0]), best)

    def count_ties(self, fold: Fold) -> Atom:
        dtype, replay = fold.results[0].dtype, self.run.replay(self.s)
        with self.b.sweep(replay.each(self.s.extents)) as sweep:
            replay.bind(self.s.indices, sweep.indices)
            replay.splice(self.s.body)
            is_tie = self.b.select(self.misses(replay, fold), Const(0, dtype), Const(1, dtype))
            (count,) = sweep.fold(primitive("add", dtype), [is_tie])
        count.name = "ties"
        return count

    # Writes

    def taker(self, array: Array, manner: Manner | None) -> Taker:
        if manner is Manner.REPEATEDLY:
            return take_and_clear
        if manner is Manner.EXTREME:
            return self.sharing_ties(array)
        if manner is not Manner.SUM:
            self.afterwards.append(partial(self.clear, array))
        return self.for_winners(array) if manner is Manner.SCATTER else read_shadow

    def rewrite(self, array: Array, write: Callable[[Replay, Any], None]) -> None:
        """Run the sweep again, doing something else where it writes to an array."""
        self.run.replay(self.s, {array: write}).statement(self.s)

    def clear(self, array: Array) -> None:
        def write(replay: Replay, s: Store) -> None:
            self.b.store(shadow, replay.each(s.indices), zero(array), s.contested)

        shadow = self.run.ledger.shadows[array]
        if array not in self.run.blank:
            self.rewrite(array, write)

    def for_winners(self, array: Array) -> Taker:
        """A scatter of each point's own number shows which point wrote each element last."""
        b, memory = self.b, self.run.value(array)
        winners = b.alloc(INT64, memory.shape, order=memory.order, name="winner")
        numbers = {}
        for write in writes(self.s)[array]:
            strides = dense_strides(list(write.extents.values()))
            numbers[write.statement] = total(at * by for at, by in zip(write.extents, strides))

        def enter(replay: Replay, s: Store) -> None:
            b.store(winners, replay.each(s.indices), replay.value(numbers[s]), True)

        def take(point: Reversal, s: Store) -> Atom:
            number = numbers[s].substitute(self.run.values | point.values)
            has_won = b.op("eq", b.load(winners, point.each(s.indices)), number)
            return b.select(has_won, read_shadow(point, s), zero(array))

        self.rewrite(array, enter)
        return take

    def sharing_ties(self, array: Array) -> Taker:
        """A bin's adjoint is shared by all that reach its extreme, its starting value included."""
        b, memory, original = self.b, self.run.value(array), self.originals[array]
        shadow, ties = self.run.ledger.shadows[array], alloc_like(self.b, memory, "ties")
        operator = writes(self.s)[array][0].statement.operator  # type: ignore[union-attr]
        one = Const(1, array.dtype)

        def unless_short(value: Atom, at: Any, share: Atom) -> Atom:
            misses = falls_short(b, operator, value, b.load(memory, at))
            return b.select(misses, zero(array), share)

        def share_of(value: Atom, at: Any) -> Atom:
            return unless_short(value, at, b.op("div", b.load(shadow, at), b.load(ties, at)))

        def count(replay: Replay, s: Accumulate) -> None:
            at = replay.each(s.indices)
            is_tie = unless_short(replay.value(s.values[0]), at, one)
            b.accumulate([ties], at, primitive("add", array.dtype), [is_tie])

        def keep_own_share() -> None:
            with points(b, memory.shape, memory.order) as at:
                b.store(shadow, at, share_of(b.load(original, at), at))

        with points(b, memory.shape, memory.order) as at:
            b.store(ties, at, unless_short(b.load(original, at), at, one))
        self.rewrite(array, count)
        self.afterwards.append(keep_own_share)
        return lambda point, s: share_of(point.value(s.values[0]), point.each(s.indices))
