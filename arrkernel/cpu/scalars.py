"""The IR's scalar ops in LLVM, at any number of lanes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from arrkernel.cpu import mathlib
from arrkernel.cpu.code import BITS, Code, Value, constant, element_of
from arrkernel.cpu.machine import Machine
from arrkernel.cpu.vectors import any_lane, spread_flag
from arrkernel.ir import BOOL, FLOAT64, INT32, INT64, OPS, Op, Stmt, Var
from arrkernel.ir.algebra import fits
from arrkernel.ir.ops import MATH

_EXACT_IN_DOUBLE = 2**50
_ROUNDER = 1.5 * 2**52


class Arithmetic:
    """Writes ops into a function. `definitions` collects the math functions that they call."""

    def __init__(
        self, code: Code, machine: Machine, definitions: list[str], inlines_math: bool
    ) -> None:
        self.code, self.machine, self.definitions = code, machine, definitions
        self.inlines_math = inlines_math
        self._factors: dict[Value, Sequence[Value]] = {}

    def op(self, s: Op, operands: Sequence[Value], mask: Value | None) -> Value:
        """Lanes outside `mask` hold anything, and must neither trap nor take a slow path."""
        code, dtype = self.code, s.args[-1].dtype
        if dtype == INT64 and any(v.lanes > 1 for v in operands) and _fits_32_bits(s):
            return self._in_32_bits(s, operands, mask)
        if s.op == "select":
            return code.select(*operands)
        if dtype == BOOL and not self.machine.has_avx512:
            lanes = max(value.lanes for value in operands)
            operands = [spread_flag(code, value, lanes, self.machine) for value in operands]
        if s.op == "cast":
            return self._cast(operands[0], dtype, s.result.dtype)
        if s.op == "bitcast":
            return self._bitcast(operands[0], s.result.dtype)
        if s.op in ("quot", "rem"):
            return self._divide(s, operands[0], operands[1], mask)
        if is_math(s):
            values = code.alike(*operands)
            lanes = values[0].lanes
            if lanes > 1:
                values = [code.select(mask, value, 1) for value in values]
            symbol, text = mathlib.define(s.op, dtype, lanes, self.machine, self.inlines_math)
            self.definitions.append(text)
            return code.call(values[0].element, symbol, *values, lanes=lanes)
        return self.plain(s.op, dtype, operands)

    def _in_32_bits(self, s: Op, operands: Sequence[Value], mask: Value | None) -> Value:
        """Index arithmetic takes half the registers, and LLVM cancels the conversions between."""
        code = self.code
        args = tuple(Var("", INT32) if arg.dtype == INT64 else arg for arg in s.args)
        values = [code.resize(v, "i32") if v.element == "i64" else v for v in operands]
        if s.result.dtype != INT64:
            return self.op(Op(s.result, s.op, args), values, mask)
        return code.resize(self.op(Op(Var("", INT32), s.op, args), values, mask), "i64", True)

    def plain(self, op: str, dtype: np.dtype, operands: Sequence[Value]) -> Value:
        """An op that is safe on any input. Of two operands, the first may be a running total."""
        code = self.code
        if dtype.kind == "f" and op in ("min", "max") and self.machine.is_x86:
            return self._extremum(op, *operands)
        if op == "add":
            for product, rest in (operands[::-1], operands):
                if product in self._factors:
                    return code.intrinsic("fmuladd", *self._factors[product], rest)
        spelling, values = OPS[op].spelling("llvm", dtype), code.alike(*operands)
        if spelling.startswith("@"):
            return code.intrinsic(spelling.removeprefix("@llvm."), *values)
        first = values[0]
        ones = code.broadcast(constant(-1, first.element), first.lanes).name
        instruction = spelling.format(*(value.name for value in values), t=first.type, ones=ones)
        result = code.pure("i1" if OPS[op].compares else first.element, first.lanes, instruction)
        if op == "dot_mul":
            self._factors[result] = values
        return code.freeze(result) if op in ("shl", "shr") else result

    def combine(self, op: str, dtype: np.dtype, old: Value, new: Value) -> Value:
        """A step of a fold, where any NaN will do: ORing a mask in is cheaper than a blend."""
        code, machine = self.code, self.machine
        has_blends = machine.is_x86 and not machine.has_avx512 and new.lanes > 1
        if not (has_blends and dtype.kind == "f" and op in ("min", "max")):
            return self.plain(op, dtype, [old, new])
        words = f"i{BITS[new.element]}"
        best = code.select(code.compare("olt" if op == "min" else "ogt", new, old), new, old)
        nans = code.resize(code.compare("uno", new, new), words, signed=True)
        merged = code.binary("or", code.convert("bitcast", best, words), nans)
        return code.convert("bitcast", merged, new.element)

    def _extremum(self, op: str, old: Value, new: Value) -> Value:
        """x86's instruction keeps a NaN in its second operand, so only `new` needs a test."""
        kind, (new, old) = f"llvm.{op}imum", self.code.alike(new, old)
        return self.code.pure(old.element, old.lanes, f"call nsz {old.type} @{kind}({new}, {old})")

    def _cast(self, value: Value, source: np.dtype, target: np.dtype) -> Value:
        code, element = self.code, element_of(target)
        if target.kind == "b":
            return code.compare("une" if source.kind == "f" else "ne", value, 0)
        if source.kind == "f" and target.kind == "f":
            wider = target.itemsize > source.itemsize
            return code.convert("fpext" if wider else "fptrunc", value, element)
        if source.kind == "f":
            instruction = "fptoui" if target.kind == "u" else "fptosi"
            return code.freeze(code.convert(instruction, value, element))
        if (source, target) == (INT64, FLOAT64) and self._lacks_long_conversions(value):
            return self._long_to_double(value)
        if target.kind == "f":
            return code.convert("sitofp" if source.kind == "i" else "uitofp", value, element)
        return code.resize(value, element, signed=source.kind == "i")

    def _lacks_long_conversions(self, value: Value) -> bool:
        is_long = value.element == "i64" and value.lanes > 1
        return is_long and self.machine.is_x86 and not self.machine.has_avx512

    def _long_to_double(self, value: Value) -> Value:
        """Each half becomes the mantissa of a double, exactly. Only their sum is rounded."""
        code = self.code
        high = code.binary("xor", code.binary("lshr", value, 32), _bits(2.0**84 + 2.0**63))
        low = code.binary("or", code.binary("and", value, 2**32 - 1), _bits(2.0**52))
        high, low = (code.convert("bitcast", half, "double") for half in (high, low))
        return code.binary("fadd", code.binary("fsub", high, 2.0**84 + 2.0**63 + 2.0**52), low)

    def _bitcast(self, value: Value, target: np.dtype) -> Value:
        code = self.code
        if target.kind == "b":
            return code.compare("ne", value, 0)
        if value.element == "i1":
            return code.resize(value, "i8")
        return code.convert("bitcast", value, element_of(target))

    def _divide(self, s: Op, dividend: Value, divisor: Value, mask: Value | None) -> Value:
        """No vector unit divides integers, but a double's quotient of small ones is exact."""
        code, dtype = self.code, s.result.dtype
        lanes = max(dividend.lanes, divisor.lanes)
        if lanes == 1 or (divisor.is_constant and BITS[dividend.element] < 64):
            return self.plain(s.op, dtype, [dividend, divisor])
        if divisor.is_constant and abs(int(divisor.name)).bit_count() == 1:
            return self.plain(s.op, dtype, [dividend, divisor])

        if s.op == "rem":  # Floor division needs both, and then divides only once.
            quotient = self._divide(replace(s, op="quot"), dividend, divisor, mask)
            return code.sub(dividend, code.mul(quotient, divisor))
        if all(abs(end) < _EXACT_IN_DOUBLE for arg in s.args for end in arg.interval):
            return self._quotient_by_doubles(dividend, divisor, dtype)

        def either_way() -> Value:
            bias = _EXACT_IN_DOUBLE * (dtype.kind == "i")
            magnitudes = code.binary("or", code.add(dividend, bias), code.add(divisor, bias))
            large = code.compare("uge", code.select(mask, magnitudes, 0), _EXACT_IN_DOUBLE + bias)
            result = code.cell(dividend, lanes)
            for is_large in code.either(any_lane(code, large)):
                if is_large:
                    result.set(self.plain("quot", dtype, [dividend, code.select(mask, divisor, 1)]))
                else:
                    result.set(self._quotient_by_doubles(dividend, divisor, dtype))
            return result.get()

        return code.shared(f"{dtype} {dividend} / {divisor} under {mask}", either_way)

    def _quotient_by_doubles(self, dividend: Value, divisor: Value, dtype: np.dtype) -> Value:
        code = self.code
        operands = code.alike(dividend, divisor)
        if not self._lacks_long_conversions(operands[0]):
            real = (self._cast(value, dtype, FLOAT64) for value in operands)
            return self._cast(code.binary("fdiv", *real), FLOAT64, dtype)
        # Near the rounder, a double's last bits count whole numbers.
        moved = (code.convert("bitcast", code.add(v, _bits(_ROUNDER)), "double") for v in operands)
        ratio = code.binary("fdiv", *(code.binary("fsub", value, _ROUNDER) for value in moved))
        whole = code.binary("fadd", code.intrinsic("trunc", ratio), _ROUNDER)
        return code.sub(code.convert("bitcast", whole, "i64"), _bits(_ROUNDER))


def _bits(number: float) -> int:
    return int(np.float64(number).view(np.int64))


def is_math(s: Stmt) -> bool:
    return isinstance(s, Op) and MATH in OPS[s.op].llvm.values()


def _fits_32_bits(s: Op) -> bool:
    wide = [atom for atom in (*s.args, s.result) if atom.dtype == INT64]
    is_exact = s.op not in ("bitcast", "shl", "shr", "not")
    return is_exact and all(fits(atom.interval, INT32) for atom in wide)
