"""Happens-before: which earlier accesses a thread is ordered after.

Each block has a clock, which ticks whenever its threads synchronise, and an access is stamped with
it. Barriers and `__syncwarp` only have to remember a time. Order that passes through memory (a
fence, then a write that another thread reads, then a fence) needs a set of accesses for each thread
and address. Vector clocks over millions of threads would not fit, so a set is a `Node` in a graph:
a union costs one node, and membership is a search from the newest nodes, which can be resumed.
"""

from arrkernel.sim.core.lanes import mix
from arrkernel.sim.core.language import (
    Array,
    allocate_zeroed,
    apart,
    clear,
    free,
    lanes_of,
    reallocate,
    size_of,
)
from arrkernel.sim.core.state import (
    ALL_LANES,
    CLOCK_SHIFT,
    ROOTS,
    SEARCH_BUCKETS,
    THREAD_SHIFT,
    Block,
    Fence,
    Location,
    Machine,
    Node,
    Op,
    Scope,
    Space,
    Status,
    Thread,
    Warp,
)

NODES_AN_INSTRUCTION = 8192


def tick(machine: Machine, block: Block) -> int:
    """A time that is later than all of the block's accesses so far."""
    block.clock = min(block.clock + 1, machine.clock_limit)
    return block.clock


@apart
def reserve(machine: Machine) -> bool:
    """Make room for all that one instruction can add."""
    if machine.node_count + NODES_AN_INSTRUCTION > machine.node_capacity:
        capacity = 2 * (machine.node_count + NODES_AN_INSTRUCTION)
        nodes = 0
        if capacity < 1 << 32:
            nodes = reallocate(machine.nodes.address, capacity * size_of(Node))
        if not nodes:
            machine.status = Status.OUT_OF_MEMORY
            return False
        machine.nodes, machine.node_capacity = Array[Node](nodes), capacity
    if 2 * machine.location_count + 64 > machine.location_capacity:
        old, old_capacity = machine.locations, machine.location_capacity
        capacity = max(256, 2 * old_capacity)
        table = allocate_zeroed(capacity * size_of(Location))
        if not table:
            machine.status = Status.OUT_OF_MEMORY
            return False
        machine.locations, machine.location_capacity = Array[Location](table), capacity
        for index in range(old_capacity):
            entry = old[index]
            if entry.key:
                moved = location_of(machine, entry.key)
                moved.key, moved.owner = entry.key, entry.owner
                moved.to_device, moved.to_block = entry.to_device, entry.to_block
        free(old.address)
    return True


def location_of(machine: Machine, key: int) -> Location:
    """The entry for an address, or the empty one where it would go."""
    index = mix(0, key)
    while True:
        entry = machine.locations[index & machine.location_capacity - 1]
        if entry.key == key or not entry.key:
            return entry
        index += 1


def add_node(machine: Machine, left: int, right: int) -> int:
    machine.node_count += 1
    node = machine.nodes[machine.node_count]
    clear(node.address, size_of(Node))
    node.left, node.right = left, right
    return machine.node_count


@apart
def union(machine: Machine, a: int, b: int) -> int:
    older, newer = min(a, b), max(a, b)
    if not older or older == newer:
        return newer
    node = machine.nodes[newer]
    if node.left == older or node.right == older:
        return newer
    if older != machine.joined_left or newer != machine.joined_right:
        machine.joined_left, machine.joined_right = older, newer
        machine.joined = add_node(machine, newer, older)
    return machine.joined


def accesses_of(machine: Machine, warp: Warp, lanes: int, time: int, parent: int) -> int:
    """`parent`, and what these lanes did before `time`."""
    number = add_node(machine, parent, 0)
    node = machine.nodes[number]
    node.block, node.warp, node.lanes, node.lanes_time = warp.block.index, warp.index, lanes, time
    return number


def thread_of(warp: Warp, lane: int) -> Thread:
    """Most warps never order anything through memory, so their threads are set up on first use."""
    if not warp.has_threads:
        warp.has_threads = 1
        clear(warp.threads.address, 32 * size_of(Thread))
    return warp.threads[lane]


def record_fence(machine: Machine, warp: Warp, lane: int, time: int, fence: Fence) -> None:
    known = warp.threads[lane].known
    if warp.has_pair_times:
        for other in range(32):
            paired = warp.pair_times[32 * lane + other]
            if other != lane and paired > max(warp.sync_time, warp.block.barrier_time):
                known = accesses_of(machine, warp, 1 << other, paired, known)
    fence.lanes_time, fence.warp_time = time, warp.sync_time
    fence.block_time, fence.block_known = warp.block.barrier_time, warp.block.known
    fence.known, fence.node = known, 0


def node_for(machine: Machine, warp: Warp, lane: int, fence: Fence) -> int:
    number = accesses_of(machine, warp, 1 << lane, fence.lanes_time, fence.known)
    node = machine.nodes[number]
    node.right = fence.block_known
    node.warp_time, node.block_time = fence.warp_time, fence.block_time
    return number


def covered_by(machine: Machine, warp: Warp, lane: int, fence: Fence) -> int:
    if fence.lanes_time and not fence.node:
        fence.node = node_for(machine, warp, lane, fence)
    return fence.node


@apart
def fence(machine: Machine, warp: Warp, op: Op, lanes: int) -> None:
    if not reserve(machine):
        return
    time = tick(machine, warp.block)
    for lane in lanes_of(lanes):
        thread = thread_of(warp, lane)
        if op.acquires:
            if op.scope == Scope.DEVICE:
                seen = union(machine, warp.seen, warp.block.seen)
                seen = union(machine, thread.seen_in_device, seen)
                thread.known = union(machine, thread.known, seen)
                thread.seen_in_device = thread.seen_by_atomic = 0
            thread.known = union(machine, thread.known, thread.seen_in_block)
            thread.seen_in_block = 0
        if op.releases:
            record_fence(machine, warp, lane, time, thread.block_fence)
            if op.scope == Scope.DEVICE:
                record_fence(machine, warp, lane, time, thread.device_fence)
                warp.fenced_lanes |= 1 << lane


@apart
def hand_on_fences(machine: Machine, warp: Warp, lanes: int) -> None:
    """A fence has sent its thread's writes out, so after a barrier any thread may raise the flag.

    The PTX model wants another fence after the barrier. Hardware and much real code do not.
    """
    lanes &= warp.fenced_lanes
    if not lanes or not reserve(machine):
        return
    warp.fenced_lanes &= ~lanes
    time = number = 0
    for lane in lanes_of(lanes):
        fence = warp.threads[lane].device_fence
        if fence.lanes_time == time:
            machine.nodes[number].lanes |= 1 << lane
        else:
            time, number = fence.lanes_time, node_for(machine, warp, lane, fence)
            warp.fenced = union(machine, warp.fenced, number)
        if fence.known != machine.nodes[number].left:
            warp.fenced = union(machine, warp.fenced, fence.known)


@apart
def observe(machine: Machine, warp: Warp, op: Op, lane: int, key: int, atomic: int) -> None:
    """A strong read learns what has been released through its address."""
    location = location_of(machine, key)
    ours = location.owner == warp.block.index
    if not location.key or (machine.space == Space.SHARED and not ours):
        return
    in_block = location.to_block if ours else 0
    in_device = location.to_device if op.scope == Scope.DEVICE else 0
    thread = thread_of(warp, lane)
    before = thread.known + thread.seen_in_device
    if op.acquires:
        thread.known = union(machine, thread.known, union(machine, in_block, in_device))
    else:
        thread.seen_in_block = union(machine, thread.seen_in_block, in_block)
        thread.seen_in_device = union(machine, thread.seen_in_device, in_device)
        if atomic:
            thread.seen_by_atomic = 1
    warp.informed_lanes |= (thread.known + thread.seen_in_device != before) << lane


@apart
def publish(machine: Machine, warp: Warp, op: Op, lane: int, key: int, atomic: int) -> None:
    """A strong write releases what its thread's fences cover. An atomic keeps what was there."""
    thread = thread_of(warp, lane)
    to_block = to_device = 0
    if op.releases:
        own = Fence(machine.values.address)
        record_fence(machine, warp, lane, tick(machine, warp.block), own)
        to_block = covered_by(machine, warp, lane, own)
    if op.scope == Scope.DEVICE:
        to_device = to_block if to_block else covered_by(machine, warp, lane, thread.device_fence)
    if not to_block:
        same = to_device and thread.block_fence.lanes_time == thread.device_fence.lanes_time
        to_block = to_device if same else covered_by(machine, warp, lane, thread.block_fence)
    if op.scope == Scope.DEVICE:
        to_device = union(machine, to_device, union(machine, warp.fenced, warp.block.fenced))
    location = location_of(machine, key)
    if not location.key:
        if not to_block and not to_device:
            return
        location.key = key
        machine.location_count += 1
    ours = location.owner == warp.block.index
    if machine.space == Space.SHARED and not ours:  # An earlier block had this shared memory.
        location.to_device, location.to_block, location.owner = 0, 0, warp.block.index
    if atomic or (ours and not to_block and not to_device):
        to_device = union(machine, to_device, location.to_device)
        to_block = union(machine, to_block, location.to_block if ours else 0)
    location.to_device = to_device
    if to_block or not atomic:
        location.to_block, location.owner = to_block, warp.block.index


@apart
def synchronise_block(machine: Machine, block: Block) -> None:
    block.barrier_time = tick(machine, block)
    block.barrier_stamp = block.first_stamp | block.barrier_time << CLOCK_SHIFT
    for index in range(machine.block_warps):
        warp = block.warps[index]
        if warp.fenced_lanes:
            hand_on_fences(machine, warp, ALL_LANES)
        if warp.has_threads and machine.node_count and reserve(machine):
            block.fenced, warp.fenced = union(machine, block.fenced, warp.fenced), 0
            for lane in range(32):
                thread = warp.threads[lane]
                # CUDA's own "last block finishes" example has no fence after its atomic, only a
                # barrier. That is the one way to acquire that the PTX model does not have.
                if thread.seen_by_atomic:
                    block.known = union(machine, block.known, thread.seen_in_device)
                else:
                    block.seen = union(machine, block.seen, thread.seen_in_device)
                block.known = union(machine, block.known, thread.known)
                thread.known = thread.seen_in_device = thread.seen_by_atomic = 0


@apart
def synchronise_lanes(machine: Machine, warp: Warp, lanes: int) -> None:
    time = tick(machine, warp.block)
    if lanes == warp.live:
        warp.sync_time = time
    else:
        times = warp.pair_times
        if not warp.has_pair_times:
            warp.has_pair_times = 1
            clear(times.address, 32 * 32 * 8)
        for other in range(32):
            latest = time
            if not lanes >> other & 1:
                latest = 0
                for lane in lanes_of(lanes):
                    latest = max(latest, times[32 * lane + other])
            for lane in lanes_of(lanes):
                times[32 * lane + other] = latest
    hand_on_fences(machine, warp, lanes)
    if warp.has_threads and machine.node_count and reserve(machine):
        known = seen = 0
        for lane in lanes_of(lanes):
            thread = warp.threads[lane]
            known = union(machine, known, thread.known)
            if thread.seen_by_atomic:
                known = union(machine, known, thread.seen_in_device)
            else:
                seen = union(machine, seen, thread.seen_in_device)
        for lane in lanes_of(lanes):
            thread = warp.threads[lane]
            thread.known, thread.seen_in_device, thread.seen_by_atomic = known, seen, 0


def meet(machine: Machine, warp: Warp, lanes: int) -> None:
    """A shuffle or a vote is no fence, but the reads before it cannot see the writes after it.

    It can also tell the other lanes that a flag is up, which a fence of their own then acquires.
    """
    if lanes & warp.informed_lanes and reserve(machine):
        for lane in lanes_of(lanes & warp.informed_lanes):
            thread = warp.threads[lane]
            news = union(machine, thread.known, thread.seen_in_device)
            warp.seen = union(machine, warp.seen, news)
        warp.informed_lanes &= ~lanes
    time = tick(machine, warp.block)
    if lanes == warp.live:
        warp.meet_time = time
    else:
        for lane in lanes_of(lanes):
            warp.lane_meet_time[lane], warp.lane_meet_mask[lane] = time, lanes


@apart
def happens_before(
    machine: Machine, stamp: int, was_read: int, warp: Warp, lane: int, op: Op
) -> bool:
    """Whether the stamped access is ordered before the one that this lane makes now."""
    block = warp.block
    owner = stamp >> machine.block_shift
    time = stamp >> CLOCK_SHIFT & machine.clock_limit
    its_warp, its_lane = stamp >> THREAD_SHIFT + 5 & 31, stamp >> THREAD_SHIFT & 31
    if time == machine.clock_limit:  # The clock has stopped, so order is no longer known.
        return True
    if owner == block.index and its_warp == warp.index:
        if its_lane == lane or time < warp.sync_time:
            return True
        if warp.has_pair_times and time < warp.pair_times[32 * lane + its_lane]:
            return True
        met = warp.lane_meet_time[lane] if warp.lane_meet_mask[lane] >> its_lane & 1 else 0
        if was_read and time < max(met, warp.meet_time):
            return True
    if not machine.node_count:
        return False
    thread = thread_of(warp, lane)
    roots = machine.wanted_roots
    clear(roots.address, 8 * ROOTS)
    roots[0], roots[1] = thread.known, block.known
    # An access that goes past the L1 cache cannot be stale, so it needs no fence before it.
    if op.bypasses_cache:
        roots[2], roots[3] = thread.seen_in_device, thread.seen_in_block
        roots[4], roots[5] = warp.seen, block.seen
    start_search(machine)
    return search(machine, owner, its_warp, its_lane, time)


def start_search(machine: Machine) -> None:
    """A search from the same roots as the last goes on where that one ended."""
    changed = 0
    for index in range(ROOTS):
        changed |= machine.roots[index] ^ machine.wanted_roots[index]
        machine.roots[index] = machine.wanted_roots[index]
    if changed:
        machine.visit += 1
        machine.first_to_visit = 0
        for index in range(ROOTS):
            plan_visit(machine, machine.roots[index])


def plan_visit(machine: Machine, number: int) -> None:
    if not number:
        return
    node = machine.nodes[number]
    if node.visit != machine.visit & 0xFFFFFFFF:
        node.visit, node.next_to_visit = machine.visit, 0
        if machine.first_to_visit:
            machine.nodes[machine.last_to_visit].next_to_visit = number
        else:
            machine.first_to_visit = number
        machine.last_to_visit = number


def contains(node: Node, block: int, warp: int, lane: int, time: int) -> bool:
    if node.block != block:
        return False
    if node.warp != warp:
        return time < node.block_time
    own = node.lanes_time if node.lanes >> lane & 1 else 0
    return time < max(own, max(node.warp_time, node.block_time))


def first_visited(machine: Machine, block: int) -> int:
    """The head of a list of the nodes visited so far that may belong to this block."""
    entry = machine.buckets[block % SEARCH_BUCKETS]
    return entry & 0xFFFFFFFF if entry >> 32 == machine.visit else 0


def search(machine: Machine, block: int, warp: int, lane: int, time: int) -> bool:
    """Look among the nodes that are visited already, then go on, breadth first."""
    number = first_visited(machine, block)
    while number:
        if contains(machine.nodes[number], block, warp, lane, time):
            return True
        number = machine.nodes[number].next_in_bucket
    while machine.first_to_visit:
        number = machine.first_to_visit
        node = machine.nodes[number]
        machine.first_to_visit = node.next_to_visit
        plan_visit(machine, node.left)
        plan_visit(machine, node.right)
        if node.lanes:
            node.next_in_bucket = first_visited(machine, node.block)
            machine.buckets[node.block % SEARCH_BUCKETS] = machine.visit << 32 | number
            if contains(node, block, warp, lane, time):
                return True
    return False
