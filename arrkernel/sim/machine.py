"""One launch's machine: the memory that the core works in, set up from a program and a shape."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from arrkernel.cuda.device import Dim3, Limits
from arrkernel.sim.core import state
from arrkernel.sim.core.language import Array, Record, fields, size_of
from arrkernel.sim.core.state import Block, Machine, Op, Page, Region, Thread, Warp
from arrkernel.sim.memory import Allocation, Memory, garbage, origin
from arrkernel.sim.program import Program, Register, SharedVariable, Step, broadcast

AnyRecord = TypeVar("AnyRecord", bound=Record)
_LANES = np.arange(32)


@dataclass(frozen=True)
class Shape:
    grid: Dim3
    block: Dim3
    shared: int

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    @property
    def threads(self) -> int:
        return math.prod(self.block)


def coordinates(index: int, extent: Dim3) -> Dim3:
    return index % extent[0], index // extent[0] % extent[1], index // (extent[0] * extent[1])


class Setup:
    """Owns the arrays that `machine` points into."""

    def __init__(self, program: Program, shape: Shape, memory: Memory, resident: int) -> None:
        self.program, self.shape, self.memory = program, shape, memory
        self._kept: list[np.ndarray] = []
        self.freed: list[Allocation] = []
        self.resident = min(resident, shape.blocks)
        self.block_warps = -(-shape.threads // 32)
        self.ops = program.ops.copy()
        self.shared = garbage(self.resident * self.shared_bytes)
        self.shared = self.shared.reshape(self.resident, self.shared_bytes)
        self.local = garbage(self.resident * self.block_warps * 32 * program.local_size)
        self.frames = self._frames()
        self.machine = machine = self.records(Machine, 1)[0]
        machine.ops, machine.op_count = Array(self.ops.ctypes.data), len(self.ops)
        machine.sites, machine.entry = Array(program.sites.ctypes.data), program.entry
        machine.has_block_atomics = program.has_block_atomics
        machine.regions, machine.local_size = memory.regions, program.local_size
        machine.grid_x, machine.grid_y, _ = shape.grid
        machine.block_count, machine.resident = shape.blocks, self.resident
        machine.block_threads, machine.block_warps = shape.threads, self.block_warps
        clock_bits = min(31, 63 - state.CLOCK_SHIFT - shape.blocks.bit_length())
        machine.block_shift, machine.clock_limit = state.CLOCK_SHIFT + clock_bits, 2**clock_bits - 1
        machine.runnable = self.words(self.resident * self.block_warps)
        machine.buckets = self.words(state.SEARCH_BUCKETS)
        machine.traced_block = -1
        self._add_shared_regions()
        self._add_blocks()

    @property
    def shared_bytes(self) -> int:
        return self.program.static_shared + self.shape.shared

    def bytes_of(self, variable: SharedVariable) -> int:
        return self.shape.shared if variable.nbytes is None else variable.nbytes

    def words(self, count: int) -> Array[int]:
        self._kept.append(np.zeros(count, np.int64))
        return Array(self._kept[-1].ctypes.data)

    def records(self, kind: type[AnyRecord], count: int) -> Array[AnyRecord]:
        return Array(self.words(-(-count * size_of(kind) // 8)).address, kind)

    def _frames(self) -> np.ndarray:
        """Indexed by resident block, warp and byte, and aligned to cache lines."""
        frame, warps = self.program.frame, self.resident * self.block_warps
        nbytes = frame.top - frame.bottom
        space = np.zeros(warps * nbytes + 64, np.uint8)
        frames = space[-space.ctypes.data % 64 :][: warps * nbytes]
        return frames.reshape(self.resident, self.block_warps, nbytes)

    def _add_shared_regions(self) -> None:
        machine, variables = self.machine, self.program.shared
        machine.shared_regions = self.records(Region, len(variables) + 1)
        machine.shared_region_count = len(variables) + 1
        machine.shared_pages = -(-self.shared_bytes >> state.PAGE_BITS)
        for number, variable in enumerate(variables, 1):
            region = machine.shared_regions[number]
            region.start, region.size = variable.start, self.bytes_of(variable)

    def _add_blocks(self) -> None:
        count = self.resident * self.block_warps
        self.machine.blocks = blocks = self.records(Block, self.resident)
        warps, numbers = np.zeros((count, size_of(Warp) // 8), np.int64), np.arange(count)
        # The core clears these two for the few warps that use them.
        threads = np.empty((count, 32 * size_of(Thread)), np.uint8)
        pair_times = np.empty((count, 32 * 32), np.int64)
        self._kept += [warps, threads, pair_times]
        frames = self.frames.ctypes.data - self.program.frame.bottom
        for name, values in {
            "frame": frames + numbers * self.frames.shape[2],
            "local": self.local.ctypes.data + numbers * (32 * self.program.local_size),
            "block": blocks.address + numbers // self.block_warps * size_of(Block),
            "index": numbers % self.block_warps,
            "threads": threads.ctypes.data + numbers * threads.strides[0],
            "pair_times": pair_times.ctypes.data + numbers * pair_times.strides[0],
        }.items():
            warps[:, fields(Warp)[name].offset // 8] = values
        for slot in range(self.resident):
            block = blocks[slot]
            block.warps = Array(warps[slot * self.block_warps].ctypes.data)
            block.shared = self.shared.ctypes.data + slot * self.shared_bytes
            block.pages = self.records(Page, self.machine.shared_pages)

    def shuffle(self, generator: random.Random) -> None:
        """Blocks start in the order of a random arithmetic progression that visits them all."""
        machine, blocks = self.machine, self.shape.blocks
        stride = generator.randrange(blocks)
        while math.gcd(stride, blocks) != 1:
            stride += 1
        machine.block_stride, machine.next_block = stride, generator.randrange(blocks)
        machine.random = generator.getrandbits(63)

    def set_registers(self, parameters: bytes, limits: Limits) -> None:
        program, constants = self.program, self.program.constants.copy()
        for register, offset, size, signed in program.parameter_loads:
            value = int.from_bytes(parameters[offset : offset + size], "little", signed=signed)
            start = register.offset - program.frame.bottom
            constants.data[start : start + register.nbytes] = broadcast(value, register.size)
        self.frames[:, :, : len(constants)] = constants
        for name, register in program.specials.items():
            start = register.offset - program.frame.bottom
            self.frames[:, :, start : start + 128].view(np.uint32)[:] = self._special(name, limits)
        self.memory.attach(state.PARAMETER_REGION, np.frombuffer(parameters, np.uint8), True)
        self.memory.names[state.PARAMETER_REGION] = "the kernel's parameters"

    def _special(self, name: str, limits: Limits) -> np.ndarray | int:
        shape, (name, _, axis) = self.shape, name[1:].partition(".")
        warp, own = np.arange(self.block_warps)[:, None], 1 << _LANES
        if name == "tid":
            before = math.prod(shape.block[: "xyz".index(axis)])
            return (32 * warp + _LANES) // before % shape.block["xyz".index(axis)]
        if axis:
            return (shape.block if name == "ntid" else shape.grid)["xyz".index(axis)]
        values: dict[str, np.ndarray | int] = {
            "laneid": _LANES,
            "warpid": warp,
            "nwarpid": limits.threads_per_multiprocessor // 32,
            "smid": np.arange(self.resident)[:, None, None] % limits.multiprocessors,
            "nsmid": limits.multiprocessors,
            "lanemask_eq": own,
            "lanemask_lt": own - 1,
            "lanemask_le": 2 * own - 1,
            "lanemask_ge": -own,
            "lanemask_gt": -2 * own,
            "dynamic_smem_size": shape.shared,
            "total_smem_size": self.shared_bytes,
        }
        return values[name]

    def blocks(self) -> Iterator[Block]:
        return (self.machine.blocks[slot] for slot in range(self.resident))

    def warps(self, block: Block) -> Iterator[Warp]:
        return (block.warps[index] for index in range(self.block_warps))

    def step_of(self, op: Op) -> Step:
        return self.program.steps[(op.address - self.ops.ctypes.data) // size_of(Op)]

    def shared_of(self, block: Block) -> np.ndarray:
        return self.shared[(block.address - self.machine.blocks.address) // size_of(Block)]

    def local_of(self, warp: Warp, lane: int) -> np.ndarray:
        size = self.program.local_size
        return self.local[warp.local - self.local.ctypes.data + lane * size :][:size]

    def read(self, warp: Warp, register: Register, lane: int) -> int:
        start = warp.frame + register.offset + lane * register.size - self.frames.ctypes.data
        return int.from_bytes(self.frames.reshape(-1)[start : start + register.size], "little")

    def shared_variable(self, address: int) -> tuple[SharedVariable, int] | None:
        """The variable that an address in the shared space aims at, and the offset from it."""
        number = address >> state.SHARED_WINDOW_BITS
        if not 1 <= number <= len(self.program.shared):
            return None
        return self.program.shared[number - 1], address - origin(number, state.SHARED_WINDOW_BITS)
