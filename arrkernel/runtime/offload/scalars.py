"""Scalar ops as Python expressions, on Python's own numbers. Common ops are spelled out, since
they set sizes and steer loops between launches; all others go through the op's NumPy reference."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from arrkernel.ir import FLOAT64, Op
from arrkernel.ir.algebra import fits
from arrkernel.ir.ops import evaluate
from arrkernel.ir.values import full_range

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_BITWISE = {"and": "&", "or": "|", "xor": "^"}
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*"}


def spell(s: Op, operands: Sequence[str], constant: Callable[[Any], str]) -> str:
    """`constant` gives the name by which the expression can refer to an object."""
    dtype, source = s.result.dtype, s.args[-1]
    is_integer = dtype.kind in "iu"
    if symbol := _COMPARISONS.get(s.op) or _BITWISE.get(s.op):
        return f"{operands[0]} {symbol} {operands[1]}"
    if s.op == "select":
        return f"{operands[1]} if {operands[0]} else {operands[2]}"
    if s.op == "not" and not is_integer:
        return f"not {operands[0]}"
    if s.op in _ARITHMETIC and (is_integer or dtype == FLOAT64):
        exact = f"{operands[0]} {_ARITHMETIC[s.op]} {operands[1]}"
        return _wrapped(exact, dtype) if is_integer else exact
    if s.op in ("min", "max") and is_integer:
        return f"{s.op}({operands[0]}, {operands[1]})"
    if s.op in ("quot", "rem") and s.args[0].interval[0] >= 0 and source.interval[0] > 0:
        return f"{operands[0]} {'//' if s.op == 'quot' else '%'} {operands[1]}"
    if s.op == "quot":
        return f"{constant(_quotient)}({operands[0]}, {operands[1]})"
    if s.op == "cast" and is_integer and source.dtype.kind != "f":
        return f"+{operands[0]}" if fits(source.interval, dtype) else _wrapped(operands[0], dtype)
    return f"{constant(_reference(s))}({', '.join(operands)})"


def _wrapped(exact: str, dtype: np.dtype) -> str:
    low, high = full_range(dtype)
    return f"({exact} + {-low} & {high - low}) - {-low}"


def _quotient(dividend: int, divisor: int) -> int:
    """C's. The host may get here before a kernel's check has ruled out a zero divisor."""
    quotient = abs(dividend) // (abs(divisor) or 1)
    return quotient if (dividend < 0) == (divisor < 0) else -quotient


def _reference(s: Op) -> Callable[..., Any]:
    op, dtype, types = s.op, s.result.dtype, [arg.dtype.type for arg in s.args]

    @np.errstate(all="ignore")
    def apply(*values: Any) -> Any:
        return evaluate(op, dtype, [kind(value) for kind, value in zip(types, values)]).item()

    return apply
