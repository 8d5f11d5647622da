"""Operands to registers, and steps into a function's code. `decode` says which steps."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from arrkernel.sim import arithmetic
from arrkernel.sim.arithmetic.vectors import FIRST_INPUT
from arrkernel.sim.core.state import (
    BLOCK_INDEX_REGISTERS,
    PARAMETER_REGION,
    SHARED_WINDOW_BITS,
    Kind,
    Space,
)
from arrkernel.sim.linking import LoadedModule
from arrkernel.sim.memory import origin
from arrkernel.sim.program import ALWAYS, Frame, ParameterLoad, Register, Step, literal
from arrkernel.sim.ptx import (
    NAME,
    TYPE_SIZES,
    Function,
    Instruction,
    InvalidPtx,
    Label,
    Names,
    Variable,
)

_SPECIAL = re.compile(
    r"%(?:n?tid|nctaid)\.[xyz]|%(?:laneid|n?warpid|n?smid|lanemask_(?:eq|le|lt|ge|gt))"
    r"|%(?:dynamic|total)_smem_size"
)
_SUM = re.compile(rf"\s*+((?>{NAME}))?\s*+(?:\+\s*+)?(-?\s*+\d\w*+)?\s*+")


@dataclass
class Assembly:
    """What all the functions of one kernel share."""

    module: LoadedModule
    frame: Frame = field(default_factory=Frame)
    specials: dict[str, Register] = field(default_factory=dict)
    shared: dict[Variable, int] = field(default_factory=dict)
    parameter_loads: list[ParameterLoad] = field(default_factory=list)
    entries: dict[Function, Label] = field(default_factory=dict)
    scratches: dict[tuple[str, int], Register] = field(default_factory=dict)
    local_size: int = 0

    def scratch(self, purpose: str, size: int) -> Register:
        if (purpose, size) not in self.scratches:
            self.scratches[purpose, size] = self.frame.register(size)
        return self.scratches[purpose, size]


def lay_out(variables: Sequence[Variable], least_alignment: int) -> tuple[dict[Variable, int], int]:
    """The offset of each variable, and the bytes of all."""
    offsets, end = {}, 0
    for variable in variables:
        offsets[variable] = end = end + -end % max(variable.align, least_alignment)
        end += variable.nbytes
    return offsets, end + -end % least_alignment


class Emitter:
    """One function's code. Its variables lie in local memory, from the register `stack` up."""

    def __init__(self, assembly: Assembly, function: Function) -> None:
        self.assembly, self.function, self.frame = assembly, function, assembly.frame
        self.code: list[Step | Label] = []
        self.registers: dict[Variable, Register] = {}
        self.callees: dict[Function, tuple[int, ...]] = {}
        self.instruction = Instruction("", [], None, False, Names(), (), 0)
        self.guard, self.negated = ALWAYS, False
        self.frame_size = self.frame.reserve(8)
        self.exit = Label()
        self.place_of: Callable[[int], Label] = Label  # Where a jump to an instruction goes.
        if function.is_kernel:
            self.stack = self.frame.constant(0, 8)
            self.parameters, self.parameter_bytes = lay_out(function.parameters, 1)
            self.locals, self.local_bytes = lay_out(function.variables, 16)
        else:
            self.stack = assembly.scratch("stack", 8)
            self.parameters, self.parameter_bytes = {}, 0
            variables = [*function.results, *function.parameters, *function.variables]
            self.locals, self.local_bytes = lay_out(variables, 16)

    def begin(self, instruction: Instruction) -> None:
        self.instruction, self.negated = instruction, instruction.negated
        self.guard = self.register(instruction.guard, "pred") if instruction.guard else ALWAYS

    def unguard(self) -> None:
        self.guard, self.negated = ALWAYS, False

    def operands(self, *counts: int) -> list[str]:
        if len(self.instruction.operands) not in counts:
            raise InvalidPtx(f"{self.instruction.opcode} takes {counts[0]} operands")
        return self.instruction.operands

    def find(self, name: str) -> Variable | Label | Function:
        found = self.instruction.names.find(name)
        if found is None:
            raise InvalidPtx(f"{name[:60]!r} is not declared")
        return found

    def label(self, name: str) -> Label:
        found = self.find(name)
        if not isinstance(found, Label):
            raise InvalidPtx(f"{name} is no label")
        return found

    def register_of(self, variable: Variable) -> Register:
        if variable not in self.registers:
            self.registers[variable] = self.frame.register(variable.nbytes)
        return self.registers[variable]

    def register(self, name: str, kind: str, may_be_wider: bool = False) -> Register:
        size = TYPE_SIZES[kind]
        if name == "_":
            return self.assembly.scratch("sink", size)
        found = self.find(name)
        if not isinstance(found, Variable) or found.space != "reg":
            raise InvalidPtx(f"{name} is no register")
        if found.nbytes != size and not (may_be_wider and 0 < size < found.nbytes):
            raise InvalidPtx(f"{name} cannot hold a value of type {kind}")
        return self.register_of(found)

    def value(self, text: str, kind: str, may_be_wider: bool = False) -> Register:
        """An input: a register, a number, a special register or the address of a name."""
        size = TYPE_SIZES[kind]
        found = self.instruction.names.find(text)
        if isinstance(found, Variable) and found.space == "reg":
            return self.register(text, kind, may_be_wider)
        if (number := literal(text.replace("WARP_SZ", "32"), kind)) is not None:
            return self.frame.constant(number, size)
        if text.startswith("!") and kind == "pred":
            negation = self.frame.register(0)
            self.compute("not.pred", [negation], [self.register(text[1:].strip(), kind)])
            return negation
        if text.startswith("%") and found is None and size:
            return self.resized(self.special(text), size)
        if size < 4:
            raise InvalidPtx(f"cannot read the operand {text[:60]!r}")
        base, offset, _ = self.address(text)
        if base in self.frame.values and isinstance(start := self.frame.values[base], int):
            return self.frame.constant(start + offset, size)
        total = self.frame.register(8)
        self.compute("add.u64", [total], [self.resized(base, 8), self.frame.constant(offset, 8)])
        return self.resized(total, size)

    def resized(self, register: Register, size: int) -> Register:
        if register.size == size:
            return register
        result = self.frame.register(size)
        self.compute(f"cvt.u{8 * size}.u{8 * register.size}", [result], [register])
        return result

    def special(self, name: str) -> Register:
        if name in ("%ctaid.x", "%ctaid.y", "%ctaid.z"):
            return Register(BLOCK_INDEX_REGISTERS + 128 * "xyz".index(name[-1]), 4)
        if name in ("%clock", "%clock64", "%globaltimer"):
            time = self.frame.register(8)
            self.step(Kind.CLOCK, [time], [time], [], size=8)
            return time
        if not _SPECIAL.fullmatch(name):
            raise InvalidPtx(f"{name[:60]!r} is not declared")
        if name not in self.assembly.specials:
            self.assembly.specials[name] = self.frame.register(4)
        return self.assembly.specials[name]

    def split_address(self, text: str) -> tuple[object, int]:
        match = _SUM.fullmatch(text)
        offset = literal((match[2] or "0").replace(" ", ""), "s64") if match else None
        if not match or offset is None or not (match[1] or match[2]):
            raise InvalidPtx(f"cannot read the operand {text[:60]!r}")
        return self.find(match[1]) if match[1] else None, (offset + 2**63) % 2**64 - 2**63

    def address(self, text: str) -> tuple[Register, int, Space | None]:
        """`name+offset` as a register and an offset, and the space of a variable."""
        thing, offset = self.split_address(text)
        if thing is None:
            return self.frame.constant(0, 8), offset, None
        if isinstance(thing, Variable):
            if thing.space == "reg" and thing.nbytes >= 4:
                return self.register_of(thing), offset, None
            if thing in self.locals:
                return self.stack, self.locals[thing] + min(offset, 2**62), Space.LOCAL
            if thing in self.parameters:
                start = origin(PARAMETER_REGION) + self.parameters[thing]
                return self.frame.constant(start, 8), offset, Space.GLOBAL
            if thing.space == "shared":
                number = self.assembly.shared.setdefault(thing, len(self.assembly.shared) + 1)
                start = origin(number, SHARED_WINDOW_BITS)
                return self.frame.constant(start, 8), offset, Space.SHARED
        return self.frame.constant(self.assembly.module.address_of(thing), 8), offset, Space.GLOBAL

    def step(
        self,
        kind: Kind,
        operands: Sequence[Register] = (),
        writes: Sequence[Register] = (),
        reads: Sequence[Register] = (),
        **fields: int,
    ) -> Step:
        step = Step(kind, operands, writes, reads, fields, self.guard, self.negated)
        step.lines, step.ptx_line = self.instruction.lines, self.instruction.ptx_line
        self.code.append(step)
        return step

    def compute(self, opcode: str, outputs: list[Register], inputs: list[Register]) -> None:
        output_sizes = tuple([register.size for register in outputs])
        handler = arithmetic.handler(opcode, output_sizes, tuple([each.size for each in inputs]))
        operands = outputs + [ALWAYS] * (FIRST_INPUT - len(outputs)) + inputs
        step = self.step(Kind.COMPUTE, operands, outputs, inputs, handler=handler)
        if (rounding := arithmetic.form(opcode).rounding) is not None:
            step.kind, step.fields["mode"] = Kind.COMPUTE_ROUNDED, rounding

    def jump(self, target: Label) -> None:
        self.step(Kind.BRANCH).target = target

    def transfer(
        self,
        kind: Kind,
        registers: Sequence[Register],
        size: int,
        place: tuple[Register, int, Space],
        **fields: int,
    ) -> Step:
        """A load or a store of one element for each register."""
        base, offset, space = place
        loads = kind == Kind.LOAD
        step = self.step(kind, registers, registers if loads else [], [base], **fields)
        step.reads = [base] if loads else [base, *registers]
        step.fields.update(base=base.offset, base_size=base.size, offset=offset, space=space)
        step.fields.update(size=size, count=len(registers), register_size=registers[0].size)
        return step
