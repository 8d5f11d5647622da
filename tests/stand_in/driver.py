"""The stand-in driver's behaviour: an H100 that is as strict, and as late, as the real one may be.

Copies and launches are queued, and nothing in the queue runs until the host waits for it. So code
that reuses a pinned buffer too early, or reads a result without waiting, gets wrong answers here.
A fault in a kernel kills the context. The machine code in a cubin is not run: line information puts
its PTX in the cubin too, and that goes to the simulator.
"""

import collections
import ctypes
import itertools
import math
import os
import queue
import re
import struct
import threading
import time
import traceback
from dataclasses import dataclass

import numpy as np

from arrkernel.errors import KernelFault

INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, NO_DEVICE = 1, 2, 3, 100
INVALID_CONTEXT, NO_BINARY_FOR_GPU, INVALID_HANDLE, NOT_FOUND = 201, 209, 400, 500
NOT_READY, ILLEGAL_ADDRESS, NOT_SUPPORTED = 600, 700, 801
MESSAGES = {
    INVALID_VALUE: b"invalid argument",
    OUT_OF_MEMORY: b"out of memory",
    INVALID_CONTEXT: b"invalid device context",
    NO_BINARY_FOR_GPU: b"no kernel image is available for execution on the device",
    ILLEGAL_ADDRESS: b"an illegal memory access was encountered",
}
NEEDS_NO_CONTEXT = re.compile("cu(Init|Device|Driver|Get|CtxPush|CtxPop)")
CONTEXT = 0xC0DA
DEFAULT_SHARED = 48 * 1024
DEVICE_MAP, DISABLE_TIMING = 2, 2


class Refusal(Exception):
    pass


def require(condition, status=INVALID_VALUE):
    if not condition:
        raise Refusal(status)


def put(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


def put_int(address, value):
    put(address, value, ctypes.c_int)


def low(word):
    """A 32-bit argument. The rest of its register is undefined."""
    return word & 0xFFFFFFFF


def host_bytes(address, count):
    return np.frombuffer((ctypes.c_char * count).from_address(address), np.uint8)


@dataclass
class Event:
    is_timed: bool
    position: int = 0  # In the queue. Zero if it was never recorded.
    time: float = 0.0


@dataclass
class Function:
    kernel: object
    dynamic_limit: int
    module: int


class Driver:
    def __init__(self, version=13000, architecture=90, memory=2**30, devices=1):
        self.version, self.architecture = version, architecture
        self.memory, self.devices = memory, devices
        self.calls = collections.Counter()
        self.allocations, self.pinned, self.objects = {}, {}, {}
        self.fault = None
        self._simulator = None
        self._process = None
        self._thread_state = threading.local()
        self._handles = itertools.count(1)
        self._held = collections.deque()  # Queued, but not yet waited for.
        self._released = queue.Queue()
        self._queued = self._finished = 0

    def call(self, symbol, arguments):
        name = re.sub(r"_v\d$", "", symbol.decode())
        self.calls[name] += 1
        try:
            method = getattr(self, name, None)
            require(method, NOT_SUPPORTED)
            if not re.match("cu(Init|Driver|Get)", name):
                require(self._process == os.getpid(), NOT_INITIALIZED)
            if not NEEDS_NO_CONTEXT.match(name):
                require(self._stack, INVALID_CONTEXT)
                require(self.fault is None, ILLEGAL_ADDRESS)
            method(*arguments[: method.__code__.co_argcount - 1])
        except Refusal as refusal:
            return refusal.args[0]
        except Exception:
            traceback.print_exc()
            os.abort()
        return 0

    @property
    def _stack(self):
        return self._thread_state.__dict__.setdefault("contexts", [])

    def _new(self, out, value):
        handle = next(self._handles)
        self.objects[handle] = value
        put(out, handle)

    def _object(self, handle, kind):
        require(isinstance(self.objects.get(handle), kind), INVALID_HANDLE)
        return self.objects[handle]

    # The queue

    def _enqueue(self, stream, work):
        require(stream in (0, 1), INVALID_HANDLE)
        self._queued += 1
        self._held.append((self._queued, work))

    def _has_reached(self, position):
        while self._held and self._held[0][0] <= position:
            self._released.put(self._held.popleft()[1])
        is_done = self._finished >= position
        require(self.fault is None, ILLEGAL_ADDRESS)
        return is_done

    def _wait(self, position):
        while not self._has_reached(position):
            time.sleep(1e-4)

    def _work(self):
        while True:
            work = self._released.get()
            try:
                if self.fault is None:
                    work()
            except KernelFault as fault:
                self.fault = fault
            except Exception:
                traceback.print_exc()
                os.abort()
            del work
            self._finished += 1

    # The device and its context

    def cuInit(self):
        require(self.devices, NO_DEVICE)
        self._process = self._process or os.getpid()
        require(self._process == os.getpid(), NOT_INITIALIZED)

    def cuDriverGetVersion(self, out):
        put_int(out, self.version)

    def cuGetErrorString(self, status, out):
        put(out, MESSAGES.get(low(status), b"unknown error"), ctypes.c_char_p)

    def cuDeviceGetCount(self, out):
        put_int(out, self.devices)

    def cuDeviceGet(self, out, ordinal):
        require(low(ordinal) < self.devices)
        put_int(out, low(ordinal))

    def cuDeviceGetName(self, out):
        ctypes.memmove(out, b"Stand-in H100\0", 14)

    def cuDeviceTotalMem(self, out):
        put(out, self.memory)

    def cuDeviceGetAttribute(self, out, attribute):
        values = {1: 1024, 16: 132, 39: 2048, 81: 233472, 82: 65536, 97: 232448, 106: 32}
        values |= {5: 2**31 - 1, 8: DEFAULT_SHARED, 10: 32, 12: 65536}  # For PyCUDA's own arrays.
        values[75], values[76] = divmod(self.architecture, 10)
        require(low(attribute) in values)
        put_int(out, values[low(attribute)])

    def cuDeviceComputeCapability(self, major, minor):
        put_int(major, self.architecture // 10)
        put_int(minor, self.architecture % 10)

    def cuDevicePrimaryCtxRetain(self, out):
        if self._simulator is None:
            from arrkernel.sim import Simulator

            self._simulator = Simulator()
            threading.Thread(target=self._work, daemon=True).start()
        put(out, CONTEXT)

    def cuDevicePrimaryCtxRelease(self):
        pass

    def cuCtxPushCurrent(self, context):
        require(context == CONTEXT, INVALID_CONTEXT)
        self._stack.append(context)

    def cuCtxPopCurrent(self, out):
        require(self._stack, INVALID_CONTEXT)
        put(out, self._stack.pop())

    def cuCtxDetach(self):
        self._stack.pop()

    def cuCtxGetDevice(self, out):
        put_int(out, 0)

    def cuCtxSynchronize(self):
        self._wait(self._queued)

    # Memory

    def _free_bytes(self):
        return self.memory - sum(allocation.nbytes for allocation in self.allocations.values())

    def _is_allocated(self, address, count):
        spans = self.allocations.items()
        return any(at <= address and address + count <= at + each.nbytes for at, each in spans)

    def cuMemGetInfo(self, free, total):
        put(free, self._free_bytes())
        put(total, self.memory)

    def cuMemAlloc(self, out, count):
        require(count > 0)
        require(count <= self._free_bytes(), OUT_OF_MEMORY)
        allocation = self._simulator.allocate(count)
        self.allocations[allocation.address] = allocation
        put(out, allocation.address)

    def cuMemFree(self, address):
        require(address in self.allocations)
        self._wait(self._queued)
        del self.allocations[address]

    def cuMemHostAlloc(self, out, count, flags):
        # The only host memory that a simulated kernel can see is the simulator's signal word.
        is_mapped = flags & DEVICE_MAP
        require(not is_mapped or count <= 4, NOT_SUPPORTED)
        memory = self._simulator.signal_word()[1] if is_mapped else np.empty(count, np.uint8)
        self.pinned[memory.ctypes.data] = memory
        put(out, memory.ctypes.data)

    def cuMemFreeHost(self, address):
        self._wait(self._queued)
        require(self.pinned.pop(address, None) is not None)

    def cuMemHostGetDevicePointer(self, out, host):
        address, view = self._simulator.signal_word()
        require(host == view.ctypes.data)
        put(out, address)

    def cuPointerGetAttribute(self, out, attribute, address):
        require(low(attribute) in (3, 9) and self._is_allocated(address, 1))
        if low(attribute) == 3:
            put(out, address)
        else:
            put_int(out, 0)

    def _copy(self, move, address, host, count, stream):
        require(self._is_allocated(address, count))
        self._enqueue(stream, lambda: move(address, host_bytes(host, count)))
        if not any(at <= host < at + memory.nbytes for at, memory in self.pinned.items()):
            self._wait(self._queued)

    def cuMemcpyHtoDAsync(self, address, host, count, stream):
        self._copy(self._simulator.upload, address, host, count, stream)

    def cuMemcpyDtoHAsync(self, host, address, count, stream):
        self._copy(self._simulator.download, address, host, count, stream)

    def cuMemcpyHtoD(self, address, host, count):
        self.cuMemcpyHtoDAsync(address, host, count, 0)
        self._wait(self._queued)

    def cuMemcpyDtoH(self, host, address, count):
        self.cuMemcpyDtoHAsync(host, address, count, 0)
        self._wait(self._queued)

    def cuMemcpyDtoD(self, target, source, count):
        require(self._is_allocated(target, count) and self._is_allocated(source, count))
        view = self._simulator.memory.view
        self._enqueue(0, lambda: np.copyto(view(target, count), view(source, count)))

    # Events

    def cuEventCreate(self, out, flags):
        self._new(out, Event(is_timed=not flags & DISABLE_TIMING))

    def cuEventDestroy(self, handle):
        self._object(handle, Event)
        del self.objects[handle]

    def cuEventRecord(self, handle, stream):
        event = self._object(handle, Event)
        self._enqueue(stream, lambda: setattr(event, "time", time.perf_counter()))
        event.position = self._queued

    def cuEventQuery(self, handle):
        if not self._has_reached(self._object(handle, Event).position):
            time.sleep(0)  # Let the queue's thread have the interpreter.
            raise Refusal(NOT_READY)

    def cuEventSynchronize(self, handle):
        self._wait(self._object(handle, Event).position)

    def cuEventElapsedTime(self, out, first, second):
        start, end = self._object(first, Event), self._object(second, Event)
        require(all(event.is_timed and event.position for event in (start, end)), INVALID_HANDLE)
        require(self._finished >= max(start.position, end.position), NOT_READY)
        put(out, (end.time - start.time) * 1000, ctypes.c_float)

    # Kernels

    def cuModuleLoadDataEx(self, out, image):
        if ctypes.string_at(image, 4) == b"\x7fELF":
            ptx = ptx_in_cubin(image)
            built_for = int(re.search(r"\.target sm_(\d+)", ptx)[1])
            require(built_for // 10 == self.architecture // 10, NO_BINARY_FOR_GPU)
        else:
            ptx = ctypes.string_at(image).decode()
            built_for = int(re.search(r"\.target sm_(\d+)", ptx)[1])
        require(built_for <= self.architecture, NO_BINARY_FOR_GPU)
        self._new(out, ptx)

    def cuModuleUnload(self, module):
        self._object(module, str)
        self._wait(self._queued)
        self.objects = {
            handle: value
            for handle, value in self.objects.items()
            if module not in (handle, getattr(value, "module", None))
        }

    def cuModuleGetFunction(self, out, module, name):
        ptx, symbol = self._object(module, str), ctypes.string_at(name).decode()
        require(f".entry {symbol}(" in ptx, NOT_FOUND)
        kernel = self._simulator.load_ptx(ptx, symbol)
        self._new(out, Function(kernel, DEFAULT_SHARED - kernel.static_shared, module))

    def cuFuncGetAttribute(self, out, attribute, handle):
        require(low(attribute) == 1, NOT_SUPPORTED)
        put_int(out, self._object(handle, Function).kernel.static_shared)

    def cuFuncSetAttribute(self, handle, attribute, value):
        function = self._object(handle, Function)
        require(low(attribute) == 8, NOT_SUPPORTED)
        require(function.kernel.static_shared + low(value) <= 232448)
        function.dynamic_limit = low(value)

    def cuLaunchKernel(self, handle, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra):
        function = self._object(handle, Function)
        grid, block = (low(gx), low(gy), low(gz)), (low(bx), low(by), low(bz))
        require(min(grid + block) > 0 and grid[0] < 2**31 and max(grid[1:]) <= 65535)
        require(math.prod(block) <= 1024 and block[2] <= 64)
        require(low(shared) <= function.dynamic_limit)
        _, buffer, _, size = (ctypes.c_uint64 * 4).from_address(extra)
        packed = ctypes.string_at(buffer, ctypes.c_size_t.from_address(size).value)
        require(not parameters and len(packed) == function.kernel.parameter_bytes)
        launch = function.kernel.launch_packed
        self._enqueue(stream, lambda: launch(grid, block, low(shared), packed))


def ptx_in_cubin(image):
    """The text of the ELF section `.nv_debug_ptx_txt`, whose lines end in null characters."""
    (table,) = struct.unpack("<Q", ctypes.string_at(image + 0x28, 8))
    size, count, names_index = struct.unpack("<3H", ctypes.string_at(image + 0x3A, 6))
    headers = [ctypes.string_at(image + table + number * size, 40) for number in range(count)]
    sections = [struct.unpack("<I20xQQ", header) for header in headers]
    names = image + sections[names_index][1]
    for name, offset, length in sections:
        if ctypes.string_at(names + name).startswith(b".nv_debug_ptx_txt"):
            return ctypes.string_at(image + offset, length).replace(b"\0", b"\n").decode()
    raise Refusal(NO_BINARY_FOR_GPU)
