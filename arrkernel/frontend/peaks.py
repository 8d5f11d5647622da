"""Keeping a region's peak memory near NumPy's.

Python frees an array when its name is rebound, but a region holds its inputs to its end, in case it
has to be replayed. So `a = a * 2; b = b * 2; c = c * 2` would need six arrays where NumPy needs
four. A region that would hold much more than NumPy is cut short.
"""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING, Any

from arrkernel.frontend.names import usage
from arrkernel.library import Buffer, Tensor

if TYPE_CHECKING:
    from arrkernel.frontend.evaluator import Evaluator

LARGE = 4 * 2**20  # Bytes. Less than this is not worth any loss of fusion.


class Ledger:
    """Bytes over those held at the start of a cell's region, statement by statement."""

    def __init__(self, ev: Evaluator) -> None:
        self._ev = ev
        self._named: dict[str, Buffer | None] = {}  # The memory behind each name that was assigned.
        self._rebound: set[Buffer] = set()  # The large inputs that have lost their names.
        self._held = self._freed = self._numpys_peak = self._statements = 0
        self.frugal_length = 0  # Of the longest start of the region that is within NumPy's peak.

    def note(self, statement: ast.stmt) -> None:
        ev, before = self._ev, set(self._named.values()) if self._rebound else set()
        for name in usage(statement).binds:
            place = ev.frame.place(name)
            if place not in ev.unwanted:
                self._named[name] = _buffer_of(ev.state.get(place))
                old = _buffer_of(ev.inputs.originals.get(place))
                self._rebound.update([old] if old and _bytes(old) >= LARGE else [])
        self._statements += 1
        if self._rebound:
            self._balance(before)
        if self._held <= self._numpys_peak + LARGE:
            self.frugal_length = self._statements

    def _balance(self, before: set[Buffer | None]) -> None:
        named = set(self._named.values())
        made = {buffer for buffer in named if buffer and buffer.origin != "param"}
        new = sum(map(_bytes, made - before))
        self._numpys_peak = max(self._numpys_peak, self._held - self._freed + new)
        self._held = sum(map(_bytes, made))
        self._freed = sum(map(_bytes, self._rebound - named))


def _buffer_of(value: Any) -> Buffer | None:
    return value.buffer if isinstance(value, Tensor) else None


def _bytes(buffer: Buffer) -> int:
    return buffer.owner.size.estimate() * buffer.owner.dtype.itemsize
