"""What the tests' hand-written builtins need beyond `cpython.SUPPORT`."""

from arrkernel.cpu import cpython
from arrkernel.cpu.engine import Support

PYTHON = Support(
    cpython.SUPPORT.text
    + """
define internal ptr @ark_argument(ptr %arguments, i64 %position) alwaysinline {
  %slot = getelementptr ptr, ptr %arguments, i64 %position
  %object = load ptr, ptr %slot
  ret ptr %object
}
define internal ptr @ark_none() alwaysinline {
  ret ptr @_Py_NoneStruct  ; It is immortal.
}
@_Py_NoneStruct = external global i8
declare i64 @PyLong_AsLongLong(ptr)
declare ptr @PyFloat_FromDouble(double)
declare ptr @PyErr_NoMemory()
"""
)
