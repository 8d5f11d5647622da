"""Arithmetic on numbers of uncertain type, done once rather than once for each type.

In `total = 0; for v in x: total += v`, `total` is a Python int on the first trip and a NumPy float
after it. Adding under each type and selecting would hide that the loop is a sum. So each such
number has a *widest form*, which holds its value whatever its type, and an operation is done on
that alone wherever it emits the very same IR as it would for each narrower type.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from arrkernel import ir, library
from arrkernel.errors import CompileError
from arrkernel.frontend.templates import convert, numbers_of, widest_form, width
from arrkernel.library import NUMBERS, Either, type_of

if TYPE_CHECKING:
    from arrkernel.frontend.evaluator import Evaluator


def apply(ev: Evaluator, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    is_uncertain = any(isinstance(operand, Either) for operand in operands)
    if not is_uncertain or not all(map(library.is_number, operands)):
        return ev.apply(function, operands)
    types = _result_types(ev, function, operands)
    if types is None:
        return ev.apply(function, operands)
    wide = ev.apply(function, [widest_form(ev, operand) for operand in operands])
    if len(types) == 1:
        return wide
    exact = ev.apply(function, operands)  # Only for the conditions and the narrower values.
    if not isinstance(exact, Either):
        return exact

    def shared(number: Any) -> Any:
        kind = type_of(number)
        is_as_wide = NUMBERS[kind] == NUMBERS[type_of(wide)]
        return library.scalar(kind, library.parts_of(ev, wide)) if is_as_wide else number

    result = Either(tuple((condition, shared(number)) for condition, number in exact.choices))
    ev.widened[result] = wide
    return result


def _result_types(
    ev: Evaluator, function: Callable[..., Any], operands: Sequence[Any]
) -> set[type] | None:
    """The types that the result may have, if widening first always equals widening afterwards."""
    options = [numbers_of(operand) for operand in operands]
    widest = [max(map(type_of, numbers), key=width) for numbers in options]
    types = set()
    with ev.b.scope() as statements:
        for numbers in itertools.product(*options):
            try:
                widened = [_as_type(ev, *pair) for pair in zip(numbers, widest)]
                exact, wide = (library.call(ev, function, each) for each in (numbers, widened))
            except CompileError:
                return None
            if not all(type_of(result) in NUMBERS for result in (exact, wide)):
                return None
            if width(type_of(exact)) > width(type_of(wide)):
                return None
            if convert(ev, exact, NUMBERS[type_of(wide)]) != [*library.parts_of(ev, wide)]:
                return None
            types |= {type_of(exact), type_of(wide)}
    return None if any(isinstance(statement, ir.Check) for statement in statements) else types


def _as_type(ev: Evaluator, number: Any, kind: type) -> Any:
    is_already = type_of(number) is kind
    return number if is_already else library.scalar(kind, convert(ev, number, NUMBERS[kind]))
