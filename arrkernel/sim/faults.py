"""Why the core stopped, in words: the kind, the threads, their CUDA lines and the address."""

from dataclasses import dataclass

from arrkernel.cuda.device import Dim3
from arrkernel.errors import KernelFault
from arrkernel.sim.core.language import lanes_of
from arrkernel.sim.core.state import BARRIERS, THREAD_SHIFT, Kind, Space, Status, Warp
from arrkernel.sim.machine import Setup, coordinates
from arrkernel.sim.program import Step

_VERBS = {Kind.LOAD: "reads", Kind.STORE: "writes", Kind.ATOMIC: "updates"}
_SHOWN_THREADS = 4


@dataclass(frozen=True)
class Party:
    """A thread that has a part in a fault. Line 0 means that the PTX has no line information."""

    block: Dim3
    thread: Dim3
    action: str
    line: int


class SimulatedFault(KernelFault):
    """A `KernelFault` with its threads and its address as data."""

    threads: tuple[Party, ...] = ()
    address: int | None = None


class Report:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.machine = setup, setup.machine
        self.parties: list[Party] = []
        self.text: list[str] = []
        self.address: int | None = None

    @property
    def lane(self) -> int:
        return next(lanes_of(self.machine.lanes))

    def add(self, block: int, thread: int, action: str, step: Step) -> None:
        shape, source = self.setup.shape, self.setup.program.source_lines
        position = coordinates(block, shape.grid), coordinates(thread, shape.block)
        self.parties.append(Party(*position, action, step.lines[0] if step.lines else 0))
        who = f"thread {_index(thread, shape.block)} of block {_index(block, shape.grid)}"
        self.text.append(f"  {who} {action}")
        for depth, line in enumerate(step.lines):
            quoted = f": {source[line - 1].strip()[:160]}" if line <= len(source) else ""
            self.text.append(f"    {'from line' if depth else 'line'} {line}{quoted}")
        if not step.lines:
            self.text.append(f"    PTX line {step.ptx_line}: {step.opcode}")

    def add_lane(self, warp: Warp, lane: int, action: str, step: Step) -> None:
        self.add(warp.block.index, 32 * warp.index + lane, action, step)

    def add_culprit(self, action: str) -> None:
        self.add_lane(self.machine.warp, self.lane, action, self.setup.step_of(self.machine.op))

    def add_waiters(self, warps: list[Warp]) -> None:
        """One thread for each place where threads are stuck."""
        places: dict[int, tuple[Warp, int, str]] = {}
        for warp in warps:
            for lane in lanes_of(warp.live):
                if warp.active >> lane & 1:
                    places.setdefault(self.poll_near(warp.pc), (warp, lane, "spins"))
                elif not warp.ready >> lane & 1:
                    places.setdefault(warp.lane_pc[lane] - 1, (warp, lane, "waits"))
        for pc in sorted(places, key=lambda pc: places[pc][2])[:_SHOWN_THREADS]:
            self.add_lane(*places[pc], self.setup.program.steps[pc])

    def poll_near(self, pc: int) -> int:
        """The strong read that a spinning warp is about to make, or has just made."""
        steps = self.setup.program.steps
        polls = [
            index
            for index, step in enumerate(steps)
            if step.in_loop and step.fields.get("scope") and step.kind in (Kind.LOAD, Kind.ATOMIC)
        ]
        return min(polls, key=lambda index: abs(index - pc), default=pc)

    def place(self) -> str:
        machine = self.machine
        self.address = address = machine.addresses[self.lane]
        if machine.space == Space.GLOBAL:
            return f"global memory at {self.setup.memory.describe(address)}"
        if machine.space == Space.LOCAL:
            return f"local memory at offset {address:,} of {machine.local_size:,} bytes"
        if not (found := self.setup.shared_variable(address)):
            return f"shared memory at {address:#x}, which is in no variable"
        variable, offset = found
        self.address = variable.start + offset
        size = f"{self.setup.bytes_of(variable):,} bytes"
        size += ", set by the launch" if variable.nbytes is None else ""
        return (
            f"shared memory at {self.address:#x}, offset {offset:,} of `{variable.name}` ({size})"
        )

    def fault(self, kind: str, what: str, advice: str = "") -> SimulatedFault:
        headline = f"{kind} in kernel `{self.setup.program.name}`: {what}"
        lines = tuple(party.line for party in self.parties if party.line)
        fault = SimulatedFault("\n".join(filter(None, [headline, *self.text, advice])), kind, lines)
        fault.threads, fault.address = tuple(self.parties), self.address
        return fault


def _index(index: int, extent: Dim3) -> str:
    return str(index) if extent[1:] == (1, 1) else str(coordinates(index, extent))


def _access(step: Step) -> str:
    nbytes = step.fields["size"] * step.fields["count"]
    manner = " atomically" if step.kind == Kind.ATOMIC else ""
    return f"{_VERBS[step.kind]} {nbytes} byte{'s' * (nbytes > 1)}{manner}"


def explain(setup: Setup) -> Exception:
    report, machine = Report(setup), setup.machine
    status = Status(machine.status)
    if status == Status.OUT_OF_MEMORY:
        return MemoryError(f"no memory is left to check kernel `{setup.program.name}` for races")
    if status == Status.STALLED:
        return _stall(report)
    if status in (Status.RACE, Status.STALE):
        return _race(report)
    step = setup.step_of(machine.op)
    if step.kind in _VERBS:
        report.add_culprit(_access(step))
        kind, advice = {
            Status.BAD_ADDRESS: ("bad address", "The access is outside its array."),
            Status.MISALIGNED: ("bad address", "It is misaligned: not a multiple of the size."),
            Status.READ_ONLY: ("bad address", "This memory is read-only."),
            Status.UNWRITTEN: ("unwritten shared memory", "No thread has written it yet."),
        }[status]
        if machine.space == Space.LOCAL and status == Status.BAD_ADDRESS:
            advice = "The access is outside the thread's stack."
        return report.fault(kind, report.place(), advice)
    if status == Status.BAD_JUMP:
        report.add_culprit("jumps")
        return report.fault("bad address", "a call or a jump to no function or label")
    if status == Status.BAD_MASK:
        report.add_culprit(f"gives the mask {machine.detail:#010x}")
        return report.fault("bad mask", f"the mask of {step.opcode} leaves out the lane itself")
    report.add_culprit("waits")
    if status == Status.BAD_BARRIER:
        rule = f"its number is below {BARRIERS}, and it waits for whole warps of the block"
        return report.fault("bad barrier", f"a barrier is valid only if {rule}")
    return _divergence(report, status, step)


def _race(report: Report) -> SimulatedFault:
    setup, stamp = report.setup, report.machine.detail
    earlier = setup.program.steps[setup.program.sites[stamp % 2**THREAD_SHIFT]]
    report.add(
        stamp >> report.machine.block_shift, stamp >> THREAD_SHIFT & 1023, _access(earlier), earlier
    )
    report.add_culprit(_access(setup.step_of(report.machine.op)))
    first, second = report.parties
    if report.machine.status == Status.STALE:
        advice = (
            "The read goes through the read-only cache (`__ldg`, or `const __restrict__`), which"
            " need not see what the same kernel writes."
        )
    elif first.block != second.block:
        advice = "Nothing orders the two blocks: that takes an atomic and a fence on each side."
    else:
        advice = "No barrier or fence orders the two accesses."
    return report.fault("race", report.place(), advice)


def _divergence(report: Report, status: Status, step: Step) -> SimulatedFault:
    steps, machine = report.setup.program.steps, report.machine
    block = machine.warp.block
    if status == Status.SPLIT_BARRIER:
        barrier = block.barriers[machine.detail]
        report.add(block.index, barrier.first_thread, "waits", steps[barrier.pc])
        return report.fault("divergent barrier", "a block's threads are at different barriers")
    skipper = block.warps[machine.detail // 32]
    report.add(block.index, machine.detail, "has gone past it", steps[skipper.furthest - 1])
    if step.kind == Kind.BARRIER:
        advice = "All threads of a block must reach the same barrier, or return before it."
        return report.fault("divergent barrier", "only some threads reach a barrier", advice)
    return report.fault("bad mask", f"the mask of {step.opcode} names lanes that do not reach it")


def _stall(report: Report) -> SimulatedFault:
    warps = list(report.setup.warps(report.machine.warp.block))
    report.add_waiters(warps)
    if any(warp.gathering for warp in warps):
        what = "the mask of a shuffle, a vote or a __syncwarp names lanes that never reach it"
        return report.fault("deadlock", what)
    return report.fault("divergent barrier", "threads wait at barriers that others never reach")


def deadlock(setup: Setup) -> SimulatedFault:
    report, machine = Report(setup), setup.machine
    report.add_waiters([warp for block in setup.blocks() for warp in setup.warps(block)])
    advice = ""
    if machine.started < machine.block_count:
        advice = (
            f"{machine.block_count - machine.started:,} blocks cannot start until one of the"
            f" {machine.resident} resident ones ends. CUDA starts blocks in any order, so a block"
            " may wait only for one that is known to have started."
        )
    return report.fault("deadlock", "all threads wait for a write that never comes", advice)
