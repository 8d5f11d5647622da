"""Hand-written CUDA kernels as Python callables."""

import math
import operator
from typing import Any

import numpy as np

from arrkernel.cuda import signatures
from arrkernel.cuda.device import Device, Dim3, Kernel
from arrkernel.cuda.signatures import Parameter, kernel_names
from arrkernel.errors import TargetError
from arrkernel.library.device_array import DeviceArray, is_foreign
from arrkernel.lower.executable import Launch
from arrkernel.runtime import runs
from arrkernel.runtime.offload.buffers import Arrival, Layout, admit
from arrkernel.runtime.offload.transport import Transport
from arrkernel.runtime.report import MOST_EVENTS, Report
from arrkernel.runtime.targets import borrow, device_for, needs_waiting, resolve_target

__all__ = ["CudaKernel", "cuda_kernel", "kernel_names"]

_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_LARGEST_BLOCK = (1024, 1024, 64)


def cuda_kernel(source: str, name: str, target: str | None = None) -> "CudaKernel":
    """Compile the `__global__` function `name` of CUDA C++ `source`.

    Call the result as `kernel(*arguments, grid=, block=, shared=0)`. Arrays are written in place.
    With no GPU, the default target is the simulator.
    """
    if not isinstance(source, str) or not isinstance(name, str):
        raise TypeError("cuda_kernel takes the source and the kernel's name, both as strings")
    if target == "cpu":
        raise TargetError("a CUDA kernel cannot run on the cpu target: use cuda or sim")
    return CudaKernel(source, name, target)


class CudaKernel:
    def __init__(self, source: str, name: str, target: str | None) -> None:
        self.source = source
        self.name = self.__name__ = name
        self._target = target
        device = self._device()
        self._signature = signatures.signature(source, name)
        self._prints = "printf" in source  # The driver prints only when the context is waited for.
        self._loaded: dict[str, Kernel] = {}
        self._kernel(device)

    def __repr__(self) -> str:
        parameters = "; ".join(map(str, self._signature.parameters))
        return f"<CUDA kernel {self.name}({parameters})>"

    def __reduce__(self) -> tuple[Any, ...]:
        return CudaKernel, (self.source, self.name, self._target)

    def _device(self) -> Device:
        target = resolve_target(self._target)
        return device_for("sim" if target == "cpu" else target)

    def _kernel(self, device: Device) -> Kernel:
        if device.target not in self._loaded:
            found = self._signature
            self._loaded[device.target] = device.load(found.source, found.symbol)
        return self._loaded[device.target]

    def __call__(self, *arguments: Any, grid: Any, block: Any, shared: int = 0) -> None:
        device = self._device()
        grid, block = _shape("grid", grid, _LARGEST_GRID), _shape("block", block, _LARGEST_BLOCK)
        limits, shared = device.limits, operator.index(shared)
        if math.prod(block) > limits.threads_per_block:
            raise ValueError(f"a block has at most {limits.threads_per_block} threads, not {block}")
        if not 0 <= shared <= limits.shared_per_block:
            raise ValueError(f"shared is from 0 to {limits.shared_per_block} bytes, not {shared}")
        values = self._converted(arguments, device)
        arrivals = {n: value for n, value in enumerate(values) if isinstance(value, Arrival)}
        transport = Transport(device)
        with device:
            pointers = admit(transport, list(arrivals.values()))
            for (number, arrival), (buffer, at) in zip(arrivals.items(), pointers):
                address = buffer.for_writing() if arrival.is_written else buffer.for_reading()
                values[number] = address + at
            completion = self._kernel(device).launch(grid, block, shared, values)
            uploads = len(transport.events)
            if self._prints and device.target == "cuda":
                device.synchronize_all_streams()  # type: ignore[attr-defined]
            for arrival, (buffer, _) in zip(arrivals.values(), pointers):
                if arrival.is_written:
                    buffer.go_home()
                if isinstance(arrival.array, DeviceArray) and needs_waiting(arrival.array):
                    device.synchronize()

        def events() -> list[Any]:
            measured = completion.seconds, completion.counters
            launch = Launch(self.name, device.target, self.source, *measured)
            launch.grid, launch.block, launch.shared = grid, block, shared
            launch.version, launch.completion = "hand-written", completion
            return [*transport.events[:uploads], launch, *transport.events[uploads:]]

        run = runs.current.run
        if run is None:
            runs.latest.report = lambda: Report(device.target, events=events())
        elif len(run.report.events) < MOST_EVENTS:
            run.report.events += events()

    def _converted(self, arguments: tuple[Any, ...], device: Device) -> list[Any]:
        parameters = self._signature.parameters
        if len(arguments) != len(parameters):
            wanted = "; ".join(map(str, parameters))
            raise TypeError(
                f"{self.name} takes {len(parameters)} argument{'s' * (len(parameters) != 1)}"
                f" ({wanted}), but got {len(arguments)}"
            )
        values: list[Any] = []
        for number, (parameter, argument) in enumerate(zip(parameters, arguments), start=1):
            what = f"argument {number} of {self.name}"
            if parameter.is_pointer:
                values.append(0 if argument is None else _array(what, parameter, argument, device))
            else:
                values.append(_scalar(what, parameter, argument))
        return values


def _shape(what: str, given: Any, largest: Dim3) -> Dim3:
    try:
        sizes = [*map(operator.index, given if isinstance(given, (tuple, list)) else [given])]
    except TypeError:
        raise TypeError(f"{what} is an integer, or up to three of them, not {given!r}") from None
    if not 1 <= len(sizes) <= 3 or not all(0 < n <= most for n, most in zip(sizes, largest)):
        raise ValueError(f"{what} has one to three sizes, from 1 to {largest}, not {given!r}")
    x, y, z = [*sizes, 1, 1][:3]
    return x, y, z


def _wrong_type(what: str, parameter: Parameter, argument: Any) -> TypeError:
    is_array = isinstance(argument, (np.ndarray, DeviceArray))
    got = f"an array of {argument.dtype}" if is_array else type(argument).__name__
    return TypeError(f"{what} must be {parameter}, not {got}")


def _array(what: str, parameter: Parameter, argument: Any, device: Device) -> Arrival:
    array = borrow(argument) if is_foreign(argument) else argument
    if not isinstance(array, (np.ndarray, DeviceArray)) or array.dtype.hasobject:
        raise _wrong_type(what, parameter, array)
    if parameter.dtype is not None and array.dtype != parameter.dtype:
        raise _wrong_type(what, parameter, array)
    if isinstance(array, DeviceArray) and array.device is not device:
        raise TargetError(f"{what} is on {array.target}, but the kernel runs on {device.target}")
    flags = array.flags
    if not flags.forc:
        raise ValueError(
            f"{what} is not contiguous, and a kernel gets only a pointer:"
            " pass np.ascontiguousarray of it"
        )
    if not flags.writeable and not parameter.is_const:
        raise ValueError(f"{what} is read-only: declare the parameter const, or pass a copy")
    layout = Layout(np.dtype(np.uint8), (array.nbytes,), (1,))
    return Arrival(what, array, layout, is_written=not parameter.is_const)


def _scalar(what: str, parameter: Parameter, argument: Any) -> int | float | bytes:
    dtype = parameter.dtype
    if dtype is None:
        packed = argument.tobytes() if isinstance(argument, (np.generic, np.ndarray)) else argument
        if not isinstance(packed, bytes) or len(packed) != parameter.size:
            raise _wrong_type(what, parameter, argument)
        return packed
    if dtype.kind == "f" and isinstance(argument, (int, float, np.integer, np.floating)):
        return float(argument)
    if dtype.kind == "f" or not isinstance(argument, (int, np.integer, np.bool_)):
        raise _wrong_type(what, parameter, argument)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not low <= int(argument) <= high:
        raise OverflowError(f"{what} is {argument}, which does not fit {dtype}")
    return int(argument)
