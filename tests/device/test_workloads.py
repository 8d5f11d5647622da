"""The benchmark workloads, small. On a GPU host this is also compute-sanitizer's sample."""

import numpy as np
import pytest

import arrkernel as ark
from benchmarks import arrays, arrays_arrkernel, as_tuple, is_right


@pytest.mark.parametrize("name", arrays.INPUTS)
def test_is_right_twice_within_its_launches(name, device_target):
    reference = getattr(arrays, name)
    compiled = ark.jit(getattr(arrays_arrkernel, name, reference), device_target, strict=True)
    for seed in range(2):  # The second run finds the scratch that the first one left.
        inputs = arrays.INPUTS[name](np.random.default_rng(seed), 2**16)
        assert is_right(as_tuple(compiled(*inputs)), reference, inputs)
        assert 0 < len(ark.last_run().launches) <= arrays.LAUNCHES[name]
