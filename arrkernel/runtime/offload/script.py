"""Prints a host program as one Python function, so that a launch costs little more than its call.

An array's variable is cleared after its last use, which returns its memory to the device's pool.
"""

import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any

from arrkernel.ir import (
    Accumulate,
    Alloc,
    Array,
    Atom,
    Binder,
    Block,
    Check,
    CheckFailed,
    If,
    Load,
    Loop,
    Op,
    Stmt,
    Store,
    Value,
    Var,
    View,
)
from arrkernel.runtime.offload.calls import CpuCode
from arrkernel.runtime.offload.kernels import KernelCode
from arrkernel.runtime.offload.steps import CpuCall, Fetch, KernelCall, last_uses
from arrkernel.runtime.offload.text import Text
from arrkernel.runtime.offload.transport import SLOT_BYTES

MOST_EVENTS = 2000


class Script(Text):
    """The function takes a `Transport` and the program's parameters. It returns a
    NumPy scalar or a (buffer, offset, layout) for each result."""

    def __init__(self, slots: Sequence[Array], code: dict[Stmt, Any]) -> None:
        super().__init__()
        self._slots = {slot: number for number, slot in enumerate(slots, start=1)}
        self._code = code

    def build(self, params: Sequence[Binder], body: Block) -> Callable[..., Any]:
        self.line("events = transport.events")
        self.line(f"transport.slot_count = {len(self._slots) + 1}")
        self._block(body)
        results = [
            f"({self.value(r)}, {self.layout(r)})" if isinstance(r, Array) else self.typed(r)
            for r in body.results
        ]
        self.line(f"return [{', '.join(results)}]")
        return self.function(["transport", *map(self.value, params)])

    def _block(self, block: Block, given: Sequence[Binder] = ()) -> list[Binder]:
        """Returns the block's own arrays that are still held, since they are among its results."""
        last_use = last_uses(block.body, block.results)
        dying: dict[int, list[Binder]] = {}
        for position, binders in enumerate([given, *(s.binds for s in block.body)], start=-1):
            for binder in binders:
                if isinstance(binder, Array):
                    dying.setdefault(last_use.get(binder, position), []).append(binder)
        self._release(dying.get(-1, []))
        for position, statement in enumerate(block.body):
            self._statement(statement, dying.get(position, []))
            self._release(dying.get(position, []))
        return dying.get(len(block.body), [])

    def _release(self, arrays: Sequence[Binder]) -> None:
        if arrays:
            self.line(" = ".join([*map(self.name, arrays), "None"]))

    def _assign(self, targets: Sequence[Binder], sources: Sequence[Value]) -> None:
        if targets:
            self.line(f"{self.values(targets)} = {self.values(sources)}")

    def _at(self, array: Array, offset: Atom) -> str:
        return f"{self.name(array)}_at + {self.value(offset * array.dtype.itemsize)}"

    def _load(self, result: Var, array: Array, indices: Sequence[Atom]) -> None:
        place = f"{self._at(array, array.offset(indices))}, {self.constant(array.dtype)}"
        self.line(f"{self.name(result)} = {self.name(array)}.load({place})")

    def _store(self, array: Array, indices: Sequence[Atom], value: Any) -> None:
        at = self._at(array, array.offset(indices))
        self.line(f"{self.name(array)}.store({at}, {self.typed(value)})")

    def _statement(self, s: Stmt, dying: Sequence[Binder] = ()) -> None:
        match s:
            case Op():
                self.op(s)
            case Check():
                with self.suite(f"if not {self.value(s.condition)}"):
                    self.line(f"raise {self.constant(CheckFailed)}({self.constant(s)})")
            case Alloc():
                fill = "" if s.fill is None else f".filled({self.typed(s.fill)})"
                buffer = f"Buffer(transport, {s.array.name!r}, max({self.nbytes(s.array)}, 0))"
                self.line(f"{self.value(s.array)} = {buffer}{fill}, 0")
            case View():
                at = self._at(s.base, s.offset)
                self.line(f"{self.value(s.array)} = {self.name(s.base)}, {at}")
            case Load():
                self._load(s.result, s.array, s.indices)
            case Store():
                self._store(s.array, s.indices, s.value)
            case Accumulate():
                for var, array in zip(s.operator.left, s.arrays):
                    self._load(var, array, s.indices)
                self._assign(s.operator.right, s.values)
                self._block(s.operator.body)
                for array, value in zip(s.arrays, s.operator.body.results):
                    self._store(array, s.indices, value)
            case If():
                self._branch(s)
            case Loop():
                self._loop(s, dying)
            case Fetch():
                self._fetch(s)
            case KernelCall():
                self._kernel_call(self._code[s])
            case CpuCall():
                self._cpu_call(s, self._code[s])

    def _branch(self, s: If) -> None:
        for header, arm in ((f"if {self.value(s.condition)}", s.then), ("else", s.otherwise)):
            with self.suite(header):
                held = self._block(arm)
                self._assign(s.results, arm.results)
                self._release(held)

    def _loop(self, s: Loop, dying: Sequence[Binder]) -> None:
        self._assign(s.carried, s.initial)
        self._release([array for array in dying if array in s.initial and array not in s.body.free])
        trips = (
            f"range({self.value(s.trips)})" if s.trips else f"{self.constant(itertools.count)}()"
        )
        with self.suite(f"for {self.name(s.index)} in {trips}"):
            if s.condition:
                self.line(f"if not {self.name(s.condition)}: break")
            held = self._block(s.body, s.carried)
            self._assign(s.carried, s.body.results)
            self._release([array for array in held if array not in s.carried])
            self.line(f"if len(events) > {2 * MOST_EVENTS}: transport.keep_first({MOST_EVENTS})")
        self._assign(s.results, s.carried)
        self._release([binder for binder in s.carried if isinstance(binder, Array)])

    def _fetch(self, s: Fetch) -> None:
        self.line("words = transport.read_slots()")
        for var, slot in zip(s.results, s.slots):
            unpack = self.constant(struct.Struct(var.dtype.char).unpack_from)
            self.line(f"{self.name(var)}, = {unpack}(words, {self._slots[slot] * SLOT_BYTES})")

    def _cpu_call(self, s: CpuCall, code: CpuCode) -> None:
        arguments = [
            f"({self.value(p)}, {self.layout(p)})" if isinstance(p, Array) else self.value(p)
            for p in code.params
        ]
        call = f"{self.constant(code.call)}(transport, [{', '.join(arguments)}])"
        self.line(f"{self.values(s.results)} = {call}")

    def _kernel_call(self, code: KernelCode) -> None:
        params = code.task.program.params
        arguments = {param: self.name(param) for param in params}
        arrays = [param for param in params if isinstance(param, Array)]
        # Reads come first, since an array that is written may share a buffer with one that is read.
        for array in sorted(arrays, key=lambda array: array in code.written):
            name = self.name(array)
            if array in self._slots:
                arguments[array] = f"transport.slots() + {self._slots[array] * SLOT_BYTES}"
                continue
            if array in code.overwritten:
                use = f"for_overwriting({self.nbytes(array)})"
            else:
                use = "for_writing()" if array in code.written else "for_reading()"
            self.line(f"{name}_address = {name}.{use} + {name}_at")
            arguments[array] = f"{name}_address"
        self.line(f"{self.constant(code.call)}(transport, {', '.join(arguments.values())})")
