"""Rewrites that leave the generator fewer cases: fills become sweeps, a scatter's last write is
found by a vote, and what cannot run in parallel becomes a loop."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from arrkernel.cuda.kernels.kernel import Job
from arrkernel.cuda.kernels.surveys import (
    Origins,
    accesses,
    arrays_of,
    bound_inside,
    combinations,
    edited,
    placed,
    repeats,
    with_bodies,
)
from arrkernel.ir import (
    INT32,
    INT64,
    ONE,
    ZERO,
    Accumulate,
    Aliases,
    Alloc,
    Array,
    Atom,
    Block,
    Builder,
    Const,
    Load,
    Loop,
    Op,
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


def fills_as_sweeps(statements: Sequence[Stmt]) -> tuple[Stmt, ...]:
    def edit(s: Stmt) -> Iterator[Stmt]:
        if not isinstance(s, Alloc) or s.fill is None:
            yield s
            return
        b, order = Builder(), s.array.order
        b.span = s.span
        with b.sweep([s.array.shape[axis] for axis in order]) as sweep:
            b.store(
                s.array, [sweep.indices[order.index(axis)] for axis in range(len(order))], s.fill
            )
        yield from (replace(s, fill=None), *b.statements)

    return edited(statements, edit)


def counts_fit(job: Job, updates: Sequence[tuple[Accumulate, Sequence[Stmt]]]) -> bool:
    """Whether accumulations, each with the statements around it, only count, and within int32."""
    times = [[repeats(outer) for outer in around] for _, around in updates]
    if any(None in each for each in times):
        return False
    is_counting = all(job.sizes.counts(s.operator.primitive, s.values[0]) for s, _ in updates)
    return is_counting and job.sizes.is_narrow(
        total(product(job.sizes.bound(count) for count in each if count) for each in times)
    )


def narrow_counts(job: Job, statements: tuple[Stmt, ...]) -> tuple[Stmt, ...]:
    """Keep a local int64 histogram of counts in int32, for which shared memory has an atomic."""
    statements = tuple(with_bodies(s, lambda body: narrow_counts(job, body)) for s in statements)
    for alloc in statements:
        if not (isinstance(alloc, Alloc) and alloc.fill == 0 and alloc.array.dtype == INT64):
            continue
        wide = alloc.array
        users = [pair for s in statements if wide in s.free for pair in placed(s)]
        updates = [(s, at) for s, at in users if isinstance(s, Accumulate) and s.arrays == (wide,)]
        is_only_counted = all(
            isinstance(s, Load) or bodies(s) or wide not in s.free or (s, at) in updates
            for s, at in users
        )
        is_alone = wide not in Origins(job.task.program.body).passed_on
        if updates and is_only_counted and is_alone and counts_fit(job, updates):
            statements = _narrowed(statements, alloc)
    return statements


def _narrowed(statements: Sequence[Stmt], alloc: Alloc) -> tuple[Stmt, ...]:
    wide = alloc.array
    narrow = Array(wide.name, INT32, wide.shape, wide.strides)

    def edit(s: Stmt) -> Iterator[Stmt]:
        value = Var("", INT32)
        if s is alloc:
            yield Alloc(narrow, Const(0, INT32), span=s.span)
        elif isinstance(s, Load) and s.array is wide:
            yield replace(s, result=value, array=narrow)
            yield Op(s.result, "cast", (value,), span=s.span)
        elif isinstance(s, Accumulate) and s.arrays == (wide,):
            yield Op(value, "cast", s.values, span=s.span)
            yield replace(s, arrays=(narrow,), operator=primitive("add", INT32), values=(value,))
        else:
            yield s

    return edited(statements, edit)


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
    result: list[Stmt] = []
    for s in statements:
        for part in _settled(job, s) if isinstance(s, Sweep) else [s]:
            result.append(with_bodies(part, lambda body: settle_order(job, body)))
    return tuple(result)


def _settled(job: Job, sweep: Sweep) -> list[Stmt]:
    inside = bound_inside(sweep)
    if any(not inside.isdisjoint(scan.operator.free) for scan in sweep.scans):
        return as_loops(sweep)
    contested = [s for s in accesses(sweep) if isinstance(s, Store) and s.contested]
    origins = Origins(sweep.body) if contested else None
    for store in contested:
        assert origins is not None
        aliases = Aliases(job.task.program)
        rivals = [
            s for s in accesses(sweep) if any(aliases.overlap(a, store.array) for a in arrays_of(s))
        ]
        stores = [
            s for s in rivals if isinstance(s, Store) and s.contested and s.array is store.array
        ]
        is_private = origins.of(store.array) <= inside
        is_apart = all(
            any(all(s.indices[axis] is index for s in stores) for axis in range(len(store.indices)))
            for index in sweep.indices
        )
        is_agreed = inside.isdisjoint(store.value.variables) and all(
            s.value == store.value for s in stores
        )
        if is_private or (
            store.array not in inside and stores == rivals and (is_apart or is_agreed)
        ):
            continue
        if (
            is_apart
            and all(arrays_of(s) == (store.array,) for s in rivals)
            and store.array not in inside
        ):
            continue
        width = _slots(sweep, stores, inside)
        if stores != rivals or store.array in inside or width is None:
            return as_loops(sweep)
        first, *later = _Vote(job, sweep, stores, inside, width).statements()
        return [*first, *_settled(job, later[0]), *later[1:]]
    return [sweep]


def _slots(s: Stmt, stores: Sequence[Store], varying: set) -> Atom | None:
    """How many times a statement can run one of the stores, if that is the same for every point."""
    counts = [_slots(inner, stores, varying) for block in bodies(s) for inner in block.body]
    if s in stores or None in counts:
        return ONE if s in stores else None
    each, times = total(count for count in counts if count), repeats(s)
    if each == 0:
        return ZERO
    return None if times is None or not varying.isdisjoint(times.variables) else each * times


class _Vote:
    """Each store becomes a numbered proposal. The highest number wins its element, and stores."""

    def __init__(
        self, job: Job, sweep: Sweep, stores: list[Store], varying: set, count: Atom
    ) -> None:
        self.sweep, self.stores, self.varying, self.count = sweep, stores, varying, count
        self.target = target = stores[0].array
        self.axes = [
            axis
            for axis, at in enumerate(stores[0].indices)
            if not varying.isdisjoint(at.variables) or any(s.indices[axis] != at for s in stores)
        ]
        self.shape = [target.shape[axis] for axis in self.axes]
        size = product(self.shape)
        self.dtype = INT32 if job.sizes.is_narrow(count + size) else INT64
        self.is_certain = all(
            isinstance(outer, Sweep) or (isinstance(outer, Loop) and outer.condition is None)
            for s, around in placed(sweep)
            if s in stores
            for outer in around
        )
        self.nothing = Const(-1, self.dtype)
        self.places = Array("places", self.dtype, [count])
        self.values = Array("proposals", target.dtype, [count])
        self.winners = Array("winners", self.dtype, [size])

    def statements(self) -> tuple[Any, ...]:
        b = Builder()
        b.span = self.stores[0].span
        b.emit(Alloc(self.places, None if self.is_certain else self.nothing, span=b.span))
        b.emit(Alloc(self.values, span=b.span))
        b.emit(Alloc(self.winners, span=b.span))
        allocs = tuple(b.statements)
        for step in (self.bid, self.store):
            with b.sweep([self.count]) as sweep:
                (slot,) = sweep.indices
                place = b.cast(b.load(self.places, [slot]), INT64)
                is_made = b.op("le", ZERO, ZERO if self.is_certain else place)
                b.branch(is_made, lambda step=step, slot=slot, place=place: step(b, slot, place))  # type: ignore[misc]
        return allocs, *self.propose(self.sweep, ZERO), *b.statements[len(allocs) :]

    def propose(self, s: Stmt, first: Atom) -> list[Stmt]:
        if isinstance(s, Store) and s in self.stores:
            b = Builder()
            b.span = s.span
            place = total(
                s.indices[a] * step for a, step in zip(self.axes, dense_strides(self.shape))
            )
            b.store(self.places, [first], b.cast(place, self.dtype))
            b.store(self.values, [first], s.value)
            b.store(self.winners, [place], self.nothing, contested=True)
            return b.statements
        widths = {
            inner: _slots(inner, self.stores, self.varying) or ZERO
            for k in bodies(s)
            for inner in k.body
        }
        steps = dense_strides([extent for _, extent in counters(s)])
        first += total(widths.values()) * total(
            i * step for (i, _), step in zip(counters(s), steps)
        )
        blocks = []
        for block in bodies(s):
            body: list[Stmt] = []
            for inner in block.body:
                body += self.propose(inner, first) if widths[inner] != 0 else [inner]
                first += widths[inner]
            blocks.append(Block(tuple(body), block.results))
        return [with_blocks(s, blocks)]

    def bid(self, b: Builder, slot: Atom, place: Atom) -> None:
        b.accumulate(
            [self.winners], [place], primitive("max", self.dtype), [b.cast(slot, self.dtype)]
        )

    def store(self, b: Builder, slot: Atom, place: Atom) -> None:
        def win() -> None:
            indices = dict(enumerate(self.stores[0].indices))
            indices.update(zip(self.axes, unflattened(b, place, self.shape)))
            b.store(self.target, list(indices.values()), b.load(self.values, [slot]))

        b.branch(b.op("eq", b.load(self.winners, [place]), b.cast(slot, self.dtype)), win)


def unflattened(b: Builder, flat: Atom, shape: Sequence[Atom]) -> list[Atom]:
    indices: list[Atom] = []
    for size in reversed(shape[1:]):
        flat, remainder = b.divmod(flat, size)
        indices.insert(0, remainder)
    return [flat, *indices][: len(shape)]
