"""One kernel in the making: its parameters, its memory and its checks, and at last its source."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from arrkernel.cuda.device import Limits
from arrkernel.cuda.kernels.groups import VECTOR_BYTES, WARP, Group
from arrkernel.cuda.kernels.scalars import Code, Scalars, c_type
from arrkernel.cuda.kernels.sizes import Sizes, ceiling
from arrkernel.cuda.kernels.storage import Arena, Storage
from arrkernel.cuda.kernels.text import Writer, header_for, identifier
from arrkernel.cuda.plan import KernelLaunch, Task, Word
from arrkernel.errors import CompileError
from arrkernel.ir import (
    ONE,
    Aliases,
    Array,
    Atom,
    Binder,
    Block,
    Check,
    Const,
    Node,
    Program,
    Stmt,
    Sweep,
    Var,
    effects,
)
from arrkernel.ir.facts import Facts

_MOST_PARAMETERS = 512
_BANK_ROW_BYTES = 128
_MOST_SCRATCH_BYTES = 2**30  # With more, fewer blocks take turns at the work.
_STATIC_SHARED = 4 * 1024 + 256  # Locks and a ticket.


class TooMuchShared(CompileError):
    """A kernel needs more shared memory than a block can have."""


@dataclass
class Job:
    """What the kernels of one task share."""

    task: Task
    limits: Limits
    sizes: Sizes
    local_shared: int  # The bytes of shared memory that a block's own arrays may take.
    checks: list[Check] = field(default_factory=list)

    def program(self, statements: Sequence[Stmt]) -> Program:
        return replace(self.task.program, body=Block(tuple(statements)))

    def scratch(self, name: str, dtype: np.dtype, count: Atom | int, zeroed: bool = False) -> Array:
        return self.sizes.host.alloc(dtype, [count], Const(0, dtype) if zeroed else None, name=name)

    @cached_property
    def aliases(self) -> Aliases:
        return Aliases(self.task.program)

    def written_by(self, node: Node) -> set[Array]:
        return self.aliases.closure(effects(node).writes)

    def is_aligned(self, origin: Array) -> bool:
        return origin in self.task.aligned or origin not in self.task.program.params


class Kernel:
    """`registers` spells the loads and stores that go to registers. `parallel` has the indices of
    the enclosing sweeps that run in parallel, and `depths` how many were around each Alloc."""

    def __init__(self, job: Job, statements: Sequence[Stmt], threads: int) -> None:
        program = job.program(statements)
        self.job, self.sizes, self.threads = job, job.sizes, threads
        self.sizes.learn(statements)
        self.out = Writer()
        self.scalars = Scalars(job.sizes, self._scalar_parameter)
        self.storage = Storage(program, job.local_shared)
        self.facts = Facts()
        self.pointers: dict[Array, str] = {}
        self.registers: dict[Stmt, tuple[str, Atom, bool]] = {}  # Name, index, and if it changes.
        self.runs: dict[Stmt, Callable[[], None]] = {}  # Emits an accumulation in another way.
        self.parallel: list[Var] = []
        self.depths: dict[Array, int] = {}
        self.structs: dict[str, str] = {}
        self.locks: dict[bool, str] = {}  # By whether the table is in shared memory.
        self.static_shared = _STATIC_SHARED  # At most.
        self.swaps_part_words = False
        self.stops = 0  # How many places so far may set `stopped`.
        self._written = self.storage.aliases.closure(effects(program).writes)
        self._parameters: dict[Atom | Array | Word, str] = {}
        self._names = {
            param: self.out.name(param.name or self._hint(param), everywhere=True)
            for param in sorted(program.body.free, key=self._position)
        }
        self._groups: dict[Group, str] = {}
        self._exchange_bytes = 0
        self._staging_bytes = 0
        self._block_scratch: list[tuple[Array, Atom]] = []

    def _hint(self, param: Binder) -> str:
        return "n" if isinstance(param, Var) else "out" if param in self._written else "given"

    def name_of(self, array: Array) -> str:
        """A stem for the names of what is made of an array."""
        return array.name or self.pointers.get(array) or self._names.get(array, "temporary")

    def _position(self, param: object) -> tuple[int, str]:
        params = self.job.task.program.params
        return params.index(param) if param in params else len(params), getattr(param, "name", "")

    # Parameters

    def _scalar_parameter(self, var: Var) -> Code:
        name = self._names.get(var) or self.out.name(var.name or "n", everywhere=True)
        self._parameters[var] = f"{self.scalars.type_of(var)} {name}"
        self.scalars.bind(var, name)
        return self.scalars.codes[var]

    def host(self, atom: Atom, name: str) -> Code:
        """A value that the host computes."""
        if isinstance(atom, Var) and not atom.name:
            atom.name = name
        return self.scalars(atom)

    def pointer(self, array: Array, ctype: str = "") -> str:
        """Only what no thread writes is `__restrict__`, which lets loads move past barriers.
        Nor is what a variable may hold: NVRTC would then take all that it holds to be constant."""
        if array not in self.pointers:
            name = self._names.get(array) or self.out.name(array.name, everywhere=True)
            ctype = ctype or c_type(array.dtype)
            is_held = array in self.storage.origins.passed_on
            is_constant = array in self._names and array not in self._written and not is_held
            declared = f"const {ctype}* __restrict__" if is_constant else f"{ctype}*"
            self._parameters[array] = f"{declared} {name}"
            self.pointers[array] = name
        return self.pointers[array]

    def scratch(self, name: str, ctype: str, nbytes: Atom | int, zeroed: bool = False) -> str:
        return self.pointer(self.job.scratch(name, np.dtype(np.uint8), nbytes, zeroed), ctype)

    def failure(self, check: Check | None) -> str:
        """The statement by which a thread gives up, for a check or else for an interrupt."""
        if check is not None and check not in self.job.checks:
            self.job.checks.append(check)
        if Word.STATUS not in self._parameters:
            self._parameters[Word.STATUS] = "int* status"
            self.out.top.append("bool stopped = false;")
        self.stops += 1
        return f"stopped = fail(status, {self.job.checks.index(check) + 1 if check else -1});"

    def interrupt(self) -> str:
        self._parameters[Word.INTERRUPT] = "const volatile int* interrupt"
        return "*interrupt"

    # Arrays

    def element(self, array: Array, indices: Sequence[Atom]) -> str:
        return f"{self.pointer(array)}[{self.scalars(array.offset(indices))}]"

    def is_aligned(self, array: Array) -> bool:
        origins = self.storage.origins
        return array not in origins.shifted and all(map(self.job.is_aligned, origins.of(array)))

    def contenders(self, array: Array) -> list[Var]:
        """The indices whose points run in parallel and share an array."""
        return self.parallel[min(self.depths.get(o, 0) for o in self.storage.origins.of(array)) :]

    @contextmanager
    def within(self, sweep: Sweep, is_parallel: bool = True) -> Iterator[None]:
        outer = self.parallel
        self.parallel = [*outer, *sweep.indices] if is_parallel else outer
        with self.facts.scope():
            for index, extent in zip(sweep.indices, sweep.extents):
                self.facts.assume_within(index, extent)
            yield
        self.parallel = outer

    # Memory of the kernel's own

    def group(self, group: Group) -> str:
        if group not in self._groups:
            hint = "warp" if group == Group(WARP) else "group"
            is_block = group == Group(self.threads)
            self._groups[group] = "block" if is_block else self.out.name(hint, everywhere=True)
        return self._groups[group]

    def exchanges(self, group: Group, nbytes: int) -> None:
        """Note that a group's warps pass each other values of some size."""
        if group.warps > 1:
            slots = group.warps * group.stride
            self._exchange_bytes = max(self._exchange_bytes, slots * ceiling(nbytes, 4) * 4)

    def staging(self, lane_bytes: int) -> str:
        self._staging_bytes = max(self._staging_bytes, WARP * lane_bytes)
        return "staging"

    def arena(self, group: Group) -> Arena:
        if group not in self.storage.arenas:
            instances = self.threads // group.size
            name = "shared" if instances == 1 else self.out.name("own_shared", everywhere=True)
            self.storage.arenas[group] = Arena(name, instances)
        return self.storage.arenas[group]

    def instance(self, group: Group) -> str:
        """Which of the block's groups of this kind the thread is in."""
        if group.stride == 1:
            return f"threadIdx.x / {group.size}" if group.size > 1 else "threadIdx.x"
        column = f"threadIdx.x % {group.stride}"
        team = f"threadIdx.x / {group.threads} * {group.stride}"
        return column if group.threads == self.threads else f"{team} + {column}"

    def spill(self, array: Array, group: Group, count: Atom) -> str:
        """A pointer to `count` elements of global scratch that are the group's own."""
        instances = self.threads // group.size
        scratch = Array(f"{array.name or 'temporary'}_scratch", array.dtype, [])
        self._block_scratch.append((scratch, count * instances))
        owner = "(long long)blockIdx.x"
        if instances > 1:
            owner = f"({owner} * {instances} + {self.instance(group)})"
        return f"{self.pointer(scratch)} + {owner} * {self.host(count, 'pitch').within(1)}"

    def most_blocks(self) -> int | None:
        """How many blocks the scratch allows, if any is needed."""
        if not self._block_scratch:
            return None
        nbytes = sum(self.sizes.estimate(n) * a.dtype.itemsize for a, n in self._block_scratch)
        return max(_MOST_SCRATCH_BYTES // max(nbytes, 1), 1)

    # The result

    def _shared_declarations(self, body: str) -> tuple[list[str], int]:
        lines, end = [], 0

        def take(nbytes: int) -> str:
            nonlocal end
            start, end = end, end + ceiling(nbytes, VECTOR_BYTES) * VECTOR_BYTES
            return f"shared + {start}" if start else "shared"

        for group, arena in sorted(self.storage.arenas.items(), key=lambda a: a[1].instances):
            pitch = arena.nbytes
            if pitch and group.lanes < WARP:  # Keep a warp's groups in different banks.
                pitch += (max(4 * group.lanes, VECTOR_BYTES) - pitch) % _BANK_ROW_BYTES
            start = take(arena.instances * pitch)
            if arena.instances > 1 and arena.nbytes:
                own = f"({self.instance(group)}) * {pitch}"
                lines.append(f"char* const {arena.name} = {start} + {own};")
        if size := self._staging_bytes:
            start = take(self.threads // WARP * size)
            lines.append(f"char* const staging = {start} + threadIdx.x / 32 * {size};")
        for group, name in self._groups.items():
            if re.search(rf"\b{name}\b", body):
                boards = 2 if group.warps > 1 and self._exchange_bytes else 0
                given = ", ".join(
                    f"(unsigned*)({take(self._exchange_bytes)})" for _ in range(boards)
                )
                lines.append(f"{group.c_type} {name} = {{{given}}};")
        if self.swaps_part_words and end:
            each = f"for (int k = threadIdx.x; k < {end // 4}; k += {self.threads})"
            lines += [
                "// A small bin is swapped with its whole word, which may pass its array's end.",
                f"{each} ((int*)shared)[k] = 0;",
                "__syncthreads();",
            ]
        return ["extern __shared__ __align__(16) char shared[];"] * bool(end) + lines, end

    def finish(self, kind: str, why: str, blocks: Atom, passes: int = 1) -> KernelLaunch:
        body = "\n".join([*self.out.top, *(text for text, _ in self.out.lines)])
        declarations, shared = self._shared_declarations(re.sub("//.*", "", body))
        if len(self._parameters) > _MOST_PARAMETERS:
            raise CompileError(f"a kernel can have only {_MOST_PARAMETERS} arrays and scalars")
        if shared + self.static_shared > self.job.limits.shared_per_block:
            raise TooMuchShared("the work needs more shared memory than a block can have")
        stand_ins = {
            array: self.job.scratch(array.name, array.dtype, blocks * count)
            for array, count in self._block_scratch
        }
        order = sorted(
            self._parameters, key=lambda p: (not isinstance(p, Array), self._position(p))
        )
        stem = identifier(self.job.task.program.name).strip("_") or "cell"
        name = f"{stem}_{kind.replace(' ', '_')}"
        parameters = ",\n".join(f"    {self._parameters[param]}" for param in order)
        opening = [
            f"// {kind.capitalize()}: {why}",
            f'extern "C" __global__ void __launch_bounds__({self.threads}, 1) {name}(',
            f"{parameters}) {{",
            *(f"  {line}" for line in declarations + self.out.top),
        ]
        structs = "".join(f"{text}\n" for text in self.structs.values())
        if structs:
            structs = f"#pragma pack(push, 4)\n{structs}#pragma pack(pop)\n"
        head = "\n".join(opening) + "\n"
        head = "\n".join(filter(None, [header_for(head + body), structs, head]))
        first = head.count("\n") + 1
        return KernelLaunch(
            name,
            head + "".join(f"{text}\n" for text, _ in self.out.lines) + "}\n",
            tuple(stand_ins.get(p, p) if isinstance(p, Array) else p for p in order),
            (blocks, Const(passes), ONE),
            (self.threads, 1, 1),
            Const(shared),
            f"{kind}: {why}",
            {first + n: span for n, (_, span) in enumerate(self.out.lines) if span},
        )
