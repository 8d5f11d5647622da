import ctypes
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from arrkernel.cpu import cpython, engine, machine, memory
from tests.cpu.native import PYTHON

PROGRAM = """
define ptr @empty(ptr %self, ptr %arguments, i64 %count) {
  %number = call ptr @ark_argument(ptr %arguments, i64 0)
  %bytes = call i64 @PyLong_AsLongLong(ptr %number)
  %shape = alloca i64
  store i64 %bytes, ptr %shape
  %block = call ptr @ark_allocate(i64 %bytes)
  %failed = icmp eq ptr %block, null
  br i1 %failed, label %fail, label %adopt
adopt:
  %dtype = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %array = call ptr @ark_adopt(ptr %block, ptr %dtype, i32 1, ptr %shape, ptr null)
  ret ptr %array
fail:
  %null = call ptr @PyErr_NoMemory()
  ret ptr %null
}

; Counts the times that another thread wrote to a block while this one held it.
define i64 @churn(i64 %mark) {
entry:
  br label %loop
loop:
  %trip = phi i64 [0, %entry], [%next, %loop]
  %clashes = phi i64 [0, %entry], [%total, %loop]
  %block = call ptr @ark_allocate(i64 100)
  store volatile i64 %mark, ptr %block
  %other = call ptr @ark_allocate(i64 100)
  store volatile i64 -1, ptr %other
  call void @ark_free(ptr %other)
  %seen = load volatile i64, ptr %block
  call void @ark_free(ptr %block)
  %clash = icmp ne i64 %seen, %mark
  %one = zext i1 %clash to i64
  %total = add i64 %clashes, %one
  %next = add i64 %trip, 1
  %more = icmp ult i64 %next, 100000
  br i1 %more, label %loop, label %done
done:
  ret i64 %total
}
"""
MIB = 1 << 20


@pytest.fixture(scope="module")
def library():
    return engine.load(PROGRAM, ["empty", "churn"], [PYTHON, memory.support()])


@pytest.fixture
def empty(library):
    memory.release()
    return cpython.builtin(library, "empty", np.dtype(np.uint8))


def test_blocks_are_aligned_and_do_not_overlap(empty):
    sizes = [*range(300), *(2**bits + step for bits in range(9, 23) for step in (-1, 0, 1))]
    for _ in range(2):
        arrays = [empty(size) for size in sizes]
        for position, array in enumerate(arrays):
            assert array.ctypes.data % 64 == 0
            array[:] = position % 256
        assert all((array == position % 256).all() for position, array in enumerate(arrays))
        del arrays
        sizes.reverse()


def test_a_result_is_an_ordinary_array(empty):
    array = empty(100)
    assert array.base is None and array.flags == np.empty(100, np.uint8).flags
    array[:] = range(100)
    array.resize(5000, refcheck=False)
    assert array.tolist() == [*range(100), *[0] * 4900]
    assert (pickle.loads(pickle.dumps(array)) == array).all()
    array[::-2].sort(kind="stable")
    array.__setstate__(np.arange(9.0).__reduce__()[2])
    assert array.tolist() == list(range(9))


def test_a_block_is_reused_only_after_its_last_view_dies(empty):
    array = empty(3 * MIB)
    address, view = array.ctypes.data, array[5:]
    del array
    other = empty(3 * MIB)
    assert other.ctypes.data != address and memory.idle_bytes() == 0
    del view
    assert memory.idle_bytes() == 3 * MIB
    assert empty(3 * MIB - 9).ctypes.data == address


def test_idle_blocks_stay_under_the_cap(empty):
    former = memory.set_cap(10 * MIB)
    try:
        for size in [*range(1, 13), 2]:
            empty(size * MIB)
            assert 0 < memory.idle_bytes() <= 10 * MIB
    finally:
        memory.set_cap(former)


def test_running_out_empties_the_pool(empty):
    empty(MIB)
    with pytest.raises(MemoryError):
        empty(2**59)
    assert memory.idle_bytes() == 0
    with pytest.raises(MemoryError):
        empty(-1)


def test_long_blocks_lie_apart_within_their_pages(empty):
    memory.release()
    arrays = [empty(size) for size in [MIB // 8, 4 * MIB] * 4]
    places = sorted(array.ctypes.data % 4096 for array in arrays)
    assert min(np.diff([16, *places, 4096])) >= 256  # NumPy's are at 16.


def test_results_leak_no_references(empty):
    dtype = np.dtype(np.uint8)
    before = sys.getrefcount(dtype)
    for _ in range(1000):
        empty(1000)
    assert sys.getrefcount(dtype) <= before and memory.idle_bytes() == 1024


def test_threads_never_get_the_same_block(library):
    churn = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library["churn"])
    with ThreadPoolExecutor(3) as callers:
        assert list(callers.map(churn, range(3))) == [0, 0, 0]


@pytest.mark.parametrize("name", machine.EXAMPLES)
def test_the_pool_compiles_for_other_machines(name):
    assert "malloc" in engine.assembly(memory.source(), engine.Effort.NONE, machine.EXAMPLES[name])
