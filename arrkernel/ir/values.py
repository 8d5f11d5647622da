"""The values of the IR: scalar atoms and arrays.

An *atom* is a variable, a constant, or a polynomial in int64 variables. Sizes, strides and
indices are int64 atoms, and `+`, `-` and `*` on them compute at compile time, always to one normal
form: `(i + 1) - 1` is `i` itself. So "are these sizes equal?" is `==`, and "how far apart are
neighbouring threads' addresses?" is `coefficient`. A polynomial stands for its exact value:
whoever builds one vouches that it fits 64 bits wherever it is used.

An *array* is a pointer whose shape and strides are part of its type. There is no complex dtype:
a complex array is a real one with a last axis of two.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

BOOL = np.dtype(np.bool_)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
DTYPES = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split(" ")))  # noqa: SIM905

Interval = tuple[int, int]
Monomial = tuple["Var", ...]

_serials = itertools.count()


@cache
def full_range(dtype: np.dtype) -> Interval:
    """Every value of an integer or boolean dtype. Floats have no meaningful interval."""
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return 0, 1


class Atom:
    """A scalar operand. `interval` holds every value that an integer atom can take."""

    __slots__ = ()
    dtype: np.dtype
    interval: Interval

    @property
    def terms(self) -> Mapping[Monomial, int]:
        raise NotImplementedError

    @property
    def variables(self) -> tuple[Var, ...]:
        return ()

    def __add__(self, other: Atom | int) -> Atom:
        terms = dict(self.terms)
        for monomial, factor in index(other).terms.items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return polynomial(terms)

    def __mul__(self, other: Atom | int) -> Atom:
        terms: dict[Monomial, int] = {}
        for right, right_factor in index(other).terms.items():
            for left, left_factor in self.terms.items():
                monomial = tuple(sorted(left + right, key=age)) if left and right else left or right
                terms[monomial] = terms.get(monomial, 0) + left_factor * right_factor
        return polynomial(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Atom:
        return polynomial({monomial: -factor for monomial, factor in self.terms.items()})

    def __sub__(self, other: Atom | int) -> Atom:
        return self + -other

    def __rsub__(self, other: int) -> Atom:
        return -self + other

    def coefficient(self, var: Var) -> Atom:
        """The `c` of `c * var + rest`. It mentions `var` itself if this is not linear in `var`."""
        terms = {}
        for monomial, factor in self.terms.items():
            if var in monomial:
                at = monomial.index(var)
                terms[monomial[:at] + monomial[at + 1 :]] = factor
        return polynomial(terms)

    def substitute(self, values: Mapping[Any, Any]) -> Atom:
        return self

    def estimate(self, unknown: int = 1024) -> int:
        """A likely value, for cost models only. `unknown` stands in for what depends on data."""
        return sum(
            factor * math.prod(var.estimate(unknown) for var in monomial)
            for monomial, factor in self.terms.items()
        )


class Var(Atom):
    """A scalar variable, bound once. Its name is only a hint: identity tells variables apart."""

    __slots__ = ("dtype", "interval", "name", "serial", "typical")

    def __init__(
        self,
        name: str,
        dtype: np.dtype = INT64,
        interval: Interval | None = None,
        typical: int | None = None,
    ) -> None:
        self.name = name
        self.dtype = dtype
        self.interval = interval or full_range(dtype)
        self.typical = typical
        self.serial = next(_serials)

    @property
    def terms(self) -> Mapping[Monomial, int]:
        assert self.dtype == INT64, f"{self.name} is {self.dtype}, so it cannot be an index"
        return {(self,): 1}

    @property
    def variables(self) -> tuple[Var, ...]:
        return (self,)

    def substitute(self, values: Mapping[Any, Any]) -> Atom:
        return values.get(self, self)

    def estimate(self, unknown: int = 1024) -> int:
        low, high = self.interval
        return min(max(unknown, low), high) if self.typical is None else self.typical

    def fresh(self) -> Var:
        return Var(self.name, self.dtype, self.interval, self.typical)

    def __repr__(self) -> str:
        return f"{self.name or 't'}#{self.serial}"


class Const(Atom):
    """A constant, held as a Python number. An int64 constant equals the plain int."""

    __slots__ = ("dtype", "interval", "value")

    def __init__(self, value: Any, dtype: np.dtype = INT64) -> None:
        self.dtype = dtype
        self.value: Any
        if dtype.kind == "f":
            with np.errstate(over="ignore"):
                self.value = float(dtype.type(value))
            self.interval = full_range(dtype)
        else:
            self.value = bool(value) if dtype.kind == "b" else int(value)
            self.interval = (int(self.value), int(self.value))

    @property
    def terms(self) -> Mapping[Monomial, int]:
        return {(): self.value} if self.value else {}

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Const):
            if self.dtype.kind == "f":  # By text, so that -0.0 is not 0.0 and NaN is NaN.
                return self.dtype == other.dtype and self.value.hex() == other.value.hex()
            return self.value == other.value and self.dtype == other.dtype
        return type(other) is int and self.value == other and self.dtype == INT64

    def __hash__(self) -> int:
        return hash(self.value) if self.value == self.value else 0

    def __repr__(self) -> str:
        return repr(self.value)


class Poly(Atom):
    """A polynomial that is neither a lone variable nor a constant. Made by arithmetic on atoms."""

    __slots__ = ("_hash", "_terms", "_variables", "interval")
    dtype = INT64

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self._terms = terms
        self._hash = hash(frozenset(terms.items()))
        self._variables = tuple(sorted({var for monomial in terms for var in monomial}, key=age))
        low = high = 0
        for monomial, factor in terms.items():
            interval = (factor, factor)
            for var in monomial:
                interval = multiply_intervals(interval, var.interval)
            low, high = low + interval[0], high + interval[1]
        self.interval = (low, high)

    @property
    def terms(self) -> Mapping[Monomial, int]:
        return self._terms

    @property
    def variables(self) -> tuple[Var, ...]:
        """Oldest first."""
        return self._variables

    def substitute(self, values: Mapping[Any, Any]) -> Atom:
        if not any(var in values for var in self._variables):
            return self
        terms: dict[Monomial, int] = {}
        for monomial, factor in self._terms.items():
            if not monomial:
                terms[()] = terms.get((), 0) + factor
                continue
            part = values.get(monomial[0], monomial[0])
            for var in monomial[1:]:
                part = part * values.get(var, var)
            for new_monomial, new_factor in part.terms.items():
                terms[new_monomial] = terms.get(new_monomial, 0) + factor * new_factor
        return polynomial(terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self._terms == other._terms

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return spell_polynomial(self, repr)


class Array:
    """An array variable. Strides count elements; all else about its memory is the back end's."""

    __slots__ = ("dtype", "name", "shape", "strides")

    def __init__(
        self,
        name: str,
        dtype: np.dtype,
        shape: Sequence[Atom | int],
        strides: Sequence[Atom | int] | None = None,
    ) -> None:
        self.name = name
        self.dtype = dtype
        self.shape = tuple(map(index, shape))
        self.strides = dense_strides(self.shape) if strides is None else tuple(map(index, strides))

    @property
    def size(self) -> Atom:
        return product(self.shape)

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from the slowest in memory to the fastest."""
        return tuple(sorted(range(len(self.shape)), key=lambda k: -abs(self.strides[k].estimate())))

    def offset(self, indices: Sequence[Atom]) -> Atom:
        """How many elements past the pointer an element lies."""
        return total(at * stride for at, stride in zip(indices, self.strides, strict=True))

    def fresh(self, values: Mapping[Any, Any]) -> Array:
        shape = [size.substitute(values) for size in self.shape]
        return Array(self.name, self.dtype, shape, [s.substitute(values) for s in self.strides])

    def __repr__(self) -> str:
        return f"{self.name or 'a'}:{self.dtype}{list(self.shape)}"


Value = Atom | Array
Binder = Var | Array

ZERO, ONE = Const(0), Const(1)
TRUE, FALSE = Const(True, BOOL), Const(False, BOOL)


def age(var: Var) -> int:
    return var.serial


def index(value: Atom | int) -> Atom:
    return value if isinstance(value, Atom) else Const(value)


def polynomial(terms: Mapping[Monomial, int]) -> Atom:
    """The normal form of a sum of terms."""
    kept = {monomial: factor for monomial, factor in terms.items() if factor}
    if not kept:
        return ZERO
    if len(kept) == 1:
        ((monomial, factor),) = kept.items()
        if not monomial:
            return Const(factor)
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    return Poly(kept)


def total(parts: Iterable[Atom | int]) -> Atom:
    return sum(parts, ZERO)  # type: ignore[return-value]


def product(parts: Iterable[Atom | int]) -> Atom:
    return math.prod(parts, start=ONE)  # type: ignore[return-value]


def multiply_intervals(left: Interval, right: Interval) -> Interval:
    corners = (left[0] * right[0], left[0] * right[1], left[1] * right[0], left[1] * right[1])
    return min(corners), max(corners)


def dense_strides(shape: Sequence[Atom], order: Sequence[int] | None = None) -> tuple[Atom, ...]:
    """Strides with no gaps. `order` lists the axes from slowest to fastest; C order by default."""
    strides: list[Atom] = [ONE] * len(shape)
    step: Atom = ONE
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step = step * shape[axis]
    return tuple(strides)


def spell_polynomial(atom: Atom, name: Any) -> str:
    """Text such as `n * i + j - 1`, valid in Python and in C. `name` spells a variable."""
    ordered = sorted(atom.terms.items(), key=lambda t: (not t[0], t[1] < 0, [*map(age, t[0])]))
    text = ""
    for monomial, factor in ordered:
        parts = [str(abs(factor))] * (abs(factor) != 1 or not monomial) + [*map(name, monomial)]
        sign = (" - " if factor < 0 else " + ") if text else "-" * (factor < 0)
        text += sign + " * ".join(parts)
    return text or "0"
