"""Whether this machine has a GPU that we can use, and if not, what would fix it.

The driver is asked through ctypes, because the answer is needed where PyCUDA is not installed, and
within a millisecond where there is no driver.
"""

import ctypes
import os
from dataclasses import dataclass

from arrkernel.cuda import nvrtc
from arrkernel.errors import TargetError

OLDEST_ARCHITECTURE = 75
_NO_DEVICE = 100
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_POINTER_IN_THIS_CONTEXT, _POINTER_DEVICE_ORDINAL = 3, 9


class NoGpuError(TargetError):
    """There is no NVIDIA GPU, so there is nothing for the user to fix."""


@dataclass(frozen=True)
class Hardware:
    """The first visible GPU, and the CUDA version that its driver supports."""

    name: str
    architecture: int
    driver: tuple[int, int]


def _driver_library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        raise NoGpuError("there is no NVIDIA driver on this machine") from None


def find_hardware() -> Hardware:
    """Describe GPU 0, or raise `TargetError`."""
    library = _driver_library()

    def number(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(library, function)(ctypes.byref(answer), *arguments)
        return answer.value

    status = library.cuInit(0)
    if status not in (0, _NO_DEVICE):
        raise TargetError(
            f"the NVIDIA driver does not start (cuInit gave error {status}). Run `nvidia-smi` to"
            " see why; after an update of the driver, restart the machine."
        )
    if status == _NO_DEVICE or not number("cuDeviceGetCount"):
        raise NoGpuError("the NVIDIA driver sees no GPU")
    device = number("cuDeviceGet", 0)
    name = ctypes.create_string_buffer(256)
    library.cuDeviceGetName(name, len(name), device)
    major = number("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
    minor = number("cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
    version = number("cuDriverGetVersion")
    return Hardware(
        name.value.decode(), 10 * major + minor, (version // 1000, version % 1000 // 10)
    )


def check_software(hardware: Hardware) -> None:
    """Raise `TargetError`, with the command that fixes it, unless our kernels can run there."""
    if hardware.architecture < OLDEST_ARCHITECTURE:
        raise TargetError(
            f"the {hardware.name} is an sm_{hardware.architecture} GPU, and arrkernel needs"
            f" sm_{OLDEST_ARCHITECTURE} or later."
        )
    supported, compiler = hardware.driver[0], nvrtc.version()[0]
    if supported < compiler:
        advice = f"Update the driver to one for CUDA {compiler}"
        if supported == 12:
            advice += (
                ", or use CUDA 12's compiler:\n"
                "    pip uninstall nvidia-cuda-nvrtc\n"
                "    pip install 'cuda-bindings==12.9.*' nvidia-cuda-nvrtc-cu12"
            )
        raise TargetError(
            f"the NVIDIA driver supports CUDA {supported}, which is too old for NVRTC {compiler}."
            f" {advice}"
        )
    try:
        import pycuda.driver  # noqa: F401
    except ImportError as error:
        is_missing = isinstance(error, ModuleNotFoundError)
        state = "is not installed" if is_missing else f"does not load ({error})"
        flags = "" if is_missing else "--force-reinstall --no-cache-dir --no-deps "
        raise TargetError(
            f"PyCUDA {state}, and the {hardware.name} needs it. With the CUDA toolkit's nvcc on"
            f" PATH, run\n    pip install {flags}pycuda"
        ) from error


def is_usable(address: int) -> bool:
    """Whether `address` is GPU 0's, and means the same to kernels of the current context."""
    ask = _driver_library().cuPointerGetAttribute
    given, here, ordinal = ctypes.c_uint64(address), ctypes.c_uint64(), ctypes.c_int()
    return (
        ask(ctypes.byref(here), _POINTER_IN_THIS_CONTEXT, given) == 0
        and ask(ctypes.byref(ordinal), _POINTER_DEVICE_ORDINAL, given) == 0
        and (here.value, ordinal.value) == (address, 0)
    )
