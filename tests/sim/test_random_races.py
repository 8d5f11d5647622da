"""Random programs of accesses and barriers, against vector clocks that keep every access."""

import os
import random

import numpy as np

from arrkernel.errors import KernelFault
from arrkernel.sim import Simulator
from tests.sim.harness import launch

BLOCKS, THREADS, CELLS = 2, 64, 8
READ, WRITE, ATOMIC, VOLATILE_READ, SYNC_THREADS, SYNC_LANES = range(6)
SOURCE = r"""KERNEL(const int4* program, int length, char* memory) {
    int me = 64 * blockIdx.x + threadIdx.x, lane = threadIdx.x % 32, sum = 0;
    for (int n = 0; n < length; n++) {
        auto [kind, who, at, size] = program[n];
        if (kind == 4) __syncthreads();
        else if (kind == 5) __syncwarp(~0u >> 32 - size << lane / size * size);
        else if (me != who) continue;
        else if (kind == 0) sum += size == 1 ? memory[at] : *(long long*)(memory + at) % 1001;
        else if (kind == 1 && size == 1) memory[at] = n;
        else if (kind == 1) *(long long*)(memory + at) = n;
        else if (kind == 2) atomicAdd((int*)(memory + at), 1);
        else sum += *(volatile int*)(memory + at);
    }
    memory[64 + me] = sum;
}"""


def random_program(generator):
    threads = generator.choice([[0, 1], [0, 1, 2, 9], [0, 1, 40], [3, 40, 70]])
    program = []
    for _ in range(generator.randint(2, 12)):
        kind = generator.choice([READ, READ, WRITE, ATOMIC, VOLATILE_READ, 4, 5, 5])
        size = generator.choice({READ: [1, 8], WRITE: [1, 8], 5: [2, 8, 32]}.get(kind, [4]))
        at = generator.randrange(2 * CELLS) // size * size
        program.append((kind, generator.choice(threads), at, size))
    return program


def has_race(program):
    clocks, accesses = np.eye(BLOCKS * THREADS, dtype=int), []
    for kind, who, at, size in program:
        if kind >= SYNC_THREADS:
            groups = clocks.reshape(-1, THREADS if kind == SYNC_THREADS else size, len(clocks))
            groups[:] = groups.max(axis=1, keepdims=True)
            clocks += np.eye(len(clocks), dtype=int)
            continue
        for other_kind, other, time, start, end in accesses:
            writes = {kind, other_kind} & {WRITE, ATOMIC}
            weak = {kind, other_kind} & {READ, WRITE}
            if writes and weak and start < at + size and at < end and clocks[who, other] < time:
                return True
        accesses.append((kind, who, clocks[who, who], at, at + size))
    return False


def test_reports_agree_with_vector_clocks():
    simulator, racy = Simulator(), 0
    count = int(os.environ.get("ARRKERNEL_FUZZ_RACES", 300))
    for seed in range(count):
        program, simulator.seed = random_program(random.Random(seed)), seed
        arrays = np.array(program, "i4"), len(program), np.zeros(192, "i1")
        try:
            launch(SOURCE, *arrays, grid=BLOCKS, block=THREADS, simulator=simulator)
            found = False
        except KernelFault as fault:
            found = fault.kind == "race"
        assert found == has_race(program), (seed, program)
        racy += found
    assert 0.2 < racy / count < 0.8
