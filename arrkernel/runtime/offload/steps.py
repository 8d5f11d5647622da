"""The statements that a host program has besides the IR's own. It has no sweeps."""

from collections.abc import Sequence
from dataclasses import dataclass

from arrkernel.ir import Array, Binder, Block, Stmt, Var, variables_of


@dataclass(frozen=True, eq=False)
class KernelCall(Stmt):
    """Run `body` on the device. `main` is the position of the sweep that the grid shares."""

    body: Block
    main: int | None


@dataclass(frozen=True, eq=False)
class CpuCall(Stmt):
    """Run `body` as native code on the host."""

    body: Block
    results: tuple[Binder, ...]
    BINDS = ("results",)


@dataclass(frozen=True, eq=False)
class Fetch(Stmt):
    """Wait for the device, and read scalars that kernels left in their slots."""

    results: tuple[Var, ...]
    slots: tuple[Array, ...]
    BINDS = ("results",)


@dataclass(frozen=True, eq=False)
class Together(Stmt):
    """Small work that must share one kernel, because it passes pointers along."""

    body: Block
    results: tuple[Var, ...]
    BINDS = ("results",)


def last_uses(body: Sequence[Stmt], results: Sequence[object]) -> dict[Binder, int]:
    """The position of the last statement that uses each variable. Results come after them all."""
    last = {binder: position for position, s in enumerate(body) for binder in s.free}
    for result in results:
        last.update(dict.fromkeys(variables_of(result), len(body)))  # type: ignore[arg-type]
    return last
