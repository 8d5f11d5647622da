"""Whether a region is worth a call of compiled code.

The front end's program has one sweep for each NumPy call and one statement for each scalar step, so
it also tells how long Python would take. That estimate is a polynomial in the program's parameters,
cheap enough to evaluate at every call. It is rough, and only has to tell tiny from large.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from arrkernel import ir

# In tenths of a nanosecond, so that the polynomial has whole coefficients.
_UNIT_SECONDS = 1e-10
_NUMPY_CALL = 5_000
_PYTHON_STEP = 300
_STEP_ON_AN_ELEMENT = 2
_UNKNOWN_TRIPS = 1024

_SHARE_SAVED = 0.6
_CALL_SECONDS = {"cuda": 60e-6}
_CPU_CALL_SECONDS = 4e-6
_PARAMETER_SECONDS = 0.3e-6
_BYTE_COPY_SECONDS = 1e-10


class Worth:
    """What a region does, as far as the choice between Python and compiled code goes."""

    def __init__(self, program: ir.Program) -> None:
        self._program = program
        self._positions = {param: number for number, param in enumerate(program.params)}
        statements = program.body.body
        self.first_work = next(
            (s for top in statements for s in ir.walk(top) if isinstance(s, ir.Sweep | ir.Loop)),
            None,
        )
        self.allocates = any(isinstance(statement, ir.Alloc) for statement in statements)

    def seconds_saved(
        self, arguments: Sequence[Any], target: str, snapshots: Sequence[int]
    ) -> float:
        """By one compiled call, given the positions of the arguments that it has to copy first."""
        call = self._call_seconds(target)
        for position in snapshots:
            call += _BYTE_COPY_SECONDS * arguments[position].nbytes
        return _SHARE_SAVED * self.python_seconds(arguments) - call

    def python_seconds(self, arguments: Sequence[Any]) -> float:
        units = 0
        for term, positions in self._terms:
            for position in positions:
                term *= int(arguments[position])
            units += term
        return units * _UNIT_SECONDS

    def seconds_saved_by_trips(self, trips: int, target: str) -> float:
        """By a call that made so many trips of the program's outer loop, at its typical sizes."""
        return _SHARE_SAVED * trips * self._trip_seconds - self._call_seconds(target)

    def _call_seconds(self, target: str) -> float:
        fixed = _CALL_SECONDS.get(target, _CPU_CALL_SECONDS)
        return fixed + _PARAMETER_SECONDS * len(self._positions)

    @cached_property
    def _trip_seconds(self) -> float:
        loops = [
            statement for statement in ir.walk(self._program) if isinstance(statement, ir.Loop)
        ]
        stepped = [loop for loop in loops if loop.condition is not None][:1]  # It has exits.
        return sum(self._time_of(loop.body, True).estimate() for loop in stepped) * _UNIT_SECONDS

    @cached_property
    def _terms(self) -> list[tuple[int, list[int]]]:
        terms = self._time_of(self._program.body, True).terms
        return [(factor, [self._positions[var] for var in term]) for term, factor in terms.items()]

    def _time_of(self, block: ir.Block, is_python: bool) -> ir.Atom:
        step = _PYTHON_STEP if is_python else _STEP_ON_AN_ELEMENT
        parts: list[ir.Atom | int] = [step * len(block.body)]
        for statement in block.body:
            if isinstance(statement, ir.Sweep):
                points = ir.product(map(self._known, statement.extents))
                parts += [_NUMPY_CALL * is_python, points * self._time_of(statement.body, False)]
            elif isinstance(statement, ir.Loop):
                trip = self._time_of(statement.body, is_python) + step
                parts.append(self._known(statement.trips) * trip)
            elif isinstance(statement, ir.If):
                parts += [self._time_of(branch, is_python) for branch in statement.blocks]
        return ir.total(parts)

    def _known(self, count: ir.Atom | None) -> ir.Atom:
        """A count in terms of the parameters, or else a guess."""
        if count is None:
            return ir.Const(_UNKNOWN_TRIPS)
        if all(var in self._positions for var in count.variables):
            return count
        return ir.Const(max(count.estimate(_UNKNOWN_TRIPS), 1))
