"""A real GPU, through PyCUDA.

All work goes to the legacy default stream of GPU 0's primary context, which CuPy, Numba and PyTorch
use too. PyCUDA aborts the process if a context is still pushed when a thread ends, and its
destructors call the driver. So the context is pushed only while the device is entered, and every
PyCUDA object belongs to the device, which is never destroyed: what is dropped goes back to a list.
"""

import atexit
import ctypes
import os
import threading
import time
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pycuda.driver as driver

from arrkernel.cuda import discovery, nvrtc
from arrkernel.cuda.device import Dim3, Limits
from arrkernel.cuda.memory import Pool, PooledAllocation, Staging
from arrkernel.cuda.parameters import ParameterLayout
from arrkernel.errors import KernelFault, TargetError

_DEFAULT_SHARED_LIMIT = 48 * 1024
_SPIN_SECONDS = 2e-3
_NAP_SECONDS = 1e-4
_RETIRED_MODULES = 32


class GpuCompletion:
    """Two events around a launch."""

    __slots__ = ("_events", "_gpu", "_seconds")
    counters = None

    def __init__(self, gpu: "Gpu", events: tuple[Any, Any]) -> None:
        self._gpu = gpu
        self._events = events
        self._seconds: float | None = None

    @property
    def seconds(self) -> float:
        if self._seconds is None:
            start, end = self._events
            with self._gpu:
                self._gpu.wait_for(end)
                self._seconds = end.time_since(start) / 1000
        return self._seconds

    def __del__(self) -> None:
        self._gpu.idle_events.append(self._events)


class _Module:
    """Kernels of one source share a module, and so its `__device__` variables."""

    def __init__(self, handle: Any, retired: list[Any]) -> None:
        self.handle = handle
        self.names: set[str] = set()
        self._retired = retired

    def __del__(self) -> None:
        self._retired.append(self.handle)


class GpuKernel:
    def __init__(self, gpu: "Gpu", module: _Module, name: str, layout: ParameterLayout) -> None:
        self._gpu = gpu
        self._module = module
        self._name = name
        self._pack = layout.pack
        self._function = module.handle.get_function(name)
        self._shared_limit = _DEFAULT_SHARED_LIMIT - self._function.shared_size_bytes

    def launch(
        self, grid: Dim3, block: Dim3, shared: int, arguments: Sequence[int | float | bytes]
    ) -> GpuCompletion:
        gpu = self._gpu
        with gpu:
            if shared > self._shared_limit:
                opt_in = driver.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
                self._function.set_attribute(opt_in, shared)
                self._shared_limit = shared
            events = gpu.idle_events.pop() if gpu.idle_events else (driver.Event(), driver.Event())
            completion = GpuCompletion(gpu, events)
            parameters = self._pack(arguments)
            events[0].record()
            # This is all that `prepared_async_call` does, besides a deprecated driver call.
            self._function._launch_kernel(grid, block, parameters, shared, None)
            events[1].record()
            gpu.last_kernel = self._name
        return completion


class Gpu:
    """The `Device` of the cuda target. Once `failure` is set, it says why no call can work."""

    target = "cuda"

    def __init__(self, hardware: discovery.Hardware) -> None:
        self.name = hardware.name
        self.failure: str | None = None
        self.last_kernel: str | None = None
        self.idle_events: list[tuple[Any, Any]] = []
        self._modules: WeakValueDictionary[str, _Module] = WeakValueDictionary()
        self._retired_modules: list[Any] = []
        self._lock = threading.RLock()
        self._depth = 0
        self._fence: Any = None
        try:
            driver.init()
            device = driver.Device(0)
            self._context = device.retain_primary_context()
        except driver.Error as error:
            raise TargetError(f"the {self.name} cannot be opened: {error}") from None
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)
        with self:
            self.limits = _limits(device, hardware.architecture)
            self._fence = driver.Event(driver.event_flags.DISABLE_TIMING)
            self._pool = Pool(driver, device.total_memory() // 4, self.synchronize)
            self._staging = Staging(driver, self.wait_for)
            mapped = driver.host_alloc_flags.DEVICEMAP
            self._signal = driver.pagelocked_zeros(1, np.int32, mem_flags=mapped)
            self._signal_address = int(self._signal.base.get_device_pointer())
        atexit.register(self._close)

    def __enter__(self) -> "Gpu":
        self._lock.acquire()
        try:
            if self.failure:
                raise TargetError(self.failure)
            if not self._depth:
                self._context.push()
        except BaseException as error:
            self._lock.release()
            if isinstance(error, driver.Error):
                self.failure = f"the CUDA context is lost until Python restarts: {error}"
                raise TargetError(self.failure) from None
            raise
        self._depth += 1
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if error is not None and isinstance(error, driver.Error):
                raise self._explained(error) from None
        finally:
            self._depth -= 1
            try:
                if not self._depth:
                    self._context.pop()
            except driver.Error:
                self._context.detach()  # The only other way to clear PyCUDA's stack.
            finally:
                self._lock.release()

    def load(self, source: str, name: str) -> GpuKernel:
        architecture = self.limits.architecture
        if architecture in nvrtc.architectures():
            compiled = nvrtc.compile_cubin(source, architecture)
            ptx, image = compiled.ptx, compiled.cubin
        else:  # The GPU is newer than NVRTC, so its driver is too, and compiles the PTX itself.
            ptx = nvrtc.compile_ptx(source, min(architecture, 90))
            image = ptx.encode() + b"\0"
        layout = ParameterLayout(ptx, name)
        with self:
            # Loading and unloading may wait for running kernels, deaf to interrupts.
            self.synchronize()
            if len(self._retired_modules) > _RETIRED_MODULES:
                self._retired_modules.clear()
            module = self._modules.get(source)
            if module is None or name in module.names:  # A kernel loaded again starts afresh.
                handle = driver.module_from_buffer(image)
                module = self._modules[source] = _Module(handle, self._retired_modules)
            module.names.add(name)
            return GpuKernel(self, module, name, layout)

    def owns(self, address: int) -> bool:
        with self:
            return discovery.is_usable(address)

    def allocate(self, nbytes: int) -> PooledAllocation:
        with self:
            return self._pool.allocate(nbytes)

    def upload(self, address: int, data: np.ndarray) -> None:
        with self:
            self._staging.upload(address, data)

    def download(self, address: int, data: np.ndarray) -> None:
        with self:
            self._staging.download(address, data)

    def signal_word(self) -> tuple[int, np.ndarray]:
        return self._signal_address, self._signal

    def synchronize(self) -> None:
        with self:
            self._fence.record()
            self.wait_for(self._fence)

    def synchronize_all_streams(self) -> None:
        """Wait for other libraries' streams too."""
        with self:
            self.synchronize()
            driver.Context.synchronize()

    def wait_for(self, event: Any) -> None:
        """Poll, since Python runs no signal handler while the driver blocks."""
        if event.query():
            return
        nap_after = time.perf_counter() + _SPIN_SECONDS
        while not event.query():
            if time.perf_counter() > nap_after:
                time.sleep(_NAP_SECONDS)

    def _explained(self, error: BaseException) -> Exception:
        """A fault in a kernel makes every later call fail, which tells it from a refusal."""
        if self._fence is None:
            return TargetError(f"the {self.name} cannot be opened: {error}")
        try:
            self._fence.record()
            self._fence.query()
        except driver.Error:
            cause = str(error).partition("failed: ")[2]
            culprit = f"`{self.last_kernel}` or one before it" if self.last_kernel else "a kernel"
            self.failure = (
                f"a kernel killed the CUDA context ({cause}). The cause is {culprit}. Arrays on"
                " the GPU are lost, and the GPU cannot be used until Python restarts; the auto"
                " target goes on on the CPU. Run the kernel on the sim target to find the line."
            )
            return KernelFault(self.failure, "dead context")
        if isinstance(error, driver.MemoryError):
            return MemoryError(f"the GPU is out of memory: {error}")
        return KernelFault(f"the CUDA driver refused a call: {error}", "launch")

    def _forked(self) -> None:
        self._lock = threading.RLock()
        self.failure = (
            "CUDA cannot be used in a process forked from one that has used it."
            ' Start processes with multiprocessing.get_context("spawn").'
        )

    def _close(self) -> None:
        """Keep daemon threads out for good: one that died with the context pushed would abort."""
        if not self._lock.acquire(blocking=False):
            self._signal[0] = 1
            self._lock.acquire(timeout=5)
            self._signal[0] = 0


def _limits(device: Any, architecture: int) -> Limits:
    def attribute(name: str) -> int:
        return device.get_attribute(getattr(driver.device_attribute, name))

    return Limits(
        architecture=architecture,
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        threads_per_block=attribute("MAX_THREADS_PER_BLOCK"),
        threads_per_multiprocessor=attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        blocks_per_multiprocessor=attribute("MAX_BLOCKS_PER_MULTIPROCESSOR"),
        registers_per_multiprocessor=attribute("MAX_REGISTERS_PER_MULTIPROCESSOR"),
        shared_per_block=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        shared_per_multiprocessor=attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
    )
