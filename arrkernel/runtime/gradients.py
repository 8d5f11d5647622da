"""`grad`, `value_and_grad`, `vjp` and `jvp`, with JAX's conventions.

The front end inlines the public functions, and hands what they call to `autodiff`. Anywhere else,
those calls compile themselves. A derivative has no Python to fall back on: where it cannot be
compiled, or a check fails, the function is run plainly in case it has an error of its own to show.
"""

import copy
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

from arrkernel.autodiff.errors import GradientError
from arrkernel.errors import CompileError
from arrkernel.library.context import WouldRaise
from arrkernel.runtime.calls import call_only_compiled
from arrkernel.runtime.tracebacks import hide_our_frames

Function = Callable[..., Any]


def _primitive(name: str, plainly: Function) -> Function:
    """What calls `autodiff.calls.<name>` in compiled code. `plainly` takes the same arguments."""

    def compiled(*args: Any, **kwargs: Any) -> Any:
        return getattr(importlib.import_module("arrkernel.autodiff.calls"), name)(*args, **kwargs)

    def primitive(*args: Any, **kwargs: Any) -> Any:
        try:
            try:
                return call_only_compiled(primitive, args, kwargs)
            except CompileError as error:
                refusal = error
            if isinstance(refusal, WouldRaise):
                plainly(*args, **kwargs)
            raise GradientError(_explained(refusal.reason), refusal.span)
        except BaseException as error:
            hide_our_frames(error)
            raise

    primitive.__code__ = primitive.__code__.replace(co_name=name)  # Caches go by code.
    primitive.__name__ = primitive.__qualname__ = f"_{name}"
    primitive.__arrkernel_compiled__ = compiled  # type: ignore[attr-defined]
    return primitive


def _explained(reason: str) -> str:
    """The usual advice on an opaque call is about speed, and would not help here."""
    call, is_opaque, _ = reason.partition("() does not compile; ")
    if is_opaque:
        reason = (
            f"{call}() does not compile, and all of a differentiated function must. Call it outside"
            " (pass its result in, or return its arguments with has_aux), or write it with the"
            " functions in docs/numpy.md"
        )
    return f"cannot differentiate: {reason}"


def _call_on_copies(f: Function, args: Sequence[Any], kwargs: Any = None) -> None:
    f(*copy.deepcopy(args), **(kwargs or {}))


def _plain_call(f: Function, argnums: Any, has_aux: bool, /, *args: Any, **kwargs: Any) -> None:
    _call_on_copies(f, args, kwargs)


_gradient = _primitive("gradient", _plain_call)
_value_and_gradient = _primitive("value_and_gradient", _plain_call)
_jvp = _primitive("jvp", lambda f, primals, *rest: _call_on_copies(f, primals))
_linearise = _primitive("linearise", lambda f, has_aux, *args: _call_on_copies(f, args))
_pull = _primitive("pull", lambda *args: None)


def _inlined[F: Function](function: F) -> F:
    function.__arrkernel_inline__ = True  # type: ignore[attr-defined]
    return function


@_inlined
def grad(f: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """The function that gives the gradient of `f`, which returns one float.

    `argnums` says by which positional argument, or gives a tuple of them for a tuple of gradients.
    Such an argument is a float, a float array, or a tuple, list or dict of those, and its gradient
    has the same form. With `has_aux`, `f` returns `(value, aux)`, and this `(gradient, aux)`.
    """
    return functools.partial(_gradient, f, argnums, has_aux)


@_inlined
def value_and_grad(
    f: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Function:
    """Like `grad`, but the function returns `(value, gradient)`, or `((value, aux), gradient)`."""
    return functools.partial(_value_and_gradient, f, argnums, has_aux)


@_inlined
def jvp(f: Function, xs: Sequence[Any], dxs: Sequence[Any], has_aux: bool = False) -> Any:
    """`f(*xs)` and its derivative in the direction `dxs`, by forward mode; then `aux`, if any."""
    return _jvp(f, xs, dxs, has_aux)


@_inlined
def vjp(f: Function, *xs: Any, has_aux: bool = False) -> Any:
    """`f(*xs)` and its pullback; then `aux`, if any.

    The pullback takes a cotangent of the value's form, and returns a tuple: one for each of `xs`.
    """
    value, aux, block, state = _linearise(f, has_aux, *xs)
    pullback = functools.partial(_pull, block, state)
    return (value, pullback, aux) if has_aux else (value, pullback)
