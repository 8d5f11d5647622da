"""What the library needs from the partial evaluator, and what it remembers between calls."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from arrkernel.errors import CompileError, Span
from arrkernel.ir import FALSE, TRUE, Atom, Builder, Const
from arrkernel.library.values import Buffer, Scalar, Tensor

# From a function of NumPy or Python to ours, which takes a context and then the same arguments.
Functions = dict[Any, Callable[..., Any]]


class WouldRaise(CompileError):
    """Python would certainly raise here. Replaying the code gives the true exception."""


class Context:
    """The front end subclasses this, and overrides the methods down to `given_array`."""

    def __init__(self, b: Builder, wrong_guesses: Collection[str] = ()) -> None:
        self.b = b
        self.wrong_guesses = wrong_guesses
        self.differentiating = False  # If set, formulas avoid shortcuts that hide a derivative.
        self._written: list[Buffer] = []
        self._occurrences: Counter[tuple[str, Span | None]] = Counter()
        self._guard: Atom = TRUE

    def call(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        """Emit a call of any callable, the user's or the library's, and return its result."""
        raise CompileError("the user's functions cannot be called without a front end")

    def constant(self, value: Scalar, purpose: str) -> Any:
        """The number that `value` is in this run, guarded so that it is that in every run."""
        raise CompileError(f"{purpose} must not depend on the data")

    def is_fixed(self, atom: Atom) -> bool:
        """Whether an integer follows from the region's arguments alone."""
        return not atom.variables

    def settled(self, condition: Atom) -> bool | None:
        """The truth in this run of a test of the arguments, guarded. None for any other test."""
        return None

    def gap(self, first: Buffer, second: Buffer) -> Atom | None:
        """How many elements one starts after the other, if they are parameters that overlap."""
        return None

    def given_array(self, array: np.ndarray) -> Tensor:
        """An array that is known when compiling, as a parameter."""
        raise CompileError("a table cannot be passed without a front end")

    def all_of(self, conditions: Iterable[Atom]) -> Atom:
        return functools.reduce(functools.partial(self.b.op, "and"), [TRUE, *conditions])

    def any_of(self, conditions: Iterable[Atom]) -> Atom:
        return functools.reduce(functools.partial(self.b.op, "or"), [FALSE, *conditions])

    # Checks and speculation

    def require(self, condition: Atom, reason: str, guess: str | None = None) -> None:
        """Python raises unless the condition holds, or the guess was wrong."""
        if self._guard is not TRUE:
            condition = self.b.op("or", self.b.op("not", self._guard), condition)
        if guess is None and self.b.decided(condition) == FALSE:
            raise WouldRaise(reason)
        self.b.check(condition, reason, guess)

    @contextmanager
    def only_if(self, condition: Atom) -> Iterator[None]:
        """For scalar work whose result is used only if the condition holds: so are its checks."""
        outer = self._guard
        self._guard = self.b.op("and", outer, condition)
        try:
            yield
        finally:
            self._guard = outer

    def guess(self, claim: str) -> str | None:
        """The key for speculating on a claim at this line, or None if that has proved wrong."""
        key, span = claim, self.b.span
        while span:
            key, span = f"{key} @{span.file}:{span.line}", span.caller
        return None if key in self.wrong_guesses else key

    def own_claim(self, claim: str) -> str:
        """A claim that this line's other claims do not share. Sharing saves recompiling for each,
        but only suits claims for which there is general code to fall back on."""
        self._occurrences[claim, self.b.span] += 1
        count = self._occurrences[claim, self.b.span]
        return claim if count == 1 else f"{claim} (case {count})"

    def speculate(self, condition: Atom, claim: str) -> bool:
        """Whether the code that follows may rely on a condition that nearly always holds."""
        condition = self.b.decided(condition)
        if isinstance(condition, Const):
            return bool(condition.value)
        if key := self.guess(claim):
            self.require(condition, claim, key)
        return key is not None

    def decide(self, condition: Atom, claim: str, likely: bool = True) -> bool:
        """The truth of a condition that types or aliasing depend on, checked at run time. If it
        turns out to go both ways, runs that go the unlikely way are replayed."""
        condition = self.b.decided(condition)
        if isinstance(condition, Const):
            return bool(condition.value)
        if (holds := self.settled(condition)) is not None:
            if self._guard is TRUE:
                self.b.assume(condition, holds)
            return holds
        claim = self.own_claim(claim)
        outcomes = {True: condition, False: self.b.op("not", condition)}
        for holds in (likely, not likely):
            if self.speculate(outcomes[holds], f"it is {str(holds).lower()} that {claim}"):
                return holds
        self.require(outcomes[likely], f"whether {claim} changes from run to run")
        return likely

    # Facts about the contents of memory

    def will_write(self, buffer: Buffer) -> None:
        """Announce a change to memory that already holds an array's elements."""
        self._written.append(buffer)

    def remember(self, buffer: Buffer, key: Any, fact: Any, about: Sequence[Buffer] = ()) -> None:
        """Note a fact about the contents of a buffer, and of those in `about`."""
        buffer.notes[key] = fact, (buffer, *about), self.b.statements, len(self._written)

    def recall(self, buffer: Buffer, key: Any) -> Any:
        """A fact, unless its buffers may have been written since. Facts do not enter nested
        blocks, since a later statement of a loop's body may write before this one's next trip."""
        fact, about, block, mark = buffer.notes.get(key, (None, (), None, 0))
        if block is not self.b.statements:
            return None
        is_stale = any(one.may_overlap(other) for one in about for other in self._written[mark:])
        return None if is_stale else fact
