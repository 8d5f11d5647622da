"""A host program's calls as programs of their own, and the calls that go to the CPU back end."""

from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any

from arrkernel.ir import (
    Accumulate,
    Aliases,
    Array,
    Block,
    If,
    Loop,
    Program,
    Stmt,
    Var,
    View,
    walk,
    written_params,
)
from arrkernel.runtime.offload.buffers import VECTOR_BYTES, Arrival, Layout, locate
from arrkernel.runtime.offload.steps import CpuCall
from arrkernel.runtime.offload.transport import Transport


def closed(name: str, body: Block, aliases: Aliases) -> Program:
    """`body` as a program. Its parameters are in order of first use, to keep its text stable."""
    arrays: dict[Array, None] = {}
    for s in [*walk(body), body]:
        if isinstance(s, Accumulate):
            arrays.update(dict.fromkeys(s.arrays))
        elif s is body or not s.blocks:
            mentioned = (binder for binder in s.free if isinstance(binder, Array))
            arrays.update(dict.fromkeys(sorted(mentioned, key=lambda array: array.name)))
    arrays = {array: None for array in arrays if array in body.free}
    scalars = sorted((b for b in body.free if isinstance(b, Var)), key=lambda var: var.serial)
    overlaps = {frozenset(pair) for pair in combinations(arrays, 2) if aliases.overlap(*pair)}
    return Program(name, (*arrays, *scalars), body, frozenset(overlaps))


def host_steps(block: Block) -> Iterable[Stmt]:
    """The statements of a host program, but not those inside its calls."""
    for s in block.body:
        yield s
        if isinstance(s, (Loop, If)):
            for inner in s.blocks:
                yield from host_steps(inner)


def misaligned_arrays(body: Block, params: Iterable[Array]) -> set[Array]:
    """The arrays of a host program that may not begin at a multiple of 16, given those `params`."""
    suspect: set[Any] = set(params)
    flows: list[tuple[Any, Any]] = []
    for s in host_steps(body):
        match s:
            case View():
                flows.append((s.array, s.base))
                steps = (factor * s.array.dtype.itemsize for factor in s.offset.terms.values())
                if any(step % VECTOR_BYTES for step in steps):
                    suspect.add(s.array)
            case Loop():
                for sources in (s.initial, s.body.results):
                    flows += zip(s.carried, sources)
                flows += zip(s.results, s.carried)
            case If():
                for arm in s.blocks:
                    flows += zip(s.results, arm.results)
            case CpuCall():
                suspect.update(s.results)
    count = None
    while count != len(suspect):
        count = len(suspect)
        suspect.update(target for target, source in flows if source in suspect)
    return suspect


class CpuCode:
    """Serial work, compiled by the CPU back end."""

    def __init__(self, program: Program) -> None:
        from arrkernel.cpu import compile_program

        self.params = program.params
        self._results = program.body.results
        self._written = written_params(program)
        self._executable = compile_program(program)

    def call(self, transport: Transport, arguments: Sequence[Any]) -> list[Any]:
        """An array comes as (buffer, offset, layout), and leaves as a buffer and an offset."""
        values, buffers = list(arguments), []
        for number, param in enumerate(self.params):
            if isinstance(param, Array):
                buffer, at, layout = arguments[number]
                values[number] = buffer.host_array(at, layout, param in self._written)
                buffers.append(buffer)
        returned = self._executable.run(*values)
        transport.events += self._executable.events()
        arrivals = [
            Arrival(result.name, array, _layout_of(array), is_written=True)
            for result, array in zip(self._results, returned)
            if isinstance(result, Array)
        ]
        pointers = iter(locate(transport, arrivals, buffers))
        flat: list[Any] = []
        for result, value in zip(self._results, returned):
            flat += next(pointers) if isinstance(result, Array) else [value.item()]
        return flat


def _layout_of(array: Any) -> Layout:
    return Layout(array.dtype, array.shape, tuple(s // array.itemsize for s in array.strides))
