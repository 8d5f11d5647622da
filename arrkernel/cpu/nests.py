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
    ByRegister,
    CompensatedSum,
    Running,
    count_flags,
    fold_lanes,
    is_float_sum,
    scan_lanes,
    without_ties,
)
from arrkernel.cpu.planner import Plan, Tail
from arrkernel.cpu.ragged import Window
from arrkernel.cpu.readahead import Prefetch
from arrkernel.cpu.sharing import definition, joins_of
from arrkernel.ir.values import age

_PLAIN_RUN = 32  # Terms that a float sum adds before it settles.
_PLAIN_PRODUCTS = 4096  # BLAS, too, adds up a matrix product plainly.
_SHORTEST_ALIGNED_ROW = 1024  # Bytes. Shorter rows are mostly partial cache lines.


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
        if part is not None and plan.thread_axis is not None:
            self.ranges[plan.thread_axis] = part
        self.outer_mask = context.gang.mask
        self.varying = context.varying_in(sweep)
        self.folds = [self._start_fold(fold) for fold in sweep.folds]
        self.ready_after: dict[ir.Stmt, list[ir.Fold]] = {}
        definers: dict[ir.Value, ir.Stmt] = (
            {var: s for s in sweep.body.body for var in s.binds} if sweep.folds else {}
        )
        for fold in sweep.folds:
            if fold.operator.primitive and (definer := definers.get(fold.values[0])):
                self.ready_after.setdefault(definer, []).append(fold)
        for scan in sweep.scans:
            carry = Running(context, scan.operator, self._lanes_of(scan), (carries or {}).get(scan))
            context.writers[scan] = partial(self._scan, scan, carry)
        is_hot = plan.cycles * context.repeats >= context.tuning.hot_cycles
        for row in sweep.body.body:
            if isinstance(row, ir.Sweep) and row.segment:
                context.writers.pop(row, None)
                is_scalar = not self.has_lanes and context.gang.lanes == 1
                if is_hot and is_scalar and (window := Window.open(context, sweep, row)):
                    context.writers[row] = window.fold_row
        settles = any(isinstance(running, CompensatedSum) for running in self.folds)
        self.steps = self.code.cell(constant(0)) if settles else None

    def run(self) -> list[list[Value]]:
        """Write the loops, and return the totals of each fold."""
        context = self.context
        repeats = context.repeats * math.prod(likely_extents(self.sweep)) / self.plan.width
        fetches = (s.array for s in self.sharing.statements if isinstance(s, Prefetch))
        with context.changed(
            repeats=repeats,
            outermost=context.outermost or self.sweep,
            prefetched=context.prefetched.union(fetches),
        ):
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
        operator = fold.operator
        each = self.context.machine.vector_bytes // max(v.dtype.itemsize for v in operator.left)
        is_harmless = all(
            isinstance(s, ir.Op) and ir.OPS[s.op].cost == 1 for s in operator.body.body
        )
        if lanes > each and is_harmless and not operator.primitive and not operator.free:
            return ByRegister(self.context, operator, lanes, each)
        return Running(self.context, operator, lanes)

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

    def _absorb(self, fold: ir.Fold, running: Running) -> None:
        context, gang = self.context, self.context.gang
        values = context.atoms(fold.values)
        if self.has_lanes and (flag := counted_flag(self.sweep, fold)) is not None:
            count_flags(context, flag, running)
        elif self.has_lanes and not fold.operator.commutes:
            running.absorb(fold_lanes(context, fold.operator, values, gang))
        else:
            mask = None if gang.mask == self.outer_mask else gang.mask
            # A first step that aligns a store would miss some lanes.
            may_align = self.has_lanes and self._long_stores(0)
            if (ascending := without_ties(self.sweep, fold)) and not may_align:
                at = context.atom(self.sweep.indices[0], at_first_lane=True)
                is_first = self.code.compare("eq", at, self.ranges[0][0])
                running.absorb(values, mask, (ascending, is_first))
            else:
                running.absorb(values, mask)

    def _point(self) -> None:
        """A fold takes its values as soon as they exist, so that they need not hold registers."""
        context, code = self.context, self.code
        waiting = dict(zip(self.sweep.folds, self.folds))

        def absorb_ready(statement: ir.Stmt) -> None:
            for fold in self.ready_after.get(statement, ()):
                self._absorb(fold, waiting.pop(fold))

        context.block(self.sweep.body, absorb_ready if waiting else None)
        for fold, running in waiting.items():
            self._absorb(fold, running)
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
        # Left to itself, LLVM would turn a uniform condition into a mask anew at every step.
        for flag in sorted(
            (v for v in self.sweep.free if isinstance(v, ir.Var) and v.dtype == ir.BOOL), key=age
        ):
            code.broadcast(context.values[flag], width)
        leader = self._store_to_align(axis)
        streams = [s for s in self._long_stores(axis) if self._streams_with(s, leader)]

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

        if leader:
            # A partial step reaches a boundary, full ones follow, and a partial one finishes.
            position = code.cell(begin)
            with code.forever() as done:
                first = position.get()
                code.leave_if(code.compare("sge", first, end), done)
                context.values[var] = first
                to_boundary = self._to_boundary(leader)
                left, is_aligned = code.sub(end, first), code.compare("eq", to_boundary, 0)
                count = code.least(code.select(is_aligned, width, to_boundary), left)
                with code.when(code.compare("slt", count, width)):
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

    # Alignment

    def _long_stores(self, axis: int) -> list[ir.Store]:
        """The stores that fill whole vectors along rows of several."""
        sweep, context = self.sweep, self.context
        if axis != self.plan.order[-1] or not self.sharing.is_innermost:
            return []
        found, known = [], sweep.free.union(sweep.indices)
        for s in sweep.body.body:
            if isinstance(s, ir.Store) and s.array in sweep.free:
                size, offset = s.array.dtype.itemsize, context.planner.costs.offset(s)
                shortest = min(_SHORTEST_ALIGNED_ROW, context.tuning.stream_bytes)
                if (
                    likely_extents(sweep)[axis] * size >= shortest
                    and self.plan.width * size >= context.machine.vector_bytes
                    and offset.coefficient(sweep.indices[axis]) == 1
                    and known.issuperset(offset.variables)
                ):
                    found.append(s)
        return found

    def _store_to_align(self, axis: int) -> ir.Store | None:
        """A store that is worth a partial first step. Where that step ends must not depend on an
        address that the caller chose if it affects how floats are grouped."""
        context, stores = self.context, self._long_stores(axis)
        for s in stores:
            if context.should_stream(s.array):
                return s
        regroups = any(
            var.dtype.kind == "f" and join.operator.primitive not in ("min", "max")
            for join in joins_of(self.sweep)
            for var in join.results
        )
        if not stores or regroups or not self.plan.is_hot:
            return None
        offset = context.planner.costs.offset(stores[0]) - self.sweep.indices[axis]
        is_aligned = all(factor % self.plan.width == 0 for factor in offset.terms.values())
        return None if is_aligned and stores[0].array in context.aligned else stores[0]

    def _streams_with(self, s: ir.Store, leader: ir.Store | None) -> bool:
        offset, should_stream = self.context.planner.costs.offset, self.context.should_stream
        if leader is None or not should_stream(leader.array):
            return False
        return should_stream(s.array) and offset(s) == offset(leader)

    def _to_boundary(self, s: ir.Store) -> Value:
        """How many elements a store is short of a boundary between vectors."""
        context, code, size = self.context, self.code, s.array.dtype.itemsize
        position = context.atom(context.planner.costs.offset(s))
        if s.array in context.aligned:
            return code.binary("and", code.sub(0, position), self.plan.width - 1)
        address = code.convert("ptrtoint", context.pointers[s.array].address, "i64")
        position = code.add(position, code.binary("udiv", address, size))
        return code.binary("and", code.sub(0, position), context.machine.vector_bytes // size - 1)
