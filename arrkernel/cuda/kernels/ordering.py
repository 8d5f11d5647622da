"""Sweeps whose points must seem to run in order.

Where a scatter repeats an index, the last write wins. So each store becomes a numbered proposal, an
atomic maximum finds the highest number for each element, and only that proposal is stored. The rare
sweep whose stores cannot be numbered in advance becomes a loop.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from arrkernel.cuda.kernels.kernel import Job
from arrkernel.cuda.kernels.rewrites import unflattened
from arrkernel.cuda.kernels.surveys import (
    Access,
    Origins,
    accesses,
    arrays_of,
    bound_inside,
    combinations,
    placed,
    repeats,
    with_bodies,
)
from arrkernel.ir import (
    INT32,
    INT64,
    ONE,
    TRUE,
    ZERO,
    Alloc,
    Array,
    Atom,
    Binder,
    Block,
    Builder,
    Const,
    Loop,
    Rewriter,
    Scan,
    Stmt,
    Store,
    Sweep,
    Var,
    apply,
    dense_strides,
    primitive,
    product,
    total,
)
from arrkernel.optimise.structure import alias, bodies, counters, with_blocks

_SPARSENESS = 16


class _Sequential(Rewriter):
    """Makes loops of one sweep, with its scans and folds as carried values."""

    def __init__(self, target: Sweep) -> None:
        super().__init__()
        self.target = target
        self.parts = combinations(target)
        self.totals: dict[Any, Sequence[Atom]] = {}
        self.b.span = target.span

    def nest(self, axis: int, state: Sequence[Any]) -> Sequence[Any]:
        s = self.target
        if axis < len(s.indices):

            def trip(index: Var, *carried: Atom) -> Sequence[Atom]:
                self.values[s.indices[axis]] = index
                return self.nest(axis + 1, carried)

            return self.b.loop(s.extents[axis], state, trip)
        values = iter(state)
        self.totals = {part: [next(values) for _ in part.results] for part in self.parts}
        self.splice(s.body)
        for fold in s.folds:
            self.combine(fold)
        return [value for part in self.parts for value in self.totals[part]]

    def combine(self, part: Any) -> Sequence[Atom]:
        operator = self.operator(part.operator)
        self.totals[part] = apply(self.b, operator, self.totals[part], self.each(part.values))
        return self.totals[part]

    def scan(self, s: Scan) -> None:
        if s in self.totals:
            self.bind(s.results, self.combine(s))
        else:
            super().scan(s)


def as_loops(sweep: Sweep) -> list[Stmt]:
    rewriter = _Sequential(sweep)
    final = rewriter.nest(0, [atom for part in rewriter.parts for atom in part.operator.neutral])
    results = zip(reversed(sweep.binds), reversed(final))
    return [*rewriter.b.statements, *(alias(v, atom) for v, atom in results if isinstance(v, Var))]


def settle_order(job: Job, statements: Sequence[Stmt]) -> tuple[Stmt, ...]:
    """Leave only sweeps whose points can run in any order, but for their scans and folds. A store
    stays `contested` only where all who contest it store the same value."""
    parts = (
        part for s in statements for part in (_settled(job, s) if isinstance(s, Sweep) else [s])
    )
    return tuple(with_bodies(part, partial(settle_order, job)) for part in parts)


def _settled(job: Job, sweep: Sweep) -> list[Stmt]:
    inside = bound_inside(sweep)
    if any(not inside.isdisjoint(scan.operator.free) for scan in sweep.scans):
        return as_loops(sweep)
    for array in dict.fromkeys(
        s.array for s in accesses(sweep) if isinstance(s, Store) and s.contested
    ):
        if array in inside:
            if Origins(sweep.body).of(array) <= inside:
                continue
            return as_loops(sweep)
        overlapping = job.aliases.closure([array])
        rivals = [s for s in accesses(sweep) if not overlapping.isdisjoint(arrays_of(s))]
        stores = [s for s in rivals if isinstance(s, Store) and s.contested and s.array is array]
        if _keep_apart(sweep, array, rivals):
            continue
        values = {store.value for store in stores}
        if stores == rivals and len(values) == 1 and inside.isdisjoint(stores[0].value.variables):
            continue
        if stores != rivals or (count := _slots(sweep, stores, inside)) is None:
            return as_loops(sweep)
        vote = _Vote(job, sweep, stores, inside, count)
        (proposing,) = vote.propose(sweep, ZERO)
        assert isinstance(proposing, Sweep)
        return [*vote.allocations(), *_settled(job, proposing), *vote.decision()]
    return [sweep]


def _keep_apart(sweep: Sweep, array: Array, rivals: Sequence[Access]) -> bool:
    """Whether each point has a part of the array to itself."""
    if any(arrays_of(s) != (array,) for s in rivals):
        return False
    axes = [set(indices) for indices in zip(*(s.indices for s in rivals))]
    return all({index} in axes for index in sweep.indices)


def _slots(s: Stmt, stores: Sequence[Store], varying: set[Binder]) -> Atom | None:
    """How many times a statement can run one of the stores, if that is the same for every point."""
    counts = [_slots(inner, stores, varying) for block in bodies(s) for inner in block.body]
    if s in stores or None in counts:
        return ONE if s in stores else None
    each, times = total(count for count in counts if count), repeats(s)
    if each == 0:
        return ZERO
    return None if times is None or not varying.isdisjoint(times.variables) else each * times


class _Vote:
    """`winners` has an element for each of the target's, on the `axes` where stores differ."""

    def __init__(
        self, job: Job, sweep: Sweep, stores: list[Store], varying: set[Binder], count: Atom
    ) -> None:
        self.stores, self.varying, self.count, self.first = stores, varying, count, stores[0]
        self.axes = [
            axis
            for axis, at in enumerate(self.first.indices)
            if not varying.isdisjoint(at.variables) or any(s.indices[axis] != at for s in stores)
        ]
        self.shape = [self.first.array.shape[axis] for axis in self.axes]
        size = product(self.shape)
        self.dtype = INT32 if job.sizes.is_narrow(count + size) else INT64
        self.is_certain = all(
            isinstance(outer, Sweep) or (isinstance(outer, Loop) and outer.condition is None)
            for s, around in placed(sweep)
            if s in stores
            for outer in around
        )
        # Then it is cheaper to clear just the winners that will be used, and to bid afterwards.
        self.is_sparse = job.sizes.estimate(size) > _SPARSENESS * job.sizes.estimate(count)
        self.nothing = Const(-1, self.dtype)
        self.places = Array("places", self.dtype, [count])
        self.values = Array("proposals", self.first.array.dtype, [count])
        self.winners = Array("winners", self.dtype, [size])

    def _builder(self, store: Store) -> Builder:
        b = Builder()
        b.span = store.span
        return b

    def allocations(self) -> list[Stmt]:
        span = self.first.span
        return [
            Alloc(self.places, None if self.is_certain else self.nothing, span=span),
            Alloc(self.values, span=span),
            Alloc(self.winners, None if self.is_sparse else self.nothing, span=span),
        ]

    def propose(self, s: Stmt, slot: Atom) -> list[Stmt]:
        """A statement with proposals for its stores, numbered from `slot`."""
        if isinstance(s, Store) and s in self.stores:
            b, steps = self._builder(s), dense_strides(self.shape)
            place = total(s.indices[axis] * step for axis, step in zip(self.axes, steps))
            b.store(self.places, [slot], b.cast(place, self.dtype))
            b.store(self.values, [slot], s.value)
            if self.is_sparse:
                b.store(self.winners, [place], self.nothing, contested=True)
            else:
                self._bid(b, slot, place)
            return b.statements
        inside = [inner for block in bodies(s) for inner in block.body]
        widths = {inner: _slots(inner, self.stores, self.varying) or ZERO for inner in inside}
        steps = dense_strides([extent for _, extent in counters(s)])
        turn = total(index * step for (index, _), step in zip(counters(s), steps))
        slot += turn * total(widths.values())
        blocks = []
        for block in bodies(s):
            body: list[Stmt] = []
            for inner in block.body:
                body += self.propose(inner, slot) if widths[inner] != 0 else [inner]
                slot += widths[inner]
            blocks.append(Block(tuple(body), block.results))
        return [with_blocks(s, blocks)]

    def decision(self) -> list[Stmt]:
        b = self._builder(self.first)
        for step in (self._bid, self._store) if self.is_sparse else (self._store,):
            with b.sweep([self.count]) as sweep:
                (slot,) = sweep.indices
                place = b.cast(b.load(self.places, [slot]), INT64)
                is_made = TRUE if self.is_certain else b.op("le", ZERO, place)
                b.branch(is_made, partial(step, b, slot, place))
        return b.statements

    def _bid(self, b: Builder, slot: Atom, place: Atom) -> None:
        highest = primitive("max", self.dtype)
        b.accumulate([self.winners], [place], highest, [b.cast(slot, self.dtype)])

    def _store(self, b: Builder, slot: Atom, place: Atom) -> None:
        def win() -> None:
            indices = dict(enumerate(self.first.indices))
            indices.update(zip(self.axes, unflattened(b, place, self.shape)))
            b.store(self.first.array, list(indices.values()), b.load(self.values, [slot]))

        b.branch(b.op("eq", b.load(self.winners, [place]), b.cast(slot, self.dtype)), win)
