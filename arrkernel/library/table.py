"""Every function that compiles, by object, and the one way to call them."""

from __future__ import annotations

import cmath
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from arrkernel.errors import CompileError
from arrkernel.library import (
    attributes,
    creation,
    grids,
    histograms,
    indexing,
    joining,
    mapping,
    math_module,
    operators,
    parallel,
    pointwise,
    products,
    python_builtins,
    rearranging,
    reductions,
    sequences,
    signals,
    statistics,
    synonyms,
    ufuncs,
    views,
)
from arrkernel.library.context import Context, Functions
from arrkernel.library.values import NUMBERS, Method, is_number

Function = Callable[..., Any]

TOPICS: Mapping[str, Functions] = {
    "Ufuncs": ufuncs.FUNCTIONS,
    "Other element-wise functions": pointwise.FUNCTIONS,
    "Creation and conversion": creation.FUNCTIONS,
    "Views and reshaping": views.FUNCTIONS,
    "Ranges, grids and windows": grids.FUNCTIONS,
    "Joining and splitting": joining.FUNCTIONS,
    "Rolling, repeating, padding and triangles": rearranging.FUNCTIONS,
    "Indexing": indexing.FUNCTIONS,
    "Reductions and scans": reductions.FUNCTIONS,
    "Statistics": statistics.FUNCTIONS,
    "Histograms": histograms.FUNCTIONS,
    "Products": products.FUNCTIONS,
    "Samples and signals": signals.FUNCTIONS,
    "Other spellings": synonyms.FUNCTIONS,
    "Types and shapes": attributes.FUNCTIONS,
    "Python": operators.FUNCTIONS | sequences.FUNCTIONS | python_builtins.FUNCTIONS,
    "Math": math_module.FUNCTIONS,
    "Functions of functions": mapping.FUNCTIONS | parallel.FUNCTIONS,
}
UFUNC_METHODS: Mapping[str, Function] = {
    "reduce": reductions.reduce,
    "accumulate": reductions.accumulate,
    "reduceat": histograms.reduceat,
    "outer": ufuncs.outer,
    "at": histograms.at,
}
_FUNCTIONS = {function: one for topic in TOPICS.values() for function, one in topic.items()}

# On known numbers, and short lists of them, these give a number, and are simply called.
_FOLDED = {
    *ufuncs.FUNCTIONS,
    *python_builtins.FUNCTIONS,
    *NUMBERS,
    *[f for module in (math, cmath) for f in vars(module).values() if callable(f)],
    *(np.sum, np.prod, np.min, np.max, np.round, np.clip),
}


def _implementation(function: Any) -> Function | None:
    if isinstance(function, Method):
        return lambda ctx, /, *args, **kwargs: _invoke(
            function.function, f".{function.name}", ctx, (function.receiver, *args), kwargs
        )
    if inspect.isbuiltin(function) and isinstance(ufunc := function.__self__, np.ufunc):
        method = UFUNC_METHODS.get(function.__name__) if ufunc in ufuncs.FUNCTIONS else None
        return method and functools.partial(method, ufunc)
    if inspect.isfunction(function):
        # A public wrapper names its plain function, and a gradient brings its own rule.
        function = getattr(function, "__arrkernel_plain__", function)
        if compiled := getattr(function, "__arrkernel_compiled__", None):
            return compiled
    try:
        return _FUNCTIONS.get(function)
    except TypeError:  # It cannot be hashed.
        return None


def knows(function: Any) -> bool:
    """Whether `call` may take this function."""
    return _implementation(function) is not None


def call(
    ctx: Context, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
) -> Any:
    """Emit a call of a function that the library knows, and return its result."""
    kwargs = kwargs or {}
    if (implementation := _implementation(function)) is None:
        raise CompileError(f"{_name(function)} does not compile")
    if function in _FOLDED and _are_plain((*args, *kwargs.values())):
        result = operators.evaluate(function, *args, **kwargs)
        if all(map(is_number, result if isinstance(result, tuple) else [result])):
            return result
    return _invoke(implementation, function, ctx, args, kwargs)


def _are_plain(values: Sequence[Any]) -> bool:
    return all(
        _are_plain(value) if type(value) in (tuple, list) else type(value) in (*NUMBERS, str)
        for value in values
    )


def _name(function: Any) -> str:
    return function if isinstance(function, str) else getattr(function, "__name__", "this call")


def _invoke(
    implementation: Function,
    name: Any,
    ctx: Context,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    try:
        return implementation(ctx, *args, **kwargs)
    except TypeError as error:
        detail = str(error).partition("() ")[2]
        if not detail.startswith(("got ", "takes ", "missing ")) or not _is_ours(error):
            raise
        raise CompileError(
            f"{_name(name)} does not compile with these arguments: it {detail}"
        ) from None


def _is_ours(error: TypeError) -> bool:
    """Whether arguments failed to bind before any code but the library's had run."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__package__") == __package__:
        trace = trace.tb_next
    return trace is None
