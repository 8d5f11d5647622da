"""Native functions as Python builtins, and what their code needs to read Python's objects.

A builtin costs a tenth of a ctypes call. Its LLVM signature is that of METH_FASTCALL:

    define ptr @name(ptr %self, ptr %arguments, i64 %count)

It returns a new reference, or null with an exception set. The helpers in `SUPPORT` do not check
types: the caller's guards have done so.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from arrkernel.cpu.engine import Library, Support

_HEADER = object.__basicsize__
ARRAY_FIELDS = {
    name: _HEADER + 8 * position
    for position, name in enumerate(
        ["data", "ndim", "shape", "strides", "base", "dtype", "flags", "weak", "buffer", "handler"]
    )
}
"""Byte offsets in an ndarray. They are part of NumPy's ABI."""


if sys.version_info >= (3, 13):
    _READ_CLOCK = """%time = alloca i64
  call i32 @PyTime_PerfCounterRaw(ptr %time)
  %now = load i64, ptr %time"""
else:
    _READ_CLOCK = "%now = call i64 @_PyTime_GetPerfCounter()"

SUPPORT = Support(
    f"""
define internal ptr @ark_array_data(ptr %array) alwaysinline {{
  %field = getelementptr i8, ptr %array, i64 {ARRAY_FIELDS["data"]}
  %data = load ptr, ptr %field
  ret ptr %data
}}
; Nanoseconds. It needs no GIL.
define internal i64 @ark_clock() alwaysinline {{
  {_READ_CLOCK}
  ret i64 %now
}}
declare i32 @PyTime_PerfCounterRaw(ptr)
declare i64 @_PyTime_GetPerfCounter()
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)
declare double @PyFloat_AsDouble(ptr)
declare i32 @PyObject_IsTrue(ptr)
declare ptr @PyTuple_New(i64)
declare ptr @PyTuple_GetItem(ptr, i64)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)
declare ptr @PyErr_Occurred()
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
"""
)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_METH_FASTCALL = 0x80


def api(name: str, result: Any, *parameters: Any) -> Any:
    """A function of CPython's C API. (Those of `ctypes.pythonapi` share their types with all.)"""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_new_builtin = api(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)


def builtin(library: Library, name: str, *constants: object) -> Callable[..., Any]:
    """The function `name` as a builtin, which keeps `library` alive.

    Its `%self` is a tuple that starts with `constants`: dtypes, say, or functions to call back.
    """
    definition = _MethodDefinition(name.encode(), library[name], _METH_FASTCALL, None)
    return _new_builtin(ctypes.addressof(definition), (*constants, definition, library), None)


def numpy_function(position: int) -> int:
    """The address of a function of NumPy's C API, by its position in that table."""
    open_capsule = api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table = open_capsule(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
    return ctypes.c_size_t.from_address(table + 8 * position).value


def immortal_address(value: object) -> int:
    """The address of `value`, which from now on outlives even the interpreter's shutdown."""
    api("Py_IncRef", None, ctypes.py_object)(value)
    return id(value)


def static_memory(size: int) -> int:
    """The address of `size` zero bytes that start a cache line and are never freed."""
    allocate = api("PyMem_RawCalloc", ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t)
    return (allocate(size + 256, 1) + 127) & -128
