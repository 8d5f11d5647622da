import copy
import pickle

import numpy as np
import pytest

from arrkernel.errors import TargetError
from arrkernel.library.device_array import DeviceArray
from arrkernel.runtime.targets import resolve_target, to_device


@pytest.fixture
def pair(device_target):
    host = np.arange(24, dtype=np.float32).reshape(4, 6)
    return host, to_device(host, device_target)


@pytest.mark.parametrize(
    "host",
    [
        np.arange(12.0).reshape(3, 4).T,
        np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2)[::-1],
        np.broadcast_to(np.int8(3), (2, 5)),
        np.array([1 + 2j], ">c8"),
        np.zeros((0, 3), bool),
        np.array(2.5),
        np.arange(5 * 2**20 + 3, dtype=np.int32),  # Once round the pinned ring.
    ],
    ids=lambda host: f"{host.dtype}{host.shape}",
)
def test_there_and_back(host, device_target):
    there = to_device(host, device_target)
    assert (there.shape, there.size, there.nbytes) == (host.shape, host.size, host.nbytes)
    assert np.array_equal(np.asarray(there), host)
    assert to_device(there, device_target) is there


def test_many_small_copies_do_not_overtake_each_other(device_target):
    host, arrays = np.empty(100_000, np.int64), []
    for number in range(50):
        host[:] = number
        arrays.append(to_device(host, device_target))
    assert all((np.asarray(array) == number).all() for number, array in enumerate(arrays))


VIEWS = ["x[1]", "x[::-1, 1::2]", "x[None, ..., 2]", "x[1, 2, ...]", "x.T", "x.reshape(2, 12)"]
VIEWS += ["x.ravel()", "np.flip(x)", "x.view(np.int32)", "np.split(x, 2)[1]", "x.swapaxes(0, 1)"]


@pytest.mark.parametrize("view", VIEWS)
def test_views_share_the_devices_memory(view, pair):
    host, there = pair
    wanted, got = (eval(view, {"x": x, "np": np}) for x in pair)
    assert type(got) is DeviceArray and got.strides == wanted.strides
    wanted[...] = got[...] = 77
    assert np.array_equal(np.asarray(there), host)


VALUES = ["x[1, 2]", "x[[0, 2]]", "x[x > 20]", "x + 1", "x.sum(axis=0)"]
VALUES += ["x @ x.T", "np.linalg.norm(x)", "x.T.reshape(-1)", "x.tolist()", "list(x[0])", "len(x)"]
VALUES += ["float(x[1, 2, ...])", "5 in x", "np.concatenate([x, x])", "x.astype(int)", "str(x)"]


@pytest.mark.parametrize("expression", VALUES)
def test_plain_python_gets_numpys_answer(expression, pair):
    wanted, got = (eval(expression, {"x": x, "np": np}) for x in pair)
    assert type(got) is type(wanted) and np.array_equal(got, wanted)


WRITES = ["x += 1", "x[x > 9] = 0", "x[1:] = x[:-1]", "x[:, 1] *= 2", "x.fill(3)", "x[0, 0] = 5"]
WRITES += ["np.negative(x[0], out=x[1])", "np.add.at(x, [0, 0], 1)", "x[:, ::-1].sort()"]


@pytest.mark.parametrize("statement", WRITES)
def test_plain_python_writes_reach_the_device(statement, pair):
    for x in pair:
        scope = {"x": x, "np": np}
        exec(statement, scope)
        assert scope["x"] is x
    assert np.array_equal(np.asarray(pair[1]), pair[0])


def test_copies_are_independent(pair):
    host, there = pair
    copies = [there.copy(), copy.deepcopy(there), pickle.loads(pickle.dumps(there))]
    there[...] = 0
    assert all(np.array_equal(each, host) for each in copies)


def test_a_large_array_prints_as_its_edges(device_target):
    host = np.arange(10**6).reshape(1000, 1000)
    there = to_device(host, device_target)
    assert str(there) == str(host)
    assert repr(there).endswith(f"shape=(1000, 1000), dtype=int64, target='{device_target}')")


def test_only_a_real_gpus_array_has_the_cuda_array_interface(pair):
    there = pair[1]
    assert hasattr(there, "__cuda_array_interface__") == (there.target == "cuda")
    if there.target == "cuda":
        assert there.__cuda_array_interface__["strides"] is None
        interface = there[1:, ::2].__cuda_array_interface__
        assert (interface["data"], interface["strides"]) == ((there.address + 24, False), (24, 8))


def test_bad_input(pair):
    there = pair[1]
    with pytest.raises(IndexError):
        there[4]
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(there, copy=False)
    with pytest.raises(TypeError, match="only numbers"):
        to_device(np.array(["text"]), there.target)
    with pytest.raises(TypeError, match="mask"):
        to_device(np.ma.array([1]), there.target)


def test_the_cpus_device_is_the_host(pair):
    for array in pair:
        moved = to_device(array, "cpu")
        assert type(moved) is np.ndarray and moved is not array and np.array_equal(moved, pair[0])


def test_unknown_targets(monkeypatch):
    with pytest.raises(TargetError, match="unknown target 'gpu': choose from auto, cuda, cpu, sim"):
        resolve_target("gpu")
    monkeypatch.setenv("ARRKERNEL_TARGET", "tpu")
    with pytest.raises(TargetError, match="'tpu' in ARRKERNEL_TARGET"):
        resolve_target()
