import ctypes
import itertools

import numpy as np
import pytest

from arrkernel.cpu import engine, machine, transpose

SIZES = [0, 1, 2, 3, 4, 7, 8, 10, 16, 17, 32, 37]


def native(itemsize, target):
    symbol, support = transpose.define(itemsize, target)
    signature = ctypes.CFUNCTYPE(
        None, *[ctypes.c_void_p, ctypes.c_int64] * 2, *[ctypes.c_int64] * 2
    )
    return signature(support.symbols[symbol])


@pytest.mark.parametrize("itemsize", [4, 8])
@pytest.mark.parametrize("name", machine.EXAMPLES)
def test_transposes_every_shape_and_touches_nothing_else(name, itemsize):
    target = machine.EXAMPLES[name]
    if not machine.host().can_run(target):
        assert f"ark_transpose_{itemsize}" in engine.assembly(
            transpose.source(itemsize, target), machine=target
        )
        target = machine.host()
    function = native(itemsize, target)
    # Any bits must survive, those of signalling NaNs too.
    whole = np.random.default_rng(0).integers(0, 256, (40, 40 * itemsize), np.uint8)
    whole = whole.view(f"u{itemsize}")
    for rows, columns, step in itertools.product(SIZES, SIZES, [1, -1]):
        got, expected = np.zeros((2, 41, 41), whole.dtype)
        source, place = whole[::step][:rows, :columns], np.s_[1 : 1 + columns, 1 : 1 + rows]
        expected[::-step][place] = source.T
        function(
            got[::-step][place].ctypes.data,
            -41 * step,
            source.ctypes.data,
            40 * step,
            rows,
            columns,
        )
        assert (got == expected).all(), (rows, columns, step)
