"""What the points of a sweep have in common, and so in which ways they may run at once."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

from arrkernel import ir

Access = ir.Load | ir.Store | ir.Accumulate
_LONGEST_TRAIL = 1 << 17  # Bytes. What was fetched that long ago is still in the cache.


def arrays_of(access: Access) -> tuple[ir.Array, ...]:
    return access.arrays if isinstance(access, ir.Accumulate) else (access.array,)


def joins_of(sweep: ir.Sweep) -> list[ir.Fold | ir.Scan]:
    return [*sweep.folds, *sweep.scans]


def is_dense(array: ir.Array) -> bool:
    """Whether the elements fill the memory from the pointer on, with no gaps."""
    wanted = ir.dense_strides(array.shape, array.order)
    return all(size == 1 or a == b for size, a, b in zip(array.shape, array.strides, wanted))


def is_loop(statement: ir.Stmt) -> bool:
    return isinstance(statement, (ir.Sweep, ir.Loop))


def definition(sweep: ir.Sweep, value: ir.Atom, op: str) -> ir.Op | None:
    """The statement of the sweep's own body that makes `value`, if it is that op."""
    for statement in sweep.body.body:
        if isinstance(statement, ir.Op) and statement.result is value:
            return statement if statement.op == op else None
    return None


class Sharing:
    def __init__(self, sweep: ir.Sweep, aliases: ir.Aliases) -> None:
        self.sweep, self.aliases = sweep, aliases
        self.statements = list(ir.walk(sweep.body))
        self.accesses = [s for s in self.statements if isinstance(s, Access)]
        self.is_innermost = not any(map(is_loop, self.statements))

    @cached_property
    def is_ordered(self) -> bool:
        """Whether the results depend on the order of the points, beyond rounding."""
        sweep = self.sweep
        return bool(sweep.scans or self.scatters) or not all(
            fold.operator.commutes for fold in sweep.folds
        )

    @cached_property
    def has_fixed_operators(self) -> bool:
        """Whether the operators that join points read nothing that the points define."""
        sweep = self.sweep
        operators = [join.operator for join in joins_of(sweep)]
        operators += [update.operator for update in self.updates]
        return all(operator.free <= sweep.free for operator in operators)

    def allows_lanes(self, axis: int) -> bool:
        sweep = self.sweep
        is_last = axis == len(sweep.indices) - 1
        if not self.has_fixed_operators or (self.is_ordered and not is_last):
            return False
        for statement in self.statements:
            passes_arrays = any(isinstance(binder, ir.Array) for binder in statement.binds)
            if passes_arrays and not isinstance(statement, ir.Alloc):
                return False
        # One scatter writes its lanes in order. Two, or one in a loop, would take turns.
        return all(
            self.keeps_apart(store.array, axis)
            or (len(self.touching(store.array)) == 1 and store in _outside_loops(sweep.body))
            for store in self.scatters
        )

    def histograms(self, axis: int) -> list[ir.Accumulate] | None:
        """One update of each histogram that threads along `axis` need their own copies of.

        None if threads cannot share this axis at all.
        """
        if not self.has_fixed_operators or (self.is_ordered and axis):
            return None
        if not all(self.keeps_apart(store.array, axis) for store in self.scatters):
            return None
        found: dict[tuple[ir.Array, ...], ir.Accumulate] = {}
        for update in self.updates:
            if all(self.keeps_apart(array, axis) for array in update.arrays):
                continue
            for array in update.arrays:
                alike = all(
                    isinstance(other, ir.Accumulate)
                    and (other.arrays, other.operator) == (update.arrays, update.operator)
                    for other in self.touching(array)
                )
                same_layout = array.strides == update.arrays[0].strides
                if not (alike and same_layout and array in self.sweep.free and is_dense(array)):
                    return None
            found[update.arrays] = update
        return None if found and self.sweep.scans else list(found.values())

    @cached_property
    def outer_arrays(self) -> set[ir.Array]:
        """The variables that may point to memory from outside the sweep."""
        return self.aliases.closure(a for a in self.sweep.free if isinstance(a, ir.Array))

    @cached_property
    def scatters(self) -> list[ir.Store]:
        stores = [s for s in self.accesses if isinstance(s, ir.Store) and s.contested]
        return [store for store in stores if store.array in self.outer_arrays]

    @cached_property
    def updates(self) -> list[ir.Accumulate]:
        updates = [s for s in self.accesses if isinstance(s, ir.Accumulate)]
        return [each for each in updates if not self.outer_arrays.isdisjoint(each.arrays)]

    @cached_property
    def trailing(self) -> set[tuple[ir.Array, ir.Atom]]:
        """The offsets that follow a little behind another, as most of a stencil's do."""
        places = {(a, a.offset(s.indices)) for s in self.accesses for a in arrays_of(s)}
        shifts = defaultdict(list)
        for array, offset in places:
            shift = offset.terms.get((), 0)
            shifts[array, offset - shift].append(shift)
        return {
            (array, shared + shift)
            for (array, shared), group in shifts.items()
            for shift, following in pairwise(sorted(group))
            if (following - shift) * array.dtype.itemsize <= _LONGEST_TRAIL
        }

    def touching(self, array: ir.Array) -> list[Access]:
        overlapping = self.aliases.closure([array])
        return [s for s in self.accesses if not overlapping.isdisjoint(arrays_of(s))]

    def keeps_apart(self, array: ir.Array, axis: int) -> bool:
        """Whether points that differ along `axis` touch different elements of the array."""
        accesses, var = self.touching(array), self.sweep.indices[axis]
        if array not in self.sweep.free or any(array not in arrays_of(s) for s in accesses):
            return False
        for at, *others in zip(*(access.indices for access in accesses)):
            step = at.coefficient(var)
            is_own = isinstance(step, ir.Const) and step != 0 and all(at == o for o in others)
            if is_own and self.sweep.free.issuperset((at - step * var).variables):
                return True
        return False


def _outside_loops(block: ir.Block) -> Iterator[ir.Stmt]:
    for statement in block.body:
        yield statement
        if isinstance(statement, ir.If):
            yield from _outside_loops(statement.then)
            yield from _outside_loops(statement.otherwise)
