"""The memory of a running program. A buffer has a host side and a device side, each made when it is
first needed, and knows which of them is current. An array is a buffer and a byte offset into it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from arrkernel.ir.memory import address_of, view_at
from arrkernel.library.device_array import DeviceArray, byte_span, whole_words
from arrkernel.runtime.offload.transport import Transport

VECTOR_BYTES = 16
_BYTE = np.dtype(np.uint8)


@dataclass(slots=True)
class Layout:
    """An array's type, with its sizes known. Strides count elements."""

    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return tuple([stride * self.dtype.itemsize for stride in self.strides])

    def span(self, at: int) -> tuple[int, int]:
        low, high = byte_span(self.shape, self.strides, 1)
        return at + low * self.dtype.itemsize, at + high * self.dtype.itemsize

    def over(self, owner: np.ndarray, address: int) -> np.ndarray:
        return view_at(owner, address, self.dtype, self.shape, self.strides)


class Buffer:
    """`memory` keeps the device side alive, which begins at `address`; `host` is the host side."""

    __slots__ = (
        "address",
        "home",
        "host",
        "is_on_device",
        "is_on_host",
        "is_writeable",
        "memory",
        "name",
        "nbytes",
        "transport",
        "written_views",
    )

    def __init__(self, transport: Transport, name: str, nbytes: int) -> None:
        self.transport = transport
        self.name = name
        self.nbytes = nbytes
        self.memory: Any = None
        self.address = 0  # Until there is memory: how far past its start to begin.
        self.host: Any = None
        self.is_on_host = self.is_on_device = False
        self.is_writeable = True
        self.home: str | None = None  # "host" or "device", if the memory is the caller's.
        # Where the caller's bytes are not all ours to write: the arrays that are.
        self.written_views: list[tuple[int, Layout]] | None = None

    def lent(self, address: int, arrays: Sequence[Any]) -> "Buffer":
        """Stand for the memory of the caller's device arrays."""
        self.home, self.is_on_device = "device", True
        self.address, self.memory = address, arrays[0].owner
        self.is_writeable = arrays[0].writeable or any(array.writeable for array in arrays)
        return self

    def filled(self, value: np.generic) -> "Buffer":
        self.host = np.full(self.nbytes // value.itemsize, value).view(_BYTE)
        self.is_on_host = True
        return self

    def for_reading(self) -> int:
        """The device address, with current contents."""
        if not self.is_on_device:
            if self.memory is None:
                self.memory = self.transport.device.allocate(
                    whole_words(self.address + self.nbytes)
                )
                self.address += self.memory.address
            if self.is_on_host:
                self.transport.upload(self.name, self.address, self.host)
            self.is_on_device = True
        return self.address

    def for_writing(self) -> int:
        address = self.address if self.is_on_device else self.for_reading()
        self.is_on_host = False
        return address

    def for_overwriting(self, nbytes: int) -> int:
        """For a kernel that writes `nbytes` distinct bytes and reads none."""
        if nbytes == self.nbytes:
            self.is_on_host = False
        return self.for_writing()

    def on_host(self) -> np.ndarray:
        """The host side, with current contents."""
        if not self.is_on_host:
            if self.host is None:
                self.host = np.empty(self.nbytes, _BYTE)
            if self.is_on_device:
                self._download()
            self.is_on_host = True
        return self.host

    def _download(self) -> None:
        if self.written_views is None:
            self.transport.download(self.name, self.address, self.host)
            return
        for at, layout in self.written_views:
            low, high = layout.span(at)
            arrived = np.empty(high - low, _BYTE)
            self.transport.download(self.name, self.address + low, arrived)
            source = layout.over(arrived, address_of(arrived) + at - low)
            layout.over(self.host, address_of(self.host) + at)[...] = source

    def host_array(self, at: int, layout: Layout, will_write: bool = False) -> np.ndarray:
        host = self.on_host()
        if will_write:
            self.is_on_device = False
        return layout.over(host, address_of(host) + at)

    def load(self, at: int, dtype: np.dtype) -> Any:
        if self.is_on_host or not self.is_on_device:
            return self.on_host()[at : at + dtype.itemsize].view(dtype).item()
        element = np.empty(1, dtype)
        self.transport.device.download(self.address + at, element)
        return element.item()

    def store(self, at: int, value: np.generic) -> None:
        element = np.array([value])
        if self.is_on_device:
            self.transport.device.upload(self.address + at, element)
        if self.is_on_host or not self.is_on_device:
            self.on_host()[at : at + value.itemsize] = element.view(_BYTE)

    def go_home(self) -> None:
        """Bring the caller's memory up to date."""
        if self.home == "host":
            self.on_host()
        else:
            self.for_reading()


Pointer = tuple[Buffer, int]


@dataclass(slots=True)
class Arrival:
    """An array from outside: an argument, or a result of CPU code."""

    name: str
    array: np.ndarray | DeviceArray
    layout: Layout
    is_written: bool


def admit(transport: Transport, arrivals: Sequence[Arrival]) -> list[Pointer]:
    """A pointer for each array. Arrays whose spans of memory overlap get one buffer."""
    places = []
    for number, arrival in enumerate(arrivals):
        array = arrival.array
        is_remote = isinstance(array, DeviceArray)
        address = array.address if isinstance(array, DeviceArray) else address_of(array)
        places.append((is_remote, *arrival.layout.span(address), address, number))
    places.sort()
    pointers: list[Any] = [None] * len(places)
    first = 0
    while first < len(places):
        is_remote, low, high = places[first][:3]
        end = first + 1
        while end < len(places) and places[end][0] == is_remote and places[end][1] < high:
            high = max(high, places[end][2])
            end += 1
        members = [(place[3] - low, arrivals[place[4]]) for place in places[first:end]]
        buffer = Buffer(transport, members[0][1].name, high - low)
        if is_remote:
            buffer.lent(low, [arrival.array for _, arrival in members])
        else:
            _lend_host_memory(buffer, low, members)
        for place in places[first:end]:
            pointers[place[4]] = buffer, place[3] - low
        first = end
    return pointers


def _lend_host_memory(buffer: Buffer, start: int, members: list[tuple[int, Arrival]]) -> None:
    buffer.home, buffer.is_on_host = "host", True
    owner: Any = max((each.array for _, each in members), key=lambda array: array.flags.writeable)
    buffer.host = view_at(owner, start, _BYTE, (buffer.nbytes,), (1,))
    buffer.address = -members[0][0] % VECTOR_BYTES if len(members) == 1 else start % VECTOR_BYTES
    if len(members) > 1 or buffer.nbytes != owner.nbytes:
        buffer.written_views = [(at, each.layout) for at, each in members if each.is_written]


def locate(
    transport: Transport, arrivals: Sequence[Arrival], known: Sequence[Buffer]
) -> list[Pointer]:
    """Pointers for what CPU code returned: into the `known` buffers that it was given, or new."""
    pointers: list[Any] = []
    for arrival in arrivals:
        address = address_of(arrival.array)  # type: ignore[arg-type]
        offsets = ((buffer, address - address_of(buffer.host)) for buffer in known)
        pointers.append(next(((b, at) for b, at in offsets if 0 <= at < b.nbytes), None))
    fresh = [number for number, pointer in enumerate(pointers) if pointer is None]
    for number, pointer in zip(fresh, admit(transport, [arrivals[n] for n in fresh])):
        pointer[0].home = None
        pointers[number] = pointer
    return pointers


def deliver(results: Sequence[Any], keep: bool) -> tuple[Any, ...]:
    """Results for the caller: each (buffer, offset, layout) becomes an array."""
    delivered = list(results)
    to_download: dict[Buffer, list[int]] = {}
    for number, result in enumerate(results):
        if type(result) is not tuple:
            continue
        buffer, at, layout = result
        if buffer.home == "device" or (keep and buffer.home is None):
            address = buffer.for_reading() + at
            geometry = layout.shape, layout.dtype, layout.byte_strides, buffer.is_writeable
            device = buffer.transport.device
            delivered[number] = DeviceArray(device, buffer.memory, address, *geometry)
        elif buffer.is_on_host or not buffer.is_on_device or buffer.home:
            delivered[number] = buffer.host_array(at, layout)
        else:
            to_download.setdefault(buffer, []).append(number)
    for buffer, numbers in to_download.items():
        arrays = _downloaded(buffer, [results[number][1:] for number in numbers])
        for number, array in zip(numbers, arrays):
            delivered[number] = array
    return tuple(delivered)


def _downloaded(buffer: Buffer, views: Sequence[tuple[int, Layout]]) -> list[np.ndarray]:
    """Only the part of a buffer that the views span. They share memory on the host too."""
    if len(views) == 1 and (array := _dense_array(views[0][1])) is not None:
        buffer.transport.download(buffer.name, buffer.address + views[0][0], array.ravel("K"))
        return [array]
    spans = [layout.span(at) for at, layout in views if all(layout.shape)] or [(0, 0)]
    low, high = min(span[0] for span in spans), max(span[1] for span in spans)
    part = np.empty(high - low, _BYTE)
    buffer.transport.download(buffer.name, buffer.address + low, part)
    return [layout.over(part, address_of(part) - low + at) for at, layout in views]


def _dense_array(layout: Layout) -> np.ndarray | None:
    """A new array that owns its memory, if the layout has no gaps and runs forwards."""
    step = 1
    for stride, size in sorted(zip(layout.strides, layout.shape)):
        if size == 0 or (size > 1 and stride != step):
            return None
        step *= size
    return np.ndarray(layout.shape, layout.dtype, strides=layout.byte_strides)
