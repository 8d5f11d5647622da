"""One element of an array, as a formula: a `Term`, or a `Complex` pair of them. And casts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from arrkernel.ir import BOOL, FALSE, INT32, INT64, Atom, Builder, Const, Term
from arrkernel.library.values import COMPLEX64, COMPLEX128, real_dtype

UINT64 = np.dtype(np.uint64)


@dataclass(frozen=True, slots=True, eq=False)
class Complex:
    """Arithmetic as NumPy does it. A real operand scales or shifts the parts directly."""

    real: Term
    imag: Term

    @property
    def b(self) -> Builder:
        return self.real.b

    @property
    def dtype(self) -> np.dtype:
        return COMPLEX64 if self.real.dtype.itemsize == 4 else COMPLEX128

    def like(self, value: complex) -> Complex:
        return Complex(self.real.like(value.real), self.real.like(value.imag))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __abs__(self) -> Term:
        return self.real.op("hypot", self.imag)

    def __add__(self, other: Complex | Term | float) -> Complex:
        if not isinstance(other, Complex):
            return Complex(self.real + other, self.imag)
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex | Term | float) -> Complex:
        if not isinstance(other, Complex):
            return Complex(self.real - other, self.imag)
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex | Term | float) -> Complex:
        if not isinstance(other, Complex):
            return Complex(self.real * other, self.imag * other)
        real = self.real * other.real - self.imag * other.imag
        return Complex(real, self.real * other.imag + self.imag * other.real)

    def __truediv__(self, other: Complex | Term | float) -> Complex:
        """Smith's method, which divides by the larger part so that nothing overflows early."""
        if not isinstance(other, Complex):
            return Complex(self.real / other, self.imag / other)
        is_wide = abs(other.real) >= abs(other.imag)
        large, small = (
            is_wide.select(other.real, other.imag),
            is_wide.select(other.imag, other.real),
        )
        ratio = small / large
        scale = 1 / (large + small * ratio)
        real = is_wide.select(self.real + self.imag * ratio, self.real * ratio + self.imag)
        imag = is_wide.select(self.imag - self.real * ratio, self.imag * ratio - self.real)
        return select(large.eq(0) & small.eq(0), self / abs(large), Complex(real, imag) * scale)

    def eq(self, other: Complex) -> Term:
        return self.real.eq(other.real) & self.imag.eq(other.imag)

    def ne(self, other: Complex) -> Term:
        return ~self.eq(other)

    def __lt__(self, other: Complex) -> Term:
        return self._precedes(other, self.imag < other.imag)

    def __le__(self, other: Complex) -> Term:
        return self._precedes(other, self.imag <= other.imag)

    def _precedes(self, other: Complex, on_a_tie: Term) -> Term:
        is_ordered = ~is_nan(self.imag) & ~is_nan(other.imag)
        return (self.real < other.real) & is_ordered | self.real.eq(other.real) & on_a_tie


Element = Any  # A Term or a Complex: nearly every formula serves both.


def element(b: Builder, parts: Sequence[Atom]) -> Element:
    return Term(b, parts[0]) if len(parts) == 1 else Complex(Term(b, parts[0]), Term(b, parts[1]))


def atoms(value: Element) -> tuple[Atom, ...]:
    return (value.real.atom, value.imag.atom) if isinstance(value, Complex) else (value.atom,)


def constant(b: Builder, value: Any, dtype: np.dtype) -> Element:
    parts = (value.real, value.imag) if dtype.kind == "c" else (value,)
    return element(b, [Const(part, real_dtype(dtype)) for part in parts])


def known(value: Element) -> Any:
    """The element as a Python number, or None if it is not a constant."""
    parts = [part.value for part in atoms(value) if isinstance(part, Const)]
    if len(parts) < len(atoms(value)):
        return None
    return complex(*parts) if len(parts) == 2 else parts[0]


def select(condition: Term, yes: Element, no: Element) -> Element:
    if isinstance(yes, Complex):
        return Complex(condition.select(yes.real, no.real), condition.select(yes.imag, no.imag))
    return condition.select(yes, no)


def on_parts(formula: Callable[[Term], Term]) -> Callable[[Element], Element]:
    return lambda x: element(x.b, [formula(Term(x.b, part)).atom for part in atoms(x)])


def is_nan(x: Element) -> Term:
    if isinstance(x, Complex):
        return is_nan(x.real) | is_nan(x.imag)
    return x.ne(x) if x.dtype.kind == "f" else Term(x.b, FALSE)


def is_inf(x: Element) -> Term:
    if isinstance(x, Complex):
        return is_inf(x.real) | is_inf(x.imag)
    return abs(x).eq(math.inf) if x.dtype.kind == "f" else Term(x.b, FALSE)


def is_finite(x: Element) -> Term:
    if isinstance(x, Complex):
        return is_finite(x.real) & is_finite(x.imag)
    return abs(x) < math.inf if x.dtype.kind == "f" else ~Term(x.b, FALSE)


def cast(x: Element, dtype: np.dtype) -> Element:
    """NumPy's unsafe cast."""
    if x.dtype == dtype:
        return x
    if isinstance(x, Complex):
        if dtype.kind == "c":
            return Complex(x.real.cast(real_dtype(dtype)), x.imag.cast(real_dtype(dtype)))
        return x.real.ne(0) | x.imag.ne(0) if dtype == BOOL else cast(x.real, dtype)
    if dtype.kind == "c":
        real = x.cast(real_dtype(dtype))
        return Complex(real, real.like(0))
    return (
        _float_to_integer(x, dtype) if x.dtype.kind + dtype.kind in ("fi", "fu") else x.cast(dtype)
    )


def _float_to_integer(x: Term, dtype: np.dtype) -> Term:
    """As x86 does it: through int32 or int64, where all that does not fit is the lowest value."""
    if dtype == UINT64:
        is_high = x >= 2.0**63
        low = _float_to_integer(is_high.select(x - 2.0**63, x), INT64).cast(UINT64)
        return is_high.select(low ^ 2**63, low)
    through = INT32 if np.can_cast(dtype, INT32) else INT64
    limit = 2 ** (8 * through.itemsize - 1)
    return (abs(x) < float(limit)).select(x, -float(limit)).cast(through).cast(dtype)
