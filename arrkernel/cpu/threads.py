"""The thread pool behind generated code's parallel loops.

    call void @ark_parallel_for(ptr @task, ptr %context, i64 %tasks, ptr %interrupt_flag)
    define internal void @task(ptr %context, i64 %index, i64 %worker)
    %interrupted = call i1 @ark_await_turn(ptr %turn, i64 %index, ptr %failed, ptr %interrupt_flag)

Every task runs once. Tasks are claimed in increasing order, so one may wait for an earlier one:
`ark_await_turn` returns once the word at `%turn` is its index, or that at `%failed` is not zero.
`%worker` is below both `count()` and `%tasks`, and differs between tasks that run at the same time.

A job is published in one word, its *ticket*: the number of tasks and the next one to claim. The
caller claims like any worker, and then waits only for tasks that others have claimed. A worker
that the OS has not scheduled therefore delays nobody. Workers spin briefly between jobs, then
sleep; each wakes, or first starts, two others. While one call has the pool, any other call (from
another Python thread, or from within a task) runs its tasks by itself.

Tasks that take turns advance only while all their threads have a core. So each time that one is
kept waiting for long, half of the job's threads leave it to the others.

Threads and locks are CPython's portable C ones. Workers never touch the interpreter.
"""

import ctypes
import os
from functools import cache

from arrkernel.cpu import cpython, engine, interrupt, limits
from arrkernel.cpu.cpython import api, static_memory
from arrkernel.cpu.engine import Effort, Support
from arrkernel.cpu.machine import Machine, host
from arrkernel.errors import TargetError

DECLARATIONS = """
declare void @ark_parallel_for(ptr, ptr, i64, ptr)
declare i1 @ark_await_turn(ptr, i64, ptr, ptr)
"""
_EXPORTS = ["ark_parallel_for", "ark_await_turn"]


@cache
def count() -> int:
    """How many threads, the caller included, share a parallel loop."""
    available = limits.cores()
    setting = os.environ.get("ARRKERNEL_THREADS", "").strip()
    if not setting:
        return available
    if not setting.isdecimal() or int(setting) < 1:
        raise TargetError(f"ARRKERNEL_THREADS must be a positive whole number, not {setting!r}")
    return min(available, int(setting))


@cache
def support() -> Support:
    """Links a module to the process's pool, compiling that first. Threads start when needed."""
    return pool(count())


def pool(threads: int) -> Support:
    """Links a module to a new pool of this size, which lasts as long as the process."""
    size = _SLOTS + _LINE * threads
    state = static_memory(size)

    def reset() -> None:
        ctypes.memset(state, 0, size)
        ctypes.c_int64.from_address(state + _THREADS).value = threads
        for slot in range(state + _SLOTS, state + size, _LINE):
            lock = api("PyThread_allocate_lock", ctypes.c_void_p)()
            api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 0)
            ctypes.c_void_p.from_address(slot + _LOCK).value = lock
        ctypes.c_int32.from_address(state + _SLOTS).value = _AWAKE

    reset()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)
    linked = [cpython.SUPPORT, interrupt.SUPPORT, Support(symbols={"ark_pool": state})]
    library = engine.load(source(host()), _EXPORTS, linked, Effort.NONE).keep_forever()
    return Support(DECLARATIONS, {name: library[name] for name in _EXPORTS})


# Byte offsets in a pool. What different threads write at different times lies in different lines.
_LINE = 128
_THREADS = 0
_TICKET, _TASK, _CONTEXT, _WELCOME = (_LINE + 8 * position for position in range(4))
_UNFINISHED = 2 * _LINE
_BUSY = 3 * _LINE
_SLOTS = 4 * _LINE
# A slot is a thread's state and the lock that it sleeps on. The caller's is the first.
_NOT_STARTED, _AWAKE, _ASLEEP = range(3)
_LOCK = 8

_SPINS = 8192  # Some 0.2 ms: longer than the Python between two calls, and than a wake-up.
_SPINS_PER_YIELD = 64
_NAP_MICROSECONDS = 20_000
_LONG_WAIT_NANOSECONDS = 500_000  # More than a task that takes turns, even with a page fault.


def _relax(machine: Machine) -> tuple[str, str]:
    """The instruction that eases a spin, and the function that gives the core to another thread."""
    if machine.is_x86:
        pause = "call void @llvm.x86.sse2.pause()"
    else:
        pause = "call void @llvm.aarch64.isb(i32 15)" if machine.is_arm else ""
    return pause, "SwitchToThread" if "windows" in machine.triple else "sched_yield"


def source(machine: Machine) -> str:
    pause, give_way = _relax(machine)

    def field(offset: int) -> str:
        return f"getelementptr (i8, ptr @ark_pool, i64 {offset})"

    return f"""
@ark_pool = external global i8
declare i32 @{give_way}()
declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32)
declare void @PyThread_release_lock(ptr)
declare i64 @PyThread_start_new_thread(ptr, ptr)

define void @ark_parallel_for(ptr %task, ptr %context, i64 %tasks, ptr %flag) nounwind {{
entry:
  %beyond_two = sub i64 %tasks, 2
  %shareable = icmp ult i64 %beyond_two, {2**31}
  br i1 %shareable, label %acquire, label %alone
acquire:
  %was_busy = atomicrmw xchg ptr {field(_BUSY)}, i32 1 acquire
  %ours = icmp eq i32 %was_busy, 0
  br i1 %ours, label %publish, label %alone
publish:
  store ptr %task, ptr {field(_TASK)}
  store ptr %context, ptr {field(_CONTEXT)}
  %threads = load i64, ptr {field(_THREADS)}
  store atomic i64 %threads, ptr {field(_WELCOME)} monotonic, align 8
  store atomic i64 %tasks, ptr {field(_UNFINISHED)} monotonic, align 8
  %high = shl i64 %tasks, 32
  %first_claimed = or i64 %high, 1
  store atomic i64 %first_claimed, ptr {field(_TICKET)} seq_cst, align 8
  call void @work(i64 0, i64 %high)
  br label %wait
wait:
  %finished = call i1 @await(i64 0, i64 {_NAP_MICROSECONDS})
  br i1 %finished, label %release, label %attend
attend:
  ; Only this thread can see an interrupt and tell the others to stop.
  call i1 @ark_interrupted(ptr %flag)
  br label %wait
release:
  store atomic i32 0, ptr {field(_BUSY)} release, align 4
  ret void
alone:
  %index = phi i64 [0, %entry], [0, %acquire], [%next, %run]
  %more = icmp slt i64 %index, %tasks
  br i1 %more, label %run, label %done
run:
  call void %task(ptr %context, i64 %index, i64 0)
  %next = add i64 %index, 1
  br label %alone
done:
  ret void
}}

define i1 @ark_await_turn(ptr %turn, i64 %task, ptr %failed, ptr %flag) nounwind {{
entry:
  %since = alloca i64
  store i64 0, ptr %since
  br label %look
look:
  %spins = phi i32 [1, %entry], [%next, %pause], [%next, %attend]
  %current = load atomic i64, ptr %turn acquire, align 8
  %status = load atomic i64, ptr %failed monotonic, align 8
  %ours = icmp eq i64 %current, %task
  %has_failed = icmp ne i64 %status, 0
  %over = or i1 %ours, %has_failed
  br i1 %over, label %review, label %pause
pause:
  {pause}
  %next = add i32 %spins, 1
  %phase = and i32 %spins, {4 * _SPINS_PER_YIELD - 1}
  %yield_now = icmp eq i32 %phase, 0
  br i1 %yield_now, label %yield, label %look
yield:
  ; Only the next in line keeps the time, so that one delay counts once.
  %ahead = sub i64 %task, %current
  %is_next = icmp eq i64 %ahead, 1
  %earlier = load i64, ptr %since
  %is_first = icmp eq i64 %earlier, 0
  %starts = and i1 %is_next, %is_first
  br i1 %starts, label %start_timing, label %attend
start_timing:
  %started = call i64 @ark_clock()
  store i64 %started, ptr %since
  br label %attend
attend:
  call i32 @{give_way}()
  %stop = call i1 @ark_interrupted(ptr %flag)
  br i1 %stop, label %interrupted, label %look
interrupted:
  ret i1 true
review:
  %start = load i64, ptr %since
  %was_timed = icmp ne i64 %start, 0
  br i1 %was_timed, label %measure, label %done
measure:
  %now = call i64 @ark_clock()
  %waited = sub i64 %now, %start
  %is_long = icmp sgt i64 %waited, {_LONG_WAIT_NANOSECONDS}
  br i1 %is_long, label %thin_out, label %done
thin_out:
  %welcome = load atomic i64, ptr {field(_WELCOME)} monotonic, align 8
  %half = lshr i64 %welcome, 1
  %fewer = call i64 @llvm.umax.i64(i64 %half, i64 1)
  store atomic i64 %fewer, ptr {field(_WELCOME)} monotonic, align 8
  br label %done
done:
  ret i1 false
}}

define internal void @worker_main(ptr %argument) nounwind {{
  %worker = ptrtoint ptr %argument to i64
  br label %wait
wait:
  call i1 @await(i64 %worker, i64 -1)
  %ticket = load atomic i64, ptr {field(_TICKET)} monotonic, align 8
  %open = call i1 @open_to(i64 %worker, i64 %ticket)
  br i1 %open, label %claim, label %wait
claim:
  %following = add i64 %ticket, 1
  %outcome = cmpxchg ptr {field(_TICKET)}, i64 %ticket, i64 %following acquire monotonic
  %claimed = extractvalue {{i64, i1}} %outcome, 1
  br i1 %claimed, label %run, label %wait
run:
  call void @work(i64 %worker, i64 %ticket)
  br label %wait
}}

; Runs a claimed task, and all that it can claim next. The job cannot end before this reports.
define internal void @work(i64 %worker, i64 %first_ticket) nounwind {{
entry:
  %task = load ptr, ptr {field(_TASK)}
  %context = load ptr, ptr {field(_CONTEXT)}
  %tasks = lshr i64 %first_ticket, 32
  %first = and i64 %first_ticket, {2**32 - 1}
  %twice = shl i64 %worker, 1
  %left = add i64 %twice, 1
  %right = add i64 %twice, 2
  call void @wake(i64 %left, i64 %tasks)
  call void @wake(i64 %right, i64 %tasks)
  br label %run
run:
  %index = phi i64 [%first, %entry], [%next, %claim]
  %count = phi i64 [1, %entry], [%next_count, %claim]
  call void %task(ptr %context, i64 %index, i64 %worker)
  %stays = call i1 @is_welcome(i64 %worker)
  br i1 %stays, label %claim, label %report
claim:
  %next_count = add i64 %count, 1
  %ticket = atomicrmw add ptr {field(_TICKET)}, i64 1 monotonic
  %next = and i64 %ticket, {2**32 - 1}
  %more = icmp ult i64 %next, %tasks
  br i1 %more, label %run, label %report
report:
  %before = atomicrmw sub ptr {field(_UNFINISHED)}, i64 %count seq_cst
  %last = icmp eq i64 %before, %count
  br i1 %last, label %tell_caller, label %done
tell_caller:
  call void @wake(i64 0, i64 1)
  br label %done
done:
  ret void
}}

define internal i1 @open_to(i64 %worker, i64 %ticket) alwaysinline {{
  %tasks = lshr i64 %ticket, 32
  %next = and i64 %ticket, {2**32 - 1}
  %highest = call i64 @llvm.umax.i64(i64 %next, i64 %worker)
  %has_task = icmp ult i64 %highest, %tasks
  %welcome = call i1 @is_welcome(i64 %worker)
  %open = and i1 %has_task, %welcome
  ret i1 %open
}}

define internal i1 @is_welcome(i64 %worker) alwaysinline {{
  %count = load atomic i64, ptr {field(_WELCOME)} monotonic, align 8
  %welcome = icmp ult i64 %worker, %count
  ret i1 %welcome
}}

; What a thread waits for: the caller for the job's end, a worker for a task.
define internal i1 @ready(i64 %worker) nounwind {{
  %is_caller = icmp eq i64 %worker, 0
  br i1 %is_caller, label %caller, label %other
caller:
  %unfinished = load atomic i64, ptr {field(_UNFINISHED)} seq_cst, align 8
  %finished = icmp eq i64 %unfinished, 0
  ret i1 %finished
other:
  %ticket = load atomic i64, ptr {field(_TICKET)} seq_cst, align 8
  %open = call i1 @open_to(i64 %worker, i64 %ticket)
  ret i1 %open
}}

; Spins until ready; failing that, sleeps until woken or the timeout and returns false.
define internal i1 @await(i64 %worker, i64 %timeout) nounwind {{
entry:
  br label %spin
spin:
  %spins = phi i32 [1, %entry], [%next, %pause], [%next, %yield]
  %ready = call i1 @ready(i64 %worker)
  br i1 %ready, label %done, label %pause
pause:
  {pause}
  %next = add i32 %spins, 1
  %phase = and i32 %spins, {_SPINS_PER_YIELD - 1}
  %yield_now = icmp eq i32 %phase, 0
  br i1 %yield_now, label %yield, label %spin
yield:
  ; The thread that we wait for may be queued on this very core.
  call i32 @{give_way}()
  %tired = icmp uge i32 %spins, {_SPINS}
  br i1 %tired, label %lie_down, label %spin
lie_down:
  %slot = getelementptr [{_LINE} x i8], ptr {field(_SLOTS)}, i64 %worker
  %lock_field = getelementptr i8, ptr %slot, i64 {_LOCK}
  %lock = load ptr, ptr %lock_field
  store atomic i32 {_ASLEEP}, ptr %slot seq_cst, align 4
  %ready_after_all = call i1 @ready(i64 %worker)
  br i1 %ready_after_all, label %get_up, label %sleep
sleep:
  %acquired = call i32 @PyThread_acquire_lock_timed(ptr %lock, i64 %timeout, i32 0)
  %woken = icmp eq i32 %acquired, 1
  br i1 %woken, label %done, label %get_up
get_up:
  %state = atomicrmw xchg ptr %slot, i32 {_AWAKE} seq_cst
  %being_woken = icmp eq i32 %state, {_AWAKE}
  br i1 %being_woken, label %take_wake_up, label %done
take_wake_up:
  call i32 @PyThread_acquire_lock_timed(ptr %lock, i64 -1, i32 0)
  br label %done
done:
  ret i1 %ready
}}

define internal void @wake(i64 %worker, i64 %tasks) nounwind {{
  %threads = load i64, ptr {field(_THREADS)}
  %useful = call i64 @llvm.umin.i64(i64 %threads, i64 %tasks)
  %wanted = icmp ult i64 %worker, %useful
  br i1 %wanted, label %look, label %done
look:
  %slot = getelementptr [{_LINE} x i8], ptr {field(_SLOTS)}, i64 %worker
  %seen = load atomic i32, ptr %slot seq_cst, align 4
  %awake = icmp eq i32 %seen, {_AWAKE}
  br i1 %awake, label %done, label %rouse
rouse:
  %state = atomicrmw xchg ptr %slot, i32 {_AWAKE} seq_cst
  %asleep = icmp eq i32 %state, {_ASLEEP}
  br i1 %asleep, label %unlock, label %not_asleep
unlock:
  %lock_field = getelementptr i8, ptr %slot, i64 {_LOCK}
  %lock = load ptr, ptr %lock_field
  call void @PyThread_release_lock(ptr %lock)
  br label %done
not_asleep:
  %new = icmp eq i32 %state, {_NOT_STARTED}
  br i1 %new, label %start, label %done
start:
  ; If the OS refuses the thread, the others do its share.
  %argument = inttoptr i64 %worker to ptr
  call i64 @PyThread_start_new_thread(ptr @worker_main, ptr %argument)
  br label %done
done:
  ret void
}}
"""
