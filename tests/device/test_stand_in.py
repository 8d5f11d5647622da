"""The cuda target through real PyCUDA, on the stand-in driver. Each test is a process of its own,
which must also end cleanly: PyCUDA aborts, or warns, if its objects are mishandled."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.stand_in import has_pycuda

pytestmark = pytest.mark.skipif(
    not has_pycuda() and os.environ.get("CI") != "true",
    reason="PyCUDA is not installed: `make pycuda` builds it, given Linux and g++",
)

PRELUDE = """
import os, sys, threading
import numpy as np, pytest
from tests import stand_in
driver = stand_in.install({})
import arrkernel as ark
x = np.arange(1000.0)
double = ark.jit(lambda x: x * 2, strict=True)
def works(target):
    return np.array_equal(double(x), x * 2) and ark.last_run().target == target
"""


def python(*arguments):
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, *arguments], cwd=root, capture_output=True, errors="replace", timeout=600
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    assert "PyCUDA WARNING" not in done.stderr and "cleaned up" not in done.stderr
    return done


@pytest.fixture
def scenario(tmp_path):
    def run(body, properties=""):
        script = tmp_path / "scenario.py"
        header = "import sys; sys.path.insert(0, '.')"
        script.write_text(header + PRELUDE.format(properties) + textwrap.dedent(body))
        return python(script)

    return run


def test_the_device_tests_pass_on_the_cuda_target():
    done = python("-m", "tests.stand_in", "pytest", "-q", "--on-gpu", "tests/device")
    assert " passed" in done.stdout and "skipped" not in done.stdout


def test_the_report_of_what_was_found():
    output = python("-m", "tests.stand_in", "arrkernel").stdout
    assert "Stand-in H100, sm_90" in output and output.split()[-2:] == ["default", "cuda"]


def test_repeated_calls_only_launch(scenario):
    scenario("""
        there = ark.to_device(x)
        for _ in range(5):
            double(there)
        driver.calls.clear()
        for _ in range(100):
            double(there)
        assert driver.calls == dict(
            cuCtxPushCurrent=100, cuEventRecord=200, cuLaunchKernel=100, cuCtxPopCurrent=100
        )
    """)


def test_a_gpu_newer_than_nvrtc_gets_ptx(scenario):
    scenario("assert works('cuda')", "architecture=990")


@pytest.mark.parametrize(
    ("properties", "before", "advice"),
    [
        ("version=12040", "", "pip install 'cuda-bindings==12.9.*' nvidia-cuda-nvrtc-cu12"),
        ("version=11080", "", "Update the driver"),
        ("architecture=70", "", "needs sm_75 or later"),
        ("", "sys.modules['pycuda'] = None", "pip install pycuda"),
        ("devices=0", "", None),
    ],
)
def test_a_gpu_that_cannot_work_is_explained_once(scenario, properties, before, advice):
    body = f"""
        {before}
        assert works('cpu') and works('cpu')
        with pytest.raises(ark.TargetError) as caught:
            ark.to_device(x, 'cuda')
        assert {advice or "sees no GPU"!r} in str(caught.value)
    """
    notices = scenario(body, properties).stderr
    assert notices.count(advice) == 1 if advice else notices == ""


def test_out_of_memory_empties_the_pool_then_names_the_size(scenario):
    body = """
        ark.to_device(np.zeros(2**20, np.uint8))
        ark.to_device(np.zeros(2**20 + 2**19, np.uint8))
        held = ark.to_device(np.zeros(7 * 2**20, np.uint8))
        assert driver.calls['cuMemFree'] == 2
        y = np.ones(2**19)
        with pytest.raises(MemoryError, match='4,194,304 bytes'):
            double(y)
        assert y.all() and works('cuda')
    """
    scenario(body, "memory=2**23")


def test_a_killed_context_is_explained_and_auto_goes_on(scenario):
    body = """
        assert works('cuda')
        there = ark.to_device(x)
        wild = ark.cuda_kernel('__global__ void wild(double* x) { x[1 << 28] = 1; }', 'wild')
        with pytest.raises(ark.KernelFault, match='killed the CUDA context.*illegal.*wild'):
            wild(x, grid=1, block=1)
        assert works('cpu') and '<lost>' in repr(there)
        with pytest.raises(ark.TargetError, match='killed'):
            np.asarray(there)
    """
    assert "using the CPU" in scenario(body).stderr


def test_a_refused_launch_does_not_kill_the_context(scenario):
    scenario("""
        source = '''__global__ void k(int* x) {
            __shared__ int fixed[8000];
            fixed[threadIdx.x] = 1; __syncthreads(); *x = fixed[*x];
        }'''
        with pytest.raises(ark.KernelFault, match='refused'):
            ark.cuda_kernel(source, 'k')(np.zeros(1, 'i4'), grid=1, block=1, shared=230000)
        assert works('cuda')
    """)


def test_threads_fork_and_exit(scenario):
    scenario("""
        import atexit
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(4) as pool:  # The device is opened by a thread that then ends.
            results = list(pool.map(lambda n: double(ark.to_device(x + n)), range(24)))
        assert all(np.array_equal(y, 2 * (x + n)) for n, y in enumerate(results))

        if (child := os.fork()) == 0:
            del results
            with pytest.raises(ark.TargetError, match='fork'):
                ark.to_device(x, 'cuda')
            sys.exit(not works('cpu'))
        assert os.waitpid(child, 0)[1] == 0

        def forever():
            while True:
                double(x)
        threading.Thread(target=forever, daemon=True).start()
        assert works('cuda')
    """)


def test_an_interrupt_stops_an_endless_kernel(scenario):
    scenario("""
        def count_up(start):
            def steps(value):
                while value != 0:
                    value = value * 0.5 + value * 0.5 - (value < 2)
                return value
            return ark.map(steps, start)
        compiled = ark.jit(count_up, strict=True)
        assert not compiled(np.ones(64)).any()
        stand_in.interrupt_after(0.3)
        with pytest.raises(KeyboardInterrupt):
            compiled(np.full(64, 4.0))
        assert not compiled(np.ones(64)).any() and works('cuda')
    """)


def test_other_libraries_arrays_go_in_without_a_copy(scenario):
    scenario("""
        import types
        import pycuda.autoprimaryctx, pycuda.gpuarray
        theirs = pycuda.gpuarray.to_gpu(x)
        def negate(x):
            x *= -1
        negate = ark.jit(negate, strict=True)
        negate(theirs[10:])
        assert ark.last_run().copies == []
        assert np.array_equal(theirs.get(), np.where(x < 10, x, -x))

        def described(**changes):
            interface = theirs.__cuda_array_interface__ | changes
            return types.SimpleNamespace(__cuda_array_interface__=interface)
        assert driver.calls['cuCtxSynchronize'] == 0
        ark.to_device(described(stream=0x1234))
        assert driver.calls['cuCtxSynchronize'] == 1
        with pytest.raises(ValueError, match='stream 0'):
            ark.to_device(described(stream=0))
        with pytest.raises(ark.TargetError, match='not in the memory of GPU 0'):
            ark.to_device(described(data=(x.ctypes.data, False)))
        theirs.gpudata.free()
    """)
