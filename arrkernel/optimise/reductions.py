"""Recognising what a loop accumulates: in a carried scalar, or in an array's elements."""

import math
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
from arrkernel.ir.values import BOOL
from arrkernel.optimise.structure import with_blocks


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
            pattern = [*map(self.holds, s.args)] if isinstance(s, Op) else []
            if not isinstance(s, Op):
                self.is_broken = True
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


def with_float_extrema(s: Loop) -> Loop:
    """Python's `max(best, x)` skips a NaN `x`, so it is `maximum` with NaN as minus infinity."""
    compares: dict[Atom, Op] = {
        x.result: x for x in s.body.body if isinstance(x, Op) and x.op in ("lt", "le")
    }
    body: list[Stmt] = []
    replaced = set()
    for x in s.body.body:
        test = compares.get(x.args[0]) if isinstance(x, Op) and x.op == "select" else None
        if test and isinstance(x, Op) and x.args[2] in s.carried and {*test.args} == {*x.args[1:]}:
            _, value, best = x.args
            op, neutral = ("max", -math.inf) if test.args[0] is best else ("min", math.inf)
            is_number, term = Var("", BOOL), Var("", value.dtype)
            body += [
                Op(is_number, "eq", (value, value), span=x.span),
                Op(term, "select", (is_number, value, Const(neutral, value.dtype)), span=x.span),
                replace(x, op=op, args=(best, term)),
            ]
            replaced.add(test)
        else:
            body.append(x)
    used = Block(tuple(x for x in body if x not in replaced), s.body.results).free
    body = [x for x in body if x not in replaced or x.binds[0] in used]
    return replace(s, body=Block(tuple(body), s.body.results)) if replaced else s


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
