"""Splitting off the borders of a sweep, so that its interior needs no tests on the index.

`np.roll` and `np.pad` choose each index by comparing it with an edge. On a CPU that would make
every load a gather. Between the edges the comparisons are constant, and the loads contiguous.
"""

from dataclasses import replace

from arrkernel.ir import (
    INT64,
    ZERO,
    Atom,
    Block,
    Const,
    Op,
    Program,
    Rewriter,
    Stmt,
    Sweep,
    Var,
    apply,
    walk,
)
from arrkernel.ir.values import BOOL
from arrkernel.optimise.clusters import keeps_order, split_off
from arrkernel.optimise.cost import code_size, is_flat, points
from arrkernel.optimise.structure import Restructurer, alias, substitute_statements

_LEAST_POINTS = 2048
_LEAST_EXTENT = 48
_MOST_STATEMENTS = 250

Edges = dict[Stmt, tuple[Atom, bool]]  # For each test: where it flips, and its value from there on.


def split_borders(program: Program) -> Program:
    return _Splitter(program).run()


class _Splitter(Restructurer):
    def statement(self, s: Stmt) -> None:
        if not isinstance(s, Sweep) or not (edges := self.edges(s)):
            self.b.adopt(s)
        elif len(s.indices) == 1:
            self.split(s, edges)
        else:
            (row,), folds = split_off(s, s.indices[:-1])
            assert isinstance(row, Sweep)
            body = self.b.block(lambda: self.split(row, edges))
            indices, extents = s.indices[:-1], s.extents[:-1]
            self.b.adopt(replace(s, indices=indices, extents=extents, body=body, folds=folds))

    def edges(self, s: Sweep) -> Edges:
        is_repeated = self.sweep_depth + self.loop_depth > 0
        is_long = s.extents[-1].estimate() >= _LEAST_EXTENT
        if not is_long or s.segment or not (is_repeated or points(s) >= _LEAST_POINTS):
            return {}
        axis = s.indices[-1]
        found: Edges = {}
        for x in walk(s.body):
            if isinstance(x, Op) and x.op in ("lt", "le") and x.args[0].dtype == INT64:
                slack = x.args[1] - x.args[0] - (x.op == "lt")  # The test is `slack >= 0`.
                slope = slack.coefficient(axis)
                rest = slack - slope * axis
                is_fixed = (
                    s.free.issuperset(rest.variables) and max(map(abs, rest.interval)) < 2**62
                )
                if is_fixed and slope in (1, -1):
                    found[x] = (-rest, True) if slope == 1 else (rest + 1, False)
        is_simple = found and is_flat(s) and not keeps_order(s) and code_size(s) <= _MOST_STATEMENTS
        return found if is_simple else {}

    def split(self, s: Sweep, edges: Edges) -> None:
        (extent,), b = s.extents, self.b
        places = list(dict.fromkeys(place for place, _ in edges.values()))
        lows = [place for place in places if 2 * place.estimate() < extent.estimate()]
        highs = [place for place in places if place not in lows]
        start: Atom = ZERO
        stop = extent
        for place in lows:
            start = b.op("max", start, b.op("min", place, extent))
        for place in highs:
            stop = b.op("min", stop, b.op("max", place, start))
        # For each part, whether it lies past each edge, where that is certain.
        inside = {**dict.fromkeys(lows, True), **dict.fromkeys(highs, False)}
        before = {lows[0]: False} if len(lows) == 1 else {}
        after = {**dict.fromkeys(lows, True), **({highs[0]: True} if len(highs) == 1 else {})}
        parts = (ZERO, start, before), (start, stop, inside), (stop, extent, after)
        totals = [self.part(s, edges, *part) for part in parts]
        for fold, first, second, third in zip(s.folds, *totals):
            total = apply(b, fold.operator, apply(b, fold.operator, first, second), third)
            for result, value in zip(fold.results, total):
                b.adopt(alias(result, value))

    def part(
        self, s: Sweep, edges: Edges, start: Atom, stop: Atom, is_past: dict[Atom, bool]
    ) -> list[tuple[Atom, ...]]:
        def decide(x: Stmt) -> Stmt:
            if isinstance(x, Op) and x in edges and edges[x][0] in is_past:
                place, value = edges[x]
                return alias(x.result, Const(value == is_past[place], BOOL))
            return x

        counter = Var("")
        body = alias(s.indices[0], start + counter), *substitute_statements(s, decide).body.body
        copier = Rewriter(self.b)
        copier.sweep(replace(s, indices=(counter,), extents=(stop - start,), body=Block(body)))
        return [copier.each(fold.results) for fold in s.folds]
