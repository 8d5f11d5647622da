"""Giving every array one name, so that a derivative can simply shadow it.

A view becomes a copy, and an array that a loop or a branch hands on is copied into a buffer. That
keeps the meaning unless memory is written under one name and then read under another, which is left
to `arenas`. The optimiser removes most of the copies again.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from arrkernel.autodiff.arenas import in_arenas
from arrkernel.autodiff.emit import Replay, copy_into, copy_of, unflatten, visible
from arrkernel.autodiff.errors import GradientError
from arrkernel.autodiff.nests import (
    bodies,
    loads,
    passes_pointers,
    pointer_sources,
    targets,
    writes,
)
from arrkernel.errors import Span
from arrkernel.ir import (
    INT64,
    Accumulate,
    Aliases,
    Alloc,
    Array,
    Atom,
    Block,
    Builder,
    Const,
    If,
    Loop,
    Op,
    Rewriter,
    Stmt,
    Store,
    Var,
    View,
    walk,
)
from arrkernel.library.memory import points


def without_pointers(b: Builder, block: Block, private: Collection[Array]) -> Block:
    """Nothing after the block reads the `private` arrays."""
    if not any(map(passes_pointers, walk(block))):
        return block
    if entangled := _StaleReads(block).find(private):
        block = in_arenas(b, block, entangled, private)
    return _Copier(b).block(block)


class _StaleReads:
    """Finds reads of a copy whose original has changed, or of an original whose copy has."""

    def __init__(self, block: Block) -> None:
        self.block, self.aliases = block, Aliases(block)
        self.stale: dict[Array, Span | None] = {}  # With the line of the write.
        self.found: dict[Array, Span | None] = {}
        self.named: list[Any] = []  # In the order of binding.
        self.allocated: dict[Array, int] = {}  # How many had been named by then.

    def find(self, private: Collection[Array]) -> dict[Array, Span | None]:
        self.visit(self.block)
        self.read([x for x in list(self.stale) if x in self.block.free and x not in private])
        return self.found

    def read(self, values: Sequence[Any]) -> None:
        self.found |= {value: self.stale[value] for value in values if value in self.stale}

    def bind(self, binders: Sequence[Any]) -> None:
        for binder in binders:
            if isinstance(binder, Array):
                self.stale.pop(binder, None)
                self.named.append(binder)

    def write(self, array: Array, span: Span | None) -> None:
        others = self.aliases.closure([array]) - {array}
        if others and array in self.allocated:  # No older name reaches fresh memory.
            others.intersection_update(self.named[self.allocated[array] :])
        self.stale |= dict.fromkeys(others, span)

    def visit(self, block: Block) -> None:
        for s in block.body:
            if isinstance(s, Loop):
                self.read(s.initial)
                for _ in range(2):
                    self.bind(s.carried)
                    self.visit(s.body)
            elif bodies(s):
                before = self.stale
                after: dict[Array, Span | None] = {}
                for body in bodies(s):
                    self.stale = dict(before)
                    self.visit(body)
                    after |= self.stale
                self.stale = after
            elif isinstance(s, Alloc):
                self.allocated[s.array] = len(self.named)
            else:
                self.read([*loads(s), *pointer_sources(s)])
            for array in targets(s) if isinstance(s, Store | Accumulate) else ():
                self.write(array, s.span)
            self.bind(s.binds)
        self.read(block.results)


class _Copier(Rewriter):
    """A buffer may be larger than what it holds, so copies take their extents from old types."""

    def __init__(self, b: Builder) -> None:
        super().__init__(b)
        self.endings: dict[Block, tuple[dict[int, Array], Sequence[Any]]] = {}

    def point(self, array: Array, base: Array, offset: Atom) -> None:
        self.values[array] = base

    def view(self, s: View) -> None:
        view, base = s.array.fresh(self.values), s.base.fresh(self.values)
        copy = self.b.alloc(view.dtype, view.shape, order=view.order, name=view.name)
        with points(self.b, view.shape, view.order) as at:
            place = unflatten(self.b, base, self.value(s.offset) + view.offset(at))
            self.b.store(copy, at, self.b.load(self.value(s.base), place))
        self.values[s.array] = copy

    def hand_on(self, buffers: dict[int, Array], values: Sequence[Any]) -> None:
        """All at once, as in `u, v = v, u`."""
        moving = {
            k: self.value(values[k]) for k in buffers if self.value(values[k]) is not buffers[k]
        }
        sources = {
            k: copy_of(self.b, source) if source in buffers.values() else source
            for k, source in moving.items()
        }
        for k, source in sources.items():
            copy_into(self.b, buffers[k], source, self.each(values[k].shape))

    def buffers(self, s: Loop | If) -> dict[int, Array]:
        arrays = {k: array for k, array in enumerate(s.results) if isinstance(array, Array)}
        sizes = [size for array in arrays.values() for size in array.shape]
        changing = [size for size in sizes if any(var in s.results for var in size.variables)]
        largest = dict(zip(changing, self.probe(s, changing))) if changing else {}
        return {
            k: self.b.alloc(
                array.dtype,
                [largest.get(size) or self.value(size) for size in array.shape],
                order=array.order,
                name=array.name,
            )
            for k, array in arrays.items()
        }

    def probe(self, s: Loop | If, sizes: list[Atom]) -> tuple[Atom, ...]:
        """Run a statement on copies, only to learn how large its arrays become."""
        passed = [array for inner in walk(s) for array in pointer_sources(inner) if array in s.free]
        values = visible(self.values, s)
        for array in dict.fromkeys([*passed, *writes(s)]):
            typed = array.fresh(self.values)
            values[array] = self.b.alloc(array.dtype, typed.shape, order=typed.order)
            if values[array].strides != typed.strides:
                reason = "an array that changes size in a loop or a branch must start as a copy"
                raise GradientError(reason, s.span)
            copy_into(self.b, values[array], self.value(array), typed.shape)
        if isinstance(s, Loop):
            s, sizes = _tracking_largest(s, sizes)
        replay = Replay(self.b, values, is_first_run=True)
        replay.statement(s)
        return tuple(self.b.op("max", size, 0) for size in replay.each(sizes))

    def loop(self, s: Loop) -> None:
        if not passes_pointers(s):
            super().loop(s)
            return
        buffers = self.buffers(s)
        self.hand_on(buffers, s.initial)
        for k, buffer in buffers.items():
            self.values[s.carried[k]] = self.values[s.results[k]] = buffer
        scalars = {
            field: _scalars(getattr(s, field)) for field in ("carried", "initial", "results")
        }
        super().loop(replace(s, body=self.handing_on(s.body, buffers), **scalars))  # type: ignore[arg-type]

    def branch(self, s: If) -> None:
        if not passes_pointers(s) or isinstance(self.b.decided(self.value(s.condition)), Const):
            super().branch(s)
            return
        buffers = self.buffers(s)
        then, otherwise = (self.handing_on(arm, buffers) for arm in bodies(s))
        super().branch(replace(s, then=then, otherwise=otherwise, results=_scalars(s.results)))
        self.values.update({s.results[k]: buffer for k, buffer in buffers.items()})

    def splice(self, block: Block) -> tuple[Any, ...]:
        results = super().splice(block)
        if block in self.endings:
            self.hand_on(*self.endings[block])
        return results

    def handing_on(self, block: Block, buffers: dict[int, Array]) -> Block:
        """The block with only its scalar results. `splice` copies the rest into the buffers."""
        shorter = Block(block.body, _scalars(block.results))
        self.endings[shorter] = buffers, block.results
        return shorter


def _scalars(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(value for value in values if not isinstance(value, Array))


def _tracking_largest(s: Loop, sizes: list[Atom]) -> tuple[Loop, list[Atom]]:
    def sizes_in(values: Sequence[Any]) -> list[Atom]:
        return [size.substitute(dict(zip(s.results, values))) for size in sizes]

    carried, following, results = ([Var("largest", INT64) for _ in sizes] for _ in range(3))
    steps: list[Stmt] = [
        Op(new, "max", (old, size))
        for new, old, size in zip(following, carried, sizes_in(s.body.results))
    ]
    tracking = replace(
        s,
        carried=(*s.carried, *carried),
        initial=(*s.initial, *sizes_in(s.initial)),
        body=Block((*s.body.body, *steps), (*s.body.results, *following)),
        results=(*s.results, *results),
    )
    return tracking, [*results]
