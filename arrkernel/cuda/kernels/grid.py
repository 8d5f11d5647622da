"""Whole kernels: the grid as the outermost group.

Blocks cannot wait for each other, so what a group does with a barrier the grid does otherwise. Of
the blocks that share a sweep, the last to arrive combines their folds and runs what follows. A scan
looks back at the tiles before its own, which are known to have started.
"""

from collections.abc import Sequence
from dataclasses import replace

from arrkernel.cuda.kernels import layouts
from arrkernel.cuda.kernels.groups import THREAD, WARP, Group, Layout
from arrkernel.cuda.kernels.histograms import Private, privatise
from arrkernel.cuda.kernels.kernel import Job, Kernel
from arrkernel.cuda.kernels.layouts import Route
from arrkernel.cuda.kernels.pairs import TILE_THREADS, Tiling, all_pairs
from arrkernel.cuda.kernels.scalars import Combiner
from arrkernel.cuda.kernels.sizes import ceiling, power_of_two_above
from arrkernel.cuda.kernels.spreading import Spread
from arrkernel.cuda.kernels.stages import Stage, around
from arrkernel.cuda.kernels.surveys import (
    code_size,
    contains,
    has_loops,
    likely_repeats,
    own_sweeps,
    running_time,
)
from arrkernel.cuda.kernels.teamwork import GroupCode, team_count
from arrkernel.cuda.kernels.tiles import Tiles
from arrkernel.cuda.kernels.versions import ROW_BLOCK_THREADS, Version, group_within
from arrkernel.cuda.plan import KernelLaunch
from arrkernel.ir import (
    ONE,
    Accumulate,
    Alloc,
    Atom,
    Block,
    Fold,
    Scan,
    Stmt,
    Sweep,
    Var,
    effects,
    product,
)

_THREADS = 256
_RESIDENT_THREADS = 1024  # For each multiprocessor, in a kernel whose blocks stay to the end.
_MOST_BLOCKS = 2**24
_INSTRUCTIONS_PER_THREAD = 32

Totals = dict[Fold, tuple[Combiner, str]]


def one_block(job: Job, statements: Sequence[Stmt]) -> KernelLaunch:
    times = [running_time(sweep, job.sizes) for sweep in own_sweeps(statements)]
    points = max((likely_repeats(s, job.sizes) for s in own_sweeps(statements)), default=1)
    has_depth = any(contains(s.body, Sweep) for s in own_sweeps(statements))
    wanted = max(times, default=0) // _INSTRUCTIONS_PER_THREAD
    wanted = wanted if has_depth else min(max(wanted, points // 4), points)
    most = 1024 if code_size(Block(tuple(statements))) < 100 and wanted >= 2048 else 512
    threads = min(max(power_of_two_above(wanted), WARP), most)
    kernel = Kernel(job, statements, threads)
    GroupCode(kernel, Group(threads), "return").run(statements)
    why = f"the steps are small, so {threads} threads run all of them, with barriers for launches."
    return kernel.finish("one block", why, ONE)


class GridKernel:
    """`stage` is what the blocks that work together run: all of the kernel's work, or one row's if
    the version splits `rows`. Those blocks are the `parts` of a team."""

    def __init__(self, job: Job, stage: Stage, version: Version) -> None:
        self.job, self.sizes, self.version = job, job.sizes, version
        self.rows = stage.sweep if version.is_split else None
        self.prologue = stage.prologue if self.rows else ()
        self.stage = stage
        if self.rows:
            self.stage = around(self.rows, next(own_sweeps(self.rows.body.body)))
        self.private: Private | None = None
        if not (self.rows or version.tiling) and version.group.threads <= WARP:
            self.private = privatise(job, stage.sweep)
        statements = stage.statements
        if self.private:
            self.stage = replace(stage, sweep=self.private.sweep)
            own = (*self.private.before, self.private.sweep, *self.private.after)
            statements = (*stage.prologue, *own, *stage.epilogue)
        self.sweep = self.stage.sweep
        self.threads = self._threads()
        self.kernel = Kernel(job, statements, self.threads)
        self.out, self.code = self.kernel.out, self.kernel.scalars
        self.team = version.group if self.rows else Group(self.threads)
        self.block = GroupCode(self.kernel, self.team, "return")
        self.teams = team_count(self.kernel, self.rows, self.team) if self.rows else ONE
        self.parts = Var("parts", interval=(1, _MOST_BLOCKS))
        self.number, self.part, self.team_number = "blockIdx.x", "blockIdx.x", ""

    def _threads(self) -> int:
        group = self.version.group
        if self.private or group.threads > WARP:
            return self.private.threads if self.private else group.threads
        if self.version.tiling:
            return TILE_THREADS
        if group != THREAD:
            return ROW_BLOCK_THREADS
        if not has_loops(self.sweep.body):
            return _THREADS
        each = likely_repeats(self.sweep, self.sizes) // (2 * self.job.limits.multiprocessors)
        return min(max(power_of_two_above(each), 2 * WARP), ROW_BLOCK_THREADS)

    def launch(self) -> KernelLaunch:
        self.out.span = self.sweep.span
        self.block.run(self.prologue, Block(self.stage.statements).free)
        if self.sweep.scans:
            dispenser = self.kernel.scratch("dispenser", "unsigned long long", 8, zeroed=True)
            self.out.line(f"const Ticket ticket = take_ticket({dispenser});")
            self.number = self.part = "ticket.number"
        if self.rows is None:
            return self._work()
        self.part, self.team_number = self.out.name("part"), self.out.name("row")
        self.code.bind(self.parts, name := self.out.name("parts"))
        self.out.line(
            f"const int {self.team_number} = {self.number} / {name}, {self.part} = {self.number} % {name};"
        )
        with self.kernel.within(self.rows):
            self.block.enter(self.rows, self.team_number, "int")
            return self._work()

    def _count(self) -> str:
        return self.code(self.parts).text if self.rows else "gridDim.x"

    def _work(self) -> KernelLaunch:
        stage, private = self.stage, self.private
        later = [var for s in (self.sweep, *stage.epilogue) for var in s.free]
        self.block.run(stage.prologue, [*later, *later])
        stops = self.kernel.stops
        if private:
            self._define(private.copy, f"threadIdx.x % {private.copies}", private.copies > 1)
            self._define(private.turn, "blockIdx.y", private.passes > 1)
            self.kernel.parallel = [Var("block")]
            self.block.run(private.before, private.sweep.free)
            self.block.barriers.sync()
        self.out.gap()
        inner = self.version.group
        if self.rows:
            inner = group_within(self.job, self.sweep, self.team, self.job.limits.multiprocessors)
        self.spread: Spread | None = None
        if self.version.tiling:
            totals, units = self._tile(self.version.tiling)
        else:
            totals, units = self._spread() if inner == THREAD else self._deal(inner)
        if private:
            self.block.barriers.sync()
            self.block.run(private.after)
            self.kernel.parallel = []
        parts = self._parts(units)
        if totals or stage.epilogue:
            self.out.gap()
            self._finish(totals, parts, may_have_failed=self.kernel.stops > stops)
        if self.rows:
            self.out.top.append(
                f"const int {self.code(self.parts)} = {self.kernel.host(parts, 'blocks_a_row')};"
            )
        kind, why = self._described(inner)
        return self.kernel.finish(kind, why, self.teams * parts, private.passes if private else 1)

    def _define(self, var: Var, text: str, is_used: bool) -> None:
        if is_used:
            self.block.define(var, text)

    # Sharing the sweep

    @property
    def _stays(self) -> bool:
        """Whether blocks should be few and each do much, for what each must do at its end."""
        has_ending = self.sweep.folds or self.stage.epilogue or contains(self.sweep, Accumulate)
        return bool(has_ending) and not self.sweep.scans

    @property
    def _resident_blocks(self) -> int:
        if self.private:
            return self.private.blocks
        is_light = self.version.group == THREAD and not has_loops(self.sweep.body)
        waves = 1 if self.rows or is_light else 8  # Short waves even out uneven work.
        return self.job.limits.multiprocessors * ceiling(_RESIDENT_THREADS, self.threads) * waves

    def _parts(self, units: Atom) -> Atom:
        """How many blocks share a sweep that could keep `units` of them busy."""
        sizes = self.sizes
        if not self.sweep.scans:
            most = self._resident_blocks if self._stays else _MOST_BLOCKS
            if (affordable := self.kernel.most_blocks()) is not None:
                most = min(affordable, self._resident_blocks)
            if self._loops:
                units = sizes.compute(
                    "min", units, sizes.compute("quot", most, sizes.compute("max", self.teams, 1))
                )
        return sizes.compute("max", units, 1)

    def _deal(self, inner: Group) -> tuple[Totals, Atom]:
        teams = self.threads // inner.threads
        self._loops = True
        total = team_count(self.kernel, self.sweep, inner)
        part = self.part if self.sizes.is_narrow(total) else f"(long long){self.part}"
        rank = f"{part} * {teams} + threadIdx.x / {inner.threads}" if teams > 1 else part
        count = self._count() + f" * {teams}" * (teams > 1)
        return self.block.deal(self.sweep, inner, rank, count), self.sizes.chunks(total, teams)

    def _tile(self, tiling: Tiling) -> tuple[Totals, Atom]:
        pairs = all_pairs(self.job, self.sweep)
        assert pairs is not None
        tiles, totals = Tiles(self.block, pairs, tiling), self.block.start_totals(self.sweep)
        self._loops, name = True, self.out.name("tile")
        ctype, end = self.code.type_of(tiles.count), self.kernel.host(tiles.count, "tiles").text
        with (
            self.out.loop(ctype, name, self.part, end, self._count()),
            self.kernel.within(self.sweep),
        ):
            tiles.emit(name, totals)
        self.block.reduce_totals(totals)
        return totals, tiles.count

    def _spread(self) -> tuple[Totals, Atom]:
        sweep, kernel, out = self.sweep, self.kernel, self.out
        each = layouts.survey(kernel, sweep)
        sharers = self.job.limits.multiprocessors * (1 if self._stays or sweep.scans else 2)
        sharers = ceiling(sharers, max(self.sizes.estimate(self.teams), 1))
        layout = layouts.planar_layout(kernel, each, self.team, sharers)
        layout = layout or layouts.chunked_layout(kernel, each, self.team, sharers)
        spread = self.spread = Spread(self.block, each, layout, idle=self.block.idle)
        chunks, ctype = spread.places.chunks(), spread.places.index_type
        spread.open(lambda scan, combiner: self._look_back(combiner, chunks))
        scale = "" if layout.across else f" * {layout.chunk}"
        first = (self.part if ctype == "int" else f"({ctype}){self.part}") + scale
        needs_scratch = contains(sweep, Alloc) and has_loops(sweep.body)
        self._loops = self._stays or (needs_scratch and not sweep.scans)
        if not self._loops and (not layout.across or chunks.interval[0] > 0):
            spread.chunk(first)
        else:
            start, step = out.name("chunk" if layout.across else "start"), self._count() + scale
            end = kernel.host(chunks if layout.across else product(sweep.extents), "chunks").text
            if not all(fold.operator.commutes for fold in sweep.folds):
                first, end = self.block.neighbours(
                    self.part, self._count(), end, ctype, layout.chunk
                )
                step = str(layout.chunk)
            with out.loop(ctype, start, first, end, step):
                spread.chunk(start)
        if self._totals_are_scanned():
            spread.totals.clear()
        spread.close()
        return {fold: (spread.combiners[fold], t) for fold, t in spread.totals.items()}, chunks

    def _look_back(self, combiner: Combiner, chunks: Atom) -> str:
        tiles = self.teams * self.sizes.compute("max", chunks, 1) * self.team.stride
        states = self.kernel.scratch(
            "tile_states", "unsigned long long", tiles * 8 * ceiling(combiner.nbytes, 4), True
        )
        name = self.out.name("look_back")
        self.out.line(
            f"LookBack<{combiner.ctype}> {name} = {{{states}, ticket, (int){self.part}, {combiner.neutral}}};"
        )
        return name

    # Finishing

    def _scan_like(self, fold: Fold) -> Scan | None:
        same = (
            s for s in self.sweep.scans if (s.operator, s.values) == (fold.operator, fold.values)
        )
        return next(same, None)

    def _totals_are_scanned(self) -> bool:
        """Whether the last tile of a scan already knows all that the epilogue needs."""
        earlier = effects(Block((*self.prologue, *self.stage.prologue, self.sweep)))
        later, closure = effects(Block(self.stage.epilogue)), self.kernel.storage.aliases.closure
        return (
            bool(self.sweep.scans)
            and all(map(self._scan_like, self.sweep.folds))
            and not (effects(self.sweep).checks or has_loops(self.sweep.body))
            and closure(later.writes).isdisjoint(earlier.reads | earlier.writes)
            and closure(later.reads).isdisjoint(earlier.writes)
        )

    def _finish(self, totals: Totals, parts: Atom, may_have_failed: bool) -> None:
        kernel, out, block = self.kernel, self.out, self.block
        out.span = self.sweep.span
        if self.spread and self._totals_are_scanned():
            out.line(
                f"if ({self.part} != {self._count()} - 1) return;  // The last tile has the totals."
            )
            for fold in self.sweep.folds:
                scan = self._scan_like(fold)
                assert scan is not None
                block.bind_total(
                    fold, self.spread.combiners[scan], f"{self.spread.carries[scan]}.total"
                )
        else:
            stops = kernel.stops
            join_blocks(self, totals, parts)
            if may_have_failed or kernel.stops > stops:
                out.line(f"if ({block.anyone('*(volatile int*)status != 0')}) return;")
        block.run(self.stage.epilogue)

    def _described(self, inner: Group) -> tuple[str, str]:
        sweep, threads = self.sweep, self.threads
        points = likely_repeats(sweep, self.sizes)
        if self.rows:
            rows = likely_repeats(self.rows, self.sizes)
            joined = "looking back at each other" if sweep.scans else "joined by the last to finish"
            if self.team.stride > 1:
                return "split columns", (
                    f"{rows} columns of {points} are too few to fill the device, so a block takes part"
                    f" of {self.team.stride} neighbouring ones, and blocks are {joined}."
                )
            return "split rows", (
                f"{rows} rows of {points} are too few to fill the device, so each gets many blocks, {joined}."
            )
        if self.private:
            where = (
                f"{self.private.passes} passes over"
                if self.private.passes > 1
                else f"{self.private.copies} copies of"
            )
            return (
                "histogram",
                f"each block makes {where} the bins in shared memory, since it updates each often.",
            )
        if tiling := self.version.tiling:
            return "tiles", (
                f"many points share each load of the fold, so a block brings {tiling.depth} steps at a"
                f" time into shared memory, and a thread keeps {tiling.rows} by {tiling.columns} totals."
            )
        if self.spread is None:
            longest = max(likely_repeats(s, self.sizes) for s in own_sweeps(sweep.body.body))
            if inner.stride > 1:
                return "columns", (
                    f"{inner.size} threads share each column of {longest}, beside {inner.stride - 1}"
                    " neighbours, so that accesses are coalesced across columns."
                )
            kind = "block rows" if inner.size > WARP else "warp rows"
            return (
                kind,
                f"{inner.size} threads share each of {points} rows of {longest}, which keeps accesses coalesced and the device full.",
            )
        how = _items(self.spread.layout, self.spread)
        if sweep.scans:
            return (
                "scan",
                f"one pass: each block scans a tile and looks back for its prefix; {how}.",
            )
        if Route.STAGED in self.spread.routes.values() and any(
            w.width > 1 for w in self.spread.routes
        ):
            return (
                "short rows",
                f"a thread takes whole rows, staged through shared memory so that accesses stay coalesced; {how}.",
            )
        if any(own_sweeps(sweep.body.body)):
            return (
                "thread rows",
                f"each of {points} threads runs a row by itself, which is coalesced or in cache.",
            )
        if sweep.folds:
            order = "" if all(fold.operator.commutes for fold in sweep.folds) else ", in order,"
            return (
                "reduce",
                f"one launch: blocks of {threads} reduce{order} and the last to finish joins them; {how}.",
            )
        if contains(sweep, Accumulate):
            return (
                "global histogram",
                f"bins are too many for their updates to be copied, so threads update them in place; {how}.",
            )
        return "map", f"the points are independent; {how}."


def _items(layout: Layout, spread: Spread) -> str:
    items = f"{layout.items} item{'s' * (layout.items > 1)} a thread"
    return items + f", in vectors of {layout.width}" * (layout.width > 1)


def join_blocks(grid: GridKernel, totals: Totals, parts: Atom) -> None:
    """Leave only the last block of each team, with the totals of all of them."""
    kernel, out, block, team = grid.kernel, grid.out, grid.block, grid.team
    slot = (
        f"{grid.number} * {team.stride} + {block.name}.column()" if team.stride > 1 else grid.number
    )
    partials = {}
    for fold, (combiner, total) in totals.items():
        nbytes = grid.teams * parts * team.stride * combiner.nbytes
        partials[fold] = kernel.scratch(f"{total}_partials", combiner.ctype, nbytes)
        out.line(f"if ({block.name}.rank() == 0) {partials[fold]}[{slot}] = {total};")
    arrivals = kernel.scratch("arrivals", "unsigned", 4 * grid.teams, zeroed=True)
    count = grid._count()
    everyone = count + " * gridDim.y" * bool(grid.private and grid.private.passes > 1)
    own = f" + {grid.team_number}" * bool(grid.rows)
    out.line(f"if (!is_last_block({arrivals}{own}, {everyone})) return;")
    block.barriers.passed()
    for fold, (combiner, total) in totals.items():
        first = (
            partials[fold]
            + own
            + (f" * {count}" + f" * {team.stride}" * (team.stride > 1)) * bool(grid.rows)
        )
        operands = f"{block.name}, {first}, {count}, {combiner.function}, {combiner.typed_neutral}"
        out.statement(f"{total} = reduce_partials({operands});")
        block.bind_total(fold, combiner, total)
