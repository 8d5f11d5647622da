"""The second half of an entry: Python code that turns a program's results back into values."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from arrkernel import ir, library
from arrkernel.errors import CompileError
from arrkernel.frontend import arrays
from arrkernel.frontend.interface import UNBOUND
from arrkernel.frontend.state import ORIGINAL, Live, Place
from arrkernel.frontend.templates import choices_of
from arrkernel.frontend.values import Choice, Lost, Partial, is_primitive
from arrkernel.ir import Atom
from arrkernel.library import Either, Letter, Method, Range, Scalar, Tensor

if TYPE_CHECKING:
    from arrkernel.frontend.evaluator import Evaluator


class Outputs:
    def __init__(self, ev: Evaluator, body: ir.Block) -> None:
        self.ev = ev
        self.results: dict[ir.Value, str] = {}
        self.new_locals: dict[str, str] = {}
        self._preamble: list[str] = []
        self._objects: dict[int, tuple[Any, str]] = {}  # By id: a value, and the code for it.
        self._is_conditional = False
        self._unsure = self._arrays_of_unsure_identity(body)

    def _arrays_of_unsure_identity(self, body: ir.Block) -> set[ir.Array]:
        """An array that came through a join is the object that it went in as, which only its
        address tells. This finds the buffers where such objects may be, and lists the inputs."""
        if not self.ev.joined:
            return set()
        unsure = ir.Aliases(body).closure(tensor.buffer.array for tensor in self.ev.joined)
        inputs = [
            f"({x.variable}, {self.ev.identity(x.tensor)}, {self.code(x.tensor)})"
            for x in self.ev.inputs.layouts.inputs
            if x.tensor.buffer.array in unsure
        ]
        self._preamble.append(f"known = [{', '.join(inputs)}]")
        return unsure

    def lines(self, arguments: Sequence[str], ending: Sequence[str]) -> list[str]:
        targets = "".join(f"{name}, " for name in self.results.values())
        call = f"run({', '.join(arguments)})"
        return [f"{targets}= {call}" if targets else call, *self._preamble, *ending]

    def store(self, place: Place, value: Any) -> list[str]:
        """Code that puts a value in a place outside the region."""
        holder, name = place
        target, lines = self.ev.inputs.spell(place), []
        if not isinstance(holder, Live):  # Other stores may still need the local's old value.
            self.new_locals[target] = f"new_{target}"
            target, lines = self.new_locals[target], [f"new_{target} = {target}"]
        for condition, option in choices_of(value):
            if option is ORIGINAL or option is self.ev.inputs.originals.get(place, ORIGINAL):
                continue
            if option is UNBOUND and isinstance(holder, Live):
                if type(holder.value) is not dict:
                    raise CompileError("deleting a variable of an outer function does not compile")
                line = f"{holder.variable}.pop({self.ev.guards.constant(name)}, None)"
            else:
                line = f"{target} = {self._option(option, condition != ir.TRUE)}"
            lines.append(line if condition == ir.TRUE else f"if {self._raw(condition)}: {line}")
        return lines

    def code(self, value: Any) -> str:
        if variable := self.ev.inputs.variable_of(value):
            return variable
        match value:
            case Scalar():
                return self._number(value)
            case Either() | Choice():
                *others, (_, last) = value.choices
                tests = [f"{self._option(x)} if {self._raw(holds)} else " for holds, x in others]
                return f"({''.join(tests)}{self._option(last)})"
            case Tensor() | list() | dict():
                return self._shared(value)
            case tuple():
                items = "".join(f"{self.code(item)}, " for item in value)
                make = getattr(type(value), "_make", None)
                return self._call(make, f"({items})") if make else f"({items})"
            case slice():
                return f"slice({', '.join(map(self.code, (value.start, value.stop, value.step)))})"
            case Letter():
                return self._call(chr, self._int(value.code))
            case Range():
                return f"range({', '.join(map(self._int, (value.start, value.stop, value.step)))})"
            case Method() if hasattr(library.type_of(value.receiver), value.name):
                return f"{self.code(value.receiver)}.{value.name}"
            case Partial() if is_primitive(value.function):
                given = [*map(self.code, (value.function, *value.args))]
                given += [f"**{self.code(dict(value.kwargs))}"] if value.kwargs else []
                return self._call(functools.partial, *given)
            case Lost():
                raise CompileError(f"{value.what} is kept after the loop or branch that made it")
            case Partial() | library.Symbolic():
                raise CompileError("a function or an iterator that is used later is made by Python")
        return self.ev.guards.constant(value)

    def _option(self, value: Any, is_conditional: bool = True) -> str:
        outer, self._is_conditional = self._is_conditional, self._is_conditional or is_conditional
        try:
            return self.code(value)
        finally:
            self._is_conditional = outer

    def _call(self, function: Any, *arguments: Any) -> str:
        return f"{self.ev.guards.constant(function)}({', '.join(map(str, arguments))})"

    def _raw(self, value: ir.Value) -> str:
        """A NumPy scalar or an array, from the program."""
        return self.results.setdefault(value, f"r{len(self.results)}")

    def _int(self, atom: Atom) -> str:
        return self.ev.inputs.code_of(atom) or f"int({self._raw(atom)})"

    def _number(self, number: Scalar) -> str:
        if number.type is int and (code := self.ev.inputs.code_of(number.parts[0])):
            return f"int({code})"
        parts = ", ".join(map(self._raw, number.parts))
        if number.dtype.kind == "c":
            return self._call(number.type, f"complex({parts})")
        return parts if number.type is number.dtype.type else self._call(number.type, parts)

    def _shared(self, value: Tensor | list[Any] | dict[Any, Any]) -> str:
        """An object is made once, however often it occurs, and only if it does occur."""
        if id(value) not in self._objects:
            self._objects[id(value)] = value, ""
            code, name = self._make(value), f"t{len(self._preamble)}"
            if not code.isidentifier():
                self._preamble.append(f"{name} = {None if self._is_conditional else code}")
                lazy = f"({name} if {name} is not None else ({name} := {code}))"
                code = lazy if self._is_conditional else name
            self._objects[id(value)] = value, code
        if not self._objects[id(value)][1]:
            raise CompileError("a list or a dict that contains itself does not compile")
        return self._objects[id(value)][1]

    def _make(self, value: Tensor | list[Any] | dict[Any, Any]) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(self.code, value))}]"
        if isinstance(value, dict):
            return (
                "{" + ", ".join(f"{self.code(k)}: {self.code(v)}" for k, v in value.items()) + "}"
            )
        code = self._whole(value) if value is value.buffer.owner else self._view(value)
        if value.buffer.array not in self._unsure:
            return code
        return self._call(arrays.identify, code, self._int(self.ev.identity(value)), "known")

    def _whole(self, tensor: Tensor) -> str:
        buffer = tensor.buffer
        code = self._raw(buffer.array)
        if buffer.used is not None and buffer.array not in self._unsure:
            code = self._call(arrays.trimmed, code, self._int(buffer.used))
        if tensor.dtype.kind == "c":
            code = self._call(arrays.as_complex, code)
        return code if tensor.writeable else self._call(arrays.read_only, code)

    def _view(self, tensor: Tensor) -> str:
        owner = tensor.buffer.owner
        source = next((x for x in self.ev.inputs.layouts.inputs if x.tensor is owner), None)
        if source and type(source.value) is np.memmap:
            raise CompileError("a view of a memory map that is used later is made by Python")
        unit = tensor.buffer.array.dtype.itemsize
        spell = lambda atoms: f"({''.join(self._int(atom) + ', ' for atom in atoms)})"
        layout = spell(tensor.shape), self.ev.guards.constant(tensor.dtype)
        place = self._int(tensor.offset * unit), spell([s * unit for s in tensor.strides])
        whole = source.variable if source else self.code(owner)
        code = self._call(arrays.view_of, whole, *layout, *place)
        return self._call(arrays.read_only, code) if owner.writeable > tensor.writeable else code
