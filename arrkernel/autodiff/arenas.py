"""Arrays whose sharing of memory matters, as in `y = a if c else b; y *= 2; return a.sum()`.

A *family* is all the names that may reach some memory. Its arrays are laid end to end in one flat
array, the *arena*, and each name becomes an integer: where in the arena it points. An allocation in
a loop has a few slots there, and takes one to which no carried name points.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Any

from arrkernel.autodiff.errors import GradientError
from arrkernel.autodiff.nests import bodies, pointer_sources
from arrkernel.errors import Span
from arrkernel.ir import (
    ZERO,
    Accumulate,
    Alloc,
    Array,
    Atom,
    Block,
    Builder,
    If,
    Load,
    Loop,
    Rewriter,
    Stmt,
    Store,
    Sweep,
    Term,
    Var,
    View,
    dense_strides,
    walk,
)
from arrkernel.library.memory import points


@dataclass(frozen=True)
class _Family:
    names: set[Array]
    outer: list[Array]  # Those from outside the block that has the arena.
    starts: dict[Array, Atom]  # Of each array that has memory of its own.
    slots: dict[Array, int]
    arena: Array


def in_arenas(
    b: Builder, block: Block, entangled: Mapping[Array, Span | None], private: Collection[Array]
) -> Block:
    links = [pair for s in walk(block) for pair in _assignments(s) if isinstance(pair[0], Array)]
    homes: dict[Block, list[_Family]] = {}
    placed: set[Array] = set()
    for array, span in entangled.items():
        if array not in placed:
            names = {array}
            while (
                wider := {x for pair in links if not names.isdisjoint(pair) for x in pair} - names
            ):
                names |= wider
            placed |= names
            home = _home(block, names)
            homes.setdefault(home, []).append(_family(home, names, span))
    return _Addresser(b, homes, private).block(block)


def _assignments(s: Stmt) -> list[tuple[Any, Any]]:
    if isinstance(s, View):
        return [(s.array, s.base)]
    sources = [body.results for body in bodies(s)]
    sources += [s.initial, s.carried] if isinstance(s, Loop) else []
    return [pair for values in sources for pair in zip(s.binds, values)]


def _home(block: Block, names: set[Array]) -> Block:
    """Each point of a sweep needs an arena of its own."""
    for s in reversed(list(walk(block))):
        if isinstance(s, Sweep) and names <= {each for x in walk(s) for each in _names(x)}:
            return s.body
    return block


def _names(s: Any) -> Sequence[Any]:
    return (*s.binds, *s.carried) if isinstance(s, Loop) else s.binds


def _family(home: Block, names: set[Array], span: Span | None) -> _Family:
    statements = list(walk(home))
    passed = dict.fromkeys(array for s in statements for array in pointer_sources(s))
    outer = [array for array in passed if array in names and array in home.free]
    own = [s.array for s in statements if isinstance(s, Alloc) and s.array in names]
    slots = dict.fromkeys((*outer, *own), 1)
    swept = False
    for s in statements:
        for x in walk(s) if isinstance(s, Sweep | Loop) else ():
            if isinstance(x, Alloc) and x.array in names:
                swept |= isinstance(s, Sweep)
                slots[x.array] += len(names.intersection(getattr(s, "carried", ())))
    if (
        swept
        or any(not home.free.issuperset(array.size.variables) for array in own)
        or any(array.strides != dense_strides(array.shape, array.order) for array in outer)
    ):
        raise GradientError(
            "this writes to an array that a loop or a branch has given a second name, and the other"
            " name is used later; give one of the two a copy of its own",
            span,
        )
    starts, size = {}, ZERO
    for array in (*outer, *own):
        starts[array], size = size, size + array.size * slots[array]  # type: ignore[assignment]
    first = next(iter(starts))
    return _Family(names, outer, dict(starts), slots, Array(first.name, first.dtype, [size]))


class _Addresser(Rewriter):
    def __init__(
        self, b: Builder, homes: Mapping[Block, list[_Family]], private: Collection[Array]
    ) -> None:
        super().__init__(b)
        self.homes, self.private = homes, private
        self.families = {name: f for found in homes.values() for f in found for name in f.names}
        self.pointers = {name: Var(name.name) for name in self.families}
        self.carried: list[Any] = []  # By the enclosing loops.

    def address(self, array: Array, indices: Sequence[Atom]) -> tuple[Any, Any]:
        """An access, in old terms, as one to the arena."""
        if array not in self.families:
            return array, indices
        return self.families[array].arena, (self.pointers[array] + array.offset(indices),)

    def pointed(self, values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(self.pointers.get(value, value) for value in values)

    def fill(self, array: Array, value_at: Any) -> None:
        arena, typed = self.value(self.families[array].arena), array.fresh(self.values)
        with points(self.b, typed.shape, typed.order) as at:
            self.b.store(arena, [self.value(self.pointers[array]) + typed.offset(at)], value_at(at))

    def splice(self, block: Block) -> tuple[Any, ...]:
        for family in self.homes.get(block, ()):
            super().alloc(Alloc(family.arena))
            self.values |= {self.pointers[a]: self.value(at) for a, at in family.starts.items()}
            for array in family.outer:
                self.fill(array, lambda at, array=array: self.b.load(array, at))
        results = super().splice(block)
        for family in self.homes.get(block, ()):
            for array in (array for array in family.outer if array not in self.private):
                with points(self.b, array.shape, array.order) as at:
                    place = [family.starts[array] + array.offset(at)]
                    self.b.store(array, at, self.b.load(self.value(family.arena), place))
        return results

    def alloc(self, s: Alloc) -> None:
        if s.array not in self.families:
            super().alloc(s)
            return
        family = self.families[s.array]
        size, place = self.value(s.array.size), self.value(family.starts[s.array])
        taken = [
            Term(self.b, self.value(self.pointers[x])) for x in self.carried if x in family.names
        ]
        free = place
        for slot in range(1, family.slots[s.array]):
            start = place + (slot - 1) * size
            is_taken = reduce(or_, ((at >= start) & (at < start + size) for at in taken))
            free = (is_taken & Term(self.b, free).eq(start)).select(start + size, free).atom
        self.values[self.pointers[s.array]] = free
        if s.fill is not None:
            self.fill(s.array, lambda at: self.value(s.fill))

    def view(self, s: View) -> None:
        if s.array in self.families:
            self.values[self.pointers[s.array]] = self.value(self.pointers[s.base] + s.offset)
        else:
            super().view(s)

    def load(self, s: Load) -> None:
        super().load(Load(s.result, *self.address(s.array, s.indices)))

    def store(self, s: Store) -> None:
        super().store(Store(*self.address(s.array, s.indices), s.value, s.contested))

    def accumulate(self, s: Accumulate) -> None:
        array, indices = self.address(s.arrays[0], s.indices)
        super().accumulate(replace(s, arrays=(array, *s.arrays[1:]), indices=indices))

    def loop(self, s: Loop) -> None:
        fields = {
            name: self.pointed(getattr(s, name)) for name in ("carried", "initial", "results")
        }
        outer, self.carried = self.carried, [*self.carried, *s.carried]
        super().loop(replace(s, body=Block(s.body.body, self.pointed(s.body.results)), **fields))  # type: ignore[arg-type]
        self.carried = outer

    def branch(self, s: If) -> None:
        then, otherwise = (Block(arm.body, self.pointed(arm.results)) for arm in bodies(s))
        super().branch(If(s.condition, then, otherwise, self.pointed(s.results)))
