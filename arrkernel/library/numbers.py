"""Numbers as values: to elements and back, and numbers whose type depends on the data.

An operation on an `Either` runs once for each choice. Choices of one dtype, like `float` and
`np.float64`, share their atoms, so the builder makes the common work only once.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from arrkernel.errors import CompileError
from arrkernel.ir import BOOL, FALSE, FLOAT64, INT64, TRUE, Atom, Term
from arrkernel.ir.values import full_range
from arrkernel.library.context import Context, WouldRaise
from arrkernel.library.elements import (
    Element,
    atoms,
    cast,
    constant,
    element,
    is_finite,
    select,
)
from arrkernel.library.values import NUMBERS, PYTHON_NUMBERS, Either, Scalar, scalar, type_of

Choices = Sequence[tuple[Atom, Any]]


def number(value: Element, kind: type | None = None) -> Any:
    """An element as a number of an exact type: by default, the NumPy scalar of its dtype."""
    return scalar(kind or value.dtype.type, atoms(value))


def dtype_of(value: Any) -> np.dtype:
    """The dtype that `np.array` gives a number."""
    if type(value) is int and not -(2**63) <= value < 2**63:
        if 0 < value < 2**64:
            return np.dtype(np.uint64)
        raise CompileError("a Python int past 64 bits does not compile; use a float")
    return NUMBERS[type_of(value)]


def element_of(ctx: Context, value: Any) -> Element:
    """A number as an element of its own dtype."""
    if isinstance(value, Scalar):
        return element(ctx.b, value.parts)
    if isinstance(value, Either):
        return element_of(ctx, settle(ctx, value, by=dtype_of))
    return constant(ctx.b, value, dtype_of(value))


def parts_of(ctx: Context, value: Any) -> tuple[Atom, ...]:
    if type(value) is int and dtype_of(value) != INT64:
        raise CompileError("a Python int past 64 bits does not compile; use np.uint64 or a float")
    return atoms(element_of(ctx, value))


def convert(ctx: Context, value: Any, dtype: np.dtype, wraps: bool = False) -> Element:
    """A number as NumPy stores it in an array of `dtype`, where what does not fit raises.
    If `wraps`, a NumPy scalar is cast as an array would be."""
    if isinstance(value, Either):
        converted = each_choice(ctx, lambda one: convert(ctx, one, dtype, wraps), [value])
        return _select_among(ctx, converted)
    kind = type_of(value)
    is_checked = kind in PYTHON_NUMBERS or (dtype.kind == "i" and not wraps)
    if kind is complex and dtype.kind not in "cb":
        raise WouldRaise(f"a complex number cannot be converted to {dtype}")
    if type(value) is int:
        try:
            return constant(ctx.b, dtype.type(value).item(), dtype)
        except OverflowError as error:
            raise WouldRaise(str(error)) from None
    x = element_of(ctx, value)
    if is_checked and dtype.kind in "iu" and x.dtype.kind in "iuf":
        require_fits(ctx, x, dtype)
        return x.cast(dtype)
    if kind is int and dtype.kind in "fc":
        x = x.cast(FLOAT64)
    return cast(x, dtype)


def require_fits(ctx: Context, x: Term, dtype: np.dtype) -> None:
    low, high = full_range(dtype)
    if x.dtype.kind == "f":
        fits = is_finite(x) & (x.op("trunc") >= float(low)) & (x < float(high + 1))
    else:
        least, most = full_range(x.dtype)
        fits = (x >= max(low, least)) & (x <= min(high, most))
    ctx.require(fits.atom, f"a number does not fit {dtype}")


def choices_of(value: Any) -> Choices:
    return value.choices if isinstance(value, Either) else [(TRUE, value)]


def each_choice(ctx: Context, work: Callable[..., Any], operands: Sequence[Any]) -> Choices:
    """`work`, which touches no memory, on each combination of its operands' choices."""
    results, failure = [], None
    for combination in itertools.product(*map(choices_of, operands)):
        conditions, values = zip(*combination)
        condition = ctx.all_of(conditions)
        if ctx.b.decided(condition) == FALSE:
            continue
        try:
            with ctx.only_if(condition):
                results.append((condition, work(*values)))
        except WouldRaise as error:
            failure = error
            ctx.require(ctx.b.op("not", condition), error.reason)
    if not results:
        raise failure or WouldRaise("a number has no possible type")
    return results


def distribute(ctx: Context, work: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """`work` on numbers of any types. It returns a number, or a tuple of them."""
    if not any(isinstance(operand, Either) for operand in operands):
        return work(*operands)
    conditions, results = zip(*each_choice(ctx, work, operands))
    if isinstance(results[0], tuple):
        return tuple(either(ctx, [*zip(conditions, column)]) for column in zip(*results))
    return either(ctx, [*zip(conditions, results)])


def choose(ctx: Context, condition: Atom, yes: Any, no: Any) -> Any:
    """`yes if condition else no`, for numbers."""
    return either(ctx, [(condition, yes), (ctx.b.op("not", condition), no)])


def either(ctx: Context, choices: Choices) -> Any:
    """The number whose condition holds. Exactly one does."""
    b = ctx.b
    flat = [
        (b.op("and", outer, inner), value)
        for outer, choice in choices
        for inner, value in choices_of(choice)
    ]
    flat = [choice for choice in flat if b.decided(choice[0]) != FALSE] or flat[:1]
    if len(flat) == 1:
        return flat[0][1]
    conditions: dict[type, Atom] = {}
    by_dtype: dict[np.dtype, list[tuple[Atom, Element]]] = {}
    for condition, value in flat:
        kind = type_of(value)
        conditions[kind] = b.op("or", condition, conditions.get(kind, FALSE))
        by_dtype.setdefault(NUMBERS[kind], []).append((condition, element(b, parts_of(ctx, value))))
    values = {dtype: _select_among(ctx, options) for dtype, options in by_dtype.items()}
    merged = [(when, number(values[NUMBERS[kind]], kind)) for kind, when in conditions.items()]
    return merged[0][1] if len(merged) == 1 else Either(tuple(merged))


def _select_among(ctx: Context, options: Choices) -> Element:
    result = options[-1][1]
    for condition, value in reversed(options[:-1]):
        result = select(Term(ctx.b, condition), value, result)
    return result


def settle(ctx: Context, value: Any, by: Callable[[Any], Any] = type_of) -> Any:
    """One choice to stand for an `Either` where only `by(choice)` matters. If that differs between
    the choices, this speculates: NumPy scalars usually take over from a Python starting value."""
    if not isinstance(value, Either):
        return value
    groups: dict[Any, list[tuple[Atom, Any]]] = {}
    for choice in sorted(value.choices, key=lambda choice: type_of(choice[1]) in PYTHON_NUMBERS):
        groups.setdefault((by(choice[1]), dtype_of(choice[1])), []).append(choice)
    for group in groups.values():
        holds = ctx.any_of(when for when, _ in group)
        first = group[0][1]
        if len(groups) == 1 or ctx.speculate(holds, f"a number is a {type_of(first).__name__}"):
            options = [(when, element_of(ctx, one)) for when, one in group]
            return number(_select_among(ctx, options), type_of(first))
    names = " or ".join(type_of(one).__name__ for _, one in value.choices)
    raise CompileError(f"this number may be {names}, depending on the data; give it one type")


def is_true(ctx: Context, value: Any) -> Term:
    return convert(ctx, value, BOOL)
