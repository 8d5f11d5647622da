"""The targets by name, the device of each, and arrays on their way to one."""

import math
import os
import sys
import threading
from typing import TYPE_CHECKING, Any

import numpy as np

from arrkernel.errors import TargetError
from arrkernel.library.device_array import DeviceArray, is_foreign

if TYPE_CHECKING:
    from arrkernel.cuda.device import Device

TARGETS = ("auto", "cuda", "cpu", "sim")

_devices: dict[str, Any] = {}
_opening = threading.RLock()
_auto_without_gpu = False


def _renew_lock() -> None:
    global _opening
    _opening = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def resolve_target(name: str | None = None) -> str:
    """`cuda`, `cpu` or `sim`: one that works, or `TargetError`. None means the default."""
    source = ""
    if name is None:
        name, source = os.environ.get("ARRKERNEL_TARGET") or "auto", " in ARRKERNEL_TARGET"
    if name == "cpu":
        return name
    if name == "auto":
        return "cpu" if _auto_without_gpu else _automatic()
    if name not in TARGETS:
        raise TargetError(f"unknown target {name!r}{source}: choose from {', '.join(TARGETS)}")
    device_for(name)
    return name


def _automatic() -> str:
    """The GPU if it works. A GPU that is there but does not work is worth one notice."""
    global _auto_without_gpu
    try:
        device_for("cuda")
    except TargetError as error:
        from arrkernel.cuda.discovery import NoGpuError

        with _opening:
            if not _auto_without_gpu and not isinstance(error, NoGpuError):
                print(f"arrkernel is using the CPU, because {error}", file=sys.stderr)
            _auto_without_gpu = True
        return "cpu"
    return "cuda"


def device_for(target: str) -> "Device":
    """The one device of `cuda` or of `sim`, opened at first use."""
    device: Any = _devices.get(target)
    if device is None:
        with _opening:
            device = _devices[target] = _devices.get(target) or _open(target)
    if target == "cuda" and device.failure:
        raise TargetError(device.failure)
    return device


def _open(target: str) -> "Device":
    if target == "sim":
        from arrkernel.cuda import nvrtc

        nvrtc.version()
        from arrkernel.sim import Simulator

        return Simulator()
    if target != "cuda":
        raise TargetError(f"the {target!r} target has no CUDA device: use cuda or sim")
    from arrkernel.cuda import discovery

    try:
        hardware = discovery.find_hardware()
    except discovery.NoGpuError as error:
        raise discovery.NoGpuError(
            f"the cuda target needs a GPU, and {error}. Use the cpu target for speed, or sim to"
            " run the GPU's kernels in the simulator."
        ) from None
    discovery.check_software(hardware)
    from arrkernel.cuda.gpu import Gpu

    return Gpu(hardware)


def to_device(x: Any, target: str | None = None) -> Any:
    """Copy an array to a target's device, where compiled code will use it without further copies.

    `np.asarray` copies it back. An array that is there already, whether ours or one of PyCUDA,
    CuPy, Numba or PyTorch, is not copied. The cpu target's device is the host, so it gives a NumPy
    array.
    """
    target = resolve_target(target)
    if isinstance(x, DeviceArray) or is_foreign(x):
        x = x if isinstance(x, DeviceArray) else borrow(x)
        if x.target == target:
            return x
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError("a masked array cannot go to a device: it would lose its mask")
    array = np.asarray(x)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"only numbers can go to a device, and this array's dtype is {array.dtype}")
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if target == "cpu":
        return array.copy("K") if array is x else array
    return DeviceArray.from_host(device_for(target), array)


def synchronize() -> None:
    """Wait until all work that was sent to a device is done."""
    for device in list(_devices.values()):
        if not getattr(device, "failure", None):
            device.synchronize()


class Loan:
    """The owner of a borrowed array. `has_own_stream` says that its lender's work is not in order
    with ours, so that ours must be done before control returns to the lender."""

    def __init__(self, lender: object, has_own_stream: bool) -> None:
        self.lender = lender
        self.has_own_stream = has_own_stream


def borrow(foreign: Any) -> DeviceArray:
    """Another library's GPU array as a `DeviceArray`, once the work that makes it is in order."""
    interface = foreign.__cuda_array_interface__
    kind = type(foreign).__name__
    if interface.get("mask") is not None:
        raise TypeError(f"this {kind} has a mask, which kernels would ignore")
    stream = interface.get("stream")
    if stream == 0:
        raise ValueError(f"this {kind} names stream 0, which __cuda_array_interface__ forbids")
    shape, dtype = tuple(map(int, interface["shape"])), np.dtype(interface["typestr"])
    dense = (dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    strides = tuple(map(int, interface.get("strides") or dense))
    address, is_read_only = interface["data"]
    gpu: Any = device_for("cuda")
    if math.prod(shape) and not gpu.owns(int(address)):
        raise TargetError(
            f"this {kind} is not in the memory of GPU 0, the one that arrkernel uses."
            " Set CUDA_VISIBLE_DEVICES to choose another. With PyCUDA, import"
            " pycuda.autoprimaryctx, not pycuda.autoinit."
        )
    # We use the legacy default stream, 1. The per-thread default stream, 2, is in order with it.
    loan = Loan(foreign, stream not in (None, 1, 2))
    if loan.has_own_stream:
        gpu.synchronize_all_streams()
    return DeviceArray(gpu, loan, int(address), shape, dtype, strides, not is_read_only)


def needs_waiting(array: DeviceArray) -> bool:
    """Whether work on `array` must be done before the call that started it returns."""
    return type(array.owner) is Loan and array.owner.has_own_stream
