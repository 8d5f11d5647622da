"""`python -m arrkernel` prints what was found on this machine, and how to get what was not."""

import os
import platform
import textwrap
from collections.abc import Callable
from importlib import metadata

from arrkernel import __version__, cache
from arrkernel.cuda import discovery, nvrtc
from arrkernel.errors import TargetError
from arrkernel.runtime.targets import resolve_target

_INDENT = 14


def _installed(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _processor() -> str:
    from llvmlite import binding

    return f"{binding.get_host_cpu_name()} ({platform.machine()}), {os.cpu_count()} logical cores"


def _gpu() -> str:
    found = discovery.find_hardware()
    major, minor = found.driver
    return f"{found.name}, sm_{found.architecture}, with a driver for CUDA {major}.{minor}"


def _works(target: str) -> str:
    resolve_target(target)
    return "works"


def _show(label: str, find: Callable[[], object]) -> None:
    try:
        text = str(find())
    except TargetError as error:
        text = f"no: {error}"
    first, *commands = text.split("\n")
    lines = [*textwrap.wrap(first, 100 - _INDENT, break_long_words=False), *commands]
    print(label.ljust(_INDENT) + ("\n" + " " * _INDENT).join(lines))


def main() -> None:
    _show("arrkernel", lambda: __version__)
    _show("Python", platform.python_version)
    for package in ("NumPy", "llvmlite", "PyCUDA"):
        _show(package, lambda package=package: _installed(package))  # type: ignore[misc]
    _show("NVRTC", lambda: ".".join(map(str, nvrtc.version())))
    _show("CPU", _processor)
    _show("GPU", _gpu)
    _show("cache", cache.directory)
    for target in ("cpu", "sim", "cuda"):
        _show(f"target {target}", lambda target=target: _works(target))  # type: ignore[misc]
    _show("default", resolve_target)


if __name__ == "__main__":
    main()
