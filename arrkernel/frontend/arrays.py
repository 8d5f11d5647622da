"""What entries call to turn a program's plain arrays into the objects that Python would have."""

from typing import Any

import numpy as np

from arrkernel.frontend.layouts import geometry
from arrkernel.ir.memory import address_of, view_at
from arrkernel.library.device_array import DeviceArray


def view_of(
    owner: Any, shape: tuple[int, ...], dtype: np.dtype, offset: int, strides: tuple[int, ...]
) -> Any:
    """A view, with the `base` that NumPy would give it. The offset and the strides count bytes."""
    if type(owner) is DeviceArray:
        return owner.viewed_as(_over_addresses(owner.geometry(), shape, dtype, offset, strides))
    if 0 in shape:
        offset = 0
    if owner.flags.forc:
        return np.ndarray(shape, dtype, owner, offset, strides)
    base = owner.base
    if type(base) is not np.ndarray or not base.flags.forc:
        return _over_addresses(owner, shape, dtype, offset, strides)
    view = np.ndarray(shape, dtype, base, offset + address_of(owner) - address_of(base), strides)
    return view if owner.flags.writeable else read_only(view)


def _over_addresses(
    owner: np.ndarray,
    shape: tuple[int, ...],
    dtype: np.dtype,
    offset: int,
    strides: tuple[int, ...],
) -> np.ndarray:
    as_bytes = view_at(
        owner, address_of(owner) + offset, np.dtype("u1"), (*shape, dtype.itemsize), (*strides, 1)
    )
    return as_bytes.view(dtype)[..., 0]


def trimmed(room: Any, used: int) -> Any:
    """A selection has room for every element. A small one must not keep all that alive."""
    return room[:used].copy("K") if 4 * used < len(room) else room


def as_complex(pairs: Any) -> Any:
    """The complex array whose parts lie along a real array's last axis."""
    dtype = np.dtype(f"c{2 * pairs.dtype.itemsize}")
    return view_of(pairs, pairs.shape[:-1], dtype, 0, pairs.strides[:-1])


def read_only(array: Any) -> Any:
    layout = geometry(array).view()
    layout.flags.writeable = False
    return array.viewed_as(layout) if type(array) is DeviceArray else layout


def identify(array: Any, identity: int, known: list[tuple[Any, int, Any]]) -> Any:
    """The known object with this identity, memory and layout. If there is none, this is new.

    `known` has arrays, their identities and the user's objects, which may be another library's.
    """
    for other, its_identity, original in known:
        if identity == its_identity and _is_laid_alike(array, other):
            return original
    known.append((array, identity, array))
    return array


def _is_laid_alike(array: Any, other: Any) -> bool:
    if (array.shape, array.dtype) != (other.shape, other.dtype):
        return False
    axes = zip(array.shape, array.strides, other.strides)
    if any(size > 1 and stride != other_stride for size, stride, other_stride in axes):
        return False
    return address_of(geometry(array)) == address_of(geometry(other))
