"""The one assignment in which NumPy misses an overlap.

It copies a vector to a vector element by element, with no temporary, if both run the same way in
memory. When their steps differ, as in `a[::2] = a[3:13]` or `m[1] = m[:, 4]`, it may then read an
element that it has just written. Python's state is the promise, so we make the same loop.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from arrkernel.ir import ZERO, Atom, Const, Term
from arrkernel.library.context import Context
from arrkernel.library.lazy import assign, begin_write, index_scale, lazy, require_broadcasts_to
from arrkernel.library.memory import load, store
from arrkernel.library.values import Tensor

_LONGEST_TRIED = 2**16


def assign_array(ctx: Context, target: Tensor, source: Tensor) -> None:
    """`target[...] = source`."""
    gap = _gap_if_missed(ctx, target, source)
    if gap is None:
        return assign(ctx, target, lazy(ctx, source))
    require_broadcasts_to(ctx, source.shape, target.shape)
    b, count = ctx.b, target.shape[0]
    scale = index_scale(ctx, source.shape[0], count)
    written, read = Term(b, target.strides[0]), Term(b, source.strides[0] * scale)
    # NumPy goes up in memory, or down if the target starts within the source's reach.
    is_flipped = written < 0
    lead = Term(b, gap) + is_flipped.select((written - read) * (count - 1), 0)
    is_backwards = is_flipped ^ ((lead > 0) & (lead < abs(read) * count))

    def in_order(backwards: bool) -> None:
        def step(trip: Atom) -> None:
            at = count - 1 - trip if backwards else trip
            store(b, target, [at], load(b, source, [at * scale]))

        begin_write(ctx, target)
        b.loop(count, [], step)

    b.branch(
        (is_flipped ^ (read < 0)).atom,
        lambda: assign(ctx, target, lazy(ctx, source)),
        lambda: b.branch(is_backwards.atom, partial(in_order, True), partial(in_order, False)),
    )


def _gap_if_missed(ctx: Context, target: Tensor, source: Tensor) -> Atom | None:
    """How many elements the target starts after the source, if the order of the copy may matter."""
    if (target.ndim, source.ndim) != (1, 1) or target.dtype != source.dtype:
        return None
    written, read, count = target.strides[0], source.strides[0], target.shape[0]
    if read in (written, ZERO) or source.shape[0] == 1 or (written * read).interval[1] < 0:
        return None
    between = ZERO if target.buffer is source.buffer else ctx.gap(target.buffer, source.buffer)
    if between is None:
        return None
    gap = between + target.offset - source.offset
    known = [x.value for x in (gap, written, read, count) if isinstance(x, Const)]
    if len(known) == 4 and known[3] <= _LONGEST_TRIED:
        steps = np.arange(known[3])
        places = known[0] + known[1] * steps, known[2] * steps
        _, writes, reads = np.intersect1d(*places, return_indices=True)
        return gap if (writes != reads).any() else None
    return gap
