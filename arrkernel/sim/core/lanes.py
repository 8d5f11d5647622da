"""Which lanes of a warp run next.

Every lane has its own pc, as on GPUs since Volta. The ready lanes with the lowest pc run together.
Code is laid out so that this makes lanes meet again where their paths join.
"""

from arrkernel.sim.core.language import apart, inline, lanes_of, peek, poke
from arrkernel.sim.core.state import NEVER, Machine, Op, Warp


@inline
def read(warp: Warp, register: int, lane: int, size: int) -> int:
    return peek(warp.frame + register + lane * size, size)


@inline
def write(warp: Warp, register: int, lane: int, size: int, value: int) -> None:
    poke(warp.frame + register + lane * size, size, value)


def read_predicate(warp: Warp, register: int, lane: int) -> int:
    return peek(warp.frame + register, 4) >> lane & 1


def write_predicate(warp: Warp, register: int, lane: int, value: int) -> None:
    others = peek(warp.frame + register, 4) & ~(1 << lane)
    poke(warp.frame + register, 4, others | (value != 0) << lane)


@apart
def stop(machine: Machine, status: int, warp: Warp, op: Op, lanes: int, detail: int) -> None:
    """Return to Python after this instruction. The first reason stands."""
    if not machine.status:
        machine.status, machine.warp, machine.op = status, warp, op
        machine.lanes, machine.detail = lanes, detail


def waiting_at(machine: Machine, warp: Warp, lane: int) -> Op:
    return machine.ops[warp.lane_pc[lane] - 1]


def park(warp: Warp, lanes: int, pc: int) -> None:
    """Take lanes out of the active ones. They will go on from `pc`."""
    warp.active &= ~lanes
    lane_pc = warp.lane_pc
    for lane in lanes_of(lanes):
        lane_pc[lane] = pc


@apart
def regroup(warp: Warp) -> None:
    park(warp, warp.active, warp.pc)
    if not warp.ready & ~warp.yielded:
        warp.yielded = 0
    first, second, active = NEVER, NEVER, 0
    for lane in lanes_of(warp.ready & ~warp.yielded):
        pc = warp.lane_pc[lane]
        if pc == first:
            active |= 1 << lane
        elif pc < first:
            first, second, active = pc, first, 1 << lane
        else:
            second = min(second, pc)
    warp.pc, warp.rejoin, warp.active = first, second, active


def wake(machine: Machine, warp: Warp, lanes: int) -> None:
    warp.ready |= lanes
    regroup(warp)
    enlist(machine, warp)


def enlist(machine: Machine, warp: Warp) -> None:
    if not warp.place:
        machine.runnable[machine.runnable_count] = warp.address
        machine.runnable_count += 1
        warp.place = machine.runnable_count


def delist(machine: Machine, warp: Warp) -> None:
    machine.runnable_count -= 1
    last = Warp(machine.runnable[machine.runnable_count])
    machine.runnable[warp.place - 1] = last.address
    last.place = warp.place
    warp.place = 0


@inline
def mix(state: int, value: int) -> int:
    """A step of a hash."""
    state = (state ^ value) * 0x2545F4914F6CDD1D
    return state ^ (state >> 29 & 0x7FFFFFFFF)
