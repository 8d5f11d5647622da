"""Multiplying a derivative by a slope, so that a zero derivative gives exactly zero.

`np.where(x > 0, np.sqrt(x), 0)` hands a zero to a square root whose slope is NaN. A *guard* on each
product makes that zero, but in the inner loop of an all-pairs nest it costs more than the product.
A missing guard can only turn a zero into a NaN, which then shows in the result. So where guards
would be dear they are guessed to be needless, and the result is checked for NaNs instead.
"""

import math
from collections.abc import Callable, Sequence

from arrkernel.autodiff.emit import Derivative, zero
from arrkernel.autodiff.nests import bodies, trips_of
from arrkernel.ir import (
    BOOL,
    OPS,
    Array,
    Atom,
    Block,
    Builder,
    Const,
    Op,
    Term,
    Value,
    primitive,
    walk,
)

_MUCH_WORK = 2**14
_MUCH_REUSE = 8  # Points for each element read, beyond which memory no longer sets the pace.


def times(
    b: Builder, derivative: Derivative, slope: Derivative, is_guarded: bool = True, op: str = "mul"
) -> Derivative:
    if derivative is None or slope is None or zero(slope) in (derivative, slope):
        return None
    product = Term(b, b.op(op, derivative, slope))
    if not is_guarded or (isinstance(slope, Const) and math.isfinite(slope.value)):
        return product.atom
    # Only a NaN is replaced: a derivative that is zero may still have a derivative of its own.
    return (Term(b, derivative).eq(0) & product.ne(product)).select(0.0, product).atom


def chained(
    b: Builder,
    s: Op,
    result: Atom,
    args: Sequence[Atom],
    is_guarded: bool,
) -> Callable[[int, Atom], Derivative]:
    """What multiplies a derivative by an op's slope in one of its operands."""
    if s.op == "select":
        return lambda k, d: b.select(args[0], *((d, zero(d)) if k == 1 else (zero(d), d)))
    rule, y = OPS[s.op].slopes, Term(b, result)
    assert rule is not None, f"{s.op} has no derivative"
    slopes = [y.like(slope).atom for slope in rule(y, *(Term(b, arg) for arg in args))]
    op = "dot_mul" if s.op == "dot_mul" else "mul"
    return lambda k, d: times(b, b.cast(d, y.dtype), slopes[k], is_guarded, op)


def are_guards_dear(block: Block) -> bool:
    work = _busiest(block)
    data = sum(array.size.estimate() for array in block.free if isinstance(array, Array))
    has_product = any(isinstance(s, Op) and s.op == "dot_mul" for s in walk(block))
    return work >= _MUCH_WORK and (has_product or work >= _MUCH_REUSE * data)


def _busiest(block: Block) -> int:
    """How often the block's busiest statement runs."""
    counts = (trips_of(s) * _busiest(body) for s in block.body for body in bodies(s))
    return max(counts, default=1)


def check_no_nans(b: Builder, values: Sequence[Value], guess: str) -> None:
    for value in values:
        if isinstance(value, Array):
            with b.sweep([value.shape[axis] for axis in value.order]) as sweep:
                at = dict(zip(value.order, sweep.indices))
                element = b.load(value, [at[axis] for axis in range(len(at))])
                is_number = b.op("eq", element, element)
                if at:
                    (is_number,) = sweep.fold(primitive("and", BOOL), [is_number])
        else:
            is_number = b.op("eq", value, value)
        b.check(is_number, "a derivative is NaN", guess)
