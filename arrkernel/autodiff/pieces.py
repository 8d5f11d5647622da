"""Indices that are linear in pieces, like those of `np.roll` and `np.pad`.

The adjoint of such a load is given to each piece under its condition, and can then be gathered like
any other shift, where it would else be a histogram.
"""

from collections.abc import Callable, Mapping, Sequence

from arrkernel.ir import INT64, OPS, Atom, Block, Op, Rewriter, Sweep, Var, walk

_MOST_CHOICES = 4  # In one access, since the pieces multiply.


def choices_in(block: Block) -> dict[Var, Op]:
    """The integers that choose between two others by nothing but the position in their sweep."""
    found = {}
    for sweep in (s for s in walk(block) if isinstance(s, Sweep)):
        moving, steady = set(sweep.indices), set(sweep.free)
        for s in sweep.body.body:
            if not isinstance(s, Op) or not all(v in moving or v in steady for v in s.free):
                continue
            if moving.isdisjoint(s.free):
                steady.add(s.result)
            elif s.op in ("select", "min", "max") and s.result.dtype == INT64:
                moving.add(s.result)
                found[s.result] = s
            elif OPS[s.op].compares:
                moving.add(s.result)
    return found


def in_pieces(
    run: Rewriter,
    choices: Mapping[Var, Op],
    indices: Sequence[Atom],
    work: Callable[[Sequence[Atom]], None],
    depth: int = 0,
) -> None:
    """Call `work` with new indices for the old ones, on each piece."""
    var = next((v for at in indices for v in at.variables if v in choices), None)
    if var is None or depth == _MOST_CHOICES:
        work(run.each(indices))
        return
    s = choices[var]
    if s.op == "select":
        condition = run.value(s.args[0])
    else:
        condition = run.b.op("le", *run.each(s.args if s.op == "min" else s.args[::-1]))
    first, second = ([at.substitute({var: arg}) for at in indices] for arg in s.args[-2:])
    run.b.branch(
        condition,
        lambda: in_pieces(run, choices, first, work, depth + 1),
        lambda: in_pieces(run, choices, second, work, depth + 1),
    )
