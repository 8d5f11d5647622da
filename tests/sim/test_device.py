"""The simulator as a device: memory, interrupts, threads, progress and traces."""

import _thread
import dataclasses
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from arrkernel.errors import KernelFault
from arrkernel.sim import Simulator, Watch
from tests.sim.harness import ints, launch, line_of


def test_fresh_memory_is_garbage_and_copies_are_checked():
    simulator, data = Simulator(), np.zeros((5, 2), "f4")
    allocation = simulator.allocate(40)
    simulator.download(allocation.address, data)
    assert np.isnan(data).all() and allocation.address % 256 == 0
    simulator.upload(allocation.address + 8, np.float32([1, 2]))
    simulator.download(allocation.address, data)
    assert data[1].tolist() == [1, 2]
    assert simulator.owns(allocation.address + 39) and not simulator.owns(data.ctypes.data)
    with pytest.raises(KernelFault, match="a copy of 40 bytes"):
        simulator.upload(allocation.address + 4, data)
    with pytest.raises(ValueError, match="contiguous"):
        simulator.download(allocation.address, data[:, 0])


def test_dropped_memory_is_free_again():
    simulator = Simulator(capacity=1500)
    addresses = {simulator.allocate(1000).address for _ in range(10_000)}
    assert len(addresses) < 5000
    kept = simulator.allocate(1000)
    with pytest.raises(MemoryError, match="no room for 1,000 bytes"):
        simulator.allocate(kept.nbytes)


def test_an_interrupt_stops_an_endless_kernel():
    simulator = Simulator()
    interrupt = lambda *progress: threading.Thread(target=_thread.interrupt_main).start()
    endless = "KERNEL(int* x) { for (;;) atomicAdd(x, 1); }"
    with pytest.raises(KeyboardInterrupt), simulator.observing(progress=interrupt):
        launch(endless, ints(1), grid=9, simulator=simulator)
    x = ints(1)
    launch("KERNEL(int* x) { atomicAdd(x, 1); }", x, simulator=simulator)
    assert x[0] == 32


def test_the_host_ends_a_loop_through_the_signal_word():
    simulator, reports = Simulator(), []
    address, word = simulator.signal_word()

    def progress(*report):
        reports.append(report)
        word[0] = 1

    with simulator.observing(progress=progress):
        launch(
            "KERNEL(volatile int* stop) { while (!*stop); }", address, grid=7, simulator=simulator
        )
    assert (reports[0], reports[-1]) == (("k", 0, 7), ("k", 7, 7))


def test_threads_share_a_simulator():
    simulator = Simulator()

    def total(n):
        x = ints(1)
        launch("KERNEL(int* x, int n) { atomicAdd(x, n); }", x, n, grid=200, simulator=simulator)
        return x[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(total, range(24))) == [6400 * n for n in range(24)]


SCAN = """KERNEL(float* x) {
    __shared__ float sums[8]; __shared__ int spare[256];
    int i = threadIdx.x;
    sums[i] = x[8 * blockIdx.x + i];
    for (int step = 1; step < 8; step *= 2) {
        __syncthreads(); // read
        float left = i >= step ? sums[i - step] : 0;
        __syncthreads(); // write
        if (i >= step) sums[i] += left;
    }
    ((volatile int*)spare)[32 * i] = -i;
}"""


def traced(watch):
    simulator = Simulator()
    with simulator.observing(watch):
        return launch(SCAN, np.arange(48, dtype="f4") // 8, grid=6, block=8, simulator=simulator)


def test_a_trace_steps_a_block_from_barrier_to_barrier():
    completion = traced(Watch(block=2))
    trace = completion.trace
    assert (trace.block, trace.threads, trace.truncated) == ((2, 0, 0), 8, False)
    assert trace.dtypes == {"sums": "float32", "spare": "int32"}
    assert [phase.line for phase in trace.phases[:2]] == [
        line_of(SCAN, "// read"),
        line_of(SCAN, "// write"),
    ]
    assert [phase.shared["sums"] for phase in trace.phases[::2]] == [
        tuple(2.0 * min(i + 1, span) for i in range(8)) for span in (1, 2, 4, 8)
    ]
    assert (trace.phases[3].readers, trace.phases[3].writers) == ((2, 3, 4, 5, 6, 7), ())
    assert set(trace.phases[0].shared["spare"]) == {None}
    assert trace.phases[-1].is_last and trace.phases[-1].shared["spare"][31:34] == (None, -1, None)
    load, *_, store = trace.accesses
    assert (load.space, load.kind, load.sectors) == ("global", "load", 1)
    assert load.offsets == (*range(64, 96, 4), *[None] * 24)
    assert (store.array, store.bank_conflicts, len(set(store.lane_banks[:8]))) == ("spare", 7, 1)
    assert json.loads(json.dumps(dataclasses.asdict(trace)))["threads"] == 8
    assert completion.counters == traced(None).counters


def test_a_trace_is_bounded():
    trace = traced(Watch(phases=3, accesses=2, elements=4)).trace
    assert trace.truncated and (len(trace.phases), len(trace.accesses)) == (3, 2)
    assert len(trace.phases[0].shared["spare"]) == 4
