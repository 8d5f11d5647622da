"""Tapes that would be too large.

A loop of n trips is split into nested loops of about the square root of n trips each, or the cube
root, and so on. Since an inner loop is run again when its trip of the outer loop is reversed, only
the outer loop's states, the *checkpoints*, and one stretch of the inner tape exist at a time. Each
level costs one more run of the loop. Where a tape's size is not known until the program runs, it is
guessed to fit. A loop whose trips cost less than a journey to memory is split sooner: as soon as
that keeps its tape in the cache.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from arrkernel.autodiff.nests import bodies, edited, trips_of
from arrkernel.autodiff.tapes import Tape
from arrkernel.ir import (
    FLOAT64,
    INT64,
    OPS,
    ZERO,
    Alloc,
    Array,
    Atom,
    Block,
    Builder,
    Loop,
    Op,
    Rewriter,
    Stmt,
    Term,
    Var,
    product,
    total,
    walk,
)

TAPE_BYTES = 2**28
MOST_LEVELS = 5
_CACHED_BYTES = 12 * 2**20  # What a processor's last cache can be trusted to hold.
_MEMORY_COST = 8  # Of writing an element of a tape to memory and reading it back, in additions.

Guess = Callable[[str], str | None]  # The key for speculating on a claim, unless it proved wrong.


class Checkpoints:
    """How deeply each loop of a block is split."""

    def __init__(self, block: Block, guess: Guess) -> None:
        self.block, self.guess = block, guess
        self.numbers = {s: k for k, s in enumerate(x for x in walk(block) if isinstance(x, Loop))}
        self.levels = dict.fromkeys(self.numbers, 1)
        self.origins = {loop: loop for loop in self.numbers}  # Of the loops of the split block.
        for loop in self.numbers:
            wrong = [k for k in range(1, MOST_LEVELS) if self._key(loop, k) is None]
            self.levels[loop] += max(wrong, default=0)

    def _key(self, loop: Loop, levels: int) -> str | None:
        return self.guess(f"the tape of loop {self.numbers[loop]} fits in {levels} levels")

    def split(self, b: Builder) -> Block:
        if max(self.levels.values(), default=1) == 1:
            return self.block
        return _Splitter(b, self.levels, self.origins).block(self.block)

    def _at_risk(
        self, block: Block, tapes: Sequence[Tape]
    ) -> Iterator[tuple[Loop, Tape, list[Array]]]:
        """The tapes that may be too large, and that splitting would shrink."""
        for tape, arrays in _pruned(block, tapes):
            loop = self.origins[tape.loop]
            slot = _slot_bytes(arrays)
            if self.levels[loop] == MOST_LEVELS or (slot * tape.trips).interval[1] <= TAPE_BYTES:
                continue
            # A checkpoint holds the whole of an array of which the tape has only windows.
            state = _bytes({source for a in arrays if (source := tape.sources[a])}).estimate()
            trips = max(tape.trips.estimate(), TAPE_BYTES // max(slot.estimate(), 1))
            if state < slot.estimate() * max(math.sqrt(trips) / 2, 2):
                yield loop, tape, arrays

    def deepen(self, block: Block, tapes: Sequence[Tape]) -> bool:
        """Split further any loops whose tapes are likely to be too large, and say if so."""
        deeper = {
            self.origins[tape.loop]: 2
            for tape, arrays in _pruned(block, tapes)
            if self.levels[self.origins[tape.loop]] == 1 and _is_better_in_cache(tape, arrays)
        }
        for loop, tape, arrays in self._at_risk(block, tapes):
            trips, slot = tape.trips.estimate(unknown=1), _slot_bytes(arrays).estimate(unknown=1)
            if trips * slot > TAPE_BYTES:
                all_trips, levels = trips ** self.levels[loop], self.levels[loop] + 1
                while levels < MOST_LEVELS and all_trips ** (1 / levels) * slot > TAPE_BYTES:
                    levels += 1
                deeper[loop] = levels
        self.levels |= deeper
        return bool(deeper)

    def guarded(self, block: Block, tapes: Sequence[Tape]) -> Block:
        """The block, with a check in front of each tape that is only guessed to fit."""
        checks: dict[Array, list[Stmt]] = {}
        for loop, tape, arrays in self._at_risk(block, tapes):
            b = Builder()
            b.span = loop.span
            trips, slot = (
                Term(b, size).cast(FLOAT64) for size in (tape.trips, _slot_bytes(arrays))
            )
            fits = (trips * slot <= TAPE_BYTES).atom
            b.check(fits, "a tape is too large", self._key(loop, self.levels[loop]))
            checks[arrays[0]] = b.statements

        def with_check(s: Stmt) -> list[Stmt] | None:
            return [*checks[s.array], s] if isinstance(s, Alloc) and s.array in checks else None

        return edited(block, with_check) if checks else block


def _pruned(block: Block, tapes: Sequence[Tape]) -> list[tuple[Tape, list[Array]]]:
    allocated = {s.array for s in walk(block) if isinstance(s, Alloc)} if tapes else ()
    return [(tape, [array for array in tape.sources if array in allocated]) for tape in tapes]


def _is_better_in_cache(tape: Tape, arrays: Sequence[Array]) -> bool:
    trips, slot = tape.trips.estimate(unknown=1), _slot_bytes(arrays).estimate(unknown=1)
    elements = sum(product(array.shape[1:]).estimate(unknown=1) for array in arrays)
    return (
        2 * math.sqrt(max(trips, 0)) * slot < _CACHED_BYTES < trips * slot
        and all(tape.sources[array] is None or array in tape.snapshots for array in arrays)
        and _cost(tape.loop.body) < _MEMORY_COST * elements
    )


def _cost(block: Block) -> int:
    own = sum(OPS[s.op].cost for s in block.body if isinstance(s, Op))
    return own + sum(trips_of(s) * _cost(body) for s in block.body for body in bodies(s))


def _bytes(arrays: Any) -> Atom:
    return total(array.size * array.dtype.itemsize for array in arrays)


def _slot_bytes(arrays: Sequence[Array]) -> Atom:
    return total(product(array.shape[1:]) * array.dtype.itemsize for array in arrays)


class _Splitter(Rewriter):
    def __init__(self, b: Builder, levels: Mapping[Loop, int], origins: dict[Loop, Loop]) -> None:
        super().__init__(b)
        self.levels, self.origins = levels, origins

    def loop(self, s: Loop) -> None:
        if self.levels[s] == 1:
            super().loop(s)
            self.origins[self.b.statements[-1]] = s  # type: ignore[index]
            return
        assert s.trips is not None
        b, levels = self.b, self.levels[s]
        trips = b.op("max", self.value(s.trips), 0)
        root = Term(b, trips).cast(FLOAT64).op("pow", 1 / levels).op("ceil").cast(INT64)
        base = root.op("max", 1).op("min", math.ceil(2 ** (62 / levels))).atom
        if isinstance(base, Var):
            base.typical = math.ceil(max(trips.estimate(unknown=1), 1) ** (1 / levels))

        def nest(start: Atom, depth: int, carried: Sequence[Atom]) -> Sequence[Atom]:
            """The loop over one digit of the trip's number, in that base."""
            if depth == levels:
                self.bind([s.index, *s.carried], [start, *carried])
                return self.splice(s.body)
            length = product([base] * (levels - 1 - depth))
            count = b.op("quot", trips - start + length - 1, length)
            count = b.op("max", b.op("min", count, base) if depth else count, 0)
            trip = lambda digit, *carried: nest(start + digit * length, depth + 1, carried)
            results = b.loop(count, carried, trip)
            self.origins[b.statements[-1]] = s  # type: ignore[index]
            return results

        self.bind(s.results, nest(ZERO, 0, self.each(s.initial)))
