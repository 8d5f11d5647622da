"""Loops that keep a record: `if x[i] > best: best = x[i]; where = i`.

Only the trip that sets the final record leaves a trace. So a fold can find that trip, and the
update then runs once, after the loop, on what that trip saw.
"""

from dataclasses import dataclass, replace
from typing import Any

from arrkernel.ir import (
    BOOL,
    FALSE,
    TRUE,
    Atom,
    Block,
    Builder,
    Const,
    Fold,
    Loop,
    Op,
    Stmt,
    Var,
    inline,
    primitive,
)
from arrkernel.optimise.structure import alias

_NO_TRIP = Const(2**63 - 1)


@dataclass(frozen=True)
class Record:
    loop: Loop  # What is left of it.
    fold: Fold
    update: Block  # Its results are the values of `results`.
    results: tuple[Var, ...]


def find_record(b: Builder, s: Loop) -> Record | None:
    for test in s.body.body:
        if isinstance(test, Op) and test.op == "lt" and test.args[0].dtype != BOOL:
            for side, op in ((0, "max"), (1, "min")):
                if test.args[side] in s.carried and (found := _record(b, s, test, side, op)):
                    return found
    return None


def _record(b: Builder, s: Loop, test: Op, side: int, op: str) -> Record | None:
    best, score = test.args[side], test.args[1 - side]
    # The update is whatever depends on the record, or on variables that change along with it.
    related: set[Any] = {best}
    for _ in range(2):
        update = []
        for x in s.body.body:
            if not related.isdisjoint(x.free):
                update.append(x)
                related.update(x.binds)
        pairs = enumerate(s.body.results)
        kept = [k for k, value in pairs if not related.isdisjoint(value.variables)]  # type: ignore[union-attr]
        related.update(s.carried[k] for k in kept)
    state = tuple(s.carried[k] for k in kept)
    step = Block(tuple(update), tuple(s.body.results[k] for k in kept))
    rest = _without(s, update, kept)
    if not all(isinstance(x, Op) for x in update) or not related.isdisjoint(rest.body.free):
        return None
    if not isinstance(score, Var) or score in related or score in s.free or best not in state:
        return None
    missed, hit = (_outcome(step, test, op, holds) for holds in (False, True))
    if missed.results != state or hit.results[state.index(best)] != score:  # type: ignore[arg-type]
        return None
    if not hit.free.isdisjoint(state):
        return None

    seen: list[Any] = [v for v in step.free - s.free if v not in state and v is not score]
    seen.sort(key=lambda var: var.serial)
    operator = primitive(op, score.dtype)
    is_number, candidate = Var("", BOOL), Var("", score.dtype)
    copies = [var.fresh() for var in seen]  # So that what is left of the body still reads them.
    filtering = (  # A NaN never sets a record.
        Op(is_number, "eq", (score, score), span=test.span),
        Op(candidate, "select", (is_number, score, operator.neutral[0]), span=test.span),
        *(Op(copy, "bitcast", (var,)) for copy, var in zip(copies, seen)),
    )
    values: tuple[Atom, ...] = (candidate,)
    if seen:
        values = (candidate, s.index, *copies)
        neutral = [operator.neutral[0], _NO_TRIP, *(Const(0, var.dtype) for var in seen)]
        dtypes = [value.dtype for value in values]
        operator = b.operator(dtypes, lambda x, y: _better(b, x, y, side), neutral, True)
    winner = tuple(Var("", value.dtype) for value in values)
    known = {score: winner[0], **dict(zip(seen, winner[2:]))}
    known |= {s.carried[k]: s.initial[k] for k in kept}  # type: ignore[misc]
    return Record(
        replace(rest, body=Block(rest.body.body + filtering, rest.body.results)),
        Fold(winner, operator, values, span=test.span),
        b.block(lambda: inline(b, step, known)),
        tuple(s.results[k] for k in kept),  # type: ignore[misc]
    )


def _without(s: Loop, statements: list[Stmt], positions: list[int]) -> Loop:
    def others(values: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(value for k, value in enumerate(values) if k not in positions)

    body = Block(tuple(x for x in s.body.body if x not in statements), others(s.body.results))
    carried, initial, results = map(others, (s.carried, s.initial, s.results))
    return replace(s, carried=carried, initial=initial, body=body, results=results)


def _outcome(step: Block, test: Op, op: str, holds: bool) -> Block:
    """The update, simplified for a trip that sets a record, or for one that does not."""
    b = Builder()

    def decided(x: Stmt) -> Stmt:
        if x is test:
            return alias(test.result, TRUE if holds else FALSE)
        if isinstance(x, Op) and x.op == op and {*x.args} == {*test.args}:
            return alias(x.result, test.args[holds == (op == "max")])
        return x

    return b.block(lambda: inline(b, Block(tuple(map(decided, step.body)), step.results), {}))


def _better(b: Builder, left: tuple[Var, ...], right: tuple[Var, ...], side: int) -> list[Atom]:
    """The entry with the better score, or else with the earlier trip."""
    beats = b.op("lt", *((left[0], right[0]) if side == 0 else (right[0], left[0])))
    is_earlier = b.op("and", b.op("eq", left[0], right[0]), b.op("lt", right[1], left[1]))
    wins = b.op("or", beats, is_earlier)
    return [b.select(wins, new, old) for old, new in zip(left, right)]
