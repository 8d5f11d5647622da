"""The subset of Python that the core is written in.

Every value is a 64-bit signed integer that wraps, or a typed address: a `Record` or an `Array`.
`//` and `%` are for non-negative numbers only. There are `if`, `while`, `for` over `range` or
`lanes_of`, and calls of other such functions and of the primitives below. A global name must be a
constant. `translate` turns this into LLVM IR. Records also work from ordinary Python, which is how
a launch is set up and a fault is read.
"""

import ctypes
import typing
from collections.abc import Callable, Iterator
from functools import cache
from typing import Annotated, Any, NamedTuple, TypeVar

Element = TypeVar("Element")
Function = TypeVar("Function", bound=Callable[..., Any])

Word = Annotated[int, "32 bits"]
"""A field that is stored in 32 bits, unsigned."""


class Array[Element]:
    """The address of integers or of records. `Annotated[Array[T], n]` embeds n of them."""

    def __init__(self, address: int, element: Any = int) -> None:
        self.address = address
        self._element = element

    def __getitem__(self, index: int) -> Element:
        address = self.address + index * size_of(self._element)
        if self._element is int:
            return typing.cast(Element, peek(address, 8))
        return self._element(address)

    def __setitem__(self, index: int, value: int) -> None:
        poke(self.address + 8 * index, 8, value)


class Field(NamedTuple):
    offset: int
    nbytes: int
    type: Any
    embedded: bool


class Record:
    """The address of a C structure, whose fields are the annotations of the subclass."""

    address: int

    def __init__(self, address: int) -> None:
        object.__setattr__(self, "address", address)

    def _field(self, name: str) -> Field:
        record: type = type(self)
        if name not in fields(record):
            raise AttributeError(name)
        return fields(record)[name]

    def __getattr__(self, name: str) -> Any:
        offset, nbytes, kind, embedded = self._field(name)
        value = self.address + offset if embedded else peek(self.address + offset, nbytes)
        if typing.get_origin(kind) is Array:
            return Array(value, *typing.get_args(kind))
        return kind(value)

    def __setattr__(self, name: str, value: "int | Record | Array[Any]") -> None:
        field = self._field(name)
        number = value.address if isinstance(value, Record | Array) else value
        poke(self.address + field.offset, field.nbytes, number)


@cache
def fields(record: type) -> dict[str, Field]:
    layout, offset = {}, 0
    for name, hint in typing.get_type_hints(record, include_extras=True).items():
        if name == "address":
            continue
        if hint == Word:
            layout[name] = Field(offset, 4, int, False)
        elif typing.get_origin(hint) is Annotated:
            kind, count = typing.get_args(hint)
            (element,) = typing.get_args(kind) or (kind,)
            layout[name] = Field(offset, count * size_of(element), kind, True)
        else:
            layout[name] = Field(offset, 8, hint, False)
        offset += layout[name].nbytes
    return layout


def size_of(kind: type) -> int:
    if kind is int:
        return 8
    last = next(reversed(fields(kind).values()))
    return last.offset + last.nbytes


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Always inline this function, so that its constant arguments specialise it."""
    function.__dict__["llvm_attributes"] = "alwaysinline"
    return function


def apart[Function: Callable[..., Any]](function: Function) -> Function:
    """Never inline this function: it is off the fast path, or large."""
    function.__dict__["llvm_attributes"] = "noinline"
    return function


_CELLS: dict[int, Any] = {
    1: ctypes.c_uint8,
    2: ctypes.c_uint16,
    4: ctypes.c_uint32,
    8: ctypes.c_int64,
}


def peek(address: int, nbytes: int) -> int:
    """Read 1, 2, 4 or 8 bytes, zero-extended."""
    return _CELLS[nbytes].from_address(address).value


def poke(address: int, nbytes: int, value: int) -> None:
    _CELLS[nbytes].from_address(address).value = value


def lanes_of(mask: int) -> Iterator[int]:
    return (lane for lane in range(32) if mask >> lane & 1)


def _primitive(body: str, declaration: str = "") -> Callable[..., int]:
    """A function that exists only as LLVM IR. Its arguments are %a, %b, %c and %d."""

    def only_native(*arguments: int) -> int:
        raise TypeError("this primitive runs only in translated code")

    only_native.__dict__.update(llvm_body=body, llvm_declaration=declaration)
    return only_native


popcount = _primitive("%r = call i64 @llvm.ctpop.i64(i64 %a)")
lowest = _primitive("%r = call i64 @llvm.cttz.i64(i64 %a, i1 true)")
allocate_zeroed = _primitive(
    "%p = call ptr @calloc(i64 %a, i64 1)\n%r = ptrtoint ptr %p to i64",
    "declare ptr @calloc(i64, i64)",
)
reallocate = _primitive(
    "%p = inttoptr i64 %a to ptr\n%q = call ptr @realloc(ptr %p, i64 %b)\n"
    "%r = ptrtoint ptr %q to i64",
    "declare ptr @realloc(ptr, i64)",
)
free = _primitive(
    "%p = inttoptr i64 %a to ptr\ncall void @free(ptr %p)\n%r = add i64 0, 0",
    "declare void @free(ptr)",
)
clear = _primitive(
    "%p = inttoptr i64 %a to ptr\ncall void @llvm.memset.p0.i64(ptr %p, i8 0, i64 %b, i1 false)\n"
    "%r = add i64 0, 0"
)
call = _primitive("%p = inttoptr i64 %a to ptr\n%r = call i64 %p(i64 %b, i64 %c, i64 %d)")
set_rounding = _primitive(
    "%m = trunc i64 %a to i32\ncall void @llvm.set.rounding(i32 %m)\n%r = add i64 0, 0"
)
