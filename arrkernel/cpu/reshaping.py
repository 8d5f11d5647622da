"""Choosing among the other shapes that a nest can take. Each shape has a module of its own."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from arrkernel import ir
from arrkernel.cpu.bands import cut_into_bands
from arrkernel.cpu.costs import Lanes, likely_extents
from arrkernel.cpu.filters import pack_first
from arrkernel.cpu.planner import MOST_PRIVATE_BYTES, Plan, Planner, suits_scalar_code
from arrkernel.cpu.readahead import Prefetch, read_ahead, read_picked_rows_ahead
from arrkernel.cpu.staging import stage_rows
from arrkernel.cpu.tiling import cut_into_chunks, cut_into_strips, jam
from arrkernel.cpu.trapezoids import tile_time
from arrkernel.cpu.uniformity import varies, varying_in
from arrkernel.cpu.versions import by_length, fixed_guards, without_guards
from arrkernel.cpu.wavefront import skew_rows

_MOST_JAMMED_STATEMENTS = 48
_MOST_PAIRED_STATEMENTS = 80
_SHORT_ROW = 128
_MOST_JAMMED_ROWS = 8
_JAMMED = 0.5  # What jamming leaves of a nest's cost.
_TRANSPOSED_STRIP = 64
_PRODUCT_STRIP = 192
_CHUNK = 64
_SHORTEST_VECTOR_ROW = 16
_MANY_ROWS = 64


class _Candidate(NamedTuple):
    setup: list[ir.Stmt]
    sweep: ir.Sweep
    plan: Plan


class Reshaper:
    """Its methods give statements that do the same in less time, or none if there are none."""

    def __init__(self, planner: Planner) -> None:
        self.planner, self.tuning, self.sharing = planner, planner.tuning, planner.sharing
        self._finished: set[ir.Stmt] = set()

    def loop(self, loop: ir.Loop, repeats: float, is_outermost: bool) -> list[ir.Stmt]:
        planner, tuning = self.planner, self.tuning
        if loop in self._finished or planner.sizes.most(loop) * repeats < tuning.hot_cycles:
            return []
        caches = [tuning.stripe_bytes, tuning.stream_bytes // (2 * tuning.threads)]
        found = tile_time(loop, planner.aliases, caches) if is_outermost else None
        found = found or skew_rows(loop, planner.aliases) or []
        self._finished.update(each for statement in found for each in ir.walk(statement))
        return found

    def sweep(self, sweep: ir.Sweep, repeats: float, is_outermost: bool) -> list[ir.Stmt]:
        planner, tuning = self.planner, self.tuning
        if sweep in planner.given or tuning.lanes in ("none", "inner"):
            return []
        plain = planner.cheapest(sweep)
        if plain.cycles * repeats < tuning.hot_cycles:
            return []
        if any(isinstance(s, Prefetch) for s in sweep.body.body):  # It is a reshaped nest's.
            return self._by_length(sweep, plain, repeats)
        if shape := (
            self._in_bands(sweep, plain)
            or self._in_chunks(sweep, plain)
            or pack_first(self.sharing(sweep))
            or self._without_guards(sweep)
            or self._by_length(sweep, plain, repeats)
        ):
            return shape
        candidates = () if sweep in self._finished else self._candidates(sweep, is_outermost)
        best = min(candidates, key=lambda c: c.plan.cycles, default=None)
        if best and (best.plan.cycles < plain.cycles or tuning.lanes == "outer"):
            setup, (nest, plan) = best.setup, self._jam(best.sweep, best.plan)
        elif plain.lane_axis is None:
            if sweep not in self._finished and self._waits_on_short_rows(sweep):
                paired = jam(sweep, 2, planner.aliases.closure(ir.effects(sweep).writes))
                self._finished.update(paired)
                return paired
            setup, nest, plan = [], sweep, plain
        else:
            return []

        def cost(s: ir.Stmt) -> float:
            return planner.costs.block(ir.Block((s,)), Lanes(plan.width))

        nest = read_ahead(nest, plan.width, cost, tuning.stream_bytes // 4)
        if plan.width == 1:
            nest = read_picked_rows_ahead(nest, planner.aliases, tuning.stripe_bytes)
        if nest is sweep:
            return []
        planner.given[nest] = plan
        return [*setup, nest]

    def suits_scalar_code(self, sweep: ir.Sweep) -> bool:
        """Whether a vector that is mostly idle would be slower than the points one by one."""
        return not self.tuning.machine.has_cheap_masks and suits_scalar_code(self.sharing(sweep))

    def _without_guards(self, sweep: ir.Sweep) -> list[ir.Stmt]:
        guards = fixed_guards(sweep)
        is_worthwhile = len(guards) > 1 and likely_extents(sweep)[-1] >= _SHORTEST_VECTOR_ROW
        if not is_worthwhile or sweep in self._finished or not self.sharing(sweep).is_innermost:
            return []
        shape = without_guards(sweep, guards)
        self._finished.update(ir.walk(shape[-1]))
        return shape

    def _by_length(self, sweep: ir.Sweep, plan: Plan, repeats: float) -> list[ir.Stmt]:
        """An inner sweep that may be too short for a vector, as scalar code for when it is."""
        if plan.lane_axis is None or len(sweep.indices) > 1 or not self.suits_scalar_code(sweep):
            return []
        (extent,), (length,) = sweep.extents, likely_extents(sweep)
        least = max(self.planner.widened(sweep, plan).width, _SHORTEST_VECTOR_ROW)
        is_long = length > 16 * least and all(var.typical is not None for var in extent.variables)
        if is_long or repeats < _MANY_ROWS or not extent.interval[0] < least <= extent.interval[1]:
            return []
        shape, short = by_length(sweep, least, length)
        self.planner.given[short] = Plan((0,), 0)
        return shape

    def _in_chunks(self, sweep: ir.Sweep, plan: Plan) -> list[ir.Stmt]:
        is_ordered_fold = not all(fold.operator.commutes for fold in sweep.folds)
        sharing, effects = self.sharing(sweep), ir.effects(sweep)
        if not is_ordered_fold or len(sweep.indices) > 1 or plan.lane_axis is None:
            return []
        if sweep.scans or effects.writes or effects.checks or not sharing.is_innermost:
            return []
        if likely_extents(sweep)[0] < 4 * _CHUNK * plan.width:
            return []
        return cut_into_chunks(sweep, _CHUNK)

    def _waits_on_short_rows(self, sweep: ir.Sweep) -> bool:
        """Whether each pass over a row needs the total of the last, and is too short to hide that.
        Two rows at once then take little longer than one."""
        sharing, passes = self.sharing(sweep), _inner_sweeps(sweep)
        return (
            len(sweep.indices) == 1
            and sharing.allows_lanes(0)
            and not (sweep.scans or sharing.scatters)
            and len(sharing.statements) <= _MOST_PAIRED_STATEMENTS
            and sum(bool(each.folds) for each in passes) >= 2
            and all(
                sweep.free.issuperset(each.extents[0].variables)
                and self.sharing(each).is_innermost
                and likely_extents(each)[0] <= _SHORT_ROW
                for each in passes
            )
        )

    def _in_bands(self, sweep: ir.Sweep, plan: Plan) -> list[ir.Stmt]:
        planner = self.planner
        # A matrix whose rows fit the lanes is walked in order anyway.
        is_wide = plan.lane_axis == len(sweep.indices) - 1
        is_wide = is_wide and likely_extents(sweep)[-1] > planner.widened(sweep, plan).width
        banded = cut_into_bands(self.sharing(sweep), self.tuning, is_wide)
        if banded is None:
            return []
        bands = banded.setup[-1]
        assert isinstance(bands, ir.Sweep)
        (across,) = _inner_sweeps(bands)
        if banded.is_product:
            planner.given[bands] = Plan((0,), plan.cycles * _JAMMED)
        else:
            planner.given[bands] = planner.cheapest(bands)
            planner.given[across] = planner.widened(across, planner.cheapest(across))
        return [*banded.setup, banded.rest]

    def _candidates(self, sweep: ir.Sweep, is_outermost: bool) -> Iterator[_Candidate]:
        """The shapes with lanes outside, where those get copies of rows or a tile of registers."""
        for setup, shape, order in self._strips(sweep):
            axis = order[-1]
            if not self.sharing(shape).allows_lanes(axis):
                continue
            staged = stage_rows(self.sharing(shape), axis, is_outermost) or shape
            is_jammed = bool(self._rows_to_jam(staged, axis))
            if (is_jammed or staged is not shape) and (
                plan := self.planner.lift(staged, axis, order)
            ):
                cycles = plan.cycles * (_JAMMED if is_jammed else 1)
                yield _Candidate(setup, staged, replace(plan, cycles=cycles))

    def _strips(self, sweep: ir.Sweep) -> Iterator[tuple[list[ir.Stmt], ir.Sweep, tuple[int, ...]]]:
        """The sweep as it is and in strips, each with what precedes it and its axes' order."""
        sharing, order = self.sharing(sweep), self.planner.order(sweep)
        yield [], sweep, order
        if len(order) > 1 and not sharing.is_ordered and sharing.allows_lanes(order[-1]):
            height = _TRANSPOSED_STRIP if sharing.is_innermost else _PRODUCT_STRIP
            for row_axis, lane_axis in (order[-2:], order[:-3:-1]):
                setup, strips = cut_into_strips(sweep, order, lane_axis, row_axis, height)
                yield setup, strips, tuple(range(len(order)))

    def _rows_to_jam(self, sweep: ir.Sweep, axis: int) -> list[ir.Sweep]:
        """The sweeps under the lanes whose points all load the same vectors in inner loops."""
        varying, found = varying_in(sweep.body, [sweep.indices[axis]]), []
        for rows in _inner_sweeps(sweep):
            sharing = self.sharing(rows)
            can_be_jammed = (
                len(rows.indices) == 1
                and sharing.has_fixed_operators
                and not (rows.scans or sharing.scatters or varies(rows.extents, varying))
                and not any(isinstance(s, ir.Alloc) for s in sharing.statements)
                and len(sharing.statements) <= _MOST_JAMMED_STATEMENTS
            )
            if can_be_jammed:
                shared = varying - varying_in(rows.body, rows.indices)
                inside = (s for inner in _inner_sweeps(rows) for s in inner.body.body)
                if any(isinstance(s, ir.Load) and s.result in shared for s in inside):
                    found.append(rows)
        return found

    def _jam(self, sweep: ir.Sweep, plan: Plan) -> tuple[ir.Sweep, Plan]:
        """Fill the registers with a tile of totals: some vectors wide, and some rows high."""
        assert plan.lane_axis is not None
        planner, jammed = self.planner, self._rows_to_jam(sweep, plan.lane_axis)
        if not jammed:
            return sweep, planner.widened(sweep, plan)
        registers = self.tuning.machine.vector_registers
        live = max(
            sum(planner.costs.registers(var.dtype, plan.width) for var in inner.binds) or 1
            for rows in jammed
            for inner in _inner_sweeps(rows)
        )
        factors = [factor for factor in (4, 2) if factor * live * 8 <= registers]
        room = MOST_PRIVATE_BYTES // 2
        factor = next((each for each in factors if planner.suits(sweep, plan, each, room)), 1)
        height = min(int(registers * 0.75 / (factor * live)), _MOST_JAMMED_ROWS)
        written = planner.aliases.closure(ir.effects(sweep).writes)
        body: list[ir.Stmt] = []
        for s in sweep.body.body:
            copies = (
                min(height, *likely_extents(s)) if isinstance(s, ir.Sweep) and s in jammed else 1
            )
            body += jam(s, copies, written) if isinstance(s, ir.Sweep) and copies > 1 else [s]
        return replace(sweep, body=ir.Block(tuple(body))), replace(plan, width=plan.width * factor)


def _inner_sweeps(sweep: ir.Sweep) -> list[ir.Sweep]:
    return [s for s in sweep.body.body if isinstance(s, ir.Sweep)]
