import _thread
import multiprocessing
import os
import signal
import threading
import time
from functools import cache

import numpy as np
import pytest
from jupyter_client.manager import run_kernel

from arrkernel.cpu import cpython, engine, interrupt
from tests.cpu.native import PYTHON

# Sets flags[1], then spins until flags[0] is set.
PROGRAM = """
define ptr @spin(ptr %self, ptr %arguments, i64 %count) {
  %array = call ptr @ark_argument(ptr %arguments, i64 0)
  %flags = call ptr @ark_array_data(ptr %array)
  %flag = call ptr @ark_interrupt_flag()
  %thread = call ptr @PyEval_SaveThread()
  %started = getelementptr i8, ptr %flags, i64 1
  store volatile i8 1, ptr %started
  br label %poll
poll:
  %stop = call i1 @ark_interrupted(ptr %flag)
  br i1 %stop, label %stopped, label %test
test:
  %finish = load volatile i1, ptr %flags
  br i1 %finish, label %finished, label %poll
stopped:
  call void @PyEval_RestoreThread(ptr %thread)
  ret ptr null
finished:
  call void @PyEval_RestoreThread(ptr %thread)
  %none = call ptr @ark_none()
  ret ptr %none
}
"""


@cache
def builtin():
    library = engine.load(PROGRAM, ["spin"], [PYTHON, interrupt.SUPPORT])
    return cpython.builtin(library, "spin")


def spin(once_started, flags=None):
    flags = np.zeros(2, bool) if flags is None else flags

    def watch():
        while not flags[1]:
            time.sleep(0.001)
        once_started()

    threading.Thread(target=watch, daemon=True).start()
    builtin()(flags)


def send_sigint():
    os.kill(os.getpid(), signal.SIGINT)


@pytest.fixture(autouse=True)
def default_handler():
    former = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, former)


@pytest.mark.parametrize("send", [send_sigint, _thread.interrupt_main])
def test_an_endless_loop_raises_keyboard_interrupt_each_time(send):
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            spin(send)
    assert builtin()(np.ones(2, bool)) is None


def test_a_handler_that_does_not_raise_runs_and_the_loop_goes_on():
    flags = np.zeros(2, bool)
    signal.signal(signal.SIGINT, lambda *_: flags.fill(True))
    spin(send_sigint, flags)
    assert flags.all()


def test_other_threads_are_not_interrupted():
    flags, results = np.zeros(2, bool), []
    other = threading.Thread(target=lambda: results.append(builtin()(flags)), daemon=True)
    other.start()
    with pytest.raises(KeyboardInterrupt):
        spin(send_sigint)
    assert other.is_alive()
    flags[0] = True
    other.join()
    assert results == [None]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_while_the_timer_runs_can_be_interrupted():
    def child():
        with pytest.raises(KeyboardInterrupt):
            spin(send_sigint)

    builtin()(np.ones(2, bool))
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(30)
    assert process.exitcode == 0


def test_the_interrupt_of_a_real_kernel():
    def interrupt_on_output(message):
        if message["msg_type"] == "stream":
            client.parent.interrupt_kernel()

    with run_kernel(kernel_name="python3") as client:
        setup = f"import runpy; spin = runpy.run_path({__file__!r})['spin']"
        assert client.execute_interactive(setup, timeout=120)["content"]["status"] == "ok"
        for _ in range(2):
            reply = client.execute_interactive(
                "spin(lambda: print('started', flush=True))",
                output_hook=interrupt_on_output,
                stop_on_error=False,
                timeout=60,
            )
            assert reply["content"]["ename"] == "KeyboardInterrupt"
