"""Python's rules for one index and one slice: negative values wrap, and slices are clamped.

Wrapping and clamping hide an index's polynomial from the optimiser. So where we cannot prove that
they are needless, we speculate that they are, and recompile with them if that proves wrong.
"""

from __future__ import annotations

from typing import Any

from arrkernel.errors import CompileError
from arrkernel.ir import INT64, ONE, ZERO, Atom, Const, Term
from arrkernel.ir.values import full_range
from arrkernel.library.arguments import to_index
from arrkernel.library.context import Context
from arrkernel.library.values import Range

_OUT_OF_BOUNDS = "an index is out of bounds"
_SLICES_STAY = "the arguments wrap and clamp slices as they did"
_REACH = 2**61
_DELIBERATE_WRAP = range(-8, 0)  # As in `x[i - 1]`, where `i` starts from 0.


def wrapped(ctx: Context, index: Term, size: Atom) -> Atom:
    """An element of an index array, as a checked position."""
    if index.dtype.kind == "u" and index.dtype.itemsize == 8:
        ctx.require((index < 2**63).atom, _OUT_OF_BOUNDS)
    at = index.cast(INT64)
    is_literal = at.atom.interval[0] > full_range(index.dtype)[0]  # Its sign is then no guess.
    if is_literal or not ctx.speculate((at >= 0).atom, "an index array has nothing negative"):
        at = (at < 0).select(at + size, at)
    return _checked(ctx, at.atom, size)


def _checked(ctx: Context, at: Atom, size: Atom) -> Atom:
    ctx.require(ctx.b.op("le", 0, at), _OUT_OF_BOUNDS)
    ctx.require(ctx.b.op("lt", at, size), _OUT_OF_BOUNDS)
    return at


def _relies_on(ctx: Context, slack: Atom, claim: str) -> bool:
    """Whether to take it that `slack >= 0`. What the arguments decide is one guess for the whole
    region, so that new values compile it again at most once."""
    holds = ctx.b.decided(ctx.b.op("le", 0, slack))
    if isinstance(holds, Const) or not ctx.is_fixed(slack):
        return ctx.speculate(holds, claim)
    if slack.estimate() < 0 or _SLICES_STAY in ctx.wrong_guesses:
        return False
    ctx.require(holds, claim, _SLICES_STAY)
    return True


def _from_start(ctx: Context, at: Atom, size: Atom, claim: str | None) -> Atom:
    """An index or a bound, counted from the start of its axis. With a claim, it may speculate."""
    is_negative = ctx.b.op("lt", at, 0)
    if isinstance(is_negative, Const):
        return at + size if is_negative.value else at
    low, high = at.interval
    if claim and low not in _DELIBERATE_WRAP and high > 0:
        if _relies_on(ctx, at, f"{claim} is not negative"):
            return at
        if _relies_on(ctx, -1 - at, f"{claim} is negative"):
            return at + size
    return ctx.b.select(is_negative, at + size, at)


def position(ctx: Context, index: Any, size: Atom) -> Atom:
    """An integer index, as a checked position."""
    at = to_index(ctx, index)
    return _checked(ctx, _from_start(ctx, at, size, None if ctx.is_fixed(at) else "an index"), size)


def _clamped(ctx: Context, at: Atom, low: Atom, high: Atom) -> Atom:
    if not _relies_on(ctx, at - low, "a slice starts within its axis"):
        at = ctx.b.op("max", at, low)
    if not _relies_on(ctx, high - at, "a slice ends within its axis"):
        at = ctx.b.op("min", at, high)
    return at


def _is_forward(ctx: Context, step: Atom) -> bool:
    ctx.require(ctx.b.op("ne", step, 0), "a step is zero")
    return ctx.decide(ctx.b.op("lt", 0, step), "a step is positive", step.estimate() > 0)


def _steps_in(ctx: Context, distance: Atom, stride: Atom) -> Atom:
    """How many strides start within a distance that is not negative."""
    return distance if stride == 1 else ctx.b.op("quot", distance + stride - 1, stride)


def _within_reach(ctx: Context, bound: Any) -> Atom:
    """A slice's bound or step, small enough that sums with sizes cannot overflow."""
    if type(bound) is int:
        return Const(max(min(bound, _REACH), -_REACH))
    at = Term(ctx.b, to_index(ctx, bound))
    if ctx.speculate(((at >= -_REACH) & (at <= _REACH)).atom, "a bound is not huge"):
        return at.atom
    return at.op("max", -_REACH).op("min", _REACH).atom


def resolve_slice(ctx: Context, key: slice, size: Atom) -> tuple[Atom, Atom, Atom]:
    """The first position, the count and the step."""
    step = ONE if key.step is None else _within_reach(ctx, key.step)
    is_forward = step is ONE or _is_forward(ctx, step)
    low, high = (ZERO, size) if is_forward else (Const(-1), size - 1)
    bounds = [low, high] if is_forward else [high, low]
    for k, bound in enumerate((key.start, key.stop)):
        if bound is not None:
            at = _from_start(ctx, _within_reach(ctx, bound), size, "a bound")
            bounds[k] = _clamped(ctx, at, low, high)
    start, stop = bounds
    distance = stop - start if is_forward else start - stop
    if not _relies_on(ctx, distance, "a slice's ends are in order"):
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
            ctx.require(((bound > -_REACH) & (bound < _REACH)).atom, "a range passes 64 bits")
    return Range(start, stop, step, _steps_in(ctx, ctx.b.op("max", distance, 0), stride))
