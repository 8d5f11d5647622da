"""Folds that find the best key and its position, such as `argmin`.

Their operator breaks ties by position. But a lane meets its points in order, so it needs only to
ask whether a key is better than its best. In a long search that is seldom so, and worth a branch.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from arrkernel import ir
from arrkernel.cpu import vectors
from arrkernel.cpu.code import BITS, Value, constant, element_of
from arrkernel.cpu.context import Context, Gang
from arrkernel.cpu.folds import Running
from arrkernel.cpu.sharing import definition
from arrkernel.ir.algebra import fits

_STEPS_A_LANE_TO_BRANCH = 32  # Among so many random keys, about one step in eight finds a better.


class Search(NamedTuple):
    operator: ir.Operator  # On a key and a position.
    is_better: ir.Operator  # On keys alone. Its result is whether the right one wins.


def search_of(sweep: ir.Sweep, fold: ir.Fold) -> Search | None:
    operator = fold.operator
    if len(fold.values) != 2 or len(sweep.indices) > 1 or not operator.commutes or operator.free:
        return None
    position, worst = fold.values[1], operator.neutral[0]
    cast = definition(sweep, position, "cast")
    source = cast.args[0] if cast else position
    if source is not sweep.indices[0] or position.dtype.kind != "i":
        return None
    # A key that ties with the neutral one is never stored, so the two must be the same number.
    is_infinite = isinstance(worst, ir.Const) and math.isinf(worst.value)
    is_extreme = is_infinite or worst.dtype.kind != "f"
    if not (is_extreme and fits(source.interval, position.dtype)):
        return None
    ops = [s for s in operator.body.body if isinstance(s, ir.Op)]
    choices = [s for s in ops if s.result in operator.body.results]
    if len(ops) < len(operator.body.body) or len(choices) != 2:
        return None
    wins = choices[0].args[0]
    wanted = {
        (result, "select", (wins, new, old))
        for result, old, new in zip(operator.body.results, operator.left, operator.right)
    }
    ties = [s for s in ops if s.op == "lt" and s.args == (operator.right[1], operator.left[1])]
    rest = tuple(s for s in ops if s not in (*choices, *ties))
    if {(s.result, s.op, s.args) for s in choices} != wanted or not ties:
        return None
    b, known = ir.Builder(), dict.fromkeys([tie.result for tie in ties], ir.FALSE)
    body = b.block(partial(ir.inline, b, ir.Block(rest, (wins,)), known))
    is_better = replace(operator, left=operator.left[:1], right=operator.right[:1], body=body)
    only_compares = all(s.result.dtype == ir.BOOL for s in rest)
    return Search(operator, is_better) if only_compares and not is_better.free else None


class Best(Running):
    """Every lane starts with the worst key at the first position, which is right if none is better.
    Registers are kept apart, and positions are as wide as keys, so that one mask serves both."""

    def __init__(
        self, context: Context, search: Search, lanes: int, begin: Value, end: Value, steps: int
    ) -> None:
        self.context, self.search, code = context, search, context.code
        self.code, self.is_long = code, steps >= _STEPS_A_LANE_TO_BRANCH * lanes > 32
        worst, nowhere = context.atoms(search.operator.neutral)
        self.wide = f"i{max(BITS[worst.element], BITS[nowhere.element])}"
        first = code.select(code.compare("slt", begin, end), begin, code.resize(nowhere, "i64"))
        each = min(lanes, context.machine.vector_bytes * 8 // BITS[self.wide])
        initial = worst, code.resize(first, self.wide)
        self.parts = {
            picks: [code.cell(vectors.part(code, picks, value), each) for value in initial]
            for picks in (range(start, start + each) for start in range(0, lanes, each))
        }

    def absorb(self, values: Sequence[Value], mask: Value | None = None) -> None:
        context, code = self.context, self.code
        key, position = values[0], code.resize(values[1], self.wide)
        wins = {}
        for picks, (best, _) in self.parts.items():
            cut = partial(vectors.part, code, picks)
            with context.changed(gang=Gang(len(picks))):
                (is_better,) = context.apply(self.search.is_better, [best.get()], [cut(key)])
            wins[cut] = vectors.both(code, mask and cut(mask), is_better)
        some = reduce(partial(code.binary, "or"), wins.values())
        with code.when(vectors.any_lane(code, some) if self.is_long else constant(1, "i1"), True):
            for (cut, won), cells in zip(wins.items(), self.parts.values()):
                for cell, value in zip(cells, (key, position)):
                    cell.set(code.select(won, cut(value), cell.get()))

    def totals(self) -> list[Value]:
        columns = zip(*([cell.get() for cell in cells] for cells in self.parts.values()))
        keys, positions = (vectors.concatenate(self.code, column) for column in columns)
        return [keys, self.code.resize(positions, element_of(self.search.operator.left[1].dtype))]
