"""Whether a region is worth a call of compiled code.

The front end's program has one sweep for each NumPy call and one statement for each scalar step, so
it also tells how long Python would take. That estimate is a polynomial in the program's parameters,
cheap enough to evaluate at every call. It is rough, and only has to tell tiny from large.
"""

from collections.abc import Sequence
from typing import Any

from arrkernel import ir

# In tenths of a nanosecond, so that the polynomial has whole coefficients.
_UNIT_SECONDS = 1e-10
_NUMPY_CALL = 5_000
_PYTHON_STEP = 300
_STEP_ON_AN_ELEMENT = 2

_SHARE_SAVED = 0.6
_CALL_SECONDS = {"cuda": 60e-6}
_CPU_CALL_SECONDS = 4e-6
_PARAMETER_SECONDS = 0.3e-6
_BYTE_COPY_SECONDS = 1e-10


class Worth:
    """What a region does, as far as the choice between Python and compiled code goes."""

    def __init__(self, program: ir.Program) -> None:
        self._program = program
        self._terms: list[tuple[int, list[int]]] | None = None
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
        if self._terms is None:
            self._terms = self._python_time()
        units = 0
        for term, positions in self._terms:
            for position in positions:
                term *= int(arguments[position])
            units += term
        call = _CALL_SECONDS.get(target, _CPU_CALL_SECONDS) + _PARAMETER_SECONDS * len(arguments)
        for position in snapshots:
            call += _BYTE_COPY_SECONDS * arguments[position].nbytes
        return _SHARE_SAVED * units * _UNIT_SECONDS - call

    def _python_time(self) -> list[tuple[int, list[int]]]:
        positions = {param: number for number, param in enumerate(self._program.params)}

        def known(count: ir.Atom | None) -> ir.Atom:
            if count is None:
                return ir.Const(ir.Var("trips").estimate())
            unknown = [var for var in count.variables if var not in positions]
            if unknown:
                return ir.Const(max(count.estimate(), 1))
            return count

        def time_of(block: ir.Block, is_python: bool) -> ir.Atom:
            step = _PYTHON_STEP if is_python else _STEP_ON_AN_ELEMENT
            parts: list[ir.Atom | int] = [step * len(block.body)]
            for statement in block.body:
                if isinstance(statement, ir.Sweep):
                    points = ir.product(map(known, statement.extents))
                    parts += [_NUMPY_CALL * is_python, points * time_of(statement.body, False)]
                elif isinstance(statement, ir.Loop):
                    parts.append(
                        known(statement.trips) * (time_of(statement.body, is_python) + step)
                    )
                elif isinstance(statement, ir.If):
                    parts += [time_of(branch, is_python) for branch in statement.blocks]
            return ir.total(parts)

        terms = time_of(self._program.body, True).terms
        return [(factor, [positions[var] for var in term]) for term, factor in terms.items()]
