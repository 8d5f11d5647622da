"""Questions about statements that every step of differentiation asks.

Answers come in program order, never in a set's, so that one function always gives one program.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from arrkernel.ir import (
    Accumulate,
    Array,
    Atom,
    Block,
    Const,
    If,
    Load,
    Loop,
    Node,
    Stmt,
    Store,
    Sweep,
    Var,
    View,
    walk,
)


class Write(NamedTuple):
    statement: Store | Accumulate
    around: tuple[Stmt, ...]  # The statements that enclose it, outermost first.

    @property
    def extents(self) -> dict[Var, Atom]:
        return {var: extent for s in self.around for var, extent in counters(s)}


def bodies(s: Stmt) -> tuple[Block, ...]:
    """A statement's blocks, other than its operators'."""
    if isinstance(s, If):
        return s.then, s.otherwise
    return (s.body,) if isinstance(s, Sweep | Loop) else ()


def with_bodies(s: Stmt, blocks: Sequence[Block]) -> Stmt:
    if isinstance(s, If):
        return replace(s, then=blocks[0], otherwise=blocks[1])
    return replace(s, body=blocks[0]) if isinstance(s, Sweep | Loop) else s


def edited(block: Block, change: Callable[[Stmt], Sequence[Stmt] | None]) -> Block:
    """A block with the same variables, in which `change` has replaced some statements. Where it
    gives None, the statement stays, and is edited inside."""
    body: list[Stmt] = []
    for s in block.body:
        changed = change(s)
        body += [edited_inside(s, change)] if changed is None else changed
    return block if tuple(body) == block.body else Block(tuple(body), block.results)


def edited_inside(s: Stmt, change: Callable[[Stmt], Sequence[Stmt] | None]) -> Stmt:
    blocks = tuple(edited(block, change) for block in bodies(s))
    return s if blocks == bodies(s) else with_bodies(s, blocks)


def counters(s: Stmt) -> list[tuple[Var, Atom]]:
    if isinstance(s, Sweep):
        return list(zip(s.indices, s.extents))
    return [(s.index, s.trips)] if isinstance(s, Loop) and s.trips is not None else []


def trips_of(s: Stmt) -> int:
    """Roughly how often a statement runs its body."""
    return math.prod(extent.estimate(unknown=8) for _, extent in counters(s))


def writes(s: Stmt) -> dict[Array, list[Write]]:
    """The writes of a statement to arrays from outside it."""
    if "outer_writes" not in s.__dict__:
        found: dict[Array, list[Write]] = {}
        if isinstance(s, Store | Accumulate):
            found = {array: [Write(s, ())] for array in targets(s)}
        for inner in (inner for block in bodies(s) for inner in block.body):
            for array, each in writes(inner).items():
                if array in s.free:
                    found.setdefault(array, []).extend(Write(w, (s, *a)) for w, a in each)
        s.__dict__["outer_writes"] = found
    return s.__dict__["outer_writes"]


def targets(s: Store | Accumulate) -> tuple[Array, ...]:
    return (s.array,) if isinstance(s, Store) else s.arrays


def loads(node: Node) -> dict[Array, None]:
    """The arrays from outside that a node loads from. An accumulation does not count."""
    if "outer_loads" not in node.__dict__:
        found = (s.array for s in walk(node) if isinstance(s, Load) and s.array in node.free)
        node.__dict__["outer_loads"] = dict.fromkeys(found)
    return node.__dict__["outer_loads"]


def consulted(s: Stmt) -> list[Array]:
    """The arrays from outside whose elements matter to a statement, or to its reverse."""
    combined = [
        array
        for array, found in writes(s).items()
        if any(isinstance(w.statement, Accumulate) and not is_sum(w.statement) for w in found)
    ]
    return [*loads(s), *combined]


def free_scalars(node: Node) -> list[Var]:
    return sorted((v for v in node.free if isinstance(v, Var)), key=lambda var: var.serial)


def is_known_outside(s: Stmt, *atoms: Atom) -> bool:
    return all(s.free.issuperset(atom.variables) for atom in atoms)


def is_sum(s: Stmt) -> bool:
    return isinstance(s, Accumulate) and s.operator.primitive == "add"


def never_meet(found: Sequence[Write]) -> bool:
    """Whether these writes differ in their constant indices, like a complex number's two parts."""
    columns = zip(*(write.statement.indices for write in found))
    constant = [column for column in columns if all(isinstance(at, Const) for at in column)]
    return len(found) == 1 or len(set(zip(*constant))) == len(found)


def passes_pointers(s: Stmt) -> bool:
    is_control = isinstance(s, Loop | If) and any(isinstance(r, Array) for r in s.binds)
    return is_control or isinstance(s, View)


def pointer_sources(s: Stmt) -> Iterator[Array]:
    """The arrays whose pointers a statement itself passes on."""
    first = (s.base,) if isinstance(s, View) else s.initial if isinstance(s, Loop) else ()
    for value in (*first, *(result for block in bodies(s) for result in block.results)):
        if isinstance(value, Array):
            yield value
