"""NumPy arrays over raw addresses: how results that are views get back to their owners."""

from collections.abc import Sequence
from typing import Any

import numpy as np


class _Window:
    """Keeps the owner alive for as long as the array that NumPy builds on it."""

    def __init__(self, owner: Any, interface: dict[str, Any]) -> None:
        self.owner = owner
        self.__array_interface__ = interface


def address_of(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def view_at(
    owner: np.ndarray, address: int, dtype: np.dtype, shape: Sequence[int], strides: Sequence[int]
) -> np.ndarray:
    """An array in `owner`'s memory, writable if that is. Strides count elements."""
    interface = {
        "version": 3,
        "data": (address, not owner.flags.writeable),
        "typestr": dtype.str,
        "shape": tuple(shape),
        "strides": tuple(stride * dtype.itemsize for stride in strides),
    }
    return np.asarray(_Window(owner, interface))
