"""Bad PTX gives an error that names its line, and never a crash."""

import os
import random
import re

import pytest

from arrkernel.cuda.nvrtc import compile_ptx
from arrkernel.errors import CompileError, KernelFault
from arrkernel.sim import Simulator
from tests.sim.harness import KERNEL


@pytest.mark.parametrize(
    "statement, reason",
    [
        ("wgmma.fence.sync.aligned;", "is not known"),
        ("add.wrong.s32 %r1, %r1, 1;", "add.wrong.s32 is not known"),
        ("ld.global.mystery.u32 %r1, [0];", "is not known"),
        ("add.s32 %r1, %r1;", "takes 3 operands"),
        ("add.s32 %r1, %r9, 1;", "'%r9' is not declared"),
        ("add.s64 %r1, %r1, 1;", "cannot hold"),
        ("bra nowhere;", "'nowhere' is not declared"),
        ("ld.param.u32 %r1, [p+4];", "outside the parameter"),
        ("?", "cannot read"),
        pytest.param(f"ld.u32 %r1, [{' ' * 10**5}?];", "cannot read", id="much white space"),
        (".reg .b32 a, a;", "declared twice"),
    ],
)
def test_a_wrong_statement(statement, reason):
    text = f".entry k(.param .u32 p) {{\n.reg .b32 %r<3>;\n{statement}\n}}"
    with pytest.raises(CompileError, match=rf"\(line 3\).*{re.escape(reason)}"):
        Simulator().load_ptx(text, "k")


def test_a_missing_kernel():
    with pytest.raises(CompileError, match=r"no kernel other, only \['k'\]"):
        Simulator().load_ptx(".entry k() { ret; }", "other")


SOURCE = f"""__constant__ int table[3] = {{1, 2, 3}};
__device__ const char* words[2] = {{"a", "b"}};
__device__ __noinline__ int down(int n) {{ return n < 2 ? n : down(n - 1) + down(n - 2); }}
{KERNEL}(int4* x, short n) {{
    __shared__ int tile[64];
    int i = threadIdx.x, own[4] = {{1, 2, 3, 4}};
    int4 v = x[i];
    tile[i] = v.x + own[i % 4] + table[i % 3];
    int any = __syncthreads_or(v.y);
    for (int j = 0; j < n; j++) v.z += __shfl_xor_sync(~0u, tile[63 - i], j) * 0.5f;
    __threadfence();
    atomicAdd(&x[64].x, down(i % 4) + __ballot_sync(~0u, any));
    if (i == 3) printf("%s %d", words[any], v.z);
    x[i] = v;
}}"""
ODD_TOKENS = ["", "{", "}", "[", "]", "(", ")", ";", ",", "_", "!", "|", "-1", "0", "99999999999"]
ODD_TOKENS += ["1" * 30, "0f7F800000", "1.5", "\0", "é", "٣", ".pred", ".b8", ".v4", "%tid.x", "/*"]


def mutated(generator, text):
    """Change a few tokens, mostly for others that are like them, or move some lines."""
    for _ in range(generator.randint(1, 2)):
        by_line = generator.random() < 0.25
        parts = text.splitlines(True) if by_line else re.findall(r"\s+|[%.$]?[\w$]+|.", text)
        solid = [index for index, part in enumerate(parts) if part.strip()]
        index = generator.choice(solid)
        alike = [part for part in parts if part[0] == parts[index][0] or part.isdigit()]
        parts[index] = generator.choice(generator.choice([alike, alike, parts, ODD_TOKENS]))
        text = "".join(parts)
    return text


class TooLong(Exception):
    pass


def give_up(*progress):
    raise TooLong


def test_fuzzing():
    text = re.sub(r"//.*", "", compile_ptx(SOURCE))
    simulator, outcomes = Simulator(capacity=2**24), set()
    data = simulator.allocate(65 * 16)
    for seed in range(int(os.environ.get("ARRKERNEL_FUZZ_PTX", 400))):
        try:
            kernel = simulator.load_ptx(mutated(random.Random(seed), text), "k", SOURCE)
            with simulator.observing(progress=give_up):
                kernel.launch_packed(
                    (1, 1, 1), (64, 1, 1), 0, data.address.to_bytes(8, "little") + b"\2\0"
                )
            outcomes.add("ran")
        except (CompileError, KernelFault, MemoryError, TooLong) as error:
            outcomes.add(type(error).__name__)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert {"ran", "CompileError", "SimulatedFault"} <= outcomes
