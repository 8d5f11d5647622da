"""Run NumPy functions as kernels, on a chosen schedule, device size and version."""

import types
from dataclasses import replace

import numpy as np

import arrkernel as ark
from arrkernel.cuda.device import Limits

H100 = Limits()
# So few blocks fill this device that small inputs take several turns of every grid-stride loop.
TINY = replace(H100, multiprocessors=1, shared_per_block=65536, shared_per_multiprocessor=65536)


def compiled(function):
    """With no memory of earlier calls, so that the first call's sizes are constants."""
    copy = types.FunctionType(
        function.__code__.replace(), function.__globals__, closure=function.__closure__
    )
    return ark.jit(copy, target="sim", strict=True)


def assert_same(got, expected):
    pairs = zip(got, expected, strict=True) if isinstance(expected, tuple) else [(got, expected)]
    for one, other in pairs:
        one, other = np.asarray(one), np.asarray(other)
        assert one.shape == other.shape
        if other.dtype.kind in "fc":
            np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-4)
        else:
            np.testing.assert_array_equal(one, other)


def run(function, *arguments, reference=None):
    """Check a function against NumPy, and give its launches."""
    expected = (reference or function)(*map(np.copy, arguments))
    assert_same(compiled(function)(*arguments), expected)
    return launches()


def launches():
    return [launch for launch in ark.last_run().launches if launch.target == "sim"]


def kinds(some):
    return [launch.version.partition(":")[0] for launch in some]


def code(launch):
    """A kernel's source without the header."""
    return launch.source[launch.source.index('extern "C"') :]


def compose(first, then):
    """Affine maps `(scale, shift)`, one after the other: associative, and it does not commute."""
    return first[0] * then[0], first[1] * then[0] + then[1]


def affine_maps(*shape):
    """Odd scales lose no bit as they wrap, so every element and its order shows in the result."""
    scale, shift = np.random.default_rng(sum(shape)).integers(0, 2**32, (2, *shape), np.uint32)
    return scale | 1, shift


def composed(scale, shift, axis=-1):
    """The scan of `compose`, by doubling."""
    scale, shift = (np.moveaxis(part, axis, 0).copy() for part in (scale, shift))
    step = 1
    while step < len(scale):
        scale[step:], shift[step:] = compose(
            (scale[:-step], shift[:-step]), (scale[step:], shift[step:])
        )
        step *= 2
    return np.moveaxis(scale, 0, axis), np.moveaxis(shift, 0, axis)


def last(parts, axis=-1):
    return tuple(part.take(-1, axis) for part in parts)


def floats(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def whole(limit, *shape):
    return np.random.default_rng(limit + sum(shape)).integers(0, limit, shape)
