"""Ragged rows, balanced by elements.

A sweep over rows that holds a ragged sweep becomes two flat ones. The first makes the rows' checks,
finishes the empty rows, and notes which row every 128th element is in. The second goes over the
elements: scans and folds become segmented scans, and a row's last element finishes that row.
"""

from collections.abc import Sequence
from dataclasses import replace

from arrkernel.cuda.kernels.kernel import Job
from arrkernel.cuda.kernels.stages import Stage, around
from arrkernel.cuda.kernels.surveys import Remembered, combinations, contains, needed
from arrkernel.ir import (
    BOOL,
    FALSE,
    INT64,
    ONE,
    ZERO,
    Alloc,
    Array,
    Atom,
    Block,
    Builder,
    Check,
    Const,
    Fold,
    Load,
    Op,
    Operator,
    Rewriter,
    Scan,
    Stmt,
    Sweep,
    Var,
    apply,
    effects,
    inline,
)

_LANDMARK_SPACING = 128
_MOST_PROBES = 64


def ragged_part(job: Job, sweep: Sweep) -> Sweep | None:
    """The ragged sweep in a sweep over rows, if that is all that the flat form must handle."""
    inner = [s for s in sweep.body.body if isinstance(s, Sweep)]
    if len(inner) != 1 or len(sweep.indices) != 1 or not (segment := inner[0].segment):
        return None
    before = Block(around(sweep, inner[0]).prologue)
    written = job.written_by(sweep)
    is_plain = not (
        effects(before).writes or effects(before).reads & written or contains(before, Alloc, Sweep)
    )
    recipe = needed(before.body, segment.start.variables)
    is_searchable = all(
        isinstance(s, Op) or (isinstance(s, Load) and s.free <= {*sweep.free, *sweep.indices})
        for s in recipe
    )
    return inner[0] if is_plain and is_searchable and job.sizes.is_host(segment.total) else None


def _segmented(b: Builder, operator: Operator) -> Operator:
    """An operator on (is a row's first, *values) that starts afresh at each row."""

    def combine(left: Sequence[Var], right: Sequence[Var]) -> Sequence[Atom]:
        joined = lambda: apply(b, operator, left[1:], right[1:])
        if operator.primitive:
            values = [b.select(right[0], right[1], *joined())]
        else:
            values = list(b.branch(right[0], lambda: right[1:], joined))
        return [b.op("or", left[0], right[0]), *values]

    return b.operator(
        [BOOL, *(var.dtype for var in operator.left)], combine, [FALSE, *operator.neutral]
    )


class _Elements(Rewriter):
    def __init__(self, b: Builder, operators: dict[Scan | Fold, Operator], is_first: Atom) -> None:
        super().__init__(b)
        self.operators, self.is_first = operators, is_first

    def running_total(self, part: Scan | Fold) -> None:
        values = self.b.scan(self.operators[part], [self.is_first, *self.each(part.values)])
        self.bind(part.results, values[1:])

    def scan(self, s: Scan) -> None:
        if s in self.operators:
            self.running_total(s)
        else:
            super().scan(s)


class Flattening:
    def __init__(self, job: Job, rows: Sweep, inner: Sweep) -> None:
        assert inner.segment is not None
        self.job, self.rows, self.inner, self.segment = job, rows, inner, inner.segment
        self.row: Stage = around(rows, inner)
        self.unchecked = tuple(s for s in self.row.prologue if not isinstance(s, Check))
        (self.count,) = rows.extents
        self.marks = job.sizes.chunks(self.segment.total, _LANDMARK_SPACING)
        self.landmarks: Array = job.scratch("first_rows", INT64, self.marks)
        self.b = Builder()
        self.b.span = inner.span

    def sweeps(self) -> list[Sweep] | None:
        if any(not self.rows.free >= part.operator.free for part in combinations(self.inner)):
            return None
        self.over_rows()
        self.over_elements()
        return [s for s in self.b.statements if isinstance(s, Sweep)]

    def start_of(self, row: Atom) -> Atom:
        recipe = Block(needed(self.unchecked, self.segment.start.variables), (self.segment.start,))
        return inline(self.b, recipe, {self.rows.indices[0]: row})[0]

    def end_of(self, row: Atom) -> Atom:
        has_next = self.b.op("lt", row + 1, self.count)
        arms = (lambda: [self.start_of(row + 1)]), (lambda: [self.segment.total])
        return self.b.branch(has_next, *arms)[0]

    def name_rows(self, **variables: Var) -> None:
        """Name a search's variables, none of which passes twice the number of rows."""
        for name, var in variables.items():
            var.name = name
            self.job.sizes.limit(var, 2 * self.count)

    def bisect(self, element: Atom, low: Atom, high: Atom) -> Atom:
        """The last row from `low` and before `high` that starts at or before an element."""
        b = self.b

        def halve(_: Var, goes_on: Var, low: Var, high: Var) -> Sequence[Atom]:
            middle = b.op("quot", low + high, 2)
            is_before = b.op("le", self.start_of(middle), element)
            new_low, new_high = b.select(is_before, middle, low), b.select(is_before, high, middle)
            goes_on.name = "searching"
            self.name_rows(low=low, high=high)
            return b.op("lt", new_low + 1, new_high), new_low, new_high

        return b.loop(
            _MOST_PROBES, [b.op("lt", low + 1, high), low, high], halve, while_first=True
        )[1]

    def gallop(self, element: Atom, low: Atom) -> Atom:
        """The same, in few steps where the row is near `low`."""
        b = self.b

        def double(_: Var, goes_on: Var, low: Var, step: Var) -> Sequence[Atom]:
            is_before = b.op("le", self.start_of(low + step), element)
            new_low, new_step = (
                b.select(is_before, low + step, low),
                b.select(is_before, 2 * step, step),
            )
            goes_on.name = "galloping"
            self.name_rows(low=low, step=step)
            return (
                b.op("and", is_before, b.op("lt", new_low + new_step, self.count)),
                new_low,
                new_step,
            )

        _, low, step = b.loop(
            _MOST_PROBES, [b.op("lt", low + 1, self.count), low, ONE], double, True
        )
        return self.bisect(element, low, b.op("min", low + step, self.count))

    def over_rows(self) -> None:
        b = self.b
        with b.sweep([self.job.sizes.compute("max", self.count, self.marks)]) as sweep:
            (at,) = sweep.indices

            def check_row() -> None:
                rewriter = Rewriter(b, {self.rows.indices[0]: at})
                rewriter.splice(Block(self.row.prologue))
                for fold in self.inner.folds:
                    rewriter.bind(fold.results, fold.operator.neutral)
                if self.row.epilogue:
                    is_empty = b.op("eq", rewriter.value(self.inner.extents[0]), 0)
                    b.branch(is_empty, lambda: rewriter.splice(Block(self.row.epilogue)))

            def mark() -> None:
                b.store(self.landmarks, [at], self.bisect(at * _LANDMARK_SPACING, ZERO, self.count))

            b.branch(b.op("lt", at, self.count), check_row)
            b.branch(b.op("lt", at, self.marks), mark)

    def locate(self, element: Var) -> tuple[Var, ...]:
        """An element's row, and where that starts and ends."""
        b, sizes, total = self.b, self.job.sizes, self.segment.total
        results = Var("row"), Var("row_start"), Var("row_end")
        previous = tuple(var.fresh() for var in results)
        for var, extent in zip(results + previous, 2 * (self.count, total, total)):
            sizes.limit(var, extent)

        def search() -> Sequence[Atom]:
            mark = b.load(self.landmarks, [b.op("quot", element, _LANDMARK_SPACING)])
            assert isinstance(mark, Var)
            self.name_rows(mark=mark)
            row = self.gallop(element, b.op("max", previous[0] + 1, mark))
            return row, self.start_of(row), self.end_of(row)

        def advance() -> Sequence[Atom]:
            """Mostly, the element is the first of the very next row."""
            following = previous[0] + 1
            is_adjacent = b.op("eq", element, previous[2])
            (end,) = b.branch(is_adjacent, lambda: [self.end_of(following)], lambda: [ZERO])
            return b.branch(b.op("lt", element, end), lambda: (following, element, end), search)

        initial = Const(-1), ZERO, ZERO
        b.emit(Remembered(results, previous, initial, element, b.block(advance), span=b.span))
        return results

    def over_elements(self) -> None:
        b, inner = self.b, self.inner
        operators = {part: _segmented(b, part.operator) for part in combinations(inner)}
        with b.sweep([self.segment.total]) as sweep:
            (element,) = sweep.indices
            element.name = "element"
            row, start, end = self.locate(element)
            rewriter = _Elements(b, operators, b.op("eq", element, start))
            rewriter.values[self.rows.indices[0]] = row
            recipe = self.unchecked
            if self.segment.start in Block(recipe).bound_in_body():
                rewriter.values[self.segment.start] = start
                recipe = tuple(s for s in recipe if self.segment.start not in s.binds)
            wanted = replace(inner, extents=(self.segment.start,), segment=None).free
            rewriter.splice(Block(needed(recipe, wanted)))
            rewriter.values[inner.indices[0]] = element - rewriter.value(self.segment.start)
            rewriter.splice(inner.body)
            for fold in inner.folds:
                rewriter.running_total(fold)
            if self.row.epilogue:
                finish: tuple[Stmt, ...] = (
                    *needed(recipe, Block(self.row.epilogue).free),
                    *self.row.epilogue,
                )
                b.branch(b.op("eq", element + 1, end), lambda: rewriter.splice(Block(finish)))
