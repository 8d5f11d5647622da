"""The reverse of a loop is a loop, which takes each trip back to its start and then reverses it.

The tape has the carried scalars, and what each trip overwrites: the whole of an array that a trip
mostly replaces (a *snapshot*), and otherwise only the window that each statement writes. An array
that is only filled in, like a trajectory, is its own tape. The results of long reductions, such as
matrix products, are taped too, since they cost less to keep than to repeat.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from arrkernel.autodiff.activity import Activity
from arrkernel.autodiff.emit import Replay, alloc_like, or_zero, plus, visible, zero
from arrkernel.autodiff.forward import Forward
from arrkernel.autodiff.nests import bodies, consulted, is_known_outside, loads, writes
from arrkernel.autodiff.slopes import times
from arrkernel.autodiff.tapes import Tape
from arrkernel.autodiff.windows import Window, is_read_when_final, whole, window_of
from arrkernel.ir import (
    OPS,
    Accumulate,
    Alloc,
    Array,
    Atom,
    Block,
    Const,
    If,
    Loop,
    Op,
    Stmt,
    Store,
    Sweep,
    Var,
    product,
    walk,
)

if TYPE_CHECKING:
    from arrkernel.autodiff.reverse import Reversal, Step

_LONG_REDUCTION = 16
_DEAR_OP = 20


def record_loop(run: Reversal, s: Loop, overwritten: Sequence[Array]) -> list[Step]:
    """The steps that reverse the loop, last first."""
    changing = [a for a in writes(s) if a in consulted(s) and a not in run.instead]
    final = [array for array in changing if is_read_when_final(s, array)]
    changing = [array for array in changing if array not in final]
    logged = [array for array in changing if _is_written_sparsely(s, array)]
    steps = [run.save(s, array) for array in overwritten if array not in logged]
    loop = _LoopReversal(run, s, [a for a in changing if a not in logged], logged, final)
    return [*steps, loop.reverse]


def reverse_by_tangents(run: Reversal, s: Loop) -> None:
    """With no tape: run the loop again for each input, to learn the results' slopes in that."""
    seeds = {result: seed for result in s.results if (seed := run.take(result)) is not None}
    for var in run.active_scalars(s) if seeds else ():
        activity, unit = Activity(Block((s,)), [var], seeds), {var: Const(1, var.dtype)}
        forward = Forward(run.b, activity, visible(run.values, s), unit, is_first_run=False)
        forward.statement(s)
        for result, seed in seeds.items():
            if (share := times(run.b, seed, forward.tangents.get(result))) is not None:
                run.give(var, run.b.cast(share, var.dtype))


def _log_sites(block: Block, array: Array) -> list[Stmt]:
    sites = []
    for s in block.body:
        if array in writes(s):
            is_branch = isinstance(s, If)
            sites += [x for arm in bodies(s) for x in _log_sites(arm, array)] if is_branch else [s]
    return sites


def _is_written_sparsely(s: Loop, array: Array) -> bool:
    written = 0
    for site in _log_sites(s.body, array):
        widths = zip(window_of(site, array).widths, array.shape)
        written += product(w if is_known_outside(s, w) else size for w, size in widths).estimate()
    return 2 * written < array.size.estimate()


def _worth_keeping(s: Loop) -> list[Sweep]:
    """Long reductions, and the dear functions of their arrays, such as an activation."""
    writers = Counter(array for x in s.body.body for array in writes(x))
    own = {x.array for x in s.body.body if isinstance(x, Alloc) and writers[x.array] == 1}
    own = {array for array in own if is_known_outside(s, *array.shape)}
    found: list[Sweep] = []
    costly: set[Array] = set()
    for x in s.body.body:
        if not isinstance(x, Sweep) or not own.issuperset(writes(x)):
            continue
        folding = (inner for inner in walk(x) if isinstance(inner, Sweep) and inner.folds)
        is_long = any(product(inner.extents).estimate() >= _LONG_REDUCTION for inner in folding)
        size = sum(array.size.estimate() for array in writes(x))
        if is_long or any(a in costly and a.size.estimate() >= size for a in loads(x)):
            is_dear = any(isinstance(y, Op) and OPS[y.op].cost >= _DEAR_OP for y in walk(x))
            found += [x] * (is_long or is_dear)
            costly.update(writes(x))
    return found


class _LoopReversal:
    """Making one emits the loop, with its tape."""

    def __init__(
        self,
        run: Reversal,
        s: Loop,
        snapshots: Sequence[Array],
        logged: Sequence[Array],
        final: Sequence[Array],
    ) -> None:
        self.run, self.b, self.s = run, run.b, s
        self.logged, self.final = logged, final
        self.kept = _worth_keeping(s)
        self.recalls: dict[Any, Callable[..., Any]] = {}
        self.snapshots: dict[Array, Callable[[Array], None]] = {}
        self.undo: list[Step] = []
        assert s.trips is not None
        self.trips = self.b.op("max", run.value(s.trips), 0)
        self.tape = Tape(self.b, s, self.trips)
        run.ledger.tapes.append(self.tape)
        replay = Replay(self.b, visible(run.values, s), run.instead, run.is_first_run)

        def trip(index: Var, *carried: Atom) -> Sequence[Atom]:
            self.tape.trip = index
            replay.bind([s.index, *s.carried], [index, *carried])
            self.recalls |= {var: self.tape.keep(value) for var, value in zip(s.carried, carried)}
            for array in snapshots:
                self.snapshots[array] = self.tape.keep_snapshot(replay.value(array))
            return self.run_logging(replay, s.body, self.undo)

        run.bind(s.results, self.b.loop(self.trips, run.each(s.initial), trip))
        self.b.statements[-1:-1] = self.tape.allocations

    def run_logging(self, replay: Replay, block: Block, undo: list[Step]) -> Sequence[Any]:
        for s in block.body:
            self.b.span = s.span or self.b.span
            logged = [array for array in writes(s) if array in self.logged]
            if logged and isinstance(s, If):
                undo.append(self.branch_logging(replay, s))
                continue
            undo += [self.log(replay, s, array) for array in logged]
            replay.statement(s)
            if s in self.kept:
                self.recalls |= {var: self.tape.keep(replay.value(var)) for var in s.binds}
                for array in writes(s):
                    memory = replay.value(array)
                    self.recalls[array] = self.tape.keep_window(memory, whole(memory))
        return replay.each(block.results)

    def log(self, replay: Replay, s: Stmt, array: Array) -> Step:
        memory = replay.value(array)
        window: Window = window_of(s, array).mapped(replay.value)
        if not isinstance(s, Store | Accumulate):
            window = window.within(self.b, memory.shape)
        return partial(self.tape.keep_window(memory, window), memory)

    def branch_logging(self, replay: Replay, s: If) -> Step:
        condition = replay.value(s.condition)
        recall = self.tape.keep(condition)
        undos: list[list[Step]] = [[], []]
        arms = [partial(self.run_logging, replay, *pair) for pair in zip(bodies(s), undos)]
        replay.bind(s.results, self.b.branch(condition, *arms))
        return lambda: self.b.branch(recall(), *(partial(_take_back, undo) for undo in undos))  # type: ignore[return-value]

    def reverse(self) -> None:
        run, s = self.run, self.s
        positions = [k for k, var in enumerate(s.carried) if var in run.activity]
        outer = run.active_scalars(s.body)
        outer = [var for var in outer if var not in s.carried]

        def trip(index: Var, *adjoints: Atom) -> list[Atom]:
            inner = self.start_of_trip(self.trips - 1 - index)
            inner.reverse(
                s.body, [(s.body.results[k], seed) for k, seed in zip(positions, adjoints)]
            )
            sums = zip(outer, adjoints[len(positions) :])
            return [
                *(or_zero(inner.take(s.carried[k]), s.carried[k]) for k in positions),
                *(or_zero(plus(self.b, total, inner.take(var)), var) for var, total in sums),
            ]

        seeds = [or_zero(run.take(s.results[k]), s.results[k]) for k in positions]
        found = self.b.loop(self.trips, [*seeds, *map(zero, outer)], trip)
        for value, adjoint in zip([*(s.initial[k] for k in positions), *outer], found):
            run.give(value, adjoint)

    def start_of_trip(self, number: Atom) -> Reversal:
        self.tape.trip = number
        inner = self.run.nested(self.s)
        inner.final = inner.final.union(self.final)
        inner.values[self.s.index] = number
        inner.values |= {var: self.recalls[var]() for var in self.s.carried}
        _take_back(self.undo)
        for array, restore in self.snapshots.items():
            # A copy of its own, which the optimiser replaces by the tape unless it is written.
            inner.values[array] = alloc_like(self.b, self.run.value(array), array.name)
            restore(inner.values[array])
        inner.stand_ins = {s: partial(self.recall_results, inner, s) for s in self.kept}
        return inner

    def recall_results(self, inner: Reversal, s: Sweep) -> None:
        inner.bind(s.binds, [self.recalls[var]() for var in s.binds])
        for array in writes(s):
            self.recalls[array](inner.value(array))


def _take_back(undo: Sequence[Step]) -> None:
    for step in reversed(undo):
        step()
