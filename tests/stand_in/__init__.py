"""A stand-in for NVIDIA's driver, so that unmodified PyCUDA runs the cuda target with no GPU.

`libcuda.so.1` is generated: it has every symbol that PyCUDA imports, and each hands its arguments
to `driver.Driver`, which runs kernels in the simulator. Once the library is loaded, the dynamic
linker gives it to whoever asks for that name. It cannot be unloaded, so use a process of its own:

    python -m tests.stand_in pytest tests/device --on-gpu
"""

import atexit
import ctypes
import importlib.util
import re
import signal
import subprocess
import tempfile
from pathlib import Path

from arrkernel.cache import cached
from tests.stand_in import driver

# NVRTC asks a loaded driver for the first, and arrkernel for the second.
OTHER_SYMBOLS = {"cuGetExportTable", "cuPointerGetAttribute"}
MOST_ARGUMENTS = 11
DEINITIALIZED = 4
HANDLER = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))


def has_pycuda():
    return importlib.util.find_spec("pycuda") is not None


def after_exit(symbol):
    """Once Python is shutting down, all that still works is to let go of a context."""
    return (
        0 if re.match("cuCtx(Push|Pop|Detach)|cuDevicePrimaryCtxRelease", symbol) else DEINITIALIZED
    )


def library_source():
    (extension,) = Path(importlib.util.find_spec("pycuda").origin).parent.glob("_driver*.so")
    listing = subprocess.check_output(["nm", "-D", "--undefined-only", extension], text=True)
    names = [f"a{number}" for number in range(MOST_ARGUMENTS)]
    parameters = ", ".join(f"long {name}" for name in names)
    functions = [
        f"int {symbol}({parameters}) {{ long all[] = {{{', '.join(names)}}};"
        f' return handler ? handler("{symbol}", all) : {after_exit(symbol)}; }}'
        for symbol in sorted({*re.findall(r" (cu[A-Z]\w+)", listing), *OTHER_SYMBOLS})
    ]
    return "\n".join(["int (*handler)(const char*, long*);", *functions])


def install(**properties):
    """Load the stand-in into this process, and return its `Driver`, made with `properties`."""
    source = library_source()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "libcuda.so.1"

        def build():
            command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", path]
            subprocess.run(command, input=source, text=True, check=True)
            return path.read_bytes()

        path.write_bytes(cached("libcuda", source, build))
        library = ctypes.CDLL(str(path))
    stand_in = driver.Driver(**properties)
    callback = HANDLER(stand_in.call)
    handler = ctypes.c_void_p.in_dll(library, "handler")
    handler.value = ctypes.cast(callback, ctypes.c_void_p).value

    @atexit.register
    def shut_down(keep_alive=callback):
        handler.value = None

    return stand_in


def interrupt_after(seconds):
    """As Ctrl-C would. A real driver runs no Python, so it must not land in the stand-in."""

    def interrupt(number, frame):
        while frame and frame.f_code.co_filename != driver.__file__:
            frame = frame.f_back
        if frame is None:
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, 0.001)

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
