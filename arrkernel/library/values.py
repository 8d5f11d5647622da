"""What Python values look like while a region is compiled.

A value that is known stands for itself: a number, a dtype, a string, a function, and a tuple, list
or slice, which may hold unknown values. The classes here stand for what is known only at run time.

A `Tensor` is one ndarray object, so `is` on tensors is `is` on arrays. Views never reach the IR: a
tensor maps its indices to those of its *frame*, which is its buffer's array or, after a reshape
that merged axes, another tensor.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Literal

import numpy as np

from arrkernel import ir
from arrkernel.ir import ONE, ZERO, Atom, Builder, Const

COMPLEX64, COMPLEX128 = np.dtype(np.complex64), np.dtype(np.complex128)
DTYPES: frozenset[np.dtype] = ir.DTYPES | {COMPLEX64, COMPLEX128}
PYTHON_NUMBERS: Mapping[type, np.dtype] = {
    bool: ir.BOOL,
    int: ir.INT64,
    float: ir.FLOAT64,
    complex: COMPLEX128,
}
# The exact types of the numbers that compile. `longlong` is int64 under another name.
NUMBERS: Mapping[type, np.dtype] = {
    **{dtype.type: dtype for dtype in DTYPES},
    np.longlong: ir.INT64,
    np.ulonglong: np.dtype(np.uint64),
    **PYTHON_NUMBERS,
}

Shape = tuple[Atom, ...]


@cache
def real_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of each part of a complex number. Any other dtype is its own."""
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


class Symbolic:
    """A value that is known only at run time."""

    __slots__ = ()


@dataclass(frozen=True, slots=True, eq=False)
class Scalar(Symbolic):
    """A Python number or a NumPy scalar, whose exact `type` is one of `NUMBERS`."""

    type: type
    parts: tuple[Atom, ...]  # The value, or its real and imaginary parts.

    @property
    def dtype(self) -> np.dtype:
        return NUMBERS[self.type]


@dataclass(frozen=True, slots=True, eq=False)
class Either(Symbolic):
    """A number whose type depends on the data, like `max(x[i], 0)`. Exactly one condition holds,
    and each type occurs once. A choice is a `Scalar` or a known number."""

    choices: tuple[tuple[Atom, Any], ...]


@dataclass(frozen=True, slots=True, eq=False)
class Range(Symbolic):
    """A `range` with a run-time bound. `count` is its length."""

    start: Atom
    stop: Atom
    step: Atom
    count: Atom


@dataclass(frozen=True, slots=True, eq=False)
class Letter(Symbolic):
    """A string of one character, which has this code point."""

    code: Atom


@dataclass(frozen=True, slots=True, eq=False)
class Method(Symbolic):
    """Something to call that the library made, like `x.sum`: `function(ctx, receiver, ...)`."""

    name: str
    function: Callable[..., Any]
    receiver: Any


@dataclass(eq=False)
class Buffer:
    """Memory. Parameters may overlap each other, and what is `merged` (handed on by a loop or a
    branch) may overlap anything older. `owner` is the tensor that stands for the whole of it."""

    array: ir.Array
    origin: Literal["fresh", "param", "merged"]
    owner: Tensor = field(init=False, repr=False)
    used: Atom | None = None  # After a filter, how much of the first and slowest axis holds data.
    notes: dict[Any, Any] = field(default_factory=dict, repr=False)  # See `Context.remember`.
    serial: int = field(default_factory=itertools.count().__next__, repr=False)

    def may_overlap(self, other: Buffer) -> bool:
        newer = self if self.serial > other.serial else other
        if self is other or newer.origin == "merged":
            return True
        return self.origin != "fresh" and other.origin != "fresh"


@dataclass(frozen=True, eq=False)
class Merged:
    """A frame with one axis for each group of `parent`'s axes, which lie evenly in memory."""

    parent: Tensor
    groups: tuple[tuple[int, ...], ...]


@dataclass(eq=False)
class Tensor(Symbolic):
    """An ndarray. Its first element is at `start` in the frame, and one step along axis `k` moves
    `steps[k][axis]` along each frame axis. `part` picks the real or imaginary parts of a buffer."""

    buffer: Buffer
    dtype: np.dtype
    shape: Shape
    start: tuple[Atom, ...]
    steps: tuple[Mapping[int, Atom], ...]
    writeable: bool = True
    frame: Merged | None = None
    part: int | None = None

    @staticmethod
    def of(
        array: ir.Array,
        dtype: np.dtype,
        origin: Literal["fresh", "param", "merged"],
        writeable: bool = True,
    ) -> Tensor:
        """The whole of an IR array, which has an extra last axis if `dtype` is complex."""
        shape = array.shape[:-1] if dtype.kind == "c" else array.shape
        steps = tuple({axis: ONE} for axis in range(len(shape)))
        buffer = Buffer(array, origin)
        buffer.owner = Tensor(buffer, dtype, shape, (ZERO,) * len(shape), steps, writeable)
        return buffer.owner

    def to_ir(self, b: Builder) -> ir.Array:
        """An IR array with exactly these elements, to hand through a loop or out of a program."""
        pair = self.dtype.kind == "c"
        shape, strides = self.shape + (Const(2),) * pair, self.strides + (ONE,) * pair
        return b.view(self.buffer.array, self.offset, shape, strides)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Atom:
        return ir.product(self.shape)

    @cached_property
    def strides(self) -> tuple[Atom, ...]:
        """In elements of the buffer's array, so neighbouring complex numbers are 2 apart."""
        frame = self._frame_strides()
        return tuple(ir.total(by * frame[k] for k, by in step.items()) for step in self.steps)

    @property
    def offset(self) -> Atom:
        """How many elements of the buffer's array lie before the first element."""
        before = self.frame.parent.offset - (self.frame.parent.part or 0) if self.frame else ZERO
        along = ir.total(at * stride for at, stride in zip(self.start, self._frame_strides()))
        return before + along + (self.part or 0)

    def _frame_strides(self) -> Sequence[Atom]:
        if self.frame is None:
            return self.buffer.array.strides
        return [self.frame.parent.strides[group[-1]] for group in self.frame.groups]

    def locate(self, b: Builder, indices: Sequence[Atom]) -> list[Atom]:
        """Where an element lies in the buffer's array, less the axis of complex parts."""
        if self is self.buffer.owner:
            return list(indices)
        place = list(self.start)
        for at, step in zip(indices, self.steps, strict=True):
            for axis, by in step.items():
                moved = at if by is ONE else at * by
                place[axis] = moved if place[axis] is ZERO else place[axis] + moved
        if self.frame is None:
            return place
        parent = self.frame.parent
        inner: list[Atom] = [ZERO] * parent.ndim
        for flat, group in zip(place, self.frame.groups):
            for axis in reversed(group[1:]):
                flat, inner[axis] = b.divmod(flat, parent.shape[axis])
            inner[group[0]] = flat
        return parent.locate(b, inner)


def scalar(kind: type, parts: Sequence[Atom]) -> Any:
    """A number of an exact type: the number itself, if it is known."""
    known = [part.value for part in parts if isinstance(part, Const)]
    if len(known) < len(parts):
        return Scalar(kind, tuple(parts))
    return kind(complex(*known) if len(known) == 2 else known[0])


def python_int(atom: Atom) -> Any:
    return scalar(int, [atom])


def is_number(value: Any) -> bool:
    """Whether a value is a Python number or a NumPy scalar, known or not."""
    return type(value) in NUMBERS or isinstance(value, (Scalar, Either))


def is_known(value: Any) -> bool:
    """Whether a value, and all that it holds, is known at compile time."""
    if isinstance(value, (tuple, list)):
        return all(map(is_known, value))
    if isinstance(value, slice):
        return is_known((value.start, value.stop, value.step))
    return not isinstance(value, Symbolic)


def type_of(value: Any) -> type:
    """The type that the value will have. An `Either` has no one type: see `Either.choices`."""
    if isinstance(value, Scalar):
        return value.type
    return _STANDS_FOR.get(type(value), type(value))


_STANDS_FOR: Mapping[type, type] = {Tensor: np.ndarray, Range: range, Letter: str}
