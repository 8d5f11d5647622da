"""What the executor asks of the kernel generator, and what it gets back.

The executor cuts a program into *tasks*. A task is a small program of its own with no results: all
that leaves it, reduction results included, is stored into its array parameters. The generator turns
a task into a *plan*: one launch, or a few, with the host arithmetic and the scratch that they need.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from arrkernel.errors import Span
from arrkernel.ir import TRUE, ZERO, Array, Atom, Check, Program, Stmt, Sweep, Var


@dataclass(frozen=True)
class Task:
    """Work for the device. It has one of two forms.

    With `main`, the body is a prologue, that sweep, and an epilogue. The prologue has no sweeps,
    loops or stores, and reads nothing that `main` writes, so every thread may run it. The epilogue
    runs once, after all of `main`, unless a check has failed. It sees the folds' results and all
    that was stored, and may be any small work. Either may be empty. Whatever the extents, array
    types and segment totals in `main` use from outside `main` is a scalar parameter.

    With no `main`, the body is any small work, loops of many steps included, for a single block.

    Array parameters are pointers to their first elements. Those in `aligned` are multiples of 16.
    `values` has the int64 parameters of the run that the plan is made for; those that it lacks
    are taken to be typical.
    """

    program: Program
    main: Sweep | None
    aligned: frozenset[Array]
    values: Mapping[Var, int] = field(default_factory=dict)


class Word(enum.Enum):
    """An `int*` that the executor provides."""

    # Zero at first. A failed check stores 1 + its position in `Plan.checks`; any one may win.
    STATUS = "status"
    # Host memory, so slow to read. Long loops poll it now and then, and stop if it is not zero.
    INTERRUPT = "interrupt"


@dataclass(frozen=True)
class KernelLaunch:
    """`source` defines `extern "C" __global__ void name(...)`, with a parameter an argument.

    An atom is passed by value, in whatever width the parameter has. The launch is skipped if its
    grid has no blocks.
    """

    name: str
    source: str
    arguments: tuple[Atom | Array | Word, ...]
    grid: tuple[Atom, Atom, Atom]
    block: tuple[int, int, int]
    shared: Atom = ZERO  # Dynamic shared memory, in bytes.
    version: str = ""  # "Its name in docs/kernels.md: how the work is spread, and why."
    source_spans: Mapping[int, Span] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    """`setup` runs on the host first: `Op`s on scalar parameters, and `Alloc`s of scratch.

    Scratch with no fill holds garbage. Scratch with a fill, which must be zero, is kept from run to
    run, so the launches must leave it ready for the next, unless a check fails or they are
    interrupted. When one such array is replaced, all of the plan's must be.
    Once a check has failed, the plan's later launches are not made.

    A plan counts on things that were true of its task's `values`: that indices fit 32 bits, that a
    row fits in registers. `holds` is whether they still are, and if not the task needs another
    plan. `guards` are the `Op`s that compute it, and run after those of `setup`.
    """

    launches: tuple[KernelLaunch, ...]
    setup: tuple[Stmt, ...] = ()
    checks: tuple[Check, ...] = ()
    guards: tuple[Stmt, ...] = ()
    holds: Atom = TRUE
