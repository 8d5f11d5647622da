"""Scalars as C expressions, with no more parentheses and no wider integers than they need."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from arrkernel.cuda.kernels.sizes import Sizes
from arrkernel.ir import BOOL, FLOAT32, INT64, OPS, Atom, Const, Op, Operator, Var
from arrkernel.ir.values import age, full_range

_C_TYPES = {
    "b1": "bool",
    "i1": "signed char",
    "i2": "short",
    "i4": "int",
    "i8": "long long",
    "u1": "unsigned char",
    "u2": "unsigned short",
    "u4": "unsigned",
    "u8": "unsigned long long",
    "f4": "float",
    "f8": "double",
}
PRIMARY, UNARY, PRODUCT, SUM, COMPARISON, BITS, LOGIC, CHOICE = range(8)
_LEVELS = {"*": PRODUCT, "/": PRODUCT, "%": PRODUCT, "+": SUM, "-": SUM}
_LOGICAL = {"and": "&&", "or": "||", "xor": "!="}
_INFIX = re.compile(r"\{0\} (\S+) \{1\}")


def c_type(dtype: np.dtype) -> str:
    return _C_TYPES[f"{dtype.kind}{dtype.itemsize}"]


@dataclass(frozen=True)
class Code:
    """An expression. `level` is how loosely it binds. An int64 is an `int` in C if `is_narrow`."""

    text: str
    level: int = PRIMARY
    is_narrow: bool = False

    def __str__(self) -> str:
        return self.text

    def within(self, level: int) -> str:
        return self.text if self.level <= level else f"({self.text})"

    def cast(self, ctype: str) -> "Code":
        return Code(f"({ctype}){self.within(UNARY)}", UNARY, ctype == "int")

    def widened(self) -> "Code":
        if not self.is_narrow:
            return self
        is_literal = self.text.lstrip("-").isdigit()
        return Code(self.text + "ll", self.level) if is_literal else self.cast("long long")


@dataclass(frozen=True)
class Combiner:
    """An operator in C++: `function` takes and gives values of type `ctype`."""

    operator: Operator
    function: str
    ctype: str
    nbytes: int
    neutral: str

    @property
    def typed_neutral(self) -> str:
        """For a template, which would deduce a literal's own type."""
        is_typed = len(self.operator.left) > 1 or self.ctype in ("bool", "int", "float", "double")
        return self.neutral if is_typed else f"({self.ctype})({self.neutral})"

    def pack(self, codes: Sequence[object]) -> str:
        return str(codes[0]) if len(codes) == 1 else f"{self.ctype}{{{', '.join(map(str, codes))}}}"

    def unpack(self, value: str) -> list[Code]:
        dtypes = [var.dtype for var in self.operator.left]
        if len(dtypes) == 1:
            return [Code(value, is_narrow=self.nbytes < dtypes[0].itemsize)]
        return [Code(f"{value}.v{number}") for number in range(len(dtypes))]


def literal(constant: Const) -> Code:
    value, dtype = constant.value, constant.dtype
    if dtype == BOOL:
        return Code("true" if value else "false")
    if dtype.kind == "f":
        if math.isfinite(value):
            text = str(dtype.type(abs(value))) + "f" * (dtype == FLOAT32)
        else:
            text = "(double)" * (dtype != FLOAT32) + ("INF" if value == value else "NOT_A_NUMBER")
        is_negative = math.copysign(1, value) < 0
        return Code("-" * is_negative + text, UNARY if is_negative or "(" in text else PRIMARY)
    if dtype == INT64:
        value = (value + 2**63) % 2**64 - 2**63
    is_narrow = dtype == INT64 and abs(value) < 2**31
    suffix = "u" * (dtype.kind == "u" and dtype.itemsize >= 4)
    suffix += "ll" * (dtype.itemsize == 8 and not is_narrow)
    if value == full_range(dtype)[0] < -(2**15):  # Its magnitude is not a literal of its type.
        return Code(f"({value + 1}{suffix} - 1)")
    return Code(f"{value}{suffix}", UNARY if value < 0 else PRIMARY, is_narrow)


def infix(left: Code, symbol: str, right: Code, level: int) -> Code:
    """Shifts and bitwise operators get parentheses even where C needs none."""
    loosest = {BITS: UNARY, COMPARISON: SUM, LOGIC: COMPARISON}.get(level)
    if loosest is not None:
        return Code(f"{left.within(loosest)} {symbol} {right.within(loosest)}", level)
    return Code(f"{left.within(level)} {symbol} {right.within(level - 1)}", level)


class Scalars:
    """`codes` spells each variable. `parameter` is asked for those that it lacks."""

    def __init__(self, sizes: Sizes, parameter: Callable[[Var], Code]) -> None:
        self.codes: dict[Var, Code] = {}
        self.products: dict[Atom, tuple[Code, Code]] = {}  # The factors of each `dot_mul`.
        self._sizes = sizes
        self._parameter = parameter

    def is_narrow(self, atom: Atom) -> bool:
        return atom.dtype == INT64 and self._sizes.is_narrow(atom)

    def type_of(self, atom: Atom) -> str:
        return "int" if self.is_narrow(atom) else c_type(atom.dtype)

    def bind(self, var: Var, name: str) -> None:
        """Spell `var` as `name`, a C variable of `type_of(var)`."""
        self.codes[var] = Code(name, is_narrow=self.is_narrow(var))

    def __call__(self, atom: Atom) -> Code:
        if isinstance(atom, Const):
            return literal(atom)
        if isinstance(atom, Var):
            return self.codes.get(atom) or self._parameter(atom)
        return self._polynomial(atom)

    def _polynomial(self, atom: Atom) -> Code:
        is_narrow = self.is_narrow(atom)
        terms = sorted(atom.terms.items(), key=lambda t: (not t[0], t[1] < 0, [*map(age, t[0])]))
        text, is_wide_so_far = "", False
        for monomial, factor in terms:
            factors = [self(var) for var in monomial]
            if abs(factor) != 1 or not monomial:
                factors.insert(0, literal(Const(abs(factor))))
            leads_wide = not all(code.is_narrow for code in factors[:2])
            if not (is_narrow or leads_wide or (is_wide_so_far and len(factors) == 1)):
                factors[0] = factors[0].widened()
            is_wide_so_far |= not all(code.is_narrow for code in factors)
            term = " * ".join(code.within(PRIMARY if factor < 0 else UNARY) for code in factors)
            text += ((" - " if factor < 0 else " + ") if text else "-" * (factor < 0)) + term
        return Code(text, SUM if len(terms) > 1 else PRODUCT, not is_wide_so_far)

    def op(self, s: Op) -> Code:
        args = [self(arg) for arg in s.args]
        source, target = s.args[-1].dtype, s.result.dtype
        if s.op == "select":
            text = " : ".join(arg.within(LOGIC) for arg in args[1:])
            is_narrow = args[1].is_narrow and args[2].is_narrow
            return Code(f"{args[0].within(LOGIC)} ? {text}", CHOICE, is_narrow)
        if s.op == "cast":
            if source == np.int32 and target == INT64:
                return Code(args[0].text, args[0].level, is_narrow=True)
            if target == np.int32 and args[0].is_narrow:
                return Code(args[0].text, args[0].level)
            code = args[0].cast("int" if self.is_narrow(s.result) else c_type(target))
            return Code(code.text, code.level, code.is_narrow and target == INT64)
        if s.op == "bitcast":
            return Code(f"bit_cast<{c_type(target)}, {c_type(source)}>({args[0]})")
        if s.op == "dot_mul":
            self.products[s.result] = args[0], args[1]
        if s.op == "add" and (fused := self.fused(s.args[1], args[0])):
            return fused
        cannot_wrap = s.result.interval != full_range(target) or self.is_narrow(s.result)
        if source == INT64 and not OPS[s.op].compares:
            is_narrow = all(arg.is_narrow for arg in args) and self.is_narrow(s.result)
            if is_narrow and s.op not in ("shl", "shr"):
                code = self.apply(s.op, np.dtype(np.int32), args, cannot_wrap)
                return Code(code.text, code.level, is_narrow=True)
            if s.op in ("min", "max", "shr") or all(arg.is_narrow for arg in args):
                args = [arg.widened() for arg in args]
        return self.apply(s.op, source, args, cannot_wrap)

    def fused(self, term: Atom, total: Code) -> Code | None:
        """`total + term` as one fused multiply-add, if `term` is part of a matrix product."""
        if term not in self.products:
            return None
        left, right = self.products[term]
        return Code(f"fma{'f' * (term.dtype == FLOAT32)}({left}, {right}, {total})")

    def apply(
        self, op: str, dtype: np.dtype, args: Sequence[Code], cannot_wrap: bool = False
    ) -> Code:
        ctype, is_small = c_type(dtype), dtype.kind in "iu" and dtype.itemsize < 4
        if dtype == BOOL and op in _LOGICAL:
            return infix(args[0], _LOGICAL[op], args[1], COMPARISON if op == "xor" else LOGIC)
        if dtype.kind == "i" or is_small:
            if op == "neg" and not cannot_wrap:
                return Code(f"wrapping_sub<{ctype}>(0, {args[0]})")
            if op == "shl" or (op in ("add", "sub", "mul") and not cannot_wrap):
                return Code(f"wrapping_{op}<{ctype}>({args[0]}, {args[1]})")
        template = OPS[op].spelling("cuda", dtype)
        if match := _INFIX.fullmatch(template):
            level = COMPARISON if OPS[op].compares else _LEVELS.get(match[1], BITS)
            code = infix(args[0], match[1], args[1], level)
        elif template.endswith("{0}"):
            code = Code(template.format(args[0].within(PRIMARY)), UNARY)
        else:
            code = Code(template.format(*args, f="f" * (dtype == FLOAT32)))
        is_promoted = (is_small and not OPS[op].compares) or op == "popcount"
        return code.cast(ctype) if is_promoted else code
