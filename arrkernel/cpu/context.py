"""The state of code generation: the module, and within a function its variables and its lanes.

The lanes that run a piece of code together are a *gang*; scalar code is a gang of one. Some lane
of a gang is always active, so work on uniform values needs no mask.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from arrkernel import ir
from arrkernel.cpu.code import Code, Value, constant, element_of
from arrkernel.cpu.engine import Support
from arrkernel.cpu.memory import PADDING
from arrkernel.cpu.ownership import Pointer, Slots
from arrkernel.cpu.planner import Planner
from arrkernel.cpu.reshaping import Reshaper
from arrkernel.cpu.scalars import Arithmetic, is_math
from arrkernel.cpu.sharing import Sharing
from arrkernel.cpu.tuning import Tuning
from arrkernel.cpu.uniformity import varying_in

# Every function of a call shares one record: a status, the size that did not fit, and the flag.
CALL = Value("%call", "ptr")
CALL_TYPE = "[3 x i64]"
SIZE_FIELD, FLAG_FIELD = 1, 2
RUNNING, INTERRUPTED, OUT_OF_MEMORY, BAD_ARGUMENTS, FIRST_CHECK = range(5)
FLAG = Value("%flag", "ptr")
FAILED = "failed"  # The label that cleans up.

STATEMENTS_BETWEEN_POLLS = 2**24
_LARGE_PROGRAM = 1000
_MOST_INLINED_MATH = 64


@dataclass(frozen=True)
class Gang:
    lanes: int = 1
    var: ir.Var | None = None  # The index that counts up along the lanes,
    first: Value | None = None  # and its value in the first of them.
    mask: Value | None = None  # The active lanes, unless all are.
    count: Value | None = None  # How many those are, if they are the first ones.
    streams: frozenset[ir.Stmt] = frozenset()  # Stores that are aligned and bypass the cache.
    is_whole: bool = False  # Whether every lane, active or not, is a point of the sweep.
    is_twisted: bool = False  # Whether the lanes are in the order that splitting pairs leaves.

    def narrowed(self, mask: Value) -> Gang:
        return replace(self, mask=mask, count=None, streams=frozenset())


SCALAR = Gang()


class Rank(NamedTuple):
    """A running count of true flags, as far as the packed stores of a filter need it."""

    before: Value
    flags: Value


class Module:
    def __init__(self, program: ir.Program, tuning: Tuning) -> None:
        statements = list(ir.walk(program))
        # Code generation takes about a millisecond for a simple loop, or for a math function.
        self.is_small = len(statements) <= _LARGE_PROGRAM
        if not self.is_small:
            hot_cycles, thread_cycles = 300 * tuning.hot_cycles, 8 * tuning.thread_cycles
            tuning = replace(tuning, hot_cycles=hot_cycles, thread_cycles=thread_cycles)
        self.inlines_math = sum(map(is_math, statements)) <= _MOST_INLINED_MATH
        self.tuning = tuning
        self.planner = Planner(program, tuning)
        self.reshaper = Reshaper(self.planner)
        self.definitions: list[str] = []
        self.checks: list[ir.Check] = []
        self.notes: list[str] = []  # How each sweep runs, in words.
        self.uses_threads = False
        self.has_branchy_loop = False
        # These stay off the stack, where AMD's cores mispredict which loads meet which stores.
        updates = (s for s in statements if isinstance(s, ir.Accumulate))
        self.histograms = {array for update in updates for array in update.arrays}
        self.linked: list[Support] = []
        self.numbers = itertools.count()
        self._regions: dict[ir.Array, int] = {}

    def alias_note(self, array: ir.Array) -> str:
        """Tells LLVM which accesses cannot overlap, by a type for each set of aliases."""
        if array not in self._regions:
            number, found = len(self._regions), {array}
            while (wider := self.planner.aliases.closure(found)) != found:
                found = wider
            self._regions.update(dict.fromkeys(found, number))
            kind, tag = f"!{2 * number + 1}", f"!{2 * number + 2}"
            self.definitions.append('!0 = !{!"arrays"}')
            self.definitions.append(
                f'{kind} = !{{!"{number}", !0}}\n{tag} = !{{{kind}, {kind}, i64 0}}'
            )
        return f", !tbaa !{2 * self._regions[array] + 2}"

    def share_region(self, new: ir.Array, array: ir.Array) -> None:
        """Declare an array variable that the program lacks as another way to `array`."""
        self.alias_note(array)
        self._regions[new] = self._regions[array]


class Context(ABC):
    """One function that is being written."""

    def __init__(self, module: Module, header: str) -> None:
        self.module, self.tuning, self.planner = module, module.tuning, module.planner
        self.machine = module.tuning.machine
        self.code = Code(header)
        self.slots = Slots(self.code)
        self.arithmetic = Arithmetic(
            self.code, self.machine, module.definitions, module.inlines_math
        )
        self.values: dict[ir.Var, Value] = {}
        self.pointers: dict[ir.Array, Pointer] = {}
        self.gang = SCALAR
        self.repeats = 1.0  # How often the code here is likely to run.
        self.depth = 0  # Of loops and sweeps.
        self.may_thread = True
        self.outermost: ir.Sweep | None = None
        self.writers: dict[
            ir.Stmt, Callable[[], None]
        ] = {}  # For what the nest around keeps state.
        self.ranks: dict[ir.Atom, Rank] = {}
        self.from_index: set[ir.Var] = set()  # Varying values that depend on no varying data.
        self.prefetched: set[ir.Array] = set()  # Those that the nest has statements to fetch.
        self.nest: Sharing | None = None  # The innermost sweep around.
        self.last_points: dict[ir.Var, ir.Atom] = {}  # Of the indices of the sweeps around.
        self.queues: list[Callable[[], None]] = []  # What the innermost nest must flush at its end.
        self.aligned: set[ir.Array] = set()  # Ours: they start a cache line, and end in padding.

    @abstractmethod
    def block(self, block: ir.Block, after: Callable[[ir.Stmt], None] | None = None) -> list[Any]:
        """Write a block, calling `after` with each statement. Returns its values and pointers."""

    @abstractmethod
    def statement(self, statement: ir.Stmt) -> None: ...

    @contextmanager
    def changed(self, **fields: Any) -> Iterator[None]:
        former = {name: getattr(self, name) for name in fields}
        self.__dict__.update(fields)
        yield
        self.__dict__.update(former)

    # Values

    def atom(self, atom: ir.Atom, at_first_lane: bool = False) -> Value:
        if isinstance(atom, ir.Const):
            return constant(atom.value, element_of(atom.dtype))
        gang, code = self.gang, self.code

        def value(var: ir.Var) -> Value:
            return (
                gang.first if at_first_lane and gang.first and var is gang.var else self.values[var]
            )

        if isinstance(atom, ir.Var):
            return value(atom)
        # Uniform terms come first, the oldest first, so that loops share the partial sums.
        terms = []
        for monomial, factor in atom.terms.items():
            term = constant(factor) if factor != 1 or not monomial else None
            for each in sorted(map(value, monomial), key=lambda each: each.lanes):
                term = code.mul(term, each) if term else each
            assert term is not None
            terms.append((term.lanes, monomial[-1].serial if monomial else float("inf"), term))
        total, *rest = (term for _, _, term in sorted(terms))
        for term in rest:
            total = code.add(total, term)
        return total

    def atoms(self, atoms: Sequence[ir.Atom]) -> list[Value]:
        return [self.atom(atom) for atom in atoms]

    def is_varying(self, binder: ir.Binder) -> bool:
        known = self.pointers[binder] if isinstance(binder, ir.Array) else self.values[binder]
        return known.lanes > 1

    def varying_in(self, statement: ir.Stmt) -> set[ir.Binder]:
        if self.gang.lanes == 1:
            return set()
        return varying_in(statement, filter(self.is_varying, statement.free))

    def apply(
        self, operator: ir.Operator, left: Sequence[Value], right: Sequence[Value]
    ) -> list[Value]:
        """Combine under the gang's mask, or in scalar code if there is nothing but scalars."""
        if operator.primitive:
            dtype = operator.left[0].dtype
            return [self.arithmetic.combine(operator.primitive, dtype, left[0], right[0])]
        self.values.update(zip(operator.left + operator.right, (*left, *right), strict=True))
        lanes = max(value.lanes for value in (*left, *right))
        is_scalar = lanes == 1 and not any(map(self.is_varying, operator.free))
        with self.changed(gang=SCALAR if is_scalar else self.gang, may_thread=False):
            return [self.code.broadcast(v, max(lanes, v.lanes)) for v in self.block(operator.body)]

    def may_read_past(self, array: ir.Array, lanes: int) -> bool:
        """Whether a vector that starts in the array is better loaded whole than under a mask."""
        is_padded = array in self.aligned and lanes * array.dtype.itemsize <= PADDING
        return is_padded and not self.machine.has_cheap_masks

    def is_always_inside(self, access: ir.Load) -> bool:
        """Whether an access would be in bounds at every point, even where a branch skips it."""
        for at, size in zip(access.indices, access.array.shape):
            rising = (v for v in at.variables if at.coefficient(v).interval[0] >= 0)
            highest = at.substitute({v: self.last_points.get(v, v) for v in rising})
            if at.interval[0] < 0 or (size - highest).interval[0] < 1:
                return False
        return True

    def should_stream(self, array: ir.Array) -> bool:
        """Whether an array is too large to be worth caching as it is written, and is aligned."""
        nest = self.outermost
        return (
            array in self.aligned
            and array.size.estimate() * array.dtype.itemsize >= self.tuning.stream_bytes
            and nest is not None
            and array in nest.free
            and self.planner.aliases.closure([array]).isdisjoint(ir.effects(nest).reads)
        )

    # Failure

    def fail_if(self, condition: Value, status: int, size: Value | None = None) -> None:
        code = self.code
        with code.when(condition, rare=True):
            if size:
                code.store(code.offset(CALL, "i64", SIZE_FIELD), size)
            code.emit(f"store atomic i64 {status}, {CALL} monotonic, align 8")
            code.jump(FAILED)
            code.start(code.label())

    def leave_if_failed(self) -> None:
        """Give up if another thread of the call has."""
        status = self.code.assign("i64", 1, f"load atomic i64, {CALL} monotonic, align 8")
        self.code.leave_if(self.code.compare("ne", status, RUNNING), FAILED, rare=True)

    def poll(self) -> None:
        self.fail_if(self.code.call("i1", "ark_interrupted", FLAG), INTERRUPTED)

    def is_long(self, statement: ir.Stmt) -> bool:
        return self.planner.sizes.most(statement) > STATEMENTS_BETWEEN_POLLS

    def allocate(self, slot: int, size: Value) -> Value:
        """Fill an empty slot with `size` bytes."""
        block = self.code.call("ptr", "ark_allocate", size)
        self.fail_if(self.code.compare("eq", block, Value("null", "ptr")), OUT_OF_MEMORY, size)
        self.slots.put(slot, block)
        return block
