"""What the host asks of the kernel generator, and what it gets: one `KernelPlan` for one `Work`.

A plan is made for the sizes and addresses of one launch, and serves every later launch that its
`geometry` accepts. So a kernel can count on 32-bit indices, aligned rows or a row that fits in
registers, and there is another plan for the rare launch where that is not so.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum

from arrkernel.cuda.device import Dim3
from arrkernel.errors import CompileError, Span
from arrkernel.ir import Aliases, Array, Binder, Check, Stmt, Sweep, Var

# The value of each int64 scalar that the host holds, and the device address of each array.
Values = Mapping[Binder, int]

INTERRUPTED = -1


class NoKernel(CompileError):
    """The work cannot be one kernel: it allocates memory whose size the host cannot bound."""


@dataclass(frozen=True)
class Work:
    """Consecutive statements to run as one kernel.

    Every thread repeats the `prologue`, which has no sweep, allocation or write, and reads nothing
    that `sweep` writes. The grid shares `sweep`, whose extents the host knows. Then one block runs
    the `epilogue`, which may be anything. With no sweep, the kernel is that one block.

    `stored` are the free scalars that are in device memory; the host passes the others by value.
    `outputs` are the variables that are bound here and needed later. The kernel writes a scalar to
    device memory. An array must come from an `Alloc` directly in the epilogue: the host allocates
    it, and the kernel fills it. `aliases` are those of the whole program.
    """

    prologue: tuple[Stmt, ...]
    sweep: Sweep | None
    epilogue: tuple[Stmt, ...]
    aliases: Aliases
    stored: frozenset[Var] = frozenset()
    outputs: tuple[Binder, ...] = ()

    @property
    def statements(self) -> tuple[Stmt, ...]:
        return (*self.prologue, *([self.sweep] if self.sweep else []), *self.epilogue)


@dataclass(frozen=True)
class Stored:
    """The address of a scalar in device memory: one of `Work.stored` or of `Work.outputs`."""

    var: Var


@dataclass(frozen=True, eq=False)
class Scratch:
    """The address of memory for the kernel's own use, of the size that `Geometry` gives.

    If `zeroed`, it is all zeros before the plan's first launch, and then belongs to that plan: the
    kernel leaves it ready for its next launch, even if a check fails. When it has to grow, or a
    launch was cut short, replace all of the plan's zeroed scratch together.
    """

    name: str
    zeroed: bool


class Word(Enum):
    """The address of an int32."""

    # Zero before the launch. The kernel sets it to `n + 1` if `checks[n]` fails, or to INTERRUPTED.
    # What the kernel wrote is then undefined, so no kernel that reads it may be launched.
    STATUS = "status"
    INTERRUPT = "interrupt"  # The device's signal word. Long loops stop once it is not zero.


# An array is passed as its address and a scalar by value, with the width of its dtype.
Argument = Array | Var | Stored | Scratch | Word


@dataclass(frozen=True)
class Geometry:
    """`scratch` has the bytes of each `Scratch` among the arguments, in their order."""

    grid: Dim3
    block: Dim3
    shared: int
    scratch: tuple[int, ...]


@dataclass(frozen=True)
class KernelPlan:
    """`geometry` gives None for values that the kernel was not made for: make another plan."""

    name: str
    source: str
    arguments: tuple[Argument, ...]
    geometry: Callable[[Values], Geometry | None]
    checks: tuple[Check, ...]
    source_spans: Mapping[int, Span]  # By 1-based line of the source.
    version: str  # A word for how the work is spread over threads, as in docs/kernels.md.
    reason: str  # The same as a sentence, with why.
