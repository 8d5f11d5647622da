"""Python source for IR values. A scalar is a Python number, and an array is two variables: a
buffer and a byte offset."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from arrkernel.errors import CompileError
from arrkernel.ir import Array, Atom, Binder, Const, Op, Poly, Value, Var
from arrkernel.ir.values import spell_polynomial
from arrkernel.runtime.offload import scalars
from arrkernel.runtime.offload.buffers import Buffer, Layout


class Text:
    """A Python function under construction, with names for the IR's variables and for objects."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 1
        self._names: dict[Binder, str] = {}
        self._constants: dict[str, Any] = {"Buffer": Buffer, "Layout": Layout}
        self._serials = itertools.count()

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def suite(self, header: str) -> Iterator[None]:
        self.line(header + ":")
        self._depth += 1
        start = len(self.lines)
        yield
        if len(self.lines) == start:
            self.line("pass")
        self._depth -= 1

    def constant(self, value: Any) -> str:
        name = f"k{next(self._serials)}"
        self._constants[name] = value
        return name

    def name(self, binder: Binder) -> str:
        if binder not in self._names:
            hint = binder.name if binder.name.isascii() and binder.name.isidentifier() else "t"
            self._names[binder] = f"{hint}_{next(self._serials)}"
        return self._names[binder]

    def value(self, value: Value) -> str:
        """An atom, or the two variables of an array."""
        if isinstance(value, Array):
            return f"{self.name(value)}, {self.name(value)}_at"
        if isinstance(value, Const):
            return (
                f"({value.value!r})" if math.isfinite(value.value) else self.constant(value.value)
            )
        if isinstance(value, Poly):
            return f"({spell_polynomial(value, self.name)})"
        assert isinstance(value, Var)
        return self.name(value)

    def values(self, values: Sequence[Value]) -> str:
        return "(" + "".join(self.value(value) + ", " for value in values) + ")"

    def typed(self, atom: Atom) -> str:
        return f"{self.constant(atom.dtype.type)}({self.value(atom)})"

    def layout(self, array: Array) -> str:
        sizes = array.shape + array.strides
        if all(isinstance(size, Const) for size in sizes):
            numbers = tuple(size.estimate() for size in sizes)
            rank = len(array.shape)
            return self.constant(Layout(array.dtype, numbers[:rank], numbers[rank:]))
        dtype = self.constant(array.dtype)
        return f"Layout({dtype}, {self.values(array.shape)}, {self.values(array.strides)})"

    def nbytes(self, array: Array) -> str:
        return self.value(array.size * array.dtype.itemsize)

    def op(self, s: Op) -> None:
        operands = [self.value(arg) for arg in s.args]
        self.line(f"{self.name(s.result)} = {scalars.spell(s, operands, self.constant)}")

    def function(self, parameters: Sequence[str]) -> Callable[..., Any]:
        source = "\n".join([f"def run({', '.join(parameters)}):", *self.lines])
        try:
            exec(compile(source, "<arrkernel host program>", "exec"), self._constants)
        except (SyntaxError, RecursionError) as error:
            raise CompileError(f"loops and branches are nested too deeply ({error})") from None
        return self._constants.pop("run")
