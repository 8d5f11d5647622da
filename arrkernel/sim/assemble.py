"""A kernel, with the functions that it calls, to the table of ops that the core runs."""

from itertools import pairwise, takewhile

import numpy as np

from arrkernel.sim import calls, flow
from arrkernel.sim.core.language import fields, size_of
from arrkernel.sim.core.state import ALL_LANES, NEVER, THREAD_SHIFT, Kind, Op, Scope, Space
from arrkernel.sim.decode import decode
from arrkernel.sim.emitter import Assembly, Emitter, lay_out
from arrkernel.sim.linking import LoadedModule
from arrkernel.sim.program import Program, SharedVariable, Step, plain_name
from arrkernel.sim.ptx import Function, InvalidPtx, Label, Variable, ptx_error

STATIC_SHARED_LIMIT = 48 * 1024
LOCAL_LIMIT = 512 * 1024
PARAMETER_LIMIT = 32764
RECURSION_STACK = 16 * 1024
_SHARED_VARIABLE_LIMIT = 1000
COLUMNS = {name: field.offset // 8 for name, field in fields(Op).items()}
_ROW_LENGTH = size_of(Op) // 8


def assemble(module: LoadedModule, kernel: Function) -> Program:
    assembly = Assembly(module)
    try:
        return _link(assembly, _emit_all(assembly, kernel))
    except (InvalidPtx, RecursionError) as error:
        reason = error if isinstance(error, InvalidPtx) else "loops are nested too deeply"
        first_line = kernel.instructions[0].ptx_line if kernel.instructions else 1
        raise ptx_error(reason, first_line) from None


def _emit_all(assembly: Assembly, kernel: Function) -> list[Emitter]:
    """Callees come before their callers, so that lanes inside a call run before those past it."""
    emitters, numbers = [Emitter(assembly, kernel)], {kernel: 0}
    called_from: list[tuple[int, ...]] = [()]
    for emitter, lines in zip(emitters, called_from):
        _Body(emitter).emit(lines)
        for callee, lines in emitter.callees.items():
            if numbers.setdefault(callee, len(emitters)) == len(emitters):
                emitters.append(Emitter(assembly, callee))
                called_from.append(lines)
    graph = {n: [numbers[each] for each in emitter.callees] for n, emitter in enumerate(emitters)}
    parts = flow.arrange(graph, 0)
    for part in parts[1:]:
        for number in flow.blocks_in(part):
            calls.wrap(emitters[number], is_recursive=isinstance(part, flow.Loop))
    for emitter in emitters:
        assembly.frame.values[emitter.frame_size] = emitter.local_bytes
        assembly.local_size += emitter.local_bytes
    assembly.local_size += RECURSION_STACK * any(isinstance(part, flow.Loop) for part in parts)
    return [emitters[number] for number in flow.postorder(graph, [0])]


class _Body:
    """A function's basic blocks, named by their first instruction, emitted in `flow`'s order."""

    def __init__(self, emitter: Emitter) -> None:
        self.emitter = emitter
        self.instructions = emitter.function.instructions
        self.lines: tuple[int, ...] = ()
        self.next_trips: dict[int, Label] = {}
        targets = {index: self.targets(index) for index in range(len(self.instructions))}
        leaders = {0, len(self.instructions)}
        for index, labels in targets.items():
            if labels is not None:
                leaders.update([index + 1, *(label.index for label in labels)])
        starts = sorted(leaders)
        self.ends = dict(pairwise(starts))
        self.starts = {start: Label() for start in starts}
        self.graph: dict[int, list[int]] = {starts[-1]: []}
        self.falls_through: set[int] = set()
        for start, end in self.ends.items():
            self.graph[start] = [label.index for label in targets[end - 1] or []]
            if targets[end - 1] is None or self.instructions[end - 1].guard:
                self.falls_through.add(start)
                self.graph[start].append(end)

    def targets(self, index: int) -> list[Label] | None:
        """Where an instruction may jump, or None if it always goes on to the next."""
        emitter, instruction = self.emitter, self.instructions[index]
        name = instruction.opcode.partition(".")[0]
        if name not in ("bra", "brx"):
            return [] if name in ("ret", "exit", "trap") else None
        emitter.instruction = instruction
        try:
            label = emitter.label(emitter.operands(1 if name == "bra" else 2)[-1])
            return [label] if name == "bra" else [emitter.label(each) for each in label.targets]
        except InvalidPtx as error:
            raise ptx_error(error, instruction.ptx_line) from None

    def emit(self, called_from: tuple[int, ...]) -> None:
        emitter, parts = self.emitter, flow.arrange(self.graph, 0)
        self.lines = called_from
        past = flow.past_each(self.graph, parts)
        marks = [Label() for _ in range(len(parts) + 1)]
        for index, part in enumerate(parts):
            emitter.code.append(marks[index])
            first = len(emitter.code)
            self.emit_part(part)
            for step in emitter.code[first:]:
                if isinstance(step, Step):
                    step.in_loop = isinstance(part, flow.Loop) or not emitter.function.is_kernel
                    step.beyond = marks[past[index]] if emitter.function.is_kernel else None
        emitter.code.append(marks[-1])

    def emit_part(self, part: int | flow.Loop) -> None:
        emitter = self.emitter
        if isinstance(part, int):
            self.emit_block(part)
            return
        header = part.parts[0]
        assert isinstance(header, int)
        # Lanes that `continue` wait at the loop's end for the others.
        has_one_way_back = sum(header in self.graph[block] for block in part.blocks) == 1
        if not has_one_way_back:
            self.next_trips[header] = Label()
        for inner in part.parts:
            self.emit_part(inner)
        if not has_one_way_back:
            emitter.code.append(self.next_trips.pop(header))
            emitter.jump(self.starts[header])

    def emit_block(self, start: int) -> None:
        emitter = self.emitter
        emitter.code.append(self.starts[start])
        if start == len(self.instructions):
            if emitter.function.is_kernel:
                emitter.step(Kind.EXIT)
            else:
                emitter.jump(emitter.exit)
            return
        emitter.place_of = self.place_of
        for instruction in self.instructions[start : self.ends[start]]:
            first = len(emitter.code)
            try:
                lines = instruction.lines
                emitter.begin(instruction if lines else instruction._replace(lines=self.lines))
                decode(emitter)
            except InvalidPtx as error:
                raise ptx_error(error, instruction.ptx_line) from None
            steps = [step for step in emitter.code[first:] if isinstance(step, Step)]
            steps[0 if instruction.opcode.startswith("call") else -1].opcode = instruction.opcode
        emitter.unguard()
        if start in self.falls_through:
            emitter.jump(self.place_of(self.ends[start]))

    def place_of(self, index: int) -> Label:
        return self.next_trips.get(index) or self.starts[index]


def _number_steps(emitters: list[Emitter]) -> tuple[list[Step], int]:
    """Give each label its pc, without the jumps that only fall through. Nothing runs at pc 0."""
    steps = [Step(Kind.EXIT, [], [], [], {})]
    for emitter in emitters:
        entry = len(steps)
        labels: list[Label] = []
        for item in emitter.code:
            if isinstance(item, Step):
                steps.append(item)
                continue
            last = steps[-1]
            if last.target is item and not last.opcode and len(steps) > entry:
                steps.pop()
                for label in takewhile(lambda label: label.pc > len(steps), reversed(labels)):
                    label.pc = len(steps)
            item.pc = len(steps)
            labels.append(item)
    return [*steps, Step(Kind.EXIT, [], [], [], {})], entry


def _shared_layout(assembly: Assembly) -> tuple[list[SharedVariable], int]:
    """Variables lie in the order of their declarations, and all `extern` ones after them."""
    declared = [each for each in assembly.module.parsed.variables if each in assembly.shared]
    offsets, end = lay_out([each for each in declared if not each.is_extern], 1)
    if end > STATIC_SHARED_LIMIT:
        raise InvalidPtx(
            f"it has {end:,} bytes of static shared memory, and the limit is"
            f" {STATIC_SHARED_LIMIT:,}. More must be dynamic: `extern __shared__`"
        )
    if len(declared) > _SHARED_VARIABLE_LIMIT:
        raise InvalidPtx(f"it has more than {_SHARED_VARIABLE_LIMIT} shared variables")
    end += -end % max([16, *(each.align for each in declared if each.is_extern)])

    def place(variable: Variable) -> SharedVariable:
        nbytes = None if variable.is_extern else variable.nbytes
        return SharedVariable(plain_name(variable.name), offsets.get(variable, end), nbytes)

    return [place(variable) for variable in assembly.shared], end


def _link(assembly: Assembly, emitters: list[Emitter]) -> Program:
    kernel = emitters[-1]
    if assembly.local_size > LOCAL_LIMIT:
        raise InvalidPtx(f"a thread has at most {LOCAL_LIMIT:,} bytes of local memory")
    if kernel.parameter_bytes > PARAMETER_LIMIT:
        raise InvalidPtx(f"a kernel has at most {PARAMETER_LIMIT:,} bytes of parameters")
    steps, entry = _number_steps(emitters)
    sites = [pc for pc, step in enumerate(steps) if _may_race(step)]
    if len(sites) > 1 << THREAD_SHIFT:
        raise InvalidPtx(f"it has more than {1 << THREAD_SHIFT:,} loads and stores")
    read = {register for step in steps for register in step.reads}
    for site, pc in enumerate(sites):
        step = steps[pc]
        used = [n for n, each in enumerate(step.writes) if each in read or len(step.writes) == 1]
        start, end = (used[0], used[-1] + 1) if used else (0, 0)
        size = step.fields["size"]
        step.fields.update(site=site, used_from=start * size, used_to=end * size)
    shared, static_shared = _shared_layout(assembly)
    return Program(
        function=kernel.function,
        steps=steps,
        ops=np.array([_row(step) for step in steps], np.int64),
        sites=np.array(sites, np.int64),
        entry=entry,
        frame=assembly.frame,
        constants=assembly.frame.image(),
        specials=assembly.specials,
        parameter_loads=assembly.parameter_loads,
        parameter_bytes=kernel.parameter_bytes,
        shared=shared,
        static_shared=static_shared,
        local_size=assembly.local_size,
        has_block_atomics=any(steps[pc].fields.get("scope") == Scope.BLOCK for pc in sites),
    )


def _may_race(step: Step) -> bool:
    return step.fields.get("space", Space.LOCAL) != Space.LOCAL


def _row(step: Step) -> list[int]:
    row = [0] * _ROW_LENGTH
    row[COLUMNS["kind"]] = step.kind
    row[COLUMNS["guard"]] = step.guard.offset
    row[COLUMNS["guard_flip"]] = ALL_LANES if step.negated else 0
    row[COLUMNS["target"]] = step.target.pc if step.target else 0
    row[COLUMNS["beyond"]] = step.beyond.pc if step.beyond else NEVER
    for index, register in enumerate(step.operands, COLUMNS["operands"]):
        row[index] = register.offset
    for name, value in step.fields.items():
        row[COLUMNS[name]] = value
    return row
