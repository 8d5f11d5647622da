"""Shadow memory: the latest accesses to each cell, against which a new access is checked.

Atomic and volatile accesses are *strong*, and never race with each other; all others are weak. A
cell keeps its latest weak write. Of each other sort of access, any number may be unordered among
themselves, and it keeps two: the latest, and the one least likely to be ordered with the latest.
"""

from arrkernel.sim.core.lanes import stop
from arrkernel.sim.core.language import (
    Array,
    allocate_zeroed,
    apart,
    clear,
    free,
    inline,
    lanes_of,
    lowest,
)
from arrkernel.sim.core.ordering import happens_before
from arrkernel.sim.core.state import (
    CLOCK_SHIFT,
    PAGE_BITS,
    THREAD_SHIFT,
    Block,
    Kind,
    Machine,
    Op,
    Page,
    Scope,
    Status,
    Warp,
)

PAGE_SIZE = 1 << PAGE_BITS
WRITE, READ, SHARED_READ = range(3)


def plane_bytes(page: Page, stamps: int) -> int:
    return 8 * stamps * PAGE_SIZE // page.cell_size


@apart
def new_plane(machine: Machine, page: Page, stamps: int) -> Array[int]:
    plane = allocate_zeroed(plane_bytes(page, stamps))
    if not plane:
        machine.status = Status.OUT_OF_MEMORY
    return Array[int](plane)


@apart
def split(machine: Machine, page: Page, plane: Array[int], stamps: int, parts: int) -> Array[int]:
    if not plane.address:
        return plane
    finer = new_plane(machine, page, stamps)
    if finer.address:
        for cell in range(PAGE_SIZE // page.cell_size):
            for index in range(stamps):
                finer[cell * stamps + index] = plane[cell // parts * stamps + index]
    free(plane.address)
    return finer


def prepare(machine: Machine, page: Page, op: Op, size: int) -> None:
    """Give the page cells that are narrow enough, and the plane that will record this access."""
    if not page.cell_size:
        page.cell_size, page.next = size, machine.pages
        machine.pages = page
    elif size < page.cell_size:
        parts, page.cell_size = page.cell_size // size, size
        page.writes = split(machine, page, page.writes, 1, parts)
        page.reads = split(machine, page, page.reads, 2, parts)
        page.strong_writes = split(machine, page, page.strong_writes, 2, parts)
        page.strong_reads = split(machine, page, page.strong_reads, 2, parts)
    if op.kind == Kind.LOAD:
        if op.scope and not page.strong_reads.address:
            page.strong_reads = new_plane(machine, page, 2)
        elif not op.scope and not page.reads.address:
            page.reads = new_plane(machine, page, 2)
    elif op.scope and not page.strong_writes.address:
        page.strong_writes = new_plane(machine, page, 2)
    elif not op.scope and not page.writes.address:
        page.writes = new_plane(machine, page, 1)


def wipe(page: Page, plane: Array[int], stamps: int) -> None:
    if plane.address:
        clear(plane.address, plane_bytes(page, stamps))


def forget(page: Page) -> None:
    wipe(page, page.writes, 1)
    wipe(page, page.reads, 2)
    wipe(page, page.strong_writes, 2)
    wipe(page, page.strong_reads, 2)


@apart
def insist(machine: Machine, stamp: int, was_read: int, warp: Warp, lane: int, op: Op) -> None:
    if not machine.status and not happens_before(machine, stamp, was_read, warp, lane, op):
        stop(machine, Status.RACE, warp, op, 1 << lane, stamp)


@apart
def insist_on_scope(machine: Machine, stamp: int, warp: Warp, lane: int, op: Op) -> None:
    """An atomic of block scope is not atomic for the threads of other blocks."""
    if stamp and stamp >> machine.block_shift != warp.block.index:
        earlier = machine.ops[machine.sites[stamp & (1 << THREAD_SHIFT) - 1]]
        if op.scope == Scope.BLOCK or earlier.scope == Scope.BLOCK:
            insist(machine, stamp, 0, warp, lane, op)


@inline
def is_settled(stamp: int, own: int, first: int, barrier: int) -> bool:
    """Whether there is no such access, or a barrier orders it, or it is this thread's own."""
    return not stamp or first <= stamp < barrier or not (stamp ^ own) >> THREAD_SHIFT


@inline
def distance(stamp: int, own: int, first: int, barrier: int) -> int:
    """How unlikely an access is to be ordered before the successors of the access `own`."""
    if not stamp or first <= stamp < barrier:
        return 0
    if not first <= stamp <= own | (1 << CLOCK_SHIFT) - 1:
        return 3
    threads = (stamp ^ own) >> THREAD_SHIFT & 1023
    return 2 if threads > 31 else threads > 0


@inline
def remember(plane: Array[int], cell: int, own: int, first: int, barrier: int) -> None:
    latest, other = plane[2 * cell], plane[2 * cell + 1]
    plane[2 * cell] = own
    if latest and distance(latest, own, first, barrier) >= distance(other, own, first, barrier):
        plane[2 * cell + 1] = latest


@inline
def check_plainly(
    machine: Machine, block: Block, page: Page, stamp: int, lanes: int, size: int, mode: int
) -> int:
    """The usual case, with no calls: weak accesses to one page, after none but settled ones.

    Returns the lanes that are left, from the first that is not so simple.
    """
    first, barrier, offsets = block.first_stamp, block.barrier_stamp, machine.offsets
    writes, reads, cell_bits = page.writes, page.reads, lowest(page.cell_size)
    origin, cells = offsets[lowest(lanes)] & -PAGE_SIZE, size >> cell_bits
    previous = repeats = -1
    for lane in lanes_of(lanes):
        offset, own = offsets[lane] - origin, stamp | lane << THREAD_SHIFT
        if not 0 <= offset < PAGE_SIZE:
            return lanes & -1 << lane
        # Of lanes that read one address, two are witnesses enough.
        repeats, previous = repeats + 1 if offset == previous else 0, offset
        if repeats > 1:
            continue
        for cell in range(offset >> cell_bits, (offset >> cell_bits) + cells):
            written = writes[cell] if writes.address else 0
            if not is_settled(written, own, first, barrier) or (
                mode == SHARED_READ and not written
            ):
                return lanes & -1 << lane
            if mode != WRITE:
                remember(reads, cell, own, first, barrier)
                continue
            if reads.address:
                for index in range(2 * cell, 2 * cell + 2):
                    if not is_settled(reads[index], own, first, barrier):
                        return lanes & -1 << lane
                    reads[index] = 0
            writes[cell] = own
    return 0


def insist_on_pair(
    machine: Machine, plane: Array[int], cell: int, was_read: int, own: int, warp: Warp, op: Op
) -> None:
    block = warp.block
    for index in range(2 * cell, 2 * cell + 2 if plane.address else 0):
        if not is_settled(plane[index], own, block.first_stamp, block.barrier_stamp):
            insist(machine, plane[index], was_read, warp, own >> THREAD_SHIFT & 31, op)


def clear_pair(plane: Array[int], cell: int) -> None:
    if plane.address:
        plane[2 * cell] = plane[2 * cell + 1] = 0


def check_fully(machine: Machine, warp: Warp, op: Op, page: Page, own: int, mode: int) -> None:
    """One lane's access, of any sort."""
    first, barrier = warp.block.first_stamp, warp.block.barrier_stamp
    lane, cell_bits = own >> THREAD_SHIFT & 31, lowest(page.cell_size)
    start = (machine.offsets[lane] & PAGE_SIZE - 1) >> cell_bits
    for cell in range(start, start + (op.size * op.count >> cell_bits)):
        written = page.writes[cell] if page.writes.address else 0
        if not is_settled(written, own, first, barrier):
            insist(machine, written, False, warp, lane, op)
        if page.strong_writes.address:
            written = written if written else page.strong_writes[2 * cell]
            if not op.scope:
                insist_on_pair(machine, page.strong_writes, cell, False, own, warp, op)
            elif machine.has_block_atomics:
                insist_on_scope(machine, page.strong_writes[2 * cell], warp, lane, op)
                insist_on_scope(machine, page.strong_writes[2 * cell + 1], warp, lane, op)
        if op.non_coherent and written:
            stop(machine, Status.STALE, warp, op, 1 << lane, written)
        if mode == SHARED_READ and not written:
            byte = cell - start << cell_bits
            if op.used_from < byte + page.cell_size and byte < op.used_to:
                stop(machine, Status.UNWRITTEN, warp, op, 1 << lane, 0)
        if op.kind == Kind.LOAD:
            remember(page.strong_reads if op.scope else page.reads, cell, own, first, barrier)
            continue
        insist_on_pair(machine, page.reads, cell, True, own, warp, op)
        if op.scope:
            remember(page.strong_writes, cell, own, first, barrier)
            continue
        insist_on_pair(machine, page.strong_reads, cell, True, own, warp, op)
        # What is ordered after this write is ordered after all that came before it.
        page.writes[cell] = own
        clear_pair(page.reads, cell)
        clear_pair(page.strong_reads, cell)
        clear_pair(page.strong_writes, cell)


@apart
def check(
    machine: Machine, warp: Warp, op: Op, lanes: int, pages: Array[Page], shared: int
) -> None:
    """Check and record the lanes' accesses, at `machine.offsets` in the memory of `pages`."""
    block, size, page = warp.block, op.size * op.count, Page(0)
    stamp = block.first_stamp | block.clock << CLOCK_SHIFT | warp.index << THREAD_SHIFT + 5
    stamp |= op.site
    mode = SHARED_READ if shared and not machine.tolerates_unwritten else READ
    mode = WRITE if op.kind == Kind.STORE else mode
    while lanes and not machine.status:
        lane = lowest(lanes)
        previous, page = page, pages[machine.offsets[lane] >> PAGE_BITS]
        if page.address != previous.address:
            prepare(machine, page, op, size)
            if machine.status:
                return
            is_strong = op.scope or page.strong_writes.address or page.strong_reads.address
            if not is_strong and not (op.non_coherent and page.writes.address):
                if mode == WRITE:
                    lanes = check_plainly(machine, block, page, stamp, lanes, size, WRITE)
                elif mode == READ:
                    lanes = check_plainly(machine, block, page, stamp, lanes, size, READ)
                else:
                    lanes = check_plainly(machine, block, page, stamp, lanes, size, SHARED_READ)
                continue
        check_fully(machine, warp, op, page, stamp | lane << THREAD_SHIFT, mode)
        lanes &= lanes - 1
