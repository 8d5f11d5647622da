"""Small pieces of IR that both modes build: copies, sums, and products that respect zero."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from arrkernel.autodiff.nests import targets
from arrkernel.ir import (
    ZERO,
    Accumulate,
    Array,
    Atom,
    Builder,
    Check,
    Const,
    Node,
    Rewriter,
    Store,
    Value,
    dense_strides,
)
from arrkernel.library.memory import points

Derivative = Atom | None  # None is a zero that is known at compile time.


class Again(str):
    """The reason of a check that has been passed once already. It stays only where it vouches for
    an access, since a later pass may move recomputed code ahead of the original."""

    __slots__ = ()


class Replay(Rewriter):
    """Runs code again. `instead` maps an array to what replaces a write to it: None for nothing."""

    def __init__(
        self,
        b: Builder,
        values: Mapping[Any, Any],
        instead: Mapping[Array, Callable[["Replay", Any], None] | None] | None = None,
        is_first_run: bool = False,
    ) -> None:
        super().__init__(b, values)
        self.instead = instead or {}
        self.is_first_run = is_first_run

    def statement(self, statement: Any) -> None:
        if isinstance(statement, Store | Accumulate) and targets(statement)[0] in self.instead:
            if replacement := self.instead[targets(statement)[0]]:
                replacement(self, statement)
        else:
            super().statement(statement)

    def check(self, s: Check) -> None:
        reason = s.reason if self.is_first_run else Again(s.reason)
        self.b.check(self.value(s.condition), reason, s.guess)


def visible(values: Mapping[Any, Any], node: Node) -> dict[Any, Any]:
    """The part of an environment that a node can see."""
    return {binder: values[binder] for binder in node.free if binder in values}


def zero(like: Value) -> Const:
    return Const(0, like.dtype)


def or_zero(derivative: Derivative, like: Value) -> Atom:
    return zero(like) if derivative is None else derivative


def derived_name(binder: Any) -> str:
    return f"d_{binder.name}" if binder.name else ""


def plus(b: Builder, left: Derivative, right: Derivative) -> Derivative:
    if left is None or right is None:
        return right if left is None else left
    return b.op("add", left, right)


def alloc_like(b: Builder, array: Array, name: str = "", fill: Atom | None = None) -> Array:
    return b.alloc(array.dtype, array.shape, fill, array.order, name)


def copy_into(
    b: Builder, target: Array, source: Array, shape: Sequence[Atom] | None = None
) -> None:
    with points(b, source.shape if shape is None else shape, target.order) as at:
        b.store(target, at, b.load(source, at))


def copy_of(b: Builder, array: Array, name: str | None = None) -> Array:
    copy = alloc_like(b, array, array.name if name is None else name)
    copy_into(b, copy, array)
    return copy


def unflatten(b: Builder, array: Array, offset: Atom) -> list[Atom]:
    """The indices of the element that lies `offset` elements past an array's pointer."""
    is_dense = array.strides == dense_strides(array.shape, array.order)
    axes = [k for k in array.order if array.shape[k] != 1 and array.strides[k] != 0]
    backwards = [k for k in axes if array.strides[k].estimate() < 0]
    for axis in backwards:
        offset -= array.strides[axis] * (array.shape[axis] - 1)
    indices: list[Atom] = [ZERO] * len(array.shape)
    for axis in axes:
        last, stride = array.shape[axis] - 1, array.strides[axis]
        stride = -stride if axis in backwards else stride
        at = b.op("quot", offset, stride)
        at = at if is_dense else b.op("min", at, last)  # Windows may overlap.
        offset -= at * stride
        indices[axis] = last - at if axis in backwards else at
    return indices
