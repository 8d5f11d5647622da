"""The statements of the IR. One small language serves from the front end to the back ends.

Scalars are in SSA form, and control flow is structured. Arrays are memory: `Alloc` makes some,
`Load` reads an element, and `Store` and `Accumulate` write one. All parallelism is one statement,
the *sweep*, which runs its body at every point of an index space. NumPy's `y = x * 2` is

    y = alloc f32[n]
    sweep i < n:
        y[i] = x[i] * 2

and a row sum is a sweep over rows whose body holds a sweep that folds. Fusion is then the merging
of sweeps, and a temporary that no longer leaves its sweep shrinks to a row or to a scalar.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from arrkernel.errors import Span
from arrkernel.ir.values import Array, Atom, Binder, Value, Var

Indices = tuple[Atom, ...]


@dataclass(frozen=True, eq=False)
class Node:
    """Anything with variables in it. The traversals below follow from the fields alone."""

    BINDS: ClassVar[tuple[str, ...]] = ()  # Fields that bind variables for what follows.
    BINDS_INSIDE: ClassVar[tuple[str, ...]] = ()  # Fields that bind variables for nested blocks.

    @cached_property
    def binds(self) -> tuple[Binder, ...]:
        """The variables that later statements can see."""
        return tuple(_leaves([getattr(self, name) for name in self.BINDS]))

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        """The blocks directly inside, operators' bodies included."""
        found: list[Block] = []
        for part in _leaves(self._fields()):
            if isinstance(part, Node):
                found += [part] if isinstance(part, Block) else part.blocks
        return tuple(found)

    @cached_property
    def free(self) -> frozenset[Binder]:
        """The variables used here and bound elsewhere. An array's sizes and strides count."""
        used: set[Binder] = set()
        for part in _leaves(self._fields()):
            used.update(part.free if isinstance(part, Node) else variables_of(part))
        inner = _leaves([getattr(self, name) for name in self.BINDS_INSIDE])
        return frozenset(used.difference(self.binds, inner, self.bound_in_body()))

    def _fields(self) -> list[Any]:
        return [getattr(self, name) for name in self.__dataclass_fields__ if name.islower()]

    def bound_in_body(self) -> Sequence[Binder]:
        return ()


@dataclass(frozen=True, eq=False)
class Stmt(Node):
    span: Span | None = field(default=None, kw_only=True)


@dataclass(frozen=True, eq=False)
class Block(Node):
    body: tuple[Stmt, ...]
    results: tuple[Value, ...] = ()

    def bound_in_body(self) -> Sequence[Binder]:
        return [binder for statement in self.body for binder in statement.binds]


@dataclass(frozen=True, eq=False)
class Operator(Node):
    """An associative operator on tuples of scalars. It may read, but not write, what surrounds it.

    It always has a neutral element: one that lacks it gets an extra "valid" flag. `primitive`
    names the scalar op when the body is just that op on one value.
    """

    left: tuple[Var, ...]
    right: tuple[Var, ...]
    body: Block
    neutral: tuple[Atom, ...]
    commutes: bool
    primitive: str | None = None
    BINDS_INSIDE = ("left", "right")


@dataclass(frozen=True, eq=False)
class Op(Stmt):
    """A scalar op of `ops.OPS`."""

    result: Var
    op: str
    args: tuple[Atom, ...]
    BINDS = ("result",)


@dataclass(frozen=True, eq=False)
class Alloc(Stmt):
    """Fresh memory, dense in some order of its axes, and undefined unless there is a `fill`."""

    array: Array
    fill: Atom | None = None
    BINDS = ("array",)


@dataclass(frozen=True, eq=False)
class View(Stmt):
    """`array` points `offset` elements past `base`'s pointer, with a shape and strides of its own.

    Slicing needs no statement: it is arithmetic on the indices of loads and stores. A view is only
    for passing part of an array through a loop or a branch, or out of the program.
    """

    array: Array
    base: Array
    offset: Atom
    BINDS = ("array",)


@dataclass(frozen=True, eq=False)
class Load(Stmt):
    """Read an element. Every access is in bounds: by construction, or thanks to a check that
    precedes it in its own block or in an enclosing one (never one inside an earlier sweep)."""

    result: Var
    array: Array
    indices: Indices
    BINDS = ("result",)


@dataclass(frozen=True, eq=False)
class Store(Stmt):
    """Write an element. If `contested`, several points of the enclosing sweeps may write the same
    element, and the last one wins: a scatter."""

    array: Array
    indices: Indices
    value: Atom
    contested: bool = False


@dataclass(frozen=True, eq=False)
class Accumulate(Stmt):
    """Combine `values` into one element of each array, by a commutative operator: a histogram.

    Any number of points may update an element. A sweep whose points share an array in this way
    does nothing else with that array.
    """

    arrays: tuple[Array, ...]
    indices: Indices
    operator: Operator
    values: tuple[Atom, ...]


@dataclass(frozen=True, eq=False)
class Check(Stmt):
    """Abandon the whole program unless `condition` holds. No pass may drop or narrow a check, but
    one may move it earlier: which check fails first does not matter.

    A check with a `guess` guards a speculation, and that guess is not made again once it fails.
    """

    condition: Atom
    reason: str
    guess: str | None = None


@dataclass(frozen=True, eq=False)
class Scan(Stmt):
    """`values` combined over the points of the enclosing sweep, up to and including this one.

    It stands directly in a sweep's body, whose rest may use the results, in further scans too.
    """

    results: tuple[Var, ...]
    operator: Operator
    values: tuple[Atom, ...]
    BINDS = ("results",)


@dataclass(frozen=True, eq=False)
class Fold(Node):
    """`values`, which the sweep's body defines, combined over all its points."""

    results: tuple[Var, ...]
    operator: Operator
    values: tuple[Atom, ...]
    span: Span | None = field(default=None, kw_only=True)
    BINDS = ("results",)


@dataclass(frozen=True, eq=False)
class Segment(Node):
    """A promise about a ragged sweep: over the points of the sweep around it, the ranges
    `start .. start + extent` lie end to end, in order, and cover `0 .. total`."""

    start: Atom
    total: Atom


@dataclass(frozen=True, eq=False)
class Sweep(Stmt):
    """Run `body` at every point of an index space, with the effect of doing so in row-major order.

    Points are independent but for folds, scans, accumulations and contested stores, so a back end
    may run them in parallel and regroup their operators. Extents are never negative.
    """

    indices: tuple[Var, ...]
    extents: tuple[Atom, ...]
    body: Block
    folds: tuple[Fold, ...] = ()
    segment: Segment | None = None
    BINDS_INSIDE = ("indices",)

    @cached_property
    def binds(self) -> tuple[Binder, ...]:
        return tuple(result for fold in self.folds for result in fold.results)

    @cached_property
    def scans(self) -> tuple[Scan, ...]:
        return tuple(statement for statement in self.body.body if isinstance(statement, Scan))

    def bound_in_body(self) -> Sequence[Binder]:
        return self.body.bound_in_body()


@dataclass(frozen=True, eq=False)
class Loop(Stmt):
    """A sequential loop. It stops after `trips` trips, if given, or when `condition`, one of the
    `carried` variables, is false before a trip. The body's results are the next trip's `carried`.

    A carried array is a pointer: nothing is copied. If its sizes or strides change, they are
    carried too, and its type mentions those variables. The same goes for results, and for `If`.
    """

    index: Var
    trips: Atom | None
    carried: tuple[Binder, ...]
    initial: tuple[Value, ...]
    body: Block
    results: tuple[Binder, ...]
    condition: Var | None = None
    BINDS = ("results",)
    BINDS_INSIDE = ("index", "carried")


@dataclass(frozen=True, eq=False)
class If(Stmt):
    condition: Atom
    then: Block
    otherwise: Block
    results: tuple[Binder, ...] = ()
    BINDS = ("results",)


@dataclass(frozen=True, eq=False)
class Program(Node):
    """A compiled region. Sizes and strides that are not constant are scalar parameters. Array
    parameters share no memory, but for the pairs in `overlaps`, which may."""

    name: str
    params: tuple[Binder, ...]
    body: Block
    overlaps: frozenset[frozenset[Array]] = frozenset()
    BINDS_INSIDE = ("params",)


def walk(node: Node) -> Iterator[Stmt]:
    """Every statement in a node, itself included, each before those inside it."""
    if isinstance(node, Stmt):
        yield node
    for part in node.body if isinstance(node, Block) else node.blocks:
        yield from walk(part)


def variables_of(value: Value) -> tuple[Binder, ...]:
    if isinstance(value, Array):
        return value, *(var for atom in value.shape + value.strides for var in atom.variables)
    return value.variables


def _leaves(parts: Sequence[Any]) -> Iterator[Any]:
    for part in parts:
        if isinstance(part, tuple):
            yield from part
        elif isinstance(part, (Atom, Array, Node)):
            yield part
