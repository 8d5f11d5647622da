"""Native helpers that every compiled program shares, compiled once."""

from functools import cache

import numpy as np

from arrkernel.cpu import cpython, engine, memory
from arrkernel.cpu.context import SIZE_FIELD
from arrkernel.cpu.engine import Effort, Support

_DECLARATIONS = """
declare void @ark_empty_slots(ptr, i64) nounwind
declare ptr @ark_new_result(ptr, ptr, ptr, ptr, i32, ptr, i64, i64, i1) nounwind
declare ptr @ark_new_scalar(ptr, ptr, ptr) nounwind
declare ptr @ark_report_failure(ptr, ptr) nounwind cold
declare i64 @PyLong_AsUnsignedLongLongMask(ptr)
"""
_EXPORTS = [
    "ark_empty_slots",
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
    linked = [Support(symbols=outside), memory.support()]
    library = engine.load(source(), _EXPORTS, linked, Effort.NONE).keep_forever()
    symbols = {name: library[name] for name in _EXPORTS}
    return Support(_DECLARATIONS, symbols | {"ark_new_scalar": cpython.numpy_function(60)})


def source() -> str:
    writable = 0x400
    return f"""
@ark_ndarray = external global i8
@failure_format = private constant [3 x i8] c"LL\\00"
declare ptr @ark_new_array(ptr, ptr, i32, ptr, ptr, ptr, i32, ptr)
declare i32 @ark_set_base(ptr, ptr)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare ptr @PyErr_Occurred()
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)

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
