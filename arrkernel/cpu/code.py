"""Writing one LLVM function as text: typed values, mutable cells and structured control flow.

A value with one lane is a scalar. Where scalars meet vectors they are broadcast, so the same
calls write scalar code and vector code. Pure instructions are shared within their scope, as the
light optimisation pipeline has no pass for that.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "float": 32, "double": 64, "ptr": 64}
_UNLIKELY = ', !prof !{!"branch_weights", i32 1, i32 2000}'


class Value(NamedTuple):
    name: str
    element: str = "i64"
    lanes: int = 1

    @property
    def type(self) -> str:
        return type_of(self.element, self.lanes)

    @property
    def is_constant(self) -> bool:
        return self.name[0] != "%"

    def __str__(self) -> str:
        return f"{type_of(self.element, self.lanes)} {self.name}"


Operand = Value | float
NULL = Value("null", "ptr")


def type_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def element_of(dtype: np.dtype) -> str:
    """A dtype's type in registers. In memory, a boolean is a byte."""
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def constant(number: float, element: str = "i64") -> Value:
    if element in ("float", "double"):
        return Value("0x" + struct.pack(">d", number).hex(), element)
    if element == "i1":
        return Value("true" if number else "false", element)
    half = 1 << (int(element[1:]) - 1)
    return Value(str((int(number) + half) % (2 * half) - half), element)


def constants(numbers: Sequence[int], element: str) -> Value:
    listed = ", ".join([f"{element} {number}" for number in numbers])
    return Value(f"<{listed}>", element, len(numbers))


class Cell:
    """A mutable variable. It is written as a stack slot, which LLVM turns into a register."""

    def __init__(self, code: Code, element: str, lanes: int = 1) -> None:
        self.code, self.element, self.lanes = code, element, lanes
        self.slot = code.stack(type_of(element, lanes))

    def get(self) -> Value:
        return self.code.load(self.slot, self.element, self.lanes)

    def set(self, value: Operand) -> None:
        if not isinstance(value, Value):
            value = constant(value, self.element)
        self.code.store(self.slot, self.code.broadcast(value, self.lanes))


class Code:
    def __init__(self, header: str) -> None:
        self.header = header
        self.prologue: list[str] = []
        self.lines: list[str] = []
        self._numbers = itertools.count()
        self._known: dict[str, Value] = {}

    def text(self) -> str:
        return "\n".join([self.header + " {", *self.prologue, *self.lines, "}"])

    # Instructions

    def emit(self, instruction: str) -> None:
        self.lines.append("  " + instruction)

    def assign(self, element: str, lanes: int, instruction: str) -> Value:
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"  {name} = {instruction}")
        return Value(name, element, lanes)

    def pure(self, element: str, lanes: int, instruction: str) -> Value:
        found = self._known.get(instruction)
        if found is None:
            found = self._known[instruction] = self.assign(element, lanes, instruction)
        return found

    def shared(self, key: str, write: Callable[[], Value]) -> Value:
        """A pure value of several instructions."""
        if key not in self._known:
            self._known[key] = write()
        return self._known[key]

    def once(self, instruction: str) -> None:
        """An instruction with no result, which is useless if it has just run."""
        if instruction not in self._known:
            self._known[instruction] = NULL
            self.emit(instruction)

    def call(self, result: str, function: str, *arguments: Value | str, lanes: int = 1) -> Value:
        call = f"call {type_of(result, lanes)} @{function}({', '.join(map(str, arguments))})"
        if result != "void":
            return self.assign(result, lanes, call)
        self.emit(call)
        return NULL

    def broadcast(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        assert value.lanes == 1, f"{value} cannot have {lanes} lanes"
        if value.is_constant:
            return Value(f"splat ({value})", value.element, lanes)
        kind = type_of(value.element, lanes)
        first = self.pure(value.element, lanes, f"insertelement {kind} poison, {value}, i32 0")
        spread = f"shufflevector {first}, {kind} poison, <{lanes} x i32> zeroinitializer"
        return self.pure(value.element, lanes, spread)

    def alike(self, *operands: Operand, lanes: int = 1) -> list[Value]:
        """The operands at one width. Plain numbers take the type of the others."""
        element = "i64"
        for operand in operands:
            if isinstance(operand, Value):
                element, lanes = operand.element, max(lanes, operand.lanes)
        return [
            self.broadcast(each if isinstance(each, Value) else constant(each, element), lanes)
            for each in operands
        ]

    def binary(self, instruction: str, left: Operand, right: Operand) -> Value:
        a, b = self.alike(left, right)
        return self.pure(a.element, a.lanes, f"{instruction} {a}, {b.name}")

    def add(self, left: Operand, right: Operand) -> Value:
        return self.binary("add", left, right)

    def sub(self, left: Operand, right: Operand) -> Value:
        return self.binary("sub", left, right)

    def mul(self, left: Operand, right: Operand) -> Value:
        return self.binary("mul", left, right)

    def least(self, left: Operand, right: Operand) -> Value:
        return self.intrinsic("smin", left, right)

    def most(self, left: Operand, right: Operand) -> Value:
        return self.intrinsic("smax", left, right)

    def divide_up(self, dividend: Operand, divisor: Operand) -> Value:
        return self.binary("udiv", self.add(dividend, self.sub(divisor, 1)), divisor)

    def negate(self, condition: Value) -> Value:
        return self.binary("xor", condition, True)

    def compare(self, predicate: str, left: Operand, right: Operand) -> Value:
        a, b = self.alike(left, right)
        kind = "fcmp" if a.element in ("float", "double") else "icmp"
        return self.pure("i1", a.lanes, f"{kind} {predicate} {a}, {b.name}")

    def select(self, condition: Value | None, yes: Operand, no: Operand) -> Value:
        """No condition stands for one that holds."""
        a, b = self.alike(yes, no, lanes=condition.lanes if condition else 1)
        return self.pure(a.element, a.lanes, f"select {condition}, {a}, {b}") if condition else a

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        values = self.alike(*operands)
        call = f"call {values[0].type} @llvm.{name}({', '.join(map(str, values))})"
        return self.pure(values[0].element, values[0].lanes, call)

    def convert(self, instruction: str, value: Value, element: str) -> Value:
        if value.element == element:
            return value
        target = type_of(element, value.lanes)
        return self.pure(element, value.lanes, f"{instruction} {value} to {target}")

    def resize(self, value: Value, element: str, signed: bool = False) -> Value:
        if value.lanes == 1 and value.name.isdecimal():
            return constant(int(value.name), element)
        if int(element[1:]) < int(value.element[1:]):
            return self.convert("trunc", value, element)
        return self.convert("sext" if signed else "zext", value, element)

    def freeze(self, value: Value) -> Value:
        return self.pure(value.element, value.lanes, f"freeze {value}")

    # Memory

    def stack(self, kind: str, alignment: int = 0) -> Value:
        name = f"%v{next(self._numbers)}"
        self.prologue.append(f"  {name} = alloca {kind}" + f", align {alignment}" * bool(alignment))
        return Value(name, "ptr")

    def cell(self, initial: Value, lanes: int = 1) -> Cell:
        cell = Cell(self, initial.element, max(lanes, initial.lanes))
        cell.set(initial)
        return cell

    def offset(self, pointer: Value, element: str, distance: Operand) -> Value:
        (steps,) = self.alike(distance)
        if steps.name == "0":
            return pointer
        lanes = max(pointer.lanes, steps.lanes)
        return self.pure("ptr", lanes, f"getelementptr {element}, {pointer}, {steps}")

    def load(self, pointer: Value, element: str, lanes: int = 1, notes: str = "") -> Value:
        return self.assign(element, lanes, f"load {type_of(element, lanes)}, {pointer}{notes}")

    def store(self, pointer: Value, value: Value, notes: str = "") -> None:
        self.emit(f"store {value}, {pointer}{notes}")

    # Control flow

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def start(self, label: str) -> None:
        self.lines.append(label + ":")

    def jump(self, label: str) -> None:
        self.emit(f"br label %{label}")

    def leave_if(self, condition: Value, label: str, rare: bool = False) -> None:
        onward = self.label()
        self.emit(f"br {condition}, label %{label}, label %{onward}" + _UNLIKELY * rare)
        self.start(onward)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Code that may not run: what follows cannot share its instructions."""
        mark = len(self._known)
        yield
        while len(self._known) > mark:
            self._known.popitem()

    @contextmanager
    def when(self, condition: Value, rare: bool = False) -> Iterator[None]:
        then, after = self.label(), self.label()
        self.emit(f"br {condition}, label %{then}, label %{after}" + _UNLIKELY * rare)
        self.start(then)
        with self.scope():
            yield
        self.jump(after)
        self.start(after)

    def either(self, condition: Value) -> Iterator[bool]:
        """Yields true to write one arm of a branch, then false to write the other."""
        yes, no, after = self.label(), self.label(), self.label()
        self.emit(f"br {condition}, label %{yes}, label %{no}")
        for label in (yes, no):
            self.start(label)
            with self.scope():
                yield label == yes
            self.jump(after)
        self.start(after)

    @contextmanager
    def forever(self) -> Iterator[str]:
        """A loop. Yields the label to leave by."""
        top, after = self.label(), self.label()
        self.jump(top)
        self.start(top)
        with self.scope():
            yield after
        self.jump(top)
        self.start(after)

    @contextmanager
    def counted(self, begin: Operand, end: Operand, step: int = 1) -> Iterator[Value]:
        """A loop over `range(begin, end, step)`, with its test at the bottom."""
        first, last = self.alike(begin, end)
        counter = self.cell(first)
        with self.when(self.compare("slt", first, last)):
            # With a test for equality, LLVM leaves the loop as one block and one counter.
            if step > 1:
                last = self.add(first, self.mul(self.divide_up(self.sub(last, first), step), step))
            with self.forever() as after:
                at = counter.get()
                yield at
                following = self.binary("add nsw", at, step)
                counter.set(following)
                self.leave_if(self.compare("eq", following, last), after)
