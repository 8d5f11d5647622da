"""The statements of one launch, and how to cut a sweep into two launches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from arrkernel.cuda.kernels.kernel import Job
from arrkernel.cuda.kernels.surveys import needed
from arrkernel.ir import Aliases, Block, Load, Op, Stmt, Store, Sweep, Var, effects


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


def cut(job: Job, sweep: Sweep, position: int) -> tuple[Sweep, Sweep] | None:
    """Two sweeps that each run a part of the body. A scalar that the second needs is computed again
    if that takes only loads and arithmetic, and else waits in memory. An array cannot cross."""
    first, second = sweep.body.body[:position], sweep.body.body[position:]
    rest = replace(sweep, body=Block(second))
    written = Aliases(job.program([sweep])).closure(effects(sweep).writes)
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
            array = job.sizes.host.alloc(var.dtype, sweep.extents, name=var.name or "partial")
            stores.append(Store(array, sweep.indices, var, span=sweep.span))
            loads.append(Load(var, array, sweep.indices, span=sweep.span))
    return (
        replace(sweep, body=Block((*first, *stores)), folds=()),
        replace(sweep, body=Block((*needed(first, repeated), *loads, *second))),
    )
