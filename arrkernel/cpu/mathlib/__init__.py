"""Vectorised math functions, as LLVM IR text."""

import numpy as np

from arrkernel.cpu.machine import Machine

_C = {"gamma": "tgamma"}
_BINARY = {"arctan2", "pow", "hypot", "fmod", "nextafter"}


def define(name: str, dtype: object, lanes: int, machine: Machine | None = None) -> tuple[str, str]:
    single = np.dtype(dtype) == np.float32  # type: ignore
    scalar = "float" if single else "double"
    kind = scalar if lanes == 1 else f"<{lanes} x {scalar}>"
    c_name = _C.get(name, name.replace("arc", "a")) + "f" * single
    symbol = f"ark_{name}_{scalar}_{lanes}"
    names = "xy"[: 1 + (name in _BINARY)]
    lines = [f"declare {scalar} @{c_name}({', '.join(scalar for _ in names)})"]
    lines.append(f"define internal {kind} @{symbol}({', '.join(f'{kind} %{n}' for n in names)}) {{")
    result = "poison"
    for lane in range(lanes):
        for n in names:
            take = f"extractelement {kind} %{n}, i32 {lane}"
            lines.append(f"%{n}{lane} = " + (take if lanes > 1 else f"freeze {kind} %{n}"))
        arguments = ", ".join(f"{scalar} %{n}{lane}" for n in names)
        lines.append(f"%r{lane} = call {scalar} @{c_name}({arguments})")
        if lanes > 1:
            lines.append(f"%v{lane} = insertelement {kind} {result}, {scalar} %r{lane}, i32 {lane}")
        result = f"%v{lane}" if lanes > 1 else "%r0"
    return symbol, "\n".join([*lines, f"ret {kind} {result}", "}"])
