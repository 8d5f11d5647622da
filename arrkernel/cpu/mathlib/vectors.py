"""Straight-line vector code, written with Python's operators and emitted as LLVM IR text.

A `Vector` holds floats, integers of the same width, or a mask; its operators append to the `Body`
of the function being written. Python numbers stand for constants in every lane.
"""

import json
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from arrkernel.cpu.machine import Machine

FLOATS = {32: "float", 64: "double"}
_WIDTHS = {"float": 32, "double": 64, "i32": 32, "i64": 64}


class Body:
    """The instructions of one function, and the definitions that they refer to."""

    def __init__(self, symbol: str, lanes: int, machine: Machine) -> None:
        self.symbol = symbol
        self.lanes = lanes
        self.machine = machine
        self.block = "entry"
        self.lines = ["entry:"]
        self.definitions: list[str] = []

    def type(self, element: str) -> str:
        return element if self.lanes == 1 else f"<{self.lanes} x {element}>"

    def assign(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"  {name} = {instruction}")
        return name

    def emit(self, element: str, instruction: str) -> "Vector":
        return Vector(self, element, self.assign(instruction))

    def start(self, block: str) -> None:
        self.block = block
        self.lines.append(f"{block}:")


def literal(element: str, value: float) -> str:
    if element not in FLOATS.values():
        return f"{element} {int(value)}"
    exact = float(np.float32(value)) if element == "float" else value
    return f"{element} 0x{struct.pack('>d', exact).hex()}"


def _operator(for_floats: str, for_integers: str, swap: bool = False) -> Callable[..., "Vector"]:
    def apply(self: "Vector", other: "Vector | float") -> "Vector":
        left, right = (self.like(other), self) if swap else (self, self.like(other))
        opcode = for_floats if self.is_float else for_integers
        return self.body.emit(
            "i1" if "cmp" in opcode else self.element, f"{opcode} {left}, {right.name}"
        )

    return apply


@dataclass(frozen=True, eq=False)
class Vector:
    """A value in a `Body`. Integers are unsigned, and comparisons with a NaN are false."""

    body: Body
    element: str
    name: str

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__ = _operator("fsub", "sub")
    __rsub__ = _operator("fsub", "sub", swap=True)
    __truediv__ = _operator("fdiv", "udiv")
    __rtruediv__ = _operator("fdiv", "udiv", swap=True)
    __and__ = _operator("", "and")
    __or__ = _operator("", "or")
    __xor__ = _operator("", "xor")
    __lshift__ = _operator("", "shl")
    __rshift__ = _operator("", "lshr")
    __lt__ = _operator("fcmp olt", "icmp ult")
    __le__ = _operator("fcmp ole", "icmp ule")
    __gt__ = _operator("fcmp ogt", "icmp ugt")
    __ge__ = _operator("fcmp oge", "icmp uge")
    equals = _operator("fcmp oeq", "icmp eq")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __neg__(self) -> "Vector":
        return self.body.emit(self.element, f"fneg {self}")

    def __abs__(self) -> "Vector":
        return self.intrinsic("fabs")

    def __invert__(self) -> "Vector":
        return self ^ -1

    @property
    def type(self) -> str:
        return self.body.type(self.element)

    @property
    def is_float(self) -> bool:
        return self.element in FLOATS.values()

    @property
    def width(self) -> int:
        return _WIDTHS[self.element]

    @property
    def limits(self) -> np.finfo:
        return np.finfo(f"float{self.width}")

    @property
    def machine(self) -> Machine:
        return self.body.machine

    def pick(self, single: float, double: float) -> float:
        return single if self.width == 32 else double

    def like(self, value: "Vector | float") -> "Vector":
        """`value`, made a constant of this type if it is a Python number."""
        if isinstance(value, Vector):
            return value
        scalar = literal(self.element, value)
        name = scalar.split()[1] if self.body.lanes == 1 else f"splat ({scalar})"
        return Vector(self.body, self.element, name)

    def convert(self, opcode: str, element: str) -> "Vector":
        return self.body.emit(element, f"{opcode} {self} to {self.body.type(element)}")

    def as_bits(self) -> "Vector":
        return self.convert("bitcast", f"i{self.width}")

    def as_float(self) -> "Vector":
        return self.convert("bitcast", FLOATS[self.width])

    def intrinsic(self, name: str, *others: "Vector | float") -> "Vector":
        suffix = f"f{self.width}" if self.body.lanes == 1 else f"v{self.body.lanes}f{self.width}"
        operands = ", ".join(str(self.like(each)) for each in (self, *others))
        return self.body.emit(self.element, f"call {self.type} @llvm.{name}.{suffix}({operands})")

    def sqrt(self) -> "Vector":
        return self.intrinsic("sqrt")

    def with_sign_of(self, other: "Vector") -> "Vector":
        return self.intrinsic("copysign", other)

    def at_most(self, bound: float) -> "Vector":
        """A NaN stays a NaN. Either form is one instruction where it is used."""
        if self.machine.is_arm:
            return self.intrinsic("minimum", bound)
        return where(self > bound, bound, self)

    def at_least(self, bound: float) -> "Vector":
        if self.machine.is_arm:
            return self.intrinsic("maximum", bound)
        return where(self < bound, bound, self)

    def constants(self, name: str) -> list[float]:
        """What `derive.py` stored under this name, for floats of this width."""
        return _coefficients()[f"{name}.{self.width}"]


@cache
def _coefficients() -> dict[str, list[float]]:
    return json.loads(Path(__file__).with_name("coefficients.json").read_text())


def fma(a: Vector, b: Vector | float, c: Vector | float) -> Vector:
    """a * b + c, rounded once wherever the machine can."""
    return a.intrinsic("fma" if a.machine.has_fma else "fmuladd", b, c)


def where(mask: Vector, yes: Vector | float, no: Vector | float) -> Vector:
    model = yes if isinstance(yes, Vector) else no
    assert isinstance(model, Vector)
    return mask.body.emit(model.element, f"select {mask}, {model.like(yes)}, {model.like(no)}")


def polynomial(x: Vector, name: str) -> Vector:
    coefficients = x.constants(name)
    if len(coefficients) <= 8:
        return horner(x, coefficients)
    # Two chains halve the latency. The leading terms, which set the error, still come last.
    square = x * x
    even, odd = horner(square, coefficients[2::2]), horner(square, coefficients[3::2])
    return horner(x, [*coefficients[:2], even, odd])


def horner(x: Vector, coefficients: Sequence[Vector | float]) -> Vector:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def ordered_sum(larger: Vector, smaller: Vector) -> tuple[Vector, Vector]:
    """A sum and its rounding error. `larger` may also be zero."""
    total = larger + smaller
    return total, (larger - total) + smaller


def rounder(x: Vector, step: float = 1) -> float:
    """Adding this rounds to a multiple of `step`, and leaves the multiple in the sum's low bits."""
    return 1.5 * 2**x.limits.nmant * step


def rarely(mask: Vector, usual: Vector, careful: Callable[[], Vector]) -> Vector:
    """`careful()` if any lane of `mask` is set, else `usual`, at the cost of one branch."""
    body = mask.body
    needed = mask.name
    if body.lanes > 1:
        needed = body.assign(f"call i1 @llvm.vector.reduce.or.v{body.lanes}i1({mask})")
    origin, rare, merge = body.block, f"rare{len(body.lines)}", f"merge{len(body.lines)}"
    weights = '!prof !{!"branch_weights", i32 1, i32 10000}'
    body.lines.append(f"  br i1 {needed}, label %{rare}, label %{merge}, {weights}")
    body.start(rare)
    incoming = f"[{usual.name}, %{origin}], [{careful().name}, %{body.block}]"
    body.lines.append(f"  br label %{merge}")
    body.start(merge)
    return body.emit(usual.element, f"phi {usual.type} {incoming}")
