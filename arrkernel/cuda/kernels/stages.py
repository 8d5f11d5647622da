"""The statements of one launch, and how to cut a sweep into two launches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from arrkernel.cuda.kernels.groups import WARP
from arrkernel.cuda.kernels.kernel import Job
from arrkernel.cuda.kernels.surveys import has_loops, likely_repeats, needed, own_sweeps
from arrkernel.ir import Alloc, Array, Block, Load, Op, Stmt, Store, Sweep, Var


@dataclass(frozen=True)
class Stage:
    """Every thread runs the prologue, the grid shares the sweep, one block runs the epilogue."""

    prologue: tuple[Stmt, ...]
    sweep: Sweep
    epilogue: tuple[Stmt, ...] = ()

    @property
    def statements(self) -> tuple[Stmt, ...]:
        return *self.prologue, self.sweep, *self.epilogue

    def in_steps(self, sweeps: Sequence[Sweep]) -> list["Stage"]:
        """A stage for each of the sweeps that replace this one's. The first makes the prologue's
        checks, and the last runs the epilogue."""
        stages: list[Stage] = []
        for sweep in sweeps:
            epilogue = self.epilogue if sweep is sweeps[-1] else ()
            wanted = Block((sweep, *epilogue)).free
            prologue = needed(self.prologue, wanted) if stages else self.prologue
            stages.append(Stage(prologue, sweep, epilogue))
        return stages


def around(sweep: Sweep, inner: Sweep) -> Stage:
    """A sweep's body as a stage of its own."""
    at = sweep.body.body.index(inner)
    return Stage(sweep.body.body[:at], inner, sweep.body.body[at + 1 :])


def cut(job: Job, sweep: Sweep, position: int) -> list[Stmt] | None:
    """Allocations, and two sweeps that each run a part of the body. A scalar that the second needs
    is computed again if that takes only loads and arithmetic, and else waits in memory. An array
    cannot cross."""
    first, second = sweep.body.body[:position], sweep.body.body[position:]
    rest = replace(sweep, body=Block(second))
    written = job.written_by(sweep)
    allocs: list[Stmt] = []
    loads: list[Stmt] = []
    stores: list[Stmt] = []
    repeated = []
    for var in (binder for s in first for binder in s.binds if binder in rest.free):
        if not isinstance(var, Var):
            return None
        recipe = needed(first, [var])
        if all(
            isinstance(s, Op) or (isinstance(s, Load) and s.array not in written) for s in recipe
        ):
            repeated.append(var)
        else:
            array = Array(var.name or "partial", var.dtype, sweep.extents)
            allocs.append(Alloc(array, span=sweep.span))
            stores.append(Store(array, sweep.indices, var, span=sweep.span))
            loads.append(Load(var, array, sweep.indices, span=sweep.span))
    return [
        *allocs,
        replace(sweep, body=Block((*first, *stores)), folds=()),
        replace(sweep, body=Block((*needed(first, repeated), *loads, *second))),
    ]


def separated(job: Job, sweep: Sweep) -> list[Stmt]:
    """Cut a sweep until its long inner sweeps can have their best versions. Rows get groups only
    apart from scans across rows, and ragged rows are flattened one ragged sweep at a time."""
    body, position = sweep.body.body, None
    long = [n for n, s in enumerate(body) if has_loops(Block((s,))) and any(own_sweeps([s]))]
    wide = [
        n
        for n, s in enumerate(body)
        if any(likely_repeats(i, job.sizes) > WARP for i in own_sweeps([s]))
    ]
    if sweep.scans and (first := min(long + wide, default=None)) is not None:
        scans = [body.index(scan) for scan in sweep.scans]
        position = max((n + 1 for n in scans if n < first), default=scans[0])
    elif any(isinstance(s, Sweep) and s.segment for s in body) and (len(long) > 1 or sweep.folds):
        position = long[1] if len(long) > 1 else len(body)
    is_bounded = all(map(job.sizes.is_host, sweep.extents))
    parts = cut(job, sweep, position) if position is not None and is_bounded else None
    if parts is None:
        return [sweep]
    return [p for s in parts for p in (separated(job, s) if isinstance(s, Sweep) else [s])]
