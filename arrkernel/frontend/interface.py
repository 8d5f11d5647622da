"""What goes into the partial evaluator, and what comes out.

A *specialisation* is a program for one region or call, under the facts that held when it was made.
Its *entry* is generated Python: it tests those facts (the *guards*), passes the live arrays and
numbers to the compiled program, and turns the results back into Python values.
"""

import ast
import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from arrkernel.errors import CompileError, Span
from arrkernel.ir import Program


class Marker(enum.Enum):
    MISS = "miss"
    UNBOUND = "unbound"


MISS = Marker.MISS  # What an entry returns, having done nothing, when a guard fails.
UNBOUND = Marker.UNBOUND  # The value of a local variable that has none.
RETURNED = "<return>"  # Among a region's locals, it takes the value of a `return` statement.

Borrow = Callable[[Any], Any]  # Makes a device array over another library's GPU array.


@dataclass(frozen=True, eq=False)
class Region:
    """A run of statements. Its entry is `entry(namespace, *values of the locals)`.

    The entry returns the new values of all the `locals`, as a tuple. Every other name is a global:
    the entry reads it from the namespace or the builtins, and binds or deletes it in the namespace.
    Names outside `wanted`, if that is given, keep the values that they had before.
    """

    body: Sequence[ast.stmt]
    file: str
    lines: Sequence[str]  # The text of the file: `lines[node.lineno - 1]`.
    locals: tuple[str, ...] = ()
    wanted: frozenset[str] | None = None
    name: str = "cell"
    caller: Span | None = None
    labels: Mapping[str, str] = field(default_factory=dict)  # For temporaries that pin a variable.


@dataclass
class History:
    """What earlier specialisations of the same code have taught. The evaluator keeps `seen`."""

    wrong_guesses: set[str] = field(default_factory=set)  # The `guess` of each failed check.
    seen: dict[str, Any] = field(default_factory=dict)  # Sizes and strides, by where they were.


@dataclass(frozen=True)
class Specialisation:
    """`link(run)` makes the entry, given `run` as an `Executable` of the program has it.

    The entry lets `run`'s exceptions through, and has then bound nothing.
    """

    program: Program
    link: Callable[[Callable[..., tuple[Any, ...]]], Callable[..., Any]]
    source: str  # Of the entry.
    on_device: bool = False  # Whether an input is a device array.
    differentiated: bool = False  # Whether the program holds a derivative.
    frugal_length: int | None = None  # If so, the region had better end after so many statements.
    overwritten: tuple[str, ...] = ()  # The globals that it certainly assigns, and never reads.


class Unsupported(CompileError):
    """A piece of code cannot be compiled, given the values that it met.

    `path` has the statements and expressions that were being evaluated, from a statement of the
    region or function down to the culprit, and stops at a call. If the culprit is inside the
    function called there, `inner` is the rest of the story, and its `function` is that function
    (None if the region itself defines it). The span is always the innermost one.

    The evaluator has looked at nothing past the culprit, so a failure costs only the code before
    it. `applies` takes an entry's arguments, and tells whether they would fail in the same way.
    """

    def __init__(self, reason: str, span: Span | None = None) -> None:
        super().__init__(reason, span)
        self.path: list[ast.AST] = []
        self.inner: Unsupported | None = None
        self.function: Callable[..., Any] | None = None
        self.raises = False  # Python itself would raise here, so the cause is not ours.
        self.applies: Callable[..., bool] = lambda *arguments: False
