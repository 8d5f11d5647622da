"""Stencils in loops: one sweep a step, over two buffers that trade places.

`u[1:-1] = f(u)` must read the old `u`, so it computes a temporary and copies that back. Inside a
loop, the update can instead go to a second `u`, which the next trip reads. Nothing then keeps the
two sweeps apart, and fusion removes the temporary.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import add
from typing import Any

from arrkernel.ir import (
    FALSE,
    ZERO,
    Aliases,
    Array,
    Atom,
    Block,
    Const,
    Loop,
    Program,
    Rewriter,
    Stmt,
    Store,
    Sweep,
    dense_strides,
    effects,
    variable_like,
    walk,
)
from arrkernel.ir.facts import Facts
from arrkernel.ir.nodes import Indices
from arrkernel.optimise.cost import points
from arrkernel.optimise.decisions import Decision
from arrkernel.optimise.footprints import accesses, footprints, stay_apart

_LEAST_TRIPS = 3
_LEAST_POINTS = 256


@dataclass(frozen=True, eq=False)
class _Stencil:
    target: Array
    update: Sweep
    corner: Indices  # Of the box that the update writes.
    box: Indices
    has_fixed_border: bool


def swap_buffers(program: Program, decisions: list[Decision]) -> Program:
    loops = [s for s in walk(program.body) if isinstance(s, Loop) and points(s) >= _LEAST_TRIPS]
    aliases = Aliases(program) if loops else None
    plans = {s: found for s in loops if aliases and (found := _find_stencils(s, aliases))}
    for stencil in (stencil for found in plans.values() for stencil in found):
        span, reason = stencil.update.span, "two buffers trade places, so nothing is copied back"
        decisions.append(Decision(span, span, stencil.target.name, True, reason))
    return _Swapper(plans).program(program) if plans else program


def _find_stencils(loop: Loop, aliases: Aliases) -> list[_Stencil]:
    found: dict[Array, _Stencil] = {}
    writers: defaultdict[Array, list[Stmt]] = defaultdict(list)
    for s in loop.body.body:
        for array in effects(s).writes:
            writers[array].append(s)
    for s in loop.body.body:
        if not isinstance(s, Sweep) or len(effects(s).writes) != 1:
            continue
        (target,) = effects(s).writes
        is_swappable = (
            target in loop.free
            and target not in found
            and aliases.is_alone(target)
            and target.strides == dense_strides(target.shape, target.order)
            and points(s) >= max(_LEAST_POINTS, target.size.estimate() // 2)
            and all(loop.free.issuperset(extent.variables) for extent in s.extents)
        )
        if is_swappable and (place := _written_box(s, target)):
            temporaries = effects(s).reads - loop.free
            producers = [x for array in temporaries for x in writers.get(array, ())]
            if any(_reads_shifted(producer, s, target) for producer in producers):
                found[target] = _Stencil(target, s, *place, writers[target] == [s])
    return list(found.values())


def _written_box(s: Sweep, target: Array) -> tuple[Indices, Indices] | None:
    """The corner and the shape of what a sweep stores, last of all, and touches nothing beside."""
    *loads, store = accesses(s)[target]
    if store.block is not s.body or not isinstance(store.statement, Store):
        return None
    if any(load.writes or load.indices != store.indices for load in loads):
        return None
    axes = [at.variables for at in store.indices]
    if sorted(map(len, axes)) != [1] * len(s.indices) or {var for (var,) in axes} != {*s.indices}:
        return None
    corner = tuple(at - var for at, (var,) in zip(store.indices, axes))
    box = tuple(s.extents[s.indices.index(var)] for (var,) in axes)
    return (corner, box) if all(isinstance(at, Const) for at in corner) else None


def _reads_shifted(producer: Stmt, update: Sweep, target: Array) -> bool:
    """Whether the update cannot simply merge into the sweep that fills its temporary."""
    if not isinstance(producer, Sweep) or target not in accesses(producer):
        return False
    facts = Facts()
    both = [footprints(s, s.indices[0], target, facts) for s in (producer, update)]
    return not stay_apart(both[0], both[1], facts)


class _Swapper(Rewriter):
    """A target stands for the current buffer, and its stencil, as a key, for the other one."""

    def __init__(self, plans: dict[Loop, list[_Stencil]]) -> None:
        super().__init__()
        self.plans = plans
        self.updates = {x.update: x for found in plans.values() for x in found}
        self.redirected: dict[Array, Array] = {}

    def loop(self, s: Loop) -> None:
        if s not in self.plans:
            super().loop(s)
            return
        stencils = self.plans[s]
        homes = self.each([stencil.target for stencil in stencils])
        spares = [
            self.b.alloc(a.dtype, a.shape, order=a.order, name=f"{a.name}_next") for a in homes
        ]
        for stencil, home, spare in zip(stencils, homes, spares):
            if stencil.has_fixed_border:
                self.copy_whole([home], [spare])
        trips, span = s.trips and self.value(s.trips), self.b.span
        initial = (*self.each(s.initial), *homes, *spares, FALSE)
        with self.b.scope() as statements:
            counter = self.values[s.index] = self.b.counter(trips, s.index.name)
            carried: tuple[Any, ...] = (
                *self.fresh(s.carried),
                *map(variable_like, initial[len(s.carried) :]),
            )
            pairs = [*(x.target for x in stencils), *stencils]
            self.values.update(zip(pairs, carried[len(s.carried) :]))
            yielded = (
                *self.splice(s.body),
                *(self.values[key] for key in pairs),
                self.b.op("not", carried[-1]),
            )
        condition = s.condition and self.value(s.condition)
        results = (*self.fresh(s.results), *map(variable_like, initial[len(s.results) :]))
        body = Block(tuple(statements), yielded)
        self.b.emit(Loop(counter, trips, carried, initial, body, results, condition, span=span))
        is_odd: Any = results[-1]
        if trips is not None and condition is None:
            is_odd = self.b.op("eq", self.b.op("and", self.b.op("max", trips, 0), 1), 1)
        self.b.branch(is_odd, lambda: self.copy_whole(spares, homes))
        self.values.update(zip(pairs, homes))

    def store(self, s: Store) -> None:
        super().store(
            replace(s, array=self.redirected[s.array]) if s.array in self.redirected else s
        )

    def sweep(self, s: Sweep) -> None:
        if (stencil := self.updates.get(s)) is None:
            super().sweep(s)
            return
        old, new = self.values[stencil.target], self.values[stencil]
        self.redirected[stencil.target] = new
        super().sweep(s)
        del self.redirected[stencil.target]
        if not stencil.has_fixed_border:
            self.copy_border(old, new, stencil.corner, self.each(stencil.box))
        self.values[stencil.target], self.values[stencil] = new, old

    def copy_border(self, old: Array, new: Array, corner: Indices, interior: Indices) -> None:
        starts: list[Atom] = [ZERO] * len(corner)
        extents = list(old.shape)
        for axis, (low, size) in enumerate(zip(corner, interior)):
            for start, stop in ((ZERO, low), (low + size, old.shape[axis])):
                starts[axis], extents[axis] = start, stop - start
                self.copy(old, new, starts, extents)
            starts[axis], extents[axis] = low, size

    def copy_whole(self, sources: Sequence[Array], targets: Sequence[Array]) -> None:
        for source, target in zip(sources, targets):
            self.copy(source, target, [ZERO] * len(source.shape), source.shape)

    def copy(
        self, source: Array, target: Array, starts: Sequence[Atom], extents: Sequence[Atom]
    ) -> None:
        with self.b.sweep(extents) as sweep:
            at = list(map(add, starts, sweep.indices))
            self.b.store(target, at, self.b.load(source, at))
