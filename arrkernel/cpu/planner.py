"""Deciding how a sweep runs: the order of its axes, and which get the lanes and the threads.

A nest has lanes along at most one axis. Everything inside that axis runs in sequence, in all lanes
at once. So each sweep weighs taking the lanes against leaving them to the sweeps inside it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache

from arrkernel import ir
from arrkernel.cpu.bands import cut_into_bands
from arrkernel.cpu.costs import Costs, Lanes, Sizes, likely, likely_extents
from arrkernel.cpu.machine import cache_bytes
from arrkernel.cpu.readahead import read_ahead
from arrkernel.cpu.scalars import is_math
from arrkernel.cpu.sharing import Sharing, arrays_of
from arrkernel.cpu.staging import RowCopy, stage_rows
from arrkernel.cpu.tiling import cut_into_strips, jam
from arrkernel.cpu.trapezoids import tile_time
from arrkernel.cpu.tuning import Tuning
from arrkernel.cpu.uniformity import varies, varying_in
from arrkernel.cpu.wavefront import skew_rows

MOST_LANES = 64
_MOST_PRIVATE_BYTES = 1 << 20
_MOST_WIDENED_STATEMENTS = 128
_MOST_JAMMED_STATEMENTS = 48
_JAMMED = 0.5  # What jamming leaves of a nest's cost.
_TRANSPOSED_STRIP = 64
_PRODUCT_STRIP = 192


class Tail(Enum):
    """What a vector loop does about an extent that is no multiple of its width."""

    NONE = "none"  # It is one.
    MASKED = "masked"  # Every step is masked: the least code.
    SEPARATE = "separate"  # Full steps, and a masked copy of the body for the rest.


@dataclass(frozen=True)
class Plan:
    order: tuple[int, ...]  # The axes, outermost first.
    cycles: float
    lane_axis: int | None = None
    width: int = 1
    tail: Tail = Tail.NONE
    is_hot: bool = False
    thread_axis: int | None = None
    histograms: tuple[ir.Accumulate, ...] = ()  # Those that each thread has its own copy of.

    def on_one_thread(self) -> Plan:
        return replace(self, thread_axis=None, histograms=())

    def describe(self, sweep: ir.Sweep) -> str:
        parts, extents = [], likely_extents(sweep)
        if self.lane_axis is not None:
            parts.append(f"{self.width} lanes along {extents[self.lane_axis]}")
        if self.thread_axis is not None:
            how = " in tiles" if sweep.scans else ", a histogram each" if self.histograms else ""
            parts.append(f"threads along {extents[self.thread_axis]}{how}")
        return ", ".join(parts)


class Planner:
    def __init__(self, program: ir.Program, tuning: Tuning) -> None:
        self.tuning = tuning
        self.aliases = ir.Aliases(program)
        self.sizes = Sizes()
        self.sharing = cache(lambda sweep: Sharing(sweep, self.aliases))
        self._cheapest = cache(self._choose_lanes)
        self.costs = Costs(tuning.machine, lambda sweep: self._cheapest(sweep).cycles)
        self._reshaped: set[ir.Stmt] = set()
        self.given: dict[ir.Sweep, Plan] = {}  # The plans of sweeps that were made for them.

    def plan(self, sweep: ir.Sweep, repeats: float, under: Lanes, may_thread: bool) -> Plan:
        """`repeats` is how often the sweep is likely to run, and `under` the lanes around it."""
        if under.width > 1:
            plan = Plan(self._order(sweep), 0)
            if may_thread and not varies([self.sizes.work(sweep)[0]], under.varying):
                plan = replace(plan, cycles=self.costs.serial(sweep, under))
        else:
            plan = self.given.get(sweep) or self._cheapest(sweep)
            if plan.lane_axis is not None:
                plan = self._shape_loop(
                    sweep, plan, plan.cycles * repeats >= self.tuning.hot_cycles
                )
        shared = self._choose_threads(sweep, plan) if may_thread and plan.cycles else plan
        return plan if shared.histograms and under.width > 1 else shared

    def cycles(self, block: ir.Block) -> float:
        return self.costs.block(block, Lanes())

    # Other shapes of a nest

    def reshape(
        self, sweep: ir.Sweep, repeats: float, is_outermost: bool
    ) -> tuple[list[ir.Stmt], ir.Sweep]:
        """Statements to run first, and a sweep that is cheaper than this one, or else itself."""
        if sweep in self.given:
            return [], sweep
        best = self._cheapest(sweep)
        if best.cycles * repeats < self.tuning.hot_cycles or self.tuning.lanes in ("none", "inner"):
            return [], sweep
        if banded := self._in_bands(sweep, best):
            return banded
        chosen: tuple[list[ir.Stmt], ir.Sweep] = [], sweep
        for setup, shape, axis in self._shapes(sweep):
            if not self.sharing(shape).allows_lanes(axis):
                continue
            staged = stage_rows(self.sharing(shape), axis, is_outermost) or shape
            rows = self._rows_to_jam(staged, axis)
            if staged is shape and not rows:
                continue
            order = tuple(range(len(shape.indices))) if shape is not sweep else self._order(sweep)
            if (plan := self._lift(staged, axis, order)) is None:
                continue
            plan = replace(plan, cycles=plan.cycles * (_JAMMED if rows else 1))
            if plan.cycles < best.cycles or (self.tuning.lanes == "outer" and chosen[1] is sweep):
                best, chosen = plan, (setup, staged)
        setup, shape = chosen
        if best is not self._cheapest(sweep):
            shape, best = self._jam(shape, best)
        elif best.lane_axis is not None:
            return chosen
        under = Lanes(best.width, None, set())
        cost = lambda s: self.costs.block(ir.Block((s,)), under)
        shape = read_ahead(shape, best.width, cost, self.tuning.stream_bytes // 4)
        if shape is not sweep:
            self.given[shape] = best
        return setup, shape

    def reshape_loop(self, loop: ir.Loop, repeats: float, is_outermost: bool) -> list[ir.Stmt]:
        """Statements that do what the loop does in less time, if there are any."""
        if loop in self._reshaped or self.sizes.most(loop) * repeats < self.tuning.hot_cycles:
            return []
        caches = [self.tuning.stripe_bytes, self.tuning.stream_bytes // (2 * self.tuning.threads)]
        found = tile_time(loop, self.aliases, caches) if is_outermost else None
        found = found or skew_rows(loop, self.aliases) or []
        self._reshaped.update(each for statement in found for each in ir.walk(statement))
        return found

    def _in_bands(self, sweep: ir.Sweep, plan: Plan) -> tuple[list[ir.Stmt], ir.Sweep] | None:
        """A matrix whose rows are a single vector is walked in order anyway."""
        if plan.lane_axis != len(sweep.indices) - 1:
            return None
        if likely_extents(sweep)[-1] <= plan.width * self._widening(sweep, plan):
            return None
        banded = cut_into_bands(self.sharing(sweep), self.tuning.stream_bytes // 16)
        if banded:
            bands = banded[0][-1]
            assert isinstance(bands, ir.Sweep) and isinstance(bands.body.body[-1], ir.Sweep)
            self.given[bands] = self._cheapest(bands)
            across = bands.body.body[-1]
            self.given[across] = self._widened(across, self._cheapest(across))
        return banded

    def _widened(self, sweep: ir.Sweep, plan: Plan) -> Plan:
        if plan.lane_axis is None:
            return plan
        return replace(plan, width=plan.width * self._widening(sweep, plan))

    def _shapes(self, sweep: ir.Sweep) -> Iterator[tuple[list[ir.Stmt], ir.Sweep, int]]:
        """Equivalent sweeps, each with what must precede it and the axis for its lanes."""
        sharing, order = self.sharing(sweep), self._order(sweep)
        yield [], sweep, order[-1]
        if len(order) > 1 and not sharing.is_ordered and sharing.allows_lanes(order[-1]):
            height = _TRANSPOSED_STRIP if sharing.is_innermost else _PRODUCT_STRIP
            for row_axis, lane_axis in (order[-2:], order[:-3:-1]):
                setup, strips = cut_into_strips(sweep, order, lane_axis, row_axis, height)
                yield setup, strips, len(order) - 1

    def _rows_to_jam(self, sweep: ir.Sweep, axis: int) -> list[ir.Sweep]:
        """The sweeps under the lanes whose points all load the same vectors in inner loops."""
        varying, found = varying_in(sweep.body, [sweep.indices[axis]]), []
        for rows in sweep.body.body:
            if not isinstance(rows, ir.Sweep) or len(rows.indices) > 1:
                continue
            sharing, own = self.sharing(rows), varying_in(rows.body, rows.indices)
            if rows.scans or not sharing.has_fixed_operators or sharing.scatters:
                continue
            if varies(rows.extents, varying) or len(sharing.statements) > _MOST_JAMMED_STATEMENTS:
                continue
            inner = [s for s in rows.body.body if isinstance(s, ir.Sweep)]
            loads = [x for s in inner for x in s.body.body if isinstance(x, ir.Load)]
            is_plain = not any(isinstance(s, ir.Alloc) for s in sharing.statements)
            if is_plain and any(x.result in varying and x.result not in own for x in loads):
                found.append(rows)
        return found

    def _jam(self, sweep: ir.Sweep, plan: Plan) -> tuple[ir.Sweep, Plan]:
        """Fill the registers with a tile of totals: some vectors wide, and some rows high."""
        assert plan.lane_axis is not None
        jammed = self._rows_to_jam(sweep, plan.lane_axis)
        if not jammed:
            return replace(sweep), self._widened(sweep, plan)
        registers = self.tuning.machine.vector_registers
        inner = [[s for s in rows.body.body if isinstance(s, ir.Sweep)] for rows in jammed]
        live = max(
            sum(self.costs.registers(var.dtype, plan.width) for var in s.binds) or 1
            for sweeps in inner
            for s in sweeps
        )
        fits = (
            f
            for f in (4, 2)
            if f * live * 8 <= registers and self._suits(sweep, plan, f, _MOST_PRIVATE_BYTES // 2)
        )
        factor = next(fits, 1)
        written = self.aliases.closure(ir.effects(sweep).writes)
        body: list[ir.Stmt] = []
        for s in sweep.body.body:
            if isinstance(s, ir.Sweep) and s in jammed:
                copies = min(int(registers * 0.75 / (factor * live)), 8, likely_extents(s)[0])
                body += jam(s, copies, written) if copies > 1 else [s]
            else:
                body.append(s)
        return replace(sweep, body=ir.Block(tuple(body))), replace(plan, width=plan.width * factor)

    # Lanes

    def _choose_lanes(self, sweep: ir.Sweep) -> Plan:
        order, forced = self._order(sweep), self.tuning.lanes
        scalar = Plan(order, self.costs.serial(sweep, Lanes()))
        if forced == "none" or (forced == "inner" and not self.sharing(sweep).is_innermost):
            return scalar
        lifted = [plan for axis in reversed(order) if (plan := self._lift(sweep, axis, order))]
        if lifted and forced != "best":
            return lifted[0 if forced == "inner" else -1]
        return min([scalar, *lifted], key=lambda plan: plan.cycles)

    def _lift(self, sweep: ir.Sweep, axis: int, order: tuple[int, ...]) -> Plan | None:
        sharing, var = self.sharing(sweep), sweep.indices[axis]
        longest = sweep.extents[axis].interval[1]
        if longest < 2 or not sharing.allows_lanes(axis):
            return None
        prefixes = [result for scan in sweep.scans for result in scan.results]
        varying = varying_in(sweep.body, [var, *prefixes])
        width = min(self._natural_width(sharing, varying), 1 << (longest - 1).bit_length())
        shapes = (s.array.shape for s in sharing.statements if isinstance(s, ir.Alloc))
        if any(varies(shape, varying) for shape in shapes):
            return None
        if _private_bytes(sharing) * width > _MOST_PRIVATE_BYTES:
            return None
        return Plan(order, self.costs.lifted(sweep, axis, Lanes(width, var, varying)), axis, width)

    def _natural_width(self, sharing: Sharing, varying: set[ir.Binder]) -> int:
        """The narrowest type fills a register, unless the widest would then need more than two."""
        sizes = {array.dtype.itemsize for s in sharing.accesses for array in arrays_of(s)}
        sizes.update(
            var.dtype.itemsize
            for var in varying.difference(sharing.sweep.indices)
            if var.dtype != ir.BOOL
        )
        register = self.tuning.machine.vector_bytes
        return min(register // min(sizes, default=8), 2 * register // max(sizes, default=8))

    def _order(self, sweep: ir.Sweep) -> tuple[int, ...]:
        """The axis along which accesses jump least goes innermost."""
        axes = range(len(sweep.indices))
        if len(axes) == 1 or self.sharing(sweep).is_ordered:
            return tuple(axes)

        def jumps(axis: int) -> float:
            total = 0.0
            for access in self.sharing(sweep).accesses:
                step = self.costs.offset(access).coefficient(sweep.indices[axis]).estimate()
                total += math.log2(1 + abs(step)) * (1 if isinstance(access, ir.Load) else 2)
            return total

        return tuple(sorted(axes, key=lambda axis: -jumps(axis)))

    def _shape_loop(self, sweep: ir.Sweep, plan: Plan, is_hot: bool) -> Plan:
        assert plan.lane_axis is not None
        sharing, extent = self.sharing(sweep), sweep.extents[plan.lane_axis]
        width = plan.width
        if is_hot and sweep not in self.given:
            width *= self._widening(sweep, plan)
        is_small = sharing.is_innermost and len(sharing.statements) <= _MOST_WIDENED_STATEMENTS
        is_long = isinstance(extent, ir.Const) or likely_extents(sweep)[plan.lane_axis] > 4 * width
        masks_are_cheaper = self.tuning.machine.has_avx512 and not (is_hot and is_small and is_long)
        if all(factor % width == 0 for factor in extent.terms.values()):
            tail = Tail.NONE
        else:
            tail = (
                Tail.MASKED if extent.interval[1] <= width or masks_are_cheaper else Tail.SEPARATE
            )
        return replace(plan, width=width, tail=tail, is_hot=is_hot)

    def _widening(self, sweep: ir.Sweep, plan: Plan) -> int:
        """How many registers a value gets, so that chains of dependent ops overlap."""
        assert plan.lane_axis is not None
        sharing = self.sharing(sweep)
        chains: list[ir.Binder] = [var for fold in sweep.folds for var in fold.results]
        for s in sharing.statements:
            if isinstance(s, ir.Sweep | ir.Loop | ir.Scan) and s not in sweep.scans:
                chains += s.binds
        ops = (s for s in sharing.statements if isinstance(s, ir.Op))
        has_math = any(is_math(s) for s in ops)
        has_copies = any(isinstance(s, RowCopy) for s in sharing.statements)
        has_updates = any(isinstance(s, ir.Accumulate) for s in sharing.statements)
        if not (chains or has_math or has_copies or has_updates) or sweep.scans or sweep.segment:
            return 1
        live = sum(self.costs.registers(var.dtype, plan.width) for var in chains)
        # Idle lanes cost nothing while a short inner loop waits for its own results.
        waste = 1.1 if sharing.is_innermost or len(sharing.statements) > 40 else 1.35
        for factor in (4, 2):
            if (
                live * factor <= self.tuning.machine.vector_registers / 2
                and len(sharing.statements) * factor <= _MOST_WIDENED_STATEMENTS
                and self._suits(sweep, plan, factor, cache_bytes(1) * 2 // 3, waste)
            ):
                return factor
        return 1

    def _suits(
        self, sweep: ir.Sweep, plan: Plan, factor: int, room: int, waste: float = 1.1
    ) -> bool:
        """Whether that many times the lanes would be busy, and their own arrays stay in cache."""
        assert plan.lane_axis is not None
        extent, width = likely_extents(sweep)[plan.lane_axis], plan.width * factor
        padded, tight = (math.ceil(extent / lanes) * lanes for lanes in (width, plan.width))
        is_cached = _private_bytes(self.sharing(sweep)) * width <= room
        return width <= MOST_LANES and padded <= waste * tight and is_cached

    # Threads

    def _choose_threads(self, sweep: ir.Sweep, plan: Plan) -> Plan:
        threads = self.tuning.threads
        if threads == 1 or not self._may_be_large(sweep, plan.cycles):
            return plan
        sharing, extents = self.sharing(sweep), likely_extents(sweep)
        options = []
        for axis in plan.order:
            histograms = sharing.histograms(axis)
            unit = plan.width if axis == plan.lane_axis else 1
            if histograms is not None and sweep.extents[axis].interval[1] > unit:
                pieces = max(extents[axis] / unit, 1)
                balance = pieces / (math.ceil(pieces / threads) * threads)
                options.append((min(balance, 0.85), -len(histograms), axis, tuple(histograms)))
        if not options:
            return plan
        balance, _, axis, copied = max(options, key=lambda option: option[:2])
        inner = (s for s in sharing.statements if isinstance(s, ir.Sweep))
        if balance < 0.85 and any(self._is_better_inside(each, plan) for each in inner):
            return plan
        return replace(plan, thread_axis=axis, histograms=copied)

    def _may_be_large(self, sweep: ir.Sweep, cycles: float) -> bool:
        """Whether the sweep may be worth threads, for some sizes within their intervals."""
        if self.sizes.most(sweep) < self.tuning.thread_cycles:
            return False
        work, likely_work = self.sizes.work(sweep)
        growth = min(work.interval[1], 2**63) / likely_work
        return cycles * growth >= 2 * self.tuning.thread_cycles

    def _is_better_inside(self, inner: ir.Sweep, around: Plan) -> bool:
        cycles = self._cheapest(inner).cycles * around.width
        can_share = self.sharing(inner).histograms(0) is not None
        return can_share and cycles >= 8 * self.tuning.thread_cycles


def _private_bytes(sharing: Sharing) -> int:
    arrays = (s.array for s in sharing.statements if isinstance(s, ir.Alloc))
    return sum(likely(array.size) * array.dtype.itemsize for array in arrays)
