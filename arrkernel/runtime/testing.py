"""Ways into the compiler for its own tests."""

from collections.abc import Callable
from typing import Any

from arrkernel import ir
from arrkernel.frontend.interface import History
from arrkernel.frontend.specialise import specialise_call
from arrkernel.runtime.cells import parse_cell
from arrkernel.runtime.jitted import Jitted
from arrkernel.runtime.options import INTERPRETER, Options
from arrkernel.runtime.variants import program_arguments


def program_of(
    function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[ir.Program, Any]:
    """The front end's program for a whole call, and the arguments to run that program on."""
    specialisation = specialise_call(function, args, kwargs, History())
    return specialisation.program, program_arguments(specialisation, (function, args, kwargs))


def interpreted(function: Callable[..., Any], fuse: bool = True) -> Callable[..., Any]:
    """Like a strict `jit`, but the optimised IR runs on `ir.interpret`."""
    return Jitted(function, Options(INTERPRETER, strict=True, fuse=fuse))


def run_cell(source: str, namespace: dict[str, Any], out: str | None = None, **options: Any) -> Any:
    """What the magic does, with no IPython. The keywords are those of `Options`."""
    outputs = None if out is None else frozenset(out.split(","))
    return parse_cell(source, outputs).run(namespace, Options(**options))
