"""Loads, stores and atomics: find each lane's bytes, check the access, count it and make it."""

from arrkernel.sim.core.lanes import mix, read, stop, write
from arrkernel.sim.core.language import (
    Array,
    allocate_zeroed,
    apart,
    call,
    inline,
    lanes_of,
    lowest,
    peek,
    poke,
    popcount,
    size_of,
)
from arrkernel.sim.core.ordering import observe, publish, reserve
from arrkernel.sim.core.shadow import check
from arrkernel.sim.core.state import (
    GLOBAL_WINDOW_BITS,
    LOCAL_REGION,
    PAGE_BITS,
    REGIONS,
    SHARED_REGION,
    SHARED_WINDOW_BITS,
    Kind,
    Machine,
    Op,
    Page,
    Region,
    Space,
    Status,
    Warp,
)


@apart
def access(machine: Machine, warp: Warp, op: Op, lanes: int) -> None:
    addresses, base, offset = machine.addresses, warp.frame + op.base, op.offset
    if op.base_size == 8:
        for lane in range(32):
            addresses[lane] = peek(base + 8 * lane, 8) + offset
    else:
        for lane in range(32):
            addresses[lane] = peek(base + 4 * lane, 4) + offset & 0xFFFFFFFF
    shared = lanes if op.space == Space.SHARED else 0
    local = lanes if op.space == Space.LOCAL else 0
    if op.space == Space.GENERIC:
        shared = enter_window(machine, lanes, SHARED_REGION)
        local = enter_window(machine, lanes & ~shared, LOCAL_REGION)
    if local:
        access_local(machine, warp, op, local)
        lanes &= ~local
    if lanes & ~shared and not machine.status:
        access_global(machine, warp, op, lanes & ~shared)
    if shared and not machine.status:
        access_shared(machine, warp, op, shared)
    if lanes:
        note(machine, warp, op, lanes)


def enter_window(machine: Machine, lanes: int, region: int) -> int:
    """The lanes whose generic addresses are in this window. They become offsets in it."""
    inside = 0
    for lane in lanes_of(lanes):
        if machine.addresses[lane] >> GLOBAL_WINDOW_BITS == region:
            machine.addresses[lane] -= 2 * region + 1 << GLOBAL_WINDOW_BITS - 1
            inside |= 1 << lane
    return inside


def note(machine: Machine, warp: Warp, op: Op, lanes: int) -> None:
    if op.kind == Kind.ATOMIC:
        op.atomics += popcount(lanes)
    elif op.kind == Kind.LOAD and op.scope:
        op.polls += popcount(lanes)
    if warp.pc > warp.furthest:
        warp.furthest, warp.furthest_lanes = warp.pc, lanes
    elif warp.pc == warp.furthest:
        warp.furthest_lanes |= lanes
    if warp.block.index == machine.traced_block:
        if op.kind != Kind.STORE:
            warp.loaded |= lanes
        if op.kind != Kind.LOAD:
            warp.stored |= lanes
        if warp.index == machine.traced_warp:
            stop(machine, Status.TRACED_ACCESS, warp, op, lanes, 0)


@inline
def locate(machine: Machine, warp: Warp, op: Op, lanes: int, region: Region, origin: int) -> int:
    """The lanes that are inside the region, as the first must be. Sets their `offsets`."""
    size, start = op.size * op.count, region.start
    addresses, offsets, last = machine.addresses, machine.offsets, region.size - size
    inside = low_bits = 0
    for lane in lanes_of(lanes):
        offset = addresses[lane] - origin
        if 0 <= offset <= last:
            offsets[lane] = start + offset
            low_bits |= start + offset
            inside |= 1 << lane
    if not inside >> lowest(lanes) & 1:
        stop(machine, Status.BAD_ADDRESS, warp, op, lanes, 0)
    elif low_bits & size - 1:
        for lane in lanes_of(inside):
            if offsets[lane] & size - 1:
                stop(machine, Status.MISALIGNED, warp, op, 1 << lane, 0)
    return inside


def access_global(machine: Machine, warp: Warp, op: Op, lanes: int) -> None:
    machine.space = Space.GLOBAL
    left = lanes
    while left:
        number = machine.addresses[lowest(left)] >> GLOBAL_WINDOW_BITS
        region = machine.regions[number if 0 <= number < REGIONS else 0]
        group = locate(machine, warp, op, left, region, 2 * number + 1 << GLOBAL_WINDOW_BITS - 1)
        if region.constant and op.kind != Kind.LOAD:
            stop(machine, Status.READ_ONLY, warp, op, left, 0)
        if machine.status:
            return
        left &= ~group
        if not region.constant:
            if not region.pages.address:
                add_pages(machine, region)
            if not machine.status:
                check(machine, warp, op, group, region.pages, False)
            if machine.status:
                return
            count_global(machine, op, group)
        perform(machine, warp, op, group, region.host)
        if region.host_visible:  # The host may change it, so waiting for it is no deadlock.
            machine.progress += 1
        elif op.scope:
            note_poll(machine, warp, op, group)


def add_pages(machine: Machine, region: Region) -> None:
    pages = allocate_zeroed(((region.size >> PAGE_BITS) + 1) * size_of(Page))
    if pages:
        region.pages, region.next = Array[Page](pages), machine.touched
        machine.touched = region
    else:
        machine.status = Status.OUT_OF_MEMORY


def access_shared(machine: Machine, warp: Warp, op: Op, lanes: int) -> None:
    machine.space = Space.SHARED
    left = lanes
    while left:
        number = machine.addresses[lowest(left)] >> SHARED_WINDOW_BITS
        region = machine.shared_regions[number if 0 <= number < machine.shared_region_count else 0]
        left &= ~locate(machine, warp, op, left, region, 2 * number + 1 << SHARED_WINDOW_BITS - 1)
        if machine.status:
            return
    check(machine, warp, op, lanes, warp.block.pages, True)
    if machine.status:
        return
    op.shared_accesses += 1
    machine.conflicts = bank_conflicts(machine, op, lanes)
    op.bank_conflicts += machine.conflicts
    perform(machine, warp, op, lanes, warp.block.shared)
    if op.scope:
        note_poll(machine, warp, op, lanes)


def access_local(machine: Machine, warp: Warp, op: Op, lanes: int) -> None:
    machine.space = Space.LOCAL
    size = op.size * op.count
    for lane in lanes_of(lanes):
        offset = machine.addresses[lane]
        if not 0 <= offset <= machine.local_size - size or op.kind == Kind.ATOMIC:
            stop(machine, Status.BAD_ADDRESS, warp, op, 1 << lane, 0)
        elif offset & size - 1:
            stop(machine, Status.MISALIGNED, warp, op, 1 << lane, 0)
        machine.offsets[lane] = lane * machine.local_size + offset
    if not machine.status:
        move(machine, warp, op, lanes, warp.local)


def note_poll(machine: Machine, warp: Warp, op: Op, lanes: int) -> None:
    if op.kind != Kind.STORE:
        warp.polled = mix(warp.polled, machine.addresses[lowest(lanes)]) | 1
        machine.polls += 1


def count_global(machine: Machine, op: Op, lanes: int) -> None:
    if op.kind == Kind.STORE:
        op.bytes_written += popcount(lanes) * op.size * op.count
    elif op.kind == Kind.LOAD and not op.scope:
        op.bytes_read += popcount(lanes) * op.size * op.count
    else:
        return
    offsets, highest, sectors = machine.offsets, -1, 0
    for lane in lanes_of(lanes):
        sector = offsets[lane] >> 5
        if sector < highest:
            sectors += is_first(offsets, lanes, lane, 5)
        else:
            sectors += sector > highest
            highest = sector
    op.sectors += sectors


def is_first(offsets: Array[int], lanes: int, lane: int, unit_bits: int) -> bool:
    """Whether no lower lane touches the same unit of memory."""
    for other in lanes_of(lanes & (1 << lane) - 1):
        if offsets[other] >> unit_bits == offsets[lane] >> unit_bits:
            return False
    return True


def bank_conflicts(machine: Machine, op: Op, lanes: int) -> int:
    """The wavefronts beyond the fewest possible. Wide accesses go by half or quarter warps."""
    unit_bits = max(2, lowest(op.size * op.count))
    width = 128 >> unit_bits
    offsets, units, conflicts = machine.offsets, machine.values, 0
    for part in range(32 // width):
        group, busy = lanes & (1 << width) - 1 << part * width, 0
        for lane in lanes_of(group):
            unit = offsets[lane] >> unit_bits
            bank = unit & width - 1
            if busy >> bank & 1 and units[bank] != unit:
                conflicts += deepest_bank(machine, group, unit_bits) - 1
                break
            busy |= 1 << bank
            units[bank] = unit
    return conflicts


@apart
def deepest_bank(machine: Machine, lanes: int, unit_bits: int) -> int:
    offsets, in_bank, deepest = machine.offsets, machine.values, 0
    for bank in range(32):
        in_bank[bank] = 0
    for lane in lanes_of(lanes):
        bank = (offsets[lane] & 127) >> unit_bits
        if is_first(offsets, in_bank[bank], lane, unit_bits):
            in_bank[bank] |= 1 << lane
            deepest = max(deepest, popcount(in_bank[bank]))
    return deepest


@apart
def perform(machine: Machine, warp: Warp, op: Op, lanes: int, host: int) -> None:
    ordering = op.scope and (op.releases or warp.has_threads or machine.node_count)
    if ordering and not reserve(machine):
        return
    if op.kind == Kind.ATOMIC:
        for lane in lanes_of(lanes):
            update(machine, warp, op, lane, host + machine.offsets[lane], ordering)
        return
    move(machine, warp, op, lanes, host)
    if ordering:
        for lane in lanes_of(lanes):
            if op.kind == Kind.LOAD:
                observe(machine, warp, op, lane, host + machine.offsets[lane], False)
            else:
                publish(machine, warp, op, lane, host + machine.offsets[lane], False)


def update(machine: Machine, warp: Warp, op: Op, lane: int, address: int, ordering: int) -> None:
    size = op.size
    old = peek(address, size)
    first, second = read(warp, op.operands[1], lane, size), read(warp, op.operands[2], lane, size)
    poke(address, size, call(op.handler, old, first, second))
    write(warp, op.operands[0], lane, size, old)
    machine.progress += peek(address, size) != old
    if ordering:
        observe(machine, warp, op, lane, address, True)
        failed_swap = op.mode and old != first
        if not failed_swap:
            publish(machine, warp, op, lane, address, True)


@apart
def move(machine: Machine, warp: Warp, op: Op, lanes: int, host: int) -> None:
    if op.size == op.register_size == 4:
        move_sized(machine, warp, op, lanes, host, 4, 4)
    elif op.size == 8:
        move_sized(machine, warp, op, lanes, host, 8, 8)
    else:
        move_sized(machine, warp, op, lanes, host, op.size, op.register_size)


@inline
def move_sized(
    machine: Machine, warp: Warp, op: Op, lanes: int, host: int, size: int, register_size: int
) -> None:
    offsets, changed = machine.offsets, 0
    spare_bits = 64 - 8 * size if op.signed and size < register_size else 0
    for element in range(op.count):
        register, start = warp.frame + op.operands[element], host + element * size
        if op.kind == Kind.LOAD:
            for lane in lanes_of(lanes):
                value = peek(start + offsets[lane], size) << spare_bits >> spare_bits
                poke(register + lane * register_size, register_size, value)
        else:
            for lane in lanes_of(lanes):
                value = peek(register + lane * register_size, size)
                changed |= value ^ peek(start + offsets[lane], size)
                poke(start + offsets[lane], size, value)
    machine.progress += changed != 0
