"""From the front end's program to something that runs, and that leaves no trace if it fails."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from arrkernel import cpu, ir
from arrkernel.cpu import threads
from arrkernel.frontend.interface import Specialisation
from arrkernel.library.device_array import on_host
from arrkernel.lower.executable import Copy, Executable, Launch
from arrkernel.optimise import Optimised, optimise
from arrkernel.runtime.options import INTERPRETER, is_verifying


@functools.cache
def warm_up() -> None:
    """Load the native code that all CPU programs share, so that no first call has to."""
    cpu.compile_program(ir.Program("nothing", (), ir.Block(())))


def optimised(specialisation: Specialisation, target: str, fuse: bool) -> Optimised:
    """Every stage of a program, the front end's own first."""
    program = specialisation.program
    first = "differentiate" if specialisation.differentiated else "front end"
    cores = threads.count() if target == "cpu" else None
    result = optimise(program, fuse, is_verifying(), threads=cores)
    result.stages = {first: program, **result.stages}
    return result


class Compiled:
    """An optimised program on a target. `run` is the executable's, but undoes its writes when a
    check fails. `on_device` says that arguments may be device arrays, and results must be."""

    def __init__(self, stages: Optimised, target: str, fuse: bool, on_device: bool) -> None:
        program = stages.program
        self.stages = stages
        self.executable = _executable(program, target, fuse, on_device)
        at_risk = ir.params_at_risk(program)
        self.at_risk = [number for number, param in enumerate(program.params) if param in at_risk]
        run = self.executable.run
        if self.at_risk:
            run = functools.partial(_run_undoably, run, self.at_risk)
        self.run = functools.partial(_run_on_host, run) if on_device and target == "cpu" else run

    @property
    def can_be_undone(self) -> bool:
        """Whether any failure at all leaves the arguments as they were."""
        return len(ir.written_params(self.stages.program)) == len(self.at_risk)


def _executable(program: ir.Program, target: str, fuse: bool, on_device: bool) -> Executable:
    if target == INTERPRETER:
        return _Interpreted(program)
    is_parallel = any(isinstance(statement, ir.Sweep) for statement in ir.walk(program))
    if target == "cpu" or not (is_parallel or on_device):
        return cpu.compile_program(program)
    from arrkernel.runtime.offload import compile_for_device

    return compile_for_device(program, target, keep=on_device, merge=fuse)


def _run_on_host(run: Callable[..., tuple[Any, ...]], *arguments: Any) -> tuple[Any, ...]:
    return on_host(run, arguments, {})


def _run_undoably(
    run: Callable[..., tuple[Any, ...]], at_risk: Sequence[int], *arguments: Any
) -> tuple[Any, ...]:
    snapshots = [(arguments[number], arguments[number].copy("K")) for number in at_risk]
    try:
        return run(*arguments)
    except Exception:
        for array, snapshot in snapshots:
            array[...] = snapshot
        raise


class _Interpreted:
    def __init__(self, program: ir.Program) -> None:
        self._program = program
        self.run = functools.partial(ir.interpret, program)

    def events(self) -> list[Launch | Copy]:
        program = self._program
        return [Launch(program.name, INTERPRETER, "", 0.0, statements=program.body.body)]
