"""An array that lives on a CUDA device, real or simulated.

Compiled code uses it where it lies. For plain Python it behaves like the NumPy array that it holds:
basic views stay on the device, and anything else runs on a host copy, which goes back up if it was
written. What such a call newly makes is a NumPy array.
"""

import math
import operator
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from arrkernel.ir.memory import address_of

_LEGACY_DEFAULT_STREAM = 1
_VIEWING_METHODS = ("transpose", "swapaxes", "squeeze", "view", "diagonal")
_VIEWING_ATTRIBUTES = ("T", "mT")
_LAYOUT_ATTRIBUTES = ("flags",)


def byte_span(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """The lowest byte of a view and the one past its highest, counted from its first element."""
    low, high = 0, itemsize
    for size, stride in zip(shape, strides):
        if size == 0:
            return 0, 0
        if stride < 0:
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return low, high


def whole_words(nbytes: int) -> int:
    """How much to allocate: an atomic update of a small integer touches the word around it."""
    return nbytes + -nbytes % 4


class DeviceArray(NDArrayOperatorsMixin):
    """A strided view of device memory. `strides` are in bytes; `owner` keeps the memory alive."""

    __slots__ = ("address", "device", "dtype", "owner", "shape", "strides", "writeable")
    __slots__ += ("__weakref__",)  # type: ignore[assignment]

    def __init__(
        self,
        device: Any,
        owner: object,
        address: int,
        shape: tuple[int, ...],
        dtype: np.dtype,
        strides: tuple[int, ...],
        writeable: bool = True,
    ) -> None:
        self.device = device
        self.owner = owner
        self.address = address
        self.shape = shape
        self.dtype = dtype
        self.strides = strides
        self.writeable = writeable

    @classmethod
    def from_host(cls, device: Any, array: np.ndarray) -> "DeviceArray":
        """A dense copy of `array`, in the same order of axes."""
        dense = array if array.flags.forc else array.copy("K")
        memory = device.allocate(whole_words(dense.nbytes))
        if dense.size:
            device.upload(memory.address, dense.ravel("K"))
        return cls(device, memory, memory.address, dense.shape, dense.dtype, dense.strides)

    @property
    def target(self) -> str:
        return self.device.target

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.target != "cuda":
            raise AttributeError("a simulated array has no __cuda_array_interface__")
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "strides": None if self.geometry().flags.c_contiguous else self.strides,
            "data": (self.address if self.size else 0, not self.writeable),
            "stream": _LEGACY_DEFAULT_STREAM,
        }

    def geometry(self) -> np.ndarray:
        """A NumPy array at the device's address, to ask about layout. It must never be read."""
        interface = {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "strides": self.strides,
            "data": (self.address or self.itemsize, not self.writeable),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def viewed_as(self, view: np.ndarray, shift: int = 0) -> "DeviceArray":
        """The view of this memory that has the layout of `view`, and its address plus `shift`."""
        address, writeable = address_of(view) + shift, view.flags.writeable
        return DeviceArray(
            self.device, self.owner, address, view.shape, view.dtype, view.strides, writeable
        )

    def _view(self, make: Callable[[np.ndarray], np.ndarray]) -> "DeviceArray":
        return self.viewed_as(make(self.geometry()))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a device array cannot reach the host without a copy")
        mirror = _Mirror(self)
        is_dense = mirror.bytes.nbytes == self.nbytes and self.writeable
        return np.array(mirror.array, dtype, copy=None if is_dense else True)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        return on_host(getattr(ufunc, method), inputs, keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return on_host(function, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in self.__slots__ or not hasattr(np.ndarray, name):
            raise AttributeError(f"'DeviceArray' object has no attribute '{name}'")
        attribute = getattr(np.ndarray, name)
        if name in ("base", "ctypes", "data", "flat", "resize", "setflags"):
            raise AttributeError(f"a device array has no '{name}': use np.asarray(array).{name}")
        if name in _LAYOUT_ATTRIBUTES:
            return getattr(self.geometry(), name)
        if name in _VIEWING_ATTRIBUTES:
            return self._view(operator.attrgetter(name))
        if name in _VIEWING_METHODS:
            return lambda *rest, **keywords: self._view(lambda x: attribute(x, *rest, **keywords))
        if callable(attribute):
            return lambda *rest, **keywords: on_host(attribute, (self, *rest), keywords)
        return on_host(getattr, (self, name), {})

    def reshape(self, *shape: Any, **keywords: Any) -> Any:
        try:
            return self._view(lambda x: x.reshape(*shape, **keywords, copy=False))
        except (ValueError, TypeError):
            return on_host(np.ndarray.reshape, (self, *shape), keywords)

    def copy(self, order: Any = "C") -> "DeviceArray":
        return self.from_host(self.device, np.asarray(np.asarray(self), order=order))

    def __getitem__(self, key: Any) -> Any:
        if (basic := _as_basic_index(key)) is None:
            return on_host(operator.getitem, (self, key), {})
        view = self._view(lambda x: x[basic])
        is_element = not view.shape and key is not ... and basic is not key
        return np.asarray(view)[()] if is_element else view

    def __setitem__(self, key: Any, value: Any) -> None:
        if (basic := _as_basic_index(key)) is None:
            on_host(operator.setitem, (self, key, value), {})
        else:
            on_host(operator.setitem, (self._view(lambda x: x[basic]), ..., value), {})

    def __len__(self) -> int:
        return len(self.geometry())

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self)) if self.ndim < 2 else map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return value in np.asarray(self)

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __int__(self) -> int:
        return int(np.asarray(self))

    def __index__(self) -> int:
        return operator.index(np.asarray(self))

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __complex__(self) -> complex:
        return complex(np.asarray(self))

    def __copy__(self) -> "DeviceArray":
        return self.copy("K")

    def __deepcopy__(self, memo: object) -> "DeviceArray":
        return self.copy("K")

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the values, and loads as a NumPy array."""
        return np.asarray, (np.asarray(self),)

    def __format__(self, specification: str) -> str:
        return format(np.asarray(self), specification) if specification else str(self)

    def __str__(self) -> str:
        return self._values(" ", "")

    def __repr__(self) -> str:
        try:
            values = self._values(", ", "DeviceArray(")
        except RuntimeError:  # The context is dead; a notebook must still be able to show us.
            values = "<lost>"
        return (
            f"DeviceArray({values}, shape={self.shape}, dtype={self.dtype}, target={self.target!r})"
        )

    def _values(self, separator: str, prefix: str) -> str:
        """Fetch only what is shown: a large array prints as its edges."""
        options = np.get_printoptions()
        if self.size <= options["threshold"]:
            return np.array2string(np.asarray(self), separator=separator, prefix=prefix)
        edges = self._edges(options["edgeitems"])
        return np.array2string(edges, separator=separator, prefix=prefix, threshold=0)

    def _edges(self, count: int) -> np.ndarray:
        """The first and last `count` items along each axis, and one between to be left out."""
        if not self.shape:
            return np.asarray(self)
        length = len(self)
        shown = range(length) if length <= 2 * count else [*range(count + 1), *range(-count, 0)]
        return np.stack([self[position, ...]._edges(count) for position in shown])


def is_foreign(value: object) -> bool:
    """Whether `value` is another library's GPU array."""
    try:
        return not isinstance(value, DeviceArray) and hasattr(value, "__cuda_array_interface__")
    except (RuntimeError, TypeError):  # PyTorch's refusal, for a tensor that needs gradients.
        return False


class _Mirror:
    """A host copy of all the bytes that a device array spans, and `array`, its view of them."""

    def __init__(self, source: DeviceArray) -> None:
        low, high = byte_span(source.shape, source.strides, source.itemsize)
        self.source = source
        self.start = source.address + low
        self.bytes = np.empty(high - low, np.uint8)
        if high > low:
            source.device.download(self.start, self.bytes)
        self.array = np.ndarray(source.shape, source.dtype, self.bytes, -low, source.strides)
        self.array.flags.writeable = source.writeable


def _as_basic_index(key: Any) -> tuple[Any, ...] | None:
    """`key` with an ellipsis, so that NumPy makes a view and reads nothing; None if it copies."""
    items = key if type(key) is tuple else (key,)
    for item in items:
        is_integer = type(item) is int or isinstance(item, np.integer)
        if not (is_integer or item is None or item is ... or type(item) is slice):
            return None
    return items if any(item is ... for item in items) else (*items, ...)


def on_host(function: Callable[..., Any], arguments: Any, keywords: dict[str, Any]) -> Any:
    """Call `function` on host copies; views of those copies come back as views on the device."""
    mirrors: dict[int, tuple[_Mirror, np.ndarray]] = {}

    def down(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(down, value))
        if not isinstance(value, DeviceArray):
            return value
        if id(value) not in mirrors:
            mirror = _Mirror(value)
            mirrors[id(value)] = mirror, mirror.bytes.copy()
        return mirrors[id(value)][0].array

    def up(value: Any) -> Any:
        if type(value) in (tuple, list) and value and isinstance(value[0], np.ndarray):
            return type(value)(map(up, value))
        if isinstance(value, np.ndarray):
            for mirror, _ in mirrors.values():
                if value is mirror.array:
                    return mirror.source
                if np.may_share_memory(value, mirror.bytes):
                    return mirror.source.viewed_as(value, mirror.start - address_of(mirror.bytes))
        return value

    try:
        return up(function(*down(arguments), **{k: down(v) for k, v in keywords.items()}))
    finally:
        for mirror, before in mirrors.values():
            if not np.array_equal(mirror.bytes, before):
                mirror.source.device.upload(mirror.start, mirror.bytes)
