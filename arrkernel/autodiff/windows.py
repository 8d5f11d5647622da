"""The part of an array that a statement may overwrite, and saving and restoring just that."""

from collections.abc import Callable, Collection, Iterator, Sequence
from operator import add
from typing import Any, NamedTuple

from arrkernel.autodiff.nests import counters, is_known_outside, loads, writes
from arrkernel.ir import ZERO, Array, Atom, Builder, Const, Load, Loop, Stmt, Store, Var, product
from arrkernel.library.memory import points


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
        found = (_range(w.statement.indices[dimension], w.extents) for w in writes(s)[array])
        ranges = [each if each and is_known_outside(s, *each) else None for each in found]
        low, high = _hull(ranges) or (ZERO, size - 1)
        starts.append(low)
        widths.append(high - low + 1)
    return Window(tuple(starts), tuple(widths))


def is_read_when_final(s: Loop, array: Array, cleared: Collection[Load] = ()) -> bool:
    """Whether a loop reads only such elements of an array as it will not write again.

    That is so if its trips write one slice after another, and each reads only earlier slices, or
    its own when that is finished, or finished as far as it reads. The `cleared` loads are known
    to be harmless.
    """
    stores = [write.statement for write in writes(s)[array]]
    if not all(isinstance(store, Store) for store in stores):
        return False
    *_, last = writers = [k for k, x in enumerate(s.body.body) if array in writes(x)]
    for dimension, at in enumerate(stores[0].indices):
        step = at.coefficient(s.index)
        is_slice = step in (1, -1) and is_known_outside(s, at - step * s.index)
        if is_slice and all(store.indices[dimension] == at for store in stores):
            break
    else:
        return False
    for position, x in enumerate(s.body.body):
        lags = {}
        for load, extents in _loads_of(array, x, {}):
            reach = _range(load.indices[dimension], extents)
            lag = Const(1) if load in cleared else reach and (at - reach[step == 1]) * step
            if not isinstance(lag, Const) or lag.value < 0:
                return False
            lags[load] = lag.value
        if 0 in lags.values() and position <= last:
            earlier = [load for load, lag in lags.items() if lag]
            is_nested = isinstance(x, Loop) and writers == [position]
            if not (is_nested and is_read_when_final(x, array, earlier)):  # type: ignore[arg-type]
                return False
    return True


def _loads_of(array: Array, s: Stmt, extents: dict[Var, Atom]) -> Iterator[Any]:
    if isinstance(s, Load) and s.array is array:
        yield s, extents
    for block in s.blocks if array in loads(s) else ():
        for inner in block.body:
            yield from _loads_of(array, inner, extents | dict(counters(s)))


def _range(at: Atom, extents: dict[Var, Atom]) -> tuple[Atom, Atom] | None:
    """The least and the greatest value of an index, over some counters."""
    ends = [at, at]
    for counter, extent in reversed(extents.items()):
        for side, end in enumerate(ends):
            step = end.coefficient(counter)
            if not isinstance(step, Const):
                return None
            ends[side] = end.substitute({counter: extent - 1 if (step.value > 0) == side else ZERO})
    return ends[0], ends[1]


def _hull(ranges: Sequence[tuple[Atom, Atom] | None]) -> tuple[Atom, Atom] | None:
    ends = []
    for side, extreme in enumerate((min, max)):
        found = [each[side] for each in ranges if each]
        gaps = [end - found[0] for end in found]
        if len(found) < len(ranges) or any(gap.variables for gap in gaps):
            return None
        ends.append(found[0] + extreme(gap.estimate() for gap in gaps))
    return ends[0], ends[1]
