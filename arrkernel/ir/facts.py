"""What is known about integers at a point of a program, and proofs from it.

Each variable has lower and upper bounds in terms of older variables: from its definition (a loop's
index is below its extent), and from the checks and branches that lead here. To prove a polynomial
non-negative, replace its newest variable by a bound, and repeat until intervals settle it. This is
what removes bounds checks and the clamping of slices.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from arrkernel.ir.values import INT64, Atom, Const, Var

_PROOF_STEPS = 48
_BOUNDS_TRIED = 4


class Facts:
    def __init__(self) -> None:
        self._lows: defaultdict[Var, list[Atom]] = defaultdict(list)
        self._highs: defaultdict[Var, list[Atom]] = defaultdict(list)
        # Facts that bound no single variable, such as `2 * r <= n`: a least value for each sum.
        self._floors: defaultdict[Atom, list[Atom]] = defaultdict(list)
        self._assumed: list[list[Atom]] = []
        self._steps_left = 0

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forget, on leaving, what was assumed inside."""
        mark = len(self._assumed)
        try:
            yield
        finally:
            while len(self._assumed) > mark:
                self._assumed.pop().pop()

    def assume_non_negative(self, atom: Atom) -> None:
        if not atom.variables:
            return
        var = atom.variables[-1]
        factor = atom.coefficient(var)
        if factor == 1 or factor == -1:
            bounds = (self._lows if factor == 1 else self._highs)[var]
            bounds.append(var - atom * factor)
        else:
            constant = atom.terms.get((), 0)
            bounds = self._floors[atom - constant]
            bounds.append(Const(-constant))
        self._assumed.append(bounds)

    def assume_within(self, var: Var, extent: Atom) -> None:
        self.assume_non_negative(extent - 1 - var)
        self.assume_non_negative(extent - 1)

    def at_most(self, small: Atom, large: Atom) -> bool:
        """Whether `small <= large` is certain, for integers of any one dtype."""
        if small.interval[1] <= large.interval[0] or small == large:
            return True
        return small.dtype == INT64 and self.non_negative(large - small)

    def below(self, small: Atom, large: Atom) -> bool:
        if small.interval[1] < large.interval[0]:
            return True
        return small.dtype == INT64 and self.non_negative(large - small - 1)

    def equal(self, left: Atom, right: Atom) -> bool:
        return self.at_most(left, right) and self.at_most(right, left)

    def non_negative(self, atom: Atom) -> bool:
        self._steps_left = _PROOF_STEPS
        return self._prove(atom)

    def _prove(self, atom: Atom) -> bool:
        if atom.interval[0] >= 0:
            return True
        if atom.interval[1] < 0 or self._steps_left <= 0:
            return False
        self._steps_left -= 1
        if self._floors:
            constant = atom.terms.get((), 0)
            if any(
                low.interval[0] + constant >= 0 for low in self._floors.get(atom - constant, ())
            ):
                return True
        var = atom.variables[-1]
        factor = atom.coefficient(var)
        if var in factor.variables:
            return False
        if self._prove(factor):
            bounds = [*self._lows.get(var, ())[-_BOUNDS_TRIED:], Const(var.interval[0])]
        elif self._prove(-factor):
            bounds = [*self._highs.get(var, ())[-_BOUNDS_TRIED:], Const(var.interval[1])]
        else:
            return False
        return any(self._prove(atom.substitute({var: bound})) for bound in bounds)
