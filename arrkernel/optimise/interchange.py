"""A loop of element-wise steps becomes one sweep in which each point runs the whole loop.

An ensemble of independent simulations then needs one launch, and its state stays in registers: an
array that each point only ever touches at its own element turns into a carried scalar.
"""

from dataclasses import replace
from typing import Any

from arrkernel.ir import (
    ZERO,
    Alloc,
    Array,
    Atom,
    Block,
    Check,
    Const,
    Load,
    Loop,
    Op,
    Program,
    Stmt,
    Store,
    Sweep,
    Var,
    View,
    effects,
    inline,
    product,
)
from arrkernel.ir.nodes import Indices
from arrkernel.optimise.cost import arithmetic, is_flat, points
from arrkernel.optimise.decisions import Decision
from arrkernel.optimise.footprints import accesses, footprints, stay_apart
from arrkernel.optimise.structure import Restructurer, alias, substitute_statements

_LEAST_POINTS = 32
_MOST_REPEATED = 8  # Cost of scalar code that every point may redo, however light its own work.

Cell = tuple[Array, Indices]


def interchange_loops(program: Program, on_gpu: bool, decisions: list[Decision]) -> Program:
    return _Interchanger(program, on_gpu, decisions).run()


class _Interchanger(Restructurer):
    def __init__(self, program: Program, on_gpu: bool, decisions: list[Decision]) -> None:
        super().__init__(program)
        self.on_gpu = on_gpu
        self.decisions = decisions

    def statement(self, s: Stmt) -> None:
        sweep = self.only_sweep(s) if isinstance(s, Loop) and self.sweep_depth == 0 else None
        if isinstance(s, Loop) and sweep and self.is_legal(s, sweep) and self.pays(s, sweep):
            self.interchange(s, sweep)
        else:
            self.b.adopt(s)

    def only_sweep(self, s: Loop) -> Sweep | None:
        match [x for x in s.body.body if not isinstance(x, Op | Load | Check | Alloc)]:
            case [Sweep(folds=(), scans=()) as sweep] if s.trips and not s.condition:
                is_fixed = all(s.free.issuperset(extent.variables) for extent in sweep.extents)
                return sweep if is_fixed and is_flat(sweep) else None
        return None

    def is_legal(self, s: Loop, sweep: Sweep) -> bool:
        made = {x.array for x in s.body.body if isinstance(x, Alloc)}
        pairs = [(a, b) for a, b in zip(s.carried, s.body.results) if isinstance(a, Array)]
        if sorted(map(id, made)) != sorted(id(new) for _, new in pairs):
            return False
        if not all(self.is_own_state(sweep, *pair) for pair in pairs):
            return False
        scalar_reads = {x.array for x in s.body.body if isinstance(x, Load)}
        if not s.free.issuperset(scalar_reads):
            return False
        touched = effects(s).reads | effects(s).writes
        for array in effects(sweep).writes - made:
            if array not in s.free or array in scalar_reads:
                return False
            if not touched.isdisjoint(self.aliases.closure([array]) - {array}):
                return False
            for axis in sweep.indices:
                prints = footprints(s, axis, array, self.b.facts)
                if not stay_apart(prints, prints, self.b.facts) or any(p.operator for p in prints):
                    return False
        return True

    def is_own_state(self, sweep: Sweep, old: Array, new: Any) -> bool:
        """Whether each point reads only its own elements of `old`, and stores those of `new`."""
        stores, loads = accesses(sweep).get(new, []), accesses(sweep).get(old, [])
        places = {store.indices for store in stores}
        return (
            bool(stores)
            and len({tuple(at for at in place if at.variables) for place in places}) == 1
            and (old.shape, old.strides) == (new.shape, new.strides)
            and all(isinstance(x.statement, Store) and x.block is sweep.body for x in stores)
            and all(not x.writes and x.block and x.indices in places for x in loads)
            and all(_is_own_element(at, sweep, new) for at in places)
            and len(places) * product(sweep.extents) == new.size
        )

    def pays(self, s: Loop, sweep: Sweep) -> bool:
        repeated = arithmetic(tuple(x for x in s.body.body if x is not sweep))
        if points(sweep) < _LEAST_POINTS:
            return False
        if self.on_gpu:
            return True
        # A CPU core would stride through whatever each trip reads a new row of.
        offsets = [a.offset(x.indices) for a, found in accesses(sweep).items() for x in found]
        steps = (
            [abs(offset.coefficient(var).estimate()) for var in (s.index, sweep.indices[-1])]
            for offset in offsets
        )
        strides_by_trip = any(by_trip > by_point > 0 for by_trip, by_point in steps)
        is_light = repeated <= max(_MOST_REPEATED, arithmetic(sweep.body.body) // 8)
        return is_light and not strides_by_trip

    def interchange(self, s: Loop, sweep: Sweep) -> None:
        assert s.trips is not None
        scalar_code = tuple(x for x in s.body.body if x is not sweep and not isinstance(x, Alloc))
        entries = list(zip(s.carried, s.initial, s.body.results, s.results))
        scalars = [entry for entry in entries if isinstance(entry[0], Var)]
        arrays: Any = [entry for entry in entries if isinstance(entry[0], Array)]
        carried, initial, following, results = zip(*scalars) if scalars else ((),) * 4
        alone = Loop(s.index, s.trips, carried, initial, Block(scalar_code, following), results)
        nest = _nest(alone, sweep, arrays)
        allocs = [Alloc(new) for _, _, new, _ in arrays]
        block = Block((*allocs, nest), tuple(new for _, _, new, _ in arrays))
        has_run = self.b.op("lt", 0, s.trips)
        outcome = self.b.branch(
            has_run, lambda: inline(self.b, block, {}), lambda: [entry[1] for entry in arrays]
        )
        for entry, value in zip(arrays, outcome):
            self.b.emit(View(entry[3], value, ZERO))
        self.b.adopt(alone)  # For the carried scalars' own results, and for its checks.
        reason = "each element runs all the trips by itself, so the loop moves inside the kernel"
        self.decisions.append(Decision(s.span, sweep.span, "", True, reason))


def _is_own_element(indices: Indices, sweep: Sweep, array: Array) -> bool:
    """Whether indices are the sweep's own, and otherwise constants, as for a complex number."""
    moving = [(at, size) for at, size in zip(indices, array.shape) if at.variables]
    return len(moving) == len(sweep.indices) and {*moving} == {*zip(sweep.indices, sweep.extents)}


def _nest(loop: Loop, sweep: Sweep, arrays: list[tuple[Array, Array, Array, Array]]) -> Sweep:
    """The sweep around the loop, with each point's own elements carried as scalars."""
    sources = {new: first for _, first, new, _ in arrays}
    previous = {old: new for old, _, new, _ in arrays}
    for array in effects(sweep).writes.difference(sources):
        found = accesses(sweep)[array]
        if all(x.block is sweep.body and _is_own_element(x.indices, sweep, array) for x in found):
            is_one_layout = len({tuple(at for at in x.indices if at.variables) for x in found}) == 1
            if is_one_layout:
                sources[array] = array
    cells: dict[Cell, Var] = {
        (array, x.indices): Var(array.name, array.dtype)
        for array in sources
        for x in accesses(sweep)[array]
    }
    current: dict[Cell, Atom] = dict(cells)

    def to_scalar(x: Stmt) -> Stmt:
        if isinstance(x, Load) and x.array in previous:
            return alias(x.result, cells[previous[x.array], x.indices])
        if isinstance(x, Load) and x.array in sources:
            return alias(x.result, current[x.array, x.indices])
        return x

    body = list(loop.body.body)
    for x in sweep.body.body:
        if isinstance(x, Store) and x.array in sources:
            current[x.array, x.indices] = x.value
        else:
            body.append(substitute_statements(x, to_scalar))
    firsts, lasts = ([var.fresh() for var in cells.values()] for _ in range(2))
    is_read = Block(tuple(body), tuple(current.values())).free
    loads = [
        Load(first, sources[array], at) if var in is_read else alias(first, Const(0, var.dtype))
        for first, ((array, at), var) in zip(firsts, cells.items())
    ]
    stores = [Store(array, at, last) for last, (array, at) in zip(lasts, cells)]
    inner = replace(
        loop,
        carried=(*loop.carried, *cells.values()),
        initial=(*loop.initial, *firsts),
        body=Block(tuple(body), (*loop.body.results, *current.values())),
        results=(*loop.results, *lasts),
        span=sweep.span,
    )
    return replace(sweep, body=Block((*loads, inner, *stores)))
