"""Unrolling tiny axes, such as three coordinates, so that their elements become plain scalars."""

import itertools
import math
from dataclasses import replace

from arrkernel.ir import Block, Const, Program, Stmt, Sweep, walk
from arrkernel.optimise.clusters import keeps_order, split_off
from arrkernel.optimise.cost import FEW_PLANES, TINY, code_size, inner_sweeps, is_flat
from arrkernel.optimise.footprints import accesses
from arrkernel.optimise.simplify import Simplifier
from arrkernel.optimise.structure import bodies

_SMALL = 8  # For the innermost fold of an all-pairs nest.
_PLANE = 256
_MOST_STATEMENTS = 400


def unroll_tiny_sweeps(program: Program) -> Program:
    plan: dict[Sweep, Sweep] = {}
    _plan(program.body, 0, plan)
    return _Unroller(program, plan).run() if plan else program


def _plan(block: Block, outer_axes: int, plan: dict[Sweep, Sweep]) -> None:
    """Map each sweep to itself, if it is to be unrolled, or to a nest whose inner sweep is."""
    for s in block.body:
        for body in bodies(s):
            _plan(body, outer_axes + len(getattr(s, "indices", ())), plan)
        if not isinstance(s, Sweep):
            continue
        sizes = [e.value if isinstance(e, Const) else math.inf for e in s.extents]
        limit = _SMALL if outer_axes >= 2 and s.folds and is_flat(s) else TINY
        if outer_axes and _steps_through_planes(s):
            limit = FEW_PLANES
        if math.prod(sizes) <= limit and _fits(s, math.prod(sizes), plan):
            plan[s] = s
        elif min(sizes) <= TINY and _has_long_inner(s, plan) and not keeps_order(s):
            # The copies' inner sweeps merge, and then share what does not depend on this axis.
            tiny = sizes.index(min(sizes))
            if len(sizes) > 1 and _fits(s, sizes[tiny], plan):
                indices = s.indices[:tiny] + s.indices[tiny + 1 :]
                extents = s.extents[:tiny] + s.extents[tiny + 1 :]
                (rest,), folds = split_off(s, indices)
                assert isinstance(rest, Sweep)
                plan[s] = replace(
                    s, indices=indices, extents=extents, body=Block((rest,)), folds=folds
                )
                plan[rest] = rest


def _steps_through_planes(s: Sweep) -> bool:
    """Whether each point is a whole plane from the next, as are a lattice's directions."""
    steps = [
        abs(array.offset(access.indices).coefficient(s.indices[-1]).estimate())
        for array, found in accesses(s).items()
        if array.size.estimate() >= _PLANE
        for access in found
    ]
    return is_flat(s) and any(steps) and all(step == 0 or step >= _PLANE for step in steps)


def _has_long_inner(s: Sweep, plan: dict[Sweep, Sweep]) -> bool:
    return any(inner not in plan for inner in inner_sweeps(s))


def _fits(s: Stmt, copies: float, plan: dict[Sweep, Sweep]) -> bool:
    nested = sum(code_size(inner) * TINY for inner in walk(s) if inner in plan)
    return (code_size(s) + nested) * copies <= _MOST_STATEMENTS


class _Unroller(Simplifier):
    def __init__(self, program: Program, plan: dict[Sweep, Sweep]) -> None:
        super().__init__(program)
        self.plan = plan

    def sweep(self, s: Sweep) -> None:
        if self.plan.get(s) is not s or 0 in s.extents:
            super().sweep(self.plan.get(s, s))
            return
        ranges = [[Const(k) for k in range(extent.estimate())] for extent in s.extents]
        self.run_points(s, itertools.product(*ranges))
