"""Making the operators of folds, scans and accumulations, each with a neutral element."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from arrkernel.ir.nodes import Block, Op, Operator
from arrkernel.ir.values import BOOL, Atom, Const, Var, full_range

if TYPE_CHECKING:
    from arrkernel.ir.builder import Builder

PRIMITIVES = ("add", "mul", "min", "max", "and", "or", "xor")


@cache
def primitive(op: str, dtype: np.dtype) -> Operator:
    """One of `PRIMITIVES` as an operator. The neutral of a float sum is -0.0, which alone leaves
    every value as it is; NumPy's `sum` also starts from 0.0."""
    low, high = (-math.inf, math.inf) if dtype.kind == "f" else full_range(dtype)
    all_bits = -1 if dtype.kind == "i" else high
    neutral = {"add": -0.0, "mul": 1, "min": high, "max": low, "and": all_bits}.get(op, 0)
    left, right, result = Var("a", dtype), Var("b", dtype), Var("", dtype)
    body = Block((Op(result, op, (left, right)),), (result,))
    return Operator((left,), (right,), body, (Const(neutral, dtype),), True, op)


def make_operator(
    b: Builder,
    dtypes: Sequence[np.dtype],
    combine: Callable[[tuple[Var, ...], tuple[Var, ...]], Sequence[Atom]],
    neutral: Sequence[Atom] | None,
    commutes: bool,
) -> Operator:
    """An operator from its body. One that is just a primitive op is recognised as such.

    Any other that has no `neutral` gains one more value, last: a flag that is true for a real
    element. So pass `TRUE` after the values if `len(operator.neutral) > len(dtypes)`.
    """
    left = tuple(Var("a", dtype) for dtype in dtypes)
    right = tuple(Var("b", dtype) for dtype in dtypes)
    body = b.block(lambda: combine(left, right))
    match body.body:
        case [Op(result, op, args)] if (
            op in PRIMITIVES and body.results == (result,) and set(args) == {*left, *right}
        ):
            return primitive(op, result.dtype)
    if neutral is not None:
        return Operator(left, right, body, tuple(neutral), commutes)

    from arrkernel.ir.rewrite import inline  # It builds on the builder, which builds on this.

    has_left, has_right = Var("has_a", BOOL), Var("has_b", BOOL)

    def guarded() -> list[Atom]:
        values = b.branch(
            b.op("and", has_left, has_right),
            lambda: inline(b, body, {}),
            lambda: [b.select(has_left, x, y) for x, y in zip(left, right)],
        )
        return [*values, b.op("or", has_left, has_right)]

    zeros = tuple(Const(0, dtype) for dtype in (*dtypes, BOOL))
    return Operator((*left, has_left), (*right, has_right), b.block(guarded), zeros, commutes)
