"""Which values differ between lanes, and how addresses move from one lane to the next.

A value is *uniform* if all active lanes agree on it, and else *varying*. An array is varying if
each lane has its own, as it does of any that is allocated under lanes.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from arrkernel import ir
from arrkernel.ir.values import polynomial


def varying_in(node: ir.Block | ir.Stmt, seeds: Iterable[ir.Binder]) -> set[ir.Binder]:
    """The seeds, and every variable bound by the node or inside it that varies because they do."""
    varying = set(seeds)
    for statement in node.body if isinstance(node, ir.Block) else [node]:
        _visit(statement, varying)
    return varying


def varies(values: Iterable[ir.Value | None], varying: set[ir.Binder]) -> bool:
    return any(isinstance(v, ir.Atom) and not varying.isdisjoint(v.variables) for v in values)


def _visit(s: ir.Stmt, varying: set[ir.Binder]) -> None:
    def enter(block: ir.Block) -> None:
        for statement in block.body:
            _visit(statement, varying)

    match s:
        case ir.Sweep():
            enter(s.body)
            for fold in s.folds:
                if varies(s.extents, varying) or not varying.isdisjoint(fold.free):
                    varying.update(fold.results)
        case ir.If():
            enter(s.then)
            enter(s.otherwise)
            for result, yes, no in zip(s.results, s.then.results, s.otherwise.results):
                if varies((s.condition, yes, no), varying):
                    varying.add(result)
        case ir.Loop():
            is_first = True
            while True:
                diverges = varies((s.trips, s.condition), varying)
                sources = zip(s.carried, s.initial, s.body.results)
                found = {var for var, *flows in sources if diverges or varies(flows, varying)}
                if found <= varying and not is_first:
                    break
                varying |= found
                is_first = False
                enter(s.body)
            varying.update(result for result, var in zip(s.results, s.carried) if var in varying)
        case _:
            if s.binds and (isinstance(s, ir.Alloc) or not varying.isdisjoint(s.free)):
                varying.update(s.binds)


class Pattern(NamedTuple):
    """The offsets of an access are `start + stride * lane + irregular`.

    `start` is uniform once the lane variable in it is taken at its first lane.
    """

    start: ir.Atom
    stride: ir.Atom
    irregular: ir.Atom

    @property
    def step(self) -> int | None:
        """The distance between neighbouring lanes' elements, if that is a constant."""
        is_plain = isinstance(self.stride, ir.Const) and self.irregular == 0
        return self.stride.interval[0] if is_plain else None


def pattern_of(offset: ir.Atom, lane: ir.Var | None, is_varying: Callable[..., bool]) -> Pattern:
    regular, irregular = {}, {}
    for monomial, factor in offset.terms.items():
        moving = [var for var in monomial if is_varying(var)]
        if not moving or (len(moving) == 1 and moving[0] is lane):
            regular[monomial] = factor
        else:
            irregular[monomial] = factor
    start = polynomial(regular) if irregular else offset
    return Pattern(start, start.coefficient(lane) if lane else ir.ZERO, polynomial(irregular))
