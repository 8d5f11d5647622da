"""Dropping what nothing later reads. This is what makes tapes minimal.

Reverse mode saves and recomputes everything that it might need, and leaves the choice to this pass.
Unlike the optimiser's, it follows the order of statements: a store is dead if its array is not read
afterwards, whatever was read before.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from arrkernel.autodiff.emit import Again
from arrkernel.autodiff.nests import loads, passes_pointers, targets, writes
from arrkernel.ir import (
    Accumulate,
    Alloc,
    Array,
    Block,
    Check,
    If,
    Load,
    Loop,
    Op,
    Stmt,
    Store,
    Sweep,
    Value,
    variables_of,
)

Live = set[Any]  # Variables, and for an array whose elements will be read, `_contents(array)` too.


def _contents(array: Array) -> tuple[Array]:
    return (array,)


def prune(block: Block, wanted: Collection[Array] | None = None) -> Block:
    """Keep the results, the checks, and the writes to `wanted`: by default, all outer arrays."""
    outer = [a for a in block.free if isinstance(a, Array)] if wanted is None else wanted
    return _block(block, set(map(_contents, outer)))


def _use(live: Live, values: Sequence[Value | None]) -> None:
    for value in values:
        if value is not None:
            live.update(variables_of(value))
        if isinstance(value, Array):
            live.add(_contents(value))


def _only(values: Sequence[Any], kept: Sequence[bool]) -> tuple[Any, ...]:
    return tuple(value for value, is_kept in zip(values, kept) if is_kept)


def _block(block: Block, live: Live, kept: Sequence[bool] | None = None) -> Block:
    results = block.results if kept is None else _only(block.results, kept)
    _use(live, results)
    body: dict[int, Stmt] = {}
    repeats = []
    for position in reversed(range(len(block.body))):
        s = block.body[position]
        if isinstance(s, Check) and isinstance(s.reason, Again):
            repeats.append(position)
        elif (pruned := _statement(s, live)) is not None:
            body[position] = pruned
    if body and repeats:
        _keep_cheap_checks(block.body, repeats, body, live)
    statements = tuple(body[position] for position in sorted(body))
    is_whole = statements == block.body and len(results) == len(block.results)
    return block if is_whole else Block(statements, results)


def _keep_cheap_checks(
    statements: Sequence[Stmt], repeats: list[int], body: dict[int, Stmt], live: Live
) -> None:
    """A repeated check that needs only integer ops on what is computed anyway may be a bounds
    check of what is left. Any other cannot be."""
    definers = {var: position for position, s in enumerate(statements) for var in s.binds}
    for start in repeats:
        needed, pending = {start}, list(statements[start].free)
        while pending:
            var = pending.pop()
            position = definers.get(var)
            if var in live or position is None or position in needed:
                continue
            s = statements[position]
            if not isinstance(s, Op) or any(arg.dtype.kind == "f" for arg in s.args):
                break
            needed.add(position)
            pending += s.free
        else:
            for position in needed:
                body[position] = statements[position]
                live.update(statements[position].free, statements[position].binds)


def _statement(s: Stmt, live: Live) -> Stmt | None:
    match s:
        case Sweep():
            return _sweep(s, live)
        case Loop() | If() if not passes_pointers(s):
            return _loop(s, live) if isinstance(s, Loop) else _branch(s, live)
        case Store() | Accumulate():
            if live.isdisjoint(map(_contents, targets(s))):
                return None
            live.update(map(_contents, targets(s)))
        case _ if not isinstance(s, Check) and live.isdisjoint(s.binds):
            return None
        case Alloc():
            live.discard(_contents(s.array))
    live.update(s.free)
    if not isinstance(s, Op | Store | Alloc):
        arrays = [s.array] if isinstance(s, Load) else s.free
        live.update(_contents(array) for array in arrays if isinstance(array, Array))
    return s


def _sweep(s: Sweep, live: Live) -> Stmt | None:
    folds = tuple(fold for fold in s.folds if not live.isdisjoint(fold.results))
    for fold in folds:
        live.update(fold.free, map(_contents, loads(fold)))
    body = _block(s.body, live)
    if not (body.body or folds):
        return None
    _use(live, s.extents)
    live.update(s.segment.free if s.segment else ())
    if body is not s.body or len(folds) < len(s.folds):
        s = replace(s, body=body, folds=folds)
    live.difference_update(_contents(array) for array in writes(s) if _overwrites(s, array))
    return s


def _overwrites(s: Sweep, array: Array) -> bool:
    (store, around), *others = writes(s)[array]
    if others or len(around) > 1 or not isinstance(store, Store) or array in loads(s):
        return False
    spanned = {(at, size) for at, size in zip(store.indices, array.shape) if size != 1}
    return spanned == set(zip(s.indices, s.extents)) and len(spanned) == len(s.indices) == sum(
        size != 1 for size in array.shape
    )


def _branch(s: If, live: Live) -> Stmt | None:
    kept = [result in live for result in s.results]
    other = set(live)
    then, otherwise = _block(s.then, live, kept), _block(s.otherwise, other, kept)
    live |= other
    if not (then.body or otherwise.body or any(kept)):
        return None
    _use(live, [s.condition])
    if then is s.then and otherwise is s.otherwise:
        return s
    return replace(s, then=then, otherwise=otherwise, results=_only(s.results, kept))


def _loop(s: Loop, live: Live) -> Stmt | None:
    kept = [result in live for result in s.results]
    inside = set(live)
    while True:
        before = kept, {item for item in inside if isinstance(item, tuple)}
        body = _block(s.body, inside, kept)
        inside |= before[1]
        if not (body.body or any(kept)):
            return None
        kept = [
            is_kept or var in inside or var is s.condition for var, is_kept in zip(s.carried, kept)
        ]
        if before == (kept, {item for item in inside if isinstance(item, tuple)}):
            break
    live |= inside
    _use(live, [s.trips, *_only(s.initial, kept)])
    if body is s.body:
        return s
    carried, initial, results = (_only(each, kept) for each in (s.carried, s.initial, s.results))
    return replace(s, carried=carried, initial=initial, body=body, results=results)
