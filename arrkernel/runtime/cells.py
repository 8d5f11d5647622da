"""Running a cell in a namespace. Nothing here knows Jupyter."""

import ast
import contextlib
import functools
import hashlib
import inspect
import io
import linecache
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

from arrkernel.frontend.fragments import ANNOTATIONS_FLAG, Temporaries, cell_fragment
from arrkernel.frontend.interface import UNBOUND
from arrkernel.frontend.names import awaits, seal, usage_of_block
from arrkernel.frontend.syntax import assign, at
from arrkernel.runtime.driver import run_block
from arrkernel.runtime.frames import Frame, Signal
from arrkernel.runtime.options import Options
from arrkernel.runtime.plain import PlainRuns
from arrkernel.runtime.runs import Run, current
from arrkernel.runtime.steps import Names, Plan, is_print, seal_deep_statements
from arrkernel.runtime.tracebacks import hide_our_frames

_VALUE = "tmp.value"


class UnboundOutput(ValueError):
    """A name that should be a result of the cell is never assigned in it."""


class CellPlan(Plan):
    """Its fragments have the temporaries built in, so only one run at a time can use it."""

    def __init__(self, cell: "Cell") -> None:
        super().__init__("cell", cell.file, _lines_of(cell.source), is_cell=True)
        self.in_use = threading.Lock()
        self.temporaries = Temporaries()
        self._flags = cell.flags
        body = list(cell.tree.body)
        seal_deep_statements(body)
        binds = usage_of_block(body).binds
        if body and isinstance(last := body[-1], ast.Expr) and not is_print(last):
            body[-1] = at(last, assign(_VALUE, last.value))
        for statement in filter(awaits, body) if cell.awaits else ():
            seal(statement)
        self.unwanted: Names = frozenset()
        if cell.outputs is not None:
            if missing := sorted(cell.outputs - binds):
                raise UnboundOutput(f"the cell does not assign {', '.join(missing)}")
            self.unwanted = self.seen_by_calls = binds - cell.outputs
        self.plain_runs = PlainRuns(self, body)
        self.first = self.chain(body, frozenset([_VALUE]), binds - self.unwanted)

    def compile(self, statements: Sequence[ast.stmt], spent: Names) -> CodeType:
        return cell_fragment(statements, spent, self.file, self._flags, self.temporaries)


@dataclass(eq=False)
class Cell:
    """Parsed code, with all that running it has taught. Keep it to run it again quickly.

    `source` must be in `linecache` under the name `file`, for tracebacks and for the compiler to
    find the functions that the cell defines. With `outputs`, the cell binds only those names.
    """

    source: str
    file: str
    tree: ast.Module
    flags: int = 0  # Of `from __future__` imports, and the one that allows `await`.
    outputs: Names | None = None

    def __post_init__(self) -> None:
        """Raises `SyntaxError` for what only a compiler finds, such as a stray `return`."""
        code = compile(self.tree, self.file, "exec", self.flags, dont_inherit=True)
        self.flags |= code.co_flags & ANNOTATIONS_FLAG
        self.awaits = bool(code.co_flags & inspect.CO_COROUTINE)

    @functools.cached_property
    def plan(self) -> CellPlan:
        return CellPlan(self)

    def run(
        self,
        namespace: dict[str, Any],
        options: Options,
        on_finish: Callable[[Run], None] = lambda run: None,
    ) -> Any:
        """Returns the value of a last expression. `on_finish` is called after an exception too."""
        try:
            with self._running(namespace, options, on_finish) as (plan, frame, run):
                plan.plain_runs.run(plan.first, frame, run)
                return plan.temporaries.get(_VALUE)
        except BaseException as error:
            hide_our_frames(error, contextlib.__file__)
            raise

    async def run_awaiting(
        self,
        namespace: dict[str, Any],
        options: Options,
        on_finish: Callable[[Run], None] = lambda run: None,
    ) -> Any:
        """Like `run`, for a cell that `awaits`. While it waits, other tasks are no part of it."""
        try:
            outer = current.run
            with self._running(namespace, options, on_finish) as (plan, frame, run):
                rest = run_block(plan.first, frame, run)
                while frame.signal is Signal.AWAIT:
                    frame.signal, current.run = None, outer
                    await frame.returned
                    current.run = run
                    rest = run_block(rest, frame, run)
                return plan.temporaries.get(_VALUE)
        except BaseException as error:
            hide_our_frames(error, contextlib.__file__)
            raise

    @contextlib.contextmanager
    def _running(
        self, namespace: dict[str, Any], options: Options, on_finish: Callable[[Run], None]
    ) -> Iterator[tuple[CellPlan, Frame, Run]]:
        plan, run = self.plan, Run(options, self.file, self.source)
        if not plan.in_use.acquire(blocking=False):
            plan = CellPlan(self)
            plan.in_use.acquire()
        before = {name: namespace.get(name, UNBOUND) for name in plan.unwanted}
        try:
            with run:
                yield plan, Frame(namespace, plan.temporaries), run
        finally:
            plan.temporaries.clear()
            plan.in_use.release()
            _restore(namespace, before)
            on_finish(run)


def _restore(namespace: dict[str, Any], values: dict[str, Any]) -> None:
    for name, value in values.items():
        if value is UNBOUND:
            namespace.pop(name, None)
        else:
            namespace[name] = value


def _lines_of(source: str) -> list[str]:
    """As Python counts them: `str.splitlines` also breaks at form feeds and the like."""
    return io.StringIO(source, newline=None).readlines()


@functools.lru_cache(maxsize=64)
def parse_cell(source: str, outputs: Names | None = None) -> Cell:
    """A cell of plain Python, for use without IPython."""
    file = f"<cell {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = (len(source), None, _lines_of(source), file)
    return Cell(source, file, ast.parse(source, file), outputs=outputs)
