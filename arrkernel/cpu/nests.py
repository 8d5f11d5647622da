"""The loops of a sweep, or of a range of one of its axes, on one thread.

A step with fewer points than lanes is masked. Where masks are slow, it rather *steps back* until
all its lanes are points, and repeats those that are not new; or else it runs as scalar code.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from arrkernel import ir
from arrkernel.cpu import vectors
from arrkernel.cpu.code import Value, constant
from arrkernel.cpu.context import SCALAR, Context, Gang
from arrkernel.cpu.costs import counted_flag, likely_extents
from arrkernel.cpu.folds import (
    CompensatedSum,
    Running,
    by_register,
    count_flags,
    fold_lanes,
    is_float_sum,
    scan_lanes,
)
from arrkernel.cpu.planner import Plan, Tail, can_repeat_points, suits_scalar_code
from arrkernel.cpu.ragged import Window
from arrkernel.cpu.readahead import Prefetch
from arrkernel.cpu.searches import Best, search_of
from arrkernel.cpu.sharing import definition, joins_of
from arrkernel.ir.values import age

_PLAIN_RUN = 32  # Terms that a float sum adds before it settles.
_PLAIN_PRODUCTS = 4096  # BLAS, too, adds up a matrix product plainly.
_SHORTEST_ALIGNED_ROW = 1024  # Bytes. Shorter rows are mostly partial cache lines.
_MOST_SCALAR_POINTS = 8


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
        self.new_lanes: Value | None = None  # In a step that repeats points.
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
        last_points = {
            var: extent - 1
            for var, extent in zip(self.sweep.indices, self.sweep.extents)
            if not any(map(context.is_varying, extent.variables))
        }
        with context.changed(
            repeats=repeats,
            outermost=context.outermost or self.sweep,
            prefetched=context.prefetched.union(fetches),
            nest=self.sharing,
            last_points=context.last_points | last_points,
            queues=[],
        ):
            self._loop(0)
            for flush in context.queues:
                flush()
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
        if search := search_of(self.sweep, fold):
            steps = likely_extents(self.sweep)[0] // self.plan.width
            return Best(self.context, search, lanes, *self.ranges[0], steps)
        return by_register(self.context, fold.operator, lanes)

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
        if self.new_lanes and fold.operator.primitive not in ("min", "max"):
            gang = gang.narrowed(self.new_lanes)
        with context.changed(gang=gang):
            if self.has_lanes and (flag := counted_flag(self.sweep, fold)) is not None:
                count_flags(context, flag, running)
            elif self.has_lanes and not fold.operator.commutes:
                running.absorb(fold_lanes(context, fold.operator, values, gang))
            else:
                running.absorb(values, None if gang.mask == self.outer_mask else gang.mask)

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
        flags = (v for v in self.sweep.free if isinstance(v, ir.Var) and v.dtype == ir.BOOL)
        for flag in sorted(flags, key=age) if context.machine.has_avx512 else ():
            code.broadcast(context.values[flag], width)
        leader = self._store_to_align(axis)
        streams = [s for s in self._long_stores(axis) if self._streams_with(s, leader)]
        streams += self._aligned_streams(axis) if leader is None else []

        def step(first: Value, count: Value | None = None) -> None:
            if count is None:
                gang = Gang(width, var, first, streams=frozenset(streams), is_whole=True)
                self._run_gang(replace(gang, is_twisted=self._is_over_pairs(var)), inside)
            else:
                self._partial_step(axis, first, count, inside)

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
            if whole and self.plan.tail is Tail.MERGED:
                with code.counted(begin, end, width) as at:
                    step(at, code.least(code.sub(end, at), width))
                return
            if whole:
                full_steps(begin)
            if rest:
                step(constant(whole * width), constant(rest))
        elif self.plan.tail is Tail.MERGED:
            with code.counted(begin, end, width) as at:
                step(at, code.least(code.sub(end, at), width))
        else:
            remainder = full_steps(begin)
            with code.when(code.compare("slt", remainder, end)):
                step(remainder, code.sub(end, remainder))

    def _is_over_pairs(self, var: ir.Var) -> bool:
        """Whether the sweep maps pairs, such as complex numbers. AVX2 splits and joins those far
        more cheaply within each half of a register, which only changes the order of the lanes."""
        sweep, accesses = self.sweep, self.sharing.accesses
        if self.context.machine.vector_bytes != 32 or joins_of(sweep):
            return False
        offset, sizes = self.context.planner.costs.offset, set()
        for s in sweep.body.body:
            if isinstance(s, ir.Load | ir.Store):
                is_plain = sweep.free.union(sweep.indices).issuperset(offset(s).variables)
                uses_index = isinstance(s, ir.Store) and var in s.value.variables
                if not is_plain or uses_index or offset(s).coefficient(var) not in (0, 2):
                    return False
                sizes.add(s.array.dtype.itemsize)
            elif not isinstance(s, ir.Op) or var in s.free:
                return False
        return bool(accesses) and sizes in ({4}, {8}) and self.plan.width * min(sizes) % 32 == 0

    def _run_gang(self, gang: Gang, inside: Callable[[], None]) -> None:
        assert gang.var is not None and gang.first is not None
        self.context.values[gang.var] = self.code.add(gang.first, vectors.iota(gang.lanes))
        self.context.from_index.add(gang.var)
        with self.context.changed(gang=gang):
            inside()

    def _masked_gang(self, axis: int, first: Value, count: Value) -> Gang:
        mask = vectors.first_lanes(self.code, count, self.plan.width, self.context.machine)
        return Gang(self.plan.width, self.sweep.indices[axis], first, mask, count)

    def _partial_step(
        self, axis: int, first: Value, count: Value, inside: Callable[[], None]
    ) -> None:
        context, code, plan, extent = self.context, self.code, self.plan, self.sweep.extents[axis]
        span = -(-int(count.name) // plan.unit) * plan.unit if count.is_constant else plan.width
        avoids_masks = not context.machine.has_cheap_masks and extent.interval[1] > span
        if avoids_masks and extent.interval[0] >= span and can_repeat_points(self.sharing):
            self._step_back(axis, first, count, span, inside)
        elif avoids_masks and self._ends_in_scalar_code():
            with code.counted(first, code.add(first, count)) as at, context.changed(gang=SCALAR):
                context.values[self.sweep.indices[axis]] = at
                inside()
        else:
            self._run_gang(self._masked_gang(axis, first, count), inside)

    def _ends_in_scalar_code(self) -> bool:
        plan = self.plan
        is_rest = plan.tail is not Tail.MERGED and plan.lane_axis == plan.order[-1]
        is_light = suits_scalar_code(self.sharing) and not joins_of(self.sweep)
        return is_rest and is_light and plan.width <= _MOST_SCALAR_POINTS

    def _step_back(
        self, axis: int, first: Value, count: Value, span: int, inside: Callable[[], None]
    ) -> None:
        """Run `span` points, among which are the `count` new ones from `first` on."""
        code, width = self.code, self.plan.width
        start = code.least(first, self.context.atom(self.sweep.extents[axis] - span))
        gang = Gang(width, self.sweep.indices[axis], start, is_whole=True)
        if span < width:  # LLVM drops the registers that a constant mask leaves idle.
            gang = self._masked_gang(axis, start, constant(span))
        position = code.add(vectors.iota(width, "i32"), code.resize(code.sub(start, first), "i32"))
        self.new_lanes = code.compare("ult", position, code.resize(count, "i32"))
        self._run_gang(gang, inside)
        self.new_lanes = None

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

    def _aligned_streams(self, axis: int) -> list[ir.Store]:
        """The stores to large arrays of short rows or of records, if each step's are aligned."""
        context, sweep, plan = self.context, self.sweep, self.plan
        if axis != plan.order[-1] or not self.sharing.is_innermost:
            return []
        position: ir.Atom = ir.ZERO
        for each in plan.order:
            position = position * sweep.extents[each] + sweep.indices[each]
        is_even = len(plan.order) == 1 or plan.tail is Tail.NONE
        found = []
        for s in sweep.body.body:
            if is_even and isinstance(s, ir.Store) and context.should_stream(s.array):
                offset, size = context.planner.costs.offset(s), s.array.dtype.itemsize
                step = offset.coefficient(sweep.indices[axis])
                field = offset - position * step
                is_dense = isinstance(step, ir.Const) and isinstance(field, ir.Const)
                is_whole = plan.width * size % context.machine.vector_bytes == 0
                if is_dense and is_whole and 0 <= field.interval[0] < step.interval[0]:
                    found.append(s)
        return found

    def _to_boundary(self, s: ir.Store) -> Value:
        """How many elements a store is short of a boundary between vectors."""
        context, code, size = self.context, self.code, s.array.dtype.itemsize
        position = context.atom(context.planner.costs.offset(s))
        if s.array in context.aligned:
            return code.binary("and", code.sub(0, position), self.plan.width - 1)
        address = code.convert("ptrtoint", context.pointers[s.array].address, "i64")
        position = code.add(position, code.binary("udiv", address, size))
        return code.binary("and", code.sub(0, position), context.machine.vector_bytes // size - 1)
