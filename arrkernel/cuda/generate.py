"""From a task to its CUDA kernels. No device and no NVRTC is needed. See docs/kernels.md."""

from collections.abc import Iterator, Sequence
from functools import partial

from arrkernel.cuda.device import Limits
from arrkernel.cuda.kernels import versions
from arrkernel.cuda.kernels.grid import GridKernel, one_block
from arrkernel.cuda.kernels.kernel import Job, TooMuchShared
from arrkernel.cuda.kernels.ordering import settle_order
from arrkernel.cuda.kernels.pairs import all_pairs, in_pieces
from arrkernel.cuda.kernels.ragged import Flattening, ragged_part
from arrkernel.cuda.kernels.rewrites import fills_as_sweeps, narrow_counts
from arrkernel.cuda.kernels.serial_rows import with_local_rows
from arrkernel.cuda.kernels.sizes import Sizes
from arrkernel.cuda.kernels.stages import Stage, cut, separated
from arrkernel.cuda.kernels.surveys import (
    has_loops,
    likely_repeats,
    with_bodies,
)
from arrkernel.cuda.plan import KernelLaunch, Plan, Task
from arrkernel.ir import Alloc, Stmt, Sweep

_ONE_BLOCK_POINTS = 4096
_PARALLEL_LEVELS = 2  # Below these, sweeps in sweeps are seldom worth a group.
_USUAL_OVERHEAD = 8 * 1024


def generate(task: Task, limits: Limits) -> Plan:
    try:
        return _plan(Job(task, limits, Sizes(task), limits.shared_per_block - _USUAL_OVERHEAD))
    except TooMuchShared:  # The primitives need the space, so the arrays go to global scratch.
        return _plan(Job(task, limits, Sizes(task), 0))


def _plan(job: Job) -> Plan:
    launches = tuple(_launches(job))
    guards, holds = job.sizes.guards()
    return Plan(launches, tuple(job.sizes.host.statements), tuple(job.checks), guards, holds)


def _simplified(job: Job, statements: Sequence[Stmt]) -> tuple[Stmt, ...]:
    statements = settle_order(job, narrow_counts(job, tuple(statements)))
    return fills_as_sweeps(_separated(job, statements, _PARALLEL_LEVELS))


def _separated(job: Job, statements: Sequence[Stmt], levels: int) -> tuple[Stmt, ...]:
    result: list[Stmt] = []
    for s in statements:
        deeper = levels - isinstance(s, Sweep)
        s = with_bodies(s, partial(_separated, job, levels=deeper)) if deeper else s
        result += separated(job, s) if isinstance(s, Sweep) else [s]
    return tuple(result)


def _launches(job: Job) -> Iterator[KernelLaunch]:
    body, main = job.task.program.body.body, job.task.main
    if main is None or _is_small(job, main):
        yield one_block(job, _simplified(job, body))
        return
    at = body.index(main)
    steps, epilogue = (
        _simplified(job, [with_local_rows(job, main)]),
        _simplified(job, body[at + 1 :]),
    )
    if all(isinstance(s, Sweep | Alloc) for s in steps):
        yield from _in_steps(job, Stage(body[:at], main, epilogue), steps)
    else:  # The sweep has to run in order.
        yield one_block(job, (*body[:at], *steps, *epilogue))


def _is_small(job: Job, sweep: Sweep) -> bool:
    """Whether one block does the work in less time than several would take to join their parts."""
    is_joined = sweep.folds or sweep.scans or sweep is not job.task.program.body.body[-1]
    is_flat = not has_loops(sweep.body)
    return bool(is_joined) and is_flat and likely_repeats(sweep, job.sizes) <= _ONE_BLOCK_POINTS


def _in_steps(job: Job, stage: Stage, steps: Sequence[Stmt]) -> Iterator[KernelLaunch]:
    """The launches for the allocations and sweeps that replace a stage's sweep."""
    for s in steps:
        if isinstance(s, Alloc):
            job.sizes.host.emit(s)
    for step in stage.in_steps([s for s in steps if isinstance(s, Sweep)]):
        yield from _stage(job, step)


def _stage(job: Job, stage: Stage) -> Iterator[KernelLaunch]:
    sweep = stage.sweep
    job.sizes.learn([sweep])
    inner = None if sweep.folds or sweep.scans else ragged_part(job, sweep)
    if inner and (flat := Flattening(job, sweep, inner).sweeps()):
        yield from _in_steps(job, stage, flat)
        return
    version = versions.cheapest(job, sweep)
    if version.pieces > 1:
        pairs = all_pairs(job, sweep)
        assert pairs is not None
        first, second = stage.in_steps(in_pieces(job, sweep, pairs, version.pieces))
        job.sizes.learn([first.sweep])
        yield GridKernel(job, first, version).launch()
        yield from _stage(job, second)
    # Each split row has a last block, but the grid has none to fold the rows or run the epilogue.
    elif version.is_split and sweep.folds:
        halves = cut(job, sweep, len(sweep.body.body))
        assert halves is not None
        yield from _in_steps(job, stage, halves)
    elif version.is_split and stage.epilogue:
        yield GridKernel(job, Stage(stage.prologue, sweep), version).launch()
        yield one_block(job, (*stage.prologue, *stage.epilogue))
    else:
        yield GridKernel(job, stage, version).launch()
