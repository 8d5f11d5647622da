"""CUDA C++ to PTX and cubins, through NVRTC, which needs no driver and no toolkit.

All source is compiled with the same options: no fused multiply-add unless the source asks for one,
no flush to zero, and exact division and square root. So `+ - * / sqrt` round as NumPy's do, and a
GPU and the simulator agree to the bit.
"""

import functools
import marshal
import re
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from arrkernel.cache import cached
from arrkernel.errors import CompileError, Span, TargetError

FILE_NAME = "kernel.cu"
HEADER_NAME = "arrkernel.cuh"  # Any source may include the primitives of generated kernels.
OPTIONS = (
    "--std=c++17",
    "--fmad=false",
    "--ftz=false",
    "--prec-div=true",
    "--prec-sqrt=true",
    "--generate-line-info",
)
_ERROR = re.compile(r"^(.*?)\((\d+)\): (?:catastrophic )?error(?: #\S+)?: (.*)", re.MULTILINE)
_ENTRY = re.compile(r"^(?:\.\w+\s+)*\.entry\s+([\w$]+)\s*\(([^)]*)\)", re.MULTILINE)
_PARAMETER = re.compile(r"\.param\s+(?:\.align\s+\d+\s+)?\.(\w+)[^,\[]*(\[\d+\])?")


@dataclass(frozen=True)
class Module:
    """What NVRTC made. `symbols` has the mangled name of each name expression that was given."""

    ptx: str
    cubin: bytes
    log: str
    symbols: tuple[str, ...]


@dataclass(frozen=True)
class Resources:
    """What ptxas reports of a kernel: registers a thread, and bytes of each kind."""

    registers: int
    shared: int
    stack: int
    spill_stores: int
    spill_loads: int


@functools.cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise TargetError(
            "NVRTC, NVIDIA's CUDA compiler, cannot be loaded, and the cuda and sim targets need it."
            " On Linux and Windows, install it with\n"
            "    pip install 'cuda-bindings==13.*' 'nvidia-cuda-nvrtc==13.*'\n"
            "There is none for macOS: use the cpu target there."
        ) from error
    return nvrtc


@functools.cache
def primitives() -> str:
    return files("arrkernel.cuda").joinpath("kernels", "primitives.cuh").read_text()


def version() -> tuple[int, int]:
    """NVRTC's major and minor version. Raises `TargetError` if there is no NVRTC."""
    return _checked(_library().nvrtcVersion())


def architectures() -> list[int]:
    """The compute capabilities that NVRTC can make cubins for, as 75 for sm_75."""
    return sorted(*_checked(_library().nvrtcGetSupportedArchs()))


def compile_ptx(source: str, architecture: int = 90) -> str:
    """PTX whose `.loc` lines refer to the lines of `source`, in the file `FILE_NAME`."""
    return compile_module(source, f"compute_{architecture}").ptx


def compile_cubin(source: str, architecture: int) -> Module:
    """Machine code for one architecture, with the PTX that it was made from and ptxas's log."""
    return compile_module(source, f"sm_{architecture}")


def compile_module(source: str, machine: str, expressions: tuple[str, ...] = ()) -> Module:
    """Compile for `machine`, such as `sm_90`. A `CompileError` quotes the first wrong line."""
    if "\0" in source:
        raise CompileError("CUDA source cannot contain a null character")
    options: tuple[str, ...] = (f"--gpu-architecture={machine}", *OPTIONS)
    if machine.startswith("sm_"):
        options += ("--ptxas-options=-v",)
        if version() >= (12, 9):  # Its own cache, when a driver is present, would lose the log.
            options += ("--no-cache",)
    key = repr((version(), options, expressions, source, HEADER_NAME in source and primitives()))
    stored = cached("nvrtc", key, lambda: marshal.dumps(_compile(source, options, expressions), 4))
    return Module(*marshal.loads(stored))


def resources(source: str, architecture: int = 90) -> dict[str, Resources]:
    """ptxas's report on each kernel of `source`, by symbol."""
    log = compile_cubin(source, architecture).log
    report = {}
    for section in log.split("Compiling entry function '")[1:]:
        symbol = section.partition("'")[0]
        words = ("registers", "bytes smem", "bytes stack", "bytes spill stores", "bytes spill load")
        found = (re.search(rf"(\d+) {word}", section) for word in words)
        report[symbol] = Resources(*(int(match[1]) if match else 0 for match in found))
    return report


def entries(ptx: str) -> dict[str, tuple[str, ...]]:
    """The kernels in PTX, by symbol, with their parameters' types: `u64`, `f32`, `b8[16]`."""
    return {
        symbol: tuple(kind + count for kind, count in _PARAMETER.findall(parameters))
        for symbol, parameters in _ENTRY.findall(ptx)
    }


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise TargetError(f"NVRTC failed with {result[0].name}")
    return result[1:]


def _compile(
    source: str, options: tuple[str, ...], expressions: tuple[str, ...]
) -> tuple[str, bytes, str, tuple[str, ...]]:
    nvrtc = _library()
    text = source.encode(errors="replace")
    header = [primitives().encode()], [HEADER_NAME.encode()]
    (program,) = _checked(nvrtc.nvrtcCreateProgram(text, FILE_NAME.encode(), 1, *header))

    def output(what: str) -> bytes:
        (size,) = _checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program))
        buffer = bytearray(size)
        if size:
            _checked(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
        return bytes(buffer)

    def text_output(what: str) -> str:
        return output(what).rstrip(b"\0").decode(errors="replace")

    try:
        names = [expression.encode() for expression in expressions]
        for name in names:
            _checked(nvrtc.nvrtcAddNameExpression(program, name))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = text_output("ProgramLog")
        if status == nvrtc.nvrtcResult.NVRTC_ERROR_COMPILATION:
            raise _compile_error(source, log)
        if status:
            raise CompileError(f"NVRTC failed with {status.name}: {log.strip()}")
        symbols = (_checked(nvrtc.nvrtcGetLoweredName(program, name))[0] for name in names)
        return text_output("PTX"), output("CUBIN"), log, tuple(s.decode() for s in symbols)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _compile_error(source: str, log: str) -> CompileError:
    lines = re.split(r"\r?\n", source)
    errors = _ERROR.findall(log)
    if not errors:
        return CompileError(f"the CUDA source does not compile: {log.strip()}")
    file, number, message = errors[0]
    is_ours = file == FILE_NAME and 0 < int(number) <= len(lines)
    span = Span(FILE_NAME, int(number), lines[int(number) - 1]) if is_ours else None
    error = CompileError(f"the CUDA source does not compile: {message}", span)
    if len(errors) > 1:
        error.add_note("\n".join(log.splitlines()[:40]))
    return error
