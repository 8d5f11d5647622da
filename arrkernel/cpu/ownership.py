"""Who frees what. Each block of memory is held by exactly one *slot* of the running function.

A slot is emptied after the last statement that uses an array that it may hold. When a branch or a
loop's trip hands arrays on, their blocks move to that statement's slots, and the others are freed.
So memory never grows with trips, and after a failure it is enough to empty all the slots.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from arrkernel import ir
from arrkernel.cpu.code import NULL, Code, Value, constant

TABLE = Value("%slots", "ptr")


@dataclass(frozen=True)
class Pointer:
    """An array at run time."""

    address: Value
    owner: Value = NULL  # The start of its block, or the argument that it is part of.
    holders: frozenset[int] = frozenset()  # The slots that may hold that block.
    lanes: int = 1  # More than one: each lane has an array, and their elements alternate.


class Slots:
    def __init__(self, code: Code) -> None:
        self.code = code
        self.count = 0

    def new(self) -> int:
        self.count += 1
        return self.count - 1

    def address(self, slot: int) -> Value:
        return self.code.offset(TABLE, "ptr", slot)

    def get(self, slot: int) -> Value:
        return self.code.load(self.address(slot), "ptr")

    def put(self, slot: int, block: Value) -> None:
        self.code.store(self.address(slot), block)

    def empty(self, slot: int) -> None:
        self.code.call("void", "ark_empty_slots", self.address(slot), constant(1))

    def empty_all(self) -> None:
        if self.count:
            self.code.call("void", "ark_empty_slots", TABLE, constant(self.count))

    def declare(self) -> None:
        """Call once the function is written."""
        table = f"[{self.count} x ptr]"
        self.code.prologue.append(f"  {TABLE.name} = alloca {table}")
        self.code.prologue.append(
            f"  call void @llvm.memset({TABLE}, i8 0, i64 {8 * self.count}, i1 0)"
        )

    def hand_on(
        self, kept: Sequence[Pointer], targets: Sequence[int], sources: Iterable[int]
    ) -> None:
        """Move the blocks of `kept` from `sources` to `targets`, and free the sources' others."""
        code = self.code
        held = {slot: self.get(slot) for slot in sorted(sources)}
        moved = []
        for pointer in kept:
            block = NULL
            for slot in sorted(pointer.holders.intersection(held)):
                is_it = code.compare("eq", held[slot], pointer.owner)
                block = code.select(is_it, held[slot], block)
                held[slot] = code.select(is_it, NULL, held[slot])
            moved.append(block)
        for slot, block in held.items():
            code.call("void", "ark_free", block)
            self.put(slot, NULL)
        for slot, block in zip(targets, moved, strict=True):
            self.put(slot, block)


class Lifetimes:
    """The slots that the statements of one block have filled, and when each can be emptied."""

    def __init__(self, block: ir.Block, slots: Slots) -> None:
        self.block, self.slots = block, slots
        self.needed_until: dict[int, int] = {}
        self._last_use: dict[ir.Binder | ir.Value, int] | None = None

    def own(self, slot: int) -> None:
        self.needed_until[slot] = -1

    def after(self, position: int, bound: Iterable[tuple[ir.Array, Pointer]]) -> None:
        """Note the arrays that a statement has bound, and free what nothing later needs."""
        if self._last_use is None:
            body = self.block.body
            self._last_use = {var: at for at in range(position, len(body)) for var in body[at].free}
            self._last_use.update(dict.fromkeys(self.block.results, len(body)))
        for array, pointer in bound:
            for slot in pointer.holders.intersection(self.needed_until):
                last_use = self._last_use.get(array, position)
                self.needed_until[slot] = max(self.needed_until[slot], last_use)
        for slot in [slot for slot, last in self.needed_until.items() if last <= position]:
            self.slots.empty(slot)
            del self.needed_until[slot]
