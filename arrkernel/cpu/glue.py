"""Native helpers that every compiled program shares, compiled once."""

import sys
from functools import cache

import numpy as np

from arrkernel.cpu import cpython, engine, interrupt, memory
from arrkernel.cpu.context import FLAG_FIELD, INTERRUPTED, SIZE_FIELD
from arrkernel.cpu.engine import Effort, Support
from arrkernel.cpu.machine import host
from arrkernel.cpu.threads import relax

_DECLARATIONS = """
declare void @ark_empty_slots(ptr, i64) nounwind
declare void @ark_await_turn(ptr, i64, ptr) nounwind
declare i64 @ark_clock() nounwind
declare ptr @ark_new_result(ptr, ptr, ptr, ptr, i32, ptr, i64, i64, i1) nounwind
declare ptr @ark_new_scalar(ptr, ptr, ptr) nounwind
declare ptr @ark_report_failure(ptr, ptr) nounwind cold
declare i64 @PyLong_AsUnsignedLongLongMask(ptr)
"""
_EXPORTS = [
    "ark_empty_slots",
    "ark_await_turn",
    "ark_clock",
    "ark_new_result",
    "ark_report_failure",
]
_SMALLEST_WASTE = 1 << 16


@cache
def support() -> Support:
    outside = {
        "ark_ndarray": id(np.ndarray),
        "ark_new_array": cpython.numpy_function(94),  # PyArray_NewFromDescr
        "ark_set_base": cpython.numpy_function(282),  # PyArray_SetBaseObject
    }
    linked = [Support(symbols=outside), memory.support(), interrupt.SUPPORT]
    library = engine.load(source(), _EXPORTS, linked, Effort.NONE).keep_forever()
    symbols = {name: library[name] for name in _EXPORTS}
    return Support(_DECLARATIONS, symbols | {"ark_new_scalar": cpython.numpy_function(60)})


def source() -> str:
    if sys.version_info >= (3, 13):
        clock = "%time = alloca i64\n  call i32 @PyTime_PerfCounterRaw(ptr %time)\n"
        clock += "  %now = load i64, ptr %time"
    else:
        clock = "%now = call i64 @_PyTime_GetPerfCounter()"
    pause, give_way = relax(host())
    writable = 0x400
    return f"""
@ark_ndarray = external global i8
@failure_format = private constant [3 x i8] c"LL\\00"
declare ptr @ark_new_array(ptr, ptr, i32, ptr, ptr, ptr, i32, ptr)
declare i32 @ark_set_base(ptr, ptr)
declare i32 @PyTime_PerfCounterRaw(ptr)
declare i64 @_PyTime_GetPerfCounter()
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare ptr @PyErr_Occurred()
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)
declare i32 @{give_way}()

define i64 @ark_clock() nounwind {{
  {clock}
  ret i64 %now
}}

define void @ark_empty_slots(ptr %slots, i64 %count) nounwind {{
entry:
  br label %empty
empty:
  %at = phi i64 [0, %entry], [%next, %empty]
  %slot = getelementptr ptr, ptr %slots, i64 %at
  %block = load ptr, ptr %slot
  store ptr null, ptr %slot
  call void @ark_free(ptr %block)
  %next = add i64 %at, 1
  %more = icmp slt i64 %next, %count
  br i1 %more, label %empty, label %done
done:
  ret void
}}

; Returns when it is the task's turn, or when the call has failed.
define void @ark_await_turn(ptr %turn, i64 %task, ptr %call) nounwind {{
entry:
  br label %look
look:
  %spins = phi i32 [1, %entry], [%next, %pause], [%next, %yield]
  %current = load atomic i64, ptr %turn acquire, align 8
  %status = load atomic i64, ptr %call monotonic, align 8
  %ours = icmp eq i64 %current, %task
  %failed = icmp ne i64 %status, 0
  %over = or i1 %ours, %failed
  br i1 %over, label %done, label %pause
pause:
  {pause}
  %next = add i32 %spins, 1
  %phase = and i32 %spins, 255
  %yield_now = icmp eq i32 %phase, 0
  br i1 %yield_now, label %yield, label %look
yield:
  call i32 @{give_way}()
  %flag_field = getelementptr i64, ptr %call, i64 {FLAG_FIELD}
  %flag = load ptr, ptr %flag_field
  %stop = call i1 @ark_interrupted(ptr %flag)
  br i1 %stop, label %interrupted, label %look
interrupted:
  store atomic i64 {INTERRUPTED}, ptr %call monotonic, align 8
  br label %done
done:
  ret void
}}

; An array at %data, whose %layout is its shape and then its strides. It takes over the block in
; %slot, or if there is none, is a view of %base. %dense_bytes is its size, or -1 if it has gaps.
; One that is %alone in a far larger block, as a filter's result may be, moves to a smaller one.
define ptr @ark_new_result(ptr %slot, ptr %base, ptr %data, ptr %dtype, i32 %rank, ptr %layout,
                           i64 %item_size, i64 %dense_bytes, i1 %alone) nounwind {{
entry:
  %length = alloca i64
  %strides = getelementptr i64, ptr %layout, i32 %rank
  %block = load ptr, ptr %slot
  store ptr null, ptr %slot
  %is_view = icmp eq ptr %block, null
  br i1 %is_view, label %borrow, label %own
own:
  %capacity_field = getelementptr i8, ptr %block, i64 {memory.CAPACITY_OFFSET}
  %capacity = load i64, ptr %capacity_field
  %is_dense = icmp sge i64 %dense_bytes, 0
  %at_start = icmp eq ptr %block, %data
  %is_whole = and i1 %is_dense, %at_start
  br i1 %is_whole, label %weigh, label %adopt_block
weigh:
  %quadruple = shl i64 %dense_bytes, 2
  %tolerated = add i64 %quadruple, {_SMALLEST_WASTE}
  %wasteful = icmp sgt i64 %capacity, %tolerated
  %moves = and i1 %wasteful, %alone
  br i1 %moves, label %shrink, label %adopt
shrink:
  %smaller = call ptr @ark_allocate(i64 %dense_bytes)
  %no_room = icmp eq ptr %smaller, null
  br i1 %no_room, label %adopt, label %move
move:
  call void @llvm.memcpy(ptr %smaller, ptr %block, i64 %dense_bytes, i1 false)
  call void @ark_free(ptr %block)
  br label %adopt
adopt:
  %home = phi ptr [%block, %weigh], [%block, %shrink], [%smaller, %move]
  %whole = call ptr @ark_adopt(ptr %home, ptr %dtype, i32 %rank, ptr %layout, ptr %strides)
  ret ptr %whole
adopt_block:
  %elements = udiv i64 %capacity, %item_size
  store i64 %elements, ptr %length
  %keeper = call ptr @ark_adopt(ptr %block, ptr %dtype, i32 1, ptr %length, ptr null)
  %no_keeper = icmp eq ptr %keeper, null
  br i1 %no_keeper, label %refuse, label %view
borrow:
  call void @Py_IncRef(ptr %base)
  br label %view
view:
  %owner = phi ptr [%keeper, %adopt_block], [%base, %borrow]
  %flags_field = getelementptr i8, ptr %owner, i64 {cpython.ARRAY_FIELDS["flags"]}
  %owner_flags = load i32, ptr %flags_field
  %flags = and i32 %owner_flags, {writable}
  call void @Py_IncRef(ptr %dtype)
  %array = call ptr @ark_new_array(ptr @ark_ndarray, ptr %dtype, i32 %rank, ptr %layout,
                                   ptr %strides, ptr %data, i32 %flags, ptr null)
  %no_array = icmp eq ptr %array, null
  br i1 %no_array, label %drop_owner, label %link
link:
  call i32 @ark_set_base(ptr %array, ptr %owner)
  ret ptr %array
drop_owner:
  call void @Py_DecRef(ptr %owner)
  br label %refuse
refuse:
  ret ptr null
}}

; Has Python raise the exception for a call's status, unless one is already set.
define ptr @ark_report_failure(ptr %raise, ptr %call) nounwind {{
  %error = call ptr @PyErr_Occurred()
  %is_set = icmp ne ptr %error, null
  br i1 %is_set, label %done, label %report
report:
  %status = load i64, ptr %call
  %size_field = getelementptr i64, ptr %call, i64 {SIZE_FIELD}
  %size = load i64, ptr %size_field
  call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %raise, ptr @failure_format, i64 %status,
                                                  i64 %size)
  br label %done
done:
  ret ptr null
}}
"""
