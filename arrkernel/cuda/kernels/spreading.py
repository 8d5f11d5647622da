"""A sweep spread over the threads of a group, a chunk at a time.

In each chunk a thread loads the windows of its items, runs the body on each item, and stores the
windows. A scan needs all the items at once, so it cuts the body into *phases*, and what one phase
leaves for a later one waits in an array of registers.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import dropwhile

from arrkernel.cuda.kernels import atomics
from arrkernel.cuda.kernels.groups import VECTOR_BYTES, WARP, Layout
from arrkernel.cuda.kernels.layouts import Route, Survey, is_aligned, is_by_column, route
from arrkernel.cuda.kernels.places import Places
from arrkernel.cuda.kernels.scalars import Code, Combiner, c_type
from arrkernel.cuda.kernels.statements import ThreadCode
from arrkernel.cuda.kernels.surveys import bound_inside, contains, is_float32_sum
from arrkernel.cuda.kernels.windows import Window
from arrkernel.ir import (
    Accumulate,
    Alloc,
    Array,
    Atom,
    Binder,
    Block,
    Check,
    Fold,
    Load,
    Loop,
    Scan,
    Stmt,
    effects,
    walk,
)

# Declares what knows the total before a chunk, and gives its name.
CarryMaker = Callable[[Scan, Combiner], str]


class Spread:
    """`held` names the registers that already hold a window, or that are all there is of it, and
    gains those that this fills. `idle` is the flag of threads whose column is past the last."""

    def __init__(
        self,
        host: ThreadCode,
        each: Survey,
        layout: Layout,
        held: dict[Window, str] | None = None,
        reused: Sequence[Window] = (),
        idle: str = "",
    ) -> None:
        self.kernel, self.out, self.code = host.kernel, host.out, host.code
        self.sweep, self.layout, self.idle = each.sweep, layout, idle
        self.held = {} if held is None else held
        self.routes = {
            window: way
            for window in each.windows.found
            if (way := route(self.kernel, self.sweep, window, layout.group, layout.width))
            != Route.NONE
            if window in self.held or window in reused or layout.items > 1 or way != Route.SINGLY
        }
        self.unstored: set[Array] = set()
        self.combiners: dict[Scan | Fold, Combiner] = {}
        self.totals: dict[Fold, str] = {}
        self.carries: dict[Scan, str] = {}
        self._group = self.kernel.group(layout.group)
        self._thread = ThreadCode(self.kernel, "continue")
        self._thread.declares_arrays_first = bool(self.sweep.scans)
        self._stops = self.kernel.stops
        self._finishers: list[str] = []
        self.places = Places(self._thread, self.sweep, layout, idle)

    # Before and after the chunks

    def open(self, make_carry: CarryMaker | None = None) -> None:
        for scan in self.sweep.scans:
            self.out.span = scan.span or self.sweep.span
            combiner = self.combiners[scan] = self._combiner(scan)
            self.carries[scan] = (make_carry or self._local_carry)(scan, combiner)
        self.out.span = self.sweep.span
        for fold in self.sweep.folds:
            self.out.span = fold.span or self.sweep.span
            combiner = self.combiners[fold] = self._combiner(fold)
            self.totals[fold] = self._thread.start_total(fold, combiner)
        with self.kernel.within(self.sweep):
            for s in walk(self.sweep.body):
                if isinstance(s, Accumulate) and self._wants_run(s):
                    self._open_run(s)

    def _combiner(self, part: Scan | Fold) -> Combiner:
        combiner = self._thread.combiner(part.operator, part.results[0])
        self.kernel.exchanges(self.layout.group, combiner.nbytes)
        is_by_vote = self.layout.width == 1 and self.layout.group.lanes == WARP
        if is_by_vote and isinstance(part, Scan) and part.results[0] in self.kernel.sizes.counters:
            return replace(combiner, function="Count()")
        return combiner

    def _local_carry(self, scan: Scan, combiner: Combiner) -> str:
        name = self.out.name("carry")
        self.out.line(f"Carry<{combiner.ctype}> {name} = {{{combiner.neutral}}};")
        return name

    def _wants_run(self, s: Accumulate) -> bool:
        array, inside = s.arrays[0], bound_inside(self.sweep)
        is_cheap = atomics.is_native(s) and array.dtype.kind != "f" and array.dtype.itemsize == 4
        return (
            inside.isdisjoint([*s.arrays, *s.operator.free])
            and not atomics.is_exclusive(self.kernel, s)
            and not (is_cheap and self.kernel.storage.is_shared(array))
            and all(other.strides == array.strides for other in s.arrays)
            and all(stride.interval[0] >= 0 for stride in array.strides)
            and not self.layout.is_whole
        )

    def _open_run(self, s: Accumulate) -> None:
        combiner, array = self._thread.combiner(s.operator), s.arrays[0]
        bin_type = self.code.type_of(array.offset(array.shape))
        update, run = (
            self.out.name(f"update_{self.kernel.name_of(array)}"),
            self.out.name(f"{self.kernel.name_of(array)}_run"),
        )
        at, value = self.out.name("bin"), self.out.name("value")
        with self.out.scope(
            f"const auto {update} = [&]({bin_type} {at}, {combiner.ctype} {value})", "};"
        ):
            atomics.update(self.kernel, s, combiner, [Code(at)] * len(s.arrays), value)
        self.out.release(at, value)
        self.out.line(f"Run<{bin_type}, {combiner.ctype}> {run};")

        def add() -> None:
            operands = (
                f"{self.code(array.offset(s.indices))}, {self._thread.packed(combiner, s.values)}"
            )
            self.out.statement(f"{run}.add({operands}, {combiner.function}, {update});")

        self.kernel.runs[s] = add
        self._finishers.append(f"{run}.finish({self._group}, {combiner.function}, {update});")

    def close(self) -> None:
        """Afterwards, each of `totals` has the group's total in all of its threads."""
        for line in self._finishers:
            self.out.line(line)
        for s in walk(self.sweep.body):
            self.kernel.runs.pop(s, None)
            self.kernel.registers.pop(s, None)
        for fold, total in self.totals.items():
            if fold.operator.commutes:
                self.out.span = fold.span or self.sweep.span
                function = self.combiners[fold].function
                self.out.statement(f"{total} = reduce({self._group}, {total}, {function});")

    # One chunk

    def chunk(self, start: str = "") -> None:
        """`start` is the chunk's first point, or the number of a rectangle."""
        places = self.places
        places.enter(start)
        fresh = [window for window in self.routes if window not in self.held]
        for window in fresh:
            name = self.held[window] = self.out.name(f"{self.kernel.name_of(window.array)}_items")
            count = self.layout.width if self._is_by_column(window) else self.layout.items
            self.out.line(f"{c_type(window.array.dtype)} {name}[{count * window.width}];")
        for window in self.routes:
            for use, place in window.places.items():
                at = self._register(window) + place
                self.kernel.registers[use.access] = self.held[window], at, window.is_stored
        self._move([window for window in fresh if window.is_loaded], is_load=True)
        with self.kernel.within(self.sweep):
            self._phases()
        self.out.span = self.sweep.span
        stored = [w for w in self.routes if w.is_stored and w.array not in self.unstored]
        self._move(stored, is_load=False)
        places.leave()

    def _is_by_column(self, window: Window) -> bool:
        return bool(self.layout.across) and is_by_column(self.sweep, window)

    def _register(self, window: Window) -> Atom:
        places = self.places
        return (places.in_vector if self._is_by_column(window) else places.item) * window.width

    def _move(self, windows: Sequence[Window], is_load: bool) -> None:
        alike: dict[tuple[Route, bool], list[Window]] = {}
        for window in windows:
            alike.setdefault((self.routes[window], self._is_by_column(window)), []).append(window)
        for (way, by_column), chosen in alike.items():
            if way == Route.STAGED:
                for window in chosen:
                    self._stage(window, is_load)
                continue
            wanted = [var for window in chosen for var in window.start.variables]
            with self.places.each(wanted, way == Route.DIRECT, only_first=by_column):
                for window in chosen:
                    self.out.span = next(iter(window.places)).access.span or self.sweep.span
                    memory = f"{self.kernel.pointer(window.array)}[{self.code(window.start)}]"
                    register = f"{self.held[window]}[{self.code(self._register(window))}]"
                    target, source = (register, memory) if is_load else (memory, register)
                    if way == Route.SINGLY:
                        self.out.line(f"{target} = {source};")
                    else:
                        count = self.layout.width * window.width
                        call = f"{'load' if is_load else 'store'}<{count}>"
                        self.out.line(f"{call}(&{target}, &{source}{self._count(window)});")

    def _count(self, window: Window) -> str:
        """The argument for how many elements are left, where a vector may be cut short."""
        if self.kernel.sizes.divides(self.layout.width, self.sweep.extents[-1]):
            return ""
        left = f"{self.code(self.sweep.extents[0])} - {self.code(self.sweep.indices[0])}"
        return f", {left}" if window.width == 1 else f", ({left}) * {window.width}ll"

    def _stage(self, window: Window, is_load: bool) -> None:
        layout, index, dtype = self.layout, self.sweep.indices[0], window.array.dtype
        piece = VECTOR_BYTES // dtype.itemsize
        piece = piece if is_aligned(self.kernel, self.sweep, window, piece) else 1
        count, tile = layout.width * window.width, self.kernel.staging(layout.width * window.nbytes)
        staging = f"Staging<{c_type(dtype)}, {count}, {piece}>{{{tile}}}"
        stripe = self.out.name("stripe")
        self.out.span = next(iter(window.places)).access.span or self.sweep.span
        with self.out.loop("int", stripe, "0", str(layout.vectors), pragma="unroll"):
            name = self.out.index_name(index.name)
            lane = f"({stripe} * 32 - {self._group}.lane())" + f" * {layout.width}" * (
                layout.width > 1
            )
            self.out.line(
                f"const long long {name} = {self.places.first} + {lane};  // The warp's first."
            )
            self.code.codes[index] = Code(name)
            memory = f"&{self.kernel.pointer(window.array)}[{self.code(window.start)}]"
            items = f"&{self.held[window]}[{stripe} * {count}]"
            left = f"({self.code(self.sweep.extents[0])} - {name})" + f" * {window.width}" * (
                window.width > 1
            )
            call = f"read({items}, {memory}" if is_load else f"write({memory}, {items}"
            self.out.line(f"{staging}.{call}, {left});")

    def _phases(self) -> None:
        body, folds = self.sweep.body.body, self.sweep.folds
        start = 0
        for end, s in enumerate(body):
            is_scan = isinstance(s, Scan)
            if is_scan or self._waits_for_gather(body[start:end], s):
                later = set().union(*(x.free for x in (*body[end + is_scan :], *folds)))
                self._phase(body[start:end], [s] if isinstance(s, Scan) else [], later)
                start = end + is_scan
        self._phase(body[start:], folds, set())

    def _waits_for_gather(self, earlier: Sequence[Stmt], s: Stmt) -> bool:
        """Whether a statement is the first to use a load that a check guards. The compiler cannot
        move such loads, so only a phase of their own puts those of all the items in flight."""
        if self.layout.items == 1 or contains(self.sweep.body, Alloc):
            return False
        guarded = dropwhile(lambda x: not isinstance(x, Check), earlier)
        loads = (x for x in guarded if isinstance(x, Load) and x not in self.kernel.registers)
        return any(load.result in s.free for load in loads)

    def _phase(
        self, statements: Sequence[Stmt], parts: Sequence[Scan | Fold], later: set[Binder]
    ) -> None:
        """Run statements on each item, then the scan or the folds that take their values."""
        thread, item, count = self._thread, self.places.item_name, self.layout.items
        if not statements and not parts:
            return
        waiting = {
            binder: self.out.name(f"{binder.name or 't'}_items")
            for s in statements
            for binder in s.binds
            if binder in later and not self._stays_visible(s)
        }
        for binder, name in waiting.items():
            self.out.line(f"{thread.type_of(binder)} {name}[{count}];")
        targets = {part: self._target(part) for part in parts}
        values = [value for part in parts for value in part.values]
        wanted = [var for s in (*statements, *parts) for var in s.free]
        may_stop = self.kernel.stops > self._stops  # In an earlier phase.
        with self.places.each(wanted, is_stoppable=may_stop, may_leave=_may_leave(statements)):
            thread.block(statements, [*values, *waiting])
            for binder, name in waiting.items():
                self.out.line(f"{name}[{item}] = {thread.spell(binder)};")
            for part, target in targets.items():
                self.out.span = part.span or self.sweep.span
                if isinstance(part, Fold) and part.operator.commutes:
                    thread.combine_into(target, self.combiners[part], part.values)
                else:
                    self.out.statement(
                        f"{target}[{item}] = {thread.packed(self.combiners[part], part.values)};"
                    )
        for binder, name in waiting.items():
            thread.rebind(binder, f"{name}[{item}]")
        for part, target in targets.items():
            self._collect(part, target)

    def _stays_visible(self, s: Stmt) -> bool:
        """A load from registers that nothing changes is spelled as those registers."""
        return (
            isinstance(s, Load) and s in self.kernel.registers and not self.kernel.registers[s][2]
        )

    def _target(self, part: Scan | Fold) -> str:
        """Where the items put their values."""
        combiner, hint = self.combiners[part], part.results[0].name
        if isinstance(part, Fold) and part.operator.commutes:
            # Summing each chunk apart keeps the error of a long sum near that of a pairwise one.
            if not is_float32_sum(part) or self.layout.is_whole or self.layout.items == 1:
                return self.totals[part]
            name = self.out.name(f"chunk_{self.totals[part]}")
            self.out.line(f"float {name} = {combiner.neutral};")
            return name
        name = self.out.name(f"{hint or ('scan' if isinstance(part, Scan) else 'fold')}_items")
        self.out.line(f"{combiner.ctype} {name}[{self.layout.items}];")
        self.out.line(f"fill({name}, {combiner.neutral});")
        return name

    def _collect(self, part: Scan | Fold, target: str) -> None:
        combiner = self.combiners[part]
        arguments = f"<{self.layout.width}>({self._group}, {target}, {combiner.function}"
        if isinstance(part, Scan):
            self.out.span = part.span or self.sweep.span
            self.out.statement(f"scan{arguments}, {combiner.typed_neutral}, {self.carries[part]});")
            self._thread.bind_total(part, combiner, f"{target}[{self.places.item_name}]")
        elif (total := self.totals[part]) != target:
            value = target if part.operator.commutes else f"reduce_in_order{arguments})"
            joined = (
                f"{total} + {value}"
                if part.operator.commutes
                else f"{combiner.function}({total}, {value})"
            )
            self.out.statement(f"{total} = {joined};")


def _may_leave(statements: Sequence[Stmt]) -> bool:
    block = Block(tuple(statements))
    return effects(block).checks or contains(block, Loop)
