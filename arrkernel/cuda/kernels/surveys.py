"""Small questions about statements, and one way to edit them, that all of the generator shares."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from arrkernel.cuda.kernels.sizes import Sizes
from arrkernel.ir import (
    FLOAT32,
    ONE,
    OPS,
    Accumulate,
    Array,
    Atom,
    Binder,
    Block,
    Const,
    Fold,
    If,
    Load,
    Loop,
    Node,
    Op,
    Scan,
    Stmt,
    Store,
    Sweep,
    Var,
    View,
    product,
    walk,
)
from arrkernel.optimise.structure import bodies, with_blocks

MOST_UNROLLED_POINTS = 64
_MOST_UNROLLED_COST = 3000
_ACCESS_COST = 2
_UNKNOWN_TRIPS = 32

Access = Load | Store | Accumulate


@dataclass(frozen=True, eq=False)
class Remembered(Stmt):
    """Values that a thread keeps from one of its points to the next. They start as `initial`, and
    when `position` reaches the last of them, `body` computes them anew from `previous`."""

    results: tuple[Var, ...]
    previous: tuple[Var, ...]
    initial: tuple[Atom, ...]
    position: Atom
    body: Block
    BINDS = ("results",)
    BINDS_INSIDE = ("previous",)


def contains(node: Node, *kinds: type) -> bool:
    return any(isinstance(statement, kinds) for statement in walk(node))


def combinations(sweep: Sweep) -> tuple[Scan | Fold, ...]:
    return *sweep.scans, *sweep.folds


def is_float32_sum(part: Scan | Fold) -> bool:
    return part.operator.primitive == "add" and part.results[0].dtype == FLOAT32


def arrays_of(access: Access) -> tuple[Array, ...]:
    return access.arrays if isinstance(access, Accumulate) else (access.array,)


def accesses(node: Node) -> Iterator[Access]:
    return (s for s in walk(node) if isinstance(s, Load | Store | Accumulate))


def bound_inside(node: Node) -> set[Binder]:
    """All that is bound within a statement or a block, and for what follows it."""
    found: set[Binder] = set()
    for s in walk(node):
        found.update(s.binds)
        if isinstance(s, Sweep):
            found.update(s.indices)
        elif isinstance(s, Loop):
            found.update((s.index, *s.carried))
    return found


def own_sweeps(statements: Iterable[Stmt]) -> Iterator[Sweep]:
    """The sweeps that whoever runs these statements shares out: those in no other sweep."""
    for s in statements:
        if isinstance(s, Sweep):
            yield s
        elif isinstance(s, Loop | If):
            for block in s.blocks:
                yield from own_sweeps(block.body)


def needed(statements: Sequence[Stmt], wanted: Iterable[Binder]) -> tuple[Stmt, ...]:
    """Just the statements that `wanted` is computed by. Effects do not count."""
    live, kept = set(wanted), []
    for statement in reversed(statements):
        if not live.isdisjoint(statement.binds):
            live |= statement.free
            kept.append(statement)
    return tuple(reversed(kept))


def is_unrolled(sweep: Sweep) -> bool:
    """Whether a thread that runs the whole of a sweep does so with no loop."""
    points = product(sweep.extents)
    return (
        isinstance(points, Const)
        and points.value <= MOST_UNROLLED_POINTS
        and points.value * code_size(sweep.body) <= _MOST_UNROLLED_COST
    )


def has_loops(block: Block) -> bool:
    """Whether a thread that runs a block goes round a loop for long."""
    return any(
        any(map(has_loops, s.blocks))
        if isinstance(s, If) or (isinstance(s, Sweep) and is_unrolled(s))
        else isinstance(s, Loop | Sweep)
        for s in block.body
    )


def cost(node: Node, times: Callable[[Loop | Sweep], int]) -> int:
    """Roughly, instructions."""
    if isinstance(node, Op):
        return OPS[node.op].cost
    inside = sum(
        cost(part, times) for part in (node.body if isinstance(node, Block) else node.blocks)
    )
    if isinstance(node, Loop | Sweep):
        return times(node) * (inside + 1)
    return inside + _ACCESS_COST * isinstance(node, Load | Store | Accumulate | Scan)


def code_size(node: Node) -> int:
    def copies(s: Loop | Sweep) -> int:
        return product(s.extents).interval[1] if isinstance(s, Sweep) and is_unrolled(s) else 1

    return cost(node, copies)


def running_time(node: Node, sizes: Sizes) -> int:
    """The instructions that one thread would run."""
    return cost(node, lambda s: likely_repeats(s, sizes))


def edited(statements: Iterable[Stmt], edit: Callable[[Stmt], Iterable[Stmt]]) -> tuple[Stmt, ...]:
    """Replace each statement by what `edit` makes of it, innermost first. Variables stay."""

    return tuple(
        new for s in statements for new in edit(with_bodies(s, lambda body: edited(body, edit)))
    )


def with_bodies(s: Stmt, change: Callable[[tuple[Stmt, ...]], tuple[Stmt, ...]]) -> Stmt:
    return with_blocks(s, [_with_body(block, change(block.body)) for block in bodies(s)])


def _with_body(block: Block, body: tuple[Stmt, ...]) -> Block:
    return block if body == block.body else Block(body, block.results)


def placed(s: Stmt, around: tuple[Stmt, ...] = ()) -> Iterator[tuple[Stmt, tuple[Stmt, ...]]]:
    """Each statement in `s`, with the sweeps, loops and branches that it is in."""
    yield s, around
    for block in bodies(s):
        for inner in block.body:
            yield from placed(inner, (*around, s))


def repeats(s: Stmt) -> Atom | None:
    """The most times that a statement runs its body, if that is known."""
    return product(s.extents) if isinstance(s, Sweep) else s.trips if isinstance(s, Loop) else ONE


def likely_repeats(s: Stmt, sizes: Sizes) -> int:
    if isinstance(s, Sweep):
        return math.prod(map(sizes.estimate, s.extents))
    count = repeats(s)
    return _UNKNOWN_TRIPS if count is None else max(sizes.guess(count), 1)


class Origins:
    """Which allocations and parameters each array variable may point into."""

    def __init__(self, block: Block) -> None:
        self._origins: dict[Array, set[Array]] = {}
        self.shifted: set[Array] = set()  # Variables that may not point at their origin's start.
        flows: list[tuple[object, object]] = []
        for s in walk(block):
            if isinstance(s, Loop):
                flows += [*zip(s.carried, s.initial), *zip(s.carried, s.body.results)]
                flows += zip(s.results, s.carried)
            elif isinstance(s, If):
                flows += [pair for arm in s.blocks for pair in zip(s.results, arm.results)]
            elif isinstance(s, View):
                flows.append((s.array, s.base))
                self.shifted.add(s.array)
        moves = [(a, b) for a, b in flows if isinstance(a, Array) and isinstance(b, Array)]
        self._origins = {target: set() for target, _ in moves}
        self.passed_on = {source for _, source in moves}  # Those that another variable may hold.
        settled = None
        while settled != (settled := (sum(map(len, self._origins.values())), len(self.shifted))):
            for target, source in moves:
                self._origins[target] |= self.of(source)
                if source in self.shifted:
                    self.shifted.add(target)

    def of(self, array: Array) -> set[Array]:
        return self._origins.get(array, {array})
