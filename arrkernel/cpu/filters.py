"""Doing a filter's costly math after the packing, where every lane is busy: `np.log(x[x > 0])`."""

from dataclasses import replace

from arrkernel import ir
from arrkernel.cpu.costs import counted_flag
from arrkernel.cpu.scalars import is_math
from arrkernel.cpu.sharing import Sharing


def pack_first(sharing: Sharing) -> list[ir.Stmt]:
    """A filter that stores the math's one argument, and a map over what it kept, in place."""
    sweep = sharing.sweep
    branches = [s for s in sweep.body.body if isinstance(s, ir.If)]
    if len(sweep.scans) != 1 or len(branches) != 1:
        return []
    (scan,), (branch,) = sweep.scans, branches
    if branch.results or counted_flag(sweep, scan) != branch.condition or not branch.then.body:
        return []
    *body, store = branch.then.body
    if not isinstance(store, ir.Store) or store.indices != (scan.results[0] - 1,):
        return []
    kept, cut = store.array, _cut(sweep, body, store.value)
    if cut is None or kept not in sweep.free or len(sharing.touching(kept)) > 1:
        return []
    before, argument, math = cut
    packing = replace(branch, then=ir.Block((*before, replace(store, value=argument))))
    count = ir.Var("kept", ir.INT64, (0, ir.product(sweep.extents).interval[1]))
    count.typical = ir.product(sweep.extents).estimate() // 2
    b = ir.Builder()
    b.span = sweep.span
    b.emit(
        replace(
            sweep,
            body=ir.Block(tuple(packing if s is branch else s for s in sweep.body.body)),
            folds=(*sweep.folds, ir.Fold((count,), scan.operator, scan.values)),
        )
    )
    with b.sweep([count]) as after:
        (result,) = ir.inline(b, math, {argument: b.load(kept, after.indices)})
        b.store(kept, after.indices, result)
    return b.statements


def _cut(
    sweep: ir.Sweep, body: list[ir.Stmt], result: ir.Atom
) -> tuple[list[ir.Stmt], ir.Var, ir.Block] | None:
    """The last place before the math where one value, of the result's type, is all that matters."""
    first = next((n for n, s in enumerate(body) if any(map(is_math, ir.walk(s)))), -1)
    for place in range(first, -1, -1):
        math = ir.Block(tuple(body[place:]), (result,))
        if not all(isinstance(s, ir.Op | ir.If) for s in ir.walk(math)):
            break
        match list(math.free - sweep.free):
            case [ir.Var() as argument] if argument.dtype == result.dtype:
                return body[:place], argument, math
    return None
