"""What statements do to memory, and the one query for which arrays may overlap."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from arrkernel.ir.nodes import (
    Accumulate,
    Block,
    Check,
    If,
    Load,
    Loop,
    Node,
    Program,
    Stmt,
    Store,
    View,
)
from arrkernel.ir.values import Array, Value


@dataclass(frozen=True, slots=True)
class Effects:
    """The arrays read and written, by the names used, arrays bound inside included. An
    accumulation does both. `checks` is whether the program can be abandoned here."""

    reads: frozenset[Array] = frozenset()
    writes: frozenset[Array] = frozenset()
    checks: bool = False


_PURE = Effects()


def effects(node: Node) -> Effects:
    cached = node.__dict__.get("effects")
    if cached is None:
        cached = node.__dict__["effects"] = _find_effects(node)
    return cached


def _find_effects(node: Node) -> Effects:
    match node:
        case Load():
            return Effects(reads=frozenset([node.array]))
        case Store():
            return Effects(writes=frozenset([node.array]))
        case Check():
            return Effects(checks=True)
    parts = [effects(part) for part in (node.body if isinstance(node, Block) else node.blocks)]
    if isinstance(node, Accumulate):
        parts.append(Effects(frozenset(node.arrays), frozenset(node.arrays)))
    if not parts:
        return _PURE
    return Effects(
        frozenset().union(*(part.reads for part in parts)),
        frozenset().union(*(part.writes for part in parts)),
        any(part.checks for part in parts),
    )


class Aliases:
    """Which array variables may point into the same memory. Where unsure, they may.

    The relation is kept by pairs, so that buffers that a loop swaps are still known to differ, and
    what a trip allocates is known to differ from what the last trip handed on.
    """

    def __init__(self, node: Node) -> None:
        self._partners: defaultdict[Array, set[Array]] = defaultdict(set)
        if isinstance(node, Program):
            for pair in node.overlaps:
                self._link(*pair)
        for block in [node] if isinstance(node, Block) else node.blocks:
            self._visit_block(block)

    def overlap(self, first: Array, second: Array) -> bool:
        return first is second or second in self._partners.get(first, ())

    def is_alone(self, array: Array) -> bool:
        """Whether no other variable reaches its memory while it is in scope. It may still be a
        result of its block."""
        return not self._partners.get(array)

    def closure(self, arrays: Iterable[Array]) -> set[Array]:
        """The arrays, and all that may overlap one of them."""
        found = set(arrays)
        return found.union(*(self._partners.get(array, ()) for array in found))

    def _link(self, first: Array, second: Array) -> bool:
        if self.overlap(first, second):
            return False
        self._partners[first].add(second)
        self._partners[second].add(first)
        return True

    def _visit_block(self, block: Block) -> None:
        for statement in block.body:
            self._visit(statement)

    def _visit(self, statement: Stmt) -> None:
        if isinstance(statement, View):
            self._assign([statement.array], [statement.base], set())
        elif isinstance(statement, Loop):
            self._assign(statement.carried, statement.initial, set())
            inside = {*statement.carried, *statement.body.bound_in_body()}
            self._visit_block(statement.body)
            while self._assign(statement.carried, statement.body.results, inside):
                self._visit_block(statement.body)
            self._assign(statement.results, statement.carried, set())
        else:
            for block in statement.blocks:
                self._visit_block(block)
                if isinstance(statement, If):
                    self._assign(statement.results, block.results, set())

    def _assign(self, targets: Sequence[Any], sources: Sequence[Value], stale: set[Any]) -> bool:
        """Record a parallel assignment, after which the `stale` variables mean something else."""
        pairs = [(new, old) for new, old in zip(targets, sources) if isinstance(old, Array)]
        links = [(new, other) for new, old in pairs for other in self.closure([old]) - stale]
        links += [(a, b) for a, x in pairs for b, y in pairs if self.overlap(x, y)]
        return sum(self._link(*link) for link in links) > 0


def written_params(program: Program) -> set[Array]:
    """The array parameters through which the program may write."""
    direct = effects(program).writes
    derived = Aliases(program).closure(direct.difference(program.params))
    return {p for p in program.params if isinstance(p, Array) and (p in direct or p in derived)}


def params_at_risk(program: Program) -> set[Array]:
    """The parameters that may have been written when a check fails, and so need a snapshot."""
    body = program.body.body
    last = max((n for n, statement in enumerate(body) if effects(statement).checks), default=-1)
    return written_params(Program(program.name, program.params, Block(body[: last + 1])))
