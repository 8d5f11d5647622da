"""The simulator as a `Device`. Every call is finished when it returns."""

import math
import operator
import os
import random
import re
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from arrkernel.cuda import nvrtc
from arrkernel.cuda.device import Dim3, Limits
from arrkernel.cuda.parameters import ParameterLayout
from arrkernel.errors import CompileError, KernelFault
from arrkernel.sim.assemble import assemble
from arrkernel.sim.launch import Completion, Progress, run
from arrkernel.sim.linking import LoadedModule
from arrkernel.sim.machine import Setup, Shape
from arrkernel.sim.memory import CAPACITY, Allocation, Memory, as_bytes
from arrkernel.sim.trace import Tracer, Watch

ARCHITECTURE = 90
"""The dialect of PTX that the simulator reads, whatever limits it is given."""
_BLOCK_LIMITS = (1024, 1024, 64)
_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_BLOCK_COUNT_LIMIT = 2**31 - 1
_MOST_REGISTERS = 256


@dataclass(frozen=True)
class _Observer:
    watch: Watch | None = None
    progress: Progress | None = None


class Simulator:
    """A CUDA device that runs PTX on the CPU, counts what it does, and checks it.

    The same `seed` gives the same schedule for the same launch. `resident_blocks` run at once.
    """

    target = "sim"
    name = "simulator"

    def __init__(
        self,
        seed: int = 0,
        limits: Limits | None = None,
        resident_blocks: int = 4,
        capacity: int = CAPACITY,
    ) -> None:
        if resident_blocks < 1:
            raise ValueError("at least one block must be resident")
        self.seed, self.limits, self.resident_blocks = seed, limits or Limits(), resident_blocks
        self.memory = Memory(capacity)
        self.observer = _Observer()
        self._modules: weakref.WeakValueDictionary[str, LoadedModule]
        self._modules = weakref.WeakValueDictionary()
        self._signal = self.memory.allocate(4, "the signal word")
        self.memory.view(self._signal.address, 4)[:] = 0
        self.memory.region_at(self._signal.address).host_visible = True
        _SIMULATORS.add(self)

    def __enter__(self) -> "Simulator":
        self.memory.lock.acquire()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            self.memory.collect()
        finally:
            self.memory.lock.release()

    @contextmanager
    def observing(
        self, watch: Watch | None = None, progress: Progress | None = None
    ) -> Iterator[None]:
        """Hold the device, and trace the launches made meanwhile, or report on the long ones."""
        with self:
            outer = self.observer
            self.observer = _Observer(watch or outer.watch, progress or outer.progress)
            try:
                yield
            finally:
                self.observer = outer

    def load(self, source: str, name: str) -> "Kernel":
        return self.load_ptx(nvrtc.compile_ptx(source, ARCHITECTURE), name, source)

    def load_ptx(self, ptx: str, name: str, source: str = "") -> "Kernel":
        """`source` is the CUDA C++ that the PTX's `.loc` lines refer to, if it is at hand.

        Kernels of one text share its variables. Loading a kernel again starts a fresh module.
        """
        with self:
            module = self._modules.get(ptx)
            if module is None or name in module.loaded:
                module = self._modules[ptx] = LoadedModule(ptx, self.memory)
            module.loaded.add(name)
        return Kernel(self, module, ptx, name, source)

    def owns(self, address: int) -> bool:
        with self:
            return self.memory.find(address, 0) is not None

    def allocate(self, nbytes: int) -> Allocation:
        with self:
            return self.memory.allocate(operator.index(nbytes))

    def upload(self, address: int, data: np.ndarray) -> None:
        with self:
            self.memory.view(address, data.nbytes)[:] = as_bytes(data)

    def download(self, address: int, data: np.ndarray) -> None:
        with self:
            as_bytes(data)[:] = self.memory.view(address, data.nbytes)

    def signal_word(self) -> tuple[int, np.ndarray]:
        return self._signal.address, self.memory.view(self._signal.address, 4).view(np.int32)

    def synchronize(self) -> None:
        """Wait for another thread's launch, if there is one."""
        with self:
            pass


class Kernel:
    def __init__(
        self, simulator: Simulator, module: LoadedModule, ptx: str, name: str, source: str
    ) -> None:
        kernels = {n: f for n, f in module.parsed.functions.items() if f.is_kernel and f.is_defined}
        if name not in kernels:
            raise CompileError(f"the CUDA source has no kernel {name}, only {sorted(kernels)}")
        self._simulator, self._module, self._ptx, self._source = simulator, module, ptx, source
        self._program = assemble(module, kernels[name])
        self._program.source_lines = re.split(r"\r?\n", source) if source else []
        self.static_shared = self._program.static_shared
        self.parameter_bytes = self._program.parameter_bytes

    @cached_property
    def _layout(self) -> ParameterLayout:
        return ParameterLayout(self._ptx, self._program.function.name)

    def launch(
        self, grid: Dim3, block: Dim3, shared: int, arguments: Sequence[int | float | bytes]
    ) -> Completion:
        if len(arguments) != (expected := len(self._program.function.parameters)):
            raise self._refusal(f"it takes {expected} arguments, and got {len(arguments)}")
        return self.launch_packed(grid, block, shared, self._layout.pack(arguments))

    def launch_packed(self, grid: Dim3, block: Dim3, shared: int, parameters: bytes) -> Completion:
        """Launch with the arguments in one buffer, each at its alignment."""
        shape = Shape(_dimensions(grid), _dimensions(block), operator.index(shared))
        self._check(shape)
        if len(parameters) < self.parameter_bytes:
            raise self._refusal(f"its parameters take {self.parameter_bytes} bytes")
        with self._simulator as simulator:
            setup = Setup(self._program, shape, simulator.memory, simulator.resident_blocks)
            setup.shuffle(random.Random(simulator.seed))
            setup.set_registers(bytes(parameters), simulator.limits)
            watch, progress = simulator.observer.watch, simulator.observer.progress
            return run(setup, progress, Tracer(setup, watch) if watch else None)

    def _refusal(self, reason: str) -> KernelFault:
        return KernelFault(f"kernel `{self._program.name}` cannot be launched: {reason}", "launch")

    def _check(self, shape: Shape) -> None:
        limits, bounds = self._simulator.limits, self._program.function.bounds
        for what, size, most in (
            ("grid", shape.grid, _GRID_LIMITS),
            ("block", shape.block, _BLOCK_LIMITS),
        ):
            if not all(1 <= each <= limit for each, limit in zip(size, most)):
                raise self._refusal(f"a {what} must be from (1, 1, 1) to {most}, and is {size}")
        if shape.blocks > _BLOCK_COUNT_LIMIT:
            raise self._refusal(f"the simulator runs at most {_BLOCK_COUNT_LIMIT:,} blocks")
        most_threads = min(1024, limits.threads_per_block, math.prod(bounds.get("maxntid", [1024])))
        if shape.threads > most_threads:
            raise self._refusal(f"a block has {shape.threads} threads, and at most {most_threads}")
        if "reqntid" in bounds and (*bounds["reqntid"], 1, 1)[:3] != shape.block:
            raise self._refusal(f"its block must be {bounds['reqntid']}")
        room = limits.shared_per_block - self.static_shared
        if not 0 <= shape.shared <= room:
            raise self._refusal(
                f"it asks for {shape.shared:,} bytes of dynamic shared memory,"
                f" and at most {room:,} are left"
            )
        # Registers go to warps in units of 256, and to a block for four warps at a time.
        warps = -(-shape.threads // 128) * 4
        each = limits.registers_per_multiprocessor // (warps * 256) * 8
        may_lack_registers = each < min(_MOST_REGISTERS, self._program.frame.top // 128)
        if may_lack_registers and "maxntid" not in bounds and self._registers > each:
            raise self._refusal(
                f"a thread needs {self._registers} registers, and in a block of {shape.threads}"
                f" it can have {each}. Use fewer threads, or __launch_bounds__"
            )

    @cached_property
    def _registers(self) -> int:
        """What ptxas allots to a thread. Without the source it cannot be asked."""
        if not self._source:
            return 0
        return nvrtc.resources(self._source, ARCHITECTURE)[self._program.function.name].registers


def _dimensions(size: Dim3) -> Dim3:
    x, y, z = map(operator.index, size)
    return x, y, z


def _unlock_in_child() -> None:
    """The thread that held a lock at `fork` does not exist in the child."""
    for simulator in _SIMULATORS:
        if simulator.memory.lock.acquire(blocking=False):
            simulator.memory.lock.release()
        else:
            simulator.memory.abandon_launch()
            simulator.memory.lock, simulator.observer = threading.RLock(), _Observer()


_SIMULATORS: weakref.WeakSet[Simulator] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)
