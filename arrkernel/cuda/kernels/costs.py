"""The cost model: how many cycles a sweep that holds sweeps would take, in each version.

It estimates three times, and takes the longest with a share of the others: that of moving the
sectors that warps touch, that of issuing instructions, and that of the trips to memory that a
thread must make one after another. The constants are rough ones for an H100, and none is measured.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

from arrkernel.cuda.kernels.groups import SECTOR_BYTES, THREAD, VECTOR_BYTES, WARP, Group
from arrkernel.cuda.kernels.kernel import Job
from arrkernel.cuda.kernels.layouts import (
    MOST_STAGED_BYTES,
    Survey,
    fits_registers,
    ordered_operators,
)
from arrkernel.cuda.kernels.pairs import TILE_THREADS, AllPairs, Tiling, step_cost
from arrkernel.cuda.kernels.sizes import ceiling
from arrkernel.cuda.kernels.surveys import (
    Access,
    accesses,
    arrays_of,
    bound_inside,
    code_size,
    combinations,
    contains,
    is_unrolled,
    likely_repeats,
    own_sweeps,
    placed,
    running_time,
)
from arrkernel.cuda.kernels.windows import find_windows
from arrkernel.ir import Alloc, Array, Atom, Block, Load, Loop, Stmt, Sweep, walk
from arrkernel.ir.facts import Facts

ROW_BLOCK_THREADS = 128

_BYTES_PER_CYCLE = 17  # For each multiprocessor when all are busy, `_LINE_COST` included.
_LONE_BYTES_PER_CYCLE = 40
_CACHED_SHARE = 1 / 8  # What a sector costs that a cache has.
_LINE_BYTES = 128
_LINE_COST = 1  # In sectors, for each line that a warp touches: long runs move faster.
_ISSUES_PER_CYCLE = 3
_CYCLES_PER_INSTRUCTION = 3  # For a warp that has nothing to hide behind.
_MEMORY_LATENCY = 800
_CACHE_LATENCY = 100
_BARRIER_LATENCY = 60
_JOINING_LATENCY = 3000  # For blocks that share a row to find each other's results.
_LAUNCH_LATENCY = 6000
_SETUP_COST = 24
_SHUFFLE_COST = 4
_PARTIAL_MASK_COST = 1.5  # Shuffles among part of a warp must test that it has converged.


def _overlapped(*times: float) -> float:
    return 0.75 * max(times) + 0.25 * sum(times)


@dataclass(frozen=True)
class Stream:
    """An access of an inner sweep: the elements between neighbouring points, and between rows."""

    array: Array
    along: int
    across: int
    is_write: bool


@dataclass(frozen=True)
class Phase:
    """An inner sweep, which each row runs so many `times`."""

    times: int
    points: int
    cost: int
    joining: int  # The cost of one round of shuffles for all its operators.
    is_ordered: bool
    is_unrolled: bool
    streams: frozenset[Stream]


@dataclass
class _Warp:
    """What one warp does."""

    sectors: float = 0
    instructions: float = 0
    waiting: float = 0


@lru_cache(4096)
def _footprint(group: Group, along: int, across: int, nbytes: int, lanes: int) -> tuple[float, int]:
    """The sectors and the cache lines that a warp touches in one access. Steps are in bytes."""
    rows = WARP // group.lanes
    first = [row * across + lane * along for row in range(rows) for lane in range(lanes)]
    samples = [[at + warp * rows * across for at in first] for warp in range(4)]
    sectors = [
        {byte // SECTOR_BYTES for at in s for byte in (at, at + nbytes - 1)} for s in samples
    ]
    return sum(map(len, sectors)) / len(samples), len({at // _LINE_BYTES for at in samples[1]})


class Nest:
    """A sweep that holds sweeps, as the model sees it. Its points are *rows*."""

    def __init__(self, job: Job, sweep: Sweep) -> None:
        self.job, self.sweep, sizes = job, sweep, job.sizes
        self.rows = likely_repeats(sweep, sizes)
        self.columns = sizes.estimate(sweep.extents[-1])
        self._inside = bound_inside(sweep)
        own = list(own_sweeps(sweep.body.body))
        times = {s: self._times(around) for s, around in placed(sweep)}
        self.phases = [self._phase(inner, times[inner]) for inner in own]
        self._alike: dict[tuple[Atom, ...], list[Survey]] = {}
        for inner in own:
            windows = find_windows(inner, job.aliases, Facts())
            self._alike.setdefault(inner.extents, []).append(Survey(inner, windows))
        self.longest = max(phase.points for phase in self.phases)
        shared = sum(phase.times * phase.points * phase.cost for phase in self.phases)
        self._scalar_cost = max(running_time(sweep.body, sizes) - shared, 0) + _SETUP_COST
        in_sweeps = {access for inner in own for access in accesses(inner)}
        self._serial_accesses = sum(times.get(s, 1) for s in accesses(sweep) if s not in in_sweeps)
        arrays = [s.array for s in walk(sweep) if isinstance(s, Alloc)]
        self._local = {a: sizes.estimate(a.size) * a.dtype.itemsize for a in arrays}
        indices = {index for inner in own for index in inner.indices}
        self._never_in_registers = {
            array
            for access in accesses(sweep)
            if not indices.issuperset(access.indices[:1]) or contains(sweep, Loop)
            for array in arrays_of(access)
            if array in self._local
        }

    def _times(self, around: tuple[Stmt, ...]) -> int:
        return math.prod(likely_repeats(outer, self.job.sizes) for outer in around[1:])

    def _phase(self, inner: Sweep, times: int) -> Phase:
        points = likely_repeats(inner, self.job.sizes)
        operators = [part.operator for part in combinations(inner)]
        streams = (self._stream(inner, s, a, points) for s in accesses(inner) for a in arrays_of(s))
        return Phase(
            times,
            points,
            cost=running_time(inner, self.job.sizes) // max(points, 1) + 1,
            joining=sum(code_size(op) + _SHUFFLE_COST * len(op.left) for op in operators),
            is_ordered=bool(ordered_operators(inner)),
            is_unrolled=is_unrolled(inner),
            streams=frozenset(streams),
        )

    def _stream(self, inner: Sweep, access: Access, array: Array, points: int) -> Stream:
        offset, guess = array.offset(access.indices), self.job.sizes.guess
        along, across = (abs(guess(offset.coefficient(s.indices[-1]))) for s in (inner, self.sweep))
        loaded = self._inside - {*inner.indices, *self.sweep.indices}
        if not across and not loaded.isdisjoint(offset.variables):
            across = points * along  # Each row starts at a place of its own.
        return Stream(array, along, across, not isinstance(access, Load))

    def time(self, group: Group, is_split: bool, multiprocessors: int, resident: int) -> float:
        """With each row run by a `group`, on so many multiprocessors of `resident` threads each."""
        limits = self.job.limits
        teams = self.rows // max(self.columns, 1) * ceiling(self.columns, group.stride)
        wanted = ceiling(multiprocessors * resident, max(teams * group.threads, 1))
        parts = max(min(wanted, ceiling(self.longest, 8 * group.size)), 1) if is_split else 1
        threads = max(teams * group.threads * parts, 1)
        block = group.threads if group.threads > WARP else ROW_BLOCK_THREADS

        is_held = all(
            fits_registers(self.job.sizes, each, group, block) is not None
            for each in self._alike.values()
        )
        if group == THREAD:
            is_held = all(phase.is_unrolled for phase in self.phases)
        in_memory = self._never_in_registers if is_held else set(self._local)
        shared = sum(self._local[array] for array in in_memory) * block // group.size
        spills = group == THREAD or shared > limits.shared_per_block
        blocks = limits.blocks_per_multiprocessor
        if shared and not spills:
            blocks = min(blocks, limits.shared_per_multiprocessor // shared)
        resident = min(resident, blocks * block)

        warp = self._warp(group, parts, is_held, in_memory if spills else set())
        warps, busy = ceiling(threads, WARP), min(multiprocessors, ceiling(threads, block))
        bandwidth = min(multiprocessors * _BYTES_PER_CYCLE, busy * _LONE_BYTES_PER_CYCLE)
        waves = max(threads / (multiprocessors * resident), 1)
        alone = warp.waiting + warp.instructions * _CYCLES_PER_INSTRUCTION
        return _overlapped(
            warps * warp.sectors * SECTOR_BYTES / bandwidth,
            warps * warp.instructions / (busy * _ISSUES_PER_CYCLE),
            waves * (alone + is_split * _JOINING_LATENCY),
        )

    def _warp(self, group: Group, parts: int, is_held: bool, spilled: set[Array]) -> _Warp:
        """If the row `is_held` in registers, a later phase does not load it again."""
        warp = _Warp(0, self._scalar_cost, self._serial_accesses * _CACHE_LATENCY)
        seen: set[Stream] = set()
        for phase in self.phases:
            items = ceiling(phase.points, group.size * parts)
            streams = [
                s for s in phase.streams - seen if s.array not in self._local.keys() - spilled
            ]
            seen |= phase.streams if is_held else set()
            for stream in streams:
                sectors, lines = self._traffic(stream, phase, group, parts)
                warp.sectors += phase.times * sectors * self._uncached_share(stream, phase)
                warp.instructions += phase.times * lines * _ISSUES_PER_CYCLE
            stripes = ceiling(items, 4 if group.stride == 1 else 1) if phase.is_ordered else 1
            rounds = stripes * math.log2(group.lanes)
            rounds *= _PARTIAL_MASK_COST if group.threads < WARP else 1
            wait = _MEMORY_LATENCY * any(not stream.is_write for stream in streams)
            if group.warps > 1:
                rounds, wait = rounds + 4 + math.log2(group.warps), wait + _BARRIER_LATENCY
            warp.instructions += phase.times * (items * phase.cost + rounds * phase.joining)
            chunks = 1 if is_held else ceiling(items, 4 if group == THREAD else 16)
            warp.waiting += phase.times * chunks * wait
        return warp

    def _uncached_share(self, stream: Stream, phase: Phase) -> float:
        """Rows that overlap, or that all read the same, find most of it in a cache."""
        if stream.array in self._local:
            return 1
        reach = stream.along * phase.points + stream.across * self.rows
        distinct = min(reach, self.job.sizes.guess(stream.array.size))
        return min(max(distinct / max(self.rows * phase.points, 1), _CACHED_SHARE), 1)

    def _traffic(
        self, stream: Stream, phase: Phase, group: Group, parts: int
    ) -> tuple[float, float]:
        """The sectors and the lines that a warp touches for all of its items."""
        items = ceiling(phase.points, group.size * parts)
        size, along, across = stream.array.dtype.itemsize, stream.along, stream.across
        if stream.array in self._local:
            across = self._local[stream.array] // size
        is_staged = group == THREAD and phase.is_unrolled and across == along * phase.points
        if is_staged and 0 < across * size <= MOST_STAGED_BYTES:
            nbytes = across * size * WARP
            return (
                nbytes / SECTOR_BYTES + nbytes / _LINE_BYTES * _LINE_COST,
                3 * nbytes / _LINE_BYTES,
            )
        width = VECTOR_BYTES // size if along == 1 and group.stride == 1 and group != THREAD else 1
        while width > 1 and (across % width or width >= 2 * items):
            width //= 2
        lanes = max(min(group.lanes, ceiling(phase.points, width)), 1)
        sectors, lines = _footprint(group, along * width * size, across * size, width * size, lanes)
        if group.stride > 1 and across == 1:  # Columns past the last touch nothing.
            sectors *= self.columns / max(ceiling(self.columns, group.stride) * group.stride, 1)
        made = phase.points / (parts * group.warps * lanes * width)
        return (sectors + lines * _LINE_COST) * made, lines * ceiling(items, width)


def count_tiles(job: Job, pairs: AllPairs, tiling: Tiling) -> int:
    shape = TILE_THREADS // tiling.across * tiling.rows, tiling.across * tiling.columns
    counts = (ceiling(job.sizes.estimate(s.extent), size) for s, size in zip(pairs.sides, shape))
    return math.prod(counts) * math.prod(map(job.sizes.estimate, pairs.batch.values()))


def tiled_time(job: Job, pairs: AllPairs, tiling: Tiling, pieces: int) -> float:
    """With the folded axis cut into `pieces`, which a second launch joins."""
    length = job.sizes.estimate(pairs.row.sweep.extents[0]) // pieces
    steps = ceiling(length, 1 if pairs.columns else tiling.across)
    each = zip(pairs.sides, (tiling.rows, tiling.columns))
    reads = len(pairs.common) + sum(len(side.loads) * ceiling(n, 4) for side, n in each)
    once = running_time(Block(pairs.row.prologue + pairs.row.epilogue), job.sizes)
    if not pairs.columns:
        once += round(math.log2(tiling.across)) * (step_cost(pairs) + _SHUFFLE_COST)
    for_points = tiling.rows * tiling.columns * (steps * step_cost(pairs) + once)
    instructions = for_points + 3 * steps * reads + 4 * _SETUP_COST
    rounds = ceiling(pieces * count_tiles(job, pairs, tiling), job.limits.multiprocessors)
    issuing = rounds * TILE_THREADS / WARP * instructions / _ISSUES_PER_CYCLE
    slices = ceiling(length, tiling.depth) + 1
    waiting = ceiling(rounds, 3) * max(slices * _MEMORY_LATENCY, instructions)
    return _overlapped(issuing, waiting) + (pieces > 1) * _LAUNCH_LATENCY
