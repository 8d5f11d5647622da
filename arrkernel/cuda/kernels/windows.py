"""The accesses of a sweep that can go through registers.

A *window* is what one point of a sweep touches of an array: an element, or a few neighbouring ones
such as a short row. A thread loads the windows of all its items first and stores them last, so its
accesses can be wide, and many are in flight at once.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from arrkernel.cuda.kernels.surveys import (
    MOST_UNROLLED_POINTS,
    Access,
    arrays_of,
    bound_inside,
    is_unrolled,
)
from arrkernel.ir import (
    ZERO,
    Accumulate,
    Aliases,
    Array,
    Atom,
    Block,
    Check,
    Const,
    Load,
    Op,
    Scan,
    Store,
    Sweep,
    Var,
    walk,
)
from arrkernel.ir.facts import Facts


@dataclass(frozen=True)
class Use:
    """An access, with its position in the body and the unrolled sweeps that it is in."""

    access: Access
    order: int
    unrolled: tuple[Sweep, ...]
    is_certain: bool
    follows_check: bool


@dataclass(eq=False)
class Window:
    """`width` elements from offset `start`, which grows by `step` along the sweep's last axis."""

    array: Array
    start: Atom
    step: Atom
    width: int
    places: dict[Use, Atom] = field(default_factory=dict)  # Where in the window each use falls.

    @property
    def nbytes(self) -> int:
        return self.width * self.array.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        return self.step == self.width

    @property
    def is_stored(self) -> bool:
        return any(isinstance(use.access, Store) for use in self.places)

    @property
    def is_loaded(self) -> bool:
        """Whether what the memory held matters: unless stores cover it before anything reads it."""
        loads = [use.order for use in self.places if isinstance(use.access, Load)]
        return len(self.covered(Store, min(loads, default=None))) < self.width

    def covered(self, kind: type | tuple[type, ...], before: int | None = None) -> set[int]:
        found: set[int] = set()
        for use, place in self.places.items():
            is_early = before is None or use.order < before
            if use.is_certain and is_early and isinstance(use.access, kind):
                found.update(_values(place, use.unrolled))
        return found


@dataclass(frozen=True)
class Windows:
    """`strays` are the accesses that are in no window, and that neighbouring points make at nearby
    addresses. Those are only coalesced if neighbouring points are in neighbouring threads."""

    found: tuple[Window, ...]
    strays: tuple[Access, ...]


def _values(place: Atom, unrolled: tuple[Sweep, ...]) -> Iterator[int]:
    indices = [index for sweep in unrolled for index in sweep.indices]
    ranges = [range(extent.interval[1]) for sweep in unrolled for extent in sweep.extents]
    for point in itertools.product(*ranges):
        yield place.substitute(dict(zip(indices, map(Const, point)))).interval[0]


def _uses(sweep: Sweep) -> list[Use]:
    found: list[Use] = []
    has_checked = False

    def visit(block: Block, unrolled: tuple[Sweep, ...], is_certain: bool) -> None:
        nonlocal has_checked
        for s in block.body:
            has_checked |= isinstance(s, Check)
            if isinstance(s, Load | Store | Accumulate):
                found.append(Use(s, len(found), unrolled, is_certain, has_checked))
            for inner in s.blocks:
                if isinstance(s, Sweep) and inner is s.body and is_unrolled(s):
                    visit(inner, (*unrolled, s), is_certain)
                else:
                    visit(inner, unrolled, False)

    visit(sweep.body, (), True)
    return found


def find_windows(sweep: Sweep, aliases: Aliases, facts: Facts) -> Windows:
    uses = _uses(sweep)
    inside = bound_inside(sweep.body)
    by_array: dict[Array, list[Use]] = {}
    for use in uses:
        for array in arrays_of(use.access):
            by_array.setdefault(array, []).append(use)
    windows: list[Window] = []
    with facts.scope():
        for inner in walk(sweep):
            if isinstance(inner, Sweep) and (inner is sweep or is_unrolled(inner)):
                for index, extent in zip(inner.indices, inner.extents):
                    facts.assume_within(index, extent)
        for array, own in by_array.items():
            if array not in inside:
                rivals = [use for a in aliases.closure([array]) for use in by_array.get(a, ())]
                candidates = _windows_of(array, own, sweep, inside, facts)
                windows += [window for window in candidates if _is_undisturbed(window, rivals)]
    housed = {use for window in windows for use in window.places}
    nearby = _following(sweep)
    strays = (
        use.access
        for use in uses
        if use not in housed
        and arrays_of(use.access)[0] not in inside
        and any(var in nearby for at in use.access.indices for var in at.variables)
    )
    return Windows(tuple(windows), tuple(strays))


def _following(sweep: Sweep) -> set[object]:
    """The variables that are likely to go up in step with the last index."""
    found: set[object] = {sweep.indices[-1]}
    for s in walk(sweep.body):
        if isinstance(s, Scan) or (isinstance(s, Op) and not found.isdisjoint(s.free)):
            found.update(s.binds)
    return found


def _windows_of(
    array: Array, uses: list[Use], sweep: Sweep, inside: set, facts: Facts
) -> list[Window]:
    last = sweep.indices[-1]
    offsets: dict[Use, tuple[Atom, Atom]] = {}  # The part that unrolled indices add is second.
    for use in uses:
        access = use.access
        if isinstance(access, Accumulate) or (isinstance(access, Store) and access.contested):
            continue
        offset = array.offset(access.indices)
        unrolled: dict[Var, Atom] = {i: ZERO for s in use.unrolled for i in s.indices}
        outer = offset.substitute(unrolled)
        is_regular = inside.isdisjoint(outer.variables) and set((offset - outer).variables) <= set(
            unrolled
        )
        is_safe = not use.follows_check or all(
            facts.non_negative(at) and facts.below(at, size)
            for at, size in zip(access.indices, array.shape)
        )
        if is_regular and is_safe and not set(outer.variables).isdisjoint(sweep.indices):
            offsets[use] = outer, offset - outer

    wide: dict[Atom, Window] = {}
    for use, (outer, inner) in offsets.items():
        step = outer.coefficient(last)
        if isinstance(step, Const) and 1 < step.value <= MOST_UNROLLED_POINTS:
            shift = outer.terms.get((), 0) % step.value
            if all(0 <= place < step.value for place in _values(inner + shift, use.unrolled)):
                empty = Window(array, outer - shift, step, step.value)
                wide.setdefault(empty.start, empty).places[use] = inner + shift
    windows = [window for window in wide.values() if _is_covered(window)]
    housed = {use for window in windows for use in window.places}
    single: dict[Atom, Window] = {}
    for use, (outer, inner) in offsets.items():
        if use not in housed and inner == 0:
            empty = Window(array, outer, outer.coefficient(last), 1)
            single.setdefault(outer, empty).places[use] = ZERO
    return windows + [window for window in single.values() if _is_covered(window)]


def _is_covered(window: Window) -> bool:
    """Whether all of a window is in bounds, worth moving, and this point's own to write back."""
    covered = window.covered((Load, Store))
    if window.is_stored:  # An element that this point only reads, its neighbour may read too.
        stores = (item for item in window.places.items() if isinstance(item[0].access, Store))
        written = {at for use, place in stores for at in _values(place, use.unrolled)}
        return len(covered) == len(written) == window.width
    return {0, window.width - 1} <= covered and 2 * len(covered) >= window.width


def _is_undisturbed(window: Window, rivals: list[Use]) -> bool:
    """Whether no other access could tell that the window is loaded early and stored late."""
    last = max(use.order for use in window.places)
    stores = [use.order for use in window.places if isinstance(use.access, Store)]
    for rival in rivals:
        if rival in window.places:
            continue
        if isinstance(rival.access, Load):
            is_harmless = not stores or (rival.order < min(stores) and rival.is_certain)
        else:
            is_harmless = not stores and rival.order > last
        if not (is_harmless or all(_differ(rival.access, use.access) for use in window.places)):
            return False
    return True


def _differ(first: Access, second: Access) -> bool:
    gaps = (a - b for a, b in zip(first.indices, second.indices))
    return arrays_of(first) == arrays_of(second) and any(
        isinstance(gap, Const) and gap != 0 for gap in gaps
    )
