"""Vectorised float32 and float64 math functions, as LLVM IR text.

Each is within 4 ulp, with C's special values. On one machine a result depends on the argument
alone: not on the lane count, nor on the other lanes. The fast path is inlined into the caller's
loop; the few arguments that it does not cover go to libm in a cold branch.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
from numpy.typing import DTypeLike

from arrkernel.cpu.machine import Machine, host
from arrkernel.cpu.mathlib import exponential, libm, logarithm, powers, special, trigonometric
from arrkernel.cpu.mathlib.vectors import FLOATS, Body, Vector

FUNCTIONS: dict[str, Callable[..., Vector]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "arcsinh": logarithm.arcsinh,
    "arccosh": logarithm.arccosh,
    "arctanh": logarithm.arctanh,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "arcsin": trigonometric.arcsin,
    "arccos": trigonometric.arccos,
    "arctan": trigonometric.arctan,
    "arctan2": trigonometric.arctan2,
    "pow": powers.power,
    "cbrt": powers.cbrt,
    "hypot": powers.hypot,
    "fmod": powers.fmod,
    "nextafter": powers.nextafter,
    "erf": special.erf,
    "erfc": special.erfc,
    "gamma": partial(libm.every_lane, "tgamma"),
    "lgamma": partial(libm.every_lane, "lgamma"),
}
BINARY = {"arctan2", "pow", "hypot", "fmod", "nextafter"}
_NEED_FMA = {"sin", "cos", "tan", "pow", "cbrt", "fmod", "erfc"}


@cache
def define(
    name: str, dtype: DTypeLike, lanes: int, machine: Machine | None = None, inlined: bool = True
) -> tuple[str, str]:
    """The symbol (without "@") and the text of a function, to be added with `engine.join`.

    Its arguments and result are vectors of `lanes` floats, or plain floats for one lane.
    """
    width = 8 * np.dtype(dtype).itemsize
    body = Body(f"ark_{name}_f{width}x{lanes}", lanes, machine or host())
    names = ["%x", "%y"] if name in BINARY else ["%x"]
    parameters = [Vector(body, FLOATS[width], each) for each in names]
    if name in _NEED_FMA and not body.machine.has_fma:
        result = libm.every_lane(name, *parameters)
    else:
        result = FUNCTIONS[name](*parameters)
    signature = f"{result.type} @{body.symbol}({', '.join(map(str, parameters))})"
    attribute = "alwaysinline" if inlined else "noinline"
    lines = [f"define internal {signature} {attribute} nounwind {{", *body.lines]
    return body.symbol, "\n".join([*body.definitions, *lines, f"  ret {result}", "}"])
