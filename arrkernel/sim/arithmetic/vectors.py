"""A small builder of LLVM IR in which every value is a vector with an element for each lane."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from arrkernel.sim.ptx import TYPE_SIZES

FIRST_INPUT = 4
"""An instruction's operands are up to four outputs, then up to four inputs."""
_FLOAT_BITS = {"float": 32, "double": 64}


class Rule(NamedTuple):
    """`generate(code, name, **groups)` emits the instructions whose suffixes match `pattern`."""

    names: list[str]
    pattern: str
    generate: Callable[..., None]


class Rules(list[Rule]):
    def __call__(self, names: str, pattern: str) -> Callable[[Callable[..., None]], None]:
        return lambda generate: self.append(Rule(names.split(), pattern, generate))


def element_of(kind: str) -> str:
    """The LLVM type for a PTX type. Floats of 16 bits are kept as integers."""
    return {"f32": "float", "f64": "double", "pred": "i1"}.get(kind) or f"i{8 * TYPE_SIZES[kind]}"


def _operator(signed: str, unsigned: str = "", floating: str = "") -> Callable[..., "Vector"]:
    def apply(self: "Vector", other: "Vector | float") -> "Vector":
        name = floating if self.is_float else signed if self.signed else unsigned or signed
        element = "i1" if "cmp" in name else self.element
        return self.code.emit(f"{name} {self}, {self.like(other).name}", element, self.signed)

    return apply


@dataclass(frozen=True)
class Vector:
    code: "Code"
    name: str
    element: str
    signed: bool = False

    def __str__(self) -> str:
        return f"{self.code.type(self.element)} {self.name}"

    __add__ = _operator("add", floating="fadd")
    __sub__ = _operator("sub", floating="fsub")
    __mul__ = _operator("mul", floating="fmul")
    __truediv__ = _operator("sdiv", "udiv", "fdiv")
    __mod__ = _operator("srem", "urem")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("ashr", "lshr")
    __lt__ = _operator("icmp slt", "icmp ult", "fcmp olt")
    __le__ = _operator("icmp sle", "icmp ule", "fcmp ole")
    __gt__ = _operator("icmp sgt", "icmp ugt", "fcmp ogt")
    __ge__ = _operator("icmp sge", "icmp uge", "fcmp oge")
    equals = _operator("icmp eq", floating="fcmp oeq")
    differs = _operator("icmp ne", floating="fcmp one")
    unordered = _operator("", floating="fcmp uno")

    def __invert__(self) -> "Vector":
        return self ^ -1

    def __neg__(self) -> "Vector":
        return (
            self.code.emit(f"fneg {self}", self.element) if self.is_float else self.like(0) - self
        )

    @property
    def is_float(self) -> bool:
        return self.element in _FLOAT_BITS

    @property
    def bits(self) -> int:
        return _FLOAT_BITS.get(self.element) or int(self.element[1:])

    def is_nan(self) -> "Vector":
        return self.unordered(self)

    def like(self, value: "Vector | float") -> "Vector":
        if isinstance(value, Vector):
            return value
        if self.is_float:
            text = "0x" + struct.pack(">d", value).hex()
        else:
            text = str(int(value) % 2**self.bits)
        return Vector(self.code, f"splat ({self.element} {text})", self.element, self.signed)

    def as_signed(self, signed: bool = True) -> "Vector":
        return Vector(self.code, self.name, self.element, signed)

    def cast(self, how: str, element: str) -> "Vector":
        if element == self.element:
            return self
        return self.code.emit(f"{how} {self} to {self.code.type(element)}", element, self.signed)

    def resize(self, bits: int) -> "Vector":
        how = "trunc" if bits < self.bits else "sext" if self.signed else "zext"
        return self.cast(how, f"i{bits}")

    def to_bits(self) -> "Vector":
        return self.cast("bitcast", f"i{self.bits}")

    def call(self, intrinsic: str, *others: "Vector | float", flag: str = "") -> "Vector":
        arguments = ", ".join(str(self.like(each)) for each in (self, *others))
        callee = f"{self.code.type(self.element)} @llvm.{intrinsic}"
        return self.code.emit(f"call {callee}({arguments}{flag})", self.element, self.signed)

    def minimum(self, other: "Vector | float") -> "Vector":
        return self.call("smin" if self.signed else "umin", other)

    def maximum(self, other: "Vector | float") -> "Vector":
        return self.call("smax" if self.signed else "umax", other)

    def where(self, condition: "Vector", value: "Vector | float") -> "Vector":
        """This vector, but `value` in the lanes where the condition holds."""
        text = f"select {condition}, {self.like(value)}, {self}"
        return self.code.emit(text, self.element, self.signed)


class Code:
    """One handler. A register may be wider than its operand's type: the sizes say how wide."""

    lanes = 32

    def __init__(self, output_sizes: tuple[int, ...] = (), input_sizes: tuple[int, ...] = ()):
        self.output_sizes, self.input_sizes = output_sizes, input_sizes
        self.outputs: list[str] = []
        self.inputs: list[str] = []
        self.reads_carry = self.writes_carry = False
        self.rounding: int | None = None
        self.lines: list[str] = []

    def type(self, element: str) -> str:
        return f"<{self.lanes} x {element}>"

    def emit(self, instruction: str, element: str = "", signed: bool = False) -> Vector:
        self.lines.append(f"%v{len(self.lines)} = {instruction}")
        return Vector(self, f"%v{len(self.lines) - 1}", element, signed)

    def opaque(self, value: Vector) -> Vector:
        """The same value, of which the optimiser knows nothing."""
        slot = self.emit(f"alloca {self.type(value.element)}").name
        self.lines.append(f"store volatile {value}, ptr {slot}")
        return self.emit(f"load volatile {self.type(value.element)}, ptr {slot}", value.element)

    def register(self, operand: int) -> str:
        place = self.emit(f"getelementptr i64, ptr %operands, i64 {operand}").name
        offset = self.emit(f"load i64, ptr {place}").name
        return self.emit(f"getelementptr i8, ptr %frame, i64 {offset}").name

    def read(self, *kinds: str) -> Any:
        """The next inputs: one vector, or a list of them."""
        vectors = [self.read_one(kind) for kind in kinds]
        return vectors if len(vectors) > 1 else vectors[0]

    def read_one(self, kind: str) -> Vector:
        index = len(self.inputs)
        self.inputs.append(kind)
        register = self.register(FIRST_INPUT + index)
        if kind == "pred":
            mask = self.emit(f"load i32, ptr {register}").name
            return self.emit(f"bitcast i32 {mask} to <32 x i1>", "i1")
        stored = f"i{8 * (self.input_sizes[index] if self.input_sizes else TYPE_SIZES[kind])}"
        value = self.emit(f"load {self.type(stored)}, ptr {register}, align 1", stored)
        value = value.resize(8 * TYPE_SIZES[kind]).cast("bitcast", element_of(kind))
        return value.as_signed(kind[0] == "s")

    def read_carry(self) -> Vector:
        self.reads_carry = True
        return self.read_one("pred")

    def write_carry(self, value: Vector) -> None:
        self.writes_carry = True
        self.write("pred", value)

    def write(self, kind: str, value: Vector) -> None:
        """The next output. Lanes that do not run keep their values."""
        index = len(self.outputs)
        self.outputs.append(kind)
        register = self.register(index)
        size = self.output_sizes[index] if self.output_sizes else TYPE_SIZES[kind]
        if kind == "pred":
            new = self.emit(f"bitcast {value} to i32").name
            old = self.emit(f"load i32, ptr {register}").name
            changes = self.emit(f"xor i32 {old}, {new}").name
            changes = self.emit(f"and i32 {changes}, %mask").name
            merged = self.emit(f"xor i32 {old}, {changes}").name
            self.lines.append(f"store i32 {merged}, ptr {register}")
            return
        value = value.to_bits().as_signed(kind[0] == "s").resize(8 * size)
        # With all lanes, the old value is not loaded: most registers are not in the cache.
        all_lanes, some_lanes, done = (f"{label}{index}" for label in ("all", "some", "done"))
        self.lines += [f"br i1 %full, label %{all_lanes}, label %{some_lanes}", f"{all_lanes}:"]
        self.lines += [f"store {value}, ptr {register}, align 1", f"br label %{done}"]
        self.lines += [f"{some_lanes}:"]
        kept = self.emit(f"load {self.type(value.element)}, ptr {register}, align 1", value.element)
        blend = kept.where(Vector(self, "%running", "i1"), value)
        self.lines += [f"store {blend}, ptr {register}, align 1", f"br label %{done}", f"{done}:"]

    def text(self) -> str:
        head = [
            "define i64 @handler(ptr %frame, ptr %operands, i64 %lanes) nounwind {",
            "%mask = trunc i64 %lanes to i32",
            "%running = bitcast i32 %mask to <32 x i1>",
            "%full = icmp eq i32 %mask, -1",
        ]
        return "\n".join([*head, *self.lines, "ret i64 0", "}"])
