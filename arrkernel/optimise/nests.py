"""Giving nests of sweeps their plainest form: one sweep, in memory order, with few axes."""

from dataclasses import replace
from typing import Any

from arrkernel.ir import (
    ZERO,
    Array,
    Block,
    Fold,
    Load,
    Op,
    Program,
    Stmt,
    Store,
    Sweep,
    Var,
    effects,
    walk,
)
from arrkernel.optimise.clusters import keeps_order
from arrkernel.optimise.cost import Machine, arithmetic, inner_sweeps, is_flat, is_speculatable
from arrkernel.optimise.footprints import accesses
from arrkernel.optimise.structure import (
    Restructurer,
    bodies,
    folded_values,
    substitute_statements,
    with_blocks,
)

_MOST_SUNK = 4  # Cost of the scalar code that may move into an inner sweep.
_MOST_SUNK_BESIDE_LOOPS = 16
_LONG_ROW = 128
_FAR = 64  # A stride at which little is left of locality.


def flatten_nests(program: Program) -> Program:
    return _Flattener(program).run()


def collapse_axes(program: Program, machine: Machine) -> Program:
    return _Collapser(program, machine).run()


class _Flattener(Restructurer):
    def statement(self, s: Stmt) -> None:
        self.b.adopt(_in_memory_order(self.flattened(s)) if isinstance(s, Sweep) else s)

    def flattened(self, s: Sweep) -> Sweep:
        match inner_sweeps(s):
            case [inner] if not (inner.scans or s.segment):
                at = s.body.body.index(inner)
            case _:
                return s
        after = s.body.body[at + 1 :]
        if not all(isinstance(x, Op) for x in after):
            return s
        gates = {x.binds[0]: x for x in after if not x.free.isdisjoint(inner.binds)}
        before = s.body.body[:at] + tuple(x for x in after if x not in gates.values())
        written = self.aliases.closure(effects(s).writes)
        most_sunk = _MOST_SUNK if is_flat(inner) else _MOST_SUNK_BESIDE_LOOPS
        can_sink = arithmetic(before) <= most_sunk and all(
            is_speculatable(part) or (isinstance(part, Load) and part.array not in written)
            for part in before
        )
        is_rectangular = all(s.free.issuperset(extent.variables) for extent in inner.extents)
        if not (can_sink and is_rectangular and gates.keys().isdisjoint(Block(before).free)):
            return s
        if any(isinstance(x, Store) and x.contested for x in walk(inner)):
            return s  # Apart, it still shows that only the inner points contest.
        if (sunk := _sunk_folds(s, inner, gates)) is None:
            return s
        body = Block(before + inner.body.body + sunk[1])
        indices, extents = s.indices + inner.indices, s.extents + inner.extents
        return Sweep(indices, extents, body, sunk[0], span=inner.span)


def _sunk_folds(
    outer: Sweep, inner: Sweep, gates: dict[Any, Stmt]
) -> tuple[tuple[Fold, ...], tuple[Stmt, ...]] | None:
    """The folds of both sweeps as one, if the outer ones only pass the inner ones on. They may do
    so through *gates*, which choose between an inner total and the neutral."""
    totals: dict[Any, Fold] = {fold.results: fold for fold in inner.folds}
    folds, moved = [], []
    for fold in outer.folds:
        source, gate = totals.get(fold.values), gates.get(fold.values[0])
        if isinstance(gate, Op) and gate.op == "select" and gate.args[2:] == fold.operator.neutral:
            source = totals.get(gate.args[1:2]) if gate.args[0] not in inner.binds else None
        if source is None or source.operator is not fold.operator:
            return None
        if isinstance(gate, Op):
            moved.append(replace(gate, args=(gate.args[0], *source.values, gate.args[2])))
        folds.append(fold if gate else replace(source, results=fold.results))
    is_whole = len(moved) == len(gates) and len(folds) == len(inner.folds)
    return (tuple(folds), tuple(moved)) if is_whole else None


def distance_moved(s: Stmt, axis: Var) -> int:
    """How far a step along an axis moves a statement's accesses. Stores count double."""
    total = 0
    for array, found in accesses(s).items():
        for access in found:
            step = abs(array.offset(access.indices).coefficient(axis).estimate())
            total += (min(step, _FAR) + step.bit_length()) * (1 + access.writes)
    return total


def _in_memory_order(s: Sweep) -> Sweep:
    if len(s.indices) == 1 or keeps_order(s):
        return s
    axes = sorted(zip(s.indices, s.extents), key=lambda axis: -distance_moved(s, axis[0]))
    indices, extents = zip(*axes)
    return s if indices == s.indices else replace(s, indices=indices, extents=extents)


class _Collapser(Restructurer):
    """Two axes become one where every array is contiguous across them, through flat views."""

    def __init__(self, program: Program, machine: Machine) -> None:
        super().__init__(program)
        self.machine = machine

    def keeps_rows(self, s: Sweep) -> bool:
        """A CPU gains nothing from joining long rows, and tiles loops over them in time."""
        is_stepped = self.loop_depth > 0 and not self.machine.is_gpu
        return is_stepped and s.extents[-1].estimate() >= _LONG_ROW

    def statement(self, s: Stmt) -> None:
        if isinstance(s, Sweep) and self.sweep_depth == 0 and not self.keeps_rows(s):
            while (collapsed := self.collapse_one(s)) is not None:
                s = collapsed
        self.b.adopt(s)

    def collapse_one(self, s: Sweep) -> Sweep | None:
        for inner in walk(s):
            for axis in range(len(inner.indices) - 1 if isinstance(inner, Sweep) else 0):
                assert isinstance(inner, Sweep)
                if (dimensions := _contiguous_dimensions(s, inner, axis)) is not None:
                    return self.collapse(s, inner, axis, dimensions)
        return None

    def collapse(
        self, root: Sweep, s: Sweep, axis: int, dimensions: dict[Array, tuple[int, int]]
    ) -> Sweep:
        slow, fast = s.indices[axis : axis + 2]
        extent = s.extents[axis] * s.extents[axis + 1]
        flat = self.b.counter(extent, "")
        views = {}
        for array, (outer, inner) in dimensions.items():
            shape = _put(array.shape, inner, array.shape[outer] * array.shape[inner], outer)
            strides = _put(array.strides, inner, array.strides[inner], outer)
            views[array] = self.b.view(array, ZERO, shape, strides)

        def flatten(access: Stmt) -> Stmt:
            if not isinstance(access, Load | Store) or fast not in access.free:
                return access
            outer, inner = dimensions[access.array]
            at = (access.indices[outer] - slow) * access.array.shape[inner] + flat
            indices = _put(access.indices, inner, at, outer)
            return replace(access, array=views[access.array], indices=indices)

        indices = _put(s.indices, axis + 1, flat, axis)
        extents = _put(s.extents, axis + 1, extent, axis)
        collapsed = replace(substitute_statements(s, flatten), indices=indices, extents=extents)
        return _replaced(root, s, collapsed)


def _put(parts: tuple[Any, ...], at: int, part: Any, dropped: int) -> tuple[Any, ...]:
    return tuple(part if k == at else old for k, old in enumerate(parts) if k != dropped)


def _replaced(s: Stmt, old: Stmt, new: Stmt) -> Any:
    if s is old:
        return new
    blocks = [Block(tuple(_replaced(x, old, new) for x in b.body), b.results) for b in bodies(s)]
    return with_blocks(s, blocks)


def _contiguous_dimensions(root: Sweep, s: Sweep, axis: int) -> dict[Array, tuple[int, int]] | None:
    """The two dimensions that two neighbouring axes walk in each array, if that is all they do."""
    slow, fast = pair = s.indices[axis : axis + 2]
    if not all(root.free.issuperset(extent.variables) for extent in s.extents[axis : axis + 2]):
        return None
    dimensions: dict[Array, tuple[int, int]] = {}
    if any(var in pair for value in folded_values(s) for var in value.variables):
        return None
    for part in s.body.body:
        if part.free.isdisjoint(pair):
            continue
        uses = [
            x for x in walk(part) if isinstance(x, Load | Store) and not x.free.isdisjoint(pair)
        ]
        rest = substitute_statements(part, _without_indices)
        if not rest.free.isdisjoint(pair):
            return None
        for use in uses:
            array, at = use.array, use.indices
            moving = [d for d, index in enumerate(at) if not {*pair}.isdisjoint(index.variables)]
            if array not in root.free or len(moving) != 2 or fast not in at:
                return None
            inner = at.index(fast)
            (outer,) = set(moving) - {inner}
            is_contiguous = (
                {*pair}.isdisjoint((at[outer] - slow).variables)
                and array.shape[inner] == s.extents[axis + 1]
                and array.strides[outer] == array.strides[inner] * array.shape[inner]
            )
            if not is_contiguous or dimensions.setdefault(array, (outer, inner)) != (outer, inner):
                return None
    return dimensions


def _without_indices(s: Stmt) -> Stmt:
    return replace(s, indices=()) if isinstance(s, Load | Store) else s
