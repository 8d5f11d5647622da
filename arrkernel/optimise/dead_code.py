"""Removing what no result, check or write to an input depends on.

One graph holds every dependence: a variable needs its statement, a statement needs its operands
and the statement around it, and an array's *contents* need every store that may reach them.
Whatever the roots cannot reach is dead, cycles through loops included.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from arrkernel.ir import (
    Accumulate,
    Aliases,
    Array,
    Block,
    Check,
    If,
    Load,
    Loop,
    Operator,
    Program,
    Scan,
    Stmt,
    Store,
    Sweep,
    Value,
    View,
    variables_of,
)
from arrkernel.optimise.structure import with_blocks

_ROOT = "root"


def remove_dead_code(program: Program) -> Program:
    graph = _Graph(program)
    body = _Pruner(graph.reachable()).block(program.body)
    return program if body is program.body else replace(program, body=body)


class _Graph:
    def __init__(self, program: Program) -> None:
        self.aliases = Aliases(program)
        self.needs: defaultdict[Any, list[Any]] = defaultdict(list)
        self.use(_ROOT, program.body.results)
        self.needs[_ROOT] += [
            ("contents", value)
            for value in (*program.params, *program.body.results)
            if isinstance(value, Array)
        ]
        self.block(program.body, _ROOT)

    def reachable(self) -> set[Any]:
        live, pending = {_ROOT}, [_ROOT]
        while pending:
            for node in self.needs.get(pending.pop(), ()):
                if node not in live:
                    live.add(node)
                    pending.append(node)
        return live

    def use(self, node: Any, values: Iterable[Value | None]) -> None:
        needs = self.needs[node]
        for value in values:
            if value is not None:
                needs += variables_of(value)

    def block(self, block: Block, parent: Any) -> None:
        for s in block.body:
            self.needs[s].append(parent)
            self.statement(s)

    def operator(self, operator: Operator, user: Any) -> None:
        if not operator.primitive:
            self.use(user, operator.neutral + operator.body.results)
            self.block(operator.body, user)

    def write(self, s: Stmt, arrays: Iterable[Array]) -> None:
        for array in self.aliases.closure(arrays):
            self.needs["contents", array].append(s)

    def pass_on(self, target: Value, sources: Iterable[Value]) -> None:
        """Aliases alone would miss an array that one trip makes for the next."""
        if isinstance(target, Array):
            self.needs["contents", target] += [("contents", source) for source in sources]

    def statement(self, s: Stmt) -> None:
        needs = self.needs
        for binder in s.binds:
            needs[binder].append(s)
        match s:
            case Sweep():
                self.use(s, s.extents)
                needs[s] += s.segment.free if s.segment else ()
                self.block(s.body, s)
                for fold in s.folds:
                    for folded in fold.results:
                        needs[folded].append(fold)
                    needs[fold].append(s)
                    self.use(fold, fold.values)
                    self.operator(fold.operator, fold)
            case Loop():
                self.use(s, [s.trips, s.condition])
                self.block(s.body, s)
                for carried, *sources, result in zip(
                    s.carried, s.initial, s.body.results, s.results
                ):
                    self.use(carried, [*sources, result])
                    self.use(result, [carried])
                    self.pass_on(carried, sources)
                    self.pass_on(result, [carried])
                if s.trips is None:  # It may never end, and that shows.
                    needs[_ROOT].append(s)
            case If():
                self.use(s, [s.condition])
                self.block(s.then, s)
                self.block(s.otherwise, s)
                for result, *sources in zip(s.results, s.then.results, s.otherwise.results):
                    self.use(result, [result, *sources])
                    self.pass_on(result, sources)
            case Scan():
                self.use(s, s.values)
                self.operator(s.operator, s)
            case Accumulate():
                self.use(s, s.arrays + s.indices + s.values)
                self.operator(s.operator, s)
                self.write(s, s.arrays)
                needs[s] += [("contents", array) for array in s.arrays]
            case _:
                needs[s] += s.free
                if isinstance(s, Load):
                    needs[s].append(("contents", s.array))
                elif isinstance(s, Store):
                    self.write(s, [s.array])
                elif isinstance(s, View):
                    self.pass_on(s.array, [s.base])
                elif isinstance(s, Check):
                    needs[_ROOT].append(s)


class _Pruner:
    def __init__(self, live: set[Any]) -> None:
        self.live = live

    def block(self, block: Block, kept: Sequence[bool] | None = None) -> Block:
        body = tuple([self.statement(s) for s in block.body if s in self.live])
        results = block.results if kept is None else _only(block.results, kept)
        is_whole = body == block.body and len(results) == len(block.results)
        return block if is_whole else Block(body, results)

    def combiner(self, node: Any) -> Any:
        if node.operator.primitive:
            return node
        body = self.block(node.operator.body)
        if body is node.operator.body:
            return node
        return replace(node, operator=replace(node.operator, body=body))

    def statement(self, s: Stmt) -> Stmt:
        match s:
            case Sweep():
                folds = tuple(self.combiner(fold) for fold in s.folds if fold in self.live)
                s = s if folds == s.folds else replace(s, folds=folds)
                return with_blocks(s, [self.block(s.body)])
            case Loop():
                kept = [var in self.live for var in s.carried]
                if not all(kept):
                    carried, initial = _only(s.carried, kept), _only(s.initial, kept)
                    s = replace(s, carried=carried, initial=initial, results=_only(s.results, kept))
                return with_blocks(s, [self.block(s.body, kept)])
            case If():
                kept = [var in self.live for var in s.results]
                s = s if all(kept) else replace(s, results=_only(s.results, kept))
                return with_blocks(s, [self.block(s.then, kept), self.block(s.otherwise, kept)])
            case Scan() | Accumulate():
                return self.combiner(s)
        return s


def _only(values: Sequence[Any], kept: Sequence[bool]) -> tuple[Any, ...]:
    return tuple(value for value, is_kept in zip(values, kept) if is_kept)
