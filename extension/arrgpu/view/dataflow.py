"""The dataflow graph of a region, read off its optimised IR.

A *box* is a kernel, or on the CPU one outer sweep. Its *steps* are its folds, scans and
accumulations, and between them the element-wise work of each line. What a box reads and writes
outside itself is an array in memory, and is counted once for each time that the box runs.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from arrkernel import ir
from arrkernel.errors import Span
from arrkernel.runtime.report import RegionReport

_MOST_STEPS = 7
_SYMBOLS = {"add": "+", "sub": "−", "mul": "×", "dot_mul": "×", "div": "÷", "quot": "//"}
_SYMBOLS |= {"rem": "%", "lt": "<", "le": "≤", "eq": "=", "ne": "≠", "neg": "−", "select": "where"}
_FOLDS = {"add": "sum", "mul": "product", "and": "all", "or": "any"}


@dataclass(eq=False)
class Memory:
    name: str
    nbytes: int


@dataclass(eq=False)
class Step:
    kind: str  # map, reduce, scan or histogram
    span: Span | None
    position: int
    words: dict[str, None] = field(default_factory=dict)
    inputs: dict["Step | Memory", None] = field(default_factory=dict)
    outputs: dict[Memory, None] = field(default_factory=dict)


@dataclass(eq=False)
class Box:
    times: int
    owner: Any = None
    steps: list[Step] = field(default_factory=list)
    reads: Counter[Memory] = field(default_factory=Counter)  # In bytes, for one run.
    writes: Counter[Memory] = field(default_factory=Counter)

    @property
    def nbytes(self) -> int:
        return self.reads.total() + self.writes.total()


Sources = tuple[Step | Memory, ...]


def traffic(boxes: Iterable[Box]) -> int:
    return sum(box.times * box.nbytes for box in boxes)


def boxes_of_program(program: ir.Program, region: RegionReport) -> list[Box]:
    """A box for each outer sweep."""
    reader = _Reader(program, region)
    reader.read(program.body.body, 1)
    return reader.boxes


def boxes_of_kernels(
    program: ir.Program, region: RegionReport, kernels: Iterable[tuple[Any, Sequence[ir.Stmt], int]]
) -> list[Box]:
    """A box for each owner, given with its statements and how often they ran."""
    reader = _Reader(program, region)
    for s in ir.walk(program):  # The host makes pointers too, outside any kernel.
        if isinstance(s, ir.View):
            reader.statement(s, 1)
        elif isinstance(s, ir.Loop):
            reader.pass_on(s.initial, s.carried)
    for owner, statements, times in kernels:
        reader.read_box(Box(times, owner), statements)
    return reader.boxes


def known_sizes(program: ir.Program, region: RegionReport) -> dict[Any, ir.Atom]:
    """What the integer parameters were in this run."""
    numbers = region.recording.numbers if region.recording else ()
    return {
        param: ir.index(int(number))
        for param, number in zip(program.params, numbers)
        if number is not None and param.dtype == ir.INT64
    }


def _useful(statements: Sequence[ir.Stmt]) -> set[Any]:
    """The variables that serve more than a check."""
    inside = [s for top in statements for s in ir.walk(top)]
    found: set[Any] = set()
    for s in inside:
        atoms = [value for block in s.blocks for value in block.results]
        atoms += [value for fold in getattr(s, "folds", ()) for value in fold.values]
        atoms += [s.condition] if isinstance(s, ir.If) else getattr(s, "initial", ())
        found.update(var for atom in atoms for var in ir.variables_of(atom))
    for s in reversed(inside):
        is_wanted = isinstance(s, ir.Op | ir.Load) and s.result in found
        if is_wanted or isinstance(s, ir.Store | ir.Accumulate | ir.Scan):
            found |= s.free
    return found


class _Reader:
    def __init__(self, program: ir.Program, region: RegionReport) -> None:
        self.sizes = known_sizes(program, region)
        self.boxes: list[Box] = []
        self.box: Box | None = None
        self.sources: dict[Any, Sources] = {}  # Of scalars, and of arrays written in this box.
        self.roots: dict[Any, ir.Array] = {}  # What views and carried arrays point into.
        self.memories: dict[Any, Memory] = {}
        self.local: set[ir.Array] = set()
        self.useful: set[Any] = set()
        self.positions = 0

    def estimate(self, atoms: Iterable[ir.Atom]) -> int:
        return math.prod(max(atom.substitute(self.sizes).estimate(), 0) for atom in atoms)

    def read_box(self, box: Box, statements: Sequence[ir.Stmt]) -> None:
        self.box, self.useful = box, _useful(statements)
        self.read(statements, 1)
        if not box.steps:
            word = "check" if any(ir.effects(s).checks for s in statements) else "fill"
            self.step("map", word, statements[0].span if statements else None, ())
        self.box = None
        self.sources = {k: v for k, v in self.sources.items() if not isinstance(k, ir.Array)}
        self.boxes.append(box)

    def read(self, statements: Sequence[ir.Stmt], times: int) -> None:
        for s in statements:
            if isinstance(s, ir.Sweep) and self.box is None:
                self.read_box(Box(times), [s])
            else:
                self.statement(s, times)

    def statement(self, s: ir.Stmt, times: int) -> None:
        match s:
            case ir.Op():
                self.op(s)
            case ir.Alloc() if self.box:
                self.local.add(s.array)
            case ir.View():
                self.roots[s.array] = self.root(s.base)
            case ir.Load():
                self.load(s, times)
            case ir.Store() if self.box:
                found = self.of([s.value, *s.indices])
                own = [step for step in found if step in self.box.steps]
                if s.contested or len(own) != len(found) or not own:
                    word = "scatter" if s.contested else "copy" if found else "fill"
                    own = [self.step("map", word, s.span, found)]
                self.store(s.array, max(own, key=lambda step: step.position), times)  # type: ignore[arg-type, union-attr]
            case ir.Accumulate() if self.box:
                step = self.combine("histogram", s.operator, [*s.values, *s.indices], s.span)
                for array in s.arrays:
                    self.store(array, step, times)
            case ir.Scan():
                step = self.combine("scan", s.operator, s.values, s.span)
                self.sources |= dict.fromkeys(s.results, (step,))
            case ir.Sweep():
                self.read(s.body.body, times * self.estimate(s.extents))
                for fold in s.folds:
                    span = fold.span or s.span
                    step = self.combine("reduce", fold.operator, fold.values, span)
                    self.sources |= dict.fromkeys(fold.results, (step,))
            case ir.Loop():
                self.pass_on(s.initial, s.carried)
                self.read(s.body.body, times * (self.estimate([s.trips]) if s.trips else 1))
                self.pass_on(s.body.results, s.results)
            case ir.If():
                for arm in s.blocks:
                    self.read(arm.body, times)
                    self.pass_on(arm.results, s.results)

    def pass_on(self, values: Sequence[Any], binders: Sequence[Any]) -> None:
        for value, binder in zip(values, binders):
            if isinstance(value, ir.Array):
                self.roots[binder] = self.root(value)
            else:
                self.sources[binder] = self.of([value, binder])

    def root(self, array: ir.Array) -> ir.Array:
        return self.roots.get(array, array)

    def of(self, atoms: Iterable[Any]) -> Sources:
        found = (each for a in atoms for var in a.variables for each in self.sources.get(var, ()))
        return tuple(dict.fromkeys(found))

    def op(self, s: ir.Op) -> None:
        found = self.of(s.args)
        adds_zero = s.op == "add" and any(getattr(arg, "value", None) == 0 for arg in s.args)
        is_index_work = not found and s.result.dtype.kind != "f"
        is_plumbing = adds_zero or is_index_work or s.op in ("cast", "bitcast")
        if self.box and s.result in self.useful and not is_plumbing:
            found = (self.step("map", _SYMBOLS.get(s.op, s.op), s.span, found),)
        self.sources[s.result] = found

    def load(self, s: ir.Load, times: int) -> None:
        array, found = self.root(s.array), self.of(s.indices)
        if array in self.sources or array in self.local:
            found += self.sources.get(array, ())
        else:
            found += (self.touch(array, times, self.box.reads if self.box else Counter()),)
        self.sources[s.result] = found

    def store(self, array: ir.Array, step: Step, times: int) -> None:
        assert self.box is not None
        array = self.root(array)
        if array not in self.local:
            step.outputs[self.touch(array, times, self.box.writes)] = None
        if self.memory(array) not in self.box.reads:
            self.sources[array] = (step,)

    def memory(self, array: ir.Array) -> Memory:
        """Arrays of one name and size are one: to the user they are the same variable."""
        elements = self.estimate(array.shape)
        nbytes, name = elements * array.dtype.itemsize, array.name.removesuffix("_slot")
        key = (name, nbytes) if name and elements > 1 else array
        return self.memories.setdefault(key, Memory(name, nbytes))

    def touch(self, array: ir.Array, times: int, counts: Counter[Memory]) -> Memory:
        memory = self.memory(array)
        counts[memory] = min(counts[memory] + times * array.dtype.itemsize, memory.nbytes)
        return memory

    def combine(self, kind: str, operator: ir.Operator, values: Sequence[Any], span: Any) -> Step:
        word = _FOLDS.get(operator.primitive or "", operator.primitive or "")
        word = (word or kind) if kind == "reduce" else f"{word} {kind}".strip()
        return self.step(kind, "histogram" if kind == "histogram" else word, span, self.of(values))

    def step(self, kind: str, word: str, span: Span | None, inputs: Sources) -> Step:
        """The step that does this work: the box's latest if it is of the same kind and line."""
        assert self.box is not None
        steps = self.box.steps
        if not steps or (
            (steps[-1].kind, steps[-1].span) != (kind, span) and len(steps) < _MOST_STEPS
        ):
            self.positions += 1
            steps.append(Step(kind, span, self.positions))
        step = steps[-1]
        if (step.kind, step.span) != (kind, span):
            step.kind = "more"
        step.words[word] = None
        step.inputs |= {source: None for source in inputs if source is not step}
        return step
