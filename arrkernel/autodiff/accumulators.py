"""Giving each shadow the form that someone deriving by hand would write.

Naive reverse mode fills a shadow with zeros and accumulates into it. Here, each accumulation whose
index is linear becomes a *term*: a temporary of its own, summed over the counters that the index
does not depend on. Terms wait until their shadow is read, and are then added up in one sweep that
asks, of each element, which terms land on it. So the shifted reads of a stencil come back as one
stencil, and most shadows are written once and vanish in fusion. A term that covers little of its
shadow is added in place, at its own cost. Only indices that depend on data stay accumulations.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from arrkernel.autodiff.contributions import Contribution
from arrkernel.autodiff.emit import Derivative, alloc_like, copy_into, or_zero, plus, visible, zero
from arrkernel.autodiff.nests import Write, edited_inside, is_known_outside, is_sum, loads, writes
from arrkernel.autodiff.placements import Placement
from arrkernel.autodiff.prune import prune
from arrkernel.errors import Span
from arrkernel.ir import (
    Accumulate,
    Alloc,
    Array,
    Atom,
    Block,
    Builder,
    Const,
    If,
    Rewriter,
    Stmt,
    Store,
    Sweep,
    primitive,
)
from arrkernel.library.memory import points

_MOST_EXPORTED = 2**24  # Elements, beyond those of the shadow itself.


def settle_shadows(b: Builder, block: Block, shadows: Collection[Array]) -> Block:
    return _Settler(b, shadows).block(block)


@dataclass(frozen=True)
class _Term:
    values: Array
    placement: Placement | None  # None if `values` has the shadow's own shape.
    span: Span | None


@dataclass
class _Pending:
    """A shadow is its memory, unless it `is_zero`, with a `hole` of zeros, plus some terms."""

    is_zero: bool = False
    hole: Placement | None = None
    terms: list[_Term] = field(default_factory=list)


class _Settler(Rewriter):
    def __init__(self, b: Builder, shadows: Collection[Array]) -> None:
        super().__init__(b)
        self.shadows = shadows
        self.pending: dict[Array, _Pending] = {}  # Of the open block.
        self.read: set[Array] = set()  # By the open block.
        self.shared: frozenset[Any] = frozenset()  # Other points of a sweep may add to these,
        self.divided: frozenset[Any] = frozenset()  # and own other parts of these.

    def splice(self, block: Block) -> tuple[Any, ...]:
        outer, self.pending, self.read = (self.pending, self.read), {}, set()
        super().splice(Block(block.body))
        for array in [a for a in self.pending if a in block.free or a in block.results]:
            self.flush(array)
        self.pending, self.read = outer
        return self.each(block.results)

    def is_ours(self, array: Array) -> bool:
        return array in self.shadows and array not in self.shared

    def statement(self, s: Stmt) -> None:
        if isinstance(s, Alloc) and s.array in self.shadows:
            self.pending[s.array] = _Pending(is_zero=True)
        elif not isinstance(s, Sweep):
            self.prepare(s)
            super().statement(s)
        elif not self.note_clearing(s):
            self.distribute(s)

    def prepare(self, s: Stmt) -> None:
        for array in (*loads(s), *writes(s)):
            self.flush(array)
        self.read.update(loads(s))

    def accumulate(self, s: Accumulate) -> None:
        if self.is_ours(s.arrays[0]):
            self.add(self.value(s.arrays[0]), self.each(s.indices), self.value(s.values[0]))
        else:
            super().accumulate(s)

    def add(self, memory: Array, at: Sequence[Atom], value: Atom) -> None:
        self.b.store(memory, at, self.b.op("add", self.b.load(memory, at), value))

    def sweep(self, s: Sweep) -> None:
        outer = self.shared, self.divided
        self.divided |= set(writes(s))
        self.shared |= {a for a, found in writes(s).items() if not _are_own_parts(s, found)}
        super().sweep(s)
        self.shared, self.divided = outer

    def note_clearing(self, s: Sweep) -> bool:
        """Whether a sweep only zeroes much of a shadow, which can then wait."""
        match s.body.body:
            case [Store(array, value=Const())] if self.is_ours(array) and array not in self.divided:
                hole = Placement.of(self.b, writes(s)[array][0], array, visible(self.values, s))
            case _:
                return False
        if hole and hole.is_whole:
            self.pending[array] = _Pending(is_zero=True)
        elif hole and hole.is_one_to_one and hole.can_be_gathered:
            self.flush(array)
            self.pending[array] = _Pending(hole=hole)
        else:
            return False
        return True

    # From accumulations to terms

    def distribute(self, s: Sweep) -> None:
        for array in loads(s):
            self.flush(array)
        self.read.update(loads(s))
        values = visible(self.values, s)
        before: defaultdict[Stmt, list[Stmt]] = defaultdict(list)
        removed: set[Stmt] = set()
        filled: list[tuple[Array, _Term]] = []
        later: list[tuple[Array, Contribution, Placement]] = []
        for array, found in writes(s).items():
            for write in found if self.is_ours(array) else ():
                if not is_sum(write.statement):
                    continue
                if _tiles(write, array) and array not in self.divided:
                    filled.append((array, self.store_directly(write, array, None, before)))
                elif (plan := self.plan(write, array, values)) is None:
                    continue
                elif plan[0].is_direct and _has_place_for_each_point(write, plan[1]):
                    filled.append((array, self.store_directly(write, array, plan[1], before)))
                else:
                    later.append((array, *plan))
                    for export in plan[0].exports:
                        self.alloc(Alloc(export))
                    for statement, added in plan[0].exporting().items():
                        before[statement] += added
                removed.add(write.statement)

        def change(x: Stmt) -> list[Stmt]:
            return [*before.get(x, ()), *([] if x in removed else [edited_inside(x, change)])]

        rest: Sequence[Stmt] = [s]
        if removed:
            rest = prune(Block((edited_inside(s, change),), s.binds)).body
        for statement in rest:
            self.prepare(statement)
            super().statement(statement)
        for array, term in filled:
            self.pending.setdefault(array, _Pending()).terms.append(term)
        for array, contribution, placement in later:
            exports = {export: self.value(export) for export in contribution.exports}
            self.produce(array, contribution, placement, values | exports)

    def plan(
        self, write: Write, array: Array, values: dict[Any, Any]
    ) -> tuple[Contribution, Placement] | None:
        placement = Placement.of(self.b, write, array, values)
        if placement is None or not (placement.is_one_to_one or self.gathers(array, placement)):
            return None
        contribution = Contribution(write)
        if contribution.exported > _MOST_EXPORTED + 2 * array.size.estimate():
            return None
        return contribution, placement

    def gathers(self, array: Array, placement: Placement | None) -> bool:
        return placement is None or (placement.can_be_gathered and array not in self.divided)

    def new_term(self, array: Array, placement: Placement | None) -> _Term:
        if placement is None or (placement.is_whole and array not in self.divided):
            return _Term(
                alloc_like(self.b, array.fresh(self.values), array.name), None, self.b.span
            )
        box = self.b.alloc(array.dtype, list(placement.extents.values()), name=array.name)
        return _Term(box, placement, self.b.span)

    def store_directly(
        self,
        write: Write,
        array: Array,
        placement: Placement | None,
        before: dict[Stmt, list[Stmt]],
    ) -> _Term:
        """Let the nest itself fill a term, since each of its points has a place of its own."""
        term, s = self.new_term(array, placement), write.statement
        assert isinstance(s, Accumulate)
        stand_in, at = array.fresh({}), s.indices
        if term.placement:
            axes = list(term.placement.extents)
            stand_in = Array(array.name, array.dtype, [write.extents[axis] for axis in axes])
            at = tuple(
                size - 1 - axis if axis in term.placement.mirrored else axis
                for axis, size in zip(axes, stand_in.shape)
            )
        self.values[stand_in] = term.values
        before[s].append(Store(stand_in, at, s.values[0], span=s.span))
        return term

    def produce(
        self, array: Array, contribution: Contribution, placement: Placement, values: dict[Any, Any]
    ) -> None:
        b, term = self.b, self.new_term(array, placement)
        summed = {c: n for c, n in contribution.write.extents.items() if c not in placement.extents}
        with b.sweep(list(placement.extents.values())) as box:
            with b.sweep([size.substitute(values) for size in summed.values()]) as inner:
                counters = [*placement.reflect(box.indices), *inner.indices]
                value = contribution.at(
                    b, values | dict(zip([*placement.extents, *summed], counters))
                )
                if summed:
                    (value,) = inner.fold(primitive("add", array.dtype), [value])
            at = box.indices if term.placement else placement.place(b, box.indices)
            b.store(term.values, at, value)
        self.pending.setdefault(array, _Pending()).terms.append(term)

    # From terms to memory

    def flush(self, array: Array) -> None:
        state = self.pending.pop(array, None)
        if state is None:
            return
        b, outer_span = self.b, self.b.span
        b.span = state.terms[-1].span if state.terms else outer_span
        wide = [term for term in state.terms if self.gathers(array, term.placement)]
        if not (state.is_zero or state.hole or wide[1:]):  # There is nothing to gather it with.
            wide = [term for term in wide if not (term.placement and term.placement.is_one_to_one)]
        memory = self.values.get(array)
        if memory is None and len(wide) == 1 and wide[0].placement is None:
            self.values[array] = wide[0].values
        elif memory is None and not wide:
            self.alloc(Alloc(array, zero(array)))
        elif wide or state.is_zero or state.hole:
            target = memory
            is_shifted = state.hole or any(term.placement for term in wide)
            if memory is None or (is_shifted and array in self.read):
                # The terms follow from the old elements, and can fuse only if those stay put.
                target = alloc_like(b, array.fresh(self.values), array.name)
            with points(b, target.shape, target.order) as at:  # type: ignore[union-attr]
                b.store(target, at, or_zero(self.gather(memory, state, wide, at), array))  # type: ignore[arg-type]
            if self.values.setdefault(array, target) is not target:
                copy_into(b, memory, target)  # type: ignore[arg-type]
        for term in state.terms:
            if term not in wide:
                self.add_in_place(self.values[array], term)
        b.span = outer_span

    def gather(
        self, memory: Any, state: _Pending, terms: list[_Term], at: list[Atom]
    ) -> Derivative:
        b, total = self.b, None
        if not state.is_zero:
            total = b.load(memory, at)
        if state.hole and total is not None:
            with state.hole.origins(b, at) as (_, _, is_inside):
                total = b.select(is_inside, zero(total), total)
        by_condition: defaultdict[Atom, list[tuple[Array, list[Atom]]]] = defaultdict(list)
        for term in terms:
            if term.placement is None:
                total = plus(b, total, b.load(term.values, at))
                continue
            with term.placement.origins(b, at) as (sweep, point, lands):
                if not sweep.indices:
                    by_condition[lands].append((term.values, point))
                    continue
                part = self.sum_if(lands, [(term.values, point)])
                (part,) = sweep.fold(primitive("add", part.dtype), [part])
            total = plus(b, total, part)
        for condition, elements in by_condition.items():
            total = plus(b, total, self.sum_if(condition, elements))
        return total

    def sum_if(self, condition: Atom, elements: list[tuple[Array, list[Atom]]]) -> Atom:
        def total() -> list[Any]:
            found = None
            for array, at in elements:
                found = plus(self.b, found, self.b.load(array, at))
            return [found]

        return self.b.branch(condition, total, lambda: [zero(elements[0][0])])[0]

    def add_in_place(self, memory: Array, term: _Term) -> None:
        assert term.placement is not None
        with self.b.sweep(term.values.shape) as box:
            add = lambda at: self.add(memory, at, self.b.load(term.values, box.indices))
            term.placement.where_inside(self.b, box.indices, add)


def _has_place_for_each_point(write: Write, placement: Placement) -> bool:
    is_conditional = any(isinstance(s, If) for s in write.around)
    return not is_conditional and len(placement.extents) == len(write.extents)


def _tiles(write: Write, array: Array) -> bool:
    """Whether ragged rows reach each element of an array exactly once."""
    match write.around:
        case (_, Sweep(indices=(counter,), segment=segment)) if segment:
            return (write.statement.indices, array.shape) == (
                (segment.start + counter,),
                (segment.total,),
            )
    return False


def _are_own_parts(s: Sweep, found: Sequence[Write]) -> bool:
    """Whether no two points of a sweep write the same element."""
    columns = zip(*(write.statement.indices for write in found))
    agreed = [column[0] for column in columns if len(set(column)) == 1]
    return all(
        any(is_known_outside(s, at - axis) or is_known_outside(s, at + axis) for at in agreed)
        for axis in s.indices
    )
