"""Two versions of a sweep, and a test at run time that picks one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from arrkernel import ir


def by_length(sweep: ir.Sweep, least: int, typical: int) -> tuple[list[ir.Stmt], ir.Sweep]:
    """A version for fewer than `least` points, which is also returned, and one for the others."""
    (extent,) = sweep.extents

    def version(op: str, bound: int, count: ir.Var) -> tuple[ir.Block, ir.Sweep]:
        copy = replace(_with_own_results(sweep), extents=(count,), segment=None)
        return ir.Block((ir.Op(count, op, (extent, ir.Const(bound))), copy), copy.binds), copy

    few = ir.Var("few", ir.INT64, (0, least - 1), least // 2)
    many = ir.Var("many", ir.INT64, (least, extent.interval[1]), max(typical, least))
    (short, copy), (long, _) = version("min", least - 1, few), version("max", least, many)
    test = ir.Op(ir.Var("is_short", ir.BOOL), "lt", (extent, ir.Const(least)))
    return [test, ir.If(test.result, short, long, sweep.binds)], copy


def fixed_guards(sweep: ir.Sweep) -> list[ir.Atom]:
    """The conditions, the same at every point, without which a part of the body is skipped. They
    mostly mark the edges of an outer axis, as in a stencil's gradient."""
    branches = (s for s in sweep.body.body if isinstance(s, ir.If) and not s.otherwise.body)
    return list(dict.fromkeys(s.condition for s in branches if s.condition in sweep.free))


def without_guards(sweep: ir.Sweep, guards: Sequence[ir.Atom]) -> list[ir.Stmt]:
    """A version for when all the guards hold, and one that still tests them."""
    b, general = ir.Builder(), _with_own_results(sweep)
    b.span = sweep.span
    all_hold = reduce(partial(b.op, "and"), guards)
    known = dict.fromkeys(guards, ir.TRUE)
    special = b.block(partial(ir.inline, b, ir.Block((sweep,), sweep.binds), known))
    b.emit(ir.If(all_hold, special, ir.Block((general,), general.binds), sweep.binds))
    return b.statements


def _with_own_results(sweep: ir.Sweep) -> ir.Sweep:
    folds = (replace(f, results=tuple(var.fresh() for var in f.results)) for f in sweep.folds)
    return replace(sweep, folds=tuple(folds))
