"""Calling ufuncs. NumPy picks the loop; the formulas say what it computes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from arrkernel.errors import CompileError
from arrkernel.ir import BOOL
from arrkernel.library import complex_formulas, real_formulas
from arrkernel.library.arguments import as_dtype, flag, one_of, supported
from arrkernel.library.context import Context, Functions, WouldRaise
from arrkernel.library.elements import Element
from arrkernel.library.lazy import (
    Lazy,
    assign,
    finish,
    lazy,
    materialise,
    require_broadcasts_to,
    zipped,
)
from arrkernel.library.numbers import choices_of, distribute, dtype_of, settle
from arrkernel.library.selection import elementwise, note_recipe, update_selection
from arrkernel.library.values import Either, Scalar, Tensor, is_number, type_of

UFUNCS = real_formulas.FORMULAS.keys()
CASTINGS = ("no", "equiv", "safe", "same_kind", "unsafe")
_COMPARISONS = {np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal}
_WEAK = (int, float, complex)


@cache
def loop_dtypes(
    ufunc: np.ufunc,
    kinds: tuple[Any, ...],
    dtype: np.dtype | None = None,
    casting: Any = "same_kind",
) -> tuple[np.dtype, ...]:
    """`kinds` has a dtype or a weak Python type for each operand, and for each output, or None."""
    options: dict[str, Any] = {"casting": casting}
    if dtype is not None:
        options["signature"] = (None,) * ufunc.nin + (dtype,) * ufunc.nout
    try:
        return tuple(map(supported, ufunc.resolve_dtypes(kinds, **options)))
    except TypeError as error:
        raise WouldRaise(str(error)) from None


def formula_of(ctx: Context, ufunc: np.ufunc, dtype: np.dtype) -> Callable[..., Element]:
    """What a ufunc computes from elements, where the first has this dtype."""
    if ufunc is np.power and dtype.kind == "i":

        def checked_power(x: Element, y: Element) -> Element:
            ctx.require((y >= 0).atom, "an integer has a negative integer power")
            return real_formulas.power(x, y)

        return checked_power
    return (complex_formulas if dtype.kind == "c" else real_formulas).FORMULAS[ufunc]


def kind_of(value: Any) -> Any:
    """What NumPy's promotion sees of an array or a number: a dtype, or a weak Python type."""
    if isinstance(value, (Lazy, Tensor)):
        return value.dtype
    return type_of(value) if type_of(value) in _WEAK else dtype_of(value)


def operand(ctx: Context, value: Any) -> Any:
    """A number stays one, as it may be weak. Anything else becomes an array."""
    return value if is_number(value) else lazy(ctx, value)


def promoted(ctx: Context, *values: Any) -> list[Lazy]:
    """Arrays and numbers in their common dtype."""
    operands = [operand(ctx, value) for value in values]
    common = lambda kinds: np.result_type(*[k() if isinstance(k, type) else k for k in kinds])
    operands, dtype = _resolve(ctx, operands, common)
    return [lazy(ctx, one, supported(dtype)) for one in operands]


def _resolve(
    ctx: Context, operands: list[Any], resolve: Callable[..., Any]
) -> tuple[list[Any], Any]:
    """Promotion, where a number whose type depends on the data is settled only if that matters."""
    kinds = [[kind_of(choice) for _, choice in choices_of(one)] for one in operands]
    outcomes = {resolve(combination) for combination in itertools.product(*kinds)}
    if len(outcomes) == 1:
        return operands, outcomes.pop()
    return _resolve(ctx, [settle(ctx, one) for one in operands], resolve)


def _exactly_comparable(ctx: Context, operands: list[Any]) -> list[Any]:
    """NumPy compares an integer array with any Python int, even one that its dtype cannot hold."""
    kinds = [kind_of(pick) for one in operands for _, pick in choices_of(one)]
    if not all(kind is int or (isinstance(kind, np.dtype) and kind.kind in "iu") for kind in kinds):
        return operands
    strong = [np.iinfo(kind) for kind in kinds if kind is not int]

    def widened(one: Any) -> Any:
        if isinstance(one, Either):
            return distribute(ctx, widened, [one])
        if type_of(one) is not int:
            return one
        low, high = one.parts[0].interval if isinstance(one, Scalar) else (one, one)
        if strong and all(info.min <= low and high <= info.max for info in strong):
            return one
        if isinstance(one, Scalar):
            return Scalar(np.int64, one.parts)
        if -(2**63) <= one < 2**64:
            return dtype_of(one).type(one)
        return np.float64(math.inf if one > 0 else -math.inf)

    return [widened(one) for one in operands]


def _is_uniform(value: Any) -> bool:
    return is_number(value) or all(size == 1 for size in value.shape)


def outputs(
    ctx: Context,
    ufunc: np.ufunc,
    values: Sequence[Any],
    dtype: np.dtype | None = None,
    casting: str = "same_kind",
    out_dtypes: Sequence[np.dtype | None] = (),
) -> list[Lazy]:
    operands = [operand(ctx, value) for value in values]
    if ufunc in _COMPARISONS:
        operands = _exactly_comparable(ctx, operands)
    outs = tuple(out_dtypes) or (None,) * ufunc.nout
    operands, dtypes = _resolve(
        ctx, operands, lambda k: loop_dtypes(ufunc, k + outs, dtype, casting)
    )
    inputs = [lazy(ctx, one, wanted) for one, wanted in zip(operands, dtypes)]
    formula = formula_of(ctx, ufunc, dtypes[0])
    if ufunc is np.power and dtypes[0].kind == "f" and _is_uniform(operands[1]):
        is_hidden = ctx.differentiating and isinstance(operands[1], (Scalar, Either, Lazy))
        formula = formula if is_hidden else real_formulas.uniform_power
    if ufunc.nout == 1:
        return [zipped(ctx, formula, dtypes[-1], *inputs)]
    pick = lambda k: lambda *elements: formula(*elements)[k]
    return [zipped(ctx, pick(k), out, *inputs) for k, out in enumerate(dtypes[ufunc.nin :])]


def apply(ctx: Context, ufunc: np.ufunc, *values: Any) -> Lazy:
    """A ufunc's result, not yet computed."""
    return outputs(ctx, ufunc, values)[0]


def mask_argument(ctx: Context, where: Any) -> Lazy | None:
    if where is True:
        return None
    mask = lazy(ctx, where, None if isinstance(where, Tensor) else BOOL)
    if mask.dtype != BOOL:
        raise WouldRaise("`where` must be boolean")
    return mask


def order_argument(ctx: Context, order: Any, like: Lazy) -> list[int]:
    """The axes of a new array from slowest to fastest."""
    axes, kept = [*range(like.ndim)], like.order
    if one_of(order, "order", ("K", "C", "F", "A", None)) == "A":
        order = "F" if kept == axes[::-1] else "C"
    return {"C": axes, "F": axes[::-1]}.get(order, kept)


def _may_fail(ufunc: np.ufunc, operands: Sequence[Any]) -> bool:
    exponent = operands[-1]
    return ufunc is np.power and isinstance(exponent, Tensor) and exponent.dtype.kind == "i"


def call_ufunc(
    ufunc: np.ufunc,
    ctx: Context,
    /,
    *args: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: Any = "same_kind",
    order: Any = "K",
    subok: Any = True,
) -> Any:
    operands, given = args[: ufunc.nin], args[ufunc.nin :]
    if len(operands) < ufunc.nin or len(given) > ufunc.nout or (given and out is not None):
        raise WouldRaise(f"np.{ufunc.__name__} takes {ufunc.nin} operands")
    targets = list(given or (out if isinstance(out, tuple) else [out]))
    targets += [None] * (ufunc.nout - len(targets))
    if len(targets) > ufunc.nout or not all(t is None or isinstance(t, Tensor) for t in targets):
        raise CompileError("`out` must be an array for each result")
    flag(ctx, subok, "subok")
    options = dtype and as_dtype(dtype), one_of(casting, "casting", CASTINGS)
    out_dtypes = [target and target.dtype for target in targets]
    compute = lambda *values: outputs(ctx, ufunc, values, *options, out_dtypes)
    first = lambda *values: compute(*values)[0]

    is_plain = where is True and order == "K"
    if is_plain and not any(targets) and all(map(is_number, operands)):
        as_numbers = lambda *values: _one_or_all([finish(ctx, x) for x in compute(*values)])
        return distribute(ctx, as_numbers, operands)
    if is_plain and ufunc.nout == 1 and not _may_fail(ufunc, operands):
        if targets[0] is None:
            result = elementwise(ctx, first, operands)
            note_recipe(ctx, result, (ufunc, options), operands)
            return result
        if update_selection(ctx, targets[0], first, operands):
            return targets[0]
    return _write_results(ctx, compute(*operands), targets, mask_argument(ctx, where), order)


def _write_results(
    ctx: Context, results: list[Lazy], targets: list[Any], where: Lazy | None, order: Any
) -> Any:
    if len(results) > 1 and any(targets):  # The first output may be an input of the second.
        results = [lazy(ctx, materialise(ctx, result)) for result in results]
    delivered = []
    for result, target in zip(results, targets):
        if target is not None:
            require_broadcasts_to(ctx, result.shape, target.shape)
            assign(ctx, target, result, where)
        else:
            if where is not None:  # NumPy leaves the other elements undefined.
                result = zipped(ctx, lambda x, _: x, result.dtype, result, where)
            layout = order_argument(ctx, order, result)
            target = materialise(ctx, result, layout) if result.ndim else finish(ctx, result)
        delivered.append(target)
    return _one_or_all(delivered)


def _one_or_all(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def outer(ufunc: np.ufunc, ctx: Context, a: Any, b: Any, /, **options: Any) -> Any:
    if ufunc.nin != 2:
        raise WouldRaise("`outer` needs a ufunc of two operands")
    left, right = operand(ctx, a), operand(ctx, b)
    if isinstance(left, Lazy) and isinstance(right, Lazy):
        left = left.with_axes([*range(left.ndim), *[None] * right.ndim])
    return call_ufunc(ufunc, ctx, left, right, **options)


FUNCTIONS: Functions = {ufunc: partial(call_ufunc, ufunc) for ufunc in UFUNCS}
