"""Python ints that a loop carries, without an overflow check on every trip.

A carried int is assumed to stay within 2**56 of where it began, which leaves room for sums to
stay polynomials. Mostly that follows from the size of its steps. Otherwise it is checked, as a
guess; if the guess fails, the int gets all 64 bits, and each operation checks for itself.
"""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING

from arrkernel.ir import Atom, Var
from arrkernel.ir.values import Interval

if TYPE_CHECKING:
    from arrkernel.frontend.evaluator import Evaluator

_ROOM = 2**56
_NEAR_ZERO = 2**32  # A counter may also be reset to any number this small.
_SMALL_STEP = 2**6  # Using up the room would take 2**50 of these: weeks of computing.


def assumed_interval(ev: Evaluator, first: Atom, name: str) -> Interval | None:
    reach = max(-first.interval[0], first.interval[1], _NEAR_ZERO) + _ROOM
    return (-reach, reach) if reach < 2**62 and ev.guess(_claim(name)) else None


def justify(ev: Evaluator, held: Var, following: Atom, trips: Atom | None, name: str) -> None:
    """See to it that the next trip's value is within the interval that was assumed."""
    low, high = held.interval
    if high >= 2**62:
        return
    step = _largest_step(ev, following, held)
    if step <= _SMALL_STEP:
        ev.counters.add(held)
    elif trips is None or step * trips.interval[1] > _ROOM:
        within = ev.b.op("and", ev.b.op("le", low, following), ev.b.op("le", following, high))
        ev.require(within, _claim(name), ev.guess(_claim(name)))


def _claim(name: str) -> str:
    return f"the int {name} stays small"


def _largest_step(ev: Evaluator, following: Atom, held: Var) -> float:
    """How much further from zero than `held` the next trip's value can be."""
    steps: dict[Atom, float] = {held: 0}

    def step_of(atom: Atom) -> float:
        if _magnitude(atom) <= _NEAR_ZERO:
            return 0
        var = max(atom.variables, key=_magnitude, default=None)
        if var is None or var not in steps or atom.coefficient(var) != 1:
            return math.inf
        return steps[var] + _magnitude(atom - var)

    newer = itertools.takewhile(lambda var: var.serial > held.serial, reversed(ev.sources))
    for var in reversed([*newer]):
        if var.dtype == held.dtype:
            steps[var] = max(map(step_of, ev.sources[var]))
    return step_of(following)


def _magnitude(atom: Atom) -> int:
    return max(-atom.interval[0], atom.interval[1])
