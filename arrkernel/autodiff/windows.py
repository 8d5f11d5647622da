"""The part of an array that a statement may overwrite, and saving and restoring just that."""

from collections.abc import Callable, Sequence
from operator import add
from typing import NamedTuple

from arrkernel.autodiff.emit import points
from arrkernel.autodiff.nests import Write, is_known_outside, writes
from arrkernel.ir import ZERO, Array, Atom, Builder, Const, Stmt, product


class Window(NamedTuple):
    starts: tuple[Atom, ...]
    widths: tuple[Atom, ...]

    @property
    def size(self) -> Atom:
        return product(self.widths)

    def mapped(self, change: Callable[[Atom], Atom]) -> "Window":
        return Window(tuple(map(change, self.starts)), tuple(map(change, self.widths)))

    def shifted(self, indices: Sequence[Atom]) -> list[Atom]:
        return [*map(add, self.starts, indices)]

    def within(self, b: Builder, shape: Sequence[Atom]) -> "Window":
        """A statement that does nothing, or is about to fail a check, may point anywhere."""
        widths = [b.op("min", b.op("max", w, 0), size) for w, size in zip(self.widths, shape)]
        starts = [
            b.op("min", b.op("max", start, 0), size - width)
            for start, width, size in zip(self.starts, widths, shape)
        ]
        return Window(tuple(starts), tuple(widths))

    def save(self, b: Builder, array: Array, store: Array, slot: Sequence[Atom] = ()) -> None:
        with points(b, self.widths, array.order) as at:
            b.store(store, [*slot, *at], b.load(array, self.shifted(at)))

    def restore(self, b: Builder, array: Array, store: Array, slot: Sequence[Atom] = ()) -> None:
        with points(b, self.widths, array.order) as at:
            b.store(array, self.shifted(at), b.load(store, [*slot, *at]))


def whole(array: Array) -> Window:
    return Window((ZERO,) * len(array.shape), array.shape)


def window_of(s: Stmt, array: Array) -> Window:
    """A box around every element that `s` may write, in terms of what is known before it runs."""
    starts, widths = [], []
    for dimension, size in enumerate(array.shape):
        ranges = [_range(s, write, dimension) for write in writes(s)[array]]
        low, high = _hull(ranges) or (ZERO, size - 1)
        starts.append(low)
        widths.append(high - low + 1)
    return Window(tuple(starts), tuple(widths))


def _range(s: Stmt, write: Write, dimension: int) -> tuple[Atom, Atom] | None:
    ends = [write.statement.indices[dimension]] * 2
    for counter, extent in reversed(write.extents.items()):
        for side, end in enumerate(ends):
            step = end.coefficient(counter)
            if not isinstance(step, Const):
                return None
            ends[side] = end.substitute({counter: extent - 1 if (step.value > 0) == side else ZERO})
    return (ends[0], ends[1]) if is_known_outside(s, *ends) else None


def _hull(ranges: Sequence[tuple[Atom, Atom] | None]) -> tuple[Atom, Atom] | None:
    ends = []
    for side, extreme in enumerate((min, max)):
        found = [each[side] for each in ranges if each]
        gaps = [end - found[0] for end in found]
        if len(found) < len(ranges) or any(gap.variables for gap in gaps):
            return None
        ends.append(found[0] + extreme(gap.estimate() for gap in gaps))
    return ends[0], ends[1]
