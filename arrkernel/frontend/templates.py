"""How values pass through an IR branch or loop, which knows only scalars and array pointers.

A *template* covers every value that may arrive at a join. It flattens each of them into the same
*slots*, and builds one value from the joined slots. Values of different kinds become a `Choice`,
with a slot for each kind's condition, so a join never fails. A slot that means nothing on some
path is a `Hole` there.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from arrkernel import ir, library
from arrkernel.errors import CompileError
from arrkernel.frontend import limits
from arrkernel.frontend.state import ABSENT, Live
from arrkernel.frontend.values import Choice, Closure, Lost, Partial, Stale, assemble, members
from arrkernel.ir import FALSE, TRUE, Atom, Const
from arrkernel.library import Either, Letter, Range, Scalar, Tensor

if TYPE_CHECKING:
    from arrkernel.frontend.evaluator import Evaluator


@dataclass(frozen=True)
class Hole:
    dtype: np.dtype
    rank: int | None = None  # Of an array.


Slot = ir.Value | Hole


@dataclass
class Boundary:
    """Tells what the blocks of one branch or loop made from what exists outside them."""

    began: int
    binders: set[ir.Binder] = field(default_factory=set)

    def enclose(self, statements: Sequence[ir.Stmt]) -> None:
        self.binders.update(binder for statement in statements for binder in statement.binds)

    def is_outside(self, value: ir.Value) -> bool:
        return self.binders.isdisjoint(ir.variables_of(value))


class Template:
    def holes(self) -> list[Slot]:
        return []

    def flatten(self, ev: Evaluator, value: Any) -> list[Slot]:
        return self.holes() if value is ABSENT else self._flatten(ev, value)

    def _flatten(self, ev: Evaluator, value: Any) -> list[Slot]:
        return []

    def build(self, ev: Evaluator, slots: Iterator[Any]) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Same(Template):
    """The one value that arrives on every path."""

    kind: Hashable
    value: Any = field(compare=False)

    def build(self, ev: Evaluator, slots: Iterator[Any]) -> Any:
        return self.value


@dataclass(frozen=True)
class Numbers(Template):
    """Numbers of these types, narrowest first. Types of one dtype share their slots.

    The widest dtype's slots always hold the number, converted if need be: see `widening`.
    """

    types: tuple[type, ...]

    @property
    def dtypes(self) -> list[np.dtype]:
        return list(dict.fromkeys(library.NUMBERS[kind] for kind in self.types))

    def holes(self) -> list[Slot]:
        conditions: list[Slot] = [Hole(ir.BOOL)] * (len(self.types) - 1)
        return conditions + [hole for dtype in self.dtypes for hole in _holes_of(dtype)]

    def _flatten(self, ev: Evaluator, value: Any) -> list[Slot]:
        choices = value.choices if isinstance(value, Either) else [(TRUE, value)]
        conditions = {library.type_of(number): condition for condition, number in choices}
        slots: list[Slot] = [conditions.get(kind, FALSE) for kind in self.types[:-1]]
        return slots + [part for dtype in self.dtypes for part in self.parts(ev, value, dtype)]

    def parts(self, ev: Evaluator, value: Any, dtype: np.dtype) -> Sequence[Any]:
        """What the slots of one dtype hold."""
        is_widest = dtype == library.NUMBERS[self.types[-1]]
        wide = ev.widened.get(value) if isinstance(value, Either) else None
        if is_widest and wide is not None and _dtype_of(wide) == dtype:
            return library.parts_of(ev, wide)
        options = [
            (condition, convert(ev, number, dtype))
            for condition, number in (
                value.choices if isinstance(value, Either) else [(TRUE, value)]
            )
            if is_widest or dtype == _dtype_of(number)
        ]
        parts: Sequence[Any] = options.pop()[1] if options else _holes_of(dtype)
        for condition, others in options:
            parts = [ev.b.select(condition, *pair) for pair in zip(others, parts)]
        return parts

    def build(self, ev: Evaluator, slots: Iterator[Any]) -> Any:
        conditions = _conditions(ev, slots, len(self.types))
        parts = {dtype: [next(slots) for _ in _holes_of(dtype)] for dtype in self.dtypes}
        numbers = [library.scalar(kind, parts[library.NUMBERS[kind]]) for kind in self.types]
        value = _choose(ev, Either, list(zip(conditions, numbers)))
        if isinstance(value, Either):
            ev.widened[value] = numbers[-1]
        return value


@dataclass(frozen=True)
class Pointer(Template):
    """Arrays in different memory."""

    dtype: np.dtype
    ndim: int
    writeable: bool

    def holes(self) -> list[Slot]:
        return [
            Hole(library.real_dtype(self.dtype), self.ndim + (self.dtype.kind == "c")),
            Hole(ir.INT64),
        ]

    def _flatten(self, ev: Evaluator, value: Tensor) -> list[Slot]:
        return [value.to_ir(ev.b), ev.identity(value)]

    def build(self, ev: Evaluator, slots: Iterator[Any]) -> Any:
        key = next(slots), next(slots), self.dtype, self.writeable
        if key not in ev.pointers:
            ev.pointers[key] = Tensor.of(key[0], self.dtype, "merged", self.writeable)
            ev.joined[ev.pointers[key]] = key[1]
        return ev.pointers[key]


@dataclass(frozen=True)
class Window(Template):
    """Views of one buffer that differ only in numbers, like `m[i]` and `m[j]`."""

    kind: Hashable
    example: Tensor = field(compare=False)

    def holes(self) -> list[Slot]:
        return [Hole(ir.INT64)] * (len(_window_atoms(self.example)) + 1)

    def _flatten(self, ev: Evaluator, value: Tensor) -> list[Slot]:
        return [*_window_atoms(value), ev.identity(value)]

    def build(self, ev: Evaluator, slots: Iterator[Any]) -> Any:
        shape = tuple(ev.b.op("max", next(slots), 0) for _ in self.example.shape)
        start = tuple(next(slots) for _ in self.example.start)
        steps = tuple({axis: next(slots) for axis in step} for step in self.example.steps)
        view = replace(self.example, shape=shape, start=start, steps=steps)
        ev.joined[view] = next(slots)
        return view


@dataclass(frozen=True)
class Ranges(Template):
    def holes(self) -> list[Slot]:
        return [Hole(ir.INT64)] * 4

    def _flatten(self, ev: Evaluator, value: Any) -> list[Slot]:
        count = value.count if isinstance(value, Range) else len(value)
        return [*map(ir.index, (value.start, value.stop, value.step, count))]

    def build(self, ev: Evaluator, slots: Iterator[Any]) -> Any:
        return Range(next(slots), next(slots), next(slots), next(slots))


@dataclass(frozen=True)
class Letters(Template):
    def holes(self) -> list[Slot]:
        return [Hole(ir.INT64)]

    def _flatten(self, ev: Evaluator, value: Letter) -> list[Slot]:
        return [value.code]

    def build(self, ev: Evaluator, slots: Iterator[Any]) -> Any:
        return Letter(next(slots))


@dataclass(frozen=True)
class Container(Template):
    kind: type
    members: tuple[Template, ...]

    def holes(self) -> list[Slot]:
        return [hole for member in self.members for hole in member.holes()]

    def _flatten(self, ev: Evaluator, value: Any) -> list[Slot]:
        pairs = zip(self.members, members(value) or ())
        return [slot for template, member in pairs for slot in template.flatten(ev, member)]

    def build(self, ev: Evaluator, slots: Iterator[Any]) -> Any:
        return assemble(self.kind, [member.build(ev, slots) for member in self.members])


@dataclass(frozen=True)
class Entries(Template):
    """Dicts with the same keys."""

    keys: tuple[Any, ...]
    values: Template

    def holes(self) -> list[Slot]:
        return self.values.holes()

    def _flatten(self, ev: Evaluator, value: Any) -> list[Slot]:
        return self.values.flatten(ev, tuple(value.values()))

    def build(self, ev: Evaluator, slots: Iterator[Any]) -> Any:
        return dict(zip(self.keys, self.values.build(ev, slots)))


@dataclass(frozen=True)
class Alternatives(Template):
    options: tuple[tuple[Hashable, Template], ...]
    boundary: Boundary = field(compare=False)

    def holes(self) -> list[Slot]:
        conditions: list[Slot] = [Hole(ir.BOOL)] * (len(self.options) - 1)
        return conditions + [hole for _, template in self.options for hole in template.holes()]

    def _flatten(self, ev: Evaluator, value: Any) -> list[Slot]:
        present: dict[Hashable, tuple[Atom, Any]] = {}
        for condition, option in choices_of(value):
            kind = kind_of(ev, option, self.boundary)
            if kind in present:
                if not isinstance(kind, _Lost):
                    raise CompileError("a variable holds one of several lists or dicts; use tuples")
                condition = ev.b.op("or", condition, present[kind][0])
            present[kind] = condition, option
        found = [present.get(kind, (FALSE, ABSENT)) for kind, _ in self.options]
        slots: list[Slot] = [condition for condition, _ in found[:-1]]
        for (_, template), (_, option) in zip(self.options, found):
            slots += template.flatten(ev, option)
        return slots

    def build(self, ev: Evaluator, slots: Iterator[Any]) -> Any:
        conditions = _conditions(ev, slots, len(self.options))
        options = [template.build(ev, slots) for _, template in self.options]
        return _choose(ev, Choice, list(zip(conditions, options)))


@dataclass(frozen=True)
class _Lost:
    what: str


def describe(ev: Evaluator, values: Sequence[Any], boundary: Boundary) -> Template:
    """The template that covers all the values."""
    groups: dict[Hashable, list[Any]] = {}
    for value in values:
        for _, option in choices_of(value):
            if option is not ABSENT:
                groups.setdefault(kind_of(ev, option, boundary), []).append(option)
    if len(groups) > limits.TYPES:
        raise CompileError(f"a variable takes values of over {limits.TYPES} different types")
    options = tuple((kind, _describe(ev, kind, group, boundary)) for kind, group in groups.items())
    if not options:
        return Same(ABSENT, ABSENT)
    return options[0][1] if len(options) == 1 else Alternatives(options, boundary)


def _describe(ev: Evaluator, kind: Hashable, group: list[Any], boundary: Boundary) -> Template:
    first = group[0]
    if isinstance(kind, _Lost):
        return Same(kind, Lost(kind.what))
    if kind == "number":
        types = {library.type_of(number) for value in group for number in numbers_of(value)}
        return Numbers(tuple(sorted(types, key=width)))
    if all(value is first for value in group) and _can_leave(ev, first, boundary):
        return Same(id(first), first)
    if kind == "range":
        return Ranges()
    if kind == "letter":
        return Letters()
    if isinstance(first, Tensor):
        windows = {_window_of(value) for value in group}
        if len(windows) == 1 and not first.frame and boundary.is_outside(first.buffer.array):
            return Window(windows.pop(), first)
        return Pointer(first.dtype, first.ndim, first.writeable)
    if isinstance(first, dict) and kind == (dict, *first):
        return Entries(tuple(first), describe(ev, [(*each.values(),) for each in group], boundary))
    if kind == (type(first), len(members(first) or ())):
        columns = zip(*(members(value) or () for value in group))
        return Container(type(first), tuple(describe(ev, column, boundary) for column in columns))
    return Same(kind, first)


def kind_of(ev: Evaluator, value: Any, boundary: Boundary) -> Hashable:
    """Values of one kind share their slots."""
    if isinstance(value, (Scalar, Either)) or _is_small_number(value):
        return "number"
    if isinstance(value, Tensor):
        return "array", value.dtype, value.ndim, value.writeable
    if isinstance(value, (range, Range)):
        return "range"
    if isinstance(value, Letter):
        return "letter"
    if isinstance(value, dict) and not ev.made_before(value, boundary.began):
        return dict, *value
    inside = members(value)
    if inside is not None and not (type(value) is list and ev.made_before(value, boundary.began)):
        return type(value), len(inside)  # type: ignore[return-value]
    if not _can_leave(ev, value, boundary):
        return _Lost(value.what if isinstance(value, Lost) else "a function or an iterator")
    return ("equal", value) if isinstance(value, (str, np.dtype)) else ("same", id(value))


def outline(ev: Evaluator, value: Any, boundary: Boundary) -> frozenset[Hashable]:
    """The kinds that a value may have, down through its tuples."""
    return frozenset(
        (kind_of(ev, option, boundary), *(outline(ev, x, boundary) for x in members(option) or ()))
        for _, option in choices_of(value)
    )


def _can_leave(ev: Evaluator, value: Any, boundary: Boundary) -> bool:
    """Whether a value means the same outside the boundary."""
    match value:
        case Tensor():
            atoms: list[ir.Value] = [value.buffer.array, *_window_atoms(value), ev.identity(value)]
            parent = value.frame and value.frame.parent
            return all(map(boundary.is_outside, atoms)) and _can_leave(ev, parent, boundary)
        case Scalar():
            return all(map(boundary.is_outside, value.parts))
        case list() | dict():
            return ev.made_before(value, boundary.began)
        case tuple() | slice():
            return all(_can_leave(ev, member, boundary) for member in members(value) or ())
        case Closure():
            defaults = tuple(value.defaults.values())
            return value.frame.serial < boundary.began and _can_leave(ev, defaults, boundary)
        case library.Method():
            return _can_leave(ev, value.receiver, boundary)
        case Partial():
            return _can_leave(ev, (value.function, value.args, *value.kwargs.values()), boundary)
    return isinstance(value, (Live, Stale)) or not isinstance(value, library.Symbolic)


def choices_of(value: Any) -> Sequence[tuple[Atom, Any]]:
    return value.choices if isinstance(value, Choice) else [(TRUE, value)]


def narrow(ev: Evaluator, value: Any) -> Any:
    """A value, less the choices that the way here has ruled out."""
    if isinstance(value, Scalar) and value.dtype == ir.BOOL:
        decided = ev.b.decided(value.parts[0])
        return value.type(decided.value) if isinstance(decided, Const) else value
    if not isinstance(value, (Choice, Either)):
        return value
    narrowed = _choose(ev, type(value), value.choices)
    unchanged = type(narrowed) is type(value) and len(narrowed.choices) == len(value.choices)
    return value if unchanged else narrowed


def without(ev: Evaluator, value: Any, unwanted: Collection[Any]) -> tuple[Atom, Any]:
    """When a value is none of some markers, and what it then is."""
    choices = choices_of(value)
    kept = [pair for pair in choices if not any(pair[1] is marker for marker in unwanted)]
    if len(kept) == len(choices):
        return TRUE, value
    holds = ev.any_of(condition for condition, _ in kept)
    return holds, _choose(ev, Choice, kept) if kept else ABSENT


def widest_form(ev: Evaluator, number: Any) -> Any:
    """A number's value in the widest of the types that it may have. See `widening`."""
    if not isinstance(number, Either):
        return number
    types = tuple(sorted(map(library.type_of, numbers_of(number)), key=width))
    return library.scalar(types[-1], Numbers(types).parts(ev, number, library.NUMBERS[types[-1]]))


def convert(ev: Evaluator, number: Any, dtype: np.dtype) -> list[Atom]:
    """The parts of a number, cast without any check."""
    real = library.real_dtype(dtype)
    parts = [ev.b.cast(part, real) for part in library.parts_of(ev, number)]
    return parts + [Const(0, real)] * (len(_holes_of(dtype)) - len(parts))


def placeholder(b: ir.Builder, hole: Hole, like: ir.Array | None, boundary: Boundary) -> ir.Array:
    """An array that nothing will read, with the sizes of `like` where those are known here."""
    if like is None:
        return b.alloc(hole.dtype, [0] * (hole.rank or 0))
    shape = [b.op("max", n, 0) if boundary.is_outside(n) else ir.ZERO for n in like.shape]
    return b.alloc(hole.dtype, shape, order=dense_order(like) or like.order, name=like.name)


def dense_order(array: ir.Array) -> tuple[int, ...] | None:
    """The order of the axes, if the array has no gaps."""
    orders = (tuple(range(len(array.shape))), array.order)
    return next((order for order in orders if is_dense(array, order)), None)


def is_dense(array: ir.Array, order: Sequence[int]) -> bool:
    return has_strides(array, ir.dense_strides(array.shape, order))


def has_strides(array: ir.Array, strides: Sequence[Atom]) -> bool:
    return all(n == 1 or own == other for n, own, other in zip(array.shape, array.strides, strides))


def _choose(ev: Evaluator, kind: type, choices: Sequence[tuple[Atom, Any]]) -> Any:
    decided = [(ev.b.decided(condition), option) for condition, option in choices]
    possible = [pair for pair in decided if pair[0] == TRUE][:1]
    possible = possible or [pair for pair in decided if pair[0] != FALSE] or decided[:1]
    return possible[0][1] if len(possible) == 1 else kind(tuple(possible))


def _conditions(ev: Evaluator, slots: Iterator[Any], count: int) -> list[Atom]:
    """The last condition has no slot: it holds when no other does."""
    conditions = [next(slots) for _ in range(count - 1)]
    return [*conditions, ev.b.op("not", ev.any_of(conditions))]


def _holes_of(dtype: np.dtype) -> list[Slot]:
    return [Hole(library.real_dtype(dtype))] * (2 if dtype.kind == "c" else 1)


def numbers_of(value: Any) -> list[Any]:
    return [number for _, number in value.choices] if isinstance(value, Either) else [value]


def _dtype_of(number: Any) -> np.dtype:
    return library.NUMBERS[library.type_of(number)]


def _is_small_number(value: Any) -> bool:
    return -(2**63) <= value < 2**63 if type(value) is int else type(value) in library.NUMBERS


def width(kind: type) -> tuple[Any, ...]:
    """NumPy's types beat Python's of the same kind, as they do in arithmetic."""
    dtype = library.NUMBERS[kind]
    level = "bifc".index(dtype.kind.replace("u", "i"))
    return level, issubclass(kind, np.generic), dtype.itemsize, kind.__name__


def _window_of(view: Tensor) -> Hashable:
    return view.buffer, view.frame, view.part, tuple(tuple(step) for step in view.steps)


def _window_atoms(view: Tensor) -> list[Atom]:
    return [*view.shape, *view.start, *(by for step in view.steps for by in step.values())]
