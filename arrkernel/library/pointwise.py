"""Element-wise functions that are not ufuncs."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from arrkernel import ir
from arrkernel.errors import CompileError
from arrkernel.ir import BOOL, FLOAT64, INT64, Term
from arrkernel.library import creation, indexing, reductions, views
from arrkernel.library.arguments import MISSING, fixed_int, flag, one_of, shape_of, size_of
from arrkernel.library.context import Context, Functions, WouldRaise
from arrkernel.library.elements import (
    Complex,
    Element,
    cast,
    is_finite,
    is_inf,
    is_nan,
    on_parts,
    select,
)
from arrkernel.library.lazy import (
    Lazy,
    assign,
    copy,
    counting,
    deliver,
    finish,
    lazy,
    materialise,
    require_same_shape,
    tensor,
    zipped,
)
from arrkernel.library.memory import load
from arrkernel.library.numbers import convert, distribute, element_of, number
from arrkernel.library.overlaps import assign_array
from arrkernel.library.selection import elementwise
from arrkernel.library.statistics import inexact
from arrkernel.library.ufuncs import CASTINGS, apply, call_ufunc, mask_argument, promoted
from arrkernel.library.values import PYTHON_NUMBERS, Tensor, is_number, real_dtype, type_of

_MOST_CANDIDATES = 64


def where(ctx: Context, condition: Any, x: Any = MISSING, y: Any = MISSING, /) -> Any:
    if x is MISSING:
        return indexing.nonzero(ctx, condition)
    if y is MISSING:
        raise WouldRaise("np.where needs both choices or neither")

    def compute(flags: Any, *choices: Any) -> Lazy:
        yes, no = promoted(ctx, *choices)
        return zipped(ctx, select, yes.dtype, lazy(ctx, flags, BOOL), yes, no)

    return tensor(ctx, elementwise(ctx, compute, [condition, x, y]))


def select_first(ctx: Context, condlist: Any, choicelist: Any, default: Any = 0) -> Tensor:
    if not (isinstance(condlist, (list, tuple)) and isinstance(choicelist, (list, tuple))):
        raise CompileError("np.select compiles for two lists")
    conditions = [lazy(ctx, condition) for condition in condlist]
    if len(condlist) != len(choicelist) or {flags.dtype for flags in conditions} != {BOOL}:
        raise WouldRaise("np.select needs a boolean condition for each choice")
    *choices, result = promoted(ctx, *choicelist, default)
    for flags, choice in reversed([*zip(conditions, choices)]):
        result = zipped(ctx, select, result.dtype, flags, choice, result)
    return materialise(ctx, result, range(result.ndim))


def _reachable(ctx: Context, bound: Any, dtype: np.dtype, is_low: bool) -> Any:
    """A Python int beyond an integer dtype, on the side where it clips nothing, is its limit."""
    if type_of(bound) is not int or dtype.kind not in "iu":
        return bound
    limit = np.iinfo(dtype).min if is_low else np.iinfo(dtype).max
    if type(bound) is int:
        return (max if is_low else min)(bound, limit)
    return number(element_of(ctx, bound).op("max" if is_low else "min", min(limit, 2**63 - 1)), int)


def _limited(ctx: Context, ufunc: np.ufunc, values: Lazy, limit: Lazy) -> Lazy:
    """A float that equals its limit stays as it is, which keeps the sign of a zero."""
    if values.dtype.kind != "f" or ctx.differentiating:
        return apply(ctx, ufunc, values, limit)
    is_beyond = operator.lt if ufunc is np.maximum else operator.gt
    formula = lambda x, bound: (is_beyond(x, bound) | is_nan(bound)).select(bound, x)
    return zipped(ctx, formula, values.dtype, values, limit)


def clip(
    ctx: Context,
    a: Any,
    a_min: Any = MISSING,
    a_max: Any = MISSING,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    if a_min is MISSING and a_max is MISSING:
        a_min, a_max = min, max
    elif a_min is MISSING or a_max is MISSING or min is not None or max is not None:
        raise WouldRaise("np.clip needs `a_min` and `a_max`, or else `min` or `max`")
    bounds = {np.maximum: a_min, np.minimum: a_max}
    given = {ufunc: bound for ufunc, bound in bounds.items() if bound is not None}

    def compute(array: Any, *limits: Any) -> Lazy:
        values = lazy(ctx, array)
        reachable = [
            _reachable(ctx, x, values.dtype, u is np.maximum) for u, x in zip(given, limits)
        ]
        values, *common = promoted(ctx, values, *reachable)
        for ufunc, limit in zip(given, common):
            values = _limited(ctx, ufunc, values, limit)
        return values

    if out is None:
        return elementwise(ctx, compute, [a, *given.values()])
    return call_ufunc(np.positive, ctx, compute(a, *given.values()), out=out)


def round_(ctx: Context, a: Any, decimals: Any = 0, out: Any = None) -> Any:
    places = fixed_int(ctx, decimals, "the number of decimals")
    if abs(places) > 22:
        raise CompileError("rounding compiles for up to 22 decimals")
    scale = 10.0 ** abs(places)

    def formula(x: Term) -> Term:
        if x.dtype.kind != "f":
            return x if places >= 0 else cast(formula(x.cast(FLOAT64)), x.dtype)
        return (x * scale).op("rint") / scale if places >= 0 else (x / scale).op("rint") * scale

    if lazy(ctx, a).dtype == BOOL:
        raise CompileError("rounding booleans gives float16, which does not compile")
    compute = lambda array: lazy(ctx, array).map(on_parts(formula))
    return elementwise(ctx, compute, [a]) if out is None else deliver(ctx, compute(a), out)


def _closeness(
    ctx: Context, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False
) -> Lazy:
    if type_of(b) in (bool, int):
        b = number(convert(ctx, b, FLOAT64), float)
    if type_of(b) not in PYTHON_NUMBERS:
        b = inexact(lazy(ctx, b))
    size = number(abs(element_of(ctx, b)), float) if is_number(b) else apply(ctx, np.absolute, b)
    if all(type_of(x) in PYTHON_NUMBERS for x in (size, rtol, atol)):
        scaled, floor = convert(ctx, size, FLOAT64), convert(ctx, atol, FLOAT64)
        slack: Any = number(floor + convert(ctx, rtol, FLOAT64) * scaled, float)
    else:
        slack = apply(ctx, np.add, atol, apply(ctx, np.multiply, rtol, size))
    gap = apply(ctx, np.absolute, apply(ctx, np.subtract, a, b))
    matches_nan = flag(ctx, equal_nan, "equal_nan")

    def formula(is_near: Term, x: Element, y: Element) -> Term:
        is_close = is_near & is_finite(y) | x.eq(y)
        return is_close | is_nan(x) & is_nan(y) if matches_nan else is_close

    return zipped(ctx, formula, BOOL, apply(ctx, np.less_equal, gap, slack), *promoted(ctx, a, b))


def _all_true(ctx: Context, flags: Lazy) -> Any:
    return number(element_of(ctx, reductions.all_(ctx, flags)), bool)


def array_equal(ctx: Context, a1: Any, a2: Any, equal_nan: Any = False) -> Any:
    left, right = lazy(ctx, a1), lazy(ctx, a2)
    same = [ctx.b.op("eq", size, other) for size, other in zip(left.shape, right.shape)]
    if left.ndim != right.ndim or not all(ctx.decide(one, "two shapes are equal") for one in same):
        return False
    matches = apply(ctx, np.equal, left, right)
    if flag(ctx, equal_nan, "equal_nan"):
        matches = zipped(
            ctx, lambda same, x, y: same | is_nan(x) & is_nan(y), BOOL, matches, left, right
        )
    return _all_true(ctx, matches)


def nan_to_num(
    ctx: Context, x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    values = lazy(ctx, x)
    if values.dtype.kind in "fc":
        real = real_dtype(values.dtype)
        largest = np.finfo(real).max
        chosen = nan, largest if posinf is None else posinf, -largest if neginf is None else neginf
        if not all(map(is_number, chosen)):
            raise CompileError("nan_to_num compiles with numbers as replacements")
        blank, top, bottom = (convert(ctx, value, real) for value in chosen)
        clean = lambda v: is_nan(v).select(blank, is_inf(v).select((v > 0).select(top, bottom), v))
        values = values.map(on_parts(clean))
    in_place = not flag(ctx, copy, "copy") and isinstance(x, Tensor) and x.ndim
    return deliver(ctx, values, x if in_place else None)


def part(index: int) -> Callable[..., Any]:
    """`.real` or `.imag`."""

    def of_number(ctx: Context, value: Any) -> Any:
        x, kind = element_of(ctx, value), type_of(value)
        found = (x.real, x.imag)[index] if isinstance(x, Complex) else (x, x.like(0))[index]
        if kind is bool:
            return number(found.cast(INT64), int)
        return number(found, float if kind is complex else kind if kind in PYTHON_NUMBERS else None)

    def function(ctx: Context, val: Any) -> Any:
        if is_number(val):
            return distribute(ctx, lambda one: of_number(ctx, one), [val])
        return views.part_of(ctx, tensor(ctx, val), index)

    return function


def angle(ctx: Context, z: Any, deg: Any = False) -> Any:
    z = tensor(ctx, z)
    rise = views.part_of(ctx, z, 1) if z.dtype.kind == "c" else 0
    radians = apply(ctx, np.arctan2, rise, views.part_of(ctx, z, 0))
    return finish(
        ctx, radians.map(lambda x: x * (180 / math.pi)) if flag(ctx, deg, "deg") else radians
    )


def sinc(ctx: Context, x: Any) -> Any:
    scaled = apply(ctx, np.multiply, math.pi, lazy(ctx, x))
    ratio = apply(ctx, np.divide, apply(ctx, np.sin, scaled), scaled)
    formula = lambda y, value: select(y.eq(y.like(0)), y.like(1), value)
    return finish(ctx, zipped(ctx, formula, scaled.dtype, scaled, ratio))


def _test(formula: Callable[[Element], Term]) -> Callable[..., Any]:
    return lambda ctx, x: finish(ctx, lazy(ctx, x).map(formula, BOOL))


def _is_infinity(sign: int) -> Callable[[Element], Term]:
    def formula(x: Element) -> Term:
        if isinstance(x, Complex):
            raise WouldRaise("a complex infinity has no sign")
        return x.eq(sign * math.inf) if x.dtype.kind == "f" else is_inf(x)

    return formula


def _has_imaginary_part(x: Element) -> Term:
    return x.imag.ne(0) if isinstance(x, Complex) else Term(x.b, ir.FALSE)


def polyval(ctx: Context, p: Any, x: Any) -> Any:
    coefficients, points = tensor(ctx, p), lazy(ctx, x)
    if coefficients.ndim != 1:
        raise CompileError("polyval compiles for a vector of coefficients")
    dtype = np.result_type(coefficients.dtype, points.dtype)
    ctx.require(ctx.b.op("lt", 0, coefficients.size), "a polynomial has no coefficients")

    def horner(at: Element) -> Element:
        step = lambda value, coefficient: value * at + coefficient
        coefficient = lambda k: cast(load(ctx.b, coefficients, [k]), dtype)
        return reductions.fold_in_order(ctx, step, at.like(0), coefficients.size, coefficient)

    return finish(ctx, points.astype(dtype).map(horner))


def copyto(ctx: Context, dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    if not isinstance(dst, Tensor):
        raise WouldRaise("np.copyto needs an array to copy to")
    source = promoted(ctx, dst, src)[1] if type_of(src) in PYTHON_NUMBERS else lazy(ctx, src)
    if not np.can_cast(source.dtype, dst.dtype, one_of(casting, "casting", CASTINGS)):
        raise WouldRaise(f"{source.dtype} cannot be cast to {dst.dtype}")
    if where is True and isinstance(src, Tensor):
        assign_array(ctx, dst, src)
    else:
        assign(ctx, dst, source, mask_argument(ctx, where))


def unravel_index(ctx: Context, indices: Any, shape: Any, order: Any = "C") -> tuple[Any, ...]:
    flat, sizes = indexing.integer_array(ctx, indices).astype(INT64), shape_of(ctx, shape)
    axes = range(len(sizes))[:: -1 if one_of(order, "order", ("C", "F")) == "F" else 1]

    def along(size: ir.Atom, stride: ir.Atom) -> Any:
        def formula(k: Term) -> Term:
            ctx.require(((k >= 0) & (k < ir.product(sizes))).atom, "an index is out of bounds")
            return k.op("quot", stride).op("rem", size)

        return finish(ctx, flat.map(formula))

    return tuple(map(along, sizes, ir.dense_strides(sizes, axes)))


def ravel_multi_index(ctx: Context, multi_index: Any, dims: Any) -> Any:
    sizes = shape_of(ctx, dims)
    if not isinstance(multi_index, (tuple, list)) or len(multi_index) != len(sizes):
        raise CompileError("ravel_multi_index compiles for a tuple with an index for each axis")

    def formula(*at: Term) -> Term:
        for k, size in zip(at, sizes):
            ctx.require(((k >= 0) & (k < size)).atom, "an index is out of bounds")
        steps = map(operator.mul, [k.atom for k in at], ir.dense_strides(sizes))
        return Term(ctx.b, ir.total(steps))

    arrays = [indexing.integer_array(ctx, index).astype(INT64) for index in multi_index]
    return finish(ctx, zipped(ctx, formula, INT64, *arrays))


def choose(ctx: Context, a: Any, choices: Any) -> Any:
    if not isinstance(choices, (list, tuple)) or not choices:
        raise CompileError("np.choose compiles for a list of choices")
    options = promoted(ctx, *choices)

    def formula(k: Term, result: Element, *others: Element) -> Element:
        ctx.require(((k >= 0) & (k < len(options))).atom, "a choice is out of range")
        for position, other in enumerate(others, 1):
            result = select(k.eq(position), other, result)
        return result

    keys = indexing.integer_array(ctx, a).astype(INT64)
    return finish(ctx, zipped(ctx, formula, options[0].dtype, keys, *options))


def piecewise(ctx: Context, x: Any, condlist: Any, funclist: Any) -> Tensor:
    x = tensor(ctx, x)
    if not (x.ndim and isinstance(condlist, (list, tuple)) and isinstance(funclist, (list, tuple))):
        raise CompileError("np.piecewise compiles for an array and two lists")
    masks = [tensor(ctx, lazy(ctx, flags, BOOL)) for flags in condlist]
    if len(funclist) == len(masks) + 1:
        masks.append(call_ufunc(np.invert, ctx, reductions.any_(ctx, masks, 0)))
    if len(funclist) != len(masks):
        raise WouldRaise("np.piecewise needs a function for each condition")
    result = creation.full_like(ctx, x, 0)
    for mask, piece in zip(masks, funclist):
        value = piece if is_number(piece) else ctx.call(piece, [indexing.getitem(ctx, x, mask)])
        indexing.setitem(ctx, result, mask, value)
    return result


def putmask(ctx: Context, a: Any, /, mask: Any, values: Any) -> None:
    if not isinstance(a, Tensor):
        raise WouldRaise("np.putmask needs an array")
    flags, source = lazy(ctx, mask, BOOL), lazy(ctx, values)
    for given in (flags, source) if source.ndim else (flags,):
        require_same_shape(ctx, given.shape, a.shape, "np.putmask's operands differ in shape")
    copyto(ctx, a, values, "same_kind" if is_number(values) else "safe", tensor(ctx, flags))


def isin(ctx: Context, element: Any, test_elements: Any, *, invert: Any = False) -> Tensor:
    """Each element is compared with every candidate, so there must be few of those."""
    values, candidates = lazy(ctx, element), views.flattened(tensor(ctx, test_elements))
    if not ctx.speculate(ctx.b.op("le", candidates.size, _MOST_CANDIDATES), "isin has few values"):
        raise CompileError(f"np.isin compiles for up to {_MOST_CANDIDATES} test elements")
    matches = apply(ctx, np.equal, values.with_axes([*range(values.ndim), None]), candidates)
    found = lazy(ctx, reductions.any_(ctx, matches, -1))
    return materialise(ctx, found.map(operator.invert) if flag(ctx, invert, "invert") else found)


def vander(ctx: Context, x: Any, N: Any = None, increasing: Any = False) -> Tensor:
    column = lazy(ctx, x)
    if column.ndim != 1:
        raise WouldRaise("np.vander needs a vector")
    column = column.astype(np.promote_types(column.dtype, int)).with_axes([0, None])
    shape = column.shape[0], column.shape[0] if N is None else size_of(ctx, N)
    factor = lambda k, value: select(k.eq(0), value.like(1), value)
    factors = zipped(ctx, factor, column.dtype, counting(ctx, shape[1]), column)
    powers = reductions.accumulate(np.multiply, ctx, factors, 1)
    return powers if flag(ctx, increasing, "increasing") else copy(ctx, views.flip(ctx, powers, 1))


FUNCTIONS: Functions = {
    np.where: where,
    np.select: select_first,
    np.clip: clip,
    np.round: round_,
    np.around: round_,
    np.fix: lambda ctx, x: call_ufunc(np.trunc, ctx, x),
    np.isclose: lambda ctx, *args, **options: finish(ctx, _closeness(ctx, *args, **options)),
    np.allclose: lambda ctx, *args, **options: _all_true(ctx, _closeness(ctx, *args, **options)),
    np.array_equal: array_equal,
    np.nan_to_num: nan_to_num,
    np.real: part(0),
    np.imag: part(1),
    np.angle: angle,
    np.sinc: sinc,
    np.isposinf: _test(_is_infinity(1)),
    np.isneginf: _test(_is_infinity(-1)),
    np.iscomplex: _test(_has_imaginary_part),
    np.isreal: _test(lambda x: ~_has_imaginary_part(x)),
    np.polyval: polyval,
    np.copyto: copyto,
    np.unravel_index: unravel_index,
    np.ravel_multi_index: ravel_multi_index,
    np.choose: choose,
    np.piecewise: piecewise,
    np.putmask: putmask,
    np.isin: isin,
    np.vander: vander,
}
