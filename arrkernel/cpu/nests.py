"""The loops of a sweep, or of a range of one of its axes, on one thread."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from arrkernel import ir
from arrkernel.cpu import vectors
from arrkernel.cpu.code import Value, constant
from arrkernel.cpu.context import Context, Gang
from arrkernel.cpu.costs import counted_flag, likely_extents
from arrkernel.cpu.folds import (
    CompensatedSum,
    Running,
    count_flags,
    fold_lanes,
    is_float_sum,
    scan_lanes,
)
from arrkernel.cpu.planner import Plan, Tail
from arrkernel.cpu.sharing import definition

_PLAIN_RUN = 32  # Terms that a float sum adds before it settles.
_PLAIN_PRODUCTS = 4096  # BLAS, too, adds up a matrix product plainly.
_SHORTEST_STREAM = 1024  # Bytes. Shorter rows are mostly partial cache lines.


class Nest:
    def __init__(
        self,
        context: Context,
        sweep: ir.Sweep,
        plan: Plan,
        part: tuple[Value, Value] | None = None,
        carries: Mapping[ir.Scan, Sequence[Value]] | None = None,
    ) -> None:
        """`part` is a range of the plan's thread axis, and `carries` start the scans."""
        self.context, self.code, self.sweep, self.plan = context, context.code, sweep, plan
        self.sharing = context.planner.sharing(sweep)
        self.has_lanes = plan.lane_axis is not None
        self.ranges = [(constant(0), extent) for extent in context.atoms(sweep.extents)]
        self.is_part = part is not None
        if part is not None and plan.thread_axis is not None:
            self.ranges[plan.thread_axis] = part
        self.outer_mask = context.gang.mask
        self.varying = context.varying_in(sweep)
        self.folds = [self._start_fold(fold) for fold in sweep.folds]
        for scan in sweep.scans:
            carry = Running(context, scan.operator, self._lanes_of(scan), (carries or {}).get(scan))
            context.scanners[scan] = partial(self._scan, scan, carry)
        settles = any(isinstance(running, CompensatedSum) for running in self.folds)
        self.steps = self.code.cell(constant(0)) if settles else None

    def run(self) -> list[list[Value]]:
        """Write the loops, and return the totals of each fold."""
        context = self.context
        repeats = context.repeats * math.prod(likely_extents(self.sweep)) / self.plan.width
        with context.changed(repeats=repeats, outermost=context.outermost or self.sweep):
            self._loop(0)
        results = []
        for fold, running in zip(self.sweep.folds, self.folds):
            totals = running.totals()
            if self.has_lanes and totals[0].lanes > 1:
                totals = fold_lanes(context, fold.operator, totals, Gang(self.plan.width))
            results.append(totals)
        return results

    # Folds and scans

    def _lanes_of(self, join: ir.Fold | ir.Scan) -> int:
        return self.context.gang.lanes if join.results[0] in self.varying else 1

    def _start_fold(self, fold: ir.Fold) -> Running:
        lanes = self._lanes_of(fold)
        if self.has_lanes and fold.operator.commutes and counted_flag(self.sweep, fold) is None:
            lanes = self.plan.width
        if is_float_sum(fold.operator):
            most = math.prod(extent.interval[1] for extent in self.sweep.extents) / self.plan.width
            is_product = definition(self.sweep, fold.values[0], "dot_mul") is not None
            if most > (_PLAIN_PRODUCTS if is_product else 2 * _PLAIN_RUN):
                return CompensatedSum(self.context, fold.operator, lanes)
        return Running(self.context, fold.operator, lanes)

    def _scan(self, scan: ir.Scan, carry: Running) -> None:
        context = self.context
        if not self.has_lanes:
            carry.absorb(context.atoms(scan.values))
            prefixes = carry.totals()
        elif (flag := counted_flag(self.sweep, scan)) is None:
            prefixes = scan_lanes(context, scan, carry)
        else:
            # The prefixes are dead code unless something other than a packed store uses them.
            prefixes = scan_lanes(context, scan, Running(context, scan.operator, 1, carry.totals()))
            context.ranks[scan.results[0]] = count_flags(context, flag, carry)
        context.values.update(zip(scan.results, prefixes))

    def _point(self) -> None:
        context, code = self.context, self.code
        context.block(self.sweep.body)
        gang = context.gang
        for fold, running in zip(self.sweep.folds, self.folds):
            values = context.atoms(fold.values)
            if self.has_lanes and (flag := counted_flag(self.sweep, fold)) is not None:
                count_flags(context, flag, running)
            elif self.has_lanes and not fold.operator.commutes:
                running.absorb(fold_lanes(context, fold.operator, values, gang))
            else:
                running.absorb(values, None if gang.mask == self.outer_mask else gang.mask)
        if self.steps:
            steps = code.add(self.steps.get(), 1)
            self.steps.set(steps)
            is_due = code.compare("eq", code.binary("and", steps, _PLAIN_RUN - 1), 0)
            with code.when(is_due, rare=True):
                for running in self.folds:
                    running.settle()

    # Loops

    def _loop(self, depth: int) -> None:
        if depth == len(self.plan.order):
            self._point()
            return
        context, code, axis = self.context, self.code, self.plan.order[depth]
        begin, end = self.ranges[axis]

        def inside() -> None:
            if self._polls(depth):
                context.poll()
            self._loop(depth + 1)

        if axis == self.plan.lane_axis:
            self._vector_loop(axis, inside)
            return
        gang, last = context.gang, end
        if end.lanes > 1:
            last = code.call("i64", "llvm.vector.reduce.smax", code.select(gang.mask, end, 0))
        with code.counted(begin, last) as at:
            context.values[self.sweep.indices[axis]] = at
            if end.lanes > 1:
                gang = gang.narrowed(vectors.both(code, gang.mask, code.compare("slt", at, end)))
            with context.changed(gang=gang):
                inside()

    def _polls(self, depth: int) -> bool:
        """An innermost loop that walks memory ends soon enough by itself."""
        sharing, offset = self.sharing, self.context.planner.costs.offset
        if not self.context.is_long(self.sweep):
            return False
        if depth < len(self.plan.order) - 1 or not sharing.is_innermost:
            return True
        var = self.sweep.indices[self.plan.order[depth]]
        return not any(var in offset(access).variables for access in sharing.accesses)

    def _vector_loop(self, axis: int, inside: Callable[[], None]) -> None:
        context, code, width = self.context, self.code, self.plan.width
        var, (begin, end) = self.sweep.indices[axis], self.ranges[axis]
        streams = self._streamed_stores(axis)

        def step(first: Value, count: Value | None = None) -> None:
            if count is None:
                gang = Gang(width, var, first, streams=frozenset(streams))
            else:
                mask = vectors.first_lanes(code, count, width, context.machine)
                gang = Gang(width, var, first, mask, count)
            context.values[var] = code.add(first, vectors.iota(width))
            context.from_index.add(var)
            with context.changed(gang=gang):
                inside()

        def full_steps(first: Value) -> Value:
            rest = code.sub(end, code.binary("and", code.sub(end, first), width - 1))
            with code.counted(first, rest, width) as at:
                step(at)
            return rest

        if streams:
            # A partial step reaches a boundary, full ones follow, and a partial one finishes.
            position = code.cell(begin)
            with code.forever() as done:
                first = position.get()
                code.leave_if(code.compare("sge", first, end), done)
                context.values[var] = first
                offset = context.atom(context.planner.costs.offset(streams[0]))
                to_boundary = code.binary("and", code.sub(0, offset), width - 1)
                left = code.sub(end, first)
                is_short = code.compare("slt", left, width)
                count = code.select(code.compare("eq", to_boundary, 0), width, to_boundary)
                count = code.least(count, left)
                with code.when(code.binary("or", is_short, code.compare("ne", to_boundary, 0))):
                    step(first, count)
                    position.set(code.add(first, count))
                position.set(full_steps(position.get()))
        elif self.plan.tail is Tail.NONE:
            with code.counted(begin, end, width) as at:
                step(at)
        elif begin.is_constant and end.is_constant:
            whole, rest = divmod(int(end.name), width)
            if whole and self.plan.tail is Tail.MASKED:
                with code.counted(begin, end, width) as at:
                    step(at, code.least(code.sub(end, at), width))
                return
            if whole:
                full_steps(begin)
            if rest:
                step(constant(whole * width), constant(rest))
        elif self.plan.tail is Tail.MASKED:
            with code.counted(begin, end, width) as at:
                step(at, code.least(code.sub(end, at), width))
        else:
            remainder = full_steps(begin)
            with code.when(code.compare("slt", remainder, end)):
                step(remainder, code.sub(end, remainder))

    def _streamed_stores(self, axis: int) -> list[ir.Store]:
        """Stores of long rows to large fresh arrays, at one offset so that all align at once."""
        context, sweep = self.context, self.sweep
        found: list[ir.Store] = []
        if axis != self.plan.order[-1] or not self.sharing.is_innermost:
            return []
        assert context.outermost is not None
        for s in sweep.body.body:
            if not isinstance(s, ir.Store) or s.array not in context.aligned:
                continue
            size, offset = s.array.dtype.itemsize, context.planner.costs.offset(s)
            if (
                s.array.size.estimate() * size >= context.tuning.stream_bytes
                and likely_extents(sweep)[axis] * size
                >= min(_SHORTEST_STREAM, context.tuning.stream_bytes)
                and self.plan.width * size >= context.machine.vector_bytes
                and offset.coefficient(sweep.indices[axis]) == 1
                and sweep.free.union(sweep.indices).issuperset(offset.variables)
                and s.array in context.outermost.free
                and s.array not in ir.effects(context.outermost).reads
                and (not found or offset == context.planner.costs.offset(found[0]))
            ):
                found.append(s)
        return found
