"""From a program to a native function."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from arrkernel import ir
from arrkernel.cpu import cpython, engine, glue, interrupt, memory, threads
from arrkernel.cpu.context import BAD_ARGUMENTS, FIRST_CHECK, OUT_OF_MEMORY, Module
from arrkernel.cpu.engine import Effort, Support
from arrkernel.cpu.entry import ELAPSED, ENTRY, write_entry
from arrkernel.cpu.tuning import Tuning
from arrkernel.lower.executable import Copy, Launch


class Source:
    """A program as LLVM text, which may be for a machine that this one cannot run."""

    def __init__(self, program: ir.Program, tuning: Tuning) -> None:
        self.module = Module(program, tuning)
        write_entry(self.module, program)
        self.text = engine.join(*self.module.definitions)
        # Vector code is written as it should run. Scalar branches leave LLVM more to find.
        is_worth_more = self.module.has_branchy_loop and self.module.is_small
        self.effort = Effort.FULL if is_worth_more else Effort.LIGHT

    def support(self) -> list[Support]:
        linked = [cpython.SUPPORT, interrupt.SUPPORT, memory.support(), glue.support()]
        linked += self.module.linked
        return [*linked, threads.support()] if self.module.uses_threads else linked


class NativeProgram:
    def __init__(self, program: ir.Program, tuning: Tuning) -> None:
        self._program = program
        source = Source(program, tuning)
        self._text, self._notes = source.text, source.module.notes
        exports = [ENTRY, ELAPSED]
        library = engine.load(source.text, exports, source.support(), source.effort, tuning.machine)
        self._elapsed = ctypes.c_int64.from_address(library[ELAPSED])
        fail = partial(_raise, source.module.checks, len(program.params))
        dtypes = [result.dtype for result in program.body.results]
        self.run: Callable[..., tuple[Any, ...]] = cpython.builtin(library, ENTRY, fail, *dtypes)

    def events(self) -> list[Launch | Copy]:
        version = "; ".join(dict.fromkeys(self._notes)) or "scalar code on one thread"
        seconds, statements = self._elapsed.value / 1e9, self._program.body.body
        name = self._program.name
        return [Launch(name, "cpu", self._text, seconds, statements=statements, version=version)]


def compile_program(program: ir.Program, tuning: Tuning | None = None) -> NativeProgram:
    return NativeProgram(program, tuning or Tuning())


def _raise(checks: Sequence[ir.Check], params: int, status: int, size: int) -> None:
    if status >= FIRST_CHECK:
        raise ir.CheckFailed(checks[status - FIRST_CHECK])
    if status == OUT_OF_MEMORY:
        memory.raise_out_of_memory(size)
    if status == BAD_ARGUMENTS:
        raise TypeError(f"the program takes {params} arguments")
    raise KeyboardInterrupt
