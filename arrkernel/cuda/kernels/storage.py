"""Where the arrays that a kernel allocates live, and when two of them may share memory.

An array is in registers if each thread uses only its own elements; else in shared memory, whose
space is reused once an array is dead; else in global scratch. An allocation that a loop carries
into its next trip takes turns among a few buffers.
"""

from dataclasses import dataclass, field

from arrkernel.cuda.kernels.groups import VECTOR_BYTES, Group
from arrkernel.cuda.kernels.sizes import ceiling
from arrkernel.cuda.kernels.surveys import Origins
from arrkernel.ir import Aliases, Alloc, Array, Block, Loop, Program


@dataclass
class Arena:
    """The shared memory of each group of one kind."""

    name: str
    instances: int
    nbytes: int = 0
    places: dict[Array, range] = field(default_factory=dict)


class Storage:
    def __init__(self, program: Program, shared_budget: int) -> None:
        self.aliases = Aliases(program)
        self.origins = Origins(program.body)
        self.arenas: dict[Group, Arena] = {}
        self.holders: dict[Array, list[Array]] = {}  # The carried variables that may hold each.
        self._budget = shared_budget
        self._lives: dict[Array, range] = {}
        self._clock = 0
        self._survey(program.body, ())

    def _survey(self, block: Block, carried: tuple[Array, ...]) -> None:
        for s in block.body:
            start = self._clock = self._clock + 1
            if isinstance(s, Alloc):
                self._lives[s.array] = range(0)  # It needs no memory before its first use.
                self.holders[s.array] = [c for c in carried if s.array in self.origins.of(c)]
            own = tuple(c for c in s.carried if isinstance(c, Array)) if isinstance(s, Loop) else ()
            for inner in s.blocks:
                self._survey(inner, carried + own)
            for array in (*s.free, *own):
                for origin in self.origins.of(array) if isinstance(array, Array) else ():
                    if (life := self._lives.get(origin)) is not None:
                        first = min(life.start, start) if life else start
                        self._lives[origin] = range(first, self._clock + 1)

    def place(self, array: Array, nbytes: int, arena: Arena) -> int | None:
        """The lowest offset that is free for all of an array's life, if there is room."""
        nbytes = ceiling(nbytes, VECTOR_BYTES) * VECTOR_BYTES
        rivals = [at for a, at in arena.places.items() if _meet(self._lives[a], self._lives[array])]
        offset = 0
        for taken in sorted(rivals, key=lambda at: at.start):
            if offset + nbytes <= taken.start:
                break
            offset = max(offset, taken.stop)
        growth = max(offset + nbytes - arena.nbytes, 0)
        if growth * arena.instances > self._budget:
            return None
        self._budget -= growth * arena.instances
        arena.nbytes += growth
        arena.places[array] = range(offset, offset + nbytes)
        return offset

    def is_shared(self, array: Array) -> bool:
        return all(map(self._place_of, self.origins.of(array)))

    def is_local(self, array: Array) -> bool:
        return any(origin in self._lives for origin in self.origins.of(array))

    def may_meet(self, first: Array, second: Array, trips_apart: bool) -> bool:
        """Whether accesses through two variables may touch the same memory. If they are made in
        different trips of a loop, one allocation's buffer may have passed from one to the other."""
        if self.aliases.overlap(first, second):
            return True
        for a in self.origins.of(first):
            for b in self.origins.of(second):
                here, there = self._place_of(a), self._place_of(b)
                is_reused = here and there and here[0] is there[0] and _meet(here[1], there[1])
                if trips_apart if a is b else is_reused:
                    return True
        return False

    def _place_of(self, origin: Array) -> tuple[Arena, range] | None:
        homes = (arena for arena in self.arenas.values() if origin in arena.places)
        return next(((arena, arena.places[origin]) for arena in homes), None)


def _meet(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop
