"""Local identities of scalar ops, applied as each op is built.

Every rule keeps the exact bits of the result, so floats get very few: `x + 0` is not `x` when `x`
is -0.0. Integer arithmetic that cannot overflow becomes a polynomial, where it simplifies itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from arrkernel.ir.ops import evaluate
from arrkernel.ir.values import (
    BOOL,
    FALSE,
    INT64,
    TRUE,
    ZERO,
    Atom,
    Const,
    Interval,
    full_range,
    multiply_intervals,
    polynomial,
)

if TYPE_CHECKING:
    from arrkernel.ir.builder import Builder

_MOST_TERMS = 6
_MOST_FACTORS = 3


def simplify(b: Builder, op: str, args: tuple[Atom, ...], dtype: np.dtype) -> Atom | None:
    """A simpler atom with the op's value, if there is one."""
    if all(isinstance(arg, Const) for arg in args):
        with np.errstate(all="ignore"):
            operands = [np.array(_wrapped(arg), arg.dtype)[()] for arg in args]
            return Const(evaluate(op, dtype, operands), dtype)
    if op == "cast":
        return _cast(b, args[0], dtype)
    if op == "bitcast":
        source = (b.operands(args[0], "bitcast") or args)[0]
        return source if source.dtype == dtype else None
    rule = _RULES.get(op)
    return rule(b, *args) if rule else None


def interval_of(op: str, args: tuple[Atom, ...], dtype: np.dtype) -> Interval | None:
    """Constant bounds on an integer op's result, where they beat its dtype's."""
    if dtype.kind not in "iu" or args[-1].dtype.kind == "f":
        return None
    low, high = args[0].interval
    least, most = args[-1].interval
    match op:
        case "add":
            found = low + least, high + most
        case "sub":
            found = low - most, high - least
        case "mul":
            found = multiply_intervals((low, high), (least, most))
        case "neg":
            found = -high, -low
        case "min":
            found = min(low, least), min(high, most)
        case "max":
            found = max(low, least), max(high, most)
        case "select":
            found = min(args[1].interval[0], least), max(args[1].interval[1], most)
        case "cast":
            found = low, high
        case "quot" if low >= 0 and least >= 0:
            found = low // max(most, 1), high // max(least, 1)
        case "quot":
            found = -max(-low, high), max(-low, high)
        case "rem":
            limit = max(-least, most, 1) - 1
            found = max(min(low, 0), -limit), min(max(high, 0), limit)
        case "and" if low >= 0 or least >= 0:
            found = 0, min(top for bottom, top in ((low, high), (least, most)) if bottom >= 0)
        case "shr" if 0 <= least == most < 8 * dtype.itemsize:
            found = low >> least, high >> least
        case _:
            return None
    return found if fits(found, dtype) else None


def fits(interval: Interval, dtype: np.dtype) -> bool:
    low, high = full_range(dtype)
    return low <= interval[0] and interval[1] <= high


def _wrapped(constant: Atom) -> int | float:
    """Index arithmetic is exact, so on a path that is never taken it can pass 64 bits."""
    assert isinstance(constant, Const)
    return (constant.value + 2**63) % 2**64 - 2**63 if constant.dtype == INT64 else constant.value


def _is(atom: Atom, value: float) -> bool:
    return isinstance(atom, Const) and atom == Const(value, atom.dtype)


def _small_polynomial(candidate: Atom) -> Atom | None:
    small = len(candidate.terms) <= _MOST_TERMS
    shallow = all(len(monomial) <= _MOST_FACTORS for monomial in candidate.terms)
    return candidate if small and shallow and fits(candidate.interval, INT64) else None


def _add(b: Builder, x: Atom, y: Atom) -> Atom | None:
    if _is(y, -0.0) or (_is(y, 0) and _is_never_minus_zero(b, x)):
        return x
    inner = b.operands(x, "add")
    if inner and _is(inner[1], 0) and isinstance(y, Const):  # A sum, which starts from 0.0.
        return b.op("add", inner[0], y)
    return _small_polynomial(x + y) if x.dtype == INT64 else None


def _is_never_minus_zero(b: Builder, x: Atom, depth: int = 8) -> bool:
    if (terms := b.operands(x, "add")) and depth:
        return any(_is_never_minus_zero(b, term, depth - 1) for term in reversed(terms))
    factors = b.operands(x, "mul") or b.operands(x, "dot_mul")
    return (
        factors[0] == factors[1] if factors else bool(b.operands(x, "abs") or b.operands(x, "exp"))
    )


def _subtract(b: Builder, x: Atom, y: Atom) -> Atom | None:
    if _is(y, 0):
        return x
    return _small_polynomial(x - y) if x.dtype == INT64 else None


def _multiply(b: Builder, x: Atom, y: Atom) -> Atom | None:
    if _is(y, 1):
        return x
    if x.dtype == INT64 and min(len(x.terms), len(y.terms)) <= 1:
        return _small_polynomial(x * y)
    return b.op("neg", x) if x.dtype.kind == "f" and _is(y, -1) else None


def _divide(b: Builder, x: Atom, y: Atom) -> Atom | None:
    """Only a power of two has an exact reciprocal."""
    if isinstance(y, Const) and abs(math.frexp(y.value)[0]) == 0.5 and 1e-30 < abs(y.value) < 1e30:
        return b.op("mul", x, Const(1 / y.value, y.dtype))
    return None


def _negate(b: Builder, x: Atom) -> Atom | None:
    if inner := b.operands(x, "neg"):
        return inner[0]
    return _small_polynomial(-x) if x.dtype == INT64 else None


def _quotient(b: Builder, x: Atom, y: Atom) -> Atom | None:
    if _is(y, 1):
        return x
    parts = _split_multiple(b, x, y)
    return parts and parts[0]


def _remainder(b: Builder, x: Atom, y: Atom) -> Atom | None:
    if _is(y, 1):
        return Const(0, x.dtype)
    parts = _split_multiple(b, x, y)
    return parts and parts[1]


def _split_multiple(b: Builder, x: Atom, y: Atom) -> tuple[Atom, Atom] | None:
    """`(q, r)` where `x` is visibly `q * y + r`, with `0 <= r < y`: an index being unflattened."""
    if x.dtype != INT64 or len(y.terms) != 1:
        return None
    ((divisor, scale),) = y.terms.items()
    whole = {}
    for monomial, factor in x.terms.items():
        if factor % scale == 0 and all(monomial.count(v) >= divisor.count(v) for v in divisor):
            rest = list(monomial)
            for var in divisor:
                rest.remove(var)
            whole[tuple(rest)] = factor // scale
    quotient = polynomial(whole)
    if isinstance(y, Const) and () not in whole and x.terms.get((), 0) > 0 < scale:
        quotient += x.terms[()] // scale
    remainder = x - quotient * y
    exact = b.facts.at_most(ZERO, remainder) and b.facts.below(remainder, y)
    return (quotient, remainder) if exact and b.facts.at_most(ZERO, quotient) else None


def _extremum(larger: bool) -> Callable[[Builder, Atom, Atom], Atom | None]:
    def rule(b: Builder, x: Atom, y: Atom) -> Atom | None:
        if x.dtype.kind == "f":
            return x if x == y or _is(y, -math.inf if larger else math.inf) else None
        if b.facts.at_most(x, y):
            return y if larger else x
        return (x if larger else y) if b.facts.at_most(y, x) else None

    return rule


def _and(b: Builder, x: Atom, y: Atom) -> Atom | None:
    return x if x == y or y == TRUE else y if _is(y, 0) else None


def _or(b: Builder, x: Atom, y: Atom) -> Atom | None:
    return x if x == y or _is(y, 0) else y if y == TRUE else None


def _not(b: Builder, x: Atom) -> Atom | None:
    if inner := b.operands(x, "not"):
        return inner[0]
    for op, opposite in (("lt", "le"), ("le", "lt"), ("eq", "ne"), ("ne", "eq")):
        if (inner := b.operands(x, op)) and inner[0].dtype.kind != "f":
            return b.op(opposite, inner[1], inner[0])
    return None


def _first_unless_zero(b: Builder, x: Atom, y: Atom) -> Atom | None:
    return x if _is(y, 0) else None


def _less(b: Builder, x: Atom, y: Atom) -> Atom | None:
    if x.dtype.kind == "f":
        return None
    return TRUE if b.facts.below(x, y) else FALSE if b.facts.at_most(y, x) else None


def _less_or_equal(b: Builder, x: Atom, y: Atom) -> Atom | None:
    opposite = _less(b, y, x)
    return opposite and b.op("not", opposite)


def _equal(b: Builder, x: Atom, y: Atom) -> Atom | None:
    if x.dtype.kind == "f":
        return None
    if x.dtype == BOOL and isinstance(y, Const):
        return x if y.value else b.op("not", x)
    if b.facts.below(x, y) or b.facts.below(y, x):
        return FALSE
    return TRUE if b.facts.equal(x, y) else None


def _unequal(b: Builder, x: Atom, y: Atom) -> Atom | None:
    opposite = _equal(b, x, y)
    return opposite and b.op("not", opposite)


def _select(b: Builder, condition: Atom, yes: Atom, no: Atom) -> Atom | None:
    if isinstance(condition, Const):
        return yes if condition.value else no
    if yes == no:
        return yes
    if inner := b.operands(condition, "not"):
        return b.op("select", inner[0], no, yes)
    compared = b.operands(condition, "lt") or b.operands(condition, "le")
    if compared in ((yes, no), (no, yes)) and yes.dtype.kind in "iu":
        return b.op("min" if compared == (yes, no) else "max", yes, no)
    if yes.dtype == BOOL and isinstance(no, Const):
        return b.op("or", b.op("not", condition), yes) if no.value else b.op("and", condition, yes)
    if yes.dtype == BOOL and isinstance(yes, Const):
        return b.op("or", condition, no) if yes.value else b.op("and", b.op("not", condition), no)
    return None


def _cast(b: Builder, x: Atom, dtype: np.dtype) -> Atom | None:
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return b.op("ne", x, Const(0, x.dtype))
    if inner := b.operands(x, "cast"):
        source = inner[0]
        if source.dtype.kind == "f":
            lossless = x.dtype.kind == "f" and x.dtype.itemsize > source.dtype.itemsize
        else:
            lossless = x.dtype.kind != "f" and fits(source.interval, x.dtype)
        if lossless:
            return b.cast(source, dtype)
    return None


_RULES: dict[str, Callable[..., Atom | None]] = {
    "add": _add,
    "sub": _subtract,
    "mul": _multiply,
    "dot_mul": _multiply,
    "div": _divide,
    "neg": _negate,
    "quot": _quotient,
    "rem": _remainder,
    "min": _extremum(larger=False),
    "max": _extremum(larger=True),
    "and": _and,
    "or": _or,
    "xor": _first_unless_zero,
    "not": _not,
    "shl": _first_unless_zero,
    "shr": _first_unless_zero,
    "lt": _less,
    "le": _less_or_equal,
    "eq": _equal,
    "ne": _unequal,
    "select": _select,
}
