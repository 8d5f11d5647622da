"""Making one `ir.Loop` from code that evaluates a trip.

A variable that a trip reads before assigning it is *carried*. Its template, and which of its slots
vary, are first guessed from its value on entry, and widened until a trip leaves nothing that they
do not cover. A variable that trips only assign needs no second look: it is *collected*, and only
its last value leaves the loop.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from arrkernel import ir, library
from arrkernel.errors import CompileError
from arrkernel.frontend import counters
from arrkernel.frontend.branches import branch
from arrkernel.frontend.state import JUMPS, RESULT, Place, now
from arrkernel.frontend.templates import (
    Boundary,
    Hole,
    Numbers,
    Slot,
    Window,
    dense_order,
    describe,
    has_strides,
    narrow,
    outline,
    placeholder,
    without,
)
from arrkernel.frontend.values import NeedsCarrying, Stale
from arrkernel.ir import FALSE, TRUE, Atom, Const, Var

if TYPE_CHECKING:
    from arrkernel.frontend.evaluator import Evaluator

_MOST_ATTEMPTS = 32
_SIZES, _OFFSETS = (0, 2**48), (-(2**48), 2**48)


class NeedsPeeling(Exception):
    """The first trip differs in kind from the others, so it is best evaluated apart."""


@dataclass
class Shape:
    """A loop, as this module sees it. `trip(index)` evaluates a trip and says whether to go on."""

    node: ast.stmt
    trips: Atom | None
    runs: Atom  # Whether there is a first trip.
    trip: Callable[[Atom], Atom]
    carried: Collection[Place]
    collected: Collection[Place]
    may_peel: bool


@dataclass
class _Signature:
    """The variables of the loop being built: each one's first value, and its next."""

    initial: dict[ir.Binder, ir.Value] = field(default_factory=dict)
    following: dict[ir.Binder, ir.Value] = field(default_factory=dict)

    def add(self, binder: Any, first: ir.Value) -> Any:
        self.initial[binder] = first
        self.following[binder] = binder
        return binder


class _Carried:
    def __init__(self, ev: Evaluator, shape: Shape, place: Place, boundary: Boundary) -> None:
        self.ev, self.shape, self.boundary = ev, shape, boundary
        self.name = place[1] if isinstance(place[1], str) and place[1].isidentifier() else ""
        self.entry = ev.read_possibly_unbound(place)
        # An enclosing loop may evaluate this one again. It then starts from what it found before.
        self.key = shape.node, place[1], outline(ev, self.entry, boundary)
        examples, varying = ev.loop_findings.get(self.key, ((), None))
        self.examples = [self.entry, *examples]
        self.template = describe(ev, self.examples, boundary)
        numbers = range(len(self.template.holes())) if isinstance(self.template, Numbers) else ()
        self.varying: set[Hashable] = set(numbers if varying is None else varying)
        self.variables: dict[Hashable, Var] = {}
        self.slots: list[Any] = []

    def open(self, signature: _Signature) -> None:
        """Before the loop: find the first values, and make a variable for each that varies."""
        self.variables = {}
        slots = enumerate(self.template.flatten(self.ev, self.entry))
        self.slots = [self._open_slot(signature, number, slot) for number, slot in slots]

    def _open_slot(self, signature: _Signature, number: int, slot: Slot) -> ir.Value:
        def vary(mark: Hashable, first: Atom, interval: Any, name: str) -> Atom:
            if mark not in self.varying:
                return first
            typical = first.estimate() if interval in (_SIZES, _OFFSETS) else None
            self.variables[mark] = signature.add(Var(name, first.dtype, interval, typical), first)
            return self.variables[mark]

        if isinstance(slot, Hole):
            is_array = slot.rank is not None
            slot = placeholder(self.ev.b, slot, None, self.boundary) if is_array else _zero(slot)
        if isinstance(slot, Atom):
            interval = _OFFSETS if isinstance(self.template, Window) else None
            if self.template == Numbers((int,)):
                interval = counters.assumed_interval(self.ev, slot, self.name)
            return vary(number, slot, interval, self.name)
        shape = [vary((number, axis), size, _SIZES, "n") for axis, size in enumerate(slot.shape)]
        order = None if (number, "gaps") in self.varying else dense_order(slot)
        if order is None:
            numbered = enumerate(slot.strides)
            strides = [vary((number, "stride", k), s, _OFFSETS, "stride") for k, s in numbered]
        else:
            strides = list(ir.dense_strides(shape, order))
        return signature.add(ir.Array(self.name, slot.dtype, shape, strides), slot)

    def close(self, signature: _Signature, value: Any) -> bool:
        """After a trip: hand `value` on, and return True, or else widen the guess."""
        ev, boundary = self.ev, self.boundary
        if self.shape.may_peel and self.key[-1].isdisjoint(outline(ev, value, boundary)):
            raise NeedsPeeling
        template = describe(ev, [*self.examples, value], boundary)
        known = len(self.varying)
        is_covered = template == self.template
        if is_covered:
            for number, slot in enumerate(template.flatten(ev, value)):
                if isinstance(slot, Atom):
                    self._close_atom(signature, number, self.slots[number], slot)
                elif isinstance(slot, ir.Array):
                    self._close_array(signature, number, slot)
        else:
            self.examples.append(value)
            self.template = template
            pairs = zip(template.flatten(ev, self.entry), template.flatten(ev, value))
            self.varying = {
                number
                for number, (first, slot) in enumerate(pairs)
                if isinstance(slot, Atom) and signature.initial.get(slot, slot) != first  # type: ignore[call-overload]
            }
        if all(library.is_number(x) or isinstance(x, library.Tensor) for x in self.examples):
            ev.loop_findings[self.key] = self.examples[1:], frozenset(self.varying)
        return is_covered and len(self.varying) == known

    def _close_atom(self, signature: _Signature, mark: Hashable, held: Atom, atom: Atom) -> None:
        if mark in self.variables:
            signature.following[self.variables[mark]] = atom
            if self.template == Numbers((int,)):
                counters.justify(self.ev, self.variables[mark], atom, self.shape.trips, self.name)
        elif atom != held and not (atom.dtype == ir.INT64 and self.ev.b.facts.equal(atom, held)):
            self.varying.add(mark)

    def _close_array(self, signature: _Signature, number: int, array: ir.Array) -> None:
        held = self.slots[number]
        signature.following[held] = array
        for axis, size in enumerate(array.shape):
            self._close_atom(signature, (number, axis), held.shape[axis], size)
        known = len(self.varying)
        order = None if (number, "gaps") in self.varying else dense_order(held)
        if order is None:
            for axis, stride in enumerate(array.strides):
                self._close_atom(signature, (number, "stride", axis), held.strides[axis], stride)
        elif not has_strides(array, ir.dense_strides(array.shape, order)):
            self.varying.add((number, "gaps"))
        if len(self.varying) > known and self.shape.may_peel:
            raise NeedsPeeling


class _Attempt:
    """One evaluation of the body, under the present guesses."""

    def __init__(self, ev: Evaluator, shape: Shape, boundary: Boundary) -> None:
        self.ev, self.shape, self.boundary = ev, shape, boundary
        self.signature = _Signature()
        self.index: Any = None
        self.stops_early = False
        self._enclosed = 0
        self.last: dict[tuple[ir.Value, Atom], ir.Value] = {}  # By what a trip yields, and when.
        self.wanted_placeholders: list[tuple[ir.Array, ir.Array]] = []
        self.collected: dict[Place, tuple[Atom, Any, list[ir.Value]]] = {}

    def collect(self, place: Place, value: Any, stale: Stale | None) -> None:
        assigned, value = without(self.ev, value, [stale] if stale else [])
        self.boundary.enclose(self.ev.b.statements[self._enclosed :])
        template = describe(self.ev, [value], self.boundary)
        slots = template.flatten(self.ev, value)
        self.boundary.enclose(self.ev.b.statements[self._enclosed :])
        self._enclosed = len(self.ev.b.statements)
        if self.boundary.is_outside(assigned):
            ever, assigned = assigned, TRUE
        else:
            ever = self._ever(assigned)
        self.collected[place] = ever, template, [self._last(slot, assigned) for slot in slots]

    def _ever(self, assigned: Atom) -> Atom:
        if (TRUE, assigned) not in self.last:
            flag = self.last[TRUE, assigned] = self.signature.add(Var("", ir.BOOL), FALSE)
            self.signature.following[flag] = self.ev.b.op("or", flag, assigned)
        return self.last[TRUE, assigned]  # type: ignore[return-value]

    def _last(self, value: Any, assigned: Atom) -> Any:
        """What holds, after the loop, the value from the last trip that assigned it."""
        b, signature = self.ev.b, self.signature
        if self.boundary.is_outside(value):
            return value
        if (value, assigned) in self.last:
            return self.last[value, assigned]
        if isinstance(value, Atom):
            inner = {var for var in value.variables if not self.boundary.is_outside(var)}
            if inner == {self.index} and assigned == TRUE and not self.stops_early:
                assert self.shape.trips is not None
                return value.substitute({self.index: self.shape.trips - 1})
            last = signature.add(ir.variable_like(value, _zero(value)), _zero(value))
            signature.following[last] = b.select(assigned, value, last)
        else:
            last = ir.Array(value.name, value.dtype, value.shape, value.strides)
            self.wanted_placeholders.append((last, value))
            self._carry_last_array(last, value, assigned)
        self.last[value, assigned] = last
        return last

    def _carry_last_array(self, last: ir.Array, array: ir.Array, assigned: Atom) -> None:
        b, signature = self.ev.b, self.signature

        def carry(atom: Atom, interval: tuple[int, int]) -> Atom:
            held = signature.add(Var("n", ir.INT64, interval, atom.estimate()), ir.ZERO)
            signature.following[held] = b.select(assigned, atom, held)
            return held

        last.shape = tuple(
            size
            if self.boundary.is_outside(size) and size.interval[0] >= 0
            else carry(size, _SIZES)
            for size in array.shape
        )
        if (order := dense_order(array)) is None:
            last.strides = tuple(carry(stride, _OFFSETS) for stride in array.strides)
        else:
            last.strides = ir.dense_strides(last.shape, order)
        signature.add(last, last)
        if assigned != TRUE:
            chosen = last.fresh(signature.following)
            arms = ir.Block((), (array,)), ir.Block((), (last,))
            b.emit(ir.If(assigned, *arms, (chosen,), span=b.span))
            array = chosen
        signature.following[last] = array

    def make_placeholders(self) -> None:
        """Before the loop: first values for the collected arrays."""
        initial = self.signature.initial
        for last, like in self.wanted_placeholders:
            shape = [size.substitute(initial) for size in last.shape]
            first = self.ev.b.alloc(last.dtype, shape, order=dense_order(like), name=last.name)
            initial[last] = first
            if dense_order(like) is None:
                initial.update(zip(last.strides, first.strides))  # type: ignore[arg-type]


def emit_loop(ev: Evaluator, shape: Shape) -> None:
    boundary = Boundary(now())
    carried = {place: _Carried(ev, shape, place, boundary) for place in shape.carried}
    peeling = shape.node, frozenset(each.key for each in carried.values())
    if shape.may_peel and peeling in ev.loop_findings:
        raise NeedsPeeling
    for _ in range(_MOST_ATTEMPTS):
        stale = {place: Stale() for place in shape.collected if place not in carried}
        try:
            missing = _try(ev, shape, boundary, carried, stale)
        except NeedsCarrying as need:
            missing = [place for place in stale if stale[place] is need.stale]
            if not missing:
                raise
        except NeedsPeeling:
            ev.loop_findings[peeling] = None
            raise
        if missing is None:
            return
        carried.update({place: _Carried(ev, shape, place, boundary) for place in missing})
    raise CompileError("the types of this loop's variables do not settle")


def _try(
    ev: Evaluator,
    shape: Shape,
    boundary: Boundary,
    carried: dict[Place, _Carried],
    stale: dict[Place, Stale],
) -> list[Place] | None:
    """Emit the loop, or else return the places that turn out to need carrying too."""
    b, attempt = ev.b, _Attempt(ev, shape, boundary)
    signature = attempt.signature
    for each in carried.values():
        each.open(signature)
    with ev.nested() as statements:
        attempt.index = b.counter(shape.trips, "trip")
        b.assume(shape.runs)
        start = {
            place: each.template.build(ev, iter(each.slots)) for place, each in carried.items()
        }
        with ev.state.trial() as changes:
            ev.state.update({**stale, **start})
            goes_on = b.decided(shape.trip(attempt.index))
        boundary.enclose(statements)
        boundary.binders.update([attempt.index, *signature.initial])
        changes = {place: narrow(ev, value) for place, value in changes.items()}
        known = carried.keys() | stale.keys()
        missing = [place for place in changes if place not in known and place[1] not in JUMPS]
        settled = [each.close(signature, changes[place]) for place, each in carried.items()]
        if missing or not all(settled):
            return missing
        condition = None
        if goes_on != TRUE or shape.trips is None:
            attempt.stops_early = True
            condition = signature.add(Var("going", ir.BOOL), TRUE if shape.trips else shape.runs)
            signature.following[condition] = goes_on
        attempt.last = {(v, TRUE): binder for binder, v in signature.following.items()}
        for place, value in changes.items():
            if place not in carried and value is not stale.get(place, Stale):
                attempt.collect(place, value, stale.get(place))
    attempt.make_placeholders()
    after = _emit(ev, shape, attempt, statements, condition)
    _bind_results(ev, shape, carried, attempt, after)
    return None


def _emit(
    ev: Evaluator, shape: Shape, attempt: _Attempt, statements: Sequence[ir.Stmt], condition: Any
) -> ir.Rewriter:
    """The loop itself. What it returns maps each of its variables to the value after it."""
    initial, following = attempt.signature.initial, attempt.signature.following
    after = ir.Rewriter(ev.b)
    binders = tuple(initial)
    results = after.fresh(binders)
    body = ir.Block(tuple(statements), tuple(following[binder] for binder in binders))
    first = tuple(initial.values())
    index, span = attempt.index, ev.b.span
    ev.b.emit(ir.Loop(index, shape.trips, binders, first, body, results, condition, span=span))
    for binder in binders:
        first_value, next_value = initial[binder], following[binder]
        if isinstance(binder, Var) and binder in ev.counters:
            ev.sources[after.values[binder]] = [first_value]
        if isinstance(first_value, Atom) and isinstance(next_value, Const):
            after.values[binder] = ev.b.select(shape.runs, next_value, first_value)
        elif isinstance(first_value, Atom) and next_value is binder:
            after.values[binder] = first_value
    return after


def _bind_results(
    ev: Evaluator,
    shape: Shape,
    carried: dict[Place, _Carried],
    attempt: _Attempt,
    after: ir.Rewriter,
) -> None:
    for place, each in carried.items():
        ev.assign(place, each.template.build(ev, iter(after.each(each.slots))))
    groups: dict[Atom, dict[Place, Any]] = {}
    for place, (ever, template, slots) in attempt.collected.items():
        value = template.build(ev, iter(after.each(slots)))
        if place[1] == RESULT:
            ev.assign(place, value)
        else:
            groups.setdefault(after.value(ever), {})[place] = value
    for ever, values in groups.items():
        branch(ev, ev.b.op("and", shape.runs, ever), partial(_assign_all, ev, values))


def _assign_all(ev: Evaluator, values: dict[Place, Any]) -> None:
    for place, value in values.items():
        ev.assign(place, value)


def _zero(like: Atom | Hole) -> Atom:
    return Const(0, like.dtype)
