"""Deciding how a sweep runs: the order of its axes, and which get the lanes and the threads.

A nest has lanes along at most one axis. Everything inside that axis runs in sequence, in all lanes
at once. So each sweep weighs taking the lanes against leaving them to the sweeps inside it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache

from arrkernel import ir
from arrkernel.cpu.costs import Costs, Lanes, Sizes, likely, likely_extents
from arrkernel.cpu.machine import cache_bytes
from arrkernel.cpu.scalars import is_math
from arrkernel.cpu.sharing import Sharing, arrays_of
from arrkernel.cpu.staging import RowCopy
from arrkernel.cpu.tuning import Tuning
from arrkernel.cpu.uniformity import varies, varying_in

_MOST_LANES = 64
MOST_PRIVATE_BYTES = 1 << 20
_MOST_WIDENED_STATEMENTS = 128
SMALL_BODY = 32  # Statements. Another copy of so few compiles quickly.


class Tail(Enum):
    """What a vector loop does about an extent that is no multiple of its width."""

    NONE = "none"  # It is one.
    MERGED = "merged"  # Every step may be a partial one: the least code.
    SEPARATE = "separate"  # Full steps, and another copy of the body for the rest.


@dataclass(frozen=True)
class Plan:
    order: tuple[int, ...]  # The axes, outermost first.
    cycles: float
    lane_axis: int | None = None
    width: int = 1
    unit: int = 1  # The width before any widening.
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
        self.cheapest = cache(self._choose_lanes)
        self.costs = Costs(tuning.machine, lambda sweep: self.cheapest(sweep).cycles)
        self.given: dict[ir.Sweep, Plan] = {}  # The plans of sweeps that were made for them.

    def plan(self, sweep: ir.Sweep, repeats: float, under: Lanes, may_thread: bool) -> Plan:
        """`repeats` is how often the sweep is likely to run, and `under` the lanes around it."""
        if under.width > 1:
            plan = Plan(self.order(sweep), 0)
            if may_thread and not varies([self.sizes.work(sweep)[0]], under.varying):
                plan = replace(plan, cycles=self.costs.serial(sweep, under))
        else:
            plan = self.given.get(sweep) or self.cheapest(sweep)
            if plan.lane_axis is not None:
                is_hot = plan.cycles * repeats >= self.tuning.hot_cycles
                if is_hot and sweep not in self.given:
                    plan = self.widened(sweep, plan)
                tail = plan.tail if plan.tail is Tail.MERGED else self._tail(sweep, plan, is_hot)
                plan = replace(plan, tail=tail, is_hot=is_hot)
        shared = self._choose_threads(sweep, plan) if may_thread and plan.cycles else plan
        return plan if shared.histograms and under.width > 1 else shared

    # Lanes

    def _choose_lanes(self, sweep: ir.Sweep) -> Plan:
        order, forced = self.order(sweep), self.tuning.lanes
        scalar = Plan(order, self.costs.serial(sweep, Lanes()))
        if forced == "none" or (forced == "inner" and not self.sharing(sweep).is_innermost):
            return scalar
        lifted = [plan for axis in reversed(order) if (plan := self.lift(sweep, axis, order))]
        if lifted and forced != "best":
            return lifted[0 if forced == "inner" else -1]
        return min([scalar, *lifted], key=lambda plan: plan.cycles)

    def lift(self, sweep: ir.Sweep, axis: int, order: tuple[int, ...]) -> Plan | None:
        sharing, var = self.sharing(sweep), sweep.indices[axis]
        longest = sweep.extents[axis].interval[1]
        if longest < 2 or not sharing.allows_lanes(axis):
            return None
        has_branches = any(isinstance(s, ir.If) for s in sharing.statements)
        if longest < 4 and has_branches and not self.tuning.machine.has_cheap_masks:
            return None
        prefixes = [result for scan in sweep.scans for result in scan.results]
        varying = varying_in(sweep.body, [var, *prefixes])
        width = min(self._natural_width(sharing, varying), 1 << (longest - 1).bit_length())
        if longest < width and self._avoids_masks(sharing, axis):
            width //= 2
        shapes = (s.array.shape for s in sharing.statements if isinstance(s, ir.Alloc))
        if any(varies(shape, varying) for shape in shapes):
            return None
        if _private_bytes(sharing) * width > MOST_PRIVATE_BYTES:
            return None
        cycles = self.costs.lifted(sweep, axis, Lanes(width, var, varying))
        return Plan(order, cycles, axis, width, width)

    def _avoids_masks(self, sharing: Sharing, axis: int) -> bool:
        """Whether a short axis is better off with two narrow steps than with one masked one."""
        is_fixed = isinstance(sharing.sweep.extents[axis], ir.Const)
        is_plain = is_fixed and suits_scalar_code(sharing) and can_repeat_points(sharing)
        return is_plain and not self.tuning.machine.has_cheap_masks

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

    def order(self, sweep: ir.Sweep) -> tuple[int, ...]:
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

    def _tail(self, sweep: ir.Sweep, plan: Plan, is_hot: bool) -> Tail:
        assert plan.lane_axis is not None
        sharing, extent, width = self.sharing(sweep), sweep.extents[plan.lane_axis], plan.width
        if all(factor % width == 0 for factor in extent.terms.values()):
            return Tail.NONE
        is_small = sharing.is_innermost and len(sharing.statements) <= _MOST_WIDENED_STATEMENTS
        is_long = isinstance(extent, ir.Const) or likely_extents(sweep)[plan.lane_axis] > 4 * width
        if self.tuning.machine.has_cheap_masks:
            is_merged = not (is_hot and is_small and is_long)
        else:
            is_merged = not (is_hot and is_small) and extent.interval[0] >= width
            is_merged = is_merged and can_repeat_points(sharing)
        return Tail.MERGED if extent.interval[1] <= width or is_merged else Tail.SEPARATE

    def widened(self, sweep: ir.Sweep, plan: Plan) -> Plan:
        """The plan with several registers to a value, if that lets dependent ops overlap."""
        if plan.lane_axis is None or sweep.scans or sweep.segment:
            return plan
        sharing = self.sharing(sweep)
        carriers = [s for s in sharing.statements if isinstance(s, ir.Sweep | ir.Loop | ir.Scan)]
        chains = [var for s in (sweep, *carriers) for var in s.binds]
        if not chains and not any(map(_has_long_latency, sharing.statements)):
            return plan
        live = sum(self.costs.registers(var.dtype, plan.width) for var in chains)
        # Idle lanes cost nothing while a short inner loop waits for its own results.
        waste = 1.1 if sharing.is_innermost or len(sharing.statements) > 24 else 1.35
        for factor in (4, 2):
            if (
                live * factor <= self.tuning.machine.vector_registers / 2
                and len(sharing.statements) * factor <= _MOST_WIDENED_STATEMENTS
                and self.suits(sweep, plan, factor, cache_bytes(1) * 2 // 3, waste)
            ):
                return replace(plan, width=plan.width * factor)
        return plan

    def suits(
        self, sweep: ir.Sweep, plan: Plan, factor: int, room: int, waste: float = 1.1
    ) -> bool:
        """Whether that many times the lanes would be busy, and their own arrays stay in cache."""
        assert plan.lane_axis is not None
        extent, width = likely_extents(sweep)[plan.lane_axis], plan.width * factor
        padded, tight = (math.ceil(extent / lanes) * lanes for lanes in (width, plan.width))
        is_cached = _private_bytes(self.sharing(sweep)) * width <= room
        return width <= _MOST_LANES and padded <= waste * tight and is_cached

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
        if sweep.segment:
            growth = min(growth, sweep.segment.total.interval[1] / likely_extents(sweep)[-1])
        return cycles * growth >= 2 * self.tuning.thread_cycles

    def _is_better_inside(self, inner: ir.Sweep, around: Plan) -> bool:
        cycles = self.cheapest(inner).cycles * around.width
        can_share = self.sharing(inner).histograms(0) is not None
        return can_share and cycles >= 8 * self.tuning.thread_cycles


def suits_scalar_code(sharing: Sharing) -> bool:
    """Whether a few points run well one by one, and that copy of the body is cheap."""
    has_math = any(map(is_math, sharing.statements))
    return sharing.is_innermost and len(sharing.statements) <= SMALL_BODY and not has_math


def can_repeat_points(sharing: Sharing) -> bool:
    """Whether running a point twice does no harm, provided that the folds take it in once."""
    if sharing.sweep.scans or sharing.scatters or sharing.updates:
        return False
    read: set[ir.Array] = set()
    written: set[ir.Array] = set()
    for s in sharing.statements:
        if isinstance(s, ir.Load | ir.Store | RowCopy):
            is_write = s.is_back if isinstance(s, RowCopy) else isinstance(s, ir.Store)
            (written if is_write else read).add(s.array)
    return sharing.aliases.closure(written & sharing.outer_arrays).isdisjoint(read)


def _has_long_latency(s: ir.Stmt) -> bool:
    return isinstance(s, RowCopy | ir.Accumulate) or is_math(s)


def _private_bytes(sharing: Sharing) -> int:
    arrays = (s.array for s in sharing.statements if isinstance(s, ir.Alloc))
    return sum(likely(array.size) * array.dtype.itemsize for array in arrays)
