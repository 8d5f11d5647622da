import ctypes
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from arrkernel.cpu import cpython, engine, interrupt, limits, machine, threads
from arrkernel.errors import TargetError
from tests.cpu.native import PYTHON

# Task i adds 1 to log[i, 0] and stores its worker in log[i, 1].
PROGRAM = """
define internal void @record(ptr %log, i64 %index, i64 %worker) {
  %runs = getelementptr [2 x i64], ptr %log, i64 %index, i64 0
  %who = getelementptr [2 x i64], ptr %log, i64 %index, i64 1
  store i64 %worker, ptr %who
  atomicrmw add ptr %runs, i64 1 seq_cst
  ret void
}
; Ends only once its partner (index xor 1) has run: it needs two threads.
define internal void @meet(ptr %log, i64 %index, i64 %worker) {
  call void @record(ptr %log, i64 %index, i64 %worker)
  %partner = xor i64 %index, 1
  %runs = getelementptr [2 x i64], ptr %log, i64 %partner, i64 0
  br label %wait
wait:
  %seen = load atomic i64, ptr %runs seq_cst, align 8
  %met = icmp ne i64 %seen, 0
  call i32 @usleep(i32 100)
  br i1 %met, label %done, label %wait
done:
  ret void
}
declare i32 @usleep(i32)
define internal void @nest(ptr %log, i64 %index, i64 %worker) {
  %part = getelementptr [20 x i64], ptr %log, i64 %index
  %flag = call ptr @ark_interrupt_flag()
  call void @ark_parallel_for(ptr @record, ptr %part, i64 10, ptr %flag)
  ret void
}
; Slow tasks that take turns. The turn and the failure flag follow the log of 60.
define internal void @dawdle(ptr %log, i64 %index, i64 %worker) {
  %turn = getelementptr [2 x i64], ptr %log, i64 60, i64 0
  %failed = getelementptr [2 x i64], ptr %log, i64 60, i64 1
  call i1 @ark_await_turn(ptr %turn, i64 %index, ptr %failed, ptr @ark_never_interrupted)
  call i32 @usleep(i32 3000)
  call void @record(ptr %log, i64 %index, i64 %worker)
  atomicrmw add ptr %turn, i64 1 seq_cst
  ret void
}
define internal void @hang_in_worker(ptr %log, i64 %index, i64 %worker) {
  call void @meet(ptr %log, i64 %index, i64 %worker)
  %is_caller = icmp eq i64 %worker, 0
  br i1 %is_caller, label %done, label %hang
hang:
  %stop = call i1 @ark_interrupted(ptr @ark_interrupt_state)
  br i1 %stop, label %done, label %hang
done:
  ret void
}
"""
ENTRY = """
define ptr @run_TASK(ptr %self, ptr %arguments, i64 %count) {
  %array = call ptr @ark_argument(ptr %arguments, i64 0)
  %log = call ptr @ark_array_data(ptr %array)
  %number = call ptr @ark_argument(ptr %arguments, i64 1)
  %tasks = call i64 @PyLong_AsLongLong(ptr %number)
  %flag = call ptr @ark_interrupt_flag()
  %thread = call ptr @PyEval_SaveThread()
  call void @ark_parallel_for(ptr @TASK, ptr %log, i64 %tasks, ptr %flag)
  call void @PyEval_RestoreThread(ptr %thread)
  %error = call ptr @PyErr_Occurred()
  %fine = icmp eq ptr %error, null
  %none = call ptr @ark_none()
  %result = select i1 %fine, ptr %none, ptr null
  ret ptr %result
}
"""
TASKS = ["record", "meet", "nest", "dawdle", "hang_in_worker"]
THREADS = 5


def link(pool):
    text = PROGRAM + "".join(ENTRY.replace("TASK", task) for task in TASKS)
    names = [f"run_{task}" for task in TASKS]
    library = engine.load(text, names, [PYTHON, interrupt.SUPPORT, pool])

    def run(task, tasks, rows=None):
        log = np.zeros((rows or tasks, 2), np.int64)
        cpython.builtin(library, f"run_{task}")(log, tasks)
        return log.T

    return run


@pytest.fixture(scope="module")
def run():
    return link(threads.pool(THREADS))


def test_every_task_runs_once(run):
    for tasks in [0, 1, 2, 3, 7, 100, 10_000] * 50:
        runs, workers = run("record", tasks)
        assert (runs == 1).all()
        assert (workers < min(THREADS, tasks)).all()


def test_workers_leave_a_job_whose_turns_come_late(run):
    runs, workers = run("dawdle", 60, rows=61)
    assert list(runs) == [1] * 60 + [60]
    assert not workers[50:].any()
    assert len(set(run("meet", 2)[1])) == 2  # They are back for the next one.


def test_one_thread_runs_everything():
    runs, workers = link(threads.pool(1))("record", 100)
    assert (runs == 1).all() and not workers.any()


def test_workers_wake_after_an_idle_spell(run):
    for _ in range(3):
        _, workers = run("meet", 20)
        assert (workers[::2] != workers[1::2]).all()
        time.sleep(0.05)


def test_a_task_may_start_a_parallel_loop(run):
    runs, _ = run("nest", 30, rows=300)
    assert (runs == 1).all()


def test_python_threads_share_the_pool(run):
    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(lambda n: (run("record", n)[0] == 1).all(), range(1500)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_new_workers(run):
    run("meet", 2)
    child = multiprocessing.get_context("fork").Process(target=run, args=("meet", 2), daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0


def test_an_interrupt_reaches_a_worker_while_the_caller_waits(run):
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, ctypes.pythonapi.PyErr_SetInterrupt).start()
        run("hang_in_worker", 2)
    assert (run("meet", 8)[0] == 1).all()


def test_the_process_exits_cleanly_while_the_pool_is_busy():
    script = f"""
import runpy, threading, time
tests = runpy.run_path({__file__!r})
run = tests["link"](tests["threads"].pool(3))
run("meet", 2)
threading.Thread(target=lambda: [run("record", 999) for _ in iter(int, 1)], daemon=True).start()
time.sleep(0.05)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")


def test_the_thread_setting_only_lowers_the_count(monkeypatch):
    count = threads.count.__wrapped__
    monkeypatch.setenv("ARRKERNEL_THREADS", "1")
    assert count() == 1
    monkeypatch.setenv("ARRKERNEL_THREADS", "100000")
    assert count() == limits.cores() <= os.cpu_count()
    for bad in ["0", "-2", "many"]:
        monkeypatch.setenv("ARRKERNEL_THREADS", bad)
        with pytest.raises(TargetError, match=f"ARRKERNEL_THREADS.*'{bad}'"):
            count()


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 1", "memory.max": "4096"}),
        (
            "4:cpu,cpuacct:/a\n3:memory:/a",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "100000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "cpu,cpuacct/a/cpu.cfs_quota_us": "-1",
                "cpu,cpuacct/a/cpu.cfs_period_us": "100000",
                "memory/a/memory.limit_in_bytes": "4096",
            },
        ),
    ],
)
def test_container_limits_are_obeyed(tmp_path, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (limits.cores(tmp_path), limits.memory_bytes(tmp_path)) == (1, 4096)


@pytest.mark.parametrize("name", machine.EXAMPLES)
def test_the_pool_compiles_for_other_machines(name):
    other = machine.EXAMPLES[name]
    text = engine.join(threads.source(other), PYTHON.text, interrupt.SUPPORT.text)
    assert ("pause" if other.is_x86 else "isb") in engine.assembly(text, engine.Effort.NONE, other)
