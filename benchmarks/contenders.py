"""How each library runs a suite. Each is imported only in the process that times it."""

from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType

import numpy as np

from benchmarks import load


def unchanged(value):
    return value


@dataclass
class Contender:
    find: Callable  # A workload's function by name, or None.
    place: Callable = unchanged  # Puts an input array where the library computes.
    wait: Callable = unchanged  # Returns once a result is complete.
    fetch: Callable = np.asarray


def with_numpy_replaced(suite, library):
    """The suite's functions, with another library in the place of `np`."""
    scope = vars(load(suite)) | {"np": library}
    for name, value in scope.items():
        if isinstance(value, FunctionType) and value.__globals__ is vars(load(suite)):
            scope[name] = FunctionType(value.__code__, scope, name, value.__defaults__)
    return scope


def numpy(suite, gpu):
    return Contender(vars(load(suite)).get)


def arrkernel(suite, gpu):
    import arrkernel as ark

    def find(name):
        function = getattr(load(suite, "arrkernel"), name, getattr(load(suite), name))
        return ark.jit(function, target="cuda" if gpu else "cpu", strict=True)

    if gpu:
        return Contender(find, lambda x: ark.to_device(x, "cuda"), lambda _: ark.synchronize())
    return Contender(find)


def numba(suite, gpu):
    return Contender(lambda name: getattr(load(suite, "numba"), name, None))


def cupy(suite, gpu):
    import cupy

    find = with_numpy_replaced(suite, cupy).get
    return Contender(find, cupy.asarray, lambda _: cupy.cuda.Device().synchronize(), cupy.asnumpy)


def jax(suite, gpu):
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_platforms", "cuda" if gpu else "cpu")
    own, shared = load(suite, "jax"), with_numpy_replaced(suite, jax.numpy)

    def find(name):
        function = getattr(own, name, shared[name])
        return function if name in getattr(own, "NOT_JITTED", ()) else jax.jit(function)

    return Contender(find, jax.device_put, jax.block_until_ready)


def torch(suite, gpu):
    import torch

    return Contender(
        lambda name: getattr(load(suite, "torch"), name, None),
        lambda x: torch.from_numpy(x).to("cuda" if gpu else "cpu"),
        (lambda _: torch.cuda.synchronize()) if gpu else unchanged,
        lambda tensor: tensor.cpu().numpy(),
    )


def torch_compile(suite, gpu):
    from torch import compile

    contender = torch(suite, gpu)
    eager = contender.find
    contender.find = lambda name: eager(name) and compile(eager(name), dynamic=False)
    return contender


CONTENDERS = {
    "arrkernel": arrkernel,
    "numpy": numpy,
    "numba": numba,
    "cupy": cupy,
    "jax": jax,
    "torch": torch,
    "torch.compile": torch_compile,
}
