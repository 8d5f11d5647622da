"""Checks that IR is well formed: scopes, dtypes, ranks, and where scans may stand."""

from collections.abc import Sequence

from arrkernel.ir.nodes import (
    Accumulate,
    Alloc,
    Block,
    Check,
    If,
    Load,
    Loop,
    Op,
    Operator,
    Program,
    Scan,
    Stmt,
    Store,
    Sweep,
    View,
    variables_of,
)
from arrkernel.ir.ops import OPS
from arrkernel.ir.printer import show
from arrkernel.ir.values import BOOL, DTYPES, INT64, Array, Atom, Binder, Value


class MalformedIR(Exception):
    """A pass, or the front end, built something that is not a program."""


def check_program(program: Program) -> None:
    checker = _Checker()
    checker.bind(program.params)
    checker.block(program.body)


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise MalformedIR(fault)


def _same_types(left: Sequence[Value], right: Sequence[Value]) -> None:
    def types(values: Sequence[Value]) -> list[object]:
        return [(v.dtype, len(v.shape) if isinstance(v, Array) else None) for v in values]

    _require(types(left) == types(right), f"{list(left)} and {list(right)} differ in type")


class _Checker:
    def __init__(self) -> None:
        self.visible: dict[Binder, None] = {}
        self.ever_bound: set[Binder] = set()

    def bind(self, binders: Sequence[Binder]) -> None:
        for binder in binders:
            _require(binder not in self.ever_bound, f"{binder} is bound twice")
            _require(binder.dtype in DTYPES, f"{binder} has dtype {binder.dtype}")
            self.ever_bound.add(binder)
            self.visible[binder] = None
        self.use(binders)

    def use(self, values: Sequence[Value]) -> None:
        for value in values:
            for var in variables_of(value):
                _require(var in self.visible, f"{var} is not in scope")

    def block(
        self, block: Block, params: Sequence[Binder] = (), sweep: Sweep | None = None
    ) -> None:
        mark = len(self.visible)
        self.bind(params)
        for statement in block.body:
            try:
                _require(sweep or not isinstance(statement, Scan), "a scan is outside a sweep")
                self.statement(statement)
            except MalformedIR as fault:
                if not fault.args[1:]:
                    fault.args = (*fault.args, show(statement)[:2000])
                raise
        self.use(block.results)
        for fold in sweep.folds if sweep else ():
            self.use(fold.values)
        while len(self.visible) > mark:
            self.visible.popitem()

    def operator(self, operator: Operator, *operands: Sequence[Value]) -> None:
        for values in (*operands, operator.right, operator.neutral, operator.body.results):
            _same_types(operator.left, values)
        if not operator.primitive:
            self.use(operator.neutral)
            bound = set(self.ever_bound)  # One operator may serve several statements.
            self.block(operator.body, operator.left + operator.right)
            self.ever_bound = bound

    def access(self, array: Array, indices: Sequence[Atom], value: Atom) -> None:
        _require(len(indices) == len(array.shape), f"{array} has another rank")
        _require(all(at.dtype == INT64 for at in indices), "an index is not int64")
        _require(value.dtype == array.dtype, f"{array} does not hold {value.dtype}")

    def statement(self, s: Stmt) -> None:
        self.use(list(s.free))
        match s:
            case Op():
                self.op(s)
            case Load():
                self.access(s.array, s.indices, s.result)
            case Store():
                self.access(s.array, s.indices, s.value)
            case Accumulate():
                for array, value in zip(s.arrays, s.values, strict=True):
                    self.access(array, s.indices, value)
                _require(s.operator.commutes, "an accumulation's operator must commute")
                self.operator(s.operator, s.values)
            case Alloc():
                _require(
                    s.fill is None or s.fill.dtype == s.array.dtype, "the fill's dtype differs"
                )
            case View():
                _require(s.array.dtype == s.base.dtype, "a view changes the dtype")
            case Check():
                _require(s.condition.dtype == BOOL, "a condition is not boolean")
            case Scan():
                self.operator(s.operator, s.values, s.results)
            case Sweep():
                _require(len(s.indices) == len(s.extents) > 0, "indices and extents differ")
                self.block(s.body, s.indices, s)
                for fold in s.folds:
                    self.operator(fold.operator, fold.values, fold.results)
            case Loop():
                _require(s.trips or s.condition, "a loop has no end")
                _require(s.condition is None or s.condition in s.carried, "a stray condition")
                self.use(s.initial)
                self.block(s.body, (s.index, *s.carried))
                for values in (s.initial, s.body.results, s.results):
                    _same_types(s.carried, values)
            case If():
                _require(s.condition.dtype == BOOL, "a condition is not boolean")
                for arm in (s.then, s.otherwise):
                    self.block(arm)
                    _same_types(s.results, arm.results)
        self.bind(s.binds)

    def op(self, s: Op) -> None:
        dtype = s.args[-1].dtype
        if s.op == "select":
            _require(s.args[0].dtype == BOOL, "a condition is not boolean")
            _require(s.args[1].dtype == dtype == s.result.dtype, "the choices differ in dtype")
        elif s.op == "bitcast":
            _require(dtype.itemsize == s.result.dtype.itemsize, "a bit cast changes the width")
        elif s.op != "cast":
            record = OPS[s.op]
            _require(all(arg.dtype == dtype for arg in s.args), "the operands differ in dtype")
            _require(dtype.kind in "".join(record.cuda), f"{s.op} is not defined on {dtype}")
            _require(s.result.dtype == (BOOL if record.compares else dtype), "a wrong result dtype")
