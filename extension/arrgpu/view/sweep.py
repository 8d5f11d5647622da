"""Timing a cell beside NumPy after it has run, at its own size and at others.

Only statements that were compiled whole are run again, so nothing is printed, drawn or written a
second time. They run on a deep copy of what they read, in which the arrays can have another length.
"""

import ast
import io
import math
import pickle
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from arrgpu.view.model import CellRun, final_program
from arrkernel import ir
from arrkernel.frontend.names import DEFINITIONS, usage, usage_of_block
from arrkernel.library.device_array import DeviceArray

_WITHOUT_ARRAYS = sys.stdlib_module_names | {"__main__", "arrkernel", "cloudpickle", "numpy"}
_GROWTH = 4
_FEWEST_ELEMENTS = 16
_MOST_BYTES = 128 * 2**20  # Of all inputs.
_LONGEST_SECONDS = 0.25  # That one run at the next size is expected to take.


@dataclass(frozen=True)
class Point:
    """Median seconds, with so many `elements` in the largest input."""

    elements: int
    numpy: float
    ours: float


class Experiment:
    """The simulator's time means nothing, so a cell that ran there is timed on the CPU."""

    def __init__(self, run: CellRun) -> None:
        import cloudpickle

        self.target = "cuda" if run.report.target == "cuda" else "cpu"
        self._fuse = run.report.fused
        statements = list(_compiled_statements(run, ast.parse(run.report.source).body))
        if not statements:
            raise LookupError(
                "no statement of this cell was compiled whole, so none can be run again by itself;"
                " --time compares the compiled parts while the cell runs"
            )
        first, last = statements[0].lineno, statements[-1].end_lineno
        self.lines = f"line {first}" if first == last else f"compiled code of lines {first}–{last}"
        self._source = "\n".join(map(ast.unparse, statements))
        reads = usage_of_block(statements).reads & run.namespace.keys()
        arrays: dict[int, Any] = {}
        codes: dict[int, CodeType] = {}  # Pickled code forgets its file, and so its source.
        packages: set[str] = set()

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                if isinstance(value, ModuleType | FunctionType | type):
                    home = value.__name__ if isinstance(value, ModuleType) else value.__module__
                    packages.add(str(home).partition(".")[0])
                if isinstance(value, CodeType):
                    codes[id(value)] = value
                    return id(value)
                if type(value) not in (np.ndarray, DeviceArray) or value.dtype.hasobject:
                    return None
                arrays[id(value)] = value
                return id(value)

        pickled = io.BytesIO()
        Pickler(pickled).dump({name: run.namespace[name] for name in reads})
        self._pickled, self._arrays, self._codes = pickled.getvalue(), arrays, codes
        _refuse_hidden_writes(run, packages)
        largest = max(arrays.values(), key=lambda array: array.size, default=np.empty(0))
        self._shape = largest.shape or (0,)

    def at_own_size(self) -> Point:
        return self._measure(self._shape[0])

    def at_growing_sizes(self) -> Iterator[Point]:
        """The largest input's first axis changes, and so does every axis or int of that length."""
        if math.prod(self._shape) < 2 or self._shape[0] < 2:
            raise LookupError("the compiled code reads no array whose first axis could be resized")
        length, latest, failure = 2, None, None
        while math.prod(self._resized(self._shape, length)) < _FEWEST_ELEMENTS:
            length *= 2
        while self._bytes(length) <= _MOST_BYTES:
            try:
                point = self._measure(length)
            except Exception as error:  # The user's code, which need not work at every size.
                failure = error
            else:
                yield point
                growth = np.clip(point.numpy / (latest or point).numpy, _GROWTH, _GROWTH**2)
                if max(point.numpy, point.ours) * growth > _LONGEST_SECONDS:
                    return
                latest = point
            length *= _GROWTH if self._shape.count(self._shape[0]) == 1 else 2
        if latest is None:
            raise LookupError(f"the code does not run at other sizes: {failure or 'too large'}")

    def _resized(self, shape: Sequence[int], length: int) -> list[int]:
        return [length if n == self._shape[0] else n for n in shape]

    def _bytes(self, length: int) -> int:
        arrays = self._arrays.values()
        return sum(math.prod(self._resized(a.shape, length)) * a.dtype.itemsize for a in arrays)

    def _variables(self, length: int) -> dict[str, Any]:
        from arrkernel.runtime.targets import to_device

        own, copies = self._shape[0], dict[int, Any](self._codes)
        for key, original in self._arrays.items():
            array = np.array(original)
            for axis in (axis for axis, n in enumerate(array.shape) if n == own != length):
                array = array.take(np.arange(length), axis, mode="wrap")
            copies[key] = to_device(array, self.target) if type(original) is DeviceArray else array

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, key: int) -> Any:
                return copies[key]

        variables = Unpickler(io.BytesIO(self._pickled)).load()
        sizes = [name for name, value in variables.items() if type(value) is int and value == own]
        return variables | dict.fromkeys(sizes, length)

    def _measure(self, length: int) -> Point:
        from arrkernel.runtime import runs
        from arrkernel.runtime.cells import parse_cell
        from arrkernel.runtime.options import Options

        options = Options(self.target, strict=True, fuse=self._fuse, time=True)
        finished: list[runs.Run] = []
        users_report = runs.latest.report
        try:
            parse_cell(self._source).run(self._variables(length), options, finished.append)
        finally:
            if finished and runs.latest.report is finished[0].report:
                runs.latest.report = users_report
        times = [
            (region.twin_seconds * region.calls, region.median_seconds * region.calls)
            for region in finished[0].report.regions
            if region.twin_seconds and region.median_seconds
        ]
        if not times:
            raise LookupError("with the variables as they are now, nothing is compiled")
        numpy, ours = map(sum, zip(*times))
        return Point(math.prod(self._resized(self._shape, length)), numpy, ours)


def _compiled_statements(run: CellRun, body: Sequence[ast.AST]) -> Iterator[ast.stmt]:
    report = run.report
    python = {each.line for each in (*report.python_lines, *report.fallbacks, *report.replays)}
    regions = [region for region in run.regions if region.file == report.file]
    for node in body:
        if isinstance(node, ast.stmt):
            lines = range(node.lineno, (node.end_lineno or 0) + 1)
            is_inside = any(r.first_line <= lines[0] and lines[-1] <= r.last_line for r in regions)
            if is_inside and python.isdisjoint(lines) and not usage(node).jumps:
                yield node
                continue
        if isinstance(node, ast.stmt | ast.excepthandler | ast.match_case):
            inner = () if isinstance(node, DEFINITIONS) else list(ast.iter_child_nodes(node))
            yield from _compiled_statements(run, inner)


def _refuse_hidden_writes(run: CellRun, packages: set[str]) -> None:
    """Modules are not copied, so an update in place could reach one's arrays a second time."""
    shared = sorted(packages - _WITHOUT_ARRAYS)
    if shared and any(ir.written_params(final_program(region)) for region in run.regions):
        raise LookupError(
            f"the code updates arrays in place and uses the module `{shared[0]}`, which cannot be"
            " copied; --time compares it with NumPy while the cell runs"
        )
