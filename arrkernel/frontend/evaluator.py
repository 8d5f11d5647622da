"""The partial evaluator: it runs Python's syntax on compile-time values, and emits IR for the rest.

This class holds what one evaluation knows, and reads and writes variables. The meaning of syntax
is in `statements` and `expressions`, and that of operations on numbers and arrays in the library.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from arrkernel import ir, library
from arrkernel.errors import CompileError, Span
from arrkernel.frontend import calls, expressions, iteration, limits, objects, statements
from arrkernel.frontend.advice import advice_on
from arrkernel.frontend.branches import distribute, select
from arrkernel.frontend.guards import Guards
from arrkernel.frontend.inputs import Inputs
from arrkernel.frontend.interface import UNBOUND, Borrow, History, Unsupported
from arrkernel.frontend.source import FunctionNode
from arrkernel.frontend.state import JUMPS, ORIGINAL, Contents, Frame, Live, Place, State, now
from arrkernel.frontend.templates import choices_of, narrow, without
from arrkernel.frontend.values import (
    Choice,
    Closure,
    Lost,
    NeedsCarrying,
    Stale,
    leaves,
    map_leaves,
)
from arrkernel.ir import Atom
from arrkernel.library import Either, Scalar, Tensor, WouldRaise


class Evaluator(library.Context):
    frame: Frame

    def __init__(self, guards: Guards, history: History, borrow: Borrow | None) -> None:
        super().__init__(ir.Builder(), history.wrong_guesses)
        self.guards = guards
        self.inputs = Inputs(self.b, guards, history, borrow)
        self.state = State()
        self.root: Frame | None = None  # The region's frame. A whole call has none.
        self.wanted: frozenset[str] | None = None
        self.unwanted: set[Place] = set()
        self.binders: dict[Place, ast.AST] = {}  # The outermost statement that last set a place.
        self.functions: list[FunctionNode] = []  # Those being inlined, outermost first.
        self.is_recursing = False
        self.is_past_limit = False  # If so, no other way of compiling the code is tried.
        self.differentiated = False
        self.failed_unrollings = 0
        self.joined: dict[Tensor, Atom] = {}  # Arrays that joins made, and their `identity`.
        self.apart: list[tuple[frozenset[ir.Array], CompileError]] = []  # Pairs not to overlap.
        self._identities: dict[Tensor, int] = {}
        self.pointers: dict[Hashable, Tensor] = {}  # The tensor for each array that a join made.
        self.widened: dict[Either, Any] = {}  # See `widening`.
        self.sources: dict[Any, Sequence[Any]] = {}  # What a joined scalar may have been.
        self.counters: set[ir.Var] = set()  # Carried ints that move by small steps.
        self.loop_findings: dict[Hashable, Any] = {}
        self._owned: dict[int, Contents] = {}  # By the id of a list, a dict or an iterator.
        self._captured: set[str] = set()
        self._statement: ast.AST | None = None
        self._nesting = 0
        self._steps = 0
        self._unrolled = 0
        self._recursions = 0

    # Syntax

    def evaluate(self, node: ast.expr) -> Any:
        try:
            return expressions.evaluate(self, node)
        except (CompileError, RecursionError) as error:
            raise self._blame(error, node) from None

    def condition(self, node: ast.expr) -> Atom:
        with self.within(node):
            return expressions.condition(self, node)

    def run(self, block: Sequence[ast.stmt], afresh: bool = False) -> None:
        if afresh:
            self.clear_jumps()
        statements.run_block(self, block)

    def bind(self, target: ast.expr, value: Any) -> None:
        statements.bind(self, target, value)

    def unpack(self, iterable: Any) -> list[Any]:
        return iteration.unpack(self, iterable)

    def invoke(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return calls.call(self, function, args, kwargs)

    def apply(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        """Call one of the library's functions."""
        names = list(kwargs or ())
        args = objects.lists_as_arrays(self, function, args)
        values = objects.for_library(self, [*args, *(kwargs or {}).values()])

        def emit(*chosen: Any) -> Any:
            chosen = objects.for_library(self, chosen)
            named = dict(zip(names, chosen[len(args) :]))
            try:
                result = library.call(self, function, chosen[: len(args)], named)
            except CompileError as error:
                number = next((x for x in leaves(chosen) if isinstance(x, Either)), None)
                if number is None or isinstance(error, (WouldRaise, Unsupported)):
                    raise
                return distribute(self, self._split(number, chosen), emit)
            return self.own(result) if type(result) is list else result

        return distribute(self, values, emit)

    def _split(self, number: Either, values: Sequence[Any]) -> Any:
        """The library could not take a number of uncertain type, so give it each type in turn."""
        for condition, _ in number.choices:
            if (holds := self.settled(condition)) is not None:
                self.b.assume(condition, holds)
        choice = narrow(self, Choice(number.choices))
        return map_leaves(lambda leaf: choice if leaf is number else leaf, values)

    def given(self, value: Any, action: Callable[[Any], Any]) -> Any:
        """`action(value)`, once for each thing that the value may be."""
        return select(self, choices_of(narrow(self, value)), action)

    # What the library asks for

    def call(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        mark, began = self.state.mark, now()
        result = self.invoke(function, args, kwargs or {})
        if any(holder.serial < began for holder, _ in self.state.assigned_since(mark)):
            raise CompileError("a function that is mapped or differentiated sets an outer variable")
        return result

    def flatten(self, value: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
        """The leaves of nested tuples, lists and dicts, and how to nest others in the same way."""
        nested = objects.opened(self, value)
        return objects.tree_leaves(nested), lambda new: objects.refill(self, nested, iter(new))

    def constant(self, value: Scalar, purpose: str) -> Any:
        parts = [self.inputs.fix(part) for part in value.parts]
        if any(part is None for part in parts):
            return super().constant(value, purpose)
        known = [ir.Const(part, part.dtype) for part in parts]
        if value.dtype == ir.INT64:
            self.b.assume(self.b.op("eq", value.parts[0], known[0]))
        return library.scalar(value.type, known)

    def is_fixed(self, atom: Atom) -> bool:
        return self.inputs.is_fixed(atom)

    def gap(self, first: library.Buffer, second: library.Buffer) -> Atom | None:
        return self.inputs.gap(first, second)

    def given_array(self, array: np.ndarray) -> Tensor:
        return self.inputs.load(array, self.guards.constant(array), "letters")

    def require_apart(self, written: ir.Array, others: Iterable[ir.Array], reason: str) -> None:
        """Refuse the region, in the end, if these parameters turn out to overlap."""
        error = CompileError(reason, self.b.span)
        self.apart += [(frozenset([written, other]), error) for other in others]

    def settled(self, condition: Atom) -> bool | None:
        return self.inputs.settle(condition)

    def known(self, value: Any, purpose: str) -> Any:
        """A value with every number in it made constant."""

        def fixed(leaf: Any) -> Any:
            if isinstance(leaf, Scalar):
                return self.constant(leaf, purpose)
            if isinstance(leaf, library.Symbolic):
                raise CompileError(f"{purpose} must be a constant")
            return leaf

        return map_leaves(fixed, value)

    # Variables

    def lookup(self, name: str) -> Any:
        place = self.frame.place(name)
        is_global = place[0] is self.frame.namespace
        if is_global and not self.is_assigned(place) and self.inputs.original(place) is UNBOUND:
            value = self.inputs.builtin(name)
            if value is UNBOUND:
                raise WouldRaise(f"the name {name} is not defined")
            return value
        return self.read(place)

    def read(self, place: Place) -> Any:
        value = narrow(self, self.state.get(place))
        if isinstance(value, Choice):
            value = self._likely_assigned(place, value)
        is_bound, value = without(self, self._resolve(place, value), [UNBOUND])
        self.require(is_bound, f"{place[1]} has no value")
        if isinstance(value, Lost):
            raise objects.refusal(value)
        return value

    def read_possibly_unbound(self, place: Place) -> Any:
        return self._resolve(place, narrow(self, self.state.get(place)))

    def _likely_assigned(self, place: Place, value: Choice) -> Any:
        """What an earlier run left in a variable is seldom meant to be read, so guess it is not."""
        is_assigned, assigned = without(self, value, [ORIGINAL])
        if assigned is value or type(self.inputs.peek(place)) in library.NUMBERS:
            return value
        return assigned if self.speculate(is_assigned, f"{place[1]} has been assigned") else value

    def _resolve(self, place: Place, value: Any) -> Any:
        options = [option for _, option in choices_of(value)]
        for option in options:
            if isinstance(option, Stale):
                raise NeedsCarrying(option)
        if not any(option is ORIGINAL for option in options):
            return value
        original = self.inputs.original(place)
        return self.given(value, lambda option: original if option is ORIGINAL else option)

    def current(self, place: Place) -> Any:
        """What a place holds, without reading anything new from outside."""
        value = self.state.get(place)
        return self.inputs.originals.get(place, value) if value is ORIGINAL else value

    def is_assigned(self, place: Place) -> bool:
        return place in self.state.assigned

    def assign(self, place: Place, value: Any) -> None:
        self.state.set(place, value)
        if self._statement and place[1] not in JUMPS:
            self.binders.setdefault(place, self._statement)

    def write(self, name: str, value: Any) -> None:
        place = self.frame.place(name)
        holder, root = place[0], self.root
        is_cell = place[1] != name
        if name in self._captured and (holder is root or is_cell):
            raise CompileError(f"{name} is shared with a function defined earlier")
        if root and (holder is root or holder is root.namespace):
            is_wanted = self.wanted is None or name in self.wanted or bool(self.functions)
            if is_wanted and isinstance(value, Closure):
                raise CompileError("a function that is used later is defined by Python")
            if is_wanted:
                self.unwanted.discard(place)
            elif place not in self.binders:
                self.unwanted.add(place)
            if self._statement:
                self.binders[place] = self._statement
        _name(value, name)
        self.assign(place, value)

    def cell(self, function: Live, position: int, name: str) -> Live:
        """A cell of a live closure. It may be where the region's own local of that name lives."""
        if self.root and name in self.root.names:
            self._captured.add(name)
            if self.is_assigned((self.root, name)):
                raise CompileError(f"{name} is shared with a function defined earlier")
        code = f"{function.variable}.__closure__[{position}]"
        return self.inputs.load(function.value.__closure__[position], code, name)

    def identity(self, tensor: Tensor) -> Atom:
        """Tells apart array objects of one address and layout, like `x` and `x[:]`."""
        if tensor in self.joined:
            return self.joined[tensor]
        is_new = tensor is tensor.buffer.owner and tensor.buffer.origin != "param"
        if is_new and tensor.size != 0:  # Its address is enough.
            return ir.ZERO
        return ir.Const(self._identities.setdefault(tensor, len(self._identities) + 1))

    # Jumps

    def flag(self, name: str) -> Atom:
        value = self.state.get((self.frame, name))
        if type(value) is bool:
            return ir.TRUE if value else ir.FALSE
        return self.b.decided(value.parts[0])

    def set_flag(self, name: str, holds: Atom) -> None:
        self.state.set((self.frame, name), library.scalar(bool, [holds]))

    def clear_jumps(self) -> None:
        self.state.update({(self.frame, name): value for name, value in JUMPS.items()})

    # Lists, dicts and iterators that the region makes. They change only at compile time.

    def own[Made](self, made: Made) -> Made:
        self._owned[id(made)] = Contents(made, self.b.statements)
        return made

    def disown_since(self, moment: int) -> None:
        """Newer containers can no longer change, and so may be joined item by item."""
        self._owned = {key: made for key, made in self._owned.items() if made.serial < moment}

    def made_before(self, value: Any, moment: int) -> bool:
        return id(value) in self._owned and self._owned[id(value)].serial < moment

    def contents(self, container: Any) -> Contents:
        if isinstance(container, Live):
            raise objects.refusal(container, "changing")
        if id(container) not in self._owned:
            raise CompileError(
                "a list or a dict that a loop or a branch made cannot change after it"
            )
        return self._owned[id(container)]

    def mutable(self, container: Any) -> Any:
        """A container that is about to grow."""
        if self.contents(container).block is not self.b.statements:
            kind = type(container).__name__
            reason = f"changing the length of a {kind} in a loop or a branch does not compile"
            raise CompileError(f"{reason}; {advice_on(container)}")
        if len(container) >= limits.ITEMS:
            raise CompileError(f"there are over {limits.ITEMS} items here; use an array")
        return container

    def use_up(self, iterator: Any) -> None:
        made = self._owned.pop(id(iterator), None)
        if made is None or made.block is not self.b.statements:
            raise CompileError("an iterator that is used twice, or later, does not compile")

    # Blocks, frames and blame

    @property
    def is_outermost(self) -> bool:
        """Whether this is a whole call whose function has yet to be entered."""
        return self.root is None and not self.functions

    def splice(self, emitted: Sequence[ir.Stmt]) -> None:
        for statement in emitted:
            self.b.adopt(statement)

    @contextmanager
    def nested(self) -> Iterator[list[ir.Stmt]]:
        if self._nesting >= limits.NESTING:
            raise self._past_limit(f"loops and branches nest over {limits.NESTING} deep")
        self._nesting += 1
        try:
            with self.b.scope() as emitted:
                yield emitted
        finally:
            self._nesting -= 1

    @contextmanager
    def inside(self, frame: Frame) -> Iterator[None]:
        outer, self.frame = self.frame, frame
        try:
            yield
        finally:
            self.frame = outer

    @contextmanager
    def calling(self, function: FunctionNode) -> Iterator[None]:
        was_recursing, self.is_recursing = self.is_recursing, function in self.functions
        self._recursions += self.is_recursing
        self.functions.append(function)
        try:
            if len(self.functions) > limits.CALL_DEPTH or self._recursions > limits.RECURSIONS:
                raise self._past_limit(
                    f"calls nest over {limits.CALL_DEPTH} deep, or recur over "
                    f"{limits.RECURSIONS} times; write recursion as a loop"
                )
            yield
        finally:
            self.functions.pop()
            self.is_recursing = was_recursing

    def _past_limit(self, reason: str) -> CompileError:
        self.is_past_limit = True
        return CompileError(reason)

    @contextmanager
    def at(self, span: Span | None) -> Iterator[None]:
        outer, self.b.span = self.b.span, span or self.b.span
        try:
            yield
        finally:
            self.b.span = outer

    def count_unrolled_trip(self) -> None:
        self._unrolled += 1
        if self._unrolled > limits.UNROLLED:
            reason = f"loops over tuples and lists unroll to over {limits.UNROLLED} trips"
            raise self._past_limit(f"{reason}; loop over ranges or arrays")

    def _count_step(self) -> None:
        self._steps += 1
        if self._steps > limits.STATEMENTS:
            raise self._past_limit(
                f"inlining and unrolling give over {limits.STATEMENTS} statements"
            )

    @contextmanager
    def executing(self, node: ast.stmt) -> Iterator[None]:
        outer, span = self._statement, self.b.span
        self._statement = outer or node
        self.b.span = self.frame.span(node.lineno)
        try:
            self._count_step()
            yield
        except (CompileError, RecursionError) as error:
            raise self._blame(error, node) from None
        finally:
            self._statement, self.b.span = outer, span

    @contextmanager
    def within(self, node: ast.AST) -> Iterator[None]:
        try:
            yield
        except (CompileError, RecursionError) as error:
            raise self._blame(error, node) from None

    @contextmanager
    def blaming(self, node: ast.AST) -> Iterator[None]:
        """Take the blame for a failure that no statement has taken."""
        try:
            yield
        except (CompileError, RecursionError) as error:
            raise (error if getattr(error, "path", None) else self._blame(error, node)) from None

    @contextmanager
    def unlisted(self) -> Iterator[None]:
        """For syntax of our own making, which has no place in a failure's path."""
        try:
            yield
        except Unsupported as error:
            error.path.clear()
            raise

    def would_raise(self, error: CompileError) -> bool:
        return error.raises if isinstance(error, Unsupported) else isinstance(error, WouldRaise)

    def _blame(self, error: Exception, node: Any) -> Unsupported:
        if not isinstance(error, Unsupported):
            span = getattr(error, "span", None) or self.frame.span(node.lineno)
            failure = Unsupported(getattr(error, "reason", "this code nests too deeply"), span)
            failure.raises = isinstance(error, WouldRaise)
            error = failure
        if not error.path or error.path[0] is not node:
            error.path.insert(0, node)
        return error


def _name(value: Any, name: str) -> None:
    """Pass the user's name on to the IR, for those who read it."""
    if isinstance(value, Tensor):
        binders: Sequence[Any] = [value.buffer.array] * (value.buffer.origin != "param")
    else:
        binders = value.parts if isinstance(value, Scalar) else ()
    for binder in binders:
        if isinstance(binder, (ir.Var, ir.Array)) and not binder.name and name.isidentifier():
            binder.name = name
