"""Scalar formulas with Python's operators: `(x * x + 1).op("sqrt")` emits three ops."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from arrkernel.ir.builder import Builder
from arrkernel.ir.values import Atom, Const


def _forward(op: str) -> Any:
    return lambda self, other: self.op(op, other)


def _reflected(op: str) -> Any:
    return lambda self, other: self.like(other).op(op, self)


@dataclass(frozen=True, slots=True, eq=False)
class Term:
    """An atom and the builder to compute on it with. Plain numbers take the term's dtype."""

    b: Builder
    atom: Atom

    @property
    def dtype(self) -> np.dtype:
        return self.atom.dtype

    def like(self, value: Term | Atom | float) -> Term:
        if isinstance(value, Term):
            return value
        return Term(self.b, value if isinstance(value, Atom) else Const(value, self.dtype))

    def op(self, op: str, *others: Term | Atom | float) -> Term:
        operands = [other.atom if isinstance(other, Term) else other for other in others]
        return Term(self.b, self.b.op(op, self.atom, *operands))

    def cast(self, dtype: np.dtype) -> Term:
        return Term(self.b, self.b.cast(self.atom, dtype))

    def bitcast(self, dtype: np.dtype) -> Term:
        return Term(self.b, self.b.op("bitcast", self.atom, dtype=dtype))

    def select(self, yes: Term | Atom | float, no: Term | Atom | float) -> Term:
        return self.op("select", yes, no)

    def __neg__(self) -> Term:
        return self.op("neg")

    def __invert__(self) -> Term:
        return self.op("not")

    def __abs__(self) -> Term:
        if self.dtype.kind == "i":
            return self.op("max", -self)
        return self.op("abs") if self.dtype.kind == "f" else self

    def __bool__(self) -> bool:
        raise TypeError("a term has no truth value until the program runs; use select")

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("sub"), _reflected("sub")
    __mul__, __rmul__ = _forward("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _forward("div"), _reflected("div")
    __and__, __or__, __xor__ = _forward("and"), _forward("or"), _forward("xor")
    __lshift__, __rshift__ = _forward("shl"), _forward("shr")
    __lt__, __gt__ = _forward("lt"), _reflected("lt")
    __le__, __ge__ = _forward("le"), _reflected("le")
    eq, ne = _forward("eq"), _forward("ne")
