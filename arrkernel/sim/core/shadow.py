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
    Kind,
    Machine,
    Op,
    Page,
    Scope,
    Status,
    Warp,
)

PAGE_SIZE = 1 << PAGE_BITS


def plane_bytes(page: Page, stamps: int) -> int:
    return 8 * stamps * PAGE_SIZE // page.cell_size


@apart
def new_plane(machine: Machine, page: Page, stamps: int) -> Array[int]:
    plane = allocate_zeroed(plane_bytes(page, stamps))
    if not plane:
        machine.status = Status.OUT_OF_MEMORY
    return Array[int](plane)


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


@apart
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
def check_lanes(
    machine: Machine,
    warp: Warp,
    op: Op,
    lanes: int,
    pages: Array[Page],
    shared: int,
    writing: int,
    strong: int,
) -> None:
    block, size, offsets = warp.block, op.size * op.count, machine.offsets
    first, barrier = block.first_stamp, block.barrier_stamp
    stamp = first | block.clock << CLOCK_SHIFT | warp.index << THREAD_SHIFT + 5 | op.site
    must_be_written = shared and op.kind != Kind.STORE and not machine.tolerates_unwritten
    page_number = -1
    writes = reads = strong_writes = strong_reads = Array[int](0)
    cell_bits = 0
    for lane in lanes_of(lanes):
        offset, own = offsets[lane], stamp | lane << THREAD_SHIFT
        if offset >> PAGE_BITS != page_number:
            page_number = offset >> PAGE_BITS
            page = pages[page_number]
            prepare(machine, page, op, size)
            if machine.status:
                return
            cell_bits, writes, reads = lowest(page.cell_size), page.writes, page.reads
            strong_writes, strong_reads = page.strong_writes, page.strong_reads
        start = (offset & PAGE_SIZE - 1) >> cell_bits
        for cell in range(start, start + (size >> cell_bits)):
            written = writes[cell] if writes.address else 0
            if not is_settled(written, own, first, barrier):
                insist(machine, written, 0, warp, lane, op)
            if strong_writes.address:
                for index in range(2 * cell, 2 * cell + 2):
                    earlier = strong_writes[index]
                    written |= earlier
                    if not strong and not is_settled(earlier, own, first, barrier):
                        insist(machine, earlier, 0, warp, lane, op)
                    elif strong and machine.has_block_atomics:
                        insist_on_scope(machine, earlier, warp, lane, op)
            if must_be_written and not written:
                byte = cell - start << cell_bits
                if op.used_from < byte + (1 << cell_bits) and byte < op.used_to:
                    stop(machine, Status.UNWRITTEN, warp, op, 1 << lane, 0)
            if not writing:
                remember(strong_reads if strong else reads, cell, own, first, barrier)
                continue
            for index in range(2 * cell, 2 * cell + 2):
                if reads.address and not is_settled(reads[index], own, first, barrier):
                    insist(machine, reads[index], 1, warp, lane, op)
                if not strong and strong_reads.address and strong_reads[index]:
                    if not is_settled(strong_reads[index], own, first, barrier):
                        insist(machine, strong_reads[index], 1, warp, lane, op)
                    strong_reads[index] = 0
                # What comes after this write comes after all that it was ordered after.
                if not strong and reads.address:
                    reads[index] = 0
                if not strong and strong_writes.address:
                    strong_writes[index] = 0
            if strong:
                remember(strong_writes, cell, own, first, barrier)
            else:
                writes[cell] = own


@apart
def check(
    machine: Machine, warp: Warp, op: Op, lanes: int, pages: Array[Page], shared: int
) -> None:
    """Check and record the lanes' accesses, at `machine.offsets` in the memory of `pages`."""
    if op.scope:
        check_lanes(machine, warp, op, lanes, pages, shared, op.kind != Kind.LOAD, True)
    elif op.kind == Kind.LOAD:
        check_lanes(machine, warp, op, lanes, pages, shared, False, False)
    else:
        check_lanes(machine, warp, op, lanes, pages, shared, True, False)
