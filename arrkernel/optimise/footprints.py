"""Which elements a statement touches, and the one query on whether two accesses can meet.

A *footprint* describes an access along one axis of a sweep or loop. In each dimension of the
array, its index is `step * i + r` at iteration `i`, with `r` somewhere in a window. Two accesses
can meet only within one iteration if, in some dimension, they move by the same step and their
windows are narrower than that step, or if they never reach each other at all. That is what lets a
loop run in parallel, two sweeps merge, and an update happen in place.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from arrkernel.ir import (
    ZERO,
    Accumulate,
    Array,
    Atom,
    Block,
    Const,
    If,
    Load,
    Loop,
    Operator,
    Stmt,
    Store,
    Sweep,
    Var,
)
from arrkernel.ir.facts import Facts
from arrkernel.ir.nodes import Indices
from arrkernel.optimise.cost import points
from arrkernel.optimise.structure import bodies, counters

Range = tuple[Atom, Atom]


@dataclass(frozen=True, slots=True)
class Access:
    statement: Load | Store | Accumulate
    around: tuple[Stmt, ...]  # The statements that enclose it, outermost first.
    block: Block | None

    @property
    def indices(self) -> Indices:
        return self.statement.indices

    @property
    def writes(self) -> bool:
        return not isinstance(self.statement, Load)

    @property
    def extents(self) -> dict[Var, Atom]:
        return {var: extent for s in self.around for var, extent in counters(s)}

    @property
    def executions(self) -> int:
        count = 1
        for s in self.around:
            ragged = s.segment if isinstance(s, Sweep) and s is not self.around[0] else None
            count = ragged.total.estimate() if ragged else count * points(s)
        return count

    def covers(self, shape: Iterable[Atom], indices: Iterable[Atom]) -> bool:
        """Whether these of its indices are certain to reach every element of this shape."""
        if not all(isinstance(s, Sweep) and self.block for s in self.around):
            return False
        unused = self.extents
        for size, at in zip(shape, indices, strict=True):
            var = next((v for v in at.variables if unused.get(v) == size), None)
            if var is not None and at in (var, size - 1 - var):
                del unused[var]
            elif not (size == 1 or self._tiles(size, at, unused)):
                return False
        return all(extent.interval[0] > 0 for extent in unused.values())

    def _tiles(self, size: Atom, at: Atom, unused: dict[Var, Atom]) -> bool:
        for outer, inner in zip(self.around, self.around[1:]):
            assert isinstance(outer, Sweep) and isinstance(inner, Sweep)
            ragged, axes = inner.segment, outer.indices + inner.indices
            if ragged and ragged.total == size and at == ragged.start + inner.indices[0]:
                return all([unused.pop(var, None) is not None for var in axes])
        return False


def accesses(s: Stmt) -> dict[Array, list[Access]]:
    """Every access in a statement. One in an operator's body has no `block`."""
    if "accesses" not in s.__dict__:
        found: defaultdict[Array, list[Access]] = defaultdict(list)
        _collect(s, (), None, found)
        s.__dict__["accesses"] = dict(found)
    return s.__dict__["accesses"]


def _collect(
    s: Stmt, around: tuple[Stmt, ...], block: Block | None, found: dict[Array, list[Access]]
) -> None:
    if isinstance(s, Load | Store):
        found[s.array].append(Access(s, around, block))
        return
    if isinstance(s, Accumulate):
        for array in s.arrays:
            found[array].append(Access(s, around, block))
    own = bodies(s)
    for inner in s.blocks if own or hasattr(s, "operator") else ():
        for part in inner.body:
            _collect(part, (*around, s), inner if inner in own else None, found)


class Stride(NamedTuple):
    """One dimension of a footprint. A range is inclusive, and None where it is unknown."""

    step: Atom
    window: Range | None
    reach: Range | None  # Over all iterations.


class Footprint(NamedTuple):
    writes: bool
    operator: Operator | None  # Of an accumulation.
    dimensions: tuple[Stride, ...]


def footprints(s: Sweep | Loop, axis: Var, array: Array, facts: Facts) -> frozenset[Footprint]:
    found = set()
    for access in accesses(s)[array]:
        extents, dimensions = access.extents, []
        for at in access.indices:
            step = at.coefficient(axis)
            is_steady = s.free.issuperset(step.variables)
            window = _bounds(at - step * axis, s.free, extents, facts) if is_steady else None
            reach = window if step == 0 else _bounds(at, s.free, extents, facts)
            dimensions.append(Stride(step, window, reach))
        operator = getattr(access.statement, "operator", None)
        found.add(Footprint(access.writes, operator, tuple(dimensions)))
    return frozenset(found)


def _bounds(
    at: Atom, fixed: Collection[object], extents: dict[Var, Atom], facts: Facts
) -> Range | None:
    """The least and the greatest value of an index, in terms of the `fixed` variables alone."""
    ends = []
    for is_upper in (False, True):
        end = at
        while loose := [var for var in end.variables if var not in fixed]:
            var = loose[-1]
            factor = end.coefficient(var)
            rises = facts.non_negative(factor)
            if var in factor.variables or not (rises or facts.non_negative(-factor)):
                return None
            if var in extents:
                value = extents[var] - 1 if rises == is_upper else ZERO
            else:
                value = Const(var.interval[rises == is_upper])
            end = end.substitute({var: value})
        ends.append(end)
    return ends[0], ends[1]


def stay_apart(first: Iterable[Footprint], second: Collection[Footprint], facts: Facts) -> bool:
    """Whether accesses to one array, in different iterations, are certain not to conflict."""
    return all(
        not (one.writes or other.writes)
        or (one.operator is not None and one.operator is other.operator)
        or any(_apart(a, b, facts) for a, b in zip(one.dimensions, other.dimensions))
        for one in first
        for other in second
    )


def _apart(one: Stride, other: Stride, facts: Facts) -> bool:
    if one.step == other.step != 0 and one.window and other.window:
        width = one.step if facts.non_negative(one.step) else -one.step
        gaps = one.window[1] - other.window[0], other.window[1] - one.window[0]
        if all(facts.below(gap, width) for gap in gaps):
            return True
    if one.reach is None or other.reach is None:
        return False
    return facts.below(one.reach[1], other.reach[0]) or facts.below(other.reach[1], one.reach[0])


def is_sequential(access: Access) -> bool:
    return any(isinstance(s, Loop) for s in access.around)


def is_conditional(access: Access) -> bool:
    return any(isinstance(s, If) for s in access.around)
