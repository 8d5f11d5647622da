"""A record of one block, from barrier to barrier, and of the addresses that a warp uses."""

import ctypes
from collections import Counter
from dataclasses import dataclass

import numpy as np

from arrkernel.cuda.device import Dim3
from arrkernel.sim.core.language import lanes_of
from arrkernel.sim.core.state import GLOBAL_WINDOW_BITS, PAGE_BITS, Block, Kind, Space, Status
from arrkernel.sim.machine import Setup, coordinates
from arrkernel.sim.memory import origin
from arrkernel.sim.program import SharedVariable, Step
from arrkernel.sim.ptx import TYPE_SIZES

Value = int | float | None
_PAUSES = 4096


@dataclass(frozen=True)
class Watch:
    """Which block and warp to trace, by linear index, and how much of them to keep.

    `samples` bounds the executions kept of one instruction; `elements`, one variable's in a phase.
    """

    block: int = 0
    warp: int = 0
    phases: int = 64
    accesses: int = 256
    samples: int = 4
    elements: int = 2048


@dataclass(frozen=True)
class Access:
    """One warp instruction. The tuples have an entry for each lane: None where it took no part.

    `offsets` are bytes from the start of the allocation, or of the block's shared memory.
    """

    line: int
    opcode: str
    kind: str
    space: str
    array: str
    nbytes: int
    phase: int
    offsets: tuple[int | None, ...]
    sectors: int
    bank_conflicts: int

    @property
    def lane_sectors(self) -> tuple[int | None, ...]:
        return tuple(None if offset is None else offset // 32 for offset in self.offsets)

    @property
    def lane_banks(self) -> tuple[int | None, ...]:
        return tuple(None if offset is None else offset // 4 % 32 for offset in self.offsets)


@dataclass(frozen=True)
class Phase:
    """The block as it reaches a barrier, or its end. Threads are linear indices.

    `shared` has each variable's elements, with None for those that nothing has written.
    """

    line: int
    is_last: bool
    live: tuple[int, ...]
    readers: tuple[int, ...]
    writers: tuple[int, ...]
    shared: dict[str, tuple[Value, ...]]

    @property
    def active(self) -> tuple[int, ...]:
        """The threads that touched shared or global memory in this phase."""
        return tuple(sorted({*self.readers, *self.writers}))


@dataclass(frozen=True)
class BlockTrace:
    """`dtypes` are inferred from the instructions, as PTX keeps no type for a shared array."""

    block: Dim3
    threads: int
    warp: int
    dtypes: dict[str, str]
    phases: tuple[Phase, ...]
    accesses: tuple[Access, ...]
    truncated: bool


class Tracer:
    def __init__(self, setup: Setup, watch: Watch) -> None:
        self.setup, self.watch, self.machine = setup, watch, setup.machine
        self.block = watch.block % setup.shape.blocks
        self.warp = watch.warp % setup.block_warps
        self.machine.traced_block, self.machine.traced_warp = self.block, self.warp
        self.accesses: list[Access] = []
        self.phases: list[tuple[Phase, np.ndarray, np.ndarray]] = []
        self.executions: Counter[Step] = Counter()
        self.kinds: dict[SharedVariable, Counter[str]] = {}
        self.truncated = False

    def record(self) -> None:
        if self.machine.status == Status.TRACED_ACCESS:
            self.record_access()
        else:
            self.record_phase()

    def record_access(self) -> None:
        setup, machine = self.setup, self.machine
        step, lanes = setup.step_of(machine.op), machine.lanes
        first = machine.addresses[next(lanes_of(lanes))]
        found = setup.shared_variable(first) if machine.space == Space.SHARED else None
        if found:
            self.kinds.setdefault(found[0], Counter())[_type_of(step)] += 1
        self.executions[step] += 1
        if self.executions.total() >= _PAUSES or len(self.accesses) >= self.watch.accesses:
            machine.traced_warp, self.truncated = -1, True
        elif self.executions[step] <= self.watch.samples:
            start = origin(first >> GLOBAL_WINDOW_BITS)
            access = Access(
                line=step.lines[0] if step.lines else 0,
                opcode=step.opcode,
                kind=step.kind.name.lower(),
                space="shared" if found else "global",
                array=found[0].name if found else f"{start:#x}",
                nbytes=step.fields["size"] * step.fields["count"],
                phase=len(self.phases),
                offsets=tuple(machine.offsets[n] if lanes >> n & 1 else None for n in range(32)),
                sectors=0 if found else len({machine.addresses[n] >> 5 for n in lanes_of(lanes)}),
                bank_conflicts=machine.conflicts if found else 0,
            )
            self.accesses.append(access)

    def record_phase(self) -> None:
        setup, block = self.setup, self.machine.warp.block
        if len(self.phases) >= self.watch.phases:
            self.machine.traced_block, self.truncated = -1, True
            return
        step, warps = setup.step_of(self.machine.op), list(setup.warps(block))
        live, readers, writers = (
            tuple(
                32 * warp.index + lane for warp in warps for lane in lanes_of(getattr(warp, mask))
            )
            for mask in ("live", "loaded", "stored")
        )
        for warp in warps:
            warp.loaded = warp.stored = 0
        line = step.lines[0] if step.lines else 0
        phase = Phase(line, step.kind == Kind.EXIT, live, readers, writers, {})
        self.phases.append((phase, setup.shared_of(block).copy(), self.written(block)))

    def written(self, block: Block) -> np.ndarray:
        """For each byte of shared memory, whether its shadow has a write."""
        written = np.zeros((self.machine.shared_pages, 1 << PAGE_BITS), bool)
        for number, row in enumerate(written):
            page = block.pages[number]
            for plane, stamps in ((page.writes, 1), (page.strong_writes, 2)):
                if plane.address:
                    words = ctypes.c_int64 * (stamps * len(row) // page.cell_size)
                    cells = np.ctypeslib.as_array(words.from_address(plane.address))
                    row |= cells.reshape(-1, stamps).any(axis=1).repeat(page.cell_size)
        return written.reshape(-1)

    def finish(self) -> BlockTrace:
        setup, dtypes = self.setup, {}
        steps = setup.program.steps
        usual = Counter(
            _type_of(each) for each in steps if each.fields.get("space") == Space.SHARED
        )
        for variable in setup.program.shared:
            kinds = self.kinds.get(variable) or usual or Counter(["u32"])
            dtype = _dtype_of(max(kinds, key=lambda kind: (kind[0] == "f", kinds[kind])))
            name = variable.name
            while name in dtypes:
                name += "'"
            dtypes[name] = dtype.name
            count = setup.bytes_of(variable) // dtype.itemsize
            self.truncated |= count > self.watch.elements
            end = variable.start + min(count, self.watch.elements) * dtype.itemsize
            for phase, data, written in self.phases:
                values = data[variable.start : end].view(dtype).tolist()
                known = written[variable.start : end : dtype.itemsize]
                phase.shared[name] = tuple(v if ok else None for v, ok in zip(values, known))
        return BlockTrace(
            block=coordinates(self.block, setup.shape.grid),
            threads=setup.shape.threads,
            warp=self.warp,
            dtypes=dtypes,
            phases=tuple(phase for phase, _, _ in self.phases),
            accesses=tuple(self.accesses),
            truncated=self.truncated,
        )


def _type_of(step: Step) -> str:
    kind = step.opcode.rpartition(".")[2]
    return kind if kind in TYPE_SIZES else "u32"


def _dtype_of(kind: str) -> np.dtype:
    """Compilers spell loads of signed and unsigned integers alike. Signed ones are commoner."""
    size = TYPE_SIZES[kind]
    return np.dtype(f"{'f' if kind in ('f16', 'f32', 'f64') else 'i' if size > 1 else 'u'}{size}")
