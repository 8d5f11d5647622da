"""Rewrites of one block that make it easier to cut into kernels."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from arrkernel.ir import (
    TRUE,
    Aliases,
    Alloc,
    Array,
    Binder,
    Block,
    Builder,
    If,
    Load,
    Loop,
    Stmt,
    Store,
    Value,
    Var,
    View,
    dense_strides,
    variable_like,
    variables_of,
    walk,
)
from arrkernel.runtime.offload.steps import Together, last_uses
from arrkernel.runtime.offload.work import has_sweep


def is_dense(array: Array) -> bool:
    dense = dense_strides(array.shape, array.order)
    return all(a == b or size == 1 for a, b, size in zip(array.strides, dense, array.shape))


def fills_as_sweeps(block: Block, on_device: set[Array]) -> list[Stmt]:
    """Fill arrays by sweeps, as late as can be, so that those of one shape share a sweep.

    An array that a kernel is not the first to touch keeps its fill, which the host does.
    """
    first_use: dict[Binder, int] = {}
    for position, statement in enumerate(block.body):
        for binder in statement.free:
            first_use.setdefault(binder, position)
    due: defaultdict[int, dict[object, list[Alloc]]] = defaultdict(dict)
    body: list[Stmt] = []
    for position, statement in enumerate(block.body):
        for allocations in due.pop(position, {}).values():
            body += _fill(allocations)
        if isinstance(statement, Alloc) and statement.fill is not None:
            first = first_use.get(statement.array, len(block.body))
            is_serial = any(
                isinstance(user, Loop) and not has_sweep(user)
                for user in block.body[first : first + 1]
            )
            if statement.array in on_device and not is_serial:
                layout = statement.array.shape, statement.array.strides
                due[first].setdefault(layout, []).append(statement)
                statement = replace(statement, fill=None)
        body.append(statement)
    for allocations in due.pop(len(block.body), {}).values():
        body += _fill(allocations)
    return body


def _fill(allocations: Sequence[Alloc]) -> list[Stmt]:
    b = Builder()
    b.span = allocations[0].span
    with _each_element(b, allocations[0].array) as at:
        for allocation in allocations:
            assert allocation.fill is not None
            b.store(allocation.array, at, allocation.fill)
    return b.statements


@contextmanager
def _each_element(b: Builder, array: Array) -> Iterator[list[Var]]:
    """A sweep over an array, in the order of its memory."""
    order = array.order
    with b.sweep([array.shape[axis] for axis in order]) as sweep:
        yield [sweep.indices[order.index(axis)] for axis in range(len(order))]


def floats_in_memory(loop: Loop) -> list[Stmt]:
    """Carry in memory the floats that come from kernels, so that no trip waits for the device."""
    from_device: set[Binder] = set()
    for statement in loop.body.body:
        if has_sweep(statement) or not from_device.isdisjoint(statement.free):
            from_device.update(statement.binds)
    cells = {
        number: Array(var.name, var.dtype, ())
        for number, var in enumerate(loop.carried)
        if isinstance(var, Var)
        and var.dtype.kind == "f"
        and loop.body.results[number] in from_device
    }
    if loop.condition or not cells:
        return [loop]

    def kept(values: Sequence[Value]) -> tuple:
        return tuple(value for number, value in enumerate(values) if number not in cells)

    def loads(variables: Sequence) -> list[Stmt]:
        return [Load(variables[n], cell, (), span=loop.span) for n, cell in cells.items()]

    def stores(values: Sequence) -> list[Stmt]:
        return [Store(cell, (), values[n], span=loop.span) for n, cell in cells.items()]

    body = (*loads(loop.carried), *loop.body.body, *stores(loop.body.results))
    slimmer = replace(
        loop,
        carried=kept(loop.carried),
        initial=kept(loop.initial),
        body=Block(body, kept(loop.body.results)),
        results=kept(loop.results),
    )
    return [*map(Alloc, cells.values()), *stores(loop.initial), slimmer, *loads(loop.results)]


class PointerResults:
    """A kernel cannot hand a pointer back. So a loop that runs in one copies the arrays that it
    carried into new ones, where nothing could tell a copy from the original."""

    def __init__(self, body: Sequence[Stmt], results: Sequence[Value], aliases: Aliases) -> None:
        self._aliases = aliases
        self._last_use = last_uses(body, results)
        self._bound_at: dict[Binder, int] = {}
        self._inside: dict[Binder, int] = {}
        for position, statement in enumerate(body):
            self._bound_at.update(dict.fromkeys(statement.binds, position))
            for inner in walk(statement):
                carried = inner.carried if isinstance(inner, Loop) else ()
                nested = () if inner is statement else inner.binds
                self._inside.update(dict.fromkeys((*carried, *nested), position))

    def live(self, statement: Stmt) -> list[Array]:
        return [r for r in statement.binds if isinstance(r, Array) and r in self._last_use]

    def copied(self, loop: Loop, position: int) -> list[Stmt] | None:
        """Statements that do what `loop` does, with the loop in a `Together`; or None."""
        live = self.live(loop)
        if not all(is_dense(r) and {*variables_of(r)[1:]}.isdisjoint(loop.results) for r in live):
            return None
        if all(self._is_last_reference(result, position) for result in live):
            return _with_copies(loop, live)
        if all(self._is_made_by_last_trip(loop, result) for result in live):
            return _unless_no_trips(loop, live)
        return None

    def _is_last_reference(self, result: Array, position: int) -> bool:
        def is_out_of_reach(other: Array) -> bool:
            if other in self._inside or self._bound_at.get(other, -1) > position:
                return True
            return other in self._bound_at and self._last_use.get(other, -1) <= position

        return all(map(is_out_of_reach, self._aliases.closure([result]) - {result}))

    def _is_made_by_last_trip(self, loop: Loop, result: Array) -> bool:
        made = loop.body.results[loop.results.index(result)]
        yielded = [value for value in loop.body.results if isinstance(value, Array)]
        is_new = any(isinstance(s, Alloc) and s.array is made for s in loop.body.body)
        viewed = any(isinstance(s, View) and s.base is made for s in walk(loop))
        return is_new and not viewed and sum(self._aliases.overlap(made, y) for y in yielded) == 1  # type: ignore[arg-type]


def _with_copies(loop: Loop, live: Sequence[Array]) -> list[Stmt]:
    inner = {result: result.fresh({}) for result in live}
    b = Builder()
    b.span = loop.span
    b.emit(replace(loop, results=tuple(inner.get(r, r) for r in loop.results)))  # type: ignore[arg-type]
    for result, source in inner.items():
        with _each_element(b, result) as at:
            b.store(result, at, b.load(source, at))
    scalars = tuple(result for result in loop.results if isinstance(result, Var))
    return [*map(Alloc, live), Together(b.finish(), scalars, span=loop.span)]


def _unless_no_trips(loop: Loop, live: Sequence[Array]) -> list[Stmt]:
    """With no trips the results are the initial arrays themselves, which must not be copied."""
    b = Builder()
    enters = b.op("lt", 0, loop.trips) if loop.trips else TRUE
    if loop.condition:
        enters = b.op("and", enters, loop.initial[loop.carried.index(loop.condition)])  # type: ignore[arg-type]
    renamed = {result: variable_like(result) for result in loop.results}
    inner = replace(loop, results=tuple(renamed.values()))
    wanted = [r for r in loop.results if isinstance(r, Var) or r in live]
    statements = _with_copies(inner, [renamed[result] for result in live])  # type: ignore[misc]
    then = Block(tuple(statements), tuple(renamed[result] for result in wanted))
    otherwise = Block((), tuple(loop.initial[loop.results.index(result)] for result in wanted))
    return [*b.statements, If(enters, then, otherwise, tuple(wanted), span=loop.span)]
