"""Which variables have a derivative.

A float is *active* if it depends on an input and a result depends on it. An array is active as a
whole, and for all of its life. Integers and booleans never are.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from arrkernel.autodiff.errors import GradientError
from arrkernel.autodiff.nests import writes
from arrkernel.ir import (
    Accumulate,
    Alloc,
    Array,
    Binder,
    Block,
    If,
    Load,
    Loop,
    Op,
    Operator,
    Scan,
    Stmt,
    Store,
    Sweep,
    Value,
    walk,
)

_STEPS = ("floor", "ceil", "trunc", "rint", "bitcast")
Edges = Mapping[Any, Sequence[Any]]


class Activity:
    def __init__(self, block: Block, inputs: Iterable[Binder], outputs: Iterable[Value]) -> None:
        self._flows: defaultdict[Any, list[Any]] = defaultdict(list)  # With a derivative.
        self._sources: defaultdict[Any, list[Any]] = defaultdict(list)  # The same, backwards.
        self._affects: defaultdict[Any, list[Any]] = defaultdict(list)  # With or without one.
        statements = list(walk(block))
        for s in statements:
            self._connect(s)
        varied, useful = _reach(self._flows, inputs), _reach(self._sources, outputs)
        self.active = {binder for binder in varied & useful if binder.dtype.kind == "f"}
        self._refuse_bit_tricks(statements, varied, useful)

    def __contains__(self, value: Any) -> bool:
        return value in self.active

    def involves(self, s: Stmt) -> bool:
        """Whether a statement defines or writes anything active."""
        return not (self.active.isdisjoint(s.binds) and self.active.isdisjoint(writes(s)))

    def _flow(self, sources: Iterable[Any], target: Any, has_slope: bool = True) -> None:
        for source in sources:
            for binder in (source,) if isinstance(source, Array) else source.variables:
                self._affects[binder].append(target)
                if has_slope and binder.dtype.kind == "f" == target.dtype.kind:
                    self._flows[binder].append(target)
                    self._sources[target].append(binder)

    def _combine(self, operator: Operator, values: Sequence[Any], results: Sequence[Any]) -> None:
        if operator.primitive:
            self._flow(values, results[0])
            return
        parts = zip(operator.left, operator.right, operator.body.results, values, results)
        for left, right, combined, value, result in parts:
            self._flow([value, combined, right], left)
            self._flow([left], right)
            self._flow([left], result)
            if isinstance(result, Array):
                self._flow([result], left)

    def _connect(self, s: Stmt) -> None:
        match s:
            case Op():
                self._flow(s.args, s.result, s.op not in _STEPS)
            case Load():
                self._flow([s.array, *s.indices], s.result)
            case Store():
                self._flow([s.value], s.array)
            case Alloc() if s.fill is not None:
                self._flow([s.fill], s.array)
            case Accumulate():
                self._combine(s.operator, s.values, s.arrays)
            case Scan():
                self._combine(s.operator, s.values, s.results)
            case Sweep():
                for fold in s.folds:
                    self._combine(fold.operator, fold.values, fold.results)
            case Loop():
                for carried, *sources, result in zip(
                    s.carried, s.initial, s.body.results, s.results
                ):
                    self._flow(sources, carried)
                    self._flow([carried], result)
            case If():
                for result, *sources in zip(s.results, s.then.results, s.otherwise.results):
                    self._flow(sources, result)

    def _refuse_bit_tricks(
        self, statements: list[Stmt], varied: set[Any], useful: set[Any]
    ) -> None:
        """A float that passes through its own bits would lose its derivative without a word."""
        casts = [s for s in statements if isinstance(s, Op) and s.op == "bitcast"]
        if starts := [s.result for s in casts if s.args[0] in varied]:
            edges = {
                source: [target for target in found if target.dtype.kind in "iu"]
                for source, found in self._affects.items()
            }
            bits = _reach(edges, starts)
            for s in casts:
                if s.result in useful and s.args[0] in bits:
                    reason = "this works on the bits of a float, which have no derivative"
                    raise GradientError(reason, s.span)


def _reach(edges: Edges, starts: Iterable[Any]) -> set[Any]:
    found = set(starts)
    pending = list(found)
    while pending:
        for following in edges.get(pending.pop(), ()):
            if following not in found:
                found.add(following)
                pending.append(following)
    return found
