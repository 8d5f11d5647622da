"""Taking one accumulation out of its nest, so that it can be computed in whatever order suits it.

Its value is a *slice* of the nest: the scalar code that it depends on, at each level. Whatever else
it depends on (an inner fold, a scan, a carried variable, a local array) stays in the nest, which
*exports* it to an array with one slot for each point. So the derivative of a matrix that every row
of a map multiplies becomes an export of rows and then one matrix product.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from arrkernel.autodiff.emit import Replay, zero
from arrkernel.autodiff.nests import Write, bodies, counters, is_known_outside, loads, writes
from arrkernel.autodiff.prune import prune
from arrkernel.ir import (
    Accumulate,
    Alloc,
    Array,
    Atom,
    Block,
    Builder,
    Check,
    If,
    Load,
    Loop,
    Op,
    Stmt,
    Var,
    dense_strides,
    product,
    walk,
)
from arrkernel.library.memory import points


@dataclass
class _Level:
    """One of the blocks around the accumulation."""

    owner: Stmt
    block: Block
    inner: Stmt  # The statement of the block that is, or holds, the accumulation.
    extents: dict[Var, Atom]  # Of this level and those around it.
    slice: tuple[Stmt, ...] = ()
    exports: dict[Any, Array] = field(default_factory=dict)  # For scalars and local arrays.

    @property
    def earlier(self) -> tuple[Stmt, ...]:
        return self.block.body[: self.block.body.index(self.inner)]

    def export(self, value: Atom | Array) -> None:
        shape, order = list(self.extents.values()), list(range(len(self.extents)))
        if isinstance(value, Array):
            order += [axis + len(shape) for axis in value.order]
            shape += value.shape
        name = getattr(value, "name", "")
        self.exports[value] = Array(name, value.dtype, shape, dense_strides(shape, order))


class Contribution:
    def __init__(self, write: Write) -> None:
        assert isinstance(write.statement, Accumulate)
        self.write, self.nest = write, write.around[0]
        (self.value,) = write.statement.values
        self.levels: list[_Level] = []
        extents: dict[Var, Atom] = {}
        for owner, inner in zip(write.around, (*write.around[1:], write.statement)):
            extents = extents | dict(counters(owner))
            block = next(body for body in bodies(owner) if inner in body.body)
            self.levels.append(_Level(owner, block, inner, extents))
        self._slice()
        # Exporting the value itself is never more than one element for each point.
        self.is_direct = 0 < product(extents.values()).estimate() <= self.exported
        if self.is_direct:
            self._slice(is_direct=True)

    @property
    def exports(self) -> list[Array]:
        return [array for level in self.levels for array in level.exports.values()]

    @property
    def exported(self) -> int:
        """Roughly how many elements."""
        return sum(max(array.size.estimate(), 1) for array in self.exports)

    def _slice(self, is_direct: bool = False) -> None:
        wanted: set[Any] = set() if is_direct else set(self.value.variables)
        for depth, level in reversed(list(enumerate(self.levels))):
            readable = self._readable(depth)
            light = [s for s in level.earlier if self._is_light(s, readable)]
            sliced = prune(Block(tuple(light), tuple(v for v in wanted if isinstance(v, Var))))
            level.slice, level.exports = sliced.body, {}
            wanted = {array for array in wanted if isinstance(array, Array)} | sliced.free
            carried = level.owner.carried if isinstance(level.owner, Loop) else ()
            for binder in (*carried, *(each for s in level.earlier for each in s.binds)):
                if binder in wanted:
                    wanted.remove(binder)
                    level.export(binder)
            wanted.update(level.owner.condition.variables if isinstance(level.owner, If) else ())
        if is_direct:
            self.levels[-1].export(self.value)

    def _readable(self, depth: int) -> set[Array]:
        """The arrays that hold the same elements all through a level, and whose size is known."""
        found = {array for array in loads(self.nest) if array not in writes(self.nest)}
        for level in self.levels[:depth]:
            own = (s.array for s in level.earlier if isinstance(s, Alloc))
            found.update(
                array
                for array in own
                if array not in writes(level.inner) and is_known_outside(self.nest, *array.shape)
            )
        return found

    @staticmethod
    def _is_light(s: Stmt, readable: set[Array]) -> bool:
        return all(
            isinstance(x, Op | Check | If) or (isinstance(x, Load) and x.array in readable)
            for x in walk(s)
        )

    def exporting(self) -> dict[Stmt, list[Stmt]]:
        """The statements to put in front of each of the nest's."""
        found = {}
        for level in self.levels:
            b, slot = Builder(), list(level.extents)
            b.span = level.inner.span
            for value, array in level.exports.items():
                if isinstance(value, Array):
                    with points(b, value.shape, value.order) as at:
                        b.store(array, [*slot, *at], b.load(value, at))
                else:
                    b.store(array, slot, value)
            found[level.inner] = b.statements
        return found

    def at(self, b: Builder, values: Mapping[Any, Any]) -> Atom:
        """Emit the value at one point. `values` has the counters, the exports and the outside."""
        reader = _Reader(b, values)

        def descend(depth: int) -> Atom:
            if depth == len(self.levels):
                return reader.value(self.value)
            level = self.levels[depth]

            def inside() -> list[Atom]:
                reader.enter(level)
                return [descend(depth + 1)]

            if not isinstance(level.owner, If):
                return inside()[0]
            arms: list[Any] = [inside, lambda: [zero(self.value)]]
            arms = arms if level.block is level.owner.then else arms[::-1]
            return b.branch(reader.value(level.owner.condition), *arms)[0]

        return descend(0)


class _Reader(Replay):
    def __init__(self, b: Builder, values: Mapping[Any, Any]) -> None:
        super().__init__(b, values)
        self.rows: dict[Array, tuple[Array, Sequence[Atom]]] = {}

    def enter(self, level: _Level) -> None:
        slot = self.each(list(level.extents))
        for value, array in level.exports.items():
            if isinstance(value, Array):
                self.rows[value] = self.value(array), slot
            else:
                self.values[value] = self.b.load(self.value(array), slot)
        self.splice(Block(level.slice))

    def load(self, s: Load) -> None:
        array, slot = self.rows.get(s.array) or (self.value(s.array), ())
        self.bind([s.result], [self.b.load(array, [*slot, *self.each(s.indices)])])
