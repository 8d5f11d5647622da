"""Lets Ctrl-C and Jupyter's interrupt stop native loops.

Native code never sees the signal. Its loops poll a flag, which a timer raises twenty times a
second while such loops run. The main thread then steps into Python for a moment, and Python runs
whatever signal handlers are due. If one raises, all threads of that call are told to stop, and the
exception stays set for the builtin to return. So we install no handler that ipykernel could
replace, a handler that does not raise disturbs nothing, and an idle process has no timer.

    %flag = call ptr @ark_interrupt_flag()      ; once a call; hand it on to the call's tasks
    %stop = call i1 @ark_interrupted(ptr %flag) ; in loops: one load and one branch

Code that polls must have released the GIL, which the timer needs. Once told to stop, it frees what
it holds, takes the GIL back and returns null. As in Python, only the main thread is interrupted.
"""

import _thread
import ctypes
import os
import threading
import time

from arrkernel.cpu.cpython import immortal_address, static_memory
from arrkernel.cpu.engine import Support

_SECONDS_BETWEEN_CHECKS = 0.05


class _State(ctypes.Structure):
    # The flag is the first two bytes, read as one.
    _fields_ = (
        ("check_due", ctypes.c_bool),
        ("stop", ctypes.c_bool),
        ("main_thread", ctypes.c_ulong),
    )


_state = _State.from_address(static_memory(ctypes.sizeof(_State)))
_THREAD = f"i{8 * ctypes.sizeof(ctypes.c_ulong)}"


def _reset() -> None:
    _state.main_thread = threading.main_thread().ident
    _state.check_due = True


def _timer() -> None:
    time.sleep(_SECONDS_BETWEEN_CHECKS)
    _state.check_due = True


def _check_signals() -> None:
    """Called from native code. Merely running Python makes the interpreter run due handlers."""
    try:
        _state.check_due = False
        _thread.start_new_thread(_timer, ())
    except BaseException as error:
        _state.check_due = True
        # Out of threads, or at exit, there is no timer: every poll checks, which is only slower.
        if not isinstance(error, RuntimeError) or "thread" not in str(error):
            raise


_reset()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset)

SUPPORT = Support(
    f"""
@ark_interrupt_state = external global i16
@ark_check_signals = external global i8
@ark_never_interrupted = internal constant i16 0
declare {_THREAD} @PyThread_get_thread_ident()
declare ptr @PyObject_CallNoArgs(ptr)
declare void @Py_DecRef(ptr)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)

define internal i1 @ark_on_main_thread() alwaysinline {{
  %field = getelementptr i8, ptr @ark_interrupt_state, i64 {_State.main_thread.offset}
  %main = load {_THREAD}, ptr %field
  %this = call {_THREAD} @PyThread_get_thread_ident()
  %same = icmp eq {_THREAD} %main, %this
  ret i1 %same
}}

define internal ptr @ark_interrupt_flag() alwaysinline {{
  %on_main = call i1 @ark_on_main_thread()
  br i1 %on_main, label %main, label %other
main:
  %stop = getelementptr i8, ptr @ark_interrupt_state, i64 {_State.stop.offset}
  store atomic i8 0, ptr %stop monotonic, align 1
  ret ptr @ark_interrupt_state
other:
  ret ptr @ark_never_interrupted
}}

define internal i1 @ark_interrupted(ptr %flag) alwaysinline {{
  %bits = load volatile i16, ptr %flag
  %raised = icmp ne i16 %bits, 0
  br i1 %raised, label %attend, label %carry_on, !prof !{{!"branch_weights", i32 1, i32 100000}}
attend:
  %stop = call i8 @ark_attend()
  %stopped = icmp ne i8 %stop, 0
  ret i1 %stopped
carry_on:
  ret i1 false
}}

define internal i8 @ark_attend() noinline cold nounwind {{
  %field = getelementptr i8, ptr @ark_interrupt_state, i64 {_State.stop.offset}
  %stop = load atomic i8, ptr %field monotonic, align 1
  %running = icmp eq i8 %stop, 0
  %on_main = call i1 @ark_on_main_thread()
  %may_check = and i1 %running, %on_main
  br i1 %may_check, label %check, label %report
check:
  %gil = call i32 @PyGILState_Ensure()
  %result = call ptr @PyObject_CallNoArgs(ptr @ark_check_signals)
  call void @Py_DecRef(ptr %result)
  call void @PyGILState_Release(i32 %gil)
  %raised = icmp eq ptr %result, null
  %stop_now = zext i1 %raised to i8
  store atomic i8 %stop_now, ptr %field monotonic, align 1
  ret i8 %stop_now
report:
  ret i8 %stop
}}
""",
    {
        "ark_interrupt_state": ctypes.addressof(_state),
        "ark_check_signals": immortal_address(_check_signals),
    },
)
