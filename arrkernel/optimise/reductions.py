"""Recognising what a loop accumulates: in a carried scalar, or in an array's elements."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from arrkernel.ir import (
    Accumulate,
    Array,
    Atom,
    Block,
    Const,
    If,
    Load,
    Loop,
    Op,
    Poly,
    Stmt,
    Store,
    Value,
    Var,
    primitive,
    variables_of,
)
from arrkernel.ir.operators import PRIMITIVES
from arrkernel.optimise.structure import is_alias, with_blocks


class _Chain:
    """The values that are one starting value combined, by one operator, with independent terms."""

    def __init__(self, start: Var) -> None:
        self.members = {start}
        self.ops: set[str] = set()
        self.is_broken = False

    def holds(self, value: Value) -> bool:
        inside = self.members.intersection(variables_of(value))
        if inside and value not in inside:
            is_sum = isinstance(value, Poly) and [*map(value.coefficient, inside)] == [1]
            self.is_broken |= not is_sum
            self.ops.add("add")
        return bool(inside)

    def follow(self, statements: tuple[Stmt, ...]) -> None:
        for s in statements:
            if self.members.isdisjoint(s.free):
                continue
            if isinstance(s, If) and not self.holds(s.condition):
                self.follow(s.then.body + s.otherwise.body)
                for result, *arms in zip(s.results, s.then.results, s.otherwise.results):
                    self.join(result, [*map(self.holds, arms)])
                continue
            if isinstance(s, Loop) and not (s.trips and self.holds(s.trips)):
                entering = [*map(self.holds, s.initial)]
                for carried, enters in zip(s.carried, entering):
                    self.join(carried, [enters])
                self.follow(s.body.body)
                self.is_broken |= s.condition in self.members
                for result, enters, value in zip(s.results, entering, s.body.results):
                    self.join(result, [enters, self.holds(value)])
                continue
            pattern = [*map(self.holds, s.args)] if isinstance(s, Op) else []
            if not isinstance(s, Op):
                self.is_broken = True
            elif is_alias(s):
                self.members.add(s.result)
            elif s.op == "select" and not pattern[0]:
                self.join(s.result, pattern[1:])
            elif (s.op in PRIMITIVES and sum(pattern) == 1) or (s.op, pattern) == _SUBTRACTS:
                self.ops.add("add" if s.op == "sub" else s.op)
                self.members.add(s.result)
            else:
                self.is_broken = True

    def join(self, result: Value, arms: list[bool]) -> None:
        if all(arms) and isinstance(result, Var):
            self.members.add(result)
        elif any(arms):
            self.is_broken = True

    @property
    def op(self) -> str | None:
        return next(iter(self.ops)) if len(self.ops) == 1 and not self.is_broken else None


_SUBTRACTS = ("sub", [True, False])


def reduction_op(s: Loop, position: int) -> str | None:
    """The op by which a carried scalar only gathers terms that do not depend on it."""
    carried = s.carried[position]
    assert isinstance(carried, Var)
    if carried.dtype.kind == "f" and s.index not in s.body.free:
        return None  # The same step again and again, as in `t += dt`: keep its exact rounding.
    chain = _Chain(carried)
    chain.follow(s.body.body)
    reached = [k for k, value in enumerate(s.body.results) if chain.holds(value)]
    return chain.op if reached == [position] else None


class _Reads(Exception):
    """The variable being followed is used, not just passed along."""


class _Stamper:
    """Follows a carried scalar through the choices that pass it along or replace it, and computes
    beside each a *stamp*: the trip's index if it was replaced, and else -1."""

    def __init__(self, carried: Var, trip: Var) -> None:
        self.stamps: dict[Value, Atom] = {carried: Const(-1)}
        self.trip = trip

    def require_unrelated(self, values: Iterable[Value | None]) -> None:
        if any(var in self.stamps for value in values if value for var in variables_of(value)):
            raise _Reads

    def stamp(self, value: Value) -> Atom:
        if value not in self.stamps:
            self.require_unrelated([value])
        return self.stamps.get(value, self.trip)

    def new_stamps(self, binders: Sequence[Value], positions: list[int]) -> tuple[Var, ...]:
        stamps = tuple(Var("") for _ in positions)
        self.stamps.update(zip((binders[k] for k in positions), stamps))
        return stamps

    def follow(self, block: Block) -> Block:
        return Block(tuple(x for s in block.body for x in self.statement(s)), block.results)

    def yielding(self, block: Block, positions: list[int]) -> Block:
        self.require_unrelated(v for k, v in enumerate(block.results) if k not in positions)
        stamps = (self.stamp(block.results[k]) for k in positions)
        return Block(block.body, (*block.results, *stamps))

    def statement(self, s: Stmt) -> list[Stmt]:
        if s.free.isdisjoint(self.stamps):
            return [s]
        if is_alias(s):
            self.stamps[s.result] = self.stamp(s.args[0])
            return [s]
        if isinstance(s, Op) and s.op == "select":
            self.require_unrelated(s.args[:1])
            choices = s.args[0], *map(self.stamp, s.args[1:])
            return [s, Op(self.new_stamps(s.binds, [0])[0], "select", choices)]
        if isinstance(s, If):
            self.require_unrelated([s.condition])
            arms = self.follow(s.then), self.follow(s.otherwise)
            pairs = enumerate(zip(arms[0].results, arms[1].results))
            passed = [k for k, pair in pairs if any(value in self.stamps for value in pair)]
            then, otherwise = (self.yielding(arm, passed) for arm in arms)
            results = s.results + self.new_stamps(s.results, passed)
            return [replace(s, then=then, otherwise=otherwise, results=results)]
        if isinstance(s, Loop):
            passed = [k for k, value in enumerate(s.initial) if value in self.stamps]
            initial = self.yielding(Block((), s.initial), passed).results
            carried = s.carried + self.new_stamps(s.carried, passed)
            self.require_unrelated([s.trips, s.condition])
            body = self.yielding(self.follow(s.body), passed)
            results = s.results + self.new_stamps(s.results, passed)
            return [replace(s, carried=carried, initial=initial, body=body, results=results)]
        raise _Reads


def with_stamp(s: Loop, position: int) -> tuple[Loop, Atom] | None:
    """For a carried scalar that no trip reads: the loop, now also computing that scalar's stamp."""
    carried = s.carried[position]
    assert isinstance(carried, Var)
    stamper = _Stamper(carried, s.index)
    try:
        body = stamper.yielding(stamper.follow(s.body), [position])
    except _Reads:
        return None
    stamp = body.results[-1]
    assert isinstance(stamp, Atom)
    return replace(s, body=Block(body.body, s.body.results)), stamp


def with_accumulations(block: Block, array: Array) -> Block:
    """Turn each `array[at] = array[at] op term`, here and in branches, into an accumulation."""
    body = [
        with_blocks(s, [with_accumulations(arm, array) for arm in s.blocks])
        if isinstance(s, If)
        else s
        for s in block.body
    ]
    for load in [s for s in body if isinstance(s, Load) and s.array is array]:
        start = body.index(load)
        store = next((s for s in body[start + 1 :] if array in s.free), None)
        if not isinstance(store, Store) or store.indices != load.indices:
            continue
        chain = _Chain(load.result)
        chain.follow(tuple(s for s in body[start + 1 :] if s is not store))
        escapes = any(map(chain.holds, block.results + store.indices))
        if chain.holds(store.value) and chain.op and not escapes:
            operator = primitive(chain.op, array.dtype)
            values: tuple[Atom, ...] = (store.value,)
            body[start] = Op(load.result, "cast", operator.neutral)
            body[body.index(store)] = Accumulate(
                (array,), store.indices, operator, values, span=store.span
            )
    return Block(tuple(body), block.results)
