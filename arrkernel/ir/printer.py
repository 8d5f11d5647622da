"""IR as text that reads like Python, with the user's line beside each of its lines.

A nameless scalar that is used once, in its own block, is written into its use.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from arrkernel.errors import Span
from arrkernel.ir.nodes import (
    Accumulate,
    Alloc,
    Block,
    Check,
    If,
    Load,
    Loop,
    Node,
    Op,
    Operator,
    Program,
    Scan,
    Stmt,
    Store,
    Sweep,
    View,
)
from arrkernel.ir.values import Array, Binder, Const, Poly, Value, Var, spell_polynomial

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "quot": "//", "rem": "%", "and": "&"}
_INFIX |= {"or": "|", "xor": "^", "shl": "<<", "shr": ">>", "eq": "==", "ne": "!=", "lt": "<"}
_INFIX |= {"le": "<=", "dot_mul": "*"}
_LONGEST_INLINED = 48
_INDEX_NAMES = "ijklmpqr"


@dataclass(frozen=True)
class Line:
    text: str
    span: Span | None


def listing(node: Node) -> list[Line]:
    printer = _Printer()
    if isinstance(node, Program):
        params = ", ".join(f"{printer.name(p)}: {printer.type(p)}" for p in node.params)
        printer.write(f"def {node.name}({params}):", None)
        printer.block(node.body, "return", None)
    elif isinstance(node, Block):
        printer.depth = -1
        printer.block(node, "yield", None)
    else:
        assert isinstance(node, Stmt)
        printer.statement(node)
    return printer.lines


def show(node: Node) -> str:
    return "\n".join(line.text for line in listing(node))


def dtype_name(dtype: np.dtype) -> str:
    return "bool" if dtype.kind == "b" else f"{dtype.kind}{8 * dtype.itemsize}"


class _Printer:
    def __init__(self) -> None:
        self.lines: list[Line] = []
        self.depth = 0
        self.names: dict[Binder, str] = {}
        self.taken: Counter[str] = Counter()
        self.pending: dict[Value, tuple[str, bool]] = {}  # Text, and whether it needs brackets.
        self.open_indices = 0

    def write(self, text: str, span: Span | None) -> None:
        self.lines.append(Line("    " * self.depth + text, span))

    def name(self, binder: Binder) -> str:
        if binder not in self.names:
            stem = binder.name or ("tmp" if isinstance(binder, Array) else "t")
            self.taken[stem] += 1
            count = self.taken[stem]
            self.names[binder] = stem if binder.name and count == 1 else f"{stem}_{count}"
        return self.names[binder]

    def type(self, binder: Binder) -> str:
        if isinstance(binder, Var):
            return dtype_name(binder.dtype)
        text = f"{dtype_name(binder.dtype)}[{self.list(binder.shape)}]"
        is_plain = binder.strides == Array("", binder.dtype, binder.shape).strides
        return text if is_plain else f"{text} by ({self.list(binder.strides)})"

    def text(self, value: Value, operand: bool = False) -> str:
        if isinstance(value, Const):
            return str(np.float32(value.value)) if value.dtype == "f4" else repr(value.value)
        if isinstance(value, Poly):
            text, loose = spell_polynomial(value, lambda var: self.text(var, True)), True
        else:
            text, loose = self.pending.get(value) or (self.name(value), False)  # type: ignore[arg-type]
        return f"({text})" if loose and operand else text

    def list(self, values: Sequence[Value]) -> str:
        return ", ".join(map(self.text, values))

    def assign(self, binders: Sequence[Binder]) -> str:
        return f"{self.list(binders)} = " if binders else ""

    def formula(self, s: Op | Load) -> tuple[str, bool]:
        if isinstance(s, Load):
            return f"{self.name(s.array)}[{self.list(s.indices)}]", False
        if s.op in _INFIX:
            return f" {_INFIX[s.op]} ".join(self.text(arg, True) for arg in s.args), True
        name = {"cast": "", "bitcast": "bits_as_"}.get(s.op)
        name = s.op if name is None else name + dtype_name(s.result.dtype)
        return f"{name}({self.list(s.args)})", False

    def block(
        self, block: Block, verb: str, span: Span | None, later: Sequence[Value] = ()
    ) -> None:
        self.depth += 1
        start = len(self.lines)
        inlined = _inlinable(block, later)
        for s in block.body:
            if isinstance(s, Op | Load) and s.result in inlined:
                formula = self.formula(s)
                if len(formula[0]) <= _LONGEST_INLINED:
                    self.pending[s.result] = formula
                    continue
            self.statement(s)
        if block.results:
            self.write(f"{verb} {self.list(block.results)}", span)
        elif len(self.lines) == start and not later:
            self.write("pass", span)
        self.depth -= 1

    def combining(self, head: str, operator: Operator, values: str, span: Span | None) -> None:
        if operator.primitive:
            self.write(f"{head} {operator.primitive}({values})", span)
            return
        operands = f"({self.list(operator.left)}), ({self.list(operator.right)})"
        self.write(f"{head} ({values}) from ({self.list(operator.neutral)}) by {operands}:", span)
        self.block(operator.body, "yield", span)

    def statement(self, s: Stmt) -> None:
        match s:
            case Op() | Load():
                self.write(f"{self.assign(s.binds)}{self.formula(s)[0]}", s.span)
            case Alloc():
                fill = "" if s.fill is None else f" filled with {self.text(s.fill)}"
                self.write(f"{self.assign(s.binds)}alloc {self.type(s.array)}{fill}", s.span)
            case View():
                where = f"{self.name(s.base)} + {self.text(s.offset, True)}"
                self.write(f"{self.assign(s.binds)}view {self.type(s.array)} at {where}", s.span)
            case Store():
                place = f"{self.name(s.array)}[{self.list(s.indices)}]"
                self.write(f"{'scatter ' * s.contested}{place} = {self.text(s.value)}", s.span)
            case Accumulate():
                places = ", ".join(f"{self.name(a)}[{self.list(s.indices)}]" for a in s.arrays)
                self.combining(f"accumulate {places}", s.operator, self.list(s.values), s.span)
            case Check():
                self.write(f"check {self.text(s.condition)}  # {s.reason}", s.span)
            case Scan():
                head = f"{self.assign(s.results)}scan"
                self.combining(head, s.operator, self.list(s.values), s.span)
            case Sweep():
                self.sweep(s)
            case Loop():
                parts = [f"{self.name(s.index)} < {self.text(s.trips)}"] if s.trips else []
                parts += [f"while {self.name(s.condition)}"] if s.condition else []
                pairs = (f"{self.name(c)} = {self.text(v)}" for c, v in zip(s.carried, s.initial))
                parts += [f"carrying {', '.join(pairs)}"] if s.carried else []
                self.write(f"{self.assign(s.results)}loop {' '.join(parts)}:", s.span)
                self.block(s.body, "next", s.span)
            case If():
                self.write(f"{self.assign(s.results)}if {self.text(s.condition)}:", s.span)
                self.block(s.then, "yield", s.span)
                if s.otherwise.body or s.otherwise.results:
                    self.write("else:", s.span)
                    self.block(s.otherwise, "yield", s.span)

    def sweep(self, s: Sweep) -> None:
        outer = self.open_indices
        for number, var in enumerate(s.indices, outer):
            self.names[var] = f"{_INDEX_NAMES[number % 8]}{number // 8 or ''}"
            if self.taken[self.names[var]]:
                self.names[var] += "_"
        self.open_indices += len(s.indices)
        space = ", ".join(f"{self.name(i)} < {self.text(n)}" for i, n in zip(s.indices, s.extents))
        self.write(f"sweep {space}{' (ragged)' * bool(s.segment)}:", s.span)
        self.block(s.body, "", s.span, [value for fold in s.folds for value in fold.values])
        self.depth += 1
        for fold in s.folds:
            head = f"{self.assign(fold.results)}fold"
            self.combining(head, fold.operator, self.list(fold.values), fold.span or s.span)
        self.depth -= 1
        self.open_indices = outer


def _inlinable(block: Block, later: Sequence[Value]) -> set[Binder]:
    """The nameless scalars with a single plain use, and no write or block between."""
    ends = [v for value in (*block.results, *later) for v in getattr(value, "variables", ())]
    uses = Counter([*ends, *(var for statement in block.body for var in statement.free)])
    found: set[Binder] = set()
    wanted: set[Binder] = set(ends)
    for s in reversed(block.body):
        if isinstance(s, Op | Load):
            if not s.result.name and uses[s.result] == 1 and s.result in wanted:
                found.add(s.result)
            is_repeated = isinstance(s, Op) and len(set(s.args)) < len(s.args)
            wanted = wanted - s.free if is_repeated else wanted | s.free
        else:
            wanted = set(s.free) if isinstance(s, Store | Accumulate | Check | Scan) else set()
    return found
