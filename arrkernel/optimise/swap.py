"""Stencils in loops: one sweep a step, over two buffers that trade places.

`u[1:-1] = f(u)` must read the old `u`, so it computes a temporary and copies that back. Inside a
loop, the temporary can instead be the interior of a second `u`, which the next trip reads.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import add
from typing import Any

from arrkernel.ir import (
    FALSE,
    ZERO,
    Aliases,
    Alloc,
    Array,
    Atom,
    Block,
    Const,
    Load,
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


@dataclass(frozen=True)
class _Stencil:
    target: Array
    temporary: Array
    copy: Sweep
    corner: tuple[Atom, ...]  # Where the temporary lands in the target.
    has_fixed_border: bool


def swap_buffers(program: Program, decisions: list[Decision]) -> Program:
    loops = [s for s in walk(program.body) if isinstance(s, Loop) and points(s) >= _LEAST_TRIPS]
    aliases = Aliases(program) if loops else None
    plans = {s: found for s in loops if aliases and (found := _find_stencils(s, aliases))}
    for stencil in (stencil for found in plans.values() for stencil in found):
        span, reason = stencil.copy.span, "two buffers trade places, so nothing is copied back"
        decisions.append(Decision(span, span, stencil.target.name, True, reason))
    return _Swapper(plans).program(program) if plans else program


def _find_stencils(loop: Loop, aliases: Aliases) -> list[_Stencil]:
    found: dict[Array, _Stencil] = {}
    unfilled = {s.array for s in loop.body.body if isinstance(s, Alloc) and s.fill is None}
    for s in loop.body.body:
        match s:
            case Sweep(body=Block((Load() as load, Store() as store)), folds=()):
                target, temporary = store.array, load.array
            case _:
                continue
        if store.value is not load.result or len(store.indices) != len(load.indices):
            continue
        corner = tuple(to - at for to, at in zip(store.indices, load.indices))
        users = [other for other in loop.body.body if temporary in other.free]
        is_candidate = (
            target in loop.free
            and target not in found
            and temporary not in loop.body.results
            and all(aliases.is_alone(array) for array in (target, temporary))
            and target.strides == dense_strides(target.shape, target.order)
            and all(isinstance(at, Const) for at in corner)
            and accesses(s)[temporary][0].covers(temporary.shape, load.indices)
            and all(loop.free.issuperset(size.variables) for size in temporary.shape)
            and _LEAST_POINTS <= points(s) >= target.size.estimate() / 2
            and temporary in unfilled
            and users[-1] is s
            and not any(temporary in effects(other).writes for other in users[1:])
            and _is_shifted_read(users[0], s, target, temporary)
        )  # fmt: skip
        if is_candidate:
            writers = [other for other in loop.body.body if target in effects(other).writes]
            found[target] = _Stencil(target, temporary, s, corner, writers == [s])
    return list(found.values())


def _is_shifted_read(producer: Stmt, copy: Sweep, target: Array, temporary: Array) -> bool:
    """Whether the copy cannot simply merge into the sweep that fills the temporary."""
    if not isinstance(producer, Sweep) or target not in accesses(producer):
        return False
    if not all(isinstance(access.statement, Store) for access in accesses(producer)[temporary]):
        return False
    facts = Facts()
    both = [footprints(s, s.indices[0], target, facts) for s in (producer, copy)]
    return not stay_apart(both[0], both[1], facts)


class _Swapper(Rewriter):
    def __init__(self, plans: dict[Loop, list[_Stencil]]) -> None:
        super().__init__()
        self.plans = plans
        self.stencils = {x.temporary: x for found in plans.values() for x in found}
        self.copies = {stencil.copy: stencil for stencil in self.stencils.values()}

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
            pairs = [x.target for x in stencils] + [x.temporary for x in stencils]
            self.values.update(zip(pairs, carried[len(s.carried) :]))
            yielded = (*self.splice(s.body), *self.each(pairs), self.b.op("not", carried[-1]))
        condition = s.condition and self.value(s.condition)
        results = (*self.fresh(s.results), *map(variable_like, initial[len(s.results) :]))
        body = Block(tuple(statements), yielded)
        self.b.emit(Loop(counter, trips, carried, initial, body, results, condition, span=span))
        is_odd: Any = results[-1]
        if trips is not None and condition is None:
            is_odd = self.b.op("eq", self.b.op("and", self.b.op("max", trips, 0), 1), 1)
        self.b.branch(is_odd, lambda: self.copy_whole(spares, homes))
        self.values.update(zip(pairs, homes))

    def alloc(self, s: Alloc) -> None:
        if s.array not in self.stencils:
            super().alloc(s)

    def statement(self, statement: Stmt) -> None:
        if isinstance(statement, Load | Store) and statement.array in self.stencils:
            corner = self.stencils[statement.array].corner
            statement = replace(statement, indices=tuple(map(add, statement.indices, corner)))
        super().statement(statement)

    def sweep(self, s: Sweep) -> None:
        if (stencil := self.copies.get(s)) is None:
            super().sweep(s)
            return
        old, new = self.value(stencil.target), self.value(stencil.temporary)
        if not stencil.has_fixed_border:
            self.copy_border(old, new, stencil.corner, self.each(stencil.temporary.shape))
        self.values[stencil.target], self.values[stencil.temporary] = new, old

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
