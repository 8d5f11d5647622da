"""Memory for generated code: a pool of aligned blocks, which can become NumPy arrays.

    %block = call ptr @ark_allocate(i64 %bytes)   ; 64-byte aligned, or null; no GIL needed
    call void @ark_free(ptr %block)               ; null is allowed; no GIL needed
    %array = call ptr @ark_adopt(ptr %block, ptr %dtype, i32 %rank, ptr %shape, ptr %strides)

Fresh pages cost more than most kernels, so a freed block waits in the list of its *size class*
(four to each power of two) for the next request. The idle blocks have a cap on their total. When
that is passed, or the system refuses a request, they all go back to the system.

`ark_adopt` takes over the block, even if it fails and returns null. The array owns its data like
any other, but has our NumPy memory handler, so the block comes back when the last view dies. The
strides (null means C order) must be a dense layout that starts at the block.
"""

import ctypes
import mmap
import os
from functools import cache

import numpy as np

from arrkernel.cpu import engine, limits
from arrkernel.cpu.cpython import ARRAY_FIELDS, api, immortal_address, numpy_function, static_memory
from arrkernel.cpu.engine import Effort, Support

DECLARATIONS = """
declare noalias align 64 ptr @ark_allocate(i64) nounwind
declare void @ark_free(ptr) nounwind
declare ptr @ark_adopt(ptr, ptr, i32, ptr, ptr) nounwind
"""
_EXPORTS = ["ark_allocate", "ark_free", "ark_adopt"]
_HANDLER_FUNCTIONS = ["numpy_malloc", "numpy_calloc", "numpy_realloc", "numpy_free"]

PADDING = 128
"""So many bytes past a block may be read, which spares a vector's last load its mask."""

_CLASSES = 256
_PAGE, _HUGE_PAGE = 4096, 2 << 20
_LARGEST_REQUEST = 1 << 60


class _Pool(ctypes.Structure):
    _fields_ = (
        ("locked", ctypes.c_int64),
        ("idle_bytes", ctypes.c_int64),
        ("cap", ctypes.c_int64),
        ("blocks_made", ctypes.c_int64),
        ("capsule", ctypes.c_void_p),
        ("lists", ctypes.c_void_p * _CLASSES),
    )


class _Header(ctypes.Structure):
    """What lies just before a block."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("list", ctypes.c_void_p),
        ("capacity", ctypes.c_int64),
        ("allocation", ctypes.c_void_p),
    )


CAPACITY_OFFSET = _Header.capacity.offset - ctypes.sizeof(_Header)
"""Where a block's size is, from the block."""


class _Handler(ctypes.Structure):
    """NumPy's PyDataMem_Handler."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("context", ctypes.c_void_p),
        ("functions", ctypes.c_void_p * 4),
    )


_pool = _Pool.from_address(static_memory(ctypes.sizeof(_Pool)))


def idle_bytes() -> int:
    """The size of the dead blocks that wait for reuse."""
    return _pool.idle_bytes


def set_cap(size: int) -> int:
    """Set the limit on `idle_bytes`, and return the former one."""
    support()
    former, _pool.cap = _pool.cap, size
    return former


def release() -> None:
    """Give all idle blocks back to the system."""
    if _pool.idle_bytes:
        ctypes.CFUNCTYPE(None)(support().symbols["ark_release"])()


def support() -> Support:
    """Links a module to the pool, compiling that first."""
    with engine.lock:
        return _start()


@cache
def _start() -> Support:
    exports = [*_EXPORTS, "ark_release"]
    outside = {
        "ark_memory_pool": ctypes.addressof(_pool),
        "ark_ndarray": id(np.ndarray),
        "ark_new_array": numpy_function(94),  # PyArray_NewFromDescr
    }
    library = engine.load(
        source(), exports + _HANDLER_FUNCTIONS, [Support(symbols=outside)], Effort.NONE
    ).keep_forever()
    handler = _Handler.from_address(static_memory(ctypes.sizeof(_Handler)))
    handler.name, handler.version = b"arrkernel", 1
    handler.functions[:] = [library[name] for name in _HANDLER_FUNCTIONS]
    capsule_name = ctypes.create_string_buffer(b"mem_handler")
    immortal_address(capsule_name)
    new_capsule = api("PyCapsule_New", ctypes.c_void_p, *[ctypes.c_void_p] * 3)
    _pool.capsule = new_capsule(ctypes.addressof(handler), capsule_name, None)
    _pool.cap = min(limits.memory_bytes() // 8, 4 << 30)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_recover_from_fork)
    return Support(DECLARATIONS, {name: library[name] for name in exports})


def _recover_from_fork() -> None:
    if _pool.locked:  # A thread that the child lacks was changing the lists.
        _pool.lists[:] = [None] * _CLASSES
        _pool.idle_bytes = _pool.locked = 0


def raise_out_of_memory(size: int) -> None:
    raise MemoryError(f"Unable to allocate {size / 2**30:.3g} GiB ({size:,} bytes) for an array")


def source() -> str:
    def pool(name: str) -> str:
        return f"getelementptr (i8, ptr @ark_memory_pool, i64 {getattr(_Pool, name).offset})"

    def header(name: str) -> str:
        offset = getattr(_Header, name).offset - ctypes.sizeof(_Header)
        return f"%{name}_field = getelementptr i8, ptr %block, i64 {offset}"

    advise = ""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        advise = f"call i32 @madvise(ptr %start, i64 %span, i32 {mmap.MADV_HUGEPAGE})"
    writable, owns_data = 0x400, 0x4
    return f"""
@ark_memory_pool = external global i8
@ark_ndarray = external global i8
declare ptr @ark_new_array(ptr, ptr, i32, ptr, ptr, ptr, i32, ptr)
declare void @Py_IncRef(ptr)
declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @madvise(ptr, i64, i32)

; Held for a few instructions at a time, never across a call.
define internal void @lock() alwaysinline {{
  br label %try
try:
  %was = atomicrmw xchg ptr {pool("locked")}, i64 1 acquire
  %ours = icmp eq i64 %was, 0
  br i1 %ours, label %done, label %try
done:
  ret void
}}

define internal void @unlock(i64 %idle_change) alwaysinline {{
  %idle = load i64, ptr {pool("idle_bytes")}
  %now_idle = add i64 %idle, %idle_change
  store i64 %now_idle, ptr {pool("idle_bytes")}
  store atomic i64 0, ptr {pool("locked")} release, align 8
  ret void
}}

define internal ptr @pop(ptr %list) nounwind {{
  call void @lock()
  %block = load ptr, ptr %list
  %empty = icmp eq ptr %block, null
  br i1 %empty, label %none, label %take
take:
  {header("next")}
  {header("capacity")}
  %next = load ptr, ptr %next_field
  store ptr %next, ptr %list
  %capacity = load i64, ptr %capacity_field
  %change = sub i64 0, %capacity
  call void @unlock(i64 %change)
  ret ptr %block
none:
  call void @unlock(i64 0)
  ret ptr null
}}

define ptr @ark_allocate(i64 %bytes) nounwind {{
  %absurd = icmp ugt i64 %bytes, {_LARGEST_REQUEST}
  br i1 %absurd, label %refuse, label %classify
classify:
  ; The class is the position of the last byte's leading bit, and the two bits after that.
  %at_least = call i64 @llvm.umax.i64(i64 %bytes, i64 64)
  %last = sub i64 %at_least, 1
  %zeros = call i64 @llvm.ctlz.i64(i64 %last, i1 true)
  %shift = sub i64 61, %zeros
  %leading = lshr i64 %last, %shift
  %octave = shl i64 %shift, 2
  %class = add i64 %octave, %leading
  %list = getelementptr ptr, ptr {pool("lists")}, i64 %class
  %reused = call ptr @pop(ptr %list)
  %miss = icmp eq ptr %reused, null
  br i1 %miss, label %make, label %reuse
reuse:
  ret ptr %reused
make:
  %steps = add i64 %leading, 1
  %capacity = shl i64 %steps, %shift
  %made = call ptr @make_block(i64 %capacity, ptr %list)
  %failed = icmp eq ptr %made, null
  br i1 %failed, label %retry, label %fresh
fresh:
  ret ptr %made
retry:
  call void @ark_release()
  %second_try = call ptr @make_block(i64 %capacity, ptr %list)
  ret ptr %second_try
refuse:
  ret ptr null
}}

; A core first compares addresses by their place in a page, so a load waits for an unrelated store
; that is a few lines ahead in another array: three times slower, if the store streams. NumPy's long
; arrays start pages, so ours start well inside, and far from each other. Big ones get huge pages.
define internal ptr @make_block(i64 %capacity, ptr %list) nounwind {{
  %big = icmp uge i64 %capacity, {_HUGE_PAGE}
  %long = icmp uge i64 %capacity, {16 * _PAGE}
  %small_slack = select i1 %long, i64 {_PAGE - 1}, i64 63
  %slack = select i1 %big, i64 {_HUGE_PAGE - 1}, i64 %small_slack
  %counts = zext i1 %long to i64
  %made = atomicrmw add ptr {pool("blocks_made")}, i64 %counts monotonic
  %shuffled = mul i64 %made, 3
  %colour = and i64 %shuffled, 7
  %colour_bytes = select i1 %big, i64 {_PAGE + 384}, i64 384
  %spread = mul i64 %colour, %colour_bytes
  %coloured = add i64 %spread, 1024
  %offset = select i1 %long, i64 %coloured, i64 64
  %span = add i64 %capacity, %offset
  %padded = add i64 %span, {PADDING}
  %size = add i64 %padded, %slack
  %allocation = call ptr @malloc(i64 %size)
  %failed = icmp eq ptr %allocation, null
  br i1 %failed, label %refuse, label %place
place:
  %address = ptrtoint ptr %allocation to i64
  %negated = sub i64 0, %address
  %gap = and i64 %negated, %slack
  %start = getelementptr i8, ptr %allocation, i64 %gap
  br i1 %big, label %advise, label %label
advise:
  {advise}
  br label %label
label:
  %block = getelementptr i8, ptr %start, i64 %offset
  {header("list")}
  {header("capacity")}
  {header("allocation")}
  store ptr %list, ptr %list_field
  store i64 %capacity, ptr %capacity_field
  store ptr %allocation, ptr %allocation_field
  ret ptr %block
refuse:
  ret ptr null
}}

define internal void @destroy(ptr %block) alwaysinline {{
  {header("allocation")}
  %allocation = load ptr, ptr %allocation_field
  call void @free(ptr %allocation)
  ret void
}}

define void @ark_free(ptr %block) nounwind {{
  %nothing = icmp eq ptr %block, null
  br i1 %nothing, label %done, label %weigh
weigh:
  {header("capacity")}
  %capacity = load i64, ptr %capacity_field
  %cap = load i64, ptr {pool("cap")}
  %room = sub i64 %cap, %capacity
  %too_big = icmp slt i64 %room, 0
  br i1 %too_big, label %destroy, label %check_room
destroy:
  call void @destroy(ptr %block)
  ret void
check_room:
  %idle = load atomic i64, ptr {pool("idle_bytes")} monotonic, align 8
  %full = icmp sgt i64 %idle, %room
  br i1 %full, label %make_room, label %push
make_room:
  call void @ark_release()
  br label %push
push:
  {header("list")}
  {header("next")}
  %list = load ptr, ptr %list_field
  call void @lock()
  %next = load ptr, ptr %list
  store ptr %next, ptr %next_field
  store ptr %block, ptr %list
  call void @unlock(i64 %capacity)
  ret void
done:
  ret void
}}

define void @ark_release() nounwind {{
entry:
  br label %drain
drain:
  %class = phi i64 [0, %entry], [%class, %destroy], [%next_class, %advance]
  %list = getelementptr ptr, ptr {pool("lists")}, i64 %class
  %block = call ptr @pop(ptr %list)
  %empty = icmp eq ptr %block, null
  br i1 %empty, label %advance, label %destroy
destroy:
  call void @destroy(ptr %block)
  br label %drain
advance:
  %next_class = add i64 %class, 1
  %more = icmp ult i64 %next_class, {_CLASSES}
  br i1 %more, label %drain, label %done
done:
  ret void
}}

define ptr @ark_adopt(ptr %block, ptr %dtype, i32 %rank, ptr %shape, ptr %strides) nounwind {{
  call void @Py_IncRef(ptr %dtype)
  %array = call ptr @ark_new_array(ptr @ark_ndarray, ptr %dtype, i32 %rank, ptr %shape,
                                   ptr %strides, ptr %block, i32 {writable}, ptr null)
  %failed = icmp eq ptr %array, null
  br i1 %failed, label %give_up, label %own
own:
  %flags_field = getelementptr i8, ptr %array, i64 {ARRAY_FIELDS["flags"]}
  %flags = load i32, ptr %flags_field
  %owning = or i32 %flags, {owns_data}
  store i32 %owning, ptr %flags_field
  %capsule = load ptr, ptr {pool("capsule")}
  call void @Py_IncRef(ptr %capsule)
  %handler_field = getelementptr i8, ptr %array, i64 {ARRAY_FIELDS["handler"]}
  store ptr %capsule, ptr %handler_field
  ret ptr %array
give_up:
  call void @ark_free(ptr %block)
  ret ptr null
}}

define ptr @numpy_malloc(ptr %context, i64 %bytes) nounwind {{
  %block = call ptr @ark_allocate(i64 %bytes)
  ret ptr %block
}}

define ptr @numpy_calloc(ptr %context, i64 %count, i64 %item_size) nounwind {{
  %bytes = mul i64 %count, %item_size
  %block = call ptr @ark_allocate(i64 %bytes)
  %failed = icmp eq ptr %block, null
  %cleared = select i1 %failed, i64 0, i64 %bytes
  call void @llvm.memset.p0.i64(ptr %block, i8 0, i64 %cleared, i1 false)
  ret ptr %block
}}

define ptr @numpy_realloc(ptr %context, ptr %block, i64 %bytes) nounwind {{
  %new = call ptr @ark_allocate(i64 %bytes)
  %failed = icmp eq ptr %new, null
  %first = icmp eq ptr %block, null
  %nothing_to_move = or i1 %failed, %first
  br i1 %nothing_to_move, label %done, label %move
move:
  {header("capacity")}
  %capacity = load i64, ptr %capacity_field
  %kept = call i64 @llvm.umin.i64(i64 %capacity, i64 %bytes)
  call void @llvm.memcpy.p0.p0.i64(ptr %new, ptr %block, i64 %kept, i1 false)
  call void @ark_free(ptr %block)
  br label %done
done:
  ret ptr %new
}}

define void @numpy_free(ptr %context, ptr %block, i64 %bytes) nounwind {{
  call void @ark_free(ptr %block)
  ret void
}}
"""
