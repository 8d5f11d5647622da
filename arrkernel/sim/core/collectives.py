"""Instructions at which threads wait for each other: those of a warp, and barriers."""

from arrkernel.sim.core.lanes import (
    park,
    read,
    read_predicate,
    regroup,
    stop,
    waiting_at,
    wake,
    write,
    write_predicate,
)
from arrkernel.sim.core.language import apart, call, clear, lanes_of, lowest, popcount, size_of
from arrkernel.sim.core.ordering import (
    covered_by,
    meet,
    record_fence,
    reserve,
    synchronise_block,
    synchronise_lanes,
    thread_of,
    tick,
    union,
)
from arrkernel.sim.core.state import (
    BARRIERS,
    Arrival,
    Barrier,
    Block,
    Collective,
    Fence,
    Machine,
    Op,
    Status,
    Warp,
)

# The operands of a collective, and those of a barrier.
RESULT, PREDICATE, SOURCE, LANE, CLAMP, MEMBERS = range(6)
NUMBER, THREADS, VOTE = range(1, 4)

UNDEFINED = 0x7FF5A5A5
"""What a shuffle gets from a lane that takes no part: a NaN, or a large integer."""


@apart
def gather(machine: Machine, warp: Warp, op: Op, lanes: int) -> None:
    """Lanes arrive at a shuffle, a vote or a `__syncwarp`."""
    members, uniform = read(warp, op.operands[MEMBERS], lowest(lanes), 4), True
    for lane in lanes_of(lanes):
        own = read(warp, op.operands[MEMBERS], lane, 4)
        uniform &= own == members
        warp.lane_pc[lane] = warp.pc
        if not own >> lane & 1:
            stop(machine, Status.BAD_MASK, warp, op, 1 << lane, own)
            return
    if uniform and members & warp.live == lanes:
        exchange(machine, warp, op, lanes, members)
        return
    warp.gathering |= lanes
    warp.ready &= ~lanes
    park(warp, lanes, warp.pc)
    complete_gatherings(machine, warp)


def members_named_by(machine: Machine, warp: Warp, lane: int) -> int:
    return read(warp, waiting_at(machine, warp, lane).operands[MEMBERS], lane, 4)


@apart
def complete_gatherings(machine: Machine, warp: Warp) -> None:
    """Lanes meet if their instructions are of one kind and name the same members."""
    left = warp.gathering
    while left:
        op = waiting_at(machine, warp, lowest(left))
        members, group = members_named_by(machine, warp, lowest(left)), 0
        for lane in lanes_of(left):
            other = waiting_at(machine, warp, lane)
            alike = other.mode == op.mode and other.size == op.size and other.handler == op.handler
            if alike and members_named_by(machine, warp, lane) == members:
                group |= 1 << lane
        left &= ~group
        if group == members & warp.live:
            exchange(machine, warp, op, group, members)
            warp.gathering &= ~group
            warp.ready |= group
    regroup(warp)


def exchange(machine: Machine, warp: Warp, op: Op, lanes: int, members: int) -> None:
    skippers = members & ~warp.live & warp.furthest_lanes
    if skippers and warp.furthest > op.beyond:
        stop(machine, Status.SKIPPED, warp, op, lanes, 32 * warp.index + lowest(skippers))
    if op.mode == Collective.SYNC:
        synchronise_lanes(machine, warp, lanes)
        return
    meet(machine, warp, lanes)
    if Collective.VOTE_ALL <= op.mode <= Collective.VOTE_BALLOT:
        vote(machine, warp, op.mode, lanes)
        return
    for lane in lanes_of(lanes):
        source = waiting_at(machine, warp, lane).operands[SOURCE]
        machine.values[lane] = read(warp, source, lane, op.size)
    if op.mode == Collective.REDUCE:
        total = machine.values[lowest(lanes)]
        for lane in lanes_of(lanes & lanes - 1):
            total = call(op.handler, total, machine.values[lane], 0)
        for lane in lanes_of(lanes):
            write(warp, waiting_at(machine, warp, lane).operands[RESULT], lane, 4, total)
    elif op.mode >= Collective.MATCH_ANY:
        match(machine, warp, op.mode, lanes)
    else:
        shuffle(machine, warp, op.mode, lanes)


def shuffle(machine: Machine, warp: Warp, mode: int, lanes: int) -> None:
    for lane in lanes_of(lanes):
        operands = waiting_at(machine, warp, lane).operands
        distance = read(warp, operands[LANE], lane, 4) & 31
        clamp = read(warp, operands[CLAMP], lane, 4)
        segment = clamp >> 8 & 31
        bound = lane & segment | clamp & 31 & ~segment
        if mode == Collective.SHUFFLE_UP:
            source = lane - distance
        elif mode == Collective.SHUFFLE_DOWN:
            source = lane + distance
        elif mode == Collective.SHUFFLE_BFLY:
            source = lane ^ distance
        else:
            source = lane & segment | distance & ~segment
        in_range = source >= bound if mode == Collective.SHUFFLE_UP else source <= bound
        source = source if in_range else lane
        value = machine.values[source] if lanes >> source & 1 else UNDEFINED
        write(warp, operands[RESULT], lane, 4, value)
        write_predicate(warp, operands[PREDICATE], lane, in_range)


def vote(machine: Machine, warp: Warp, mode: int, lanes: int) -> None:
    ballot = 0
    for lane in lanes_of(lanes):
        source = waiting_at(machine, warp, lane).operands[SOURCE]
        ballot |= read_predicate(warp, source, lane) << lane
    if mode == Collective.VOTE_ANY:
        carried = ballot != 0
    else:
        carried = ballot == lanes or (mode == Collective.VOTE_UNI and not ballot)
    for lane in lanes_of(lanes):
        result = waiting_at(machine, warp, lane).operands[RESULT]
        if mode == Collective.VOTE_BALLOT:
            write(warp, result, lane, 4, ballot)
        else:
            write_predicate(warp, result, lane, carried)


def match(machine: Machine, warp: Warp, mode: int, lanes: int) -> None:
    for lane in lanes_of(lanes):
        operands, equal = waiting_at(machine, warp, lane).operands, 0
        for other in lanes_of(lanes):
            equal |= (machine.values[other] == machine.values[lane]) << other
        unanimous = equal == lanes
        equal = equal if unanimous or mode == Collective.MATCH_ANY else 0
        write(warp, operands[RESULT], lane, 4, equal)
        write_predicate(warp, operands[PREDICATE], lane, unanimous)


@apart
def arrive(machine: Machine, warp: Warp, op: Op, lanes: int) -> None:
    """Lanes arrive at a barrier."""
    block, leader = warp.block, lowest(lanes)
    number = read(warp, op.operands[NUMBER], leader, 4)
    expected = read(warp, op.operands[THREADS], leader, 4)
    if number >= BARRIERS or expected % 32 or expected > 32 * machine.block_warps:
        stop(machine, Status.BAD_BARRIER, warp, op, lanes, 0)
        return
    barrier = block.barriers[number]
    if not barrier.arrived:
        barrier.expected, barrier.pc = expected, warp.pc - 1
        barrier.first_thread = 32 * warp.index + leader
    elif barrier.expected != expected or (
        op.aligned and not expected and barrier.pc != warp.pc - 1
    ):
        stop(machine, Status.SPLIT_BARRIER, warp, op, lanes, number)
        return
    barrier.arrived += popcount(lanes)
    if expected:
        release_to(machine, warp, barrier, lanes)
    if op.mode >= Arrival.AND:
        for lane in lanes_of(lanes):
            barrier.votes += read_predicate(warp, op.operands[VOTE], lane)
    if op.mode != Arrival.ARRIVE:
        barrier.waiting[warp.index] |= lanes
        warp.ready &= ~lanes
        park(warp, lanes, warp.pc)
        regroup(warp)
    open_if_full(machine, block, barrier)


def release_to(machine: Machine, warp: Warp, barrier: Barrier, lanes: int) -> None:
    """A barrier for a part of the block counts whole warps, and orders only those that use it."""
    if lanes >> lowest(warp.live) & 1:
        barrier.arrived += 32 - popcount(warp.live)
    if reserve(machine):
        time, fence = tick(machine, warp.block), Fence(machine.values.address)
        for lane in lanes_of(lanes):
            thread_of(warp, lane)
            record_fence(machine, warp, lane, time, fence)
            barrier.known = union(machine, barrier.known, covered_by(machine, warp, lane, fence))


@apart
def open_if_full(machine: Machine, block: Block, barrier: Barrier) -> None:
    if not barrier.arrived or barrier.arrived < (
        barrier.expected if barrier.expected else block.live
    ):
        return
    op = machine.ops[barrier.pc]
    op.barriers += 1
    if not barrier.expected:
        refuse_skippers(machine, block, barrier)
        synchronise_block(machine, block)
    for index in range(machine.block_warps):
        warp, lanes = block.warps[index], barrier.waiting[index]
        if not lanes:
            continue
        if barrier.expected and reserve(machine):
            for lane in lanes_of(lanes):
                warp.threads[lane].known = barrier.known
        if op.mode >= Arrival.AND:
            deliver_votes(machine, warp, barrier, lanes)
        wake(machine, warp, lanes)
    if block.index == machine.traced_block:
        stop(machine, Status.TRACED_PHASE, block.warps[0], op, 0, 0)
    clear(barrier.address, size_of(Barrier))


def refuse_skippers(machine: Machine, block: Block, barrier: Barrier) -> None:
    """A thread may return before a barrier, but not go round it to the code that follows."""
    op = machine.ops[barrier.pc]
    for index in range(machine.block_warps):
        warp = block.warps[index]
        skippers = warp.furthest_lanes & ~warp.live
        if skippers and warp.furthest > op.beyond:
            waiter, lane = block.warps[barrier.first_thread // 32], barrier.first_thread % 32
            stop(machine, Status.SKIPPED, waiter, op, 1 << lane, 32 * index + lowest(skippers))


def deliver_votes(machine: Machine, warp: Warp, barrier: Barrier, lanes: int) -> None:
    for lane in lanes_of(lanes):
        op = waiting_at(machine, warp, lane)
        if op.mode == Arrival.POPC:
            write(warp, op.operands[RESULT], lane, 4, barrier.votes)
        elif op.mode >= Arrival.AND:
            needed = barrier.arrived if op.mode == Arrival.AND else 1
            write_predicate(warp, op.operands[RESULT], lane, barrier.votes >= needed)
