"""Reverse mode: run a block, then visit its statements backwards, handing *adjoints* to operands.

A scalar's adjoint is a value, or absent if it is zero. An array's is a second array, its *shadow*,
which starts as zeros: a load adds to it, and a store takes from it. That is slow as it stands, and
`accumulators` then gives each shadow its best form.

When a statement is reversed, memory is as that statement left it; afterwards, as it found it. A
nested block is run again just before it is reversed, so only loops need tapes. Everything that
might be needed is saved or recomputed here, and `prune` drops what is not.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from arrkernel.autodiff.activity import Activity
from arrkernel.autodiff.emit import (
    Derivative,
    Replay,
    alloc_like,
    derived_name,
    or_zero,
    plus,
    visible,
    zero,
)
from arrkernel.autodiff.nests import consulted, free_scalars, loads, writes
from arrkernel.autodiff.normalise import is_scalar_iteration
from arrkernel.autodiff.pieces import in_pieces
from arrkernel.autodiff.reverse_loops import record_loop, reverse_by_tangents
from arrkernel.autodiff.reverse_sweeps import read_shadow, record_sweep, take_and_clear
from arrkernel.autodiff.slopes import chained, times
from arrkernel.autodiff.tapes import Tape
from arrkernel.autodiff.windows import window_of
from arrkernel.ir import (
    Accumulate,
    Alloc,
    Array,
    Atom,
    Block,
    Builder,
    If,
    Load,
    Loop,
    Node,
    Op,
    Operator,
    Stmt,
    Store,
    Sweep,
    Var,
    primitive,
)

Step = Callable[[], None]


@dataclass
class Ledger:
    """What all the blocks of one reversal share."""

    activity: Activity
    is_guarded: bool
    choices: Mapping[Var, Op]
    shadows: dict[Array, Array] = field(default_factory=dict)  # By old array.
    all_shadows: set[Array] = field(default_factory=set)
    tapes: list[Tape] = field(default_factory=list)


class Reversal(Replay):
    """One run of one block, forwards and then backwards. Its tables are by old variables."""

    def __init__(
        self, b: Builder, ledger: Ledger, values: Mapping[Any, Any], is_first_run: bool = False
    ) -> None:
        super().__init__(b, values, is_first_run=is_first_run)
        self.ledger = ledger
        self.activity = ledger.activity
        self.adjoints: dict[Var, Atom] = {}
        # How to take an adjoint from an array that an enclosing sweep writes.
        self.takers: Mapping[Array, Callable[[Reversal, Any], Derivative]] = {}
        self.final: frozenset[Array] = frozenset()  # Already as all that reads them needs them.
        self.is_in_sweep = False
        self.stand_ins: dict[Stmt, Step] = {}  # What to do instead of running a statement.
        self.rules: dict[Stmt, Step] = {}  # The reverse of each scan.
        self.known: dict[Var, Atom] = {}  # Values that need not be computed again.
        self.settled: set[Array] = set()  # The block's own arrays that one sweep fills.
        self.blank: set[Array] = set()  # Those of them that hold nothing until then.
        self._locals: list[Array] = []
        self._steps: list[tuple[Stmt, Step]] = []

    def nested(self, node: Node) -> Reversal:
        inner = Reversal(self.b, self.ledger, visible(self.values, node))
        inner.takers, inner.final = self.takers, self.final
        inner.is_in_sweep = self.is_in_sweep or isinstance(node, Sweep)
        return inner

    def replay(self, s: Node, instead: Mapping[Array, Any] | None = None) -> Replay:
        """For running a statement again, with no effect but those that `instead` gives it."""
        silent = dict.fromkeys(writes(s)) if isinstance(s, Stmt) else {}
        return Replay(self.b, visible(self.values, s), silent | dict(instead or {}))

    # Forwards

    def record(self, block: Block) -> None:
        """Run a block, saving what it overwrites."""
        writers = Counter(array for s in block.body for array in writes(s))
        swept = {array for s in block.body if isinstance(s, Sweep) for array in writes(s)}
        last_read = {array: k for k, s in enumerate(block.body) for array in consulted(s)}
        untouched: set[Array] = set()
        outer_span = self.b.span
        for position, s in enumerate(block.body):
            self.b.span = s.span or outer_span
            if isinstance(s, Alloc):
                self._locals.append(s.array)
                untouched.add(s.array)
                if writers[s.array] == 1 and s.array in swept:
                    self.settled.add(s.array)
                    self.blank.update([s.array] if s.fill is None else [])
            untouched.difference_update(loads(s))
            # A write that nothing in a recomputed block reads is left out, rather than undone.
            self.instead = {
                array: None
                for array in writes(s)
                if array in self.takers
                or array in self.final
                or (array in block.free and last_read.get(array, -1) < position)
            }
            self._record(s, [a for a in writes(s) if a not in self.instead and a not in untouched])
            untouched.difference_update(writes(s))
            self.values.update({var: self.known[var] for var in s.binds if var in self.known})
        self.b.span = outer_span

    def run(self, s: Stmt) -> None:
        self.stand_ins.get(s, partial(self.statement, s))()

    def _record(self, s: Stmt, overwritten: list[Array]) -> None:
        """The steps are taken in the opposite order."""
        is_active = self.activity.involves(s)
        if isinstance(s, Loop) and is_scalar_iteration(s, self.activity, self.is_in_sweep):
            self.run(s)
            steps: list[Step] = [partial(reverse_by_tangents, self, s)]
        elif isinstance(s, Loop) and is_active:
            steps = record_loop(self, s, overwritten)
        else:
            steps = [self.save(s, array) for array in overwritten]
            if isinstance(s, Sweep) and is_active:
                steps.append(record_sweep(self, s))
            else:
                self.run(s)
            if isinstance(s, If) and is_active:
                steps.insert(0, partial(self._reverse_branch, s))
            elif is_active and not isinstance(s, Sweep):
                steps.append(self.rules.get(s) or partial(self._reverse, s))
        self._steps += [(s, step) for step in steps]

    def save(self, s: Stmt, array: Array) -> Step:
        """Save what `s` is about to overwrite, and return the step that puts it back."""
        memory, window = self.value(array), window_of(s, array).mapped(self.value)
        if isinstance(s, Store | Accumulate):
            return partial(self.b.store, memory, window.starts, self.b.load(memory, window.starts))
        window = window.within(self.b, memory.shape)
        name = memory.name and f"{memory.name}_before"
        saved = self.b.alloc(memory.dtype, window.widths, order=memory.order, name=name)
        window.save(self.b, memory, saved)
        return partial(window.restore, self.b, memory, saved)

    # Backwards

    def open_shadows(self, arrays: Sequence[Array] | None = None) -> None:
        """Allocate shadows: by default, those of the block's own arrays."""
        for array in self._locals if arrays is None else arrays:
            if array in self.activity:
                shadow = alloc_like(self.b, self.value(array), derived_name(array), zero(array))
                self.ledger.shadows[array] = shadow
                self.ledger.all_shadows.add(shadow)

    def give(self, value: Any, adjoint: Derivative) -> None:
        if adjoint is not None and adjoint != zero(adjoint) and value in self.activity:
            self.adjoints[value] = plus(self.b, self.adjoints.get(value), adjoint)  # type: ignore[assignment]

    def take(self, var: Any) -> Derivative:
        adjoint = self.adjoints.pop(var, None)
        if isinstance(adjoint, Var) and not adjoint.name:
            adjoint.name = derived_name(var)
        return adjoint

    def add_to_shadow(self, array: Array, indices: Sequence[Atom], adjoint: Atom) -> None:
        shadow = self.ledger.shadows[array]
        self.b.accumulate([shadow], indices, primitive("add", array.dtype), [adjoint])

    def retrace(self) -> None:
        """Reverse what has been recorded."""
        outer_span = self.b.span
        while self._steps:
            s, step = self._steps.pop()
            self.b.span = s.span or outer_span
            step()
        self.b.span = outer_span

    def reverse(self, block: Block, seeds: Sequence[tuple[Any, Derivative]]) -> None:
        """Run a block and reverse it, given the adjoints of some of its values."""
        self.record(block)
        self.open_shadows()
        for value, adjoint in seeds:
            self.give(value, adjoint)
        self.retrace()

    def reverse_operator(
        self, operator: Operator, operands: Sequence[Atom], seeds: Mapping[int, Atom]
    ) -> list[Derivative]:
        """The adjoints of the right operands. What the operator closes over gets its own."""
        inner = self.nested(operator)
        inner.values.update(zip(operator.left + operator.right, operands))
        if (
            operator.primitive
        ):  # Its variables are shared by all its uses, so they have no activity.
            inner.activity = Activity(operator.body, operator.right, operator.body.results)
        inner.reverse(
            operator.body, [(operator.body.results[k], seed) for k, seed in seeds.items()]
        )
        for var in self.active_scalars(operator):
            self.give(var, inner.take(var))
        return [inner.take(var) for var in operator.right]

    def active_scalars(self, node: Node) -> list[Var]:
        return [var for var in free_scalars(node) if var in self.activity]

    def _reverse(self, s: Stmt) -> None:
        match s:
            case Op(op="mul", args=(x, y)) if x is y:
                adjoint = self.take(s.result)
                twice = plus(self.b, adjoint, adjoint)
                self.give(x, times(self.b, twice, self.value(x), self.ledger.is_guarded))
            case Op() if (adjoint := self.take(s.result)) is not None:
                result, args = self.value(s.result), self.each(s.args)
                scale = chained(self.b, s, result, args, self.ledger.is_guarded)
                for position, arg in enumerate(s.args):
                    if arg in self.activity and (share := scale(position, adjoint)) is not None:
                        self.give(arg, self.b.cast(share, arg.dtype))
            case Load() if (adjoint := self.take(s.result)) is not None:
                add = lambda at: self.add_to_shadow(s.array, at, adjoint)
                in_pieces(self, self.ledger.choices, s.indices, add)
            case Store():
                self.give(s.value, self.takers.get(s.array, take_and_clear)(self, s))
            case Accumulate():
                self.give(s.values[0], self.takers.get(s.arrays[0], read_shadow)(self, s))
            case Alloc() if s.fill in self.activity:
                shadow = self.ledger.shadows[s.array]
                with self.b.sweep(shadow.shape) as sweep:
                    total = self.b.load(shadow, sweep.indices)
                    if shadow.shape:
                        (total,) = sweep.fold(primitive("add", total.dtype), [total])
                self.give(s.fill, total)

    def _reverse_branch(self, s: If) -> None:
        seeds, outer = [self.take(result) for result in s.results], self.active_scalars(s)

        def arm(block: Block) -> list[Atom]:
            inner = self.nested(block)
            inner.reverse(block, list(zip(block.results, seeds)))
            return [or_zero(inner.take(var), var) for var in outer]

        found = self.b.branch(
            self.value(s.condition), lambda: arm(s.then), lambda: arm(s.otherwise)
        )
        for var, adjoint in zip(outer, found):
            self.give(var, adjoint)
