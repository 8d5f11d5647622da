"""Where variables live while a region is evaluated.

A *place* is a holder and a name: a frame and a local, a namespace and a global, an object and an
attribute, a dict and a key. All are assigned, joined and written back in the same way.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from arrkernel.errors import Span
from arrkernel.library import Symbolic

_serials = itertools.count()


def now() -> int:
    """A moment. Whatever has a smaller serial was made before it."""
    return next(_serials)


class Blank(enum.Enum):
    ORIGINAL = "original"  # Whatever the place held when the region began.
    ABSENT = "absent"  # Nothing will read it, so any value will do.


ORIGINAL, ABSENT = Blank.ORIGINAL, Blank.ABSENT


@dataclass(eq=False)
class Live(Symbolic):
    """An object from outside the region. `variable` is its name in the entry's code."""

    value: Any
    variable: str
    label: str  # How the user would spell it.
    serial: int = -1  # It is older than anything in the region.


@dataclass(eq=False)
class Frame:
    """The locals of the region, of an inlined call or of a comprehension."""

    names: Collection[str]
    namespace: Live
    file: str
    lines: Sequence[str]
    caller: Span | None = None
    parent: Frame | None = None
    declared_global: Collection[str] = ()
    cells: Mapping[str, Callable[[], Live]] = field(default_factory=dict)  # Of a live closure.
    serial: int = field(default_factory=now)

    def place(self, name: str) -> Place:
        frame: Frame | None = self
        while frame and name not in frame.declared_global:
            if name in frame.names:
                return frame, name
            if name in frame.cells:
                return frame.cells[name](), "cell_contents"
            frame = frame.parent
        return self.namespace, name

    def span(self, line: int) -> Span:
        text = self.lines[line - 1].rstrip("\r\n") if 0 < line <= len(self.lines) else ""
        return Span(self.file, line, text, self.caller)


@dataclass(eq=False)
class Contents:
    """The items of a list or a dict that the region made. They are kept in the container itself."""

    container: Any
    block: object  # The IR block that it was made in. Only there can it grow.
    serial: int = field(default_factory=now)


Place = tuple[Frame | Live | Contents, Any]

# Jumps are flags, kept in the frame under names that no variable can have.
LEAVING = "<leaving>"  # The rest of the trip, or of the function, is skipped.
STOPPED = "<stopped>"  # The innermost loop makes no more trips.
FINISHED = "<finished>"  # The function has returned,
RESULT = "<result>"  # with this value.
JUMPS: Mapping[Any, Any] = {LEAVING: False, STOPPED: False, FINISHED: False, RESULT: ABSENT}


class State:
    """What has been assigned to each place, with a trail for undoing it."""

    def __init__(self) -> None:
        self.assigned: dict[Place, Any] = {}
        self._trail: list[tuple[Place, Any]] = []

    def get(self, place: Place) -> Any:
        holder, name = place
        if isinstance(holder, Contents):
            return holder.container[name]
        value = self.assigned.get(place, ORIGINAL)
        return JUMPS.get(name, value) if value is ORIGINAL and isinstance(holder, Frame) else value

    def set(self, place: Place, value: Any) -> None:
        is_item = isinstance(place[0], Contents)
        self._trail.append(
            (place, self.get(place) if is_item else self.assigned.get(place, ORIGINAL))
        )
        self._put(place, value)

    def _put(self, place: Place, value: Any) -> None:
        holder, name = place
        if isinstance(holder, Contents):
            holder.container[name] = value
        elif value is ORIGINAL:
            self.assigned.pop(place, None)
        else:
            self.assigned[place] = value

    def update(self, changes: Mapping[Place, Any]) -> None:
        for place, value in changes.items():
            self.set(place, value)

    @property
    def mark(self) -> int:
        return len(self._trail)

    def assigned_since(self, mark: int) -> list[Place]:
        return [place for place, _ in self._trail[mark:]]

    @contextmanager
    def trial(self) -> Iterator[dict[Place, Any]]:
        """Undo on leaving what was assigned inside, and list what of it outlives the block."""
        mark, began = len(self._trail), now()
        changes: dict[Place, Any] = {}
        try:
            yield changes
        finally:
            undone = self._trail[mark:]
            del self._trail[mark:]
            changes.update(
                {place: self.get(place) for place, _ in undone if place[0].serial < began}
            )
            for place, old in reversed(undone):
                self._put(place, old)
