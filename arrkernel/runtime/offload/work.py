"""How much work a statement is, which decides whether it deserves a launch of its own.

Work is counted in *points*: what one thread does in one turn of a simple sweep. A launch costs the
host about as long as one block takes for `BLOCK_POINTS`.
"""

from collections.abc import Iterator

from arrkernel.ir import (
    Alloc,
    Array,
    Atom,
    Block,
    If,
    Load,
    Loop,
    Op,
    Program,
    Stmt,
    Sweep,
    Var,
    walk,
)

BLOCK_POINTS = 16384
# The last block of a kernel may be a small one, and the rest of the device waits for it.
EPILOGUE_POINTS = 4096

_STATEMENTS_PER_POINT = 16
_UNKNOWN_TRIPS = 64
_UNKNOWN_SIZE = 2**20


def outer_sweeps(statement: Stmt) -> Iterator[Sweep]:
    """The sweeps in a statement that are inside no other sweep."""
    if isinstance(statement, Sweep):
        yield statement
    else:
        for block in statement.blocks:
            for inner in block.body:
                yield from outer_sweeps(inner)


def has_sweep(statement: Stmt) -> bool:
    return any(outer_sweeps(statement))


def has_loop(statement: Stmt) -> bool:
    return any(isinstance(inner, Loop) for inner in walk(statement))


def sizing_variables(statement: Stmt) -> set[Var]:
    """The outside variables that set how much work and memory a statement takes."""
    sizes: list[Atom] = []
    for inner in walk(statement):
        if isinstance(inner, Sweep):
            sizes += inner.extents
            sizes += [inner.segment.total] if inner.segment else []
        elif isinstance(inner, Alloc):
            sizes += inner.array.shape
    return {var for size in sizes for var in size.variables if var in statement.free}


class Estimator:
    """A size that depends on data is taken to be large, since a block alone would crawl through it.
    The exception is one that a loop reads from an array, such as the length of a sparse row."""

    def __init__(self, program: Program) -> None:
        self._row_lengths: set[Var] = set()
        for statement in program.body.body:
            for inner in walk(statement) if has_loop(statement) else ():
                is_derived = isinstance(inner, Op) and not self._row_lengths.isdisjoint(inner.free)
                if isinstance(inner, Load) or is_derived:
                    self._row_lengths.add(inner.result)  # type: ignore[attr-defined]

    def size(self, atom: Atom) -> int:
        unknown = {var for var in atom.variables if var.typical is None}
        if not unknown:
            return max(atom.estimate(), 1)
        if unknown <= self._row_lengths:
            return min(atom.interval[1], _UNKNOWN_TRIPS)
        return min(atom.interval[1], max(atom.estimate(_UNKNOWN_SIZE), _UNKNOWN_SIZE))

    def nbytes(self, array: Array) -> int:
        return self.size(array.size) * array.dtype.itemsize

    def points(self, statement: Stmt) -> float:
        match statement:
            case Sweep():
                count = 1
                for extent in statement.extents:
                    count *= self.size(extent)
                ragged = [s.segment for s in walk(statement) if isinstance(s, Sweep) and s.segment]
                at_least = sum(self.size(segment.total) for segment in ragged)
                return max(count * max(self._block(statement.body), 1), at_least)
            case Loop():
                trips = self.size(statement.trips) if statement.trips else _UNKNOWN_TRIPS
                return trips * max(self._block(statement.body), 1)
            case If():
                return max(map(self._block, statement.blocks))
        return sum(map(self._block, statement.blocks), 1 / _STATEMENTS_PER_POINT)

    def _block(self, block: Block) -> float:
        return sum(map(self.points, block.body))

    def has_small_steps(self, statement: Stmt) -> bool:
        """Whether one block does each sweep in less time than a launch for it would take."""
        return all(self.points(sweep) <= BLOCK_POINTS for sweep in outer_sweeps(statement))
