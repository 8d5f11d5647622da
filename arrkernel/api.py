"""The public functions. `arrkernel` itself hands them out."""

import functools
from collections.abc import Callable
from typing import Any, overload

from arrkernel.library import combinators
from arrkernel.library.device_array import DeviceArray as DeviceArray
from arrkernel.runtime.calls import call_compiled
from arrkernel.runtime.gradients import grad as grad
from arrkernel.runtime.gradients import jvp as jvp
from arrkernel.runtime.gradients import value_and_grad as value_and_grad
from arrkernel.runtime.gradients import vjp as vjp
from arrkernel.runtime.jitted import Jitted
from arrkernel.runtime.options import Options
from arrkernel.runtime.report import Report as Report
from arrkernel.runtime.runs import Mismatch as Mismatch
from arrkernel.runtime.runs import current
from arrkernel.runtime.runs import last_run as last_run
from arrkernel.runtime.targets import TARGETS, resolve_target
from arrkernel.runtime.targets import synchronize as synchronize
from arrkernel.runtime.targets import to_device as to_device
from arrkernel.runtime.tracebacks import hide_our_frames


@overload
def jit[**Parameters, Result](
    f: Callable[Parameters, Result],
    target: str | None = None,
    strict: bool = False,
    *,
    fuse: bool = True,
) -> Jitted[Parameters, Result]: ...


@overload
def jit[**Parameters, Result](
    *, target: str | None = None, strict: bool = False, fuse: bool = True
) -> Callable[[Callable[Parameters, Result]], Jitted[Parameters, Result]]: ...


def jit(
    f: Any = None, target: str | None = None, strict: bool = False, *, fuse: bool = True
) -> Any:
    """Compile a function at its first call, as `%%arrgpu` compiles a cell. Also a decorator.

    The result behaves as `f` does. What cannot be compiled runs as Python, and `last_run` says why;
    with `strict`, array work that cannot be compiled raises `CompileError` instead. `target` is
    "auto", "cuda", "cpu" or "sim". The default is `ARRKERNEL_TARGET`, or else "auto".
    """
    if target is not None and target not in TARGETS:
        resolve_target(target)
    if f is None:
        return functools.partial(jit, target=target, strict=strict, fuse=fuse)
    if isinstance(f, staticmethod | classmethod):
        return type(f)(jit(f.__func__, target, strict, fuse=fuse))
    if not callable(f):
        hint = f": did you mean jit(target={f!r})?" if isinstance(f, str) else ""
        raise TypeError(f"jit needs a function, and was given a {type(f).__name__}{hint}")
    function = f.__ark_function__ if isinstance(f, Jitted) else f
    return Jitted(function, Options(target, strict, fuse))


def _compiling_itself[**Parameters, Result](
    plain: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """A combinator that is compiled wherever it is called. `plain` is its meaning, in Python."""

    @functools.wraps(plain)
    def combinator(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            if current.run is not None and current.run.is_twin:
                return plain(*args, **kwargs)
            return call_compiled(plain, args, kwargs)
        except BaseException as error:
            hide_our_frames(error)
            raise

    combinator.__arrkernel_plain__ = plain  # type: ignore[attr-defined]
    combinator.__module__ = "arrkernel"
    return combinator


map = _compiling_itself(combinators.map)
reduce = _compiling_itself(combinators.reduce)
scan = _compiling_itself(combinators.scan)
hist = _compiling_itself(combinators.hist)
segmented_reduce = _compiling_itself(combinators.segmented_reduce)
segmented_scan = _compiling_itself(combinators.segmented_scan)


def cuda_kernel(source: str, name: str, target: str | None = None) -> Any:
    """The `__global__` function `name` of CUDA C++ `source`, as a Python callable.

    Call it as `kernel(*args, grid=, block=, shared=0)`. It writes to its arrays in place. It runs
    on the GPU if one works, and otherwise in the simulator.
    """
    from arrkernel.runtime import handwritten

    return handwritten.cuda_kernel(source, name, target)
