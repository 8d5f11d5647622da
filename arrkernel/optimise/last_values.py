"""Variables that a loop assigns and never reads. A cell keeps them all, but only their last values.

A scalar is computed once more after the loop, if that is simple. For an array, the last trip is
peeled off, so that all the others can fuse it away.
"""

from dataclasses import replace
from typing import Any

from arrkernel.ir import (
    TRUE,
    ZERO,
    Array,
    Atom,
    Binder,
    Block,
    Const,
    If,
    Load,
    Loop,
    Op,
    Program,
    Rewriter,
    Stmt,
    Var,
    effects,
    inline,
    variables_of,
    walk,
)
from arrkernel.optimise.cost import code_size, deepest_points, is_flat, is_speculatable
from arrkernel.optimise.structure import Restructurer, alias

_WORTH_PEELING = 2**16  # Elements over all trips.
_MOST_PEELED_STATEMENTS = 1500


def recompute_last_scalars(program: Program) -> Program:
    return _Recomputer(program).run()


def peel_last_trips(program: Program) -> Program:
    has_work = any(isinstance(s, Loop) and _deserves_peeling(s) for s in walk(program.body))
    return _Peeler().program(program) if has_work else program


def _is_counted(s: Stmt) -> bool:
    return isinstance(s, Loop) and s.trips is not None and s.condition is None


class _Recomputer(Restructurer):
    def statement(self, s: Stmt) -> None:
        if not (isinstance(s, Loop) and _is_counted(s)):
            self.b.adopt(s)
            return
        found = {k: last for k in range(len(s.carried)) if (last := self.last_value(s, k))}
        results = tuple(r.fresh() if k in found else r for k, r in enumerate(s.results))  # type: ignore[call-arg]
        self.b.adopt(replace(s, results=results) if found else s)
        for position, (condition, value) in found.items():
            self.recompute(s, position, condition, value)

    def last_value(self, s: Loop, position: int) -> tuple[Block, Block] | None:
        """Code for whether trips assign a scalar, the same on each, and for what they assign."""
        carried, value = s.carried[position], s.body.results[position]
        if not isinstance(carried, Var) or not isinstance(value, Atom):
            return None
        if any(carried in variables_of(other)[1:] for other in s.carried):
            return None
        condition: Atom = TRUE
        match next((x for x in s.body.body if value in x.binds), None):
            case Op(op="select", args=(test, assigned, kept)) if kept is carried:
                condition, value = test, assigned
            case Op(op="or", args=(kept, test)) if kept is carried and value.dtype == TRUE.dtype:
                condition, value = test, TRUE
        when, what = self.slice_for(s, condition), self.slice_for(s, value)
        return (when, what) if when and what and s.index not in when.free else None

    def slice_for(self, s: Loop, value: Atom) -> Block | None:
        """The statements that compute a value, if they would do so again after the loop."""
        written = self.aliases.closure(effects(s).writes)
        needed: set[Binder] = set(value.variables)
        statements = []
        for x in reversed(s.body.body):
            if not needed.isdisjoint(x.binds):
                is_scalar = all(isinstance(part, Op | Load | If) for part in walk(x))
                if not is_scalar or not written.isdisjoint(effects(x).reads):
                    return None
                statements.append(x)
                needed |= x.free
        return Block(tuple(statements[::-1]), (value,)) if needed.isdisjoint(s.carried) else None

    def recompute(self, s: Loop, position: int, condition: Block, value: Block) -> None:
        trips, result, initial = s.trips or ZERO, s.results[position], s.initial[position]
        assert isinstance(result, Var) and isinstance(initial, Atom)

        def at_last_trip(guard: Atom, block: Block) -> Any:
            if all(map(is_speculatable, block.body)):
                return inline(self.b, block, {s.index: trips - 1})[0]
            nothing = [Const(0, block.results[0].dtype)]
            run = lambda: inline(self.b, block, {s.index: trips - 1})
            return self.b.branch(guard, run, lambda: nothing)[0]

        has_run = self.b.op("lt", 0, trips)
        is_assigned = self.b.op("and", has_run, at_last_trip(has_run, condition))
        last = at_last_trip(is_assigned, value)
        # Spelled out, so that a loop around this one finds the same form.
        if last == TRUE:
            self.b.adopt(Op(result, "or", (initial, is_assigned), span=s.span))
        elif is_assigned == TRUE:
            self.b.adopt(alias(result, last))
        else:
            self.b.adopt(Op(result, "select", (is_assigned, last, initial), span=s.span))


def _deserves_peeling(s: Loop) -> bool:
    return (
        _is_counted(s)
        and any(isinstance(var, Array) and var not in s.body.free for var in s.carried)
        and not is_flat(s)
        and deepest_points(s) >= _WORTH_PEELING
        and code_size(s) <= _MOST_PEELED_STATEMENTS
    )


class _Peeler(Rewriter):
    """Only outermost loops: once their copies are simplified, most inner ones need no peeling."""

    def loop(self, s: Loop) -> None:
        if s.trips is None or not _deserves_peeling(s):
            super().loop(s)
            return
        trips, initial, all_but_last = self.value(s.trips), self.each(s.initial), s.trips - 1

        def peeled() -> tuple[Any, ...]:
            copier = Rewriter(self.b, self.values)
            copier.loop(replace(s, trips=all_but_last))
            copier.bind([s.index, *s.carried], [trips - 1, *copier.each(s.results)])
            return copier.splice(s.body)

        has_run = self.b.op("lt", 0, trips)
        if has_run == TRUE:
            self.bind(s.results, peeled())
        else:
            arms = self.b.block(peeled, has_run), Block((), initial)
            self.b.emit(If(has_run, *arms, self.fresh(s.results), span=self.b.span))
