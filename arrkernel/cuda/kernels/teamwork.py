"""Statements as a group of threads runs them: the intra-group lowering.

Every thread of the group computes the same scalars and takes the same branches. The first thread
does the single stores. The group shares the sweeps, and meets at a barrier where one thread is
about to use what another has touched.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from arrkernel.cuda.kernels import layouts
from arrkernel.cuda.kernels.barriers import LEADER, Barriers, Touch
from arrkernel.cuda.kernels.groups import THREAD, Group, Layout
from arrkernel.cuda.kernels.kernel import Kernel
from arrkernel.cuda.kernels.layouts import Route, Survey
from arrkernel.cuda.kernels.places import unflatten
from arrkernel.cuda.kernels.scalars import Code, Combiner, c_type
from arrkernel.cuda.kernels.sizes import ceiling
from arrkernel.cuda.kernels.spreading import Spread
from arrkernel.cuda.kernels.statements import ThreadCode
from arrkernel.cuda.kernels.surveys import (
    accesses,
    arrays_of,
    bound_inside,
    contains,
    own_sweeps,
)
from arrkernel.cuda.kernels.versions import group_within
from arrkernel.cuda.kernels.windows import Window
from arrkernel.ir import (
    Alloc,
    Array,
    Atom,
    Block,
    Const,
    Fold,
    If,
    Load,
    Loop,
    Op,
    Stmt,
    Store,
    Sweep,
    Value,
    Var,
    effects,
    product,
    variables_of,
    walk,
)

Totals = dict[Fold, tuple[Combiner, str]]  # The variable that holds each.

_AXES: list[Var] = [Var("axis") for _ in range(64)]


def _anonymous(sweep: Sweep, offset: Atom) -> Atom:
    """An offset in terms that sweeps of the same extents share."""
    return offset.substitute(dict(zip(sweep.indices, _AXES)))


class GroupCode(ThreadCode):
    """`idle` is the flag of a group whose column is past the last. It must still keep in step."""

    def __init__(self, kernel: Kernel, group: Group, escape: str) -> None:
        super().__init__(kernel, escape)
        self.group, self.name = group, kernel.group(group)
        self.idle = ""
        self.barriers = Barriers(kernel.storage, lambda: self.out.line(f"{self.name}.sync();"))
        self._surveys: dict[Sweep, Survey] = {}
        self._whole: dict[Sweep, Layout] = {}
        self._uses: Counter[Hashable] = Counter()  # How many sweeps have each window.
        self._in_registers: dict[Array, int] = {}  # With how many elements each thread has.
        self._held: dict[Hashable, tuple[Array, str]] = {}  # Windows that registers still hold.

    def run(
        self, statements: Sequence[Stmt], keep: Iterable[Value] = (), inlines: bool = True
    ) -> None:
        """Emit the group's statements, after laying out their sweeps to suit each other.
        `keep` is used later: once each if `inlines`, and else any number of times."""
        alike: dict[tuple[Atom, ...], list[Survey]] = {}
        for sweep in own_sweeps(statements):
            if group_within(self.kernel.job, sweep, self.group) == THREAD:
                self._surveys[sweep] = layouts.survey(self.kernel, sweep)
                alike.setdefault(sweep.extents, []).append(self._surveys[sweep])
        for surveys in alike.values():
            if layout := layouts.whole_layout(self.kernel, surveys, self.group):
                self._whole.update((each.sweep, layout) for each in surveys)
        keep = list(keep)
        self._find_register_arrays(Block(tuple(statements)), keep)
        self.block(statements, keep if inlines else keep + keep)

    def _find_register_arrays(self, block: Block, keep: list[Value]) -> None:
        """Those of which every access is to the same window of sweeps that one chunk covers."""
        strangers = Counter(array for access in accesses(block) for array in arrays_of(access))
        strangers.update(array for array in keep if isinstance(array, Array))
        keys: dict[Array, dict[Hashable, int]] = {}
        for sweep in own_sweeps(block.body):
            for window in self._surveys[sweep].windows.found if sweep in self._whole else ():
                layout = self._whole[sweep]
                self._uses[self._key(sweep, window)] += 1
                is_steady = set(window.start.variables) <= {
                    *sweep.indices,
                    *variables_of(window.array),
                }
                way = layouts.route(self.kernel, sweep, window, self.group, layout.width)
                if is_steady and way != Route.NONE:
                    strangers[window.array] -= len(window.places)
                    count = layout.items * window.width
                    keys.setdefault(window.array, {})[self._key(sweep, window)] = count
        for array in (s.array for s in walk(block) if isinstance(s, Alloc)):
            is_alone = array not in self.kernel.storage.origins.passed_on
            if is_alone and not strangers[array] and len(keys.get(array, ())) == 1:
                (self._in_registers[array],) = keys[array].values()

    def _key(self, sweep: Sweep, window: Window) -> Hashable:
        return (
            window.array,
            sweep.extents,
            self._whole[sweep],
            _anonymous(sweep, window.start),
            window.width,
        )

    # Scalar statements

    def block(self, statements: Sequence[Stmt], keep: Iterable[Value] = ()) -> None:
        if self.group.stride == 1:
            super().block(statements, keep)
            return
        keep = list(keep)
        run: list[Stmt] = []
        for n, s in enumerate(statements):
            is_quiet = not isinstance(s, Sweep | Alloc) and not effects(s).writes
            run += [s] * is_quiet
            if not is_quiet or n + 1 == len(statements):
                later = {var for rest in statements[n + is_quiet :] for var in rest.free}
                later.update(var for value in keep for var in variables_of(value))
                self._unless_idle(run, [v for quiet in run for v in quiet.binds if v in later])
                run = []
            if not is_quiet:
                super().block([s])

    def _unless_idle(self, statements: Sequence[Stmt], results: Sequence[Value]) -> None:
        is_harmless = all(isinstance(s, Op) and s.op not in ("quot", "rem") for s in statements)
        if is_harmless or (not self.idle and all(isinstance(s, Op | Load) for s in statements)):
            super().block(statements, [*results, *results])
            return
        self.barriers.before(_touches(Block(tuple(statements)), None))
        binders = [result for result in results if isinstance(result, Var | Array)]
        names = self.declare(binders)
        self._alone(
            f"!{self.idle}" if self.idle else "true",
            Block(tuple(statements), tuple(results)),
            names,
        )
        for binder, name in zip(binders, names):
            self.rebind(binder, name)

    def _alone(self, condition: str, block: Block, names: Sequence[str] = ()) -> None:
        """Have some threads run a block, each by itself."""
        stops, thread = self.kernel.stops, ThreadCode(self.kernel, "break")
        may_stop = effects(block).checks or contains(block, Loop)
        opening, closing = (" do", "} while (false);") if may_stop else ("", "}")
        with self.out.scope(f"if ({condition}){opening}", closing):
            thread.block(block.body, block.results)
            thread.assign(names, block.results)
        self._vote(stops)

    def _vote(self, stops: int) -> None:
        """If any thread has stopped, all leave together."""
        if self.kernel.stops > stops:
            self.out.line(f"if ((stopped = {self.anyone('stopped')})) {self.escape};")
            self._met()

    def _met(self) -> None:
        if self.group.warps > 1:
            self.barriers.passed()

    def anyone(self, flag: str) -> str:
        return f"{self.name}.any({flag})"

    def statement(self, s: Stmt) -> None:
        gives_array = any(isinstance(binder, Array) for binder in s.binds)
        if effects(s).writes and not (gives_array or contains(s, Sweep, Alloc)):
            self._by_leader(s)
            return
        if isinstance(s, Load):
            self.barriers.before(_touches(s, None))
        super().statement(s)

    def _by_leader(self, s: Stmt) -> None:
        """Scalar code that writes is for one thread, which tells the others its results."""
        self.barriers.before(_touches(s, LEADER))
        self._forget(effects(s).writes)
        leader = f"{self.name}.rank() == 0" + f" && !{self.idle}" * bool(self.idle)
        if isinstance(s, Store):
            self.store(s, f"if ({leader}) ")
            return
        names = self.declare(s.binds)
        self._alone(leader, Block((s,), s.binds), names)
        for binder, name in zip(s.binds, names):
            self.kernel.exchanges(self.group, binder.dtype.itemsize)
            self.out.line(f"{name} = from_leader({self.name}, {name});")
            self.rebind(binder, name)

    def _forget(self, written: Iterable[Array]) -> None:
        stale = self.kernel.storage.aliases.closure(written)
        self._held = {key: held for key, held in self._held.items() if held[0] not in stale}

    # Memory

    def allocate(self, array: Array) -> None:
        if array in self._in_registers:
            name = self.kernel.pointers[array] = self.out.name(f"{array.name or 'temporary'}_items")
            self.out.line(f"{c_type(array.dtype)} {name}[{self._in_registers[array]}];")
        else:
            super().allocate(array)

    def reserve(self, array: Array, step: int, copies: int) -> tuple[Atom, str]:
        kernel, arena = self.kernel, self.kernel.arena(self.group)
        most = kernel.job.limits.shared_per_block // array.dtype.itemsize
        if (count := kernel.sizes.capacity(array.size, most)) is not None:
            size = ceiling(max(count, 1), step) * step
            offset = kernel.storage.place(array, size * copies * array.dtype.itemsize, arena)
            if offset is not None:
                start = f"({arena.name} + {offset})" if offset else arena.name
                return Const(size), f"({c_type(array.dtype)}*){start}"
        return self.spill(array, step, copies)

    # Control flow

    @contextmanager
    def trip(self, s: Loop) -> Iterator[None]:
        self._forget(effects(s).writes)
        held = dict(self._held)
        with super().trip(s), self.barriers.loop(bound_inside(s)):
            yield
        self._held = held

    def arms(self, s: If, names: Sequence[str]) -> None:
        held, entering = self._held, self.barriers.pending
        leaving = set(entering) if not (s.otherwise.body or names) else set()
        for opening, block in ((f"if ({self.code(s.condition)})", s.then), ("else", s.otherwise)):
            if block is s.then or block.body or names:
                self._held, self.barriers.pending = dict(held), set(entering)
                self.arm(opening, block, names)
                leaving |= self.barriers.pending
        self._held, self.barriers.pending = held, leaving
        self._forget(effects(s).writes)

    # Sweeps

    def sweep(self, s: Sweep) -> None:
        stops = self.kernel.stops
        self.out.gap()
        if s in self._surveys:
            totals = self._spread(s)
        else:
            self.barriers.before(self._outside(s, _touches(s, None)))
            self._forget(effects(s).writes)
            inner = group_within(self.kernel.job, s, self.group)
            rank = f"{self.name}.rank() / {inner.threads}"
            totals = self.deal(s, inner, rank, str(self.group.size // inner.threads))
        for fold, (combiner, total) in totals.items():
            self.bind_total(fold, combiner, total)
        self._vote(stops)

    def _outside(self, sweep: Sweep, touches: Iterable[Touch]) -> Iterator[Touch]:
        own = {s.array for s in walk(sweep) if isinstance(s, Alloc)} | set(self._in_registers)
        return (
            touch for touch in touches if not self.kernel.storage.origins.of(touch.array) <= own
        )

    def _spread(self, s: Sweep) -> Totals:
        each = self._surveys[s]
        layout = self._whole.get(s) or layouts.chunked_layout(self.kernel, each, self.group)
        keys = {window: self._key(s, window) for window in each.windows.found if layout.is_whole}
        held = {window: self._held[key][1] for window, key in keys.items() if key in self._held}
        held |= {w: self.kernel.pointers[w.array] for w in keys if w.array in self._in_registers}
        reused = [window for window, key in keys.items() if self._uses[key] > 1]
        spread = Spread(self, each, layout, held, reused, self.idle)
        spread.unstored = set(self._in_registers)
        self.barriers.before(self._outside(s, self._spread_touches(spread)))
        spread.open()
        if layout.is_whole:
            spread.chunk()
        else:
            start, end = self.out.name("start"), self.code(product(s.extents)).text
            with self.out.loop(
                spread.places.index_type, start, "0", end, str(layout.chunk), "unroll 1"
            ):
                spread.chunk(start)
        spread.close()
        if any(fold.operator.commutes for fold in s.folds):
            self._met()
        self._forget(effects(s).writes)
        written = self.kernel.storage.aliases.closure(effects(s).writes)
        for window, key in keys.items():
            if window in spread.routes and (window.is_stored or window.array not in written):
                self._held[key] = window.array, held[window]
        return {fold: (spread.combiners[fold], spread.totals[fold]) for fold in s.folds}

    def _spread_touches(self, spread: Spread) -> Iterator[Touch]:
        sweep = spread.sweep
        housed: set[Stmt] = set()
        for window in self._surveys[sweep].windows.found:
            way = spread.routes.get(window)
            housed.update(use.access for use in window.places)
            if window.is_stored or window not in spread.held:
                start = _anonymous(sweep, window.start)
                owner = (spread.layout, sweep.extents, start, window.width)
                variables = frozenset(v for atom in (start, *sweep.extents) for v in atom.variables)
                yield Touch(
                    window.array, window.is_stored, way != Route.STAGED and owner, variables
                )
        yield from (
            touch
            for access in accesses(sweep)
            if access not in housed
            for touch in _touches(access, None)
        )

    def deal(self, s: Sweep, inner: Group, rank: str, count: str) -> Totals:
        """Give each point of a sweep to a smaller group. This one is number `rank` of `count`
        teams. Afterwards, all of this group's threads have the totals of the points that it had."""
        totals = self.start_totals(s)
        row = GroupCode(self.kernel, inner, "break")
        teams = team_count(self.kernel, s, inner)
        ctype, end = self.code.type_of(self.kernel.sizes.bound(teams)), self.code(teams).text
        start, step = rank, count
        if not all(fold.operator.commutes for fold in s.folds):  # Each takes neighbouring points.
            (start, end), step = self.neighbours(rank, count, end, ctype), "1"
        is_plain = len(s.indices) == 1 and inner.stride == 1
        name = self.out.index_name(s.indices[0].name) if is_plain else self.out.name("row")
        with self.out.loop(ctype, name, start, end, step), self.kernel.within(s):
            row.enter(s, name, ctype)
            row.run(s.body.body, [value for fold in s.folds for value in fold.values])
            for fold, (combiner, total) in totals.items():
                with self.out.scope(f"if (!{row.idle})") if row.idle else nullcontext():
                    self.combine_into(total, combiner, fold.values)
            own = {inside.array for inside in walk(s) if isinstance(inside, Alloc)}
            row.barriers.sync_if(
                lambda array: not own.isdisjoint(self.kernel.storage.origins.of(array))
            )
        for combiner, total in totals.values():
            self.out.line(f"if ({row.name}.rank() > 0) {total} = {combiner.neutral};")
        self.reduce_totals(totals)
        return totals

    def start_totals(self, s: Sweep) -> Totals:
        combiners = {fold: self.combiner(fold.operator, fold.results[0]) for fold in s.folds}
        return {fold: (each, self.start_total(fold, each)) for fold, each in combiners.items()}

    def reduce_totals(self, totals: Totals) -> None:
        for combiner, total in totals.values():
            self.kernel.exchanges(self.group, combiner.nbytes)
            self.out.statement(f"{total} = reduce({self.name}, {total}, {combiner.function});")

    def neighbours(
        self, rank: str, count: str, end: str, ctype: str, unit: int = 1
    ) -> tuple[str, str]:
        """The bounds of the `rank`th of `count` ranges of whole units that cover `0 .. end`."""
        name = self.out.name("own")
        self.out.line(f"const auto {name} = share_of<{ctype}>({end}, {rank}, {count}, {unit});")
        return f"{name}.start", f"{name}.end"

    def enter(self, s: Sweep, team: str, ctype: str) -> None:
        """Define the indices of this group's point of a sweep, given the number of its team."""
        stride = self.group.stride
        if stride == 1 and len(s.indices) == 1:
            self.code.codes[s.indices[0]] = Code(team, is_narrow=ctype == "int")
        elif stride == 1:
            unflatten(self, s.indices, s.extents, team, s.indices)
        else:
            across = self.kernel.sizes.chunks(s.extents[-1], stride)
            tile = Var("tile")
            self.kernel.sizes.limit(tile, across)
            unflatten(
                self, (*s.indices[:-1], tile), (*s.extents[:-1], across), team, (*s.indices, tile)
            )
            column = self.out.index_name(s.indices[-1].name)
            place = f"{self.code(tile * stride)} + {self.name}.column()"
            self.out.line(f"const {self.code.type_of(s.indices[-1])} {column} = {place};")
            self.code.bind(s.indices[-1], column)
            if not (isinstance(s.extents[-1], Const) and s.extents[-1].value % stride == 0):
                self.idle = self.out.name("idle")
                self.out.line(f"const bool {self.idle} = {column} >= {self.code(s.extents[-1])};")


def team_count(kernel: Kernel, sweep: Sweep, group: Group) -> Atom:
    """How many teams of such groups take one point a group."""
    if group.stride == 1:
        return product(sweep.extents)
    return product(sweep.extents[:-1]) * kernel.sizes.chunks(sweep.extents[-1], group.stride)


def _touches(node: Stmt | Block, owner: Hashable) -> Iterator[Touch]:
    for access in accesses(node):
        yield from (Touch(a, not isinstance(access, Load), owner) for a in arrays_of(access))
