"""The kernels in hand-written CUDA C++, and the C++ types of their parameters.

PTX does not tell a pointer from a `long`, so the compiler itself is asked. A template turns the
kernel's type into a list of numbers, and those are read back from a mangled name.
"""

import re
from dataclasses import dataclass

import numpy as np

from arrkernel.cuda import nvrtc
from arrkernel.errors import CompileError

_KINDS = "?biuf"  # By code. The first stands for any other type: void, a struct, a vector.
_NAME = re.compile(r"[^\W\d]\w*(::[^\W\d]\w*)*(<[\w\s,:*<>-]*>)?")
_PROBE = """
namespace arrkernel_probe {
template <class T, bool = __is_enum(T)> struct kind { static const int value = 0; };
template <class T> struct kind<T, true> : kind<__underlying_type(T)> {};
#define KIND(T, code) template <> struct kind<T> { static const int value = code; };
KIND(bool, 1) KIND(char, 2) KIND(signed char, 2) KIND(short, 2) KIND(int, 2) KIND(long, 2)
KIND(long long, 2) KIND(unsigned char, 3) KIND(unsigned short, 3) KIND(unsigned, 3)
KIND(unsigned long, 3) KIND(unsigned long long, 3) KIND(float, 4) KIND(double, 4)
template <class T> struct code { static const int value = kind<T>::value + 32 * sizeof(T); };
template <> struct code<void> { static const int value = 0; };
template <class T> struct code<T*> { static const int value = 8 + (code<T>::value & ~24); };
template <class T> struct code<T**> { static const int value = 8; };
template <class T> struct code<const T> : code<T> {};
template <class T> struct code<volatile T> : code<T> {};
template <class T> struct code<const volatile T> : code<T> {};
template <class T> struct code<const T*> { static const int value = 16 + code<T*>::value; };
template <class T> struct code<T* __restrict__> : code<T*> {};
template <int...> struct codes {};
template <class... T> __device__ codes<code<T>::value...> describe(void (*)(T...));
template <class T> __global__ void carrier() {}
}
"""


@dataclass(frozen=True)
class Parameter:
    """`dtype` is that of the value, or of what it points to; None if it is no plain number."""

    dtype: np.dtype | None
    size: int
    is_pointer: bool
    is_const: bool

    def __str__(self) -> str:
        what = self.dtype.name if self.dtype else f"{self.size}-byte struct"
        if self.is_pointer:
            return f"an array of {what}" if self.dtype else "an array"
        return f"a number ({what})" if self.dtype else f"a {what}"


@dataclass(frozen=True)
class Signature:
    """`source` is the user's, with the kernel instantiated at its end if that is a template."""

    source: str
    symbol: str
    parameters: tuple[Parameter, ...]


def kernel_names(source: str) -> list[str]:
    """The `__global__` functions of `source`, but for templates, which need their arguments."""
    names = map(_plain_name, nvrtc.entries(nvrtc.compile_ptx(source)))
    return list(dict.fromkeys(name for name in names if name))


def _plain_name(symbol: str) -> str | None:
    if not symbol.startswith("_Z"):
        return symbol
    is_nested = symbol.startswith("_ZN")
    rest = symbol[3 if is_nested else 2 :]
    parts: list[str] = []
    while (length := re.match(r"L?(\d+)", rest)) and (is_nested or not parts):
        end = length.end() + int(length[1])
        parts.append(rest[length.end() : end])
        rest = rest[end:]
    named = [part for part in parts if "_GLOBAL__N_" not in part and "_INTERNAL_" not in part]
    return None if rest.startswith("I") else "::".join(named)


def signature(source: str, name: str) -> Signature:
    """`name` may be qualified, and may have template arguments: `demo::scale<float>`."""
    known = kernel_names(source)
    is_template = "<" in name
    if not _NAME.fullmatch(name) or not (is_template or name in known):
        found = f"its kernels are {', '.join(known)}" if known else "it has none"
        raise CompileError(
            f"the CUDA source has no __global__ function {name!r}: {found}."
            " A template needs its arguments, as in 'scale<float>'"
        )
    carrier = f"arrkernel_probe::carrier<decltype(arrkernel_probe::describe({name}))>"
    probed = nvrtc.compile_module(f"{source}\n{_PROBE}", "compute_90", (name, carrier))
    symbol, described = probed.symbols
    if symbol not in nvrtc.entries(nvrtc.compile_ptx(source)):
        source += f"\ntemplate __global__ decltype({name}) {name};\n"
    codes = map(int, re.findall(r"Li(\d+)E", described))
    return Signature(source, symbol, tuple(map(_parameter, codes)))


def _parameter(code: int) -> Parameter:
    kind, size = _KINDS[code % 8], code // 32
    dtype = None if kind == "?" else np.dtype(f"{kind}{size}")
    return Parameter(dtype, size, is_pointer=bool(code & 8), is_const=bool(code & 16))
