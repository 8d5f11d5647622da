"""Building a program again, with what is known about memory and control flow.

On top of the builder's algebra: a load of a known element is that value, a store that is
overwritten unread is dropped, a cheap branch becomes a select, a sweep of one point is its body,
and a carried variable that never changes, or only counts, is not carried.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from arrkernel.ir import (
    INT64,
    ZERO,
    Accumulate,
    Aliases,
    Alloc,
    Array,
    Atom,
    Binder,
    Block,
    Check,
    Const,
    If,
    Load,
    Loop,
    Program,
    Rewriter,
    Scan,
    Stmt,
    Store,
    Sweep,
    Var,
    apply,
    effects,
    inline,
    variables_of,
)
from arrkernel.ir.nodes import Indices
from arrkernel.optimise.cost import arithmetic, is_speculatable
from arrkernel.optimise.dead_code import remove_dead_code
from arrkernel.optimise.structure import alias

_MOST_SPECULATED = 14  # Cost of both arms of a branch that becomes a select.
_MOST_REMEMBERED = 64  # Elements of one array, so that each store takes bounded time.


def simplify(program: Program) -> Program:
    return Simplifier(program).run()


@dataclass
class _Knowledge:
    """What one open block has learned about memory, by the old program's arrays."""

    elements: dict[Array, dict[Indices, Atom]] = field(default_factory=dict)
    unread: dict[Array, dict[Indices, Stmt]] = field(default_factory=dict)


class Simplifier(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.source = program
        self.aliases = Aliases(program)
        self.blocks = [_Knowledge()]
        self.fills: dict[Array, Atom] = {}
        self.equal_sizes: dict[Var, Atom] = {}

    def run(self) -> Program:
        return remove_dead_code(self.program(self.source))

    def value(self, value: Any) -> Any:
        value = super().value(value)
        is_affected = self.equal_sizes and isinstance(value, Atom)
        return value.substitute(self.equal_sizes) if is_affected else value

    # Memory

    @contextmanager
    def nested(self) -> Iterator[None]:
        self.blocks.append(_Knowledge())
        equal_sizes = dict(self.equal_sizes)
        yield
        self.equal_sizes = equal_sizes
        self.blocks.pop()

    def recall(self, array: Array, indices: Indices) -> Atom | None:
        for block in reversed(self.blocks):
            if array in block.elements and indices in block.elements[array]:
                return block.elements[array][indices]
        return self.fills.get(array)

    def remember(self, array: Array, indices: Indices, value: Atom) -> None:
        _put(self.blocks[-1].elements.setdefault(array, {}), indices, value)

    def forget(self, arrays: Iterable[Array]) -> None:
        for array in arrays:
            self.fills.pop(array, None)
            for block in self.blocks:
                block.elements.pop(array, None)

    def note_read(self, arrays: Iterable[Array]) -> None:
        for array in arrays:
            for block in self.blocks:
                block.unread.pop(array, None)

    # Unrolling and inlining bind one old array several times, each time to other memory.

    def fresh(self, binders: Sequence[Binder]) -> tuple[Any, ...]:
        arrays = [binder for binder in binders if isinstance(binder, Array)]
        self.forget(arrays)
        self.note_read(arrays)
        return super().fresh(binders)

    def point(self, array: Array, base: Array, offset: Atom) -> None:
        self.forget([array])
        self.note_read([array])
        super().point(array, base, offset)

    def alloc(self, s: Alloc) -> None:
        super().alloc(s)
        if s.fill is not None:
            self.fills[s.array] = self.value(s.fill)

    def load(self, s: Load) -> None:
        indices = self.each(s.indices)
        value = self.recall(s.array, indices)
        if value is None:
            value = self.b.load(self.value(s.array), indices)
            self.remember(s.array, indices, value)
            self.note_read(self.aliases.closure([s.array]) - {s.array})
            _drop_near(indices, (block.unread.get(s.array) for block in self.blocks))
        self.bind([s.result], [value])

    def store(self, s: Store) -> None:
        indices, value = self.each(s.indices), self.value(s.value)
        if not s.contested and s.array not in self.fills and self.recall(s.array, indices) == value:
            return
        self.b.store(self.value(s.array), indices, value, s.contested)
        self.forget(self.aliases.closure([s.array]) - {s.array})
        self.fills.pop(s.array, None)
        _drop_near(indices, (block.elements.get(s.array) for block in self.blocks))
        if not s.contested:
            self.remember(s.array, indices, value)
            unread = self.blocks[-1].unread.setdefault(s.array, {})
            if indices in unread:
                self.b.statements.remove(unread[indices])
            _put(unread, indices, self.b.statements[-1])

    def accumulate(self, s: Accumulate) -> None:
        super().accumulate(s)
        self.forget(self.aliases.closure(s.arrays))
        self.note_read(self.aliases.closure(s.arrays))

    # Control flow

    def block(self, block: Block) -> Block:
        with self.nested():
            return super().block(block)

    def arm(self, block: Block, condition: Atom, holds: bool) -> Block:
        with self.nested():
            return super().arm(block, condition, holds)

    def check(self, s: Check) -> None:
        """Sizes that a check makes equal become one atom, so that their sweeps can merge."""
        sides = self.b.operands(self.value(s.condition), "eq")
        super().check(s)
        if sides and sides[0].dtype == INT64 and (gap := sides[0] - sides[1]).variables:
            newest = gap.variables[-1]
            factor = gap.coefficient(newest)
            if factor == 1 or factor == -1:
                same = {newest: newest - gap * factor}
                self.equal_sizes = {
                    v: a.substitute(same) for v, a in self.equal_sizes.items()
                } | same

    def branch(self, s: If) -> None:
        condition = self.b.decided(self.value(s.condition))
        if isinstance(condition, Const):
            super().branch(s)
            return
        yes, no = self.arm(s.then, condition, True), self.arm(s.otherwise, condition, False)
        body = yes.body + no.body
        if (
            all(map(is_speculatable, body))
            and arithmetic(body) <= _MOST_SPECULATED
            and all(isinstance(result, Var) for result in s.results)
        ):
            choices = zip(inline(self.b, yes, {}), inline(self.b, no, {}))
            self.bind(s.results, [self.b.select(condition, *pair) for pair in choices])
            return
        self.b.emit(If(condition, yes, no, self.fresh(s.results), span=self.b.span))
        for result, one, other in zip(s.results, yes.results, no.results):
            if one == other and _has_fixed_layout(result, s.results):
                self.bind([result], [one])

    def sweep(self, s: Sweep) -> None:
        extents = self.each(s.extents)
        if ZERO in extents:
            for fold in s.folds:
                self.bind(fold.results, self.each(fold.operator.neutral))
            return
        kept = [axis for axis, extent in enumerate(extents) if extent != 1]
        if not kept:
            self.run_points(s, [[ZERO] * len(extents)])
            return
        if len(kept) < len(extents):
            self.values.update(dict.fromkeys(s.indices, ZERO))
            indices = tuple(s.indices[axis] for axis in kept)
            s = replace(s, indices=indices, extents=tuple(s.extents[axis] for axis in kept))
        self.forget(self.aliases.closure(effects(s).writes))
        with self.nested():
            super().sweep(s)

    def run_points(self, s: Sweep, points: Iterable[Iterable[Atom]]) -> None:
        """Emit a sweep's body for each of its points, one at least, with no sweep around them."""
        running: dict[Any, tuple[Atom, ...]] = {}

        def combine(node: Any) -> tuple[Atom, ...]:
            values = self.each(node.values)
            if node in running:
                values = apply(self.b, self.operator(node.operator), running[node], values)
            running[node] = values
            return values

        for point in points:
            self.values.update(zip(s.indices, point))
            for statement in s.body.body:
                if isinstance(statement, Scan):
                    self.bind(statement.results, combine(statement))
                else:
                    self.splice(Block((statement,)))
            for fold in s.folds:
                self.bind(fold.results, combine(fold))

    def loop(self, s: Loop) -> None:
        trips = s.trips and self.value(s.trips)
        never_starts = s.condition is not None and self.value(
            s.initial[s.carried.index(s.condition)]
        ) == Const(False, s.condition.dtype)
        if never_starts or (trips is not None and self.b.facts.at_most(trips, ZERO)):
            self.bind(s.results, self.each(s.initial))
            return
        if trips == 1 and s.condition is None:
            self.bind([s.index, *s.carried], [ZERO, *self.each(s.initial)])
            self.bind(s.results, self.splice(s.body))
            return
        s = self.without_trivial_carries(s)
        self.forget(self.aliases.closure(effects(s).writes))
        with self.nested():
            super().loop(s)

    def without_trivial_carries(self, s: Loop) -> Loop:
        kept, counted = [], []
        sizes = {var for carried in s.carried for var in variables_of(carried)[1:]}
        for entry in zip(s.carried, s.initial, s.body.results, s.results):
            carried, initial, following, result = entry
            if carried is s.condition or not _has_fixed_layout(carried, s.carried):
                kept.append(entry)
            elif following is carried or following == initial:
                self.bind([carried], [self.value(initial)])
                self.values[result] = self.values[carried]
            elif carried not in sizes and (step := _step(s, carried, following)) is not None:
                assert s.trips and isinstance(initial, Atom) and isinstance(carried, Var)
                counted.append(alias(carried, initial + s.index * step))
                trips = self.b.op("max", self.value(s.trips), 0)
                self.values[result] = self.value(initial) + trips * self.value(step)
            else:
                kept.append(entry)
        if len(kept) == len(s.carried):
            return s
        carrieds, initials, followings, results = zip(*kept) if kept else ((),) * 4
        body = Block((*counted, *s.body.body), followings)
        return replace(s, carried=carrieds, initial=initials, body=body, results=results)


def _has_fixed_layout(binder: Binder, siblings: Sequence[Binder]) -> bool:
    return not any(var in siblings for var in variables_of(binder)[1:])


def _step(s: Loop, carried: Any, following: Any) -> Atom | None:
    """What each trip adds to a carried variable, if that is the same on every trip."""
    if s.condition or isinstance(carried, Array) or carried.dtype != INT64:
        return None
    step = following - carried
    return step if s.free.issuperset(step.variables) else None


def _put(table: dict[Indices, Any], indices: Indices, entry: Any) -> None:
    if len(table) >= _MOST_REMEMBERED:
        del table[next(iter(table))]
    table[indices] = entry


def _drop_near(indices: Indices, tables: Iterable[dict[Indices, Any] | None]) -> None:
    """Remove the entries for whatever may be this element."""
    for table in filter(None, tables):
        for other in [other for other in table if not _differ(indices, other)]:
            del table[other]


def _differ(first: Indices, second: Indices) -> bool:
    for one, other in zip(first, second):
        if one != other:
            low, high = (one - other).interval
            if low > 0 or high < 0:
                return True
    return False
