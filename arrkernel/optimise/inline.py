"""Fusion by substitution: compute an array's elements where they are read, and never store it.

This reaches through any indexing: slices, broadcasts, transposes, reshapes and gathers. A
*producer* is a sweep of scalar code that defines every element of a temporary. A *site* is a place
that will compute one of its elements, once the producers after it have been inlined too. So
deciding from the last producer to the first counts exactly how much work inlining would repeat.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from arrkernel.ir import (
    OPS,
    Aliases,
    Alloc,
    Array,
    Atom,
    Block,
    Const,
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
from arrkernel.ir.nodes import Indices
from arrkernel.optimise.cost import is_flat, points
from arrkernel.optimise.decisions import Decision
from arrkernel.optimise.footprints import Access, accesses, is_sequential
from arrkernel.optimise.simplify import Simplifier
from arrkernel.optimise.structure import bodies

# Costs, in additions.
_STREAMED_LOAD = 2.0
_CACHED_LOAD = 0.5
_STORING_IN_CACHE = 9.0  # Writing an element out, and fetching it again.
_STORING_IN_MEMORY = 18.0
_CACHE_BYTES = 2**23
_STARTING_A_SWEEP = 300.0
_LAUNCHING_A_KERNEL = 2e7
_BROADCAST = 4  # Uses of each element, past which the producer will not merge with its reader.

_MOST_BROADCAST_COST = 12
_LONGEST_CHAIN = 48  # Merging sweeps joins longer chains, without recursion.
_MOST_COPIED_STATEMENTS = 160


def inline_producers(program: Program, on_gpu: bool, decisions: list[Decision]) -> Program:
    planner = _Planner(Aliases(program), on_gpu, decisions)
    planner.plan(program.body)
    return _Inliner(program, planner.inlined).run() if planner.inlined else program


@dataclass(frozen=True)
class _Site:
    position: int  # Of the statement, in the producer's block, that it is in.
    executions: int
    is_sequential: bool
    reaches_every_element: bool
    chain: int


@dataclass
class _Producer:
    array: Array
    sweep: Sweep
    position: int
    dimensions: tuple[int, ...]  # The array's dimension for each axis of the sweep.
    # These three include the producers that only this one reads.
    cost: float = 0
    size: int = 0
    deadline: int = 0  # The first statement that overwrites what it reads.
    sites: dict[Any, _Site] = field(default_factory=dict)

    def point(self, indices: Indices) -> Indices:
        return tuple(indices[dimension] for dimension in self.dimensions)


class _Planner:
    def __init__(self, aliases: Aliases, on_gpu: bool, decisions: list[Decision]) -> None:
        self.on_gpu = on_gpu
        self.aliases = aliases
        self.decisions = decisions
        self.inlined: dict[Array, _Producer] = {}
        self.checked: set[Array] = set()  # Inlined arrays whose every load will make a check.

    def plan(self, block: Block) -> None:
        if any(isinstance(s, Alloc) for s in block.body):
            self.plan_block(block)
        for s in block.body:
            for body in bodies(s):
                self.plan(body)

    def plan_block(self, block: Block) -> None:
        users: defaultdict[Array, list[int]] = defaultdict(list)
        for position, s in enumerate(block.body):
            for array in accesses(s):
                users[array].append(position)
        producers: dict[Array, _Producer] = {}
        for s in block.body:
            if isinstance(s, Alloc) and (found := self.find_producer(s.array, block, users)):
                producers[s.array] = found
        by_position = {producer.position: producer for producer in producers.values()}
        self.measure(block, by_position, producers, users)
        for position in reversed(range(len(block.body))):
            s, producer = block.body[position], by_position.get(position)
            if producer and self.decide(producer, block, users):
                self.inlined[producer.array] = producer
            else:
                producer = None
            for array, found_accesses in accesses(s).items():
                if array in producers and producers[array].position < position:
                    for access in found_accesses:
                        _add_sites(producers[array], access, position, producer)

    def find_producer(
        self, array: Array, block: Block, users: dict[Array, list[int]]
    ) -> _Producer | None:
        if not users[array] or not self.aliases.is_alone(array) or array in block.results:
            return None
        position, *readers = users[array]
        s = block.body[position]
        if not isinstance(s, Sweep) or s.folds or s.scans or effects(s).writes != {array}:
            return None
        stores = accesses(s)[array]
        loads = [access for reader in readers for access in accesses(block.body[reader])[array]]
        if any(access.writes for access in loads) or not is_flat(s):
            return None
        first = stores[0].indices
        if not all(var in first for var in s.indices):
            return None
        producer = _Producer(array, s, position, tuple(map(first.index, s.indices)))
        is_whole = all(
            isinstance(store.statement, Store)
            and store.block is s.body
            and producer.point(store.indices) == s.indices
            for store in stores
        )
        if not is_whole or producer.point(array.shape) != s.extents:
            return None
        # Other dimensions, such as the two parts of a complex number, take constant indices.
        others = [d for d in range(len(first)) if d not in producer.dimensions]
        written = {tuple(store.indices[d] for d in others) for store in stores}
        read = {tuple(load.indices[d] for d in others) for load in loads}
        are_constant = all(isinstance(at, Const) for part in written for at in part)
        return producer if are_constant and read <= written else None

    def measure(
        self,
        block: Block,
        by_position: dict[int, _Producer],
        producers: dict[Array, _Producer],
        users: dict[Array, list[int]],
    ) -> None:
        next_write: dict[Array, int] = {}
        for position in reversed(range(len(block.body))):
            touched = effects(block.body[position])
            if producer := by_position.get(position):
                writes = (next_write.get(a) for a in self.aliases.closure(touched.reads))
                producer.deadline = min(filter(None, writes), default=len(block.body))
            next_write.update(dict.fromkeys(touched.writes, position))
        for position in sorted(by_position):
            producer = by_position[position]
            statements = list(walk(producer.sweep.body))
            producer.size = len(statements)
            producer.cost = sum(OPS[s.op].cost for s in statements if isinstance(s, Op))
            for array, loads in accesses(producer.sweep).items():
                source = producers.get(array)
                if source is producer:
                    continue
                if source and source.deadline > position:
                    producer.deadline = min(producer.deadline, source.deadline)
                is_reused = array.size.estimate() * 2 <= points(producer.sweep)
                if source and len(users[array]) == 2 and not is_reused:
                    producer.cost += source.cost
                    producer.size += source.size
                elif not _is_slice_of(array, producer):
                    producer.cost += len(loads) * (_CACHED_LOAD if is_reused else _STREAMED_LOAD)

    def decide(self, producer: _Producer, block: Block, users: dict[Array, list[int]]) -> bool:
        sites, sweep = producer.sites.values(), producer.sweep
        checks = effects(sweep).checks or not self.checked.isdisjoint(effects(sweep).reads)
        executions, elements = sum(site.executions for site in sites), points(sweep)
        recomputing = (executions - elements) * producer.cost
        is_far = elements * producer.array.dtype.itemsize > _CACHE_BYTES
        round_trip = _STORING_IN_MEMORY if is_far else _STORING_IN_CACHE
        storing = elements * round_trip + executions * _CACHED_LOAD + _STARTING_A_SWEEP
        if self.on_gpu and len(sites) == 1 and executions >= _BROADCAST * elements:
            storing += _LAUNCHING_A_KERNEL * (producer.cost <= _MOST_BROADCAST_COST)
        if (
            any(site.position >= producer.deadline for site in sites)
            or any(site.chain > _LONGEST_CHAIN for site in sites)
            or (checks and not any(site.reaches_every_element for site in sites))
            or (producer.cost > 1 and any(site.is_sequential for site in sites))
            or (len(sites) > 1 and len(sites) * producer.size > _MOST_COPIED_STATEMENTS)
            or recomputing > storing
        ):
            return False
        if checks:
            self.checked.add(producer.array)
        reason = "each element is computed where it is used"
        if executions > elements:
            reason = "computing an element again costs less than storing it"
        for reader in users[producer.array][1:]:
            span = block.body[reader].span
            self.decisions.append(Decision(sweep.span, span, producer.array.name, True, reason))
        return True


def _is_slice_of(source: Array, producer: _Producer) -> bool:
    """Whether a producer only copies rows, so that reading the original costs no more."""
    match producer.sweep.body.body:
        case Load() as load, Store() as store:
            last = producer.sweep.indices[-1]
            steps = (
                a.offset(x.indices).coefficient(last)
                for a, x in ((source, load), (store.array, store))
            )
            return all(step == 1 for step in steps)
    return False


def _add_sites(
    source: _Producer, load: Access, position: int, inlined_reader: _Producer | None
) -> None:
    point = source.point(load.indices)
    is_total = load.covers(source.sweep.extents, point)
    if inlined_reader is None:
        site = _Site(position, load.executions, is_sequential(load), is_total, 1)
        source.sites[position, load.block, point] = site
        return
    reader = inlined_reader.sweep
    is_plain = load.block is reader.body and all(
        var in reader.free or var in reader.indices for at in point for var in at.variables
    )
    for (root, scope, outer_point), outer in inlined_reader.sites.items():
        values: dict[Var, Atom] = dict(zip(reader.indices, outer_point))
        inner_point = tuple(at.substitute(values) for at in point)
        key = root, scope if is_plain else (scope, outer_point, load.block), inner_point
        reaches_all = is_total and outer.reaches_every_element
        source.sites[key] = _Site(
            outer.position, outer.executions, outer.is_sequential, reaches_all, outer.chain + 1
        )


class _Inliner(Simplifier):
    def __init__(self, program: Program, producers: dict[Array, _Producer]) -> None:
        super().__init__(program)
        self.producers = producers
        self.skipped = {producer.sweep for producer in producers.values()}

    def statement(self, statement: Stmt) -> None:
        is_storage = isinstance(statement, Alloc) and statement.array in self.producers
        if not is_storage and statement not in self.skipped:
            super().statement(statement)

    def load(self, s: Load) -> None:
        producer, indices = self.producers.get(s.array), self.each(s.indices)
        if producer and self.recall(s.array, indices) is None:
            self.values.update(zip(producer.sweep.indices, producer.point(indices)))
            self.splice(producer.sweep.body)
        super().load(s)

    def store(self, s: Store) -> None:
        if s.array not in self.producers:
            super().store(s)
            return
        value = self.value(s.value)
        if isinstance(value, Var) and not value.name:
            value.name = s.array.name
        self.remember(s.array, self.each(s.indices), value)
