"""A loop's tape: arrays with one slot for each trip, which the reversed loop reads back."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from arrkernel.autodiff.windows import Window, whole
from arrkernel.ir import Array, Atom, Builder, Loop, Stmt, Var


class Tape:
    """Each `keep` emits the saving of something, and returns what emits its reading back.

    Make the tape just before the loop: variables older than it are the same on every trip.
    """

    def __init__(self, b: Builder, loop: Loop, trips: Atom) -> None:
        self.b, self.loop, self.trips = b, loop, trips
        self.allocations: list[Stmt] = []  # They go in front of the loop.
        self.sources: dict[Array, Array | None] = {}  # For each array, what it has windows of.
        self.snapshots: dict[Array, Array] = {}  # Likewise. They have a slot for the end, too.
        self.trip: Atom = Var("")  # The slot that is being written or read.
        self._birth = self.trip.serial

    def is_steady(self, *atoms: Atom) -> bool:
        return all(var.serial < self._birth for atom in atoms for var in atom.variables)

    def _allocate(
        self, like: Atom | Array, shape: Sequence[Atom], order: Sequence[int], spare: int = 0
    ) -> Array:
        name = getattr(like, "name", "")
        with self.b.scope() as statements:
            array = self.b.alloc(
                like.dtype,
                [self.trips + spare, *shape],
                order=[0, *(axis + 1 for axis in order)],
                name=f"{name}_tape" if name else "tape",
            )
        self.allocations += statements
        self.sources[array] = None
        return array

    def keep(self, value: Atom) -> Callable[[], Atom]:
        written = self.trip
        if self.is_steady(*(var for var in value.variables if var is not written)):
            return lambda: value.substitute({written: self.trip})
        array = self._allocate(value, (), ())
        self.b.store(array, [written], value)

        def recall() -> Atom:
            found = self.b.load(array, [self.trip])
            assert isinstance(found, Var)
            found.name = getattr(value, "name", "")
            return found

        return recall

    def keep_window(self, memory: Array, window: Window, spare: int = 0) -> Callable[[Array], None]:
        """The window lies within `memory`. It is read back into any array of the same shape."""
        capacity = [
            width if self.is_steady(width) else size
            for width, size in zip(window.widths, memory.shape)
        ]
        array = self._allocate(memory, capacity, memory.order, spare)
        self.sources[array] = memory
        window.save(self.b, memory, array, [self.trip])
        parts = {atom: self.keep(atom) for atom in (*window.starts, *window.widths)}

        def restore(target: Array) -> None:
            window.mapped(lambda atom: parts[atom]()).restore(self.b, target, array, [self.trip])

        return restore

    def keep_snapshot(self, memory: Array) -> Callable[[Array], None]:
        """Call it before the trip does anything else."""
        older = set(self.sources)
        restore = self.keep_window(memory, whole(memory), spare=1)
        self.snapshots |= {array: memory for array in self.sources if array not in older}
        return restore
