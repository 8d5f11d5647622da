"""Whole kernels: the grid as the outermost group."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from arrkernel.cuda.kernels import layouts, reasons
from arrkernel.cuda.kernels.costs import ROW_BLOCK_THREADS
from arrkernel.cuda.kernels.groups import THREAD, WARP, Group
from arrkernel.cuda.kernels.histograms import Private, privatise
from arrkernel.cuda.kernels.joining import Crew
from arrkernel.cuda.kernels.kernel import Job, Kernel
from arrkernel.cuda.kernels.pairs import TILE_THREADS, Tiling, all_pairs
from arrkernel.cuda.kernels.sizes import LONGEST_STEP, ceiling, power_of_two_above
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
from arrkernel.cuda.kernels.teamwork import GroupCode, Totals, team_count
from arrkernel.cuda.kernels.tiles import Tiles
from arrkernel.cuda.kernels.versions import Version, group_within
from arrkernel.cuda.plan import KernelLaunch
from arrkernel.ir import (
    ONE,
    Accumulate,
    Alloc,
    Atom,
    Block,
    Scan,
    Stmt,
    Sweep,
    Var,
    effects,
)

_THREADS = 256
_RESIDENT_THREADS = 1024  # For each multiprocessor, in a kernel whose blocks stay to the end.
_WAVES = 8  # Of such blocks, where their work may be uneven.
_INSTRUCTIONS_PER_THREAD = 32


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
    return kernel.finish(*reasons.for_one_block(threads), ONE)


class GridKernel:
    """`stage` is what the blocks that work together run: all of the kernel's work, or one row's if
    the version splits `rows`."""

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
        self.crew = Crew(self.block)
        self._spreading: Spread | None = None
        self._has_turns = True  # Whether a block goes on to more work when its first is done.

    def _threads(self) -> int:
        group = self.version.group
        if self.private or group.threads > WARP:
            return self.private.threads if self.private else group.threads
        if self.version.tiling:
            return TILE_THREADS
        if group != THREAD:
            return ROW_BLOCK_THREADS
        if not has_loops(self.sweep.body):  # Whole rows take more registers and shared memory.
            return ROW_BLOCK_THREADS if contains(self.sweep.body, Sweep) else _THREADS
        each = likely_repeats(self.sweep, self.sizes) // (2 * self.job.limits.multiprocessors)
        return min(max(power_of_two_above(each), 2 * WARP), ROW_BLOCK_THREADS)

    def launch(self) -> KernelLaunch:
        self.out.span = self.sweep.span
        self.block.run(self.prologue, Block(self.stage.statements).free, inlines=False)
        if self.sweep.scans:
            self.crew.draw_ticket()
        if self.rows is None:
            return self._work()
        self.crew.split(team_count(self.kernel, self.rows, self.team))
        with self.kernel.within(self.rows):
            self.block.enter(self.rows, self.crew.row, "int")
            return self._work()

    def _work(self) -> KernelLaunch:
        stage, private = self.stage, self.private
        self.block.run(stage.prologue, Block((self.sweep, *stage.epilogue)).free, inlines=False)
        stops = self.kernel.stops
        with self._sub_histograms(private) if private else nullcontext():
            self.out.gap()
            totals, units, reason = self._share()
        parts, passes = self._parts(units), private.passes if private else 1
        if totals or stage.epilogue:
            self.out.gap()
            self.out.span = self.sweep.span
            if not self._take_scanned_totals():
                self.crew.keep_last_block(totals, parts, passes)
                if self.kernel.stops > stops:
                    self.out.line(f"if ({self.block.anyone('*(volatile int*)status')}) return;")
            self.block.run(stage.epilogue)
        if self.rows:
            reason = reasons.for_split(self.rows, self.sweep, self.team, self.sizes)
        reason = reasons.for_histogram(private) if private else reason
        return self.kernel.finish(*reason, self.crew.crews * parts, passes)

    @contextmanager
    def _sub_histograms(self, private: Private) -> Iterator[None]:
        if private.copies > 1:
            self.block.define(private.copy, f"threadIdx.x % {private.copies}")
        if private.passes > 1:
            self.block.define(private.turn, "blockIdx.y")
        self.kernel.parallel = [Var("block")]  # Blocks contend for the real bins.
        self.block.run(private.before, private.sweep.free)
        self.block.barriers.sync()
        yield
        self.block.barriers.sync()
        self.block.run(private.after)
        self.kernel.parallel = []

    # How many blocks

    @property
    def _stays(self) -> bool:
        """Whether blocks should be few and each do much, for what each must do at its end."""
        has_ending = self.sweep.folds or self.stage.epilogue or contains(self.sweep, Accumulate)
        return bool(has_ending) and not self.sweep.scans

    def _resident_blocks(self) -> int:
        if self.private:
            return self.private.blocks
        is_even = self.rows or (self.version.group == THREAD and not has_loops(self.sweep.body))
        each = ceiling(_RESIDENT_THREADS, self.threads) * (1 if is_even else _WAVES)
        return self.job.limits.multiprocessors * each

    def _parts(self, units: Atom) -> Atom:
        """How many blocks share a sweep that could keep `units` of them busy."""
        sizes = self.sizes
        if self._has_turns:
            most = self._resident_blocks() if self._stays else LONGEST_STEP // self.threads
            if (affordable := self.kernel.most_blocks()) is not None:
                most = min(affordable, self._resident_blocks())
            each = sizes.compute("quot", most, sizes.compute("max", self.crew.crews, 1))
            units = sizes.compute("min", units, each)
        return sizes.compute("max", units, 1)

    # Sharing the sweep. Each way gives the block's totals, and how many blocks it could keep busy.

    def _share(self) -> tuple[Totals, Atom, reasons.Reason]:
        if tiling := self.version.tiling:
            return *self._tile(tiling), reasons.for_tiles(tiling)
        inner = self.version.group
        if self.rows:
            inner = group_within(self.job, self.sweep, self.team, self.job.limits.multiprocessors)
        if inner != THREAD:
            return *self._deal(inner), reasons.for_rows(self.sweep, inner, self.sizes)
        each = layouts.survey(self.kernel, self.sweep)
        sharers = self.job.limits.multiprocessors * (1 if self._stays or self.sweep.scans else 2)
        sharers = ceiling(sharers, max(self.sizes.estimate(self.crew.crews), 1))
        layout = layouts.planar_layout(self.kernel, each, self.team, sharers)
        layout = layout or layouts.chunked_layout(self.kernel, each, self.team, sharers)
        spread = self._spreading = Spread(self.block, each, layout, idle=self.block.idle)
        return *self._spread(spread), reasons.for_points(spread)

    def _deal(self, inner: Group) -> tuple[Totals, Atom]:
        teams, total = self.threads // inner.threads, team_count(self.kernel, self.sweep, inner)
        rank, count = (
            "(long long)" * (not self.sizes.is_narrow(total)) + self.crew.part,
            self.crew.count,
        )
        if teams > 1:
            rank, count = f"{rank} * {teams} + threadIdx.x / {inner.threads}", f"{count} * {teams}"
        return self.block.deal(self.sweep, inner, rank, count), self.sizes.chunks(total, teams)

    def _tile(self, tiling: Tiling) -> tuple[Totals, Atom]:
        pairs = all_pairs(self.job, self.sweep)
        assert pairs is not None
        tiles, totals = Tiles(self.block, pairs, tiling), self.block.start_totals(self.sweep)
        name, end = self.out.name("tile"), self.kernel.host(tiles.count, "tiles").text
        turns = self.out.loop(
            self.code.type_of(tiles.count), name, self.crew.part, end, self.crew.count
        )
        with turns, self.kernel.within(self.sweep):
            tiles.emit(name, totals)
        self.block.reduce_totals(totals)
        return totals, tiles.count

    def _spread(self, spread: Spread) -> tuple[Totals, Atom]:
        sweep, layout, crew = self.sweep, spread.layout, self.crew
        chunks, ctype = spread.places.chunks(), spread.places.index_type
        spread.open(lambda scan, combiner: crew.look_back(combiner, chunks))
        scale = "" if layout.across else f" * {layout.chunk}"
        first, step = "(long long)" * (ctype != "int") + crew.part + scale, crew.count + scale
        may_need_scratch = contains(sweep, Alloc) and has_loops(sweep.body) and not sweep.scans
        self._has_turns = self._stays or may_need_scratch
        if self._has_turns or (layout.across and chunks.interval[0] <= 0):
            start = self.out.name("chunk" if layout.across else "start")
            end = self.kernel.host(chunks if layout.across else spread.places.points, "chunks").text
            if not all(fold.operator.commutes for fold in sweep.folds):
                first, end = self.block.neighbours(crew.part, crew.count, end, ctype, layout.chunk)
                step = str(layout.chunk)
            with self.out.loop(ctype, start, first, end, step, "unroll 1"):
                spread.chunk(start)
        else:
            spread.chunk(first)
        if self._scans_like_folds() is not None:
            spread.totals.clear()
        spread.close()
        return {fold: (spread.combiners[fold], t) for fold, t in spread.totals.items()}, chunks

    def _scans_like_folds(self) -> list[Scan] | None:
        """A scan with each fold's total, if the last tile knows all that the epilogue needs."""
        sweep, closure = self.sweep, self.kernel.storage.aliases.closure
        scans = {(scan.operator, scan.values): scan for scan in sweep.scans}
        keys = [(fold.operator, fold.values) for fold in sweep.folds]
        earlier = effects(Block((*self.prologue, *self.stage.prologue, sweep)))
        later = effects(Block(self.stage.epilogue))
        is_enough = (
            scans
            and scans.keys() >= set(keys)
            and not (effects(sweep).checks or has_loops(sweep.body))
            and closure(later.writes).isdisjoint(earlier.reads | earlier.writes)
            and closure(later.reads).isdisjoint(earlier.writes)
        )
        return [scans[key] for key in keys] if is_enough else None

    def _take_scanned_totals(self) -> bool:
        spread, scans = self._spreading, self._scans_like_folds()
        if spread is None or scans is None:
            return False
        self.crew.keep_last_tile()
        for fold, scan in zip(self.sweep.folds, scans):
            self.block.bind_total(fold, spread.combiners[scan], f"{spread.carries[scan]}.total")
        return True
