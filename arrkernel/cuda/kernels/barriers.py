"""Where a group needs a barrier: only between accesses of two threads to what may be one element,
one of them a write."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from arrkernel.cuda.kernels.storage import Storage
from arrkernel.ir import Array, Binder

LEADER = "the group's first thread"


@dataclass(frozen=True)
class Touch:
    """Two touches of one array with equal `owner`s, other than None, give each element to the same
    thread, for as long as the `variables` keep their values."""

    array: Array
    is_write: bool
    owner: Hashable = None
    variables: frozenset[Binder] = frozenset()
    is_from_earlier_trip: bool = False


class _Head(list[Touch]):
    """What a loop's body may touch before its first barrier."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


class Barriers:
    """`pending` has the touches that no barrier has yet followed, on some path to here, and the
    heads of the loops whose tops can be reached with no barrier."""

    def __init__(self, storage: Storage, emit: Callable[[], None]) -> None:
        self.pending: set[Touch | _Head] = set()
        self._storage = storage
        self._emit = emit

    def before(self, touches: Iterable[Touch]) -> None:
        """Call before a statement with all that it touches."""
        touches = list(touches)
        if self._conflicts(touches):
            self.sync()
        for head in self.pending:
            if isinstance(head, _Head):
                head += touches
        self.pending.update(touches)

    def sync(self) -> None:
        self._emit()
        self.passed()

    def passed(self) -> None:
        """Call after a primitive that has a barrier in it."""
        self.pending = set()

    @contextmanager
    def loop(self, changing: set[Binder]) -> Iterator[None]:
        """Around a loop's body, in which the `changing` variables are bound."""
        entering, head = set(self.pending), _Head()
        self.pending.add(head)
        yield

        def aged(touch: Touch) -> Touch:
            is_stable = touch.array not in changing and changing.isdisjoint(touch.variables)
            return replace(
                touch, owner=touch.owner if is_stable else None, is_from_earlier_trip=True
            )

        self.pending = {
            aged(touch) for touch in self.pending - entering if isinstance(touch, Touch)
        }
        if self._conflicts(head):
            self.sync()
        self.pending |= entering

    def sync_if(self, matters: Callable[[Array], bool]) -> None:
        if any(isinstance(touch, Touch) and matters(touch.array) for touch in self.pending):
            self.sync()

    def _conflicts(self, touches: list[Touch]) -> bool:
        return any(
            (old.is_write or new.is_write)
            and not (old.owner and old.owner == new.owner and old.array is new.array)
            and not old.owner == new.owner == LEADER
            and self._storage.may_meet(old.array, new.array, old.is_from_earlier_trip)
            for old in self.pending
            if isinstance(old, Touch)
            for new in touches
        )
