"""A kernel's arguments as one buffer, laid out as its PTX declares."""

import re
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from arrkernel.cuda import nvrtc
from arrkernel.errors import CompileError

_INTEGERS = {8: "b", 16: "h", 32: "i", 64: "q"}


class ParameterLayout:
    """`format` is for the `struct` module. Integers may be given signed or unsigned."""

    def __init__(self, ptx: str, symbol: str) -> None:
        kernels = nvrtc.entries(ptx)
        if symbol not in kernels:
            raise CompileError(f"the CUDA source has no kernel {symbol}, only {sorted(kernels)}")
        self._types = kernels[symbol]
        self.format = "<"
        for number, kind in enumerate(self._types):
            if kind.endswith("]"):
                code = f"{kind[3:-1]}s"
                declared = re.search(rf"(\d+) \.b8 {re.escape(symbol)}_param_{number}\b", ptx)
                alignment = int(declared[1]) if declared else 1
            else:
                code = {"f32": "f", "f64": "d"}.get(kind) or _INTEGERS[int(kind[1:])]
                alignment = int(kind[1:]) // 8
            self.format += "x" * (-struct.calcsize(self.format) % alignment) + code
        self._pack = struct.Struct(self.format).pack

    def pack(self, arguments: Sequence[Any]) -> bytes:
        try:
            return self._pack(*arguments)
        except (struct.error, OverflowError):
            pairs = zip(self._types, arguments, strict=True)
            return self._pack(*(_in_range(kind, value) for kind, value in pairs))


def _in_range(kind: str, value: Any) -> Any:
    if kind == "f32":
        with np.errstate(over="ignore"):
            return np.float32(value)
    if kind == "f64" or kind.endswith("]"):
        return value
    half = 1 << int(kind[1:]) - 1
    return (int(value) + half) % (2 * half) - half
