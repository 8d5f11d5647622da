"""Rows that a serial loop walks along, such as a recurrence's, go through shared memory.

A thread that walks its own row uses one element of each sector that it touches. So the row's group
copies the row into a local array with coalesced accesses, the loop runs there, and the group copies
back what was written.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from arrkernel.cuda.kernels.kernel import Job
from arrkernel.cuda.kernels.surveys import accesses, arrays_of, edited, likely_repeats, placed
from arrkernel.ir import Alloc, Array, Atom, Block, Builder, Load, Loop, Stmt, Store, Sweep, effects
from arrkernel.optimise.structure import counters

_MOST_BYTES = 4608  # With more for a row, too few rows fit a multiprocessor.
_SHORTEST_ROW = 16


@dataclass(frozen=True)
class _Row:
    """The elements of `array` at `indices`, with any index on `axis`."""

    array: Array
    indices: tuple[Atom, ...]
    axis: int
    local: Array

    def copy(self, is_inward: bool, span_of: Stmt) -> list[Stmt]:
        b = Builder()
        b.span = span_of.span
        with b.sweep(self.local.shape) as sweep:
            at = (*self.indices[: self.axis], *sweep.indices, *self.indices[self.axis + 1 :])
            if is_inward:
                b.store(self.local, sweep.indices, b.load(self.array, at))
            else:
                b.store(self.array, at, b.load(self.local, sweep.indices))
        return b.statements

    def is_overwritten(self, sweep: Sweep) -> bool:
        """Whether the first statement to touch the row writes all of it, and reads none."""
        first = next(s for s in sweep.body.body if self.array in s.free)
        if not isinstance(first, Sweep | Loop) or self.array in effects(first).reads:
            return False
        may_stop_early = isinstance(first, Loop) and first.condition is not None
        return not may_stop_early and any(
            counters(first) == [(s.indices[self.axis], self.local.size)]
            for s in first.body.body
            if isinstance(s, Store) and s.array is self.array
        )


def _walked_rows(job: Job, sweep: Sweep) -> Iterator[_Row]:
    walked: dict[Array, Load | Store] = {}
    for s, around in placed(sweep):
        loop = around[-1] if around else None
        is_serial = not any(isinstance(outer, Sweep) for outer in around[1:])
        if (
            isinstance(s, Load | Store)
            and isinstance(loop, Loop)
            and is_serial
            and s.array in sweep.free
        ):
            is_along = abs(job.sizes.guess(s.array.offset(s.indices).coefficient(loop.index))) == 1
            length = job.sizes.guess(s.array.shape[s.array.order[-1]]) if is_along else 0
            if _SHORTEST_ROW <= length <= 2 * likely_repeats(loop, job.sizes):
                walked.setdefault(s.array, s)
    for array, first in walked.items():
        axis = array.order[-1]
        selection = first.indices[:axis] + first.indices[axis + 1 :]
        # No check need pass for the whole row to be in bounds.
        extents: dict[Atom, Atom] = {index: extent for index, extent in counters(sweep)}
        sizes = array.shape[:axis] + array.shape[axis + 1 :]
        is_whole = set(selection) == extents.keys() and all(
            job.sizes.host.facts.at_most(extents[at], size) for at, size in zip(selection, sizes)
        )
        is_own_row = is_whole and all(
            isinstance(s, Load | Store) and s.indices[:axis] + s.indices[axis + 1 :] == selection
            for s in accesses(sweep)
            if array in arrays_of(s)
        )
        if is_own_row and job.aliases.is_alone(array):
            local = Array(f"{array.name}_row", array.dtype, [array.shape[axis]])
            yield _Row(array, first.indices, axis, local)


def with_local_rows(job: Job, sweep: Sweep) -> Sweep:
    rows = {row.array: row for row in _walked_rows(job, sweep)}
    nbytes = sum(job.sizes.estimate(row.local.size) * a.dtype.itemsize for a, row in rows.items())
    if not 0 < nbytes <= _MOST_BYTES or sweep.scans:
        return sweep

    def redirect(s: Stmt) -> list[Stmt]:
        if isinstance(s, Load | Store) and (row := rows.get(s.array)):
            return [replace(s, array=row.local, indices=(s.indices[row.axis],))]
        return [s]

    body: list[Stmt] = []
    for row in rows.values():
        body.append(Alloc(row.local, span=sweep.span))
        body += [] if row.is_overwritten(sweep) else row.copy(True, sweep)
    body += edited(sweep.body.body, redirect)
    for row in rows.values():
        body += row.copy(False, sweep) if row.array in effects(sweep).writes else []
    return replace(sweep, body=Block(tuple(body)))
