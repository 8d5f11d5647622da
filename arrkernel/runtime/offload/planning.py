"""From a program to the plans of its kernels. This needs no device and no NVRTC."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from arrkernel.cuda.device import Limits
from arrkernel.cuda.plan import Word
from arrkernel.errors import CompileError
from arrkernel.ir import Array, Atom, Const, Loop, Op, Program, Stmt, Sweep, Var
from arrkernel.ir.ops import evaluate
from arrkernel.lower.executable import Launch
from arrkernel.runtime.offload.calls import closed, host_steps, misaligned_arrays
from arrkernel.runtime.offload.kernels import KernelCode, Launched
from arrkernel.runtime.offload.partition import HostProgram, partition
from arrkernel.runtime.offload.steps import KernelCall
from arrkernel.runtime.offload.work import outer_sweeps

_MOST_CUTS = 4


def planned(
    program: Program, merge: bool, misaligned_params: Iterable[Array], limits: Limits
) -> tuple[HostProgram, dict[Stmt, Any]]:
    """The host program and each task's code. A task that the generator refuses is cut finer."""
    refusals: Counter[Sweep] = Counter()
    for _ in range(_MOST_CUTS):
        host = partition(program, merge, refusals)
        misaligned = misaligned_arrays(host.body, misaligned_params) | set(host.slots)
        code: dict[Stmt, Any] = {}
        refusal = None
        for call in (step for step in host_steps(host.body) if isinstance(step, KernelCall)):
            task = closed(program.name, call.body, host.aliases)
            try:
                code[call] = KernelCode(call, task, misaligned, limits)
            except CompileError as error:
                refusal = error
                refusals.update(outer_sweeps(call))
        if refusal is None:
            return host, code
    raise refusal  # type: ignore[misc]


@dataclass
class Preview(Launch):
    """A launch that was not made. An array among its `arguments` has constant sizes."""

    arguments: tuple[int | float | Word | Array, ...] = field(default=(), repr=False)


def preview(program: Program, merge: bool, numbers: Sequence[Any]) -> list[Preview]:
    """The kernels that an H100 would get, once each, as at the first trip of any loop.

    `numbers` are the run's arguments, with None for arrays. What data decides is estimated.
    """
    host, code = planned(program, merge, frozenset().union(*program.overlaps), Limits())
    known = _Numbers({p: n for p, n in zip(program.params, numbers) if n is not None})
    previews = []
    for step in host_steps(host.body):
        known.follow([step])
        if isinstance(step, KernelCall):
            params = code[step].task.program.params
            plan = code[step].plan_for({p: known.of(p) for p in params if isinstance(p, Var)})
            known.follow([*plan.setup, *plan.guards])
            for launch in plan.launches:
                grid, shared = tuple(map(known.of, launch.grid)), known.of(launch.shared)
                fields = Launched(launch, step.body.body).described(grid, shared)
                arguments = tuple(map(known.of, launch.arguments))
                previews.append(Preview(target="cuda", seconds=0, arguments=arguments, **fields))
    return previews


class _Numbers:
    def __init__(self, values: dict[Any, Any]) -> None:
        self._values = {var: Const(value, var.dtype) for var, value in values.items()}

    def follow(self, statements: Iterable[Stmt]) -> None:
        for s in statements:
            if isinstance(s, Op):
                operands = [arg.dtype.type(self.of(arg)) for arg in s.args]
                with np.errstate(all="ignore"):
                    value = evaluate(s.op, s.result.dtype, operands)
                self._values[s.result] = Const(value, s.result.dtype)
            elif isinstance(s, Loop):
                self._values[s.index] = Const(0)
                for var, first in zip(s.carried, s.initial):
                    if isinstance(var, Var):
                        self._values[var] = Const(self.of(first), var.dtype)

    def of(self, value: Atom | Array | Word) -> Any:
        if isinstance(value, Word):
            return value
        if isinstance(value, Array):
            shape, strides = ([*map(self.of, sizes)] for sizes in (value.shape, value.strides))
            return Array(value.name, value.dtype, shape, strides)
        atom = value.substitute(self._values)
        return atom.value if isinstance(atom, Const) else atom.estimate()
