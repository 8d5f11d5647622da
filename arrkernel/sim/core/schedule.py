"""The main loop: a few blocks are resident, and their warps take turns of random length."""

from arrkernel.sim.core.access import access
from arrkernel.sim.core.collectives import arrive, complete_gatherings, gather, open_if_full
from arrkernel.sim.core.lanes import delist, enlist, mix, park, read, regroup, stop, write
from arrkernel.sim.core.language import (
    Array,
    apart,
    call,
    clear,
    fields,
    free,
    lanes_of,
    lowest,
    peek,
    popcount,
    set_rounding,
    size_of,
)
from arrkernel.sim.core.ordering import fence
from arrkernel.sim.core.shadow import forget
from arrkernel.sim.core.state import (
    BARRIERS,
    BLOCK_INDEX_REGISTERS,
    NEVER,
    Barrier,
    Block,
    Kind,
    Machine,
    Op,
    Page,
    Status,
    Warp,
)

TO_NEAREST = 1
LONGEST_TURN = 512
PATIENCE = 256
"""The trips of a polling loop after which the warp's other lanes get a turn in any case."""
_WARP_STATE = fields(Warp)["yielded"].offset


def run(machine: Machine) -> None:
    """Go on until the fuel is spent or there is a status."""
    while machine.started < machine.resident:
        start_block(machine, machine.blocks[machine.started])
    while not machine.status and machine.fuel > 0:
        if machine.ended.address:
            machine.finished += 1
            if machine.started < machine.block_count:
                start_block(machine, machine.ended)
            machine.ended = Block(0)
        if not machine.runnable_count:
            machine.status = Status.DONE
            return
        warp = pick(machine)
        take_turn(machine, warp, 1 + random(machine, LONGEST_TURN))
        if not warp.active:
            delist(machine, warp)
            if not warp.block.live:
                machine.ended = warp.block
            elif is_stalled(machine, warp.block):
                machine.status, machine.warp = Status.STALLED, warp


def free_machine(machine: Machine) -> None:
    page = machine.pages
    while page.address:
        free(page.writes.address)
        free(page.reads.address)
        free(page.strong_writes.address)
        free(page.strong_reads.address)
        page = page.next
    region = machine.touched
    while region.address:
        free(region.pages.address)
        region.pages = Array[Page](0)
        region = region.next
    free(machine.nodes.address)
    free(machine.locations.address)


def random(machine: Machine, limit: int) -> int:
    machine.random = machine.random * 6364136223846793005 + 1442695040888963407
    return (machine.random >> 33 & 0x7FFFFFFF) * limit >> 31


def pick(machine: Machine) -> Warp:
    """Any runnable warp. One block lags, so that others overtake it."""
    warp = Warp(machine.runnable[random(machine, machine.runnable_count)])
    if warp.block.address == machine.laggard:
        warp = Warp(machine.runnable[random(machine, machine.runnable_count)])
    return warp


def is_stalled(machine: Machine, block: Block) -> bool:
    for index in range(machine.block_warps):
        if block.warps[index].ready:
            return False
    return machine.status < Status.RACE


@apart
def start_block(machine: Machine, block: Block) -> None:
    index = machine.next_block
    machine.next_block = (index + machine.block_stride) % machine.block_count
    machine.started += 1
    machine.laggard = machine.blocks[random(machine, machine.resident)].address
    block.index, block.live, block.clock = index, machine.block_threads, 1
    block.first_stamp = block.barrier_stamp = index << machine.block_shift
    block.barrier_time = block.known = block.seen = block.fenced = 0
    clear(block.barriers.address, BARRIERS * size_of(Barrier))
    for page in range(machine.shared_pages):
        forget(block.pages[page])
        machine.fuel -= 128
    x, rest = index % machine.grid_x, index // machine.grid_x
    y, z = rest % machine.grid_y, rest // machine.grid_y
    for number in range(machine.block_warps):
        warp = block.warps[number]
        clear(warp.address + _WARP_STATE, size_of(Warp) - _WARP_STATE)
        lanes = (1 << min(32, machine.block_threads - 32 * number)) - 1
        warp.live = warp.ready = warp.active = lanes
        warp.pc, warp.rejoin = machine.entry, NEVER
        for lane in range(32):
            write(warp, BLOCK_INDEX_REGISTERS, lane, 4, x)
            write(warp, BLOCK_INDEX_REGISTERS + 128, lane, 4, y)
            write(warp, BLOCK_INDEX_REGISTERS + 256, lane, 4, z)
        enlist(machine, warp)


def take_turn(machine: Machine, warp: Warp, length: int) -> None:
    ops, frame, steps = machine.ops, warp.frame, 0
    warp.resting, warp.has_run = 0, 1
    pc, active, rejoin = warp.pc, warp.active, warp.rejoin
    while steps < length:
        op = ops[pc]
        pc += 1
        steps += 1
        op.instructions += popcount(active)
        lanes = active & (peek(frame + op.guard, 4) ^ op.guard_flip)
        if op.kind == Kind.COMPUTE:
            call(op.handler, frame, op.operands.address, lanes)
        elif lanes:
            warp.pc = pc
            execute(machine, warp, op, lanes)
            pc, active, rejoin = warp.pc, warp.active, warp.rejoin
            if machine.status or warp.resting or not active:
                length = 0
        if pc >= rejoin and active:
            warp.pc = pc
            regroup(warp)
            pc, active, rejoin = warp.pc, warp.active, warp.rejoin
    warp.pc = pc
    machine.fuel -= steps
    machine.time += steps


def execute(machine: Machine, warp: Warp, op: Op, lanes: int) -> None:
    kind = op.kind
    if Kind.LOAD <= kind <= Kind.ATOMIC:
        machine.fuel -= 16
        access(machine, warp, op, lanes)
    elif kind == Kind.BRANCH:
        branch(machine, warp, op, lanes)
    elif kind == Kind.COMPUTE_ROUNDED:
        set_rounding(op.mode)
        call(op.handler, warp.frame, op.operands.address, lanes)
        set_rounding(TO_NEAREST)
    elif kind == Kind.COLLECTIVE:
        machine.fuel -= 16
        gather(machine, warp, op, lanes)
    elif kind == Kind.BARRIER:
        machine.fuel -= 16
        arrive(machine, warp, op, lanes)
    elif kind == Kind.EXIT:
        retire(machine, warp, op, lanes)
    elif kind == Kind.BRANCH_INDIRECT:
        branch_indirect(machine, warp, op, lanes)
    elif kind == Kind.FENCE:
        machine.fuel -= 16
        fence(machine, warp, op, lanes)
    elif kind == Kind.HOST:
        stop(machine, Status.HOST, warp, op, lanes, 0)
    else:
        value = machine.time + op.instructions if kind == Kind.CLOCK else warp.active
        for lane in lanes_of(lanes):
            write(warp, op.operands[0], lane, op.size, value)


def branch(machine: Machine, warp: Warp, op: Op, lanes: int) -> None:
    backward = op.target < warp.pc
    if lanes == warp.active:
        warp.pc = op.target
    else:
        op.divergent_branches += 1
        park(warp, lanes, op.target)
        regroup(warp)
    if backward and (warp.polled or machine.steering_count):
        go_round(machine, warp)


@apart
def go_round(machine: Machine, warp: Warp) -> None:
    """Lanes that poll the same addresses again let others run: those may hold what they await."""
    if warp.polled:
        idle = warp.polled == warp.last_polled and warp.active == warp.spinners
        warp.last_polled, warp.spinners, warp.polled = warp.polled, warp.active, 0
        warp.spins += 1
        if not idle and warp.spins < PATIENCE:
            return
        warp.spins, warp.resting = 0, 1
        if warp.ready != warp.active:
            warp.yielded |= warp.active
            regroup(warp)
    elif warp.ready != warp.active:
        return
    if machine.steering_count:
        look_for_repeat(machine, warp)


def look_for_repeat(machine: Machine, warp: Warp) -> None:
    """Brent's cycle detection, on all that steers the warp."""
    state = mix(mix(warp.pc, warp.active), warp.yielded)
    for lane in lanes_of(warp.live & ~warp.active):
        state = mix(state, warp.lane_pc[lane])
    for index in range(machine.steering_count):
        register, words = machine.steering[2 * index], machine.steering[2 * index + 1] // 4
        machine.fuel -= 1 + words // 8
        for word in range(words):
            state = mix(state, read(warp, register, word, 4))
    if warp.probe_trips and state == warp.probe_state:
        warp.repeats = 1
    warp.probe_trips += 1
    if popcount(warp.probe_trips) == 1:
        warp.probe_state = state


@apart
def branch_indirect(machine: Machine, warp: Warp, op: Op, lanes: int) -> None:
    first = read(warp, op.operands[0], lowest(lanes), 8)
    divergent, backward = lanes != warp.active, False
    for lane in lanes_of(lanes):
        target = read(warp, op.operands[0], lane, 8)
        if not 0 < target < machine.op_count:
            stop(machine, Status.BAD_JUMP, warp, op, 1 << lane, target)
            return
        divergent |= target != first
        backward |= target < warp.pc
        park(warp, 1 << lane, target)
    op.divergent_branches += divergent
    regroup(warp)
    if backward and (warp.polled or machine.steering_count):
        go_round(machine, warp)


@apart
def retire(machine: Machine, warp: Warp, op: Op, lanes: int) -> None:
    """Threads that exit no longer hold up the others."""
    block = warp.block
    op.divergent_branches += lanes != warp.active
    warp.live &= ~lanes
    warp.ready &= ~lanes
    warp.active &= ~lanes
    block.live -= popcount(lanes)
    machine.progress += 1
    machine.fuel -= 16
    complete_gatherings(machine, warp)
    for number in range(BARRIERS if block.live else 0):
        if block.barriers[number].arrived:
            open_if_full(machine, block, block.barriers[number])
    if not block.live and block.index == machine.traced_block:
        stop(machine, Status.TRACED_PHASE, warp, op, 0, 0)
