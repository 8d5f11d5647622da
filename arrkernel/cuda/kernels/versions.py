"""The versions that can run a sweep, and the choice of the one that `costs` finds cheapest."""

from collections.abc import Iterator
from dataclasses import dataclass

from arrkernel.cuda.kernels.costs import Nest, count_tiles, tiled_time
from arrkernel.cuda.kernels.groups import THREAD, WARP, Group
from arrkernel.cuda.kernels.kernel import Job
from arrkernel.cuda.kernels.layouts import operator_words
from arrkernel.cuda.kernels.pairs import Tiling, all_pairs, tilings
from arrkernel.cuda.kernels.sizes import power_of_two_above
from arrkernel.cuda.kernels.stages import around
from arrkernel.cuda.kernels.surveys import (
    bound_inside,
    combinations,
    contains,
    likely_repeats,
    own_sweeps,
)
from arrkernel.ir import Alloc, Array, Block, Loop, Stmt, Sweep, effects

_RESIDENT_SHARE = 0.625  # Of a multiprocessor's threads, given the registers that they need.
_MOST_ROW_EPILOGUE_POINTS = 4096
_SHORTEST_PIECE = 128
_SECTOR_COLUMNS = 8


@dataclass(frozen=True)
class Version:
    """Each point gets a `group`. If `is_split`, that is a block, and the point gets several. With a
    `tiling`, points share their loads, and the axis that they fold is cut into `pieces`."""

    group: Group
    is_split: bool = False
    tiling: Tiling | None = None
    pieces: int = 1


def candidates(job: Job, sweep: Sweep) -> dict[Version, float]:
    """The versions that can run a sweep that the grid shares, each with its estimated cycles."""
    if not _has_inner_work(sweep):
        return {Version(THREAD): 0}
    nest, limits, threads = Nest(job, sweep), job.limits, _most_threads(sweep)
    versions = [Version(group) for group in _groups(nest, threads)]
    if _can_split(job, sweep):
        teams = [Group(256), *(Group(min(threads, 512) // n, n) for n in _strides(nest))]
        versions += [Version(team, is_split=True) for team in teams]
    resident = int(limits.threads_per_multiprocessor * _RESIDENT_SHARE)
    times = {v: nest.time(v.group, v.is_split, limits.multiprocessors, resident) for v in versions}
    if pairs := all_pairs(job, sweep):
        most_pieces = job.sizes.estimate(pairs.row.sweep.extents[0]) // _SHORTEST_PIECE
        for tiling in tilings(job, pairs):
            filling = 3 * limits.multiprocessors // max(count_tiles(job, pairs, tiling), 1)
            for pieces in (1, max(min(filling, most_pieces), 1) if pairs.columns else 1):
                version = Version(THREAD, tiling=tiling, pieces=pieces)
                times[version] = tiled_time(job, pairs, tiling, pieces)
    return times


def cheapest(job: Job, sweep: Sweep) -> Version:
    times = candidates(job, sweep)
    return min(times, key=times.__getitem__)


def group_within(job: Job, sweep: Sweep, parent: Group, blocks: int = 1) -> Group:
    """The group for each point of a sweep that `blocks` groups like `parent` share."""
    if parent.stride > 1 or not _has_inner_work(sweep):
        return THREAD
    nest = Nest(job, sweep)
    groups = _groups(nest, min(parent.size // 2, WARP))
    return min(groups, key=lambda group: nest.time(group, False, blocks, parent.size))


def _has_inner_work(sweep: Sweep) -> bool:
    return not sweep.scans and any(own_sweeps(sweep.body.body))


def _most_threads(sweep: Sweep) -> int:
    """The larger a block, the fewer registers for a thread, and the more for warps to exchange."""
    parts = [part for inner in own_sweeps(sweep.body.body) for part in combinations(inner)]
    words = max((operator_words(part.operator) for part in parts), default=1)
    return 1024 if words <= 4 else 512 if words <= 8 else 256


def _groups(nest: Nest, most_threads: int) -> Iterator[Group]:
    yield THREAD
    for stride in (1, *_strides(nest)):
        size = 2
        while size * stride <= most_threads and size < 2 * nest.longest:
            yield Group(size, stride)
            size *= 2


def _strides(nest: Nest) -> list[int]:
    """The numbers of neighbouring columns that it may pay to work on side by side."""
    streams = [stream for phase in nest.phases for stream in phase.streams]
    if not nest.job.sizes.is_host(nest.sweep.extents[-1]):
        return []
    if not (any(0 < s.across < s.along for s in streams) and _can_keep_step(nest.sweep)):
        return []
    widest = min(power_of_two_above(nest.columns), WARP)
    return sorted({widest, min(widest, _SECTOR_COLUMNS)} - {1})


def _can_keep_step(sweep: Sweep) -> bool:
    """Whether groups with different rows would always come to the same barriers."""
    inside = bound_inside(sweep)

    def is_in_step(s: Stmt) -> bool:
        if isinstance(s, Sweep):
            return inside.isdisjoint(var for extent in s.extents for var in extent.variables)
        gives_array = any(isinstance(binder, Array) for binder in s.binds)
        return isinstance(s, Alloc) or not (contains(s, Sweep, Alloc) or gives_array)

    is_unordered = all(fold.operator.commutes for fold in sweep.folds)
    return is_unordered and all(map(is_in_step, sweep.body.body))


def _can_split(job: Job, sweep: Sweep) -> bool:
    """Whether the body is one inner sweep, after statements that any block can repeat."""
    inner = next((s for s in sweep.body.body if isinstance(s, Sweep)), None)
    if inner is None or not all(map(job.sizes.is_host, inner.extents)):
        return False
    row = around(sweep, inner)
    before = Block(row.prologue)
    later = sum(likely_repeats(s, job.sizes) for s in own_sweeps(row.epilogue))
    return later <= _MOST_ROW_EPILOGUE_POINTS and not (
        effects(before).writes
        or effects(before).reads & job.written_by(inner)
        or contains(before, Alloc, Sweep, Loop)
    )
