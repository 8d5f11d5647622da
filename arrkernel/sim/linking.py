"""A module on the device: its `__device__` and `__constant__` variables, and their addresses."""

import re

import numpy as np

from arrkernel.sim import ptx
from arrkernel.sim.memory import Allocation, Memory
from arrkernel.sim.program import literal, plain_name
from arrkernel.sim.ptx import NAME, TYPE_SIZES, Function, InvalidPtx, Variable, ptx_error

CONSTANT_LIMIT = 64 * 1024
_REFERENCE = re.compile(
    rf"(?:0x(?P<byte>FF(?:00){{0,7}})\()?(?:generic\()?(?P<name>{NAME})\)?(?:\+(?P<offset>\d{{1,12}}))?\)?"
)


class LoadedModule:
    """Kernels of one module share its variables for as long as any of them is loaded."""

    def __init__(self, text: str, memory: Memory) -> None:
        self.parsed = ptx.parse(text)
        self.allocations: dict[Variable, Allocation] = {}
        self.handles = {name: 16 * (n + 1) for n, name in enumerate(self.parsed.functions)}
        self.loaded: set[str] = set()
        constant_bytes = 0
        for variable in self.parsed.variables:
            constant_bytes += variable.nbytes * (variable.space == "const")
            if constant_bytes > CONSTANT_LIMIT:
                raise ptx_error("a module has at most 64 KB of constants", variable.ptx_line)
            if variable.space != "shared" and not variable.is_extern:
                name = f"`{plain_name(variable.name)}`"
                self.allocations[variable] = allocation = memory.allocate(variable.nbytes, name)
                memory.region_at(allocation.address).constant = variable.space == "const"
        for variable, allocation in self.allocations.items():
            try:
                self._initialise(variable, memory.view(allocation.address, variable.nbytes))
            except InvalidPtx as error:
                raise ptx_error(error, variable.ptx_line) from None

    def address_of(self, thing: object) -> int:
        """A pointer to a function is a handle, since each kernel has its own copy of the code."""
        if isinstance(thing, Function):
            return self.handles[thing.name]
        if isinstance(thing, Variable) and thing in self.allocations:
            return self.allocations[thing].address
        raise InvalidPtx(f"{getattr(thing, 'name', 'this name')} has no address")

    def pointed_to(self) -> list[Function]:
        """The functions whose address is taken somewhere."""
        texts = [text for variable in self.parsed.variables for text in variable.initial]
        for function in self.parsed.functions.values():
            moves = (each for each in function.instructions if each.opcode.startswith("mov."))
            texts += [operand for move in moves for operand in move.operands]
        named = {match["name"] for text in texts if (match := _REFERENCE.fullmatch(text))}
        functions = self.parsed.functions.values()
        return [f for f in functions if f.name in named and f.is_defined and not f.is_kernel]

    def _initialise(self, variable: Variable, data: np.ndarray) -> None:
        size = TYPE_SIZES[variable.type]
        if len(variable.initial) * size > variable.nbytes:
            raise InvalidPtx(f"{variable.name} has too many initial values")
        values = [self._value(text, variable.type) % 256**size for text in variable.initial]
        data[:] = 0
        data.view(f"u{size}")[: len(values)] = values

    def _value(self, text: str, kind: str) -> int:
        if (number := literal(text, kind)) is not None:
            return number
        if not (match := _REFERENCE.fullmatch(text)):
            raise InvalidPtx(f"cannot read the initial value {text[:60]!r}")
        address = self.address_of(self.parsed.names.find(match["name"])) + int(match["offset"] or 0)
        return address >> 4 * (len(match["byte"] or "FF") - 2)
