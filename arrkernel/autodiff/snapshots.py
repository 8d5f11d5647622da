"""An array of which every trip keeps a snapshot can simply live in its tape.

A trip then reads slot `t` and writes slot `t + 1`, and copies only the border that it leaves alone.
So keeping a stencil's history costs little more than stepping it between two buffers.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from arrkernel.autodiff.nests import edited, edited_inside, is_known_outside, loads, writes
from arrkernel.autodiff.tapes import Tape
from arrkernel.autodiff.windows import Window, whole, window_of
from arrkernel.ir import (
    ZERO,
    Array,
    Atom,
    Block,
    Builder,
    Load,
    Loop,
    Stmt,
    Store,
    Sweep,
    product,
)
from arrkernel.library.memory import points


def live_in_tapes(block: Block, tapes: Sequence[Tape]) -> Block:
    snapshots = {array: memory for tape in tapes for array, memory in tape.snapshots.items()}

    def change(s: Stmt) -> list[Stmt] | None:
        if not isinstance(s, Loop):
            return None
        before, after = Builder(), Builder()
        before.span = after.span = s.span
        s = edited_inside(s, change)
        assert isinstance(s, Loop)
        for saving in s.body.body:
            for tape in writes(saving) if isinstance(saving, Sweep) else ():
                if tape in snapshots and tape in s.free:
                    s = _move_in(s, tape, snapshots[tape], before, after)
        return [*before.statements, s, *after.statements]

    return edited(block, change) if snapshots else block


def _move_in(s: Loop, tape: Array, memory: Array, before: Builder, after: Builder) -> Loop:
    body = [x for x in s.body.body if tape not in writes(x)]
    writers = [x for x in body if memory in writes(x)]
    box = _stored_box(writers[0], memory) if writers else None
    if box is None:
        return s
    first, trips = body.index(writers[0]), tape.shape[0] - 1
    is_border_fixed = len(writers) == 1 and is_known_outside(s, *box.starts, *box.widths)
    inside = Builder()
    inside.span = s.span
    for part in () if is_border_fixed else _border(box, memory):
        with points(inside, part.widths, memory.order) as at:
            place = part.shifted(at)
            inside.store(tape, [s.index + 1, *place], inside.load(tape, [s.index, *place]))
    old = edited(Block(tuple(body[:first])), partial(_redirect, memory, tape, s.index))
    rest = (body[first], *inside.statements, *body[first + 1 :])
    new = edited(Block(rest), partial(_redirect, memory, tape, s.index + 1))
    moved = replace(s, body=Block(old.body + new.body, s.body.results))
    if memory in moved.free:  # An operator reads it, or something accumulates into it.
        return s
    whole(memory).save(before, memory, tape, [ZERO])
    for part in _border(box, memory) if is_border_fixed else ():
        with points(before, [trips, *part.widths], tape.order) as (trip, *at):
            place = part.shifted(at)
            before.store(tape, [trip + 1, *place], before.load(memory, place))
    whole(memory).restore(after, memory, tape, [trips])
    return moved


def _stored_box(s: Stmt, array: Array) -> Window | None:
    """The box of an array of which a statement stores every element, if it does only that."""
    (store, around), *others = writes(s)[array]
    if others or len(around) != 1 or not isinstance(s, Sweep) or array in loads(s):
        return None
    box = window_of(s, array)
    is_plain = isinstance(store, Store) and not store.contested
    is_full = box.size == product(s.extents) and all(n.interval[0] > 0 for n in s.extents)
    return box if is_plain and is_full else None


def _border(box: Window, array: Array) -> list[Window]:
    parts = []
    for axis, size in enumerate(array.shape):
        end = box.starts[axis] + box.widths[axis]
        for start, width in ((ZERO, box.starts[axis]), (end, size - end)):
            starts = (*box.starts[:axis], start, *[ZERO] * len(array.shape[axis + 1 :]))
            parts.append(Window(starts, (*box.widths[:axis], width, *array.shape[axis + 1 :])))
    return [part for part in parts if part.size != 0]


def _redirect(memory: Array, tape: Array, slot: Atom, s: Stmt) -> list[Stmt] | None:
    if isinstance(s, Load | Store) and s.array is memory:
        return [replace(s, array=tape, indices=(slot, *s.indices))]
    return None if memory in s.free else [s]
