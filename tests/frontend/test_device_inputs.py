"""Device arrays are inputs like any other, and their views stay on the device."""

import numpy as np

import arrkernel as ark


def rotate(a, b, trips):
    for _ in range(trips):
        a += b
        a, b = b, a
    return a, b[1:, ::-2].T, (a * 1j)[0], a[a > 12]


def test_identity_views_and_selections():
    hosts = [np.arange(12.0).reshape(3, 4), np.ones((3, 4))]
    devices = [ark.to_device(host, target="sim") for host in hosts]
    got = ark.jit(rotate, target="sim", strict=True)(*devices, 3)
    want = rotate(*hosts, 3)
    assert got[0] is devices[1]
    for ours, theirs in zip(got, want, strict=True):
        assert type(ours) is type(devices[0])
        np.testing.assert_array_equal(np.asarray(ours), theirs)
    got[1][...] = want[1][...] = -1
    np.testing.assert_array_equal(np.asarray(devices[0]), hosts[0])
