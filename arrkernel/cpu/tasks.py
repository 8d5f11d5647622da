"""Sharing a sweep between threads. One of its axes is cut into ranges, the *tasks*.

The cut depends only on the sizes, and the tasks' totals are joined in order. So operators need not
commute, and a result is the same from run to run. A sweep too small for two tasks runs as one, on
the calling thread.

With scans, a task is a tile that fits the cache. It folds its points, waits for its *turn* to
extend the running total, and then runs in earnest: memory is read once.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from arrkernel import ir
from arrkernel.cpu.code import BITS, Code, Value, constant
from arrkernel.cpu.context import CALL, FAILED, FLAG, FLAG_FIELD, INTERRUPTED, Context
from arrkernel.cpu.costs import Lanes, likely_extents
from arrkernel.cpu.folds import CompensatedSum, Running, is_float_sum
from arrkernel.cpu.nests import Nest
from arrkernel.cpu.ownership import Pointer
from arrkernel.cpu.planner import Plan, Tail
from arrkernel.cpu.stages import Stage

_MOST_TASKS_A_THREAD = 64
_LINE = 128  # What different threads write lies at least this many bytes apart.
_TASK, _FRAME = Value("%task"), Value("%frame", "ptr")


class _Layout:
    """Where values lie in a record."""

    def __init__(self, kinds: Sequence[Value]) -> None:
        self.kinds, self.offsets, self.size = kinds, [], 0
        for kind in kinds:
            self.offsets.append(self.size)
            self.size += (BITS[kind.element] * kind.lanes + 63) // 64 * 8

    def write(self, code: Code, record: Value, values: Sequence[Value]) -> None:
        for kind, offset, value in zip(self.kinds, self.offsets, values, strict=True):
            spread = code.broadcast(value, kind.lanes)
            code.store(code.offset(record, "i8", offset), spread, ", align 8")

    def read(self, code: Code, record: Value) -> list[Value]:
        return [
            code.load(code.offset(record, "i8", offset), kind.element, kind.lanes, ", align 8")
            for kind, offset in zip(self.kinds, self.offsets)
        ]


class Team:
    """The threads of one sweep: the caller's side is `context`, and a task's is `worker`."""

    def __init__(self, context: Context, sweep: ir.Sweep, plan: Plan, stages: list[Stage]) -> None:
        self.context, self.sweep, self.plan, self.stages = context, sweep, plan, stages
        self.name = f"task{next(context.module.numbers)}"
        header = f"define internal void @{self.name}({_FRAME}, {_TASK}, i64 %worker) nounwind"
        self.worker = type(context)(context.module, header)
        self.captured: list[Value] = []
        self.slots: list[int] = []
        self.varying = context.varying_in(sweep)

    def run(self) -> list[list[Value]]:
        """Write the task and its call, and return the totals of each fold."""
        context, code, sweep = self.context, self.context.code, self.sweep
        size, tasks = self._cut()
        partials = [self._layout(fold) for fold in sweep.folds]
        tables = [self._allocate(code.mul(tasks, layout.size)) for layout in partials]
        copies = [self._allocate_copies(update, tasks) for update in self.plan.histograms]
        turns = [self._start_turns(stage) for stage in self.stages]

        worker = self.worker
        call = self._capture(CALL)
        worker.code.emit(f"{CALL.name} = getelementptr i8, {call}, i64 0")
        worker.code.emit(f"{FLAG.name} = load ptr, {worker.code.offset(CALL, 'i64', FLAG_FIELD)}")
        self._capture_surroundings()
        worker.leave_if_failed()
        if context.is_long(sweep):
            worker.poll()
        part = self._range(self._capture(size))
        for update, (blocks, pitch) in zip(self.plan.histograms, copies):
            self._use_copies(update, [*map(self._capture, blocks)], self._capture(pitch))
        carries: dict[ir.Scan, Sequence[Value]] = {}
        is_last = worker.code.compare("eq", worker.code.add(_TASK, 1), self._capture(tasks))
        for stage, record in zip(self.stages, turns):
            carries |= self._take_turn(stage, self._capture(record), part, is_last, carries)
        totals = Nest(worker, sweep, self.plan, part, carries).run()
        for layout, table, values in zip(partials, tables, totals):
            place = worker.code.mul(_TASK, layout.size)
            layout.write(worker.code, worker.code.offset(self._capture(table), "i8", place), values)
        self._launch(tasks)

        for update, (blocks, pitch) in zip(self.plan.histograms, copies):
            self._merge_copies(update, blocks, pitch, tasks)
        results = [self._join(*each, tasks) for each in zip(sweep.folds, partials, tables)]
        for slot in self.slots:
            context.slots.empty(slot)
        return results

    # The cut

    def _cut(self) -> tuple[Value, Value]:
        """The length of a task's range, and the number of tasks."""
        context, code, tuning = self.context, self.context.code, self.context.tuning
        sweep, plan, axis = self.sweep, self.plan, self.plan.thread_axis
        assert axis is not None
        extent = context.atom(sweep.extents[axis])
        work, likely_work = context.planner.sizes.work(sweep)
        work_a_cycle = likely_work / plan.cycles

        def shares(cycles: float) -> Value:
            return code.binary("udiv", context.atom(work), max(int(cycles * work_a_cycle), 1))

        wanted = shares(tuning.thread_cycles)
        if self.stages:
            extents = likely_extents(sweep)
            points = max(extents[0] * tuning.tile_points // math.prod(extents), 1)
            length = code.select(code.compare("slt", wanted, 4), extent, points)
        else:
            rounds = code.most(shares(tuning.threads * tuning.task_cycles), 1)
            rounds = code.least(rounds, 1 if plan.histograms else _MOST_TASKS_A_THREAD)
            wanted = code.least(wanted, code.mul(rounds, tuning.threads))
            for update in plan.histograms:  # A copy must save more than it costs to merge.
                bins = code.add(context.atom(update.arrays[0].size), 1)
                wanted = code.least(wanted, code.binary("udiv", shares(1), bins))
            length = code.divide_up(extent, code.most(wanted, 1))
        unit = plan.width if axis == plan.lane_axis else 1
        length = code.mul(code.divide_up(code.most(length, 1), unit), unit)
        return length, code.divide_up(extent, length)

    def _range(self, length: Value) -> tuple[Value, Value]:
        assert self.plan.thread_axis is not None
        code, extent = self.worker.code, self.worker.atom(self.sweep.extents[self.plan.thread_axis])
        begin = code.mul(_TASK, length)
        return begin, code.least(code.add(begin, length), extent)

    # Passing values

    def _capture(self, value: Value) -> Value:
        """A value of the caller's, in the task."""
        if value.is_constant:
            return value
        code, offset = self.worker.code, _Layout(self.captured).size
        self.captured.append(value)
        return code.load(code.offset(_FRAME, "i8", offset), value.element, value.lanes, ", align 8")

    def _capture_surroundings(self) -> None:
        context, worker, gang = self.context, self.worker, self.context.gang
        free = self.sweep.free
        for var in sorted((v for v in free if isinstance(v, ir.Var)), key=lambda var: var.serial):
            worker.values[var] = self._capture(context.values[var])
        for array, pointer in context.pointers.items():
            if array in free:
                worker.pointers[array] = Pointer(
                    self._capture(pointer.address), lanes=pointer.lanes
                )
        first, mask, count = (v and self._capture(v) for v in (gang.first, gang.mask, gang.count))
        worker.gang = replace(gang, first=first, mask=mask, count=count, streams=frozenset())
        worker.may_thread, worker.repeats, worker.depth = False, context.repeats, context.depth
        worker.outermost, worker.aligned = context.outermost, context.aligned
        worker.from_index = context.from_index

    def _launch(self, tasks: Value) -> None:
        context, code, worker = self.context, self.context.code, self.worker
        worker.code.jump(FAILED)
        worker.code.start(FAILED)
        worker.slots.empty_all()
        worker.code.emit("ret void")
        worker.slots.declare()
        context.module.definitions.append(worker.code.text())
        context.module.uses_threads = True

        layout = _Layout(self.captured)
        frame = code.stack(f"[{layout.size} x i8]", 8)
        layout.write(code, frame, self.captured)
        code.call("void", "ark_parallel_for", f"ptr @{self.name}", frame, tasks, FLAG)
        context.leave_if_failed()

    def _allocate(self, size: Value) -> Value:
        self.slots.append(self.context.slots.new())
        return self.context.allocate(self.slots[-1], size)

    # Folds and scans

    def _layout(self, *joins: ir.Fold | ir.Scan) -> _Layout:
        context, kinds = self.context, []
        for join in joins:
            lanes = context.gang.lanes if join.results[0] in self.varying else 1
            kinds += [v._replace(lanes=lanes) for v in context.atoms(join.operator.neutral)]
        return _Layout(kinds)

    def _join(self, fold: ir.Fold, layout: _Layout, table: Value, tasks: Value) -> list[Value]:
        code, kind = self.context.code, CompensatedSum if is_float_sum(fold.operator) else Running
        running = kind(self.context, fold.operator, layout.kinds[0].lanes)
        with code.counted(0, tasks) as task:
            running.absorb(layout.read(code, code.offset(table, "i8", code.mul(task, layout.size))))
            running.settle()
        return running.totals()

    def _start_turns(self, stage: Stage) -> Value:
        """A record of whose turn it is, followed by the totals of the tiles before that one."""
        context, code, layout = self.context, self.context.code, self._layout(*stage.scans)
        record = code.stack(f"[{(8 + layout.size + _LINE - 1) // _LINE * _LINE} x i8]", _LINE)
        code.store(record, constant(0))
        neutral = [value for scan in stage.scans for value in context.atoms(scan.operator.neutral)]
        layout.write(code, code.offset(record, "i8", 8), neutral)
        return record

    def _take_turn(
        self,
        stage: Stage,
        record: Value,
        part: tuple[Value, Value],
        is_last: Value,
        carries: dict[ir.Scan, Sequence[Value]],
    ) -> dict[ir.Scan, Sequence[Value]]:
        """The totals of the earlier tiles, for each scan of the stage."""
        worker, code, layout = self.worker, self.worker.code, self._layout(*stage.scans)
        plan = self.plan
        if plan.lane_axis is None and worker.gang.lanes == 1:
            plan = worker.planner.plan(stage.sweep, worker.repeats, Lanes(), may_thread=False)
            plan = replace(plan, thread_axis=0, tail=Tail.MERGED)
        # Nobody needs the last tile's total, so a single task reads its points only once.
        begin, end = part
        own = Nest(
            worker, stage.sweep, plan, (begin, code.select(is_last, begin, end)), carries
        ).run()
        worker.fail_if(code.call("i1", "ark_await_turn", record, _TASK, CALL, FLAG), INTERRUPTED)
        worker.leave_if_failed()
        place = code.offset(record, "i8", 8)
        found, before, after = iter(layout.read(code, place)), {}, []
        for scan, totals in zip(stage.scans, own):
            before[scan] = [next(found) for _ in scan.results]
            after += worker.apply(scan.operator, before[scan], totals)
        layout.write(code, place, after)
        code.emit(f"store atomic {code.add(_TASK, 1)}, {record} release, align 8")
        return dict(before)

    # Histograms. The first task updates the real arrays, and each other task its own copies.

    def _allocate_copies(self, update: ir.Accumulate, tasks: Value) -> tuple[list[Value], Value]:
        """A block for each array, and the number of elements from one copy to the next."""
        code, bins = self.context.code, self.context.atom(update.arrays[0].size)
        pitch = code.mul(code.divide_up(bins, _LINE), _LINE)
        elements = code.mul(pitch, code.most(code.sub(tasks, 1), 0))
        sizes = [code.mul(elements, array.dtype.itemsize) for array in update.arrays]
        return [self._allocate(size) for size in sizes], pitch

    def _use_copies(self, update: ir.Accumulate, blocks: list[Value], pitch: Value) -> None:
        worker, code = self.worker, self.worker.code
        has_copy = code.compare("ne", _TASK, 0)
        for array, block, neutral in zip(update.arrays, blocks, update.operator.neutral):
            real = worker.pointers[array]
            distance = code.mul(code.mul(code.sub(_TASK, 1), pitch), array.dtype.itemsize)
            address = code.select(has_copy, code.offset(block, "i8", distance), real.address)
            worker.pointers[array] = replace(real, address=address)
            with code.when(has_copy):
                fill(worker, array, neutral)

    def _merge_copies(
        self, update: ir.Accumulate, blocks: list[Value], pitch: Value, tasks: Value
    ) -> None:
        context, bins = self.context, update.arrays[0].size
        spacing, count = ir.Var("pitch", typical=bins.estimate()), ir.Var("copies", typical=1)
        context.values[spacing], context.values[count] = pitch, context.code.sub(tasks, 1)
        targets = [flattened(context, array) for array in update.arrays]
        sources = [ir.Array("copies", a.dtype, (count, bins), (spacing, 1)) for a in update.arrays]
        for source, block, target in zip(sources, blocks, targets):
            context.pointers[source] = replace(context.pointers[target], address=block)
        b = ir.Builder()
        with b.sweep([bins]) as over_bins:
            (at,) = over_bins.indices

            def add_copy(copy: ir.Var) -> None:
                values = [b.load(source, [copy, at]) for source in sources]
                b.accumulate(targets, [at], update.operator, values)

            b.loop(count, [], add_copy)
        context.statement(b.statements[0])


def flattened(context: Context, array: ir.Array) -> ir.Array:
    """A dense array's memory, as one axis."""
    flat = ir.Array(array.name, array.dtype, [array.size])
    context.pointers[flat] = context.pointers[array]
    context.module.share_region(flat, array)
    if array in context.aligned:
        context.aligned.add(flat)
    return flat


def fill(context: Context, array: ir.Array, value: ir.Atom) -> None:
    flat, b = flattened(context, array), ir.Builder()
    with b.sweep(flat.shape) as sweep:
        b.store(flat, sweep.indices, value)
    context.statement(b.statements[0])
