"""Rough costs, in cycles of one core. They only have to rank the ways to run a nest."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from arrkernel import ir
from arrkernel.cpu.machine import Machine, cache_bytes
from arrkernel.cpu.sharing import Access, arrays_of, definition, joins_of
from arrkernel.cpu.staging import LONGEST_SHUFFLED_ROW, LONGEST_SHUFFLED_STEP, RowCopy
from arrkernel.cpu.uniformity import pattern_of, varies

_OP = 0.4
_RAGGED_EXTENT = 24
_UNKNOWN_EXTENT = 4096
_WHILE_TRIPS = 32
_MISPREDICTION = 4.0


def likely_extents(s: ir.Sweep | ir.Loop) -> list[int]:
    if isinstance(s, ir.Loop):
        return [_WHILE_TRIPS if s.trips is None else likely(s.trips)]
    return [
        likely(extent, _RAGGED_EXTENT if s.segment else _UNKNOWN_EXTENT) for extent in s.extents
    ]


def likely(size: ir.Atom, unknown: int = _UNKNOWN_EXTENT) -> int:
    """A size that depends on data may well be a difference of two unknowns."""
    if all(var.typical is not None for var in size.variables):
        return max(size.estimate(), 1)
    low, high = size.interval
    return max(min(unknown, (max(low, 0) + high + 1) // 2), low, 1)


class Sizes:
    """How many statements run, at most and as a polynomial for run time."""

    def __init__(self) -> None:
        self.most = cache(self._most)

    def _most(self, node: ir.Block | ir.Stmt) -> float:
        if isinstance(node, ir.Block):
            return sum(
                self.most(s) if s.blocks or isinstance(s, ir.Alloc) else 1 for s in node.body
            )
        if isinstance(node, ir.Alloc):
            return 1 if node.fill is None else _largest([node.array.size])
        inside = 1 + sum(map(self.most, node.blocks))
        if isinstance(node, ir.Loop):
            return inside * (math.inf if node.trips is None else _largest([node.trips]))
        return inside * _largest(node.extents) if isinstance(node, ir.Sweep) else inside

    def work(self, sweep: ir.Sweep) -> tuple[ir.Atom, int]:
        """In terms of what is known on entering the sweep, and as a likely number."""

        def count(s: ir.Stmt) -> tuple[ir.Atom, int]:
            parts = [count(each) for block in s.blocks for each in block.body if each.blocks]
            plain = 1 + sum(len(block.body) for block in s.blocks)
            exact, rough = ir.total(p[0] for p in parts) + plain, sum(p[1] for p in parts) + plain
            if isinstance(s, ir.Sweep | ir.Loop):
                extents = s.extents if isinstance(s, ir.Sweep) else (s.trips,)
                for extent, guess in zip(extents, likely_extents(s)):
                    is_known = extent is not None and sweep.free.issuperset(extent.variables)
                    exact *= extent if extent is not None and is_known else guess
                    rough *= guess
            return exact, rough

        return count(sweep)


def _largest(extents: Iterable[ir.Atom]) -> float:
    return math.prod(max(float(min(extent.interval[1], 2**63)), 1.0) for extent in extents)


@dataclass
class Lanes:
    """The lanes that a cost is taken under. One lane, with nothing varying, is scalar code."""

    width: int = 1
    var: ir.Var | None = None
    varying: set[ir.Binder] = field(default_factory=set)
    from_data: set[ir.Binder] = field(default_factory=set)  # Varying, and not just by the index.


class Costs:
    """`nested` gives the cost of a sweep in scalar code, which is free to take lanes itself."""

    def __init__(self, machine: Machine, nested: Callable[[ir.Sweep], float]) -> None:
        self.machine, self.nested = machine, nested
        self.offset = cache(_offset)

    def registers(self, dtype: np.dtype, width: int) -> float:
        return max(1.0, width * dtype.itemsize / self.machine.vector_bytes)

    def block(self, block: ir.Block, lanes: Lanes) -> float:
        return sum(self._statement(statement, lanes) for statement in block.body)

    def serial(self, sweep: ir.Sweep, lanes: Lanes) -> float:
        """A sweep whose points run one after another."""
        point = self.block(sweep.body, lanes) + 0.5
        for fold in sweep.folds:
            point += self.operator(fold.operator, lanes.width)
        joins = [join.operator for join in joins_of(sweep)]
        point = max([point, *map(_latency, joins)])
        unevenness = 3 if varies(sweep.extents, lanes.varying) else 1
        return 1 + math.prod(likely_extents(sweep)) * point * unevenness

    def lifted(self, sweep: ir.Sweep, axis: int, lanes: Lanes) -> float:
        """A sweep with lanes along one of its axes."""
        width, extents = lanes.width, likely_extents(sweep)
        extents[axis] = math.ceil(extents[axis] / width)
        steps, point, finish = math.log2(width), self.block(sweep.body, lanes) + 1, 2.0
        for join in joins_of(sweep):
            once = self.operator(join.operator, width)
            across = steps * (once + _OP * len(join.values))
            if counted_flag(sweep, join) is not None:
                point += 1
            elif isinstance(join, ir.Fold) and join.operator.commutes:
                point, finish = point + once, finish + across
            else:
                point += 1.5 * across  # Its steps wait for each other.
        point = max([point, *(_latency(fold.operator) / 2 for fold in sweep.folds)])
        return finish + math.prod(extents) * point

    def operator(self, operator: ir.Operator, width: int) -> float:
        widest = max(self.registers(var.dtype, width) for var in operator.left)
        return widest * _OP * sum(map(_weight, ir.walk(operator.body)))

    def _statement(self, s: ir.Stmt, lanes: Lanes) -> float:
        match s:
            case ir.Op():
                return self._op(s, lanes)
            case ir.Load() | ir.Store() | ir.Accumulate():
                return self._access(s, lanes)
            case ir.Sweep():
                return self.nested(s) if lanes.width == 1 else self.serial(s, lanes)
            case ir.Loop():
                trip = self.block(s.body, lanes) + 1
                if any(var.dtype.kind == "f" for var in s.carried if isinstance(var, ir.Var)):
                    trip += 4
                unevenness = 2 if varies((s.trips, s.condition), lanes.varying) else 1
                return likely_extents(s)[0] * trip * unevenness
            case ir.If():
                arms = self.block(s.then, lanes) + self.block(s.otherwise, lanes)
                return (
                    arms + 1 if varies([s.condition], lanes.varying) else arms / 2 + _MISPREDICTION
                )
            case ir.Alloc() if s.fill is not None:
                size = max(s.array.size.estimate(), 1) * s.array.dtype.itemsize * lanes.width
                return 2 + size / self.machine.vector_bytes
            case RowCopy():
                return self._row_copy(s, lanes)
            case ir.Scan():
                return self.operator(s.operator, lanes.width)
        return _OP

    def _row_copy(self, s: RowCopy, lanes: Lanes) -> float:
        step = s.offset.coefficient(lanes.var) if lanes.var else None
        length = likely(s.row.size)
        vectors = length * self.registers(s.row.dtype, lanes.width)
        if step == 1 or (step == s.row.size and s.row.size.interval[1] <= LONGEST_SHUFFLED_ROW):
            return 2 * vectors
        if s.stride != 1:
            return 1.5 * lanes.width * length
        is_cached = vectors * self.machine.vector_bytes <= cache_bytes(1) / 2
        return 20 + (5.5 if is_cached else 9) * vectors

    def _op(self, s: ir.Op, lanes: Lanes) -> float:
        cost = ir.OPS[s.op].cost * _OP
        if s.result not in lanes.varying:
            return cost
        moving = (var for arg in s.args for var in arg.variables)
        if not lanes.from_data.isdisjoint(moving):
            lanes.from_data.add(s.result)
        return cost * self.registers(s.args[-1].dtype, lanes.width)

    def _access(self, s: Access, lanes: Lanes) -> float:
        arrays, width = arrays_of(s), lanes.width
        is_update = isinstance(s, ir.Accumulate)
        scalar = len(arrays) * (1.5 if is_update else 0.6)
        if width == 1:
            return scalar
        lanes.from_data.update(lanes.varying.intersection(s.binds))
        pattern = pattern_of(self.offset(s), lanes.var, lanes.varying.__contains__)
        vector = 2 * scalar * self.registers(arrays[0].dtype, width)
        step = pattern.step
        if arrays[0] in lanes.varying:
            if step == 0:
                return vector / 2
        elif step == 0:
            return scalar + (2 * math.log2(width) if is_update else 0)
        elif step is not None and abs(step) <= LONGEST_SHUFFLED_STEP:
            return vector * (step if step > 0 else 1.5 if step == -1 else width)
        elif is_update:
            return width * scalar * 1.1
        elif pattern.irregular != 0 and lanes.from_data.isdisjoint(pattern.irregular.variables):
            return 3 * vector  # Mostly contiguous, as in a roll, or the packed store of a filter.
        return width * scalar * (1.5 if pattern.irregular != 0 else 2.5)


def _offset(access: Access) -> ir.Atom:
    return arrays_of(access)[0].offset(access.indices)


def _weight(s: ir.Stmt) -> float:
    """In an operator. Selects and logic mostly become the masks of other instructions."""
    if not isinstance(s, ir.Op):
        return 2
    if s.op == "select" or s.args[0].dtype == ir.BOOL:
        return 0.3
    return 2 if s.op in ("min", "max") and s.result.dtype.kind == "f" else ir.OPS[s.op].cost


def _latency(operator: ir.Operator) -> float:
    each = 3.0 if any(var.dtype.kind == "f" for var in operator.left) else 1.0
    return each * min(len(operator.body.body), 4)


def counted_flag(sweep: ir.Sweep, join: ir.Fold | ir.Scan) -> ir.Atom | None:
    """The boolean whose true values a fold or scan counts, if that is what it does."""
    if join.operator.primitive != "add" or join.values[0].dtype != ir.INT64:
        return None
    cast = definition(sweep, join.values[0], "cast")
    return cast.args[0] if cast and cast.args[0].dtype == ir.BOOL else None
