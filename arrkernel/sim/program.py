"""An assembled kernel, and the pieces that it is assembled from."""

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from arrkernel.sim.core.state import BLOCK_INDEX_REGISTERS, TRUE_REGISTER, Kind
from arrkernel.sim.ptx import TYPE_SIZES, Function, InvalidPtx, Label

_INTEGER = re.compile(r"(-?)(0[xX][0-9a-fA-F]{1,16}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9]\d{0,19})U?")
_FLOAT = re.compile(r"0[fF]([0-9a-fA-F]{8})|0[dD]([0-9a-fA-F]{16})|-?\d+\.\d*(?:[eE][-+]?\d+)?")


class Register(NamedTuple):
    """A place in a warp's frame, and the bytes of each lane's value. A predicate's size is 0."""

    offset: int
    size: int

    @property
    def nbytes(self) -> int:
        return 32 * self.size or 4


ALWAYS = Register(TRUE_REGISTER, 0)


class Frame:
    """The layout of a warp's registers. Constants lie below offset zero, and are set at launch."""

    def __init__(self) -> None:
        self.top = BLOCK_INDEX_REGISTERS + 3 * 128
        self.bottom = 0
        self.values: dict[Register, int | Label] = {}
        self._constants: dict[tuple[int | Label, int], Register] = {}

    def register(self, size: int) -> Register:
        register = Register(self.top, size)
        self.top += max(64, 32 * size)
        return register

    def reserve(self, size: int) -> Register:
        """A constant whose value is not known yet."""
        self.bottom -= max(64, 32 * size)
        return Register(self.bottom, size)

    def constant(self, value: int | Label, size: int) -> Register:
        if (value, size) not in self._constants:
            register = self._constants[value, size] = self.reserve(size)
            self.values[register] = value
        return self._constants[value, size]

    def image(self) -> np.ndarray:
        """The bytes from `bottom` to the end of the register `ALWAYS`."""
        image = bytearray(-self.bottom) + b"\xff" * 4
        for register, value in self.values.items():
            start = register.offset - self.bottom
            number = value.pc if isinstance(value, Label) else value
            image[start : start + register.nbytes] = broadcast(number, register.size)
        return np.frombuffer(image, np.uint8)


def broadcast(value: int, size: int) -> bytes:
    """The contents of a register that has the same value in every lane."""
    if not size:
        return (b"\xff" if value else b"\0") * 4
    return (value % 256**size).to_bytes(size, "little") * 32


def literal(text: str, kind: str) -> int | None:
    """The bits of a number as a value of type `kind`, or None if the text is no number."""
    if match := _INTEGER.fullmatch(text):
        sign, digits = match.groups()
        value: float = int(sign + digits, 8 if digits[0] == "0" and digits.isdigit() else 0)
        if kind not in ("f32", "f64"):
            return int(value)
    elif match := _FLOAT.fullmatch(text):
        digits = match[1] or match[2]
        if digits and len(digits) == 2 * TYPE_SIZES[kind]:
            return int(digits, 16)
        value = struct.unpack(">f" if match[1] else ">d", bytes.fromhex(digits))[0] if digits else 0
        value = value if digits else float(text)
    else:
        return None
    if kind not in ("f32", "f64"):
        raise InvalidPtx(f"{text} is no value of type {kind}")
    with np.errstate(over="ignore"):
        return int(np.array(value, f"f{TYPE_SIZES[kind]}").view(f"u{TYPE_SIZES[kind]}"))


@dataclass(slots=True, eq=False)
class Step:
    """An `Op` before it has a pc. `opcode` is empty where no PTX instruction is to be counted."""

    kind: Kind
    operands: Sequence[Register]
    writes: Sequence[Register]
    reads: Sequence[Register]
    fields: dict[str, int]
    guard: Register = ALWAYS
    negated: bool = False
    target: Label | None = None
    beyond: Label | None = None
    in_loop: bool = False
    opcode: str = ""
    service: str = ""
    lines: tuple[int, ...] = ()
    ptx_line: int = 0


class SharedVariable(NamedTuple):
    name: str
    start: int
    nbytes: int | None
    """None for the dynamic part."""


class ParameterLoad(NamedTuple):
    """A constant register that each launch fills from its arguments."""

    register: Register
    offset: int
    size: int
    signed: bool


@dataclass(eq=False)
class Program:
    function: Function
    steps: list[Step]
    ops: np.ndarray
    sites: np.ndarray
    entry: int
    frame: Frame
    constants: np.ndarray
    specials: dict[str, Register]
    parameter_loads: list[ParameterLoad]
    parameter_bytes: int
    shared: list[SharedVariable]
    static_shared: int
    local_size: int
    has_block_atomics: bool
    source_lines: list[str] = field(default_factory=list)

    @cached_property
    def name(self) -> str:
        return plain_name(self.function.name)

    @cached_property
    def lines(self) -> np.ndarray:
        return np.array([step.lines[0] if step.lines else 0 for step in self.steps])

    @cached_property
    def is_counted(self) -> np.ndarray:
        return np.array([bool(step.opcode) for step in self.steps])

    @cached_property
    def steering(self) -> list[Register]:
        """The registers on which it can depend where a loop goes and what it touches."""
        sources: dict[Register, list[Register]] = {}
        pending: list[Register] = []
        for step in self.steps:
            for register in step.writes:
                sources.setdefault(register, []).extend(step.reads)
            pending.append(step.guard)
            computes = step.kind in (Kind.COMPUTE, Kind.COMPUTE_ROUNDED)
            if not computes and (step.in_loop or step.kind != Kind.STORE):
                pending += step.reads
        found = {ALWAYS}
        while pending:
            register = pending.pop()
            if register not in found and register in sources:
                found.add(register)
                pending += sources[register]
        return sorted(found)


def plain_name(symbol: str) -> str:
    """The identifier in a mangled name: a function's own, or that of a variable inside one."""
    if not symbol.startswith("_Z"):
        return symbol
    if symbol.startswith("_ZZ"):
        for match in reversed(list(re.finditer(r"E(\d{1,4})", symbol))):
            if re.fullmatch(rf"\w{{{match[1]}}}(_+\d+_?)?", symbol[match.end() :]):
                return symbol[match.end() :][: int(match[1])]
    name, rest = symbol, symbol[2:].lstrip("NLZ")
    while length := re.match(r"\d{1,4}", rest):
        end = length.end() + int(length[0])
        name, rest = rest[length.end() : end], rest[end:] if symbol[2] == "N" else ""
    return name
