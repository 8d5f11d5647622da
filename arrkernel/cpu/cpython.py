"""Native functions as Python builtins, and what their code needs to read Python's objects.

A builtin costs a tenth of a ctypes call. Its LLVM signature is that of METH_FASTCALL:

    define ptr @name(ptr %self, ptr %arguments, i64 %count)

It returns a new reference, or null with an exception set. The helpers in `SUPPORT` do not check
types: the caller's guards have done so.
"""

import ctypes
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


def _array_field(name: str) -> str:
    return f"""
define internal ptr @ark_array_{name}(ptr %array) alwaysinline {{
  %field = getelementptr i8, ptr %array, i64 {ARRAY_FIELDS[name]}
  %value = load ptr, ptr %field
  ret ptr %value
}}"""


SUPPORT = Support(
    "".join(map(_array_field, ["data", "shape", "strides", "dtype"]))
    + f"""
define internal ptr @ark_argument(ptr %arguments, i64 %position) alwaysinline {{
  %slot = getelementptr ptr, ptr %arguments, i64 %position
  %object = load ptr, ptr %slot
  ret ptr %object
}}
; Where a Python float or complex, or a NumPy number, keeps its value.
define internal ptr @ark_scalar_data(ptr %scalar) alwaysinline {{
  %value = getelementptr i8, ptr %scalar, i64 {_HEADER}
  ret ptr %value
}}
define internal ptr @ark_none() alwaysinline {{
  call void @Py_IncRef(ptr @_Py_NoneStruct)
  ret ptr @_Py_NoneStruct
}}
@_Py_NoneStruct = external global i8
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)
declare i64 @PyLong_AsLongLong(ptr)
declare i64 @PyLong_AsLongLongAndOverflow(ptr, ptr)
declare double @PyFloat_AsDouble(ptr)
declare i32 @PyObject_IsTrue(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare ptr @PyFloat_FromDouble(double)
declare ptr @PyComplex_FromDoubles(double, double)
declare ptr @PyBool_FromLong(i64)
declare ptr @PyTuple_New(i64)
declare ptr @PyTuple_GetItem(ptr, i64)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)
declare ptr @PyObject_Vectorcall(ptr, ptr, i64, ptr)
declare ptr @PyErr_Occurred()
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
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
