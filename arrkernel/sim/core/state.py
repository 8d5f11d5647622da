"""The simulated machine's state, which the core and Python share.

A register is a column of 32 values in its warp's `frame`, named by its offset there; a predicate is
one 32-bit mask. Constants are registers too. A set of lanes is always a mask.
"""

from __future__ import annotations

from enum import IntEnum, auto
from typing import Annotated

from arrkernel.sim.core.language import Array, Record, Word

ALL_LANES = 2**32 - 1
NEVER = 2**62
BARRIERS = 16

# An address is the number of a region and an offset from the middle of that region's window. So
# an index that is too large or negative never lands in a neighbour, and names its own array.
GLOBAL_WINDOW_BITS = 38
SHARED_WINDOW_BITS = 22
SHARED_REGION, LOCAL_REGION, PARAMETER_REGION, FIRST_ALLOCATION = 1, 2, 3, 4
REGIONS = 2**20

# A stamp records one access. From the top: block, that block's clock, thread, instruction.
THREAD_SHIFT = 16
CLOCK_SHIFT = THREAD_SHIFT + 10
PAGE_BITS = 12
SEARCH_BUCKETS = 2**14
ROOTS = 6

# The offsets of the registers that the core itself knows.
TRUE_REGISTER = 0
BLOCK_INDEX_REGISTERS = 128


class Kind(IntEnum):
    COMPUTE = 0
    COMPUTE_ROUNDED = auto()
    LOAD = auto()
    STORE = auto()
    ATOMIC = auto()
    BRANCH = auto()
    BRANCH_INDIRECT = auto()
    EXIT = auto()
    BARRIER = auto()
    COLLECTIVE = auto()
    FENCE = auto()
    ACTIVE_MASK = auto()
    CLOCK = auto()
    HOST = auto()


class Space(IntEnum):
    GENERIC = 0
    GLOBAL = auto()
    SHARED = auto()
    LOCAL = auto()


class Scope(IntEnum):
    """Between which threads an access is atomic, or a fence gives order."""

    NONE = 0
    BLOCK = auto()
    DEVICE = auto()


class Collective(IntEnum):
    SYNC = 0
    SHUFFLE_UP = auto()
    SHUFFLE_DOWN = auto()
    SHUFFLE_BFLY = auto()
    SHUFFLE_IDX = auto()
    VOTE_ALL = auto()
    VOTE_ANY = auto()
    VOTE_UNI = auto()
    VOTE_BALLOT = auto()
    MATCH_ANY = auto()
    MATCH_ALL = auto()
    REDUCE = auto()


class Arrival(IntEnum):
    SYNC = 0
    ARRIVE = auto()
    AND = auto()
    OR = auto()
    POPC = auto()


class Status(IntEnum):
    """Why the core returned to Python."""

    RUNNING = 0
    DONE = auto()
    HOST = auto()
    TRACED_ACCESS = auto()
    TRACED_PHASE = auto()
    RACE = auto()
    BAD_ADDRESS = auto()
    MISALIGNED = auto()
    READ_ONLY = auto()
    UNWRITTEN = auto()
    STALE = auto()
    BAD_JUMP = auto()
    BAD_MASK = auto()
    BAD_BARRIER = auto()
    SPLIT_BARRIER = auto()
    SKIPPED = auto()
    STALLED = auto()
    OUT_OF_MEMORY = auto()


class Op(Record):
    """One instruction, and what has been counted of it."""

    kind: int
    guard: int
    guard_flip: int
    handler: int
    instructions: int
    operands: Annotated[Array[int], 8]
    mode: int
    target: int
    beyond: int  # Code from here on is only for threads that have passed this instruction.
    aligned: int
    site: int
    space: int
    base: int
    base_size: int
    offset: int
    size: int
    count: int
    register_size: int
    signed: int
    used_from: int  # The bytes of a vector load that go to registers which are ever read.
    used_to: int
    scope: int
    acquires: int
    releases: int
    bypasses_cache: int
    non_coherent: int
    bytes_read: int
    bytes_written: int
    sectors: int
    shared_accesses: int
    bank_conflicts: int
    barriers: int
    divergent_branches: int
    atomics: int
    polls: int


class Page(Record):
    """The stamps of the latest accesses to 4 KB, in cells as wide as the narrowest access.

    A cell has one stamp in `writes` and two in each other plane. Planes are made when needed.
    """

    cell_size: int
    writes: Array[int]
    reads: Array[int]
    strong_writes: Array[int]
    strong_reads: Array[int]
    next: Page


class Region(Record):
    """An allocation, or one variable in shared memory, where `start` is its place in the block."""

    host: int
    size: int
    start: int
    constant: int
    host_visible: int
    pages: Array[Page]
    next: Region


class Node(Record):
    """A set of accesses: its two parents' sets, and some of one block's accesses."""

    left: Word
    right: Word
    block: Word
    warp: Word
    lanes: Word
    lanes_time: Word
    warp_time: Word
    block_time: Word
    visit: Word
    next_to_visit: Word
    next_in_bucket: Word


class Location(Record):
    """What has been released through an address, to the device and to the block `owner`."""

    key: int
    to_device: Word
    to_block: Word
    owner: int


class Fence(Record):
    """What a thread's latest fence covers. It becomes a node when a write first releases it."""

    lanes_time: Word
    warp_time: Word
    block_time: Word
    known: Word
    block_known: Word
    node: Word


class Thread(Record):
    known: int  # Accesses of others that happen before this thread's next.
    seen_in_block: int  # Released to this thread, but not yet acquired.
    seen_in_device: int
    seen_by_atomic: int
    block_fence: Annotated[Fence, 1]
    device_fence: Annotated[Fence, 1]


class Warp(Record):
    frame: int
    local: int
    block: Block
    index: int
    threads: Array[Thread]
    pair_times: Array[int]  # For each pair of lanes, their latest `__syncwarp` of a part.
    place: int  # One more than its index among the runnable warps, or zero.
    pc: int
    active: int
    rejoin: int  # The lowest pc at which other lanes wait for their turn.
    live: int
    ready: int
    # The fields from here on are zero when a block starts.
    yielded: int
    gathering: int  # Lanes that wait at a shuffle, a vote or a `__syncwarp`.
    resting: int
    polled: int
    last_polled: int
    spinners: int
    spins: int
    sync_time: int
    meet_time: int
    has_pair_times: int
    has_threads: int
    fenced_lanes: int  # Lanes whose latest fence of device scope no barrier has handed on.
    fenced: int
    informed_lanes: int  # Lanes that have learnt of a release since their latest shuffle.
    seen: int
    furthest: int
    furthest_lanes: int
    loaded: int
    stored: int
    probe_trips: int
    probe_state: int
    repeats: int
    has_run: int
    lane_pc: Annotated[Array[int], 32]
    lane_meet_time: Annotated[Array[int], 32]
    lane_meet_mask: Annotated[Array[int], 32]


class Barrier(Record):
    arrived: int
    expected: int  # Zero stands for all the threads that have not exited.
    pc: int
    first_thread: int
    votes: int
    known: int
    waiting: Annotated[Array[int], 32]


class Block(Record):
    warps: Array[Warp]
    shared: int
    pages: Array[Page]
    index: int
    live: int
    clock: int
    barrier_time: int
    first_stamp: int  # The block's stamps from before its latest barrier lie between these two.
    barrier_stamp: int
    known: int
    seen: int
    fenced: int
    barriers: Annotated[Array[Barrier], BARRIERS]


class Machine(Record):
    # The launch.
    ops: Array[Op]
    op_count: int
    sites: Array[int]  # The pc of each instruction that a stamp can name.
    has_block_atomics: int
    entry: int
    regions: Array[Region]
    shared_regions: Array[Region]
    shared_region_count: int
    shared_pages: int
    local_size: int
    grid_x: int
    grid_y: int
    block_count: int
    block_threads: int
    block_warps: int
    block_shift: int
    clock_limit: int
    # The schedule.
    blocks: Array[Block]
    resident: int
    started: int
    next_block: int
    block_stride: int
    finished: int
    ended: Block
    laggard: int
    runnable: Array[int]
    runnable_count: int
    random: int
    fuel: int
    time: int
    progress: int  # Grows when memory changes or a thread exits.
    polls: int
    steering: Array[int]  # While a deadlock is suspected: offsets and sizes of registers.
    steering_count: int
    tolerates_unwritten: int
    traced_block: int
    traced_warp: int
    # Why the core stopped, and where.
    status: int
    warp: Warp
    op: Op
    lanes: int
    space: int
    detail: int
    conflicts: int
    # Happens-before.
    pages: Page
    touched: Region
    nodes: Array[Node]
    node_count: int
    node_capacity: int
    joined_left: int
    joined_right: int
    joined: int
    locations: Array[Location]
    location_count: int
    location_capacity: int
    visit: int
    first_to_visit: int
    last_to_visit: int
    buckets: Array[int]
    roots: Annotated[Array[int], ROOTS]
    wanted_roots: Annotated[Array[int], ROOTS]
    # Scratch for one instruction, a value a lane.
    addresses: Annotated[Array[int], 32]
    offsets: Annotated[Array[int], 32]
    values: Annotated[Array[int], 32]
