"""Evaluating both sides of a test that only the data can decide, and joining what they leave."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from arrkernel import ir
from arrkernel.errors import CompileError
from arrkernel.frontend import limits
from arrkernel.frontend.state import ABSENT, Place, now
from arrkernel.frontend.templates import (
    Boundary,
    Hole,
    Slot,
    dense_order,
    describe,
    is_dense,
    narrow,
    placeholder,
)
from arrkernel.frontend.values import Choice, leaves, map_leaves
from arrkernel.ir import Atom, Const

if TYPE_CHECKING:
    from arrkernel.frontend.evaluator import Evaluator

_MOST_SPECULATED = 8  # An arm of this many one-cycle ops runs regardless, and needs no branch.


def nothing() -> Any:
    return ABSENT


@dataclass
class _Arm:
    ev: Evaluator
    condition: Atom
    holds: bool
    statements: list[ir.Stmt] = field(default_factory=list)
    changes: dict[Place, Any] = field(default_factory=dict)
    value: Any = ABSENT
    results: list[ir.Value] = field(default_factory=list)

    @contextmanager
    def entered(self) -> Iterator[None]:
        with self.ev.nested() as statements:
            self.ev.b.assume(self.condition, self.holds)
            yield
        self.statements += statements

    def run(self, build: Callable[[], Any]) -> None:
        with self.entered(), self.ev.state.trial() as self.changes:
            self.value = build()

    @property
    def is_cheap(self) -> bool:
        return len(self.statements) <= _MOST_SPECULATED and all(
            isinstance(s, ir.Op) and ir.OPS[s.op].cost <= 1 for s in self.statements
        )


def branch(
    ev: Evaluator,
    condition: Atom,
    then: Callable[[], Any],
    otherwise: Callable[[], Any] = nothing,
) -> Any:
    """The value of one of two pieces of code, with the state as that piece leaves it."""
    condition = ev.b.decided(condition)
    if isinstance(condition, Const):
        return then() if condition.value else otherwise()
    if ev.is_recursing and (holds := ev.settled(condition)) is not None:  # So that it ends.
        ev.b.assume(condition, holds)
        return then() if holds else otherwise()
    boundary = Boundary(now())
    yes, no = _Arm(ev, condition, True), _Arm(ev, condition, False)
    for arm, build in ((yes, then), (no, otherwise)):
        try:
            arm.run(build)
        except CompileError as error:
            rule_out(ev, condition, arm.holds, error)
            if arm is yes:
                return otherwise()
            ev.splice(yes.statements)
            ev.state.update(yes.changes)
            return yes.value
    return _join(ev, yes, no, boundary)


def rule_out(ev: Evaluator, condition: Atom, holds: bool, error: CompileError) -> None:
    """Make sure that a path which failed to compile is not taken, or else raise its error.

    A path that raises becomes a check. A path that the inputs alone keep us from, like
    `if verbose:`, becomes a guard.
    """
    if ev.would_raise(error):
        with ev.at(error.span):
            ev.require(ev.b.op("not", condition) if holds else condition, error.reason)
    elif not ev.is_past_limit and ev.settled(condition) is (not holds):
        ev.b.assume(condition, not holds)
    else:
        raise error


def distribute(ev: Evaluator, values: Sequence[Any], action: Callable[..., Any]) -> Any:
    """`action(*values)`, once for each thing that a `Choice` among the values may be."""
    choices = {leaf: None for leaf in leaves(values) if isinstance(leaf, Choice)}
    if not choices:
        return action(*values)
    if math.prod(len(each.choices) for each in choices) > limits.COMBINATIONS:
        raise CompileError(
            f"these operands may have over {limits.COMBINATIONS} combinations of types; "
            "give each variable one type on all paths"
        )
    choice = next(iter(choices))

    def given(option: Any) -> Any:
        chosen = map_leaves(lambda leaf: option if leaf is choice else leaf, values)
        return distribute(ev, chosen, action)

    return select(ev, choice.choices, given)


def select(ev: Evaluator, choices: Sequence[tuple[Atom, Any]], use: Callable[[Any], Any]) -> Any:
    """`use(option)` for the one option whose condition holds."""
    (condition, option), *others = choices
    if not others:
        return use(option)
    return branch(ev, condition, lambda: use(option), lambda: select(ev, others, use))


def _join(ev: Evaluator, yes: _Arm, no: _Arm, boundary: Boundary) -> Any:
    places = list({**yes.changes, **no.changes})
    sides = []
    for arm in (yes, no):
        values = [arm.changes[p] if p in arm.changes else ev.current(p) for p in places]
        with arm.entered():
            sides.append([narrow(ev, value) for value in (*values, arm.value)])
        boundary.enclose(arm.statements)
    templates = [describe(ev, pair, boundary) for pair in zip(*sides)]
    slots = []
    for arm, values in zip((yes, no), sides):
        with arm.entered():
            slots.append([s for t, value in zip(templates, values) for s in t.flatten(ev, value)])
        boundary.enclose(arm.statements)
    if yes.is_cheap and no.is_cheap:
        ev.splice(yes.statements + no.statements)
        yes.statements, no.statements, boundary = [], [], Boundary(boundary.began)
    joiner = _Joiner(ev, yes, no, boundary)
    joined = iter([joiner.slot(*pair) for pair in zip(*slots)])
    if yes.statements or no.statements or joiner.results:
        blocks = (ir.Block(tuple(arm.statements), tuple(arm.results)) for arm in (yes, no))
        results = tuple(joiner.results.values())
        ev.b.emit(ir.If(yes.condition, next(blocks), next(blocks), results, span=ev.b.span))
    *values, result = (template.build(ev, joined) for template in templates)
    for place, value in zip(places, values):
        ev.assign(place, value)
    return result


class _Joiner:
    """Makes the results of an `If`, and none for what can be had without it."""

    def __init__(self, ev: Evaluator, yes: _Arm, no: _Arm, boundary: Boundary) -> None:
        self.ev = ev
        self.arms = yes, no
        self.boundary = boundary
        self._newest = ir.Var("")  # Whatever is older was not made by this join.
        self.results: dict[tuple[Slot, Slot], ir.Binder] = {}

    def slot(self, yes: Any, no: Any) -> ir.Value:
        if (yes, no) in self.results:
            return self.results[yes, no]
        present = [slot for slot in (yes, no) if not isinstance(slot, Hole)]
        if present[0] == present[-1] and self.boundary.is_outside(present[0]):
            return present[0]
        if isinstance(present[0], ir.Array):
            pair: list[Any] = [
                self._array(arm, slot, present[0]) for arm, slot in zip(self.arms, (yes, no))
            ]
            return self._add((yes, no), pair, self._array_like(*pair))
        pair = [Const(0, slot.dtype) if isinstance(slot, Hole) else slot for slot in (yes, no)]
        if all(map(self.boundary.is_outside, pair)):
            result = self.ev.b.select(self.arms[0].condition, *pair)
        else:
            result = self._add((yes, no), pair, ir.variable_like(*pair))
        if isinstance(result, ir.Var) and result.serial > self._newest.serial:
            self.ev.sources.setdefault(result, pair)
        return result

    def _add(self, key: tuple[Slot, Slot], pair: Sequence[ir.Value], result: Any) -> Any:
        for arm, value in zip(self.arms, pair):
            arm.results.append(value)
        self.results[key] = result
        return result

    def _array(self, arm: _Arm, slot: Any, like: ir.Array) -> ir.Array:
        if not isinstance(slot, Hole):
            return slot
        with arm.entered():
            array = placeholder(self.ev.b, slot, like, self.boundary)
        self.boundary.enclose(arm.statements)
        return array

    def _array_like(self, yes: ir.Array, no: ir.Array) -> ir.Array:
        shape: list[Any] = [self.slot(*pair) for pair in zip(yes.shape, no.shape)]
        order = dense_order(yes)
        if order is not None and is_dense(no, order):
            return ir.Array(yes.name, yes.dtype, shape, ir.dense_strides(shape, order))
        strides: list[Any] = [self.slot(*pair) for pair in zip(yes.strides, no.strides)]
        return ir.Array(yes.name, yes.dtype, shape, strides)
