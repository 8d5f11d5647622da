"""The cost model: how many threads, and how many blocks, each point of a sweep should get.

For each candidate it estimates three times, and takes the longest with a share of the others: that
of moving the sectors that its warps touch, that of issuing its instructions, and that of the trips
to memory that a thread must make one after another. The figures are an H100's.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from arrkernel.cuda.kernels.groups import SECTOR_BYTES, THREAD, VECTOR_BYTES, WARP, Group
from arrkernel.cuda.kernels.kernel import Job
from arrkernel.cuda.kernels.layouts import MOST_STAGED_BYTES, operator_words, ordered_operators
from arrkernel.cuda.kernels.pairs import (
    TILE_THREADS,
    AllPairs,
    Tiling,
    all_pairs,
    step_cost,
    tilings,
)
from arrkernel.cuda.kernels.sizes import ceiling, power_of_two_above
from arrkernel.cuda.kernels.stages import around
from arrkernel.cuda.kernels.surveys import (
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
from arrkernel.ir import Aliases, Alloc, Array, Block, Load, Loop, Sweep, Var, effects, walk

# Times are in cycles.
_BYTES_PER_CYCLE = 13.5  # For each multiprocessor, when all of them are busy.
_LONE_BYTES_PER_CYCLE = 40
_ISSUES_PER_CYCLE = 3
_CYCLES_PER_INSTRUCTION = 3  # For a warp that has nothing to hide behind.
_MEMORY_LATENCY = 800
_BARRIER_LATENCY = 60
_JOINING_LATENCY = 3000  # For blocks that share a row to find each other's results.
_RESIDENT_SHARE = 0.625
_ITEMS_IN_REGISTERS = 32
_SETUP_COST = 24
_SHUFFLE_COST = 4

ROW_BLOCK_THREADS = 128


@dataclass(frozen=True)
class Version:
    """Each point gets a `group`. If `is_split`, that is a block, and the point gets several."""

    group: Group
    is_split: bool = False
    tiling: Tiling | None = None


@dataclass(frozen=True)
class _Stream:
    """An access of an inner sweep: the elements between neighbouring points, and between rows."""

    array: Array
    along: int
    across: int
    is_write: bool


@dataclass(frozen=True)
class _Phase:
    """An inner sweep."""

    times: int
    points: int
    cost: int
    joining: int  # The cost of one round of shuffles for all its operators.
    is_ordered: bool
    is_unrolled: bool
    streams: frozenset[_Stream]


@lru_cache(4096)
def _footprint(group: Group, along: int, across: int, nbytes: int, lanes: int) -> tuple[float, int]:
    """The sectors and the 128-byte lines that a warp touches in one access. Steps are in bytes."""
    rows = WARP // group.lanes
    samples = [
        [
            (team * rows + row) * across + lane * along
            for row in range(rows)
            for lane in range(lanes)
        ]
        for team in range(4)
    ]
    sectors = sum(
        len({(at + end) // SECTOR_BYTES for at in s for end in (0, nbytes - 1)}) for s in samples
    )
    return sectors / len(samples), len({at // 128 for at in samples[1]})


class Nest:
    """What the model needs to know of a sweep that holds sweeps."""

    def __init__(self, job: Job, sweep: Sweep) -> None:
        self.job, self.sweep, sizes = job, sweep, job.sizes
        self.rows = likely_repeats(sweep, sizes)
        self.columns = sizes.estimate(sweep.extents[-1])
        self._inside = bound_inside(sweep)
        self._local = {s.array for s in walk(sweep) if isinstance(s, Alloc)}
        own = set(own_sweeps(sweep.body.body))
        self.phases = [
            self._phase(s, math.prod(likely_repeats(outer, sizes) for outer in outers[1:]))
            for s, outers in placed(sweep)
            if isinstance(s, Sweep) and s in own
        ]
        self.longest = max(phase.points for phase in self.phases)
        shared = sum(phase.times * phase.points * phase.cost for phase in self.phases)
        self._scalar_cost = max(running_time(sweep.body, sizes) - shared, 0) + _SETUP_COST
        self._local_bytes = {a: sizes.estimate(a.size) * a.dtype.itemsize for a in self._local}
        indices = {index for inner in own for index in inner.indices}
        self._scattered = {
            array
            for access in accesses(sweep)
            for array in arrays_of(access)
            if array in self._local
            and (not indices.issuperset(access.indices[:1]) or contains(sweep, Loop))
        }

    def _phase(self, inner: Sweep, times: int) -> _Phase:
        sizes = self.job.sizes

        def step(array: Array, indices: tuple, index: Var) -> int:
            return abs(sizes.guess(array.offset(indices).coefficient(index)))

        points = likely_repeats(inner, sizes)
        streams = set()
        for access in accesses(inner):
            for array in arrays_of(access):
                along, across = (
                    step(array, access.indices, s.indices[-1]) for s in (inner, self.sweep)
                )
                variables = {var for at in access.indices for var in at.variables}
                if not across and variables & self._inside - {*inner.indices, *self.sweep.indices}:
                    across = points * along  # Each row starts at a place of its own.
                streams.add(_Stream(array, along, across, not isinstance(access, Load)))
        operators = [part.operator for part in combinations(inner)]
        joining = sum(code_size(op) + _SHUFFLE_COST * len(op.left) for op in operators)
        cost = running_time(inner, sizes) // max(points, 1) + 1
        is_ordered = bool(ordered_operators(inner))
        return _Phase(
            times, points, cost, joining, is_ordered, is_unrolled(inner), frozenset(streams)
        )

    def can_keep_step(self) -> bool:
        """Whether groups with different rows would always come to the same barriers."""
        return all(fold.operator.commutes for fold in self.sweep.folds) and all(
            self._inside.isdisjoint(var for extent in s.extents for var in extent.variables)
            if isinstance(s, Sweep)
            else isinstance(s, Alloc)
            or not (
                contains(s, Sweep, Alloc)
                or (s.binds and effects(s).writes)
                or any(isinstance(binder, Array) for binder in s.binds)
            )
            for s in self.sweep.body.body
        )

    def can_split(self) -> bool:
        """Whether the body is one inner sweep, after statements that any block can repeat."""
        inner = next((s for s in self.sweep.body.body if isinstance(s, Sweep)), None)
        if inner is None or not all(map(self.job.sizes.is_host, inner.extents)):
            return False
        row = around(self.sweep, inner)
        before = Block(row.prologue)
        written = Aliases(self.job.program([self.sweep])).closure(effects(inner).writes)
        later = sum(likely_repeats(s, self.job.sizes) for s in own_sweeps(row.epilogue))
        is_repeatable = not (effects(before).writes or effects(before).reads & written)
        return is_repeatable and not contains(before, Alloc, Sweep, Loop) and later <= 4096

    def strides(self) -> list[int]:
        """The numbers of neighbouring columns that it may pay to work on side by side."""
        streams = [stream for phase in self.phases for stream in phase.streams]
        if (
            not any(0 < stream.across < stream.along for stream in streams)
            or not self.can_keep_step()
        ):
            return []
        widest = min(power_of_two_above(self.columns), WARP)
        return sorted({widest, min(widest, 8)} - {1})

    def time(self, version: Version, multiprocessors: int, resident: int) -> float:
        group = version.group
        teams = self.rows // max(self.columns, 1) * ceiling(self.columns, group.stride)
        parts = 1
        if version.is_split:
            parts = min(
                ceiling(multiprocessors * resident, max(teams * group.threads, 1)),
                ceiling(self.longest, 8 * group.size),
            )
        threads = max(teams * group.threads * parts, 1)
        is_held = group != THREAD and self.longest <= min(_ITEMS_IN_REGISTERS * group.size, 2**14)
        is_held |= group == THREAD and all(phase.is_unrolled for phase in self.phases)
        in_memory = self._scattered if is_held else self._local
        shared = sum(self._local_bytes[array] for array in in_memory) * group.stride
        block = max(group.threads, ROW_BLOCK_THREADS if group.threads <= WARP else 0)
        spills = (
            group == THREAD or shared * block // group.threads > self.job.limits.shared_per_block
        )
        if shared and not spills:
            fitting = self.job.limits.shared_per_multiprocessor // shared * group.threads
            resident = min(resident, max(fitting, block))
        resident = min(resident, self.job.limits.blocks_per_multiprocessor * block)

        sectors, instructions, waiting = (
            0.0,
            float(self._scalar_cost),
            float(version.is_split * _JOINING_LATENCY),
        )
        seen: set[_Stream] = set()
        for phase in self.phases:
            items = ceiling(phase.points, group.size * parts)
            fresh = [
                s
                for s in phase.streams - seen
                if s.array not in self._local or (spills and s.array in in_memory)
            ]
            seen |= phase.streams if is_held else set()
            for stream in fresh:
                touched, lines = self._traffic(stream, phase, group, parts)
                is_cached = stream.across == 0 and stream.array not in self._local
                sectors += phase.times * touched * (not is_cached)
                instructions += phase.times * lines * _ISSUES_PER_CYCLE
            chunks = 1 if is_held else ceiling(items, 4 if group == THREAD else 16)
            stripes = ceiling(items, 4 if group.stride == 1 else 1) if phase.is_ordered else 1
            rounds = stripes * math.log2(group.lanes) + (group.warps > 1) * (
                4 + math.log2(group.warps)
            )
            rounds *= (
                1.5 if group.threads < WARP else 1
            )  # A partial mask needs a test for convergence.
            instructions += phase.times * (items * phase.cost + rounds * phase.joining)
            is_read = any(not stream.is_write for stream in fresh)
            waiting += (
                phase.times
                * chunks
                * (is_read * _MEMORY_LATENCY + (group.warps > 1) * _BARRIER_LATENCY)
            )

        warps = ceiling(threads, WARP)
        busy = min(multiprocessors, ceiling(threads, block))
        bandwidth = min(multiprocessors * _BYTES_PER_CYCLE, busy * _LONE_BYTES_PER_CYCLE)
        waves = max(threads / (multiprocessors * resident), 1)
        times = (
            warps * sectors * SECTOR_BYTES / bandwidth,
            warps * instructions / (busy * _ISSUES_PER_CYCLE),
            waves * (waiting + instructions * _CYCLES_PER_INSTRUCTION),
        )
        return 0.75 * max(times) + 0.25 * sum(times)

    def _traffic(
        self, stream: _Stream, phase: _Phase, group: Group, parts: int
    ) -> tuple[float, float]:
        """The sectors and lines that a warp touches for all of its items."""
        items = ceiling(phase.points, group.size * parts)
        size, along, across = stream.array.dtype.itemsize, stream.along, stream.across
        if stream.array in self._local:
            across = self._local_bytes[stream.array] // size
        is_staged = group == THREAD and phase.is_unrolled and across == along * phase.points
        if is_staged and 0 < across * size <= MOST_STAGED_BYTES:
            return across * size * WARP / SECTOR_BYTES, 3 * across * size * WARP / 128
        width = VECTOR_BYTES // size if along == 1 and group.stride == 1 and group != THREAD else 1
        while width > 1 and (across % width or width >= 2 * items):
            width //= 2
        vectors = ceiling(phase.points, width)
        lanes = max(min(group.lanes, vectors), 1)
        sectors, lines = _footprint(group, along * width * size, across * size, width * size, lanes)
        is_padded = group.stride > 1 and across == 1
        used = (
            self.columns / (ceiling(self.columns, group.stride) * group.stride) if is_padded else 1
        )
        made = phase.points / (parts * group.warps * lanes * width)
        return sectors * used * made, lines * ceiling(items, width)

    def groups(self, most_threads: int) -> Iterator[Group]:
        for stride in (1, *self.strides()):
            size = 1 if stride == 1 else 2
            while size * stride <= most_threads and (size == 1 or size < 2 * self.longest):
                yield Group(size, stride)
                size *= 2


def _tiled_time(job: Job, pairs: AllPairs, tiling: Tiling) -> float:
    estimate, multiprocessors = job.sizes.estimate, job.limits.multiprocessors
    shape = TILE_THREADS // tiling.across * tiling.rows, tiling.across * tiling.columns
    tiles = math.prod(map(estimate, pairs.batch.values()))
    tiles *= math.prod(
        ceiling(estimate(side.extent), size) for side, size in zip(pairs.sides, shape)
    )
    length = estimate(pairs.row.sweep.extents[0])
    steps = ceiling(length, 1 if pairs.columns else tiling.across)
    points = tiling.rows * tiling.columns
    reads = len(pairs.common) + sum(
        len(side.loads) * ceiling(each, 4)
        for side, each in zip(pairs.sides, (tiling.rows, tiling.columns))
    )
    around_fold = running_time(Block(pairs.row.prologue + pairs.row.epilogue), job.sizes)
    if not pairs.columns:
        around_fold += round(math.log2(tiling.across)) * (step_cost(pairs) + _SHUFFLE_COST)
    instructions = (
        steps * (points * step_cost(pairs) + 3 * reads) + points * around_fold + 4 * _SETUP_COST
    )
    rounds = ceiling(tiles, multiprocessors)
    issuing = rounds * TILE_THREADS / WARP * instructions / _ISSUES_PER_CYCLE
    slices = ceiling(length, tiling.depth) + 1
    waiting = ceiling(rounds, 3) * max(slices * _MEMORY_LATENCY, instructions)
    return 0.75 * max(issuing, waiting) + 0.25 * (issuing + waiting)


def _has_inner_work(sweep: Sweep) -> bool:
    return not sweep.scans and any(True for _ in own_sweeps(sweep.body.body))


def candidates(job: Job, sweep: Sweep) -> dict[Version, float]:
    """The versions that can run a sweep that the grid shares, each with its estimated cycles."""
    if not _has_inner_work(sweep):
        return {Version(THREAD): 0}
    nest, limits = Nest(job, sweep), job.limits
    # The larger a block, the fewer registers for a thread, and the more values for warps to pass.
    parts = [part for s in own_sweeps(sweep.body.body) for part in combinations(s)]
    words = max((operator_words(part.operator) for part in parts), default=1)
    most_threads = 1024 if words <= 4 else 512 if words <= 8 else 256
    versions = [Version(group) for group in nest.groups(most_threads)]
    if nest.can_split():
        versions += [Version(Group(256), is_split=True)]
        versions += [
            Version(Group(min(most_threads, 512) // stride, stride), is_split=True)
            for stride in nest.strides()
        ]
    resident = int(limits.threads_per_multiprocessor * _RESIDENT_SHARE)
    times = {version: nest.time(version, limits.multiprocessors, resident) for version in versions}
    if pairs := all_pairs(job, sweep):
        for tiling in tilings(job, pairs):
            times[Version(THREAD, tiling=tiling)] = _tiled_time(job, pairs, tiling)
    return times


def cheapest(job: Job, sweep: Sweep) -> Version:
    times = candidates(job, sweep)
    return min(times, key=times.__getitem__)


def group_within(job: Job, sweep: Sweep, parent: Group, blocks: int = 1) -> Group:
    """The group for each point of a sweep that `blocks` groups like `parent` share."""
    if parent.stride > 1 or not _has_inner_work(sweep):
        return THREAD
    nest = Nest(job, sweep)
    groups = nest.groups(min(parent.size // 2, WARP))
    return min(
        groups, key=lambda group: nest.time(Version(group), blocks, parent.size), default=THREAD
    )
