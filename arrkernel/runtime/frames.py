"""Where the variables of running code are, for regions and fragments to read and write alike."""

import ast
import enum
import functools
import types
from collections.abc import Iterable, Sequence
from types import CodeType, FunctionType
from typing import Any

from arrkernel.errors import CompileError, Span
from arrkernel.frontend.fragments import (
    FELL_THROUGH,
    FunctionFragments,
    Temporaries,
    why_indivisible,
)
from arrkernel.frontend.interface import RETURNED, UNBOUND
from arrkernel.frontend.names import is_hidden
from arrkernel.frontend.source import definition_of
from arrkernel.runtime.steps import Names, Plan, seal_deep_statements


class Signal(enum.Enum):
    """Why a block ended before its last statement."""

    BREAK = enum.auto()
    CONTINUE = enum.auto()
    RETURN = enum.auto()
    AWAIT = enum.auto()  # A cell's statement is a coroutine, which is in `returned`.


class Frame:
    """The frame of a cell: all its variables are global, but for the hidden temporaries."""

    __slots__ = ("caller", "cells", "namespace", "returned", "signal", "temporaries")

    def __init__(self, namespace: dict[str, Any], temporaries: Temporaries) -> None:
        self.namespace = namespace
        self.temporaries = temporaries
        self.cells: dict[str, types.CellType] = {}
        self.caller: Span | None = None
        self.signal: Signal | None = None
        self.returned: Any = None

    def run(self, fragment: CodeType) -> None:
        if coroutine := eval(fragment, self.namespace):
            self.signal, self.returned = Signal.AWAIT, coroutine

    def entry_arguments(self, variables: Iterable[str]) -> list[Any]:
        """What a region's entry takes: the globals, and then the values of these locals."""
        arguments: list[Any] = [self.namespace]
        for name in variables:
            cell = self.cells.get(name)
            if cell is None:
                arguments.append(self.temporaries.get(name, UNBOUND))
                continue
            try:
                arguments.append(cell.cell_contents)
            except ValueError:
                arguments.append(UNBOUND)
        return arguments

    def bind(self, variables: Sequence[str], values: Sequence[Any]) -> None:
        for name, value in zip(variables, values):
            cell = self.cells.get(name)
            if value is UNBOUND:
                if cell is None:
                    self.temporaries.pop(name, None)
                else:
                    del cell.cell_contents
            elif cell is not None:
                cell.cell_contents = value
            elif name == RETURNED:
                self.signal, self.returned = Signal.RETURN, value
            else:
                self.temporaries[name] = value

    def peek(self, name: str) -> Any:
        """A variable's value, or `UNBOUND`. Builtins do not count."""
        if name in self.cells or is_hidden(name):
            return self.entry_arguments([name])[1]
        return self.namespace.get(name, UNBOUND)

    def release(self, temporaries: Iterable[str]) -> None:
        for name in temporaries:
            self.temporaries.pop(name, None)


class FunctionPlan(Plan):
    """A function's body as steps. Raises `CompileError` if it cannot be run that way."""

    def __init__(self, code: CodeType) -> None:
        definition, file, lines = definition_of(code)
        if reason := why_indivisible(code, definition):
            raise CompileError(f"`{code.co_name}` cannot be compiled in parts: {reason}")
        super().__init__(code.co_name, file, lines, is_cell=False)
        self._fragments = fragments = FunctionFragments(code, definition)
        self.order = fragments.variables
        self.variables = frozenset(self.order)
        self.private = self.variables - fragments.shared
        self.own = self.variables.difference(code.co_freevars)
        self.has_failed_before = False
        self.binder = fragments.binder()
        seal_deep_statements(fragments.body)
        self.first = self.chain(fragments.body, frozenset(), fragments.shared)

    def compile(self, statements: Sequence[ast.stmt], spent: Names) -> CodeType:
        return self._fragments.fragment(statements, spent)


def plan_of(code: CodeType) -> FunctionPlan | str:
    """The plan of a function's code, or the reason that it has none."""
    return _plan_of(id(code), code)


@functools.lru_cache(maxsize=256)
def _plan_of(identity: int, code: CodeType) -> FunctionPlan | str:
    """Equal code objects may come from different files, so the identity is part of the key."""
    try:
        return FunctionPlan(code)
    except CompileError as error:
        return error.reason
    except RecursionError:
        return f"`{code.co_name}` is nested too deeply; give its parts names of their own"


class FunctionFrame(Frame):
    """The frame of one call: its locals are closure cells."""

    __slots__ = ("closure", "plan")

    def __init__(
        self, plan: FunctionPlan, function: FunctionType, args: Any, kwargs: dict[str, Any]
    ) -> None:
        super().__init__(function.__globals__, Temporaries())
        binder = FunctionType(
            plan.binder, self.namespace, None, function.__defaults__, function.__closure__
        )
        binder.__kwdefaults__ = function.__kwdefaults__
        binder.__qualname__ = function.__qualname__
        cells = binder(*args, **kwargs).__closure__ or ()
        self.cells = dict(zip(plan.order, cells))
        self.closure = (types.CellType(self.temporaries), *cells)
        self.plan = plan

    def run(self, fragment: CodeType) -> None:
        try:
            value = FunctionType(fragment, self.namespace, None, None, self.closure)()
        except NameError as error:
            inner = error.__traceback__ and error.__traceback__.tb_next
            is_here = inner is not None and inner.tb_next is None
            if not (is_here and error.name in self.plan.own and "free variable" in str(error)):
                raise
            # To the fragment, the function's own locals are free variables.
            words = f"local variable {error.name!r} where it is not associated with a value"
            raise UnboundLocalError(f"cannot access {words}").with_traceback(inner) from None
        if type(value) is not str or value != FELL_THROUGH:
            self.signal, self.returned = Signal.RETURN, value
