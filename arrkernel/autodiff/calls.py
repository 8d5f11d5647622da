"""`grad`, `vjp` and `jvp` inside a region: from the user's function and values to blocks and back.

The function is evaluated on *stand-ins* for its arguments, so that it cannot confuse them with the
same arrays reached in another way, nor change the caller's. Once it has been differentiated, every
load from a stand-in becomes one from the real argument, so nothing is copied.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from arrkernel import ir
from arrkernel.autodiff.errors import GradientError
from arrkernel.autodiff.nests import free_scalars, loads, pointer_sources, writes
from arrkernel.autodiff.transforms import evaluate, pull_back, push_forward
from arrkernel.ir import Array, Binder, Block, Const, Term, Value, Var
from arrkernel.library import Context, Either, Scalar, Tensor, is_number, memory, type_of
from arrkernel.library.arguments import describe, fixed, flag
from arrkernel.library.lazy import copy, lazy, materialise
from arrkernel.library.numbers import convert, dtype_of, number, parts_of, settle
from arrkernel.library.values import scalar

Rebuild = Callable[[Sequence[Any]], Any]


@dataclass(frozen=True)
class _Input:
    """One array or number of an argument."""

    value: Any
    stand_in: Any

    @property
    def binder(self) -> Binder:
        return (
            self.stand_in.buffer.array if isinstance(self.value, Tensor) else self.stand_in.parts[0]
        )


@dataclass(frozen=True)
class _Trace:
    """A function as a block, whose results are its outputs' parts, and then `aux`'s."""

    block: Block
    inputs: list[_Input]
    arguments: list[tuple[int, Rebuild]]  # How many inputs each differentiated argument has.
    outputs: list[Any]
    rebuild: Rebuild
    aux: list[Any]
    rebuild_aux: Rebuild | None


def _flatten(ctx: Any, value: Any) -> tuple[list[Any], Rebuild]:
    leaves, rebuild = ctx.flatten(value)
    return [settle(ctx, leaf) if isinstance(leaf, Either) else leaf for leaf in leaves], rebuild


def _dtype(leaf: Any) -> np.dtype | None:
    return leaf.dtype if isinstance(leaf, Tensor) else dtype_of(leaf) if is_number(leaf) else None


def _input(ctx: Context, leaf: Any, what: str) -> _Input:
    dtype = _dtype(leaf)
    if dtype is None:
        raise GradientError(
            f"{what} is or holds a {describe(leaf)}; only floats, float arrays, and tuples,"
            " lists and dicts of them have derivatives"
        )
    if dtype.kind != "f":
        advice = "pass its real and imaginary parts" if dtype.kind == "c" else "convert it to float"
        raise GradientError(f"{what} has dtype {dtype}, and only floats have derivatives; {advice}")
    if isinstance(leaf, Tensor):
        strides = ir.dense_strides(leaf.shape, lazy(ctx, leaf).order)
        array = Array("", dtype, leaf.shape, strides)
        return _Input(leaf, Tensor.of(array, dtype, "fresh"))
    return _Input(leaf, Scalar(type_of(leaf), (Var("", dtype),)))


def _trace(
    ctx: Any,
    f: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    positions: Sequence[int],
    has_aux: bool,
) -> _Trace:
    args, arguments = list(args), []
    inputs: list[_Input] = []
    for position in positions:
        leaves, rebuild = _flatten(ctx, args[position])
        found = [
            leaf if leaf is None else _input(ctx, leaf, f"argument {position}") for leaf in leaves
        ]
        args[position] = rebuild([each and each.stand_in for each in found])
        inputs += filter(None, found)
        arguments.append((sum(map(bool, found)), _skipping_none(leaves, rebuild)))
    span, was_differentiating = ctx.b.span, ctx.differentiating
    ctx.differentiating = ctx.differentiated = True
    try:
        with ctx.b.scope() as statements:
            result, aux = ctx.call(f, args, kwargs), None
            ctx.b.span = span
            if has_aux:
                if not isinstance(result, tuple | list) or len(result) != 2:
                    raise GradientError(
                        "with has_aux, the function must return a pair (value, aux)"
                    )
                result, aux = result
            (outputs, rebuild), (extras, rebuild_aux) = _flatten(ctx, result), _flatten(ctx, aux)
            outputs, extras = ([_owned(ctx, x) for x in leaves] for leaves in (outputs, extras))
            parts = [part for leaf in (*outputs, *extras) for part in _parts(ctx, leaf)]
    finally:
        ctx.differentiating = was_differentiating
    block = Block(tuple(statements), tuple(parts))
    outer = [array for array in block.free if isinstance(array, Array)]
    for array in ir.Aliases(block).closure(ir.effects(block).writes).intersection(outer):
        reason = "the function writes to one of two arrays that share memory; copy one of them"
        ctx.require_apart(array, [other for other in outer if other is not array], reason)
    return _Trace(
        block, inputs, arguments, outputs, rebuild, extras, rebuild_aux if has_aux else None
    )


def _skipping_none(leaves: Sequence[Any], rebuild: Rebuild) -> Rebuild:
    def rebuilt(values: Sequence[Any]) -> Any:
        rest = iter(values)
        return rebuild([None if leaf is None else next(rest) for leaf in leaves])

    return rebuilt


def _owned(ctx: Context, leaf: Any) -> Any:
    """A result as an array of its own, whatever it was a view of."""
    return copy(ctx, leaf) if isinstance(leaf, Tensor) else leaf


def _parts(ctx: Context, leaf: Any) -> Sequence[Value]:
    if isinstance(leaf, Tensor):
        return [leaf.buffer.array]
    return parts_of(ctx, leaf) if is_number(leaf) else ()


def _like(ctx: Context, leaves: Sequence[Any], values: list[Any]) -> list[Any]:
    """Values of the leaves' types, which use up the first of the IR's `values`."""
    found = []
    for leaf in leaves:
        parts = [values.pop(0) for _ in _parts(ctx, leaf)]
        if isinstance(leaf, Tensor):
            found.append(Tensor.of(parts[0], leaf.dtype, "fresh"))
        else:
            found.append(scalar(type_of(leaf), parts) if parts else leaf)
    return found


class _Substituter(ir.Rewriter):
    """Emits a block in which some arrays are only loaded from, with tensors in their place."""

    def __init__(self, ctx: Context, given: Mapping[Any, Any]) -> None:
        self.tensors = {key: value for key, value in given.items() if isinstance(value, Tensor)}
        numbers = {k: parts_of(ctx, v)[0] for k, v in given.items() if k not in self.tensors}
        super().__init__(ctx.b, numbers)

    def load(self, s: ir.Load) -> None:
        if s.array not in self.tensors:
            super().load(s)
            return
        tensor, at = self.tensors[s.array], self.each(s.indices)
        place = memory.places(self.b, tensor, at)[0]
        self.bind([s.result], [self.b.load(tensor.buffer.array, place)])


def _emit(ctx: Context, block: Block, given: Mapping[Any, Any]) -> list[Any]:
    return list(_Substituter(ctx, given).splice(block))


def _guess(ctx: Context) -> Callable[[str], str | None]:
    span = ctx.b.span

    def guess(claim: str) -> str | None:
        outer, ctx.b.span = ctx.b.span, span
        key = ctx.guess(claim)
        ctx.b.span = outer
        return key

    return guess


def _derivatives(ctx: Context, inputs: Sequence[Any], values: list[Any]) -> list[Any]:
    """As arrays and NumPy scalars."""
    found = _like(ctx, inputs, values)
    return [x if isinstance(x, Tensor) else number(convert(ctx, x, dtype_of(x))) for x in found]


def _by_argument(trace: _Trace, leaves: list[Any]) -> tuple[Any, ...]:
    return tuple(rebuild([leaves.pop(0) for _ in range(n)]) for n, rebuild in trace.arguments)


# grad and value_and_grad


def _positions(argnums: Any, count: int) -> list[int]:
    numbers = list(argnums) if isinstance(argnums, tuple | list) else [argnums]
    if not numbers or any(type(k) is bool or not isinstance(k, int | np.integer) for k in numbers):
        raise GradientError(f"argnums must be an integer or a tuple of them, not {argnums!r}")
    if not all(-count <= k < count for k in numbers):
        given = f"{count} positional argument{'s' * (count != 1)}"
        raise GradientError(f"argnums={argnums!r}, but the function was called with {given}")
    positions = [int(k) % count for k in numbers]
    if len(set(positions)) < len(positions):
        raise GradientError(f"argnums={argnums!r} names an argument twice")
    return positions


def _require_real_scalar(trace: _Trace) -> None:
    result = trace.rebuild(trace.outputs)
    dtype = _dtype(result)
    if dtype is None:
        advice = "; to return more beside it, pass has_aux=True" * isinstance(result, tuple)
        what = "None" if result is None else f"a {describe(result)}"
        raise GradientError(f"grad needs a function that returns one float, not {what}{advice}")
    if isinstance(result, Tensor) and result.ndim:
        shape = tuple(
            size.value if isinstance(size, Const) else size.estimate() for size in result.shape
        )
        raise GradientError(
            f"grad needs a function that returns one float, not an array of shape {shape};"
            " sum it, or use vjp"
        )
    if dtype.kind != "f":
        raise GradientError(f"grad needs a function that returns a real float, not {dtype}")


def value_and_gradient(
    ctx: Context, f: Any, argnums: Any, has_aux: Any, /, *args: Any, **kwargs: Any
) -> tuple[Any, Any]:
    argnums = fixed(ctx, argnums, "argnums")
    trace = _trace(
        ctx, f, args, kwargs, _positions(argnums, len(args)), flag(ctx, has_aux, "has_aux")
    )
    _require_real_scalar(trace)
    result = trace.block.results[0]
    one = Const(1, result.dtype)
    seed = ctx.b.alloc(result.dtype, (), one) if isinstance(result, Array) else one
    seeds = [seed, *[None] * len(trace.block.results[1:])]
    block = pull_back(ctx.b, trace.block, [x.binder for x in trace.inputs], seeds, _guess(ctx))
    values = _emit(ctx, block, {x.binder: x.value for x in trace.inputs})
    (value,), aux = _like(ctx, trace.outputs, values), _like(ctx, trace.aux, values)
    gradients = _by_argument(trace, _derivatives(ctx, [x.value for x in trace.inputs], values))
    return (
        (value, trace.rebuild_aux(aux)) if trace.rebuild_aux else value,
        gradients if isinstance(argnums, tuple | list) else gradients[0],
    )


def gradient(ctx: Context, f: Any, argnums: Any, has_aux: Any, /, *args: Any, **kwargs: Any) -> Any:
    value, gradients = value_and_gradient(ctx, f, argnums, has_aux, *args, **kwargs)
    return (gradients, value[1]) if flag(ctx, has_aux, "has_aux") else gradients


# jvp and vjp


def _directions(ctx: Context, given: Any, likes: Sequence[Any], what: str) -> dict[Binder, Any]:
    """For each of `likes`, a new variable and the tangent or cotangent that it stands for."""
    leaves = [leaf for leaf in _flatten(ctx, given)[0] if leaf is not None]
    if len(leaves) != len(likes):
        raise GradientError(f"{len(likes)} arrays or numbers need a {what}, but {len(leaves)} came")
    found: dict[Binder, Any] = {}
    for leaf, like in zip(leaves, likes):
        dtype, kind = _dtype(like), _dtype(leaf)
        assert dtype is not None
        if kind is None or kind.kind == "c":
            raise GradientError(f"a {what} must be real, not a {describe(leaf)} of {kind}")
        shape, source = like.shape if isinstance(like, Tensor) else (), lazy(ctx, leaf, dtype)
        reason = f"a {what} must have the shape of the value that it belongs to"
        agree = [ctx.b.op("eq", *pair) for pair in zip(shape, source.shape)]
        if source.ndim != len(shape) or ir.FALSE in agree:
            wanted, got = (tuple(n.estimate() for n in each) for each in (shape, source.shape))
            raise GradientError(f"{reason}, {wanted}, not {got}")
        for condition in agree:
            ctx.require(condition, reason)
        if isinstance(like, Tensor):
            is_ready = isinstance(leaf, Tensor) and leaf.dtype == dtype
            found[like.buffer.array.fresh({})] = leaf if is_ready else materialise(ctx, source)
        else:
            found[Var("", dtype)] = number(source.at(()))
    return found


def _require_real_results(trace: _Trace, name: str) -> list[Any]:
    leaves = [leaf for leaf in trace.outputs if leaf is not None]
    for leaf in leaves:
        if (dtype := _dtype(leaf)) is None or dtype.kind != "f":
            raise GradientError(
                f"{name} needs a function that returns real floats, not {dtype or describe(leaf)};"
                " to return more beside them, pass has_aux=True"
            )
    return leaves


def jvp(ctx: Context, f: Any, primals: Any, tangents: Any, has_aux: Any) -> tuple[Any, ...]:
    primals, tangents = (
        rebuild(leaves) for leaves, rebuild in (_flatten(ctx, x) for x in (primals, tangents))
    )
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise GradientError(
            "jvp takes a tuple of arguments and a tuple of tangents: jvp(f, (x,), (dx,))"
        )
    trace = _trace(ctx, f, primals, {}, range(len(primals)), flag(ctx, has_aux, "has_aux"))
    outputs = _require_real_results(trace, "jvp")
    directions = _directions(ctx, tangents, [x.stand_in for x in trace.inputs], "tangent")
    block = push_forward(
        ctx.b, trace.block, dict(zip([x.binder for x in trace.inputs], directions)), _guess(ctx)
    )
    values = _emit(ctx, block, {x.binder: x.value for x in trace.inputs} | directions)
    result, aux = trace.rebuild(_like(ctx, trace.outputs, values)), _like(ctx, trace.aux, values)
    pair = result, _skipping_none(trace.outputs, trace.rebuild)(_derivatives(ctx, outputs, values))
    return (*pair, trace.rebuild_aux(aux)) if trace.rebuild_aux else pair


def linearise(ctx: Context, f: Any, has_aux: Any, /, *args: Any) -> tuple[Any, ...]:
    """The value, `aux`, a function to pull back with, and the values that it must be given.

    Those are copies of all that `f` read, and the pullback runs `f`'s block again. So it may be
    called at any later time, in any region, any number of times.
    """
    trace = _trace(ctx, f, args, {}, range(len(args)), flag(ctx, has_aux, "has_aux"))
    count = len(_require_real_results(trace, "vjp"))
    block, given = trace.block, {x.binder: x.value for x in trace.inputs}
    whole = Block(block.body, (*block.results, *given))  # The inputs' types have variables too.
    passed = [array for s in ir.walk(block) for array in pointer_sources(s)]
    written = [array for s in block.body for array in writes(s)]
    others = dict.fromkeys([*free_scalars(whole), *loads(block), *passed, *written])
    captured = [binder for binder in others if binder in whole.free and binder not in given]
    arguments = _by_argument(trace, [_owned(ctx, value) for value in given.values()])
    saved = tuple(
        number(Term(ctx.b, x)) if isinstance(x, Var) else copy(ctx, Tensor.of(x, x.dtype, "merged"))
        for x in captured
    )
    values = _emit(ctx, evaluate(ctx.b, block, list(given)), given)
    result, aux = trace.rebuild(_like(ctx, trace.outputs, values)), _like(ctx, trace.aux, values)

    def pullback() -> None:
        """A name for this block, by which the front end can tell it from others."""

    shortened = Block(block.body, block.results[:count])
    pullback.__arrkernel_compiled__ = partial(_pull, shortened, list(given), captured)  # type: ignore[attr-defined]
    return result, trace.rebuild_aux and trace.rebuild_aux(aux), pullback, (arguments, saved)


def _pull(
    block: Block,
    inputs: list[Binder],
    captured: list[Binder],
    ctx: Any,
    state: tuple[Any, Sequence[Any]],
    cotangent: Any,
) -> tuple[Any, ...]:
    ctx.differentiated = True
    (leaves, rebuild), saved = _flatten(ctx, state[0]), state[1]
    arguments = [leaf for leaf in leaves if leaf is not None]
    renamer = ir.Rewriter(ctx.b)
    renamer.values = {x: parts_of(ctx, v)[0] for x, v in zip(captured, saved) if isinstance(x, Var)}
    arrays = {x: value for x, value in zip(captured, saved) if isinstance(x, Array)}
    given = dict(zip(renamer.fresh([*inputs, *arrays]), [*arguments, *arrays.values()]))
    block = renamer.block(block)
    if any(var not in block.free for y in block.results for var in ir.variables_of(y)[1:]):
        raise GradientError("vjp needs a function whose results' shapes do not depend on the data")
    likes = [
        Tensor.of(y, y.dtype, "fresh") if isinstance(y, Array) else number(Term(ctx.b, y))
        for y in block.results
    ]
    directions = _directions(ctx, cotangent, likes, "cotangent")
    block = pull_back(
        ctx.b, block, list(given)[: len(inputs)], list(directions), _guess(ctx), given
    )
    values = _emit(ctx, block, given | directions)[len(likes) :]
    return _skipping_none(leaves, rebuild)(_derivatives(ctx, arguments, values))


def pull(ctx: Context, pullback: Any, state: Any, cotangent: Any, /) -> Any:
    return pullback.__arrkernel_compiled__(ctx, state, cotangent)
