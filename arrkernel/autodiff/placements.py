"""Where, in an array, the writes of a rectangular nest land, if its indices are linear."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from arrkernel.autodiff.emit import unflatten
from arrkernel.autodiff.nests import Write, is_known_outside
from arrkernel.ir import ONE, TRUE, ZERO, Array, Atom, Builder, Const, If, Var, product

_WIDE = 4  # An array is swept whole for a placement that covers this fraction of it.


@dataclass(frozen=True)
class Placement:
    """Each point of a box has one place in `array`. The box has an axis for each of the nest's
    counters that the place depends on, and those that ran backwards are `mirrored`."""

    array: Array  # Only its type matters.
    extents: dict[Var, Atom]  # In memory order.
    mirrored: frozenset[Var]
    offset: Atom
    indices: tuple[Atom, ...] | None  # None if only the offset is linear, as after a reshape.
    is_one_to_one: bool
    is_conditional: bool  # If so, places may lie outside the array.

    @staticmethod
    def of(b: Builder, write: Write, array: Array, values: Mapping[Any, Any]) -> Placement | None:
        """`values` gives new atoms for the variables from outside the nest."""
        nest, extents = write.around[0], write.extents

        def is_linear(atom: Atom) -> bool:
            steps = [atom.coefficient(counter) for counter in extents]
            return is_known_outside(nest, atom.substitute(dict.fromkeys(extents, ZERO)), *steps)

        indices, offset = write.statement.indices, array.offset(write.statement.indices)
        if not is_known_outside(nest, *extents.values()) or not is_linear(offset):
            return None
        has_indices = all(map(is_linear, indices))
        steps = {counter: offset.coefficient(counter).substitute(values) for counter in extents}
        used = {var for atom in (indices if has_indices else [offset]) for var in atom.variables}
        kept = sorted(filter(used.__contains__, extents), key=lambda v: -abs(steps[v].estimate()))
        box = {counter: extents[counter].substitute(values) for counter in kept}
        mirror = {v: box[v] - 1 - v for v in kept if steps[v].estimate() < 0}
        offset, *places = (atom.substitute({**values, **mirror}) for atom in (offset, *indices))
        return Placement(
            array.fresh(values),
            box,
            frozenset(mirror),
            offset,
            tuple(places) if has_indices else None,
            _are_spread(b, offset, box) or (has_indices and _have_own_dimensions(places, box)),
            any(isinstance(s, If) for s in write.around),
        )

    @property
    def size(self) -> Atom:
        return product(self.extents.values())

    @property
    def is_whole(self) -> bool:
        """Whether the box is just the array's elements, in some order."""
        if not (self.is_one_to_one and self.size == self.array.size):
            return False
        return not self.is_conditional or all(
            at == 0 or self.extents.get(at) == size  # type: ignore[call-overload]
            for at, size in zip(self.indices or [ONE], self.array.shape)
        )

    @property
    def can_be_gathered(self) -> bool:
        """Whether it pays to visit each element of the array, and ask which points land on it."""
        if self.indices is None or self.size.estimate() * _WIDE < self.array.size.estimate():
            return False
        return all(at.coefficient(v) in (0, 1, -1) for at in self.indices for v in self.extents)

    def reflect(self, point: Sequence[Atom]) -> list[Atom]:
        """A point of the box as the values of the nest's counters, or the other way round."""
        axes = zip(self.extents.items(), point)
        return [size - 1 - at if counter in self.mirrored else at for (counter, size), at in axes]

    def place(self, b: Builder, point: Sequence[Atom]) -> list[Atom]:
        values = dict(zip(self.extents, point))
        if self.indices is None:
            return unflatten(b, self.array, self.offset.substitute(values))
        return [at.substitute(values) for at in self.indices]

    def where_inside(self, b: Builder, point: Sequence[Atom], work: Callable[..., Any]) -> None:
        """Call `work(place)`, unless the nest could not have reached that place."""
        if self.indices is None:
            bounds = [(self.offset.substitute(dict(zip(self.extents, point))), self.array.size)]
        else:
            bounds = list(zip(self.place(b, point), self.array.shape))
        b.branch(_are_within(b, bounds), lambda: work(self.place(b, point)))

    @contextmanager
    def origins(self, b: Builder, place: Sequence[Atom]) -> Iterator[tuple[Any, list[Atom], Atom]]:
        """A sweep over the points that may land on a place, with each point and whether it does.
        The sweep has axes only if windows overlap, as in a convolution."""
        assert self.indices is not None
        unknown, solved = list(self.extents), []
        spares: list[Var] = []
        for at in self.indices:
            here = [counter for counter in unknown if counter in at.variables]
            solved.append(max(here, key=lambda v: self.extents[v].estimate(), default=None))
            spares += [counter for counter in here if counter is not solved[-1]]
            unknown = [counter for counter in unknown if counter not in here]
        with b.sweep([self.extents[counter] for counter in spares]) as sweep:
            point: dict[Var, Atom] = dict(zip(spares, sweep.indices))
            bounds: list[tuple[Atom, Atom]] = []
            for at, wanted, counter in zip(self.indices, place, solved):
                if counter is None:
                    bounds.append((wanted - at.substitute(point), ONE))
                    continue
                rest = at.substitute({**point, counter: ZERO})
                point[counter] = (wanted - rest) * at.coefficient(counter)
                bounds.append((point[counter], self.extents[counter]))
            yield sweep, [point[counter] for counter in self.extents], _are_within(b, bounds)


def _are_within(b: Builder, bounds: Sequence[tuple[Atom, Atom]]) -> Atom:
    inside: Atom = TRUE
    for at, size in bounds:
        shift = at.terms.get((), 0)  # Moved to the other side, so that equal tests look equal.
        inside = b.op("and", inside, b.op("le", Const(-shift), at - shift))
        inside = b.op("and", inside, b.op("lt", at - shift, size - shift))
    return inside


def _are_spread(b: Builder, offset: Atom, box: Mapping[Var, Atom]) -> bool:
    """Whether each axis steps past all that the faster ones reach, like the digits of a number."""
    reach: Atom = ZERO
    for counter in reversed(list(box)):
        step = offset.coefficient(counter)
        if not b.facts.below(reach, step):
            return False
        reach += step * (box[counter] - 1)
    return True


def _have_own_dimensions(indices: Sequence[Atom], box: Mapping[Var, Atom]) -> bool:
    alone = set()
    for at in indices:
        here = [var for var in at.variables if var in box]
        if len(here) == 1 and isinstance(at.coefficient(here[0]), Const):
            alone.add(here[0])
    return alone == set(box)
