"""What a back end makes of an optimised program, and what it says about running it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from arrkernel.errors import Span
from arrkernel.ir import Stmt


@dataclass
class Launch:
    """One kernel launch, or one call of CPU code."""

    name: str
    target: str
    source: str
    seconds: float
    counters: Any = None  # On the simulator, its `Counters`.
    # The rest is for the notebook view.
    completion: Any = field(default=None, repr=False, compare=False)  # The simulator's details.
    statements: tuple[Stmt, ...] = field(default=(), repr=False)  # The IR that it runs.
    source_spans: Mapping[int, Span] = field(default_factory=dict, repr=False)  # By 1-based line.
    grid: tuple[int, int, int] | None = None
    block: tuple[int, int, int] | None = None
    shared: int = 0
    version: str = ""  # How the work is spread over threads, and why.


@dataclass
class Copy:
    """One transfer between the host and a device."""

    name: str
    to_device: bool
    nbytes: int
    seconds: float


class Executable(Protocol):
    """A program, ready to run.

    `run` takes one argument for each parameter: a Python or NumPy scalar, or an array whose layout
    the caller has checked, so that only its pointer matters. It returns a tuple with a NumPy scalar
    for each scalar result, and for each array result an array with the shape and strides of its
    type, which shares memory with the arguments and other results just as in the IR.

    It raises `ir.CheckFailed`, and then only `ir.params_at_risk` may have been written. It also
    raises `KeyboardInterrupt` and `MemoryError`. Several threads may call it at once.
    """

    @property
    def run(self) -> Callable[..., tuple[Any, ...]]: ...

    def events(self) -> list[Launch | Copy]:
        """What the latest `run` did, in order. Built only when asked for, to keep calls cheap."""
