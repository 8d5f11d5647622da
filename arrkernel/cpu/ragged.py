"""Folds over short rows of uneven length that lie end to end, as in a sparse matrix.

A vector along such a row would be mostly idle, which is costly if its elements need a gather or
some math. So the values are computed for a *window* of the flat elements at a time, whatever rows
they belong to, and each row then only folds its part of the window.
"""

from dataclasses import replace

from arrkernel import ir
from arrkernel.cpu.code import constant
from arrkernel.cpu.context import Context
from arrkernel.cpu.costs import likely_extents
from arrkernel.cpu.folds import CompensatedSum, Running, is_float_sum
from arrkernel.cpu.memory import PADDING
from arrkernel.cpu.ownership import Pointer
from arrkernel.cpu.planner import Tail

_WINDOW = 512
_LONGEST_SCALAR_ROW, _LONGEST_MEAN_ROW = 8, 128
_FEWEST_STATEMENTS = 4


class Window:
    """It belongs to the loop over the rows, and so to one thread."""

    def __init__(self, context: Context, row: ir.Sweep, mean: int) -> None:
        assert row.segment is not None
        self.context, self.row, self.segment = context, row, row.segment
        self.first, self.skipped = ir.Var("first", typical=0), ir.Var("skipped", typical=0)
        self.count = ir.Var("count", ir.INT64, (0, _WINDOW), _WINDOW)
        self.piece = ir.Var("piece", ir.INT64, (0, _WINDOW), mean)
        self.buffers = [
            [ir.Array("window", value.dtype, [_WINDOW]) for value in fold.values]
            for fold in row.folds
        ]
        self.filling, self.folding = self._filling(), self._folding()
        plan = context.planner.cheapest(self.folding)
        if plan.lane_axis is not None and not context.machine.has_cheap_masks:
            # Every branch on a row's length is a misprediction.
            plan = replace(context.planner.widened(self.folding, plan), tail=Tail.MERGED)
            context.planner.given[self.folding] = plan

    @staticmethod
    def open(context: Context, rows: ir.Sweep, row: ir.Sweep) -> "Window | None":
        """A window, if what `row`, a statement of `rows`, folds depends only on flat positions."""
        if not row.segment or len(row.indices) > 1 or row.scans or ir.effects(row).writes:
            return None
        mean = max(row.segment.total.estimate() // likely_extents(rows)[-1], 1)
        if mean > _LONGEST_MEAN_ROW or len(row.body.body) < _FEWEST_STATEMENTS or not row.folds:
            return None
        if mean <= _LONGEST_SCALAR_ROW and context.module.reshaper.suits_scalar_code(row):
            return None
        written = context.planner.aliases.closure(ir.effects(rows).writes)
        window = Window(context, row, mean)
        own = {window.first, window.count, *(b for group in window.buffers for b in group)}
        if (
            not written.isdisjoint(ir.effects(row).reads)
            or not window.filling.free - own <= rows.free
        ):
            return None
        window._allocate()
        return window

    def _filling(self) -> ir.Stmt:
        b = ir.Builder()
        with b.sweep([self.count]) as sweep:
            position = self.first + sweep.indices[0] - self.segment.start
            copier = ir.Rewriter(b, {self.row.indices[0]: position})
            copier.splice(self.row.body)
            for fold, buffers in zip(self.row.folds, self.buffers):
                for buffer, value in zip(buffers, copier.each(fold.values)):
                    b.store(buffer, sweep.indices, value)
        return b.statements[0]

    def _folding(self) -> ir.Sweep:
        b = ir.Builder()
        with b.sweep([self.piece]) as sweep:
            at = [self.skipped + sweep.indices[0]]
            for fold, buffers in zip(self.row.folds, self.buffers):
                sweep.folds.append(replace(fold, values=tuple(b.load(x, at) for x in buffers)))
        assert isinstance(b.statements[0], ir.Sweep)
        return b.statements[0]

    def _allocate(self) -> None:
        code = self.context.code
        for buffer in (buffer for group in self.buffers for buffer in group):
            address = code.stack(f"[{_WINDOW * buffer.dtype.itemsize + PADDING} x i8]", 64)
            self.context.pointers[buffer] = Pointer(address)
            self.context.aligned.add(buffer)
        self.held_first, self.held_count = code.cell(constant(0)), code.cell(constant(0))

    def fold_row(self) -> None:
        context, code, values, folds = (
            self.context,
            self.context.code,
            self.context.values,
            self.row.folds,
        )
        start = context.atom(self.segment.start)
        position, end = code.cell(start), code.add(start, context.atom(self.row.extents[0]))
        kinds = [CompensatedSum if is_float_sum(fold.operator) else Running for fold in folds]
        totals = [kind(context, fold.operator) for kind, fold in zip(kinds, folds)]
        with context.changed(may_thread=False), code.forever() as done:
            here = position.get()
            is_outside = code.compare(
                "uge", code.sub(here, self.held_first.get()), self.held_count.get()
            )
            with code.when(is_outside, rare=True):
                limit = code.most(context.atom(self.segment.total), end)
                values[self.first] = here
                values[self.count] = code.most(code.least(code.sub(limit, here), _WINDOW), 0)
                self.held_first.set(here)
                self.held_count.set(values[self.count])
                context.statement(self.filling)
            values[self.skipped] = code.sub(here, self.held_first.get())
            available = code.sub(self.held_count.get(), values[self.skipped])
            values[self.piece] = code.least(available, code.sub(end, here))
            context.statement(self.folding)
            for fold, running in zip(folds, totals):
                running.absorb(context.atoms(fold.results))
            following = code.add(here, values[self.piece])
            position.set(following)
            code.leave_if(code.compare("sge", following, end), done)
            for running in totals:
                running.settle()
        for fold, running in zip(folds, totals):
            values.update(zip(fold.results, running.totals()))
