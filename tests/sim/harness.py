"""Run a hand-written kernel on arrays."""

import numpy as np

from arrkernel.sim import Simulator

KERNEL = 'extern "C" __global__ void k'


def three(size):
    return (*np.atleast_1d(size).tolist(), 1, 1)[:3]


def launch(source, *arguments, grid=1, block=32, shared=0, simulator=None, **options):
    """Launch the kernel `k`, whose header may be spelt `KERNEL`. Arrays are updated in place."""
    simulator = simulator or Simulator(**options)
    kernel = simulator.load(source.replace("KERNEL", KERNEL), "k")
    arrays = {id(each): each for each in arguments if isinstance(each, np.ndarray)}
    allocations = {key: simulator.allocate(array.nbytes) for key, array in arrays.items()}
    for key, array in arrays.items():
        simulator.upload(allocations[key].address, array)
    values = [allocations[id(each)].address if id(each) in arrays else each for each in arguments]
    completion = kernel.launch(three(grid), three(block), shared, values)
    for key, array in arrays.items():
        simulator.download(allocations[key].address, array)
    return completion


def line_of(source, text):
    (line,) = (number for number, line in enumerate(source.split("\n"), 1) if text in line)
    return line


def ints(count):
    return np.zeros(count, np.int32)
