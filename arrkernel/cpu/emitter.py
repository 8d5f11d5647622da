"""Statements in LLVM, for any gang.

Where the lanes of a gang disagree about a branch, both arms run, each under its mask. Where they
disagree about a loop, it goes on until the last of them has finished.
"""

from collections.abc import Callable, Sequence
from typing import Any

from arrkernel import ir
from arrkernel.cpu import tasks, vectors
from arrkernel.cpu.access import Stores, load
from arrkernel.cpu.code import Cell, Value, constant, element_of
from arrkernel.cpu.context import FIRST_CHECK, Context, Module
from arrkernel.cpu.costs import Lanes, likely_extents
from arrkernel.cpu.memory import PADDING
from arrkernel.cpu.nests import Nest
from arrkernel.cpu.ownership import Lifetimes, Pointer
from arrkernel.cpu.planner import Plan
from arrkernel.cpu.readahead import Prefetch
from arrkernel.cpu.rows import copy_row
from arrkernel.cpu.sharing import is_loop
from arrkernel.cpu.stages import stages_of
from arrkernel.cpu.staging import RowCopy

_STACK_ARRAYS = 4  # A function's stack holds at most this many arrays of the largest size allowed.
_KEPT_BYTES = 1 << 18  # A loop keeps a temporary of up to this size from one trip to the next.
_IMPOSSIBLE_SIZE = 2**63 - 1


class _Variable:
    """A scalar or an array that a branch or a loop assigns."""

    def __init__(self, context: Context, binder: ir.Binder, lanes: int) -> None:
        self.context = context
        kinds = ["ptr", "ptr"] if isinstance(binder, ir.Array) else [element_of(binder.dtype)]
        self.cells = [Cell(context.code, kind, lanes) for kind in kinds]

    def set(self, value: Value | Pointer) -> None:
        parts = (value.address, value.owner) if isinstance(value, Pointer) else (value,)
        for cell, part in zip(self.cells, parts):
            cell.set(part)

    def bind(self, binder: ir.Binder, holders: frozenset[int]) -> None:
        if isinstance(binder, ir.Array):
            address, owner = (cell.get() for cell in self.cells)
            self.context.pointers[binder] = Pointer(address, owner, holders)
        else:
            self.context.values[binder] = self.cells[0].get()


class Emitter(Context):
    def __init__(self, module: Module, header: str) -> None:
        super().__init__(module, header)
        self.lifetimes = Lifetimes(ir.Block(()), self.slots)
        self.stores = Stores(self)
        self.stack_left = _STACK_ARRAYS * self.tuning.stack_bytes
        self.kept: list[tuple[int, Cell]] = []  # Slots that outlive a trip, and their sizes.

    def block(self, block: ir.Block, after: Callable[[ir.Stmt], None] | None = None) -> list[Any]:
        return self.run_block(block, after)[0]

    def run_block(
        self, block: ir.Block, after: Callable[[ir.Stmt], None] | None = None
    ) -> tuple[list[Any], list[int]]:
        """The block's results, and the slots that it has filled for them."""
        lifetimes, stores = Lifetimes(block, self.slots), Stores(self)
        with self.changed(lifetimes=lifetimes, stores=stores):
            for position, s in enumerate(block.body):
                if not isinstance(s, ir.Op | ir.Check | ir.Store | ir.Accumulate):
                    stores.flush(s.array if isinstance(s, ir.Load) else None)
                self.statement(s)
                if after:
                    after(s)
                if lifetimes.needed_until:
                    stores.flush()
                    arrays = [a for a in s.binds if isinstance(a, ir.Array)]
                    lifetimes.after(position, [(array, self.pointers[array]) for array in arrays])
            stores.flush()
        return [self._value(result) for result in block.results], list(lifetimes.needed_until)

    def statement(self, statement: ir.Stmt) -> None:
        match s := statement:
            case ir.Op():
                self._op(s)
            case ir.Load():
                self.values[s.result] = load(self, s)
            case ir.Store():
                self.stores.store(s)
            case ir.Accumulate():
                self.stores.accumulate(s)
            case RowCopy():
                copy_row(self, s)
            case Prefetch():
                self._prefetch(s)
            case ir.Check():
                self._check(s)
            case ir.Scan() | ir.Sweep() if s in self.writers:
                self.writers[s]()
            case ir.Alloc():
                self._alloc(s)
            case ir.View():
                base = self.pointers[s.base]
                distance = self.atom(s.offset * s.base.dtype.itemsize)
                address = self.code.offset(base.address, "i8", distance)
                self.pointers[s.array] = Pointer(address, base.owner, base.holders)
                if s.offset == 0 and s.base in self.aligned:
                    self.aligned.add(s.array)
            case ir.If():
                self._branch(s)
            case ir.Sweep() | ir.Loop():
                with self.changed(depth=self.depth + 1):
                    self._sweep(s) if isinstance(s, ir.Sweep) else self._loop(s)
                while self.kept and not self.depth:
                    slot, size = self.kept.pop()
                    self.slots.empty(slot)
                    size.set(-1)

    def _value(self, value: ir.Value) -> Value | Pointer:
        return self.pointers[value] if isinstance(value, ir.Array) else self.atom(value)

    def _op(self, s: ir.Op) -> None:
        result = self.values[s.result] = self.arithmetic.op(s, self.atoms(s.args), self.gang.mask)
        if result.lanes > 1:
            moving = (var for arg in s.args for var in arg.variables if self.is_varying(var))
            if self.from_index.issuperset(moving):
                self.from_index.add(s.result)

    def _check(self, s: ir.Check) -> None:
        fails = self.code.negate(self.atom(s.condition))
        if fails.lanes > 1:
            fails = vectors.any_lane(self.code, vectors.both(self.code, self.gang.mask, fails))
        self.fail_if(fails, FIRST_CHECK + len(self.module.checks))
        self.module.checks.append(s)

    def _sweep(self, s: ir.Sweep) -> None:
        under = Lanes()
        if self.gang.lanes > 1:
            under = Lanes(self.gang.lanes, self.gang.var, self.varying_in(s))
        elif shape := self.module.reshaper.sweep(s, self.repeats, self.outermost is None):
            self.block(ir.Block(tuple(shape)))
            return
        plan = self.planner.plan(s, self.repeats, under, self.may_thread)
        stages = (
            stages_of(s, self.planner.aliases) if plan.thread_axis is not None and s.scans else []
        )
        if stages is None:
            plan = plan.on_one_thread()
        self._note(s, plan)
        if plan.thread_axis is None:
            totals = Nest(self, s, plan).run()
        else:
            totals = tasks.Team(self, s, plan, stages or []).run()
        for fold, values in zip(s.folds, totals):
            self.values.update(zip(fold.results, values))

    def _note(self, s: ir.Sweep, plan: Plan) -> None:
        if words := plan.describe(s):
            where = f"line {s.span.outermost.line}: " if s.span else ""
            self.module.notes.append(where + words)

    # Memory

    def _prefetch(self, s: Prefetch) -> None:
        size = s.array.dtype.itemsize
        offset = self.atom(s.offset * size, at_first_lane=True)
        if offset.lanes > 1:
            return
        start = self.code.offset(self.pointers[s.array].address, "i8", offset)
        for line in range(0, self.gang.lanes * size, 64):
            address = self.code.offset(start, "i8", line)
            self.code.call("void", "llvm.prefetch", address, "i32 0", "i32 2", "i32 1")

    def _alloc(self, s: ir.Alloc) -> None:
        code, array, lanes = self.code, s.array, self.gang.lanes
        width = array.dtype.itemsize * lanes
        most = max(array.size.interval[1], 1) * width
        results = self.lifetimes.block.results
        escapes = not self.planner.aliases.closure([array]).isdisjoint(results)
        fits_stack = most <= min(self.tuning.stack_bytes, self.stack_left)
        if not escapes and fits_stack and array not in self.module.histograms:
            self.stack_left -= most
            pointer = Pointer(code.stack(f"[{most + PADDING} x i8]", 64), lanes=lanes)
        elif not escapes and self.depth and (self.outermost or most <= _KEPT_BYTES):
            pointer = Pointer(self._reuse(self._bytes(array, width)), lanes=lanes)
        else:
            slot = self.slots.new()
            block = self.allocate(slot, self._bytes(array, width))
            self.lifetimes.own(slot)
            pointer = Pointer(block, block, frozenset([slot]), lanes)
        self.pointers[array] = pointer
        self.aligned.add(array)
        if s.fill is not None:
            tasks.fill(self, array, s.fill)

    def _bytes(self, array: ir.Array, width: int) -> Value:
        """A size that overflows becomes one that no allocation can have."""
        code = self.code
        if array.size.interval[1] * width < 2**63:
            return self.atom(array.size * width)
        rough = constant(width, "double")
        for extent in self.atoms(array.shape):
            rough = code.binary("fmul", rough, code.convert("sitofp", extent, "double"))
        fits = code.compare("olt", rough, 2.0**62)
        return code.select(fits, self.atom(array.size * width), _IMPOSSIBLE_SIZE)

    def _reuse(self, size: Value) -> Value:
        """A block that lasts until the outermost loop ends, and is replaced only to grow."""
        code, slot, capacity = self.code, self.slots.new(), Cell(self.code, "i64")
        code.prologue.append(f"  store i64 -1, {capacity.slot}")
        with code.when(code.compare("sgt", size, capacity.get()), rare=True):
            self.slots.empty(slot)
            self.allocate(slot, size)
            capacity.set(size)
        self.kept.append((slot, capacity))
        return self.slots.get(slot)

    def _slots_for(self, s: ir.If | ir.Loop, arrays: Sequence[ir.Array]) -> list[int]:
        """A slot for each array that a statement hands on, unless it only permutes outer ones."""
        if not arrays or not self._hands_on_fresh_memory(s):
            return []
        slots = [self.slots.new() for _ in arrays]
        for slot in slots:
            self.lifetimes.own(slot)
        return slots

    def _hands_on_fresh_memory(self, s: ir.Stmt) -> bool:
        for block in (block for each in ir.walk(s) for block in each.blocks):
            fresh = (each.array for each in block.body if isinstance(each, ir.Alloc))
            if block.results and not self.planner.aliases.closure(fresh).isdisjoint(block.results):
                return True
        return False

    def _holders(self, s: ir.Stmt, binder: ir.Binder, own: Sequence[int]) -> frozenset[int]:
        if not isinstance(binder, ir.Array):
            return frozenset()
        sources = self.planner.aliases.closure([binder]).intersection(s.free)
        return frozenset(own).union(*(self.pointers[source].holders for source in sources))

    def _assign(self, variables: Sequence[_Variable], block: ir.Block, slots: list[int]) -> None:
        """Run a block, and keep its results. `slots` take over the memory of the arrays."""
        results, filled = self.run_block(block)
        if slots:
            self.slots.hand_on(
                [r for r in results if isinstance(r, Pointer)], slots, filled + slots
            )
        for variable, result in zip(variables, results):
            variable.set(result)

    # Control flow

    def _variables(self, binders: Sequence[ir.Binder], varying: set[ir.Binder]) -> list[_Variable]:
        return [_Variable(self, b, self.gang.lanes if b in varying else 1) for b in binders]

    def _branch(self, s: ir.If) -> None:
        condition = self.atom(s.condition)
        if condition.lanes > 1:
            self._masked_branch(s, condition)
            return
        variables = self._variables(s.results, self.varying_in(s) if s.results else set())
        slots = self._slots_for(s, [r for r in s.results if isinstance(r, ir.Array)])
        for holds in self.code.either(condition):
            self._assign(variables, s.then if holds else s.otherwise, slots)
        for variable, result in zip(variables, s.results):
            variable.bind(result, self._holders(s, result, slots))

    def _masked_branch(self, s: ir.If, condition: Value) -> None:
        code, gang, arms = self.code, self.gang, []
        for block, taken in ((s.then, condition), (s.otherwise, code.negate(condition))):
            mask = vectors.both(code, gang.mask, taken)
            with self.changed(gang=gang.narrowed(mask), may_thread=False):
                if self._needs_no_lane(block):
                    arms.append(self.block(block))
                    continue
                cells = [code.cell(constant(0, element_of(r.dtype)), gang.lanes) for r in s.results]
                with code.when(vectors.any_lane(code, mask)):
                    for cell, value in zip(cells, self.block(block)):
                        cell.set(value)
                arms.append([cell.get() for cell in cells])
        for result, yes, no in zip(s.results, *arms):
            assert isinstance(result, ir.Var)
            self.values[result] = code.select(condition, yes, no)

    def _needs_no_lane(self, block: ir.Block) -> bool:
        """Whether running a block with no lane active is safe, and cheaper than testing for it."""
        for s in block.body:
            if isinstance(s, ir.Op):
                if ir.OPS[s.op].cost > 6:
                    return False
            elif isinstance(s, ir.Load | ir.Store):
                offset, pointer = self.planner.costs.offset(s), self.pointers[s.array]
                moving = [v for v in offset.variables if v not in block.free or self.is_varying(v)]
                is_masked = len(moving) == 1 and (
                    moving[0] is self.gang.var or moving[0] in self.ranks
                )
                if not is_masked or pointer.lanes > 1:
                    return False
            else:
                return False
        return len(block.body) <= 24

    def _loop(self, s: ir.Loop) -> None:
        reshaper, is_outermost = self.module.reshaper, self.outermost is None
        if self.gang.lanes == 1 and (shape := reshaper.loop(s, self.repeats, is_outermost)):
            for statement in shape:
                self.statement(statement)
            return
        code, gang, varying = self.code, self.gang, self.varying_in(s)
        variables = self._variables(s.carried, varying)
        for variable, initial in zip(variables, s.initial):
            variable.set(self._value(initial))
        slots = self._slots_for(s, [c for c in s.carried if isinstance(c, ir.Array)])
        holders = [self._holders(s, carried, slots) for carried in s.carried]
        trips, counter = s.trips and self.atom(s.trips), code.cell(constant(0))
        repeats = self.repeats * likely_extents(s)[0]
        if gang.lanes == 1 and repeats >= self.tuning.hot_cycles and _is_branchy(s):
            self.module.has_branchy_loop = True
        with self.changed(repeats=repeats), code.forever() as done:
            trip = self.values[s.index] = counter.get()
            for variable, carried, held in zip(variables, s.carried, holders):
                variable.bind(carried, held)
            tests = [code.compare("slt", trip, trips)] if trips else []
            tests += [self.values[s.condition]] if s.condition else []
            goes_on = vectors.both(code, tests[0] if tests[1:] else None, tests[-1])
            if goes_on.lanes > 1:
                goes_on = vectors.both(code, gang.mask, goes_on)
            code.leave_if(code.negate(vectors.any_lane(code, goes_on)), done)
            if self.is_long(s):
                self.poll()
            if goes_on.lanes == 1:
                self._assign(variables, s.body, slots)
            else:
                # A lane that has finished keeps its values, and so its reason to have finished.
                with self.changed(gang=gang.narrowed(goes_on), may_thread=False):
                    results = self.block(s.body)
                for variable, carried, result in zip(variables, s.carried, results):
                    assert isinstance(carried, ir.Var)
                    variable.set(code.select(goes_on, result, self.values[carried]))
            counter.set(code.binary("add nsw", trip, 1))
        for variable, result, held in zip(variables, s.results, holders):
            variable.bind(result, held)


def _is_branchy(loop: ir.Loop) -> bool:
    inside = list(ir.walk(loop.body))
    return not any(map(is_loop, inside)) and any(isinstance(s, ir.If | ir.Check) for s in inside)
