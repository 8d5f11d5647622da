"""Small rewrites of a task: fills become sweeps, and local counts become 32-bit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from arrkernel.cuda.kernels.kernel import Job
from arrkernel.cuda.kernels.surveys import (
    Origins,
    edited,
    placed,
    repeats,
    with_bodies,
)
from arrkernel.ir import (
    INT32,
    INT64,
    Accumulate,
    Alloc,
    Array,
    Atom,
    Builder,
    Const,
    Load,
    Op,
    Stmt,
    Var,
    primitive,
    product,
    total,
)
from arrkernel.optimise.structure import bodies


def fills_as_sweeps(statements: Sequence[Stmt]) -> tuple[Stmt, ...]:
    def edit(s: Stmt) -> Iterator[Stmt]:
        if not isinstance(s, Alloc) or s.fill is None:
            yield s
            return
        b, order = Builder(), s.array.order
        b.span = s.span
        with b.sweep([s.array.shape[axis] for axis in order]) as sweep:
            b.store(
                s.array, [sweep.indices[order.index(axis)] for axis in range(len(order))], s.fill
            )
        yield from (replace(s, fill=None), *b.statements)

    return edited(statements, edit)


def counts_fit(job: Job, updates: Sequence[tuple[Accumulate, Sequence[Stmt]]]) -> bool:
    """Whether accumulations, each with the statements around it, only count, and within int32."""
    times = [[repeats(outer) for outer in around] for _, around in updates]
    if any(None in each for each in times):
        return False
    is_counting = all(job.sizes.counts(s.operator.primitive, s.values[0]) for s, _ in updates)
    return is_counting and job.sizes.is_narrow(
        total(product(job.sizes.bound(count) for count in each if count) for each in times)
    )


def narrow_counts(job: Job, statements: tuple[Stmt, ...]) -> tuple[Stmt, ...]:
    """Keep a local int64 histogram of counts in int32, for which shared memory has an atomic."""
    statements = tuple(with_bodies(s, lambda body: narrow_counts(job, body)) for s in statements)
    for alloc in statements:
        if not (isinstance(alloc, Alloc) and alloc.fill == 0 and alloc.array.dtype == INT64):
            continue
        wide = alloc.array
        users = [pair for s in statements if wide in s.free for pair in placed(s)]
        updates = [(s, at) for s, at in users if isinstance(s, Accumulate) and s.arrays == (wide,)]
        is_only_counted = all(
            isinstance(s, Load) or bodies(s) or wide not in s.free or (s, at) in updates
            for s, at in users
        )
        is_alone = wide not in Origins(job.task.program.body).passed_on
        if updates and is_only_counted and is_alone and counts_fit(job, updates):
            statements = _narrowed(statements, alloc)
    return statements


def _narrowed(statements: Sequence[Stmt], alloc: Alloc) -> tuple[Stmt, ...]:
    wide = alloc.array
    narrow = Array(wide.name, INT32, wide.shape, wide.strides)

    def edit(s: Stmt) -> Iterator[Stmt]:
        value = Var("", INT32)
        if s is alloc:
            yield Alloc(narrow, Const(0, INT32), span=s.span)
        elif isinstance(s, Load) and s.array is wide:
            yield replace(s, result=value, array=narrow)
            yield Op(s.result, "cast", (value,), span=s.span)
        elif isinstance(s, Accumulate) and s.arrays == (wide,):
            yield Op(value, "cast", s.values, span=s.span)
            yield replace(s, arrays=(narrow,), operator=primitive("add", INT32), values=(value,))
        else:
            yield s

    return edited(statements, edit)


def unflattened(b: Builder, flat: Atom, shape: Sequence[Atom]) -> list[Atom]:
    indices: list[Atom] = []
    for size in reversed(shape[1:]):
        flat, remainder = b.divmod(flat, size)
        indices.insert(0, remainder)
    return [flat, *indices][: len(shape)]
