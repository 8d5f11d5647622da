"""The compile-time values that only the evaluator knows. The library has numbers and arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from arrkernel.frontend.source import FunctionNode
from arrkernel.frontend.state import Frame, now
from arrkernel.ir import Atom
from arrkernel.library import Symbolic


@dataclass(frozen=True, eq=False)
class Choice(Symbolic):
    """One of several values of different kinds. Exactly one of the conditions holds."""

    choices: tuple[tuple[Atom, Any], ...]


@dataclass(frozen=True, eq=False)
class Closure(Symbolic):
    """A function that the region itself defines."""

    node: FunctionNode
    frame: Frame
    defaults: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Partial(Symbolic):
    """A bound method, or a `functools.partial`."""

    function: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Parent(Symbolic):
    """`super()`, in a method of the class `after`."""

    after: type
    receiver: Any


@dataclass(frozen=True, eq=False)
class Items(Symbolic):
    """What a loop runs over: `count` items, where `item(k)` emits the reading of one."""

    count: Atom
    item: Callable[[Atom], Any]
    must_unroll: bool = False  # `item` takes only constants.


@dataclass(frozen=True, eq=False)
class Lost(Symbolic):
    """A value that cannot leave the loop or branch that made it. Using it is an error."""

    what: str


@dataclass(frozen=True, eq=False)
class Stale(Symbolic):
    """What an earlier trip of a loop left in a variable that the loop does not carry."""

    serial: int = field(default_factory=now)


class NeedsCarrying(Exception):
    """A `Stale` value was read. Its loop catches this, and tries again."""

    def __init__(self, stale: Stale) -> None:
        self.stale = stale


def members(value: Any) -> Sequence[Any] | None:
    """What a tuple, list or slice holds."""
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    return value if isinstance(value, (tuple, list)) else None


def assemble(kind: type, items: Sequence[Any]) -> Any:
    """The inverse of `members`."""
    if issubclass(kind, tuple):
        return tuple.__new__(kind, items)
    return slice(*items) if kind is slice else list(items)


def leaves(value: Any) -> Iterator[Any]:
    inside = members(value)
    if inside is None:
        yield value
    else:
        for member in inside:
            yield from leaves(member)


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """Containers in which nothing changes stay the same objects."""
    inside = members(value)
    if inside is None:
        return change(value)
    changed = [map_leaves(change, member) for member in inside]
    same = all(new is old for new, old in zip(changed, inside))
    return value if same else assemble(type(value), changed)


def is_primitive(function: Any) -> bool:
    """Whether a function brings its own rule for compiling, as a gradient does."""
    return type(function) is FunctionType and hasattr(function, "__arrkernel_compiled__")
