"""The CUDA kernels behind one task: the plans made so far, each printed as a Python function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from arrkernel.cuda.device import Device, Limits
from arrkernel.cuda.plan import KernelLaunch, Plan, Task, Word
from arrkernel.ir import (
    INT64,
    TRUE,
    Aliases,
    Alloc,
    Array,
    Block,
    Op,
    Program,
    Stmt,
    Store,
    Sweep,
    Var,
    dense_strides,
    effects,
    product,
    total,
    written_params,
)
from arrkernel.library.device_array import whole_words
from arrkernel.runtime.offload.prepare import is_dense
from arrkernel.runtime.offload.steps import KernelCall
from arrkernel.runtime.offload.text import Text
from arrkernel.runtime.offload.transport import Transport


@dataclass(frozen=True)
class Launched:
    """What the records of all launches of one kernel share."""

    launch: KernelLaunch
    statements: tuple[Stmt, ...]

    def described(self, grid: Any, shared: int) -> dict[str, Any]:
        """The fields of a `Launch` that do not depend on its having run."""
        launch = self.launch
        return {
            "name": launch.name,
            "source": launch.source,
            "statements": self.statements,
            "source_spans": launch.source_spans,
            "grid": grid,
            "block": launch.block,
            "shared": shared,
            "version": launch.version,
        }


class KernelCode:
    def __init__(
        self, call: KernelCall, program: Program, misaligned: set[Array], limits: Limits
    ) -> None:
        arrays = frozenset(param for param in program.params if isinstance(param, Array))
        main: Any = None if call.main is None else call.body.body[call.main]
        self.task = Task(program, main, arrays - misaligned)
        self.written = written_params(program)
        self.overwritten = _overwritten(program)
        self._limits = limits
        self._sizes = [p for p in program.params if isinstance(p, Var) and p.dtype == INT64]
        self._typical_plan = self.plan_for({})
        self._plans: list[Callable[..., bool]] = []

    def plan_for(self, known: Mapping[Any, Any]) -> Plan:
        """A plan for these values of the task's parameters, and typical values of the rest."""
        from arrkernel.cuda.generate import generate

        values = {size: known[size] for size in self._sizes if size in known}
        return generate(replace(self.task, values=values), self._limits)

    def load(self, device: Device) -> None:
        """Compile ahead of the run, unless the plan rests on sizes that only the run will tell."""
        plan = self._typical_plan
        assumed = Block(plan.guards, (plan.holds,)).free
        if all(var.typical is not None for var in assumed if isinstance(var, Var)):
            self._plans.append(self._printed(plan, device))

    def call(self, transport: Transport, *arguments: Any) -> None:
        """Takes an address for each array parameter, and a number for each scalar."""
        for plan in self._plans:
            if plan(transport, *arguments):
                return
        fitting = self.plan_for(dict(zip(self.task.program.params, arguments)))
        self._plans.append(self._printed(fitting, transport.device))
        holds = self._plans[-1](transport, *arguments)
        assert holds, "a plan does not hold for the sizes that it was made for"

    def _printed(self, plan: Plan, device: Device) -> Callable[..., bool]:
        """A function that makes the plan's launches, or returns False if its guards fail."""
        text = Text()
        for s in (*plan.setup, *plan.guards):
            if isinstance(s, Op):
                text.op(s)
        if plan.holds != TRUE:
            text.line(f"if not {text.value(plan.holds)}: return False")
        kept = []
        for s in plan.setup:
            if isinstance(s, Alloc) and s.fill is None:
                name = text.name(s.array)
                nbytes = f"{text.constant(whole_words)}({text.nbytes(s.array)})"
                text.line(f"{name}_memory = transport.device.allocate({nbytes})")
                text.line(f"{name} = {name}_memory.address")
            elif isinstance(s, Alloc):
                kept.append(s.array)
        if kept:
            sizes = "".join(text.nbytes(array) + ", " for array in kept)
            scratch = f"transport.scratch({text.constant(object())}, ({sizes}))"
            text.line(f"held, [{', '.join(map(text.name, kept))}] = {scratch}")
        for launch in plan.launches:
            self._print_launch(text, launch, plan, device)
        text.line("return True")
        return text.function(["transport", *map(text.name, self.task.program.params)])

    def _print_launch(self, text: Text, launch: KernelLaunch, plan: Plan, device: Device) -> None:
        def spelled(argument: Any) -> str:
            if argument is Word.STATUS:
                return "transport.slots()"
            if argument is Word.INTERRUPT:
                return str(device.signal_word()[0])
            return text.name(argument) if isinstance(argument, Array) else text.value(argument)

        kernel = device.load(launch.source, launch.name)
        launched = text.constant(Launched(launch, self.task.program.body.body))
        arguments = "".join(spelled(argument) + ", " for argument in launch.arguments)
        text.line(f"grid, shared = {text.values(launch.grid)}, {text.value(launch.shared)}")
        with text.suite("if min(grid) > 0"):
            call = text.constant(kernel.launch)
            text.line(f"done = {call}(grid, {launch.block}, shared, ({arguments}))")
            text.line(f"transport.events.append(({launched}, grid, shared, done))")
            text.line("transport.words = None")
            # Nothing may follow a failed check, and an interrupt must find us waiting.
            if any(isinstance(argument, Word) for argument in launch.arguments):
                text.line(f"transport.raise_if_failed({text.constant(plan.checks)})")


def _overwritten(program: Program) -> set[Array]:
    """The arrays that a task writes in full without reading, and so need not be copied up."""
    found: set[Array] = set()

    def visit(block: Block, indices: tuple[Var, ...], extents: tuple[Any, ...]) -> None:
        for s in block.body:
            if isinstance(s, Sweep):
                visit(s.body, indices + s.indices, extents + s.extents)
            elif isinstance(s, Store) and is_dense(s.array) and product(extents) == s.array.size:
                in_order = total(i * step for i, step in zip(indices, dense_strides(extents)))
                if s.array.offset(s.indices) == in_order:
                    found.add(s.array)

    visit(program.body, (), ())
    return found - Aliases(program).closure(effects(program).reads)
