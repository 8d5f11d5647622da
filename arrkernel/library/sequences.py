"""Subscripts, lengths and iteration, for arrays, ranges, tuples and lists alike."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from arrkernel.errors import CompileError
from arrkernel.ir import Atom, Const
from arrkernel.library import creation, grids, indexing, joining, letters, views
from arrkernel.library.arguments import describe, fixed, fixed_size, is_integer, to_index
from arrkernel.library.context import Context, Functions, WouldRaise
from arrkernel.library.lazy import lazy, tensor
from arrkernel.library.memory import load
from arrkernel.library.numbers import either, number, settle
from arrkernel.library.operators import evaluate
from arrkernel.library.positions import make_range, position, resolve_slice
from arrkernel.library.values import (
    Either,
    Range,
    Symbolic,
    Tensor,
    is_known,
    is_number,
    python_int,
    type_of,
)

_MOST_UNPACKED = 256
_MOST_SELECTED = 32


@dataclass(frozen=True, slots=True, eq=False)
class Flat(Symbolic):
    """`a.flat`, for subscripts and for loops."""

    elements: Tensor


def length(ctx: Context, value: Any) -> Atom:
    value = value.elements if isinstance(value, Flat) else value
    if isinstance(value, Tensor) and value.ndim:
        return value.shape[0]
    if isinstance(value, Range):
        return value.count
    if isinstance(value, Symbolic):
        raise WouldRaise(f"a {describe(value)} with no axes has no length")
    return Const(evaluate(len, value))


def item(ctx: Context, value: Any, at: Atom) -> Any:
    """`value[at]`, at a position that is known to be within its length."""
    value = value.elements if isinstance(value, Flat) else value
    if isinstance(value, Tensor):
        return number(load(ctx.b, value, [at])) if value.ndim == 1 else views.take_row(value, at)
    if isinstance(value, (Range, range)):
        return python_int(at * value.step + value.start)
    if isinstance(value, str):
        return value[at.value] if isinstance(at, Const) else letters.letter_at(ctx, value, at)
    if not isinstance(value, (tuple, list)):
        raise CompileError(f"the items of a {describe(value)} cannot be taken by position")
    return value[at.value] if isinstance(at, Const) else _pick(ctx, value, at)


def _pick(ctx: Context, items: Sequence[Any], at: Atom) -> Any:
    """An item of a list, by a run-time position."""
    if not items:
        raise WouldRaise("an empty list has no items")
    if all(type(one) is tuple and len(one) == len(items[0]) for one in items):
        return tuple(_pick(ctx, column, at) for column in zip(*items))
    if not all(map(is_number, items)):
        if ctx.is_fixed(at):
            return items[fixed_size(ctx, at, "a place in a list")]
        raise CompileError("only a list of numbers can take a run-time index; make it an array")
    if len(items) <= _MOST_SELECTED:
        return either(ctx, [(ctx.b.op("eq", at, k), one) for k, one in enumerate(items)])
    if len(kinds := {type_of(one) for one in items}) > 1 or Either in kinds:
        raise CompileError("a long list of mixed types cannot take a run-time index")
    return number(lazy(ctx, items).at([at]), kinds.pop())


def unpack(ctx: Context, value: Any, count: int | None = None) -> list[Any]:
    """The items one by one. There must be `count` of them, if that is given."""
    size = length(ctx, value)
    if count is None:
        count = fixed_size(ctx, size, "the number of items to unpack")
    ctx.require(ctx.b.op("eq", size, count), f"there are not {count} values to unpack")
    if isinstance(value, (Symbolic, range)) and count > _MOST_UNPACKED:
        raise CompileError(f"unpacking over {_MOST_UNPACKED} items does not compile; use an array")
    if isinstance(value, Symbolic):
        return [item(ctx, value, Const(at)) for at in range(count)]
    return list(value)


_INDEX_TRICKS = {
    id(np.mgrid): lambda ctx, key: grids.grid(ctx, key, sparse=False),
    id(np.ogrid): lambda ctx, key: grids.grid(ctx, key, sparse=True),
    id(np.r_): lambda ctx, key: joining.join_items(ctx, key, as_columns=False),
    id(np.c_): lambda ctx, key: joining.join_items(ctx, key, as_columns=True),
    id(np.s_): lambda ctx, key: key,
}


def getitem(ctx: Context, value: Any, key: Any, /) -> Any:
    if isinstance(value, Tensor):
        return indexing.getitem(ctx, value, key)
    if isinstance(value, Flat):
        found = indexing.getitem(ctx, value.elements, key)
        return creation.array(ctx, found) if isinstance(found, Tensor) else found
    if id(value) in _INDEX_TRICKS:
        return _INDEX_TRICKS[id(value)](ctx, key)
    if is_number(value):
        value = settle(ctx, value)
        if not issubclass(type_of(value), np.generic):
            raise WouldRaise("a Python number has no items")
        return indexing.getitem(ctx, tensor(ctx, value), key)
    if isinstance(value, (Range, range)) and isinstance(key, slice) and not is_known((value, key)):
        first, count, step = resolve_slice(ctx, key, length(ctx, value))
        start, stride = first * value.step + value.start, step * value.step
        return Range(start, start + count * stride, stride, count)
    if isinstance(value, (tuple, list)) and isinstance(key, slice):
        key = slice(*fixed(ctx, (key.start, key.stop, key.step), "a slice of a list"))
    if isinstance(value, (Range, range, tuple, list, str)) and not isinstance(key, slice):
        return item(ctx, value, position(ctx, key, length(ctx, value)))
    if not isinstance(value, (range, tuple, list, str, dict)) or not is_known(key):
        raise CompileError(f"a {describe(value)} with a {describe(key)} as its key runs as Python")
    return evaluate(operator.getitem, value, key)


def setitem(ctx: Context, value: Any, key: Any, new: Any, /) -> None:
    if isinstance(value, Flat) and (is_number(new) or is_integer(key)):
        value = value.elements
    elif isinstance(value, Flat) and isinstance(key, slice) and isinstance(new, Tensor):
        chosen, new = indexing.getitem(ctx, value.elements, key), views.flatten(ctx, new)
        ctx.require(ctx.b.op("eq", chosen.size, new.size), "values for `flat` would be repeated")
        value = value.elements
    if not isinstance(value, Tensor):
        raise CompileError(f"changing a {describe(value)} runs as Python")
    indexing.setitem(ctx, value, key, new)


FUNCTIONS: Functions = {
    operator.getitem: getitem,
    operator.setitem: setitem,
    operator.index: lambda ctx, value, /: python_int(to_index(ctx, value)),
    len: lambda ctx, value, /: python_int(length(ctx, value)),
    ord: letters.ordinal,
    range: make_range,
    slice: lambda ctx, /, *bounds: evaluate(slice, *bounds),
}
