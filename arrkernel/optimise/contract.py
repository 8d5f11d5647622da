"""Shrinking temporaries, and dropping fills that nothing reads.

If only one sweep uses a temporary, and each of its points uses its own slice, the allocation moves
into the body and keeps just that slice. Repeated inwards, a matrix becomes a row and then a scalar.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from arrkernel.ir import (
    Accumulate,
    Alloc,
    Array,
    Binder,
    Block,
    Load,
    Program,
    Stmt,
    Store,
    Sweep,
    dense_strides,
)
from arrkernel.optimise.footprints import accesses
from arrkernel.optimise.structure import Restructurer, alias, substitute_statements


def contract(program: Program) -> Program:
    return _Contractor(program).run()


class _Contractor(Restructurer):
    def arrange(self, body: list[Stmt], escaping: set[Binder]) -> Sequence[Stmt]:
        allocs = {
            s.array: position
            for position, s in enumerate(body)
            if isinstance(s, Alloc) and self.aliases.is_alone(s.array)
        }
        if not allocs:
            return body
        users: defaultdict[Array, list[int]] = defaultdict(list)
        for position, s in enumerate(body):
            for array in s.free.intersection(allocs):
                users[array].append(position)  # type: ignore[index]
        arranged: dict[int, Stmt] = dict(enumerate(body))
        moving: defaultdict[int, dict[Alloc, list[int]]] = defaultdict(dict)
        for array, (first, *later) in users.items():
            alloc, user = arranged[allocs[array]], arranged[first]
            assert isinstance(alloc, Alloc)
            if not isinstance(user, Sweep):
                continue
            dropped = None if later or array in escaping else _own_dimensions(array, user)
            if dropped is not None:
                moving[first][alloc] = dropped
                del arranged[allocs[array]]
            elif alloc.fill is not None and (overwriting := _without_fill(alloc, user)):
                arranged[allocs[array]], arranged[first] = replace(alloc, fill=None), overwriting
        for position, slices in moving.items():
            sweep = _with_slices(arranged[position], slices)
            kept = {var for fold in sweep.folds for var in fold.free}
            inner = self.arrange(list(sweep.body.body), kept)
            arranged[position] = replace(sweep, body=Block(tuple(inner)))
        return list(arranged.values())


def _own_dimensions(array: Array, s: Sweep) -> list[int] | None:
    """For each axis, a dimension in which every access picks that point's own slice."""
    found = accesses(s).get(array)
    if not found or any(access.block is None for access in found):
        return None
    if any(len(getattr(access.statement, "arrays", ())) > 1 for access in found):
        return None
    dimensions = []
    for axis in s.indices:
        for dimension, at in enumerate(found[0].indices):
            step = at.coefficient(axis)
            is_own = step != 0 and not step.variables
            is_own &= s.free.issuperset((at - step * axis).variables)
            if is_own and all(access.indices[dimension] == at for access in found):
                dimensions.append(dimension)
                break
        else:
            return None
    return dimensions


def _with_slices(s: Stmt, slices: dict[Alloc, list[int]]) -> Sweep:
    allocs, changes = [], {}
    for alloc, dropped in slices.items():
        array = alloc.array
        kept = [d for d in range(len(array.shape)) if d not in dropped]
        shape = [array.shape[d] for d in kept]
        order = [kept.index(d) for d in array.order if d in kept]
        smaller = Array(array.name, array.dtype, shape, dense_strides(shape, order))
        allocs.append(replace(alloc, array=smaller))
        changes[array] = smaller, kept

    def narrow(access: Stmt) -> Stmt:
        if isinstance(access, Load | Store) and access.array in changes:
            smaller, kept = changes[access.array]
            return replace(access, array=smaller, indices=tuple(access.indices[d] for d in kept))
        if isinstance(access, Accumulate) and access.arrays[0] in changes:
            smaller, kept = changes[access.arrays[0]]
            return replace(
                access, arrays=(smaller,), indices=tuple(access.indices[d] for d in kept)
            )
        return access

    narrowed = substitute_statements(s, narrow)
    assert isinstance(narrowed, Sweep)
    return replace(narrowed, body=Block((*allocs, *narrowed.body.body)))


def _without_fill(alloc: Alloc, s: Sweep) -> Stmt | None:
    """The array's first user, if it stores every element: its own loads take the fill instead."""
    found = accesses(s).get(alloc.array, [])
    store = next((access for access in found if access.writes), None)
    if not store or not isinstance(store.statement, Store) or store.statement.contested:
        return None
    if not store.covers(alloc.array.shape, store.indices):
        return None
    early = found[: found.index(store)]
    is_pointwise = all(a.indices == store.indices and a.block is store.block for a in found)
    if not is_pointwise:
        return s if all(isinstance(access.statement, Store) for access in found) else None
    fill, loads = alloc.fill, {access.statement for access in early}
    assert fill is not None
    return substitute_statements(s, lambda x: alias(x.binds[0], fill) if x in loads else x)  # type: ignore[arg-type]
