"""The meaning of the IR: a slow and direct interpreter, for tests to compare everything with."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from arrkernel.ir.memory import address_of, view_at
from arrkernel.ir.nodes import (
    Accumulate,
    Alloc,
    Block,
    Check,
    If,
    Load,
    Loop,
    Op,
    Operator,
    Program,
    Scan,
    Stmt,
    Store,
    Sweep,
    View,
)
from arrkernel.ir.ops import evaluate
from arrkernel.ir.values import Array, Atom, Binder, Const, Poly, Value

_GARBAGE = 0x7B  # What unfilled memory holds, so that reading it shows.


class CheckFailed(Exception):
    """A check failed, and the program was abandoned. Every back end raises this."""

    def __init__(self, check: Check) -> None:
        super().__init__(check.reason)
        self.check = check


@dataclass(frozen=True)
class _Memory:
    owner: np.ndarray
    elements: np.ndarray


def interpret(program: Program, *arguments: Any) -> tuple[Any, ...]:
    """Run a program on NumPy arrays and scalars, one for each parameter."""
    machine = _Machine()
    values = [
        _Memory(argument, argument) if isinstance(param, Array) else param.dtype.type(argument)
        for param, argument in zip(program.params, arguments, strict=True)
    ]
    machine.bind(program.params, values)
    with np.errstate(all="ignore"):
        results = machine.block(program.body)
    return tuple(r.elements if isinstance(r, _Memory) else r for r in results)


class _Machine:
    def __init__(self) -> None:
        self.values: dict[Binder, Any] = {}
        self.prefixes: dict[Scan, list[Any]] = {}

    def get(self, value: Value) -> Any:
        if isinstance(value, Const):
            return value.dtype.type(value.value)
        if isinstance(value, Poly):
            exact = sum(
                factor * math.prod(int(self.values[var]) for var in monomial)
                for monomial, factor in value.terms.items()
            )
            return np.int64((exact + 2**63) % 2**64 - 2**63)
        return self.values[value]  # type: ignore[index]

    def each(self, values: Sequence[Value]) -> list[Any]:
        return [self.get(value) for value in values]

    def integers(self, atoms: Sequence[Atom]) -> tuple[int, ...]:
        return tuple([int(self.get(atom)) for atom in atoms])

    def bind(self, binders: Sequence[Binder], values: Sequence[Any]) -> None:
        """An array passes only its pointer on: the new variable's type gives the layout."""
        self.values.update(zip(binders, values, strict=True))
        for binder, value in zip(binders, values):
            if isinstance(binder, Array):
                self.point(binder, value.owner, address_of(value.elements))

    def point(self, array: Array, owner: np.ndarray, address: int) -> None:
        layout = self.integers(array.shape), self.integers(array.strides)
        self.values[array] = _Memory(owner, view_at(owner, address, array.dtype, *layout))

    def element(self, array: Array, indices: Sequence[Atom]) -> tuple[np.ndarray, tuple[int, ...]]:
        elements, at = self.values[array].elements, self.integers(indices)
        inside = all(0 <= k < size for k, size in zip(at, elements.shape, strict=True))
        assert inside, f"{array} has no element {at}"
        return elements, at

    def block(self, block: Block) -> list[Any]:
        for statement in block.body:
            self.run(statement)
        return self.each(block.results)

    def combine(self, operator: Operator, left: Sequence[Any], right: Sequence[Atom]) -> list[Any]:
        self.bind(operator.left + operator.right, [*left, *self.each(right)])
        return self.block(operator.body)

    def run(self, s: Stmt) -> None:
        match s:
            case Op():
                self.values[s.result] = evaluate(s.op, s.result.dtype, self.each(s.args))
            case Load():
                elements, at = self.element(s.array, s.indices)
                self.values[s.result] = elements[at]
            case Store():
                elements, at = self.element(s.array, s.indices)
                elements[at] = self.get(s.value)
            case Accumulate():
                places = [self.element(array, s.indices) for array in s.arrays]
                updated = self.combine(s.operator, [each[at] for each, at in places], s.values)
                for (elements, at), value in zip(places, updated):
                    elements[at] = value
            case Alloc():
                size = int(self.get(s.array.size)) * s.array.dtype.itemsize
                owner = np.full(size, _GARBAGE, np.uint8).view(s.array.dtype)
                if s.fill is not None:
                    owner[:] = self.get(s.fill)
                self.point(s.array, owner, address_of(owner))
            case View():
                base = self.values[s.base]
                offset = int(self.get(s.offset)) * s.base.dtype.itemsize
                self.point(s.array, base.owner, address_of(base.elements) + offset)
            case Check():
                if not self.get(s.condition):
                    raise CheckFailed(s)
            case Scan():
                self.prefixes[s] = self.combine(s.operator, self.prefixes[s], s.values)
                self.bind(s.results, self.prefixes[s])
            case Sweep():
                self.sweep(s)
            case Loop():
                self.loop(s)
            case If():
                self.bind(s.results, self.block(s.then if self.get(s.condition) else s.otherwise))

    def sweep(self, s: Sweep) -> None:
        extents = self.integers(s.extents)
        assert min(extents) >= 0, f"a sweep has extents {extents}"
        totals = [self.each(fold.operator.neutral) for fold in s.folds]
        self.prefixes.update({scan: self.each(scan.operator.neutral) for scan in s.scans})
        for point in itertools.product(*map(range, extents)):
            self.values.update(zip(s.indices, map(np.int64, point)))
            self.block(s.body)
            totals = [
                self.combine(f.operator, sofar, f.values) for f, sofar in zip(s.folds, totals)
            ]
        self.bind(s.binds, [value for values in totals for value in values])

    def loop(self, s: Loop) -> None:
        self.bind(s.carried, self.each(s.initial))
        for trip in itertools.count() if s.trips is None else range(self.get(s.trips)):
            if s.condition is not None and not self.get(s.condition):
                break
            self.values[s.index] = np.int64(trip)
            self.bind(s.carried, self.block(s.body))
        self.bind(s.results, self.each(s.carried))
