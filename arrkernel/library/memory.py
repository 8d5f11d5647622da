"""Allocating tensors, and reading and writing their elements."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from arrkernel import ir
from arrkernel.ir import ONE, ZERO, Atom, Builder, Const
from arrkernel.library.elements import Element, atoms, element
from arrkernel.library.values import Tensor, real_dtype

Indices = Sequence[Atom]


def allocate(
    b: Builder,
    dtype: np.dtype,
    shape: Sequence[Atom],
    order: Sequence[int] | None = None,
    fill: Atom | None = None,
) -> Tensor:
    """A new array. `order` lists the axes from slowest to fastest; `fill` fills every part."""
    if dtype.kind == "c":
        order = None if order is None else [*order, len(shape)]
        shape = [*shape, Const(2)]
    return Tensor.of(b.alloc(real_dtype(dtype), shape, fill, order), dtype, "fresh")


def places(b: Builder, tensor: Tensor, indices: Indices) -> list[Indices]:
    """Where each part of an element lies in the buffer's array."""
    place = tensor.locate(b, indices)
    if tensor.dtype.kind == "c":
        return [(*place, ZERO), (*place, ONE)]
    return [place if tensor.part is None else (*place, Const(tensor.part))]


def load(b: Builder, tensor: Tensor, indices: Indices) -> Element:
    return element(b, [b.load(tensor.buffer.array, at) for at in places(b, tensor, indices)])


def store(
    b: Builder, tensor: Tensor, indices: Indices, value: Element, contested: bool = False
) -> None:
    for at, part in zip(places(b, tensor, indices), atoms(value), strict=True):
        b.store(tensor.buffer.array, at, part, contested)


@contextmanager
def points(
    b: Builder, shape: Sequence[Atom], order: Sequence[int] | None = None
) -> Iterator[list[Atom]]:
    """Sweep over a shape, with its axes nested in `order`. An axis of size one needs no index."""
    swept = [k for k in (range(len(shape)) if order is None else order) if shape[k] != 1]
    with b.sweep([shape[axis] for axis in swept]) as sweep:
        yield replaced([ZERO] * len(shape), swept, sweep.indices)


def outside_writes(block: ir.Block) -> set[ir.Array]:
    """The arrays that a block may write, other than those it allocates."""
    return {
        array
        for array in ir.Aliases(block).closure(ir.effects(block).writes)
        if array in block.free
    }


def replaced(items: Sequence[Atom], axes: Sequence[int], values: Sequence[Atom]) -> list[Atom]:
    """A shape or a list of indices, with other values at some axes."""
    result = list(items)
    for axis, value in zip(axes, values, strict=True):
        result[axis] = value
    return result
