"""The steps of Python's `sum`, which is compensated while it adds Python's own floats.

Beside the total goes what its roundings have *lost*, by Neumaier's method. That is put back at the
end, or as soon as a NumPy scalar or an array joins the sum.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from arrkernel.ir import Term
from arrkernel.library.context import Context
from arrkernel.library.elements import Complex, Element, is_finite
from arrkernel.library.numbers import choices_of, convert, distribute, element_of
from arrkernel.library.python_numbers import python_number
from arrkernel.library.values import PYTHON_NUMBERS, type_of

NOTHING_LOST = (0.0, 0.0)  # Of the real and the imaginary part.
_COMPENSATED = (float, complex)


def added(
    ctx: Context, total: Any, lost: Any, item: Any, add: Callable[[Any, Any], Any]
) -> tuple[Any, Any]:
    """The next total, and what has been lost by then."""
    if not _may_be(total, _COMPENSATED):
        return add(total, item), lost
    if not _may_be(item, PYTHON_NUMBERS):
        return add(restored(ctx, total, lost), item), NOTHING_LOST

    def step(total: Any, item: Any) -> tuple[Any, ...]:
        kinds = type_of(total), type_of(item)
        if kinds[0] not in _COMPENSATED or kinds[1] not in PYTHON_NUMBERS or kinds == _COMPENSATED:
            return add(restored(ctx, total, lost), item), *NOTHING_LOST
        term = convert(ctx, item, PYTHON_NUMBERS[complex if kinds[1] is complex else float])
        errors = [*lost]
        for k, (x, y) in enumerate(zip(_parts(element_of(ctx, total)), _parts(term))):
            error = (abs(x) >= abs(y)).select((x - (x + y)) + y, (y - (x + y)) + x)
            errors[k] = python_number(element_of(ctx, lost[k]) + error)
        return add(total, item), *errors

    following, *errors = distribute(ctx, step, [total, item])
    return following, tuple(errors)


def restored(ctx: Context, total: Any, lost: Any) -> Any:
    """The total, with what it has lost."""

    def whole(one: Any) -> Any:
        if type_of(one) not in _COMPENSATED:
            return one
        pairs = zip(_parts(element_of(ctx, one)), [element_of(ctx, error) for error in lost])
        parts = [(error.ne(0) & is_finite(error)).select(x + error, x) for x, error in pairs]
        return python_number(Complex(*parts) if parts[1:] else parts[0])

    return distribute(ctx, whole, [total]) if _may_be(total, _COMPENSATED) else total


def _may_be(value: Any, kinds: Any) -> bool:
    return any(type_of(choice) in kinds for _, choice in choices_of(value))


def _parts(x: Element) -> list[Term]:
    return [x.real, x.imag] if isinstance(x, Complex) else [x]
