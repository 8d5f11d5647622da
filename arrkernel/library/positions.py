"""Python's rules for one index and one slice: negative values wrap, and slices are clamped.

Wrapping and clamping hide an index's polynomial from the optimiser. So where a bound changes inside
the region and cannot be proved in range, we speculate that it is, and recompile if it is not.
"""

from __future__ import annotations

from typing import Any

from arrkernel.errors import CompileError
from arrkernel.ir import INT64, ONE, ZERO, Atom, Const, Term
from arrkernel.library.arguments import to_index
from arrkernel.library.context import Context
from arrkernel.library.elements import known
from arrkernel.library.values import Range

_OUT_OF_BOUNDS = "an index is out of bounds"
_DELIBERATE_WRAP = range(-8, 0)  # As in `x[i - 1]`, where `i` starts from 0.


def wrapped(ctx: Context, index: Term, size: Atom) -> Atom:
    """An element of an index array, as a checked position."""
    if index.dtype.kind == "u" and index.dtype.itemsize == 8:
        ctx.require((index < 2**63).atom, _OUT_OF_BOUNDS)
    at = index.cast(INT64)
    return _checked(ctx, (at < 0).select(at + size, at).atom, size)


def _checked(ctx: Context, at: Atom, size: Atom) -> Atom:
    ctx.require(ctx.b.op("le", 0, at), _OUT_OF_BOUNDS)
    ctx.require(ctx.b.op("lt", at, size), _OUT_OF_BOUNDS)
    return at


def _from_start(ctx: Context, at: Atom, size: Atom, claim: str) -> Atom:
    """An index or a bound, counted from the start of its axis."""
    is_negative = ctx.b.op("lt", at, 0)
    if isinstance(is_negative, Const):
        return at + size if is_negative.value else at
    low, high = at.interval
    if not ctx.is_fixed(at) and low not in _DELIBERATE_WRAP and high > 0:
        if ctx.speculate(ctx.b.op("le", 0, at), f"{claim} is not negative"):
            return at
        if ctx.speculate(is_negative, f"{claim} is negative"):
            return at + size
    return ctx.b.select(is_negative, at + size, at)


def position(ctx: Context, index: Any, size: Atom) -> Atom:
    """An integer index, as a checked position."""
    return _checked(ctx, _from_start(ctx, to_index(ctx, index), size, "an index"), size)


def _clamped(ctx: Context, at: Atom, low: Atom, high: Atom, may_guess: bool) -> Atom:
    is_within = (Term(ctx.b, at) >= low) & (Term(ctx.b, at) <= high)
    if may_guess and known(is_within) is None and ctx.speculate(is_within.atom, "a slice fits"):
        return at
    return ctx.b.op("min", ctx.b.op("max", at, low), high)


def _is_forward(ctx: Context, step: Atom) -> bool:
    ctx.require(ctx.b.op("ne", step, 0), "a step is zero")
    return ctx.decide(ctx.b.op("lt", 0, step), "a step is positive", step.estimate() > 0)


def _steps_in(ctx: Context, distance: Atom, stride: Atom) -> Atom:
    """How many strides start within a distance that is not negative."""
    return distance if stride == 1 else ctx.b.op("quot", distance + stride - 1, stride)


def _within_reach(bound: Any) -> Any:
    return max(min(bound, 2**62), -(2**62)) if type(bound) is int else bound


def resolve_slice(ctx: Context, key: slice, size: Atom) -> tuple[Atom, Atom, Atom]:
    """The first position, the count and the step."""
    step = ONE if key.step is None else to_index(ctx, _within_reach(key.step))
    is_forward = step is ONE or _is_forward(ctx, step)
    low, high = (ZERO, size) if is_forward else (Const(-1), size - 1)
    bounds, may_guess = [low, high] if is_forward else [high, low], False
    for k, bound in enumerate((key.start, key.stop)):
        if bound is not None:
            at = to_index(ctx, _within_reach(bound))
            varies = not ctx.is_fixed(at)
            may_guess |= varies
            bounds[k] = _clamped(ctx, _from_start(ctx, at, size, "a bound"), low, high, varies)
    start, stop = bounds
    distance = stop - start if is_forward else start - stop
    if not (
        may_guess and ctx.speculate(ctx.b.op("le", 0, distance), "a slice's ends are in order")
    ):
        distance = ctx.b.op("max", distance, 0)
    return start, _steps_in(ctx, distance, step if is_forward else -step), step


def make_range(ctx: Context, *bounds: Any) -> Range | range:
    if not 1 <= len(bounds) <= 3:
        raise CompileError("range takes one to three arguments")
    atoms = [to_index(ctx, bound) for bound in bounds]
    if all(isinstance(atom, Const) for atom in atoms):
        ctx.require(ctx.b.op("ne", [*atoms, ONE, ONE][2], 0), "a step is zero")
        return range(*[atom.interval[0] for atom in atoms])
    start, stop, step = (ZERO, atoms[0], ONE) if len(atoms) == 1 else (*atoms, ONE)[:3]
    is_forward = step is ONE or _is_forward(ctx, step)
    distance, stride = (stop - start, step) if is_forward else (start - stop, -step)
    if max(map(abs, (distance + stride - 1).interval)) >= 2**63:
        for bound in (Term(ctx.b, atom) for atom in (start, stop, step)):
            ctx.require(((bound > -(2**61)) & (bound < 2**61)).atom, "a range passes 64 bits")
    return Range(start, stop, step, _steps_in(ctx, ctx.b.op("max", distance, 0), stride))
