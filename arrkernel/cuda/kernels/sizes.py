"""What the host knows of a kernel's integers, and the guards under which it knows it.

A *host atom* is a polynomial in the task's scalar parameters. The generator asks questions about
the run that it is planning for: does this index fit 32 bits, how long can this row be? Each answer
that rests on a parameter's value becomes a guard, and the plan serves while its guards hold.
"""

import math
from collections.abc import Callable, Iterable
from operator import floordiv, mod

from arrkernel.cuda.plan import Task
from arrkernel.ir import (
    INT64,
    TRUE,
    ZERO,
    Accumulate,
    Array,
    Atom,
    Builder,
    Const,
    Fold,
    Load,
    Loop,
    Op,
    Scan,
    Stmt,
    Store,
    Sweep,
    Var,
    product,
    total,
    walk,
)

# Leaves room to step past the end of an index space by a whole grid.
LONGEST_STEP = 2**26
_NARROW_LIMIT = 2**31 - LONGEST_STEP
_SIZE_CLASS_BITS = 4
_SMALLEST_SIZE_CLASS = 256
_SMALLEST_CAPACITY = 16
_FINE_CAPACITIES = 1024  # Above this, there is one between each two powers of two.
_UNKNOWN_EXTENT = 64
_HOST_OPS: dict[str, Callable[[int, int], int]] = {
    "quot": floordiv,
    "rem": mod,
    "min": min,
    "max": max,
}


def power_of_two_above(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def ceiling(count: int, step: int) -> int:
    return -(-count // step)


class Sizes:
    """`host` builds the plan's setup. `estimate` is for choices, and `bound` for promises."""

    def __init__(self, task: Task) -> None:
        self.host = Builder()
        self.counters: set[Var] = set()  # The results of folds and scans that count.
        self._guards = Builder()
        self._conditions: dict[Atom, None] = {}
        self._values = {
            param: task.values.get(param, param.estimate())
            for param in task.program.params
            if isinstance(param, Var) and param.dtype == INT64
        }
        self._structural: set[Var] = set()  # Other parameters may change without a new plan.
        self._limits: dict[Var, Atom] = {}  # Atoms that are at least as large in magnitude.
        self._sources: dict[Var, Op] = {}
        self._typical: dict[Var, Atom] = {}
        self._magnitudes: dict[Var, Atom] = {}
        self._ragged: dict[Atom, Atom] = {}  # The total of each ragged extent.
        for param in task.program.params:
            if isinstance(param, Array):
                self._note(param.shape + param.strides)
        self.learn(task.program.body.body)

    def learn(self, statements: Iterable[Stmt]) -> None:
        """Read the definitions in statements that a kernel may be made of."""
        for s in (inner for statement in statements for inner in walk(statement)):
            if isinstance(s, Op):
                self._sources[s.result] = s
            elif isinstance(s, Load | Store | Accumulate):
                self._note(s.indices)
            elif isinstance(s, Loop) and s.trips is not None:
                self.limit(s.index, s.trips)
            elif isinstance(s, Sweep):
                self._learn_sweep(s)
            for array in s.binds:
                if isinstance(array, Array):
                    self._note(array.shape + array.strides)

    def _learn_sweep(self, sweep: Sweep) -> None:
        self._note(sweep.extents)
        for index, extent in zip(sweep.indices, sweep.extents):
            self.limit(index, extent)
        if sweep.segment:
            self._note([sweep.segment.total])
            self._limits[sweep.indices[0]] = sweep.segment.total
            self._ragged[sweep.extents[0]] = sweep.segment.total
        parts: list[Scan | Fold] = [*sweep.scans, *sweep.folds]
        for part in parts:
            if self.counts(part.operator.primitive, part.values[0]):
                self._limits[part.results[0]] = product(sweep.extents)
                self.counters.add(part.results[0])

    def counts(self, primitive: str | None, value: Atom) -> bool:
        """Whether an operator is adding up zeros and ones."""
        low, high = value.interval
        return primitive == "add" and value.dtype.kind in "iu" and low >= 0 and high <= 1

    def limit(self, var: Var, extent: Atom) -> None:
        self._limits[var] = extent
        self._typical[var] = extent

    def _note(self, atoms: Iterable[Atom]) -> None:
        self._structural.update(var for atom in atoms for var in atom.variables)

    # Host atoms

    def is_host(self, atom: Atom) -> bool:
        return all(var in self._values for var in atom.variables)

    def value(self, atom: Atom) -> int:
        terms = atom.terms.items()
        return sum(c * math.prod(self._values[var] for var in monomial) for monomial, c in terms)

    def compute(self, op: str, left: Atom | int, right: Atom | int) -> Atom:
        """`quot`, `rem`, `min` or `max` of host atoms that are not negative, on the host."""
        a, b = ZERO + left, ZERO + right
        result = self.host.op(op, a, b)
        if isinstance(result, Var) and result not in self._values:
            x, y = self.value(a), self.value(b)
            self._values[result] = _HOST_OPS[op](x, y)
            self._magnitudes[result] = self.magnitude(a if op == "quot" else a + b)
        return result

    def chunks(self, count: Atom, size: Atom | int) -> Atom:
        return self.compute("quot", count + size - 1, size)

    def guard(self, small: Atom | int, large: Atom | int) -> None:
        self._conditions[self._guards.op("le", ZERO + small, ZERO + large)] = None

    def guards(self) -> tuple[tuple[Stmt, ...], Atom]:
        holds: Atom = TRUE
        for condition in self._conditions:
            holds = self._guards.op("and", holds, condition)
        return tuple(self._guards.statements), holds

    # Any atom

    def estimate(self, atom: Atom) -> int:
        """A likely value. The plan holds for as long as a host atom stays within its size class."""
        if self.is_host(atom):
            value = self.value(atom)
            if atom.variables:
                bits = ceiling(max(value.bit_length(), 1), _SIZE_CLASS_BITS) * _SIZE_CLASS_BITS
                self.guard(atom, max(1 << bits, _SMALLEST_SIZE_CLASS))
                if value >= _SMALLEST_SIZE_CLASS:
                    self.guard(1 << bits - _SIZE_CLASS_BITS, atom)
            return value
        guess = self.guess(atom)
        is_known = guess > 0 and atom not in self._ragged
        return min(guess if is_known else _UNKNOWN_EXTENT, self.value(self.bound(atom)))

    def guess(self, atom: Atom) -> int:
        """A likely value, on which nothing is made to depend."""

        def of(var: Var) -> int:
            if var in self._values:
                return self._values[var]
            return self.guess(self._typical[var]) // 2 if var in self._typical else var.estimate()

        return sum(c * math.prod(map(of, monomial)) for monomial, c in atom.terms.items())

    def bound(self, atom: Atom) -> Atom:
        """A host atom that `atom`, a size, never exceeds."""
        if self.is_host(atom):
            return atom
        if atom in self._ragged:
            return self.bound(self._ragged[atom])
        return total(
            abs(factor) * product(map(self._magnitude, monomial))
            for monomial, factor in atom.terms.items()
            if factor > 0 or any(var.interval[0] < 0 for var in monomial)
        )

    def capacity(self, atom: Atom, most: int) -> int | None:
        """A constant that a size never exceeds, if there is one of at most `most`."""
        bound = self.bound(atom)
        if isinstance(bound, Const):
            return max(bound.value, 0) if bound.value <= most else None
        rounded = max(power_of_two_above(self.value(bound)), _SMALLEST_CAPACITY)
        if rounded > _FINE_CAPACITIES and 4 * self.value(bound) <= 3 * rounded:
            rounded = 3 * rounded // 4
        rounded = min(rounded, bound.interval[1])
        if rounded > most:
            return None
        self.guard(bound, rounded)
        return rounded

    def magnitude(self, atom: Atom) -> Atom:
        """A host atom that no partial sum of `atom` exceeds, in either direction."""
        terms = atom.terms.items()
        return total(abs(c) * product(map(self._magnitude, monomial)) for monomial, c in terms)

    def _magnitude(self, var: Var) -> Atom:
        if var not in self._magnitudes:
            widest = Const(max(-var.interval[0], var.interval[1]))
            self._magnitudes[var] = widest
            found = self._symbolic_magnitude(var)
            if found is not None and self.value(found) < widest.value:
                self._magnitudes[var] = found
        return self._magnitudes[var]

    def _symbolic_magnitude(self, var: Var) -> Atom | None:
        if var in self._values:
            if var not in self._structural:
                return None
            if var.interval[0] >= 0:
                return var
            absolute = self._guards.op("max", var, -var)
            if isinstance(absolute, Var):
                self._values[absolute] = abs(self._values[var])
                self._structural.add(absolute)
                self._magnitudes[absolute] = absolute
            return absolute
        if var in self._limits:
            return self.magnitude(self.bound(self._limits[var]))
        source = self._sources.get(var)
        if source is None or source.args[-1].dtype != INT64:
            return None
        if source.op in ("quot", "rem"):
            return self.magnitude(source.args[source.op == "rem"])
        if source.op == "min" and all(arg.interval[0] >= 0 for arg in source.args):
            return min(map(self.magnitude, source.args), key=self.value)
        if source.op in ("min", "max", "select", "add", "sub"):
            return total(map(self.magnitude, source.args[-2:]))
        return None

    def is_narrow(self, atom: Atom) -> bool:
        """Whether an int64 atom can be computed in 32 bits."""
        magnitude = self.magnitude(atom)
        if self.value(magnitude) > _NARROW_LIMIT:
            return False
        if magnitude.interval[1] > _NARROW_LIMIT:
            self.guard(magnitude, _NARROW_LIMIT)
        return True

    def divides(self, step: int, atom: Atom) -> bool:
        """Whether `atom` is a multiple of `step`, whatever the kernel's own variables hold."""
        factors = [
            factor * product(var for var in monomial if var in self._values)
            for monomial, factor in atom.terms.items()
            if factor % step
        ]
        if any(
            self.value(f) % step or not self._structural.issuperset(f.variables) for f in factors
        ):
            return False
        for factor in factors:
            remainder = self._guards.op("and", factor, step - 1)
            self._conditions[self._guards.op("eq", remainder, 0)] = None
        return True
