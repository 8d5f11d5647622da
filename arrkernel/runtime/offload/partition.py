"""Cuts a program into kernels, calls of CPU code, and what the host does between them.

Statements that the device should run collect in a *group*, which becomes one kernel: a large sweep
with the scalar work before it and the small work after it, or several small sweeps for one block.
Whatever needs nothing from the open group goes to the host at once, ahead of it.

A scalar that a kernel computes is *remote*: it stays in a *slot* of device memory, where later
kernels read it. The host fetches it only for a size, a branch or a result, since it must wait.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from arrkernel.ir import (
    Aliases,
    Alloc,
    Array,
    Binder,
    Block,
    If,
    Load,
    Loop,
    Program,
    Stmt,
    Store,
    Sweep,
    Value,
    Var,
    View,
    effects,
    variables_of,
)
from arrkernel.runtime.offload import prepare
from arrkernel.runtime.offload.steps import CpuCall, Fetch, KernelCall, Together, last_uses
from arrkernel.runtime.offload.work import (
    BLOCK_POINTS,
    EPILOGUE_POINTS,
    Estimator,
    has_loop,
    has_sweep,
    outer_sweeps,
    sizing_variables,
)

_MOST_SWEEPS_IN_A_KERNEL = 16  # NVRTC's time grows faster than a kernel's length.
# One GPU thread makes a serial step in the time that about a thousand bytes cross the bus.
_BYTES_PER_SERIAL_STEP = 1000
_SERIAL_STEPS_PER_WAIT = 200


@dataclass(frozen=True)
class HostProgram:
    body: Block
    slots: tuple[Array, ...]
    aliases: Aliases


def partition(program: Program, merge: bool, refusals: Counter[Sweep]) -> HostProgram:
    """Without `merge`, every sweep is a kernel of its own, and loops stay on the host.

    So it is for a sweep whose kernel the generator has refused once. After twice, the CPU runs it.
    """
    whole = _Whole(program, merge, refusals)
    if any(map(has_sweep, program.body.body)):
        body = _Cutter(whole, program.body, {}).cut()
    else:
        results = tuple(
            Array(r.name, r.dtype, r.shape, r.strides) if isinstance(r, Array) else Var("", r.dtype)
            for r in program.body.results
        )
        sizes = tuple(var for var in _scalars_in(program.body.results) if var not in program.params)
        call = CpuCall(Block(program.body.body, program.body.results + sizes), results + sizes)
        body = Block((call,), results)
    return HostProgram(body, tuple(whole.slots), whole.aliases)


def _scalars_in(values: Iterable[Value]) -> list[Var]:
    found = (var for value in values for var in variables_of(value) if isinstance(var, Var))
    return list(dict.fromkeys(found))


def _touched(statement: Stmt) -> frozenset[Array]:
    return effects(statement).reads | effects(statement).writes


class _Whole:
    """What is known of the whole program."""

    def __init__(self, program: Program, merge: bool, refusals: Counter[Sweep]) -> None:
        self.merge = merge
        self.refusals = refusals
        self.aliases = Aliases(program)
        self.estimate = Estimator(program)
        self.slots: list[Array] = []
        sweeps = [sweep for statement in program.body.body for sweep in outer_sweeps(statement)]
        self.on_device = self.aliases.closure(a for sweep in sweeps for a in _touched(sweep))


class _Cutter:
    """Cuts one block. `remote` has the slot of each scalar in scope that the host does not have."""

    def __init__(self, whole: _Whole, block: Block, remote: dict[Var, Array]) -> None:
        self.whole = whole
        self.remote = dict(remote)
        self.results = block.results
        self.body = self._prepared(block)
        self.last_use = last_uses(self.body, block.results)
        self.position = 0
        self.steps: list[Stmt] = []
        self._open_group()

    def _open_group(self) -> None:
        self.group: list[Stmt] = []
        self.group_binds: set[Binder] = set()
        self.group_touches: set[Array] = set()
        self.group_checks = False
        self.parallel: list[Stmt] = []  # The members that need a launch.
        self.main: Sweep | None = None

    def _prepared(self, block: Block) -> list[Stmt]:
        filled = prepare.fills_as_sweeps(block, self.whole.on_device)
        pointers = prepare.PointerResults(filled, block.results, self.whole.aliases)
        body: list[Stmt] = []
        for position, statement in enumerate(filled):
            if isinstance(statement, Loop) and has_sweep(statement):
                if not self._fits_a_block(statement):
                    rewritten = prepare.floats_in_memory(statement)
                    self.whole.on_device.update(s.array for s in rewritten if isinstance(s, Alloc))
                    body += rewritten
                    continue
                if pointers.live(statement) and (copied := pointers.copied(statement, position)):
                    body += copied
                    continue
            body.append(statement)
        return body

    def cut(self) -> Block:
        for self.position, statement in enumerate(self.body):  # noqa: B020
            self._place(statement)
        self.position = len(self.body)
        self._close_group()
        self._bring_to_host(_scalars_in(self.results))
        return Block(tuple(self.steps), self.results)

    def _place(self, s: Stmt) -> None:
        gives_pointer = any(isinstance(r, Array) and r in self.last_use for r in s.binds)
        if isinstance(s, (Alloc, View)):
            self._bring_to_host(s.free)
            self.steps.append(s)
        elif isinstance(s, Sweep):
            self._place_sweep(s)
        elif has_sweep(s):
            if isinstance(s, Together) or (self._fits_a_block(s) and not gives_pointer):
                self._place_small(s, is_brief=not has_loop(s))
            else:
                self._place_on_host(s)
        elif has_loop(s):
            if self._is_cheaper_than_copies(s) and not gives_pointer:
                self._place_small(s, is_brief=False)
            else:
                self._place_on_cpu(s)
        elif gives_pointer:
            self._place_on_host(s)
        elif self._needs_no_device(s):
            self.steps.append(s)
        else:
            self._join(s)

    def _fits_a_block(self, s: Stmt) -> bool:
        is_refused = any(self.whole.refusals[sweep] for sweep in outer_sweeps(s))
        return self.whole.merge and not is_refused and self.whole.estimate.has_small_steps(s)

    def _is_cheaper_than_copies(self, s: Stmt) -> bool:
        """Serial work belongs on the CPU, unless it is brief and its arrays are on the device."""
        arrays = _touched(s) & s.free & self.whole.on_device
        copies = sum(map(self.whole.estimate.nbytes, arrays)) / _BYTES_PER_SERIAL_STEP  # type: ignore[arg-type]
        is_brief = self.whole.estimate.points(s) <= _SERIAL_STEPS_PER_WAIT + copies
        return self.whole.merge and bool(arrays) and is_brief

    def _needs_no_device(self, s: Stmt) -> bool:
        if not self.group_binds.isdisjoint(s.free) or any(var in self.remote for var in s.free):
            return False
        arrays = self.whole.aliases.closure(_touched(s))
        if arrays and self.group_checks:
            return False  # The check may be what keeps this access in bounds.
        return arrays.isdisjoint(self.whole.on_device) and arrays.isdisjoint(self.group_touches)

    def _place_sweep(self, s: Sweep) -> None:
        if self.whole.refusals[s] > 1:
            self._place_on_cpu(s)
            return
        if self._fits_a_block(s) and self.whole.estimate.points(s) <= EPILOGUE_POINTS:
            self._place_small(s, is_brief=True)
            return
        self._bring_to_host(sizing_variables(s))
        if not self._is_prologue(self.group, s):
            self._close_group()
        self._join(s, needs_launch=True)
        self.main = s

    def _place_small(self, s: Stmt, is_brief: bool) -> None:
        self._bring_to_host(sizing_variables(s))
        if self.main is not None:
            epilogue = sum(map(self.whole.estimate.points, [*self.parallel[1:], s]))
            if not is_brief or epilogue > BLOCK_POINTS or self.whole.refusals[self.main]:
                self._close_group()
        if len(self.parallel) >= _MOST_SWEEPS_IN_A_KERNEL:
            self._close_group()
        self._join(s, needs_launch=True)

    def _is_prologue(self, statements: Sequence[Stmt], sweep: Stmt) -> bool:
        written = self.whole.aliases.closure(effects(sweep).writes)
        return not any(
            has_sweep(s) or has_loop(s) or effects(s).writes or effects(s).reads & written
            for s in statements
        )

    def _place_on_cpu(self, s: Stmt) -> None:
        self._close_group()
        self._bring_to_host(s.free)
        self.steps.append(CpuCall(Block((s,), s.binds), s.binds, span=s.span))

    def _place_on_host(self, s: Stmt) -> None:
        self._close_group()
        if isinstance(s, Loop):
            self._bring_to_host(_scalars_in([*s.initial, *([s.trips] if s.trips else [])]))
            self.steps.append(replace(s, body=self._nested(s.body)))
        else:
            assert isinstance(s, If)
            self._bring_to_host(s.condition.variables)
            arms = self._nested(s.then), self._nested(s.otherwise)
            self.steps.append(replace(s, then=arms[0], otherwise=arms[1]))

    def _nested(self, block: Block) -> Block:
        return _Cutter(self.whole, block, self.remote).cut()

    def _join(self, s: Stmt, needs_launch: bool = False) -> None:
        self.group.append(s)
        self.group_binds.update(s.binds)
        self.group_touches.update(_touched(s))
        self.group_checks |= effects(s).checks
        if needs_launch:
            self.parallel.append(s)

    def _bring_to_host(self, wanted: Iterable[Binder]) -> None:
        wanted = set(wanted)
        if not wanted.isdisjoint(self.group_binds):
            self._close_group()
        self._fetch(wanted)

    def _fetch(self, wanted: Iterable[Binder]) -> None:
        """The wait is the cost, so one fetch takes every remote scalar."""
        if any(var in self.remote for var in wanted):
            self.steps.append(Fetch(tuple(self.remote), tuple(self.remote.values())))
            self.remote = {}

    def _close_group(self) -> None:
        group, parallel, main = self.group, self.parallel, self.main
        self._open_group()
        free = Block(tuple(group)).free
        if not parallel:  # A few scalars are not worth a launch.
            self._fetch(free)
            self.steps += group
            return
        if len(parallel) == 1 and isinstance(lone := parallel[0], Sweep):
            main = lone if self._is_prologue(group[: group.index(lone)], lone) else None
        span = parallel[0].span
        body: list[Stmt] = [
            Load(var, slot, (), span=span) for var, slot in self.remote.items() if var in free
        ]
        for member in group:
            body += member.body.body if isinstance(member, Together) else [member]
        for var in (binder for member in group for binder in member.binds):
            if isinstance(var, Var) and self.last_use.get(var, -1) >= self.position:
                slot = self.remote[var] = Array(f"{var.name or 'scalar'}_slot", var.dtype, ())
                self.whole.slots.append(slot)
                body.append(Store(slot, (), var, span=span))
        position = None if main is None else body.index(main)
        self.steps.append(KernelCall(Block(tuple(body)), position, span=span))
